//! The loop that keeps the installed tables up to date.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use chrono::{DateTime, Utc};
use tokio::{sync::watch, time::Instant};

use super::{
    LONGEST_RETRY, Loader, beyond_reach,
    gate::Request,
    ledger::Checkpoints,
    step::{Failure, Job, LoadPosition, Step},
    timetable::Timetable,
};
use crate::{
    model::{BatchId, Error, Generation, Position, Reason, Result, Retries, testing},
    target::{TableCheckpoint, TableRole, Target},
    worker_state::{LoadedTable, Stage},
    zone::{GenerationState, ZoneState},
};

/// Each takes several of the target's locks.
pub const INSTALLS_A_STEP: usize = 100;

struct Merger<'a> {
    loader: &'a Loader,
    target: Box<dyn Target>,
    ledger: &'a watch::Sender<Checkpoints>,
    retries: Retries,
    /// Ahead of the records, since a table with nothing to load is recorded only now and then.
    positions: HashMap<Generation, LoadPosition>,
    record_all_at: Instant,
    /// Superseded generations whose last changes cannot be loaded, and must not hold up the reload.
    abandoned: HashSet<Generation>,
    timetable: Timetable,
    /// The batch after which the oldest changes lie that wait for the schedule, and since when any have waited.
    waiting: Option<(BatchId, DateTime<Utc>)>,
}

pub async fn run(loader: &Loader, target: Box<dyn Target>, ledger: &watch::Sender<Checkpoints>) -> Result<()> {
    let mut merger = Merger {
        loader,
        target,
        ledger,
        retries: Retries::new(LONGEST_RETRY),
        positions: HashMap::new(),
        record_all_at: Instant::now(),
        abandoned: HashSet::new(),
        timetable: Timetable::new(loader.plan.schedule.clone()),
        waiting: None,
    };
    let mut wishes = loader.control.wishes.subscribe();
    let (mut states, mut ledgers, mut holds) =
        (loader.zone.watch(), ledger.subscribe(), loader.control.requests.lock().await);
    loop {
        states.mark_unchanged();
        ledgers.mark_unchanged();
        wishes.mark_unchanged();
        let (_, more) = merger.step(None).await?;
        loader.status.clear_error(Stage::Load);
        let tick = merger.next_tick();
        loader.update_progress(|progress| progress.next_load_ms = tick.map(|tick| tick.timestamp_millis()));
        tokio::select! {
            biased;
            Some(request) = holds.recv() => merger.hold(request).await?,
            () = until(tick) => merger.timetable.serve(Utc::now(), loader.zone.state().head),
            () = async {}, if more => {}
            _ = wishes.changed() => {}
            _ = states.changed() => {}
            _ = ledgers.changed() => {}
            () = merger.retries.next() => {}
            () = tokio::time::sleep_until(merger.record_all_at) => {}
        }
    }
}

async fn until(time: Option<DateTime<Utc>>) {
    let Some(time) = time else { return std::future::pending().await };
    // In short sleeps, since the clock may be set and the machine may sleep.
    while let Ok(left) = (time - Utc::now()).to_std() {
        tokio::time::sleep(left.min(Duration::from_secs(30))).await;
    }
}

