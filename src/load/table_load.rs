//! One table's share of a load transaction: where it starts, what it gets, and where it ends. No I/O.

use std::ops::Range;

use super::{checkpoints::EffectiveSchema, fold::SkippedChanges};
use crate::{
    model::{BatchId, ChangeMetadata, Position, ReloadRequest, Result, calendar::now_ms},
    target::{TableCheckpoint, TableReload, TableRole},
};

/// How far a table is loaded: through `batch`, and up to but not including `position`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LoadPosition {
    pub batch: BatchId,
    pub position: Position,
}

impl LoadPosition {
    pub const START: Self = Self { batch: 0, position: Position::START };

    pub fn of(checkpoint: &TableCheckpoint) -> Self {
        Self { batch: checkpoint.batch, position: checkpoint.position }
    }

    /// The later batch and the later position.
    pub fn max(self, other: Self) -> Self {
        Self { batch: self.batch.max(other.batch), position: self.position.max(other.position) }
    }

    fn min(self, other: Self) -> Self {
        Self { batch: self.batch.min(other.batch), position: self.position.min(other.position) }
    }
}

/// One table's share of a transaction.
pub struct TableLoad {
    pub schema: EffectiveSchema,
    /// The live table's checkpoint. Before a whole reload, this is of an earlier generation.
    pub live: Option<TableCheckpoint>,
    /// The checkpoint of a complete snapshot, from which the table is reloaded first.
    pub staged: Option<TableCheckpoint>,
    /// When that snapshot was taken. A version of an `Scd2` table that the snapshot lacks ends then.
    pub snapshot_taken_ms: Option<i64>,
    pub from: LoadPosition,
    /// The last batch that has changes for the table.
    pub last_change: BatchId,
    /// The table goes no further than this, because a partial reload must come first.
    pub stops_at: Option<LoadPosition>,
    pub skipped: Option<SkippedChanges>,
    /// Capture still adds to this generation.
    pub is_active: bool,
    /// The table was repositioned, so the target may have rows that the source did not have at `from`.
    pub was_repositioned: bool,
    /// Set once the transaction has merged changes into the table.
    pub has_merged: bool,
    /// Set if the transaction writes the table's checkpoint.
    pub is_checkpointed: bool,
}

impl TableLoad {
    /// A load of the changes of an active table, from `from` through the batch `last_change`.
    pub fn new(schema: EffectiveSchema, from: LoadPosition, last_change: BatchId) -> Self {
        Self {
            schema,
            live: None,
            staged: None,
            snapshot_taken_ms: None,
            from,
            last_change,
            stops_at: None,
            skipped: None,
            is_active: true,
            was_repositioned: false,
            has_merged: false,
            is_checkpointed: false,
        }
    }

    /// Ends the load where a partial reload begins. `first_batch` is the batch that has the changes from there on.
    pub fn stop_before(&mut self, request: &ReloadRequest, first_batch: BatchId) {
        self.stops_at = Some(LoadPosition { batch: first_batch - 1, position: request.held_from });
        self.last_change = self.last_change.min(first_batch);
    }

    /// Leaves out the changes of a partial reload's rows, up to the position of its snapshot.
    pub fn skip_reloaded_rows(&mut self, request: &ReloadRequest, snapshot_position: Position) -> Result<()> {
        let rows = request.reload.rows.matcher(&self.schema.table)?;
        self.skipped = Some(SkippedChanges { rows, commits: request.held_from..snapshot_position });
        Ok(())
    }

    /// The commits to load, in a transaction that ends at `until` or else at the end of a batch.
    pub fn commits(&self, until: Option<Position>) -> Range<Position> {
        // A poll is a whole batch, and its rows are not ordered among the stream's positions.
        if !self.schema.table.is_streamed() {
            return Position::START..Position::MAX;
        }
        let limits = until.into_iter().chain(self.stops_at.map(|stop| stop.position));
        self.from.position..limits.min().unwrap_or(Position::MAX)
    }

    /// The table cannot end before it starts, nor before the position of the snapshot that it gets.
    pub fn earliest_end(&self) -> LoadPosition {
        let snapshot_position = self.staged.as_ref().map_or(Position::START, |staged| staged.position);
        self.from.max(LoadPosition { batch: 0, position: snapshot_position })
    }
    pub fn has_changes(&self) -> bool {
        self.from.batch < self.last_change
    }

    pub fn is_reload(&self) -> bool {
        self.staged.is_some()
    }

    pub fn reload(&self) -> Option<TableReload<'_>> {
        let table = &*self.schema.table;
        let metadata = ChangeMetadata {
            transaction: None,
            order: table.snapshot_id().truncate_order(),
            position: self.staged.as_ref()?.position,
            time_us: self.snapshot_taken_ms.filter(|_| table.keeps_versions()).unwrap_or_else(now_ms) * 1000,
        };
        // Before a partial reload, the live table has been given the same columns.
        let earlier = self.live.as_ref().map(|live| if table.partial_reload.is_some() { table } else { &*live.table });
        Some(TableReload { earlier, table, metadata })
    }

    pub fn needs(&self, batch: BatchId) -> bool {
        (self.from.batch + 1..=self.last_change).contains(&batch)
    }

    pub fn alters_or_reloads(&self) -> bool {
        self.is_reload() || self.live.as_ref().is_some_and(|live| !self.schema.matches(live))
    }

    /// Where the table is after a transaction that ends at `end`. A table that was already further stays there.
    pub fn position_at(&self, end: LoadPosition) -> LoadPosition {
        self.stops_at.map_or(end, |stop| end.min(stop)).max(self.from)
    }

    /// The table's live checkpoint after a transaction that ends at `end`.
    pub fn checkpoint_at(&self, end: LoadPosition) -> Option<TableCheckpoint> {
        let LoadPosition { batch, position } = self.position_at(end);
        let EffectiveSchema { table, ignored, .. } = self.schema.clone();
        let zone = self.staged.as_ref().or(self.live.as_ref())?.zone.clone();
        Some(TableCheckpoint { role: TableRole::Live, zone, table, ignored, batch, position })
    }
}
