//! Columns that a table keeps after the source has dropped or retyped them.
//!
//! A kept column stays in [`Table::columns`], marked as dropped. So a connector needs no rule of its own: it sees a
//! column that is NULL in every new row, and that may have been renamed.

use super::{Column, ColumnId, ColumnKind, DroppedColumn, DroppedColumns, PARTITION_COLUMN, Table};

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
                && self.matching_column(earlier, column).is_none()
                && !self.hides(earlier, column)
            {
                self.keep(earlier, position, false);
            }
        }
    }

    /// For a reload that keeps rows: a column whose new type cannot hold the old values gets a kept one beside it.
    pub fn keep_retyped_columns(&mut self, earlier: &Table) {
        for (position, column) in earlier.columns.iter().enumerate() {
            let is_retyped = self.matching_column(earlier, column).is_some_and(|now| !now.holds_values_of(column));
            // A reload blanks these.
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

impl Column {
    /// Whether every value of `earlier` converts to this column's type with nothing lost.
    pub fn holds_values_of(&self, earlier: &Column) -> bool {
        if (self.kind, &self.canonical_type) == (earlier.kind, &earlier.canonical_type) {
            return true;
        }
        match (self.kind, earlier.kind) {
            (ColumnKind::Text, ColumnKind::Text) if self.canonical_type.starts_with("character varying(") => {
                earlier.modifier().is_some() && self.modifier() >= earlier.modifier()
            }
            (ColumnKind::Text | ColumnKind::Other, _)
                if ["text", "character varying"].contains(&&*self.canonical_type) =>
            {
                true
            }
            (ColumnKind::Other, narrow) if self.canonical_type == "numeric" => narrow.digits().is_some(),
            (ColumnKind::TimestampTz, ColumnKind::Timestamp) => self.modifier().is_none(),
            (wide, narrow) if wide == narrow => {
                matches!(wide, ColumnKind::Time | ColumnKind::Timestamp | ColumnKind::TimestampTz)
                    && self.modifier().is_none()
            }
            (wide, narrow) => wide.holds(narrow),
        }
    }

    /// The 3 of `character varying(3)`.
    fn modifier(&self) -> Option<u32> {
        self.canonical_type.split(['(', ')']).nth(1)?.parse().ok()
    }
}

impl ColumnKind {
    /// Whether it is the same kind, or a wider kind of number.
    pub fn holds(self, narrow: ColumnKind) -> bool {
        match (self.digits(), narrow.digits()) {
            _ if self == narrow => true,
            (Some(wide), Some(narrow)) if matches!(self, ColumnKind::Decimal { .. }) => {
                wide.0 >= narrow.0 && wide.1 >= narrow.1
            }
            (Some((wide, _)), Some((narrow, fraction))) => wide > narrow && fraction == 0,
            _ => (self, narrow) == (ColumnKind::Float64, ColumnKind::Float32),
        }
    }

    /// Of an exact number: how many digits it can have before its decimal point, and how many after.
    pub fn digits(self) -> Option<(u8, u8)> {
        match self {
            ColumnKind::Int16 => Some((5, 0)),
            ColumnKind::Int32 => Some((10, 0)),
            ColumnKind::Int64 => Some((19, 0)),
            ColumnKind::Decimal { precision, scale } => Some((precision.saturating_sub(scale), scale)),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Generation, LoadingMode};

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

    #[test]
    fn only_a_type_that_loses_nothing_holds_the_old_values() {
        let column =
            |(kind, name): (ColumnKind, &str)| Column { kind, canonical_type: name.into(), ..Column::text(1, "") };
        let decimal = |precision, scale| ColumnKind::Decimal { precision, scale };
        let ladders = [
            [(ColumnKind::Int32, "integer"), (decimal(12, 2), "numeric(12,2)"), (ColumnKind::Other, "numeric")],
            [
                (ColumnKind::Text, "character varying(3)"),
                (ColumnKind::Text, "character varying(10)"),
                (ColumnKind::Text, "text"),
            ],
            [(decimal(6, 2), "numeric(6,2)"), (decimal(8, 4), "numeric(8,4)"), (ColumnKind::Text, "text")],
            [
                (ColumnKind::Time, "time(0) without time zone"),
                (ColumnKind::Time, "time without time zone"),
                (ColumnKind::Text, "text"),
            ],
        ];
        for ladder in ladders.map(|ladder| ladder.map(column)) {
            for (wide, narrow) in (0..3).flat_map(|wide| (0..3).map(move |narrow| (wide, narrow))) {
                assert_eq!(ladder[wide].holds_values_of(&ladder[narrow]), wide >= narrow, "{ladder:?} {wide} {narrow}");
            }
        }
    }
}
