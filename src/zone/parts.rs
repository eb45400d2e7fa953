//! Adds rows to a batch as Parquet parts, and reads them back.

use std::sync::{Arc, Mutex, PoisonError, atomic::Ordering};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

use super::{
    BatchDraft, Zone,
    envelope::damaged,
    keys::{self, FileOrigin, MANIFESTS},
    manifest::{Batch, Part, PartContent, PartLocation},
    parquet, purged_file,
};
use crate::model::{
    BatchId, ChangeMetadata, Column, Error, Generation, Reason, Result, Rows, RowsBuilder, Table, TableName, testing,
};

/// A part of changes up to this size is stored inside its manifest, so that a small batch is one object however many
/// tables it has.
const MAX_INLINE_PART_BYTES: usize = 512 << 10;
const MAX_INLINE_BATCH_BYTES: u64 = 4 << 20;

/// How many files are read or written at once, since the zone may be in a bucket that is far away.
pub const CONCURRENT_REQUESTS: usize = 16;

/// Rows that are encoded as Parquet but not stored yet.
pub struct EncodedPart {
    pub(super) part: Part,
    pub(super) bytes: Bytes,
    is_of_partial_reload: bool,
}

impl EncodedPart {
    /// Encoding is CPU-bound, so call this on a blocking thread.
    pub fn new(table: &Table, content: PartContent, rows: RowsBuilder) -> Result<Self> {
        let row_count = rows.rows() as u64;
        let memory = rows.bytes() as u64;
        // Each change has its position in its row. Snapshot rows do not, and their file outlives its manifest, so the
        // file must describe itself.
        let description = (!matches!(content, PartContent::Changes { .. }))
            .then(|| serde_json::json!({"content": content, "table": table}).to_string());
        let bytes = parquet::encode(&rows.finish()?, description).map_err(Error::internal)?;
        let part = Self::of_file(table.name.clone(), table.snapshot_id(), content, row_count, memory, bytes);
        Ok(Self { is_of_partial_reload: table.partial_reload.is_some(), ..part })
    }

    pub(super) fn of_file(
        table: TableName,
        generation: Generation,
        content: PartContent,
        rows: u64,
        memory: u64,
        bytes: Bytes,
    ) -> Self {
        Self {
            part: Part {
                table,
                generation,
                content,
                rows,
                memory,
                bytes: bytes.len() as u64,
                checksum: crc32fast::hash(&bytes),
                // `Zone::add_parts` sets the real location.
                location: PartLocation::Inline(0),
            },
            bytes,
            is_of_partial_reload: false,
        }
    }

    pub fn size(&self) -> u64 {
        self.part.bytes
    }
}

/// Until it drops, this guard stops housekeeping from mistaking an uncommitted data file for an orphan.
pub(super) struct OrphanGuard {
    orphan_guards: Arc<Mutex<Vec<BatchId>>>,
    after: BatchId,
}

impl Drop for OrphanGuard {
    fn drop(&mut self) {
        let mut orphan_guards = self.orphan_guards.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(index) = orphan_guards.iter().position(|&after| after == self.after) {
            orphan_guards.swap_remove(index);
        }
    }
}

impl Zone {
    /// Adds parts to the draft in this order, writing each to a file of its own unless it is small. After an error the
    /// draft must not be committed.
    pub async fn add_parts(&self, draft: &mut BatchDraft, parts: Vec<EncodedPart>) -> Result<()> {
        let inline_limit = testing::setting("BATCH_BYTES").map_or(MAX_INLINE_BATCH_BYTES, |bytes| bytes / 4);
        let mut writes = Vec::new();
        for EncodedPart { mut part, bytes, is_of_partial_reload } in parts {
            if self.is_outdated_and_hidden(&part) {
                continue;
            }
            let fits = bytes.len() <= MAX_INLINE_PART_BYTES && draft.inline_bytes + part.bytes <= inline_limit;
            if part.is_changes() && fits {
                part.location = PartLocation::Inline(draft.inline_bytes);
                draft.inline_bytes += part.bytes;
                draft.inline.push(bytes);
            } else {
                let orphan_guard = self.orphan_guard();
                let origin = FileOrigin { after: orphan_guard.after, epoch: self.epoch() };
                let number = self.file_counter.fetch_add(1, Ordering::Relaxed);
                let key = match is_of_partial_reload {
                    true => keys::partial_reload_data(&part.table, part.generation, origin, number),
                    false => keys::data(&part.table, part.generation, &part.content, origin, number),
                };
                draft.orphan_guards.push(orphan_guard);
                writes.push(self.write_file(key.clone(), bytes));
                part.location = PartLocation::File(key);
            }
            draft.parts.push(part);
        }
        stream::iter(writes).buffer_unordered(CONCURRENT_REQUESTS).try_collect().await
    }

