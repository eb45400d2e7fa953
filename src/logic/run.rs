//! How a run begins, is taken up again, and ends.

use std::time::Duration;

use chrono::{DateTime, SubsecRound, Utc};
use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use tokio::sync::watch;

use super::{
    Host, Journal, Plan,
    journal::{State, Unfinished},
    scratch_failed,
    tree::Tree,
    variable::{Scope, Variable},
    walk::{Halt, Walk},
};
use crate::{
    api::{
        Problem, elapsed,
        logic::{RUN, RUN_FIELDS, Record, Request, Run, Trigger},
    },
    model::{ActionPhase, Activity, ColumnKind, Error, Result, Severity},
    zone::ActivityLog,
};

const HISTORY: usize = 10;
/// A step that kills its process each time must not be tried for ever.
const MOST_CUTS: u32 = 10;

/// Returns the run that answers the request, which runs only if it has not yet. A run that was cut off is finished
/// first. After an error a run is still unfinished: a step that fails is no error here.
pub async fn answer(plan: &Plan, host: &dyn Host, request: &Request, records: &watch::Sender<Record>) -> Result<Run> {
    let journal = Journal::new(plan.store.clone());
    // A River tells the time of a load in whole seconds, so another load in the same second begins no run of its own.
    if request.trigger == Trigger::RiverLoad {
        tokio::time::sleep(Duration::from_secs(1).saturating_sub(elapsed(&request.time))).await;
    }
    loop {
        let mut state = journal.state().await?;
        records.send_replace(state.record.clone());
        let earlier = match state.record.history.iter().find(|run| run.request.id == request.id) {
            None if request.trigger == Trigger::RiverAction => journal.answer(&request.id).await?,
            recent => recent.cloned(),
        };
        if let Some(run) = earlier.filter(|_| state.unfinished.is_none()) {
            records.send_modify(|record| record.answer = Some(run.clone()));
            return Ok(run);
        }
        let mut log = ActivityLog::resume(plan.store.clone()).await?;
        let unfinished = begin(plan, &journal, &mut state, request, &mut log).await?;
        let run = carry_out(plan, host, &journal, &state, &unfinished, records).await?;
        end(&journal, state, run, unfinished.start, &mut log).await?;
    }
}

async fn begin(
    plan: &Plan,
    journal: &Journal,
    state: &mut State,
    request: &Request,
    log: &mut ActivityLog,
) -> Result<Unfinished> {
    let (last, owner) = (state.record.history.first(), journal.owner().to_owned());
    let (unfinished, entry) = match state.unfinished.take() {
        Some(run) => {
            let message = format!("Run {} was cut off, and goes on after its finished steps.", run.number);
            tracing::info!("{message}");
            let entry = Activity::new(Severity::High, "RunResumed", message);
            (Unfinished { owner, cut_off: run.cut_off + 1, ..run }, Some(entry))
        }
        None => {
            // What an earlier run failed to remove must not pass for this one's.
            journal.tidy(state.record.history.last().map_or(i64::MAX, |oldest| oldest.number)).await?;
            let number = last.map_or(1, |last| last.number + 1);
            tracing::info!("Run {number} begins.");
            let entry = match last {
                None => Some(Activity::new(Severity::High, "Created", "The first run begins.")),
                Some(last) => (last.edition != plan.edition).then(|| {
                    let message = format!("Run {number} has another target, or other variables or steps.");
                    Activity::new(Severity::Medium, "SpecChanged", message)
                }),
            };
            let start = Utc::now().trunc_subsecs(6);
            let run = Unfinished { number, request: request.clone(), start, owner, cut_off: 0 };
            (run, entry.map(|entry| entry.by(&plan.author)))
        }
    };
    state.unfinished = Some(unfinished.clone());
    journal.set_state(state).await?;
    log.append(entry.as_slice()).await?;
    Ok(unfinished)
}

async fn carry_out(
    plan: &Plan,
    host: &dyn Host,
    journal: &Journal,
    state: &State,
    unfinished: &Unfinished,
    records: &watch::Sender<Record>,
) -> Result<Run> {
    let number = unfinished.number;
    let run = Run {
        number,
        request: unfinished.request.clone(),
        edition: plan.edition.clone(),
        phase: ActionPhase::Running,
        message: format!("Run {number} is under way."),
        started_at: time(unfinished.start),
        finished_at: None,
        steps_done: String::new(),
        steps: Vec::new(),
    };
    let tree = Tree::new(records, &plan.program, run);
    let _ = std::fs::remove_dir_all(host.scratch());
    std::fs::create_dir_all(host.scratch()).map_err(scratch_failed)?;
    let walk = Walk::new(plan, host, journal, &tree, &state.identity, number);
    let outcome = if unfinished.cut_off < MOST_CUTS {
        Some(walk.all(first_scope(plan, unfinished, state.last_success)).await)
    } else {
        None
    };
    let _ = std::fs::remove_dir_all(host.scratch());
    let (phase, how) = match outcome {
        Some(Ok(())) => (ActionPhase::Succeeded, "succeeded.".to_owned()),
        Some(Err(Halt::Stopped(step))) => (ActionPhase::Succeeded, format!("was stopped by step {step}.")),
        Some(Err(Halt::Failed(step, error))) => (ActionPhase::Failed, format!("failed at step {step}: {error}")),
        Some(Err(Halt::CutOff(error))) => return Err(error),
        None => (ActionPhase::Failed, format!("was cut off {MOST_CUTS} times. See whether a step needs more memory.")),
    };
    let run = tree.close().ok_or_else(|| Error::internal("a run has no status"))?;
    let message = Problem::passing("", format!("Run {number} {how}")).message;
    Ok(Run { phase, message, finished_at: Some(time(Utc::now())), ..run })
}

async fn end(journal: &Journal, mut state: State, run: Run, start: DateTime<Utc>, log: &mut ActivityLog) -> Result<()> {
    journal.expect_ownership().await?;
    let summary = Run { steps: Vec::new(), ..run.clone() };
    if run.request.trigger == Trigger::RiverAction {
        journal.set_answer(&summary).await?;
    }
    let record = &mut state.record;
    if run.phase == ActionPhase::Succeeded {
        (record.runs_succeeded, record.last_success_at) = (record.runs_succeeded + 1, run.finished_at.clone());
        state.last_success = Some(start);
    } else {
        record.runs_failed += 1;
    }
    let (entry, oldest) = (run.activity(), run.number + 1 - HISTORY as i64);
    record.history.insert(0, summary);
    record.history.truncate(HISTORY);
    (record.run, state.unfinished) = (Some(run), None);
    journal.set_state(&state).await?;
    // The run has ended whatever becomes of these.
    if let Err(error) = log.append(&[entry]).await.and(journal.tidy(oldest).await) {
        tracing::warn!("{error}");
    }
    Ok(())
}

fn first_scope(plan: &Plan, run: &Unfinished, last_success: Option<DateTime<Utc>>) -> Scope {
    let moment =
        |time: DateTime<Utc>| Variable::Moment(ColumnKind::TimestampTz, time.format("%F %T%.6f+00").to_string());
    let fields =
        [moment(run.start), moment(last_success.unwrap_or_default()), Variable::Number(run.number.to_string())];
    let mut scope = Scope::default();
    scope.set(RUN, Variable::Row(RUN_FIELDS.map(String::from).into_iter().zip(fields).collect()));
    plan.program.variables.iter().for_each(|(name, value)| scope.set(name, value.into()));
    scope
}

fn time(time: DateTime<Utc>) -> Time {
    Time(Timestamp::from_second(time.timestamp()).unwrap_or_default())
}
