//! How far each table is loaded.
//!
//! A table's own commit holds its [`Mark`]. The rest is under `_tailrace/<river>`: which tables the River has, the
//! snapshots being built, and how far tables have moved with nothing to load, which is not worth a version of theirs.

use std::{collections::BTreeMap, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::{DataFile, Draft, Schema, Site, segment, site::OWN_FOLDER, together, unreadable};
use crate::{
    model::{BatchId, ColumnId, Error, Generation, Position, Result, Table, TableName},
    target::{LoaderIdentity, TableCheckpoint, TableRole},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    /// Empty if no River has loaded the table.
    pub river: String,
    /// Drawn anew whenever the records change.
    pub token: i64,
    /// By [`record_key`]. There are several where tables are merged into one.
    pub records: BTreeMap<String, Loaded>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loaded {
    pub zone: String,
    pub table: Arc<Table>,
    pub ignored: Vec<ColumnId>,
    pub batch: BatchId,
    pub lsn: Position,
}

pub fn record_key(table: &Table) -> String {
    table.checkpoint_name().to_string()
}

impl Loaded {
    pub fn of(TableCheckpoint { zone, table, ignored, batch, position: lsn, .. }: &TableCheckpoint) -> Self {
        Self { zone: zone.clone(), table: table.clone(), ignored: ignored.clone(), batch: *batch, lsn: *lsn }
    }

    pub fn record(&self, place: TableRole) -> TableCheckpoint {
        let Self { zone, table, ignored, batch, lsn } = self.clone();
        TableCheckpoint { role: place, zone, table, ignored, batch, position: lsn }
    }

    pub fn is(&self, record: &TableCheckpoint) -> bool {
        (&self.zone, self.table.generation, self.batch, self.lsn)
            == (&record.zone, record.table.generation, record.batch, record.position)
    }
}

/// The table whose mark has this token has no changes up to this position.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Idle {
    pub batch: BatchId,
    pub lsn: Position,
    pub token: i64,
}

#[derive(Serialize, Deserialize)]
pub struct SavedAside {
    pub loaded: Loaded,
    schema: Schema,
    files: Vec<Arc<DataFile>>,
    /// By file, as a Roaring bitmap in Base64.
    deleted: BTreeMap<String, String>,
}

impl SavedAside {
    pub fn new(loaded: Loaded, draft: &Draft) -> Result<Self> {
        let mut deleted = BTreeMap::new();
        for (key, rows) in &draft.deleted {
            let mut bytes = Vec::new();
            rows.serialize_into(&mut bytes).map_err(Error::internal)?;
            deleted.insert(key.clone(), BASE64_STANDARD.encode(bytes));
        }
        Ok(Self { loaded, schema: draft.schema.clone(), files: draft.files.values().cloned().collect(), deleted })
    }

    pub fn restore(self, draft: &mut Draft) -> Result<Loaded> {
        for (key, text) in self.deleted {
            let bytes = BASE64_STANDARD.decode(text).map_err(|error| unreadable(&key, error))?;
            let rows = RoaringBitmap::deserialize_from(&*bytes).map_err(|error| unreadable(&key, error))?;
            draft.thinned.insert(key.clone());
            draft.deleted.insert(key, rows);
        }
        draft.schema = self.schema;
        draft.files = self.files.into_iter().map(|file| (file.key.clone(), file)).collect();
        Ok(self.loaded)
    }
}

/// One River's folder.
#[derive(Clone)]
pub struct Shelf {
    pub site: Site,
    pub river: String,
    /// Each worker writes idle positions to a file of its own, so that one that slept cannot set them back.
    worker: String,
}

impl Shelf {
    pub fn new(site: &Site, claim: Option<&LoaderIdentity>) -> Self {
        let worker = claim.map(|claim| format!("{}-{}", segment(&claim.zone), claim.epoch)).unwrap_or_default();
        Self { site: site.clone(), river: claim.map(|claim| claim.river.clone()).unwrap_or_default(), worker }
    }

    fn folder(&self, name: &str) -> String {
        format!("{OWN_FOLDER}/rivers/{}/{name}", segment(&self.river))
    }

    fn key(&self, folder: &str, table: &TableName) -> String {
        format!("{}/{}", self.folder(folder), digest(table))
    }

    async fn read_all<T: serde::de::DeserializeOwned>(&self, folder: &str) -> Result<Vec<(String, T)>> {
        let keys = self.site.keys(&self.folder(folder)).await?;
        let read = together(keys.iter().map(|key| self.site.read::<T>(key)).collect()).await?;
        Ok(keys.into_iter().zip(read).filter_map(|(key, content)| Some((key, content?))).collect())
    }

    pub async fn register(&self, table: &TableName) -> Result<()> {
        self.site.write(&format!("{}.json", self.key("tables", table)), table).await
    }

    pub async fn tables(&self) -> Result<Vec<TableName>> {
        Ok(self.read_all("tables").await?.into_iter().map(|(_, table)| table).collect())
    }

    pub fn aside_key(&self, table: &Table) -> String {
        format!("{}.{}.json", self.key("asides", &table.checkpoint_name()), table.generation.0)
    }

    pub async fn asides(&self) -> Result<Vec<Loaded>> {
        #[derive(Deserialize)]
        struct Head {
            loaded: Loaded,
        }
        Ok(self.read_all::<Head>("asides").await?.into_iter().map(|(_, head)| head.loaded).collect())
    }

    /// Of every table's asides.
    pub async fn generations_aside(&self) -> Result<Vec<Generation>> {
        let keys = self.site.keys(&self.folder("asides")).await?;
        Ok(keys.iter().filter_map(|key| key.rsplit('.').nth(1)?.parse().ok().map(Generation)).collect())
    }

    /// The furthest positions that any worker has written, and the files of the others.
    pub async fn idle(&self) -> Result<(BTreeMap<String, Idle>, Vec<String>)> {
        let (mut all, mut others) = (BTreeMap::new(), Vec::new());
        for (key, positions) in self.read_all::<BTreeMap<String, Idle>>("idle").await? {
            for (table, idle) in positions {
                all.entry(table).and_modify(|known: &mut Idle| *known = idle.max(*known)).or_insert(idle);
            }
            others.extend((key != self.idle_key()).then_some(key));
        }
        Ok((all, others))
    }

    pub fn idle_key(&self) -> String {
        format!("{}/{}.json", self.folder("idle"), self.worker)
    }
}

/// What we keep of one table, whichever River loads it.
pub fn own_folder(table: &TableName) -> String {
    format!("{OWN_FOLDER}/tables/{}", super::table_folder(table))
}

/// Members share one index, and any other snapshot brings its own.
pub fn index_folder(table: &Table, place: TableRole) -> String {
    match (table.member_name(), place) {
        (Some(_), TableRole::Live) => format!("{}/index/members", own_folder(&table.target)),
        _ => format!("{}/index/{}", own_folder(&table.target), table.generation.0),
    }
}

fn digest(table: &TableName) -> String {
    uuid::Uuid::new_v5(&uuid::Uuid::NAMESPACE_OID, table.to_string().as_bytes()).simple().to_string()
}
