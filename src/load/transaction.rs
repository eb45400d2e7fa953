//! One transaction of the applier, which brings every table that can be loaded to the same position.
//!
//! Schema changes, reloads, changed rows and checkpoints all commit together. A crash before the commit leaves the
//! target as it was, and a crash after it leaves checkpoints that cover exactly what was loaded.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::Range,
    sync::Arc,
};

use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Loader, diverged,
    fitting::RowsPhase,
    fold::{SkippedChanges, fold_except},
    table_load::{LoadPosition, TableLoad},
};
use crate::{
    model::{
        Activity, BatchId, ChangeSet, Error, Generation, Position, Severity, Table, large_rows,
        testing::{self, crash_point},
    },
    target::{CheckpointChange, MergeAttempt, TableMerge, Target},
    zone::{Batch, CONCURRENT_REQUESTS, Zone},
};

/// Changes are folded and sent in slices of about this many bytes of Arrow data. Two slices are in memory at a time.
const SLICE_BYTES: u64 = 20 << 20;
/// What a part adds to a slice, however few rows it has.
const PART_OVERHEAD_BYTES: u64 = 2048;
/// A backlog is committed in transactions of about this size, so that its progress shows.
const TRANSACTION_BYTES: u64 = 256 << 20;

/// An error, and the tables that it stops. If there are none, it stops all tables.
pub struct LoadFailure {
    pub tables: Vec<Arc<Table>>,
    pub error: Error,
}

impl From<Error> for LoadFailure {
    fn from(error: Error) -> Self {
        Self { tables: Vec::new(), error }
    }
}

/// Why a transaction stopped merging changes.
enum Interruption {
    Failed(LoadFailure),
    /// A column needs another type for the next changes.
    Retyped,
}

impl<T: Into<LoadFailure>> From<T> for Interruption {
    fn from(failure: T) -> Self {
        Self::Failed(failure.into())
    }
}

fn failure_of(table: &Arc<Table>) -> impl Fn(Error) -> LoadFailure {
    |error| LoadFailure { tables: vec![table.clone()], error }
}

pub struct LoadTransaction<'a> {
    pub loader: &'a Loader,
    pub target: &'a mut dyn Target,
    pub loads: Vec<TableLoad>,
    /// The generations that hit a unique index in an earlier attempt. See [`MergeAttempt::AfterConflict`].
    pub conflicted: &'a HashSet<Generation>,
    /// The end of what the zone holds.
    pub head: LoadPosition,
    /// If set, the transaction ends exactly at this position, however large it gets.
    pub until: Option<Position>,
    /// Also write the checkpoints of the tables that had nothing to load.
    pub checkpoints_idle_tables: bool,
    /// The target's transaction begins only when there is something to write.
    pub has_begun: bool,
}

/// The parts to fold together, keyed by the index of their [`TableLoad`]. Each is a batch and an index into its parts.
type Slice = BTreeMap<usize, Vec<(Arc<Batch>, usize)>>;

/// A task that folds a [`Slice`] into one change set for each of its tables.
type FoldTask = AbortOnDropHandle<Result<Vec<(usize, ChangeSet)>, LoadFailure>>;

