//! Buffers rows, uploads them, and loads them into a staging table.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray};

use super::{
    ColumnDef, Session, StagingTable,
    dml::{Dml, IS_DELETE},
    nested,
    session::retry_while_busy,
    table_schema::{SEQUENCE, TableSchema},
};
use crate::{
    model::{ChangeSet, ColumnKind, Error, Reason, Result, RowRef, TableName},
    target::layout::{ChangeRow, TargetField, record_batch},
};

pub struct StagingWriter {
    pub table: StagingTable,
    is_created: bool,
    buffered: Vec<RecordBatch>,
    /// Counts the loads. The files of one round share a name prefix, and are loaded together.
    round: u32,
    has_unloaded_files: bool,
    pub files: u32,
    uploaded_rows: i64,
}

/// Extra columns for a row whose missing values must be copied from its old row.
pub struct PartialRow {
    /// The row that has the old row's key.
    pub origin: RowRef,
    /// One character for each column that any row is missing: `y` if this row is missing it, and `n` if not.
    pub missing_flags: String,
    /// Whether it is an error if the old row is not in the target.
    pub is_required: bool,
}

impl StagingWriter {
    pub fn new(name: TableName) -> Self {
        let staging_table = StagingTable { name, columns: Vec::new() };
        Self {
            table: staging_table,
            is_created: false,
            buffered: Vec::new(),
            round: 0,
            has_unloaded_files: false,
            files: 0,
            uploaded_rows: 0,
        }
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffered.iter().map(RecordBatch::get_array_memory_size).sum()
    }

    /// Buffers rows. `partial_rows` is either empty or has one element for each row.
    pub fn add(
        &mut self,
        schema: &TableSchema,
        changes: &ChangeSet,
        rows: &[ChangeRow],
        tag: RowTag,
        partial_rows: &[PartialRow],
    ) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let mut columns = Vec::new();
        let mut push = |name: String, kind, array: ArrayRef| columns.push((ColumnDef::new(name, kind), array));
        let staged = |field: &TargetField, rows: &[ChangeRow]| {
            // Convert to the stored kind even if the value is uploaded as text, since that checks the warehouse's
            // limits.
            let array = schema.layout.column(field, changes, rows, tag.loaded_at)?;
            let stored = nested::staged_kind(&*schema.dialect, field.target_kind);
            let text = || {
                schema.layout.column(
                    &TargetField { target_kind: stored, ..field.clone() },
                    changes,
                    rows,
                    tag.loaded_at,
                )
            };
            Ok::<_, Error>((stored, if stored == field.target_kind { array } else { text()? }))
        };
        for (index, field) in schema.layout.fields.iter().enumerate() {
            nested::check_null_lists(schema, index, changes, rows)?;
            let (kind, array) = staged(field, rows)?;
            if array.null_count() > 0 && schema.dml().key.contains(&index) {
                let cause = format!("The key column {} of {} is NULL in a row", field.name, schema.table.name);
                return Err(Error::new(Reason::InvalidValue, cause, "Give the table a key that is never NULL."));
            }
            push(format!("c{index}"), kind, array);
        }
        let numbers = |of: &dyn Fn(usize) -> i64| Arc::new(Int64Array::from_iter_values((0..rows.len()).map(of)));
        push(SEQUENCE.into(), ColumnKind::Int64, numbers(&|_| tag.sequence));
        push(IS_DELETE.into(), ColumnKind::Int64, numbers(&|_| (tag.action == RowAction::Delete).into()));
        if !partial_rows.is_empty() {
            let origins: Vec<_> = partial_rows.iter().map(|partial| ChangeRow::removed(partial.origin)).collect();
            for &index in &schema.key {
                let (kind, array) = staged(&schema.layout.fields[index], &origins)?;
                push(format!("o{index}"), kind, array);
            }
            let missing_flags =
                StringArray::from_iter_values(partial_rows.iter().map(|partial| &partial.missing_flags));
            push("tr_lacks".into(), ColumnKind::Text, Arc::new(missing_flags));
            push("tr_row".into(), ColumnKind::Int64, numbers(&|row| row as i64));
            push("tr_needed".into(), ColumnKind::Int64, numbers(&|row| partial_rows[row].is_required.into()));
        }
        self.push(columns)
    }

    pub fn push(&mut self, columns: Vec<(ColumnDef, ArrayRef)>) -> Result<()> {
        self.table.columns = columns.iter().map(|(column_def, _)| column_def.clone()).collect();
        self.buffered.push(record_batch(columns.into_iter().map(|(column_def, array)| (column_def.name, array)))?);
        Ok(())
    }

    /// Uploads the buffered rows, creating the staging table first if necessary.
    pub async fn upload(&mut self, session: &Session) -> Result<()> {
        if self.buffered.is_empty() {
            return Ok(());
        }
        let dialect = &*session.dialect;
        let StagingTable { name, columns } = &self.table;
        if !self.is_created {
            let plain = || dialect.create(&Dml::plain(dialect, name, columns));
            session.create(name, &dialect.create_staging_table(&self.table).unwrap_or_else(plain)).await?;
            self.is_created = true;
        }
        let file = format!("{}{:06}.parquet", self.prefix(), self.files);
        let rows = std::mem::take(&mut self.buffered);
        self.files += 1;
        self.uploaded_rows += rows.iter().map(|batch| batch.num_rows() as i64).sum::<i64>();
        self.has_unloaded_files = true;
        retry_while_busy(|| session.client.upload(&self.table, &file, rows.clone())).await
    }

    /// Makes all rows that were added so far visible in the staging table.
    pub async fn load(&mut self, session: &Session) -> Result<()> {
        self.upload(session).await?;
        if std::mem::take(&mut self.has_unloaded_files) {
            let prefix = self.prefix();
            self.round += 1;
            match session.dialect.copy_into(&self.table, &prefix) {
                Some(copy) => session.execute(&copy).await?,
                None => retry_while_busy(|| session.client.load(&self.table, &prefix)).await?,
            }
            self.check_row_count(session).await?;
        }
        Ok(())
    }

    /// A bulk load can succeed without loading its rows, as Snowflake's does if it finds no file. Merging what it left
    /// would move the table's checkpoint past the missing rows.
    async fn check_row_count(&self, session: &Session) -> Result<()> {
        let staged =
            session.query_number(&format!("SELECT count(*) FROM {}", session.dialect.table(&self.table.name))).await?;
        if staged == self.uploaded_rows {
            return Ok(());
        }
        let (vendor, sent) = (session.dialect.capabilities().limits.name, self.uploaded_rows);
        Err(Error::new(
            Reason::RowCountMismatch,
            format!("{vendor} staged {staged} of the {sent} rows that Tailrace sent, so nothing was merged"),
            "If the Target has `staging`, check that the warehouse reads that same location, and that nothing else \
             deletes or adds files there. Tailrace sends the rows again.",
        ))
    }

    fn prefix(&self) -> String {
        format!("r{:06}-", self.round)
    }
}

/// Whether a staged row is written to the target table, or deletes a row from it.
#[derive(Clone, Copy, PartialEq)]
pub enum RowAction {
    Write,
    Delete,
}

/// The values that all rows of one [`StagingWriter::add`] share.
#[derive(Clone, Copy)]
pub struct RowTag {
    pub sequence: i64,
    pub action: RowAction,
    /// The value of `__loaded_at`.
    pub loaded_at: i64,
}
