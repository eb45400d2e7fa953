//! When a table's historical load begins anew, and whether it reads anything.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use super::{Source, choice::Settings};
use crate::model::{
    BackfillMode, BatchId, Error, ErrorClass, ExtractMode, Generation, HistoricalLoad, Reason, Restart, Result, Stage,
    TableName, TrackedTable,
};

/// What a survey must know besides the catalog and the spec.
#[derive(Default)]
pub struct Circumstances {
    /// Tables whose snapshot is not all in the zone.
    pub unfinished: HashSet<TableName>,
    /// Those that are yet to be carried out.
    pub restarts: BTreeMap<TableName, Restart>,
    pub head: BatchId,
    /// As in [`crate::model::Table::source`].
    pub source: Option<String>,
    /// An earlier File Zone of this River was lost, and this one has no tables yet.
    pub follows_lost_zone: bool,
    /// Followed tables that are known to have no rows in the target.
    pub absent_from_target: HashSet<TableName>,
    /// Tables that ended longer ago than the retention, and whose changes are all loaded.
    pub finished: Vec<TableName>,
}

impl Circumstances {
    /// Why a table that could go on starts over, and how.
    pub fn turn(&self, old: &TrackedTable, settings: &Settings) -> Option<(&'static str, Option<BackfillMode>)> {
        let (table, wish) = (&old.table, settings.pace.historical_load);
        let newly_skipped = wish == HistoricalLoad::Skip && old.options.historical_load != wish;
        if self.restarts.contains_key(&table.name) {
            Some(("its historical load was restarted", None))
        } else if old.options.load_once != settings.pace.load_once {
            Some(("it was skipped or included", None))
        } else if table.start == BackfillMode::Skipped && wish == HistoricalLoad::Include {
            Some(("its historical load is now included", None))
        } else if newly_skipped && may_skip(settings) && self.unfinished.contains(&table.name) {
            Some(("its historical load is now skipped", Some(BackfillMode::Skipped)))
        } else {
            None
        }
    }

    /// Whether a restart with `discardHistory` is asked for, or is not finished yet.
    pub fn may_discard(&self, followed: &TrackedTable) -> bool {
        let table = &followed.table;
        self.restarts.get(&table.name).is_some_and(|restart| restart.discard_history)
            || table.start == BackfillMode::DiscardHistory && self.unfinished.contains(&table.name)
    }

    /// Only the first load is skipped. A later one makes up for changes that were missed.
    pub fn start(&self, name: &TableName, earlier: Option<&TrackedTable>, settings: &Settings) -> BackfillMode {
        match self.restarts.get(name) {
            Some(restart) if restart.discard_history => BackfillMode::DiscardHistory,
            _ if earlier.is_some_and(|earlier| self.may_discard(earlier)) => BackfillMode::DiscardHistory,
            None if earlier.is_none()
                && !self.follows_lost_zone
                && settings.pace.historical_load == HistoricalLoad::Skip
                && may_skip(settings) =>
            {
                BackfillMode::Skipped
            }
            _ => BackfillMode::Snapshot,
        }
    }
}

fn may_skip(settings: &Settings) -> bool {
    settings.extract.mode != ExtractMode::FullLoad
}

/// A table, with the generation that its restart is to replace.
type Subject = (TableName, Option<Generation>);

impl Source {
    /// Begins a new generation with a full snapshot for each table, unless a restart has done so since the one given,
    /// and returns when those are in the zone. A table that the spec skips is loaded this once.
    pub async fn restart(&self, subjects: &[Subject], discard_history: bool) -> Result<()> {
        let _request = Request::new(self, subjects, discard_history);
        for surveys in 0.. {
            let mut waiting = subjects.iter().filter(|subject| self.restarted_as(subject).is_none()).peekable();
            if waiting.peek().is_none() {
                break;
            }
            // The first survey may have begun before the request.
            for (table, _) in waiting.filter(|_| surveys > 1) {
                match self.board.facts().troubles.get(&(table.clone(), Stage::Capture)) {
                    Some(error) if error.class() == ErrorClass::Transient => {}
                    trouble => return Err(trouble.cloned().unwrap_or_else(|| not_followed(table))),
                }
            }
            let marker = super::mark(&self.plan()).await?;
            self.board.requests().send_modify(|requests| requests.survey = true);
            while self.board.facts().surveyed < Some(marker) {
                tokio::time::sleep(Duration::from_millis(20 * (surveys + 1).min(50))).await;
            }
        }
        Ok(())
    }

    /// Waits for the load that [`Source::restart`] began. True once it is in the target, and false if it is paused.
    pub async fn await_restarted(&self, subject: &Subject) -> Result<bool> {
        loop {
            if let Some(is_loaded) = self.outcome_of_restart(subject)? {
                return Ok(is_loaded);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    fn outcome_of_restart(&self, subject @ (table, _): &Subject) -> Result<Option<bool>> {
        let (generation, state, facts) = (self.restarted_as(subject), self.zone.state(), self.board.facts());
        let (generation, log) = generation.zip(state.tables.get(table)).ok_or_else(|| not_followed(table))?;
        if facts.loaded.get(table).is_some_and(|loaded| loaded.generation >= generation) {
            return Ok(Some(true));
        }
        match facts.trouble(table).filter(|error| error.class() == ErrorClass::NeedsFix) {
            Some(error) => Err(error.clone()),
            None if !log.tracked.is_active() && facts.loaded_batch.is_some() => Err(not_followed(table)),
            None => Ok(log.is_paused().then_some(false)),
        }
    }

    fn restarted_as(&self, (table, replaced): &Subject) -> Option<Generation> {
        self.zone.state().tables.get(table)?.tracked.restarted.filter(|&generation| Some(generation) > *replaced)
    }
}

fn not_followed(table: &TableName) -> Error {
    Error::new(Reason::TableNotFound, format!("The River does not take {table}"), "Name one of its tables.")
}

/// It stands for as long as someone waits, so that a capture that fails meanwhile does not forget it.
struct Request<'a> {
    source: &'a Source,
    subjects: &'a [Subject],
}

impl<'a> Request<'a> {
    fn new(source: &'a Source, subjects: &'a [Subject], discard_history: bool) -> Self {
        let restart = |(table, replaced): &Subject| (table.clone(), Restart { replaced: *replaced, discard_history });
        source.board.requests().send_modify(|requests| requests.restarts.extend(subjects.iter().map(restart)));
        Self { source, subjects }
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        self.source.board.requests().send_modify(|requests| {
            for (table, _) in self.subjects {
                requests.restarts.remove(table);
            }
        });
    }
}
