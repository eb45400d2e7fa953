//! Writes one batch while capture reads the next.

use std::time::Duration;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    model::{Error, Position, Result, Stage, TableName, testing::crash_point},
    source::{Source, stream::Buffer},
    zone::{BatchDraft, Entry, SpacePriority, ZoneState},
};

pub struct Writer {
    source: Source,
    /// Every commit before this is in the zone.
    pub durable: watch::Sender<Position>,
    /// It returns the batch so far, which is empty after a commit.
    writing: Option<AbortOnDropHandle<Result<BatchDraft>>>,
    draft: BatchDraft,
}

pub struct Commit {
    pub entries: Vec<Entry>,
    pub lsn: Position,
    pub surveyed: Option<Position>,
}

impl Writer {
    pub fn new(source: Source, durable: Position) -> Self {
        Self { source, durable: watch::Sender::new(durable), writing: None, draft: BatchDraft::default() }
    }

    pub fn is_busy(&self) -> bool {
        self.writing.is_some()
    }

    /// Adds rows to the batch, and with `commit` ends it. Waits for the write before, which bounds memory.
    pub async fn write(&mut self, buffers: Vec<Buffer>, commit: Option<Commit>) -> Result<()> {
        self.finish().await?;
        let work = write(self.source.clone(), std::mem::take(&mut self.draft), buffers, commit, self.durable.clone());
        self.writing = Some(AbortOnDropHandle::new(tokio::spawn(work)));
        Ok(())
    }

    /// It may be cancelled.
    pub async fn finish(&mut self) -> Result<()> {
        if let Some(writing) = &mut self.writing {
            let written = writing.await;
            self.writing = None;
            self.draft = written.map_err(Error::internal)??;
        }
        Ok(())
    }
}

async fn write(
    source: Source,
    mut draft: BatchDraft,
    buffers: Vec<Buffer>,
    commit: Option<Commit>,
    durable: watch::Sender<Position>,
) -> Result<BatchDraft> {
    let encode = || buffers.into_iter().map(Buffer::encode).collect::<Result<Vec<_>>>();
    let parts = tokio::task::spawn_blocking(encode).await.map_err(Error::internal)??;
    // Housekeeping gets a while to make room. After that the connection must go, or the source could not shut down.
    let mut patience = 0..60;
    while let Err(full) =
        source.zone.check_free_space(parts.iter().map(|part| part.size()).sum(), SpacePriority::Capture)
    {
        patience.next().ok_or_else(|| full.clone())?;
        source.board.fail(Stage::Capture, full);
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    for part in parts {
        source.zone.stage(&mut draft, part).await?;
    }
    let Some(commit) = commit else {
        crash_point("capture.spilled");
        return Ok(draft);
    };
    let renewed = renewed_tables(&source.zone.state(), &commit.entries);
    draft.entries = commit.entries;
    crash_point("capture.before_commit");
    source.zone.commit(draft).await?;
    crash_point("capture.committed");
    durable.send_replace(commit.lsn);
    // What stopped the old generation says nothing about the new one.
    renewed.iter().for_each(|table| source.board.trouble(table, Stage::Load, None));
    source.board.update(|facts| facts.uncaptured_since_ms = None);
    vouch(&source, commit.surveyed);
    Ok(BatchDraft::default())
}

/// Says that capture works, and that the zone holds what a survey found.
pub fn vouch(source: &Source, surveyed: Option<Position>) {
    source.board.update(|facts| facts.surveyed = facts.surveyed.max(surveyed));
    source.board.recover(Stage::Capture);
}

/// The tables that these entries give a new generation.
fn renewed_tables(state: &ZoneState, entries: &[Entry]) -> Vec<TableName> {
    let defined = entries
        .iter()
        .filter_map(|entry| if let Entry::Table(followed) = entry { Some(&followed.table) } else { None });
    let renewed = defined
        .filter(|table| state.tables.get(&table.name).is_some_and(|log| log.table().generation != table.generation));
    renewed.map(|table| table.name.clone()).collect()
}
