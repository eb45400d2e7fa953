//! Capture and load for one River: starts the stages, keeps them running, and says how things stand.

mod agenda;
mod apart;
mod audit;
mod catch_up;
mod chores;
mod chronicle;
mod deeds;
mod report;
mod supervise;
mod travel;

use std::sync::Arc;

pub use agenda::ActionQueue;
pub use audit::Verdict;
pub use chores::{CheckReport, check_river, check_target, teardown, view_zone};
use chronicle::ActivityWriter;
pub use supervise::Plans;
use supervise::supervise;
use tokio::{
    sync::{broadcast, watch},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

use crate::{
    load::{Loader, LoaderControl},
    model::{Action, ActionProgress, Board, Error, Notice, Plan, Report, Result, Stage},
    source::{Source, protect_application},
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
    loader_control: LoaderControl,
    pub actions: ActionQueue,
    /// Once the zone is claimed.
    source: watch::Sender<Option<Source>>,
    activity_writer: watch::Sender<Option<Arc<ActivityWriter>>>,
}

impl Engine {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn report(&self) -> Report {
        let source = self.source.borrow().clone();
        match source {
            Some(source) => {
                let plan = source.plan();
                let mut report = report::report(&source.zone.state(), &self.board.facts(), plan.target.paused);
                report.zone_bytes = source.zone.bytes();
                report.warnings.extend(plan.zone.ignored_edit.clone());
                report
            }
            None => report::report(&Default::default(), &self.board.facts(), false),
        }
    }

    /// Notices are logged too.
    pub fn notices(&self) -> broadcast::Receiver<Notice> {
        self.board.notices()
    }

    pub fn zone(&self) -> Option<Arc<Zone>> {
        self.source.borrow().as_ref().map(|source| source.zone.clone())
    }

    /// So that a reader of the log sees what has just happened.
    pub async fn write_activity(&self) {
        let chronicle = self.activity_writer.borrow().clone();
        if let Some(chronicle) = chronicle {
            chronicle.write().await.unwrap_or_else(|error| tracing::debug!("{error}"));
        }
    }

    pub async fn perform(&self, action: Action) -> Result<ActionProgress> {
        self.wait_for(|_, _, _| true).await?;
        Ok(self.actions.perform(action).await)
    }

    /// Follows each new plan without a restart.
    ///
    /// Stopping is no different from a crash, which every stage is built to survive.
    pub async fn run(&self, plans: Plans, until: Until, stop: CancellationToken) -> Result<()> {
        let work = async {
            let zone_of = |plan: &Plan| (plan.id.clone(), plan.zone.location.clone());
            let stages = supervise(self.board.clone(), Stage::Zone, plans.clone(), zone_of, |plan| {
                self.in_zone(plan, plans.clone(), until)
            });
            match until {
                Until::Stopped => Err(stages.await),
                Until::CaughtUp => {
                    let plan = plans.borrow().clone();
                    // Before capture starts, so that its first look at the catalog is late enough.
                    let marker = self.first_marker(&plan).await?;
                    tokio::select! {
                        error = stages => Err(error),
                        outcome = self.catch_up(marker) => outcome,
                    }
                }
            }
        };
        let source_of = |plan: &Plan| (plan.id.clone(), plan.source.connection.clone());
        let guard =
            supervise(self.board.clone(), Stage::PublicationGuard, plans.clone(), source_of, |plan| async move {
                protect_application(&plan.source.connection, &plan.id, &self.board).await
            });
        let guarded = async {
            tokio::select! {
            outcome = work => outcome,
            error = guard => Err(error),
            }
        };
        let outcome = stop.run_until_cancelled(guarded).await.unwrap_or(Ok(()));
        let chronicle = self.activity_writer.borrow().clone();
        if let Some(chronicle) = chronicle {
            chronicle.close().await;
        }
        outcome
    }

    /// Runs every stage until one of them is fenced.
    async fn in_zone(&self, plan: Arc<Plan>, plans: Plans, until: Until) -> Result<()> {
        let store = storage::open(&plan.zone.location, &plan.id)?;
        let zone = Arc::new(Zone::claim(store.clone()).await?);
        self.board.update(|facts| *facts = Default::default());
        let source =
            Source { plans: plans.clone(), zone: zone.clone(), board: self.board.clone(), reads: Default::default() };
        let chronicle = Arc::new(ActivityWriter::new(source.clone(), store));
        self.source.send_replace(Some(source.clone()));
        self.activity_writer.send_replace(Some(chronicle.clone()));
        let actions = self.attend(&source, until == Until::Stopped);

        let mut stages = JoinSet::new();
        macro_rules! start {
            ($stage:ident, $settings:expr, |$plan:pat_param, $source:ident, $gate:pat_param| $work:expr) => {
                let (source, gate) = (source.clone(), self.loader_control.clone());
                stages.spawn(supervise(
                    self.board.clone(),
                    Stage::$stage,
                    plans.clone(),
                    move |plan: &Plan| (is_halted(Stage::$stage, plan), Option::map(Some(plan), $settings)),
                    move |plan: Arc<Plan>| {
                        let ($plan, $source, $gate) = (plan.clone(), source.clone(), gate.clone());
                        async move {
                            halt_if_suspended(Stage::$stage, &plan, &$source.board).await;
                            $work.await
                        }
                    },
                ));
            };
        }
        let connection = |plan: &Plan| plan.source.connection.clone();
        start!(Capture, |plan| plan.source.clone(), |_, source, _| source.capture());
        start!(Snapshot, move |plan| (connection(plan), plan.snapshot_parallelism), |_, source, _| source.snapshots());
        start!(Poll, connection, |_, source, _| source.polls());
        start!(Monitor, connection, |_, source, _| source.monitor());
        let loading = move |plan: &Plan| {
            let watched_source = apart::schemas_overlap(plan).then(|| connection(plan));
            (plan.target.clone(), plan.schema_changes, plan.schedule.clone(), watched_source)
        };
        start!(Load, loading, |plan, source, gate| load(plan, source, gate));
        start!(Housekeeping, |plan| plan.zone.retention, |_, source, _| housekeeper(&source).run());
        tokio::select! {
            Some(ended) = stages.join_next() => Err(ended.unwrap_or_else(Error::internal)),
            never = actions => match never {},
            never = chronicle.run() => match never {},
        }
    }
}

/// The watch on the slot goes on, since a suspended River is the one that holds WAL.
fn is_halted(stage: Stage, plan: &Plan) -> bool {
    plan.suspend && !stage.is_auxiliary()
}

async fn halt_if_suspended(stage: Stage, plan: &Plan, board: &Board) {
    if !is_halted(stage, plan) {
        return board.update(|facts| facts.halted.retain(|halted| *halted != stage));
    }
    board.recover(stage);
    board.update(|facts| facts.halted.extend([stage]));
    std::future::pending().await
}

async fn load(plan: Arc<Plan>, Source { zone, board, .. }: Source, gate: LoaderControl) -> Result<()> {
    if plan.target.paused {
        board.recover(Stage::Load);
        return std::future::pending().await;
    }
    apart::check_apart(&plan, Some(&zone)).await?;
    Loader::new(plan, zone, board, gate).run().await
}

fn housekeeper(source: &Source) -> Housekeeper {
    Housekeeper {
        zone: source.zone.clone(),
        board: source.board.clone(),
        retention: source.plans.borrow().zone.retention,
    }
}
