//! What the zone's state holds about one generation of a table. Nothing here does I/O. These types are stored in zone
//! checkpoints.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::manifest::{CursorUpdate, Extent, Reposition, SnapshotStep};
use crate::model::{
    BatchId, CaptureEnd, ChangeCounts, Cursor, Generation, HistoricalLoad, Position, Table, TrackedTable,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GenerationState {
    #[serde(rename = "followed")]
    pub tracked: Arc<TrackedTable>,
    /// The batch that began this generation.
    #[serde(rename = "began")]
    pub first_batch: BatchId,
    /// The last batch with changes of this generation, or zero.
    #[serde(rename = "last_change")]
    pub last_change_batch: BatchId,
    /// The last batch of the snapshot whose files may have been deleted, or zero.
    #[serde(rename = "released")]
    pub last_released_batch: BatchId,
    pub snapshot: Option<SnapshotState>,
    pub counts: ChangeCounts,
    #[serde(default)]
    pub began_ms: i64,
    /// The rows of all the table's snapshots since its extract mode last changed.
    #[serde(default)]
    pub rows_copied: u64,
    /// Whether the previous generation had the same extract mode.
    #[serde(default)]
    #[serde(rename = "repeats")]
    pub repeats_extract_mode: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cursor: Option<Cursor>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cursor_set_by: Option<String>,
    #[serde(default)]
    #[serde(rename = "moved")]
    pub reposition: Reposition,
    /// When the capture of its changes ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended_ms: Option<i64>,
    /// Whether a loader has reported that this generation is in the target.
    #[serde(default)]
    #[serde(rename = "installed")]
    pub is_in_target: bool,
    /// Whether the target has rows from before a TRUNCATE, which `truncates: Ignore` has kept.
    #[serde(default)]
    #[serde(rename = "outlived_truncate")]
    pub has_ignored_truncate: bool,
    /// Set if the generation is behind the zone's floor. Its changes from this batch on are in packs of unloaded
    /// changes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "behind_from")]
    pub unloaded_from: Option<BatchId>,
    /// Like the zone's commit times, but only for this generation, and merged into a few runs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) commit_times: Vec<(BatchId, i64)>,
    /// The last partial reload. It is kept like a generation that has a snapshot and no changes. Its `first_batch` is
    /// the batch that has the changes from [`crate::model::ReloadRequest::held_from`] on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partial_reload: Option<Box<GenerationState>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SnapshotState {
    #[serde(rename = "first_point")]
    pub first_position: Position,
    /// The position at which the finished snapshot is consistent. The commits from here on are applied on top of it.
    #[serde(rename = "point")]
    pub position: Position,
    /// The time at which the latest rows were read.
    #[serde(default)]
    pub taken_ms: i64,
    /// When the batch that gave it its position was written.
    #[serde(default)]
    positioned_ms: i64,
    pub extents: Vec<Extent>,
    /// The numbers of the chunks that are complete.
    #[serde(rename = "finished")]
    pub finished_chunks: BTreeSet<u32>,
    /// The rows stored so far of each unfinished chunk.
    #[serde(rename = "begun")]
    pub unfinished_chunks: BTreeMap<u32, u64>,
    pub rows: u64,
    pub rows_estimated: u64,
    /// The batch that completed the snapshot.
    #[serde(rename = "done")]
    pub done_in_batch: Option<BatchId>,
    /// Whether it was resumed. The positions alone do not show that, because a polled table can resume at the same one.
    #[serde(default)]
    resumed: bool,
}

impl GenerationState {
    pub(super) fn new(tracked: Arc<TrackedTable>, first_batch: BatchId, began_ms: i64) -> Self {
        Self {
            tracked,
            first_batch,
            last_change_batch: 0,
            last_released_batch: 0,
            snapshot: None,
            counts: ChangeCounts::default(),
            began_ms,
            rows_copied: 0,
            repeats_extract_mode: false,
            cursor: None,
            cursor_set_by: None,
            reposition: Reposition::default(),
            ended_ms: None,
            is_in_target: false,
            has_ignored_truncate: false,
            unloaded_from: None,
            commit_times: Vec::new(),
            partial_reload: None,
        }
    }

    /// The last partial reload if there is one, and otherwise the generation itself.
    pub fn latest_snapshot(&self) -> &Self {
        self.partial_reload.as_deref().unwrap_or(self)
    }

    /// Returns the generation or its partial reload, whichever has this id.
    pub(super) fn find(&self, id: Generation) -> Option<&Self> {
        [self, self.latest_snapshot()].into_iter().find(|state| state.table().snapshot_id() == id)
    }

    pub(super) fn find_mut(&mut self, id: Generation) -> Option<&mut Self> {
        if self.table().snapshot_id() == id {
            return Some(self);
        }
        self.partial_reload.as_deref_mut().filter(|reload| reload.table().snapshot_id() == id)
    }

    /// Takes the table's new definition from the batch `head`. That may begin a partial reload.
    pub(super) fn update(&mut self, tracked: Arc<TrackedTable>, head: BatchId, written_ms: i64) {
        if !tracked.is_active() {
            self.ended_ms.get_or_insert(written_ms);
        }
        let previous = |tracked: &TrackedTable| tracked.reload_request.as_ref().map(|request| request.previous);
        if let Some(partial) = tracked.for_partial_reload().map(Arc::new) {
            match &mut self.partial_reload {
                Some(reload) if reload.table().snapshot_id() == partial.table.snapshot_id() => reload.tracked = partial,
                reload => {
                    let taken_over = reload.as_ref().filter(|reload| previous(&reload.tracked) == previous(&partial));
                    let first_batch = taken_over.map_or(head, |reload| reload.first_batch);
                    *reload = Some(Box::new(Self::new(partial, first_batch, written_ms)));
                }
            }
        }
        self.tracked = tracked;
    }
    pub fn table(&self) -> &Arc<Table> {
        &self.tracked.table
    }

    pub fn snapshot_done(&self) -> Option<BatchId> {
        self.snapshot.as_ref()?.done_in_batch
    }

    /// Whether its historical load is unfinished and paused.
    pub fn is_paused(&self) -> bool {
        self.tracked.options.historical_load == HistoricalLoad::Paused
            && self.latest_snapshot().snapshot_done().is_none()
    }

    /// Whether polling keeps it up to date.
    pub fn is_polled(&self) -> bool {
        let table = self.table();
        let options = &self.tracked.options;
        // Each poll of a table that is read in full is a historical load, so pausing that also pauses polling.
        let is_paused =
            self.is_paused() || options.historical_load == HistoricalLoad::Paused && table.is_read_in_full();
        self.tracked.is_active() && !table.is_streamed() && !options.load_once && !is_paused
    }

    /// Whether this generation is just another routine poll of a table that is read in full.
    pub fn is_repeated_full_load(&self) -> bool {
        self.repeats_extract_mode && self.table().is_read_in_full()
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

    pub(super) fn end(&mut self, time_ms: i64) {
        if let Some(reload) = &mut self.partial_reload {
            reload.end(time_ms);
        }
        Arc::make_mut(&mut self.tracked).capture_end = Some(CaptureEnd::Immediately);
        self.ended_ms.get_or_insert(time_ms);
    }

    /// Adds a run. If the list is full, its two oldest runs are merged first.
    pub(super) fn record_commit_time(&mut self, batch: BatchId, time_ms: i64) {
        const RUNS: usize = 3;
        if self.commit_times.len() == RUNS {
            let (last, _) = self.commit_times.remove(1);
            self.commit_times[0].0 = last;
        }
        self.commit_times.push((batch, time_ms));
    }

    pub(super) fn apply_snapshot_step(&mut self, step: &SnapshotStep, head: BatchId, written_ms: i64) {
        match (step, &mut self.snapshot) {
            (SnapshotStep::Planned { position, extents, rows_estimated, taken_ms }, snapshot @ None) => {
                *snapshot = Some(SnapshotState {
                    first_position: *position,
                    position: *position,
                    taken_ms: *taken_ms,
                    positioned_ms: written_ms,
                    extents: extents.clone(),
                    finished_chunks: BTreeSet::new(),
                    unfinished_chunks: BTreeMap::new(),
                    rows: 0,
                    rows_estimated: *rows_estimated,
                    done_in_batch: extents.is_empty().then_some(head),
                    resumed: false,
                });
            }
            // A snapshot is planned only once, and no step counts before that or after it is done.
            (_, Some(SnapshotState { done_in_batch: Some(_), .. }) | None) | (SnapshotStep::Planned { .. }, _) => {}
            (SnapshotStep::Resumed { position }, Some(snapshot)) => {
                snapshot.position = *position;
                snapshot.positioned_ms = written_ms;
                snapshot.resumed = true;
                // Unfinished chunks are read again from their start, so their rows are subtracted.
                for rows in snapshot.unfinished_chunks.values_mut() {
                    snapshot.rows -= *rows;
                    *rows = 0;
                }
            }
            (SnapshotStep::ChunkRead(chunk), Some(snapshot)) => {
                snapshot.unfinished_chunks.remove(chunk);
                snapshot.finished_chunks.insert(*chunk);
                if snapshot.finished_chunks.len() == snapshot.chunks() && !snapshot.is_resumed() {
                    snapshot.done_in_batch = Some(head);
                }
            }
            (SnapshotStep::ChangedKeysReread, Some(snapshot)) => snapshot.done_in_batch = Some(head),
        }
    }
}

impl SnapshotState {
    /// The earliest time that is surely converted to its position or a later one.
    pub(super) fn time_ms(&self) -> i64 {
        self.positioned_ms.max(self.taken_ms)
    }

    pub fn is_resumed(&self) -> bool {
        self.resumed || self.first_position != self.position
    }

    pub fn chunks(&self) -> usize {
        self.extents.iter().map(|extent| extent.chunks() as usize).sum()
    }
}

pub(super) fn first_commit_after(commit_times: &[(BatchId, i64)], batch: BatchId) -> Option<i64> {
    commit_times.iter().find(|(last, _)| *last > batch).map(|(_, time)| *time)
}
