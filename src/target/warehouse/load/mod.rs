//! Computes one transaction's changes to one table, in staging tables. Nothing here changes the table itself.
//!
//! Everything that depends on the table's current rows is computed before the commit. The commit's step then reads only
//! staging tables, so it gives the same result if it is repeated after a crash.

mod commit_step;
mod snapshot;
mod versions;

use std::collections::BTreeSet;

use super::{
    Session,
    commit_log::CommitStep,
    diverged,
    dml::IS_DELETE,
    key_bounds::KeyBounds,
    staging_writer::{PartialRow, RowAction, RowTag, StagingWriter},
    table_schema::{SEQUENCE, TableSchema, column_ref},
    version_queries::VersionQueries,
};
use crate::{
    model::{BackfillMode, ChangeMetadata, ChangeSet, Op, Position, Result, TableName, Value},
    target::layout::{ChangeRow, FieldSource},
};

pub struct TableLoad {
    session: Session,
    prefix: String,
    pub schema: TableSchema,
    loaded_at: i64,
    /// Whether the changes apply on top of the table's current rows. If not, they replace those rows.
    keeps_existing_rows: bool,
    /// The changes so far, as change queries (see [`TableSchema`]).
    change_queries: Vec<String>,
    /// Writes the staging table behind one of the change queries, for as long as rows can be added to it.
    pub writer: Option<StagingWriter>,
    sequence: i64,
    /// An upper bound on how many rows of the change queries can share a key.
    max_rows_per_key: usize,
    /// Whether rows are deleted from a keyless table, which means rewriting it.
    has_keyless_deletes: bool,
    /// Covers every key of the change queries. `None` if they hold rows whose keys only the warehouse knows.
    touched_keys: Option<KeyBounds>,
    pub temp_tables: Vec<TableName>,
    /// The step that the commit must run. `None` before [`TableLoad::prepare`], and `Some(None)` if there is nothing to
    /// do.
    pub step: Option<Option<CommitStep>>,
}

impl TableLoad {
    pub fn new(session: &Session, prefix: &str, schema: TableSchema, loaded_at: i64) -> Self {
        Self {
            session: session.clone(),
            prefix: prefix.into(),
            touched_keys: Some(KeyBounds::new(&schema)),
            schema,
            loaded_at,
            keeps_existing_rows: true,
            change_queries: Vec::new(),
            writer: None,
            sequence: 0,
            max_rows_per_key: 0,
            has_keyless_deletes: false,
            temp_tables: Vec::new(),
            step: None,
        }
    }

    pub async fn merge(&mut self, changes: &ChangeSet) -> Result<()> {
        let soft_deletes = self.schema.table.has_soft_deletes();
        let keyless = self.schema.key.is_empty();
        self.sequence += 1;
        if let Some(bounds) = &mut self.touched_keys {
            bounds.include(|index| {
                let written = changes.writes.iter().map(|write| changes.image_value(&write.image, index));
                written.chain(changes.removals.iter().map(|removal| changes.value(removal.row, index))).collect()
            });
        }
        let completed = self.fill_partial_rows(changes, soft_deletes && !keyless).await?;
        if self.schema.table.keeps_versions() {
            return self.merge_versions(changes, completed).await;
        }
        match changes.truncate {
            Some(row) if soft_deletes => self.mark_all_deleted(changes.metadata(row)).await?,
            Some(_) => self.restart(None),
            None => {}
        }
        self.change_queries.extend(completed);
        self.max_rows_per_key += 1;

        let complete_writes = changes.writes.iter().filter(|write| write.image.old_key_row().is_none());
        self.add(changes, &complete_writes.map(ChangeRow::from).collect::<Vec<_>>(), RowAction::Write)?;
        let copies =
            changes.removals.iter().flat_map(|removal| std::iter::repeat_n(removal.row, removal.copies as usize));
        let removed: Vec<_> = copies.map(ChangeRow::removed).collect();
        self.has_keyless_deletes |= keyless && !removed.is_empty();
        match (soft_deletes, keyless) {
            (false, _) => self.add(changes, &removed, RowAction::Delete),
            // `fill_partial_rows` has already added the rows that are marked as deleted.
            (true, false) => Ok(()),
            // Delete one live copy of the row, and insert one that is marked as deleted.
            (true, true) => {
                let live: Vec<_> = removed.iter().map(|&row| ChangeRow { op: Op::Update, ..row }).collect();
                self.add(changes, &live, RowAction::Delete)?;
                self.add(changes, &removed, RowAction::Write)
            }
        }
    }

