//! Finds and removes the tables of a check or a conformance run.

use super::{Postgres, ddl, staging_name};
use crate::{
    model::Result,
    postgres::{Side, SqlContext, ident, literal, qualified},
    target::Trial,
};

impl Postgres {
    pub(super) async fn rivers_with_checkpoints(&self) -> Result<Vec<String>> {
        self.take_table_lock().await?;
        if !self.has_checkpoint_table().await? {
            return Ok(Vec::new());
        }
        let rivers = self.session.query_scalar("SELECT DISTINCT river FROM _tailrace.positions", &[]).await;
        rivers.context(Side::Target, "read _tailrace.positions")
    }

    /// Removes everything in one transaction, so that the checkpoints remain for as long as any table does.
    pub(super) async fn drop_trial(&self, trial: &Trial) -> Result<()> {
        self.take_table_lock().await?;
        let mut statements = Vec::new();
        for table in &trial.tables {
            statements.push(format!("DROP TABLE IF EXISTS {}", qualified(table)));
            statements.push(ddl::drop_staging(&staging_name(&trial.river, table, &table.schema)));
        }
        statements.extend(trial.schema.iter().map(|schema| format!("DROP SCHEMA IF EXISTS {}", ident(schema))));
        if self.has_checkpoint_table().await? {
            statements.push(format!("DELETE FROM _tailrace.positions WHERE river = {}", literal(&trial.river)));
        }
        self.session.batch_execute(&statements.join("; ")).await.context(Side::Target, "drop a table")?;
        self.drop_checkpoint_table_if_unused().await;
        Ok(())
    }
}
