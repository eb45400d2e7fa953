//! Converts between JSON and nested Arrow arrays, for the few types that a Delta checkpoint uses.

use std::sync::Arc;

use arrow_array::{cast::AsArray, types::*, *};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::{ArrowError, DataType};
use serde_json::Value;

pub fn array(data_type: &DataType, values: &[&Value]) -> Result<ArrayRef, ArrowError> {
    let (each, nulls) = (values.iter(), Some(values.iter().map(|value| !value.is_null()).collect::<NullBuffer>()));
    Ok(match data_type {
        DataType::Boolean => Arc::new(each.map(|value| value.as_bool()).collect::<BooleanArray>()),
        DataType::Int32 => Arc::new(each.map(|value| i32::try_from(value.as_i64()?).ok()).collect::<Int32Array>()),
        DataType::Int64 => Arc::new(each.map(|value| value.as_i64()).collect::<Int64Array>()),
        DataType::Struct(fields) => {
            let child = |field: &Arc<arrow_schema::Field>| {
                array(field.data_type(), &values.iter().map(|value| &value[field.name()]).collect::<Vec<_>>())
            };
            Arc::new(StructArray::try_new(fields.clone(), fields.iter().map(child).collect::<Result<_, _>>()?, nulls)?)
        }
        DataType::List(element) => {
            let offsets = OffsetBuffer::from_lengths(each.clone().map(|value| value.as_array().map_or(0, Vec::len)));
            let items: Vec<_> = each.filter_map(|value| value.as_array()).flatten().collect();
            Arc::new(ListArray::try_new(element.clone(), offsets, array(element.data_type(), &items)?, nulls)?)
        }
        DataType::Map(pair, _) => {
            let offsets =
                OffsetBuffer::from_lengths(each.clone().map(|value| value.as_object().map_or(0, |map| map.len())));
            let pairs = each.filter_map(|value| value.as_object()).flatten();
            let pairs: Vec<_> = pairs.map(|(key, value)| serde_json::json!({"key": key, "value": value})).collect();
            let pairs = array(pair.data_type(), &pairs.iter().collect::<Vec<_>>())?;
            Arc::new(MapArray::try_new(pair.clone(), offsets, pairs.as_struct().clone(), nulls, false)?)
        }
        _ => Arc::new(each.map(|value| value.as_str()).collect::<StringArray>()),
    })
}

/// Returns one row as JSON. Struct fields that are NULL or have an unsupported type are left out.
pub fn value(array: &dyn Array, row: usize) -> Value {
    let all = |items: &dyn Array| (0..items.len()).map(|item| value(items, item)).collect::<Vec<_>>();
    match array.data_type() {
        _ if array.is_null(row) => Value::Null,
        DataType::Boolean => array.as_boolean().value(row).into(),
        DataType::Int32 => array.as_primitive::<Int32Type>().value(row).into(),
        DataType::Int64 => array.as_primitive::<Int64Type>().value(row).into(),
        DataType::Utf8 => array.as_string::<i32>().value(row).into(),
        DataType::List(_) => all(&array.as_list::<i32>().value(row)).into(),
        DataType::Map(..) => {
            let pairs = array.as_map().value(row);
            let keys = all(pairs.column(0)).into_iter().map(|key| key.as_str().unwrap_or_default().to_owned());
            keys.zip(all(pairs.column(1))).collect()
        }
        DataType::Struct(fields) => {
            let fields =
                fields.iter().zip(array.as_struct().columns()).filter(|(field, _)| !field.name().ends_with("_parsed"));
            fields
                .map(|(field, array)| (field.name().clone(), value(array, row)))
                .filter(|(_, value)| !value.is_null())
                .collect()
        }
        _ => Value::Null,
    }
}
