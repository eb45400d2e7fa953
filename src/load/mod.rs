//! The File Zone into a target.
//!
//! Two loops, each with a connection of its own. The builder copies snapshots into tables aside as fast as they come.
//! The merger applies changes to all tables in one transaction, and in that same transaction puts a finished snapshot
//! in place and brings it up to the others, so that a reader sees only states that the source had.

mod builder;
mod fold;
mod gate;
mod ledger;
mod merger;
mod reload_guard;
mod reposition;
mod restore;
mod step;
mod timetable;

use std::{sync::Arc, time::Duration};

pub use fold::fold;
pub use gate::{ControlGuard, HeldAtPosition, LoaderControl};
use ledger::{Checkpoints, Shape};
pub use reposition::Move;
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
    /// Sets a restore's records and connections apart from the River's.
    guest: Option<String>,
}

impl Loader {
    pub fn new(plan: Arc<Plan>, zone: Arc<Zone>, state: &WorkerState, gate: LoaderControl) -> Self {
        let WorkerState { status, commands, positions, .. } = state.clone();
        Self { plan, zone, status, commands, positions, control: gate, guest: None }
    }

    /// A loader of the same zone that the target takes for another River.
    pub fn as_guest(&self, name: String) -> Self {
        let mut plan = (*self.plan).clone();
        (plan.id, plan.target.on_existing_table) = (format!("{:.29}-restore-{name}", plan.id), OnExistingTable::Fail);
        Self {
            guest: Some(name),
            ..Self::new(Arc::new(plan), self.zone.clone(), &WorkerState::default(), LoaderControl::default())
        }
    }

    pub async fn run(&self) -> Result<()> {
        let mut wishes = self.control.wishes.subscribe();
        loop {
            wishes.wait_for(|wishes| !wishes.rest()).await.map(drop).map_err(Error::internal)?;
            let _pen = self.control.write_lock().await;
            tokio::select! {
                biased;
                _ = async { wishes.wait_for(|wishes| wishes.rest()).await.map(drop) } => {}
                failed = self.load() => return failed,
            }
        }
    }

    async fn load(&self) -> Result<()> {
        let (merging, _) = self.open(TableRole::Live).await?;
        let (building, records) = self.open(TableRole::Staging).await?;
        // Only now are we sure to be found by a successor.
        self.zone.check_claim().await?;
        let ledger = watch::Sender::new(Checkpoints::new(self.zone_id(), records));
        self.report_records(&ledger.borrow());

        let builder = AbortOnDropHandle::new(tokio::spawn(builder::run(self.clone(), building, ledger.clone())));
        tokio::select! {
            built = builder => built.map_err(Error::internal)?,
            merged = merger::run(self, merging, &ledger) => merged,
        }
    }

    /// Drops every snapshot that is still aside.
    pub async fn abandon_snapshots(&self) -> Result<()> {
        let (mut target, records) = self.open(TableRole::Staging).await?;
        for aside in records.iter().filter(|record| record.role == TableRole::Staging) {
            builder::discard(&mut *target, aside).await?;
        }
        Ok(())
    }

    /// Replaces what an earlier connection found, since the target may have been restored or emptied meanwhile.
    fn report_records(&self, ledger: &Checkpoints) {
        let zone = self.zone.state();
        let is_known =
            |record: &&TableCheckpoint| record.zone == ledger.zone && zone.tables.contains_key(&record.table.name);
        let mut records: Vec<_> = ledger.installed.values().filter(is_known).collect();
        // A table that was given another target has a record for each, and the latest counts.
        records.sort_by_key(|record| record.table.generation);
        let loaded = |TableCheckpoint { table, batch, position: lsn, .. }: &TableCheckpoint| {
            (
                table.name.clone(),
                LoadedTable { generation: table.generation, position: *lsn, checkpoint_batch: *batch, batch: *batch },
            )
        };
        self.update_progress(|progress| {
            progress.tables = records.into_iter().map(loaded).collect();
            progress.staged.clear();
            progress.batch = None;
            progress.has_read_checkpoints = true;
        });
    }

    /// The columns in which a snapshot is loaded. Fails if it must not replace what the target has.
    fn shape_of_snapshot(&self, table: &Arc<Table>, zone: &ZoneState, ledger: &Checkpoints) -> Result<Shape> {
        let shape = ledger.shape(table, &self.plan)?;
        if let Some(log) = zone.generation(&table.name, table.generation) {
            reload_guard::check(&shape, log, zone, ledger, self.plan.target.on_existing_table)?;
        }
        Ok(shape)
    }

    fn update_progress(&self, change: impl FnOnce(&mut LoadProgress)) {
        self.positions.update(Consumer::TARGET, change);
    }

    fn zone_id(&self) -> String {
        let zone = self.zone.state().zone.clone();
        self.guest.iter().fold(zone, |zone, guest| format!("{zone}-{guest}"))
    }

    async fn open(&self, place: TableRole) -> Result<(Box<dyn Target>, Vec<TableCheckpoint>)> {
        self.zone.check_claim().await?;
        let claim =
            LoaderIdentity { river: self.plan.id.clone(), zone: self.zone_id(), epoch: self.zone.epoch(), role: place };
        let mut target = target::connect(&self.plan.target.connector).await?;
        let records = target.open(claim).await?;
        Ok((target, records))
    }

    /// Deals with an error that came while loading one table. One that is not the table's own is handed back.
    fn blame(&self, table: &Table, error: Error, retries: &mut Retries) -> Result<()> {
        use Reason::*;
        match error.reason {
            Unreachable | ProtocolViolation | PositionMoved | ZoneUnavailable | ZoneRefused | NewerFormat | Fenced => {
                return Err(error);
            }
            // Whatever harmed a shared table has probably harmed the other members' rows too.
            TargetDiverged if table.is_member() => {
                let tables: Vec<_> = self.zone.state().tables.values().map(|log| log.table().clone()).collect();
                for member in tables.iter().filter(|other| other.target == table.target) {
                    self.commands.resync(member, error.cause.clone());
                }
            }
            TargetDiverged => self.commands.resync(table, error.cause.clone()),
            _ => {}
        }
        // The state is held so that no reload begins in between: this error says nothing about a newer generation.
        let zone = self.zone.state();
        if zone.generation(&table.name, table.generation).is_some() {
            self.status.set_table_error(&table.name, Stage::Load, Some(error));
        }
        retries.fail(&table.name);
        Ok(())
    }
}

/// The target lacks something that the zone no longer has.
fn beyond_reach(table: &Table) -> Error {
    let cause = format!("{} in the target needs data that the File Zone does not hold", table.target);
    Error::new(Reason::TargetDiverged, cause, "Tailrace loads the table again.")
}
