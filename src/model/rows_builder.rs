//! Builds Arrow batches from values, in the layout of the File Zone's Parquet files. `docs/file-zone.md` describes that
//! layout.

use std::{collections::BTreeMap, sync::Arc};

use arrow_array::{ArrayRef, RecordBatch, RecordBatchOptions, builder::*};
use arrow_schema::{Field, Schema};

use super::{BadValue, ChangeMetadata, Column, ColumnKind, Error, Op, Result, Table, VALUE_LIMIT, Value, metadata};

/// The key in an Arrow field's metadata from which Parquet takes the column's id.
pub const FIELD_ID: &str = "PARQUET:field_id";

/// Builds rows one value at a time. After an error it holds an incomplete row, and must be dropped.
pub struct RowsBuilder {
    columns: Vec<Column>,
    cells: Vec<CellsBuilder>,
    metadata: Option<MetadataBuilder>,
    out_of_range: StringBuilder,
    /// The indexes of the current row's unchanged TOAST values.
    row_unchanged: Vec<usize>,
    /// The indexes and texts of the current row's out-of-range values.
    row_out_of_range: Vec<(usize, String)>,
    rows: usize,
    bytes: usize,
}

struct MetadataBuilder {
    op: StringBuilder,
    transaction: Int64Builder,
    order: Int64Builder,
    position: Int64Builder,
    time_ms: Int64Builder,
    time_us: Option<Int64Builder>,
    unchanged: StringBuilder,
}

impl RowsBuilder {
    /// Creates a builder for snapshot rows, which all have the same [`ChangeMetadata`] and so do not store it.
    pub fn without_metadata(columns: &[Column]) -> Self {
        Self::with_cells(columns, columns.iter().map(|column| CellsBuilder::new(column.kind)).collect())
    }

    /// Creates an empty builder for snapshot rows, with room for a little more than this one holds. Growing its buffers
    /// instead would copy every value about once more.
    pub fn sized_like(&self) -> Self {
        let more = |count: usize| count + count / 16;
        let cells = self.columns.iter().zip(&self.cells);
        let sized = cells
            .map(|(column, cells)| CellsBuilder::with_capacity(column.kind, more(self.rows), more(cells.text_bytes())));
        Self::with_cells(&self.columns, sized.collect())
    }

    fn with_cells(columns: &[Column], cells: Vec<CellsBuilder>) -> Self {
        Self {
            columns: columns.to_vec(),
            cells,
            metadata: None,
            out_of_range: StringBuilder::with_capacity(0, 0),
            row_unchanged: Vec::new(),
            row_out_of_range: Vec::new(),
            rows: 0,
            bytes: 0,
        }
    }

    /// Creates a builder for changes, each of which stores its operation and its [`ChangeMetadata`].
    pub fn with_metadata(columns: &[Column]) -> Self {
        let metadata = MetadataBuilder {
            op: StringBuilder::with_capacity(0, 0),
            transaction: Int64Builder::with_capacity(0),
            order: Int64Builder::with_capacity(0),
            position: Int64Builder::with_capacity(0),
            time_ms: Int64Builder::with_capacity(0),
            time_us: None,
            unchanged: StringBuilder::with_capacity(0, 0),
        };
        Self { metadata: Some(metadata), ..Self::without_metadata(columns) }
    }

    /// Like [`RowsBuilder::with_metadata`]. The changes of an `Scd2` table also store their times to the microsecond,
    /// because a row can have several versions within a millisecond.
    pub fn for_changes_of(table: &Table) -> Self {
        let mut rows = Self::with_metadata(&table.columns);
        if let Some(metadata) = rows.metadata.as_mut().filter(|_| table.keeps_versions()) {
            metadata.time_us = Some(Int64Builder::with_capacity(0));
        }
        rows
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Estimates how much memory the finished rows take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline(always)]
    pub fn push(&mut self, index: usize, value: Value) -> Result<(), BadValue> {
        self.bytes += match value {
            Value::Text(text) if text.len() <= VALUE_LIMIT => text.len() + 4,
            Value::Bytes(bytes) if bytes.len() <= VALUE_LIMIT => bytes.len() + 4,
            Value::Text(_) | Value::Bytes(_) => return Err(BadValue::TooLarge),
            Value::Decimal(_) => 16,
            Value::Unchanged => {
                self.row_unchanged.push(index);
                64
            }
            Value::OutOfRange(text) => {
                self.row_out_of_range.push((index, text.to_owned()));
                96
            }
            _ => 8,
        };
        self.cells[index].push(value)
    }

