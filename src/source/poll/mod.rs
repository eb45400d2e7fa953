//! Tables that are read by queries, and when.
//!
//! Capture surveys them like all others, and each begins with a snapshot. After that a table with a cursor is polled
//! here for its changes, and one without gives way to a new generation, which is read in full.

mod cursor;
mod increment;
mod position;
mod progress;
mod reading;
pub mod sql;
mod whole;

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use chrono::DateTime;
use tokio::{task::JoinSet, time::MissedTickBehavior};

use super::Source;
use crate::{
    model::{Error, ErrorClass, Facts, Position, Reason, Result, Retries, Stage, Table, TableName, calendar::now_ms},
    postgres::Session,
    zone::{GenerationState, ZoneState},
};

const USUAL_EVERY: Duration = Duration::from_secs(60);
/// How long a request waits for the last full read to be loaded, which a paused target never does.
const ARRIVAL_MS: i64 = 3000;
const LOOK_EVERY: Duration = Duration::from_millis(200);

struct Poller<'a> {
    source: &'a Source,
    running: JoinSet<Ended>,
    busy: HashSet<TableName>,
    /// The one that has waited longest comes last.
    queue: Vec<Arc<Table>>,
    /// When each table's last poll began.
    began_ms: HashMap<TableName, i64>,
    retries: Retries,
    idle: Vec<Session>,
    /// Someone is comparing tables, so none is replaced unasked.
    steady: bool,
}

struct Ended {
    log: GenerationState,
    /// The request that it was to answer.
    asked: Position,
    session: Result<Session>,
}

impl Source {
    pub async fn polls(&self) -> Result<()> {
        let mut plans = self.plans.clone();
        self.board.recover(Stage::Poll);
        drop(plans.wait_for(|plan| plan.may_poll()).await.map_err(Error::internal)?);
        // A poll that was thought lost may have moved its cursor.
        self.zone.resolve_pending_commits().await?;
        let mut poller = Poller {
            source: self,
            running: JoinSet::new(),
            busy: HashSet::new(),
            queue: Vec::new(),
            began_ms: HashMap::new(),
            retries: Retries::new(Duration::from_secs(60)),
            idle: Vec::new(),
            steady: false,
        };
        let (mut looks, mut requests) = (tokio::time::interval(LOOK_EVERY), self.board.requests().subscribe());
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(ended) = poller.running.join_next() => poller.conclude(ended.map_err(Error::internal)?)?,
                _ = requests.changed() => poller.look(),
                _ = looks.tick() => poller.look(),
            }
            requests.mark_unchanged();
            poller.start_queued();
        }
    }
}

