//! Changes a warehouse table's columns and layout. The steps go through the commit log, so that they are finished after
//! a crash.

use std::sync::Arc;

use super::{
    ColumnDef, WarehouseTarget,
    alter_plan::AlterPlan,
    commit::FirstStep,
    commit_log::{CommitStep, LogRecord, PendingChange, StoredCheckpoint},
    diverged,
    dml::Dml,
    partition_batches,
    table_schema::TableSchema,
};
use crate::{
    model::{Result, Table, TableName},
    target::reload_plan::ExistingRows,
};

/// Steps that change a table. Only those of a rebuild have staging tables, which hold a copy of the rows.
#[derive(Default)]
pub struct SchemaSteps {
    pub steps: Vec<CommitStep>,
    pub temp_tables: Vec<TableName>,
}

impl WarehouseTarget {
    /// Creates the table or changes its columns. This takes effect at once, because DDL cannot wait for the commit.
    pub(super) async fn apply_column_changes(&mut self, table: &Table, existing_rows: ExistingRows) -> Result<()> {
        let session = self.session.clone();
        let name = table.checkpoint_name();
        let dialect = &session.dialect;
        let new = TableSchema::new(dialect, Arc::new(table.clone()));
        new.check_supported()?;
        let stored = self.commit_log()?.state.checkpoints.get(&name);
        let old = stored.map(|stored| TableSchema::new(dialect, stored.built().clone()));

        let Some(actual) = session.stored_columns(&table.target).await? else {
            if existing_rows == ExistingRows::Current {
                session.confirm_missing(&table.target).await?;
                return Err(diverged(format!("{} is missing from the target", table.target)));
            }
            session.create(&table.target, &dialect.create(&new.dml())).await?;
            return self.run_schema_steps(&new.table, SchemaSteps::default()).await;
        };
        if table.is_member() {
            return self.alter_shared_table(&actual, old.as_ref(), &new, existing_rows).await;
        }
        let change = self.plan_steps(&actual, old.as_ref(), &new, existing_rows).await?;
        let is_same = |old: &TableSchema| {
            old.columns == new.columns && old.table.columns == table.columns && old.table.layout == table.layout
        };
        if change.steps.is_empty() && old.as_ref().is_none_or(is_same) {
            return Ok(());
        }
        self.run_schema_steps(&new.table, change).await
    }

    async fn plan_steps(
        &mut self,
        actual: &[ColumnDef],
        old: Option<&TableSchema>,
        new: &TableSchema,
        existing_rows: ExistingRows,
    ) -> Result<SchemaSteps> {
        let session = self.session.clone();
        let mut alter = AlterPlan::new(&session, actual, old, new, existing_rows)?;
        if !alter.is_needed() {
            return Ok(SchemaSteps::default());
        }
        if !alter.only_adds() {
            alter.note_layout_columns(&session.client.clone().layout_columns(&new.table.target).await?);
        }
        if !alter.is_in_place()? {
            return self.rebuild_steps(&new.dml(), &alter.rows()).await;
        }
        if let Some(validation_query) = alter.validation_query() {
            session.query_number(&validation_query).await?;
        }
        Ok(SchemaSteps { steps: alter.steps(), temp_tables: Vec::new() })
    }

    /// Copies `rows` to a staging table, and returns the steps that replace the table with a new one that holds them.
    pub(super) async fn rebuild_steps(&mut self, table: &Dml<'_>, rows: &str) -> Result<SchemaSteps> {
        let session = self.session.clone();
        let dialect = &session.dialect;
        let [copy, spare] = [(); 2].map(|()| session.temp_table_name(&self.staging_prefix));
        self.temp_tables.extend([copy.clone(), spare.clone()]);
        session.execute(&dialect.create_scratch_as(&copy, rows)).await?;
        let batches =
            partition_batches::split(&session, table, &format!("SELECT * FROM {}", dialect.table(&copy))).await?;
        Ok(SchemaSteps { steps: dialect.rebuild(table, &batches, &spare), temp_tables: vec![copy, spare] })
    }

    /// Runs the steps, and records that the table then has the columns and the layout of `built`.
    pub(super) async fn run_schema_steps(&mut self, built: &Arc<Table>, change: SchemaSteps) -> Result<()> {
        let name = built.checkpoint_name();
        let commit_log = self.commit_log()?;
        let stored = commit_log.state.checkpoints.get(&name).cloned();
        let next = stored.map(|stored| StoredCheckpoint { built: Some(built.clone()), ..stored });
        let SchemaSteps { steps, temp_tables } = change;
        if steps.is_empty() {
            return match next {
                Some(next) => commit_log.write(vec![LogRecord::Set(name, Some(next))], Vec::new()).await,
                None => Ok(()),
            };
        }
        let attempt = fastrand::u64(..);
        let is_rebuild = !temp_tables.is_empty();
        let pending =
            PendingChange { name: name.clone(), attempt, steps, temp_tables, table: built.clone(), next, is_rebuild };
        commit_log.write(vec![LogRecord::SetPending(pending.into())], Vec::new()).await?;
        self.run_pending_steps(&name, FirstStep::NotStarted).await
    }
}
