//! Adds and ends the versions of an `Scd2` table, by the rules of [`VersionChange`]. A version ends by being deleted from
//! its file and written again with its `__valid_to`.

use std::collections::{HashMap, HashSet};

use arrow_array::BooleanArray;
use arrow_select::filter::filter;

use super::{
    PendingVersion, as_rows,
    index::keys_of,
    locate::{RowLocation, by_file},
    merge::TableLoader,
    pending::FileRows,
};
use crate::{
    model::{ChangeSet, Error, Result, RowRef, Value, VersionChange, metadata},
    target::{
        layout::{ChangeRow, FieldSource},
        reload_plan::MissingVersions,
    },
};

/// For each current version that a change follows, by its file's key and its row number: that change.
type Successors<'a> = HashMap<(&'a str, u32), &'a VersionChange<'a>>;

impl TableLoader<'_> {
    pub async fn merge_versions(&mut self, changes: &ChangeSet) -> Result<()> {
        let (before_truncate, after_truncate) = changes.version_changes();
        self.apply_version_changes(changes, &before_truncate).await?;
        if let Some(time_us) = changes.truncated_us() {
            for current in self.select_current().await? {
                self.end_versions(current, |_| time_us).await?;
            }
        }
        self.apply_version_changes(changes, &after_truncate).await?;
        self.pending.absorb_tiny_files().await
    }

    async fn apply_version_changes(&mut self, changes: &ChangeSet, list: &[VersionChange<'_>]) -> Result<()> {
        let partial: Vec<_> =
            list.iter().filter(|change| change.needs_values_from_target()).filter_map(|change| change.write).collect();
        // The old versions are located before they are ended. Their files can still be read afterwards.
        let origins = self.find_origins(changes, &partial).await?;
        let keys = self.projection.keys(changes, &list.iter().map(ChangeRow::from).collect::<Vec<_>>())?;
        let latest = self.latest_versions(&keys).await?;

        let followed = list.iter().zip(&keys).filter(|(change, _)| change.validity.is_first);
        let followed = followed.filter_map(|(change, key)| Some((latest.get(key)?, change)));
        let followed: Vec<_> = followed.filter(|(version, _)| version.is_current_version()).collect();
        let mut left_out = self.end_followed_versions(changes, &followed).await?;

        self.projection.later_starts.clear();
        for (change, key) in list.iter().zip(&keys) {
            let earliest_us = latest.get(key).map_or(i64::MIN, RowLocation::latest_time_us);
            if change.validity.to_us.is_some_and(|to_us| to_us <= earliest_us) {
                left_out.insert(change.row);
            } else if change.validity.from_us < earliest_us {
                self.projection.later_starts.insert(change.row, earliest_us);
            }
        }
        let (partial, origins): (Vec<_>, Vec<_>) =
            partial.into_iter().zip(origins).filter(|(write, _)| !left_out.contains(&write.metadata_row)).unzip();
        self.write_with_unchanged_toast(changes, &partial, origins).await?;
        let complete =
            list.iter().filter(|change| !change.needs_values_from_target() && !left_out.contains(&change.row));
        self.write(changes, &complete.filter_map(|change| change.write).collect::<Vec<_>>()).await
    }

    /// Ends each current version as the change that follows it says. Returns the changes that only repeat its values.
    async fn end_followed_versions(
        &mut self,
        changes: &ChangeSet,
        followed: &[(&RowLocation, &VersionChange<'_>)],
    ) -> Result<HashSet<RowRef>> {
        let successors: Successors =
            followed.iter().map(|&(version, change)| ((version.file.key.as_str(), version.row), change)).collect();
        let mut repeats = HashSet::new();
        for (file, rows) in by_file(followed.iter().map(|(version, _)| (*version).clone())) {
            let successor = |row: u32| successors[&(file.key.as_str(), row)];
            repeats.extend(self.find_repeats(changes, &(file.clone(), rows.clone()), successor).await?);
            let ends_at = |row: u32| match successor(row) {
                change if repeats.contains(&change.row) => change.validity.to_us,
                change => Some(change.validity.from_us),
            };
            let ending = rows.iter().filter(|&row| ends_at(row).is_some()).collect();
            self.end_versions((file.clone(), ending), |row| ends_at(row).unwrap_or_default()).await?;
        }
        Ok(repeats)
    }

    /// Returns the changes that have the same values as the versions that they follow.
    async fn find_repeats<'c>(
        &mut self,
        changes: &ChangeSet,
        versions: &FileRows,
        successor: impl Fn(u32) -> &'c VersionChange<'c>,
    ) -> Result<Vec<RowRef>> {
        let (indexes, key) = (self.compared_indexes(), self.table.key_indexes());
        let mut repeats = Vec::new();
        let mut reader = self.pending.read(versions, &self.compared_columns()).await?;
        while let Some(chunk) = reader.next().await? {
            let rows: Vec<_> = chunk.rows.iter().map(|&row| ChangeRow::from(successor(row))).collect();
            let arrays = indexes.iter().map(|&(_, lake_index)| self.projection.array(lake_index, changes, &rows));
            let (old, new) = (as_rows(&chunk.arrays)?, as_rows(&arrays.collect::<Result<Vec<_>>>()?)?);
            for (i, row) in rows.iter().enumerate() {
                let Some(image) = row.image else { continue };
                let has_key_of =
                    |origin| key.iter().all(|&index| changes.value(origin, index) == changes.value(image.row, index));
                let is_same = |(column, &(index, _)): (usize, &(usize, usize))| match image.row_holding(index) {
                    Some(_) => old.value(column, i).is_identical_to(new.value(column, i)),
                    None => image.old_key_row().is_some_and(has_key_of),
                };
                if indexes.iter().enumerate().all(is_same) {
                    repeats.push(row.metadata_row);
                }
            }
        }
        Ok(repeats)
    }

    /// Executes [`crate::target::reload_plan::Merge::AddVersions`], and leaves the staging table empty.
    pub async fn reload_versions(
        &mut self,
        staging: &mut PendingVersion,
        missing: MissingVersions,
        time_us: i64,
    ) -> Result<()> {
        // A partial reload may have the key of a version that does not match its condition.
        let only_rows = self.only_rows.take();
        let current = self.select_current().await?;
        self.keep_equal_rows(staging, current).await?;
        let others = self.select_current().await?;
        for changed in self.find_replaced(staging, others).await? {
            self.end_versions(changed, |_| time_us).await?;
        }
        self.only_rows = only_rows;

        let mut ending = if missing == MissingVersions::Keep { Vec::new() } else { self.select_current().await? };
        if missing == MissingVersions::EndUnlessAdopted {
            for (adopted_file, adopted) in
                self.select(metadata::TRANSACTION_ORDER, |order| order == Value::Null).await?
            {
                ending
                    .iter_mut()
                    .filter(|(file, _)| file.key == adopted_file.key)
                    .for_each(|(_, rows)| *rows -= &adopted);
            }
        }
        for versions in ending {
            self.end_versions(versions, |_| time_us).await?;
        }
        self.copy_as_new_versions(staging, time_us).await
    }

    async fn copy_as_new_versions(&mut self, staging: &mut PendingVersion, time_us: i64) -> Result<()> {
        let key = self.projection.key();
        // Looking up a key writes out the rows that are being collected, so all starts are found before any row is copied.
        let mut files = Vec::new();
        for file in staging.all_files().await? {
            let file_rows = staging.live_rows(file).await?;
            let mut later_starts = HashMap::new();
            let mut reader = staging.read(&file_rows, &key).await?;
            while let Some(chunk) = reader.next().await? {
                let keys = keys_of(&key, &chunk.arrays)?;
                let latest = self.latest_versions(&keys).await?;
                let times = keys.iter().map(|key| latest.get(key).map_or(i64::MIN, RowLocation::latest_time_us));
                later_starts.extend(chunk.rows.into_iter().zip(times).filter(|&(_, latest_us)| latest_us > time_us));
            }
            files.push((file_rows, later_starts));
        }
        for (file_rows, later_starts) in files {
            let mut reader = staging.read(&file_rows, &self.projection.columns).await?;
            while let Some(mut chunk) = reader.next().await? {
                let starts =
                    chunk.rows.iter().map(|row| Value::Int64(later_starts.get(row).copied().unwrap_or(time_us)));
                self.projection.set_column(&mut chunk.arrays, FieldSource::ValidFrom, starts)?;
                let loaded_at = chunk.rows.iter().map(|_| Value::Int64(self.projection.now));
                self.projection.set_column(&mut chunk.arrays, FieldSource::LoadedAt, loaded_at)?;
                self.pending.write(chunk.arrays).await?;
            }
        }
        staging.clear();
        Ok(())
    }

    async fn select_current(&mut self) -> Result<Vec<FileRows>> {
        self.select(metadata::IS_CURRENT, |is_current| is_current == Value::Bool(true)).await
    }

    async fn latest_versions(&mut self, keys: &[u128]) -> Result<HashMap<u128, RowLocation>> {
        let latest = |(key, versions): (u128, Vec<RowLocation>)| {
            Some((key, versions.into_iter().max_by_key(|version| version.rank)?))
        };
        Ok(self.locate(keys).await?.into_iter().filter_map(latest).collect())
    }

    /// Ends these versions, and removes those that would then last no time. `ends_at` is given a row number.
    async fn end_versions(&mut self, versions: FileRows, ends_at: impl Fn(u32) -> i64) -> Result<()> {
        if versions.1.is_empty() {
            return Ok(());
        }
        let projection = &self.projection;
        let valid_from = projection.index_of(FieldSource::ValidFrom).unwrap_or_default();
        let mut reader = self.pending.read(&versions, &projection.columns).await?;
        while let Some(mut chunk) = reader.next().await? {
            let ends: Vec<_> = chunk.rows.iter().map(|&row| ends_at(row)).collect();
            let starts = as_rows(&chunk.arrays[valid_from..=valid_from])?;
            let has_lasted = |(i, &end)| Some(matches!(starts.value(0, i), Value::Int64(start) if start < end));
            let has_lasted: BooleanArray = ends.iter().enumerate().map(has_lasted).collect();
            let arrays = &mut chunk.arrays;
            projection.set_column(arrays, FieldSource::ValidTo, ends.iter().map(|&end| Value::Int64(end)))?;
            projection.set_column(arrays, FieldSource::IsCurrent, ends.iter().map(|_| Value::Bool(false)))?;
            projection.set_column(arrays, FieldSource::LoadedAt, ends.iter().map(|_| Value::Int64(projection.now)))?;
            if has_lasted.true_count() > 0 {
                let ended = arrays.iter().map(|array| filter(array, &has_lasted).map_err(Error::internal));
                self.pending.write(ended.collect::<Result<_>>()?).await?;
            }
        }
        self.pending.delete(versions).await
    }
}
