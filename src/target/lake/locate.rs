//! Finding a table's rows by their keys.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use roaring::RoaringBitmap;

use super::{
    Chunk, DataFile, Draft, Stored,
    draft::Picked,
    index::{Entry, Index, file_id, keys_of},
    view,
};
use crate::model::{Result, Value, metadata};

#[derive(Clone)]
pub struct Spot {
    pub file: Arc<DataFile>,
    pub row: u32,
    /// Higher for a later row, and odd unless the row is marked as deleted.
    pub rank: i64,
}

impl Draft {
    /// Where the table has each of these keys, if it does.
    pub async fn locate(&mut self, folder: &str, key: &[Stored], keys: &[u128]) -> Result<HashMap<u128, Vec<Spot>>> {
        if keys.is_empty() {
            return Ok(HashMap::new());
        }
        let mut keys = keys.to_vec();
        keys.sort_unstable();
        let mut entries = None;
        for _ in 0..2 {
            if entries.is_none()
                && let Some(index) = self.cover(folder, key).await?
            {
                entries = index.find(&keys).await?;
            }
        }
        let entries = entries.ok_or_else(|| super::moved(&self.name))?;

        let files: HashMap<_, _> = self.files.values().map(|file| (file_id(&file.key), file.clone())).collect();
        let hit: HashSet<_> = entries.iter().map(|entry| entry.file).collect();
        let hit: Vec<_> = hit.iter().filter_map(|file| files.get(file).cloned()).collect();
        self.read_deleted(&hit).await?;
        let mut spots = HashMap::<_, Vec<_>>::new();
        for Entry { key, file, row, rank } in entries {
            let is_live = |file: &&Arc<DataFile>| self.deleted.get(&file.key).is_none_or(|rows| !rows.contains(row));
            if let Some(file) = files.get(&file).filter(is_live) {
                spots.entry(key).or_default().push(Spot { file: file.clone(), row, rank });
            }
        }
        Ok(spots)
    }

    /// Brings the index up to date with the files. None if it had to start over.
    pub async fn cover(&mut self, folder: &str, key: &[Stored]) -> Result<Option<&mut Index>> {
        let ranked = [metadata::DELETED, metadata::TRANSACTION_ORDER].map(|name| self.schema.position(name));
        let ranked = ranked.into_iter().collect::<Option<Vec<_>>>().unwrap_or_default();
        let columns: Vec<_> = key.iter().chain(ranked.iter().map(|&at| &self.schema.columns[at])).cloned().collect();
        // An error may leave it with part of a file, and then it is dropped.
        let mut index = match self.index.take().filter(|index| index.is(folder, &columns)) {
            Some(index) => index,
            None => Index::open(&self.site, folder.into(), &columns).await?,
        };
        let files: Vec<_> = self.all_files().await?.into_iter().map(|file| (file_id(&file.key), file)).collect();
        let live = files.iter().map(|(id, _)| *id).collect();
        index.forget_all_but(&live);
        for (id, file) in files {
            if index.covers(id) {
                continue;
            }
            let rows = file.all_rows();
            let mut reader = self.read(&(file, rows), &columns).await?;
            while let Some(chunk) = reader.next().await? {
                index.add(entries(id, key, &chunk)?).await?;
            }
            if !index.end_file(id, &live).await? {
                self.index = Some(index);
                return Ok(None);
            }
        }
        Ok(Some(self.index.insert(index)))
    }
}

/// The chunk has the key's columns, and perhaps `__deleted` and `__transaction_order`.
fn entries(file: u64, key: &[Stored], chunk: &Chunk) -> Result<Vec<Entry>> {
    let (keys, ranks) = chunk.arrays.split_at(key.len());
    let ranks = (!ranks.is_empty()).then(|| view(ranks)).transpose()?;
    let rank = |at| match ranks.as_ref().map(|ranks| (ranks.value(0, at), ranks.value(1, at))) {
        Some((deleted, Value::Int64(order))) => order.wrapping_mul(2) + i64::from(deleted != Value::Bool(true)),
        _ => 1,
    };
    let numbered = keys_of(key, keys)?.into_iter().zip(&chunk.rows).enumerate();
    Ok(numbered.map(|(at, (key, &row))| Entry { key, file, row, rank: rank(at) }).collect())
}

pub fn by_file(spots: impl IntoIterator<Item = Spot>) -> Vec<Picked> {
    let mut picked = HashMap::<_, Picked>::new();
    for Spot { file, row, .. } in spots {
        picked.entry(Arc::as_ptr(&file) as usize).or_insert((file, RoaringBitmap::new())).1.insert(row);
    }
    picked.into_values().collect()
}
