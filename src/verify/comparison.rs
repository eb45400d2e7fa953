//! The result of a comparison, and which rows the target may have that the source does not. No I/O.

use std::collections::BTreeSet;

use crate::model::{ColumnKind, OnExistingTable, Table, Truncates};

/// Bounds memory. If more keys differ, a repair resyncs the table.
pub const MAX_KEYS: usize = 10_000;

/// The text of each of the key's columns.
pub type Key = Vec<Option<String>>;

/// Not every target keeps the sign of a zero, so such a value is compared as `0`.
pub fn is_negative_zero(kind: ColumnKind, text: Option<&str>) -> bool {
    matches!(kind, ColumnKind::Float32 | ColumnKind::Float64) && text == Some("-0")
}

#[derive(Clone, Debug, Default)]
pub struct Comparison {
    /// The number of rows in the source.
    pub rows: u64,
    pub differs: bool,
    pub keys: BTreeSet<Key>,
    /// `keys` lists every key that differs.
    pub complete: bool,
    /// Rows that only the target has, and that the spec says to keep.
    pub kept: u64,
}

/// Which rows may be in the target alone without counting as a difference.
#[derive(Clone, Copy, PartialEq)]
pub enum AllowedExtraRows {
    None,
    /// The rows of an adopted table that Tailrace never wrote.
    Adopted,
    /// Any row, because an ignored TRUNCATE or a dropped partition may have left it.
    All,
}

/// One side's rows that have one key. In a table with no key, they are the copies of one row.
#[derive(Default)]
pub struct Group {
    pub key: Key,
    pub rows: i64,
    /// The sum of the rows' hashes.
    pub sum: i128,
    /// One of them has no `__transaction_order`.
    pub is_adopted: bool,
}

impl AllowedExtraRows {
    pub fn of(table: &Table, policy: OnExistingTable) -> Self {
        if table.is_streamed() && table.loading.truncates == Truncates::Ignore || table.has_kept_partitions() {
            Self::All
        } else if policy == OnExistingTable::Adopt && !table.is_read_in_full() {
            Self::Adopted
        } else {
            Self::None
        }
    }

    pub fn allow(self, is_adopted: bool) -> bool {
        self == Self::All || self == Self::Adopted && is_adopted
    }
}

impl Group {
    pub fn add(&mut self, other: Group) {
        let Self { key, rows, sum, is_adopted } = other;
        *self = Self { key, rows: self.rows + rows, sum: self.sum + sum, is_adopted: self.is_adopted || is_adopted };
    }
}

impl Comparison {
    /// Compares the two sides' rows of one key. A side that lacks the key gives an empty group.
    pub fn compare_groups(&mut self, extras: AllowedExtraRows, source: Group, target: Group) {
        if (source.rows, source.sum) == (target.rows, target.sum) {
            return;
        }
        let key = if source.rows == 0 { target.key } else { source.key };
        let has_more = target.rows > source.rows && (source.rows == 0 || key.is_empty());
        if has_more && extras.allow(target.is_adopted) {
            self.kept += (target.rows - source.rows) as u64;
            return;
        }
        self.differs = true;
        if !key.is_empty() && !self.is_full() {
            self.keys.insert(key);
        }
    }

    pub fn is_full(&self) -> bool {
        self.keys.len() >= MAX_KEYS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_row_that_the_source_lacks_is_kept() {
        let group = |rows: i64, hash: i128, is_adopted| Group { key: vec![None], rows, sum: hash, is_adopted };
        for (extras, source, target, (differs, kept)) in [
            (AllowedExtraRows::None, group(0, 0, false), group(1, 7, true), (true, 0)),
            (AllowedExtraRows::Adopted, group(0, 0, false), group(1, 7, true), (false, 1)),
            (AllowedExtraRows::Adopted, group(0, 0, false), group(1, 7, false), (true, 0)),
            (AllowedExtraRows::All, group(0, 0, false), group(1, 7, false), (false, 1)),
            (AllowedExtraRows::All, group(1, 8, false), group(1, 7, true), (true, 0)),
            (AllowedExtraRows::All, group(1, 8, false), group(0, 0, false), (true, 0)),
        ] {
            let mut comparison = Comparison::default();
            comparison.compare_groups(extras, source, target);
            assert_eq!((comparison.differs, comparison.kept), (differs, kept));
        }
    }
}
