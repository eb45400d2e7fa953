//! Turns the changes of an `Scd2` table into changes of its versions, which the commit merges like any others.

use super::TableLoad;
use crate::{
    model::{ChangeMetadata, ChangeSet, Result},
    target::{
        layout::{ChangeRow, FieldSource},
        reload_plan::MissingVersions,
        warehouse::{
            dml::IS_DELETE,
            staging_writer::{RowAction, RowTag, StagingWriter},
            table_schema::{SEQUENCE, column_ref},
            version_queries::{EndOthers, VersionQueries},
        },
    },
};

impl TableLoad {
    /// `completed` has the versions that needed unchanged TOAST values from the target.
    pub(super) async fn merge_versions(&mut self, changes: &ChangeSet, completed: Option<String>) -> Result<()> {
        let queries: Vec<_> = completed.into_iter().chain(self.stage_version_changes(changes).await?).collect();
        let Some(time_us) = changes.truncated_us() else { return self.apply_to_versions(&queries, None).await };

        self.touched_keys = None;
        let split = |operator| -> Result<Vec<_>> {
            let condition = VersionQueries(&self.schema).starts(operator, time_us)?;
            Ok(queries.iter().map(|query| self.schema.filter(query, &condition)).collect())
        };
        let (before, after) = (split("<")?, split(">=")?);
        self.apply_to_versions(&before, Some(EndOthers { condition: "1 = 1".into(), time_us })).await?;
        self.apply_to_versions(&after, None).await
    }

    /// `snapshot` is a change query for its rows, and `reloaded_rows` a condition on `q` for the rows that it covers.
    pub(super) async fn reload_versions(
        &mut self,
        snapshot: Option<String>,
        reloaded_rows: String,
        missing: MissingVersions,
        ChangeMetadata { time_us, .. }: ChangeMetadata,
    ) -> Result<()> {
        let schema = &self.schema;
        // The rows of a resumed snapshot were read at different times.
        let taken = VersionQueries(schema).time_literal(time_us)?;
        let valid_from = schema.field_index(FieldSource::ValidFrom);
        let value = |index| if Some(index) == valid_from { taken.clone() } else { column_ref(index) };
        let (sequence, is_delete) = (format!("q.{SEQUENCE}"), format!("q.{IS_DELETE}"));
        let versions = snapshot.map(|rows| schema.select(value, &sequence, &is_delete, &format!("FROM ({rows}) q")));

        let order = column_ref(schema.field_index(FieldSource::Order).unwrap_or_default());
        let condition = match missing {
            MissingVersions::End => Some(reloaded_rows),
            MissingVersions::EndUnlessAdopted => Some(format!("{reloaded_rows} AND {order} IS NOT NULL")),
            MissingVersions::Keep => None,
        };
        self.apply_to_versions(versions.as_slice(), condition.map(|condition| EndOthers { condition, time_us })).await
    }

    /// Stages the deletes and the complete versions, and returns a change query for them.
    async fn stage_version_changes(&mut self, changes: &ChangeSet) -> Result<Option<String>> {
        let complete = changes.writes.iter().filter(|write| write.image.old_key_row().is_none());
        let versions: Vec<_> = complete.map(ChangeRow::from).collect();
        let deletes: Vec<_> = changes.removals.iter().map(|removal| ChangeRow::removed(removal.row)).collect();
        if versions.is_empty() && deletes.is_empty() {
            return Ok(None);
        }
        let mut writer = StagingWriter::new(self.new_temp_table());
        for (rows, action) in [(versions, RowAction::Write), (deletes, RowAction::Delete)] {
            let tag = RowTag { sequence: self.sequence, action, loaded_at: self.loaded_at };
            writer.add(&self.schema, changes, &rows, tag, &[])?;
        }
        writer.load(&self.session).await?;
        Ok(Some(self.schema.staged_rows(&self.session.dialect.table(&writer.table.name))))
    }

    async fn apply_to_versions(&mut self, changes: &[String], others: Option<EndOthers>) -> Result<()> {
        if changes.is_empty() && others.is_none() {
            return Ok(());
        }
        let schema = &self.schema;
        let bounds = self.touched_keys.as_ref().map(|keys| keys.condition(schema, |index| schema.stored_column(index)));
        let latest = self.latest_versions(bounds.transpose()?.flatten()).await?;
        let (_, loaded_at) = self.loaded_at()?;
        let written =
            VersionQueries(&self.schema).apply(&latest, changes, others.as_ref(), self.sequence + 1, &loaded_at)?;
        let stored = self.materialize(&written).await?;
        self.change_queries.push(self.schema.select_all(&format!("FROM {stored} q")));
        self.sequence += 2;
        self.max_rows_per_key += 2;
        Ok(())
    }

    /// A change query for the latest version that each key within `bounds` would have if the transaction committed here.
    pub(super) async fn latest_versions(&mut self, bounds: Option<String>) -> Result<String> {
        let versions = self.resulting_rows_within(bounds).await?;
        Ok(VersionQueries(&self.schema).latest(&versions))
    }
}
