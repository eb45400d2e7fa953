//! Reading rows out of Arrow, in the table's present columns whatever columns they were written with.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use arrow_array::{cast::AsArray, types::*, *};
use arrow_buffer::{NullBuffer, ScalarBuffer};

use super::{Column, ColumnKind, Error, FIELD_ID, Generation, Position, Result, RowsBuilder, Value, metadata};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    Snapshot,
    Insert,
    /// The old key, or the whole old row of a keyless table. Its `Update` comes next.
    Before,
    Update,
    Delete,
    Truncate,
}

impl Op {
    const ALL: [Self; 6] = [Self::Insert, Self::Update, Self::Delete, Self::Before, Self::Truncate, Self::Snapshot];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Snapshot => "snapshot",
            Self::Insert => "insert",
            Self::Before => "before",
            Self::Update => "update",
            Self::Delete => "delete",
            Self::Truncate => "truncate",
        }
    }
}

/// Where a row stands in the source's history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChangeMetadata {
    pub transaction: Option<i64>,
    pub order: i64,
    pub position: Position,
    pub time_ms: i64,
}

impl ChangeMetadata {
    pub fn of_snapshot(generation: Generation, point: Position, taken_ms: i64) -> Self {
        Self { transaction: None, order: generation.snapshot_order(), position: point, time_ms: taken_ms }
    }
}

pub struct Rows {
    len: usize,
    columns: Vec<(Cells, Option<NullBuffer>)>,
    /// By column, unless it is younger than these rows.
    arrays: Vec<Option<ArrayRef>>,
    /// By row and column: the text of a value beside its column, or None for an unchanged one.
    notes: hashbrown::HashMap<(usize, usize), Option<String>>,
    stamps: Stamps,
}

enum Stamps {
    Shared(ChangeMetadata),
    Each { ops: Vec<Op>, numbers: Box<[Int64Array; 4]> },
}

enum Cells {
    Bool(BooleanArray),
    Int16(ScalarBuffer<i16>),
    Int32(ScalarBuffer<i32>),
    Int64(ScalarBuffer<i64>),
    Float32(ScalarBuffer<f32>),
    Float64(ScalarBuffer<f64>),
    Decimal(ScalarBuffer<i128>),
    Uuid(FixedSizeBinaryArray),
    Bytes(BinaryArray),
    Text(StringArray),
    /// One row that stands for all, in a column that is younger than these rows.
    Missing(Box<Rows>),
}

impl Rows {
    /// Columns are found by id. `shared` is the stamp of rows that carry none.
    pub fn new(batch: &RecordBatch, columns: &[Column], shared: ChangeMetadata) -> Result<Self> {
        Self::view(batch, columns, shared).ok_or_else(|| Error::internal("a file does not have its table's columns"))
    }

    fn view(batch: &RecordBatch, columns: &[Column], shared: ChangeMetadata) -> Option<Self> {
        let fields = batch.schema_ref().fields().iter().zip(batch.columns());
        let by_id: HashMap<i16, _> = fields
            .filter_map(|(field, array)| Some((field.metadata().get(FIELD_ID)?.parse().ok()?, (field.name(), array))))
            .collect();
        let mut positions = HashMap::new();
        let mut cells = Vec::with_capacity(columns.len());
        for (position, column) in columns.iter().enumerate() {
            cells.push(match by_id.get(&column.id) {
                Some((name, array)) => {
                    positions.insert(name.as_str(), position);
                    (Cells::new(column.kind, array)?, array.nulls().filter(|nulls| nulls.null_count() > 0).cloned())
                }
                None => (Cells::missing(column)?, None),
            });
        }
        let (notes, stamps) = (notes(batch, &positions)?, Stamps::new(batch, shared)?);
        let array = |column: &Column| by_id.get(&column.id).map(|(_, array)| in_present_type(column.kind, array));
        let arrays = columns.iter().map(array).collect();
        Some(Self { len: batch.num_rows(), columns: cells, arrays, notes, stamps })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// A whole column, if no value is missing from it.
    pub fn array(&self, position: usize) -> Option<&ArrayRef> {
        self.arrays[position].as_ref().filter(|_| self.notes.keys().all(|(_, noted)| *noted != position))
    }

    pub fn has_shared_metadata(&self) -> bool {
        matches!(self.stamps, Stamps::Shared(_))
    }

    pub fn op(&self, row: usize) -> Op {
        match &self.stamps {
            Stamps::Shared(_) => Op::Snapshot,
            Stamps::Each { ops, .. } => ops[row],
        }
    }

    pub fn metadata(&self, row: usize) -> ChangeMetadata {
        match &self.stamps {
            Stamps::Shared(stamp) => *stamp,
            Stamps::Each { numbers, .. } => {
                let [transaction, order, lsn, time] = &**numbers;
                ChangeMetadata {
                    transaction: transaction.is_valid(row).then(|| transaction.value(row)),
                    order: order.value(row),
                    position: Position(lsn.value(row) as u64),
                    time_ms: time.value(row),
                }
            }
        }
    }

    /// The positions of the columns that this row left unchanged.
    pub fn unchanged(&self, row: usize) -> impl Iterator<Item = usize> {
        let width = if self.notes.is_empty() { 0 } else { self.columns.len() };
        (0..width).filter(move |&position| matches!(self.value(position, row), Value::Unchanged))
    }

    #[inline(always)]
    pub fn value(&self, position: usize, row: usize) -> Value<'_> {
        let (cells, nulls) = &self.columns[position];
        if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
            return if self.notes.is_empty() { Value::Null } else { self.noted(position, row) };
        }
        match cells {
            Cells::Bool(cells) => Value::Bool(cells.value(row)),
            Cells::Int16(cells) => Value::Int16(cells[row]),
            Cells::Int32(cells) => Value::Int32(cells[row]),
            Cells::Int64(cells) => Value::Int64(cells[row]),
            Cells::Float32(cells) => Value::Float32(cells[row]),
            Cells::Float64(cells) => Value::Float64(cells[row]),
            Cells::Decimal(cells) => Value::Decimal(cells[row]),
            Cells::Uuid(cells) => Value::Bytes(cells.value(row)),
            Cells::Bytes(cells) => Value::Bytes(cells.value(row)),
            Cells::Text(cells) => Value::Text(cells.value(row)),
            Cells::Missing(one) => one.only_value(),
        }
    }

    fn noted(&self, position: usize, row: usize) -> Value<'_> {
        let note = self.notes.get(&(row, position));
        note.map_or(Value::Null, |text| text.as_deref().map_or(Value::Unchanged, Value::OutOfRange))
    }

    /// A call of its own, since a function that calls itself is not inlined.
    #[inline(never)]
    fn only_value(&self) -> Value<'_> {
        self.value(0, 0)
    }
}

