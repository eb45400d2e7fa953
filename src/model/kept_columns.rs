//! Columns that a table keeps after the source has dropped or retyped them.
//!
//! A kept column stays in [`Table::columns`], marked as dropped. So a connector needs no rule of its own: it sees a
//! column that is NULL in every new row, and that may have been renamed.

use super::{ColumnId, DroppedColumn, DroppedColumns, PARTITION_COLUMN, SchemaDiff, Table, TypeChange};

/// PostgreSQL gives a table's columns no higher number.
const LAST_SOURCE_ID: ColumnId = 1600;
/// Columns that are kept through a reload are numbered from here, since the new snapshot may use their old ids.
const FIRST_KEPT_ID: ColumnId = 28_000;
/// Leaves room for the suffix within PostgreSQL's 63 bytes.
const LONGEST_STEM: usize = 52;

impl Table {
    pub fn keeps_dropped_columns(&self) -> bool {
        self.loading.dropped_columns.map_or(self.keeps_history(), |policy| policy == DroppedColumns::Keep)
    }

    /// With only the columns that the source has.
    pub fn without_dropped_columns(&self) -> Table {
        Table { columns: self.columns.iter().filter(|column| !column.is_dropped()).cloned().collect(), ..self.clone() }
    }

    /// Adds the columns of `earlier` that the source has dropped since, as far as `droppedColumns` keeps them.
    pub fn keep_dropped_columns(&mut self, earlier: &Table) {
        for (position, column) in earlier.columns.iter().enumerate() {
            let is_wanted = self.keeps_dropped_columns() || column.dropped.is_some_and(|dropped| dropped.retyped);
            let is_from_source = column.id <= LAST_SOURCE_ID || column.is_dropped();
            // The members of a `mergeInto` share columns by name, so there a new column takes the old one over.
            let is_taken_over = self.is_member() && self.has_column_named(&column.target);
            if is_wanted
                && is_from_source
                && !is_taken_over
                && SchemaDiff::between(earlier, self).successor(column).is_none()
                && !self.hides(earlier, column)
            {
                self.keep(earlier, position, false);
            }
        }
    }

    /// For a reload that keeps rows: a column whose new type cannot hold the old values gets a kept one beside it.
    pub fn keep_retyped_columns(&mut self, earlier: &Table) {
        for (position, column) in earlier.columns.iter().enumerate() {
            let pair = SchemaDiff::between(earlier, self).pair(column);
            let is_retyped = pair.is_some_and(|pair| pair.type_change() == TypeChange::Retyped);
            // A reload clears these columns, so there is nothing to keep.
            let is_hidden = self.hides(earlier, column) || earlier.shaping.hashing(column.id).is_some();
            if is_retyped && !is_hidden && !self.is_member() {
                self.keep(earlier, position, true);
            }
        }
    }

    fn keep(&mut self, earlier: &Table, position: usize, retyped: bool) {
        let mut column = earlier.columns[position].clone();
        column.dropped.get_or_insert(DroppedColumn { generation: earlier.generation, id: column.id, retyped });
        if self.generation != earlier.generation && column.id < FIRST_KEPT_ID {
            let used = self.columns.iter().chain(&earlier.columns).map(|column| column.id);
            column.id = used.filter(|&id| id < PARTITION_COLUMN).fold(FIRST_KEPT_ID, |next, id| next.max(id + 1));
            column.value_in_older_rows = None;
        }
        if self.has_column_named(&column.target) {
            column.target = self.name_for_old_values(earlier, &column.target);
        }
        // `__source` stays last.
        let last = self.columns.len() - usize::from(self.is_member());
        self.columns.insert(if retyped { last } else { position.min(last) }, column);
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

    /// Many targets take no notice of case.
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
        (table.loading.mode, table.generation) = (LoadingMode::AppendOnly, Generation(generation));
        table.columns[1].canonical_type = "boolean".into();
        table
    }

    fn names(table: &Table) -> Vec<&str> {
        table.columns.iter().map(|column| column.target.as_str()).collect()
    }

    #[test]
    fn a_dropped_column_stays_and_gives_way_to_a_new_one_of_its_name() {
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
    fn a_retyped_column_leaves_its_values_in_a_kept_one_whichever_table_follows() {
        for oid in [1, 2] {
            let (first, mut second) = (history(1), Table { source_id: oid, ..history(3) });
            (second.columns[1].kind, second.columns[1].canonical_type) = (ColumnKind::Int32, "integer".into());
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
