//! Waiting until everything before a position is loaded, or cannot be.

use std::time::Duration;

use chrono::Utc;
use futures::FutureExt;

use super::{Engine, housekeeper};
use crate::{
    model::{ActionPhase, Error, ErrorClass, Facts, Plan, Position, Reason, Result, Stage, TablePattern},
    source::{self, Source},
    zone::{GenerationState, ZoneState},
};

/// A passing fault ends the wait once it has come this many times in a row.
const PATIENCE: u32 = 5;

impl Engine {
    /// None for a suspended River, which leaves its source alone.
    pub(super) async fn first_marker(&self, plan: &Plan) -> Result<Option<Position>> {
        if plan.suspend {
            return Ok(None);
        }
        source::mark(plan).await.map(Some).inspect_err(|error| self.board.fail(Stage::Capture, error.clone()))
    }

    pub(super) async fn catch_up(&self, marker: Option<Position>) -> Result<()> {
        let (began, source) = (Utc::now(), self.wait_for(|_, _, _| true).await?);
        let Some(marker) = marker else {
            tracing::info!("The River is suspended, so nothing is captured or loaded.");
            while !self.report().suspended {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
            return Ok(());
        };
        let actions = self.actions.finish().await;
        self.reach(marker, &[]).await?;
        // These only tidy up, and the next run does them too.
        let tidied = async {
            source.await_confirmation().await?;
            let housekeeper = housekeeper(&source);
            housekeeper.record_installs().await?;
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
            .filter(|error| error.class() == ErrorClass::NeedsFix);
        let mut failed_now =
            actions.iter().filter(|(_, it)| it.phase == ActionPhase::Failed && it.finished >= Some(began));
        let of_actions = failed_now.next().map_or(Ok(()), |(name, progress)| {
            Err(Error::new(Reason::ActionFailed, format!("RiverAction {name} failed"), &progress.message))
        });
        failed.next().map_or(of_actions, |first| match failed.count() {
            0 => Err(first),
            more => Err(Error {
                remedy: format!("{} {more} more tables failed: see `tailrace status`.", first.remedy),
                ..first
            }),
        })
    }

    /// Returns once all that is committed now is in the zone, with what the catalog shows.
    pub(super) async fn capture_all(&self, source: &Source) -> Result<()> {
        check_awake(&source.plan())?;
        let marker = source::mark(&source.plan()).await?;
        self.ask_for(marker);
        self.wait_for(|state, facts, _| facts.surveyed.min(state.captured) >= Some(marker)).await.map(drop)
    }

    pub(super) async fn bring_up_to_date(&self, source: &Source, tables: &[TablePattern]) -> Result<()> {
        self.reach(source::mark(&source.plan()).await?, tables).await
    }

    /// For work that would wait without end while the River as a whole fails.
    pub(super) async fn unless_failing<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            done = work => done,
            Err(error) = self.wait_for(|_, _, _| false) => Err(error),
        }
    }

    fn ask_for(&self, marker: Position) {
        self.board.reach(marker);
        self.board.requests().send_modify(|requests| requests.survey = true);
    }

    /// Returns once each of the tables has passed the marker or has failed, whatever the schedule says.
    async fn reach(&self, marker: Position, tables: &[TablePattern]) -> Result<()> {
        self.ask_for(marker);
        let source = self.wait_for(|state, facts, _| facts.surveyed.min(state.captured) >= Some(marker)).await?;
        let _urged = self.loader_control.force_load(tables);
        let named = (!tables.is_empty()).then(|| {
            source.zone.state().tables.keys().filter(|name| name.is_among(tables)).cloned().collect::<Vec<_>>()
        });
        self.unless_failing(source.poll_now(marker, named.as_deref()).map(Ok)).await?;
        self.wait_for(|state, facts, paused| {
            let is_there = |log: &GenerationState| {
                is_loaded(log, facts, marker) || paused && (log.snapshot_done().is_some() || !log.tracked.is_active())
            };
            let unpublished = facts.troubles.iter().any(|((name, stage), error)| {
                *stage == Stage::Capture && error.class() == ErrorClass::Transient && name.is_among(tables)
            });
            let looked = !unpublished && (paused || facts.loaded_batch.is_some());
            looked && state.tables.values().filter(|log| log.table().name.is_among(tables)).all(is_there)
        })
        .await
        .map(drop)
    }

    /// Fails as soon as the River as a whole does.
    pub(super) async fn wait_for(&self, done: impl Fn(&ZoneState, &Facts, bool) -> bool) -> Result<Source> {
        loop {
            let source = self.source.borrow().clone();
            let paused = source.as_ref().is_some_and(|source| source.plans.borrow().target.paused);
            let awake = source.as_ref().map_or(Ok(()), |source| check_awake(&source.plan()));
            let no_reloads = self.board.requests().borrow().reloads.is_empty();
            let started = tokio::time::Instant::now();
            if let Some(source) =
                source.filter(|source| no_reloads && done(&source.zone.state(), &self.board.facts(), paused))
            {
                return Ok(source);
            }
            awake.and_then(|()| check_going(&self.board.facts(), paused))?;
            tokio::time::sleep((started.elapsed() * 20).max(Duration::from_millis(5))).await;
        }
    }
}

pub fn check_awake(plan: &Plan) -> Result<()> {
    if plan.suspend { Err(Error::new(Reason::Halted, "The River is suspended", "Resume it.")) } else { Ok(()) }
}

pub fn check_loading(plan: &Plan) -> Result<()> {
    if plan.target.paused {
        let cause = "The target is paused, so it is behind the source";
        return Err(Error::new(Reason::Halted, cause, "Set target.paused to false first."));
    }
    check_awake(plan)
}

/// Or failed, in a way that waiting will not mend.
pub fn is_loaded(log: &GenerationState, facts: &Facts, position: Position) -> bool {
    let table = log.table();
    let loaded = facts.loaded.get(&table.name).filter(|loaded| loaded.generation == table.generation);
    facts.trouble(&table.name).is_some_and(|error| error.class() == ErrorClass::NeedsFix)
        || log.is_paused()
        || log.tracked.loading_stopped
        || match loaded {
            _ if log.is_polled() && facts.polls.contains_key(&table.name) => facts.has_loaded_poll(table, position),
            Some(loaded) if !table.is_streamed() => loaded.checkpoint_batch >= log.last_change,
            Some(loaded) if log.tracked.is_active() => loaded.position >= position,
            Some(loaded) => loaded.checkpoint_batch >= log.last_change || loaded.position >= position,
            None => !log.tracked.is_active(),
        }
}

pub fn check_going(facts: &Facts, paused: bool) -> Result<()> {
    let matters = facts.errors.iter().filter(|(stage, _)| !stage.is_auxiliary());
    let mut lasting = matters
        .map(|(_, failure)| failure)
        .filter(|(error, count)| error.class() == ErrorClass::NeedsFix || *count >= PATIENCE);
    // With nothing loading, nothing will make room.
    let stuck = facts.warnings.values().find(|warning| paused && warning.reason == Reason::ZoneFull);
    lasting.next().map(|(error, _)| error).or(stuck).cloned().map_or(Ok(()), Err)
}
