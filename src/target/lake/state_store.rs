//! Tailrace's own state in a lake, under `_tailrace/`.
//!
//! Each River has a folder with the names of its tables, its staging tables, and its idle positions. An idle position
//! records that a table has advanced with nothing to load, which is not worth a new table version.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{
    IdlePosition, LakeRoot, StoredCheckpoint, checkpoints::SavedStaging, path_segment, position_moved,
    root::STATE_FOLDER, run_concurrently,
};
use crate::{
    model::{Generation, Result, Table, TableName},
    target::{LoaderIdentity, TableRole},
};

/// The folder of a River's staging tables. Existing lakes use this name, so it cannot change.
const STAGING_FOLDER: &str = "asides";

/// The state folder of one River.
#[derive(Clone)]
pub struct StateStore {
    pub root: LakeRoot,
    pub river: String,
    /// Names this worker's file of idle positions. Each worker has its own, so a stalled one cannot move them back.
    worker: String,
}

impl StateStore {
    pub fn new(root: &LakeRoot, identity: Option<&LoaderIdentity>) -> Self {
        let worker =
            identity.map(|identity| format!("{}-{}", path_segment(&identity.zone), identity.epoch)).unwrap_or_default();
        Self { root: root.clone(), river: identity.map(|identity| identity.river.clone()).unwrap_or_default(), worker }
    }

    fn folder(&self, name: &str) -> String {
        format!("{}/{name}", river_state_folder(&self.river))
    }

    fn key(&self, folder: &str, table: &TableName) -> String {
        format!("{}/{}", self.folder(folder), digest(table))
    }

    async fn read_all<T: serde::de::DeserializeOwned>(&self, folder: &str) -> Result<Vec<(String, T)>> {
        let keys = self.root.keys(&self.folder(folder)).await?;
        let read = run_concurrently(keys.iter().map(|key| self.root.read::<T>(key)).collect()).await?;
        Ok(keys.into_iter().zip(read).filter_map(|(key, content)| Some((key, content?))).collect())
    }

    pub async fn register(&self, table: &TableName) -> Result<()> {
        self.root.write(&format!("{}.json", self.key("tables", table)), table).await
    }

    pub async fn tables(&self) -> Result<Vec<TableName>> {
        Ok(self.read_all("tables").await?.into_iter().map(|(_, table)| table).collect())
    }

    pub fn staging_key(&self, table: &Table) -> String {
        format!("{}.{}.json", self.key(STAGING_FOLDER, &table.checkpoint_name()), table.snapshot_id().0)
    }

    pub async fn saved_staging(&self, table: &Table) -> Result<SavedStaging> {
        self.root.read(&self.staging_key(table)).await?.ok_or_else(|| position_moved(&table.target))
    }

    pub async fn staging_tables(&self) -> Result<Vec<StoredCheckpoint>> {
        #[derive(Deserialize)]
        struct CheckpointOnly {
            #[serde(rename = "loaded")]
            checkpoint: StoredCheckpoint,
        }
        Ok(self
            .read_all::<CheckpointOnly>(STAGING_FOLDER)
            .await?
            .into_iter()
            .map(|(_, saved)| saved.checkpoint)
            .collect())
    }

    /// Returns the generations of all the River's staging tables.
    pub async fn staging_generations(&self) -> Result<Vec<Generation>> {
        let keys = self.root.keys(&self.folder(STAGING_FOLDER)).await?;
        Ok(keys.iter().filter_map(|key| key.rsplit('.').nth(1)?.parse().ok().map(Generation)).collect())
    }

    /// Returns the furthest idle positions that any worker has written, and the keys of the other workers' files.
    pub async fn idle(&self) -> Result<(BTreeMap<String, IdlePosition>, Vec<String>)> {
        let mut all = BTreeMap::new();
        let mut other_files = Vec::new();
        for (key, positions) in self.read_all::<BTreeMap<String, IdlePosition>>("idle").await? {
            for (table, idle) in positions {
                all.entry(table).and_modify(|known: &mut IdlePosition| *known = idle.max(*known)).or_insert(idle);
            }
            if key != self.idle_key() {
                other_files.push(key);
            }
        }
        Ok((all, other_files))
    }

    pub fn idle_key(&self) -> String {
        format!("{}/{}.json", self.folder("idle"), self.worker)
    }
}

pub fn river_state_folder(river: &str) -> String {
    format!("{STATE_FOLDER}/rivers/{}", path_segment(river))
}

/// Returns the folder for the state of one table, which does not depend on the River that loads it.
pub fn table_state_folder(table: &TableName) -> String {
    format!("{STATE_FOLDER}/tables/{}", super::table_folder(table))
}

/// Returns the folder of a table's key index. The members of a live merged table share one index. Otherwise each
/// generation has its own, and so has the staging table of a partial reload.
pub fn index_folder(table: &Table, role: TableRole) -> String {
    match (table.member_name(), role) {
        (Some(_), TableRole::Live) => format!("{}/index/members", table_state_folder(&table.target)),
        (None, TableRole::Live) => format!("{}/index/{}", table_state_folder(&table.target), table.generation.0),
        (_, TableRole::Staging) => format!("{}/index/{}", table_state_folder(&table.target), table.snapshot_id().0),
    }
}

/// The folder of the index by which a reload finds a snapshot's rows by their values. Orphan cleanup deletes it.
pub fn values_index_folder(table: &Table) -> String {
    format!("{}/index/values/{}", table_state_folder(&table.target), table.snapshot_id().0)
}

fn digest(table: &TableName) -> String {
    uuid::Uuid::new_v5(&uuid::Uuid::NAMESPACE_OID, table.to_string().as_bytes()).simple().to_string()
}
