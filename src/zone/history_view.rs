//! The history view: what the retained batches show about the tables at one position. A restore or a change of position
//! is planned from it. Nothing here does I/O.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use super::{Entry, Part, ZoneState, manifest::Manifest};
use crate::model::{BackfillMode, BatchId, Generation, Position, Table, TableName, TrackedTable};

#[derive(Default)]
pub struct HistoryView {
    pub position: Position,
    /// The last batch with no commit at or after the position.
    pub batch: BatchId,
    /// The first position from which the batches have all commits, and the time when the batch that reached it was
    /// written.
    pub start: Option<(Position, i64)>,
    /// The batches have the commits before this position.
    pub end: Position,
    /// For each generation that has lost a file of changes, the position before which its changes are incomplete.
    pub gaps: HashMap<Generation, Position>,
    pub generations: BTreeMap<Generation, GenerationHistory>,
    /// The tables that the River first saw after the position.
    pub tables_added_later: HashSet<TableName>,
    replayed: ZoneState,
}

/// One generation of a streamed table.
pub struct GenerationHistory {
    /// The table with the columns that it had at the view's position.
    pub table: Arc<Table>,
    pub first_batch: BatchId,
    pub last_change_batch: BatchId,
    pub snapshot: Vec<(BatchId, Arc<Part>)>,
    /// The position of its snapshot, once that is complete.
    pub snapshot_position: Option<Position>,
    /// Whether the retained files lack some of the source's rows, because the backfill was skipped or a file has
    /// expired.
    pub is_incomplete: bool,
    /// The position up to which its changes were captured, if it has ended.
    pub until: Option<Position>,
    /// Whether it ended because the table was dropped or skipped.
    pub was_dropped_or_skipped: bool,
}

impl HistoryView {
    pub(super) fn new(position: Position) -> Self {
        Self { position, ..Self::default() }
    }

    /// Adds the next manifest to the view. `file_exists` says whether a data file is still in the zone.
    pub(super) fn apply(&mut self, manifest: &Manifest, file_exists: impl Fn(&str) -> bool) {
        let captured = manifest.captured().unwrap_or(self.end);
        if captured < self.end {
            // Positions only go back when the source is another server. The earlier ones cannot be compared with its
            // own.
            *self = Self::new(self.position);
        }
        self.replayed.apply(manifest);
        for entry in &manifest.entries {
            match entry {
                Entry::Table(tracked) => self.apply_table(tracked, manifest.batch),
                Entry::StreamReset | Entry::LogReadingStopped => {
                    for history in self.generations.values_mut() {
                        history.until.get_or_insert(self.end);
                    }
                }
                Entry::PatternsExpanded { tables, .. } if captured > self.position => {
                    self.tables_added_later.extend(tables.iter().cloned())
                }
                Entry::Snapshot { table, generation, .. } => {
                    let snapshot =
                        self.replayed.generation(table, *generation).and_then(|state| state.snapshot.as_ref());
                    if let Some(snapshot) = snapshot.filter(|snapshot| snapshot.done_in_batch.is_some())
                        && let Some(history) = self.generations.get_mut(generation)
                    {
                        history.snapshot_position = Some(snapshot.position);
                    }
                }
                _ => {}
            }
        }
        for part in &manifest.parts {
            let is_gone = part.file().is_some_and(|key| !file_exists(key));
            if is_gone && part.is_changes() {
                self.gaps.insert(part.generation, captured);
            }
            match self.generations.get_mut(&part.generation) {
                Some(history) if part.is_changes() => history.last_change_batch = manifest.batch,
                Some(history) if part.is_snapshot() => {
                    history.is_incomplete |= is_gone;
                    history.snapshot.push((manifest.batch, Arc::new(part.clone())));
                }
                _ => {}
            }
        }
        self.end = captured;
        self.start = self.start.or(manifest.captured().map(|position| (position, manifest.written_ms)));
        if captured <= self.position {
            self.batch = manifest.batch;
        }
    }

    /// Returns the position from which every change of this generation is retained.
    pub fn changes_retained_from(&self, generation: Generation) -> Position {
        let start = self.start.map_or(Position::MAX, |(start, _)| start);
        start.max(self.gaps.get(&generation).copied().unwrap_or(Position::START))
    }

    /// Returns the first and the last position to which a generation can be restored from its snapshot and its changes.
    pub fn restorable_range(&self, history: &GenerationHistory) -> Option<(Position, Position)> {
        let first = history.snapshot_position?;
        let last = history.until.unwrap_or(self.end);
        let is_complete = !history.is_incomplete && first >= self.changes_retained_from(history.table.generation);
        (is_complete && first <= last).then_some((first, last))
    }

    fn apply_table(&mut self, tracked: &TrackedTable, batch: BatchId) {
        let table = tracked.table.without_dropped_columns();
        let Some(history) = self.generations.get_mut(&table.generation) else {
            self.start_generation(table, tracked, batch);
            return;
        };
        if history.until.is_none()
            && let Some(until) = tracked.captured_until()
        {
            history.until = Some(until.max(self.end));
            history.was_dropped_or_skipped = true;
        }
        if self.end <= self.position {
            // The catalog does not say when a column was dropped. If that may have been after the position, keep the
            // column: an extra one is better than a missing one.
            let is_uncertain = tracked.schema_transition_at(self.position).is_some();
            let dropped = history.table.columns.iter().filter(|old| {
                is_uncertain && table.columns.iter().all(|column| column.id != old.id && column.target != old.target)
            });
            let mut columns: Vec<_> = table.columns.iter().chain(dropped).cloned().collect();
            if columns.len() > table.columns.len() {
                columns.sort_by_key(|column| column.id.unsigned_abs());
            }
            history.table = Arc::new(Table { columns, ..table });
        }
    }

    fn start_generation(&mut self, table: Table, tracked: &TrackedTable, batch: BatchId) {
        for earlier in self.generations.values_mut().filter(|history| history.table.name == table.name) {
            earlier.until.get_or_insert(self.end);
        }
        if !table.is_streamed() {
            // A polled table cannot be restored, and one that is read in full has thousands of generations.
            return;
        }
        let history = GenerationHistory {
            first_batch: batch,
            last_change_batch: 0,
            snapshot: Vec::new(),
            snapshot_position: None,
            is_incomplete: table.backfill_mode == BackfillMode::Skipped,
            until: tracked.captured_until(),
            was_dropped_or_skipped: tracked.capture_end.is_some(),
            table: Arc::new(table),
        };
        self.generations.insert(history.table.generation, history);
    }
}

#[cfg(test)]
mod tests;
