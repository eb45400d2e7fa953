//! Changes the layout of a `mergeInto` table. The first member that has the new layout changes it for all of them.

use std::sync::Arc;

use super::{
    ColumnDef, WarehouseTarget,
    alter_columns::SchemaSteps,
    alter_plan::would_lose_columns,
    commit_log::{CommitStep, LogRecord, StoredCheckpoint},
    dialect::Alteration,
    dml::Dml,
    table_schema::TableSchema,
};
use crate::{
    model::{ColumnKind, DataLayout, Result, Table},
    target::reload_plan::ExistingRows,
};

impl WarehouseTarget {
    /// Gives the shared table the columns of `new`, and then its layout.
    pub(super) async fn alter_shared_table(
        &mut self,
        actual: &[ColumnDef],
        old: Option<&TableSchema>,
        new: &TableSchema,
        existing_rows: ExistingRows,
    ) -> Result<()> {
        let others = self.other_members(&new.table)?;
        let layout = old.or(others.first()).map(|member| member.table.layout.clone()).unwrap_or_default();
        let actual = with_known_elements(actual, old.into_iter().chain(&others), new);
        let steps = self.member_steps(&actual, old, new, existing_rows).await?;
        if !steps.is_empty()
            || old.is_some_and(|old| old.columns != new.columns || old.table.columns != new.table.columns)
        {
            let change = SchemaSteps { steps, temp_tables: Vec::new() };
            self.run_schema_steps(&with_layout(&new.table, &layout), change).await?;
        }
        if layout == new.table.layout {
            return Ok(());
        }
        // Another member's unfinished load was prepared for the present layout.
        self.finish_pending_where(&new.table, |pending| pending.table.target == new.table.target).await?;
        let change = self.layout_steps(new, &others).await?;
        self.run_schema_steps(&new.table, change).await?;

        let commit_log = self.commit_log()?;
        let state = &commit_log.state;
        let members = state.checkpoints.iter().filter(|(name, stored)| {
            stored.table.is_member() && stored.table.target == new.table.target && !state.pending.contains_key(*name)
        });
        let records = members.map(|(name, stored)| {
            let built = Some(with_layout(stored.built(), &new.table.layout));
            LogRecord::Set(name.clone(), Some(StoredCheckpoint { built, ..stored.clone() }))
        });
        commit_log.write(records.collect(), Vec::new()).await
    }

    async fn layout_steps(&mut self, new: &TableSchema, others: &[TableSchema]) -> Result<SchemaSteps> {
        let session = self.session.clone();
        let dialect = &*session.dialect;
        if dialect.can_alter_in_place(Alteration { changes_layout: true, ..Alteration::default() }) {
            let (free, set) = dialect.recluster(&new.dml());
            let steps = free.into_iter().chain(set).map(|statement| CommitStep::single(statement, None)).collect();
            return Ok(SchemaSteps { steps, temp_tables: Vec::new() });
        }
        // The member's own columns come first, so that the indexes of its key and its layout still apply.
        let mut columns = new.columns.clone();
        let mut user_columns = Vec::new();
        let actual = session.stored_columns(&new.table.target).await?.unwrap_or_default();
        for found in with_known_elements(&actual, [new].into_iter().chain(others), new) {
            let is_same = |column: &ColumnDef| session.same_name(&column.name, &found.name);
            match columns.iter_mut().find(|column| is_same(column)) {
                Some(own) if dialect.type_name(own.kind) == dialect.type_name(found.kind) => {}
                // Another member needs a wider type.
                Some(own) => own.kind = found.kind,
                None if dialect.is_implicit(&found.name) => {}
                None if others.iter().flat_map(|other| &other.columns).any(is_same) => columns.push(found),
                None => user_columns.push(found.name),
            }
        }
        if !user_columns.is_empty() {
            return Err(would_lose_columns(&new.table.target, &user_columns));
        }
        let table = Dml { columns: &columns, ..new.dml() };
        let values = table.map_columns(|index| format!("q.{} AS c{index}", table.column(index)));
        self.rebuild_steps(&table, &format!("SELECT {values} FROM {} q", table.name())).await
    }
}

/// A warehouse may not say what a list's elements are, and reports text. The members that have loaded it know.
fn with_known_elements<'a>(
    actual: &[ColumnDef],
    members: impl Iterator<Item = &'a TableSchema> + Clone,
    new: &TableSchema,
) -> Vec<ColumnDef> {
    let known = |found: &ColumnDef| {
        let is_same =
            |column: &&ColumnDef| column.name.eq_ignore_ascii_case(&found.name) && column.kind.element().is_some();
        let kinds = members.clone().flat_map(|member| &member.columns).filter(is_same).map(|column| column.kind);
        let widest = kinds.reduce(|widest, kind| widest.common_kind(kind).unwrap_or(widest));
        let kind = widest.or_else(|| Some(new.columns.iter().find(is_same)?.kind));
        ColumnDef::new(
            &found.name,
            kind.filter(|_| found.kind.element() == Some(ColumnKind::Text)).unwrap_or(found.kind),
        )
    };
    actual.iter().map(known).collect()
}

pub fn with_layout(table: &Table, layout: &DataLayout) -> Arc<Table> {
    Arc::new(Table { layout: layout.clone(), ..table.clone() })
}
