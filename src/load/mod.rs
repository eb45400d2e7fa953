//! Loads the File Zone into a target.
//!
//! A reader of the target must see only states that the source had. Loading a snapshot straight into its table would
//! show a partial table, at another position than the rest. So there are two loops, each with its own connection:
//!
//! - The [`stager`] copies snapshots into staging tables as their files arrive.
//! - The [`applier`] applies changes to all tables in one transaction. In that same transaction it reloads a table from
//!   its complete snapshot and brings it up to the position of the others.
//!
//! Every checkpoint is committed with its rows, so after a crash both loops resume from what the target has recorded.

mod applier;
mod base;
mod checkpoints;
mod control;
mod fitting;
mod fold;
mod held_writes;
mod planning;
mod reload_guard;
mod reposition;
mod restore;
mod schedule;
mod small_snapshots;
mod stager;
mod stored_types;
mod table_load;
mod transaction;

use std::{sync::Arc, time::Duration};

pub use base::BaseKeeper;
use checkpoints::{Checkpoints, EffectiveSchema};
pub use control::{ControlGuard, HeldAtPosition, LoaderControl};
pub use fold::fold;
pub use held_writes::column_widened_error;
pub use reposition::RepositionOutcome;
pub use stored_types::{adopt_type, with_default_types};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    model::{Error, OnExistingTable, Plan, Reason, Result, Retries, Table},
    target::{self, LoaderIdentity, TableCheckpoint, TableRole, Target},
    worker_state::{CaptureCommands, Consumer, LoadProgress, LoadedTable, LoaderPositions, Stage, Status, WorkerState},
    zone::{Zone, ZoneState},
};

const LONGEST_RETRY: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Loader {
    pub plan: Arc<Plan>,
    pub zone: Arc<Zone>,
    status: Status,
    commands: CaptureCommands,
    positions: LoaderPositions,
    pub control: LoaderControl,
    /// Set only in a restore's loader, to keep its checkpoints and connections separate from the River's.
    restore_id: Option<String>,
}

impl Loader {
    pub fn new(plan: Arc<Plan>, zone: Arc<Zone>, state: &WorkerState, control: LoaderControl) -> Self {
        let WorkerState { status, commands, positions, .. } = state.clone();
        Self { plan, zone, status, commands, positions, control, restore_id: None }
    }

    /// Returns a loader for a restore. It reads the same zone, but the target sees it as another River.
    pub fn for_restore(&self, restore_id: String) -> Self {
        let mut plan = (*self.plan).clone();
        plan.id = format!("{:.29}-restore-{restore_id}", plan.id);
        plan.target.on_existing_table = OnExistingTable::Fail;
        Self {
            restore_id: Some(restore_id),
            ..Self::new(Arc::new(plan), self.zone.clone(), &WorkerState::default(), LoaderControl::default())
        }
    }

    /// Loads until an error stops all tables. A pause closes the connections, and resuming opens new ones.
    pub async fn run(&self) -> Result<()> {
        let mut overrides = self.control.overrides.subscribe();
        loop {
            overrides.wait_for(|overrides| !overrides.is_paused()).await.map(drop).map_err(Error::internal)?;
            let _write_lock = self.control.write_lock().await;
            tokio::select! {
                biased;
                _ = async { overrides.wait_for(|overrides| overrides.is_paused()).await.map(drop) } => {}
                result = self.load() => return result,
            }
        }
    }

    async fn load(&self) -> Result<()> {
        let (live_target, _) = self.open(TableRole::Live).await?;
        let (staging_target, stored) = self.open(TableRole::Staging).await?;
        // A worker that takes over from here on will find both connections and end them. One that took over while they
        // were being opened may have missed them, so the claim is checked again.
        self.zone.check_claim().await?;
        let checkpoints = watch::Sender::new(Checkpoints::new(self.zone_id(), stored));
        self.report_checkpoints(&checkpoints.borrow());

        let stager = tokio::spawn(stager::run(self.clone(), staging_target, checkpoints.clone()));
        let stager = AbortOnDropHandle::new(stager);
        tokio::select! {
            result = stager => result.map_err(Error::internal)?,
            result = applier::run(self, live_target, &checkpoints) => result,
        }
    }

    /// Drops every staging table of this loader, with its checkpoint.
    pub async fn drop_staging_tables(&self) -> Result<()> {
        let (mut target, checkpoints) = self.open(TableRole::Staging).await?;
        for staged in checkpoints.iter().filter(|checkpoint| checkpoint.role == TableRole::Staging) {
            stager::discard(&mut *target, staged).await?;
        }
        Ok(())
    }

    /// Replaces the progress that an earlier connection reported, since the target may have been restored or emptied.
    fn report_checkpoints(&self, checkpoints: &Checkpoints) {
        let zone = self.zone.state();
        let mut live: Vec<_> = checkpoints.live_in(&zone).collect();
        // A table whose target name was changed has a checkpoint for each name, and the latest generation counts.
        live.sort_by_key(|checkpoint| checkpoint.table.generation);
        self.update_progress(|progress| {
            progress.tables = live.into_iter().map(|live| (live.table.name.clone(), loaded_table(live))).collect();
            progress.staged.clear();
            progress.batch = None;
            progress.has_read_checkpoints = true;
        });
    }