    pub fn end_row(&mut self) {
        self.rows += 1;
        if self.row_out_of_range.is_empty() {
            self.out_of_range.append_null();
            return;
        }
        let by_name = self.row_out_of_range.drain(..).map(|(index, text)| (&self.columns[index].target, text));
        self.out_of_range.append_option(serde_json::to_string(&by_name.collect::<BTreeMap<_, _>>()).ok());
    }

    pub fn end_change(&mut self, op: Op, change: ChangeMetadata) {
        self.end_row();
        let Some(builder) = &mut self.metadata else { return };
        self.bytes += 48;
        builder.op.append_value(op.as_str());
        builder.transaction.append_option(change.transaction);
        builder.order.append_value(change.order);
        builder.position.append_value(change.position.0 as i64);
        builder.time_ms.append_value(change.time_ms());
        if let Some(times) = &mut builder.time_us {
            times.append_value(change.time_us);
        }
        if self.row_unchanged.is_empty() {
            builder.unchanged.append_null();
        } else {
            let names: Vec<_> = self.row_unchanged.drain(..).map(|index| &self.columns[index].target).collect();
            builder.unchanged.append_option(serde_json::to_string(&names).ok());
        }
    }

    pub fn finish(mut self) -> Result<RecordBatch> {
        let mut fields = Vec::new();
        let mut arrays = Vec::new();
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
        add(metadata::OUT_OF_RANGE, &mut self.out_of_range, true);
        if let Some(builder) = &mut self.metadata {
            add(metadata::UNCHANGED, &mut builder.unchanged, true);
            add(metadata::OP, &mut builder.op, false);
            add(metadata::TRANSACTION_ID, &mut builder.transaction, true);
            add(metadata::TRANSACTION_ORDER, &mut builder.order, false);
            add(metadata::LSN, &mut builder.position, false);
            add(metadata::TS_MS, &mut builder.time_ms, false);
            if let Some(times) = &mut builder.time_us {
                add(metadata::TS_US, times, false);
            }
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
    /// Reserves no capacity, because a batch may hold a single row for each of thousands of wide tables.
    pub fn new(kind: ColumnKind) -> Self {
        Self::with_capacity(kind, 0, 0)
    }

    /// The total size of the values, if their size varies.
    fn text_bytes(&self) -> usize {
        match self {
            Self::Bytes(cells) => cells.values_slice().len(),
            Self::Text(cells) => cells.values_slice().len(),
            _ => 0,
        }
    }

    fn with_capacity(kind: ColumnKind, rows: usize, text_bytes: usize) -> Self {
        match kind {
            ColumnKind::Bool => Self::Bool(BooleanBuilder::with_capacity(rows)),
            ColumnKind::Int16 => Self::Int16(PrimitiveBuilder::with_capacity(rows)),
            ColumnKind::Int32 => Self::Int32(PrimitiveBuilder::with_capacity(rows)),
            ColumnKind::Int64 => Self::Int64(PrimitiveBuilder::with_capacity(rows)),
            ColumnKind::Float32 => Self::Float32(PrimitiveBuilder::with_capacity(rows)),
            ColumnKind::Float64 => Self::Float64(PrimitiveBuilder::with_capacity(rows)),
            ColumnKind::Decimal { precision, scale } => Self::Decimal(
                PrimitiveBuilder::with_capacity(rows)
                    .with_data_type(arrow_schema::DataType::Decimal128(precision, scale as i8)),
            ),
            ColumnKind::Date => Self::Date(PrimitiveBuilder::with_capacity(rows)),
            ColumnKind::Time => Self::Time(PrimitiveBuilder::with_capacity(rows)),
            ColumnKind::Timestamp => Self::Timestamp(PrimitiveBuilder::with_capacity(rows)),
            ColumnKind::TimestampTz => {
                Self::Timestamp(TimestampMicrosecondBuilder::with_capacity(rows).with_timezone("UTC"))
            }
            ColumnKind::Uuid => Self::Uuid(FixedSizeBinaryBuilder::with_capacity(rows, 16)),
            ColumnKind::Bytes => Self::Bytes(BinaryBuilder::with_capacity(rows, text_bytes)),
            ColumnKind::Text
            | ColumnKind::Json
            | ColumnKind::Jsonb
            | ColumnKind::Other
            | ColumnKind::List(_)
            | ColumnKind::NativeJson => Self::Text(StringBuilder::with_capacity(rows, text_bytes)),
        }
    }
}