impl Poller<'_> {
    /// Queues the tables with a cursor that are due, and asks for a new generation of the others.
    fn look(&mut self) {
        let source = self.source;
        source.warn_of_full_loads();
        self.forget_troubles();
        let asked = source.board.requests().borrow().polls.clone();
        self.steady = Arc::strong_count(&source.board.requests().borrow().steady) > 1;
        let (full, mut queue): (Vec<_>, Vec<_>) = {
            let (capturing, state, facts) = (source.is_capturing(), source.zone.state(), source.board.facts());
            let is_due = |log: &&GenerationState| {
                let name = &log.table().name;
                log.is_polled() && !self.busy.contains(name) && self.is_due(log, &facts, asked.get(name).copied())
            };
            let due = state.tables.values().filter(|_| capturing).filter(is_due);
            due.map(|log| log.table().clone()).partition(|table| table.is_read_in_full())
        };
        full.iter().for_each(|table| source.board.reload(&table.name, table.generation, "it is due"));
        queue.sort_by_cached_key(|table| Reverse(self.began_ms.get(&table.name).copied()));
        self.queue = queue;
    }

    fn start_queued(&mut self) {
        while self.running.len() < self.source.plan().snapshot_parallelism.max(1)
            && let Some(table) = self.queue.pop()
        {
            let Ok(log) = self.source.wanted(&table, GenerationState::clone) else { continue };
            let asked = self.source.board.requests().borrow().polls.get(&table.name).copied().unwrap_or_default();
            self.busy.insert(table.name.clone());
            self.began_ms.insert(table.name.clone(), now_ms());
            let (source, idle) = (self.source.clone(), self.idle.pop());
            self.running.spawn(async move { Ended { session: poll(&source, idle, &log).await, log, asked } });
        }
    }

    fn is_due(&self, log: &GenerationState, facts: &Facts, asked: Option<Position>) -> bool {
        let (table, name) = (log.table(), &log.table().name);
        let trouble = |stage| facts.troubles.get(&(name.clone(), stage));
        let is_asked = asked.is_some_and(|asked| !facts.has_polled(name, asked));
        if log.snapshot_done().is_none() {
            return false;
        }
        if table.is_read_in_full() {
            // One that is still on its way is left to arrive.
            let arrived = facts.loaded.get(name).is_some_and(|loaded| loaded.generation == table.generation);
            let is_over = arrived || trouble(Stage::Load).is_some();
            return match is_asked {
                true => is_over || now_ms() - log.began_ms > ARRIVAL_MS,
                false => {
                    (is_over || would_grow_stale(log, facts)) && !self.steady && self.has_rested(log, log.began_ms)
                }
            };
        }
        match trouble(Stage::Poll) {
            // Whoever asks may have mended it.
            Some(error) => self.retries.is_due(name) || is_asked && error.class() == ErrorClass::NeedsFix,
            None => is_asked || self.has_rested(log, self.began_ms.get(name).copied().unwrap_or(log.began_ms)),
        }
    }

    /// Whether it is time for the next read, after one that began at `last_ms`.
    fn has_rested(&self, log: &GenerationState, last_ms: i64) -> bool {
        match (log.tracked.options.every, &self.source.plans.borrow().schedule) {
            (None, Some(schedule)) => DateTime::from_timestamp_millis(last_ms)
                .and_then(|last| schedule.next_after(last))
                .is_some_and(|tick| tick.timestamp_millis() <= now_ms()),
            (every, _) => now_ms() - last_ms >= every.unwrap_or(USUAL_EVERY).as_millis() as i64,
        }
    }

    fn conclude(&mut self, Ended { log, asked, session }: Ended) -> Result<()> {
        let (source, table) = (self.source, log.table());
        self.busy.remove(&table.name);
        let error = match session {
            Ok(session) => {
                self.idle.extend((!session.has_read_large_row()).then_some(session));
                self.retries.succeed(&table.name);
                None
            }
            // After these, nobody knows whether the batch was written.
            Err(error) if stops_the_stage(&error) => return Err(error),
            Err(error) => {
                self.retries.fail(&table.name);
                Some(error)
            }
        };
        let gives_up = error.as_ref().is_some_and(|error| error.class() == ErrorClass::NeedsFix);
        source.board.trouble(&table.name, Stage::Poll, error);
        if gives_up {
            source.note_poll(table, asked);
        }
        Ok(())
    }

    /// Those of tables that are no longer polled by a cursor, or that begin anew.
    fn forget_troubles(&self) {
        let is_polled = |state: &ZoneState, name| {
            state
                .tables
                .get(name)
                .is_some_and(|log| log.is_polled() && log.cursor.is_some() && log.snapshot_done().is_some())
        };
        let board = &self.source.board;
        let troubled: Vec<_> = board.facts().troubles.keys().filter(|key| key.1 == Stage::Poll).cloned().collect();
        for (name, stage) in &troubled {
            if !is_polled(&self.source.zone.state(), name) {
                board.trouble(name, *stage, None);
            }
        }
    }
}

/// A full read that waits aside for the schedule gives way, as long as another has the time to be ready by then.
fn would_grow_stale(log: &GenerationState, facts: &Facts) -> bool {
    let table = log.table();
    let is_aside = facts.built.get(&table.name).is_some_and(|(generation, _)| *generation == table.generation);
    is_aside && facts.next_load_ms.is_some_and(|tick| tick - now_ms() > now_ms() - log.began_ms)
}

fn stops_the_stage(error: &Error) -> bool {
    use Reason::*;
    matches!(error.reason, Fenced | Unreachable | ZoneUnavailable | ZoneRefused)
}

/// A session that failed is dropped, and its transaction with it.
async fn poll(source: &Source, idle: Option<Session>, log: &GenerationState) -> Result<Session> {
    let session = match idle {
        Some(idle) if reading::answers(&idle).await => idle,
        _ => source.connect().await?,
    };
    match source.poll_once(&session, log).await {
        Ok(()) => Ok(session),
        Err(error) => Err(reading::own_fault(source, &session, log.table(), error).await),
    }
}
