//! Stages many small snapshots in one transaction, so that they share its round trips.

use futures::{StreamExt, stream};

use super::{
    Loader,
    checkpoints::EffectiveSchema,
    stager::{Stager, StagingTask, adopt_types},
};
use crate::{
    model::{ChangeSet, Result, Table},
    target::{CheckpointChange, SmallSnapshot, TableFailure},
    zone::{CONCURRENT_REQUESTS, PartContent},
};

/// These sizes are of the rows in memory.
const MAX_SNAPSHOT_BYTES: u64 = 2 << 20;
const MAX_GROUP_BYTES: u64 = 8 << 20;
/// Limited because each table takes several of the target's locks.
const MAX_GROUP_TABLES: usize = 100;

/// Whether the task is a whole snapshot that is small and only adds rows.
pub fn is_small(task: &StagingTask) -> bool {
    let only_adds_rows = |content| matches!(content, PartContent::Snapshot { replaces: false, .. });
    task.staged.is_none()
        && task.completes_at.is_some()
        && !task.has_missing_files
        && task.files.iter().all(|(_, part)| only_adds_rows(part.content))
        && memory(task) <= MAX_SNAPSHOT_BYTES
}

/// Splits the tasks into groups that each fit in one transaction.
pub fn groups(tasks: Vec<StagingTask>) -> Vec<Vec<StagingTask>> {
    let mut groups: Vec<Vec<StagingTask>> = Vec::new();
    for task in tasks {
        let has_room = |group: &&mut Vec<StagingTask>| {
            group.len() < MAX_GROUP_TABLES && group.iter().chain([&task]).map(memory).sum::<u64>() <= MAX_GROUP_BYTES
        };
        match groups.last_mut().filter(has_room) {
            Some(group) => group.push(task),
            None => groups.push(vec![task]),
        }
    }
    groups
}

fn memory(task: &StagingTask) -> u64 {
    task.files.iter().map(|(_, part)| part.memory).sum()
}

/// A snapshot whose files have been read.
struct ReadSnapshot {
    task: StagingTask,
    schema: EffectiveSchema,
    files: Vec<ChangeSet>,
}

impl Stager<'_> {
    pub async fn stage_together(&mut self, tasks: Vec<StagingTask>) -> Result<()> {
        let mut snapshots = self.read_snapshots(tasks).await?;
        let mut group_size = snapshots.len();
        while !snapshots.is_empty() {
            let group = &snapshots[..group_size.min(snapshots.len())];
            match self.stage_group(group).await? {
                None => {
                    snapshots.drain(..group.len());
                    group_size *= 2;
                }
                Some(TableFailure { index, error }) => {
                    self.handle_error(&snapshots.remove(index).task, error)?;
                    self.target.rollback().await?;
                    // If many tables fail, smaller groups keep each failure from repeating the work of all the others.
                    group_size = group_size.min(snapshots.len()).div_ceil(2);
                }
            }
        }
        Ok(())
    }

    /// Leaves out the tables that fail, and reports their errors.
    async fn read_snapshots(&mut self, tasks: Vec<StagingTask>) -> Result<Vec<ReadSnapshot>> {
        let loader = self.loader;
        let mut reads = Vec::new();
        for task in &tasks {
            let schema = match self.schema_of(task) {
                Ok(mut schema) => adopt_types(self.target, &mut schema).await.map(|()| schema),
                failed => failed,
            };
            reads.push(async move {
                let mut schema = schema?;
                let files = read_files(loader, task, &schema.table).await?;
                for file in &files {
                    loader.fit_snapshot(&mut schema, file, true)?;
                }
                Result::Ok((schema, files))
            });
        }
        let outcomes: Vec<_> = stream::iter(reads).buffered(CONCURRENT_REQUESTS).collect().await;
        let mut snapshots = Vec::new();
        for (task, outcome) in tasks.into_iter().zip(outcomes) {
            match outcome {
                Ok((schema, files)) => snapshots.push(ReadSnapshot { task, schema, files }),
                Err(error) => self.handle_error(&task, error)?,
            }
        }
        Ok(snapshots)
    }

    /// Commits the snapshots, or returns the table that failed. The caller must then roll back.
    async fn stage_group(&mut self, group: &[ReadSnapshot]) -> Result<Option<TableFailure>> {
        let mut snapshots = Vec::new();
        let mut checkpoints = Vec::new();
        for ReadSnapshot { task, schema, files } in group {
            let metadata = task.snapshot_metadata().unwrap_or_default();
            snapshots.push(SmallSnapshot { table: &schema.table, files, metadata });
            checkpoints.push(task.checkpoint_after(schema.clone(), self.loader.zone_id()));
        }
        self.target.begin().await?;
        let policy = self.loader.plan.target.on_existing_table;
        if let Err(failure) = self.target.stage_small_snapshots(&snapshots, policy).await {
            return Ok(Some(failure));
        }
        let changes: Vec<_> = checkpoints.iter().map(|new| CheckpointChange { old: None, new: Some(new) }).collect();
        self.target.replace_checkpoints(&changes).await?;
        self.commit(checkpoints).await.map(|()| None)
    }
}

async fn read_files(loader: &Loader, task: &StagingTask, table: &Table) -> Result<Vec<ChangeSet>> {
    let mut files = Vec::new();
    for (_, part) in &task.files {
        files.push(ChangeSet::of_snapshot(loader.zone.read_part(None, part, &table.columns).await?));
    }
    Ok(files)
}