impl LoadTransaction<'_> {
    /// Returns the tables and the position that they reached. After a failure, the caller must roll back.
    pub async fn run(mut self) -> Result<(Vec<TableLoad>, LoadPosition), LoadFailure> {
        let end = loop {
            for index in 0..self.loads.len() {
                let table = self.loads[index].schema.table.clone();
                self.alter_columns(index).await.map_err(failure_of(&table))?;
            }
            self.reload().await?;
            match self.load_changes().await {
                Ok(end) => break end,
                Err(Interruption::Failed(failure)) => return Err(failure),
                // Columns change only before a transaction's rows do, so it starts again with the new types.
                Err(Interruption::Retyped) => self.target.rollback().await?,
            }
            self.has_begun = false;
        };
        self.write_checkpoints(end).await?;
        if self.has_begun {
            if let Some((name, error)) = self.target.check_before_commit().await? {
                let tables = self.loads.iter().map(|load| load.schema.table.clone());
                return Err(LoadFailure { tables: tables.filter(|table| table.target == name).collect(), error });
            }
            crash_point("load.before_commit");
            self.target.commit().await?;
            for (table, message) in self.target.take_notices() {
                self.loader.status.activity.announce(Activity::new(Severity::High, "ViewChanged", message).on(&table));
            }
            crash_point("load.committed");
        }
        Ok((self.loads, end))
    }

    async fn ensure_begun(&mut self) -> Result<(), Error> {
        if !self.has_begun {
            self.has_begun = true;
            self.target.begin().await?;
        }
        Ok(())
    }

    /// Gives the table its present columns. If it has a complete snapshot, the staging table gets them.
    async fn alter_columns(&mut self, index: usize) -> Result<(), Error> {
        if !self.loads[index].alters_or_reloads() {
            return Ok(());
        }
        self.ensure_begun().await?;
        let TableLoad { schema, live, staged, .. } = &self.loads[index];
        // A whole reload changes the live table's columns itself, but most rows stay through a partial one.
        let live = live.as_ref().filter(|_| staged.is_none() || schema.table.partial_reload.is_some());
        for checkpoint in staged.iter().chain(live).filter(|checkpoint| schema.alters(checkpoint)) {
            self.target.alter_columns(checkpoint.role, &checkpoint.table, &schema.table).await?;
        }
        Ok(())
    }

    /// Reloads the tables that have a complete snapshot.
    async fn reload(&mut self) -> Result<(), LoadFailure> {
        let (tables, reloads): (Vec<_>, Vec<_>) =
            self.loads.iter().filter_map(|load| Some((&load.schema.table, load.reload()?))).unzip();
        if reloads.is_empty() {
            return Ok(());
        }
        crash_point("load.before_reload");
        let reloaded = self.target.reload(&reloads, self.loader.plan.target.on_existing_table).await;
        reloaded.map_err(|failure| failure_of(tables[failure.index])(failure.error))
    }

    /// Merges the batches that the tables lack, slice by slice. Returns where it stopped.
    async fn load_changes(&mut self) -> Result<LoadPosition, Interruption> {
        let behind = || self.loads.iter().filter(|load| load.has_changes());
        let first_batch = behind().map(|load| load.from.batch + 1).min().unwrap_or(BatchId::MAX);
        let last_batch = behind().map(|load| load.last_change).max().unwrap_or(0);
        // A table cannot go back, so the transaction must not end before the table that is furthest ahead.
        let min_end = self.loads.iter().fold(LoadPosition::START, |min_end, load| min_end.max(load.earliest_end()));
        let by_generation: HashMap<_, _> =
            self.loads.iter().enumerate().map(|(index, load)| (load.schema.table.generation, index)).collect();

        let mut end = LoadPosition { position: self.until.unwrap_or(self.head.position), ..self.head };
        let mut slice = Slice::new();
        let mut folding = None;
        let max_slice_bytes = testing::setting("SLICE_BYTES").unwrap_or(SLICE_BYTES);
        let mut slice_bytes = 0;
        let mut total_bytes = 0;
        for batch_id in first_batch..=last_batch {
            let batch = self.loader.zone.batch_or_unloaded_changes(batch_id).await;
            let batch = batch.map_err(|error| self.failure_of_batch(batch_id, error))?;
            self.check_batch_has_tables(&batch)?;
            // A part keeps its whole batch in memory, so the first one that is used is charged for that.
            let mut uncounted_batch_bytes = batch.memory();
            for (part_index, part) in batch.manifest.parts.iter().enumerate().filter(|(_, part)| part.is_changes()) {
                let Some(&load_index) = by_generation.get(&part.generation) else { continue };
                if !self.loads[load_index].needs(batch_id) {
                    continue;
                }
                total_bytes += part.memory;
                if part.has_large_row() {
                    // This part is loaded alone, with no other slice in memory.
                    let earlier = self.spawn_fold(std::mem::take(&mut slice));
                    self.merge(folding.take()).await?;
                    self.merge(Some(earlier)).await?;
                    let _permit = large_rows::permit_to_load().await;
                    let alone = self.spawn_fold(Slice::from([(load_index, vec![(batch.clone(), part_index)])]));
                    self.merge(Some(alone)).await?;
                    slice_bytes = 0;
                    continue;
                }
                if slice_bytes > 0 && slice_bytes + part.memory > max_slice_bytes {
                    let previous = folding.replace(self.spawn_fold(std::mem::take(&mut slice)));
                    self.merge(previous).await?;
                    slice_bytes = 0;
                }
                slice.entry(load_index).or_default().push((batch.clone(), part_index));
                slice_bytes += part.memory + PART_OVERHEAD_BYTES + std::mem::take(&mut uncounted_batch_bytes);
            }

            let Some(captured) = batch.manifest.captured() else { continue };
            if let Some(until) = self.until {
                if captured > until {
                    // This batch is only partly loaded, so the next transaction must read it again.
                    end.batch = batch_id - 1;
                    break;
                }
            } else if total_bytes >= TRANSACTION_BYTES && batch_id >= min_end.batch && captured >= min_end.position {
                end = LoadPosition { batch: batch_id, position: captured };
                break;
            }
        }
        let last_slice = (!slice.is_empty()).then(|| self.spawn_fold(slice));
        self.merge(folding).await?;
        self.merge(last_slice).await?;
        Ok(end)
    }

    /// Reads and folds a slice on a task of its own, while the target merges the previous one.
    fn spawn_fold(&self, slice: Slice) -> FoldTask {
        let mut folds = Vec::new();
        for (load_index, parts) in slice {
            let load = &self.loads[load_index];
            let fold = TableFold {
                table: load.schema.table.clone(),
                parts,
                commits: load.commits(self.until),
                skipped: load.skipped.clone(),
                is_reload: load.is_reload(),
            };
            folds.push(fold.run(self.loader.zone.clone()).map_ok(move |changes| (load_index, changes)));
        }
        AbortOnDropHandle::new(tokio::spawn(stream::iter(folds).buffered(CONCURRENT_REQUESTS).try_collect()))
    }

    async fn merge(&mut self, folding: Option<FoldTask>) -> Result<(), Interruption> {
        let Some(folding) = folding else { return Ok(()) };
        // Beginning takes a round trip, which passes while the slice is folded.
        let (begun, folded) = tokio::join!(self.ensure_begun(), folding);
        begun?;
        let mut folded = folded.map_err(Error::internal)??;
        self.fit_types(&folded)?;
        for (index, changes) in &mut folded {
            self.loads[*index].has_merged = true;
            if self.loads[*index].was_repositioned {
                changes.writes.iter_mut().for_each(|write| write.is_new_key = false);
            }
        }
        let mut merges = Vec::new();
        for (index, changes) in &folded {
            let table = &self.loads[*index].schema.table;
            let has_conflicted = self.conflicted.contains(&table.generation);
            let attempt = if has_conflicted { MergeAttempt::AfterConflict } else { MergeAttempt::First };
            merges.push(TableMerge { table, changes, attempt });
        }
        let merged = self.target.merge(&merges).await;
        Ok(merged.map_err(|failure| failure_of(&self.loads[folded[failure.index].0].schema.table)(failure.error))?)
    }

    /// Makes the tables' stored types hold these changes.
    fn fit_types(&mut self, folded: &[(usize, ChangeSet)]) -> Result<(), Interruption> {
        let support = self.loader.plan.target.connector.type_support();
        let mut is_retyped = false;
        for (index, changes) in folded {
            let load = &mut self.loads[*index];
            let before = load.schema.table.clone();
            let phase =
                if load.is_active && self.loader.restore_id.is_none() { RowsPhase::Later } else { RowsPhase::Final };
            is_retyped |= load.schema.fit(changes, phase, support).map_err(failure_of(&before))?;
            let after = load.schema.table.clone();
            if after.is_member() && !Arc::ptr_eq(&before, &after) {
                let members = self.loads.iter_mut().filter(|other| other.schema.table.target == after.target);
                members.for_each(|member| member.schema.share_decimals_of(&after));
            }
        }
        if is_retyped { Err(Interruption::Retyped) } else { Ok(()) }
    }

    async fn write_checkpoints(&mut self, end: LoadPosition) -> Result<(), Error> {
        for load in &mut self.loads {
            let is_behind = load.is_active && load.live.as_ref().is_some_and(|live| live.batch < end.batch);
            load.is_checkpointed =
                load.has_merged || load.alters_or_reloads() || (self.checkpoints_idle_tables && is_behind);
        }
        if !self.loads.iter().any(|load| load.is_checkpointed) {
            return Ok(());
        }
        self.ensure_begun().await?;
        let (advanced, replaced): (Vec<_>, Vec<_>) = self
            .loads
            .iter()
            .filter(|load| load.is_checkpointed)
            .partition(|load| !load.alters_or_reloads() && load.position_at(end) == end);
        let new_checkpoints: Vec<_> = replaced.iter().map(|load| load.checkpoint_at(end)).collect();
        let mut changes = Vec::new();
        for (load, new) in replaced.iter().zip(&new_checkpoints) {
            changes.push(CheckpointChange { old: load.staged.as_ref(), new: None });
            changes.push(CheckpointChange { old: load.live.as_ref(), new: new.as_ref() });
        }
        self.target.replace_checkpoints(&changes).await?;
        let advanced: Vec<_> = advanced.iter().filter_map(|load| load.live.as_ref()).collect();
        self.target.advance_checkpoints(&advanced, end.batch, end.position).await
    }

    /// Fails for a table that needs the batch but is not in it. Retention may keep an old batch for only some tables.
    fn check_batch_has_tables(&self, batch: &Batch) -> Result<(), LoadFailure> {
        for load in self.loads.iter().filter(|load| load.needs(batch.manifest.batch)) {
            let table = &load.schema.table;
            batch.check_covers(table.generation).map_err(failure_of(table))?;
        }
        Ok(())
    }

    /// Attributes the error to every table that needs the batch.
    fn failure_of_batch(&self, batch: BatchId, error: Error) -> LoadFailure {
        let affected = self.loads.iter().filter(|load| load.needs(batch));
        LoadFailure { tables: affected.map(|load| load.schema.table.clone()).collect(), error }
    }
}

/// One table's share of a [`Slice`].
struct TableFold {
    table: Arc<Table>,
    parts: Vec<(Arc<Batch>, usize)>,
    commits: Range<Position>,
    skipped: Option<SkippedChanges>,
    is_reload: bool,
}

impl TableFold {
    async fn run(self, zone: Arc<Zone>) -> Result<ChangeSet, LoadFailure> {
        let Self { table, parts, commits, skipped, is_reload } = self;
        let mut rows = Vec::with_capacity(parts.len());
        for (batch, part_index) in parts {
            let part = &batch.manifest.parts[part_index];
            rows.push(zone.read_part(Some(&batch), part, &table.columns).await.map_err(failure_of(&table))?);
        }
        if is_reload && skipped.as_ref().is_some_and(|skipped| skipped.has_truncate(&table, &rows)) {
            return Err(failure_of(&table)(diverged(&table, "was truncated while a part of it was being reloaded")));
        }
        let changes = tokio::task::spawn_blocking(move || fold_except(&table, rows, commits, skipped.as_ref()));
        Ok(changes.await.map_err(Error::internal)?)
    }
}
