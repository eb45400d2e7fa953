//! `_tailrace.positions`: how far each table is loaded, changed in the same commit as its rows.
//!
//! Each member of a `mergeInto` has a row. One more, with the table's own name and no shape, says whose the table is.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;

use super::Postgres;
use crate::{
    model::{BatchId, ColumnId, Error, Position, Reason, Result, Table, TableName},
    postgres::{Side, SqlContext},
    target::{LoaderIdentity, TableCheckpoint, TableRole},
};

pub const SCHEMA: &str = "_tailrace";
const FORMAT: i32 = 1;
const WHAT: &str = "keep _tailrace.positions";

/// Whether a row is of a member of the table named `$2`.
const OF_A_MEMBER: &str = "left(table_name, length($2::text) + 1) = $2 || '/'";

const CREATE: &str = "
    SELECT pg_advisory_xact_lock(hashtext('tailrace'));
    CREATE TABLE IF NOT EXISTS _tailrace.positions (
        table_schema text,
        table_name   text,
        river        text,
        aside        boolean,
        format       integer NOT NULL,
        zone         text NOT NULL,
        generation   bigint NOT NULL,
        batch        bigint NOT NULL,
        lsn          bigint NOT NULL,
        shape        text NOT NULL,
        PRIMARY KEY (table_schema, table_name, river, aside)
    )";

#[derive(Serialize, Deserialize)]
struct Shape {
    table: Arc<Table>,
    ignored: Vec<ColumnId>,
}

