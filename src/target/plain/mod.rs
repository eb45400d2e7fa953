//! A delta as the plain Arrow that other programs read: the table's columns in types that the target has, then ours.

mod convert;

use std::{ops::RangeInclusive, sync::Arc};

use arrow_array::{ArrayRef, RecordBatch, UInt8Array};
use arrow_schema::Schema;
use arrow_select::take::take;

use crate::model::{
    ChangeMetadata, ChangeSet, Column, ColumnKind, Error, Op, Result, RowImage, RowRef, Table, TableName, TypeMapping,
    VALUE_LIMIT, Value, Write, metadata,
};

/// What a format or a warehouse can hold.
#[derive(Clone, Debug)]
pub struct Limits {
    /// For messages, as in "which Iceberg cannot hold".
    pub name: &'static str,
    /// How a column is stored under `typeMapping: Native`.
    pub native: fn(&Column) -> ColumnKind,
    /// For dates and timestamps, in days since 1970.
    pub days: RangeInclusive<i32>,
    /// Floats cannot be NaN or infinite.
    pub finite: bool,
    /// For one text or binary value, in bytes.
    pub longest: usize,
}

impl Limits {
    pub const PARQUET: Self = Self {
        name: "Parquet",
        native: |column| column.kind,
        days: i32::MIN..=i32::MAX,
        finite: false,
        longest: VALUE_LIMIT,
    };
}

/// A column of the target.
#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    pub name: String,
    /// The kind of the values that a delta holds.
    pub sent: ColumnKind,
    pub stored: ColumnKind,
    pub fill: Fill,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fill {
    /// The position of a source column.
    Data(usize),
    Transaction,
    Order,
    Lsn,
    Time,
    LoadedAt,
    Deleted,
    Op,
}

/// One row of a delta, to be stored.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub op: Op,
    pub stamp: RowRef,
    /// None takes the values of the stamp's own row.
    pub image: Option<&'a RowImage>,
}

impl<'a> From<&'a Write> for Row<'a> {
    fn from(write: &'a Write) -> Self {
        Self { op: write.op, stamp: write.metadata_row, image: Some(&write.image) }
    }
}

impl Row<'_> {
    /// A row that holds a key and a stamp, as that of a removal does.
    pub fn removed(at: RowRef) -> Self {
        Self { op: Op::Delete, stamp: at, image: None }
    }
}

impl Fill {
    /// `now` is in microseconds since 1970.
    #[inline]
    pub fn value<'a>(self, delta: &'a ChangeSet, row: Row, now: i64) -> Value<'a> {
        match (self, row.image) {
            (Self::Data(position), Some(image)) => delta.cell(image, position),
            (Self::Data(position), None) => delta.value(row.stamp, position),
            _ => self.mark(row.op, delta.metadata(row.stamp), now),
        }
    }

    /// The value of one of our own columns. Any other is NULL.
    #[inline]
    pub fn mark(self, op: Op, stamp: ChangeMetadata, now: i64) -> Value<'static> {
        match self {
            Self::Data(_) => Value::Null,
            Self::Transaction => stamp.transaction.map_or(Value::Null, Value::Int64),
            Self::Order => Value::Int64(stamp.order),
            Self::Lsn => Value::Int64(stamp.position.0 as i64),
            Self::Time => Value::Int64(stamp.time_ms),
            Self::LoadedAt => Value::Int64(now),
            Self::Deleted => Value::Bool(matches!(op, Op::Delete | Op::Truncate)),
            Self::Op => Value::Text(op.as_str()),
        }
    }
}

/// The columns of one table in one kind of target.
#[derive(Clone, Debug)]
pub struct Layout {
    pub table: TableName,
    /// The source's columns in their order, and then ours.
    pub fields: Vec<Field>,
    pub limits: Limits,
}

impl Layout {
    pub fn new(table: &Table, limits: Limits) -> Self {
        let data = table.columns.iter().enumerate().map(|(position, column)| {
            let stored = match (table.mapping_of(column), column.kind) {
                (TypeMapping::Native, _) | (_, ColumnKind::Bool | ColumnKind::Json | ColumnKind::Jsonb) => {
                    (limits.native)(column)
                }
                (_, ColumnKind::Int16 | ColumnKind::Int32 | ColumnKind::Int64) => ColumnKind::Int64,
                _ if column.is_numeric() => ColumnKind::Float64,
                _ => ColumnKind::Text,
            };
            Field { name: column.target.clone(), sent: column.kind, stored, fill: Fill::Data(position) }
        });
        let ours = [
            (metadata::TRANSACTION_ID, ColumnKind::Int64, Fill::Transaction, true),
            (metadata::TRANSACTION_ORDER, ColumnKind::Int64, Fill::Order, true),
            (metadata::LSN, ColumnKind::Int64, Fill::Lsn, true),
            (metadata::TS_MS, ColumnKind::Int64, Fill::Time, true),
            (metadata::LOADED_AT, ColumnKind::TimestampTz, Fill::LoadedAt, true),
            (metadata::DELETED, ColumnKind::Bool, Fill::Deleted, table.is_append_only() || table.has_soft_deletes()),
            (metadata::OP, ColumnKind::Text, Fill::Op, table.is_append_only()),
        ];
        let ours = ours.into_iter().filter(|field| field.3);
        let ours = ours.map(|(name, kind, fill, _)| Field { name: name.into(), sent: kind, stored: kind, fill });
        Self { table: table.target.clone(), fields: data.chain(ours).collect(), limits }
    }

    /// A value that only the target holds is NULL here: see [`Image::holder`].
    pub fn column(&self, field: &Field, delta: &ChangeSet, rows: &[Row], now: i64) -> Result<ArrayRef> {
        let of = |rows: &[Row]| self.array(field, rows.iter().map(|&row| field.fill.value(delta, row, now)));
        if !matches!(field.fill, Fill::Data(_)) && have_one_mark(delta, rows) {
            return take(&of(&rows[..1])?, &UInt8Array::from_value(0, rows.len()), None).map_err(Error::internal);
        }
        self.as_it_came(field, delta, rows).map_or_else(|| of(rows), Ok)
    }

    /// Rows that follow each other in one part, as a snapshot's do, need no copy.
    fn as_it_came(&self, field: &Field, delta: &ChangeSet, rows: &[Row]) -> Option<ArrayRef> {
        let (Fill::Data(position), first) = (field.fill, rows.first()?.stamp) else { return None };
        let array = delta.parts[first.part as usize].array(position).filter(|_| self.takes_any(field))?;
        let in_order = rows.iter().zip(first.row..).all(|(row, number)| {
            row.image.map_or(Some(row.stamp), |image| image.row_holding(position))
                == Some(RowRef { row: number, ..first })
        });
        in_order.then(|| array.slice(first.row as usize, rows.len()))
    }
}

/// Whether our own columns are the same in all these rows, as they are in a snapshot's.
fn have_one_mark(delta: &ChangeSet, rows: &[Row]) -> bool {
    rows.first().is_some_and(|first| {
        delta.parts[first.stamp.part as usize].has_shared_metadata()
            && rows.iter().all(|row| row.stamp.part == first.stamp.part && row.op == first.op)
    })
}

/// A batch of these columns, each of which may hold NULL.
pub fn named(columns: impl IntoIterator<Item = (impl Into<String>, ArrayRef)>) -> Result<RecordBatch> {
    let field = |(name, array): (_, ArrayRef)| (arrow_schema::Field::new(name, array.data_type().clone(), true), array);
    let (fields, arrays): (Vec<_>, Vec<_>) = columns.into_iter().map(field).unzip();
    RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays).map_err(Error::internal)
}
