//! What one batch says. These types are the stored format: a change to them needs a new format number.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::model::{
    BatchId, ChangeCounts, Cursor, Generation, Position, TableName, TrackedTable, large_rows::LARGE_ROW,
};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub zone: String,
    pub batch: BatchId,
    /// Drawn at each start, so that a worker knows a write of its own whose answer was lost.
    pub writer: u64,
    pub written_ms: i64,
    pub entries: Vec<Entry>,
    pub parts: Vec<Part>,
}

impl Manifest {
    pub fn captured(&self) -> Option<Position> {
        self.entries
            .iter()
            .find_map(|entry| if let Entry::Captured { position: lsn, .. } = entry { Some(*lsn) } else { None })
    }
}

/// A manifest with the small parts that lie in the same object.
#[derive(Debug)]
pub struct Batch {
    pub manifest: Manifest,
    pub(super) inline: Bytes,
    /// Set if the whole batch has expired, and only the changes of these generations were kept.
    pub(super) only: Option<Arc<[Generation]>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Entry {
    /// Which server, slot and publication the changes come from.
    Origin(StreamOrigin),
    /// The stream is broken off: there is no position, and every table needs a new generation.
    #[serde(rename = "Severed")]
    StreamReset,
    /// There is no slot, and no position. Only the streamed tables need a new generation.
    #[serde(rename = "Unslotted")]
    LogReadingStopped,
    /// Tailrace dropped the slot to keep the WAL budget, so its loss needs no person.
    #[serde(rename = "SlotGivenUp")]
    SlotDroppedForBudget,
    /// Every commit before `lsn` is in this batch or an earlier one.
    Captured {
        #[serde(rename = "lsn")]
        position: Position,
        next_order: i64,
    },
    Table(Arc<TrackedTable>),
    /// Patterns that have been expanded, and the tables that they took in.
    Admitted {
        patterns: Vec<String>,
        tables: Vec<TableName>,
        /// Entries of `tables` that have matched a table, and so are no typos.
        #[serde(default)]
        matched: Vec<String>,
    },
    /// Tables that are gone from the source, and of which nothing is wanted any more.
    Forgotten {
        #[serde(rename = "followed")]
        tracked: Vec<TableName>,
        admitted: Vec<TableName>,
    },
    /// These generations are in the target. The status needs that while the target cannot be asked.
    Installed(Vec<(TableName, Generation)>),
    Snapshot {
        table: TableName,
        generation: Generation,
        step: SnapshotStep,
    },
    #[serde(rename = "Housekept")]
    Housekeeping(HousekeepingRecord),
    Cursor(CursorUpdate),
    #[serde(rename = "Moved")]
    Repositioned {
        table: TableName,
        generation: Generation,
        #[serde(rename = "moved")]
        reposition: Reposition,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CursorUpdate {
    pub table: TableName,
    pub generation: Generation,
    pub cursor: Cursor,
    /// The action that last set the cursor. A poll's move counts only if no other has since the poll began.
    pub set_by: Option<String>,
    #[serde(rename = "by_hand")]
    pub is_manual: bool,
}

/// What changing a table's position has left the loader unable to rely on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reposition {
    /// The target may already hold the changes before this.
    pub replays_until: Position,
    /// It lacks changes between these.
    #[serde(rename = "passed_over")]
    pub skipped_range: Option<(Position, Position)>,
    /// A digest of the action's name, once the target has made the move.
    #[serde(default)]
    pub by: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StreamOrigin {
    pub system: String,
    pub timeline: u32,
    pub database: String,
    pub slot: String,
    /// Tailrace made the slot, and so may drop it.
    pub owns_slot: bool,
    pub publication_version: u32,
    #[serde(default)]
    pub publication: Option<String>,
    /// Our publication had tables before this zone was made, so an earlier zone was lost.
    #[serde(default)]
    pub follows_lost_zone: bool,
    /// When the server was started, as it prints that. Format 1 did not record it.
    #[serde(default)]
    pub started: Option<String>,
}

impl StreamOrigin {
    /// As in [`crate::model::Table::source`].
    pub fn database_identity(&self) -> String {
        format!("{}/{}", self.system, self.database)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SnapshotStep {
    Planned {
        #[serde(rename = "point")]
        position: Position,
        extents: Vec<Extent>,
        rows_estimated: u64,
    },
    /// The rest is read at a later point.
    Resumed {
        #[serde(rename = "point")]
        position: Position,
    },
    ChunkRead(u32),
    /// A resumed snapshot has read again the keys that changed between its points.
    #[serde(rename = "Mended")]
    ChangedKeysReread,
}

/// The pages of one table or partition, cut into chunks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub oid: u32,
    pub filenode: u32,
    pub pages: u32,
    #[serde(rename = "pages_a_chunk")]
    pub pages_per_chunk: u32,
}

impl Extent {
    /// For a view or a query, which cannot be split.
    pub const SINGLE_CHUNK: Self = Self { oid: 0, filenode: 0, pages: 0, pages_per_chunk: 1 };

    pub fn chunks(&self) -> u32 {
        self.pages.div_ceil(self.pages_per_chunk.max(1)).max(1)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HousekeepingRecord {
    /// The first manifest that is kept.
    pub floor: BatchId,
    /// Small parts up to this batch are rolled up.
    pub rolled: BatchId,
    /// Files staged before this batch have been checked for orphans.
    pub swept: BatchId,
    /// Files that the loader no longer needs.
    pub released: Vec<String>,
    /// The generations that need batches before `floor`, each with the first. Their changes are kept apart.
    #[serde(default)]
    pub behind: Vec<(Generation, BatchId)>,
}

/// One Parquet file, of one table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    pub table: TableName,
    pub generation: Generation,
    pub content: PartContent,
    pub rows: u64,
    /// About what it takes as Arrow.
    pub memory: u64,
    pub bytes: u64,
    pub checksum: u32,
    #[serde(rename = "place")]
    pub location: PartLocation,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PartContent {
    Changes {
        counts: ChangeCounts,
        first_commit_ms: i64,
    },
    /// Rows as they were at `point`. Those of no chunk are the ones that a `Retracted` part took back.
    Snapshot {
        #[serde(rename = "point")]
        position: Position,
        taken_ms: i64,
        chunk: Option<u32>,
        replaces: bool,
    },
    /// Keys whose earlier snapshot rows no longer count.
    Retracted,
    /// Changes of earlier batches once more, in a file of their own. The loader does not read it.
    RolledUp,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum PartLocation {
    /// After the manifest's JSON, at this offset.
    Inline(u64),
    File(String),
}

impl Part {
    pub fn file(&self) -> Option<&str> {
        match &self.location {
            PartLocation::Inline(_) => None,
            PartLocation::File(key) => Some(key),
        }
    }

    pub fn taken_ms(&self) -> Option<i64> {
        if let PartContent::Snapshot { taken_ms, .. } = self.content { Some(taken_ms) } else { None }
    }

    /// No part of small rows grows this large.
    pub fn has_large_row(&self) -> bool {
        self.memory > 2 * LARGE_ROW as u64
    }

    pub fn is_snapshot(&self) -> bool {
        matches!(self.content, PartContent::Snapshot { .. } | PartContent::Retracted)
    }

    pub fn is_changes(&self) -> bool {
        matches!(self.content, PartContent::Changes { .. })
    }
}
