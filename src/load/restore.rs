//! Loads tables as they were at an earlier position, into new tables next to the River's own.
//!
//! A restore is an ordinary load that stops at a position. Its loader has its own River id, so it resumes from its own
//! checkpoints after a crash, and does not disturb the River's loader.

use std::{collections::HashSet, sync::Arc};

use super::{
    Loader,
    applier::RELOADS_PER_TRANSACTION,
    checkpoints::{Checkpoints, EffectiveSchema},
    stager::{self, StagingTask},
    table_load::{LoadPosition, TableLoad},
    transaction::LoadTransaction,
};
use crate::{
    model::{Error, Reason, Result, Table},
    target::{TableCheckpoint, TableRole, Target},
    zone::{GenerationHistory, HistoryView, SnapshotHistory},
};

impl Loader {
    /// Restores each table under the name and with the columns given. The plan's id must not be the River's.
    ///
    /// The first round loads each table's snapshot, and each later one repeats one of its partial reloads.
    pub async fn restore(&self, history: &HistoryView, tables: &[(Arc<Table>, &GenerationHistory)]) -> Result<()> {
        loop {
            let (mut staging_target, stored) = self.open(TableRole::Staging).await?;
            let checkpoints = Checkpoints::new(self.zone_id(), stored);
            let mut loads = Vec::new();
            for (table, generation) in tables {
                let target = &mut *staging_target;
                loads.extend(self.stage_next_snapshot(target, &checkpoints, history, table, generation).await?);
            }
            checkpoints.agree_on_stored_types(&mut loads, &self.plan)?;
            let is_last_round = loads.iter().all(|load| load.stops_at.is_none());
            self.load_to(history, loads).await?;
            if is_last_round {
                return Ok(());
            }
        }
    }

    async fn load_to(&self, history: &HistoryView, mut loads: Vec<TableLoad>) -> Result<()> {
        let (mut target, _) = self.open(TableRole::Live).await?;
        while !loads.is_empty() {
            let transaction = LoadTransaction {
                loader: self,
                target: &mut *target,
                loads: loads.drain(..loads.len().min(RELOADS_PER_TRANSACTION)).collect(),
                conflicted: &HashSet::new(),
                head: LoadPosition { batch: history.batch, position: history.position },
                until: Some(history.position),
                checkpoints_idle_tables: false,
                has_begun: false,
            };
            transaction.run().await.map_err(|failure| failure.error)?;
        }
        Ok(())
    }

    /// Stages the next snapshot that the table needs, and returns its load. `None` if the table is restored.
    async fn stage_next_snapshot(
        &self,
        target: &mut dyn Target,
        checkpoints: &Checkpoints,
        history: &HistoryView,
        table: &Arc<Table>,
        generation: &GenerationHistory,
    ) -> Result<Option<TableLoad>> {
        let live = checkpoints.find(TableRole::Live, table);
        let reloads = generation.reloads_before(history.position).into_iter();
        let mut reloads =
            reloads.filter(|reload| live.is_none_or(|live| live.table.snapshot_id() < reload.request.reload.id));
        let mut load = match live {
            None => {
                let staged = self.stage_whole_snapshot(target, checkpoints, table, &generation.snapshot).await?;
                let batch = generation.folded_through.max(generation.first_batch - 1);
                let from = LoadPosition { batch, position: staged.position };
                let load =
                    TableLoad::new(EffectiveSchema::all_columns(&staged.table), from, generation.last_change_batch);
                TableLoad { staged: Some(staged), ..load }
            }
            Some(live) if Some(live.position) < generation.snapshot.position => return Err(overtaken(table)),
            Some(live) => {
                let Some(reload) = reloads.next() else { return Ok(None) };
                let table =
                    Arc::new(Table { partial_reload: Some(reload.request.reload.clone()), ..(**table).clone() });
                let staged = self.stage_whole_snapshot(target, checkpoints, &table, &reload.snapshot).await?;
                let schema = EffectiveSchema::all_columns(&staged.table);
                let mut load = TableLoad::new(schema, LoadPosition::of(live), generation.last_change_batch);
                load.skip_reloaded_rows(&reload.request, staged.position)?;
                TableLoad { live: Some(live.clone()), staged: Some(staged), ..load }
            }
        };
        if let Some(next) = reloads.next() {
            load.stop_before(&next.request, next.first_batch);
        }
        Ok(Some(load))
    }

    /// Stages a snapshot, or the rest of it after a crash. Returns the checkpoint of the complete snapshot.
    async fn stage_whole_snapshot(
        &self,
        target: &mut dyn Target,
        checkpoints: &Checkpoints,
        table: &Arc<Table>,
        snapshot: &SnapshotHistory,
    ) -> Result<TableCheckpoint> {
        let taken_ms = snapshot.files.iter().filter_map(|(_, part)| part.taken_ms()).max().unwrap_or_default();
        let mut staged = checkpoints.find(TableRole::Staging, table).cloned();
        // The base may have been folded since an earlier attempt.
        let is_outdated = |staged: &mut TableCheckpoint| match staged.is_snapshot_complete() {
            true => Some(staged.position) != snapshot.position,
            false => snapshot.files.iter().all(|(batch, _)| *batch != staged.batch),
        };
        if let Some(outdated) = staged.take_if(is_outdated) {
            stager::discard(target, &outdated).await?;
        }
        loop {
            if let Some(complete) = staged.take_if(|staged| staged.is_snapshot_complete()) {
                return Ok(complete);
            }
            let last_staged = staged.as_ref().map_or(0, |staged| staged.batch);
            let mut remaining = snapshot.files.iter().filter(|(batch, _)| *batch > last_staged).peekable();
            let files = stager::take_files(&mut remaining);
            let completes_at = snapshot.position.filter(|_| remaining.peek().is_none());
            let schema = match &staged {
                Some(staged) => EffectiveSchema::all_columns(&staged.table),
                None => checkpoints.with_stored_types(EffectiveSchema::all_columns(table), &self.plan, false)?,
            };
            let task =
                StagingTask { table: table.clone(), staged, files, completes_at, taken_ms, has_missing_files: false };
            target.begin().await?;
            staged = Some(stager::stage(self, target, &task, schema).await?);
            target.commit().await?;
        }
    }
}

fn overtaken(table: &Table) -> Error {
    let cause = format!("The restore of {} was interrupted, and the changes that it needs have expired", table.name);
    Error::new(Reason::OutOfReach, cause, format!("Drop {}, and restore again.", table.target))
}
