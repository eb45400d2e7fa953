//! Formats a LogicRiver's status for the terminal, with its steps as a tree.

use indicatif::HumanCount;

use crate::{
    api::logic::{LogicRiverStatus, Run, StepState, StepStatus},
    cli::text::{aligned, printable},
};

pub fn describe(name: &str, status: &LogicRiverStatus) -> String {
    let record = &status.record;
    let run = record.run.as_ref();
    let phase = status.phase.map(|phase| format!("{phase:?}"));
    let headline = phase.into_iter().chain(run.map(|run| format!("run {}, {} steps", run.number, run.steps_done)));
    let details = [
        ("Not ready", status.conditions.problem().map(|problem| format!("{}: {problem}", problem.reason))),
        ("Last success", record.last_success_at.as_ref().map(|time| time.0.to_string())),
        ("Next run", status.next_run_at.as_ref().map(|time| time.0.to_string())),
    ];
    let mut lines = vec![format!("LogicRiver {name}: {}", headline.collect::<Vec<_>>().join(", "))];
    lines.extend(details.into_iter().filter_map(|(name, value)| Some(format!("  {name:13} {}", printable(&value?)))));
    if let Some(Run { steps, .. }) = run {
        let rows = steps.iter().enumerate().map(|(at, step)| step_row(step, &steps[at + 1..]));
        lines.push(table(&["STEP", "KIND", "STATE", "TIME", "ROWS", "NOTE"], rows));
        for step in steps.iter().filter(|step| !step.output.is_empty()) {
            lines.push(format!("\nOutput of {}:", step.name));
            lines.extend(step.output.lines().map(|line| format!("  {}", printable(line))));
        }
    }
    if !record.history.is_empty() {
        lines.push(table(&["RUN", "TRIGGER", "BEGAN", "TIME", "RESULT"], record.history.iter().map(run_row)));
    }
    lines.join("\n")
}

fn table(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let header = header.iter().map(|title| title.to_string()).collect();
    format!("\n{}", aligned(&[header].into_iter().chain(rows).collect::<Vec<_>>()))
}

fn step_row(step: &StepStatus, later: &[StepStatus]) -> Vec<String> {
    let has_sibling_below =
        |depth| later.iter().find(|next| next.depth <= depth).is_some_and(|next| next.depth == depth);
    let branch = |depth| match (depth == step.depth, has_sibling_below(depth)) {
        (true, true) => "├─ ",
        (true, false) => "└─ ",
        (false, true) => "│  ",
        (false, false) => "   ",
    };
    let notes = [
        (step.times > 1).then(|| format!("{} times.", step.times)),
        (step.retries > 0).then(|| format!("Retries: {}.", step.retries)),
        Some(printable(&step.message)),
    ];
    let is_timed = step.times > 0 || step.state == StepState::Failed;
    vec![
        (1..=step.depth).map(branch).collect::<String>() + &step.name,
        step.kind.clone(),
        format!("{:?}", step.state),
        if is_timed { format!("{:.1}s", step.seconds) } else { "-".into() },
        step.rows.map_or("-".into(), |rows| HumanCount(rows.unsigned_abs()).to_string()),
        notes.into_iter().flatten().collect::<Vec<_>>().join(" "),
    ]
}

fn run_row(run: &Run) -> Vec<String> {
    vec![
        run.number.to_string(),
        format!("{:?}", run.request.trigger),
        run.started_at.0.to_string(),
        format!("{}s", run.seconds().unwrap_or_default()),
        format!("{:?}", run.phase),
    ]
}
