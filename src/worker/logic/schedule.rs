//! When a LogicRiver runs outside a cluster.

use std::{collections::HashSet, time::Duration};

use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use super::local::{AGENDA, LocalLogic};
use crate::{
    api::{
        Problem, elapsed,
        logic::{LogicRiverStatus, Request, Run, Trigger},
    },
    logic::{Journal, Plan},
    model::Result,
    worker::{Invalid, Workspace, manifests::File},
};

const TICK: Duration = Duration::from_millis(250);
const AFTER_TROUBLE: Duration = Duration::from_secs(5);

/// The part of the status that no run writes.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Agenda {
    pub status: LogicRiverStatus,
    pub problem: Option<Problem>,
}

impl LocalLogic {
    pub fn has_triggers(&self) -> bool {
        self.logic.spec.schedule.is_some() || self.logic.spec.after_river.is_some()
    }

    /// Finishes a run that was cut off, and carries out the actions that wait. With neither, it runs once.
    pub async fn once(&self, plan: &Plan) -> Result<Vec<Run>> {
        if self.logic.is_suspended() {
            tracing::info!("not running, since it is suspended");
            return Ok(Vec::new());
        }
        let (lock, mut answered, mut runs) = (self.lock().await?, HashSet::new(), Vec::new());
        let mut owed = Journal::new(plan.store.clone()).state().await?.unfinished.map(|run| run.request);
        loop {
            if owed.is_none() {
                owed = self.open_action(plan, &mut answered).await?;
            }
            match owed.take().or_else(|| runs.is_empty().then(|| Request::new(Trigger::Command))) {
                Some(request) => runs.push(self.answer(plan, &request, &lock).await?),
                None => return Ok(runs),
            }
        }
    }

    /// Runs whenever it is due, and follows changes to the files. A wrong edit is reported, and the last good plan
    /// runs on. With `beside_rivers`, this process runs the Rivers too.
    pub async fn follow(
        mut self,
        mut plan: Plan,
        workspace: &Workspace,
        beside_rivers: bool,
    ) -> std::convert::Infallible {
        let mut agenda: Agenda = self.read(AGENDA).unwrap_or_default();
        // The files may have changed since the plan was made, so the first round takes them up again.
        let (mut files, mut answered, mut wrong_edit) = (Ok(Vec::new()), HashSet::new(), None);
        if beside_rivers {
            self.await_rivers().await;
        }
        if let Ok(state) = Journal::new(plan.store.clone()).state().await {
            let at_start = (!self.has_triggers() && self.actions.is_empty()).then(|| Request::new(Trigger::Command));
            agenda.status.request = agenda.status.request.or(state.unfinished.map(|run| run.request)).or(at_start);
        }
        loop {
            let present = workspace.files.read();
            if present != files {
                files = present;
                wrong_edit = self.adopt(workspace, &files).map(|newer| (self, plan) = newer).err().map(|invalid| {
                    tracing::error!("{invalid}");
                    Problem::stalled("InvalidSpec", invalid.0)
                });
            }
            self.read_suspension();
            let trouble = self.attend(&plan, &mut agenda, &mut answered).await.err().map(|it| Problem::from(&it));
            trouble.iter().for_each(|trouble| tracing::error!("{trouble}"));
            agenda.problem = trouble.clone().or(wrong_edit.clone());
            self.save(&agenda);
            tokio::time::sleep(if trouble.is_some() { AFTER_TROUBLE } else { TICK }).await;
        }
    }

    async fn attend(&self, plan: &Plan, agenda: &mut Agenda, answered: &mut HashSet<String>) -> Result<()> {
        let (status, is_held) = (&mut agenda.status, self.logic.is_suspended());
        if status.request.is_none() && !is_held {
            status.request = self.open_action(plan, answered).await?;
        }
        let river = self.logic.spec.after_river.as_ref().and_then(|river| self.river(&river.name)?.status());
        let due = status.take_due(&self.logic, &plan.program, river.as_ref()).map(Request::new);
        status.request = status.request.take().or(due);
        let Some(request) = status.request.clone().filter(|_| !is_held) else { return Ok(()) };
        agenda.problem.take_if(|problem| problem.reason != "InvalidSpec");
        self.save(agenda);
        tracing::info!("{}", self.answer(plan, &request, &self.lock().await?).await?.message);
        agenda.status.request = None;
        Ok(())
    }

    /// `answered` spares the File Zone the same questions.
    async fn open_action(&self, plan: &Plan, answered: &mut HashSet<String>) -> Result<Option<Request>> {
        let journal = Journal::new(plan.store.clone());
        for action in &self.actions {
            if !answered.contains(&action.name_any()) && journal.answer(&action.name_any()).await?.is_none() {
                return Ok(Some(Request::of(action)));
            }
            answered.insert(action.name_any());
        }
        Ok(None)
    }

    /// Until each has reported from this process, and is not in the middle of copying its tables.
    async fn await_rivers(&self) {
        let began = std::time::Instant::now();
        for river in &self.rivers {
            let is_settled = || {
                river.status().is_some_and(|status| {
                    let is_fresh =
                        status.reported_at.as_ref().is_some_and(|at| elapsed(at) < began.elapsed() + TICK * 4);
                    is_fresh && ["Synced", "Stalled"].iter().any(|condition| status.conditions.holds(condition))
                })
            };
            let is_needed = !self.has_triggers() && river.river.spec.target.name == self.logic.spec.target.name;
            while !river.is_running().await || is_needed && !is_settled() {
                tokio::time::sleep(TICK).await;
            }
        }
    }

    fn adopt(&self, workspace: &Workspace, files: &Result<Vec<File>, Invalid>) -> Result<(Self, Plan), Invalid> {
        let all = workspace.logic_rivers_in(files.as_ref().map_err(Clone::clone)?)?;
        let newer = all.into_iter().find(|newer| newer.logic.folder() == self.logic.folder()).ok_or_else(|| {
            Invalid(format!("The files no longer hold LogicRiver {}. Put it back, or restart.", self.name()))
        })?;
        newer.plan().map(|plan| (newer, plan))
    }

    fn save(&self, agenda: &Agenda) {
        if self.read(AGENDA).as_ref() != Some(agenda) {
            self.write(AGENDA, agenda).unwrap_or_else(|error| tracing::warn!("cannot write the status: {error}"));
        }
    }
}
