//! The changes of tables that stand still, kept apart so that every other table's can expire.
//!
//! What is not loaded never expires, and small changes lie inside the manifests of all tables. So before the floor passes
//! a paused or failed table, its parts of those manifests are copied into a pack under `unloaded`. A pack covers a range
//! of batches for certain generations, and leaves out the batches in which they have no change.

use std::{
    ops::RangeInclusive,
    sync::{Arc, PoisonError},
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    Batch, Entry, Zone,
    envelope::{self, damaged},
    history::{PACK_BYTES, Pack, split_pack},
    journal::parse,
    keys::{self, MANIFESTS, UNLOADED},
    manifest::{Manifest, PartLocation},
};
use crate::model::{BatchId, Generation, Reason, Result};

#[derive(Serialize, Deserialize)]
struct Index {
    generations: Vec<Generation>,
    /// The number and the length of each manifest.
    manifests: Vec<(BatchId, usize)>,
}

pub(super) struct UnloadedPack {
    batches: RangeInclusive<BatchId>,
    generations: Arc<[Generation]>,
    manifests: Pack,
}

impl Zone {
    /// The whole batch, or else what was kept of it. See [`Batch::check_has`].
    pub async fn batch_or_remainder(&self, number: BatchId) -> Result<Arc<Batch>> {
        let open = self.open_unloaded.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if let Some((pack, _)) =
            open.filter(|(pack, whole_from)| number < *whole_from && pack.batches.contains(&number))
        {
            return pack.batch(number);
        }
        let missing = match self.batch(number).await {
            Err(error) if error.reason == Reason::ZoneDamaged => error,
            whole => return whole,
        };
        // Twice, since housekeeping may replace the pack with a longer one in between.
        for _ in 0..2 {
            let packs = self.packs(UNLOADED).await?;
            let Some((batches, object)) = packs.into_iter().rfind(|(batches, _)| batches.contains(&number)) else {
                break;
            };
            if let Some(pack) = self.read_unloaded(batches, &object.key).await?.map(Arc::new) {
                let whole_from = self.first_batch().await?;
                *self.open_unloaded.lock().unwrap_or_else(PoisonError::into_inner) = Some((pack.clone(), whole_from));
                return pack.batch(number);
            }
        }
        Err(missing)
    }

    /// Copies the changes of these generations out of the batches from the present floor up to the new one.
    pub(super) async fn keep_unloaded(&self, generations: Vec<Generation>, new_floor: BatchId) -> Result<()> {
        let floor = self.state().floor.max(1);
        let (kept, unrecorded): (Vec<_>, Vec<_>) =
            self.packs(UNLOADED).await?.into_iter().partition(|(batches, _)| *batches.end() < floor);
        self.store.delete(unrecorded.into_iter().map(|(_, object)| object.key).collect()).await?;
        if generations.is_empty() || new_floor <= floor {
            return Ok(());
        }

        // A small pack is written again with more in it, so that a long pause makes few objects.
        let (mut first, mut manifests) = (floor, Pack::new());
        if let Some((batches, object)) = kept.last().filter(|(batches, _)| batches.end() + 1 == floor)
            && object.bytes < PACK_BYTES as u64 / 32
            && let Some(last) = self.read_unloaded(batches.clone(), &object.key).await?
            && *last.generations == *generations
        {
            (first, manifests) = (*batches.start(), last.manifests);
        }
        let mut bytes: usize = manifests.values().map(Bytes::len).sum();
        for number in floor..new_floor {
            let remainder = match self.batch(number).await {
                // It reads as damaged again, for the tables that need it.
                Err(error) if error.reason == Reason::ZoneDamaged => Some(Bytes::new()),
                batch => batch?.remainder(&generations)?,
            };
            bytes += remainder.as_ref().map_or(0, Bytes::len);
            manifests.extend(remainder.map(|remainder| (number, remainder)));
            if bytes >= PACK_BYTES || number + 1 == new_floor {
                let lengths = manifests.iter().map(|(&number, manifest)| (number, manifest.len()));
                let index = Index { generations: generations.clone(), manifests: lengths.collect() };
                let joined = std::mem::take(&mut manifests).into_values().collect::<Vec<_>>().concat();
                self.write_pack(&keys::pack(UNLOADED, first..=number), &index, joined).await?;
                (first, bytes) = (number + 1, 0);
            }
        }
        Ok(())
    }

    /// Deletes the packs that no table needs any more, and those that a longer one has replaced.
    pub(super) async fn expire_unloaded(&self) -> Result<()> {
        self.open_unloaded.lock().unwrap_or_else(PoisonError::into_inner).take();
        let first_needed = {
            let state = self.state();
            state.tables.values().chain(&state.superseded).filter_map(|log| log.behind_from).min()
        };
        let packs = self.packs(UNLOADED).await?;
        let mut spent = Vec::new();
        for (position, (batches, object)) in packs.iter().enumerate() {
            let is_replaced = packs.get(position + 1).is_some_and(|(next, _)| next.start() == batches.start());
            if is_replaced || first_needed.is_none_or(|first| *batches.end() < first) {
                spent.push(object.key.clone());
            }
        }
        self.store.delete(spent).await
    }

    async fn read_unloaded(&self, batches: RangeInclusive<BatchId>, key: &str) -> Result<Option<UnloadedPack>> {
        let Some(object) = self.store.get(key).await? else { return Ok(None) };
        let (Index { generations, manifests }, compressed) = envelope::open(key, &object)?;
        Ok(Some(UnloadedPack {
            batches,
            generations: generations.into(),
            manifests: split_pack(key, manifests, &compressed)?,
        }))
    }
}

impl UnloadedPack {
    fn batch(&self, number: BatchId) -> Result<Arc<Batch>> {
        let batch = match self.manifests.get(&number) {
            Some(object) => parse(number, Some(object.clone()))?,
            None => {
                Batch { manifest: Manifest { batch: number, ..Manifest::default() }, inline: Bytes::new(), only: None }
            }
        };
        Ok(Arc::new(Batch { only: Some(self.generations.clone()), ..batch }))
    }
}

impl Batch {
    /// Fails if this is the remainder of a batch, and was kept for other generations.
    pub fn check_has(&self, generation: Generation) -> Result<()> {
        match &self.only {
            Some(only) if !only.contains(&generation) => {
                Err(damaged(&keys::numbered(MANIFESTS, self.manifest.batch), "is missing"))
            }
            _ => Ok(()),
        }
    }

    /// A manifest with only the changes of these generations. None if it has none.
    fn remainder(&self, generations: &[Generation]) -> Result<Option<Bytes>> {
        let Manifest { zone, batch, writer, written_ms, entries, parts } = &self.manifest;
        let wanted = parts.iter().filter(|part| part.is_changes() && generations.contains(&part.generation));
        let (mut parts, mut inline, mut offset) = (wanted.cloned().collect::<Vec<_>>(), Vec::new(), 0);
        if parts.is_empty() {
            return Ok(None);
        }
        for part in parts.iter_mut().filter(|part| part.file().is_none()) {
            let (_, bytes) = self.inline_file(part);
            part.location = PartLocation::Inline(offset);
            offset += bytes.len() as u64;
            inline.push(bytes);
        }
        let entries = entries.iter().filter(|entry| matches!(entry, Entry::Captured { .. })).cloned().collect();
        let manifest =
            Manifest { zone: zone.clone(), batch: *batch, writer: *writer, written_ms: *written_ms, entries, parts };
        envelope::seal(&keys::numbered(MANIFESTS, *batch), &manifest, &inline).map(Some)
    }
}
