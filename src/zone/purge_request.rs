//! The zone's record that a table hides a column whose earlier values it may still hold. Nothing here does I/O. This
//! type is stored in zone checkpoints.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::{BatchId, Column, ColumnId, Table, TableName, TrackedTable};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PurgeRequest {
    /// The definition whose rules hide the columns.
    pub table: Arc<Table>,
    /// The highest column id that the source had given out. A later column is not affected, whatever its name.
    last_column: ColumnId,
    /// No later batch has the values.
    pub batch: BatchId,
    pub requested_ms: i64,
    /// When the zone was known to be free of the values.
    pub done_ms: Option<i64>,
}

impl PurgeRequest {
    /// Returns a request if `tracked` hides something that `earlier` did not.
    pub(super) fn new(earlier: Option<&Table>, tracked: &TrackedTable, batch: BatchId, now_ms: i64) -> Option<Self> {
        let table = &tracked.table;
        let hidden_before = earlier.map(hidden_columns).unwrap_or_default();
        let hides_more = hidden_columns(table).iter().any(|hidden| !hidden_before.contains(hidden));
        hides_more.then(|| Self {
            table: table.clone(),
            last_column: tracked.fingerprint.last_attribute,
            batch,
            requested_ms: now_ms,
            done_ms: None,
        })
    }

    pub(super) fn under_name(&self, name: &TableName) -> Self {
        Self { table: Table { name: name.clone(), ..(*self.table).clone() }.into(), ..self.clone() }
    }

    /// The names of the columns that the table hides.
    pub fn column_names(&self) -> Vec<&str> {
        let mut names: Vec<_> = hidden_columns(&self.table).into_iter().map(|(name, _)| name).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// Returns the columns of another definition of the table whose values must go.
    pub fn columns_of(&self, earlier: &Table) -> Vec<ColumnId> {
        if earlier.name != self.table.name || earlier.generation > self.table.generation {
            return Vec::new();
        }
        let kept = earlier.columns.iter().filter(|column| column.is_dropped() && self.table.hides(earlier, column));
        let existed = |column: &&Column| earlier.generation < self.table.generation || column.id <= self.last_column;
        self.table.newly_hidden(earlier).into_iter().chain(kept).filter(existed).map(|column| column.id).collect()
    }

    /// Removes the values that a definition itself holds: the defaults that its older rows have. Returns whether it
    /// had any.
    pub(super) fn scrub(&self, table: &mut Arc<Table>) -> bool {
        let hidden = self.columns_of(table);
        let has_value = |column: &Column| hidden.contains(&column.id) && column.value_in_older_rows.is_some();
        if !table.columns.iter().any(has_value) {
            return false;
        }
        for column in Arc::make_mut(table).columns.iter_mut().filter(|column| has_value(column)) {
            column.value_in_older_rows = None;
        }
        true
    }

    pub(super) fn scrub_tracked(&self, tracked: &mut Arc<TrackedTable>) -> bool {
        let mut table = tracked.table.clone();
        let had_values = self.scrub(&mut table);
        if had_values {
            Arc::make_mut(tracked).table = table;
        }
        had_values
    }
}

/// The name of each column that a rule hides, and whether the rule hashes it.
fn hidden_columns(table: &Table) -> Vec<(&str, bool)> {
    let shaping = &table.shaping;
    let hashed = table.columns.iter().filter(|column| shaping.hashing(column.id).is_some());
    let hidden = shaping.hidden.values().chain(&shaping.hidden_and_absent).map(|name| (name.as_str(), false));
    hidden.chain(hashed.map(|column| (column.name.as_str(), true))).collect()
}
