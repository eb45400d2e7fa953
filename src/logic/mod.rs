//! One run of a LogicRiver.
//!
//! A run that is cut off is taken up again by walking its steps from the start: each task that finished has a record
//! in the File Zone, which gives back the variables that it set, so loops and conditions decide as they did before.
//! A crash between a task's commit and that record is covered by a receipt that commits with the task's rows.

mod compare;
mod files;
mod journal;
mod python;
mod run;
mod spool;
mod sql;
mod task;
mod tree;
mod variable;
mod walk;

use std::{collections::BTreeMap, path::Path};

use async_trait::async_trait;
pub use journal::Journal;
pub use python::Channel;
pub use run::answer;
use serde_json::Value;
pub use sql::check;

use crate::{
    api::logic::{Program, Python},
    model::{Connector, Error, Reason, Result, Secret},
    storage::Store,
};

/// A LogicRiver with its Target and Secrets resolved.
pub struct Plan {
    /// Its folder's name, which also names it in the target.
    pub id: String,
    pub edition: String,
    pub author: String,
    pub program: Program,
    pub connector: Connector,
    /// Its folder in the File Zone.
    pub store: Store,
    /// The target's settings as Python steps get them.
    pub target: Value,
    /// For each Python step.
    pub environments: BTreeMap<String, BTreeMap<String, Secret>>,
    /// What is blanked in their output.
    pub secrets: Vec<Secret>,
}

/// What differs between a cluster and a terminal.
#[async_trait(?Send)]
pub trait Host {
    /// A folder for what one run spools, which Python steps see too. It is emptied before and after.
    fn scratch(&self) -> &Path;
    /// Returns once all that the River's source had committed is loaded.
    async fn load_river(&self, name: &str) -> Result<()>;
    /// Starts the Python file `program` where this step is to run.
    async fn start_python(&self, step: &Python, program: &Path) -> Result<Channel>;
}

pub fn failed(cause: impl Into<String>, remedy: impl Into<String>) -> Error {
    Error::new(Reason::StepFailed, cause, remedy)
}

fn scratch_failed(error: impl std::fmt::Display) -> Error {
    let remedy = "A result passes through the local disk: see that it has room.";
    failed(format!("Could not use a temporary file: {error}"), remedy)
}
