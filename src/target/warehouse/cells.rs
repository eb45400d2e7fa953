//! Converts the types and values that warehouses print, and reads values from Arrow arrays.

use arrow_array::{ArrayRef, cast::AsArray, types::*};
use arrow_schema::DataType;

use super::{ColumnDef, nested::list_from_json};
use crate::{
    model::{ColumnKind, Value},
    target::layout::comparable_json,
};

/// The kind of an SQL type. A name whose meaning differs between vendors gets its standard meaning.
pub fn kind_of(sql_type: &str) -> ColumnKind {
    let lower = sql_type.trim().to_lowercase();
    if let Some(element) = element_type(&lower) {
        return ColumnKind::list_of(kind_of(element));
    }
    let (name, rest) = lower.split_once('(').unwrap_or((&lower, ""));
    let mut numbers = rest.split([',', ')']).map_while(|number| number.trim().parse::<u8>().ok());
    match name.trim() {
        "bool" | "boolean" | "bit" => ColumnKind::Bool,
        "tinyint" | "smallint" | "int2" | "short" | "byte" => ColumnKind::Int16,
        "int" | "integer" | "int4" => ColumnKind::Int32,
        "bigint" | "int8" | "int64" | "long" => ColumnKind::Int64,
        "real" | "float4" => ColumnKind::Float32,
        "float" | "float8" | "float64" | "double" | "double precision" => ColumnKind::Float64,
        "decimal" | "numeric" | "number" => match (numbers.next().unwrap_or(38), numbers.next().unwrap_or(0)) {
            (precision @ 1..=38, scale) if scale <= precision => ColumnKind::Decimal { precision, scale },
            _ => ColumnKind::Other,
        },
        "date" => ColumnKind::Date,
        "time" => ColumnKind::Time,
        "timestamp" if rest.contains("with time zone") => ColumnKind::TimestampTz,
        "timestamp" | "timestamp_ntz" | "timestampntz" | "datetime" | "datetime2" => ColumnKind::Timestamp,
        "timestamptz" | "timestamp_tz" | "timestamp_ltz" | "timestamp with time zone" => ColumnKind::TimestampTz,
        "binary" | "varbinary" | "varbyte" | "bytes" | "bytea" => ColumnKind::Bytes,
        "text" | "string" | "varchar" | "char" | "bpchar" | "nvarchar" => ColumnKind::Text,
        "json" | "variant" | "super" => ColumnKind::NativeJson,
        _ => ColumnKind::Other,
    }
}

/// Returns the `T` of `ARRAY<T>` or `Array(T)`, and nothing for a bare `ARRAY`. `None` for any other type.
pub fn element_type(sql_type: &str) -> Option<&str> {
    let rest = sql_type.split_at_checked(5).filter(|(word, _)| word.eq_ignore_ascii_case("array"))?.1;
    Some(rest.get(1..rest.len().saturating_sub(1)).unwrap_or_default().trim_end_matches(" null"))
}

/// A query of the user's gets lists and JSON as the text that the warehouse prints.
pub fn without_nested_kinds(mut columns: Vec<ColumnDef>) -> Vec<ColumnDef> {
    columns.iter_mut().filter(|column| column.kind.is_nested()).for_each(|column| column.kind = ColumnKind::Other);
    columns
}

/// Converts a value that a warehouse printed to PostgreSQL's text form. Text that is not a valid `kind` is unchanged.
pub fn to_postgres_text(kind: ColumnKind, text: String) -> String {
    let readable = match kind {
        _ if kind.is_text() => return text,
        ColumnKind::List(element) => return list_from_json(element.kind(), &text).unwrap_or(text),
        ColumnKind::NativeJson => return comparable_json(&text),
        ColumnKind::Bool => if ["t", "true", "1"].contains(&&*text.to_lowercase()) { "t" } else { "f" }.to_owned(),
        ColumnKind::Bytes => format!("\\x{}", text.trim_start_matches("\\x").replace(' ', "")),
        ColumnKind::Decimal { .. } => without_zeros(&text).to_owned(),
        ColumnKind::Time | ColumnKind::Timestamp | ColumnKind::TimestampTz => {
            let plain = ["Z", " UTC", "+00:00", "+00"].iter().fold(&*text, |text, zone| text.trim_end_matches(zone));
            without_zeros(plain).replace('T', " ")
        }
        _ => text.clone(),
    };
    Value::parse(kind, readable.as_bytes(), &mut Vec::new()).ok().and_then(|value| print(kind, value)).unwrap_or(text)
}

fn without_zeros(number: &str) -> &str {
    if number.contains('.') { number.trim_end_matches('0').trim_end_matches('.') } else { number }
}

/// The value in PostgreSQL's text form, or `None` for NULL.
pub fn print(kind: ColumnKind, value: Value) -> Option<String> {
    let mut text = String::new();
    value.print(kind, &mut text);
    (value != Value::Null).then_some(text)
}

/// Reads one value from an array that [`crate::model::CellsBuilder`] built.
pub fn cell(array: &ArrayRef, row: usize) -> Value<'_> {
    match array.data_type() {
        _ if array.is_null(row) => Value::Null,
        DataType::Boolean => Value::Bool(array.as_boolean().value(row)),
        DataType::Int16 => Value::Int16(array.as_primitive::<Int16Type>().value(row)),
        DataType::Int32 => Value::Int32(array.as_primitive::<Int32Type>().value(row)),
        DataType::Int64 => Value::Int64(array.as_primitive::<Int64Type>().value(row)),
        DataType::Float32 => Value::Float32(array.as_primitive::<Float32Type>().value(row)),
        DataType::Float64 => Value::Float64(array.as_primitive::<Float64Type>().value(row)),
        DataType::Decimal128(..) => Value::Decimal(array.as_primitive::<Decimal128Type>().value(row)),
        DataType::Date32 => Value::Int32(array.as_primitive::<Date32Type>().value(row)),
        DataType::Time64(_) => Value::Int64(array.as_primitive::<Time64MicrosecondType>().value(row)),
        DataType::Timestamp(..) => Value::Int64(array.as_primitive::<TimestampMicrosecondType>().value(row)),
        DataType::Binary => Value::Bytes(array.as_binary::<i32>().value(row)),
        DataType::FixedSizeBinary(_) => Value::Bytes(array.as_fixed_size_binary().value(row)),
        _ => Value::Text(array.as_string::<i32>().value(row)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_what_warehouses_print() {
        for (sql_type, printed, wanted) in [
            ("BOOLEAN", "TRUE", "t"),
            ("decimal(5, 2)", "1.500000000", "1.50"),
            ("NUMBER(38,0)", "100", "100"),
            ("double", "-inf", "-Infinity"),
            ("real", "1.0E-5", "1e-05"),
            ("DATETIME", "2024-02-29T10:00:00", "2024-02-29 10:00:00"),
            ("timestamp(6) with time zone", "2024-02-29 10:00:00.000000 UTC", "2024-02-29 10:00:00+00"),
            ("timestamptz", "2024-02-29T10:00:00.120Z", "2024-02-29 10:00:00.12+00"),
            ("varbinary", "00 FF", "\\x00ff"),
            ("varchar(3)", "1.0", "1.0"),
            ("date", "soon", "soon"),
        ] {
            assert_eq!(to_postgres_text(kind_of(sql_type), printed.into()), wanted);
        }
    }
}