    /// Returns the schema in which a snapshot is loaded. Fails if the snapshot must not replace what the target has.
    fn snapshot_schema(
        &self,
        table: &Arc<Table>,
        zone: &ZoneState,
        checkpoints: &Checkpoints,
    ) -> Result<EffectiveSchema> {
        let restarted = zone.tables.get(&table.name).and_then(|current| current.tracked.restarted_generation);
        let live = checkpoints.live.get(&table.checkpoint_name()).filter(|live| live.zone == checkpoints.zone);
        let is_restarted = restarted > live.map(|live| live.table.generation);
        let schema = checkpoints.schema_after_restart(table, &self.plan, is_restarted)?;
        if let Some(generation) =
            zone.generation(&table.name, table.generation).filter(|_| table.partial_reload.is_none())
        {
            reload_guard::check(&schema, generation, zone, checkpoints, self.plan.target.on_existing_table)?;
        }
        Ok(schema)
    }

    fn update_progress(&self, change: impl FnOnce(&mut LoadProgress)) {
        self.positions.update(Consumer::TARGET, change);
    }

    /// The zone's id as this loader writes it in its checkpoints.
    fn zone_id(&self) -> String {
        let zone = self.zone.state().zone_id.clone();
        match &self.restore_id {
            Some(restore_id) => format!("{zone}-{restore_id}"),
            None => zone,
        }
    }

    /// Connects to the target, and returns the connection with all of the River's checkpoints.
    async fn open(&self, role: TableRole) -> Result<(Box<dyn Target>, Vec<TableCheckpoint>)> {
        self.zone.check_claim().await?;
        let identity =
            LoaderIdentity { river: self.plan.id.clone(), zone: self.zone_id(), epoch: self.zone.epoch(), role };
        let mut target = target::connect(&self.plan.target.connector).await?;
        let checkpoints = target.open(identity).await?;
        Ok((target, checkpoints))
    }

    /// Reports an error on the table and schedules its retry, with a resync if its target table has diverged.
    /// Returns the error instead if it affects all tables.
    fn handle_table_error(&self, table: &Table, error: Error, retries: &mut Retries) -> Result<()> {
        use Reason::*;
        match error.reason {
            Unreachable | ProtocolViolation | PositionMoved | ZoneUnavailable | ZoneRefused | NewerFormat | Fenced => {
                return Err(error);
            }
            // Whatever damaged the table of a `mergeInto` has probably damaged the other members' rows too.
            TargetDiverged if table.is_member() => {
                let tables: Vec<_> = self.zone.state().tables.values().map(|state| state.table().clone()).collect();
                for member in tables.iter().filter(|other| other.target == table.target) {
                    self.commands.resync(member, resync_reason(member, &error.cause));
                }
            }
            TargetDiverged => self.commands.resync(table, resync_reason(table, &error.cause)),
            _ => {}
        }
        // The zone's state stays borrowed so that no resync begins between the check and the report. This error says
        // nothing about a newer generation.
        let zone = self.zone.state();
        if zone.generation(&table.name, table.generation).is_some() {
            self.status.set_table_error(&table.name, Stage::Load, Some(error));
        }
        retries.record_failure(&table.name);
        Ok(())
    }
}

/// The progress of a table that is exactly at its checkpoint.
fn loaded_table(TableCheckpoint { table, batch, position, .. }: &TableCheckpoint) -> LoadedTable {
    LoadedTable {
        generation: table.generation,
        snapshot: table.snapshot_id(),
        position: *position,
        batch: *batch,
        checkpoint_batch: *batch,
    }
}

/// Turns the cause of a `TargetDiverged` error into a clause that completes "Resyncing TABLE, because ...".
fn resync_reason(table: &Table, cause: &str) -> String {
    let cause = cause.trim_end_matches('.');
    match cause.strip_prefix(&format!("{} in the target ", table.target)) {
        Some(problem) => format!("its target table {problem}"),
        None => format!("its target table has diverged ({cause})"),
    }
}

/// The error for a table that cannot catch up from what the zone still holds.
fn missing_from_zone(table: &Table) -> Error {
    diverged(table, "needs data that the File Zone does not hold")
}

/// An error that makes the table resync. `problem` is a clause without its subject, such as "has missed changes".
fn diverged(table: &Table, problem: &str) -> Error {
    let cause = format!("{} in the target {problem}", table.target);
    Error::new(Reason::TargetDiverged, cause, "Tailrace resyncs the table automatically.")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ColumnKind;

    #[test]
    fn a_resync_reason_is_one_clause_whatever_the_cause() {
        let table = Table::sample(&[ColumnKind::Int32], 1);
        assert_eq!(
            resync_reason(&table, &missing_from_zone(&table).cause),
            "its target table needs data that the File Zone does not hold"
        );
        assert_eq!(resync_reason(&table, "A file is missing."), "its target table has diverged (A file is missing)");
    }
}
