//! What the batches that are still kept say about one position. No I/O.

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
    /// The commits from `start` on and before `end` are in the batches. With when the first of these was written.
    pub start: Option<(Position, i64)>,
    pub end: Position,
    /// A generation's changes before this position are not all there.
    pub gaps: HashMap<Generation, Position>,
    pub generations: BTreeMap<Generation, GenerationHistory>,
    /// The tables that the River first saw after the position.
    pub later: HashSet<TableName>,
    replayed: ZoneState,
}

/// One generation of a streamed table.
pub struct GenerationHistory {
    /// With the columns that it had at the position.
    pub table: Arc<Table>,
    pub began: BatchId,
    pub last_change: BatchId,
    pub snapshot: Vec<(BatchId, Arc<Part>)>,
    /// Where its snapshot stands, once that is whole.
    pub snapshot_position: Option<Position>,
    /// Some of the source's rows are in no file that is kept.
    pub partial: bool,
    /// How far its changes were captured, if it has ended.
    pub until: Option<Position>,
    /// It ended because the table was dropped or skipped.
    pub left: bool,
}

impl HistoryView {
    pub(super) fn new(position: Position) -> Self {
        Self { position, ..Self::default() }
    }

    pub(super) fn take(&mut self, manifest: &Manifest, exists: impl Fn(&str) -> bool) {
        let captured = manifest.captured().unwrap_or(self.end);
        if captured < self.end {
            // Another server, whose positions say nothing about the earlier ones.
            *self = Self::new(self.position);
        }
        self.replayed.apply(manifest);
        for entry in &manifest.entries {
            match entry {
                Entry::Table(followed) => self.define(followed, manifest.batch),
                Entry::StreamReset | Entry::LogReadingStopped => {
                    self.generations.values_mut().for_each(|life| life.until = life.until.or(Some(self.end)))
                }
                Entry::Admitted { tables, .. } if captured > self.position => self.later.extend(tables.iter().cloned()),
                Entry::Snapshot { table, generation, .. } => {
                    let snapshot = self.replayed.generation(table, *generation).and_then(|log| log.snapshot.as_ref());
                    if let Some(life) = self.generations.get_mut(generation) {
                        life.snapshot_position = snapshot
                            .and_then(|snapshot| snapshot.done.and(Some(snapshot.position)))
                            .or(life.snapshot_position);
                    }
                }
                _ => {}
            }
        }
        for part in &manifest.parts {
            let is_gone = part.file().is_some_and(|key| !exists(key));
            self.gaps.extend((is_gone && part.is_changes()).then_some((part.generation, captured)));
            match self.generations.get_mut(&part.generation) {
                Some(life) if part.is_changes() => life.last_change = manifest.batch,
                Some(life) if part.is_snapshot() => {
                    life.partial |= is_gone;
                    life.snapshot.push((manifest.batch, Arc::new(part.clone())));
                }
                _ => {}
            }
        }
        self.end = captured;
        self.start = self.start.or(manifest.captured().map(|lsn| (lsn, manifest.written_ms)));
        if captured <= self.position {
            self.batch = manifest.batch;
        }
    }

    /// The position from which every change of this generation is there.
    pub fn first_of(&self, generation: Generation) -> Position {
        self.start
            .map_or(Position::MAX, |(start, _)| start)
            .max(self.gaps.get(&generation).copied().unwrap_or_default())
    }

    /// The first and the last position that a snapshot and the changes after it can be brought to.
    pub fn span(&self, life: &GenerationHistory) -> Option<(Position, Position)> {
        let point =
            life.snapshot_position.filter(|point| !life.partial && *point >= self.first_of(life.table.generation))?;
        Some((point, life.until.unwrap_or(self.end))).filter(|(first, last)| first <= last)
    }

    fn define(&mut self, followed: &TrackedTable, batch: BatchId) {
        let (table, before) = (&Arc::new(followed.table.without_dropped_columns()), self.end);
        let Some(life) = self.generations.get_mut(&table.generation) else {
            let earlier = self.generations.values_mut().filter(|life| life.table.name == table.name);
            earlier.for_each(|life| life.until = life.until.or(Some(before)));
            if !table.is_streamed() {
                // Nothing is restored from it, and a table that is read in full has thousands of generations.
                return;
            }
            let life = GenerationHistory {
                table: table.clone(),
                began: batch,
                last_change: 0,
                snapshot: Vec::new(),
                snapshot_position: None,
                partial: table.start == BackfillMode::Skipped,
                until: followed.captured_until(),
                left: followed.ends.is_some(),
            };
            return drop(self.generations.insert(table.generation, life));
        };
        if let Some(ends) = followed.captured_until().filter(|_| life.until.is_none()) {
            (life.until, life.left) = (Some(ends.max(before)), true);
        }
        if before <= self.position {
            // The catalog does not say when it changed. A column too many is better than one too few.
            let is_in_doubt =
                followed.schema_transition.as_ref().is_some_and(|unsettled| unsettled.until > self.position);
            let dropped = life.table.columns.iter().filter(|old| {
                is_in_doubt && table.columns.iter().all(|column| column.id != old.id && column.target != old.target)
            });
            let mut columns: Vec<_> = table.columns.iter().chain(dropped).cloned().collect();
            if columns.len() > table.columns.len() {
                columns.sort_by_key(|column| column.id.unsigned_abs());
            }
            life.table = Arc::new(Table { columns, ..(**table).clone() });
        }
    }
}
