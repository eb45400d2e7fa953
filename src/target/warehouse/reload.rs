//! Executes a [`ReloadPlan`] in a warehouse. The columns change at once, and the rows change with the commit.

use std::sync::Arc;

use super::{
    WarehouseTarget,
    commit_log::{CommitLog, LogRecord, PendingChange, SnapshotSegment, StoredCheckpoint, checkpoint_moved},
    diverged,
    table_schema::TableSchema,
};
use crate::{
    model::{ChangeMetadata, OnExistingTable, Result, Table, TableName, metadata},
    target::{
        TableRole,
        reload_plan::{ExistingRows, ExistingTable, Owner, ReloadPlan, Strategy, may_adopt_on_joining},
    },
};

impl WarehouseTarget {
    /// A table that is in this River's commit log belongs to this River, even if someone has dropped it.
    pub(super) async fn owner_of(&mut self, table: &Table) -> Result<Owner> {
        let target = &table.target;
        if self.is_in_commit_log(target).await? {
            return Ok(Owner::ThisRiver);
        }
        if !self.table_has_rows(target).await? {
            return Ok(Owner::Nobody);
        }
        // The rows may be those of a member whose reload has committed since the first query.
        Ok(if self.is_in_commit_log(target).await? { Owner::ThisRiver } else { Owner::Unknown })
    }

    async fn is_in_commit_log(&mut self, target: &TableName) -> Result<bool> {
        Ok(match self.role {
            TableRole::Live => self.commit_log()?.state.has_target(target),
            TableRole::Staging => {
                CommitLog::read_state(&self.session, &self.commit_log_name(TableRole::Live)).await?.has_target(target)
            }
        })
    }

    pub(super) async fn reload_table(
        &mut self,
        table: &Table,
        policy: OnExistingTable,
        change_metadata: ChangeMetadata,
    ) -> Result<()> {
        let name = table.checkpoint_name();
        let segments = self.snapshot_segments(table, change_metadata).await?;
        self.abandon_older_steps(table).await?;
        self.finish_pending(table).await?;
        for segment in &segments {
            if !self.session.has_table(&segment.name).await? {
                self.session.confirm_missing(&segment.name).await?;
                return Err(diverged(format!("{} in the target has lost its staged snapshot", table.target)));
            }
        }

        let earlier = self.commit_log()?.state.checkpoints.get(&name).map(|stored| stored.table.clone());
        let existing = self.inspect(earlier.as_deref(), table, policy).await?;
        let plan = ReloadPlan::new(earlier.as_deref(), table, policy, &existing)?;
        if plan.strategy == Strategy::Convert {
            self.session.execute(&self.session.dialect.drop_table(&table.target)).await?;
        }
        self.apply_column_changes(table, plan.existing_rows()).await?;
        if let Some(earlier) = plan.earlier.filter(|_| plan.existing_rows() == ExistingRows::Kept) {
            self.restamp_changed_rows(earlier, table).await?;
        }

        let load = self.new_load(table);
        let load = self.loads.entry(name).or_insert(load);
        load.temp_tables.extend(segments.iter().map(|segment| segment.name.clone()));
        load.reload(&segments, &plan, change_metadata).await
    }

    async fn inspect(
        &mut self,
        earlier: Option<&Table>,
        table: &Table,
        policy: OnExistingTable,
    ) -> Result<ExistingTable> {
        let columns = self.session.columns(&table.target).await?;
        if columns.is_none() && table.partial_reload.is_some() {
            // The plan will ask for a resync.
            self.session.confirm_missing(&table.target).await?;
        }
        let owner = if columns.is_some() { self.owner_of(table).await? } else { Owner::NoTable };
        let session = &self.session;
        let source = session.dialect.column_name(metadata::SOURCE);
        let lacks_source_column = !columns.iter().flatten().any(|column| session.same_name(&column.name, &source));

        let mut has_rows_to_adopt = false;
        if may_adopt_on_joining(earlier, table, policy, &owner) {
            let schema = TableSchema::new(&session.dialect, Arc::new(table.clone()));
            let condition = if lacks_source_column {
                format!("{} IS NULL", session.dialect.ident(&session.dialect.column_name(metadata::TRANSACTION_ORDER)))
            } else {
                schema.member_filter(|index| schema.dml().column(index))
            };
            let count = format!("SELECT count(*) FROM {} WHERE {condition}", schema.dml().name());
            has_rows_to_adopt = session.query_number(&count).await? > 0;
        }
        Ok(ExistingTable {
            owner,
            // A table that stops being a `mergeInto` needs no conversion: changing its columns also changes its key.
            changes_merging: table.is_member() && lacks_source_column,
            lacks_source_column,
            has_rows_to_adopt,
            is_referenced: false,
        })
    }

    /// Returns the staging tables that hold the snapshot. Another connection built it, so this may reread its commit
    /// log.
    async fn snapshot_segments(
        &mut self,
        table: &Table,
        change_metadata: ChangeMetadata,
    ) -> Result<Vec<SnapshotSegment>> {
        let name = table.checkpoint_name();
        let is_this = |stored: &&StoredCheckpoint| {
            stored.table.snapshot_id() == table.snapshot_id() && stored.position == change_metadata.position
        };
        if self.snapshot_log.checkpoints.get(&name).filter(is_this).is_none() {
            self.snapshot_log = CommitLog::read_state(&self.session, &self.commit_log_name(TableRole::Staging)).await?;
        }
        Ok(self.snapshot_log.checkpoints.get(&name).filter(is_this).ok_or_else(checkpoint_moved)?.segments.clone())
    }

    /// Drops the pending steps that an earlier generation could not finish, since the reload supersedes them.
    async fn abandon_older_steps(&mut self, table: &Table) -> Result<()> {
        let name = table.checkpoint_name();
        let state = &self.commit_log()?.state;
        let older = state.pending.get(&name).filter(|pending| pending.table.generation != table.generation).cloned();
        let Some(PendingChange { next, temp_tables, .. }) = older else { return Ok(()) };
        // Some of its rows may have been written, so the commit log must still show that the table is this River's.
        let stored =
            state.checkpoints.get(&name).cloned().or(next.map(|next| StoredCheckpoint { zone: String::new(), ..next }));
        self.commit_log()?.write(vec![LogRecord::Set(name, stored)], Vec::new()).await?;
        self.temp_tables.extend(temp_tables);
        Ok(())
    }
}
