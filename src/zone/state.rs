//! What the manifests add up to. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::manifest::{
    CursorUpdate, Entry, Extent, HousekeepingRecord, Manifest, Part, PartContent, Reposition, SnapshotStep,
    StreamOrigin,
};
use crate::model::{
    BackfillMode, BatchId, CaptureEnd, ChangeCounts, Cursor, Generation, HistoricalLoad, Position, Table, TableName,
    TrackedTable,
};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ZoneState {
    /// Drawn when the zone is made, so that a target can tell it from a later zone of the same River.
    pub zone: String,
    pub head: BatchId,
    pub origin: Option<StreamOrigin>,
    pub captured: Option<Position>,
    #[serde(rename = "slot_given_up")]
    pub slot_dropped_for_budget: bool,
    /// The next `__transaction_order`. Zero until something is captured.
    pub next_order: i64,
    #[serde(with = "by_name")]
    pub tables: BTreeMap<TableName, GenerationState>,
    /// Generations that a reload has ended, of tables that keep history. Their changes are loaded first.
    #[serde(default)]
    pub superseded: Vec<GenerationState>,
    pub patterns: BTreeSet<String>,
    pub admitted: BTreeSet<TableName>,
    #[serde(default)]
    pub matched: BTreeSet<String>,
    /// The data files that must stay, each with the batch that names it.
    pub files: Vec<(BatchId, Arc<Part>)>,
    /// The last batch of a run with changes, and the time of the run's first commit.
    commit_times: Vec<(BatchId, i64)>,
    pub floor: BatchId,
    pub rolled: BatchId,
    pub swept: BatchId,
    pub housekept_ms: i64,
    /// The batch that last recorded housekeeping.
    pub housekept_at: BatchId,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GenerationState {
    #[serde(rename = "followed")]
    pub tracked: Arc<TrackedTable>,
    /// The batch that began this generation.
    pub began: BatchId,
    /// The last batch with changes of this generation, or zero.
    pub last_change: BatchId,
    /// The last batch of the snapshot whose files may be gone, or zero.
    pub released: BatchId,
    pub snapshot: Option<SnapshotState>,
    pub counts: ChangeCounts,
    #[serde(default)]
    pub began_ms: i64,
    /// The rows of all its snapshots since it was given this mode.
    #[serde(default)]
    pub rows_copied: u64,
    /// An earlier generation had this mode too.
    #[serde(default)]
    pub repeats: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cursor: Option<Cursor>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cursor_set_by: Option<String>,
    #[serde(default)]
    #[serde(rename = "moved")]
    pub reposition: Reposition,
    /// When its changes ceased to be captured.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended_ms: Option<i64>,
    /// A loader has reported that this generation is in the target.
    #[serde(default)]
    pub installed: bool,
    /// The target has rows from before a TRUNCATE, which `truncates: Ignore` has kept.
    #[serde(default)]
    pub outlived_truncate: bool,
    /// Its changes are kept from this batch on, though that is before the zone's floor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub behind_from: Option<BatchId>,
    /// Like [`State::commit_times`], for its own last few runs of changes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    commit_times: Vec<(BatchId, i64)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotState {
    #[serde(rename = "first_point")]
    pub first_position: Position,
    /// Where the whole table stands once it is done: the commits from here on apply.
    #[serde(rename = "point")]
    pub position: Position,
    /// Of the last point at which rows were read.
    #[serde(default)]
    pub taken_ms: i64,
    pub extents: Vec<Extent>,
    pub finished: BTreeSet<u32>,
    /// The rows stored so far of each unfinished chunk.
    pub begun: BTreeMap<u32, u64>,
    pub rows: u64,
    pub rows_estimated: u64,
    pub done: Option<BatchId>,
    /// A polled table can be resumed at the same position.
    #[serde(default)]
    resumed: bool,
}

impl ZoneState {
    pub fn apply(&mut self, manifest: &Manifest) {
        if self.head == 0 {
            self.zone.clone_from(&manifest.zone);
            self.housekept_ms = manifest.written_ms;
        }
        self.head = manifest.batch;
        // A part may be of a generation that begins in this batch, and may end a chunk that ends in it.
        let (steps, others): (Vec<_>, Vec<_>) =
            manifest.entries.iter().partition(|entry| matches!(entry, Entry::Snapshot { .. }));
        others.into_iter().for_each(|entry| self.apply_entry(entry, manifest.written_ms));
        manifest.parts.iter().for_each(|part| self.apply_part(part));
        steps.into_iter().for_each(|entry| self.apply_entry(entry, manifest.written_ms));
    }

    /// None once the generation has ended and nothing of it is wanted.
    pub fn generation(&self, table: &TableName, generation: Generation) -> Option<&GenerationState> {
        self.tables.get(table).into_iter().chain(&self.superseded).find(|log| log.table().generation == generation)
    }

    /// The time of the oldest commit in the batches after `batch`.
    pub fn first_commit_after(&self, batch: BatchId) -> Option<i64> {
        first_commit_after(&self.commit_times, batch)
    }

    /// The same for one table. Both lists are coarse and err towards the past, so the later answer is the better.
    pub fn first_commit_of(&self, log: &GenerationState, batch: BatchId) -> Option<i64> {
        let own = first_commit_after(&log.commit_times, batch);
        let of_any_table = self.first_commit_after(batch).filter(|_| batch + 1 >= self.floor || own.is_none());
        own.max(of_any_table).filter(|_| batch < log.last_change)
    }

    /// The first batch from which every change of this generation is kept.
    pub fn floor_of(&self, log: &GenerationState) -> BatchId {
        log.behind_from.unwrap_or(self.floor)
    }

    fn log_mut(&mut self, table: &TableName, generation: Generation) -> Option<&mut GenerationState> {
        self.tables
            .get_mut(table)
            .into_iter()
            .chain(&mut self.superseded)
            .find(|log| log.table().generation == generation)
    }

    fn apply_entry(&mut self, entry: &Entry, written_ms: i64) {
        let head = self.head;
        match entry {
            Entry::Origin(origin) => self.origin = Some(origin.clone()),
            Entry::SlotDroppedForBudget => self.slot_dropped_for_budget = true,
            Entry::StreamReset => {
                (self.captured, self.slot_dropped_for_budget) = (None, false);
                self.tables.values_mut().for_each(|log| log.end(written_ms));
            }
            Entry::LogReadingStopped => {
                (self.origin, self.captured, self.slot_dropped_for_budget) = (None, None, false);
                self.tables.values_mut().filter(|log| log.table().is_streamed()).for_each(|log| log.end(written_ms));
            }
            Entry::Cursor(CursorUpdate { table, generation, cursor, set_by, is_manual: by_hand }) => {
                if let Some(log) =
                    self.log_mut(table, *generation).filter(|log| *by_hand || log.cursor_set_by == *set_by)
                {
                    (log.cursor, log.cursor_set_by) = (Some(cursor.clone()), set_by.clone());
                }
            }
            Entry::Captured { position: lsn, next_order } => {
                (self.captured, self.next_order) = (Some(*lsn), *next_order)
            }
            Entry::Table(followed) => self.define(followed.clone(), written_ms),
            Entry::Admitted { patterns, tables, matched } => {
                self.patterns.extend(patterns.iter().cloned());
                self.admitted.extend(tables.iter().cloned());
                self.matched.extend(matched.iter().cloned());
            }
            Entry::Forgotten { tracked: followed, admitted } => {
                for table in followed {
                    self.tables.remove(table);
                }
                for table in admitted {
                    self.admitted.remove(table);
                }
            }
            Entry::Installed(generations) => {
                for (table, generation) in generations {
                    if let Some(log) = self.log_mut(table, *generation) {
                        log.installed = true;
                    }
                }
            }
            Entry::Snapshot { table, generation, step } => {
                if let Some(log) = self.log_mut(table, *generation) {
                    log.step(step, head);
                }
            }
            Entry::Repositioned { table, generation, reposition: moved } => {
                if let Some(log) = self.log_mut(table, *generation) {
                    log.reposition = *moved;
                }
            }
            Entry::Housekeeping(housekept) => {
                (self.housekept_ms, self.housekept_at) = (written_ms, head);
                self.tidy(housekept);
            }
        }
    }

    fn define(&mut self, followed: Arc<TrackedTable>, began_ms: i64) {
        let name = followed.table.name.clone();
        if let Some(log) = self.log_mut(&name, followed.table.generation) {
            log.ended_ms = log.ended_ms.or(followed.ends.map(|_| began_ms));
            return log.tracked = followed;
        }
        let earlier = self.tables.get(&name);
        let alike = earlier.filter(|log| log.table().extract.mode == followed.table.extract.mode);
        let log = GenerationState {
            outlived_truncate: followed.table.start != BackfillMode::DiscardHistory
                && earlier.is_some_and(|log| log.outlived_truncate),
            ended_ms: None,
            installed: false,
            behind_from: None,
            commit_times: Vec::new(),
            tracked: followed,
            began: self.head,
            last_change: 0,
            released: 0,
            snapshot: None,
            counts: earlier.map(|log| log.counts).unwrap_or_default(),
            began_ms,
            rows_copied: alike.map_or(0, |log| log.rows_copied),
            repeats: alike.is_some(),
            cursor: None,
            reposition: Reposition::default(),
            cursor_set_by: earlier.and_then(|log| log.cursor_set_by.clone()),
        };
        let has_history = |old: &GenerationState| old.snapshot_done().is_some() && old.table().keeps_removed_rows();
        if let Some(mut old) = self.tables.insert(name, log).filter(has_history) {
            old.end(began_ms);
            self.superseded.push(old);
        }
    }

    fn apply_part(&mut self, part: &Part) {
        let head = self.head;
        if part.file().is_some() {
            self.files.push((head, Arc::new(part.clone())));
        }
        let Some(log) = self.log_mut(&part.table, part.generation) else { return };
        if let Some((taken_ms, snapshot)) = part.taken_ms().zip(log.snapshot.as_mut()) {
            snapshot.taken_ms = taken_ms;
        }
        match (part.content, &mut log.snapshot) {
            (PartContent::Changes { counts, first_commit_ms }, _) => {
                log.last_change = head;
                log.counts.inserts += counts.inserts;
                log.counts.updates += counts.updates;
                log.counts.deletes += counts.deletes;
                log.outlived_truncate |= counts.truncates > 0 && log.table().ignores_truncates();
                log.note_commit_time(head, first_commit_ms);
                self.note_commit_time(first_commit_ms);
            }
            (PartContent::Snapshot { chunk: Some(chunk), .. }, Some(snapshot)) => {
                *snapshot.begun.entry(chunk).or_default() += part.rows;
                snapshot.rows += part.rows;
                log.rows_copied += part.rows;
            }
            _ => {}
        }
    }

    fn note_commit_time(&mut self, time_ms: i64) {
        // While a target stays away, one time for each minute is enough.
        let crowded = self.commit_times.len() > 1000;
        match self.commit_times.last_mut() {
            Some((last, first)) if *last == self.head || crowded && time_ms - *first < 60_000 => {
                (*last, *first) = (self.head, time_ms.min(*first));
            }
            _ => self.commit_times.push((self.head, time_ms)),
        }
    }

    /// Call it before the floor rises.
    fn note_behind(&mut self, behind: &[(Generation, BatchId)]) {
        let behind: HashMap<_, _> = behind.iter().copied().collect();
        for log in self.tables.values_mut().chain(&mut self.superseded) {
            log.behind_from = behind.get(&log.table().generation).copied();
            // The zone's own times are about to go, so the table takes over the one that its lag depends on.
            let Some(from) = log.behind_from.filter(|&from| from >= self.floor) else { continue };
            log.commit_times.retain(|(last, _)| *last >= from);
            if let Some((_, first)) = log.commit_times.first_mut() {
                *first = first_commit_after(&self.commit_times, from - 1).map_or(*first, |time| time.max(*first));
            }
        }
    }

    fn tidy(&mut self, housekept: &HousekeepingRecord) {
        if housekept.floor > self.floor {
            self.note_behind(&housekept.behind);
        }
        // Format 1 did not record when a table ended.
        for log in self.tables.values_mut().filter(|log| !log.tracked.is_active()) {
            log.ended_ms.get_or_insert(self.housekept_ms);
        }
        (self.floor, self.rolled, self.swept) = (housekept.floor, housekept.rolled, housekept.swept);
        self.commit_times.retain(|(last, _)| *last >= housekept.floor);
        self.superseded.retain(|log| log.last_change >= housekept.floor || log.behind_from.is_some());
        let released: HashSet<&str> = housekept.released.iter().map(String::as_str).collect();
        let is_released = |(_, part): &mut (BatchId, Arc<Part>)| part.file().is_some_and(|key| released.contains(key));
        for (batch, part) in self.files.extract_if(.., is_released).collect::<Vec<_>>() {
            if let Some(log) = self.log_mut(&part.table, part.generation).filter(|_| part.is_snapshot()) {
                log.released = log.released.max(batch);
            }
        }
    }
}

impl GenerationState {
    pub fn table(&self) -> &Arc<Table> {
        &self.tracked.table
    }

    pub fn snapshot_done(&self) -> Option<BatchId> {
        self.snapshot.as_ref()?.done
    }

    /// Its historical load has not ended, and is not to go on.
    pub fn is_paused(&self) -> bool {
        self.tracked.options.historical_load == HistoricalLoad::Paused && self.snapshot_done().is_none()
    }

    /// Whether queries keep it up to date.
    pub fn is_polled(&self) -> bool {
        let (table, pace) = (self.table(), &self.tracked.options);
        let rests = self.is_paused() || pace.historical_load == HistoricalLoad::Paused && table.is_read_in_full();
        self.tracked.is_active() && !table.is_streamed() && !pace.load_once && !rests
    }

    /// This generation is merely the next of its full reads.
    pub fn is_repeated_full_load(&self) -> bool {
        self.repeats && self.table().is_read_in_full()
    }

    pub fn cursor_update(&self, cursor: Cursor) -> CursorUpdate {
        let Table { name, generation, .. } = &**self.table();
        CursorUpdate {
            table: name.clone(),
            generation: *generation,
            cursor,
            set_by: self.cursor_set_by.clone(),
            is_manual: false,
        }
    }

    fn end(&mut self, time_ms: i64) {
        Arc::make_mut(&mut self.tracked).ends = Some(CaptureEnd::Immediately);
        self.ended_ms.get_or_insert(time_ms);
    }

    fn note_commit_time(&mut self, batch: BatchId, time_ms: i64) {
        const RUNS: usize = 3;
        if self.commit_times.len() == RUNS {
            let (last, _) = self.commit_times.remove(1);
            self.commit_times[0].0 = last;
        }
        self.commit_times.push((batch, time_ms));
    }

    fn step(&mut self, step: &SnapshotStep, head: BatchId) {
        match (step, &mut self.snapshot) {
            (SnapshotStep::Planned { position: point, extents, rows_estimated }, snapshot @ None) => {
                *snapshot = Some(SnapshotState {
                    first_position: *point,
                    position: *point,
                    taken_ms: 0,
                    extents: extents.clone(),
                    finished: BTreeSet::new(),
                    begun: BTreeMap::new(),
                    rows: 0,
                    rows_estimated: *rows_estimated,
                    done: extents.is_empty().then_some(head),
                    resumed: false,
                });
            }
            (_, Some(SnapshotState { done: Some(_), .. }) | None) | (SnapshotStep::Planned { .. }, _) => {}
            (SnapshotStep::Resumed { position: point }, Some(snapshot)) => {
                (snapshot.position, snapshot.resumed) = (*point, true);
                snapshot.rows -= snapshot.begun.values_mut().map(std::mem::take).sum::<u64>();
            }
            (SnapshotStep::ChunkRead(chunk), Some(snapshot)) => {
                snapshot.begun.remove(chunk);
                snapshot.finished.insert(*chunk);
                if snapshot.finished.len() == snapshot.chunks() && !snapshot.is_resumed() {
                    snapshot.done = Some(head);
                }
            }
            (SnapshotStep::ChangedKeysReread, Some(snapshot)) => snapshot.done = Some(head),
        }
    }
}

impl SnapshotState {
    pub fn is_resumed(&self) -> bool {
        self.resumed || self.first_position != self.position
    }

    pub fn chunks(&self) -> usize {
        self.extents.iter().map(|extent| extent.chunks() as usize).sum()
    }
}

fn first_commit_after(commit_times: &[(BatchId, i64)], batch: BatchId) -> Option<i64> {
    commit_times.iter().find(|(last, _)| *last > batch).map(|(_, time)| *time)
}

/// JSON has only text for keys, so the tables are stored as a list.
mod by_name {
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(
        tables: &BTreeMap<TableName, GenerationState>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(tables.values())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<BTreeMap<TableName, GenerationState>, D::Error> {
        Ok(Vec::<GenerationState>::deserialize(deserializer)?
            .into_iter()
            .map(|log| (log.table().name.clone(), log))
            .collect())
    }
}
