//! Rolls up the small parts that are stored inside manifests into plain Parquet files, in a folder for each table.

use std::collections::BTreeMap;

use arrow_array::RecordBatch;
use bytes::Bytes;

use super::{BatchDraft, EncodedPart, Part, PartContent, Zone, parquet, parts::decode_checked};
use crate::model::{BatchId, Error, Reason, Result, TableName};

/// Limits the memory that one call of [`roll_up`] uses.
const ROUND_BYTES: u64 = 24 << 20;

struct InlinePart {
    part: Part,
    key: String,
    file: Bytes,
}

/// Adds the rolled-up changes of the batches from `first` to at most `last` to the draft. Returns the last batch that
/// it covered.
pub async fn roll_up(zone: &Zone, draft: &mut BatchDraft, first: BatchId, last: BatchId) -> Result<BatchId> {
    let mut tables = BTreeMap::<TableName, Vec<InlinePart>>::new();
    let mut through = first - 1;
    let mut bytes = 0;
    while through < last && bytes < ROUND_BYTES {
        through += 1;
        let Some(batch) = unless_damaged(zone.batch(through).await)? else { continue };
        for part in batch.manifest.parts.iter().filter(|part| part.file().is_none()) {
            let (key, file) = batch.inline_file(part);
            bytes += part.bytes;
            tables.entry(part.table.clone()).or_default().push(InlinePart { part: part.clone(), key, file });
        }
    }
    let mut files = Vec::new();
    for parts in tables.into_values() {
        files.extend(tokio::task::spawn_blocking(|| concatenate(parts)).await.map_err(Error::internal)??);
    }
    zone.add_parts(draft, files).await?;
    Ok(through)
}

/// Writes one file for each run of consecutive parts that have the same generation and columns.
fn concatenate(parts: Vec<InlinePart>) -> Result<Vec<EncodedPart>> {
    let mut files = Vec::new();
    let mut open: Option<RolledUpFile> = None;
    for InlinePart { part, key, file } in parts {
        let Some(rows) = unless_damaged(decode_checked(&key, file, part.checksum))? else { continue };
        if let Some(finished) =
            open.take_if(|output| output.first.generation != part.generation || output.schema != rows.schema())
        {
            files.push(finished.finish()?);
        }
        let output = match &mut open {
            Some(output) => output,
            None => open.insert(RolledUpFile::new(part, &rows)?),
        };
        output.rows += rows.num_rows() as u64;
        output.writer.write(&rows).map_err(Error::internal)?;
    }
    if let Some(last) = open {
        files.push(last.finish()?);
    }
    Ok(files)
}

struct RolledUpFile {
    first: Part,
    schema: arrow_schema::SchemaRef,
    rows: u64,
    writer: parquet::Writer,
}

impl RolledUpFile {
    fn new(first: Part, rows: &RecordBatch) -> Result<Self> {
        let writer = parquet::compact_writer(rows.schema()).map_err(Error::internal)?;
        Ok(Self { first, schema: rows.schema(), rows: 0, writer })
    }

    fn finish(self) -> Result<EncodedPart> {
        let bytes = self.writer.into_inner().map_err(Error::internal)?.into();
        Ok(EncodedPart::of_file(self.first.table, self.first.generation, PartContent::RolledUp, self.rows, 0, bytes))
    }
}

/// Skips a damaged file, so that it cannot stop housekeeping forever. The loader reports it when it gets there.
fn unless_damaged<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.reason == Reason::ZoneDamaged => {
            tracing::warn!("{}, so its changes are left out of the rolled-up files", error.cause);
            Ok(None)
        }
        other => other.map(Some),
    }
}
