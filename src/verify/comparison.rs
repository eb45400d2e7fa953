//! What a comparison has found, and which rows may rightly be in the target alone. No I/O.

use std::collections::BTreeSet;

use crate::model::{OnExistingTable, Table, Truncates};

/// Bounds memory. Beyond it, a repair reloads the table.
pub const MOST_KEYS: usize = 10_000;

/// The text of each of the key's columns.
pub type Key = Vec<Option<String>>;

#[derive(Clone, Debug, Default)]
pub struct Comparison {
    /// In the source.
    pub rows: u64,
    pub differs: bool,
    pub keys: BTreeSet<Key>,
    /// `keys` are all that differ.
    pub complete: bool,
    /// Rows that only the target has, and that the spec says to keep.
    pub kept: u64,
}

/// Which of the rows that the source lacks are no difference.
#[derive(Clone, Copy, PartialEq)]
pub enum Extras {
    None,
    /// Those that Tailrace never wrote.
    Adopted,
    /// A TRUNCATE that was ignored may have left any of them.
    All,
}

/// One end's rows of one key. In a table with no key, those are the copies of one row.
#[derive(Default)]
pub struct Group {
    pub key: Key,
    pub rows: i64,
    /// Of the rows' hashes.
    pub sum: i128,
    /// One of them has no `__transaction_order`.
    pub is_adopted: bool,
}

impl Extras {
    pub fn of(table: &Table, policy: OnExistingTable) -> Self {
        if table.is_streamed() && table.loading.truncates == Truncates::Ignore {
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
    /// An end that lacks the key gives an empty group.
    pub fn weigh(&mut self, extras: Extras, source: Group, target: Group) {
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
        self.keys.extend((!key.is_empty() && !self.is_full()).then_some(key));
    }

    pub fn is_full(&self) -> bool {
        self.keys.len() >= MOST_KEYS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_row_that_the_source_lacks_is_kept() {
        let group = |rows: i64, hash: i128, is_adopted| Group { key: vec![None], rows, sum: hash, is_adopted };
        for (extras, source, target, (differs, kept)) in [
            (Extras::None, group(0, 0, false), group(1, 7, true), (true, 0)),
            (Extras::Adopted, group(0, 0, false), group(1, 7, true), (false, 1)),
            (Extras::Adopted, group(0, 0, false), group(1, 7, false), (true, 0)),
            (Extras::All, group(0, 0, false), group(1, 7, false), (false, 1)),
            (Extras::All, group(1, 8, false), group(1, 7, true), (true, 0)),
            (Extras::All, group(1, 8, false), group(0, 0, false), (true, 0)),
        ] {
            let mut comparison = Comparison::default();
            comparison.weigh(extras, source, target);
            assert_eq!((comparison.differs, comparison.kept), (differs, kept));
        }
    }
}
