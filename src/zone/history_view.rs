//! The history view: what the retained batches show about the tables at one position. A restore or a change of position
//! is planned from it. Nothing here does I/O. The view at the horizon is stored, so these types are a stored format.

mod horizon;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{Entry, Part, ZoneState, manifest::Manifest};
use crate::model::{
    BackfillMode, BatchId, Column, Generation, Position, ReloadRequest, Table, TableName, TrackedTable,
};

#[derive(Clone, Default, Serialize, Deserialize)]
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
    /// Whether the earlier batches were left out, because their positions are those of another server.
    pub(super) follows_another_server: bool,
    replayed: ZoneState,
}

/// One generation of a streamed table.
#[derive(Clone, Serialize, Deserialize)]
pub struct GenerationHistory {
    /// The table with the columns that it had at the view's position.
    pub table: Arc<Table>,
    pub first_batch: BatchId,
    pub last_change_batch: BatchId,
    pub snapshot: SnapshotHistory,
    /// In the order in which they were requested.
    pub partial_reloads: Vec<ReloadHistory>,
    /// The position up to which its changes were captured, if it has ended.
    pub until: Option<Position>,
    /// Whether it ended because the table was dropped or skipped.
    pub was_dropped_or_skipped: bool,
    /// The batches up to this one have expired, or zero.
    pub folded_through: BatchId,
    /// Whether `snapshot` is a base, which has taken the place of the generation's own snapshot.
    has_base: bool,
    /// The last partial reload that the base includes.
    folded_reload: Option<Generation>,
    /// Whether its base was given up, because the volume had no room to fold it.
    pub has_no_room: bool,
    /// Whether a key column was hidden later, so that its rows cannot be told apart.
    pub has_hidden_key: bool,
    /// The columns that it no longer has. Older files may still have them.
    former_columns: Vec<Column>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SnapshotHistory {
    pub files: Vec<(BatchId, Arc<Part>)>,
    /// Set once the snapshot is complete.
    pub position: Option<Position>,
    /// The earliest time that is surely converted to that position or a later one.
    pub time_ms: i64,
    /// Whether the retained files lack some of the source's rows, because the backfill was skipped or a file has
    /// expired.
    pub is_incomplete: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ReloadHistory {
    pub request: ReloadRequest,
    /// The batch that has the changes from [`ReloadRequest::held_from`] on.
    pub first_batch: BatchId,
    pub snapshot: SnapshotHistory,
}

/// The positions between which a generation can be restored.
pub(super) struct RestorableRange {
    pub first: Position,
    pub first_ms: i64,
    /// It is [`Position::MAX`] if the range has not ended.
    pub last: Position,
}

impl SnapshotHistory {
    fn usable_position(&self) -> Option<Position> {
        self.position.filter(|_| !self.is_incomplete)
    }
}

impl GenerationHistory {
    /// The partial reloads that a restore to this position must repeat, in their order.
    pub fn reloads_before(&self, position: Position) -> Vec<&ReloadHistory> {
        self.chain_to(self.partial_reloads.iter().rfind(|reload| reload.request.requested_at < position))
    }

    /// Returns `last` and the reloads that it builds on. It has done the work of any others.
    fn chain_to<'a>(&'a self, last: Option<&'a ReloadHistory>) -> Vec<&'a ReloadHistory> {
        let previous = |later: &&ReloadHistory| {
            self.partial_reloads.iter().find(|reload| Some(reload.request.reload.id) == later.request.previous)
        };
        let mut chain: Vec<_> = std::iter::successors(last, previous).collect();
        chain.reverse();
        chain
    }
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
            *self = Self { follows_another_server: true, ..Self::new(self.position) };
        }
        self.replayed.apply(manifest);
        // A snapshot step may belong to a table or a partial reload that begins in the same batch.
        let (steps, others): (Vec<_>, Vec<_>) =
            manifest.entries.iter().partition(|entry| matches!(entry, Entry::Snapshot { .. }));
        for entry in others.into_iter().chain(steps) {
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
                    let done = snapshot.filter(|snapshot| snapshot.done_in_batch.is_some());
                    if let Some((position, time_ms)) = done.map(|snapshot| (snapshot.position, snapshot.time_ms()))
                        && let Some(history) = self.snapshot_mut(*generation)
                    {
                        history.position = Some(position);
                        history.time_ms = time_ms;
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
            if let Some(history) = self.generations.get_mut(&part.generation).filter(|_| part.is_changes()) {
                history.last_change_batch = manifest.batch;
            } else if part.is_snapshot()
                && let Some(snapshot) = self.snapshot_mut(part.generation)
            {
                snapshot.is_incomplete |= is_gone;
                snapshot.files.push((manifest.batch, Arc::new(part.clone())));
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

    /// Returns each first and last position between which a generation can be restored. There is a gap for each partial
    /// reload, because the zone does not show when its rows changed before its snapshot.
    pub fn restorable_ranges(&self, history: &GenerationHistory) -> Vec<(Position, Position)> {
        let end = |last| if last == Position::MAX { self.end } else { last };
        let ranges = self.timed_ranges(history).into_iter().map(|range| (range.first, end(range.last)));
        ranges.filter(|(first, last)| first <= last).collect()
    }

    pub(super) fn timed_ranges(&self, history: &GenerationHistory) -> Vec<RestorableRange> {
        let retained_from = self.changes_retained_from(history.table.generation);
        let Some(base) = history.snapshot.usable_position().filter(|first| *first >= retained_from) else {
            return Vec::new();
        };
        let is_usable = |reload: &ReloadHistory| {
            history.chain_to(Some(reload)).iter().all(|link| link.snapshot.usable_position().is_some())
        };
        let after_reloads = history.partial_reloads.iter().map(|reload| is_usable(reload).then_some(&reload.snapshot));
        let firsts = [Some(&history.snapshot)].into_iter().chain(after_reloads);
        let lasts = history.partial_reloads.iter().map(|reload| reload.request.requested_at);
        let start_ms = self.start.map_or(0, |(_, time_ms)| time_ms);
        let range = |(snapshot, last): (Option<&SnapshotHistory>, Position)| {
            let first_ms = snapshot?.time_ms.max(start_ms);
            Some(RestorableRange { first: snapshot?.position?.max(base), first_ms, last })
        };
        let ranges = firsts.zip(lasts.chain([history.until.unwrap_or(Position::MAX)])).filter_map(range);
        ranges.filter(|range| range.first <= range.last).collect()
    }

    /// The snapshot of the generation or the partial reload that has this id.
    fn snapshot_mut(&mut self, id: Generation) -> Option<&mut SnapshotHistory> {
        if self.generations.contains_key(&id) {
            return self.generations.get_mut(&id).filter(|history| !history.has_base).map(|it| &mut it.snapshot);
        }
        let mut reloads = self.generations.values_mut().flat_map(|history| &mut history.partial_reloads);
        reloads.find(|reload| reload.request.reload.id == id).map(|reload| &mut reload.snapshot)
    }

    fn apply_table(&mut self, tracked: &TrackedTable, batch: BatchId) {
        let table = tracked.table.without_dropped_columns();
        let Some(history) = self.generations.get_mut(&table.generation) else {
            self.start_generation(table, tracked, batch);
            return;
        };
        if let Some(request) = tracked.reload_request.clone().filter(|it| Some(it.reload.id) > history.folded_reload) {
            let last = history.partial_reloads.last();
            if last.is_none_or(|last| last.request.reload.id != request.reload.id) {
                let taken_over = last.filter(|last| last.request.previous == request.previous);
                let first_batch = taken_over.map_or(batch, |last| last.first_batch);
                history.partial_reloads.push(ReloadHistory {
                    request,
                    first_batch,
                    snapshot: SnapshotHistory::default(),
                });
                history.continue_reloads_from_base();
            }
        }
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
            history.set_table(Table { columns, ..table });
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
            snapshot: SnapshotHistory {
                is_incomplete: table.backfill_mode == BackfillMode::Skipped,
                ..SnapshotHistory::default()
            },
            partial_reloads: Vec::new(),
            until: tracked.captured_until(),
            was_dropped_or_skipped: tracked.capture_end.is_some(),
            table: Arc::new(table),
            folded_through: 0,
            has_base: false,
            folded_reload: None,
            has_no_room: false,
            has_hidden_key: false,
            former_columns: Vec::new(),
        };
        self.generations.insert(history.table.generation, history);
    }
}

#[cfg(test)]
mod tests;
