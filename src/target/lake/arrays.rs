//! Helpers for the Arrow arrays that are read from a lake, and for their types.

use std::{collections::HashMap, sync::Arc};

use arrow_array::{ArrayRef, ListArray, RecordBatch, cast::AsArray, new_null_array, types::*};
use arrow_schema::{DataType, Field, FieldRef, Schema, TimeUnit};

use crate::{
    model::{CellsBuilder, ChangeMetadata, Column, ColumnKind, Error, FIELD_ID, Result, Rows},
    target::layout::{element_field, lists_as_text},
};

pub fn data_type(kind: ColumnKind) -> DataType {
    match kind.element() {
        Some(element) => DataType::List(element_field(&CellsBuilder::new(element).finish())),
        None => CellsBuilder::new(kind).finish().data_type().clone(),
    }
}

pub fn nulls(kind: ColumnKind, rows: usize) -> ArrayRef {
    new_null_array(&data_type(kind), rows)
}

pub fn kind_of(data_type: &DataType) -> Option<ColumnKind> {
    Some(match data_type {
        DataType::Boolean => ColumnKind::Bool,
        DataType::Int16 => ColumnKind::Int16,
        DataType::Int32 => ColumnKind::Int32,
        DataType::Int64 => ColumnKind::Int64,
        DataType::Float32 => ColumnKind::Float32,
        DataType::Float64 => ColumnKind::Float64,
        &DataType::Decimal128(precision, scale) => ColumnKind::Decimal { precision, scale: scale.try_into().ok()? },
        DataType::Date32 => ColumnKind::Date,
        DataType::Time64(TimeUnit::Microsecond) => ColumnKind::Time,
        DataType::Timestamp(TimeUnit::Microsecond, None) => ColumnKind::Timestamp,
        DataType::Timestamp(TimeUnit::Microsecond, Some(_)) => ColumnKind::TimestampTz,
        DataType::FixedSizeBinary(16) => ColumnKind::Uuid,
        DataType::Binary => ColumnKind::Bytes,
        DataType::Utf8 => ColumnKind::Text,
        DataType::List(element) => list_kind(kind_of(element.data_type())?)?,
        _ => return None,
    })
}

/// `None` if a list cannot have elements of this kind.
pub fn list_kind(element: ColumnKind) -> Option<ColumnKind> {
    Some(ColumnKind::list_of(element)).filter(|list| list.element() == Some(element))
}

/// Gives an array from a file the type that [`data_type`] returns for its kind.
pub fn with_usual_type(array: ArrayRef) -> Result<ArrayRef> {
    let Some(lists) = array.as_list_opt::<i32>() else { return Ok(in_microseconds(array)) };
    let elements = in_microseconds(lists.values().clone());
    with_elements(lists, element_field(&elements), elements)
}

/// The field of a list's elements is part of the list's type, with its name and its field id.
pub fn with_elements(lists: &ListArray, field: FieldRef, elements: ArrayRef) -> Result<ArrayRef> {
    let nulls = arrow_array::Array::nulls(lists).cloned();
    Ok(Arc::new(ListArray::try_new(field, lists.offsets().clone(), elements, nulls).map_err(Error::internal)?))
}

/// Converts timestamps to microseconds, because Spark writes them in other units.
fn in_microseconds(array: ArrayRef) -> ArrayRef {
    let DataType::Timestamp(unit, zone) = array.data_type() else { return array };
    let micros: arrow_array::TimestampMicrosecondArray = match unit {
        TimeUnit::Nanosecond => array.as_primitive::<TimestampNanosecondType>().unary(|nanos| nanos.div_euclid(1000)),
        TimeUnit::Millisecond => array.as_primitive::<TimestampMillisecondType>().unary(|ms| ms.saturating_mul(1000)),
        _ => return array,
    };
    Arc::new(micros.with_timezone_opt(zone.clone()))
}

/// Wraps arrays so that they can be read one value at a time. A list is read in its text form.
pub fn as_rows(arrays: &[ArrayRef]) -> Result<Rows> {
    let (mut fields, mut columns, mut plain) = (Vec::new(), Vec::new(), Vec::new());
    for (id, array) in (0..).zip(arrays) {
        let kind =
            kind_of(array.data_type()).ok_or_else(|| Error::internal("an array has an unsupported Arrow type"))?;
        let array = lists_as_text(array, kind.element());
        let field_id = HashMap::from([(FIELD_ID.to_owned(), format!("{id}"))]);
        fields.push(Field::new("", array.data_type().clone(), true).with_metadata(field_id));
        columns.push(Column { kind, ..Column::text(id, "") });
        plain.push(array);
    }
    let batch = RecordBatch::try_new(Arc::new(Schema::new(fields)), plain).map_err(Error::internal)?;
    Rows::new(&batch, &columns, ChangeMetadata::default())
}