    /// Rewrites every row with this transaction's `__loaded_at`.
    pub async fn restamp(&mut self) -> Result<()> {
        let rows = self.resulting_rows().await?;
        let (loaded_at_index, loaded_at) = self.loaded_at()?;
        let value = |index| if index == loaded_at_index { loaded_at.clone() } else { column_ref(index) };
        let zero = self.schema.int_literal(0);
        let stored = self.materialize(&self.schema.select(value, &zero, &zero, &format!("FROM ({rows}) q"))).await?;
        self.restart(Some(stored));
        Ok(())
    }

    /// Removes the rows that were written at or after `position`.
    pub async fn rewind(&mut self, position: Position) -> Result<()> {
        let index = self.schema.field_index(FieldSource::Lsn).unwrap_or_default();
        self.keep_only(&format!("coalesce(q.c{index}, 0) < {}", position.0)).await
    }

    fn add(&mut self, changes: &ChangeSet, rows: &[ChangeRow], action: RowAction) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let mut writer = self.writer.take().unwrap_or_else(|| {
            let name = self.new_temp_table();
            self.change_queries.push(self.schema.staged_rows(&self.session.dialect.table(&name)));
            StagingWriter::new(name)
        });
        let tag = RowTag { sequence: self.sequence, action, loaded_at: self.loaded_at };
        writer.add(&self.schema, changes, rows, tag, &[])?;
        self.writer = Some(writer);
        Ok(())
    }

    /// Returns a change query for the rows that need values from their old rows: updates with an unchanged TOAST value
    /// and, if `soft_deletes` is set, deletes.
    async fn fill_partial_rows(&mut self, changes: &ChangeSet, soft_deletes: bool) -> Result<Option<String>> {
        let writes: Vec<_> =
            changes.writes.iter().filter_map(|write| Some((write, write.image.old_key_row()?))).collect();
        let removals = if soft_deletes { &changes.removals[..] } else { &[] };
        if writes.is_empty() && removals.is_empty() {
            return Ok(None);
        }
        let cells =
            writes.iter().flat_map(|(write, _)| write.image.unchanged_toast.iter().flat_map(|toast| &toast.cells));
        let mut missing_columns: BTreeSet<_> = cells.map(|cell| cell.0).collect();
        if !removals.is_empty() {
            missing_columns
                .extend((0..self.schema.table.columns.len()).filter(|index| !self.schema.key.contains(index)));
        }
        let missing_columns: Vec<_> = missing_columns.into_iter().collect();
        let partial_writes = writes.iter().map(|&(write, origin)| {
            let missing_flags = missing_columns
                .iter()
                .map(|&index| if write.image.row_holding(index).is_none() { 'y' } else { 'n' })
                .collect();
            (ChangeRow::from(write), PartialRow { origin, missing_flags, is_required: true })
        });
        let marked_deleted = removals.iter().map(|removal| {
            let missing_flags = "y".repeat(missing_columns.len());
            (ChangeRow::removed(removal.row), PartialRow { origin: removal.row, missing_flags, is_required: false })
        });
        let (rows, partial_rows): (Vec<_>, Vec<_>) = partial_writes.chain(marked_deleted).unzip();

        let mut writer = StagingWriter::new(self.new_temp_table());
        let tag = RowTag { sequence: self.sequence, action: RowAction::Write, loaded_at: self.loaded_at };
        writer.add(&self.schema, changes, &rows, tag, &partial_rows)?;
        writer.load(&self.session).await?;
        self.flush_staged_rows().await?;
        let staging_table = self.session.dialect.table(&writer.table.name);
        let mut old_keys = KeyBounds::new(&self.schema);
        old_keys.include(|index| partial_rows.iter().map(|partial| changes.value(partial.origin, index)).collect());
        let bounds = old_keys.condition(&self.schema, |index| self.schema.stored_column(index))?;
        let history = if self.schema.table.keeps_versions() {
            let latest = self.latest_versions(bounds).await?;
            self.schema.filter(&latest, &VersionQueries(&self.schema).is_current())
        } else {
            self.all_changes(bounds)
        };
        let completed =
            self.materialize(&self.schema.fill_from_old_rows(&staging_table, &history, &missing_columns)).await?;
        if !writes.is_empty() {
            let found =
                self.session.query_number(&format!("SELECT count(*) FROM {completed} WHERE tr_needed = 1")).await?;
            self.expect_none_missing(writes.len() as i64 - found)?;
        }
        Ok(Some(self.schema.select_all(&format!("FROM {completed} q"))))
    }

    async fn mark_all_deleted(&mut self, metadata: ChangeMetadata) -> Result<()> {
        let rows = self.resulting_rows().await?;
        let schema = &self.schema;
        let marks = self.schema.metadata_literals(Op::Truncate, metadata, self.loaded_at)?;
        let value = |index: usize| match schema.layout.fields[index].source {
            FieldSource::Data(_) => column_ref(index),
            _ => format!("CASE WHEN {} THEN q.c{index} ELSE {} END", schema.is_deleted(true), marks[index]),
        };
        let marked_deleted =
            schema.select(value, &schema.int_literal(0), &format!("q.{IS_DELETE}"), &format!("FROM ({rows}) q"));
        let stored = self.materialize(&marked_deleted).await?;
        self.restart(Some(stored));
        Ok(())
    }

    async fn keep_only(&mut self, condition: &str) -> Result<()> {
        let rows = self.resulting_rows().await?;
        let stored = self.materialize(&self.schema.filter(&rows, condition)).await?;
        self.restart(Some(stored));
        Ok(())
    }

    /// Discards the table's rows and the changes so far, and starts from the rows of the staging table `from`, if any.
    fn restart(&mut self, from: Option<String>) {
        self.change_queries = from.iter().map(|table| self.schema.select_all(&format!("FROM {table} q"))).collect();
        self.keeps_existing_rows = false;
        self.touched_keys = None;
        self.writer = None;
        self.max_rows_per_key = self.change_queries.len();
        self.has_keyless_deletes = false;
    }

    /// A change query for the rows that the table would have if the transaction committed here.
    async fn resulting_rows(&mut self) -> Result<String> {
        self.resulting_rows_within(None).await
    }

    /// Like [`TableLoad::resulting_rows`], without the existing rows that are outside `bounds`.
    async fn resulting_rows_within(&mut self, bounds: Option<String>) -> Result<String> {
        self.flush_staged_rows().await?;
        let schema = &self.schema;
        let history = self.all_changes(bounds);
        if self.has_keyless_deletes {
            // A table whose backfill was skipped does not have the older rows, so deletes may match nothing.
            if schema.table.backfill_mode != BackfillMode::Skipped {
                self.expect_none_missing(self.session.query_number(&schema.count_unmatched_deletes(&history)).await?)?;
            }
            return Ok(schema.apply_keyless_deletes(&history));
        }
        let needs_dedup =
            !schema.dml().key.is_empty() && self.max_rows_per_key + usize::from(self.keeps_existing_rows) > 1;
        let latest = if needs_dedup { schema.latest_per_key(&history) } else { history };
        Ok(schema.filter(&latest, &format!("q.{IS_DELETE} = 0")))
    }

    /// A change query for the existing rows that are kept and that are within `bounds`, and all changes so far.
    fn all_changes(&self, bounds: Option<String>) -> String {
        let existing_rows = match self.keeps_existing_rows {
            true => Some(self.schema.current_rows_where(bounds)),
            false => self
                .change_queries
                .is_empty()
                .then(|| self.schema.filter(&self.schema.current_rows(), &format!("q.{SEQUENCE} < 0"))),
        };
        existing_rows.into_iter().chain(self.change_queries.iter().cloned()).collect::<Vec<_>>().join(" UNION ALL ")
    }

    async fn flush_staged_rows(&mut self) -> Result<()> {
        match &mut self.writer {
            Some(writer) => writer.load(&self.session).await,
            None => Ok(()),
        }
    }

    /// Stores a query's result in a new staging table, and returns its quoted name.
    async fn materialize(&mut self, query: &str) -> Result<String> {
        let name = self.new_temp_table();
        self.session.execute(&self.session.dialect.create_scratch_as(&name, query)).await?;
        Ok(self.session.dialect.table(&name))
    }

    fn new_temp_table(&mut self) -> TableName {
        let name = self.session.temp_table_name(&self.prefix);
        self.temp_tables.push(name.clone());
        name
    }

    fn loaded_at(&self) -> Result<(usize, String)> {
        let index = self.schema.field_index(FieldSource::LoadedAt).unwrap_or_default();
        Ok((index, self.schema.literal(&self.schema.layout.fields[index], Value::Int64(self.loaded_at))?))
    }

    fn expect_none_missing(&self, missing: i64) -> Result<()> {
        if missing <= 0 {
            return Ok(());
        }
        let table = &self.schema.table.target;
        Err(diverged(format!("The target table {table} is missing {missing} of the rows that changed in the source")))
    }
}
