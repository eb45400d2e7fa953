//! Starts, resumes and finishes a run, and keeps the history of runs.

use std::time::Duration;

use chrono::{DateTime, SubsecRound, Utc};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use tokio::sync::watch;

use super::{
    Host, RunPlan, RunStore,
    interpreter::{Halt, Interpreter},
    progress::Progress,
    run_store::{StoredState, UnfinishedRun},
    scratch_failed,
    variable::{Scope, Variable},
};
use crate::{
    api::{
        Problem, elapsed,
        logic::{RUN_FIELDS, RUN_VARIABLE, Run, RunRecords, RunRequest, Trigger},
    },
    model::{ActionPhase, Activity, ColumnKind, Error, Result, Severity},
    zone::ActivityLog,
};

const HISTORY_LENGTH: usize = 10;
/// Stops a step that kills its process every time from being resumed forever.
const MAX_INTERRUPTIONS: u32 = 10;

/// Runs the LogicRiver for `request`, or returns the earlier run if this request has already had one. An interrupted
/// run is finished first.
///
/// A failed step gives `Ok` with a failed run. `Err` means that the run is unfinished and can be resumed.
pub async fn run_request(
    plan: &RunPlan,
    host: &dyn Host,
    request: &RunRequest,
    records: &watch::Sender<RunRecords>,
) -> Result<Run> {
    let run_store = RunStore::new(plan.store.clone());
    // A River reports its last load in whole seconds, so another load in the same second would not trigger a run.
    // Waiting for that second to pass lets this run see such a load.
    if request.trigger == Trigger::RiverLoad {
        tokio::time::sleep(Duration::from_secs(1).saturating_sub(elapsed(&request.time))).await;
    }
    loop {
        let mut state = run_store.state().await?;
        records.send_replace(state.record.clone());
        let earlier = match state.record.history.iter().find(|run| run.request.id == request.id) {
            None if request.trigger == Trigger::RiverAction => run_store.action_run(&request.id).await?,
            recent => recent.cloned(),
        };
        if let Some(run) = earlier
            && state.unfinished.is_none()
        {
            records.send_modify(|record| record.answer = Some(run.clone()));
            return Ok(run);
        }
        let mut activity_log = ActivityLog::resume(plan.store.clone()).await?;
        let unfinished = start_or_resume(plan, &run_store, &mut state, request, &mut activity_log).await?;
        let run = execute(plan, host, &run_store, &state, &unfinished, records).await?;
        finish(&run_store, state, run, unfinished.start, &mut activity_log).await?;
    }
}

/// Takes over the unfinished run, or starts a new one, and stores this process as its owner.
async fn start_or_resume(
    plan: &RunPlan,
    run_store: &RunStore,
    state: &mut StoredState,
    request: &RunRequest,
    activity_log: &mut ActivityLog,
) -> Result<UnfinishedRun> {
    let last = state.record.history.first();
    let owner = run_store.owner().to_owned();
    let (unfinished, entry) = match state.unfinished.take() {
        Some(run) => {
            let message = format!("Run {} was interrupted, and is resuming after its finished steps.", run.number);
            tracing::info!("{message}");
            let entry = Activity::new(Severity::High, "RunResumed", message);
            (UnfinishedRun { owner, interruptions: run.interruptions + 1, ..run }, Some(entry))
        }
        None => {
            // Task results that an earlier run failed to delete must not be mistaken for those of this run.
            run_store.prune(state.record.history.last().map_or(i64::MAX, |oldest| oldest.number)).await?;
            let number = last.map_or(1, |last| last.number + 1);
            tracing::info!("Run {number} started.");
            let entry = match last {
                None => Some(Activity::new(Severity::High, "Created", "The first run started.")),
                Some(last) => (last.edition != plan.edition).then(|| {
                    let message = format!("The target, variables or steps changed before run {number}.");
                    Activity::new(Severity::Medium, "SpecChanged", message)
                }),
            };
            let start = Utc::now().trunc_subsecs(6);
            let run = UnfinishedRun { number, request: request.clone(), start, owner, interruptions: 0 };
            (run, entry.map(|entry| entry.by(&plan.author)))
        }
    };
    state.unfinished = Some(unfinished.clone());
    run_store.set_state(state).await?;
    activity_log.append(entry.as_slice()).await?;
    Ok(unfinished)
}

