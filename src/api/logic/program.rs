//! A LogicRiver's steps once they have been checked.

use std::{collections::BTreeMap, time::Duration};

use serde_json::Value;

use super::{Comparison, Ending, Python, template::Slot};
use crate::model::{LoadingMode, Schedule};

/// For a loop, times the sizes of the loops around it.
pub const MOST_TURNS: usize = 10_000;
/// The variable that describes the run, and its fields.
pub const RUN: &str = "run";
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
    pub work: Work,
    pub timeout: Option<Duration>,
    pub retries: u32,
    pub retry_delay: Duration,
}

#[derive(Clone, Debug)]
pub enum Work {
    Task(Box<Task>),
    Sequence(Vec<Step>),
    Parallel { steps: Vec<Step>, at_once: usize },
    Loop { over: Slot, item: String, steps: Vec<Step> },
    Condition(Vec<Branch>),
}

/// A step that holds no others.
#[derive(Clone, Debug)]
pub enum Task {
    Sql(String, Option<Destination>),
    Python(Python, Option<Destination>),
    River(String),
}

/// Tables and files are still templates.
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
    /// None for the else.
    pub when: Option<Comparison>,
    pub steps: Vec<Step>,
    pub ending: Option<Ending>,
}

impl Program {
    /// Every step with its depth, parents first.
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
        self.all_steps().into_iter().filter_map(|(_, step)| match &step.work {
            Work::Task(task) => Some((step.name.as_str(), &**task)),
            _ => None,
        })
    }

    pub fn scripts(&self) -> impl Iterator<Item = (&str, &Python)> {
        self.tasks().filter_map(|(name, task)| if let Task::Python(it, _) = task { Some((name, it)) } else { None })
    }

    pub fn rivers(&self) -> impl Iterator<Item = &str> {
        self.tasks().filter_map(|(_, task)| if let Task::River(name) = task { Some(name.as_str()) } else { None })
    }
}

impl Step {
    pub fn kind(&self) -> &'static str {
        match &self.work {
            Work::Task(task) => match **task {
                Task::Sql(..) => "sql",
                Task::Python(..) => "python",
                Task::River(_) => "river",
            },
            Work::Sequence(_) => "sequence",
            Work::Parallel { .. } => "parallel",
            Work::Loop { .. } => "loop",
            Work::Condition(_) => "condition",
        }
    }

    fn children(&self) -> Vec<&Self> {
        match &self.work {
            Work::Task(_) => Vec::new(),
            Work::Sequence(steps) | Work::Parallel { steps, .. } | Work::Loop { steps, .. } => steps.iter().collect(),
            Work::Condition(branches) => branches.iter().flat_map(|branch| &branch.steps).collect(),
        }
    }
}

/// Whether the path stays in its folder, and means the same in every store.
pub fn is_plain_path(path: &str) -> bool {
    let is_plain = |part: &str| !part.is_empty() && part.len() <= 200 && !part.starts_with('.');
    path.split('/').all(is_plain) && !path.contains(|c: char| c.is_control() || c == '\\')
}
