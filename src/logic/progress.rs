//! Reports the progress of each step in the status. All iterations of a step in a loop add up in one entry.

use std::{cell::RefCell, collections::HashSet};

use tokio::sync::watch;

use crate::api::logic::{Program, Run, RunRecords, StepState, StepStatus};

/// Limits each step's message and output, so that a status with 200 steps still fits in a Kubernetes object.
const MAX_TEXT_BYTES: usize = 1000;

pub struct Progress<'a> {
    records: &'a watch::Sender<RunRecords>,
    /// The keys of the successes counted so far. A retried container replays its finished steps, which count only once.
    counted: RefCell<HashSet<String>>,
}

impl<'a> Progress<'a> {
    pub fn new(records: &'a watch::Sender<RunRecords>, program: &Program, mut run: Run) -> Self {
        let statuses = program.all_steps().into_iter().map(|(depth, step)| StepStatus {
            name: step.name.clone(),
            kind: step.kind().into(),
            depth: depth as i64,
            ..StepStatus::default()
        });
        run.steps = statuses.collect();
        update_steps_done(&mut run);
        records.send_modify(|record| record.run = Some(run));
        Self { records, counted: RefCell::default() }
    }

    pub fn begin(&self, step: &str) {
        self.update(step, |status| {
            status.state = StepState::Running;
            status.message.clear();
        });
    }

    pub fn set_message(&self, step: &str, message: &str) {
        self.update(step, |status| status.message = message[..message.floor_char_boundary(MAX_TEXT_BYTES)].into());
    }

    pub fn set_output(&self, step: &str, output: &str) {
        self.update(step, |status| status.output = output_tail(output).into());
    }

    pub fn retry(&self, step: &str) {
        self.update(step, |status| status.retries += 1);
    }

    pub fn fail(&self, step: &str, seconds: f64) {
        self.update(step, |status| {
            status.state = StepState::Failed;
            status.seconds = add_seconds(status.seconds, seconds);
        });
    }

    pub fn succeed(&self, step: &str, key: &str, seconds: f64, rows: Option<u64>) {
        let is_new = self.counted.borrow_mut().insert(key.to_owned());
        self.update(step, |status| {
            status.state = StepState::Succeeded;
            if is_new {
                status.times += 1;
                status.seconds = add_seconds(status.seconds, seconds);
                if let Some(rows) = rows {
                    status.rows = Some(status.rows.unwrap_or_default() + rows as i64);
                }
            }
        });
    }

    /// Returns the run, with the steps that were never reached marked as skipped.
    pub fn close(self) -> Option<Run> {
        let mut run = self.records.borrow().run.clone()?;
        for status in run.steps.iter_mut().filter(|status| status.state == StepState::Pending) {
            status.state = StepState::Skipped;
        }
        Some(run)
    }

    fn update(&self, step: &str, update: impl FnOnce(&mut StepStatus)) {
        self.records.send_modify(|record| {
            let Some(run) = &mut record.run else { return };
            if let Some(status) = run.steps.iter_mut().find(|status| status.name == step) {
                update(status);
            }
            update_steps_done(run);
        });
    }
}

pub fn output_tail(output: &str) -> &str {
    output[output.ceil_char_boundary(output.len().saturating_sub(MAX_TEXT_BYTES))..].trim_end()
}

fn update_steps_done(run: &mut Run) {
    let done = run.steps.iter().filter(|status| status.state == StepState::Succeeded).count();
    run.steps_done = format!("{done}/{}", run.steps.len());
}

/// Rounds the sum to whole milliseconds.
fn add_seconds(first: f64, second: f64) -> f64 {
    ((first + second) * 1000.0).round() / 1000.0
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::logic::LogicRiverSpec;

    #[test]
    fn iterations_add_up_and_a_replayed_one_counts_once() {
        let steps = json!([{"name": "load", "sql": "SELECT 1"}, {"name": "later", "sql": "SELECT 2"}]);
        let spec: LogicRiverSpec = serde_json::from_value(json!({"target": {"name": "t"}, "steps": steps})).unwrap();
        let time = "2030-01-01T00:00:00Z";
        let run = json!({
            "number": 1, "edition": "", "phase": "Running", "message": "", "startedAt": time, "stepsDone": "",
            "request": {"id": "a", "trigger": "Command", "author": "", "time": time},
        });
        let records = watch::Sender::default();
        let progress = Progress::new(&records, &spec.compile().unwrap(), serde_json::from_value(run).unwrap());
        for key in ["load.1", "load.2", "load.1"] {
            progress.succeed("load", key, 0.5, Some(10));
        }
        let run = progress.close().unwrap();
        assert_eq!((run.steps[0].times, run.steps[0].rows, run.steps[0].seconds), (2, Some(20), 1.0));
        assert_eq!(run.steps[1].state, StepState::Skipped);
        assert_eq!(run.steps_done, "1/2");
    }
}
