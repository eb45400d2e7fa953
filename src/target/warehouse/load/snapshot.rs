//! Adds a staged snapshot to a load, after removing the rows that the snapshot replaces.

use super::TableLoad;
use crate::{
    model::{ChangeMetadata, Op, Reason, Result, RowCondition},
    target::{
        layout::FieldSource,
        reload_plan::{Merge, ReloadPlan, Strategy},
        warehouse::{
            commit_log::SnapshotSegment,
            diverged,
            dml::IS_DELETE,
            partial_reload::{PartialReloadQueries, RowRemoval},
            table_schema::{SEQUENCE, column_ref},
        },
    },
};

impl TableLoad {
    pub async fn reload(
        &mut self,
        segments: &[SnapshotSegment],
        plan: &ReloadPlan<'_>,
        metadata: ChangeMetadata,
    ) -> Result<()> {
        self.touched_keys = None;
        let reloaded_rows = match plan.only_rows {
            Some(rows) => self.partial_reload_queries(metadata).condition(rows)?,
            None => "1 = 1".into(),
        };
        if let Strategy::Merge(Merge::AddVersions(missing)) = plan.strategy {
            let snapshot = self.snapshot_rows(segments)?;
            return self.reload_versions(snapshot, reloaded_rows, missing, metadata).await;
        }
        match plan.only_rows {
            Some(rows) => self.prepare_partial_reload(rows, plan.strategy, metadata).await?,
            None => self.prepare_whole_reload(plan.strategy, metadata).await?,
        }
        let Some(mut snapshot) = self.snapshot_rows(segments)? else { return Ok(()) };
        if plan.keeps_equal_rows {
            snapshot = self.with_equal_rows_kept(snapshot, &reloaded_rows).await?;
        }
        self.change_queries.push(snapshot);
        self.max_rows_per_key += 1;
        Ok(())
    }

    fn partial_reload_queries(&self, metadata: ChangeMetadata) -> PartialReloadQueries<'_> {
        PartialReloadQueries { schema: &self.schema, sequence: self.sequence, metadata, loaded_at: self.loaded_at }
    }

    /// Replaces each row of the snapshot with the table's own row, if that has the same values.
    async fn with_equal_rows_kept(&mut self, snapshot: String, reloaded_rows: &str) -> Result<String> {
        let schema = &self.schema;
        let order = column_ref(schema.field_index(FieldSource::Order).unwrap_or_default());
        let may_stay = format!("{reloaded_rows} AND {order} IS NOT NULL AND {}", schema.is_deleted(false));
        let existing = schema.filter(&schema.current_rows(), &may_stay);
        let values = schema.compared_values();
        let ranked = format!(
            "SELECT q.*, MAX(q.{SEQUENCE}) OVER (PARTITION BY {values}) AS tr_newest, \
             ROW_NUMBER() OVER (PARTITION BY {values} ORDER BY q.{SEQUENCE}) AS tr_rank \
             FROM ({existing} UNION ALL {snapshot}) q"
        );
        let rows = schema.filter(&ranked, "q.tr_rank = 1 AND q.tr_newest > 0");
        match self.materialize(&rows).await {
            Ok(stored) => {
                let (sequence, no) = (self.schema.int_literal(self.sequence), self.schema.int_literal(0));
                Ok(self.schema.select(column_ref, &sequence, &no, &format!("FROM {stored} q")))
            }
            // Sorting a large table by all of its columns may exceed the warehouse's limits, and must not stop the reload.
            Err(error) if error.reason == Reason::StatementFailed => {
                let table = &self.schema.table.target;
                tracing::warn!(
                    "Could not compare {table} with its snapshot, so every row gets a new __loaded_at: {error}"
                );
                Ok(snapshot)
            }
            Err(error) => Err(error),
        }
    }

    /// Removes or marks the rows that match, so that adding the snapshot completes the reload.
    async fn prepare_partial_reload(
        &mut self,
        rows: &RowCondition,
        strategy: Strategy,
        metadata: ChangeMetadata,
    ) -> Result<()> {
        self.sequence += 1;
        match self.partial_reload_queries(metadata).plan(&self.session, rows, strategy).await? {
            RowRemoval::Nothing => Ok(()),
            RowRemoval::KeepOnly(condition) => self.keep_only(&condition).await,
            RowRemoval::Changes(query) => {
                let stored = self.materialize(&query).await?;
                self.change_queries.push(self.schema.select_all(&format!("FROM {stored} q")));
                self.max_rows_per_key += 1;
                Ok(())
            }
        }
    }

    async fn prepare_whole_reload(&mut self, strategy: Strategy, metadata: ChangeMetadata) -> Result<()> {
        match strategy {
            Strategy::Create | Strategy::Convert | Strategy::Empty | Strategy::UpdateInPlace => self.restart(None),
            Strategy::Merge(Merge::ReplaceLiveRows) => self.keep_only(&self.schema.is_deleted(true)).await?,
            Strategy::Merge(Merge::SoftDeleteMissing) => self.mark_all_deleted(metadata).await?,
            Strategy::Merge(Merge::AppendToHistory | Merge::AppendDeletes) => {
                let marks = self.schema.metadata_literals(Op::Truncate, metadata, self.loaded_at)?;
                let zero = self.schema.int_literal(0);
                self.change_queries.push(self.schema.select(|index| marks[index].clone(), &zero, &zero, ""));
            }
            Strategy::Merge(Merge::KeepAdopted) => {
                let order = self.schema.field_index(FieldSource::Order).unwrap_or_default();
                self.keep_only(&format!("{} IS NULL", column_ref(order))).await?;
            }
            Strategy::Merge(Merge::Skip | Merge::Append | Merge::KeepMissing | Merge::AddVersions(_)) => {}
        }
        Ok(())
    }

    /// Returns a change query for the snapshot's rows, which come after all changes so far. `None` if it has none.
    fn snapshot_rows(&mut self, segments: &[SnapshotSegment]) -> Result<Option<String>> {
        if segments.is_empty() {
            return Ok(None);
        }
        let schema = &self.schema;
        let parts: Option<Vec<_>> =
            segments.iter().map(|segment| schema.segment_rows(segment)).collect::<Result<_>>()?;
        let changed = || diverged(format!("A column of {} changed its type during the snapshot", schema.table.name));
        let mut query = parts.ok_or_else(changed)?.join(" UNION ALL ");
        if segments.iter().any(|segment| segment.has_deletes) {
            query = schema.latest_per_source_key(&query);
        }
        self.sequence += 1;
        let (loaded_at_index, loaded_at) = self.loaded_at()?;
        let value = |index| if index == loaded_at_index { loaded_at.clone() } else { column_ref(index) };
        let from = format!("FROM ({query}) q WHERE q.{IS_DELETE} = 0");
        Ok(Some(schema.select(value, &schema.int_literal(self.sequence), &schema.int_literal(0), &from)))
    }
}
