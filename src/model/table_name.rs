//! Table names, and the patterns that select tables.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Error, Reason, typo::is_near};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    pub schema: String,
    pub name: String,
}

impl TableName {
    pub fn new(schema: impl Into<String>, name: impl Into<String>) -> Self {
        Self { schema: schema.into(), name: name.into() }
    }

    /// Whether any of the patterns matches this table. An empty list matches every table.
    pub fn is_among(&self, patterns: &[TablePattern]) -> bool {
        patterns.is_empty() || patterns.iter().any(|pattern| pattern.matches(self))
    }
}

/// Prints the name as a user writes it in a spec, with quotes only where they are needed.
impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = |text: &str| {
            let plain = text.chars().all(|c| c == '_' || c.is_alphanumeric() && !c.is_ascii_uppercase());
            if plain && !text.starts_with(|c: char| c.is_ascii_digit()) {
                text.to_owned()
            } else {
                format!("\"{}\"", text.replace('"', "\"\""))
            }
        };
        write!(f, "{}.{}", part(&self.schema), part(&self.name))
    }
}

/// A `schema.table` pattern. As in SQL, it is folded to lower case unless quoted. An unquoted `*` matches any run of
/// characters.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct TablePattern {
    text: String,
    schema: Glob,
    name: Glob,
}

/// One half of a pattern, stored as the literal pieces between its stars.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Glob(Vec<String>);

impl Glob {
    fn matches(&self, text: &str) -> bool {
        match self.0.as_slice() {
            [first, middle @ .., last] => text
                .strip_prefix(first.as_str())
                .and_then(|rest| rest.strip_suffix(last.as_str()))
                .and_then(|rest| middle.iter().try_fold(rest, |rest, piece| Some(rest.split_once(piece.as_str())?.1)))
                .is_some(),
            whole => whole == [text],
        }
    }
}

impl TablePattern {
    pub fn matches(&self, table: &TableName) -> bool {
        self.schema.matches(&table.schema) && self.name.matches(&table.name)
    }

    /// Whether the pattern would match if a typo or the case of its letters were corrected.
    pub fn nearly_matches(&self, table: &TableName) -> bool {
        is_near(&self.schema.0, &table.schema) && is_near(&self.name.0, &table.name)
    }

    pub fn matches_schema(&self, schema: &str) -> bool {
        self.schema.matches(schema)
    }

    /// Parses a command-line argument, in which a name with no database schema is in `public`.
    pub fn parse_argument(text: &str) -> Result<Self, String> {
        text.parse().or_else(|error| format!("public.{text}").parse().map_err(|_| error))
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (&self.schema, &self.name) == (&other.schema, &other.name)
    }

    /// Whether the patterns are the same, or one is the exact name of a table that the other matches.
    pub fn overlaps(&self, other: &Self) -> bool {
        let covers = |wide: &Self, narrow: &Self| narrow.exact().is_some_and(|table| wide.matches(&table));
        self.is_same(other) || covers(self, other) || covers(other, self)
    }

    pub fn exact_schema(&self) -> Option<&str> {
        if let [schema] = self.schema.0.as_slice() { Some(schema) } else { None }
    }

    /// Returns the one table that the pattern names, if it has no star.
    pub fn exact(&self) -> Option<TableName> {
        match (self.schema.0.as_slice(), self.name.0.as_slice()) {
            ([schema], [name]) => Some(TableName::new(schema, name)),
            _ => None,
        }
    }
}

impl fmt::Display for TablePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Checks that each pattern matches at least one of the tables. The error suggests the most similar names.
pub fn check_patterns_match<'a>(
    patterns: &[TablePattern],
    tables: impl IntoIterator<Item = &'a TableName> + Clone,
) -> Result<(), Error> {
    let is_unknown = |pattern: &&TablePattern| !tables.clone().into_iter().any(|table| pattern.matches(table));
    let Some(unknown) = patterns.iter().find(is_unknown) else { return Ok(()) };
    let schema = unknown.schema.0.concat();
    let name = unknown.name.0.concat().to_lowercase();
    let distance =
        |table: &TableName| (strsim::osa_distance(&name, &table.name.to_lowercase()), table.schema != schema);
    let mut nearest: Vec<_> = tables.into_iter().collect();
    nearest.sort_by_cached_key(|table| distance(table));
    let nearest: Vec<_> = nearest.iter().take(3).map(ToString::to_string).collect();
    let remedy = match nearest.as_slice() {
        [] => "It has no tables yet.".into(),
        names => format!("The most similar names are {}.", names.join(", ")),
    };
    Err(Error::new(Reason::InvalidSpec, format!("The River has no table that matches {unknown}"), remedy))
}

impl From<TablePattern> for String {
    fn from(pattern: TablePattern) -> Self {
        pattern.text
    }
}

impl TryFrom<String> for TablePattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl FromStr for TablePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = Vec::new();
        let mut pieces = Vec::new();
        let mut piece = String::new();
        let mut quoted = false;
        let mut characters = text.trim().chars().peekable();
        while let Some(character) = characters.next() {
            match character {
                '"' if quoted && characters.next_if_eq(&'"').is_some() => piece.push('"'),
                '"' => quoted = !quoted,
                _ if quoted => piece.push(character),
                '*' => pieces.push(std::mem::take(&mut piece)),
                '.' => {
                    pieces.push(std::mem::take(&mut piece));
                    parts.push(Glob(std::mem::take(&mut pieces)));
                }
                _ => piece.push(character.to_ascii_lowercase()),
            }
        }
        pieces.push(piece);
        parts.push(Glob(pieces));
        match <[Glob; 2]>::try_from(parts) {
            Ok([schema, name]) if !quoted && schema.0 != [""] && name.0 != [""] => {
                Ok(Self { text: text.trim().to_owned(), schema, name })
            }
            _ => Err(format!(
                "{text:?} is not a valid table name. Write it as schema.table, such as public.orders, public.* or \
                 public.\"Order Lines\""
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, schema: &str, name: &str) -> bool {
        pattern.parse::<TablePattern>().unwrap().matches(&TableName::new(schema, name))
    }

    #[test]
    fn stars_match_any_run() {
        assert!(matches("*.*", "a", "b"));
        assert!(matches("tenant_*.o*d*s", "tenant_1", "orders"));
        assert!(!matches("tenant_*.orders", "tenant_1", "orders_old"));
        assert!(!matches("public.ab*ba", "public", "aba"));
    }

    #[test]
    fn quotes_keep_case_dots_and_stars() {
        assert!(matches("Public.Orders", "public", "orders"));
        assert!(matches(r#"public."A.""*""#, "public", "A.\"*"));
        assert!(!matches(r#"public."*""#, "public", "orders"));
    }

    #[test]
    fn a_printed_name_reads_back() {
        let name = TableName::new("my schema", "Order \"Lines\".*");
        assert_eq!(name.to_string().parse::<TablePattern>().unwrap().exact(), Some(name));
    }

    #[test]
    fn refuses_what_is_not_schema_and_table() {
        for text in ["orders", "a.b.c", ".a", "a.", "a.\"b"] {
            assert!(text.parse::<TablePattern>().is_err(), "{text}");
        }
    }
}
