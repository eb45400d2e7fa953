//! Loaded manifests, kept for going back.
//!
//! Two days of one-second batches are too many objects to list, so they are packed before they are deleted. A pack is
//! an index and the manifests' own bytes, compressed together.

use std::{
    collections::BTreeMap,
    ops::RangeInclusive,
    sync::{Arc, PoisonError},
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, stream};
use serde::Serialize;
use tokio::sync::RwLockReadGuard;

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

pub(super) type Pack = BTreeMap<BatchId, Bytes>;

impl Zone {
    /// Packs the manifests before `floor` that are in no pack yet.
    pub(super) async fn pack(&self, floor: BatchId) -> Result<()> {
        let packed = self.packs(HISTORY).await?.last().map_or(0, |(batches, _)| *batches.end());
        let numbers = (packed + 1).max(self.state().floor)..floor;
        let read = |number| async move { (number, self.store.get(&keys::numbered(MANIFESTS, number)).await) };
        let mut manifests = stream::iter(numbers).map(read).buffered(4);
        let (mut index, mut bytes) = (Vec::new(), Vec::new());
        while let Some((number, object)) = manifests.next().await {
            let object = object?.unwrap_or_default();
            index.push((number, object.len()));
            bytes.extend_from_slice(&object);
            if bytes.len() >= PACK_BYTES || number + 1 == floor {
                let (index, bytes) = (std::mem::take(&mut index), std::mem::take(&mut bytes));
                let key = keys::pack(HISTORY, number + 1 - index.len() as BatchId..=number);
                self.write_pack(&key, &index, bytes).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn write_pack(&self, key: &str, index: &impl Serialize, manifests: Vec<u8>) -> Result<()> {
        let compressed = tokio::task::spawn_blocking(move || zstd::bulk::compress(&manifests, 1)).await;
        let compressed = compressed.map_err(Error::internal)?.map_err(Error::internal)?;
        self.store.put(key, envelope::seal(key, index, &[compressed.into()])?).await
    }

    /// Deletes the packs that are older than `retention`.
    pub(super) async fn expire_packs(&self, retention: Option<Duration>) -> Result<()> {
        self.open_pack.lock().unwrap_or_else(PoisonError::into_inner).take();
        let packs = self.packs(HISTORY).await?.into_iter().map(|(_, object)| object);
        let old = packs.filter(|pack| retention.is_some_and(|most| pack.age() >= most));
        self.store.delete(old.map(|pack| pack.key).collect()).await
    }

    /// Nothing expires while this is held, unless the volume is short of room.
    pub async fn keep_history(&self) -> RwLockReadGuard<'_, ()> {
        self.history.read().await
    }

    /// The batch from which none is missing.
    pub async fn first_batch(&self) -> Result<BatchId> {
        let floor = self.state().floor.max(1);
        let packs = self.packs(HISTORY).await?.into_iter().rev();
        Ok(packs
            .fold(floor, |first, (batches, _)| if batches.contains(&(first - 1)) { *batches.start() } else { first }))
    }

    pub(super) async fn unpack(&self, number: BatchId) -> Result<Option<Bytes>> {
        if number >= self.state().floor {
            return Ok(None);
        }
        let open = self.open_pack.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if let Some(manifest) = open.as_ref().and_then(|pack| pack.get(&number)) {
            return Ok(Some(manifest.clone()));
        }
        let found = self.packs(HISTORY).await?.into_iter().find(|(batches, _)| batches.contains(&number));
        let Some((_, Object { key, .. })) = found else { return Ok(None) };
        let Some(object) = self.store.get(&key).await? else { return Ok(None) };
        let pack =
            Arc::new(tokio::task::spawn_blocking(move || open_pack(&key, &object)).await.map_err(Error::internal)??);
        *self.open_pack.lock().unwrap_or_else(PoisonError::into_inner) = Some(pack.clone());
        Ok(pack.get(&number).cloned())
    }

    pub(super) async fn packs(&self, folder: &str) -> Result<Vec<(RangeInclusive<BatchId>, Object)>> {
        let objects = self.store.list(folder, None).await?.into_iter();
        Ok(objects.filter_map(|object| Some((keys::packed(&object.key)?, object))).collect())
    }
}

fn open_pack(key: &str, object: &Bytes) -> Result<Pack> {
    let (index, compressed) = envelope::open(key, object)?;
    split_pack(key, index, &compressed)
}

/// `index` has the number and the length of each manifest.
pub(super) fn split_pack(key: &str, index: Vec<(BatchId, usize)>, compressed: &Bytes) -> Result<Pack> {
    let length = index.iter().map(|(_, length)| length).sum();
    let bytes = zstd::bulk::decompress(compressed, length).ok().filter(|bytes| bytes.len() == length);
    let mut bytes = Bytes::from(bytes.ok_or_else(|| damaged(key, "cannot be unpacked"))?);
    // A slice would keep the whole pack in memory for as long as its batch is in use.
    Ok(index.into_iter().map(|(number, length)| (number, Bytes::copy_from_slice(&bytes.split_to(length)))).collect())
}
