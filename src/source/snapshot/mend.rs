//! Ends a resumed snapshot: the keys that changed between its points are taken back and read again.

use std::{pin::pin, sync::Arc};

use futures::TryStreamExt;

use super::{
    Reader,
    sink::{Sink, store},
};
use crate::{
    model::{ChangeMetadata, Column, Error, Result, Rows, RowsBuilder, Table, testing::crash_point},
    zone::{PartContent, SnapshotState, SnapshotStep},
};

const KEYS_A_READ: usize = 20_000;

pub async fn mend(reader: &Reader, table: &Arc<Table>, snapshot: &SnapshotState) -> Result<()> {
    let zone = &reader.source.zone;
    let passed = |state: &crate::zone::ZoneState| state.captured.is_none_or(|captured| captured >= snapshot.position);
    drop(zone.watch().wait_for(passed).await.map_err(Error::internal)?);
    let log = reader.log(table)?;
    let columns = table.key_columns();
    let mut keys = Keys::new(&columns);
    for number in log.began..=log.last_change {
        let batch = zone.batch_or_remainder(number).await?;
        batch.check_has(table.generation)?;
        for part in batch.manifest.parts.iter().filter(|part| part.is_changes() && part.generation == table.generation)
        {
            let rows = zone.rows(Some(&batch), part, &columns).await?;
            for row in (0..rows.len())
                .filter(|&row| (snapshot.first_position..snapshot.position).contains(&rows.metadata(row).position))
            {
                keys.add(&rows, row)?;
                if keys.seen.len() >= KEYS_A_READ {
                    read_again(reader, table, snapshot, std::mem::replace(&mut keys, Keys::new(&columns))).await?;
                }
            }
        }
    }
    // Also with no keys, since this is where a TRUNCATE between the points shows.
    read_again(reader, table, snapshot, keys).await?;
    store(
        reader,
        table,
        PartContent::Retracted,
        RowsBuilder::without_metadata(&[]),
        Some(SnapshotStep::ChangedKeysReread),
    )
    .await
}

async fn read_again(reader: &Reader, table: &Arc<Table>, snapshot: &SnapshotState, keys: Keys<'_>) -> Result<()> {
    let locked = reader.lock(table, None).await?;
    reader
        .check_files(&locked, &snapshot.extents.iter().map(|extent| (extent.oid, extent.filenode)).collect::<Vec<_>>())
        .await?;
    let [retracted, wanted] = keys.rows;
    store(reader, table, PartContent::Retracted, retracted, None).await?;
    crash_point("snapshot.reread");

    let table = &locked.followed.table;
    let content = PartContent::Snapshot {
        position: reader.point.lsn,
        taken_ms: reader.point.taken_ms,
        chunk: None,
        replaces: false,
    };
    let shaper = reader.shaper(table)?;
    let mut sink = Sink::new(reader, &shaper, content);
    let wanted = Rows::new(&wanted.finish()?, keys.columns, ChangeMetadata::default())?;
    let mut rows = pin!(reader.select(&locked, &shaper, &wanted).await?);
    while let Some(row) = shaper.explain(rows.try_next().await, "read changed rows again")? {
        sink.push(Reader::fields(&row))?;
        sink.store_if_full().await?;
    }
    reader.release(locked).await?;
    sink.finish(None).await
}

/// Distinct keys, once for the zone and once for the source.
struct Keys<'a> {
    columns: &'a [Column],
    seen: hashbrown::HashSet<Vec<u8>>,
    rows: [RowsBuilder; 2],
}

impl<'a> Keys<'a> {
    fn new(columns: &'a [Column]) -> Self {
        Self {
            columns,
            seen: Default::default(),
            rows: std::array::from_fn(|_| RowsBuilder::without_metadata(columns)),
        }
    }

    fn add(&mut self, from: &Rows, row: usize) -> Result<()> {
        let values = || (0..self.columns.len()).map(|position| (position, from.value(position, row)));
        let mut key = Vec::new();
        values().for_each(|(_, value)| value.write_key(&mut key));
        if self.seen.insert(key) {
            for rows in &mut self.rows {
                values().try_for_each(|(position, value)| rows.push(position, value)).map_err(Error::internal)?;
                rows.end_row();
            }
        }
        Ok(())
    }
}