impl Postgres {
    /// A frozen worker may be inside a transaction. Each connection holds an advisory lock made of its zone, its place
    /// and its epoch, by which a successor finds and ends it.
    pub(super) async fn end_predecessors(&self, claim: &LoaderIdentity) -> Result<()> {
        let (family, epoch) = lock_of(claim);
        let end = "
            SELECT pg_terminate_backend(pid) FROM pg_locks
            WHERE locktype = 'advisory' AND classid = $1::int4::oid AND objid <= $2::int4::oid AND objsubid = 2
              AND pid <> pg_backend_pid()";
        let what = "end an earlier worker's session";
        while self.session.execute(end, &[&family, &epoch]).await.context(Side::Target, what)? > 0 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    pub(super) async fn hold_claim(&self, claim: &LoaderIdentity) -> Result<()> {
        let (family, epoch) = lock_of(claim);
        let locked = self.session.execute("SELECT pg_advisory_lock_shared($1, $2)", &[&family, &epoch]).await;
        locked.map(drop).context(Side::Target, "mark the session")
    }

    pub(super) async fn ensure_records(&self) -> Result<()> {
        self.ensure_schema(SCHEMA).await?;
        let missing = self.session.query_one_scalar("SELECT to_regclass('_tailrace.positions') IS NULL", &[]).await;
        if missing.context(Side::Target, WHAT)? {
            self.session.batch_execute(CREATE).await.context(Side::Target, WHAT)?;
        }
        Ok(())
    }

    pub(super) async fn records(&self) -> Result<Vec<TableCheckpoint>> {
        let newest = "SELECT coalesce(max(format), 0) FROM _tailrace.positions WHERE river = $1";
        let format: i32 = self.session.query_one_scalar(newest, &[&self.river]).await.context(Side::Target, WHAT)?;
        if format > FORMAT {
            let cause = format!(
                "_tailrace.positions in the target has format {format}, and this Tailrace reads up to {FORMAT}"
            );
            return Err(Error::new(Reason::NewerFormat, cause, "Run the newer version of Tailrace that wrote it."));
        }
        let select = "SELECT aside, zone, batch, lsn, shape FROM _tailrace.positions WHERE river = $1 AND shape <> ''";
        let record = |row: &tokio_postgres::Row| {
            let columns = (|| {
                Ok::<_, tokio_postgres::Error>((
                    row.try_get(0)?,
                    row.try_get(1)?,
                    row.try_get(2)?,
                    row.try_get(3)?,
                    row.try_get(4)?,
                ))
            })();
            let (aside, zone, batch, lsn, shape): (bool, String, i64, i64, &str) =
                columns.context(Side::Target, WHAT)?;
            let Shape { table, ignored } = serde_json::from_str(shape).map_err(|error| {
                let cause = format!("A row of _tailrace.positions in the target cannot be read: {error}");
                Error::new(Reason::TargetConflict, cause, "Delete that row, and set target.onExistingTable to Replace.")
            })?;
            let place = if aside { TableRole::Staging } else { TableRole::Live };
            Ok(TableCheckpoint {
                role: place,
                zone,
                table,
                ignored,
                batch: batch as u64,
                position: Position(lsn as u64),
            })
        };
        self.session.query(select, &[&self.river]).await.context(Side::Target, WHAT)?.iter().map(record).collect()
    }

    pub(super) async fn swap_record(&self, old: Option<&TableCheckpoint>, new: Option<&TableCheckpoint>) -> Result<()> {
        let delete = "
            DELETE FROM _tailrace.positions
            WHERE (table_schema, table_name, river, aside, zone, generation, batch, lsn) = ($1, $2, $3, $4, $5, $6, $7, $8)";
        let insert = "
            INSERT INTO _tailrace.positions (table_schema, table_name, river, aside, zone, generation, batch, lsn, shape, format)
            VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) ON CONFLICT DO NOTHING";
        for (statement, record) in [(delete, old), (insert, new)] {
            let Some(TableCheckpoint { role: place, zone, table, ignored, batch, position: lsn }) = record else {
                continue;
            };
            let shape = serde_json::to_string(&Shape { table: table.clone(), ignored: ignored.clone() })
                .map_err(Error::internal)?;
            let name = table.checkpoint_name();
            let parameters: [(&(dyn tokio_postgres::types::ToSql + Sync), _); _] = [
                (&name.schema, Type::TEXT),
                (&name.name, Type::TEXT),
                (&self.river, Type::TEXT),
                (&(*place == TableRole::Staging), Type::BOOL),
                (zone, Type::TEXT),
                (&table.generation.0, Type::INT8),
                (&(*batch as i64), Type::INT8),
                (&(lsn.0 as i64), Type::INT8),
                (&shape, Type::TEXT),
                (&FORMAT, Type::INT4),
            ];
            expect_rows(self.session.execute_typed(statement, &parameters).await.context(Side::Target, WHAT)?, 1)?;
        }
        Ok(())
    }

