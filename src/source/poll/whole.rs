//! A polled table's snapshot: each read of a `FullLoad` table, and the historical load of one with a cursor.
//!
//! A table is read in chunks of pages like a streamed one, at a point that needs no slot. To resume, the unfinished
//! chunks give only the rows that are older than the first point, and the younger ones are then read from all pages.
//! A view or a query is read by one statement, and starts over.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::TryStreamExt;
use tokio::sync::Semaphore;

use super::{
    cursor::Sieve,
    reading::{Reading, own_fault},
    sql,
};
use crate::{
    model::{BackfillMode, Cursor, Result, Table, testing::crash_point},
    postgres::Session,
    source::{
        Point, Reader, Shaper, Source,
        snapshot::{Sink, Sizes, read_chunks},
        wal_position,
    },
    zone::{BatchDraft, Entry, Extent, GenerationState, PartContent, SnapshotStep},
};

impl Source {
    pub(in crate::source) async fn read_polled(&self, table: &Table, turns: Arc<Semaphore>) -> Result<()> {
        let session = self.connect().await?;
        match self.read_whole(&session, table, turns).await {
            Err(error) => Err(own_fault(self, &session, table, error).await),
            read => read,
        }
    }

    async fn read_whole(&self, session: &Session, table: &Table, turns: Arc<Semaphore>) -> Result<()> {
        let at = wal_position(session).await?;
        let log = self.wanted(table, GenerationState::clone)?;
        let reading = Reading::begin(self, session, log.tracked.clone()).await?;
        if table.start != BackfillMode::Skipped {
            reading.check_key_is_unique(None).await?;
        }
        let cursor = if table.extract.is_incremental() { Some(first_cursor(&reading).await?) } else { None };
        let point = Point::without_slot(self).await?;
        let reader = Arc::new(Reader::new(self.clone(), point, self.plan().snapshot_parallelism.max(1)).await?);
        crash_point("snapshot.point_taken");
        let whole = Whole { source: self, log, reader, reading };
        match cursor {
            Some(cursor) if table.start == BackfillMode::Skipped => {
                let cursor = whole.reading.pass_over(cursor).await?;
                whole.commit(whole.planned(Vec::new()), Some(cursor)).await?;
            }
            cursor if table.extract.definition_digest.is_some() => whole.by_one_statement(cursor).await?,
            cursor => whole.by_pages(session, cursor, turns).await?,
        }
        self.note_poll(table, at);
        Ok(())
    }
}

/// With no settled bound, polls of a view would meet all of its rows. So short transactions are waited for.
async fn first_cursor(reading: &Reading<'_>) -> Result<Cursor> {
    let mut cursor = reading.advance(&Cursor::default()).await?;
    for millis in [10, 100, 1000] {
        if cursor.horizon.is_none() && cursor.pending.is_some() && cursor.settled == Default::default() {
            tokio::time::sleep(Duration::from_millis(millis)).await;
            cursor = reading.advance(&cursor).await?;
        }
    }
    Ok(cursor)
}

struct Whole<'a> {
    source: &'a Source,
    log: GenerationState,
    reader: Arc<Reader>,
    reading: Reading<'a>,
}

impl Whole<'_> {
    async fn by_one_statement(&self, cursor: Option<Cursor>) -> Result<()> {
        self.commit(self.planned(vec![Extent { oid: 0, filenode: 0, pages: 0, pages_per_chunk: 1 }]), None).await?;
        let (nothing, mut sink) = (Cursor::default(), self.sink(&self.reading.shaper, Some(0), false));
        let mut sieve = Sieve::new(&nothing);
        let mut rows = pin!(self.reading.rows((&nothing, cursor.as_ref()), false).await?);
        while let Some(row) = rows.try_next().await? {
            if self.reading.sift(&mut sieve, &row)? == Some(true) {
                sink.push(Reader::fields(&row))?;
            }
            sink.store_if_full().await?;
            self.source.wanted(self.log.table(), |_| ())?;
        }
        self.reading.end().await?;
        sink.finish(None).await?;
        self.commit(SnapshotStep::ChunkRead(0), cursor.clone().map(|cursor| sieve.finish(cursor))).await
    }

    async fn by_pages(&self, session: &Session, cursor: Option<Cursor>, turns: Arc<Semaphore>) -> Result<()> {
        let (table, point) = (self.log.table(), self.reader.point.lsn);
        // Its lock must go before another of ours is taken, which would queue behind a waiting ALTER TABLE.
        self.reading.end().await?;
        let cursor = match cursor {
            Some(cursor) => {
                let locked = self.reader.lock(table, None).await?;
                let cursor = self.reading.within(&locked.session).pass_over(cursor).await?;
                self.reader.release(locked).await?;
                Some(cursor)
            }
            None => None,
        };
        let Some(first) = self.log.cursor.as_ref().and_then(|first| first.horizon) else {
            let sizes = Sizes::read(session, std::slice::from_ref(&self.log)).await?;
            self.commit(sizes.plan(&self.log.tracked.fingerprint, point), cursor).await?;
            return read_chunks(&self.reader, table, turns, "true").await.map(drop);
        };

        self.commit(SnapshotStep::Resumed { position: point }, None).await?;
        let young = sql::written_since(first);
        let snapshot = read_chunks(&self.reader, table, turns, &format!("NOT ({young})")).await?;
        let locked = self.reader.lock(table, None).await?;
        let files: Vec<_> = snapshot.extents.iter().map(|extent| (extent.oid, extent.filenode)).collect();
        self.reader.check_files(&locked, &files).await?;
        let (shaper, what) = (&self.reader.shaper(&locked.followed.table)?, "read changed rows again");
        let select =
            format!("SELECT {} FROM {} WHERE {young} AND {}", shaper.select_list(), locked.from, shaper.filter());
        let mut rows = pin!(shaper.explain(locked.session.query_raw(&select, [0_i32; 0]).await, what)?);
        let mut sink = self.sink(shaper, None, true);
        while let Some(row) = shaper.explain(rows.try_next().await, what)? {
            sink.push(Reader::fields(&row))?;
            sink.store_if_full().await?;
        }
        self.reader.release(locked).await?;
        sink.finish(None).await?;
        crash_point("snapshot.reread");
        self.commit(SnapshotStep::ChangedKeysReread, cursor).await
    }

    fn planned(&self, extents: Vec<Extent>) -> SnapshotStep {
        SnapshotStep::Planned { position: self.reader.point.lsn, extents, rows_estimated: 0 }
    }

    fn sink<'a>(&'a self, shaper: &'a Shaper, chunk: Option<u32>, replaces: bool) -> Sink<'a> {
        let Point { lsn: point, taken_ms, .. } = self.reader.point;
        Sink::new(&self.reader, shaper, PartContent::Snapshot { position: point, taken_ms, chunk, replaces })
    }

    async fn commit(&self, step: SnapshotStep, cursor: Option<Cursor>) -> Result<()> {
        let table = self.log.table();
        let step = Entry::Snapshot { table: table.name.clone(), generation: table.generation, step };
        let cursor = cursor.map(|cursor| Entry::Cursor(self.log.cursor_update(cursor)));
        self.source.zone.commit(BatchDraft::of(cursor.into_iter().chain([step]))).await.map(drop)
    }
}
