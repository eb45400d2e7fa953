//! What one batch says. These types are the stored format: a change to them needs a new format number.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::model::{BatchId, Counts, Cursor, Followed, Generation, Lsn, TableName, large_rows::LARGE_ROW};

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
    pub fn captured(&self) -> Option<Lsn> {
        self.entries.iter().find_map(|entry| if let Entry::Captured { lsn, .. } = entry { Some(*lsn) } else { None })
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
    Origin(Origin),
    /// The stream is broken off: there is no position, and every table needs a new generation.
    Severed,
    /// There is no slot, and no position. Only the streamed tables need a new generation.
    Unslotted,
    /// Tailrace dropped the slot to keep the WAL budget, so its loss needs no person.
    SlotGivenUp,
    /// Every commit before `lsn` is in this batch or an earlier one.
    Captured {
        lsn: Lsn,
        next_order: i64,
    },
    Table(Arc<Followed>),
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
        followed: Vec<TableName>,
        admitted: Vec<TableName>,
    },
    /// These generations are in the target. The status needs that while the target cannot be asked.
    Installed(Vec<(TableName, Generation)>),
    Snapshot {
        table: TableName,
        generation: Generation,
        step: SnapshotStep,
    },
    Housekept(Housekept),
    Cursor(CursorMove),
    Moved {
        table: TableName,
        generation: Generation,
        moved: Moved,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CursorMove {
    pub table: TableName,
    pub generation: Generation,
    pub cursor: Cursor,
    /// The action that last set the cursor. A poll's move counts only if no other has since the poll began.
    pub set_by: Option<String>,
    pub by_hand: bool,
}

/// What changing a table's position has left the loader unable to rely on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Moved {
    /// The target may already hold the changes before this.
    pub replays_until: Lsn,
    /// It lacks changes between these.
    pub passed_over: Option<(Lsn, Lsn)>,
    /// A digest of the action's name, once the target has made the move.
    #[serde(default)]
    pub by: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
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

impl Origin {
    /// As in [`crate::model::Table::source`].
    pub fn source(&self) -> String {
        format!("{}/{}", self.system, self.database)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SnapshotStep {
    Planned {
        point: Lsn,
        extents: Vec<Extent>,
        rows_estimated: u64,
    },
    /// The rest is read at a later point.
    Resumed {
        point: Lsn,
    },
    ChunkRead(u32),
    /// A resumed snapshot has read again the keys that changed between its points.
    Mended,
}

/// The pages of one table or partition, cut into chunks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub oid: u32,
    pub filenode: u32,
    pub pages: u32,
    pub pages_a_chunk: u32,
}

impl Extent {
    pub fn chunks(&self) -> u32 {
        self.pages.div_ceil(self.pages_a_chunk.max(1)).max(1)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Housekept {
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
    pub content: Content,
    pub rows: u64,
    /// About what it takes as Arrow.
    pub memory: u64,
    pub bytes: u64,
    pub checksum: u32,
    pub place: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    Changes {
        counts: Counts,
        first_commit_ms: i64,
    },
    /// Rows as they were at `point`. Those of no chunk are the ones that a `Retracted` part took back.
    Snapshot {
        point: Lsn,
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
pub enum Place {
    /// After the manifest's JSON, at this offset.
    Inline(u64),
    File(String),
}

impl Part {
    pub fn file(&self) -> Option<&str> {
        match &self.place {
            Place::Inline(_) => None,
            Place::File(key) => Some(key),
        }
    }

    pub fn taken_ms(&self) -> Option<i64> {
        if let Content::Snapshot { taken_ms, .. } = self.content { Some(taken_ms) } else { None }
    }

    /// No part of small rows grows this large.
    pub fn has_large_row(&self) -> bool {
        self.memory > 2 * LARGE_ROW as u64
    }

    pub fn is_snapshot(&self) -> bool {
        matches!(self.content, Content::Snapshot { .. } | Content::Retracted)
    }

    pub fn is_changes(&self) -> bool {
        matches!(self.content, Content::Changes { .. })
    }
}
