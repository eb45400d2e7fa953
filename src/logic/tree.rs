//! Keeps each step's line of the status. The turns of a loop add up in one line.

use std::{cell::RefCell, collections::HashSet};

use tokio::sync::watch;

use crate::api::logic::{Program, Record, Run, StepState, StepStatus};

/// So that 200 steps fit a status.
const LONGEST_TEXT: usize = 1000;

pub struct Tree<'a> {
    records: &'a watch::Sender<Record>,
    /// A container that is tried again passes its finished steps a second time.
    counted: RefCell<HashSet<String>>,
}

impl<'a> Tree<'a> {
    pub fn new(records: &'a watch::Sender<Record>, program: &Program, mut run: Run) -> Self {
        let lines = program.all_steps().into_iter().map(|(depth, step)| StepStatus {
            name: step.name.clone(),
            kind: step.kind().into(),
            depth: depth as i64,
            ..StepStatus::default()
        });
        run.steps = lines.collect();
        count(&mut run);
        records.send_modify(|record| record.run = Some(run));
        Self { records, counted: RefCell::default() }
    }

    pub fn begin(&self, step: &str) {
        self.change(step, |line| (line.state, line.message) = (StepState::Running, String::new()));
    }

    pub fn note(&self, step: &str, message: &str) {
        self.change(step, |line| line.message = message[..message.floor_char_boundary(LONGEST_TEXT)].into());
    }

    pub fn show_output(&self, step: &str, output: &str) {
        self.change(step, |line| line.output = end_of(output).into());
    }

    pub fn retry(&self, step: &str) {
        self.change(step, |line| line.retries += 1);
    }

    pub fn fail(&self, step: &str, seconds: f64) {
        self.change(step, |line| (line.state, line.seconds) = (StepState::Failed, sum(line.seconds, seconds)));
    }

    pub fn succeed(&self, step: &str, key: &str, seconds: f64, rows: Option<u64>) {
        let is_new = self.counted.borrow_mut().insert(key.to_owned());
        self.change(step, |line| {
            line.state = StepState::Succeeded;
            if is_new {
                (line.times, line.seconds) = (line.times + 1, sum(line.seconds, seconds));
                line.rows = rows.map(|rows| rows as i64 + line.rows.unwrap_or_default()).or(line.rows);
            }
        });
    }

    /// The run as it stands, with what was never reached marked so.
    pub fn close(self) -> Option<Run> {
        let mut run = self.records.borrow().run.clone()?;
        let unreached = run.steps.iter_mut().filter(|line| line.state == StepState::Pending);
        unreached.for_each(|line| line.state = StepState::Skipped);
        Some(run)
    }

    fn change(&self, step: &str, change: impl FnOnce(&mut StepStatus)) {
        self.records.send_modify(|record| {
            let Some(run) = &mut record.run else { return };
            if let Some(line) = run.steps.iter_mut().find(|line| line.name == step) {
                change(line);
            }
            count(run);
        });
    }
}

pub fn end_of(output: &str) -> &str {
    output[output.ceil_char_boundary(output.len().saturating_sub(LONGEST_TEXT))..].trim_end()
}

fn count(run: &mut Run) {
    let done = run.steps.iter().filter(|line| line.state == StepState::Succeeded).count();
    run.steps_done = format!("{done}/{}", run.steps.len());
}

/// In whole milliseconds.
fn sum(first: f64, second: f64) -> f64 {
    ((first + second) * 1000.0).round() / 1000.0
}
