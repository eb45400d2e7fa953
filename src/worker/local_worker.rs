//! Runs a River from files: applies changes to them, and keeps its status in the state folder.

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    Engine, Until, control,
    control_handler::ControlHandler,
    local_river::{LocalRiver, Workspace},
    manifests::{File, InvalidManifest},
    overrides::Overrides,
    resolve::max_lag,
    status::{StatusContext, status_of},
};
use crate::{
    api::{HEARTBEAT, Problem, RiverAction, RiverStatus},
    model::{Error, Plan, Reason, Report, Result, TableState},
};

const TICK: Duration = Duration::from_millis(500);

pub struct LocalWorker {
    workspace: Arc<Workspace>,
    /// The manifests and the overrides as they were last read, to detect a change.
    files: Result<Vec<File>, InvalidManifest>,
    overrides: Result<Overrides, InvalidManifest>,
    local: LocalRiver,
    engine: Engine,
    plans: watch::Sender<Arc<Plan>>,
    context: StatusContext,
    /// The inputs of the last published status.
    published: Option<(Report, StatusContext)>,
    statuses: watch::Sender<RiverStatus>,
    zone_remembered: bool,
}

impl LocalWorker {
    /// Creates a worker for each River in the files.
    pub fn all(workspace: Workspace) -> Result<Vec<Self>, InvalidManifest> {
        let workspace = Arc::new(workspace);
        let files = workspace.files.read()?;
        let worker = |local: LocalRiver| {
            Ok(Self {
                workspace: workspace.clone(),
                files: Ok(files.clone()),
                overrides: Ok(local.overrides.clone()),
                engine: Engine::new(),
                plans: watch::Sender::new(Arc::new(local.plan()?)),
                context: StatusContext::of(&local.river, 1, None),
                published: None,
                statuses: watch::Sender::new(local.status().unwrap_or_default()),
                zone_remembered: false,
                local,
            })
        };
        workspace.rivers_in(&files)?.into_iter().map(worker).collect()
    }

    pub fn name(&self) -> String {
        self.local.name()
    }

    pub fn statuses(&self) -> watch::Receiver<RiverStatus> {
        self.statuses.subscribe()
    }

    pub async fn run(mut self, until: Until, stop: CancellationToken) -> Result<()> {
        let plan = self.plans.borrow().clone();
        let acquire_lock = async {
            match until {
                Until::Stopped => self.local.lock_shared().await,
                Until::CaughtUp => self.local.lock_exclusive(&plan).await,
            }
        };
        let Some(_lock) = stop.run_until_cancelled(acquire_lock).await.transpose()? else { return Ok(()) };
        self.sync_actions_and_overrides();
        let engine = self.engine.clone();
        let socket = self.local.control_socket();
        let handler = ControlHandler {
            engine: engine.clone(),
            plans: self.plans.subscribe(),
            statuses: self.statuses(),
            spec_problem: None,
        };
        let ended = CancellationToken::new();
        let reconciler = tokio::spawn(self.reconcile_until(ended.clone()));
        let outcome = tokio::select! {
            outcome = engine.run(handler.plans.clone(), until, stop) => outcome,
            never = control::serve(&handler, &socket) => match never {},
        };
        ended.cancel();
        self = reconciler.await.map_err(Error::internal)?;

        let mut report = engine.report();
        match &outcome {
            // The status file now belongs to the worker that took over.
            Err(error) if error.reason == Reason::Fenced => return outcome,
            Err(error) if error.reason == Reason::ActionFailed => {}
            Err(error) if report.errors.is_empty() && report.tables.iter().all(|t| t.state != TableState::Failed) => {
                report.errors.push(error.clone());
            }
            _ => {}
        }
        self.publish(report);
        outcome
    }

    async fn reconcile_until(mut self, ended: CancellationToken) -> Self {
        loop {
            self.publish(self.engine.report());
            if ended.run_until_cancelled(tokio::time::sleep(TICK)).await.is_none() {
                return self;
            }
            self.reread_files();
        }
    }

    /// If an edit is invalid, that is reported and the last valid plan keeps running.
    fn reread_files(&mut self) {
        let files = self.workspace.files.read();
        let overrides = self.local.stored_overrides();
        if files == self.files && overrides == self.overrides {
            return;
        }
        self.files = files;
        self.overrides = overrides;
        self.context.generation += 1;
        self.context.problem = self.apply_files().err().map(|invalid| {
            tracing::error!("{invalid}");
            Problem::stalled("InvalidSpec", invalid.0)
        });
    }

    fn apply_files(&mut self) -> Result<(), InvalidManifest> {
        let rivers = self.workspace.rivers_in(self.files.as_ref().map_err(Clone::clone)?)?;
        let local = rivers.into_iter().find(|local| local.river.id() == self.context.id).ok_or_else(|| {
            InvalidManifest(format!(
                "The files no longer hold a River with id {}. Put it back, or restart `tailrace run`.",
                self.context.id
            ))
        })?;
        let plan = local.plan()?;
        if **self.plans.borrow() != plan {
            tracing::info!("applying the changed manifests");
            self.plans.send_replace(Arc::new(plan));
        }
        self.context.max_lag = max_lag(&local.river);
        self.local = local;
        self.zone_remembered = false;
        self.sync_actions_and_overrides();
        Ok(())
    }

    fn sync_actions_and_overrides(&mut self) {
        self.engine.actions.declare(self.local.actions.iter().map(RiverAction::resolve).collect());
        self.local
            .prune_overrides()
            .unwrap_or_else(|error| tracing::warn!("cannot write in the state folder: {error}"));
    }

    fn publish(&mut self, report: Report) {
        // The zone's location is fixed only once something is captured, so that a mistyped one can still be corrected.
        if report.captured.is_some() && !self.zone_remembered {
            self.zone_remembered = self.local.remember_zone().is_ok();
        }
        let inputs = (report, self.context.clone());
        if self.published.as_ref() == Some(&inputs) && self.statuses.borrow().age().is_some_and(|age| age < HEARTBEAT) {
            return;
        }
        let mut status = status_of(&inputs.0, &inputs.1, &self.statuses.borrow());
        status.touch();
        if let Err(error) = self.local.write_status(&status) {
            tracing::warn!("cannot write the status in {}: {error}", self.local.folder().display());
        }
        self.statuses.send_replace(status);
        self.published = Some(inputs);
    }
}
