//! Queues a worker's actions and runs them in order.
//!
//! An action is recorded in the File Zone when it begins and when it ends. After a crash, one that had begun runs again
//! on the tables that were recorded for it, and one that had ended only reports its recorded outcome.

use std::{convert::Infallible, sync::Arc, time::Duration};

use chrono::{SubsecRound, Utc};
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;

use super::{
    Engine,
    actions::{ActionOutcome, ActionPermit},
    catch_up::check_not_suspended,
};
use crate::{
    capture::Capture,
    load::ControlGuard,
    model::{
        Action, ActionPhase, ActionProgress, Activity, Error, ErrorClass, Operation, Result, Severity, backoff,
        testing::crash_point,
    },
    zone::ActionRecord,
};

const MAX_BACKOFF: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub struct ActionQueue {
    items: watch::Sender<Vec<Arc<QueuedAction>>>,
    /// Actions take effect in the order in which they arrived, and then wait for their loads concurrently.
    order_lock: Arc<Mutex<()>>,
}

/// What an action does when the River is suspended or has an error that is not the action's own.
#[derive(Clone, Copy, PartialEq)]
pub enum RetryPolicy {
    /// It waits and tries again until it has succeeded or failed on its own account.
    UntilEnded,
    /// It fails, because a command is waiting for the outcome.
    Never,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    /// A RiverAction in the cluster or in the manifests.
    Declared,
    /// A command that waits for the outcome.
    Command,
}

struct QueuedAction {
    action: Action,
    origin: Origin,
    progress: watch::Sender<ActionProgress>,
    withdrawn: CancellationToken,
}

impl QueuedAction {
    fn new(action: Action, origin: Origin) -> Arc<Self> {
        let progress =
            watch::Sender::new(ActionProgress { message: "Waiting to start.".into(), ..ActionProgress::default() });
        Arc::new(Self { action, origin, progress, withdrawn: CancellationToken::new() })
    }

    fn is(&self, action: &Action) -> bool {
        (&self.action.name, &self.action.digest) == (&action.name, &action.digest)
    }

    fn has_ended(&self) -> bool {
        self.progress.borrow().phase.has_ended()
    }
}

impl ActionQueue {
    /// Replaces the set of declared actions. One that is missing from `actions` is cancelled, and is not undone.
    pub fn declare(&self, actions: Vec<Action>) {
        self.items.send_if_modified(|items| {
            let is_withdrawn = |item: &mut Arc<QueuedAction>| {
                item.origin == Origin::Declared && !actions.iter().any(|action| item.is(action))
            };
            for item in items.extract_if(.., is_withdrawn) {
                item.withdrawn.cancel();
            }
            let known = items.len();
            for action in actions {
                if !items.iter().any(|item| item.is(&action)) {
                    items.push(QueuedAction::new(action, Origin::Declared));
                }
            }
            items.len() > known
        });
    }

    /// Queues a command's action and waits until it has ended. The action continues if the caller stops waiting.
    pub async fn perform(&self, action: Action) -> ActionProgress {
        let item = QueuedAction::new(action, Origin::Command);
        self.items.send_modify(|items| {
            items.retain(|item| item.origin == Origin::Declared || !item.has_ended());
            items.push(item.clone());
        });
        item.progress.subscribe().wait_for(|progress| progress.phase.has_ended()).await.ok();
        item.progress.borrow().clone()
    }

    pub fn progress(&self, action: &Action) -> Option<ActionProgress> {
        self.items.borrow().iter().find(|item| item.is(action)).map(|item| item.progress.borrow().clone())
    }

    /// Whether a restore or a change of position has yet to end.
    pub(super) fn needs_history(&self) -> bool {
        self.items.borrow().iter().any(|item| {
            let operation = &item.action.operation;
            matches!(operation, Ok(Operation::Restore { .. } | Operation::ChangePosition(_))) && !item.has_ended()
        })
    }

    /// Waits until every queued action has ended, and returns the name and the outcome of each.
    pub(super) async fn finish(&self) -> Vec<(String, ActionProgress)> {
        let items = self.items.borrow().clone();
        let mut outcomes = Vec::new();
        for item in items {
            let mut progress = item.progress.subscribe();
            let ended = progress.wait_for(|progress| progress.phase.has_ended());
            if let Some(Ok(ended)) = item.withdrawn.run_until_cancelled(ended).await {
                outcomes.push((item.action.name.clone(), ended.clone()));
            }
        }
        outcomes
    }
}

