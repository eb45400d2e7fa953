//! Packs the manifests that are already loaded, so that a restore or a change of position can still read them.
//!
//! Two days of one-second batches would be too many objects to list, so manifests are copied into packs before they are
//! deleted. A pack holds an index, and the unchanged bytes of its manifests compressed together.

use std::{
    collections::BTreeMap,
    ops::RangeInclusive,
    sync::{Arc, PoisonError},
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, stream};
use serde::Serialize;
use tokio::sync::{RwLockReadGuard, RwLockWriteGuard};

use super::{
    Zone,
    envelope::{self, damaged},
    keys::{self, HISTORY, MANIFESTS},
};
use crate::{
    model::{BatchId, Error, Result},
    storage::Object,
};

pub(super) const PACK_BYTES: usize = 8 << 20;

/// The stored bytes of each manifest in a pack.
pub(super) type Pack = BTreeMap<BatchId, Bytes>;

impl Zone {
    /// Packs the manifests before `floor` that are not in a pack yet.
    pub(super) async fn pack_manifests(&self, floor: BatchId) -> Result<()> {
        let last_packed = self.list_packs(HISTORY).await?.last().map_or(0, |(batches, _)| *batches.end());
        let numbers = (last_packed + 1).max(self.state().floor)..floor;
        let read = |number| async move { (number, self.store.get(&keys::numbered(MANIFESTS, number)).await) };
        let mut manifests = stream::iter(numbers).map(read).buffered(4);
        let mut index = Vec::new();
        let mut bytes = Vec::new();
        while let Some((number, object)) = manifests.next().await {
            let object = object?.unwrap_or_default();
            index.push((number, object.len()));
            bytes.extend_from_slice(&object);
            if bytes.len() >= PACK_BYTES || number + 1 == floor {
                let key = keys::pack(HISTORY, number + 1 - index.len() as BatchId..=number);
                self.write_pack(&key, &index, std::mem::take(&mut bytes)).await?;
                index.clear();
            }
        }
        Ok(())
    }

    pub(super) async fn write_pack(&self, key: &str, index: &impl Serialize, manifests: Vec<u8>) -> Result<()> {
        let compressed = tokio::task::spawn_blocking(move || compress_manifests(&manifests)).await;
        let compressed = compressed.map_err(Error::internal)??;
        self.store.put(key, envelope::seal(key, index, &[compressed])?).await
    }

    /// Deletes the packs that have no batch after `last`.
    pub(super) async fn delete_packs_through(&self, last: BatchId) -> Result<()> {
        self.cached_pack.lock().unwrap_or_else(PoisonError::into_inner).take();
        let expired = self.list_packs(HISTORY).await?.into_iter().filter(|(batches, _)| *batches.end() <= last);
        self.store.delete(expired.map(|(_, pack)| pack.key).collect()).await
    }

    /// Waits until nothing reads the history. It does not queue for the lock, because new readers would wait behind it.
    pub(super) async fn without_history_readers(&self) -> RwLockWriteGuard<'_, ()> {
        loop {
            if let Ok(guard) = self.history_lock.try_write() {
                return guard;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// Stops history from expiring until the guard drops, unless the volume runs short of space.
    pub async fn keep_history(&self) -> RwLockReadGuard<'_, ()> {
        self.history_lock.read().await
    }

    /// Returns the oldest batch from which all later ones can still be read.
    pub async fn first_batch(&self) -> Result<BatchId> {
        let mut first = self.state().floor.max(1);
        for (batches, _) in self.list_packs(HISTORY).await?.into_iter().rev() {
            if batches.contains(&(first - 1)) {
                first = *batches.start();
            }
        }
        Ok(first)
    }

    /// Returns the bytes of a manifest below the floor, if a pack has it.
    pub(super) async fn read_packed_manifest(&self, number: BatchId) -> Result<Option<Bytes>> {
        if number >= self.state().floor {
            return Ok(None);
        }
        let cached = self.cached_pack.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if let Some(manifest) = cached.as_ref().and_then(|pack| pack.get(&number)) {
            return Ok(Some(manifest.clone()));
        }
        let found = self.list_packs(HISTORY).await?.into_iter().find(|(batches, _)| batches.contains(&number));
        let Some((_, Object { key, .. })) = found else { return Ok(None) };
        let Some(object) = self.store.get(&key).await? else { return Ok(None) };
        let pack =
            Arc::new(tokio::task::spawn_blocking(move || decode_pack(&key, &object)).await.map_err(Error::internal)??);
        *self.cached_pack.lock().unwrap_or_else(PoisonError::into_inner) = Some(pack.clone());
        Ok(pack.get(&number).cloned())
    }

    pub(super) async fn list_packs(&self, folder: &str) -> Result<Vec<(RangeInclusive<BatchId>, Object)>> {
        let objects = self.store.list(folder, None).await?.into_iter();
        Ok(objects.filter_map(|object| Some((keys::parse_pack_range(&object.key)?, object))).collect())
    }
}

pub(super) fn compress_manifests(manifests: &[u8]) -> Result<Bytes> {
    zstd::bulk::compress(manifests, 1).map(Bytes::from).map_err(Error::internal)
}

pub(super) fn decode_pack(key: &str, object: &Bytes) -> Result<Pack> {
    let (index, compressed) = envelope::open(key, object)?;
    split_pack(key, index, &compressed)
}

/// Decompresses a pack and splits it into manifests. `index` has the number and the length of each.
pub(super) fn split_pack(key: &str, index: Vec<(BatchId, usize)>, compressed: &Bytes) -> Result<Pack> {
    let length = index.iter().map(|(_, length)| length).sum();
    let bytes = zstd::bulk::decompress(compressed, length).ok().filter(|bytes| bytes.len() == length);
    let mut bytes = Bytes::from(bytes.ok_or_else(|| damaged(key, "cannot be decompressed"))?);
    // Each manifest is copied, because a slice would keep the whole pack in memory while its batch is in use.
    Ok(index.into_iter().map(|(number, length)| (number, Bytes::copy_from_slice(&bytes.split_to(length)))).collect())
}
