//! Arrow to Parquet and back.

use arrow_array::RecordBatch;
use arrow_schema::SchemaRef;
use bytes::Bytes;
use parquet::{
    arrow::{ArrowWriter, arrow_reader::ParquetRecordBatchReaderBuilder},
    basic::{Compression, ZstdLevel},
    errors::{ParquetError, Result},
    file::{
        metadata::KeyValue,
        properties::{EnabledStatistics, WriterProperties},
    },
};

use crate::storage::parquet_writer;

pub type Writer = ArrowWriter<Vec<u8>>;

/// For what is on its way to the target, where time counts for more than size.
pub fn encode(rows: &RecordBatch, about: Option<String>) -> Result<Bytes> {
    let quick = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_key_value_metadata(about.map(|about| vec![KeyValue::new("tailrace".into(), about)]))
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true);
    let mut writer = parquet_writer(rows.schema(), quick.build())?;
    writer.write(rows)?;
    writer.into_inner().map(Bytes::from)
}

/// For what stays, and is read by other programs.
pub fn compact_writer(schema: SchemaRef) -> Result<Writer> {
    parquet_writer(schema, WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default())).build())
}

pub fn decode(file: Bytes) -> Result<RecordBatch> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(file)?;
    let rows = builder.metadata().file_metadata().num_rows();
    let mut batches = builder.with_batch_size(usize::try_from(rows)?).build()?;
    Ok(batches.next().ok_or_else(|| ParquetError::General("no rows".into()))??)
}
