//! What lists and native JSON need in every warehouse. No I/O.
//!
//! A list is uploaded as a Parquet list, and JSON as text that the warehouse parses. Both are read back as JSON text.

use super::{Dialect, cells::to_postgres_text, table_schema::TableSchema};
use crate::{
    model::{ChangeSet, ColumnKind, Error, Reason, Result, Value, array_text},
    target::layout::ChangeRow,
};

/// Extends [`Dialect::stored_kind`] to the elements of a list.
pub fn stored_kind(dialect: &dyn Dialect, kind: ColumnKind) -> ColumnKind {
    dialect.stored_kind(match kind.element() {
        // Warehouses do not agree on how bytes are written in JSON.
        Some(ColumnKind::Bytes) => ColumnKind::list_of(ColumnKind::Text),
        Some(element) => ColumnKind::list_of(dialect.stored_kind(element)),
        None => kind,
    })
}

/// Extends [`Dialect::staged_kind`] to lists and JSON.
pub fn staged_kind(dialect: &dyn Dialect, kind: ColumnKind) -> ColumnKind {
    match kind {
        ColumnKind::List(element) => ColumnKind::list_of(dialect.staged_kind(element.kind())),
        ColumnKind::NativeJson => ColumnKind::Text,
        _ => dialect.staged_kind(kind),
    }
}

/// Fails if the warehouse would turn a NULL in the column at `index` into an empty list. The loader finds those in the
/// File Zone's rows, but a repair brings rows straight from the source.
pub fn check_null_lists(schema: &TableSchema, index: usize, changes: &ChangeSet, rows: &[ChangeRow]) -> Result<()> {
    let field = &schema.layout.fields[index];
    let is_null = |row: &ChangeRow| row.op.has_new_values() && field.source.value(changes, *row, 0) == Value::Null;
    let is_at_risk = field.target_kind.element().is_some() && !schema.dialect.has_null_lists();
    if !is_at_risk || schema.table.columns[index].is_dropped() || !rows.iter().any(is_null) {
        return Ok(());
    }
    let cause = format!(
        "The column {} of {} has a NULL array, which {} would store as an empty one",
        field.name, schema.table.name, schema.layout.limits.name
    );
    Err(Error::new(Reason::InvalidValue, cause, "Give the column `type: text` under the table's columns."))
}

/// An expression that converts a stored value to another kind.
pub fn convert(dialect: &dyn Dialect, value: &str, from: ColumnKind, to: ColumnKind) -> String {
    match to {
        _ if from == to => dialect.cast(value, to),
        ColumnKind::NativeJson => dialect.parse(&convert(dialect, value, from, ColumnKind::Text), to),
        _ if from.is_nested() && !to.is_nested() => dialect.cast(&dialect.json_text(value, from), to),
        _ => dialect.cast(value, to),
    }
}

/// Converts a list that a warehouse printed as JSON to PostgreSQL's text form. `None` if it is not such a list.
///
/// This is not quite JSON everywhere: Snowflake writes `undefined` for NULL, and `NaN` without quotes.
pub fn list_from_json(element: ColumnKind, json: &str) -> Option<String> {
    let mut rest = json.trim().strip_prefix('[')?.strip_suffix(']')?.trim();
    let mut elements = Vec::new();
    while !rest.is_empty() {
        let (text, end) = if rest.starts_with('"') {
            let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
            (Some(strings.next()?.ok()?), strings.byte_offset())
        } else {
            let end = rest.find(',').unwrap_or(rest.len());
            (Some(rest[..end].trim()).filter(|word| !["null", "undefined"].contains(word)).map(String::from), end)
        };
        elements.push(text.map(|text| to_postgres_text(element, text)));
        rest = rest[end..].trim_start().trim_start_matches(',').trim_start();
    }
    Some(array_text::print(elements))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_lists_that_warehouses_print() {
        for (element, json, expected) in [
            (ColumnKind::Text, r#"[ "a, \"b\"", null, "null", "" ]"#, r#"{"a, \"b\"",NULL,"null",""}"#),
            (ColumnKind::Float64, "[\n  1.0e+00,\n  undefined,\n  NaN\n]", "{1,NULL,NaN}"),
            (ColumnKind::Decimal { precision: 5, scale: 2 }, r#"["1.500",2]"#, "{1.50,2.00}"),
            (ColumnKind::Bool, "[]", "{}"),
        ] {
            assert_eq!(list_from_json(element, json).unwrap(), expected);
        }
    }
}
