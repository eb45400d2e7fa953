//! Where the stages of one worker tell each other, and the status, how things stand. It lives in memory only.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use tokio::sync::{broadcast, watch};

use super::{
    Activity, BatchId, CompletedPoll, Error, ErrorClass, Generation, Notice, Position, RecentPolls, Severity, Table,
    TableName, calendar::now_ms,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stage {
    Zone,
    Capture,
    Snapshot,
    Poll,
    Load,
    Monitor,
    /// Keeps the publication from breaking the application's writes.
    PublicationGuard,
    Housekeeping,
}

impl Stage {
    /// Whether the River still captures and loads while this stage fails.
    pub fn is_auxiliary(self) -> bool {
        matches!(self, Self::Monitor | Self::PublicationGuard | Self::Housekeeping)
    }
}

#[derive(Default)]
pub struct Facts {
    /// What stops a stage, and how many times in a row it has.
    pub errors: BTreeMap<Stage, (Error, u32)>,
    pub warnings: BTreeMap<Stage, Error>,
    /// What stops one table in one stage.
    pub troubles: BTreeMap<(TableName, Stage), Error>,
    /// Since when each of those tables has been stopped.
    pub troubled_since_ms: HashMap<TableName, i64>,
    /// The tables that the spec leaves out.
    pub skipped: Vec<TableName>,
    /// Names the entries of `tables` that have never matched a table.
    pub unmatched: Option<Error>,
    /// Something to know about a table that works.
    pub notes: HashMap<TableName, String>,
    /// The File Zone holds all that the catalog showed at this position.
    pub surveyed: Option<Position>,
    pub source: Option<Position>,
    pub confirmed: Option<Position>,
    pub retained_wal_bytes: Option<u64>,
    /// `synchronous_standby_names` has a `*`, which any replication connection matches.
    pub takes_any_standby: bool,
    /// The time of the oldest commit that was received and is not yet in the File Zone.
    pub uncaptured_since_ms: Option<i64>,
    /// The slot was dropped to keep the WAL budget, so its loss needs no person.
    pub slot_given_up: bool,
    /// The last batch that the loader has been through.
    pub loaded_batch: Option<BatchId>,
    /// If not, `loaded` says nothing yet.
    pub target_was_read: bool,
    pub loaded: HashMap<TableName, LoadedTable>,
    /// How far the target holds each unfinished snapshot.
    pub built: HashMap<TableName, (Generation, BatchId)>,

    pub polls: HashMap<TableName, RecentPolls>,
    /// The stages that have stopped because the River is suspended.
    pub halted: BTreeSet<Stage>,
    pub last_load_ms: Option<i64>,
    pub next_load_ms: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoadedTable {
    pub generation: Generation,
    pub position: Position,
    pub batch: BatchId,
    /// As the target has recorded it, which for an idle table may be behind `batch`.
    pub checkpoint_batch: BatchId,
}

/// What the other stages ask of capture.
#[derive(Default)]
pub struct Requests {
    /// Make this position durable as soon as it is reached.
    pub reach: Position,
    pub survey: bool,
    /// Let the source forget what is durable now, even if that takes a new connection.
    pub release_wal: bool,
    /// Generations that must give way to a new one, and why.
    pub reloads: BTreeMap<TableName, (Generation, String)>,
    pub restarts: BTreeMap<TableName, Restart>,
    /// Polled tables that are to be read after this position.
    pub polls: HashMap<TableName, Position>,
    /// While a clone of this is held, tables that are read in full are read only on request.
    pub steady: Arc<()>,
}

#[derive(Clone, Copy)]
pub struct Restart {
    pub replaced: Option<Generation>,
    pub discard_history: bool,
}

/// While the File Zone cannot be written, more entries than these are only in the log.
const MOST_UNLOGGED: usize = 20_000;

#[derive(Clone)]
pub struct Board(Arc<Channels>);

struct Channels {
    facts: watch::Sender<Facts>,
    requests: watch::Sender<Requests>,
    notices: broadcast::Sender<Notice>,
    /// What is not yet in the activity log.
    unlogged: watch::Sender<Vec<Activity>>,
}

impl Default for Board {
    fn default() -> Self {
        let notices = broadcast::channel(256).0;
        Self(Arc::new(Channels {
            facts: watch::Sender::default(),
            requests: watch::Sender::default(),
            notices,
            unlogged: watch::Sender::default(),
        }))
    }
}

impl Board {
    pub fn facts(&self) -> watch::Ref<'_, Facts> {
        self.0.facts.borrow()
    }

    pub fn update(&self, change: impl FnOnce(&mut Facts)) {
        self.0.facts.send_modify(change);
    }

    pub fn requests(&self) -> &watch::Sender<Requests> {
        &self.0.requests
    }

    pub fn reach(&self, lsn: Position) {
        self.0.requests.send_modify(|requests| requests.reach = requests.reach.max(lsn));
    }

    pub fn reload(&self, table: &TableName, generation: Generation, why: impl Into<String>) {
        self.0.requests.send_modify(|requests| drop(requests.reloads.insert(table.clone(), (generation, why.into()))));
    }

    pub fn notices(&self) -> broadcast::Receiver<Notice> {
        self.0.notices.subscribe()
    }

    pub fn unlogged(&self) -> &watch::Sender<Vec<Activity>> {
        &self.0.unlogged
    }

    /// Puts it in the activity log and the process's log, and in a cluster makes an Event of it.
    pub fn tell(&self, activity: Activity) {
        let warning = matches!(activity.severity, Severity::High | Severity::Critical);
        if warning {
            tracing::warn!("{}", activity.message);
        } else {
            tracing::info!("{}", activity.message);
        }
        let notice = Notice { warning, reason: activity.action.clone(), message: activity.message.clone() };
        self.0.notices.send(notice).ok();
        self.log(activity);
    }

    /// Puts it in the activity log alone.
    pub fn log(&self, activity: Activity) {
        self.0.unlogged.send_modify(|unlogged| unlogged.extend((unlogged.len() < MOST_UNLOGGED).then_some(activity)));
    }

    pub fn announce(&self, reason: &str, table: &TableName, message: String) {
        self.tell(Activity::new(Severity::Low, reason, message).on(table));
    }

    pub fn alert(&self, reason: &str, message: String) {
        self.tell(Activity::new(Severity::High, reason, message));
    }

    pub fn fail(&self, stage: Stage, error: Error) {
        let (told, earlier) = (self.is_told(&error), self.facts().errors.get(&stage).map_or(0, |(_, count)| *count));
        if !told {
            self.tell(Activity::from(&error));
        }
        self.update(|facts| drop(facts.errors.insert(stage, (error, earlier + 1))));
    }

    fn is_told(&self, error: &Error) -> bool {
        self.facts().errors.values().any(|(known, _)| known == error)
    }

    pub fn recover(&self, stage: Stage) {
        if self.0.facts.send_if_modified(|facts| facts.errors.remove(&stage).is_some()) {
            self.log(Activity::new(Severity::Low, "Recovered", format!("{stage:?} no longer fails.")));
        }
    }

    /// Sets or clears a stage's warning. A person hears of each reason once.
    pub fn warn(&self, stage: Stage, warning: Option<Error>) {
        let known = self.facts().warnings.get(&stage).map(|known| known.reason);
        match warning {
            Some(warning) => {
                if known != Some(warning.reason) {
                    self.alert(warning.reason.as_str(), warning.to_string());
                }
                self.update(|facts| drop(facts.warnings.insert(stage, warning)));
            }
            None if known.is_some() => self.update(|facts| drop(facts.warnings.remove(&stage))),
            None => {}
        }
    }

    /// Sets or clears what stops one table.
    pub fn trouble(&self, table: &TableName, stage: Stage, error: Option<Error>) {
        let key = (table.clone(), stage);
        if self.facts().troubles.get(&key) == error.as_ref() {
            return;
        }
        match &error {
            Some(error) if error.class() == ErrorClass::NeedsFix => self.tell(Activity::from(error).on(table)),
            Some(error) => tracing::info!("{error}"),
            None => {}
        }
        self.update(|facts| {
            match error {
                Some(error) => drop(facts.troubles.insert(key, error)),
                None => drop(facts.troubles.remove(&key)),
            }
            match facts.trouble(table) {
                Some(_) => drop(facts.troubled_since_ms.entry(table.clone()).or_insert_with(now_ms)),
                None => drop(facts.troubled_since_ms.remove(table)),
            }
        });
    }
}

impl Facts {
    /// Whether the stream may confirm the slot, with no risk of being taken for a synchronous standby.
    pub fn may_confirm(&self) -> bool {
        !self.takes_any_standby && !self.errors.contains_key(&Stage::Monitor)
    }

    pub fn forget(&mut self, table: &TableName) {
        self.troubled_since_ms.remove(table);
        self.loaded.remove(table);
        self.built.remove(table);
        self.polls.remove(table);
        self.troubles.retain(|(name, stage), _| name != table || *stage == Stage::Capture);
    }

    pub fn has_polled(&self, table: &TableName, position: Position) -> bool {
        self.polls.get(table).is_some_and(|polls| polls.latest.position >= position)
    }

    /// Whether a polled table is in the target as it was read at this position or later.
    pub fn has_loaded_poll(&self, table: &Table, position: Position) -> bool {
        let (Some(polls), Some(loaded)) = (self.polls.get(&table.name), self.loaded.get(&table.name)) else {
            return false;
        };
        let is_loaded =
            |poll: &CompletedPoll| (loaded.generation, loaded.checkpoint_batch) >= (poll.generation, poll.batch);
        (table.is_read_in_full() || loaded.generation == table.generation)
            && [polls.first_since_request, polls.latest].iter().any(|poll| poll.position >= position && is_loaded(poll))
    }

    /// What stops this table, with that which needs a person first.
    pub fn trouble(&self, table: &TableName) -> Option<&Error> {
        let stages = self.troubles.range((table.clone(), Stage::Zone)..=(table.clone(), Stage::Housekeeping));
        stages.map(|(_, error)| error).min_by_key(|error| error.class() == ErrorClass::Transient)
    }
}
