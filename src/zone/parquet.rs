//! Arrow to Parquet and back.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Schema, SchemaRef};
use bytes::Bytes;
use parquet::{
    arrow::{
        ArrowSchemaConverter, ArrowWriter, arrow_reader::ParquetRecordBatchReaderBuilder,
        arrow_writer::ArrowWriterOptions,
    },
    basic::{Compression, LogicalType, Type as Physical, ZstdLevel},
    errors::{ParquetError, Result},
    file::{
        metadata::KeyValue,
        properties::{EnabledStatistics, WriterProperties},
    },
    schema::types::{SchemaDescriptor, Type},
};

pub type Writer = ArrowWriter<Vec<u8>>;

/// For what is on its way to the target, where time counts for more than size.
pub fn encode(rows: &RecordBatch, about: Option<String>) -> Result<Bytes> {
    let quick = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_key_value_metadata(about.map(|about| vec![KeyValue::new("tailrace".into(), about)]))
        .set_dictionary_enabled(false)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_offset_index_disabled(true);
    let mut writer = writer(rows.schema(), quick.build())?;
    writer.write(rows)?;
    writer.into_inner().map(Bytes::from)
}

/// For what stays, and is read by other programs.
pub fn compact_writer(schema: SchemaRef) -> Result<Writer> {
    writer(schema, WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default())).build())
}

pub fn decode(file: Bytes) -> Result<RecordBatch> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(file)?;
    let rows = builder.metadata().file_metadata().num_rows();
    let mut batches = builder.with_batch_size(usize::try_from(rows)?).build()?;
    Ok(batches.next().ok_or_else(|| ParquetError::General("no rows".into()))??)
}

fn writer(schema: SchemaRef, properties: WriterProperties) -> Result<Writer> {
    let options = ArrowWriterOptions::new()
        .with_properties(properties)
        .with_skip_arrow_metadata(true)
        .with_parquet_schema(with_uuids(&schema)?);
    ArrowWriter::try_new_with_options(Vec::new(), schema, options)
}

/// Arrow has no UUID, so other readers would otherwise see 16 bytes.
fn with_uuids(schema: &Schema) -> Result<SchemaDescriptor> {
    let plain = ArrowSchemaConverter::new().convert(schema)?;
    let columns = plain.root_schema().get_fields().iter().zip(schema.fields()).map(|(column, field)| {
        if *field.data_type() != DataType::FixedSizeBinary(16) {
            return Ok(column.clone());
        }
        let uuid = Type::primitive_type_builder(column.name(), Physical::FIXED_LEN_BYTE_ARRAY)
            .with_length(16)
            .with_logical_type(Some(LogicalType::Uuid))
            .with_id(Some(column.get_basic_info().id()));
        uuid.build().map(Arc::new)
    });
    let root = Type::group_type_builder("schema").with_fields(columns.collect::<Result<_>>()?).build()?;
    Ok(SchemaDescriptor::new(Arc::new(root)))
}
