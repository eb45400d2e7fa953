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

use futures::{StreamExt, TryStreamExt, stream};
pub use reader::{Locked, Reader};
use tokio::{sync::Semaphore, task::JoinSet};
use tokio_util::task::AbortOnDropHandle;

use super::{Point, Source};
use crate::{
    model::{Error, Kind, Reason, Result, Retries, Stage, Table, TableName, testing::crash_point},
    zone::{Draft, Entry, Snapshot, SnapshotStep, TableLog},
};

impl Source {
    pub async fn snapshots(&self) -> Result<()> {
        let parallelism = self.plan().snapshot_parallelism.max(1);
        let turns = Arc::new(Semaphore::new(parallelism));
        let (mut running, mut busy) = (JoinSet::new(), HashSet::<TableName>::new());
        let (mut states, mut retries) = (self.zone.watch(), Retries::new(Duration::from_secs(300)));
        loop {
            // Capture first makes sure that this is the source that the zone knows.
            let capturing =
                self.board.facts().surveyed.is_some() && !self.board.facts().errors.contains_key(&Stage::Capture);
            let is_due = |log: &&TableLog| {
                let name = &log.table().name;
                log.snapshot_done().is_none()
                    && log.followed.is_active()
                    && !busy.contains(name)
                    && retries.is_due(name)
            };
            let due: Vec<TableLog> = states.borrow_and_update().tables.values().filter(is_due).cloned().collect();
            let waits = !due.is_empty() && !capturing;
            if let Some((reader, tables)) = self.begin_pass(due.into_iter().filter(|_| capturing), parallelism).await? {
                for table in tables {
                    busy.insert(table.name.clone());
                    let work = read_table(reader.clone(), table.clone(), turns.clone(), parallelism);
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

    /// Takes a point and records where each table's snapshot stands. Returns the tables to read there.
    async fn begin_pass(
        &self,
        due: impl Iterator<Item = TableLog>,
        parallelism: usize,
    ) -> Result<Option<(Arc<Reader>, Vec<Arc<Table>>)>> {
        let (due, spoilt): (Vec<_>, Vec<_>) = due.partition(|log| log.snapshot.is_none() || can_resume(log.table()));
        for log in spoilt {
            self.board.reload(
                &log.table().name,
                log.table().generation,
                "its snapshot was cut off, and it has no key to resume by",
            );
        }
        if due.is_empty() {
            return Ok(None);
        }
        let point = Point::take(self).await?;
        crash_point("snapshot.point_taken");
        let (lsn, reader) = (point.lsn, Arc::new(Reader::new(self.clone(), point, parallelism).await?));
        let sizes = extents::Sizes::read(reader.present(), &due).await?;
        let step = |log: &TableLog| {
            let step = if log.snapshot.is_some() {
                SnapshotStep::Resumed { point: lsn }
            } else {
                sizes.plan(&log.followed.fingerprint, lsn)
            };
            Entry::Snapshot { table: log.table().name.clone(), generation: log.table().generation, step }
        };
        self.zone.commit(Draft::of(due.iter().map(step))).await?;
        Ok(Some((reader, due.iter().map(|log| log.table().clone()).collect())))
    }

    fn conclude(&self, table: &Table, result: Result<()>, retries: &mut Retries) -> Result<()> {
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
        |column: &crate::model::Column| column.kind != Kind::Other || !column.postgres_type.starts_with("text");
    table.is_streamed() && !table.key.is_empty() && table.has_plain_key() && table.key_columns().iter().all(is_plain)
}

async fn read_table(reader: Arc<Reader>, table: Arc<Table>, turns: Arc<Semaphore>, parallelism: usize) -> Result<()> {
    let snapshot: Snapshot = reader.log(&table)?.snapshot.ok_or_else(|| Error::internal("a snapshot has no plan"))?;
    if !snapshot.is_resumed() && snapshot.point != reader.point.lsn {
        // A plan of ours that was thought lost came first. The next pass resumes it.
        return Err(reader::changed(&table.name));
    }
    let read_chunk = |chunk: extents::Chunk| {
        let (reader, table, turns) = (reader.clone(), table.clone(), turns.clone());
        let replaces = snapshot.begun.contains_key(&chunk.number);
        AbortOnDropHandle::new(tokio::spawn(async move {
            let _turn = turns.acquire().await.map_err(Error::internal)?;
            reader.copy_chunk(&table, &chunk, replaces).await
        }))
    };
    let chunks: Vec<_> =
        extents::chunks(&snapshot.extents).filter(|chunk| !snapshot.finished.contains(&chunk.number)).collect();
    let results = stream::iter(chunks).map(read_chunk).buffer_unordered(parallelism);
    results.map(|joined| joined.map_err(Error::internal)?).try_collect::<()>().await?;
    if snapshot.is_resumed() {
        let _turn = turns.acquire().await.map_err(Error::internal)?;
        mend::mend(&reader, &table, &snapshot).await?;
    }
    Ok(())
}
