//! Decides what a load transaction does for one table. No I/O.

use super::{
    Loader,
    checkpoints::Checkpoints,
    missing_from_zone,
    table_load::{LoadPosition, TableLoad},
};
use crate::{
    model::{Position, Result, Table},
    target::{TableCheckpoint, TableRole},
    zone::{GenerationState, ZoneState},
};

pub struct LoadPlanner<'a> {
    pub loader: &'a Loader,
    pub zone: &'a ZoneState,
    pub checkpoints: &'a Checkpoints,
}

impl LoadPlanner<'_> {
    /// Returns `None` if the generation is stopped, is not ready to be loaded, or has ended and cannot catch up.
    /// `position_of` says how far a live table is loaded.
    pub fn plan(
        &self,
        generation: &GenerationState,
        position_of: impl Fn(&TableCheckpoint) -> LoadPosition,
    ) -> Result<Option<TableLoad>> {
        let Self { loader, zone, checkpoints } = *self;
        let table = generation.table();
        let is_active = generation.tracked.is_active();
        if is_active && generation.tracked.loading_stopped {
            return Ok(None);
        }
        let (checkpoint, from) = if let Some(live) = checkpoints.find(TableRole::Live, table) {
            (live, position_of(live))
        } else if let Some(staged) = self.ready_snapshot(table).filter(|_| is_active) {
            (staged, LoadPosition { batch: generation.first_batch - 1, position: staged.position })
        } else {
            return Ok(None);
        };
        let schema = match checkpoint.role {
            TableRole::Staging => loader.snapshot_schema(table, zone, checkpoints)?,
            TableRole::Live => checkpoints.effective_schema(table, &loader.plan)?,
        };
        let is_replaying = from.position < generation.reposition.replays_until;
        let has_lost_changes =
            from.batch < generation.last_change_batch && from.batch + 1 < zone.floor_of(generation) && !is_replaying;
        let request = generation.tracked.reload_request.as_ref();
        let has_missed_a_reload =
            request.is_some_and(|request| checkpoint.table.partial_reload_id() < request.previous);
        if has_lost_changes || has_missed_a_reload || from.batch > zone.head || schema.needs_ignored_column(checkpoint)
        {
            return if is_active { Err(missing_from_zone(table)) } else { Ok(None) };
        }
        let load = TableLoad {
            live: checkpoints.live.get(&table.checkpoint_name()).cloned(),
            staged: (checkpoint.role == TableRole::Staging).then(|| checkpoint.clone()),
            snapshot_taken_ms: snapshot_taken_ms(generation),
            is_active,
            was_repositioned: is_replaying || generation.reposition.skipped_range.is_some(),
            ..TableLoad::new(schema, from, generation.last_change_batch)
        };
        match &generation.partial_reload {
            Some(reload) if reload.table().snapshot_id() != checkpoint.table.snapshot_id() => {
                self.with_partial_reload(load, reload)
            }
            _ => Ok(Some(load)),
        }
    }

    /// Plans the next step of a table that has not had its partial reload. [`crate::model::PartialReload`] lists them.
    fn with_partial_reload(&self, mut load: TableLoad, reload: &GenerationState) -> Result<Option<TableLoad>> {
        let Some(request) = &reload.tracked.reload_request else { return Ok(Some(load)) };
        if !load.is_active {
            // The reload will never come, and the last changes of the other rows do not depend on it.
            load.skip_reloaded_rows(request, Position::MAX)?;
        } else if load.is_reload() || load.from.position < request.held_from {
            load.stop_before(request, reload.first_batch);
        } else {
            let Some(staged) = self.ready_snapshot(reload.table()) else { return Ok(None) };
            load.schema = self.checkpoints.effective_schema(reload.table(), &self.loader.plan)?;
            if load.schema.needs_ignored_column(staged) {
                return Err(missing_from_zone(reload.table()));
            }
            load.skip_reloaded_rows(request, staged.position)?;
            load.staged = Some(staged.clone());
            load.snapshot_taken_ms = snapshot_taken_ms(reload);
        }
        Ok(Some(load))
    }

    /// A reload waits until the stream has reached the snapshot, or the table would be ahead of the others.
    fn ready_snapshot(&self, table: &Table) -> Option<&TableCheckpoint> {
        let is_ready =
            |staged: &&TableCheckpoint| staged.is_snapshot_complete() && self.zone.captured >= Some(staged.position);
        self.checkpoints.find(TableRole::Staging, table).filter(is_ready)
    }
}

fn snapshot_taken_ms(generation: &GenerationState) -> Option<i64> {
    generation.snapshot.as_ref().map(|snapshot| snapshot.taken_ms).filter(|&taken_ms| taken_ms > 0)
}
