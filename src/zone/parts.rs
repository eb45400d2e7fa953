//! Putting rows into a batch, and reading them back.

use std::sync::{Arc, Mutex, PoisonError, atomic::Ordering};

use bytes::Bytes;

use super::{
    BatchDraft, Zone,
    envelope::damaged,
    keys::{self, MANIFESTS, Staging},
    manifest::{Batch, Part, PartContent, PartLocation},
    parquet,
};
use crate::model::{
    BatchId, ChangeMetadata, Column, Error, Generation, Reason, Result, Rows, RowsBuilder, Table, TableName, testing,
};

/// Changes smaller than this lie in their manifest, so that a small batch is one object however many tables it has.
const INLINE_PART: usize = 512 << 10;
const INLINE_TOTAL: u64 = 4 << 20;

/// Rows as Parquet, not yet stored.
pub struct EncodedPart {
    part: Part,
    bytes: Bytes,
}

impl EncodedPart {
    /// This takes a while, so call it off the runtime's threads.
    pub fn new(table: &Table, content: PartContent, rows: RowsBuilder) -> Result<Self> {
        let (count, memory) = (rows.rows() as u64, rows.bytes() as u64);
        // Changes carry their position in each row. A snapshot's file outlives its manifest, so it must say what it is.
        let about = (!matches!(content, PartContent::Changes { .. }))
            .then(|| serde_json::json!({"content": content, "table": table}).to_string());
        let bytes = parquet::encode(&rows.finish()?, about).map_err(Error::internal)?;
        Ok(Self::of_file(table.name.clone(), table.generation, content, (count, memory), bytes))
    }

    pub(super) fn of_file(
        table: TableName,
        generation: Generation,
        content: PartContent,
        size: (u64, u64),
        bytes: Bytes,
    ) -> Self {
        let ((rows, memory), checksum, place) = (size, crc32fast::hash(&bytes), PartLocation::Inline(0));
        Self {
            part: Part {
                table,
                generation,
                content,
                rows,
                memory,
                bytes: bytes.len() as u64,
                checksum,
                location: place,
            },
            bytes,
        }
    }

    pub fn size(&self) -> u64 {
        self.part.bytes
    }
}

/// Who may take the last room on a volume. The number is how many reserves it must leave.
#[derive(Clone, Copy)]
pub enum SpacePriority {
    /// The next file of a snapshot, when all before it are loaded.
    Unblocking = 1,
    Capture = 2,
    Snapshot = 4,
    /// Keeping what is already loaded.
    Retention = 6,
}

/// Keeps housekeeping from taking a staged file for an orphan.
pub(super) struct Hold {
    holds: Arc<Mutex<Vec<BatchId>>>,
    after: BatchId,
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut holds = self.holds.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(position) = holds.iter().position(|&after| after == self.after) {
            holds.swap_remove(position);
        }
    }
}

impl Zone {
    /// Adds a part to the draft, writing it to a file of its own unless it is small.
    pub async fn stage(&self, draft: &mut BatchDraft, EncodedPart { mut part, bytes }: EncodedPart) -> Result<()> {
        let room = testing::setting("BATCH_BYTES").map_or(INLINE_TOTAL, |bytes| bytes / 4);
        if part.is_changes() && bytes.len() <= INLINE_PART && draft.inline_bytes + part.bytes <= room {
            part.location = PartLocation::Inline(draft.inline_bytes);
            draft.inline_bytes += part.bytes;
            draft.inline.push(bytes);
        } else {
            let hold = self.hold();
            let staging = Staging { after: hold.after, epoch: self.epoch() };
            let key = keys::data(
                &part.table,
                part.generation,
                &part.content,
                staging,
                self.serial.fetch_add(1, Ordering::Relaxed),
            );
            draft.holds.push(hold);
            self.store.put(&key, bytes).await?;
            self.bytes.fetch_add(part.bytes, Ordering::Relaxed);
            part.location = PartLocation::File(key);
        }
        draft.parts.push(part);
        Ok(())
    }

    /// The part's rows in these columns. `batch` is the one that names it, and only an inline part needs it.
    pub async fn rows(&self, batch: Option<&Batch>, part: &Part, columns: &[Column]) -> Result<Rows> {
        let (key, file) = match (&part.location, batch) {
            (PartLocation::File(key), _) => {
                (key.clone(), self.store.get(key).await?.ok_or_else(|| damaged(key, "is missing"))?)
            }
            (PartLocation::Inline(_), Some(batch)) => batch.inline_file(part),
            (PartLocation::Inline(_), None) => {
                return Err(Error::internal("an inline part was read without its batch"));
            }
        };
        let shared = match part.content {
            PartContent::Snapshot { position: point, taken_ms, .. } => {
                ChangeMetadata::of_snapshot(part.generation, point, taken_ms)
            }
            _ => ChangeMetadata::default(),
        };
        let (checksum, columns) = (part.checksum, columns.to_vec());
        let decode = move || Rows::new(&decode_checked(&key, file, checksum)?, &columns, shared);
        tokio::task::spawn_blocking(decode).await.map_err(Error::internal)?
    }

    /// Fails if the volume has no room for so many bytes, and then has housekeeping delete what is loaded.
    pub fn check_free_space(&self, bytes: u64, urgency: SpacePriority) -> Result<()> {
        if !self.has_room(bytes, SpacePriority::Retention) {
            self.short_of_space.notify_one();
        }
        if self.has_room(bytes, urgency) {
            return Ok(());
        }
        let consequence = match urgency {
            SpacePriority::Capture => "capture has stopped and the source holds WAL",
            _ => "snapshots are paused",
        };
        Err(Error::new(
            Reason::ZoneFull,
            format!("the File Zone {} is full, so {consequence}", self.store),
            "Let the target load what is captured, or enlarge the volume.",
        ))
    }

    pub(super) fn has_room(&self, bytes: u64, urgency: SpacePriority) -> bool {
        self.store
            .disk_space()
            .is_none_or(|space| space.free >= bytes + (space.total / 20).min(128 << 20) * urgency as u64)
    }

    /// Every file staged before this batch has been committed or given up.
    pub(super) fn first_unsettled(&self) -> BatchId {
        let holds = self.holds.lock().unwrap_or_else(PoisonError::into_inner);
        holds.iter().copied().fold(self.state().head, BatchId::min)
    }

    fn hold(&self) -> Hold {
        let mut holds = self.holds.lock().unwrap_or_else(PoisonError::into_inner);
        let after = self.state().head;
        holds.push(after);
        Hold { holds: self.holds.clone(), after }
    }
}

impl Batch {
    /// About what it takes to keep.
    pub fn memory(&self) -> u64 {
        (self.inline.len() + self.manifest.parts.len() * 512) as u64
    }

    /// The manifest's key and the part's bytes. If they are cut short, the checksum says so.
    pub(super) fn inline_file(&self, part: &Part) -> (String, Bytes) {
        let PartLocation::Inline(offset) = part.location else { return Default::default() };
        let bytes = self.inline.get(offset as usize..).and_then(|rest| rest.get(..part.bytes as usize));
        (keys::numbered(MANIFESTS, self.manifest.batch), self.inline.slice_ref(bytes.unwrap_or_default()))
    }
}

pub(super) fn decode_checked(key: &str, file: Bytes, checksum: u32) -> Result<arrow_array::RecordBatch> {
    if crc32fast::hash(&file) != checksum {
        return Err(damaged(key, "fails its checksum"));
    }
    parquet::decode(file).map_err(|error| damaged(key, &format!("cannot be read: {error}")))
}
