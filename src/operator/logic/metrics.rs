//! From the status, since a run's pod is gone before anyone could scrape it.

use std::sync::Arc;

use kube::ResourceExt;

use crate::{
    api::logic::{LogicRiver, LogicRiverStatus},
    cluster::Metrics,
};

/// Each sample has one more label, or none.
type Samples<'a> = Vec<(Option<(&'static str, &'a str)>, f64)>;

pub fn measure(logic_rivers: &[Arc<LogicRiver>], metrics: &mut Metrics) {
    let mut family = |name, help, samples: fn(&LogicRiverStatus) -> Samples<'_>| {
        metrics.family(name, help);
        for logic in logic_rivers {
            let (namespace, name) = (logic.namespace().unwrap_or_default(), logic.name_any());
            for (label, value) in logic.status.iter().flat_map(samples) {
                let own = [("namespace", namespace.as_str()), ("logic_river", &name)];
                metrics.sample(&own.into_iter().chain(label).collect::<Vec<_>>(), value);
            }
        }
    };
    family("logic_river_condition", "1 while the LogicRiver's condition is true.", |status| {
        ["Ready", "Stalled"].map(|kind| (Some(("condition", kind)), status.conditions.holds(kind).into())).into()
    });
    family("logic_river_running", "1 while a run is asked for or under way.", |status| {
        vec![(None, status.request.is_some().into())]
    });
    family("logic_river_runs_total", "Runs that have ended.", |status| {
        let counts = [("success", status.record.runs_succeeded), ("failure", status.record.runs_failed)];
        counts.map(|(result, count)| (Some(("result", result)), count as f64)).into()
    });
    family("logic_river_last_success_timestamp_seconds", "When the last successful run ended.", |status| {
        status.record.last_success_at.iter().map(|time| (None, time.0.as_second() as f64)).collect()
    });
    family("logic_river_last_run_seconds", "How long the last run took.", |status| {
        status.record.history.first().and_then(|run| run.seconds()).map(|it| (None, it as f64)).into_iter().collect()
    });
    family("logic_river_step_seconds", "How long a step took in the present or last run.", |status| {
        let steps = status.record.run.iter().flat_map(|run| &run.steps);
        steps.map(|step| (Some(("step", step.name.as_str())), step.seconds)).collect()
    });
    family("logic_river_step_rows", "The rows of a step in the present or last run.", |status| {
        let steps = status.record.run.iter().flat_map(|run| &run.steps);
        steps.filter_map(|step| Some((Some(("step", step.name.as_str())), step.rows? as f64))).collect()
    });
}
