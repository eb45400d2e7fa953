//! Copies the unloaded changes of stalled tables out of the journal, so that the other tables' changes can expire.
//!
//! A change must never expire before it is loaded. But small changes are stored inside manifests that all tables share,
//! so one paused or failed table would keep every manifest. Before the floor passes such a table, its parts of those
//! manifests are therefore copied into a pack under `unloaded`. A pack covers a range of batches for a set of
//! generations, and omits the batches in which they have no changes.

use std::{
    ops::RangeInclusive,
    sync::{Arc, PoisonError},
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    Batch, Entry, Zone,
    envelope::{self, damaged},
    journal::parse_batch,
    keys::{self, MANIFESTS, UNLOADED},
    manifest::{Manifest, PartLocation},
    manifest_packs::{PACK_BYTES, Pack, split_pack},
};
use crate::model::{BatchId, Generation, Reason, Result};

#[derive(Serialize, Deserialize)]
pub(super) struct PackIndex {
    pub generations: Vec<Generation>,
    /// The number and the length of each manifest.
    pub manifests: Vec<(BatchId, usize)>,
}

pub(super) struct UnloadedPack {
    batches: RangeInclusive<BatchId>,
    generations: Arc<[Generation]>,
    manifests: Pack,
}

impl Zone {
    /// Returns the whole batch if it is still kept, and otherwise the unloaded changes that were copied from it. Call
    /// [`Batch::check_covers`] before you rely on it for a generation.
    pub async fn batch_or_unloaded_changes(&self, number: BatchId) -> Result<Arc<Batch>> {
        let cached = self.cached_unloaded_pack.lock().unwrap_or_else(PoisonError::into_inner).clone();
        if let Some((pack, _)) =
            cached.filter(|(pack, whole_from)| number < *whole_from && pack.batches.contains(&number))
        {
            return pack.batch(number);
        }
        let missing = match self.batch(number).await {
            Err(error) if error.reason == Reason::ZoneDamaged => error,
            whole => return whole,
        };
        // Try twice, because housekeeping may replace the pack with a longer one between the listing and the read.
        for _ in 0..2 {
            let packs = self.list_packs(UNLOADED).await?;
            let Some((batches, object)) = packs.into_iter().rfind(|(batches, _)| batches.contains(&number)) else {
                break;
            };
            if let Some(pack) = self.read_unloaded(batches, &object.key).await?.map(Arc::new) {
                let whole_from = self.first_batch().await?;
                *self.cached_unloaded_pack.lock().unwrap_or_else(PoisonError::into_inner) =
                    Some((pack.clone(), whole_from));
                return pack.batch(number);
            }
        }
        Err(missing)
    }

    /// Copies the changes of these generations out of the batches from the current floor up to the new one.
    pub(super) async fn pack_unloaded(&self, generations: Vec<Generation>, new_floor: BatchId) -> Result<()> {
        let floor = self.state().floor.max(1);
        // A pack that reaches the floor was left by a round that failed before it committed.
        let (kept, unrecorded): (Vec<_>, Vec<_>) =
            self.list_packs(UNLOADED).await?.into_iter().partition(|(batches, _)| *batches.end() < floor);
        self.store.delete(unrecorded.into_iter().map(|(_, object)| object.key).collect()).await?;
        if generations.is_empty() || new_floor <= floor {
            return Ok(());
        }

        // If the last pack is small, it is rewritten with the new batches added, so that a long pause creates few
        // objects.
        let mut first = floor;
        let mut manifests = Pack::new();
        if let Some((batches, object)) = kept.last().filter(|(batches, _)| batches.end() + 1 == floor)
            && object.bytes < PACK_BYTES as u64 / 32
            && let Some(last) = self.read_unloaded(batches.clone(), &object.key).await?
            && *last.generations == *generations
        {
            first = *batches.start();
            manifests = last.manifests;
        }
        let mut bytes: usize = manifests.values().map(Bytes::len).sum();
        for number in floor..new_floor {
            let remainder = match self.batch(number).await {
                // An empty manifest is also read as damaged, so the tables that need this batch still get the error.
                Err(error) if error.reason == Reason::ZoneDamaged => Some(Bytes::new()),
                batch => batch?.encode_changes_of(&generations)?,
            };
            if let Some(remainder) = remainder {
                bytes += remainder.len();
                manifests.insert(number, remainder);
            }
            if bytes >= PACK_BYTES || number + 1 == new_floor {
                let lengths = manifests.iter().map(|(&number, manifest)| (number, manifest.len()));
                let index = PackIndex { generations: generations.clone(), manifests: lengths.collect() };
                let joined = std::mem::take(&mut manifests).into_values().collect::<Vec<_>>().concat();
                self.write_pack(&keys::pack(UNLOADED, first..=number), &index, joined).await?;
                first = number + 1;
                bytes = 0;
            }
        }
        Ok(())
    }

