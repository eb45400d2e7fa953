//! Tracks the state of each live table: whether it has rows, its pending steps, and its open load.

use std::sync::Arc;

use super::{
    WarehouseTarget, commit::FirstStep, commit_log::checkpoint_moved, diverged, load::TableLoad,
    table_schema::TableSchema,
};
use crate::model::{Result, Table, TableName};

impl WarehouseTarget {
    pub(super) async fn table_has_rows(&self, target: &TableName) -> Result<bool> {
        let count = format!("SELECT count(*) FROM {}", self.session.dialect.table(target));
        Ok(self.session.columns(target).await?.is_some() && self.session.query_number(&count).await? > 0)
    }

    /// Runs the table's pending steps. If there were any, this returns an error so that the loader rereads its
    /// checkpoints.
    pub(super) async fn finish_pending(&mut self, table: &Table) -> Result<()> {
        let name = table.checkpoint_name();
        if self.commit_log.as_ref().is_none_or(|commit_log| !commit_log.state.pending.contains_key(&name)) {
            return Ok(());
        }
        self.run_pending_steps(&name, FirstStep::MayHaveStarted).await?;
        Err(checkpoint_moved())
    }

    pub(super) async fn load_of(&mut self, table: &Table) -> Result<&mut TableLoad> {
        let name = table.checkpoint_name();
        if !self.loads.contains_key(&name) {
            self.finish_pending(table).await?;
            let stored = self.commit_log.as_ref().and_then(|commit_log| commit_log.state.checkpoints.get(&name));
            if stored.is_some_and(|stored| stored.built().generation != table.generation) {
                return Err(diverged(format!(
                    "The target table {} has the columns of an unfinished resync",
                    table.target
                )));
            }
        }
        let load = self.new_load(table);
        Ok(self.loads.entry(name).or_insert(load))
    }

    pub(super) fn new_load(&self, table: &Table) -> TableLoad {
        TableLoad::new(
            &self.session,
            &self.staging_prefix,
            TableSchema::new(&self.session.dialect, Arc::new(table.clone())),
            self.loaded_at,
        )
    }
}