async fn execute(
    plan: &RunPlan,
    host: &dyn Host,
    run_store: &RunStore,
    state: &StoredState,
    unfinished: &UnfinishedRun,
    records: &watch::Sender<RunRecords>,
) -> Result<Run> {
    let number = unfinished.number;
    let run = Run {
        number,
        request: unfinished.request.clone(),
        edition: plan.edition.clone(),
        phase: ActionPhase::Running,
        message: format!("Run {number} is in progress."),
        started_at: status_time(unfinished.start),
        finished_at: None,
        steps_done: String::new(),
        steps: Vec::new(),
    };
    let progress = Progress::new(records, &plan.program, run);
    let _ = std::fs::remove_dir_all(host.scratch());
    std::fs::create_dir_all(host.scratch()).map_err(scratch_failed)?;
    let interpreter = Interpreter::new(plan, host, run_store, &progress, &state.identity, number);
    let outcome = if unfinished.interruptions < MAX_INTERRUPTIONS {
        Some(interpreter.run_program(initial_scope(plan, unfinished, state.last_success)).await)
    } else {
        None
    };
    let _ = std::fs::remove_dir_all(host.scratch());
    let (phase, how) = match outcome {
        Some(Ok(())) => (ActionPhase::Succeeded, "succeeded.".to_owned()),
        Some(Err(Halt::Stopped(step))) => (ActionPhase::Succeeded, format!("was stopped by step {step}.")),
        Some(Err(Halt::Failed(step, error))) => (ActionPhase::Failed, format!("failed at step {step}: {error}")),
        Some(Err(Halt::Interrupted(error))) => return Err(error),
        None => (
            ActionPhase::Failed,
            format!(
                "failed because it was interrupted {MAX_INTERRUPTIONS} times. Check whether a step runs out of memory."
            ),
        ),
    };
    let run = progress.close().ok_or_else(|| Error::internal("a run has no status"))?;
    // `Problem` shortens the message to a length that fits in a status.
    let message = Problem::transient("", format!("Run {number} {how}")).message;
    Ok(Run { phase, message, finished_at: Some(status_time(Utc::now())), ..run })
}

/// Moves the finished run into the history.
async fn finish(
    run_store: &RunStore,
    mut state: StoredState,
    run: Run,
    start: DateTime<Utc>,
    activity_log: &mut ActivityLog,
) -> Result<()> {
    run_store.check_ownership().await?;
    let summary = Run { steps: Vec::new(), ..run.clone() };
    if run.request.trigger == Trigger::RiverAction {
        run_store.set_action_run(&summary).await?;
    }
    let record = &mut state.record;
    if run.phase == ActionPhase::Succeeded {
        record.runs_succeeded += 1;
        record.last_success_at = run.finished_at.clone();
        state.last_success = Some(start);
    } else {
        record.runs_failed += 1;
    }
    let entry = run.activity();
    let oldest = run.number + 1 - HISTORY_LENGTH as i64;
    record.history.insert(0, summary);
    record.history.truncate(HISTORY_LENGTH);
    record.run = Some(run);
    state.unfinished = None;
    run_store.set_state(&state).await?;
    // The run is already stored as finished, so a failure here is only logged.
    if let Err(error) = activity_log.append(&[entry]).await.and(run_store.prune(oldest).await) {
        tracing::warn!("{error}");
    }
    Ok(())
}

fn initial_scope(plan: &RunPlan, run: &UnfinishedRun, last_success: Option<DateTime<Utc>>) -> Scope {
    let timestamp =
        |time: DateTime<Utc>| Variable::Temporal(ColumnKind::TimestampTz, time.format("%F %T%.6f+00").to_string());
    let fields =
        [timestamp(run.start), timestamp(last_success.unwrap_or_default()), Variable::Number(run.number.to_string())];
    let mut scope = Scope::default();
    scope.set(RUN_VARIABLE, Variable::Row(RUN_FIELDS.map(String::from).into_iter().zip(fields).collect()));
    for (name, value) in &plan.program.variables {
        scope.set(name, value.into());
    }
    scope
}

fn status_time(time: DateTime<Utc>) -> Time {
    Time(Timestamp::from_second(time.timestamp()).unwrap_or_default())
}
