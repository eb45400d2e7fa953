//! Applies changes to a table. A changed row is deleted from its file, and its new version is written to a new file.

use std::collections::{BTreeMap, HashMap};

use arrow_array::ArrayRef;
use arrow_select::interleave::interleave;

use super::{
    PendingVersion, as_rows, diverged,
    equal_rows::RowsByFile,
    locate::{RowLocation, by_file},
    pending::FileRows,
    projection::{Projection, copied_toast_bytes, length, split_by_size},
    state_store::index_folder,
};
use crate::{
    model::{
        BackfillMode, ChangeMetadata, ChangeSet, Error, Op, Result, RowMatcher, Rows, Table, Value, Write, metadata,
    },
    target::{
        TableRole,
        layout::{ChangeRow, FieldSource},
    },
};

/// Loads one source table into its lake table.
pub struct TableLoader<'a> {
    pub pending: &'a mut PendingVersion,
    pub table: &'a Table,
    pub projection: Projection,
    index_folder: String,
    /// In a partial reload, the rows that the `select` methods are limited to.
    pub only_rows: Option<RowMatcher>,
    /// In a reload, the rows that stay because they equal the snapshot's. The `select` methods leave them out.
    pub equal_rows: RowsByFile,
}

impl<'a> TableLoader<'a> {
    pub fn new(pending: &'a mut PendingVersion, table: &'a Table, role: TableRole, now: i64) -> Result<Self> {
        pending.has_versions = table.keeps_versions();
        Ok(Self {
            projection: Projection::new(pending, table, now)?,
            pending,
            table,
            index_folder: index_folder(table, role),
            only_rows: None,
            equal_rows: RowsByFile::new(),
        })
    }

    pub async fn merge(&mut self, changes: &ChangeSet) -> Result<()> {
        if self.table.keeps_versions() {
            return self.merge_versions(changes).await;
        }
        let owns_files = self.pending.capabilities.owns_files;
        let (with_toast, complete_writes): (Vec<_>, Vec<_>) =
            changes.writes.iter().partition(|write| owns_files && write.image.old_key_row().is_some());
        // The old rows are located before they are deleted. Their files can still be read afterwards.
        let origins = self.find_origins(changes, &with_toast).await?;
        if !self.table.is_append_only() {
            match changes.truncate {
                Some(row) if self.table.has_soft_deletes() => self.mark_all_deleted(changes.metadata(row)).await?,
                Some(_) => self.delete_all().await?,
                None => {}
            }
            self.remove(changes).await?;
        }
        self.write_with_unchanged_toast(changes, &with_toast, origins).await?;
        self.write(changes, &complete_writes).await?;
        self.pending.absorb_tiny_files().await
    }

    /// Applies changes to a staging table.
    pub async fn fill(&mut self, changes: &ChangeSet) -> Result<()> {
        let rows: Vec<_> = changes.removals.iter().map(|removal| ChangeRow::removed(removal.row)).collect();
        let locations = self.locate(&self.projection.keys(changes, &rows)?).await?;
        self.delete(by_file(locations.into_values().flatten())).await?;
        self.write(changes, &changes.writes.iter().collect::<Vec<_>>()).await
    }

    pub async fn write(&mut self, changes: &ChangeSet, writes: &[&Write]) -> Result<()> {
        let rows: Vec<_> = writes.iter().map(|write| ChangeRow::from(*write)).collect();
        for piece in split_by_size(&rows, |row| copied_toast_bytes(changes, row)) {
            self.pending.write(self.projection.arrays(changes, piece)?).await?;
        }
        Ok(())
    }

    /// Writes a staging table's final files and builds its key index, so that no load has to wait for either.
    pub async fn finish_snapshot(&mut self) -> Result<()> {
        self.pending.arrange().await?;
        let table = self.table;
        let becomes_live_index = !table.is_member() && table.partial_reload.is_none();
        if table.merges_changes() && !table.key.is_empty() && becomes_live_index {
            self.pending.update_index(&self.index_folder, &self.projection.key()).await?;
        }
        Ok(())
    }

    pub async fn locate(&mut self, keys: &[u128]) -> Result<HashMap<u128, Vec<RowLocation>>> {
        self.pending.locate(&self.index_folder, &self.projection.key(), keys).await
    }

    pub async fn delete(&mut self, selection: Vec<FileRows>) -> Result<()> {
        for file_rows in selection {
            self.pending.delete(file_rows).await?;
        }
        Ok(())
    }