impl Merger<'_> {
    /// A full zone brings it forward, since only loading makes room.
    fn next_tick(&self) -> Option<DateTime<Utc>> {
        let (loaded, since) = self.waiting?;
        let oldest = self.loader.zone.state().first_commit_after(loaded);
        let status = self.loader.status.read();
        let mut problems = status.warnings.values().chain(status.errors.values().map(|failure| &failure.error));
        if problems.any(|problem| problem.reason == Reason::ZoneFull) {
            return Some(since);
        }
        self.timetable.next(oldest.and_then(DateTime::from_timestamp_millis).map_or(since, |oldest| oldest.min(since)))
    }

    /// Takes out the jobs that wait for the schedule. A table that is read at its ticks does not wait again.
    fn hold_back(&mut self, jobs: &mut Vec<Job>) {
        let (state, wishes) = (self.loader.zone.state(), self.loader.control.wishes.borrow());
        let waits = |job: &mut Job| {
            let table = &job.shape.table;
            let is_routine = |log: &GenerationState| {
                let is_news =
                    if job.aside.is_some() { log.is_repeated_full_load() } else { job.from.batch < job.last_change };
                let was_asked_for = log.tracked.restarted == Some(table.generation) && job.aside.is_some();
                is_news && !was_asked_for && (table.is_streamed() || log.tracked.options.every.is_some())
            };
            job.active
                && self.timetable.holds(job.from.batch)
                && state.tables.get(&table.name).is_some_and(is_routine)
                && !wishes.urge(&table.name)
        };
        let since = self.waiting.map_or_else(Utc::now, |(_, since)| since);
        self.waiting = jobs.extract_if(.., waits).map(|job| (job.from.batch, since)).min();
    }

    /// On a schedule, a target that bills by use is not woken just for this.
    fn record_every(&self) -> Duration {
        let seconds = if self.timetable.is_scheduled() { 6 * 3600 } else { 30 };
        testing::interval("HOUSEKEEPING_MS", Duration::from_secs(seconds))
    }
    async fn hold(&mut self, mut request: Request) -> Result<()> {
        request.stopped.send(()).ok();
        let Ok(position) = request.position.await else { return Ok(()) };
        let mut states = self.loader.zone.watch();
        tokio::select! {
            _ = async { states.wait_for(|state| state.captured >= Some(position)).await.map(drop) } => {}
            _ = &mut request.released => return Ok(()),
        }
        let (jobs, _) = self.step(Some(position)).await?;
        if request.reached.send(jobs.into_iter().filter(|job| job.active).map(|job| job.shape.table).collect()).is_ok()
        {
            request.released.await.ok();
        }
        Ok(())
    }

    /// Loads one transaction's worth. Returns the tables that are now in step, and whether there is more.
    async fn step(&mut self, until: Option<Position>) -> Result<(Vec<Job>, bool)> {
        let (mut careful, mut failed) = (HashSet::new(), HashSet::new());
        loop {
            let (mut jobs, head, more) = self.plan(until.is_none())?;
            jobs.retain(|job| !failed.contains(&job.shape.table.generation));
            if until.is_none() {
                self.hold_back(&mut jobs);
            }
            let loads = || jobs.iter().any(|job| job.from.batch < job.last_change);
            let record_all = Instant::now() >= self.record_all_at || self.timetable.is_scheduled() && loads();
            let step = Step {
                loader: self.loader,
                target: &mut *self.target,
                jobs,
                careful: &careful,
                head,
                until,
                record_all,
                begun: false,
            };
            match step.run().await {
                Ok((jobs, end)) => {
                    if record_all {
                        self.record_all_at = Instant::now() + self.record_every();
                    }
                    self.note(&jobs, end);
                    return Ok((jobs, more || end.batch < head.batch));
                }
                Err(Failure { tables, error }) if tables.is_empty() => return Err(error),
                Err(Failure { tables, error }) => {
                    for table in tables {
                        let is_superseded = self
                            .loader
                            .zone
                            .state()
                            .superseded
                            .iter()
                            .any(|log| log.table().generation == table.generation);
                        if is_superseded && matches!(error.reason, Reason::TargetDiverged | Reason::ZoneDamaged) {
                            self.abandoned.insert(table.generation);
                        } else if error.reason != Reason::TargetConflict || !careful.insert(table.generation) {
                            self.loader.blame(&table, error.clone(), &mut self.retries)?;
                            failed.insert(table.generation);
                        }
                    }
                    self.target.rollback().await?;
                }
            }
        }
    }

    /// The tables that can move, the zone's head, and whether some had to be left for the next step.
    fn plan(&mut self, installs: bool) -> Result<(Vec<Job>, LoadPosition, bool)> {
        let (mut jobs, mut unfit) = (Vec::new(), Vec::new());
        let (head, drains) = {
            let (state, ledger) = (self.loader.zone.state(), self.ledger.borrow());
            let draining: Vec<_> =
                state.superseded.iter().filter(|log| self.is_draining(log, &state, &ledger)).collect();
            let waits = |log: &&GenerationState| draining.iter().any(|old| old.table().name == log.table().name);
            let drains = draining.iter().any(|log| self.retries.is_due(&log.table().name));
            let logs = state.tables.values().filter(|log| !waits(log)).chain(draining.iter().copied());
            for log in logs.filter(|log| self.retries.is_due(&log.table().name)) {
                match self.job(log, &state, &ledger) {
                    Ok(job) => jobs.extend(job),
                    Err(error) => unfit.push((log.table().clone(), error)),
                }
            }
            (LoadPosition { batch: state.head, lsn: state.captured.unwrap_or_default() }, drains)
        };
        unfit.into_iter().try_for_each(|(table, error)| self.loader.blame(&table, error, &mut self.retries))?;
        if testing::setting("INSTALLS_TOGETHER") > Some(jobs.iter().filter(|job| job.aside.is_some()).count() as u64) {
            jobs.retain(|job| job.aside.is_none());
        }
        let (planned, mut room) = (jobs.len(), if installs { INSTALLS_A_STEP } else { 0 });
        jobs.retain(|job| job.aside.is_none() || room.checked_sub(1).map(|left| room = left).is_some());
        let more = drains || jobs.len() < planned;
        Ok((jobs, head, more))
    }

    fn is_draining(&self, log: &GenerationState, state: &ZoneState, ledger: &Checkpoints) -> bool {
        let unloaded =
            |record: &TableCheckpoint| (state.floor_of(log).saturating_sub(1)..log.last_change).contains(&record.batch);
        let table = log.table();
        ledger.find(TableRole::Live, table).is_some_and(unloaded)
            && !self.abandoned.contains(&table.generation)
            && self.job(log, state, ledger).is_ok_and(|job| job.is_some())
    }

    fn job(&self, log: &GenerationState, state: &ZoneState, ledger: &Checkpoints) -> Result<Option<Job>, Error> {
        let (table, active) = (log.table(), log.tracked.is_active());
        if active && log.tracked.loading_stopped {
            return Ok(None);
        }
        let is_whole =
            |aside: &&TableCheckpoint| active && aside.position > Position(0) && state.captured >= Some(aside.position);
        let (record, from) =
            match (ledger.find(TableRole::Live, table), ledger.find(TableRole::Staging, table).filter(is_whole)) {
                (Some(record), _) => (
                    record,
                    self.positions
                        .get(&table.generation)
                        .copied()
                        .unwrap_or(LoadPosition { batch: record.batch, lsn: record.position }),
                ),
                (None, Some(aside)) => (aside, LoadPosition { batch: log.began - 1, lsn: aside.position }),
                (None, None) => return Ok(None),
            };
        let shape = match record.role {
            TableRole::Staging => self.loader.shape_of_snapshot(table, state, ledger)?,
            TableRole::Live => ledger.shape(table, &self.loader.plan)?,
        };
        let replays = from.lsn < log.reposition.replays_until;
        let lost = from.batch < log.last_change && from.batch + 1 < state.floor_of(log) && !replays;
        if lost || from.batch > state.head || shape.needs_ignored(record) {
            return if active { Err(beyond_reach(table)) } else { Ok(None) };
        }
        let aside = (record.role == TableRole::Staging).then(|| record.clone());
        let installed = ledger.installed.get(&table.checkpoint_name()).cloned();
        Ok(Some(Job {
            shape,
            installed,
            aside,
            from,
            last_change: log.last_change,
            active,
            unsure: replays || log.reposition.skipped_range.is_some(),
            touched: false,
            recorded: false,
        }))
    }

    fn note(&mut self, jobs: &[Job], end: LoadPosition) {
        // The builder does not listen, and the merger need not hear of its own work.
        self.ledger.send_if_modified(|ledger| {
            for (job, record) in
                jobs.iter().filter(|job| job.recorded).filter_map(|job| Some((job, job.record_at(end)?)))
            {
                if job.aside.is_some() {
                    ledger.asides.remove(&record.table.checkpoint_name());
                }
                ledger.installed.insert(record.table.checkpoint_name(), record);
            }
            false
        });
        let status = &self.loader.status;
        for job in jobs {
            let table = &job.shape.table;
            if let Some(earlier) = &job.installed {
                self.positions.remove(&earlier.table.generation);
            }
            self.positions.insert(table.generation, job.position_at(end));
            if job.aside.is_some() && !table.is_read_in_full() {
                let now = if table.is_streamed() { "streaming" } else { "polled" };
                status.activity.info(
                    "SnapshotLoaded",
                    &table.name,
                    format!("{} is in the target as {}, and {now}.", table.name, table.target),
                );
            }
            if job.aside.is_some() || job.installed.is_some() && !status.read().table_errors.is_empty() {
                self.retries.succeed(&table.name);
                status.set_table_error(&table.name, Stage::Load, None);
            }
        }
        let (zone, ledger) = (self.loader.zone.state(), self.ledger.borrow());
        let is_known =
            |record: &&TableCheckpoint| record.zone == ledger.zone && zone.tables.contains_key(&record.table.name);
        self.loader.update_progress(|progress| {
            progress.batch = Some(self.waiting.map_or(end.batch, |(waiting, _)| waiting.min(end.batch)));
            if jobs.iter().any(|job| job.touched || job.aside.is_some()) {
                progress.last_load_ms = Some(Utc::now().timestamp_millis());
            }
            for record in ledger.installed.values().filter(is_known) {
                let generation = record.table.generation;
                let recorded = LoadPosition { batch: record.batch, lsn: record.position };
                let LoadPosition { batch, lsn } = self.positions.get(&generation).copied().unwrap_or(recorded);
                let loaded = LoadedTable { generation, position: lsn, batch, checkpoint_batch: record.batch };
                match progress.tables.get_mut(&record.table.name) {
                    Some(known) if known.generation <= generation => *known = loaded,
                    Some(_) => {}
                    None => progress.tables.extend([(record.table.name.clone(), loaded)]),
                }
            }
        });
    }
}
