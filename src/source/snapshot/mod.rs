//! Snapshots: each table's rows at one point, read in parallel chunks of pages beside the stream.
//!
//! A point dies with its connection. To resume, the unfinished chunks are read at a new point, and every key that
//! changed between the two points is read again. A row that did not change has not left its page, so it is read
//! exactly once, and the whole table then stands at the new point. A table with no key, or a new file, starts over.

mod extents;
mod mend;
mod reader;
mod sink;

use std::{collections::HashSet, sync::Arc, time::Duration};

pub(super) use extents::Sizes;
use futures::{StreamExt, TryStreamExt, stream};
pub use reader::{Locked, Reader};
pub(super) use reader::{changed, has_columns};
pub(super) use sink::Sink;
use tokio::{sync::Semaphore, task::JoinSet};
use tokio_util::task::AbortOnDropHandle;

use super::{Point, Source};
use crate::{
    model::{BackfillMode, ColumnKind, Error, Reason, Result, Retries, Stage, Table, TableName, testing::crash_point},
    zone::{BatchDraft, Entry, GenerationState, SnapshotState, SnapshotStep},
};

const LONGEST_RETRY: Duration = Duration::from_secs(300);

impl Source {
    pub async fn snapshots(&self) -> Result<()> {
        let parallelism = self.plan().snapshot_parallelism.max(1);
        let [turns, polled_turns] = [parallelism; 2].map(Semaphore::new).map(Arc::new);
        if self.plan().may_poll() {
            // A polled table's plan that was thought lost cannot be told from the next by its point.
            self.zone.resolve_pending_commits().await?;
        }
        let (mut running, mut busy) = (JoinSet::new(), HashSet::<TableName>::new());
        let (mut states, mut retries) = (self.zone.watch(), Retries::new(LONGEST_RETRY));
        let mut plan = self.plan();
        loop {
            if !Arc::ptr_eq(&std::mem::replace(&mut plan, self.plan()), &plan) {
                // The new spec may be the mend.
                retries = Retries::new(LONGEST_RETRY);
            }
            let capturing = self.is_capturing();
            let is_due = |log: &&GenerationState| {
                let name = &log.table().name;
                log.snapshot_done().is_none()
                    && log.tracked.is_active()
                    && !log.is_paused()
                    && !busy.contains(name)
                    && retries.is_due(name)
            };
            let due: Vec<GenerationState> =
                states.borrow_and_update().tables.values().filter(is_due).cloned().collect();
            let waits = !due.is_empty() && !capturing;
            let due = due.into_iter().filter(|log| capturing && self.can_go_on(log));
            let (streamed, polled): (Vec<_>, Vec<_>) = due.partition(|log| log.table().is_streamed());
            for table in polled.iter().map(|log| log.table().clone()) {
                busy.insert(table.name.clone());
                let (source, turns, polled_turns) = (self.clone(), turns.clone(), polled_turns.clone());
                running.spawn(async move {
                    let _turn = polled_turns.acquire().await;
                    (source.read_polled(&table, turns).await, table)
                });
            }
            if let Some((reader, tables)) = self.begin_pass(streamed, parallelism).await? {
                for table in tables {
                    busy.insert(table.name.clone());
                    let work = read_table(reader.clone(), table.clone(), turns.clone());
                    running.spawn(async { (work.await, table) });
                }
            }
            self.board.recover(Stage::Snapshot);
            tokio::select! {
                Some(ended) = running.join_next() => {
                    let (result, table) = ended.map_err(Error::internal)?;
                    busy.remove(&table.name);
                    self.conclude(&table, result, &mut retries)?;
                }
                _ = states.changed(), if running.len() < 64 => {}
                () = tokio::time::sleep(Duration::from_millis(if waits { 10 } else { 1000 })), if waits || !running.is_empty() => {}
                () = retries.next() => {}
            }
        }
    }

    /// If not, it asks for a new generation.
    fn can_go_on(&self, log: &GenerationState) -> bool {
        let table = log.table();
        let can = log.snapshot.is_none() || can_resume(table);
        if !can {
            self.board.reload(
                &table.name,
                table.generation,
                "its snapshot was cut off, and it has no key to resume by, or one that is hashed or cast",
            );
        }
        can
    }

