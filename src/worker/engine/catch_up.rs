//! Waiting until everything before a position is loaded, or cannot be.

use chrono::Utc;
use futures::FutureExt;

use super::{Engine, housekeeper};
use crate::{
    capture::Capture,
    model::{ActionPhase, Error, ErrorClass, Plan, Position, Reason, Result, TablePattern},
    source,
    worker_state::{Command, Stage, StateView},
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
        source::for_plan(plan)
            .barrier(plan)
            .await
            .map(Some)
            .inspect_err(|error| self.state.status.set_error(Stage::Capture, error.clone()))
    }

    pub(super) async fn catch_up(&self, marker: Option<Position>) -> Result<()> {
        let (began, capture) = (Utc::now(), self.running_capture().await?);
        let Some(marker) = marker else {
            tracing::info!("The River is suspended, so nothing is captured or loaded.");
            capture.wait_until(|| self.report().suspended.then_some(())).await;
            return Ok(());
        };
        let actions = self.actions.finish().await;
        self.reach(marker, &[]).await?;
        // These only tidy up, and the next run does them too.
        let tidied = async {
            capture.source.release_log().await?;
            let housekeeper = housekeeper(&capture);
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
    pub(super) async fn capture_all(&self, capture: &Capture) -> Result<()> {
        check_awake(&capture.plan())?;
        let marker = capture.barrier().await?;
        self.ask_for(marker);
        self.wait_for(|state, view, _| view.capture.discovered.min(state.captured) >= Some(marker)).await.map(drop)
    }

    pub(super) async fn bring_up_to_date(&self, capture: &Capture, tables: &[TablePattern]) -> Result<()> {
        self.reach(capture.barrier().await?, tables).await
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
        self.state.commands.send(Command::CommitUpTo(marker));
        self.state.commands.send(Command::Discover);
    }

    /// Returns once each of the tables has passed the marker or has failed, whatever the schedule says.
    async fn reach(&self, marker: Position, tables: &[TablePattern]) -> Result<()> {
        self.ask_for(marker);
        let capture =
            self.wait_for(|state, view, _| view.capture.discovered.min(state.captured) >= Some(marker)).await?;
        let _urged = self.loader_control.force_load(tables);
        let named = (!tables.is_empty()).then(|| {
            capture.zone.state().tables.keys().filter(|name| name.is_among(tables)).cloned().collect::<Vec<_>>()
        });
        self.unless_failing(capture.poll_now(marker, named.as_deref()).map(Ok)).await?;
        self.wait_for(|state, view, paused| {
            let is_there = |log: &GenerationState| {
                is_loaded(log, view, marker) || paused && (log.snapshot_done().is_some() || !log.tracked.is_active())
            };
            let unpublished = view.status.table_errors.iter().any(|((name, stage), error)| {
                *stage == Stage::Capture && error.class() == ErrorClass::Transient && name.is_among(tables)
            });
            let looked = !unpublished && (paused || view.load().batch.is_some());
            looked && state.tables.values().filter(|log| log.table().name.is_among(tables)).all(is_there)
        })
        .await
        .map(drop)
    }

    /// Waits until the File Zone is claimed. Fails as soon as the whole River does.
    pub(super) async fn running_capture(&self) -> Result<Capture> {
        self.wait_for(|_, _, _| true).await
    }

    /// Waits until `done` holds and no resync is pending. Its last argument says whether the target is paused.
    /// Fails as soon as the whole River does.
    pub(super) async fn wait_for(&self, done: impl Fn(&ZoneState, &StateView, bool) -> bool) -> Result<Capture> {
        let mut captures = self.capture.subscribe();
        loop {
            let capture = captures.borrow_and_update().clone();
            let outcome = async {
                let Some(capture) = &capture else { return Err(self.lasting_error().await) };
                capture.wait_until(|| check_done(capture, &done).transpose()).await.map(|()| capture.clone())
            };
            tokio::select! {
                biased;
                Ok(()) = captures.changed() => {}
                outcome = outcome => return outcome,
            }
        }
    }

    async fn lasting_error(&self) -> Error {
        loop {
            let changed = self.state.next_change();
            if let Err(error) = check_going(&self.state.view(), false) {
                return error;
            }
            changed.await;
        }
    }
}

/// Returns None while there is reason to keep waiting.
fn check_done(capture: &Capture, done: impl Fn(&ZoneState, &StateView, bool) -> bool) -> Result<Option<()>> {
    let plan = capture.plan();
    let has_pending_resyncs = !capture.state.commands.pending().resyncs.is_empty();
    let (zone, view) = (capture.zone.state(), capture.state.view());
    if !has_pending_resyncs && done(&zone, &view, plan.target.paused) {
        return Ok(Some(()));
    }
    check_awake(&plan)?;
    check_going(&view, plan.target.paused).map(|()| None)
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
pub fn is_loaded(log: &GenerationState, view: &StateView, position: Position) -> bool {
    let table = log.table();
    let loaded = view.load().tables.get(&table.name).filter(|loaded| loaded.generation == table.generation);
    view.status.table_error(&table.name).is_some_and(|error| error.class() == ErrorClass::NeedsFix)
        || log.is_paused()
        || log.tracked.loading_stopped
        || match loaded {
            _ if log.is_polled()
                && let Some(polls) = view.capture.polls.get(&table.name) =>
            {
                view.load().has_loaded_poll(table, polls, position)
            }
            Some(loaded) if !table.is_streamed() => loaded.checkpoint_batch >= log.last_change,
            Some(loaded) if log.tracked.is_active() => loaded.position >= position,
            Some(loaded) => loaded.checkpoint_batch >= log.last_change || loaded.position >= position,
            None => !log.tracked.is_active(),
        }
}

pub fn check_going(view: &StateView, paused: bool) -> Result<()> {
    let matters = view.status.errors.iter().filter(|(stage, _)| !stage.is_auxiliary());
    let mut lasting = matters
        .map(|(_, failure)| failure)
        .filter(|failure| failure.error.class() == ErrorClass::NeedsFix || failure.consecutive_failures >= PATIENCE);
    // With nothing loading, nothing will make room.
    let stuck = view.status.warnings.values().find(|warning| paused && warning.reason == Reason::ZoneFull);
    lasting.next().map(|failure| &failure.error).or(stuck).cloned().map_or(Ok(()), Err)
}
