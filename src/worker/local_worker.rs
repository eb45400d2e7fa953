//! Runs a River from files: follows changes to them, and keeps its status in the state folder.

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    Engine, Until,
    amended::Amended,
    control,
    desk::Desk,
    local::{LocalRiver, Workspace},
    manifests::{File, InvalidManifest},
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
    /// As last read.
    files: Result<Vec<File>, InvalidManifest>,
    amended: Result<Amended, InvalidManifest>,
    local: LocalRiver,
    engine: Engine,
    plans: watch::Sender<Arc<Plan>>,
    setting: StatusContext,
    /// What the published status was made from.
    published: Option<(Report, StatusContext)>,
    statuses: watch::Sender<RiverStatus>,
    zone_remembered: bool,
}

impl LocalWorker {
    /// One for each River in the files.
    pub fn all(workspace: Workspace) -> Result<Vec<Self>, InvalidManifest> {
        let workspace = Arc::new(workspace);
        let files = workspace.files.read()?;
        let worker = |local: LocalRiver| {
            Ok(Self {
                workspace: workspace.clone(),
                files: Ok(files.clone()),
                amended: Ok(local.amended.clone()),
                engine: Engine::new(),
                plans: watch::Sender::new(Arc::new(local.plan()?)),
                setting: StatusContext::of(&local.river, 1, None),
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
        let exclusion = async {
            match until {
                Until::Stopped => self.local.await_commands().await,
                Until::CaughtUp => self.local.exclude_workers(&plan).await,
            }
        };
        let Some(_exclusion) = stop.run_until_cancelled(exclusion).await.transpose()? else { return Ok(()) };
        self.take_up_files();
        let (engine, socket) = (self.engine.clone(), self.local.control_socket());
        let desk =
            Desk { engine: engine.clone(), plans: self.plans.subscribe(), statuses: self.statuses(), outdated: None };
        let ended = CancellationToken::new();
        let attendant = tokio::spawn(self.attend(ended.clone()));
        let outcome = tokio::select! {
            outcome = engine.run(desk.plans.clone(), until, stop) => outcome,
            never = control::serve(&desk, &socket) => match never {},
        };
        ended.cancel();
        self = attendant.await.map_err(Error::internal)?;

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

    async fn attend(mut self, ended: CancellationToken) -> Self {
        loop {
            self.publish(self.engine.report());
            if ended.run_until_cancelled(tokio::time::sleep(TICK)).await.is_none() {
                return self;
            }
            self.follow_files();
        }
    }

    /// A wrong edit is reported, and the last good plan runs on.
    fn follow_files(&mut self) {
        let (files, amended) = (self.workspace.files.read(), self.local.stored_amendments());
        if (&files, &amended) == (&self.files, &self.amended) {
            return;
        }
        (self.files, self.amended) = (files, amended);
        self.setting.generation += 1;
        self.setting.problem = self.adopt_files().err().map(|invalid| {
            tracing::error!("{invalid}");
            Problem::stalled("InvalidSpec", invalid.0)
        });
    }

    fn adopt_files(&mut self) -> Result<(), InvalidManifest> {
        let rivers = self.workspace.rivers_in(self.files.as_ref().map_err(Clone::clone)?)?;
        let local = rivers.into_iter().find(|local| local.river.id() == self.setting.id).ok_or_else(|| {
            InvalidManifest(format!(
                "The files no longer hold a River with id {}. Put it back, or restart.",
                self.setting.id
            ))
        })?;
        let plan = local.plan()?;
        if **self.plans.borrow() != plan {
            tracing::info!("following the changed manifests");
            self.plans.send_replace(Arc::new(plan));
        }
        self.setting.max_lag = max_lag(&local.river);
        (self.local, self.zone_remembered) = (local, false);
        self.take_up_files();
        Ok(())
    }

    fn take_up_files(&mut self) {
        self.engine.actions.declare(self.local.actions.iter().map(RiverAction::resolve).collect());
        self.local
            .forget_overruled()
            .unwrap_or_else(|error| tracing::warn!("cannot write in the state folder: {error}"));
    }

    fn publish(&mut self, report: Report) {
        // Not before it has been written to, so that a mistyped zone can still be corrected.
        if report.captured.is_some() && !self.zone_remembered {
            self.zone_remembered = self.local.remember_zone().is_ok();
        }
        let inputs = (report, self.setting.clone());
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
