//! Capture and load for one River: starts the stages, keeps them running, and says how things stand.

mod audit;
mod catch_up;
mod chores;
mod control;
mod report;
mod supervise;

use std::{path::PathBuf, sync::Arc};

pub use audit::{Outcome as Verified, Verdict};
pub use chores::{check, check_target, teardown};
pub use control::verify;
use supervise::{Plans, supervise};
use tokio::{
    sync::{broadcast, watch},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

use crate::{
    load::{Gate, Loader},
    model::{Board, Error, Notice, Plan, Report, Result, Stage},
    source::{self, Source},
    storage,
    zone::{Housekeeper, Zone},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// Retries every fault, and returns only when stopped or fenced.
    Stopped,
    /// Captures up to the source's present position and loads it. Fails if the River or any table does.
    CaughtUp,
}

/// Clones share one state.
#[derive(Clone, Default)]
pub struct Engine {
    board: Board,
    gate: Gate,
    /// Once the zone is claimed.
    source: watch::Sender<Option<Source>>,
}

impl Engine {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn report(&self) -> Report {
        let source = self.source.borrow().clone();
        match source {
            Some(source) => {
                let paused = source.plans.borrow().target.paused;
                report::report(&source.zone.state(), &self.board.facts(), paused)
            }
            None => report::report(&Default::default(), &self.board.facts(), false),
        }
    }

    /// Notices are logged too.
    pub fn notices(&self) -> broadcast::Receiver<Notice> {
        self.board.notices()
    }

    /// Follows each new plan without a restart. A command reaches the engine through a socket at `control`.
    ///
    /// Stopping is no different from a crash, which every stage is built to survive.
    pub async fn run(
        &self,
        plans: Plans,
        until: Until,
        control: Option<PathBuf>,
        stop: CancellationToken,
    ) -> Result<()> {
        let work = async {
            let zone_of = |plan: &Plan| (plan.id.clone(), plan.zone.location.clone());
            let stages = supervise(self.board.clone(), Stage::Zone, plans.clone(), zone_of, |plan| {
                self.in_zone(plan, plans.clone())
            });
            match until {
                Until::Stopped => Err(stages.await),
                Until::CaughtUp => {
                    let plan = plans.borrow().clone();
                    // Before capture starts, so that its first look at the catalog is late enough.
                    let marker = source::mark(&plan)
                        .await
                        .inspect_err(|error| self.board.fail(Stage::Capture, error.clone()))?;
                    tokio::select! {
                        error = stages => Err(error),
                        outcome = self.catch_up(marker) => outcome,
                    }
                }
            }
        };
        tokio::select! {
            outcome = work => outcome,
            never = self.serve(control) => never,
            () = stop.cancelled() => Ok(()),
        }
    }

    /// Runs every stage until one of them is fenced.
    async fn in_zone(&self, plan: Arc<Plan>, plans: Plans) -> Result<()> {
        let zone = Arc::new(Zone::claim(storage::open(&plan.zone.location, &plan.id)?).await?);
        self.board.update(|facts| *facts = Default::default());
        let source = Source { plans: plans.clone(), zone: zone.clone(), board: self.board.clone() };
        self.source.send_replace(Some(source.clone()));

        let mut stages = JoinSet::new();
        macro_rules! start {
            ($stage:ident, $settings:expr, |$plan:pat_param, $source:ident, $gate:pat_param| $work:expr) => {
                let (source, gate) = (source.clone(), self.gate.clone());
                stages.spawn(supervise(
                    self.board.clone(),
                    Stage::$stage,
                    plans.clone(),
                    $settings,
                    move |$plan: Arc<Plan>| {
                        let ($source, $gate) = (source.clone(), gate.clone());
                        async move { $work.await }
                    },
                ));
            };
        }
        let connection = |plan: &Plan| plan.source.connection.clone();
        start!(Capture, |plan| plan.source.clone(), |_, source, _| source.capture());
        start!(Snapshot, move |plan| (connection(plan), plan.snapshot_parallelism), |_, source, _| source.snapshots());
        start!(Poll, connection, |_, source, _| source.polls());
        start!(Monitor, connection, |_, source, _| source.monitor());
        start!(Load, |plan| (plan.target.clone(), plan.schema_changes), |plan, source, gate| load(plan, source, gate));
        start!(Housekeeping, |plan| plan.zone.retention, |_, source, _| housekeeper(&source).run());
        Err(stages
            .join_next()
            .await
            .map_or_else(|| Error::internal("no stage ran"), |ended| ended.unwrap_or_else(Error::internal)))
    }
}

async fn load(plan: Arc<Plan>, Source { zone, board, .. }: Source, gate: Gate) -> Result<()> {
    if plan.target.paused {
        board.recover(Stage::Load);
        return std::future::pending().await;
    }
    chores::check_apart(&plan).await?;
    Loader { plan, zone, board, gate }.run().await
}

fn housekeeper(source: &Source) -> Housekeeper {
    Housekeeper {
        zone: source.zone.clone(),
        board: source.board.clone(),
        retention: source.plans.borrow().zone.retention,
    }
}
