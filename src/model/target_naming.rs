//! Converts the source's table and column names to names that the target accepts.

use super::{Column, NameCase, metadata};

/// The longest name in a target, in bytes.
pub const MAX_NAME_BYTES: usize = 63;
/// A PostgreSQL target has these columns in every table.
const SYSTEM_COLUMNS: &[&str] = &["tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Naming {
    pub case: NameCase,
    /// Whether two names that differ only in case are the same name in the target.
    pub case_insensitive: bool,
    /// Whether letters outside ASCII are replaced with `_`.
    pub ascii: bool,
}

impl Naming {
    /// Applies the case, replaces each character that is not a letter or a digit with `_`, and shortens the name.
    pub fn sanitize(self, name: &str) -> String {
        let name = match self.case {
            NameCase::Native | NameCase::Preserve => name.to_owned(),
            NameCase::Lower => name.to_lowercase(),
            NameCase::Upper => name.to_uppercase(),
        };
        let mut name = name.replace(|c: char| !c.is_alphanumeric() || self.ascii && !c.is_ascii(), "_");
        name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
        name
    }

    /// Returns a key that is equal for two names if they clash in the target.
    pub fn comparison_key(self, name: &str) -> String {
        if self.case_insensitive { name.to_lowercase() } else { name.to_owned() }
    }

    /// The name that a column gets in the target unless it clashes with another.
    pub fn requested_name(self, column: &Column) -> String {
        if column.target.is_empty() { self.sanitize(&column.name) } else { column.target.clone() }
    }

    /// The names that no source column gets in a target.
    pub fn reserved_columns() -> impl Iterator<Item = String> {
        metadata::RESERVED.iter().chain(SYSTEM_COLUMNS).map(|&name| name.into())
    }
}