    /// Deletes the packs that no table needs any more, and those that a longer one has replaced.
    pub(super) async fn expire_unloaded(&self) -> Result<()> {
        self.cached_unloaded_pack.lock().unwrap_or_else(PoisonError::into_inner).take();
        let first_needed = {
            let state = self.state();
            state.tables.values().chain(&state.superseded).filter_map(|generation| generation.unloaded_from).min()
        };
        let packs = self.list_packs(UNLOADED).await?;
        let mut expired = Vec::new();
        for (index, (batches, object)) in packs.iter().enumerate() {
            let is_replaced = packs.get(index + 1).is_some_and(|(next, _)| next.start() == batches.start());
            if is_replaced || first_needed.is_none_or(|first| *batches.end() < first) {
                expired.push(object.key.clone());
            }
        }
        self.store.delete(expired).await
    }

    async fn read_unloaded(&self, batches: RangeInclusive<BatchId>, key: &str) -> Result<Option<UnloadedPack>> {
        let Some(object) = self.store.get(key).await? else { return Ok(None) };
        let (PackIndex { generations, manifests }, compressed) = envelope::open(key, &object)?;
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
            Some(object) => parse_batch(number, Some(object.clone()))?,
            None => Batch {
                manifest: Manifest { batch: number, ..Manifest::default() },
                inline: Bytes::new(),
                kept_generations: None,
            },
        };
        Ok(Arc::new(Batch { kept_generations: Some(self.generations.clone()), ..batch }))
    }
}

impl Batch {
    /// Fails if the whole batch has expired, and this generation's changes were not among those that were kept.
    pub fn check_covers(&self, generation: Generation) -> Result<()> {
        match &self.kept_generations {
            Some(kept_generations) if !kept_generations.contains(&generation) => {
                Err(damaged(&keys::numbered(MANIFESTS, self.manifest.batch), "is missing"))
            }
            _ => Ok(()),
        }
    }

    /// Encodes a manifest with only the changes of these generations. Returns `None` if they have none in this batch.
    fn encode_changes_of(&self, generations: &[Generation]) -> Result<Option<Bytes>> {
        let Manifest { zone_id: zone, batch, writer, written_ms, entries, parts } = &self.manifest;
        let wanted = parts.iter().filter(|part| part.is_changes() && generations.contains(&part.generation));
        let mut parts: Vec<_> = wanted.cloned().collect();
        if parts.is_empty() {
            return Ok(None);
        }
        let mut inline = Vec::new();
        let mut offset = 0;
        for part in parts.iter_mut().filter(|part| part.file().is_none()) {
            let (_, bytes) = self.inline_file(part);
            part.location = PartLocation::Inline(offset);
            offset += bytes.len() as u64;
            inline.push(bytes);
        }
        let entries = entries.iter().filter(|entry| matches!(entry, Entry::Captured { .. })).cloned().collect();
        let manifest =
            Manifest { zone_id: zone.clone(), batch: *batch, writer: *writer, written_ms: *written_ms, entries, parts };
        envelope::seal(&keys::numbered(MANIFESTS, *batch), &manifest, &inline).map(Some)
    }
}
