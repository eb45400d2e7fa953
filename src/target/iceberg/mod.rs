//! Apache Iceberg, format 2, with position deletes: one small file for each data file that has lost rows.

mod avro;
mod catalog;
mod deletes;
mod glue;
mod manifest;
mod metadata;
mod rest;
mod snapshot;

use std::{collections::HashSet, sync::Arc, time::Duration};

use async_trait::async_trait;
use catalog::{Catalog, Version};
use manifest::Manifest;
use parquet::basic::{Compression, ZstdLevel};
use roaring::RoaringBitmap;
use serde_json::json;

use super::{
    lake::{Change, Contents, DataFile, Format, Log, Site, Traits, table_folder, together, unsupported},
    plain::Limits,
};
use crate::model::{CatalogPlan, Column, ColumnKind, Reason, Result, TableName, calendar::now_ms};

const LIMITS: Limits = Limits { name: "Iceberg", native, ..Limits::PARQUET };

fn native(column: &Column) -> ColumnKind {
    match column.kind {
        kind if kind.is_text() => ColumnKind::Text,
        ColumnKind::Int16 => ColumnKind::Int32,
        kind => kind,
    }
}

#[derive(Clone)]
pub struct Iceberg {
    site: Site,
    catalog: Arc<dyn Catalog>,
    retention_ms: i64,
}

struct IcebergLog {
    iceberg: Iceberg,
    name: TableName,
    version: Option<Version>,
    manifests: Vec<Arc<Manifest>>,
    contents: Contents,
}

impl Iceberg {
    pub async fn connect(site: &Site, catalog: Option<&CatalogPlan>, retention: Duration) -> Result<Self> {
        let catalog: Arc<dyn Catalog> = match catalog {
            None => Arc::new(catalog::Folders(site.clone())),
            Some(CatalogPlan::Rest(plan)) => Arc::new(rest::Rest::connect(site, plan).await?),
            Some(CatalogPlan::Glue(plan)) => Arc::new(glue::Glue::new(site, plan)?),
        };
        Ok(Self { site: site.clone(), catalog, retention_ms: retention.as_millis() as i64 })
    }
}

#[async_trait]
impl Format for Iceberg {
    fn traits(&self) -> Traits {
        let compression = Compression::ZSTD(ZstdLevel::default());
        Traits {
            limits: LIMITS,
            types: metadata::TYPES,
            by_id: true,
            hides_rows: true,
            mirrors: true,
            compression,
            extension: "parquet",
        }
    }

    fn data_folder(&self, table: &TableName) -> String {
        format!("{}/data", table_folder(table))
    }

    async fn load(&self, name: &TableName) -> Result<Box<dyn Log>> {
        let version = self.catalog.load(name).await?;
        let mut log = IcebergLog {
            iceberg: self.clone(),
            name: name.clone(),
            version,
            manifests: Vec::new(),
            contents: Contents::default(),
        };
        let list = log.version.as_ref().and_then(|version| metadata::current(&version.metadata));
        let read = match list.and_then(|snapshot| snapshot["manifest-list"].as_str()) {
            Some(list) => manifest::read_all(&self.site, name, list).await,
            None => Ok(Vec::new()),
        };
        // It is this table's trouble, and must not keep the River from opening its others.
        let trouble = match read {
            Ok(manifests) => {
                log.manifests = manifests;
                None
            }
            Err(error) if matches!(error.reason, Reason::TargetConflict | Reason::TargetDiverged) => Some(error),
            Err(error) => return Err(error),
        };
        log.sum_up()?;
        log.contents.refusal = log.contents.refusal.take().or(trouble);
        Ok(Box::new(log))
    }

    async fn check(&self) -> Result<String> {
        Ok(format!("Iceberg with {}", self.catalog.check().await?))
    }
}

