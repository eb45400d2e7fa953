//! Python steps. The script, the module `tailrace` and a supervisor are put in a folder, and the host starts the
//! supervisor. Secrets reach it on its input and never touch the disk. When that input closes, it kills the script.

mod output;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    rc::Rc,
};

pub use output::Output;
use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{
    Host, Plan, failed, scratch_failed,
    spool::{Field, Spool},
    variable::{LARGEST, Scope, Variable, too_large},
};
use crate::{
    api::logic::{Python, RUN},
    model::Result,
};

const MODULE: &str = include_str!("tailrace.py");
const SUPERVISOR: &str = include_str!("supervise.py");
/// For all the variables that one script sets.
const LARGEST_ANSWER: u64 = 16 * LARGEST;

/// The supervisor's input and output.
pub type Channel = tokio::net::UnixStream;

type Variables = BTreeMap<String, Rc<Variable>>;

pub struct Call<'a> {
    pub plan: &'a Plan,
    pub step: &'a str,
    pub script: &'a Python,
    pub folder: &'a Path,
    pub inputs: BTreeMap<&'a str, PathBuf>,
}

#[derive(Deserialize)]
struct Answer {
    variables: Variables,
    table: Option<Table>,
}

#[derive(Deserialize)]
struct Table {
    fields: Vec<Field>,
    rows: u64,
}

impl Call<'_> {
    /// Returns the variables that the script changed, and the table that it returned.
    pub async fn run(
        &self,
        host: &dyn Host,
        scope: &Scope,
        output: &mut Output<'_>,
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
        // If Python has ended already, its output says why.
        let _ = channel.write_all(format!("{request}\n").as_bytes()).await;
        let mut buffer = vec![0; 8 << 10];
        while let Ok(length @ 1..) = channel.read(&mut buffer).await {
            output.push(&buffer[..length]);
        }

        let status = fs::read_to_string(self.folder.join("status")).ok().and_then(|status| status.parse::<i32>().ok());
        let last_words = output.last_line();
        let (how, remedy) = match status {
            Some(0) => return self.answer(),
            Some(status @ 1..) => (format!("exited with status {status}"), "Its output is in the step's status."),
            _ => ("was killed".into(), "If it ran out of memory, raise python.resources."),
        };
        let cause = [format!("Python {how}"), last_words].into_iter().filter(|part| !part.is_empty());
        Err(failed(cause.collect::<Vec<_>>().join(": "), remedy))
    }

    fn answer(&self) -> Result<(Variables, Option<Spool>)> {
        let unreadable = |why: &dyn std::fmt::Display| {
            failed(format!("The script's answer cannot be read: {why}"), "Let it end by itself or with sys.exit.")
        };
        let path = self.folder.join("answer.json");
        if fs::metadata(&path).map_err(|error| unreadable(&error))?.len() > LARGEST_ANSWER {
            let cause = format!("The variables that the script set are larger than {} MiB", LARGEST_ANSWER >> 20);
            return Err(failed(cause, "Return the rows with tailrace.return_table, into a table or a file."));
        }
        let json = fs::read(path).map_err(scratch_failed)?;
        let Answer { mut variables, table } = serde_json::from_slice(&json).map_err(|error| unreadable(&error))?;
        variables.remove(RUN);
        if let Some((name, _)) = variables.iter().find(|(_, value)| value.json().len() as u64 > LARGEST) {
            return Err(too_large(name));
        }
        let spool = |Table { fields, rows }| Spool { fields, rows, path: self.folder.join("table.rows") };
        Ok((variables, table.map(spool)))
    }
}
