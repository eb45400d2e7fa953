//! Merges, stages and reloads many tables in a number of round trips that does not depend on how many they are.

use std::collections::BTreeMap;

use futures::FutureExt;
use tokio_postgres::types::Type;

use super::{
    Postgres, ddl,
    merge::TableWriter,
    pipeline::{Pipeline, interleave},
};
use crate::{
    model::{OnExistingTable, Result, Table},
    postgres::{Side, SqlContext, qualified},
    target::{SmallSnapshot, TableFailure, TableMerge, TableReload, TableRole},
};

/// A COPY is faster than an INSERT, but it takes three round trips in which nothing else can be sent. So only a table
/// with at least this many rows to write may use it,
const MIN_ROWS_TO_COPY: usize = 1000;
/// and at most this many tables of one merge.
const MAX_COPYING_TABLES: usize = 4;

/// For each of these names: whether the table exists, whether it has a foreign key in either direction, whether it takes
/// part in inheritance, and whether a view uses it.
const LINKED_TABLES: &str = "
    SELECT t.oid IS NOT NULL,
           EXISTS (SELECT FROM pg_constraint WHERE contype = 'f' AND t.oid IN (conrelid, confrelid)),
           EXISTS (SELECT FROM pg_inherits WHERE t.oid IN (inhrelid, inhparent)),
           EXISTS (SELECT FROM pg_depend WHERE (classid, refclassid, refobjid) = ('pg_rewrite'::regclass, 'pg_class'::regclass, t.oid))
    FROM unnest($1) WITH ORDINALITY u (name, number), LATERAL (SELECT to_regclass(name)::oid) t (oid) ORDER BY number";

impl Postgres {
    pub(super) async fn merge_tables(&self, merges: &[TableMerge<'_>]) -> Result<(), TableFailure> {
        let all_writes: usize = merges.iter().map(|merge| merge.changes.writes.len()).sum();
        let preparations = merges.iter().map(|merge| TableWriter::live(self, merge).boxed());
        let mut writers = interleave(preparations.enumerate().collect()).await?;
        for (writer, merge) in writers.iter_mut().zip(merges) {
            writer.may_copy = merge.changes.writes.len() >= MIN_ROWS_TO_COPY.max(all_writes / MAX_COPYING_TABLES);
        }

        let mut pipeline = Pipeline::new(&self.session);
        let mut updates = Vec::new();
        for (index, writer) in writers.iter().enumerate() {
            pipeline.select_table(index);
            self.apply_table_settings(&mut pipeline, writer).await?;
            updates.push(writer.merge(&mut pipeline).await?);
            self.restore_settings(&mut pipeline, writer.table).await?;
        }
        pipeline.flush().await?;

        // The rows to update nearly always exist, so this second round is seldom needed.
        for (index, (writer, mut updates)) in writers.iter().zip(updates).enumerate() {
            updates.retain(|update| pipeline.changed_rows(update.statement) < update.writes.len());
            if !updates.is_empty() {
                pipeline.select_table(index);
                self.apply_table_settings(&mut pipeline, writer).await?;
                writer.insert_missing(&mut pipeline, &updates).await?;
                self.restore_settings(&mut pipeline, writer.table).await?;
            }
        }
        pipeline.flush().await
    }

    async fn apply_table_settings<'a>(
        &self,
        pipeline: &mut Pipeline<'a>,
        writer: &TableWriter<'a>,
    ) -> Result<(), TableFailure> {
        let table = writer.table;
        if let Some(settings) = self.planner_settings(writer.finds_rows_by_index()) {
            pipeline.run(table, settings).await?;
        }
        if let Some(timeout) = self.special_lock_timeout(table) {
            pipeline.run(table, timeout).await?;
        }
        if has_expressions(table) {
            pipeline.run(table, "SET search_path TO DEFAULT".into()).await?;
        }
        Ok(())
    }

