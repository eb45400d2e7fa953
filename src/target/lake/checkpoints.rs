//! How a lake stores checkpoints.
//!
//! A live table's checkpoints are part of the table's own commit, in a [`LoadState`]. Idle positions and staging tables
//! are kept outside the table, in the [`StateStore`](super::state_store::StateStore).

use std::{collections::BTreeMap, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::{DataFile, PendingVersion, Schema, unreadable};
use crate::{
    model::{BatchId, ColumnId, Error, Position, Result, Table},
    target::{TableCheckpoint, TableRole},
};

/// Which River loads a table, and how far it has loaded it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LoadState {
    /// Empty if no River has loaded the table.
    pub river: String,
    /// A random number that is replaced whenever the checkpoints change. It identifies the commit that wrote them.
    pub token: i64,
    /// The checkpoints by [`checkpoint_key`]. A merged table has one for each member.
    #[serde(rename = "records")]
    pub checkpoints: BTreeMap<String, StoredCheckpoint>,
}

/// The stored form of a [`TableCheckpoint`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredCheckpoint {
    pub zone: String,
    pub table: Arc<Table>,
    pub ignored: Vec<ColumnId>,
    pub batch: BatchId,
    #[serde(rename = "lsn")]
    pub position: Position,
}

pub fn checkpoint_key(table: &Table) -> String {
    table.checkpoint_name().to_string()
}

impl StoredCheckpoint {
    pub fn new(TableCheckpoint { zone, table, ignored, batch, position, .. }: &TableCheckpoint) -> Self {
        Self { zone: zone.clone(), table: table.clone(), ignored: ignored.clone(), batch: *batch, position: *position }
    }

    pub fn to_checkpoint(&self, role: TableRole) -> TableCheckpoint {
        let Self { zone, table, ignored, batch, position } = self.clone();
        TableCheckpoint { role, zone, table, ignored, batch, position }
    }

    pub fn matches(&self, checkpoint: &TableCheckpoint) -> bool {
        (&self.zone, self.table.generation, self.batch, self.position)
            == (&checkpoint.zone, checkpoint.table.generation, checkpoint.batch, checkpoint.position)
    }
}

/// Says that the table whose [`LoadState`] has this token has no further changes up to this position.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct IdlePosition {
    pub batch: BatchId,
    #[serde(rename = "lsn")]
    pub position: Position,
    pub token: i64,
}

/// The stored form of a staging table.
#[derive(Serialize, Deserialize)]
pub struct SavedStaging {
    #[serde(rename = "loaded")]
    pub checkpoint: StoredCheckpoint,
    schema: Schema,
    files: Vec<Arc<DataFile>>,
    /// The deleted rows of each file, as a Roaring bitmap in Base64.
    deleted: BTreeMap<String, String>,
}

impl SavedStaging {
    pub fn new(checkpoint: StoredCheckpoint, pending: &PendingVersion) -> Result<Self> {
        let mut deleted = BTreeMap::new();
        for (key, rows) in &pending.deleted {
            let mut bytes = Vec::new();
            rows.serialize_into(&mut bytes).map_err(Error::internal)?;
            deleted.insert(key.clone(), BASE64_STANDARD.encode(bytes));
        }
        Ok(Self {
            checkpoint,
            schema: pending.schema.clone(),
            files: pending.files.values().cloned().collect(),
            deleted,
        })
    }

    pub fn restore(self, pending: &mut PendingVersion) -> Result<StoredCheckpoint> {
        for (key, text) in self.deleted {
            let bytes = BASE64_STANDARD.decode(text).map_err(|error| unreadable(&key, error))?;
            let rows = RoaringBitmap::deserialize_from(&*bytes).map_err(|error| unreadable(&key, error))?;
            pending.files_with_new_deletes.insert(key.clone());
            pending.deleted.insert(key, rows);
        }
        pending.schema = self.schema;
        pending.files = self.files.into_iter().map(|file| (file.key.clone(), file)).collect();
        Ok(self.checkpoint)
    }
}
