//! Decides which rows of a target table survive a reload. Every connector follows these rules.
//!
//! History, soft-deleted rows and adopted rows exist only in the target. If a reload lost them, no snapshot could bring
//! them back.

use super::{BackfillMode, Error, LoadingMode, OnExistingTable, Reason, SchemaDiff, Table, TableName, Truncates};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeptRows {
    Nothing,
    /// The snapshot was skipped, so all rows stay as they are.
    Untouched,
    /// All rows stay, and a `truncate` row marks where the new snapshot begins.
    History,
    /// All versions stay, and the current ones end unless the snapshot has them.
    Versions,
    /// Rows whose keys are not in the snapshot stay, and are marked as deleted.
    SoftDeleted,
    /// Rows whose keys are not in the snapshot stay as they are.
    Unreplaced,
    /// Rows whose keys are not in the snapshot stay only if Tailrace never wrote them. Such rows have no
    /// `__transaction_order`.
    Adopted,
}

impl KeptRows {
    /// `earlier` is the table that this River last loaded into the same target table. `adopts` is true if the target
    /// table holds rows that something else wrote, and this load takes it over.
    pub fn of(earlier: Option<&Table>, table: &Table, policy: OnExistingTable, adopts: bool) -> Self {
        if table.backfill_mode == BackfillMode::Skipped && (earlier.is_some() || policy != OnExistingTable::Replace) {
            return Self::Untouched;
        }
        let earlier = earlier.filter(|_| table.backfill_mode != BackfillMode::DiscardHistory);
        if table.is_append_only() {
            return if adopts || earlier.is_some_and(Table::is_append_only) { Self::History } else { Self::Nothing };
        }
        if adopts {
            return Self::Unreplaced;
        }
        let has_history_of_another_kind =
            |earlier: &Table| earlier.is_append_only() || earlier.keeps_versions() && !table.keeps_versions();
        let Some(earlier) =
            earlier.filter(|earlier| !has_history_of_another_kind(earlier) && table.has_key_of(earlier))
        else {
            return Self::Nothing;
        };
        let has_key = !table.key.is_empty();
        if has_key && (earlier.ignores_truncates() && table.ignores_truncates() || table.has_kept_partitions()) {
            Self::Unreplaced
        } else if earlier.has_soft_deletes() && table.has_soft_deletes() {
            Self::SoftDeleted
        } else if has_key && policy == OnExistingTable::Adopt && table.merges_changes() {
            Self::Adopted
        } else if earlier.keeps_versions() {
            Self::Versions
        } else {
            Self::Nothing
        }
    }
}

impl Table {
    pub fn keeps_history(&self) -> bool {
        self.is_append_only() || self.has_soft_deletes() || self.keeps_versions()
    }

    /// Whether a change is applied to the row that the target has for it.
    pub fn merges_changes(&self) -> bool {
        matches!(self.loading.mode, LoadingMode::UpsertMerge | LoadingMode::Scd2)
    }

    /// Whether the target keeps rows that the source has removed. A resync cannot repair a missed change to such a row.
    pub fn keeps_removed_rows(&self) -> bool {
        self.keeps_history() || self.ignores_truncates() || self.has_kept_partitions()
    }

    /// Whether rows stay in the target as live ones after a TRUNCATE on the source.
    pub fn ignores_truncates(&self) -> bool {
        self.merges_changes() && self.loading.truncates == Truncates::Ignore
    }

    /// Whether the rows of `earlier` can be found by this table's key. Its columns may have been renamed.
    pub fn has_key_of(&self, earlier: &Table) -> bool {
        let diff = SchemaDiff::between(earlier, self);
        let earlier_key = earlier.key_columns().into_iter().map(|column| Some(diff.successor(&column)?.id));
        earlier_key.eq(self.key.iter().copied().map(Some)) && self.derives_key_like(earlier)
    }

    /// Describes the rows that would be lost if this table replaced `earlier` in the target, if there are any.
    pub fn would_discard(&self, earlier: &Table) -> Option<&'static str> {
        if self.backfill_mode == BackfillMode::DiscardHistory || self.target != earlier.target {
            return None;
        }
        let same_membership = self.is_member() == earlier.is_member();
        if earlier.is_append_only() && !(self.is_append_only() && same_membership) {
            Some("its AppendOnly history")
        } else if earlier.keeps_versions() && !(self.keeps_versions() && same_membership && self.has_key_of(earlier)) {
            Some("its Scd2 history")
        } else if earlier.has_soft_deletes()
            && !(self.has_soft_deletes() && same_membership && self.has_key_of(earlier))
        {
            Some("its soft-deleted rows")
        } else {
            None
        }
    }
}

/// Creates the error for a table that is stopped to protect `rows`, a description from [`Table::would_discard`].
pub fn history_at_risk(table: &TableName, rows: &str) -> Error {
    Error::new(
        Reason::HistoryAtRisk,
        format!("{table} is stopped, because loading it with its current settings and columns would discard {rows}"),
        format!(
            "Undo the change, or give the table another targetName. To discard those rows, run `tailrace history \
             restart RIVER {table} --discard-history`, or apply a restartHistoricalLoad with discardHistory."
        ),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{ColumnKind, Deletes, Generation};

    fn table(mode: LoadingMode, deletes: Deletes, key: usize, generation: i64) -> Table {
        let mut table = Table::sample(&[ColumnKind::Int32; 2], key);
        table.loading.mode = mode;
        table.loading.deletes = deletes;
        table.generation = Generation(generation);
        table
    }

    #[test]
    fn history_is_either_kept_or_named_as_discarded() {
        use {Deletes::*, LoadingMode::*};
        let modes = [(AppendOnly, Hard), (UpsertMerge, Soft), (UpsertMerge, Hard), (Overwrite, Hard), (Scd2, Hard)];
        for (was, is, key) in modes.iter().flat_map(|was| modes.map(|is| [0, 1, 2].map(|key| (was, is, key)))).flatten()
        {
            let (earlier, now) = (table(was.0, was.1, 1, 1), table(is.0, is.1, key, 3));
            let kept = KeptRows::of(Some(&earlier), &now, OnExistingTable::Fail, false);
            let is_lost = earlier.keeps_history() && kept == KeptRows::Nothing;
            assert_eq!(now.would_discard(&earlier).is_some(), is_lost, "{was:?} to {is:?} with a key of {key}");
            assert_eq!(Table { backfill_mode: BackfillMode::DiscardHistory, ..now }.would_discard(&earlier), None);
        }
    }

    #[test]
    fn a_renamed_key_is_the_same_key() {
        let earlier = table(LoadingMode::UpsertMerge, Deletes::Soft, 1, 1);
        let mut now = Table { generation: Generation(3), ..earlier.clone() };
        now.columns[0].name = "renamed".into();
        now.columns[0].target = "renamed".into();
        assert_eq!(KeptRows::of(Some(&earlier), &now, OnExistingTable::Fail, false), KeptRows::SoftDeleted);
    }
}
