//! Changes a warehouse table's columns. The steps go through the commit log, so that they are finished after a crash.

use std::sync::Arc;

use super::{
    WarehouseTarget,
    alter_plan::AlterPlan,
    commit::FirstStep,
    commit_log::{CommitStep, LogRecord, PendingChange, StoredCheckpoint},
    diverged,
    table_schema::TableSchema,
};
use crate::{
    model::{Result, Table},
    target::reload_plan::ExistingRows,
};

impl WarehouseTarget {
    /// Creates the table or changes its columns. This takes effect at once, because DDL cannot wait for the commit.
    pub(super) async fn apply_column_changes(&mut self, table: &Table, existing_rows: ExistingRows) -> Result<()> {
        let session = self.session.clone();
        let name = table.checkpoint_name();
        let dialect = &session.dialect;
        let new = TableSchema::new(&session.dialect, Arc::new(table.clone()));
        let stored = self.commit_log()?.state.checkpoints.get(&name).cloned();
        let old = stored.as_ref().map(|stored| TableSchema::new(dialect, stored.built().clone()));
        let next = stored.map(|stored| StoredCheckpoint { built: Some(new.table.clone()), ..stored });
        let actual = session.columns(&table.target).await?;
        let mut temp_tables = Vec::new();

        let steps = match &actual {
            None if existing_rows == ExistingRows::Current => {
                return Err(diverged(format!("{} is missing from the target", table.target)));
            }
            None => {
                session.create(&table.target, &dialect.create(&new.dml())).await?;
                Vec::new()
            }
            Some(actual) if table.is_member() => self.member_steps(actual, old.as_ref(), &new, existing_rows).await?,
            Some(actual) => match AlterPlan::new(&session, actual, old.as_ref(), &new, existing_rows)? {
                alter if !alter.is_needed() => Vec::new(),
                alter if alter.is_in_place()? => {
                    if let Some(validation_query) = alter.validation_query() {
                        session.query_number(&validation_query).await?;
                    }
                    alter.steps()
                }
                alter => {
                    let copy = session.temp_table_name(&self.staging_prefix);
                    let temp_table = session.temp_table_name(&self.staging_prefix);
                    temp_tables = vec![copy.clone(), temp_table.clone()];
                    self.temp_tables.extend(temp_tables.clone());
                    session.execute(&dialect.create_as(&copy, &alter.rows())).await?;
                    let rows = format!("SELECT * FROM {}", dialect.table(&copy));
                    vec![CommitStep::dml(dialect.rebuild(&new.dml(), &rows, &temp_table))]
                }
            },
        };
        if !steps.is_empty() {
            let pending = PendingChange {
                name: name.clone(),
                attempt: fastrand::u64(..),
                steps,
                temp_tables,
                table: new.table,
                next,
            };
            self.commit_log()?.write(vec![LogRecord::SetPending(pending.into())], Vec::new()).await?;
            self.run_pending_steps(&name, FirstStep::NotStarted).await?;
        } else if old
            .is_some_and(|old| actual.is_none() || old.columns != new.columns || old.table.columns != table.columns)
        {
            self.commit_log()?.write(vec![LogRecord::Set(name, next)], Vec::new()).await?;
        }
        Ok(())
    }
}