    async fn restore_settings<'a>(&self, pipeline: &mut Pipeline<'a>, table: &'a Table) -> Result<(), TableFailure> {
        if self.special_lock_timeout(table).is_some() {
            pipeline.run(table, super::failures::usual_lock_timeout()).await?;
        }
        if has_expressions(table) {
            pipeline.run(table, "SET search_path = pg_catalog".into()).await?;
        }
        Ok(())
    }

    pub(super) async fn stage_together(
        &self,
        snapshots: &[SmallSnapshot<'_>],
        policy: OnExistingTable,
    ) -> Result<(), TableFailure> {
        let tables = || snapshots.iter().map(|snapshot| snapshot.table).enumerate();
        let mut checks = Vec::new();
        for (index, table) in tables() {
            checks.push((index, async move { self.owner_of(table).await?.check_policy(table, policy) }.boxed()));
        }
        let first_in_schema: BTreeMap<_, _> =
            tables().rev().map(|(index, table)| (&table.target.schema, index)).collect();
        for (schema, index) in first_in_schema {
            checks.push((index, self.ensure_schema(schema).boxed()));
        }
        interleave(checks).await?;
        if tables().any(|(_, table)| has_expressions(table)) {
            let checks = tables().map(|(index, table)| (index, self.prepare_expressions(table).boxed())).collect();
            self.session.with_default_search_path(interleave(checks)).await?;
        }

        let mut pipeline = Pipeline::new(&self.session);
        for (index, &SmallSnapshot { table, files, metadata }) in snapshots.iter().enumerate() {
            let staging = self.table_name(TableRole::Staging, table);
            pipeline.select_table(index);
            pipeline.run(table, ddl::create_staging(&staging, table)).await?;
            for changes in files {
                let writer = TableWriter { may_copy: false, ..TableWriter::staging(self, table, changes) };
                self.apply_table_settings(&mut pipeline, &writer).await?;
                writer.insert(&mut pipeline, &changes.writes.iter().collect::<Vec<_>>()).await?;
                self.restore_settings(&mut pipeline, table).await?;
            }
            pipeline.run(table, ddl::finish_staging(&staging, table, metadata)).await?;
        }
        pipeline.flush().await
    }

    pub(super) async fn reload_tables(
        &self,
        reloads: &[TableReload<'_>],
        policy: OnExistingTable,
    ) -> Result<(), TableFailure> {
        let is_independent = self.find_independent(reloads).await.map_err(TableFailure::at(0))?;
        let (together, alone): (Vec<_>, Vec<_>) = (0..reloads.len()).partition(|&index| is_independent[index]);
        self.clear_definitions();
        let work = together.into_iter().map(|index| (index, self.reload_table(reloads[index], policy).boxed()));
        interleave(work.collect()).await?;
        for index in alone {
            // The table may be an inheritance child, and loading it changes the cached definition of its parent.
            self.clear_definitions();
            let reload = reloads[index];
            let reloaded = self.with_lock_timeout(reload.table, self.reload_table(reload, policy).boxed()).await;
            reloaded.map_err(TableFailure::at(index))?;
        }
        Ok(())
    }

    /// Returns whether each reload touches no other table and needs no session setting of its own.
    async fn find_independent(&self, reloads: &[TableReload<'_>]) -> Result<Vec<bool>> {
        let names: Vec<_> = reloads.iter().map(|reload| qualified(&reload.table.target)).collect();
        let rows = self.session.query_typed(LINKED_TABLES, &[(&names, Type::TEXT_ARRAY)]).await;
        let is_independent = |(row, reload): (&tokio_postgres::Row, &TableReload)| {
            let (exists, has_foreign_key, inherits): (bool, bool, bool) =
                (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
            let is_linked = inherits || has_foreign_key && !self.is_replica;
            let table = reload.table;
            let needs_settings = exists && has_expressions(table) || self.special_lock_timeout(table).is_some();
            let is_altered = reload.earlier.is_none_or(|earlier| {
                (&earlier.columns, &earlier.shaping, &earlier.loading, earlier.type_mapping)
                    != (&table.columns, &table.shaping, &table.loading, table.type_mapping)
            });
            let may_change_views = is_altered && row.try_get(3)?;
            Ok(!(is_linked || needs_settings || may_change_views || table.is_member()))
        };
        let found = rows.and_then(|rows| rows.iter().zip(reloads).map(is_independent).collect());
        found.context(Side::Target, "read the catalog")
    }
}

/// The expressions of calculated columns run under the role's own `search_path`.
fn has_expressions(table: &Table) -> bool {
    !table.shaping.calculated.is_empty()
}
