//! Tracks the state of each live table: whether it has rows, its pending steps, and its open load.

use std::sync::Arc;

use super::{Warehouse, diverged, form::Form, journal::moved, load::Load};
use crate::model::{Result, Table, TableName};

impl Warehouse {
    pub(super) async fn holds_rows(&self, target: &TableName) -> Result<bool> {
        let count = format!("SELECT count(*) FROM {}", self.session.dialect.table(target));
        Ok(self.session.columns(target).await?.is_some() && self.session.number(&count).await? > 0)
    }

    /// Finishes what is pending for the table. If that has moved it, the loader must read the positions again.
    pub(super) async fn catch_up(&mut self, table: &Table) -> Result<()> {
        let name = table.checkpoint_name();
        if self.journal.as_ref().is_none_or(|journal| !journal.state.pending.contains_key(&name)) {
            return Ok(());
        }
        self.finish(&name, true).await?;
        Err(moved())
    }

    pub(super) async fn load_of(&mut self, table: &Table) -> Result<&mut Load> {
        let name = table.checkpoint_name();
        if !self.loads.contains_key(&name) {
            self.catch_up(table).await?;
            let stored = self.journal.as_ref().and_then(|journal| journal.state.stored.get(&name));
            if stored.is_some_and(|stored| stored.built().generation != table.generation) {
                return Err(diverged(format!("{} in the target has the columns of a reload", table.target)));
            }
        }
        let load = self.new_load(table);
        Ok(self.loads.entry(name).or_insert(load))
    }

    pub(super) fn new_load(&self, table: &Table) -> Load {
        Load::new(&self.session, &self.prefix, Form::new(&self.session.dialect, Arc::new(table.clone())), self.now)
    }
}
