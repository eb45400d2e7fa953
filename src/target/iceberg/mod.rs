//! The Apache Iceberg format, version 2. Each data file that has deleted rows gets one position delete file.

mod avro;
mod catalog;
mod deletes;
mod glue;
mod layout;
mod manifest;
mod metadata;
mod partition_values;
mod rest;
mod snapshot;
mod table_storage;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use async_trait::async_trait;
use catalog::{Catalog, MetadataVersion};
use manifest::Manifest;
use parquet::basic::{Compression, ZstdLevel};
use roaring::RoaringBitmap;

use super::{
    lake::{
        Capabilities, DataFile, LakeColumn, LakeRoot, Schema, TableChange, TableContents, TableFormat, TableLog,
        run_concurrently, table_folder, unsupported,
    },
    layout::Limits,
};
use crate::model::{
    CatalogPlan, Column, ColumnKind, IcebergPlan, LakePlan, Reason, Result, TableName, calendar::now_ms, metadata::LSN,
};

const LIMITS: Limits = Limits { name: "Iceberg", native_kind: native, ..Limits::PARQUET };

fn native(column: &Column) -> ColumnKind {
    match column.kind {
        kind if kind.is_text() => ColumnKind::Text,
        ColumnKind::Int16 => ColumnKind::Int32,
        // Iceberg has a type for it, but Spark cannot open a table that uses it.
        ColumnKind::Time => ColumnKind::Text,
        kind => kind,
    }
}

#[derive(Clone)]
pub struct Iceberg {
    root: LakeRoot,
    catalog: Arc<dyn Catalog>,
    retention_ms: i64,
    position_deletes: bool,
    /// A table's files can be written only once the catalog has the table.
    creates_tables_first: bool,
}

struct IcebergLog {
    iceberg: Iceberg,
    name: TableName,
    version: Option<MetadataVersion>,
    manifests: Vec<Arc<Manifest>>,
    contents: TableContents,
}

impl Iceberg {
    pub async fn connect(root: &LakeRoot, lake: &LakePlan, plan: &IcebergPlan) -> Result<Self> {
        let catalog: Arc<dyn Catalog> = match &plan.catalog {
            None => Arc::new(catalog::FileSystemCatalog(root.clone())),
            Some(CatalogPlan::Rest(plan)) => Arc::new(rest::Rest::connect(root, &lake.location, plan).await?),
            Some(CatalogPlan::Glue(plan)) => Arc::new(glue::Glue::new(root, plan)?),
        };
        Ok(Self {
            root: root.clone(),
            catalog,
            retention_ms: lake.retention.as_millis() as i64,
            position_deletes: plan.position_deletes,
            creates_tables_first: matches!(&plan.catalog, Some(CatalogPlan::Rest(rest)) if rest.locates_tables()),
        })
    }
}

#[async_trait]
impl TableFormat for Iceberg {
    fn capabilities(&self) -> Capabilities {
        let compression = Compression::ZSTD(ZstdLevel::default());
        Capabilities {
            limits: LIMITS,
            types: metadata::TYPES,
            has_field_ids: true,
            supports_row_deletes: self.position_deletes,
            owns_files: true,
            has_partition_columns: false,
            compression,
            extension: "parquet",
        }
    }

    fn data_folder(&self, table: &TableName) -> String {
        format!("{}/data", table_folder(table))
    }

    async fn load(&self, name: &TableName) -> Result<Box<dyn TableLog>> {
        let version = self.catalog.load(name).await?;
        let mut log = IcebergLog {
            iceberg: self.clone(),
            name: name.clone(),
            version,
            manifests: Vec::new(),
            contents: TableContents::default(),
        };
        let list = log.version.as_ref().and_then(|version| metadata::current(&version.metadata));
        let read = match list.and_then(|snapshot| snapshot["manifest-list"].as_str()) {
            Some(list) => manifest::read_all(&self.root, name, list).await,
            None => Ok(Vec::new()),
        };
        // An error that concerns only this table is deferred, so that the River can still open its other tables.
        let read_error = match read {
            Ok(manifests) => {
                log.manifests = manifests;
                None
            }
            Err(error) if matches!(error.reason, Reason::TargetConflict | Reason::TargetDiverged) => Some(error),
            Err(error) => return Err(error),
        };
        log.refresh_contents()?;
        log.contents.write_error = log.contents.write_error.take().or(read_error);
        Ok(Box::new(log))
    }

    /// The table gets only a column that every table has, because the snapshot's columns may change before it is loaded.
    async fn reserve(&self, table: &TableName) -> Result<bool> {
        if self.creates_tables_first {
            let columns = vec![LakeColumn::new(1, LSN, ColumnKind::Int64)];
            self.catalog.create(table, metadata::definition(&Schema { columns, ..Schema::default() })?).await?;
        }
        Ok(self.creates_tables_first)
    }

    async fn check(&self) -> Result<String> {
        Ok(format!("Iceberg with {}", self.catalog.check().await?))
    }

