//! Waiting until everything before a position is loaded, or cannot be.

use std::time::Duration;

use super::{Engine, housekeeper};
use crate::{
    model::{Class, Error, Facts, Lsn, Reason, Result, Stage},
    source::Source,
    zone::{State, TableLog},
};

/// A passing fault ends the wait once it has come this many times in a row.
const PATIENCE: u32 = 5;

impl Engine {
    pub(super) async fn catch_up(&self, marker: Lsn) -> Result<()> {
        let source = self.reach(marker).await?;
        // These only tidy up, and the next run does them too.
        let tidied = async {
            source.await_confirmation().await?;
            let housekeeper = housekeeper(&source);
            if housekeeper.is_due() { housekeeper.round().await } else { Ok(()) }
        };
        if let Err(error) = tidied.await {
            tracing::warn!("{error}");
        }
        let mut failed = self
            .report()
            .tables
            .into_iter()
            .filter_map(|table| table.error)
            .filter(|error| error.class() == Class::NeedsPerson);
        failed.next().map_or(Ok(()), |first| match failed.count() {
            0 => Err(first),
            more => Err(Error {
                remedy: format!("{} {more} more tables failed: see `tailrace status`.", first.remedy),
                ..first
            }),
        })
    }

    /// Returns once every table has passed the marker or has failed.
    pub(super) async fn reach(&self, marker: Lsn) -> Result<Source> {
        self.board.reach(marker);
        self.board.requests().send_modify(|requests| requests.survey = true);
        let source = self.wait_for(|_, _, _| true).await?;
        tokio::select! {
            () = source.poll_now(marker, None) => {}
            Err(error) = self.wait_for(|_, _, _| false) => return Err(error),
        }
        self.wait_for(|state, facts, paused| {
            let is_there = |log: &TableLog| {
                is_loaded(log, facts, marker) || paused && (log.snapshot_done().is_some() || !log.followed.is_active())
            };
            let unpublished = facts
                .troubles
                .iter()
                .any(|((_, stage), error)| *stage == Stage::Capture && error.class() == Class::Retry);
            let looked = !unpublished && (paused || facts.loaded_batch.is_some());
            facts.surveyed >= Some(marker)
                && state.captured >= Some(marker)
                && looked
                && state.tables.values().all(is_there)
        })
        .await
    }

    /// Fails as soon as the River as a whole does.
    pub(super) async fn wait_for(&self, done: impl Fn(&State, &Facts, bool) -> bool) -> Result<Source> {
        loop {
            let source = self.source.borrow().clone();
            let paused = source.as_ref().is_some_and(|source| source.plans.borrow().target.paused);
            let no_reloads = self.board.requests().borrow().reloads.is_empty();
            let started = tokio::time::Instant::now();
            if let Some(source) =
                source.filter(|source| no_reloads && done(&source.zone.state(), &self.board.facts(), paused))
            {
                return Ok(source);
            }
            check_going(&self.board.facts(), paused)?;
            tokio::time::sleep((started.elapsed() * 20).max(Duration::from_millis(5))).await;
        }
    }
}

/// Or failed, in a way that waiting will not mend.
pub fn is_loaded(log: &TableLog, facts: &Facts, position: Lsn) -> bool {
    let table = log.table();
    let loaded = facts.loaded.get(&table.name).filter(|loaded| loaded.generation == table.generation);
    facts.trouble(&table.name).is_some_and(|error| error.class() == Class::NeedsPerson)
        || log.is_paused()
        || match loaded {
            _ if log.is_polled() && facts.polls.contains_key(&table.name) => facts.has_loaded_poll(table, position),
            Some(loaded) if !table.is_streamed() => loaded.recorded >= log.last_change,
            Some(loaded) if log.followed.is_active() => loaded.lsn >= position,
            Some(loaded) => loaded.recorded >= log.last_change || loaded.lsn >= position,
            None => !log.followed.is_active(),
        }
}

pub fn check_going(facts: &Facts, paused: bool) -> Result<()> {
    let matters = facts.errors.iter().filter(|(stage, _)| !matches!(stage, Stage::Monitor | Stage::Housekeeping));
    let mut lasting = matters
        .map(|(_, failure)| failure)
        .filter(|(error, count)| error.class() == Class::NeedsPerson || *count >= PATIENCE);
    // With nothing loading, nothing will make room.
    let stuck = facts.warnings.values().find(|warning| paused && warning.reason == Reason::ZoneFull);
    lasting.next().map(|(error, _)| error).or(stuck).cloned().map_or(Ok(()), Err)
}
