//! Gives a table's rows a new `__loaded_at` after a change of its columns has changed their values.

use std::sync::Arc;

use super::{
    WarehouseTarget, alter_columns::SchemaSteps, commit_log::CommitStep, dialect::Alteration, table_schema::TableSchema,
};
use crate::{
    model::{Result, Table, Value},
    target::layout::FieldSource,
};

impl WarehouseTarget {
    /// `earlier` must be the table of the checkpoint, so that a load that fails after its DDL comes here again.
    pub(super) async fn restamp_changed_rows(&mut self, earlier: &Table, table: &Table) -> Result<()> {
        if !table.changes_values_of(earlier) {
            return Ok(());
        }
        let schema = TableSchema::new(&self.session.dialect, Arc::new(table.clone()));
        let (dialect, dml) = (&schema.dialect, schema.dml());
        let index = schema.field_index(FieldSource::LoadedAt).unwrap_or_default();
        let can_update = dialect.can_alter_in_place(Alteration { only_adds: true, ..Alteration::default() })
            && (dialect.can_update_layout_columns() || !dml.layout.indexes().contains(&index))
            && (dml.key.is_empty() || !dialect.versions_rows_by_loaded_at());
        if !can_update {
            let load = self.new_load(table);
            return self.loads.entry(table.checkpoint_name()).or_insert(load).restamp().await;
        }
        // The transaction's own stamp must stay unique, because a repeated append first deletes the rows that have it.
        let stamp = schema.literal(&schema.layout.fields[index], Value::Int64(self.loaded_at - 1000))?;
        let (column, is_own) = (dml.column(index), schema.member_filter(|index| dml.column(index)));
        let assignment = format!("{column} = CASE WHEN {is_own} THEN {stamp} ELSE {column} END");
        let steps = vec![CommitStep::single(dialect.update_all(dml.name, &assignment), None)];
        self.run_schema_steps(&schema.table, SchemaSteps { steps, temp_tables: Vec::new() }).await
    }
}
