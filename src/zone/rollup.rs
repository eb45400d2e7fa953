//! Gathers the small parts that lie inside manifests into plain Parquet files, a folder for each table.

use std::collections::BTreeMap;

use arrow_array::RecordBatch;
use bytes::Bytes;

use super::{BatchDraft, EncodedPart, Part, PartContent, Zone, parquet, parts::decode_checked};
use crate::model::{BatchId, Error, Reason, Result, TableName};

/// Bounds the memory of one round.
const ROUND_BYTES: u64 = 24 << 20;

struct Small {
    part: Part,
    key: String,
    file: Bytes,
}

/// Rolls up batches from `first` on, into the draft, and returns the last one that it took.
pub async fn roll_up(zone: &Zone, draft: &mut BatchDraft, first: BatchId, last: BatchId) -> Result<BatchId> {
    let mut tables = BTreeMap::<TableName, Vec<Small>>::new();
    let (mut through, mut bytes) = (first - 1, 0);
    while through < last && bytes < ROUND_BYTES {
        through += 1;
        let Some(batch) = unless_damaged(zone.batch(through).await)? else { continue };
        for part in batch.manifest.parts.iter().filter(|part| part.file().is_none()) {
            let (key, file) = batch.inline_file(part);
            bytes += part.bytes;
            tables.entry(part.table.clone()).or_default().push(Small { part: part.clone(), key, file });
        }
    }
    for parts in tables.into_values() {
        for file in tokio::task::spawn_blocking(|| join(parts)).await.map_err(Error::internal)?? {
            zone.stage(draft, file).await?;
        }
    }
    Ok(through)
}

/// One file for each run of parts with the same columns.
fn join(parts: Vec<Small>) -> Result<Vec<EncodedPart>> {
    let mut files = Vec::new();
    let mut open: Option<Joined> = None;
    for Small { part, key, file } in parts {
        let Some(rows) = unless_damaged(decode_checked(&key, file, part.checksum))? else { continue };
        files.extend(open.take_if(|joined| joined.schema != rows.schema()).map(Joined::finish).transpose()?);
        let joined = match &mut open {
            Some(joined) => joined,
            None => open.insert(Joined::new(part, &rows)?),
        };
        joined.rows += rows.num_rows() as u64;
        joined.writer.write(&rows).map_err(Error::internal)?;
    }
    files.extend(open.map(Joined::finish).transpose()?);
    Ok(files)
}

struct Joined {
    first: Part,
    schema: arrow_schema::SchemaRef,
    rows: u64,
    writer: parquet::Writer,
}

impl Joined {
    fn new(first: Part, rows: &RecordBatch) -> Result<Self> {
        let writer = parquet::compact_writer(rows.schema()).map_err(Error::internal)?;
        Ok(Self { first, schema: rows.schema(), rows: 0, writer })
    }

    fn finish(self) -> Result<EncodedPart> {
        let bytes = self.writer.into_inner().map_err(Error::internal)?.into();
        Ok(EncodedPart::of_file(self.first.table, self.first.generation, PartContent::RolledUp, (self.rows, 0), bytes))
    }
}

/// One bad file must not stop housekeeping for good. The loader refuses it in its own turn.
fn unless_damaged<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.reason == Reason::ZoneDamaged => {
            tracing::warn!("{}, so its changes are left out of the rolled-up files", error.cause);
            Ok(None)
        }
        other => other.map(Some),
    }
}
