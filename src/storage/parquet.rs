//! Writes Parquet files with standard logical types and without Arrow's metadata, for other programs to read.

use std::sync::Arc;

use arrow_schema::{DataType, Schema, SchemaRef};
use parquet::{
    arrow::{ArrowSchemaConverter, ArrowWriter, arrow_writer::ArrowWriterOptions},
    basic::{LogicalType, Type as Physical},
    errors::Result,
    file::properties::WriterProperties,
    schema::types::{SchemaDescriptor, Type},
};

pub fn parquet_writer(schema: SchemaRef, properties: WriterProperties) -> Result<ArrowWriter<Vec<u8>>> {
    let options = ArrowWriterOptions::new()
        .with_properties(properties)
        .with_skip_arrow_metadata(true)
        .with_parquet_schema(with_uuids(&schema)?);
    ArrowWriter::try_new_with_options(Vec::new(), schema, options)
}

/// Marks 16-byte columns as UUIDs. Arrow has no UUID type, so other readers would otherwise see plain bytes.
fn with_uuids(schema: &Schema) -> Result<SchemaDescriptor> {
    let plain = ArrowSchemaConverter::new().convert(schema)?;
    let columns = plain.root_schema().get_fields().iter().zip(schema.fields()).map(|(column, field)| {
        if *field.data_type() != DataType::FixedSizeBinary(16) {
            return Ok(column.clone());
        }
        let uuid = Type::primitive_type_builder(column.name(), Physical::FIXED_LEN_BYTE_ARRAY)
            .with_length(16)
            .with_logical_type(Some(LogicalType::Uuid))
            .with_id(column.get_basic_info().has_id().then(|| column.get_basic_info().id()));
        uuid.build().map(Arc::new)
    });
    let root = Type::group_type_builder("schema").with_fields(columns.collect::<Result<_>>()?).build()?;
    Ok(SchemaDescriptor::new(Arc::new(root)))
}