impl IcebergLog {
    fn sum_up(&mut self) -> Result<()> {
        let Some(Version { metadata, .. }) = &self.version else { return Ok(()) };
        let (files, (schema, odd)) = (snapshot::files(&self.manifests), metadata::schema(metadata));
        self.contents = Contents {
            schema,
            has_rows: files.values().any(|file| file.rows > file.deleted),
            mark: metadata::mark(metadata, &self.name)?,
            refusal: odd.or_else(|| metadata::obstacle(metadata)).map(|what| unsupported(&self.name, &what)),
            weight: 4096 * (files.len() + metadata::list(&metadata["snapshots"]).len()),
            files,
        };
        Ok(())
    }
}

#[async_trait]
impl Log for IcebergLog {
    fn contents(&self) -> &Contents {
        &self.contents
    }

    async fn is_newest(&self) -> Result<bool> {
        self.iceberg.catalog.is_newest(&self.name, self.version.as_ref()).await
    }

    async fn recover(&self) -> Result<()> {
        let Some(version) = &self.version else { return Ok(()) };
        self.iceberg.catalog.recover(&self.name, version).await
    }

    async fn deleted_rows(&self, file: &DataFile) -> Result<RoaringBitmap> {
        let mut rows = RoaringBitmap::new();
        for entry in snapshot::live(&self.manifests).filter(|entry| entry.file.thins.contains(&file.key)) {
            rows |=
                deletes::read(&self.iceberg.site, &self.name, &entry.file).await?.remove(&file.key).unwrap_or_default();
        }
        Ok(rows)
    }

    async fn commit(&mut self, change: &Change) -> Result<bool> {
        let Iceberg { site, catalog, retention_ms } = &self.iceberg;
        if self.version.is_none() {
            self.version = catalog.create(&self.name, metadata::schema_json(&change.schema, &json!({}))).await?;
        }
        let Some(base) = &self.version else { return Ok(false) };
        let (folder, now) = (table_folder(&self.name), now_ms());
        let (mut updates, schema) = metadata::schema_updates(&base.metadata, &change.schema);
        let next = snapshot::Next::after(&base.metadata, site, &folder, schema);
        let written = change.hidden.iter().map(|(file, rows)| {
            let known = snapshot::live(&self.manifests).find(|entry| entry.file.key == file.key);
            deletes::write(
                site,
                &folder,
                &file.key,
                known.map_or(site.url(&file.key), |entry| entry.file.url.clone()),
                rows,
            )
        });
        let deletes = together(written.collect()).await?;
        let (manifests, snapshot) = next.write(&self.manifests, change, deletes, now).await?;
        updates.extend(metadata::snapshot_updates(snapshot, &change.mark)?);
        updates.extend(metadata::expiry(&base.metadata, now - retention_ms));
        let Some(version) = catalog.commit(&self.name, base, updates).await? else { return Ok(false) };
        (self.version, self.manifests) = (Some(version), manifests);
        self.sum_up().map(|()| true)
    }

    async fn expire(&mut self, before_ms: i64) -> Result<bool> {
        let Some(base) = &self.version else { return Ok(false) };
        let Some(update) = metadata::expiry(&base.metadata, before_ms) else { return Ok(true) };
        let Some(version) = self.iceberg.catalog.commit(&self.name, base, vec![update]).await? else {
            return Ok(false);
        };
        self.version = Some(version);
        Ok(true)
    }

    /// With those of the tags and branches that users have made.
    async fn needed(&self) -> Result<(Vec<String>, HashSet<String>)> {
        let (site, mut needed) = (&self.iceberg.site, HashSet::new());
        let lists = self.version.as_ref().map(|version| metadata::pinned_lists(&version.metadata)).unwrap_or_default();
        for list in lists {
            let manifests = manifest::read_all(site, &self.name, list).await?;
            needed.extend(snapshot::live(&manifests).map(|entry| entry.file.key.clone()));
            for url in manifests.iter().map(|manifest| manifest.url.as_str()).chain([list]) {
                needed.insert(site.key(url)?);
            }
        }
        Ok((vec![self.iceberg.data_folder(&self.name), format!("{}/metadata", table_folder(&self.name))], needed))
    }
}
