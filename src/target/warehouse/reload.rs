//! Executes a [`ReloadPlan`] in a warehouse. The columns change at once, and the rows change with the commit.

use std::sync::Arc;

use super::{
    Warehouse,
    form::Form,
    journal::{Change, Journal, Pending, Segment, Stored, moved},
};
use crate::{
    model::{ChangeMetadata, OnExistingTable, Result, Table, TableName, metadata},
    target::{
        TableRole,
        reload_plan::{ExistingTable, Owner, ReloadPlan, Strategy, may_adopt_on_joining},
    },
};

impl Warehouse {
    /// A table that this River's journal knows counts as this River's, even if someone has dropped it.
    pub(super) async fn owner_of(&mut self, table: &Table) -> Result<Owner> {
        let target = &table.target;
        if self.is_in_journal(target).await? {
            return Ok(Owner::ThisRiver);
        }
        if !self.holds_rows(target).await? {
            return Ok(Owner::Nobody);
        }
        // The rows may be those of a member whose reload has committed since the first query.
        Ok(if self.is_in_journal(target).await? { Owner::ThisRiver } else { Owner::Unknown })
    }

    async fn is_in_journal(&mut self, target: &TableName) -> Result<bool> {
        Ok(match self.place {
            TableRole::Live => self.journal()?.state.knows(target),
            TableRole::Staging => {
                Journal::peek(&self.session, &self.journal_name(TableRole::Live)).await?.knows(target)
            }
        })
    }

    pub(super) async fn reload_table(
        &mut self,
        table: &Table,
        policy: OnExistingTable,
        stamp: ChangeMetadata,
    ) -> Result<()> {
        let name = table.checkpoint_name();
        let segments = self.snapshot_segments(table, stamp).await?;
        self.abandon_older_steps(table).await?;
        self.catch_up(table).await?;

        let earlier = self.journal()?.state.stored.get(&name).map(|stored| stored.table.clone());
        let existing = self.inspect(earlier.as_deref(), table, policy).await?;
        let plan = ReloadPlan::new(earlier.as_deref(), table, policy, &existing)?;
        if plan.strategy == Strategy::Convert {
            self.session.execute(&self.session.dialect.drop_table(&table.target)).await?;
        }
        self.apply_column_changes(table, plan.existing_rows()).await?;

        let mut load = self.new_load(table);
        load.scratch.extend(segments.iter().map(|segment| segment.name.clone()));
        self.loads.entry(name).or_insert(load).reload(&segments, plan.strategy, stamp).await
    }

    async fn inspect(
        &mut self,
        earlier: Option<&Table>,
        table: &Table,
        policy: OnExistingTable,
    ) -> Result<ExistingTable> {
        let columns = self.session.columns(&table.target).await?;
        let owner = if columns.is_some() { self.owner_of(table).await? } else { Owner::NoTable };
        let session = &self.session;
        let source = session.dialect.column_name(metadata::SOURCE);
        let lacks_source_column = !columns.iter().flatten().any(|column| session.same_name(&column.name, &source));

        let mut has_rows_to_adopt = false;
        if may_adopt_on_joining(earlier, table, policy, &owner) {
            let form = Form::new(&session.dialect, Arc::new(table.clone()));
            let condition = if lacks_source_column {
                format!("{} IS NULL", session.dialect.ident(&session.dialect.column_name(metadata::TRANSACTION_ORDER)))
            } else {
                form.is_own(|index| form.dml().column(index))
            };
            let count = format!("SELECT count(*) FROM {} WHERE {condition}", form.dml().name());
            has_rows_to_adopt = session.number(&count).await? > 0;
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

    /// Returns the staging tables that hold the snapshot. Another connection built it, so its journal may need rereading.
    async fn snapshot_segments(&mut self, table: &Table, stamp: ChangeMetadata) -> Result<Vec<Segment>> {
        let name = table.checkpoint_name();
        let is_this = |stored: &&Stored| stored.table.generation == table.generation && stored.lsn == stamp.position;
        if self.asides.stored.get(&name).filter(is_this).is_none() {
            self.asides = Journal::peek(&self.session, &self.journal_name(TableRole::Staging)).await?;
        }
        Ok(self.asides.stored.get(&name).filter(is_this).ok_or_else(moved)?.segments.clone())
    }

    /// Drops the pending steps that an earlier generation could not finish, since the reload supersedes them.
    async fn abandon_older_steps(&mut self, table: &Table) -> Result<()> {
        let name = table.checkpoint_name();
        let state = &self.journal()?.state;
        let older = state.pending.get(&name).filter(|pending| pending.table.generation != table.generation).cloned();
        let Some(Pending { next, scratch, .. }) = older else { return Ok(()) };
        // Some of its rows may have been written, so the journal must go on showing the table as this River's.
        let stored = state.stored.get(&name).cloned().or(next.map(|next| Stored { zone: String::new(), ..next }));
        self.journal()?.write(vec![Change::Set(name, stored)], Vec::new()).await?;
        self.litter.extend(scratch);
        Ok(())
    }
}
