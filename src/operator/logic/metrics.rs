//! The metrics of LogicRivers. They come from the status, because a run's pod may exit before it is scraped.

use std::sync::Arc;

use kube::ResourceExt;

use crate::{api::logic::LogicRiver, cluster::Scrape};

pub fn collect_metrics(logic_rivers: &[Arc<LogicRiver>], scrape: &mut Scrape) {
    let conditions = scrape.gauge("logic_river_condition", "Whether the LogicRiver's condition is true (1) or not (0)");
    let running = scrape.gauge("logic_river_running", "Whether a run is requested or in progress (1) or not (0)");
    let runs = scrape.counter("logic_river_runs", "The number of finished runs, by result");
    let last_success =
        scrape.gauge("logic_river_last_success_timestamp_seconds", "When the last successful run finished");
    let last_run_seconds = scrape.gauge("logic_river_last_run_seconds", "How long the last run took");
    let step_seconds =
        scrape.float_gauge("logic_river_step_seconds", "How long a step took in the current or last run");
    let step_rows = scrape.gauge("logic_river_step_rows", "The row count of a step in the current or last run");

    for logic in logic_rivers {
        let Some(status) = &logic.status else { continue };
        let namespace = logic.namespace().unwrap_or_default();
        let name = logic.name_any();
        let labels = [("namespace", namespace.as_str()), ("logic_river", name.as_str())];
        let labels_with = |label| [labels[0], labels[1], label];

        for condition in ["Ready", "Stalled"] {
            conditions.set(&labels_with(("condition", condition)), status.conditions.is_true(condition).into());
        }
        running.set(&labels, status.request.is_some().into());
        runs.add(&labels_with(("result", "success")), status.record.runs_succeeded as u64);
        runs.add(&labels_with(("result", "failure")), status.record.runs_failed as u64);
        if let Some(time) = &status.record.last_success_at {
            last_success.set(&labels, time.0.as_second());
        }
        if let Some(seconds) = status.record.history.first().and_then(|run| run.seconds()) {
            last_run_seconds.set(&labels, seconds);
        }
        for step in status.record.run.iter().flat_map(|run| &run.steps) {
            let labels = labels_with(("step", step.name.as_str()));
            step_seconds.set(&labels, step.seconds);
            if let Some(rows) = step.rows {
                step_rows.set(&labels, rows);
            }
        }
    }
}