    async fn drop_table(&self, table: &TableName) -> Result<()> {
        self.catalog.drop_table(table).await
    }

    async fn drop_schema_if_empty(&self, schema: &str) -> Result<()> {
        self.catalog.drop_namespace_if_empty(schema).await
    }
}

impl IcebergLog {
    fn refresh_contents(&mut self) -> Result<()> {
        let Some(MetadataVersion { metadata, .. }) = &self.version else { return Ok(()) };
        let mut files = snapshot::files(&self.manifests);
        let (schema, unsupported_column) = metadata::schema(metadata);
        for file in files.values_mut().filter(|file| !file.partition.is_empty()) {
            Arc::make_mut(file).partition_columns = schema.identity_values(&file.partition);
        }
        let is_outdated = |manifest: &Arc<Manifest>| {
            !layout::is_current_spec(metadata, manifest.spec)
                && snapshot::live(std::slice::from_ref(manifest)).count() > 0
        };
        let outdated = self.manifests.iter().any(is_outdated).then(|| "has files in an earlier partition spec".into());
        self.contents = TableContents {
            schema,
            has_rows: files.values().any(|file| file.rows > file.deleted),
            load_state: metadata::load_state(metadata, &self.name)?,
            write_error: unsupported_column
                .or_else(|| metadata::unsupported_feature(metadata))
                .or(outdated)
                .map(|what| unsupported(&self.name, &what)),
            memory_bytes: 4096 * (files.len() + metadata::list(&metadata["snapshots"]).len()),
            files,
        };
        Ok(())
    }
}

#[async_trait]
impl TableLog for IcebergLog {
    fn contents(&self) -> &TableContents {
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
        for entry in snapshot::live(&self.manifests).filter(|entry| entry.file.applies_to.contains(&file.key)) {
            rows |=
                deletes::read(&self.iceberg.root, &self.name, &entry.file).await?.remove(&file.key).unwrap_or_default();
        }
        Ok(rows)
    }

    async fn commit(&mut self, change: &TableChange) -> Result<bool> {
        let Iceberg { root, catalog, retention_ms, .. } = &self.iceberg;
        if self.version.is_none() {
            self.version = catalog.create(&self.name, metadata::definition(&change.schema)?).await?;
        }
        let Some(base) = &self.version else { return Ok(false) };
        let folder = table_folder(&self.name);
        let now = now_ms();
        let (mut updates, schema) = metadata::schema_updates(&base.metadata, &change.schema);
        let spec = layout::Spec::for_schema(&base.metadata, &change.schema)?;
        updates.extend(layout::updates(&base.metadata, &metadata::schema(&base.metadata).0, &change.schema, &spec)?);
        let next = snapshot::NextSnapshot::after(&base.metadata, root, &folder, schema, spec);
        let urls: HashMap<_, _> =
            snapshot::live(&self.manifests).map(|entry| (&entry.file.key, &entry.file.url)).collect();
        let written = change.row_deletes.iter().map(|(file, rows)| {
            let url = urls.get(&file.key).map_or_else(|| root.url(&file.key), |url| url.to_string());
            deletes::write(root, &folder, file, url, rows)
        });
        let deletes = run_concurrently(written.collect()).await?;
        let (manifests, snapshot) = next.write(&self.manifests, change, deletes, now).await?;
        updates.extend(metadata::snapshot_updates(snapshot, &change.load_state)?);
        updates.extend(metadata::expiry(&base.metadata, now - retention_ms));
        let Some(version) = catalog.commit(&self.name, base, updates).await? else { return Ok(false) };
        self.version = Some(version);
        self.manifests = manifests;
        self.refresh_contents().map(|()| true)
    }

    async fn expire(&mut self, before_ms: i64) -> Result<bool> {
        let Some(base) = &self.version else { return Ok(false) };
        let updates = metadata::expiry(&base.metadata, before_ms);
        if updates.is_empty() {
            return Ok(true);
        }
        let Some(version) = self.iceberg.catalog.commit(&self.name, base, updates).await? else {
            return Ok(false);
        };
        self.version = Some(version);
        Ok(true)
    }

    /// Includes the files of the tags and branches that users have created.
    async fn referenced_files(&self) -> Result<(Vec<String>, HashSet<String>)> {
        let (root, mut needed) = (&self.iceberg.root, HashSet::new());
        let lists = self.version.as_ref().map(|version| metadata::pinned_lists(&version.metadata)).unwrap_or_default();
        for list in lists {
            let manifests = manifest::read_all(root, &self.name, list).await?;
            needed.extend(snapshot::live(&manifests).map(|entry| entry.file.key.clone()));
            for url in manifests.iter().map(|manifest| manifest.url.as_str()).chain([list]) {
                needed.insert(root.key(url)?);
            }
        }
        Ok((vec![self.iceberg.data_folder(&self.name), format!("{}/metadata", table_folder(&self.name))], needed))
    }
}
