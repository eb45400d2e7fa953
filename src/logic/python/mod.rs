//! Runs a Python step.
//!
//! The script, the module `tailrace` and a supervisor are written to a folder, and the host starts the supervisor.
//! Secrets reach the supervisor on its standard input, so they never touch the disk. When that input closes, the
//! supervisor kills the script, so that a script cannot outlive a timeout or a crash of this process.

mod output;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    rc::Rc,
};

pub use output::ScriptOutput;
use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    Host, RunPlan, scratch_failed,
    spool::{Field, Spool},
    step_failed,
    variable::{MAX_VARIABLE_BYTES, Scope, Variable, too_large},
};
use crate::{
    api::logic::{PythonSpec, RUN_VARIABLE},
    model::Result,
};

const MODULE: &str = include_str!("tailrace.py");
const SUPERVISOR: &str = include_str!("supervise.py");
/// The limit on the total size of the variables that one script sets.
const MAX_RESULT_BYTES: u64 = 16 * MAX_VARIABLE_BYTES;

/// A socket that is connected to the supervisor's input and output.
pub type Channel = tokio::net::UnixStream;

type Variables = BTreeMap<String, Rc<Variable>>;

pub struct PythonCall<'a> {
    pub plan: &'a RunPlan,
    pub step: &'a str,
    pub script: &'a PythonSpec,
    pub folder: &'a Path,
    pub inputs: BTreeMap<&'a str, PathBuf>,
}

#[derive(Deserialize)]
struct ScriptResult {
    variables: Variables,
    table: Option<ReturnedTable>,
}

#[derive(Deserialize)]
struct ReturnedTable {
    fields: Vec<Field>,
    rows: u64,
}

impl PythonCall<'_> {
    /// Returns the variables that the script changed, and the table that it returned.
    pub async fn run(
        &self,
        host: &dyn Host,
        scope: &Scope,
        output: &mut ScriptOutput<'_>,
    ) -> Result<(Variables, Option<Spool>)> {
        for (name, text) in [("tailrace.py", MODULE), ("supervise.py", SUPERVISOR), ("step.py", &self.script.script)] {
            fs::write(self.folder.join(name), text).map_err(scratch_failed)?;
        }
        let environment = self.plan.environments.get(self.step).into_iter().flatten();
        let environment: BTreeMap<_, _> = environment.map(|(name, value)| (name, value.expose())).collect();
        let request = json!({
            "environment": environment, "target": self.plan.target, "variables": scope.variables, "inputs": self.inputs,
        });
        let mut channel = host.start_python(self.script, &self.folder.join("supervise.py")).await?;
        // The write fails if Python has already exited, and then its output gives the better explanation.
        let _ = channel.write_all(format!("{request}\n").as_bytes()).await;
        let mut buffer = vec![0; 8 << 10];
        while let Ok(length @ 1..) = channel.read(&mut buffer).await {
            output.push(&buffer[..length]);
        }

        let status = fs::read_to_string(self.folder.join("status")).ok().and_then(|status| status.parse::<i32>().ok());
        let last_line = output.last_line();
        let (mut cause, remedy) = match status {
            Some(0) => return self.read_result(),
            Some(status @ 1..) => {
                (format!("Python exited with status {status}"), "See its output in the step's status.")
            }
            _ => ("Python was killed".to_owned(), "If it ran out of memory, increase python.resources."),
        };
        if !last_line.is_empty() {
            cause = format!("{cause}: {last_line}");
        }
        Err(step_failed(cause, remedy))
    }

    fn read_result(&self) -> Result<(Variables, Option<Spool>)> {
        let unreadable = |why: &dyn std::fmt::Display| {
            let remedy = "Let the script run to its end, or leave it with sys.exit.";
            step_failed(format!("Could not read the script's result: {why}"), remedy)
        };
        let path = self.folder.join("answer.json");
        if fs::metadata(&path).map_err(|error| unreadable(&error))?.len() > MAX_RESULT_BYTES {
            let cause = format!("The variables that the script set are larger than {} MiB", MAX_RESULT_BYTES >> 20);
            return Err(step_failed(
                cause,
                "Return the rows with tailrace.return_table, and store them in a table or a file.",
            ));
        }
        let json = fs::read(path).map_err(scratch_failed)?;
        let ScriptResult { mut variables, table } =
            serde_json::from_slice(&json).map_err(|error| unreadable(&error))?;
        variables.remove(RUN_VARIABLE);
        if let Some((name, _)) = variables.iter().find(|(_, value)| value.json().len() as u64 > MAX_VARIABLE_BYTES) {
            return Err(too_large(name));
        }
        let spool = |ReturnedTable { fields, rows }| Spool { fields, rows, path: self.folder.join("table.rows") };
        Ok((variables, table.map(spool)))
    }
}
