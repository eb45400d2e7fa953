//! A LogicRiver's steps in their validated form, ready to run.

use std::{collections::BTreeMap, time::Duration};

use serde_json::Value;

use super::{BranchAction, Comparison, PythonSpec, template::Placeholder};
use crate::model::{LoadingMode, Schedule};

/// The limit on a loop's iterations, multiplied by those of the loops around it.
pub const MAX_ITERATIONS: usize = 10_000;
/// The name of the built-in variable that describes the run.
pub const RUN_VARIABLE: &str = "run";
pub const RUN_FIELDS: [&str; 3] = ["start", "lastSuccess", "number"];

#[derive(Clone, Debug)]
pub struct Program {
    pub schedule: Option<Schedule>,
    pub variables: BTreeMap<String, Value>,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub name: String,
    pub body: StepBody,
    pub timeout: Option<Duration>,
    pub retries: u32,
    pub retry_delay: Duration,
}

#[derive(Clone, Debug)]
pub enum StepBody {
    Task(Box<Task>),
    Sequence(Vec<Step>),
    Parallel { steps: Vec<Step>, max_parallel: usize },
    Loop { over: Placeholder, item: String, steps: Vec<Step> },
    Condition(Vec<Branch>),
}

/// A step that contains no other steps.
#[derive(Clone, Debug)]
pub enum Task {
    Sql(String, Option<Destination>),
    Python(PythonSpec, Option<Destination>),
    River(String),
}

/// Where a step stores its rows. The names of tables and files may still contain placeholders.
#[derive(Clone, Debug)]
pub enum Destination {
    Table { name: String, mode: LoadingMode, key: Vec<String> },
    Variable { name: String, always_list: bool },
    File(String, FileFormat),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileFormat {
    Parquet,
    Csv,
    JsonLines,
}

#[derive(Clone, Debug)]
pub struct Branch {
    /// `None` for the `else` branch.
    pub when: Option<Comparison>,
    pub steps: Vec<Step>,
    pub action: Option<BranchAction>,
}

impl Program {
    /// Returns every step with its depth, each container before the steps inside it.
    pub fn all_steps(&self) -> Vec<(usize, &Step)> {
        let mut all = Vec::new();
        let mut waiting: Vec<_> = self.steps.iter().rev().map(|step| (0, step)).collect();
        while let Some((depth, step)) = waiting.pop() {
            all.push((depth, step));
            waiting.extend(step.children().into_iter().rev().map(|child| (depth + 1, child)));
        }
        all
    }

    pub fn tasks(&self) -> impl Iterator<Item = (&str, &Task)> {
        self.all_steps().into_iter().filter_map(|(_, step)| match &step.body {
            StepBody::Task(task) => Some((step.name.as_str(), &**task)),
            _ => None,
        })
    }

    pub fn scripts(&self) -> impl Iterator<Item = (&str, &PythonSpec)> {
        self.tasks().filter_map(|(name, task)| if let Task::Python(it, _) = task { Some((name, it)) } else { None })
    }

    pub fn rivers(&self) -> impl Iterator<Item = &str> {
        self.tasks().filter_map(|(_, task)| if let Task::River(name) = task { Some(name.as_str()) } else { None })
    }
}

impl Step {
    pub fn kind(&self) -> &'static str {
        match &self.body {
            StepBody::Task(task) => match **task {
                Task::Sql(..) => "sql",
                Task::Python(..) => "python",
                Task::River(_) => "river",
            },
            StepBody::Sequence(_) => "sequence",
            StepBody::Parallel { .. } => "parallel",
            StepBody::Loop { .. } => "loop",
            StepBody::Condition(_) => "condition",
        }
    }

    fn children(&self) -> Vec<&Self> {
        match &self.body {
            StepBody::Task(_) => Vec::new(),
            StepBody::Sequence(steps) | StepBody::Parallel { steps, .. } | StepBody::Loop { steps, .. } => {
                steps.iter().collect()
            }
            StepBody::Condition(branches) => branches.iter().flat_map(|branch| &branch.steps).collect(),
        }
    }
}

/// Whether the path stays inside its folder, and means the same in every object store.
pub fn is_safe_path(path: &str) -> bool {
    let is_plain = |part: &str| !part.is_empty() && part.len() <= 200 && !part.starts_with('.');
    path.split('/').all(is_plain) && !path.contains(|c: char| c.is_control() || c == '\\')
}
