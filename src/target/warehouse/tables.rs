//! Tracks the state of each live table: whether it has rows, its pending steps, and its open load.

use std::sync::Arc;

use super::{
    WarehouseTarget,
    commit::{FirstStep, is_rejected},
    commit_log::{LogRecord, PendingChange, checkpoint_moved},
    diverged,
    load::TableLoad,
    shared_layout::with_layout,
    table_schema::TableSchema,
    with_table_name,
};
use crate::{
    model::{Column, Error, Result, SchemaDiff, Table, TableName},
    target::reload_plan::ExistingRows,
};

impl WarehouseTarget {
    pub(super) async fn table_has_rows(&self, target: &TableName) -> Result<bool> {
        let count = format!("SELECT count(*) FROM {}", self.session.dialect.table(target));
        Ok(self.session.columns(target).await?.is_some() && self.session.query_number(&count).await? > 0)
    }

    /// Turns the error of a statement that loads a live table into `TargetDiverged` if, and only if, the catalog shows
    /// that the table or its staged rows are gone. Anything else, such as a lost grant, is no reason for a resync.
    pub(super) async fn explain(&self, table: &Table, error: Error) -> Error {
        if !is_rejected(&error) {
            return error;
        }
        match self.lost_table(table).await {
            Ok(Some(lost)) if lost == table.target => diverged(format!("{lost} in the target is missing")),
            Ok(Some(lost)) => diverged(format!("{} in the target has lost its staged rows in {lost}", table.target)),
            Ok(None) => with_table_name(table)(error),
            Err(error) => with_table_name(table)(error),
        }
    }

    async fn lost_table(&self, table: &Table) -> Result<Option<TableName>> {
        let Some(commit_log) = &self.commit_log else { return Ok(None) };
        let (name, dialect) = (table.checkpoint_name(), &self.session.dialect);
        let pending = commit_log.state.pending.get(&name);
        let statements: Vec<_> =
            pending.iter().flat_map(|pending| &pending.steps).flat_map(|step| &step.statements).collect();
        // A step that drops a table also creates it, so that table may be missing while the step is unfinished.
        let is_dropped_by_step = |name: &TableName| statements.contains(&&dialect.drop_table(name));
        for temp_table in pending.iter().flat_map(|pending| &pending.temp_tables) {
            let is_read = statements.iter().any(|statement| statement.contains(&dialect.table(temp_table)));
            if is_read && !is_dropped_by_step(temp_table) && !self.session.has_table(temp_table).await? {
                return self.session.confirm_missing(temp_table).await.map(|()| Some(temp_table.clone()));
            }
        }
        let was_loaded = commit_log.state.checkpoints.contains_key(&name) || pending.is_some();
        let is_lost =
            was_loaded && !is_dropped_by_step(&table.target) && self.session.is_dropped(&table.target).await?;
        Ok(is_lost.then(|| table.target.clone()))
    }

    /// Runs the table's pending steps. If there were any, this returns an error so that the loader rereads its
    /// checkpoints.
    pub(super) async fn finish_pending(&mut self, table: &Table) -> Result<()> {
        let name = table.checkpoint_name();
        // Another member's rebuild would overwrite any rows that were loaded before it is finished.
        let is_in_the_way = |pending: &PendingChange| {
            pending.name == name || pending.is_rebuild && pending.table.target == table.target
        };
        self.finish_pending_where(table, is_in_the_way).await
    }

    pub(super) async fn finish_pending_where(
        &mut self,
        table: &Table,
        is_wanted: impl Fn(&PendingChange) -> bool,
    ) -> Result<()> {
        let mut all = self.commit_log.iter().flat_map(|commit_log| commit_log.state.pending.values());
        let Some(name) = all.find(|pending| is_wanted(pending)).map(|pending| pending.name.clone()) else {
            return Ok(());
        };
        match self.run_pending_steps(&name, FirstStep::MayHaveStarted).await {
            Err(error) if is_rejected(&error) && self.cancel_unwanted_rebuild(&name, table).await? => {}
            outcome => outcome?,
        }
        Err(checkpoint_moved())
    }

    /// Cancels a pending rebuild if it has not touched the table yet, and its only purpose is a layout that the spec no
    /// longer asks for. Returns whether it was cancelled.
    async fn cancel_unwanted_rebuild(&mut self, name: &TableName, table: &Table) -> Result<bool> {
        let commit_log = self.commit_log()?;
        let state = &commit_log.state;
        let Some((pending, stored)) = state.pending.get(name).zip(state.checkpoints.get(name)) else {
            return Ok(false);
        };
        let is_unwanted = pending.is_rebuild
            && pending.steps[0].done_if_missing.is_none()
            && pending.table.layout != table.layout
            && pending.table == with_layout(stored.built(), &pending.table.layout);
        if is_unwanted {
            let replacements = pending.steps.iter().filter_map(|step| step.done_if_missing.clone());
            let unused: Vec<_> = replacements.chain(pending.temp_tables.iter().cloned()).collect();
            commit_log.write(vec![LogRecord::Set(name.clone(), Some(stored.clone()))], Vec::new()).await?;
            self.temp_tables.extend(unused);
        }
        Ok(is_unwanted)
    }

    pub(super) fn has_pending_steps(&self, table: &Table) -> bool {
        self.commit_log.as_ref().is_some_and(|log| log.state.pending.contains_key(&table.checkpoint_name()))
    }

    pub(super) async fn load_of(&mut self, table: &Table) -> Result<&mut TableLoad> {
        let name = table.checkpoint_name();
        if !self.loads.contains_key(&name) {
            TableSchema::new(&self.session.dialect, Arc::new(table.clone())).check_supported()?;
            self.finish_pending(table).await?;
            let stored = self.commit_log.as_ref().and_then(|commit_log| commit_log.state.checkpoints.get(&name));
            if stored.is_some_and(|stored| stored.built().generation != table.generation) {
                return Err(diverged(format!(
                    "The target table {} has the columns of an unfinished resync",
                    table.target
                )));
            }
            // The table has a layout that the spec no longer has, if the spec was reverted before a load had committed.
            // A `mergeInto` table is left as it is, because its members could change its layout back and forth.
            let built = stored.map(|stored| stored.built().clone());
            // A decimal was widened for a load that did not commit, and whose rows have been replaced since.
            if built.as_ref().is_some_and(|built| is_refitted(built, table)) {
                self.apply_column_changes(table, ExistingRows::Current).await?;
            } else if let Some(built) = built.filter(|built| built.layout != table.layout && !table.is_member()) {
                self.apply_column_changes(&with_layout(&built, &table.layout), ExistingRows::Current).await?;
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

fn is_refitted(built: &Table, table: &Table) -> bool {
    let scale = |column: &Column| column.fitted_decimal().map(|decimal| decimal.scale);
    table.columns.iter().any(|column| scale(column).is_some())
        && SchemaDiff::between(built, table).common().any(|pair| scale(pair.earlier) != scale(pair.later))
}