impl Engine {
    /// Returns a future that runs each action as it is queued. `retry` applies to declared actions only.
    ///
    /// A change of position that is already queued pauses the loader before this function returns. Otherwise the loader
    /// could load the changes that the action is meant to skip.
    pub(super) fn run_actions<'a>(
        &'a self,
        capture: &'a Capture,
        retry: RetryPolicy,
    ) -> impl Future<Output = Infallible> + 'a {
        let start = move |item: Arc<QueuedAction>| {
            let changes_position = matches!(item.action.operation, Ok(Operation::ChangePosition(_)));
            let loader_pause = changes_position.then(|| self.loader_control.pause());
            let retry = if item.origin == Origin::Declared { retry } else { RetryPolicy::Never };
            async move {
                let work = self.run_action(capture, &item, loader_pause, retry);
                item.withdrawn.run_until_cancelled(Box::pin(work)).await;
            }
        };
        let mut items = self.actions.items.subscribe();
        let mut running = Vec::new();
        let mut tasks = FuturesUnordered::new();
        tasks.extend(admit_new(&items.borrow_and_update(), &mut running).into_iter().map(start));
        async move {
            loop {
                tokio::select! {
                    _ = items.changed() => {
                        tasks.extend(admit_new(&items.borrow_and_update(), &mut running).into_iter().map(start));
                    }
                    Some(()) = tasks.next() => {}
                }
            }
        }
    }

    async fn run_action(
        &self,
        capture: &Capture,
        item: &QueuedAction,
        mut loader_pause: Option<ControlGuard>,
        retry: RetryPolicy,
    ) {
        for failures in 1.. {
            let order_lock = self.actions.order_lock.clone().lock_owned().await;
            let permit = ActionPermit { _order_lock: order_lock, loader_pause: loader_pause.take() };
            match self.attempt(capture, item, permit, retry).await {
                Ok(progress) => {
                    item.progress.send_replace(progress);
                    return;
                }
                Err(error) if retry == RetryPolicy::UntilEnded => {
                    item.progress.send_modify(|progress| progress.message = error.to_string());
                }
                // The action itself is not at fault, so the zone does not record it as ended and it can run again.
                Err(error) => {
                    let progress = item.progress.borrow().clone();
                    item.progress.send_replace(ended(progress, ActionOutcome::failure(error.to_string())));
                    return;
                }
            }
            tokio::time::sleep(backoff(failures, MAX_BACKOFF)).await;
        }
    }

    /// An action that fails on its own account returns `Ok`. An `Err` is the River's, and the action may be retried.
    async fn attempt(
        &self,
        capture: &Capture,
        item: &QueuedAction,
        permit: ActionPermit,
        retry: RetryPolicy,
    ) -> Result<ActionProgress> {
        let action = &item.action;
        let refuse = |message| Ok(ended(ActionProgress::default(), ActionOutcome::failure(message)));
        let (operation, earlier) = match (&action.operation, capture.zone.action(&action.name).await?) {
            (Err(why), _) => return refuse(format!("{why}. Create a corrected action with a new name.")),
            (_, Some(earlier)) if earlier.digest != action.digest => {
                return refuse(format!("The name {} was used for another action. Choose a new name.", action.name));
            }
            (_, Some(earlier)) if earlier.progress.phase.has_ended() => return Ok(earlier.progress),
            (Ok(operation), earlier) => (operation, earlier),
        };
        if retry == RetryPolicy::UntilEnded
            && let Err(suspended) = check_not_suspended(&capture.plan())
        {
            item.progress.send_modify(|progress| progress.message = suspended.to_string());
            capture.plans.clone().wait_for(|plan| !plan.suspend).await.ok();
        }
        self.capture_all(capture).await?;

        let mut record = match earlier {
            Some(begun) => begun,
            None => self.begin(capture, action, operation).await?,
        };
        crash_point("action.begun");
        item.progress.send_replace(record.progress.clone());
        let outcome = match self.execute(capture, action, operation, &record.tables, permit).await {
            Err(error) if self.is_retryable(capture, &error) => return Err(error),
            outcome => outcome.unwrap_or_else(|error| ActionOutcome::failure(error.to_string())),
        };
        crash_point("action.done");
        record.progress = ended(record.progress, outcome);
        capture.zone.record_action(&record).await?;
        let ActionProgress { phase, message, .. } = &record.progress;
        let severity = if *phase == ActionPhase::Failed { Severity::Critical } else { Severity::Low };
        self.log_action(
            action,
            Activity::new(severity, operation.name(), format!("{} {phase:?}: {message}", action.name)),
        );
        Ok(record.progress)
    }

    /// An error that stops the whole River will be fixed eventually, and the action can then continue.
    fn is_retryable(&self, capture: &Capture, error: &Error) -> bool {
        let stops_a_stage = self.state.status.read().is_stopping_a_stage(error);
        error.class() == ErrorClass::Transient || stops_a_stage || capture.plan().suspend
    }

    async fn begin(&self, capture: &Capture, action: &Action, operation: &Operation) -> Result<ActionRecord> {
        let message = format!("{} began: {operation}.", action.name);
        let started = Some(Utc::now().trunc_subsecs(3));
        let progress = ActionProgress {
            phase: ActionPhase::Running,
            started,
            message: message.clone(),
            ..ActionProgress::default()
        };
        let tables = self.affected_tables(capture, action, operation);
        let record = ActionRecord { name: action.name.clone(), digest: action.digest.clone(), progress, tables };
        capture.zone.record_action(&record).await?;
        let is_routine = matches!(operation, Operation::RunNow | Operation::Verify { repair: false });
        let severity = if is_routine { Severity::Low } else { Severity::Medium };
        self.log_action(action, Activity::new(severity, operation.name(), message));
        Ok(record)
    }

    /// Records one entry for each of the action's tables, and announces only the first.
    fn log_action(&self, action: &Action, entry: Activity) {
        let entry = entry.by(&action.author);
        let mut entries = action.tables.iter().map(|table| entry.clone().on(table));
        self.state.status.activity.announce(entries.next().unwrap_or_else(|| entry.clone()));
        for entry in entries {
            self.state.status.activity.record(entry);
        }
    }
}

/// Returns the queued items that have not been started, and adds them to `running`.
fn admit_new(queued: &[Arc<QueuedAction>], running: &mut Vec<Arc<QueuedAction>>) -> Vec<Arc<QueuedAction>> {
    running.retain(|item| !item.has_ended() && !item.withdrawn.is_cancelled());
    let is_new = |item: &&Arc<QueuedAction>| !item.has_ended() && !running.iter().any(|other| Arc::ptr_eq(other, item));
    let new: Vec<_> = queued.iter().filter(is_new).cloned().collect();
    running.extend(new.iter().cloned());
    new
}

fn ended(progress: ActionProgress, ActionOutcome { succeeded, message, details }: ActionOutcome) -> ActionProgress {
    let phase = if succeeded { ActionPhase::Succeeded } else { ActionPhase::Failed };
    ActionProgress { phase, message, details, finished: Some(Utc::now()), ..progress }
}
