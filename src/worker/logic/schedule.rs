//! Decides when a LogicRiver runs without a cluster: once, or whenever one of its triggers is due.

use std::{collections::HashSet, time::Duration};

use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::local::{LocalLogicRiver, SCHEDULER_STATE};
use crate::{
    api::{
        Problem, elapsed,
        logic::{LogicRiverStatus, Run, RunRequest, Trigger},
    },
    logic::{RunPlan, RunStore},
    model::Result,
    worker::{InvalidManifest, Workspace, manifests::File},
};

const TICK: Duration = Duration::from_millis(250);
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// The part of the status that the scheduler writes. Runs write the rest.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SchedulerState {
    pub status: LogicRiverStatus,
    pub problem: Option<Problem>,
}

impl LocalLogicRiver {
    pub fn has_triggers(&self) -> bool {
        self.logic.spec.schedule.is_some() || self.logic.spec.after_river.is_some()
    }

    /// Finishes an interrupted run, and then runs each pending RiverAction. If there is neither, it starts one new run.
    pub async fn once(&self, plan: &RunPlan) -> Result<Vec<Run>> {
        if self.logic.is_suspended() {
            tracing::info!("Not running, because the LogicRiver is suspended.");
            return Ok(Vec::new());
        }
        let lock = self.lock().await?;
        let mut done_actions = HashSet::new();
        let mut runs = Vec::new();
        if let Some(interrupted) = RunStore::new(plan.store.clone()).state().await?.unfinished {
            runs.push(self.run_request(plan, &interrupted.request, &lock).await?);
        }
        while let Some(request) = self.pending_action(plan, &mut done_actions).await? {
            runs.push(self.run_request(plan, &request, &lock).await?);
        }
        if runs.is_empty() {
            runs.push(self.run_request(plan, &RunRequest::new(Trigger::Command), &lock).await?);
        }
        Ok(runs)
    }

    /// Runs the LogicRiver whenever it is due, and picks up changes to the files. An invalid edit is reported, and the
    /// last valid plan stays in use. Set `wait_for_rivers` if this process runs the Rivers too.
    pub async fn run_on_triggers(
        mut self,
        mut plan: RunPlan,
        workspace: &Workspace,
        wait_for_rivers: bool,
    ) -> std::convert::Infallible {
        let mut scheduler: SchedulerState = self.read(SCHEDULER_STATE).unwrap_or_default();
        // The files may have changed since the plan was built, so starting with none makes the first pass reread them.
        let mut files = Ok(Vec::new());
        let mut done_actions = HashSet::new();
        let mut invalid_edit = None;
        if wait_for_rivers {
            self.await_rivers().await;
        }
        if let Ok(state) = RunStore::new(plan.store.clone()).state().await {
            let at_start = (!self.has_triggers() && self.actions.is_empty()).then(|| RunRequest::new(Trigger::Command));
            scheduler.status.request =
                scheduler.status.request.or(state.unfinished.map(|run| run.request)).or(at_start);
        }
        loop {
            let current = workspace.files.read();
            if current != files {
                files = current;
                match self.replan(workspace, &files) {
                    Ok(newer) => {
                        (self, plan) = newer;
                        invalid_edit = None;
                    }
                    Err(invalid) => {
                        tracing::error!("{invalid}");
                        invalid_edit = Some(Problem::stalled("InvalidSpec", invalid.0));
                    }
                }
            }
            self.read_suspension();
            let outcome = self.run_if_due(&plan, &mut scheduler, &mut done_actions).await;
            let problem = outcome.err().map(|error| Problem::from(&error));
            if let Some(problem) = &problem {
                tracing::error!("{problem}");
            }
            scheduler.problem = problem.clone().or(invalid_edit.clone());
            self.save(&scheduler);
            tokio::time::sleep(if problem.is_some() { RETRY_DELAY } else { TICK }).await;
        }
    }

    async fn run_if_due(
        &self,
        plan: &RunPlan,
        scheduler: &mut SchedulerState,
        done_actions: &mut HashSet<String>,
    ) -> Result<()> {
        let status = &mut scheduler.status;
        let is_suspended = self.logic.is_suspended();
        if status.request.is_none() && !is_suspended {
            status.request = self.pending_action(plan, done_actions).await?;
        }
        let river = self.logic.spec.after_river.as_ref().and_then(|river| self.river(&river.name)?.status());
        let due = status.take_due_trigger(&self.logic, &plan.program, river.as_ref()).map(RunRequest::new);
        status.request = status.request.take().or(due);
        let Some(request) = status.request.clone().filter(|_| !is_suspended) else { return Ok(()) };
        scheduler.problem.take_if(|problem| problem.reason != "InvalidSpec");
        self.save(scheduler);
        tracing::info!("{}", self.run_request(plan, &request, &self.lock().await?).await?.message);
        scheduler.status.request = None;
        Ok(())
    }

    /// Returns the first RiverAction that has not run. `done_actions` caches those that have, to save reads of the
    /// zone.
    async fn pending_action(&self, plan: &RunPlan, done_actions: &mut HashSet<String>) -> Result<Option<RunRequest>> {
        let run_store = RunStore::new(plan.store.clone());
        for action in &self.actions {
            if !done_actions.contains(&action.name_any()) && run_store.action_run(&action.name_any()).await?.is_none() {
                return Ok(Some(RunRequest::for_action(action)));
            }
            done_actions.insert(action.name_any());
        }
        Ok(None)
    }

    /// Waits until every River is running. A LogicRiver without triggers also waits until the Rivers that load its
    /// Target have reported from this process that they are synced or stalled, so that it does not run during a
    /// backfill.
    async fn await_rivers(&self) {
        let began = std::time::Instant::now();
        for river in &self.rivers {
            let is_settled = || {
                river.status().is_some_and(|status| {
                    let is_fresh =
                        status.reported_at.as_ref().is_some_and(|at| elapsed(at) < began.elapsed() + TICK * 4);
                    is_fresh && ["Synced", "Stalled"].iter().any(|condition| status.conditions.is_true(condition))
                })
            };
            let is_needed = !self.has_triggers() && river.river.spec.target.name == self.logic.spec.target.name;
            while !river.is_running().await || is_needed && !is_settled() {
                tokio::time::sleep(TICK).await;
            }
        }
    }

    fn replan(
        &self,
        workspace: &Workspace,
        files: &Result<Vec<File>, InvalidManifest>,
    ) -> Result<(Self, RunPlan), InvalidManifest> {
        let all = workspace.logic_rivers_in(files.as_ref().map_err(Clone::clone)?)?;
        let newer = all.into_iter().find(|newer| newer.logic.folder() == self.logic.folder()).ok_or_else(|| {
            InvalidManifest(format!(
                "LogicRiver {} was removed from the files. Add it back, or restart `tailrace run`.",
                self.name()
            ))
        })?;
        newer.plan().map(|plan| (newer, plan))
    }

    fn save(&self, scheduler: &SchedulerState) {
        if self.read(SCHEDULER_STATE).as_ref() != Some(scheduler)
            && let Err(error) = self.write(SCHEDULER_STATE, scheduler)
        {
            tracing::warn!("Could not write the status: {error}");
        }
    }
}
