//! A LogicRiver's status. The run writes the [`RunRecords`], and the operator or `tailrace run` writes the other fields.

use chrono::{DateTime, Utc};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::ResourceExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{LogicRiver, Program};
use crate::{
    api::{ConditionStatus, Conditions, Problem, RiverAction, RiverStatus, author_of, conditions::now},
    model::{ActionPhase, ActionProgress, Activity, SYSTEM_AUTHOR, Severity},
};

/// The state of the current run, the results of recent runs, and the time of the next one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[serde(remote = "LogicRiverStatus")]
pub struct LogicRiverStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: i64,
    /// A one-word summary of the conditions and the last run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<LogicPhase>,
    /// Ready is true if the LogicRiver can run and its last run with the current steps did not fail. Reconciling and
    /// Stalled are present only while they are true.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// When the next scheduled run is due.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_run_at: Option<Time>,
    /// The schedule and time zone from which nextRunAt was calculated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheduled_by: Option<String>,
    /// The time of the last load by the River in spec.afterRiver that triggered a run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub river_load: Option<String>,
    /// The request for the run that is waiting or in progress. It is removed when that run ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<RunRequest>,
    #[serde(flatten)]
    pub record: RunRecords,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum LogicPhase {
    Pending,
    Idle,
    Running,
    Succeeded,
    Failed,
    Suspended,
}