    /// Deletes the rows that the change set removes or replaces.
    async fn remove(&mut self, changes: &ChangeSet) -> Result<()> {
        let is_keyed = !self.table.key.is_empty();
        let removed = changes.removals.iter().map(|removal| ChangeRow::removed(removal.row));
        // Inserted keys are looked up too, because the table may have been adopted or its position moved back.
        let rows: Vec<_> = removed.chain(changes.writes.iter().filter(|_| is_keyed).map(ChangeRow::from)).collect();
        let keys = self.projection.keys(changes, &rows)?;
        let mut found = self.locate(&keys).await?;
        let mut to_delete = Vec::new();
        let mut row_metadata = HashMap::new();
        for (removal, key) in changes.removals.iter().zip(&keys) {
            let locations = found.entry(*key).or_default();
            let mut kept = 0;
            if !is_keyed {
                locations.retain(|location| !location.is_marked_deleted());
                kept = match locations.len().checked_sub(removal.copies as usize) {
                    Some(remaining) => remaining,
                    // Without a backfill, the target may never have had the row.
                    None if self.table.backfill_mode == BackfillMode::Skipped => 0,
                    None => return Err(missing_rows(self.table)),
                };
            }
            for location in locations.drain(kept..) {
                if self.table.has_soft_deletes() {
                    let of_file: &mut BTreeMap<_, _> = row_metadata.entry(location.file.key.clone()).or_default();
                    of_file.insert(location.row, changes.metadata(removal.row));
                }
                to_delete.push(location);
            }
        }
        if self.table.has_soft_deletes() {
            for file_rows in by_file(std::mem::take(&mut to_delete)) {
                let row_metadata = &row_metadata[&file_rows.0.key];
                self.mark_deleted(file_rows, |row| row_metadata[&row]).await?;
            }
        }
        if is_keyed {
            to_delete.extend(found.into_values().flatten());
        }
        self.delete(by_file(to_delete)).await
    }

    /// Returns the rows of this source table whose value in a metadata column matches a predicate.
    pub async fn select(&mut self, column: &str, predicate: impl Fn(Value) -> bool + Sync) -> Result<Vec<FileRows>> {
        let mut columns = self.projection.columns_named(&[column, metadata::SOURCE]);
        let member = self.projection.member.as_deref();
        let is_own = |rows: &Rows, i| member.is_none_or(|member| rows.value(1, i) == Value::Text(member));
        // For each column of the source table that `only_rows` tests, its index among the columns that are read.
        let mut read_indexes = vec![0; self.table.columns.len()];
        for index in self.only_rows.iter().flat_map(RowMatcher::columns) {
            read_indexes[index] = columns.len();
            columns.extend(self.projection.columns_named(&[&self.table.columns[index].target]));
        }
        let is_wanted = |rows: &Rows, i| {
            self.only_rows.as_ref().is_none_or(|only| only.matches(|index| rows.value(read_indexes[index], i)))
        };
        let mut selected = self
            .pending
            .select(&columns, |rows, i| predicate(rows.value(0, i)) && is_own(rows, i) && is_wanted(rows, i))
            .await?;
        selected.retain_mut(|(file, rows)| {
            if let Some(equal) = self.equal_rows.get(&file.key) {
                *rows -= equal;
            }
            !rows.is_empty()
        });
        Ok(selected)
    }

    pub async fn delete_all(&mut self) -> Result<()> {
        if self.projection.member.is_none() && self.only_rows.is_none() && self.equal_rows.is_empty() {
            self.pending.clear();
            return Ok(());
        }
        let own = self.select_all().await?;
        self.delete(own).await
    }

    pub async fn select_all(&mut self) -> Result<Vec<FileRows>> {
        self.select(metadata::LSN, |_| true).await
    }

    pub async fn select_live(&mut self) -> Result<Vec<FileRows>> {
        self.select(metadata::DELETED, |deleted| deleted != Value::Bool(true)).await
    }

    pub async fn mark_all_deleted(&mut self, metadata: ChangeMetadata) -> Result<()> {
        for file_rows in self.select_live().await? {
            self.mark_deleted(file_rows, |_| metadata).await?;
        }
        Ok(())
    }

    async fn mark_deleted(
        &mut self,
        file_rows: FileRows,
        metadata: impl Fn(u32) -> ChangeMetadata + Sync,
    ) -> Result<()> {
        self.copy_as_deleted(&file_rows, metadata).await?;
        self.pending.delete(file_rows).await
    }

