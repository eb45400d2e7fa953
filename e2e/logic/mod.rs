//! LogicRivers from files, against PostgreSQL.

mod failures;
pub mod memory;
mod python;
mod runs;
mod steps;
pub mod warehouse;

use std::{fs, path::PathBuf, process::Command};

use serde_json::{Value, json};

use crate::rig::{CommandOutput, Database, River, Worker, eventually, holds, program, run};

pub const ORDERS: &str = "CREATE TABLE orders (id int PRIMARY KEY, region text, amount numeric(8, 2));
                          INSERT INTO orders VALUES (1, 'EU', 70), (2, 'EU', 40.5), (3, 'O''Hare', 300), (4, 'US', 9);";

/// The LogicRiver `daily`, together with the River `test` and its Target `copy`.
pub struct Logic {
    pub river: River,
    /// Whether the River is among the files.
    pub with_river: bool,
    /// More documents.
    pub more: String,
}

impl Logic {
    /// `spec` is YAML, without its target.
    pub fn new(spec: &str) -> Self {
        let logic = Self { river: River::new(ORDERS), with_river: false, more: String::new() };
        logic.write(spec);
        logic
    }

    pub fn target(&self) -> &Database {
        &self.river.target
    }

    pub fn write(&self, spec: &str) {
        let mut spec: Value = serde_saphyr::from_str(spec).unwrap();
        spec["target"] = json!({"name": "copy"});
        let logic = json!({"apiVersion": "tailrace.dev/v1alpha1", "kind": "LogicRiver", "metadata": {"name": "daily"}, "spec": spec});
        let others = fs::read_to_string(self.river.path("river.yaml")).unwrap();
        let others =
            others.split("\n---\n").filter(|document| self.with_river || !document.contains(r#""kind": "River""#));
        let documents = format!("{}\n---\n{logic:#}\n---\n{}", others.collect::<Vec<_>>().join("\n---\n"), self.more);
        fs::write(self.river.path("draft"), documents).unwrap();
        fs::rename(self.river.path("draft"), self.river.path("logic.yaml")).unwrap();
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = program(&self.river.binary);
        command.args(arguments).args(["-f", "logic.yaml"]).current_dir(self.river.path("")).envs(&self.river.env);
        command
    }

    pub fn start(&self, arguments: &[&str]) -> Worker {
        self.river.spawn(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn cli(&self, arguments: &[&str]) -> CommandOutput {
        let mut process = self.start(arguments);
        CommandOutput { status: process.wait(), stdout: process.log(), stderr: String::new() }
    }

    #[track_caller]
    pub fn once(&self) -> String {
        self.cli(&["run", "--once"]).expect(0, &[]).said()
    }

    #[track_caller]
    pub fn fails(&self, words: &[&str]) {
        self.cli(&["run", "--once"]).expect(1, words);
    }

    /// Crashes between the commit of this task, counted from 1, and its record in the File Zone.
    #[track_caller]
    pub fn crash_after(&self, task: u32, arguments: &[&str]) {
        let mut doomed =
            self.river.spawn(self.command(arguments).env("TAILRACE_CRASH_AT", format!("logic.committed:{task}")));
        doomed.wait();
        assert!(doomed.log().contains("reached logic.committed"), "{}", doomed.log());
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&run(&mut self.command(&["status", "daily", "-o", "json"]))).unwrap()
    }

    pub fn step(&self, name: &str) -> Value {
        step(&self.status(), name)
    }

    #[track_caller]
    pub fn await_status(&self, wanted: impl Fn(&Value) -> bool) -> Value {
        eventually(|| {
            let status = self.status();
            holds(wanted(&status), format!("the status is {status:#}")).map(|()| status)
        })
    }

    /// In its folder of the managed File Zone.
    pub fn zone(&self, path: &str) -> PathBuf {
        self.river.path(".tailrace/zone/logic.default-daily").join(path)
    }
}

pub fn step(status: &Value, name: &str) -> Value {
    let mut steps = status["run"]["steps"].as_array().into_iter().flatten();
    steps.find(|step| step["name"] == name).cloned().unwrap_or_default()
}
