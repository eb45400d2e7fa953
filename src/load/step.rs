//! One transaction of the merger: every table that can move goes to the same position.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use tokio_util::task::AbortOnDropHandle;

use super::{Loader, fold, ledger::Shape};
use crate::{
    model::{
        BatchId, ChangeMetadata, ChangeSet, Error, Generation, Position, Table, calendar::now_ms, large_rows,
        testing::crash_point,
    },
    target::{MergeAttempt, TableCheckpoint, TableRole, Target},
    zone::Batch,
};

/// Changes are folded and sent in slices of about this much Arrow, two of which are in memory.
const SLICE_BYTES: u64 = 20 << 20;
/// A backlog is committed in steps of about this much, so that it shows progress.
const STEP_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LoadPosition {
    pub batch: BatchId,
    pub lsn: Position,
}

pub struct Job {
    pub shape: Shape,
    /// With `aside`, this is of an earlier generation.
    pub installed: Option<TableCheckpoint>,
    /// A whole snapshot, to be put in place first.
    pub aside: Option<TableCheckpoint>,
    pub from: LoadPosition,
    pub last_change: BatchId,
    pub active: bool,
    /// Its position was changed, so the target may have rows that the source did not have at `from`.
    pub unsure: bool,
    pub touched: bool,
    pub recorded: bool,
}

/// An error, and the tables that cannot move because of it. With none, no table can.
pub struct Failure {
    pub tables: Vec<Arc<Table>>,
    pub error: Error,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { tables: Vec::new(), error }
    }
}

fn of(table: &Arc<Table>) -> impl Fn(Error) -> Failure {
    |error| Failure { tables: vec![table.clone()], error }
}

pub struct Step<'a> {
    pub loader: &'a Loader,
    pub target: &'a mut dyn Target,
    pub jobs: Vec<Job>,
    pub careful: &'a HashSet<Generation>,
    pub head: LoadPosition,
    /// Stop exactly here.
    pub until: Option<Position>,
    /// Also record the tables that had nothing to load.
    pub record_all: bool,
    pub begun: bool,
}

/// By job: the batches and the numbers of its parts in them.
type Slice = BTreeMap<usize, Vec<(Arc<Batch>, usize)>>;

type Folding = AbortOnDropHandle<Result<Vec<(usize, ChangeSet)>, Failure>>;

