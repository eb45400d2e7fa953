//! The loop that copies each snapshot into a staging table, a few files per transaction.
//!
//! Each transaction also moves the staging checkpoint, so a restart resumes after the last committed file. The last one
//! gives the checkpoint the snapshot's position, which tells the applier that it can reload the table.

use std::{collections::HashMap, iter::Peekable, sync::Arc};

use futures::{StreamExt, stream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{
    LONGEST_RETRY, Loader,
    checkpoints::{Checkpoints, EffectiveSchema},
    fitting::RowsPhase,
    missing_from_zone, small_snapshots,
    stored_types::adopt_type,
};
use crate::{
    model::{
        BatchId, ChangeMetadata, ChangeSet, Error, Generation, Position, Removal, Result, Retries, Rows, Table,
        large_rows, testing::crash_point,
    },
    target::{TableCheckpoint, TableRole, Target},
    worker_state::{Stage, StagedSnapshot},
    zone::{GenerationState, Part, PartContent, ZoneState},
};

const FILES_PER_TRANSACTION: usize = 32;

/// One transaction's work on one staging table.
pub struct StagingTask {
    pub table: Arc<Table>,
    /// The staging table's checkpoint, or `None` if the table is still to be created.
    pub staged: Option<TableCheckpoint>,
    pub files: Vec<(BatchId, Arc<Part>)>,
    /// The snapshot's position, if these are its last files.
    pub completes_at: Option<Position>,
    /// When the snapshot was taken.
    pub taken_ms: i64,
    /// The zone has deleted files that the table needs.
    pub has_missing_files: bool,
}

pub async fn run(loader: Loader, mut target: Box<dyn Target>, checkpoints: watch::Sender<Checkpoints>) -> Result<()> {
    let mut zone_states = loader.zone.watch();
    let mut retries = Retries::new(LONGEST_RETRY);
    let zone_id = checkpoints.borrow().zone.clone();
    for staged in checkpoints.borrow().staging.values().filter(|staged| staged.zone == zone_id) {
        report_progress(&loader, staged);
    }
    loop {
        let (obsolete, mut tasks) = {
            let zone = zone_states.borrow_and_update();
            let checkpoints = checkpoints.borrow();
            (obsolete_snapshots(&zone, &checkpoints), plan_tasks(&zone, &checkpoints))
        };
        for staged in obsolete {
            discard(&mut *target, &staged).await?;
            checkpoints.send_modify(|checkpoints| {
                checkpoints.staging.remove(&staged.table.checkpoint_name());
            });
        }
        tasks.retain(|task| retries.is_due(&task.table.name));
        if tasks.is_empty() {
            tokio::select! {
                _ = zone_states.changed() => {}
                () = retries.wait_for_next_check() => {}
            }
            continue;
        }
        let mut stager =
            Stager { loader: &loader, target: &mut *target, checkpoints: &checkpoints, retries: &mut retries };
        let (small, others): (Vec<_>, Vec<_>) = tasks
            .into_iter()
            .partition(|task| stager.target.stages_small_snapshots_together() && small_snapshots::is_small(task));
        for group in small_snapshots::groups(small) {
            stager.stage_together(group).await?;
        }
        for task in &others {
            stager.stage_alone(task).await?;
        }
    }
}

pub struct Stager<'a> {
    pub loader: &'a Loader,
    pub target: &'a mut dyn Target,
    checkpoints: &'a watch::Sender<Checkpoints>,
    retries: &'a mut Retries,
}

impl Stager<'_> {
    async fn stage_alone(&mut self, task: &StagingTask) -> Result<()> {
        let schema = match self.schema_of(task) {
            Ok(schema) => schema,
            Err(error) => return self.handle_error(task, error),
        };
        self.target.begin().await?;
        match stage(self.loader, self.target, task, schema).await {
            Ok(staged) => self.commit(vec![staged]).await,
            Err(error) => {
                self.handle_error(task, error)?;
                self.target.rollback().await
            }
        }
    }

    pub fn schema_of(&self, task: &StagingTask) -> Result<EffectiveSchema> {
        self.loader.snapshot_schema(&task.table, &self.loader.zone.state(), &self.checkpoints.borrow())
    }

    /// Returns the error if it affects all tables.
    pub fn handle_error(&mut self, task: &StagingTask, error: Error) -> Result<()> {
        self.loader.handle_table_error(&task.table, error, self.retries)
    }

    /// Commits the transaction that wrote these staging checkpoints, and tells the applier about them.
    pub async fn commit(&mut self, staged: Vec<TableCheckpoint>) -> Result<()> {
        staged.iter().for_each(|_| crash_point("load.staging_filled"));
        self.target.commit().await?;
        for checkpoint in &staged {
            report_progress(self.loader, checkpoint);
            self.retries.record_success(&checkpoint.table.name);
            self.loader.status.set_table_error(&checkpoint.table.name, Stage::Load, None);
        }
        let named = staged.into_iter().map(|checkpoint| (checkpoint.table.checkpoint_name(), checkpoint));
        self.checkpoints.send_modify(|checkpoints| checkpoints.staging.extend(named));
        Ok(())
    }
}

