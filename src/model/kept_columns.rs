//! Columns that a table keeps after the source has dropped or retyped them.
//!
//! A kept column stays in [`Table::columns`], marked as dropped. A connector therefore needs no special handling: it
//! sees an ordinary column that is NULL in every new row, and that may have been renamed.

use super::{ColumnId, DroppedColumn, DroppedColumns, PARTITION_COLUMN, SchemaDiff, Table, TypeChange};

/// The highest number that PostgreSQL gives to a column.
const LAST_SOURCE_ID: ColumnId = 1600;
/// Columns that are kept across a resync get ids from here on, because the new snapshot may reuse their old ids.
const FIRST_KEPT_ID: ColumnId = 28_000;
/// The longest name that leaves room for the `__old` suffix and a number within PostgreSQL's limit of 63 bytes.
const LONGEST_STEM: usize = 52;

#[derive(Clone, Copy, PartialEq)]
enum KeptBecause {
    Dropped,
    Retyped,
}

impl Table {
    pub fn keeps_dropped_columns(&self) -> bool {
        self.loading.dropped_columns.map_or(self.keeps_history(), |policy| policy == DroppedColumns::Keep)
    }

    /// Returns a copy with only the columns that the source still has.
    pub fn without_dropped_columns(&self) -> Table {
        Table { columns: self.columns.iter().filter(|column| !column.is_dropped()).cloned().collect(), ..self.clone() }
    }

    /// Adds the columns of `earlier` that the source has since dropped, if `droppedColumns` says to keep them.
    pub fn keep_dropped_columns(&mut self, earlier: &Table) {
        for (index, column) in earlier.columns.iter().enumerate() {
            let is_wanted = self.keeps_dropped_columns() || column.dropped.is_some_and(|dropped| dropped.retyped);
            let is_from_source = column.id <= LAST_SOURCE_ID || column.is_dropped();
            // The members of a `mergeInto` share columns by name, so a new column of the same name replaces the old
            // one.
            let is_taken_over = self.is_member() && self.has_column_named(&column.target);
            if is_wanted
                && is_from_source
                && !is_taken_over
                && SchemaDiff::between(earlier, self).successor(column).is_none()
                && !self.hides(earlier, column)
            {
                self.keep_column(earlier, index, KeptBecause::Dropped);
            }
        }
    }

    /// Adds a kept column for the old values of each column whose new type cannot hold them. Call this for a resync
    /// that keeps rows in the target.
    pub fn keep_retyped_columns(&mut self, earlier: &Table) {
        for (index, column) in earlier.columns.iter().enumerate() {
            let pair = SchemaDiff::between(earlier, self).pair(column);
            let is_retyped = pair.is_some_and(|pair| pair.type_change() == TypeChange::Retyped);
            // A reload clears these columns, so there is nothing to keep.
            let is_hidden = self.hides(earlier, column) || earlier.shaping.hashing(column.id).is_some();
            if is_retyped && !is_hidden && !self.is_member() {
                self.keep_column(earlier, index, KeptBecause::Retyped);
            }
        }
    }

    fn keep_column(&mut self, earlier: &Table, index: usize, because: KeptBecause) {
        let retyped = because == KeptBecause::Retyped;
        let mut column = earlier.columns[index].clone();
        column.dropped.get_or_insert(DroppedColumn { generation: earlier.generation, id: column.id, retyped });
        if self.generation != earlier.generation && column.id < FIRST_KEPT_ID {
            let used = self.columns.iter().chain(&earlier.columns).map(|column| column.id);
            column.id = used.filter(|&id| id < PARTITION_COLUMN).fold(FIRST_KEPT_ID, |next, id| next.max(id + 1));
            column.value_in_older_rows = None;
        }
        if self.has_column_named(&column.target) {
            column.target = self.name_for_old_values(earlier, &column.target);
        }
        // The `__source` column of a member must stay last.
        let last = self.columns.len() - usize::from(self.is_member());
        self.columns.insert(if retyped { last } else { index.min(last) }, column);
    }

    fn name_for_old_values(&self, earlier: &Table, name: &str) -> String {
        let stem = &name[..name.floor_char_boundary(LONGEST_STEM)];
        let suffix = if name.chars().any(char::is_lowercase) { "__old" } else { "__OLD" };
        let mut candidate = format!("{stem}{suffix}");
        for number in 2.. {
            if !self.has_column_named(&candidate) && !earlier.has_column_named(&candidate) {
                break;
            }
            candidate = format!("{stem}{suffix}_{number}");
        }
        candidate
    }

    /// Ignores case, because many targets do.
    fn has_column_named(&self, name: &str) -> bool {
        let own = self.columns.iter().map(|column| &column.target);
        let calculated = self.shaping.calculated.iter().map(|column| &column.target);
        own.chain(calculated).any(|own| own.to_lowercase() == name.to_lowercase())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Column, ColumnKind, Generation, LoadingMode};

    fn history(generation: i64) -> Table {
        let mut table = Table::sample(&[ColumnKind::Int32, ColumnKind::Bool, ColumnKind::Text], 1);
        table.loading.mode = LoadingMode::AppendOnly;
        table.generation = Generation(generation);
        table.columns[1].canonical_type = "boolean".into();
        table
    }

    fn names(table: &Table) -> Vec<&str> {
        table.columns.iter().map(|column| column.target.as_str()).collect()
    }

    #[test]
    fn a_dropped_column_is_kept_and_renamed_when_its_name_is_reused() {
        let (first, mut second) = (history(1), history(1));
        second.columns.remove(1);
        let mut third = second.clone();
        second.keep_dropped_columns(&first);
        assert_eq!(names(&second), ["c1", "c2", "c3"]);

        third.columns.push(Column { target: "c2".into(), ..Column::text(4, "c2") });
        third.keep_dropped_columns(&second);
        assert_eq!(names(&third), ["c1", "c2__old", "c3", "c2"]);
        assert_eq!(third.matching_column(&first, &first.columns[1]).unwrap().target, "c2__old");
        assert_eq!(first.matching_column(&third, &third.columns[3]), None);
    }

    #[test]
    fn a_retyped_column_keeps_its_old_values_even_if_the_table_is_recreated() {
        for oid in [1, 2] {
            let (first, mut second) = (history(1), Table { source_id: oid, ..history(3) });
            second.columns[1].kind = ColumnKind::Int32;
            second.columns[1].canonical_type = "integer".into();
            let mut third = Table { source_id: 9, generation: Generation(5), ..second.clone() };
            second.keep_retyped_columns(&first);
            assert_eq!(names(&second), ["c1", "c2", "c3", "c2__old"]);
            assert_eq!(second.matching_column(&first, &first.columns[1]).unwrap().target, "c2__old");
            assert_eq!(first.matching_column(&second, &second.columns[1]), None);

            third.keep_dropped_columns(&second);
            assert_eq!(third.columns[3], second.columns[3]);
            assert_eq!(second.matching_column(&third, &third.columns[1]), Some(&second.columns[1]));
        }
    }

    #[test]
    fn a_hidden_column_is_not_kept() {
        let (first, mut second) = (history(1), history(1));
        second.columns.pop();
        second.shaping.hidden_and_absent.push("c3".into());
        second.keep_dropped_columns(&first);
        assert_eq!(names(&second), ["c1", "c2"]);
    }
}
