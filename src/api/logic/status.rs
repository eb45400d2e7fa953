//! A LogicRiver's status. A run writes the [`Record`], and whoever starts runs writes the rest.

use chrono::{DateTime, Utc};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::ResourceExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{LogicRiver, Program};
use crate::{
    api::{Conditions, Problem, RiverAction, RiverStatus, Truth, author_of, conditions::now},
    model::{ActionPhase, ActionProgress, Activity, SYSTEM_AUTHOR, Severity},
};

/// The present run, the last ones, and the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LogicRiverStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: i64,
    /// The conditions and the last run in one word.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<LogicPhase>,
    /// Ready: it can run, and its last run with these steps did not fail. Reconciling and Stalled appear while true.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// When the schedule is next due.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_run_at: Option<Time>,
    /// The schedule and time zone that gave nextRunAt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scheduled_by: Option<String>,
    /// The load of afterRiver that last began a run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub river_load: Option<String>,
    /// The run that is asked for, until it has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<Request>,
    #[serde(flatten)]
    pub record: Record,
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

/// These types are also stored in the File Zone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// The present run, or else the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<Run>,
    /// The last 10 runs that have ended, newest first.
    #[serde(default)]
    pub history: Vec<Run>,
    /// The run that answered the last request. For a RiverAction that is applied again, it is an old one.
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
pub struct Request {
    /// Tells it from every other request. For a RiverAction, it is that action's name.
    pub id: String,
    /// What asked for the run.
    pub trigger: Trigger,
    /// Who asked for it.
    pub author: String,
    /// When.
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
    /// Counts the runs, from 1.
    pub number: i64,
    /// Why it ran.
    pub request: Request,
    /// A digest of the target, variables and steps that it ran with.
    pub edition: String,
    /// Running, Succeeded or Failed.
    pub phase: ActionPhase,
    /// How it ended. After a failure, the step and its error.
    pub message: String,
    /// When it began.
    pub started_at: Time,
    /// When it ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Time>,
    /// Steps that have succeeded, out of all, such as 3/4.
    pub steps_done: String,
    /// Every step, each container before what it holds. Only the present or last run lists them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<StepStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepStatus {
    /// The step's name.
    pub name: String,
    /// The field that says what it does, such as sql or loop.
    pub kind: String,
    /// How many containers are around it.
    pub depth: i64,
    /// In a loop, the state of its last turn.
    pub state: StepState,
    /// How many times it has succeeded, which in a loop is once for each item.
    pub times: i64,
    /// How many times it was tried again.
    pub retries: i64,
    /// How long it took, over all turns.
    pub seconds: f64,
    /// The rows that it wrote or read, over all turns.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows: Option<i64>,
    /// Its error, or the branch that it took.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// The end of what a Python step printed. More is in the File Zone.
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

impl Request {
    pub fn new(trigger: Trigger) -> Self {
        // No RiverAction's name has a colon.
        Self { id: format!("run:{}", uuid::Uuid::new_v4()), trigger, author: SYSTEM_AUTHOR.into(), time: now() }
    }

    pub fn of(action: &RiverAction) -> Self {
        Self { id: action.name_any(), author: author_of(action), ..Self::new(Trigger::RiverAction) }
    }
}

impl Run {
    pub fn progress(&self) -> ActionProgress {
        let (started, finished) = (Some(utc(&self.started_at)), self.finished_at.as_ref().map(utc));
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

    /// For a run that has ended.
    pub fn activity(&self) -> Activity {
        let (severity, action) = match self.phase {
            ActionPhase::Failed => (Severity::Critical, "RunFailed"),
            _ => (Severity::Low, "RunSucceeded"),
        };
        Activity::new(severity, action, &self.message).by(&self.request.author)
    }
}

impl LogicRiverStatus {
    /// Takes up what is due. All that falls due while a run is asked for makes one more run, after it.
    pub fn take_due(&mut self, logic: &LogicRiver, program: &Program, river: Option<&RiverStatus>) -> Option<Trigger> {
        let (spec, now) = (&logic.spec, Utc::now());
        let schedule = program.schedule.as_ref().filter(|_| !logic.is_suspended());
        let next = schedule.and_then(|schedule| Timestamp::from_second(schedule.next_after(now)?.timestamp()).ok());
        let zone = spec.time_zone.as_deref().unwrap_or("UTC");
        let scheduled_by = schedule.and(spec.schedule.as_ref()).map(|schedule| format!("{schedule} {zone}"));
        if self.scheduled_by != scheduled_by {
            (self.scheduled_by, self.next_run_at) = (scheduled_by, next.map(Time));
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
        }
        is_time.then_some(Trigger::Schedule).or(has_loaded.then_some(Trigger::RiverLoad))
    }

    /// Sets phase and conditions. `problem` is what keeps it from running.
    pub fn conclude(&mut self, logic: &LogicRiver, is_running: bool, problem: Option<&Problem>) {
        let generation = logic.metadata.generation.unwrap_or(1);
        let last = self.record.history.first();
        let failure = last.filter(|run| run.phase == ActionPhase::Failed);
        // A correction must not wait for the next run before it counts as deployed.
        let lasting = failure.filter(|run| run.edition == logic.edition() && !is_running && !logic.is_suspended());
        let (phase, message) = match (last, problem) {
            (_, Some(problem)) => (if problem.stalled { LogicPhase::Failed } else { LogicPhase::Pending }, ""),
            _ if is_running => (LogicPhase::Running, "A run is under way."),
            _ if logic.is_suspended() => (LogicPhase::Suspended, "No run begins while spec.suspend is true."),
            _ if failure.is_some() => (LogicPhase::Failed, "The spec has changed since the last run, which failed."),
            (Some(run), _) => (LogicPhase::Succeeded, run.message.as_str()),
            (None, _) => (LogicPhase::Idle, "It has not run yet."),
        };
        match problem.cloned().or(lasting.map(|run| Problem::stalled("RunFailed", &run.message))) {
            Some(problem) => self.conditions.set_not_ready(generation, Truth::False, &problem),
            None if phase == LogicPhase::Failed => self.conditions.set_ready(generation, "Changed", message),
            None => self.conditions.set_ready(generation, &format!("{phase:?}"), message),
        }
        (self.observed_generation, self.phase) = (generation, Some(phase));
    }
}

pub fn utc(time: &Time) -> DateTime<Utc> {
    DateTime::from_timestamp(time.0.as_second(), 0).unwrap_or_default()
}
