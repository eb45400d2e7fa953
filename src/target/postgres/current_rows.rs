//! Reads back the rows of a table that correspond to the source's current rows. `verify` does not come here, because it
//! hashes rows in the server.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};

use super::{
    LoadContext, Postgres, TableDefinition,
    fields::{Field, fields, key_list, list, member_filter_sql},
};
use crate::{
    model::{
        ColumnKind, ColumnLimit, Result, Table, TypeMapping, Value,
        metadata::{DELETED, IS_CURRENT, OP, TRANSACTION_ORDER as ORDER},
    },
    postgres::{binary::output_text_sql, ident, literal},
    target::{
        ReadBack,
        layout::{Layout, Limits, TargetField},
        warehouse::{TextRow, print},
    },
};

/// PostgreSQL prints a value as the source does, so no value needs a conversion.
pub fn text_layout(table: &Table) -> Layout {
    Layout::new(table, Limits { native_kind: |_| ColumnKind::Text, ..Limits::PARQUET })
}

impl Postgres {
    pub(super) async fn read_current_rows(&self, table: &Arc<Table>, limits: &[ColumnLimit]) -> Result<ReadBack> {
        let relation = TableDefinition::read(&self.session, &table.target).await.load_context(table)?.relation;
        let rows = self.session.query_raw(&select(table, &relation, limits), [""; 0]).await.load_context(table)?;
        let layout = text_layout(table);
        let float_kind = |field: &TargetField| {
            [field.source_kind, field.target_kind]
                .into_iter()
                .find(|kind| matches!(kind, ColumnKind::Float32 | ColumnKind::Float64))
        };
        let floats: Vec<_> = layout.fields.iter().map(float_kind).collect();
        let texts = move |row: tokio_postgres::Row| {
            let text =
                |index| Ok(row.try_get::<_, Option<&str>>(index)?.map(|text| shortest_form(floats[index], text)));
            (0..row.len()).map(text).collect::<Result<TextRow, _>>()
        };
        let table = table.clone();
        // Each page is one row, because a row may be very large.
        let pages = rows.map(move |row| row.and_then(&texts).load_context(&table)).map_ok(|row| vec![row]);
        Ok(ReadBack { layout, pages: pages.boxed() })
    }
}

fn select(table: &Table, relation: &str, limits: &[ColumnLimit]) -> String {
    // The members of a `mergeInto` may share a column whose type is wider than this member's.
    let value = |field: &Field| match table.is_member() {
        true => output_text_sql(&format!("{}::{}", field.ident(), field.sql_type)),
        false => output_text_sql(&field.ident()),
    };
    let values = list(fields(table)[..table.columns.len()].iter().map(value));
    let within = |limit: &ColumnLimit| {
        let column = &table.columns[limit.index];
        (table.mapping_of(column) == TypeMapping::Native)
            .then(|| format!(" AND {} {} {}", ident(&column.target), limit.operator(), literal(&limit.value)))
    };
    let within: String = limits.iter().filter_map(within).collect();
    format!("SELECT {values}, {ORDER}::text FROM {}{within}", current_rows(table, relation))
}

/// Returns a FROM item with its WHERE clause.
fn current_rows(table: &Table, relation: &str) -> String {
    let own = format!("{relation} t WHERE {}", member_filter_sql(table));
    if table.has_soft_deletes() {
        return format!("{own} AND {DELETED} IS NOT TRUE");
    }
    if table.keeps_versions() {
        return format!("{own} AND {IS_CURRENT}");
    }
    if !table.is_append_only() {
        return own;
    }
    present_rows(table, relation, &member_filter_sql(table))
}

/// Returns a FROM item, with its WHERE clause, for the rows that an `AppendOnly` table shows as present. `condition`
/// chooses among the rows of `t`.
pub(super) fn present_rows(table: &Table, relation: &str, condition: &str) -> String {
    let last_truncate =
        format!("SELECT max({ORDER}) FROM {relation} t WHERE {} AND {OP} = 'truncate'", member_filter_sql(table));
    let history = format!("{relation} t WHERE {condition} AND coalesce({ORDER}, 0) > coalesce(({last_truncate}), -1)");
    let is_latest = if table.key.is_empty() {
        // Each delete cancels one identical row.
        let row = format!("ROW({})::text", list(table.columns.iter().map(|column| ident(&column.target))));
        format!(
            "row_number() OVER (PARTITION BY {row}, {DELETED}) > count(*) FILTER (WHERE {DELETED}) OVER (PARTITION BY {row})"
        )
    } else {
        format!("row_number() OVER (PARTITION BY {} ORDER BY {ORDER} DESC NULLS LAST) = 1", key_list(table))
    };
    format!(
        "(SELECT *, {is_latest} AS _tailrace_is_latest FROM {history}) t WHERE _tailrace_is_latest AND {DELETED} IS NOT TRUE"
    )
}

/// Servers before version 12 print a float with more digits than it needs.
fn shortest_form(float: Option<ColumnKind>, text: &str) -> String {
    let shortest = float.and_then(|kind| print(kind, Value::parse(kind, text.as_bytes(), &mut Vec::new()).ok()?));
    shortest.unwrap_or_else(|| text.into())
}