    /// A reader that has not noticed a resync yet must not store values that were hidden since. Nothing would load them.
    fn is_outdated_and_hidden(&self, part: &Part) -> bool {
        self.predates_hiding(part)
            && (part.is_snapshot() || self.state().generation(&part.table, part.generation).is_none())
    }

    /// Fails if the draft is that of a poll which began before one of its table's columns was hidden. A purge would not
    /// find its values, and the table's next snapshot reads its rows anyway.
    pub(super) fn check_poll_hides_enough(&self, draft: &BatchDraft) -> Result<()> {
        let is_poll = draft.entries.iter().any(|entry| matches!(entry, super::Entry::Cursor(_)));
        match draft.parts.iter().find(|part| is_poll && self.predates_hiding(part)) {
            Some(Part { table, .. }) => {
                let cause = format!("A column of {table} was hidden while the table was being read");
                Err(Error::new(Reason::TableChanged, cause, "Tailrace will read it again."))
            }
            None => Ok(()),
        }
    }

    fn predates_hiding(&self, part: &Part) -> bool {
        self.state().purges.iter().any(|it| it.table.generation > part.generation && it.table.name == part.table)
    }

    pub(super) async fn write_file(&self, key: String, bytes: Bytes) -> Result<()> {
        let size = bytes.len() as u64;
        self.store.put(&key, bytes).await?;
        self.bytes.fetch_add(size, Ordering::Relaxed);
        Ok(())
    }

    /// Reads a part's rows with these columns. `batch` is the batch that lists the part, and is needed only if the part
    /// is inline.
    pub async fn read_part(&self, batch: Option<&Batch>, part: &Part, columns: &[Column]) -> Result<Rows> {
        let (key, file) = match (&part.location, batch) {
            (PartLocation::File(key), _) => {
                (key.clone(), self.store.get(key).await?.ok_or_else(|| damaged(key, "is missing"))?)
            }
            (PartLocation::Inline(_), Some(batch)) => batch.inline_file(part),
            (PartLocation::Inline(_), None) => {
                return Err(Error::internal("An inline part was read without its batch"));
            }
        };
        let shared = match part.content {
            PartContent::Snapshot { position, taken_ms, .. } => {
                ChangeMetadata::of_snapshot(part.generation, position, taken_ms)
            }
            _ => ChangeMetadata::default(),
        };
        let checksum = part.checksum;
        let columns = columns.to_vec();
        let decode = move || Rows::new(&decode_checked(&key, file, checksum)?, &columns, shared);
        tokio::task::spawn_blocking(decode).await.map_err(Error::internal)?
    }

    /// Returns a batch such that every data file written before it has been committed or abandoned.
    pub(super) fn oldest_uncommitted_write(&self) -> BatchId {
        let orphan_guards = self.orphan_guards.lock().unwrap_or_else(PoisonError::into_inner);
        orphan_guards.iter().copied().fold(self.state().head, BatchId::min)
    }

    fn orphan_guard(&self) -> OrphanGuard {
        let mut orphan_guards = self.orphan_guards.lock().unwrap_or_else(PoisonError::into_inner);
        let after = self.state().head;
        orphan_guards.push(after);
        OrphanGuard { orphan_guards: self.orphan_guards.clone(), after }
    }
}

impl Batch {
    /// Estimates the bytes that the batch takes in memory.
    pub fn memory(&self) -> u64 {
        (self.inline.len() + self.manifest.parts.len() * 512) as u64
    }

    /// Returns the manifest's key and an inline part's bytes. If the object is truncated, the bytes fail their
    /// checksum.
    pub(super) fn inline_file(&self, part: &Part) -> (String, Bytes) {
        let PartLocation::Inline(offset) = part.location else { return Default::default() };
        let bytes = self.inline.get(offset as usize..).and_then(|rest| rest.get(..part.bytes as usize));
        (keys::numbered(MANIFESTS, self.manifest.batch), self.inline.slice_ref(bytes.unwrap_or_default()))
    }
}

pub(super) fn decode_checked(key: &str, file: Bytes, checksum: u32) -> Result<arrow_array::RecordBatch> {
    if crc32fast::hash(&file) != checksum && purged_file::replaced_checksum(&file) != Some(checksum) {
        return Err(damaged(key, "fails its checksum"));
    }
    parquet::decode(file).map_err(|error| damaged(key, &format!("cannot be read: {error}")))
}
