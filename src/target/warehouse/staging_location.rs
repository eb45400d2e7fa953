//! Writes staged rows as Parquet files, and stores them in the staging location that the warehouse reads.

use arrow_array::RecordBatch;
use bytes::Bytes;
use parquet::{
    arrow::{ArrowWriter, arrow_writer::ArrowWriterOptions},
    basic::Compression,
    errors::ParquetError,
    file::properties::{EnabledStatistics, WriterProperties},
};

use super::StagingTable;
use crate::{
    model::{Error, Location, Reason, Result, TableName, Warehouse},
    storage::{self, Store},
};

/// The Target's `staging` location. It has one folder for each staging table.
pub struct StagingLocation {
    store: Store,
    url: String,
}

impl StagingLocation {
    /// `scheme` is the URL scheme that the vendor requires, if it reads only one kind of store.
    pub fn open(warehouse: &Warehouse, vendor: &str, scheme: Option<&str>) -> Result<Self> {
        let invalid = |cause: String| {
            let example = scheme.unwrap_or("s3://");
            Error::new(
                Reason::InvalidSpec,
                cause,
                format!("Set `staging` to a location such as {example}bucket/tailrace."),
            )
        };
        let location = warehouse.staging.as_ref();
        let location = location
            .ok_or_else(|| invalid(format!("{vendor} loads from files, but the Target has no `staging` location")))?;
        let url = match location {
            Location::Bucket { url, .. } => url.trim_end_matches('/').to_owned(),
            Location::Folder(path) => format!("file://{}", path.display()),
        };
        if scheme.is_some_and(|scheme| !url.starts_with(scheme)) {
            return Err(invalid(format!("{vendor} cannot read the staging location {url}")));
        }
        Ok(Self { store: storage::open_target(location, "")?, url })
    }

    /// The URL of a staging table's folder, with a trailing slash.
    pub fn url(&self, staging_table: &TableName) -> String {
        format!("{}/{}/", self.url, staging_table.name)
    }

    pub async fn put(&self, staging_table: &StagingTable, file: &str, rows: Vec<RecordBatch>) -> Result<()> {
        self.store.put(&format!("{}/{file}", staging_table.name.name), parquet(rows).await?).await
    }

    pub async fn discard(&self, staging_table: &TableName) -> Result<()> {
        let keys: Vec<_> =
            self.store.list(&staging_table.name, None).await?.into_iter().map(|object| object.key).collect();
        if keys.is_empty() { Ok(()) } else { self.store.delete(keys).await }
    }
}

/// Encodes rows with Snappy and without statistics, which every warehouse can read.
pub async fn parquet(batches: Vec<RecordBatch>) -> Result<Bytes> {
    let encode = move || {
        let schema = batches.first().ok_or_else(|| ParquetError::General("no rows".into()))?.schema();
        let properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::None);
        let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
        let mut writer = ArrowWriter::try_new_with_options(Vec::new(), schema, options)?;
        batches.iter().try_for_each(|batch| writer.write(batch))?;
        writer.into_inner().map(Bytes::from)
    };
    tokio::task::spawn_blocking(encode).await.map_err(Error::internal)?.map_err(Error::internal)
}
