//! Reads the rows of a target table that correspond to the source's current rows, for `verify`.

use futures::{StreamExt, TryStreamExt};

use super::{
    Session, TextRow,
    cells::to_postgres_text,
    dialect::list,
    dml::IS_DELETE,
    sliced_read::SlicedRead,
    table_schema::{TableSchema, column_ref},
    version_queries::VersionQueries,
};
use crate::{
    model::{ColumnKind, ColumnLimit, Op, Result, Value},
    target::{ReadBack, layout::FieldSource},
};

pub async fn read_back(session: &Session, schema: TableSchema, limits: &[ColumnLimit]) -> Result<ReadBack> {
    let dialect = &session.dialect;
    let changes = latest_rows(session, &schema, schema.current_rows()).await?;
    let indexes: Vec<_> = (0..schema.table.columns.len()).chain(schema.field_index(FieldSource::Order)).collect();
    let kinds: Vec<_> = indexes.iter().map(|&index| schema.columns[index].kind).collect();
    let within: String = limits.iter().filter_map(|limit| limit_sql(&schema, limit)).collect();
    let select = |value: &dyn Fn(usize) -> String| {
        let values = indexes.iter().enumerate().map(|(number, &index)| format!("{} AS v{number}", value(index)));
        format!("SELECT {} FROM ({changes}) q WHERE {}{within}", list(values), schema.is_deleted(false))
    };
    let pages = match dialect.result_limits() {
        Some(limits) => {
            // Only text can be measured and read in pieces.
            let value = |index: usize| match schema.columns[index].kind {
                kind if kind.is_nested() => dialect.json_text(&column_ref(index), kind),
                _ => column_ref(index),
            };
            let kinds = kinds.iter().map(|&kind| if kind.is_nested() { ColumnKind::Text } else { kind }).collect();
            SlicedRead { session: session.clone(), limits, kinds }.pages(select(&value))
        }
        None => {
            session
                .query(&select(&|index| dialect.lossless(&column_ref(index), schema.columns[index].kind)))
                .await?
                .pages
        }
    };
    let read = move |page: Vec<TextRow>| {
        let text = |(cell, &kind): (Option<String>, &ColumnKind)| Some(to_postgres_text(kind, cell?));
        page.into_iter().map(|row| row.into_iter().zip(&kinds).map(text).collect()).collect()
    };
    Ok(ReadBack { pages: pages.map_ok(read).boxed(), layout: schema.layout })
}

/// Returns a further term for a condition on `q`. `None` if the warehouse cannot compare the column with that value.
fn limit_sql(schema: &TableSchema, limit: &ColumnLimit) -> Option<String> {
    let field = Some(&schema.layout.fields[limit.index]).filter(|field| !field.target_kind.is_text())?;
    let mut scratch = Vec::new();
    let value = Value::parse(field.source_kind, limit.value.as_bytes(), &mut scratch).ok()?;
    Some(format!(" AND {} {} {}", column_ref(limit.index), limit.operator(), schema.literal(field, value).ok()?))
}

/// Reduces some rows of an `AppendOnly` table to the last one of each key, which may be a delete, and those of an `Scd2`
/// table to the current versions. Any other table has only such rows.
pub async fn latest_rows(session: &Session, schema: &TableSchema, rows: String) -> Result<String> {
    if schema.table.keeps_versions() {
        return Ok(schema.filter(&rows, &VersionQueries(schema).is_current()));
    }
    let Some((op, order)) = schema.field_index(FieldSource::Op).zip(schema.field_index(FieldSource::Order)) else {
        return Ok(rows);
    };
    let (all_rows, truncate) = (schema.current_rows(), session.dialect.string(Op::Truncate.as_str()));
    let last =
        session.query_number(&format!("SELECT max(q.c{order}) FROM ({all_rows}) q WHERE q.c{op} = {truncate}")).await?;
    let rows = schema.filter(&rows, &format!("q.c{order} > {last}"));
    Ok(if schema.key.is_empty() { keyless_current_rows(schema, &rows) } else { schema.latest_per_key(&rows) })
}

/// Reduces the history of a keyless table to its current rows. Each delete cancels one identical row.
fn keyless_current_rows(schema: &TableSchema, changes: &str) -> String {
    let live = schema.dialect.literal(ColumnKind::Bool, Some("f"));
    let value =
        |index| if Some(index) == schema.field_index(FieldSource::Deleted) { live.clone() } else { column_ref(index) };
    let is_delete = format!("CASE WHEN {} THEN 1 ELSE q.{IS_DELETE} END", schema.is_deleted(true));
    schema.apply_keyless_deletes(&schema.select(
        value,
        &schema.int_literal(0),
        &is_delete,
        &format!("FROM ({changes}) q"),
    ))
}
