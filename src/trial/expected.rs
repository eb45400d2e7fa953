//! Works out which rows a target table must hold. No I/O.
//!
//! It applies one change at a time, and shares no code with the loader, so that it cannot share the loader's mistakes.

use super::script::{Row, UNCHANGED};
use crate::model::{Op, Table, Truncates, metadata};

#[derive(Default)]
pub struct Expected {
    /// Every row of the target table, with `__deleted` and `__op` if the table has them.
    pub rows: Vec<Row>,
    /// The source's rows, from which an update gets the large values that it does not send.
    pub source: Vec<Row>,
    /// The target is plain files. It never changes a row, and never looks up a value in one.
    is_write_only: bool,
    has_snapshot: bool,
}

impl Expected {
    pub fn new(is_write_only: bool) -> Self {
        Self { is_write_only, ..Self::default() }
    }

    pub fn snapshot(&mut self, table: &Table, rows: &[(Op, Row)]) {
        let before = self.source.clone();
        if self.has_snapshot {
            self.truncate(table);
        }
        self.has_snapshot = true;
        self.apply(table, rows);
        self.add_versions(table, &before);
    }

    /// The changes are those of one transaction.
    pub fn load(&mut self, table: &Table, changes: &[(Op, Row)]) {
        let truncates = changes.iter().any(|(op, _)| *op == Op::Truncate);
        let before = if truncates { Vec::new() } else { self.source.clone() };
        self.apply(table, changes);
        self.add_versions(table, &before);
    }

    /// An `Scd2` table gets a row for each of the source's rows that is not among those from `before`.
    fn add_versions(&mut self, table: &Table, before: &[Row]) {
        if table.keeps_versions() {
            self.rows.extend(self.source.iter().filter(|row| !before.contains(row)).cloned());
        }
    }

    fn apply(&mut self, table: &Table, changes: &[(Op, Row)]) {
        if self.is_write_only {
            self.source.clear();
        }
        let mut moved = None;
        for (op, row) in changes {
            match op {
                Op::Truncate if table.loading.truncates == Truncates::Ignore => {}
                Op::Truncate => self.truncate(table),
                Op::Delete => drop(self.delete(table, row)),
                Op::Before => moved = self.delete(table, row),
                Op::Snapshot | Op::Insert | Op::Update => self.write(table, *op, row.clone(), moved.take()),
            }
        }
    }

    /// Applies a change of columns to the existing rows.
    pub fn alter(&mut self, change: &dyn Fn(&mut Row)) {
        if !self.is_write_only {
            self.rows.iter_mut().chain(&mut self.source).for_each(change);
        }
    }

    fn truncate(&mut self, table: &Table) {
        self.source.clear();
        if table.is_append_only() {
            self.store(table, Op::Truncate, Row::new());
        } else if table.has_soft_deletes() {
            self.rows.iter_mut().for_each(|row| mark_deleted(row, true));
        } else if !table.keeps_versions() {
            self.rows.clear();
        }
    }

    /// Returns the row that the source had.
    fn delete(&mut self, table: &Table, key: &Row) -> Option<Row> {
        if table.is_append_only() {
            self.store(table, Op::Delete, key.clone());
        } else if !table.keeps_versions()
            && let Some(old) = take(table, &mut self.rows, key).filter(|_| table.has_soft_deletes())
        {
            self.store(table, Op::Delete, old);
        }
        take(table, &mut self.source, key)
    }

    fn write(&mut self, table: &Table, op: Op, mut row: Row, mut old: Option<Row>) {
        if !table.key.is_empty() {
            old = old.or(take(table, &mut self.source, &row));
            if !table.is_append_only() && !table.keeps_versions() {
                take(table, &mut self.rows, &row);
            }
        }
        let unchanged: Vec<_> = row.extract_if(.., |_, value| value == UNCHANGED).collect();
        let mut old = old.unwrap_or_default();
        row.extend(unchanged.iter().filter_map(|(name, _)| old.remove_entry(name)));
        self.source.push(row.clone());
        if !table.keeps_versions() {
            self.store(table, op, row);
        }
    }

    fn store(&mut self, table: &Table, op: Op, mut row: Row) {
        if table.is_append_only() {
            row.insert(metadata::OP.into(), op.as_str().into());
        }
        if table.is_append_only() || table.has_soft_deletes() {
            mark_deleted(&mut row, matches!(op, Op::Delete | Op::Truncate));
        }
        self.rows.push(row);
    }
}

fn mark_deleted(row: &mut Row, is_deleted: bool) {
    row.insert(metadata::DELETED.into(), if is_deleted { "t" } else { "f" }.into());
}

/// Removes one row with this key. In a table without a key, all values must be equal.
fn take(table: &Table, rows: &mut Vec<Row>, key: &Row) -> Option<Row> {
    let columns = if table.key.is_empty() { table.columns.clone() } else { table.key_columns() };
    let has_key = |row: &Row| columns.iter().all(|column| row.get(&column.target) == key.get(&column.target));
    rows.iter().position(has_key).map(|index| rows.remove(index))
}

#[cfg(test)]
mod tests {
    use super::{super::script::row, *};
    use crate::model::{ColumnKind, Deletes, LoadingMode, Op::*};

    /// The rows after a snapshot of two, a key change, a delete and an insert. Each is its values in order of name.
    fn outcome(edit: fn(&mut Table), is_write_only: bool) -> Vec<String> {
        let mut table = Table::sample(&[ColumnKind::Int32, ColumnKind::Text], 1);
        edit(&mut table);
        let rows = |rows: &[(Op, &str)]| rows.iter().map(|(op, text)| (*op, row(&table, text))).collect::<Vec<_>>();
        let mut expected = Expected::new(is_write_only);
        expected.snapshot(&table, &rows(&[(Snapshot, "1|a"), (Snapshot, "2|b")]));
        expected.load(&table, &rows(&[(Before, "1"), (Update, "3|="), (Delete, "2"), (Insert, "1|c")]));
        expected.rows.into_iter().map(|row| row.into_values().collect::<Vec<_>>().join(" ")).collect()
    }

    #[test]
    fn each_mode_keeps_what_the_manual_says() {
        assert_eq!(outcome(|_| {}, false), ["3 a", "1 c"]);
        assert_eq!(outcome(|table| table.loading.deletes = Deletes::Soft, false), ["f 3 a", "t 2 b", "f 1 c"]);
        assert_eq!(outcome(|table| table.loading.mode = LoadingMode::Scd2, false), ["1 a", "2 b", "3 a", "1 c"]);
        let history = |table: &mut Table| table.loading.mode = LoadingMode::AppendOnly;
        assert_eq!(
            outcome(history, false),
            ["f snapshot 1 a", "f snapshot 2 b", "t delete 1", "f update 3 a", "t delete 2", "f insert 1 c"]
        );
        assert_eq!(outcome(history, true)[3], "f update 3");
    }
}