impl StagingTask {
    /// The staging checkpoint once the task is done.
    pub fn checkpoint_after(&self, schema: EffectiveSchema, zone_id: String) -> TableCheckpoint {
        let last_staged = self.staged.as_ref().map_or(0, |staged| staged.batch);
        TableCheckpoint {
            role: TableRole::Staging,
            zone: zone_id,
            table: schema.table,
            ignored: schema.ignored,
            batch: self.files.last().map_or(last_staged, |(batch, _)| *batch),
            position: self.completes_at.unwrap_or(Position::START),
        }
    }

    /// Describes the whole snapshot, if this task completes it.
    pub fn snapshot_metadata(&self) -> Option<ChangeMetadata> {
        Some(ChangeMetadata::of_snapshot(self.table.snapshot_id(), self.completes_at?, self.taken_ms))
    }
}

/// Takes the files for one transaction. A checkpoint counts whole batches, so it never splits the files of a batch.
pub fn take_files<'a>(
    remaining: &mut Peekable<impl Iterator<Item = &'a (BatchId, Arc<Part>)>>,
) -> Vec<(BatchId, Arc<Part>)> {
    let mut files: Vec<_> = remaining.by_ref().take(FILES_PER_TRANSACTION).cloned().collect();
    while let Some(file) = remaining.next_if(|next| files.last().is_some_and(|last| last.0 == next.0)) {
        files.push(file.clone());
    }
    files
}

/// Drops a staging table and its checkpoint, in a transaction of their own.
pub async fn discard(target: &mut dyn Target, staged: &TableCheckpoint) -> Result<()> {
    target.begin().await?;
    target.replace_checkpoint(Some(staged), None).await?;
    target.drop_staging(&staged.table).await?;
    target.commit().await
}

fn report_progress(loader: &Loader, TableCheckpoint { table, batch, .. }: &TableCheckpoint) {
    loader.update_progress(|progress| {
        progress.staged.insert(table.name.clone(), StagedSnapshot { generation: table.snapshot_id(), batch: *batch });
    });
}

/// Returns the staging checkpoints that belong to no active generation of this zone.
fn obsolete_snapshots(zone: &ZoneState, checkpoints: &Checkpoints) -> Vec<TableCheckpoint> {
    let is_needed = |staged: &TableCheckpoint| {
        let generation = zone.generation(&staged.table.name, staged.table.snapshot_id());
        staged.zone == zone.zone_id && generation.is_some_and(|generation| generation.tracked.is_active())
    };
    checkpoints.staging.values().filter(|staged| !is_needed(staged)).cloned().collect()
}

/// Returns the next task of every table whose snapshot is not fully staged.
fn plan_tasks(zone: &ZoneState, checkpoints: &Checkpoints) -> Vec<StagingTask> {
    let mut files = HashMap::<Generation, Vec<_>>::new();
    for file in zone.files.iter().filter(|(_, part)| part.is_snapshot()) {
        files.entry(file.1.generation).or_default().push(file);
    }
    let is_loading = |state: &&GenerationState| state.tracked.is_active() && !state.tracked.loading_stopped;
    let mut tasks = Vec::new();
    for current in zone.tables.values().filter(is_loading) {
        // A table has one staging table, so a partial reload waits until the generation's own snapshot is loaded.
        let live = checkpoints.find(TableRole::Live, current.table());
        let generation = if live.is_some() { current.latest_snapshot() } else { current };
        let Some(snapshot) = &generation.snapshot else { continue };
        let table = generation.table();
        let staged = checkpoints.find(TableRole::Staging, table);
        let is_loaded = live.is_some_and(|live| live.table.snapshot_id() >= table.snapshot_id());
        if is_loaded || staged.is_some_and(TableCheckpoint::is_snapshot_complete) {
            continue;
        }
        let last_staged = staged.map_or(0, |staged| staged.batch);
        let own_files = files.remove(&table.snapshot_id()).unwrap_or_default();
        let mut remaining = own_files.into_iter().filter(|(batch, _)| *batch > last_staged).peekable();
        let files = take_files(&mut remaining);
        let is_last = snapshot.done_in_batch.is_some() && remaining.next().is_none();
        let has_lost_changes = live.is_none() && generation.first_batch < zone.floor_of(generation);
        let has_missing_files = last_staged < generation.last_released_batch || has_lost_changes;
        if !files.is_empty() || is_last || has_missing_files {
            tasks.push(StagingTask {
                table: table.clone(),
                staged: staged.cloned(),
                files,
                completes_at: is_last.then_some(snapshot.position),
                taken_ms: snapshot.taken_ms,
                has_missing_files,
            });
        }
    }
    tasks
}

