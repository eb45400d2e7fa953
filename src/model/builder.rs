//! Cells into Arrow. The result is the layout of the File Zone's Parquet files, which `docs/file-zone.md` describes.

use std::{collections::BTreeMap, sync::Arc};

use arrow_array::{ArrayRef, RecordBatch, RecordBatchOptions, builder::*};
use arrow_schema::{Field, Schema};

use super::{BadValue, ChangeMetadata, Column, ColumnKind, Error, Op, Result, VALUE_LIMIT, Value, metadata};

/// The key under which Arrow hands a column's id to Parquet.
pub const FIELD_ID: &str = "PARQUET:field_id";

/// Builds rows a cell at a time. After an error it holds part of a row, and must be dropped.
pub struct RowsBuilder {
    columns: Vec<Column>,
    cells: Vec<CellsBuilder>,
    stamps: Option<StampsBuilder>,
    beside: StringBuilder,
    row_unchanged: Vec<usize>,
    row_beside: Vec<(usize, String)>,
    rows: usize,
    bytes: usize,
}

struct StampsBuilder {
    op: StringBuilder,
    numbers: [Int64Builder; 4],
    unchanged: StringBuilder,
}

impl RowsBuilder {
    /// For the rows of a snapshot, which all share one stamp.
    pub fn without_metadata(columns: &[Column]) -> Self {
        Self {
            columns: columns.to_vec(),
            cells: columns.iter().map(|column| CellsBuilder::new(column.kind)).collect(),
            stamps: None,
            beside: StringBuilder::with_capacity(0, 0),
            row_unchanged: Vec::new(),
            row_beside: Vec::new(),
            rows: 0,
            bytes: 0,
        }
    }

    pub fn with_metadata(columns: &[Column]) -> Self {
        let stamps = StampsBuilder {
            op: StringBuilder::with_capacity(0, 0),
            numbers: std::array::from_fn(|_| Int64Builder::with_capacity(0)),
            unchanged: StringBuilder::with_capacity(0, 0),
        };
        Self { stamps: Some(stamps), ..Self::without_metadata(columns) }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// About the memory that the finished rows take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline(always)]
    pub fn push(&mut self, position: usize, value: Value) -> Result<(), BadValue> {
        self.bytes += match value {
            Value::Text(text) if text.len() <= VALUE_LIMIT => text.len() + 4,
            Value::Bytes(bytes) if bytes.len() <= VALUE_LIMIT => bytes.len() + 4,
            Value::Text(_) | Value::Bytes(_) => return Err(BadValue::TooLarge),
            Value::Decimal(_) => 16,
            Value::Unchanged => {
                self.row_unchanged.push(position);
                64
            }
            Value::OutOfRange(text) => {
                self.row_beside.push((position, text.to_owned()));
                96
            }
            _ => 8,
        };
        self.cells[position].push(value)
    }

    pub fn end_row(&mut self) {
        self.rows += 1;
        if self.row_beside.is_empty() {
            return self.beside.append_null();
        }
        let named = self.row_beside.drain(..).map(|(position, text)| (&self.columns[position].target, text));
        self.beside.append_option(serde_json::to_string(&named.collect::<BTreeMap<_, _>>()).ok());
    }

    pub fn end_change(&mut self, op: Op, stamp: ChangeMetadata) {
        self.end_row();
        let Some(stamps) = &mut self.stamps else { return };
        self.bytes += 48;
        stamps.op.append_value(op.as_str());
        let [transaction, order, lsn, time] = &mut stamps.numbers;
        transaction.append_option(stamp.transaction);
        order.append_value(stamp.order);
        lsn.append_value(stamp.position.0 as i64);
        time.append_value(stamp.time_ms);
        let names: Vec<_> = self.row_unchanged.drain(..).map(|position| &self.columns[position].target).collect();
        stamps.unchanged.append_option(names.first().and_then(|_| serde_json::to_string(&names).ok()));
    }

    pub fn finish(mut self) -> Result<RecordBatch> {
        let (mut fields, mut arrays) = (Vec::new(), Vec::new());
        for (column, cells) in self.columns.iter().zip(&mut self.cells) {
            let array = cells.finish();
            let id = [(FIELD_ID.to_owned(), column.id.to_string())];
            fields.push(
                Field::new(&column.target, array.data_type().clone(), true)
                    .with_metadata(std::collections::HashMap::from(id)),
            );
            arrays.push(array);
        }
        let mut add = |name: &str, builder: &mut dyn ArrayBuilder, nullable| {
            let array = builder.finish();
            fields.push(Field::new(name, array.data_type().clone(), nullable));
            arrays.push(array);
        };
        add(metadata::OUT_OF_RANGE, &mut self.beside, true);
        if let Some(StampsBuilder { op, numbers: [transaction, order, lsn, time], unchanged }) = &mut self.stamps {
            add(metadata::UNCHANGED, unchanged, true);
            add(metadata::OP, op, false);
            add(metadata::TRANSACTION_ID, transaction, true);
            add(metadata::TRANSACTION_ORDER, order, false);
            add(metadata::LSN, lsn, false);
            add(metadata::TS_MS, time, false);
        }
        let options = RecordBatchOptions::new().with_row_count(Some(self.rows));
        RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), arrays, &options).map_err(Error::internal)
    }
}