    pub(super) async fn move_records(&self, records: &[&TableCheckpoint], batch: BatchId, lsn: Position) -> Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        let update = "
            UPDATE _tailrace.positions p SET batch = $1, lsn = $2
            FROM unnest($4, $5, $6, $7, $8, $9) was (table_schema, table_name, zone, generation, batch, lsn)
            WHERE (p.table_schema, p.table_name, p.river, p.aside, p.zone, p.generation, p.batch, p.lsn)
                = (was.table_schema, was.table_name, $3, false, was.zone, was.generation, was.batch, was.lsn)";
        let texts = |of: fn(&TableCheckpoint) -> &str| records.iter().map(|record| of(record)).collect::<Vec<_>>();
        let numbers = |of: fn(&TableCheckpoint) -> i64| records.iter().map(|record| of(record)).collect::<Vec<_>>();
        let names: Vec<_> = records.iter().map(|record| record.table.checkpoint_name().name).collect();
        let moved = self
            .session
            .execute_typed(
                update,
                &[
                    (&(batch as i64), Type::INT8),
                    (&(lsn.0 as i64), Type::INT8),
                    (&self.river, Type::TEXT),
                    (&texts(|record| &record.table.target.schema), Type::TEXT_ARRAY),
                    (&names, Type::TEXT_ARRAY),
                    (&texts(|record| &record.zone), Type::TEXT_ARRAY),
                    (&numbers(|record| record.table.generation.0), Type::INT8_ARRAY),
                    (&numbers(|record| record.batch as i64), Type::INT8_ARRAY),
                    (&numbers(|record| record.position.0 as i64), Type::INT8_ARRAY),
                ],
            )
            .await;
        expect_rows(moved.context(Side::Target, WHAT)?, records.len())
    }

    /// The id of the River that loaded the table.
    pub(super) async fn loader_of(&self, table: &TableName) -> Result<Option<String>> {
        let select =
            "SELECT river FROM _tailrace.positions WHERE (table_schema, table_name, aside) = ($1, $2, false) LIMIT 1";
        self.session.query_opt_scalar(select, &[&table.schema, &table.name]).await.context(Side::Target, WHAT)
    }

    /// Forgets other Rivers, and this one's records if the table is being merged into for the first time or no longer.
    /// Returns whether there were such records of ours, or the table is new to merging.
    pub(super) async fn take_over(&self, table: &Table) -> Result<bool> {
        let delete = format!(
            "
            DELETE FROM _tailrace.positions
            WHERE table_schema = $1 AND NOT aside AND (table_name = $2 OR {OF_A_MEMBER})
              AND (river <> $3 OR $4 = (table_name = $2 AND shape <> ''))
            RETURNING river = $3"
        );
        let mark =
            "INSERT INTO _tailrace.positions VALUES ($1, $2, $3, false, $4, '', 0, 0, 0, '') ON CONFLICT DO NOTHING";
        let (TableName { schema, name }, is_member) = (&table.target, table.is_member());
        let ours: Vec<bool> = self
            .session
            .query_scalar(&delete, &[schema, name, &self.river, &is_member])
            .await
            .context(Side::Target, WHAT)?;
        if !is_member {
            return Ok(ours.contains(&true));
        }
        Ok(self.session.execute(mark, &[schema, name, &self.river, &FORMAT]).await.context(Side::Target, WHAT)? > 0)
    }

    /// Those that are still aside too.
    pub(super) async fn other_members(&self, table: &Table) -> Result<Vec<Arc<Table>>> {
        let select = format!(
            "SELECT shape FROM _tailrace.positions WHERE table_schema = $1 AND {OF_A_MEMBER} AND river = $3 AND table_name <> $4"
        );
        let (TableName { schema, name }, own) = (&table.target, table.checkpoint_name().name);
        let shapes: Vec<String> =
            self.session.query_scalar(&select, &[schema, name, &self.river, &own]).await.context(Side::Target, WHAT)?;
        Ok(shapes
            .iter()
            .filter_map(|shape| serde_json::from_str(shape).ok())
            .map(|Shape { table, .. }| table)
            .collect())
    }

    /// Lets the members that come next in this transaction see a member's columns. The loader replaces the record.
    pub(super) async fn note_columns(&self, table: &Table) -> Result<()> {
        let update = "UPDATE _tailrace.positions SET shape = $4 WHERE (table_schema, table_name, river, aside) = ($1, $2, $3, false)";
        let shape = serde_json::to_string(&Shape { table: table.clone().into(), ignored: Vec::new() })
            .map_err(Error::internal)?;
        let TableName { schema, name } = table.checkpoint_name();
        self.session.execute(update, &[&schema, &name, &self.river, &shape]).await.map(drop).context(Side::Target, WHAT)
    }
}

fn lock_of(claim: &LoaderIdentity) -> (i32, i32) {
    let family = crc32fast::hash(format!("{} {:?}", claim.zone, claim.role).as_bytes());
    (family as i32 & i32::MAX, (claim.epoch % i32::MAX as u64) as i32)
}

fn expect_rows(changed: u64, expected: usize) -> Result<()> {
    if changed == expected as u64 {
        return Ok(());
    }
    Err(Error::new(
        Reason::PositionMoved,
        "A position in the target is not where this worker left it",
        "Tailrace reads the positions again. If this repeats, another River loads the same tables.",
    ))
}
