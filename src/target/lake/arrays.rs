//! Arrays that were read from the lake, and the types that they have there.

use std::{collections::HashMap, sync::Arc};

use arrow_array::{ArrayRef, RecordBatch, cast::AsArray, new_null_array, types::*};
use arrow_schema::{DataType, Field, Schema, TimeUnit};

use crate::model::{CellsBuilder, Column, Error, FIELD_ID, Kind, Result, Rows, Stamp};

pub fn data_type(kind: Kind) -> DataType {
    CellsBuilder::new(kind).finish().data_type().clone()
}

pub fn nulls(kind: Kind, rows: usize) -> ArrayRef {
    new_null_array(&data_type(kind), rows)
}

pub fn kind_of(data_type: &DataType) -> Option<Kind> {
    Some(match data_type {
        DataType::Boolean => Kind::Bool,
        DataType::Int16 => Kind::Int16,
        DataType::Int32 => Kind::Int32,
        DataType::Int64 => Kind::Int64,
        DataType::Float32 => Kind::Float32,
        DataType::Float64 => Kind::Float64,
        &DataType::Decimal128(precision, scale) => Kind::Decimal { precision, scale: scale.try_into().ok()? },
        DataType::Date32 => Kind::Date,
        DataType::Time64(TimeUnit::Microsecond) => Kind::Time,
        DataType::Timestamp(TimeUnit::Microsecond, None) => Kind::Timestamp,
        DataType::Timestamp(TimeUnit::Microsecond, Some(_)) => Kind::TimestampTz,
        DataType::FixedSizeBinary(16) => Kind::Uuid,
        DataType::Binary => Kind::Bytes,
        DataType::Utf8 => Kind::Text,
        _ => return None,
    })
}

/// Spark writes timestamps in other units.
pub fn in_microseconds(array: ArrayRef) -> ArrayRef {
    let DataType::Timestamp(unit, zone) = array.data_type() else { return array };
    let micros: arrow_array::TimestampMicrosecondArray = match unit {
        TimeUnit::Nanosecond => array.as_primitive::<TimestampNanosecondType>().unary(|nanos| nanos.div_euclid(1000)),
        TimeUnit::Millisecond => array.as_primitive::<TimestampMillisecondType>().unary(|ms| ms.saturating_mul(1000)),
        _ => return array,
    };
    Arc::new(micros.with_timezone_opt(zone.clone()))
}

/// For reading the arrays a value at a time.
pub fn view(arrays: &[ArrayRef]) -> Result<Rows> {
    let (mut fields, mut columns) = (Vec::new(), Vec::new());
    for (id, array) in (0..).zip(arrays) {
        let kind = kind_of(array.data_type()).ok_or_else(|| Error::internal("an array has no kind"))?;
        let by_id = HashMap::from([(FIELD_ID.to_owned(), format!("{id}"))]);
        fields.push(Field::new("", array.data_type().clone(), true).with_metadata(by_id));
        columns.push(Column { kind, ..Column::text(id, "") });
    }
    let batch = RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays.to_vec()).map_err(Error::internal)?;
    Rows::new(&batch, &columns, Stamp::default())
}
