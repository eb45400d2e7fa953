//! Finds a table's rows by key, and keeps the key index up to date for that.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use roaring::RoaringBitmap;

use super::{
    Chunk, DataFile, LakeColumn, PendingVersion, as_rows,
    index::{IndexEntry, KeyIndex, file_id, keys_of},
    pending::FileRows,
};
use crate::model::{Result, Value, metadata};

#[derive(Clone)]
pub struct RowLocation {
    pub file: Arc<DataFile>,
    pub row: u32,
    /// Higher for a later row. It is even if the row's `__deleted` is true or its `__is_current` is false.
    pub rank: i64,
}

impl RowLocation {
    pub fn is_marked_deleted(&self) -> bool {
        self.rank & 1 == 0
    }

    pub fn transaction_order(&self) -> i64 {
        self.rank >> 1
    }

    pub fn is_current_version(&self) -> bool {
        !self.is_marked_deleted()
    }

    /// The end of this version, or its start if it is current.
    pub fn latest_time_us(&self) -> i64 {
        self.rank >> 1
    }
}

impl PendingVersion {
    /// Returns the rows that have each of these keys. Keys that the table does not have are left out.
    pub async fn locate(
        &mut self,
        folder: &str,
        key: &[LakeColumn],
        keys: &[u128],
    ) -> Result<HashMap<u128, Vec<RowLocation>>> {
        if keys.is_empty() {
            return Ok(HashMap::new());
        }
        let mut keys = keys.to_vec();
        keys.sort_unstable();
        let mut entries = None;
        // A damaged index resets itself, so the second attempt rebuilds it.
        for _ in 0..2 {
            if entries.is_none()
                && let Some(index) = self.update_index(folder, key).await?
            {
                entries = index.find(&keys).await?;
            }
        }
        let entries = entries.ok_or_else(|| super::position_moved(&self.name))?;

        let files: HashMap<_, _> = self.files.values().map(|file| (file_id(&file.key), file.clone())).collect();
        let hit: HashSet<_> = entries.iter().map(|entry| entry.file).collect();
        let hit: Vec<_> = hit.iter().filter_map(|file| files.get(file).cloned()).collect();
        self.read_deleted(&hit).await?;
        let mut locations = HashMap::<_, Vec<_>>::new();
        for IndexEntry { key, file, row, rank } in entries {
            let is_live = |file: &&Arc<DataFile>| self.deleted.get(&file.key).is_none_or(|rows| !rows.contains(row));
            if let Some(file) = files.get(&file).filter(is_live) {
                locations.entry(key).or_default().push(RowLocation { file: file.clone(), row, rank });
            }
        }
        Ok(locations)
    }

    /// Adds the files that the index does not cover yet. Returns `None` if the index was damaged and has been reset.
    pub async fn update_index(&mut self, folder: &str, key: &[LakeColumn]) -> Result<Option<&mut KeyIndex>> {
        let has_versions = self.has_versions;
        let ranked: &[&str] = match has_versions {
            true => &[metadata::IS_CURRENT, metadata::VALID_FROM, metadata::VALID_TO],
            false => &[metadata::DELETED, metadata::TRANSACTION_ORDER],
        };
        let ranked =
            ranked.iter().map(|name| self.schema.index_of(name)).collect::<Option<Vec<_>>>().unwrap_or_default();
        let columns: Vec<_> = key.iter().chain(ranked.iter().map(|&i| &self.schema.columns[i])).cloned().collect();
        // The index is taken out of `self` so that an error drops it, because it may then cover only part of a file.
        let mut index = match self.index.take().filter(|index| index.matches(folder, &columns)) {
            Some(index) => index,
            None => KeyIndex::open(&self.root, folder.into(), &columns).await?,
        };
        index.has_versions = has_versions;
        let files: Vec<_> = self.all_files().await?.into_iter().map(|file| (file_id(&file.key), file)).collect();
        let live = files.iter().map(|(id, _)| *id).collect();
        index.retain_files(&live);
        for (id, file) in files {
            if index.covers(id) {
                continue;
            }
            let rows = file.all_rows();
            let mut reader = self.read(&(file, rows), &columns).await?;
            while let Some(chunk) = reader.next().await? {
                index.add(entries(id, key, &chunk, has_versions)?).await?;
            }
            if !index.end_file(id, &live).await? {
                self.index = Some(index);
                return Ok(None);
            }
        }
        Ok(Some(self.index.insert(index)))
    }
}

/// Returns a chunk's index entries. The chunk has the key columns, optionally followed by those that give the rank.
fn entries(file: u64, key: &[LakeColumn], chunk: &Chunk, has_versions: bool) -> Result<Vec<IndexEntry>> {
    let (keys, ranks) = chunk.arrays.split_at(key.len());
    let ranks = (!ranks.is_empty()).then(|| as_rows(ranks)).transpose()?;
    let rank = |i| {
        let Some(ranks) = &ranks else { return 1 };
        let is_set = ranks.value(0, i) == Value::Bool(true);
        let (number, is_live) = match has_versions {
            true => (ranks.value(if is_set { 1 } else { 2 }, i), is_set),
            false => (ranks.value(1, i), !is_set),
        };
        if let Value::Int64(number) = number { number.wrapping_mul(2) + i64::from(is_live) } else { 1 }
    };
    let numbered = keys_of(key, keys)?.into_iter().zip(&chunk.rows).enumerate();
    Ok(numbered.map(|(i, (key, &row))| IndexEntry { key, file, row, rank: rank(i) }).collect())
}

pub fn by_file(locations: impl IntoIterator<Item = RowLocation>) -> Vec<FileRows> {
    let mut file_rows = HashMap::<_, FileRows>::new();
    for RowLocation { file, row, .. } in locations {
        file_rows.entry(Arc::as_ptr(&file) as usize).or_insert((file, RoaringBitmap::new())).1.insert(row);
    }
    file_rows.into_values().collect()
}