impl Cells {
    fn new(kind: ColumnKind, array: &ArrayRef) -> Option<Self> {
        fn values<T: ArrowPrimitiveType>(array: &ArrayRef) -> Option<ScalarBuffer<T::Native>> {
            Some(array.as_primitive_opt::<T>()?.values().clone())
        }
        Some(match kind {
            ColumnKind::Bool => Self::Bool(array.as_boolean_opt()?.clone()),
            ColumnKind::Int16 => Self::Int16(values::<Int16Type>(array)?),
            ColumnKind::Int32 => Self::Int32(values::<Int32Type>(array)?),
            ColumnKind::Int64 => Self::Int64(values::<Int64Type>(array)?),
            ColumnKind::Float32 => Self::Float32(values::<Float32Type>(array)?),
            ColumnKind::Float64 => Self::Float64(values::<Float64Type>(array)?),
            ColumnKind::Decimal { .. } => Self::Decimal(values::<Decimal128Type>(array)?),
            ColumnKind::Date => Self::Int32(values::<Date32Type>(array)?),
            ColumnKind::Time => Self::Int64(values::<Time64MicrosecondType>(array)?),
            ColumnKind::Timestamp | ColumnKind::TimestampTz => Self::Int64(values::<TimestampMicrosecondType>(array)?),
            ColumnKind::Uuid => Self::Uuid(array.as_fixed_size_binary_opt()?.clone()),
            ColumnKind::Bytes => Self::Bytes(array.as_binary_opt()?.clone()),
            ColumnKind::Text | ColumnKind::Json | ColumnKind::Jsonb | ColumnKind::Other => {
                Self::Text(array.as_string_opt()?.clone())
            }
        })
    }

    fn missing(column: &Column) -> Option<Self> {
        let (columns, mut scratch) = (std::slice::from_ref(column), Vec::new());
        let value = match &column.value_in_older_rows {
            Some(text) => Value::parse(column.kind, text.as_bytes(), &mut scratch).ok()?,
            None => Value::Null,
        };
        let mut one = RowsBuilder::without_metadata(columns);
        one.push(0, value).ok()?;
        one.end_row();
        Some(Self::Missing(Box::new(Rows::view(&one.finish().ok()?, columns, ChangeMetadata::default())?)))
    }
}

impl Stamps {
    fn new(batch: &RecordBatch, shared: ChangeMetadata) -> Option<Self> {
        let Some(ops) = batch.column_by_name(metadata::OP) else { return Some(Self::Shared(shared)) };
        let parse = |text| Op::ALL.into_iter().find(|op| Some(op.as_str()) == text);
        let number = |name| batch.column_by_name(name)?.as_primitive_opt::<Int64Type>().cloned();
        Some(Self::Each {
            ops: ops.as_string_opt::<i32>()?.iter().map(parse).collect::<Option<_>>()?,
            numbers: Box::new([
                number(metadata::TRANSACTION_ID)?,
                number(metadata::TRANSACTION_ORDER)?,
                number(metadata::LSN)?,
                number(metadata::TS_MS)?,
            ]),
        })
    }
}

/// A `numeric` may have been given more digits since its file was written.
fn in_present_type(kind: ColumnKind, array: &ArrayRef) -> ArrayRef {
    match (kind, array.as_primitive_opt::<Decimal128Type>()) {
        (ColumnKind::Decimal { precision, scale }, Some(decimals)) => {
            Arc::new(decimals.clone().with_data_type(arrow_schema::DataType::Decimal128(precision, scale as i8)))
        }
        _ => array.clone(),
    }
}

fn notes(
    batch: &RecordBatch,
    positions: &HashMap<&str, usize>,
) -> Option<hashbrown::HashMap<(usize, usize), Option<String>>> {
    let texts = |name| {
        let array = batch.column_by_name(name).filter(|array| array.null_count() < array.len());
        array
            .and_then(AsArray::as_string_opt::<i32>)
            .into_iter()
            .flatten()
            .enumerate()
            .filter_map(|(row, text)| Some((row, text?)))
    };
    let mut notes = hashbrown::HashMap::new();
    let mut note = |row, name: &str, text| notes.extend(positions.get(name).map(|&position| ((row, position), text)));
    for (row, json) in texts(metadata::UNCHANGED) {
        serde_json::from_str::<Vec<String>>(json).ok()?.iter().for_each(|name| note(row, name, None));
    }
    for (row, json) in texts(metadata::OUT_OF_RANGE) {
        let beside: BTreeMap<String, String> = serde_json::from_str(json).ok()?;
        beside.into_iter().for_each(|(name, text)| note(row, &name, Some(text)));
    }
    Some(notes)
}
