//! The actions that a worker knows of, each seen through once.

use std::{convert::Infallible, sync::Arc, time::Duration};

use chrono::{SubsecRound, Utc};
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;

use super::{
    Engine,
    actions::{Done, Turn},
    catch_up::check_awake,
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

#[derive(Clone, Default)]
pub struct ActionQueue {
    items: watch::Sender<Vec<Arc<Item>>>,
    /// Actions take effect in the order in which they came, and then wait for their loads side by side.
    turn: Arc<Mutex<()>>,
}

struct Item {
    action: Action,
    /// It is an object or a document, and nobody is waiting at a terminal.
    declared: bool,
    progress: watch::Sender<ActionProgress>,
    withdrawn: CancellationToken,
}

impl Item {
    fn new(action: Action, declared: bool) -> Arc<Self> {
        let progress =
            watch::Sender::new(ActionProgress { message: "Waiting for its turn.".into(), ..ActionProgress::default() });
        Arc::new(Self { action, declared, progress, withdrawn: CancellationToken::new() })
    }

    fn is(&self, action: &Action) -> bool {
        (&self.action.name, &self.action.digest) == (&action.name, &action.digest)
    }

    fn has_ended(&self) -> bool {
        self.progress.borrow().phase.has_ended()
    }
}

impl ActionQueue {
    /// An action that is no longer among them stops where it is.
    pub fn declare(&self, actions: Vec<Action>) {
        self.items.send_if_modified(|items| {
            let is_gone = |item: &mut Arc<Item>| item.declared && !actions.iter().any(|action| item.is(action));
            items.extract_if(.., is_gone).for_each(|item| item.withdrawn.cancel());
            let known = items.len();
            for action in actions {
                items.extend((!items.iter().any(|item| item.is(&action))).then(|| Item::new(action, true)));
            }
            items.len() > known
        });
    }

    /// For a command. The action goes on if the caller goes away.
    pub async fn perform(&self, action: Action) -> ActionProgress {
        let item = Item::new(action, false);
        self.items.send_modify(|items| {
            items.retain(|item| item.declared || !item.has_ended());
            items.push(item.clone());
        });
        item.progress.subscribe().wait_for(|progress| progress.phase.has_ended()).await.ok();
        item.progress.borrow().clone()
    }

    pub fn progress(&self, action: &Action) -> Option<ActionProgress> {
        self.items.borrow().iter().find(|item| item.is(action)).map(|item| item.progress.borrow().clone())
    }

    /// Each action's name and outcome, once all have ended.
    pub(super) async fn finish(&self) -> Vec<(String, ActionProgress)> {
        let (items, mut outcomes) = (self.items.borrow().clone(), Vec::new());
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
    /// With `patient`, a declared action outlasts passing faults and a suspension.
    ///
    /// A change of position stops the loader before this returns, or that would load what is to be passed over.
    pub(super) fn attend<'a>(&'a self, capture: &'a Capture, patient: bool) -> impl Future<Output = Infallible> + 'a {
        let (mut items, mut taken) = (self.actions.items.subscribe(), Vec::<Arc<Item>>::new());
        let mut take_up = move |items: &[Arc<Item>]| {
            taken.retain(|item| !item.has_ended() && !item.withdrawn.is_cancelled());
            let is_new = |item: &&Arc<Item>| !item.has_ended() && !taken.iter().any(|old| Arc::ptr_eq(old, item));
            let new: Vec<_> = items.iter().filter(is_new).cloned().collect();
            taken.extend(new.iter().cloned());
            let begin = |item: Arc<Item>| {
                let rest = matches!(item.action.operation, Ok(Operation::ChangePosition(_)))
                    .then(|| self.loader_control.pause());
                async move {
                    let work = self.see_through(capture, &item, rest, patient && item.declared);
                    item.withdrawn.run_until_cancelled(Box::pin(work)).await;
                }
            };
            new.into_iter().map(begin).collect::<Vec<_>>()
        };
        let mut tasks = FuturesUnordered::from_iter(take_up(&items.borrow_and_update()));
        async move {
            loop {
                tokio::select! {
                    _ = items.changed() => tasks.extend(take_up(&items.borrow_and_update())),
                    Some(()) = tasks.next() => {}
                }
            }
        }
    }

    async fn see_through(&self, capture: &Capture, item: &Item, mut rest: Option<ControlGuard>, patient: bool) {
        for failures in 1.. {
            let turn = Turn { _order: self.actions.turn.clone().lock_owned().await, rest: rest.take() };
            match self.attempt(capture, item, turn, patient).await {
                Ok(progress) => return drop(item.progress.send_replace(progress)),
                Err(error) if patient => item.progress.send_modify(|progress| progress.message = error.to_string()),
                // It has not had its chance, so the zone does not record an end.
                Err(error) => {
                    let progress = item.progress.borrow().clone();
                    return drop(item.progress.send_replace(ended(progress, Done::failed(error.to_string()))));
                }
            }
            tokio::time::sleep(backoff(failures, Duration::from_secs(10))).await;
        }
    }

    /// An error is the River's and not the action's, which may be tried again.
    async fn attempt(&self, capture: &Capture, item: &Item, turn: Turn, patient: bool) -> Result<ActionProgress> {
        let action = &item.action;
        let refuse = |message| Ok(ended(ActionProgress::default(), Done::failed(message)));
        let (deed, earlier) = match (&action.operation, capture.zone.action(&action.name).await?) {
            (Err(why), _) => return refuse(format!("{why}. Make another action, with a new name.")),
            (_, Some(earlier)) if earlier.digest != action.digest => {
                return refuse(format!("The name {} was used for another action. Choose a new name.", action.name));
            }
            (_, Some(earlier)) if earlier.progress.phase.has_ended() => return Ok(earlier.progress),
            (Ok(deed), earlier) => (deed, earlier),
        };
        if let (true, Err(suspended)) = (patient, check_awake(&capture.plan())) {
            item.progress.send_modify(|progress| progress.message = suspended.to_string());
            capture.plans.clone().wait_for(|plan| !plan.suspend).await.ok();
        }
        self.capture_all(capture).await?;

        let mut record = match earlier {
            Some(begun) => begun,
            None => self.begin(capture, action, deed).await?,
        };
        crash_point("action.begun");
        item.progress.send_replace(record.progress.clone());
        let done = match self.carry_out(capture, action, deed, &record.tables, turn).await {
            Err(error) if self.may_pass(capture, &error) => return Err(error),
            outcome => outcome.unwrap_or_else(|error| Done::failed(error.to_string())),
        };
        crash_point("action.done");
        record.progress = ended(record.progress, done);
        capture.zone.record_action(&record).await?;
        let ActionProgress { phase, message, .. } = &record.progress;
        let severity = if *phase == ActionPhase::Failed { Severity::Critical } else { Severity::Low };
        self.log_action(action, Activity::new(severity, deed.name(), format!("{} {phase:?}: {message}", action.name)));
        Ok(record.progress)
    }

    /// What stops the River as a whole is mended some day, and the action can then go on.
    fn may_pass(&self, capture: &Capture, error: &Error) -> bool {
        let stops_a_stage = self.state.status.read().is_stopping_a_stage(error);
        error.class() == ErrorClass::Transient || stops_a_stage || capture.plan().suspend
    }

    async fn begin(&self, capture: &Capture, action: &Action, deed: &Operation) -> Result<ActionRecord> {
        let message = format!("{} began: {deed}.", action.name);
        let (phase, started) = (ActionPhase::Running, Some(Utc::now().trunc_subsecs(3)));
        let progress = ActionProgress { phase, started, message: message.clone(), ..ActionProgress::default() };
        let tables = self.subjects(capture, action, deed);
        let record = ActionRecord { name: action.name.clone(), digest: action.digest.clone(), progress, tables };
        capture.zone.record_action(&record).await?;
        let is_routine = matches!(deed, Operation::RunNow | Operation::Verify { repair: false });
        let severity = if is_routine { Severity::Low } else { Severity::Medium };
        self.log_action(action, Activity::new(severity, deed.name(), message));
        Ok(record)
    }

    fn log_action(&self, action: &Action, entry: Activity) {
        let entry = entry.by(&action.author);
        let mut entries = action.tables.iter().map(|table| entry.clone().on(table));
        self.state.status.activity.announce(entries.next().unwrap_or_else(|| entry.clone()));
        entries.for_each(|entry| self.state.status.activity.record(entry));
    }
}

fn ended(progress: ActionProgress, Done { succeeded, message, details }: Done) -> ActionProgress {
    let phase = if succeeded { ActionPhase::Succeeded } else { ActionPhase::Failed };
    ActionProgress { phase, message, details, finished: Some(Utc::now()), ..progress }
}
