//! A snapshot's rows on their way into the zone. Each file is committed at once, so that the loader can take it and
//! housekeeping can free its room, however large the table is.

use std::{sync::Arc, time::Duration};

use super::Reader;
use crate::{
    model::{Error, Result, RowsBuilder, Stage, Table, testing::crash_point},
    source::Shaper,
    zone::{BatchDraft, EncodedPart, Entry, PartContent, SnapshotStep, SpacePriority, Zone},
};

pub struct Sink<'a> {
    reader: &'a Reader,
    shaper: &'a Shaper,
    content: PartContent,
    rows: RowsBuilder,
    scratch: Vec<u8>,
}

impl<'a> Sink<'a> {
    pub fn new(reader: &'a Reader, shaper: &'a Shaper, content: PartContent) -> Self {
        Self {
            reader,
            rows: RowsBuilder::without_metadata(&shaper.table.columns),
            shaper,
            content,
            scratch: Vec::new(),
        }
    }

    pub fn push<'b>(&mut self, fields: impl Iterator<Item = Option<&'b [u8]>>) -> Result<()> {
        self.shaper.push(&mut self.rows, &mut self.scratch, fields)?;
        self.rows.end_row();
        Ok(())
    }

    pub async fn store_if_full(&mut self) -> Result<()> {
        if self.rows.bytes() < self.reader.part_bytes {
            return Ok(());
        }
        let full = std::mem::replace(&mut self.rows, RowsBuilder::without_metadata(&self.shaper.table.columns));
        Box::pin(store(self.reader, &self.shaper.table, self.content, full, None)).await
    }

    pub async fn finish(self, step: Option<SnapshotStep>) -> Result<()> {
        store(self.reader, &self.shaper.table, self.content, self.rows, step).await
    }
}

pub async fn store(
    reader: &Reader,
    table: &Arc<Table>,
    content: PartContent,
    rows: RowsBuilder,
    step: Option<SnapshotStep>,
) -> Result<()> {
    let (zone, board) = (&reader.source.zone, &reader.source.board);
    let mut draft = BatchDraft::of(step.map(|step| Entry::Snapshot {
        table: table.name.clone(),
        generation: table.generation,
        step,
    }));
    if rows.rows() > 0 {
        let owned = table.clone();
        let part = tokio::task::spawn_blocking(move || EncodedPart::new(&owned, content, rows))
            .await
            .map_err(Error::internal)??;
        while let Err(full) = zone.check_free_space(part.size(), urgency(zone)) {
            board.warn(Stage::Snapshot, Some(full));
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        board.warn(Stage::Snapshot, None);
        zone.stage(&mut draft, part).await?;
        crash_point("snapshot.file_written");
    }
    zone.commit(draft).await.map(drop)
}

/// Changes that wait for a snapshot can fill the volume, and only that snapshot can free them.
fn urgency(zone: &Zone) -> SpacePriority {
    if zone.state().files.iter().any(|(_, part)| part.is_snapshot()) {
        SpacePriority::Snapshot
    } else {
        SpacePriority::Unblocking
    }
}
