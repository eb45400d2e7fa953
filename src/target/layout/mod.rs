//! Lays out a change set as the Arrow arrays that lakes and warehouses store: the source columns, in types that the
//! target has, followed by the metadata columns.

mod convert;
mod json;
mod lists;

use std::{ops::RangeInclusive, sync::Arc};

use arrow_array::{ArrayRef, RecordBatch, UInt8Array};
use arrow_schema::Schema;
use arrow_select::take::take;

pub use json::comparable_json;
pub use lists::{element_field, lists_as_text};

use crate::model::{
    BEFORE_HISTORY, ChangeMetadata, ChangeSet, Column, ColumnKind, Error, Op, Result, RowImage, RowRef, Table,
    TableName, TypeMapping, VALUE_LIMIT, Validity, Value, VersionChange, Write, metadata,
};

/// What a format or a warehouse can hold.
#[derive(Clone, Debug)]
pub struct Limits {
    /// The target's name in messages, as in "which Iceberg cannot hold".
    pub name: &'static str,
    /// How a column is stored under `typeMapping: Native`.
    pub native_kind: fn(&Column) -> ColumnKind,
    /// The range of dates and timestamps, in days since 1970.
    pub day_range: RangeInclusive<i32>,
    /// Floats cannot be NaN or infinite.
    pub finite_floats_only: bool,
    pub max_text_bytes: usize,
    pub max_binary_bytes: usize,
}

impl Limits {
    pub const PARQUET: Self = Self {
        name: "Parquet",
        native_kind: |column| column.kind,
        day_range: i32::MIN..=i32::MAX,
        finite_floats_only: false,
        max_text_bytes: VALUE_LIMIT,
        max_binary_bytes: VALUE_LIMIT,
    };

    fn with_native_elements(&self, kind: ColumnKind) -> ColumnKind {
        let native = |kind| (self.native_kind)(&Column { kind, ..Column::text(0, "") });
        kind.element().map_or(kind, |element| ColumnKind::list_of(native(element)))
    }
}

/// A column of the target.
#[derive(Clone, Debug, PartialEq)]
pub struct TargetField {
    pub name: String,
    /// The kind of the column's values in a change set.
    pub source_kind: ColumnKind,
    pub target_kind: ColumnKind,
    pub source: FieldSource,
}

/// Where a target column gets its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FieldSource {
    /// The source column at this index.
    Data(usize),
    Transaction,
    Order,
    Lsn,
    Time,
    LoadedAt,
    Deleted,
    Op,
    ValidFrom,
    ValidTo,
    IsCurrent,
}

/// One row of a change set that is about to be stored.
#[derive(Clone, Copy)]
pub struct ChangeRow<'a> {
    pub op: Op,
    /// The row that supplies the metadata columns.
    pub metadata_row: RowRef,
    /// The source columns. With `None`, they come from the same row as the metadata.
    pub image: Option<&'a RowImage>,
}

impl<'a> From<&'a Write> for ChangeRow<'a> {
    fn from(write: &'a Write) -> Self {
        Self { op: write.op, metadata_row: write.metadata_row, image: Some(&write.image) }
    }
}

impl<'a> From<&VersionChange<'a>> for ChangeRow<'a> {
    fn from(change: &VersionChange<'a>) -> Self {
        change.write.map_or(Self::removed(change.row), Self::from)
    }
}

impl ChangeRow<'_> {
    /// Returns the row for a removal, which holds only a key and metadata.
    pub fn removed(row: RowRef) -> Self {
        Self { op: Op::Delete, metadata_row: row, image: None }
    }
}

impl FieldSource {
    /// Returns this column's value for a row. `now` is the load time, in microseconds since 1970.
    #[inline]
    pub fn value<'a>(self, changes: &'a ChangeSet, row: ChangeRow, now: i64) -> Value<'a> {
        match (self, row.image) {
            (Self::Data(index), Some(image)) => changes.image_value(image, index),
            (Self::Data(index), None) => changes.value(row.metadata_row, index),
            (Self::ValidFrom | Self::ValidTo | Self::IsCurrent, _) => {
                self.validity_value(changes.validity(row.metadata_row))
            }
            _ => self.metadata_value(row.op, changes.metadata(row.metadata_row), now),
        }
    }

    /// Returns the value of one of the columns that say when a version is valid, or NULL for any other column.
    pub fn validity_value(self, validity: Validity) -> Value<'static> {
        match self {
            Self::ValidFrom => Value::Int64(validity.from_us),
            Self::ValidTo => validity.to_us.map_or(Value::Null, Value::Int64),
            Self::IsCurrent => Value::Bool(validity.to_us.is_none()),
            _ => Value::Null,
        }
    }

    /// Returns the text form of a metadata column's value in the rows that existed before it was added, unless that is NULL.
    pub fn metadata_in_older_rows(self) -> Option<&'static str> {
        match self {
            Self::Deleted => Some("f"),
            Self::ValidFrom => Some(BEFORE_HISTORY),
            Self::IsCurrent => Some("t"),
            _ => None,
        }
    }

    /// Returns the value of a metadata column, or NULL for a source column.
    #[inline]
    pub fn metadata_value(self, op: Op, metadata: ChangeMetadata, now: i64) -> Value<'static> {
        match self {
            Self::Data(_) => Value::Null,
            Self::Transaction => metadata.transaction.map_or(Value::Null, Value::Int64),
            Self::Order => Value::Int64(metadata.order),
            Self::Lsn => Value::Int64(metadata.position.0 as i64),
            Self::Time => Value::Int64(metadata.time_ms()),
            Self::LoadedAt => Value::Int64(now),
            Self::Deleted => Value::Bool(matches!(op, Op::Delete | Op::Truncate)),
            Self::Op => Value::Text(op.as_str()),
            Self::ValidFrom | Self::ValidTo | Self::IsCurrent => {
                self.validity_value(Validity::starting_at(metadata.time_us))
            }
        }
    }
}

