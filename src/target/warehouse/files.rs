//! Staged rows as Parquet, in a location that the warehouse reads.

use arrow_array::RecordBatch;
use bytes::Bytes;
use parquet::{
    arrow::{ArrowWriter, arrow_writer::ArrowWriterOptions},
    basic::Compression,
    errors::ParquetError,
    file::properties::{EnabledStatistics, WriterProperties},
};

use super::Stage;
use crate::{
    model::{Error, Location, Reason, Result, TableName, Warehouse},
    storage::{self, Store},
};

/// A folder for each stage.
pub struct Staging {
    store: Store,
    url: String,
}

impl Staging {
    /// `scheme` is the one kind of store that the vendor reads, if there is only one.
    pub fn open(warehouse: &Warehouse, vendor: &str, scheme: Option<&str>) -> Result<Self> {
        let invalid = |cause: String| {
            let example = scheme.unwrap_or("s3://");
            Error::new(
                Reason::InvalidSpec,
                cause,
                format!("Set staging to a location such as {example}bucket/tailrace."),
            )
        };
        let location = warehouse.staging.as_ref();
        let location =
            location.ok_or_else(|| invalid(format!("{vendor} takes no upload, and the Target has no staging")))?;
        let url = match location {
            Location::Bucket { url, .. } => url.trim_end_matches('/').to_owned(),
            Location::Folder(path) => format!("file://{}", path.display()),
        };
        if scheme.is_some_and(|scheme| !url.starts_with(scheme)) {
            return Err(invalid(format!("{vendor} cannot read {url}")));
        }
        Ok(Self { store: storage::open_target(location, "")?, url })
    }

    /// It ends in a slash.
    pub fn url(&self, stage: &TableName) -> String {
        format!("{}/{}/", self.url, stage.name)
    }

    pub async fn put(&self, stage: &Stage, file: &str, rows: Vec<RecordBatch>) -> Result<()> {
        self.store.put(&format!("{}/{file}", stage.name.name), parquet(rows).await?).await
    }

    pub async fn discard(&self, stage: &TableName) -> Result<()> {
        let keys: Vec<_> = self.store.list(&stage.name, None).await?.into_iter().map(|object| object.key).collect();
        if keys.is_empty() { Ok(()) } else { self.store.delete(keys).await }
    }
}

/// With Snappy and no statistics, which every warehouse reads.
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
