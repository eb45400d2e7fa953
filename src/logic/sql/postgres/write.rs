//! Writes a result to a PostgreSQL table. It goes through a temporary table, so a query may read the table that it
//! fills.

use std::{collections::BTreeMap, pin::pin};

use bytes::Bytes;
use futures::SinkExt;

use super::{PostgresEngine, StepErrorContext};
use crate::{
    logic::{
        spool::Spool,
        sql::{RowSource, TableWrite},
        step_failed,
    },
    model::{ColumnKind, LoadingMode, Result},
    postgres::{ident, literal, qualified},
};

const RESULT: &str = "pg_temp._tailrace_result";
const MAX_NAME_BYTES: usize = 63;
const COPY_BYTES: usize = 256 << 10;

impl PostgresEngine {
    /// Must run in the step's transaction. Returns the number of rows in the result.
    pub(super) async fn load(&self, source: RowSource<'_>, into: &TableWrite<'_>) -> Result<u64> {
        let name = &into.table;
        let table = &qualified(name);
        if name.schema.len().max(name.name.len()) > MAX_NAME_BYTES {
            let cause = format!("PostgreSQL would truncate the name {name} to {MAX_NAME_BYTES} bytes");
            return Err(step_failed(cause, "Give the table a shorter name."));
        }
        let rows = match source {
            RowSource::Rows(spool) => self.copy(spool, table).await?,
            RowSource::Query(query) => {
                let create = format!("CREATE TEMP TABLE {RESULT} ON COMMIT DROP AS\n{query}");
                self.session.execute(&create, &[]).await.or_step_error()?
            }
        };
        let columns = self.columns(RESULT).await?;
        // Two steps may write to the same table at once. An advisory lock serializes them without blocking readers.
        self.run(&format!("SELECT pg_advisory_xact_lock(hashtext('tailrace logic'), hashtext({}))", literal(table)))
            .await?;
        let existing: BTreeMap<_, _> = self.columns(table).await?.into_iter().collect();
        if into.mode == LoadingMode::Overwrite && !existing.is_empty() {
            // TRUNCATE would make a reader with an older snapshot see an empty table.
            self.run(&format!("DELETE FROM {table}")).await?;
        }
        if columns.is_empty() {
            return Ok(0);
        }

        let names: Vec<_> = columns.iter().map(|(name, _)| name.as_str()).collect();
        let key = if into.mode == LoadingMode::UpsertMerge { into.resolve_key(&names)? } else { Vec::new() };
        if existing.is_empty() {
            self.ensure_schema(&name.schema).await?;
            let unique = if key.is_empty() { String::new() } else { format!(", UNIQUE ({})", list(&key)) };
            self.run(&format!("CREATE TABLE {table} (LIKE {RESULT}{unique})")).await?;
        } else {
            for (column, kind) in columns.iter().filter(|(column, _)| !existing.contains_key(column)) {
                self.run(&format!("ALTER TABLE {table} ADD {} {kind}", ident(column))).await?;
            }
        }
        if key.is_empty() {
            self.run(&format!("INSERT INTO {table} ({0}) SELECT {0} FROM {RESULT}", list(&names))).await?;
        } else {
            self.upsert(into, &names, &key).await?;
        }
        Ok(rows)
    }