/// The columns of one table in one kind of target.
#[derive(Clone, Debug)]
pub struct Layout {
    pub table: TableName,
    /// The source columns in their order, followed by the metadata columns.
    pub fields: Vec<TargetField>,
    pub limits: Limits,
}

impl Layout {
    pub fn new(table: &Table, limits: Limits) -> Self {
        let data = table.columns.iter().enumerate().map(|(index, column)| {
            let stored = match (table.mapping_of(column), column.kind) {
                _ if column.stored.is_some() => limits.with_native_elements(column.stored_kind()),
                (TypeMapping::Native, _) | (_, ColumnKind::Bool | ColumnKind::Json | ColumnKind::Jsonb) => {
                    (limits.native_kind)(column)
                }
                (_, ColumnKind::Int16 | ColumnKind::Int32 | ColumnKind::Int64) => ColumnKind::Int64,
                _ if column.is_numeric() => ColumnKind::Float64,
                _ => ColumnKind::Text,
            };
            TargetField {
                name: column.target.clone(),
                source_kind: column.kind,
                target_kind: stored,
                source: FieldSource::Data(index),
            }
        });
        let metadata_fields = [
            (metadata::TRANSACTION_ID, ColumnKind::Int64, FieldSource::Transaction, true),
            (metadata::TRANSACTION_ORDER, ColumnKind::Int64, FieldSource::Order, true),
            (metadata::LSN, ColumnKind::Int64, FieldSource::Lsn, true),
            (metadata::TS_MS, ColumnKind::Int64, FieldSource::Time, true),
            (metadata::LOADED_AT, ColumnKind::TimestampTz, FieldSource::LoadedAt, true),
            (
                metadata::DELETED,
                ColumnKind::Bool,
                FieldSource::Deleted,
                table.is_append_only() || table.has_soft_deletes(),
            ),
            (metadata::OP, ColumnKind::Text, FieldSource::Op, table.is_append_only()),
            (metadata::VALID_FROM, ColumnKind::TimestampTz, FieldSource::ValidFrom, table.keeps_versions()),
            (metadata::VALID_TO, ColumnKind::TimestampTz, FieldSource::ValidTo, table.keeps_versions()),
            (metadata::IS_CURRENT, ColumnKind::Bool, FieldSource::IsCurrent, table.keeps_versions()),
        ];
        let metadata_fields = metadata_fields.into_iter().filter(|&(.., is_included)| is_included);
        let metadata_fields = metadata_fields.map(|(name, kind, fill, _)| TargetField {
            name: name.into(),
            source_kind: kind,
            target_kind: kind,
            source: fill,
        });
        Self { table: table.target.clone(), fields: data.chain(metadata_fields).collect(), limits }
    }

    /// Returns one column of these rows. An unchanged TOAST value that only the target has is NULL: see
    /// [`RowImage::row_holding`].
    pub fn column(&self, field: &TargetField, changes: &ChangeSet, rows: &[ChangeRow], now: i64) -> Result<ArrayRef> {
        let convert =
            |rows: &[ChangeRow]| self.array(field, rows.iter().map(|&row| field.source.value(changes, row, now)));
        if !matches!(field.source, FieldSource::Data(_)) && have_same_metadata(changes, rows) {
            return take(&convert(&rows[..1])?, &UInt8Array::from_value(0, rows.len()), None).map_err(Error::internal);
        }
        self.zero_copy_slice(field, changes, rows).map_or_else(|| convert(rows), Ok)
    }

    /// Returns a slice of the part's own array if the rows are consecutive in one part, as a snapshot's rows are.
    fn zero_copy_slice(&self, field: &TargetField, changes: &ChangeSet, rows: &[ChangeRow]) -> Option<ArrayRef> {
        let (FieldSource::Data(index), first) = (field.source, rows.first()?.metadata_row) else { return None };
        let array = changes.parts[first.part as usize].array(index).filter(|_| self.takes_any(field))?;
        let in_order = rows.iter().zip(first.row..).all(|(row, number)| {
            row.image.map_or(Some(row.metadata_row), |image| image.row_holding(index))
                == Some(RowRef { row: number, ..first })
        });
        in_order.then(|| array.slice(first.row as usize, rows.len()))
    }
}

/// Returns whether the metadata columns are the same in all these rows, as they are in a snapshot.
fn have_same_metadata(changes: &ChangeSet, rows: &[ChangeRow]) -> bool {
    rows.first().is_some_and(|first| {
        changes.parts[first.metadata_row.part as usize].has_shared_metadata()
            && rows.iter().all(|row| row.metadata_row.part == first.metadata_row.part && row.op == first.op)
    })
}

/// Builds a record batch from named columns, all of which are nullable.
pub fn record_batch(columns: impl IntoIterator<Item = (impl Into<String>, ArrayRef)>) -> Result<RecordBatch> {
    let field = |(name, array): (_, ArrayRef)| (arrow_schema::Field::new(name, array.data_type().clone(), true), array);
    let (fields, arrays): (Vec<_>, Vec<_>) = columns.into_iter().map(field).unzip();
    RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays).map_err(Error::internal)
}
