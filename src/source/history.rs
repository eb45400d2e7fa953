//! When a table's historical load begins anew, and whether it reads anything.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use super::{Source, choice::Settings};
use crate::model::{
    BatchId, Class, Error, ExtractMode, Followed, Generation, HistoricalLoad, Reason, Restart, Result, Stage, Start,
    TableName,
};

/// What a survey must know besides the catalog and the spec.
#[derive(Default)]
pub struct Circumstances {
    /// Tables whose snapshot is not all in the zone.
    pub unfinished: HashSet<TableName>,
    /// Those that are yet to be carried out.
    pub restarts: BTreeMap<TableName, Restart>,
    pub head: BatchId,
}

impl Circumstances {
    /// Why a table that could go on starts over, and how.
    pub fn turn(&self, old: &Followed, settings: &Settings) -> Option<(&'static str, Option<Start>)> {
        let (table, wish) = (&old.table, settings.pace.historical_load);
        let newly_skipped = wish == HistoricalLoad::Skip && old.pace.historical_load != wish;
        if self.restarts.contains_key(&table.name) {
            Some(("its historical load was restarted", None))
        } else if old.pace.once != settings.pace.once {
            Some(("it was skipped or included", None))
        } else if table.start == Start::Blank && wish == HistoricalLoad::Include {
            Some(("its historical load is now included", None))
        } else if newly_skipped && may_skip(settings) && self.unfinished.contains(&table.name) {
            Some(("its historical load is now skipped", Some(Start::Blank)))
        } else {
            None
        }
    }

    /// Only the first load is skipped. A later one makes up for changes that were missed.
    pub fn start(&self, name: &TableName, earlier: Option<&Followed>, settings: &Settings) -> Start {
        let owes_discard =
            earlier.is_some_and(|old| old.table.start == Start::Afresh) && self.unfinished.contains(name);
        match self.restarts.get(name) {
            Some(restart) if restart.discard_history => Start::Afresh,
            _ if owes_discard => Start::Afresh,
            None if earlier.is_none()
                && settings.pace.historical_load == HistoricalLoad::Skip
                && may_skip(settings) =>
            {
                Start::Blank
            }
            _ => Start::Snapshot,
        }
    }
}

fn may_skip(settings: &Settings) -> bool {
    settings.extract.mode != ExtractMode::FullLoad
}

impl Source {
    /// Begins a new generation with a full snapshot, unless a restart has done so since `replaced`, and returns when
    /// that is in the zone. A table that the spec skips is loaded this once.
    pub async fn restart(&self, table: &TableName, replaced: Option<Generation>, discard_history: bool) -> Result<()> {
        let _request = Request::new(self, table, Restart { replaced, discard_history });
        let mut surveys = 0;
        while self.restarted_as(table, replaced).is_none() {
            // The first survey may have begun before the request.
            match self.board.facts().troubles.get(&(table.clone(), Stage::Capture)).filter(|_| surveys > 1) {
                Some(error) if error.class() == Class::NeedsPerson => return Err(error.clone()),
                None if surveys > 1 => return Err(not_followed(table)),
                _ => surveys += 1,
            }
            let marker = super::mark(&self.plan()).await?;
            self.board.requests().send_modify(|requests| requests.survey = true);
            while self.board.facts().surveyed < Some(marker) {
                tokio::time::sleep(Duration::from_millis(20 * surveys.min(50))).await;
            }
        }
        Ok(())
    }

    /// Whether the load that [`Source::restart`] began is in the target. Fails if the table has.
    pub fn restarted(&self, table: &TableName, replaced: Option<Generation>) -> Result<bool> {
        let Some((generation, active)) = self.restarted_as(table, replaced) else { return Ok(false) };
        let facts = self.board.facts();
        if facts.loaded.get(table).is_some_and(|loaded| loaded.generation >= generation) {
            return Ok(true);
        }
        match facts.trouble(table).filter(|error| error.class() == Class::NeedsPerson) {
            Some(error) => Err(error.clone()),
            None if !active && facts.loaded_batch.is_some() => Err(not_followed(table)),
            None => Ok(false),
        }
    }

    fn restarted_as(&self, table: &TableName, replaced: Option<Generation>) -> Option<(Generation, bool)> {
        let followed = self.zone.state().tables.get(table)?.followed.clone();
        followed.restarted.filter(|&generation| Some(generation) > replaced).zip(Some(followed.is_active()))
    }
}

fn not_followed(table: &TableName) -> Error {
    Error::new(Reason::TableNotFound, format!("The River does not take {table}"), "Name one of its tables.")
}

/// It stands for as long as someone waits, so that a capture that fails meanwhile does not forget it.
struct Request<'a> {
    source: &'a Source,
    table: &'a TableName,
}

impl<'a> Request<'a> {
    fn new(source: &'a Source, table: &'a TableName, restart: Restart) -> Self {
        source.board.requests().send_modify(|requests| requests.restarts.extend([(table.clone(), restart)]));
        Self { source, table }
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        self.source.board.requests().send_modify(|requests| requests.restarts.retain(|table, _| table != self.table));
    }
}