impl Step<'_> {
    pub async fn run(mut self) -> Result<(Vec<Job>, LoadPosition), Failure> {
        for number in 0..self.jobs.len() {
            let table = self.jobs[number].shape.table.clone();
            self.prepare(number).await.map_err(of(&table))?;
        }
        let end = self.load_changes().await?;
        self.record(end).await?;
        if self.begun {
            if let Some((name, error)) = self.target.violation().await? {
                let tables = self.jobs.iter().map(|job| job.shape.table.clone()).filter(|table| table.target == name);
                return Err(Failure { tables: tables.collect(), error });
            }
            crash_point("load.before_commit");
            self.target.commit().await?;
            crash_point("load.committed");
        }
        Ok((self.jobs, end))
    }

    async fn begin(&mut self) -> Result<(), Error> {
        if !std::mem::replace(&mut self.begun, true) {
            self.target.begin().await?;
        }
        Ok(())
    }

    /// Gives the table its columns, and puts its snapshot in place.
    async fn prepare(&mut self, number: usize) -> Result<(), Error> {
        if !self.jobs[number].is_remade() {
            return Ok(());
        }
        self.begin().await?;
        let Job { shape, installed, aside, .. } = &self.jobs[number];
        if let Some(record) = aside.as_ref().or(installed.as_ref()).filter(|record| !shape.is_recorded(record)) {
            self.target.alter_columns(record.role, &record.table, &shape.table).await?;
        }
        if let Some(aside) = aside {
            crash_point("load.before_install");
            let stamp = ChangeMetadata {
                transaction: None,
                order: shape.table.generation.truncate_order(),
                position: aside.position,
                time_ms: now_ms(),
            };
            let earlier = installed.as_ref().map(|record| &*record.table);
            self.target.reload(earlier, &shape.table, self.loader.plan.target.on_existing_table, stamp).await?;
        }
        Ok(())
    }

    async fn load_changes(&mut self) -> Result<LoadPosition, Failure> {
        let behind = || self.jobs.iter().filter(|job| job.from.batch < job.last_change);
        let first = behind().map(|job| job.from.batch + 1).min().unwrap_or(BatchId::MAX);
        let last = behind().map(|job| job.last_change).max().unwrap_or(0);
        // No table goes back, so the step may not end before the one that is furthest.
        let least =
            self.jobs.iter().fold(LoadPosition { batch: 0, lsn: Position(0) }, |least, job| job.position_at(least));
        let by_generation: HashMap<_, _> =
            self.jobs.iter().enumerate().map(|(number, job)| (job.shape.table.generation, number)).collect();

        let mut end = LoadPosition { lsn: self.until.unwrap_or(self.head.lsn), ..self.head };
        let (mut slice, mut folding, mut slice_bytes, mut step_bytes) = (Slice::new(), None, 0, 0);
        for number in first..=last {
            let batch =
                self.loader.zone.batch_or_remainder(number).await.map_err(|error| self.all_that_need(number, error))?;
            self.check_complete_for_jobs(&batch)?;
            let mut unweighed = batch.memory();
            for (index, part) in batch.manifest.parts.iter().enumerate().filter(|(_, part)| part.is_changes()) {
                let Some(&job) = by_generation.get(&part.generation).filter(|&&job| self.jobs[job].from.batch < number)
                else {
                    continue;
                };
                if part.has_large_row() {
                    // It is loaded by itself, with nothing else in memory.
                    let earlier = self.fold(std::mem::take(&mut slice));
                    self.merge(folding.take()).await?;
                    self.merge(Some(earlier)).await?;
                    let _turn = large_rows::permit_to_load().await;
                    self.merge(Some(self.fold(Slice::from([(job, vec![(batch.clone(), index)])])))).await?;
                    (slice_bytes, step_bytes) = (0, step_bytes + part.memory);
                    continue;
                }
                if slice_bytes > 0 && slice_bytes + part.memory > SLICE_BYTES {
                    let before = folding.replace(self.fold(std::mem::take(&mut slice)));
                    self.merge(before).await?;
                    slice_bytes = 0;
                }
                slice.entry(job).or_default().push((batch.clone(), index));
                // Every part costs a little, however few its rows, and keeps its whole batch in memory.
                slice_bytes += part.memory + 2048 + std::mem::take(&mut unweighed);
                step_bytes += part.memory;
            }
            match (batch.manifest.captured(), self.until) {
                (Some(lsn), Some(until)) if lsn > until => end.batch = number - 1,
                (Some(lsn), None) if step_bytes >= STEP_BYTES && number >= least.batch && lsn >= least.lsn => {
                    end = LoadPosition { batch: number, lsn }
                }
                _ => continue,
            }
            break;
        }
        let rest = (!slice.is_empty()).then(|| self.fold(slice));
        self.merge(folding).await?;
        self.merge(rest).await?;
        Ok(end)
    }

    /// Reads and folds a slice on a task of its own, while the target takes the one before.
    fn fold(&self, slice: Slice) -> Folding {
        let until = self.until.unwrap_or(Position::MAX);
        let work: Vec<_> = slice
            .into_iter()
            .map(|(number, parts)| (number, self.jobs[number].shape.table.clone(), self.jobs[number].from.lsn, parts))
            .collect();
        let zone = self.loader.zone.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            let mut deltas = Vec::new();
            for (number, table, from, parts) in work {
                let mut rows = Vec::with_capacity(parts.len());
                for (batch, index) in parts {
                    rows.push(
                        zone.rows(Some(&batch), &batch.manifest.parts[index], &table.columns)
                            .await
                            .map_err(of(&table))?,
                    );
                }
                // A poll is a batch of its own, which has no place among the stream's positions.
                let commits = if table.is_streamed() { from..until } else { Position(0)..Position::MAX };
                let delta = tokio::task::spawn_blocking(move || fold(&table, rows, commits));
                deltas.push((number, delta.await.map_err(Error::internal)?));
            }
            Ok(deltas)
        }))
    }

    async fn merge(&mut self, folding: Option<Folding>) -> Result<(), Failure> {
        let Some(folding) = folding else { return Ok(()) };
        for (number, mut delta) in folding.await.map_err(Error::internal)?? {
            if self.jobs[number].unsure {
                delta.writes.iter_mut().for_each(|write| write.is_new_key = false);
            }
            self.begin().await?;
            self.jobs[number].touched = true;
            let table = &self.jobs[number].shape.table;
            let has_conflicted = self.careful.contains(&table.generation);
            let attempt = if has_conflicted { MergeAttempt::AfterConflict } else { MergeAttempt::First };
            self.target.merge(table, &delta, attempt).await.map_err(of(table))?;
        }
        Ok(())
    }

    async fn record(&mut self, end: LoadPosition) -> Result<(), Error> {
        for job in &mut self.jobs {
            let idle_behind = job.active && job.installed.as_ref().is_some_and(|record| record.batch < end.batch);
            job.recorded = job.touched || job.is_remade() || self.record_all && idle_behind;
        }
        if !self.jobs.iter().any(|job| job.recorded) {
            return Ok(());
        }
        self.begin().await?;
        let (moved, remade): (Vec<_>, Vec<_>) = self
            .jobs
            .iter()
            .filter(|job| job.recorded)
            .partition(|job| !job.is_remade() && job.position_at(end) == end);
        for job in remade {
            self.target.replace_checkpoint(job.aside.as_ref(), None).await?;
            self.target.replace_checkpoint(job.installed.as_ref(), job.record_at(end).as_ref()).await?;
        }
        self.target
            .advance(&moved.iter().filter_map(|job| job.installed.as_ref()).collect::<Vec<_>>(), end.batch, end.lsn)
            .await
    }

    /// An old batch may have been kept for only some tables.
    fn check_complete_for_jobs(&self, batch: &Batch) -> Result<(), Failure> {
        let needing = self.jobs.iter().filter(|job| job.needs(batch.manifest.batch)).map(|job| &job.shape.table);
        needing.into_iter().try_for_each(|table| batch.check_has(table.generation).map_err(of(table)))
    }

    fn all_that_need(&self, batch: BatchId, error: Error) -> Failure {
        let needing = self.jobs.iter().filter(|job| job.needs(batch));
        Failure { tables: needing.map(|job| job.shape.table.clone()).collect(), error }
    }
}

impl Job {
    fn needs(&self, batch: BatchId) -> bool {
        (self.from.batch + 1..=self.last_change).contains(&batch)
    }

    /// Whether more than its rows and position change.
    fn is_remade(&self) -> bool {
        self.aside.is_some() || self.installed.as_ref().is_some_and(|record| !self.shape.is_recorded(record))
    }

    pub fn position_at(&self, end: LoadPosition) -> LoadPosition {
        LoadPosition { batch: end.batch.max(self.from.batch), lsn: end.lsn.max(self.from.lsn) }
    }

    pub fn record_at(&self, end: LoadPosition) -> Option<TableCheckpoint> {
        let (LoadPosition { batch, lsn }, Shape { table, ignored }) = (self.position_at(end), self.shape.clone());
        let zone = self.aside.as_ref().or(self.installed.as_ref())?.zone.clone();
        Some(TableCheckpoint { role: TableRole::Live, zone, table, ignored, batch, position: lsn })
    }
}