/// Runs a task inside the caller's transaction, and returns the new staging checkpoint.
pub async fn stage(
    loader: &Loader,
    target: &mut dyn Target,
    task: &StagingTask,
    mut schema: EffectiveSchema,
) -> Result<TableCheckpoint> {
    if task.staged.is_none() {
        adopt_types(target, &mut schema).await?;
    }
    let table = &schema.table.clone();
    if task.has_missing_files || task.staged.as_ref().is_some_and(|staged| schema.needs_ignored_column(staged)) {
        return Err(missing_from_zone(table));
    }
    match &task.staged {
        Some(staged) if !schema.alters(staged) => {}
        Some(staged) => target.alter_columns(TableRole::Staging, &staged.table, table).await?,
        None => target.check_name_available(table, loader.plan.target.on_existing_table).await?,
    }
    // What the staging table was created or last altered as. A new one waits for the first rows to choose its types.
    let mut built = task.staged.is_some().then(|| table.clone());
    // The next file is decoded while the target loads this one.
    let read = |(_, part): (BatchId, Arc<Part>)| {
        let zone = loader.zone.clone();
        let table = table.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            let rows = zone.read_part(None, &part, &table.columns).await?;
            Ok(snapshot_changes(&part, rows))
        }))
    };
    let has_large_rows = task.files.iter().any(|(_, part)| part.has_large_row());
    let _permit = if has_large_rows { Some(large_rows::permit_to_load().await) } else { None };
    let mut decoded = stream::iter(task.files.clone()).map(read).buffered(if has_large_rows { 1 } else { 2 });
    while let Some(changes) = decoded.next().await {
        let changes: Result<ChangeSet> = changes.map_err(Error::internal)?;
        let changes = changes?;
        let is_retyped = loader.fit_snapshot(&mut schema, &changes, built.is_none())?;
        match &built {
            None => target.create_staging(&schema.table).await?,
            Some(built) if is_retyped => target.alter_columns(TableRole::Staging, built, &schema.table).await?,
            Some(_) => {}
        }
        let current = built.take().filter(|_| !is_retyped).unwrap_or_else(|| schema.table.clone());
        target.fill_staging(built.insert(current), &changes).await?;
    }
    let table = &schema.table.clone();
    if built.is_none() {
        target.create_staging(table).await?;
    }
    if let Some(metadata) = task.snapshot_metadata() {
        target.finish_staging(table, metadata).await?;
    }
    let checkpoint = task.checkpoint_after(schema, loader.zone_id());
    target.replace_checkpoint(task.staged.as_ref(), Some(&checkpoint)).await?;
    Ok(checkpoint)
}

/// Makes the stored types of a first snapshot suit the table that it is going to adopt, if there is one.
pub async fn adopt_types(target: &mut dyn Target, schema: &mut EffectiveSchema) -> Result<()> {
    if !schema.limits.may_adopt || schema.table.columns.iter().all(|column| column.stored.is_none()) {
        return Ok(());
    }
    let existing = target.existing_kinds(&schema.table).await?;
    for (column, kind) in Arc::make_mut(&mut schema.table).columns.iter_mut().zip(existing) {
        let Some(kind) = kind else { continue };
        adopt_type(column, kind);
        schema.limits.undecided.retain(|id| *id != column.id);
    }
    Ok(())
}

impl Loader {
    /// Makes the stored types hold a file of a snapshot. Returns whether a column needs another type in the target.
    pub(super) fn fit_snapshot(&self, schema: &mut EffectiveSchema, file: &ChangeSet, is_first: bool) -> Result<bool> {
        let phase = match (&self.restore_id, is_first) {
            (Some(_), _) => RowsPhase::Final,
            (None, true) => RowsPhase::First,
            (None, false) => RowsPhase::Later,
        };
        let before = schema.table.clone();
        let is_retyped = schema.fit(file, phase, self.plan.target.connector.type_support())?;
        for (before, column) in before.columns.iter().zip(&schema.table.columns) {
            if before.stored.is_some() && column.stored.is_none() {
                let message = format!(
                    "The column {} of {} arrives as text, because it has NULLs that this target's arrays cannot hold.",
                    column.name, schema.table.name
                );
                self.status.activity.info("ArrayStoredAsText", &schema.table.name, message);
            }
        }
        Ok(is_retyped)
    }
}

/// Returns what one snapshot file does to the staging table. A file may replace or retract the rows of earlier files.
fn snapshot_changes(part: &Part, rows: Rows) -> ChangeSet {
    let mut changes = ChangeSet::of_snapshot(rows);
    if matches!(part.content, PartContent::Retracted | PartContent::Snapshot { replaces: true, .. }) {
        changes.removals = changes.writes.iter().map(|write| Removal { row: write.metadata_row, copies: 1 }).collect();
    }
    if part.content == PartContent::Retracted {
        changes.writes.clear();
    }
    changes
}