/// The part of the status that runs write. It is also stored in the File Zone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RunRecords {
    /// The run in progress, or the last run if none is in progress.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<Run>,
    /// The last 10 finished runs, newest first.
    #[serde(default)]
    pub history: Vec<Run>,
    /// The finished run for the most recent request. If a RiverAction is applied again, this is its original run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer: Option<Run>,
    /// When the last successful run ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_success_at: Option<Time>,
    /// How many runs have succeeded.
    #[serde(default)]
    pub runs_succeeded: i64,
    /// How many runs have failed.
    #[serde(default)]
    pub runs_failed: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RunRequest {
    /// The unique id of the request. For a RiverAction, this is the action's name.
    pub id: String,
    /// What triggered the run.
    pub trigger: Trigger,
    /// Who requested the run.
    pub author: String,
    /// When the run was requested.
    pub time: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Trigger {
    Schedule,
    RiverLoad,
    RiverAction,
    Command,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    /// The number of the run, starting at 1.
    pub number: i64,
    /// The request that started the run.
    pub request: RunRequest,
    /// A hash of the target, variables and steps that the run used.
    pub edition: String,
    /// The state of the run: Running, Succeeded or Failed.
    pub phase: ActionPhase,
    /// The outcome of the run. After a failure, it names the step and gives its error.
    pub message: String,
    /// When the run started.
    pub started_at: Time,
    /// When the run ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Time>,
    /// How many steps have succeeded out of the total, such as 3/4.
    pub steps_done: String,
    /// The status of every step, with each container step before the steps inside it. Only status.run lists them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<StepStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepStatus {
    /// The step's name.
    pub name: String,
    /// The kind of step, such as sql or loop.
    pub kind: String,
    /// How deeply the step is nested. A top-level step has depth 0.
    pub depth: i64,
    /// The state of the step. Inside a loop, this is the state of the latest iteration.
    pub state: StepState,
    /// How many times the step has succeeded. Inside a loop, it succeeds once for each item.
    pub times: i64,
    /// How many times the step was retried.
    pub retries: i64,
    /// How long the step took in seconds, summed over all iterations.
    pub seconds: f64,
    /// How many rows the step wrote or read, summed over all iterations.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows: Option<i64>,
    /// The step's error, or the branch that a condition took.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// The end of a Python step's output. The log in the File Zone has more of it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub output: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum StepState {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    Skipped,
}

impl RunRequest {
    pub fn new(trigger: Trigger) -> Self {
        // The colon keeps this id distinct from the name of any RiverAction.
        Self { id: format!("run:{}", uuid::Uuid::new_v4()), trigger, author: SYSTEM_AUTHOR.into(), time: now() }
    }

    pub fn for_action(action: &RiverAction) -> Self {
        Self { id: action.name_any(), author: author_of(action), ..Self::new(Trigger::RiverAction) }
    }
}

impl Run {
    pub fn progress(&self) -> ActionProgress {
        let started = Some(utc(&self.started_at));
        let finished = self.finished_at.as_ref().map(utc);
        ActionProgress {
            phase: self.phase,
            message: self.message.clone(),
            started,
            finished,
            ..ActionProgress::default()
        }
    }

    pub fn seconds(&self) -> Option<i64> {
        Some(self.finished_at.as_ref()?.0.as_second() - self.started_at.0.as_second())
    }

    /// Returns the activity log's entry for a finished run.
    pub fn activity(&self) -> Activity {
        let (severity, action) = match self.phase {
            ActionPhase::Failed => (Severity::Critical, "RunFailed"),
            _ => (Severity::Low, "RunSucceeded"),
        };
        Activity::new(severity, action, &self.message).by(&self.request.author)
    }
}

impl LogicRiverStatus {
    /// Returns the trigger that is due, if any, and marks it as handled. All triggers that occur while a request is
    /// pending are combined into one run after it.
    pub fn take_due_trigger(
        &mut self,
        logic: &LogicRiver,
        program: &Program,
        river: Option<&RiverStatus>,
    ) -> Option<Trigger> {
        let spec = &logic.spec;
        let now = Utc::now();
        let schedule = program.schedule.as_ref().filter(|_| !logic.is_suspended());
        let next = schedule.and_then(|schedule| Timestamp::from_second(schedule.next_after(now)?.timestamp()).ok());
        let zone = spec.time_zone.as_deref().unwrap_or("UTC");
        let scheduled_by = schedule.and(spec.schedule.as_ref()).map(|schedule| format!("{schedule} {zone}"));
        if self.scheduled_by != scheduled_by {
            self.scheduled_by = scheduled_by;
            self.next_run_at = next.map(Time);
        }
        if self.request.is_some() || logic.is_suspended() {
            return None;
        }
        let load = river.and_then(|river| river.last_load_at.as_ref()).map(|time| time.0.to_string());
        let has_loaded = load.is_some() && load != self.river_load;
        let is_time = self.next_run_at.as_ref().is_some_and(|due| utc(due) <= now);
        self.river_load = load.or(self.river_load.take());
        if is_time {
            self.next_run_at = next.map(Time);
            return Some(Trigger::Schedule);
        }
        has_loaded.then_some(Trigger::RiverLoad)
    }

    /// Sets the phase and the conditions. `problem` is whatever prevents the LogicRiver from running.
    pub fn set_phase_and_conditions(&mut self, logic: &LogicRiver, is_running: bool, problem: Option<&Problem>) {
        let generation = logic.metadata.generation.unwrap_or(1);
        let last = self.record.history.first();
        let failure = last.filter(|run| run.phase == ActionPhase::Failed);
        // A failed run stops counting once the spec changes, so that a fix shows as Ready before the next run.
        let current_failure =
            failure.filter(|run| run.edition == logic.spec_hash() && !is_running && !logic.is_suspended());
        let (phase, message) = match (last, problem) {
            (_, Some(problem)) => (if problem.stalled { LogicPhase::Failed } else { LogicPhase::Pending }, ""),
            _ if is_running => (LogicPhase::Running, "A run is in progress."),
            _ if logic.is_suspended() => (LogicPhase::Suspended, "No new runs start while spec.suspend is true."),
            _ if failure.is_some() => (LogicPhase::Failed, "The spec has changed since the last run, which failed."),
            (Some(run), _) => (LogicPhase::Succeeded, run.message.as_str()),
            (None, _) => (LogicPhase::Idle, "The LogicRiver has not run yet."),
        };
        match problem.cloned().or(current_failure.map(|run| Problem::stalled("RunFailed", &run.message))) {
            Some(problem) => self.conditions.set_not_ready(generation, ConditionStatus::False, &problem),
            None if phase == LogicPhase::Failed => self.conditions.set_ready(generation, "Changed", message),
            None => self.conditions.set_ready(generation, &format!("{phase:?}"), message),
        }
        self.observed_generation = generation;
        self.phase = Some(phase);
    }
}

pub fn utc(time: &Time) -> DateTime<Utc> {
    DateTime::from_timestamp(time.0.as_second(), 0).unwrap_or_default()
}
