//! A snapshot that is being staged. Its staging tables are append-only, and the reload combines them.

use std::sync::Arc;

use super::{
    Session,
    commit_log::SnapshotSegment,
    staging_writer::{RowAction, RowTag, StagingWriter},
    table_schema::TableSchema,
};
use crate::{
    model::{ChangeSet, Result, Table},
    target::layout::ChangeRow,
};

/// BigQuery allows 1,500 load jobs per table per day.
const MAX_FILES_PER_TABLE: u32 = 1000;

#[derive(Default)]
pub struct StagedSnapshot {
    pub segments: Vec<SnapshotSegment>,
    /// Writes the last segment, if this connection started it. An earlier connection's segment is never continued,
    /// because it may hold uncommitted rows.
    pub writer: Option<StagingWriter>,
}

impl StagedSnapshot {
    pub async fn append(
        &mut self,
        session: &Session,
        prefix: &str,
        table: &Table,
        changes: &ChangeSet,
        loaded_at: i64,
    ) -> Result<()> {
        if changes.writes.is_empty() && changes.removals.is_empty() {
            return Ok(());
        }
        let last = self.segments.last().map_or(0, |segment| segment.last_sequence);
        let is_open = self.writer.as_ref().is_some_and(|writer| writer.files < MAX_FILES_PER_TABLE)
            && self.segments.last().is_some_and(|segment| *segment.table == *table);
        if !is_open {
            self.load(session).await?;
            let name = session.temp_table_name(prefix);
            self.writer = Some(StagingWriter::new(name.clone()));
            self.segments.push(SnapshotSegment {
                name,
                table: Arc::new(table.clone()),
                last_sequence: last,
                has_deletes: false,
            });
        }
        let (Some(writer), Some(segment)) = (&mut self.writer, self.segments.last_mut()) else { return Ok(()) };
        let schema = TableSchema::new(&session.dialect, segment.table.clone());
        let removed: Vec<_> = changes.removals.iter().map(|removal| ChangeRow::removed(removal.row)).collect();
        let written: Vec<_> = changes.writes.iter().map(ChangeRow::from).collect();
        segment.last_sequence = last + 2;
        segment.has_deletes |= !removed.is_empty();
        writer.add(
            &schema,
            changes,
            &removed,
            RowTag { sequence: last + 1, action: RowAction::Delete, loaded_at },
            &[],
        )?;
        writer.add(&schema, changes, &written, RowTag { sequence: last + 2, action: RowAction::Write, loaded_at }, &[])
    }

    pub async fn load(&mut self, session: &Session) -> Result<()> {
        match &mut self.writer {
            Some(writer) => writer.load(session).await,
            None => Ok(()),
        }
    }
}