    /// Takes a point and records where each table's snapshot stands. Returns the tables to read there.
    async fn begin_pass(
        &self,
        due: Vec<GenerationState>,
        parallelism: usize,
    ) -> Result<Option<(Arc<Reader>, Vec<Arc<Table>>)>> {
        if due.is_empty() {
            return Ok(None);
        }
        let point = Point::take(self).await?;
        crash_point("snapshot.point_taken");
        let (lsn, reader) = (point.lsn, Arc::new(Reader::new(self.clone(), point, parallelism).await?));
        let sizes = extents::Sizes::read(reader.present(), &due).await?;
        let step = |log: &GenerationState| {
            let step = if log.snapshot.is_some() {
                SnapshotStep::Resumed { position: lsn }
            } else if log.table().start == BackfillMode::Skipped {
                SnapshotStep::Planned { position: log.tracked.since, extents: Vec::new(), rows_estimated: 0 }
            } else {
                sizes.plan(&log.tracked.fingerprint, lsn)
            };
            Entry::Snapshot { table: log.table().name.clone(), generation: log.table().generation, step }
        };
        self.zone.commit(BatchDraft::of(due.iter().map(step))).await?;
        Ok(Some((reader, due.iter().map(|log| log.table().clone()).collect())))
    }

    fn conclude(&self, table: &Table, result: Result<()>, retries: &mut Retries) -> Result<()> {
        let result = result.map_err(|error| self.reads.explain(&table.name, error));
        // To be paused, skipped or begun anew is no failure.
        let stopped = |error: &Error| error.reason == Reason::TableChanged && self.wanted(table, |_| ()).is_err();
        let result = result.or_else(|error| if stopped(&error) { Ok(()) } else { Err(error) });
        match &result {
            Ok(()) => retries.succeed(&table.name),
            Err(error) if matches!(error.reason, Reason::Fenced | Reason::Unreachable | Reason::ZoneUnavailable) => {
                return result;
            }
            Err(_) => retries.fail(&table.name),
        }
        self.board.trouble(&table.name, Stage::Snapshot, result.err());
        Ok(())
    }
}

/// Reading keys again needs a key that SQL can be given by a built-in type.
fn can_resume(table: &Table) -> bool {
    let is_plain =
        |column: &crate::model::Column| column.kind != ColumnKind::Other || !column.canonical_type.starts_with("text");
    !table.is_read_in_full()
        && table.extract.definition_digest.is_none()
        && !table.key.is_empty()
        && table.has_plain_key()
        && table.key_columns().iter().all(is_plain)
}

async fn read_table(reader: Arc<Reader>, table: Arc<Table>, turns: Arc<Semaphore>) -> Result<()> {
    let snapshot = read_chunks(&reader, &table, turns.clone(), "true").await?;
    if snapshot.is_resumed() {
        let _turn = turns.acquire().await.map_err(Error::internal)?;
        mend::mend(&reader, &table, &snapshot).await?;
    }
    Ok(())
}

/// Of the unfinished chunks, the rows that meet a condition.
pub(super) async fn read_chunks(
    reader: &Arc<Reader>,
    table: &Table,
    turns: Arc<Semaphore>,
    only: &str,
) -> Result<SnapshotState> {
    let log = reader.log(table)?;
    let snapshot = log.snapshot.clone().ok_or_else(|| Error::internal("a snapshot has no plan"))?;
    if snapshot.done.is_none() && !snapshot.is_resumed() && snapshot.position != reader.point.lsn {
        // A plan of ours that was thought lost came first. The next pass resumes it.
        return Err(changed(&table.name));
    }
    let read_chunk = |chunk: extents::Chunk| {
        let (reader, table, turns) = (reader.clone(), log.table().clone(), turns.clone());
        let replaces = snapshot.begun.contains_key(&chunk.number);
        AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                let turn = turns.acquire().await.map_err(Error::internal)?;
                match reader.lock(&table, Some(chunk.extent.oid)).await {
                    // Another table can use the turn meanwhile.
                    Err(error) if error.reason == Reason::ServerBusy => {
                        drop(turn);
                        reader.source.board.trouble(&table.name, Stage::Snapshot, Some(error));
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                    locked => return reader.copy_chunk(locked?, &chunk, replaces).await,
                }
            }
        }))
    };
    let chunks: Vec<_> =
        extents::chunks(&snapshot.extents, only).filter(|chunk| !snapshot.finished.contains(&chunk.number)).collect();
    let results =
        stream::iter(chunks).map(read_chunk).buffer_unordered(reader.source.plan().snapshot_parallelism.max(1));
    results.map(|joined| joined.map_err(Error::internal)?).try_collect::<()>().await?;
    Ok(snapshot)
}
