//! A result into a table, by way of a temporary one. So a query may read the table that it fills.

use std::{collections::BTreeMap, pin::pin};

use bytes::Bytes;
use futures::SinkExt;

use super::{Postgres, Running};
use crate::{
    logic::{
        failed,
        spool::Spool,
        sql::{Source, TableWrite},
    },
    model::{ColumnKind, LoadingMode, Result},
    postgres::{ident, literal, qualified},
};

const RESULT: &str = "pg_temp._tailrace_result";
const LONGEST_NAME: usize = 63;
const COPY_BYTES: usize = 256 << 10;

impl Postgres {
    /// Within the step's transaction.
    pub(super) async fn load(&self, source: Source<'_>, into: &TableWrite<'_>) -> Result<u64> {
        let (name, table) = (&into.table, &qualified(&into.table));
        if name.schema.len().max(name.name.len()) > LONGEST_NAME {
            let cause = format!("PostgreSQL would cut the name {name} to {LONGEST_NAME} bytes");
            return Err(failed(cause, "Give the table a shorter name."));
        }
        let rows = match source {
            Source::Rows(spool) => self.copy(spool, table).await?,
            Source::Query(query) => {
                let create = format!("CREATE TEMP TABLE {RESULT} ON COMMIT DROP AS\n{query}");
                self.session.execute(&create, &[]).await.running()?
            }
        };
        let columns = self.columns(RESULT).await?;
        // Two steps may fill one table at the same time. Readers are not held up.
        self.run(&format!("SELECT pg_advisory_xact_lock(hashtext('tailrace logic'), hashtext({}))", literal(table)))
            .await?;
        let present: BTreeMap<_, _> = self.columns(table).await?.into_iter().collect();
        if into.mode == LoadingMode::Overwrite && !present.is_empty() {
            // After TRUNCATE, a reader with an older snapshot would see no rows at all.
            self.run(&format!("DELETE FROM {table}")).await?;
        }
        if columns.is_empty() {
            return Ok(0);
        }

        let names: Vec<_> = columns.iter().map(|(name, _)| name.as_str()).collect();
        let key = if into.mode == LoadingMode::UpsertMerge { into.resolve_key(&names)? } else { Vec::new() };
        if present.is_empty() {
            self.ensure_schema(&name.schema).await?;
            let unique = if key.is_empty() { String::new() } else { format!(", UNIQUE ({})", list(&key)) };
            self.run(&format!("CREATE TABLE {table} (LIKE {RESULT}{unique})")).await?;
        } else {
            for (column, kind) in columns.iter().filter(|(column, _)| !present.contains_key(column)) {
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
        if self.holds(&format!("EXISTS (SELECT FROM {RESULT} GROUP BY {} HAVING count(*) > 1)", list(key))).await? {
            return Err(into.repeated_key());
        }
        self.run(&format!("ANALYZE {RESULT}")).await?;
        let (table, columns) = (qualified(&into.table), list(names));
        let others = names.iter().filter(|name| !key.contains(name));
        let set = others.map(|name| format!("{0} = r.{0}", ident(name))).collect::<Vec<_>>().join(", ");
        // NULL matches NULL. No index or hash helps with that, so such rows get a pass of their own.
        let whole = key.iter().map(|name| format!("r.{} IS NOT NULL", ident(name))).collect::<Vec<_>>().join(" AND ");
        for (rows, operator) in [(whole.clone(), "="), (format!("NOT ({whole})"), "IS NOT DISTINCT FROM")] {
            if !self.holds(&format!("EXISTS (SELECT FROM {RESULT} r WHERE {rows})")).await? {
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

    /// Columns that the table has keep its types, since a script's text may well be meant for a date.
    async fn copy(&self, spool: &Spool, table: &str) -> Result<u64> {
        let present: BTreeMap<_, _> = self.columns(table).await?.into_iter().collect();
        let definitions = spool.fields.iter().map(|field| {
            let own = if field.numeric { "numeric" } else { type_name(field.kind) };
            format!("{} {}", ident(&field.name), present.get(&field.name).map_or(own, String::as_str))
        });
        let definitions = definitions.collect::<Vec<_>>().join(", ");
        self.run(&format!("CREATE TEMP TABLE {RESULT} ({definitions}) ON COMMIT DROP")).await?;
        let copy = format!("COPY {RESULT} FROM STDIN (FORMAT csv)");
        let mut sink = pin!(self.session.copy_in::<_, Bytes>(&copy).await.running()?);
        let mut lines = String::new();
        for row in spool.read()? {
            let quoted = |cell: Option<String>| cell.map(|text| format!("\"{}\"", text.replace('"', "\"\"")));
            lines += &row?.into_iter().map(|cell| quoted(cell).unwrap_or_default()).collect::<Vec<_>>().join(",");
            lines.push('\n');
            if lines.len() >= COPY_BYTES {
                sink.send(std::mem::take(&mut lines).into()).await.running()?;
            }
        }
        sink.send(lines.into()).await.running()?;
        sink.finish().await.running()
    }

    /// Names and types, in order. None if there is no such table.
    async fn columns(&self, table: &str) -> Result<Vec<(String, String)>> {
        let query = "SELECT attname::text, format_type(atttypid, atttypmod) FROM pg_attribute
                     WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped ORDER BY attnum";
        let rows = self.session.query(query, &[&table]).await.running()?;
        rows.iter().map(|row| Ok((row.try_get(0).running()?, row.try_get(1).running()?))).collect()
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
        ColumnKind::Json | ColumnKind::Jsonb => "jsonb",
        ColumnKind::Text | ColumnKind::Other => "text",
    }
}
