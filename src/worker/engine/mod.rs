//! Capture and load for one River: starts the stages, keeps them running, and says how things stand.

mod action_queue;
mod actions;
mod activity_writer;
mod catch_up;
mod chores;
mod report;
mod same_database;
mod supervise;
mod travel;
mod verify;

use std::sync::Arc;

pub use action_queue::ActionQueue;
use activity_writer::ActivityWriter;
pub use chores::{CheckReport, check_river, check_target, teardown, view_zone};
pub use supervise::Plans;
use supervise::supervise;
use tokio::{
    sync::{broadcast, watch},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;
pub use verify::Verdict;

use crate::{
    capture::Capture,
    load::{Loader, LoaderControl},
    model::{Action, ActionProgress, Error, Notice, Plan, Report, Result},
    source, storage,
    worker_state::{Stage, Status, WorkerState},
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
    state: WorkerState,
    loader_control: LoaderControl,
    pub actions: ActionQueue,
    /// Once the zone is claimed.
    capture: watch::Sender<Option<Capture>>,
    activity_writer: watch::Sender<Option<Arc<ActivityWriter>>>,
}

impl Engine {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn report(&self) -> Report {
        let capture = self.capture.borrow().clone();
        match capture {
            Some(capture) => {
                let plan = capture.plan();
                let mut report = report::report(
                    &capture.zone.state(),
                    &self.state.view(),
                    source::for_plan(&plan),
                    plan.target.paused,
                );
                report.zone_bytes = capture.zone.bytes();
                report.warnings.extend(plan.zone.ignored_edit.clone());
                report
            }
            None => report::report_without_zone(&self.state.view()),
        }
    }

    /// Notices are logged too.
    pub fn notices(&self) -> broadcast::Receiver<Notice> {
        self.state.status.activity.notices()
    }

    pub fn zone(&self) -> Option<Arc<Zone>> {
        self.capture.borrow().as_ref().map(|capture| capture.zone.clone())
    }

    /// So that a reader of the log sees what has just happened.
    pub async fn write_activity(&self) {
        let chronicle = self.activity_writer.borrow().clone();
        if let Some(chronicle) = chronicle {
            chronicle.write().await.unwrap_or_else(|error| tracing::debug!("{error}"));
        }
    }

    pub async fn perform(&self, action: Action) -> Result<ActionProgress> {
        self.running_capture().await?;
        Ok(self.actions.perform(action).await)
    }

    /// Follows each new plan without a restart.
    ///
    /// Stopping is no different from a crash, which every stage is built to survive.
    pub async fn run(&self, plans: Plans, until: Until, stop: CancellationToken) -> Result<()> {
        let work = async {
            let zone_of = |plan: &Plan| (plan.id.clone(), plan.zone.location.clone());
            let stages = supervise(self.state.status.clone(), Stage::Zone, plans.clone(), zone_of, |plan| {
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
        let guard = supervise(
            self.state.status.clone(),
            Stage::PublicationGuard,
            plans.clone(),
            source_of,
            |plan| async move {
                source::for_plan(&plan).protect_application(&plan, &self.state.status, &self.state.commands).await
            },
        );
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
        self.state.reset();
        let capture = Capture::new(plans.clone(), zone, self.state.clone());
        let chronicle = Arc::new(ActivityWriter::new(capture.clone(), store));
        self.capture.send_replace(Some(capture.clone()));
        self.activity_writer.send_replace(Some(chronicle.clone()));
        let actions = self.attend(&capture, until == Until::Stopped);

        let mut stages = JoinSet::new();
        macro_rules! start {
            ($stage:ident, $settings:expr, |$plan:pat_param, $capture:ident, $gate:pat_param| $work:expr) => {
                let (capture, gate) = (capture.clone(), self.loader_control.clone());
                stages.spawn(supervise(
                    self.state.status.clone(),
                    Stage::$stage,
                    plans.clone(),
                    move |plan: &Plan| (is_halted(Stage::$stage, plan), Option::map(Some(plan), $settings)),
                    move |plan: Arc<Plan>| {
                        let ($plan, $capture, $gate) = (plan.clone(), capture.clone(), gate.clone());
                        async move {
                            halt_if_suspended(Stage::$stage, &plan, &$capture.state.status).await;
                            $work.await
                        }
                    },
                ));
            };
        }
        let connection = |plan: &Plan| plan.source.connection.clone();
        start!(Capture, |plan| plan.source.clone(), |_, capture, _| capture.run_stream());
        start!(Snapshot, move |plan| (connection(plan), plan.snapshot_parallelism), |_, capture, _| capture
            .run_snapshots());
        start!(Poll, connection, |_, capture, _| capture.run_polls());
        start!(Monitor, connection, |_, capture, _| capture.source.monitor());
        let loading = move |plan: &Plan| {
            let watched_source = same_database::schemas_overlap(plan).then(|| connection(plan));
            (plan.target.clone(), plan.schema_changes, plan.schedule.clone(), watched_source)
        };
        start!(Load, loading, |plan, capture, gate| load(plan, capture, gate));
        start!(Housekeeping, |plan| plan.zone.retention, |_, capture, _| housekeeper(&capture).run());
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

async fn halt_if_suspended(stage: Stage, plan: &Plan, status: &Status) {
    if !is_halted(stage, plan) {
        return status.update(|status| status.suspended.retain(|halted| *halted != stage));
    }
    status.clear_error(stage);
    status.update(|status| status.suspended.extend([stage]));
    std::future::pending().await
}

async fn load(plan: Arc<Plan>, Capture { zone, state, .. }: Capture, gate: LoaderControl) -> Result<()> {
    if plan.target.paused {
        state.status.clear_error(Stage::Load);
        return std::future::pending().await;
    }
    same_database::check_apart(&plan, Some(&zone)).await?;
    Loader::new(plan, zone, &state, gate).run().await
}

fn housekeeper(capture: &Capture) -> Housekeeper {
    Housekeeper {
        zone: capture.zone.clone(),
        positions: capture.state.positions.clone(),
        status: capture.state.status.clone(),
        retention: capture.plans.borrow().zone.retention,
    }
}