    async fn upsert(&self, into: &TableWrite<'_>, names: &[&str], key: &[&str]) -> Result<()> {
        if self.is_true(&format!("EXISTS (SELECT FROM {RESULT} GROUP BY {} HAVING count(*) > 1)", list(key))).await? {
            return Err(into.duplicate_key_error());
        }
        self.run(&format!("ANALYZE {RESULT}")).await?;
        let (table, columns) = (qualified(&into.table), list(names));
        let others = names.iter().filter(|name| !key.contains(name));
        let set = others.map(|name| format!("{0} = r.{0}", ident(name))).collect::<Vec<_>>().join(", ");
        // NULL must match NULL. That comparison cannot use an index or a hash join, so those rows get a separate pass.
        let key_not_null =
            key.iter().map(|name| format!("r.{} IS NOT NULL", ident(name))).collect::<Vec<_>>().join(" AND ");
        for (rows, operator) in [(key_not_null.clone(), "="), (format!("NOT ({key_not_null})"), "IS NOT DISTINCT FROM")]
        {
            if !self.is_true(&format!("EXISTS (SELECT FROM {RESULT} r WHERE {rows})")).await? {
                continue;
            }
            let same = key.iter().map(|name| format!("t.{0} {operator} r.{0}", ident(name)));
            let same = same.collect::<Vec<_>>().join(" AND ");
            if !set.is_empty() {
                self.run(&format!("UPDATE {table} t SET {set} FROM {RESULT} r WHERE {rows} AND {same}")).await?;
            }
            let new = format!("{rows} AND NOT EXISTS (SELECT FROM {table} t WHERE {same})");
            self.run(&format!("INSERT INTO {table} ({columns}) SELECT {columns} FROM {RESULT} r WHERE {new}")).await?;
        }
        Ok(())
    }

    /// Copies the rows into the temporary table. A column that the destination already has gets the destination's type,
    /// because a script may return text for a column such as a date.
    async fn copy(&self, spool: &Spool, table: &str) -> Result<u64> {
        let existing: BTreeMap<_, _> = self.columns(table).await?.into_iter().collect();
        let definitions = spool.fields.iter().map(|field| {
            let own = if field.numeric { "numeric" } else { type_name(field.kind) };
            format!("{} {}", ident(&field.name), existing.get(&field.name).map_or(own, String::as_str))
        });
        let definitions = definitions.collect::<Vec<_>>().join(", ");
        self.run(&format!("CREATE TEMP TABLE {RESULT} ({definitions}) ON COMMIT DROP")).await?;
        let copy = format!("COPY {RESULT} FROM STDIN (FORMAT csv)");
        let mut sink = pin!(self.session.copy_in::<_, Bytes>(&copy).await.or_step_error()?);
        let mut lines = String::new();
        for row in spool.read()? {
            let quoted = |cell: Option<String>| cell.map(|text| format!("\"{}\"", text.replace('"', "\"\"")));
            lines += &row?.into_iter().map(|cell| quoted(cell).unwrap_or_default()).collect::<Vec<_>>().join(",");
            lines.push('\n');
            if lines.len() >= COPY_BYTES {
                sink.send(std::mem::take(&mut lines).into()).await.or_step_error()?;
            }
        }
        sink.send(lines.into()).await.or_step_error()?;
        sink.finish().await.or_step_error()
    }

    /// Returns the name and type of each column in order, or an empty list if the table does not exist.
    async fn columns(&self, table: &str) -> Result<Vec<(String, String)>> {
        let query = "SELECT attname::text, format_type(atttypid, atttypmod) FROM pg_attribute
                     WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped ORDER BY attnum";
        let rows = self.session.query(query, &[&table]).await.or_step_error()?;
        rows.iter().map(|row| Ok((row.try_get(0).or_step_error()?, row.try_get(1).or_step_error()?))).collect()
    }
}

fn list(names: &[&str]) -> String {
    names.iter().map(|name| ident(name)).collect::<Vec<_>>().join(", ")
}

pub fn type_name(kind: ColumnKind) -> &'static str {
    match kind {
        ColumnKind::Bool => "boolean",
        ColumnKind::Int16 | ColumnKind::Int32 | ColumnKind::Int64 => "bigint",
        ColumnKind::Float32 | ColumnKind::Float64 => "double precision",
        ColumnKind::Decimal { .. } => "numeric",
        ColumnKind::Date => "date",
        ColumnKind::Time => "time",
        ColumnKind::Timestamp => "timestamp",
        ColumnKind::TimestampTz => "timestamptz",
        ColumnKind::Uuid => "uuid",
        ColumnKind::Bytes => "bytea",
        ColumnKind::Json | ColumnKind::Jsonb | ColumnKind::NativeJson => "jsonb",
        ColumnKind::Text | ColumnKind::Other | ColumnKind::List(_) => "text",
    }
}