/// Declares which Arrow builder takes which variant of [`Value`].
macro_rules! cells_builder {
    ($($variant:ident($builder:ty) <- $value:ident,)*) => {
        pub enum CellsBuilder { $($variant($builder),)* Uuid(FixedSizeBinaryBuilder) }

        impl CellsBuilder {
            #[inline(always)]
            pub fn push(&mut self, value: Value) -> Result<(), BadValue> {
                match (self, value) {
                    $((Self::$variant(cells), Value::$value(value)) => cells.append_value(value),)*
                    (Self::Uuid(cells), Value::Bytes(bytes)) => cells.append_value(bytes).map_err(|_| BadValue::Malformed)?,
                    (cells, Value::Null | Value::Unchanged | Value::OutOfRange(_)) => match cells {
                        $(Self::$variant(cells) => cells.append_null(),)*
                        Self::Uuid(cells) => cells.append_null(),
                    },
                    _ => return Err(BadValue::Malformed),
                }
                Ok(())
            }

            pub fn finish(&mut self) -> ArrayRef {
                match self {
                    $(Self::$variant(cells) => Arc::new(cells.finish()),)*
                    Self::Uuid(cells) => Arc::new(cells.finish()),
                }
            }
        }
    };
}

cells_builder! {
    Bool(BooleanBuilder) <- Bool,
    Int16(Int16Builder) <- Int16,
    Int32(Int32Builder) <- Int32,
    Int64(Int64Builder) <- Int64,
    Float32(Float32Builder) <- Float32,
    Float64(Float64Builder) <- Float64,
    Decimal(Decimal128Builder) <- Decimal,
    Date(Date32Builder) <- Int32,
    Time(Time64MicrosecondBuilder) <- Int64,
    Timestamp(TimestampMicrosecondBuilder) <- Int64,
    Bytes(BinaryBuilder) <- Bytes,
    Text(StringBuilder) <- Text,
}

impl CellsBuilder {
    // No room is set aside, since a batch may hold one row each of thousands of wide tables.
    pub fn new(kind: ColumnKind) -> Self {
        match kind {
            ColumnKind::Bool => Self::Bool(BooleanBuilder::with_capacity(0)),
            ColumnKind::Int16 => Self::Int16(PrimitiveBuilder::with_capacity(0)),
            ColumnKind::Int32 => Self::Int32(PrimitiveBuilder::with_capacity(0)),
            ColumnKind::Int64 => Self::Int64(PrimitiveBuilder::with_capacity(0)),
            ColumnKind::Float32 => Self::Float32(PrimitiveBuilder::with_capacity(0)),
            ColumnKind::Float64 => Self::Float64(PrimitiveBuilder::with_capacity(0)),
            ColumnKind::Decimal { precision, scale } => Self::Decimal(
                PrimitiveBuilder::with_capacity(0)
                    .with_data_type(arrow_schema::DataType::Decimal128(precision, scale as i8)),
            ),
            ColumnKind::Date => Self::Date(PrimitiveBuilder::with_capacity(0)),
            ColumnKind::Time => Self::Time(PrimitiveBuilder::with_capacity(0)),
            ColumnKind::Timestamp => Self::Timestamp(PrimitiveBuilder::with_capacity(0)),
            ColumnKind::TimestampTz => {
                Self::Timestamp(TimestampMicrosecondBuilder::with_capacity(0).with_timezone("UTC"))
            }
            ColumnKind::Uuid => Self::Uuid(FixedSizeBinaryBuilder::with_capacity(0, 16)),
            ColumnKind::Bytes => Self::Bytes(BinaryBuilder::with_capacity(0, 0)),
            ColumnKind::Text | ColumnKind::Json | ColumnKind::Jsonb | ColumnKind::Other => {
                Self::Text(StringBuilder::with_capacity(0, 0))
            }
        }
    }
}
