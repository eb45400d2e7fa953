//! Executes one run of a LogicRiver.
//!
//! A task (a step that holds no other steps) must write its rows only once in a run, even if the process dies. Loops
//! and conditions depend on variables, so remembering the last finished step would not be enough to resume. Instead,
//! each finished task stores its result in the File Zone, with the variables that it set. An interrupted run starts
//! again from the first step and replays those results, so loops and conditions decide as they did before.
//!
//! A crash can fall between a task's commit in the target and the write of its result. Each task therefore commits a
//! receipt together with its rows, and the next attempt writes nothing if it finds that receipt.

mod compare;
mod files;
mod interpreter;
mod progress;
mod python;
mod run;
mod run_store;
mod spool;
mod sql;
mod task;
mod variable;

use std::{collections::BTreeMap, path::Path};

use async_trait::async_trait;
pub use python::Channel;
pub use run::run_request;
pub use run_store::RunStore;
use serde_json::Value;
pub use sql::check;

use crate::{
    api::logic::{Program, PythonSpec},
    model::{Connector, Error, Reason, Result, Secret},
    storage::Store,
};

/// A LogicRiver with its Target and Secrets resolved.
pub struct RunPlan {
    /// The name of the LogicRiver's folder, which also identifies it in the target's receipts.
    pub id: String,
    /// A hash of the target, variables and steps.
    pub edition: String,
    pub author: String,
    pub program: Program,
    pub connector: Connector,
    /// The LogicRiver's folder in the File Zone.
    pub store: Store,
    /// The Target's settings, as Python steps see them in `tailrace.target`.
    pub target: Value,
    /// The environment variables of each Python step, by step name.
    pub environments: BTreeMap<String, BTreeMap<String, Secret>>,
    /// The values to mask in the output of Python steps.
    pub secrets: Vec<Secret>,
}

/// The parts of a run that differ between a pod and a local process.
#[async_trait(?Send)]
pub trait Host {
    /// A folder for the run's temporary files, which Python steps can see too. It is emptied before and after a run.
    fn scratch(&self) -> &Path;
    /// Makes the River load everything that its source has committed, and waits until it has.
    async fn load_river(&self, name: &str) -> Result<()>;
    /// Starts the Python file `program` in the interpreter or container that this step uses.
    async fn start_python(&self, step: &PythonSpec, program: &Path) -> Result<Channel>;
}

pub fn step_failed(cause: impl Into<String>, remedy: impl Into<String>) -> Error {
    Error::new(Reason::StepFailed, cause, remedy)
}

fn scratch_failed(error: impl std::fmt::Display) -> Error {
    let remedy = "Results pass through the local disk. Check that it has free space.";
    step_failed(format!("Could not use a temporary file: {error}"), remedy)
}