    /// Appends a copy of each of these rows that is marked as deleted.
    pub async fn copy_as_deleted(
        &mut self,
        file_rows: &FileRows,
        metadata: impl Fn(u32) -> ChangeMetadata + Sync,
    ) -> Result<()> {
        let projection = &self.projection;
        let set_deleted = |chunk: super::Chunk| {
            projection.set_metadata_columns(
                chunk.arrays,
                Op::Delete,
                &chunk.rows.into_iter().map(&metadata).collect::<Vec<_>>(),
            )
        };
        self.pending.copy(file_rows, &projection.columns, set_deleted).await
    }

    /// Finds the row that holds each write's unchanged TOAST values. In a table with a history, that is the latest
    /// row with the key.
    pub async fn find_origins(&mut self, changes: &ChangeSet, writes: &[&Write]) -> Result<Vec<RowLocation>> {
        let rows: Vec<_> =
            writes.iter().filter_map(|write| write.image.old_key_row()).map(ChangeRow::removed).collect();
        let keys = self.projection.keys(changes, &rows)?;
        let found = self.locate(&keys).await?.into_iter();
        let last: HashMap<_, _> = found
            .filter_map(|(key, locations)| Some((key, locations.into_iter().max_by_key(|location| location.rank)?)))
            .collect();
        let origin = |key| {
            last.get(key).filter(|location| self.table.has_soft_deletes() || !location.is_marked_deleted()).cloned()
        };
        keys.iter().map(origin).collect::<Option<_>>().ok_or_else(|| missing_rows(self.table))
    }

    /// Writes rows whose unchanged TOAST values are copied from the old rows at `origins`.
    pub async fn write_with_unchanged_toast(
        &mut self,
        changes: &ChangeSet,
        writes: &[&Write],
        origins: Vec<RowLocation>,
    ) -> Result<()> {
        // Each column to copy, as its index in the lake table and its index in the change set.
        let missing =
            self.projection.fields.iter().enumerate().filter_map(|(lake_index, field)| match field.as_ref()?.source {
                FieldSource::Data(i) if writes.iter().any(|write| write.image.row_holding(i).is_none()) => {
                    Some((lake_index, i))
                }
                _ => None,
            });
        let missing: Vec<_> = missing.collect();
        let columns: Vec<_> =
            missing.iter().map(|(lake_index, _)| self.projection.columns[*lake_index].clone()).collect();
        let mut dependents = HashMap::<_, Vec<ChangeRow>>::new();
        for (write, origin) in writes.iter().zip(&origins) {
            dependents.entry((origin.file.key.as_str(), origin.row)).or_default().push(ChangeRow::from(*write));
        }
        for file_rows in by_file(origins.clone()) {
            let mut reader = self.pending.read(&file_rows, &columns).await?;
            while let Some(chunk) = reader.next().await? {
                let mut rows = Vec::new();
                for (i, row) in chunk.rows.iter().enumerate() {
                    rows.extend(dependents[&(file_rows.0.key.as_str(), *row)].iter().map(|dependent| (*dependent, i)));
                }
                let old = as_rows(&chunk.arrays)?;
                let inherited = |i| (0..columns.len()).map(|column| length(old.value(column, i))).sum::<usize>();
                for piece in split_by_size(&rows, |(row, i)| copied_toast_bytes(changes, row) + inherited(*i)) {
                    let arrays =
                        self.projection.arrays(changes, &piece.iter().map(|(row, _)| *row).collect::<Vec<_>>())?;
                    self.pending.write(fill_unchanged_toast(arrays, piece, &missing, &chunk.arrays)?).await?;
                }
            }
        }
        Ok(())
    }
}

/// Fills in each row's unchanged TOAST values from its row of `old`, which has one array for each of `missing`.
fn fill_unchanged_toast(
    mut arrays: Vec<ArrayRef>,
    rows: &[(ChangeRow, usize)],
    missing: &[(usize, usize)],
    old: &[ArrayRef],
) -> Result<Vec<ArrayRef>> {
    for (&(lake_index, source_index), old) in missing.iter().zip(old) {
        let pick = |(own, (row, i)): (usize, &(ChangeRow, usize))| match row
            .image
            .and_then(|image| image.row_holding(source_index))
        {
            Some(_) => (0, own),
            None => (1, *i),
        };
        let picks: Vec<_> = rows.iter().enumerate().map(pick).collect();
        arrays[lake_index] = interleave(&[&*arrays[lake_index], &**old], &picks).map_err(Error::internal)?;
    }
    Ok(arrays)
}

fn missing_rows(table: &Table) -> Error {
    diverged(format!("{} in the target is missing rows that the source has updated or deleted", table.target))
}
