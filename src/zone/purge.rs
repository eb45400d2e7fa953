//! Removes the earlier values of hidden columns from everything that the zone keeps.
//!
//! Each object is replaced in place and atomically, so the purge can run beside the loader, and can simply begin again
//! after a crash. The journal records it as done only at the end.
//!
//! Housekeeping copies values from manifests into packs and into data files. So the manifests are purged first, and the
//! copies only once no more can be made from an unpurged original.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;

use super::{
    Batch, Entry, PurgeRequest, Zone, ZoneState, envelope,
    history_scan::OnDamage,
    journal::parse_batch,
    keys::{self, BASES, DATA, HISTORY, MANIFESTS, UNLOADED},
    manifest::PartLocation,
    manifest_packs::{Pack, compress_manifests, decode_pack, split_pack},
    purged_file::{HiddenColumns, purge_file},
    unloaded_packs::PackIndex,
};
use crate::model::{
    BatchId, ColumnId, Error, Generation, Reason, Result, Table, calendar::now_ms, testing::crash_point,
};

/// The requests that one pass over the zone carries out.
struct Purge {
    /// By the folder of their table.
    requests: BTreeMap<String, Vec<PurgeRequest>>,
    /// The columns to remove from each generation whose definition is known, by its table's folder and its number.
    columns: BTreeMap<(String, Generation), BTreeSet<ColumnId>>,
    last_batch: BatchId,
}

impl Zone {
    /// Carries out the purges that can be done now, and returns their requests.
    pub async fn purge_hidden_columns(&self) -> Result<Vec<PurgeRequest>> {
        let written_through = self.oldest_uncommitted_write();
        let requests: Vec<_> = {
            let state = self.state();
            let pending = state.purges.iter().filter(|request| request.done_ms.is_none());
            pending.filter(|it| it.batch <= written_through && !must_wait(it, &state)).cloned().collect()
        };
        let Some(requested_ms) = requests.iter().map(|request| request.requested_ms).max() else { return Ok(requests) };
        let purge = Arc::new(self.plan_purge(&requests).await?);

        for object in self.store.list(MANIFESTS, None).await? {
            if let Some(number) = keys::parse_number(&object.key).filter(|number| *number <= purge.last_batch) {
                let purge = purge.clone();
                self.replace(&object.key, move |object| purge.manifest(number, object)).await?;
            }
        }
        self.forget_cached_batches();
        crash_point("purge.manifests");
        self.purge_packs(&purge).await?;
        self.forget_cached_batches();
        self.purge_data_files(&purge).await?;
        self.purge_horizon(&requests).await?;
        {
            let _between_rounds = self.housekeeping_lock.lock().await;
            self.checkpoint().await?;
        }
        // A crash may have left a partial file from before the column was hidden.
        self.store.sweep_temporaries(Duration::from_millis((now_ms() - requested_ms).max(0) as u64)).await?;
        crash_point("purge.before_commit");
        let done = requests.iter().map(|request| (request.table.name.clone(), request.batch));
        self.commit_entry(Entry::Purged(done.collect())).await?;
        Ok(requests)
    }

    /// Finds every definition that the tables have had.
    async fn plan_purge(&self, requests: &[PurgeRequest]) -> Result<Purge> {
        let last_batch = requests.iter().map(|request| request.batch).max().unwrap_or(0);
        let mut purge = Purge { requests: BTreeMap::new(), columns: BTreeMap::new(), last_batch };
        for request in requests {
            purge.requests.entry(keys::folder(&request.table.name)).or_default().push(request.clone());
        }
        let (view, first) = self.view_at_horizon(OnDamage::Restart).await?;
        view.definitions().for_each(|table| purge.learn(&table));
        for number in first..=last_batch {
            let Some(batch) = self.batch_of_scan(number, OnDamage::Restart).await? else { continue };
            for entry in &batch.manifest.entries {
                if let Entry::Table(tracked) = entry {
                    purge.learn(&tracked.table);
                }
            }
        }
        self.state().superseded.iter().for_each(|state| purge.learn(state.table()));
        Ok(purge)
    }

    async fn purge_packs(&self, purge: &Arc<Purge>) -> Result<()> {
        let mut seen = HashSet::new();
        // Housekeeping may copy a pack of unloaded changes into a longer one, so list until there is no new pack.
        loop {
            let mut packs = {
                let _between_rounds = self.housekeeping_lock.lock().await;
                [self.list_packs(UNLOADED).await?, self.list_packs(HISTORY).await?].concat()
            };
            packs.retain(|(batches, pack)| *batches.start() <= purge.last_batch && seen.insert(pack.key.clone()));
            let mut is_any_gone = false;
            for (_, pack) in packs {
                let (purge, key) = (purge.clone(), pack.key.clone());
                is_any_gone |= !self.replace(&pack.key, move |object| purge.pack(&key, &object)).await?;
            }
            if !is_any_gone {
                return Ok(());
            }
        }
    }

    async fn purge_data_files(&self, purge: &Arc<Purge>) -> Result<()> {
        for file in [self.store.list(DATA, None).await?, self.store.list(BASES, None).await?].concat() {
            let Some(owner) = keys::parse_owner(&file.key) else { continue };
            let Some(hidden) = purge.hidden_in(owner.folder, owner.id, owner.is_partial_reload) else { continue };
            let rewrite = move |object| match purge_file(object, &hidden) {
                // Nothing can be loaded from it, but it may still hold the values.
                Err(_) => Ok(Some(Bytes::new())),
                Ok(purged) => Ok(purged),
            };
            self.replace(&file.key, rewrite).await?;
            crash_point("purge.file_replaced");
        }
        Ok(())
    }

    /// The horizon holds definitions, and so their default values.
    async fn purge_horizon(&self, requests: &[PurgeRequest]) -> Result<()> {
        self.resolve_pending_commits().await?;
        if let Some(view) = self.view_unless_horizon_damaged().await? {
            self.store.delete(self.unlisted_base_files(&view).await?).await?;
        }
        let Some(horizon) = self.state().coverage.horizon.clone() else { return Ok(()) };
        let (key, requests) = (horizon.key.clone(), requests.to_vec());
        let scrub = move |object| {
            let (mut view, _): (super::HistoryView, _) = envelope::open(&key, &object)?;
            view.scrub(&requests);
            envelope::seal(&key, &view, &[]).map(Some)
        };
        self.replace(&horizon.key, scrub).await.map(drop)
    }

    /// Replaces an object, unless `rewrite` returns `None`. Returns false if the object does not exist.
    async fn replace(
        &self,
        key: &str,
        rewrite: impl FnOnce(Bytes) -> Result<Option<Bytes>> + Send + 'static,
    ) -> Result<bool> {
        let _between_rounds = self.housekeeping_lock.lock().await;
        let Some(object) = self.store.get(key).await? else { return Ok(false) };
        let replacement = match tokio::task::spawn_blocking(|| rewrite(object)).await.map_err(Error::internal)? {
            // An empty object is also read as damaged, and holds no values.
            Err(error) if error.reason == Reason::ZoneDamaged => Some(Bytes::new()),
            rewritten => rewritten?,
        };
        if let Some(replacement) = replacement {
            self.check_claim().await?;
            self.store.put(key, replacement).await?;
        }
        Ok(true)
    }
}

/// Whether the loader still needs one of the columns to find the rows of changes that it has not loaded.
fn must_wait(request: &PurgeRequest, state: &ZoneState) -> bool {
    state.superseded.iter().map(|state| state.table()).any(|table| {
        let identifies_rows = |id| table.key.contains(id) || table.key.is_empty() && !table.is_append_only();
        request.columns_of(table).iter().any(identifies_rows)
    })
}

impl Purge {
    fn learn(&mut self, table: &Table) {
        let folder = keys::folder(&table.name);
        let Some(requests) = self.requests.get(&folder) else { return };
        let hidden = requests.iter().flat_map(|request| request.columns_of(table));
        self.columns.entry((folder, table.generation)).or_default().extend(hidden);
    }

    /// Returns what to remove from a file of the generation or partial reload `id`, if there may be anything.
    fn hidden_in(&self, folder: &str, id: Generation, is_partial_reload: bool) -> Option<HiddenColumns> {
        let requests = self.requests.get(folder)?.clone();
        let known = self.columns.range(..=(folder.to_owned(), id)).next_back();
        let known = known.filter(|((own, generation), _)| own == folder && (is_partial_reload || *generation == id));
        if let Some((_, ids)) = known {
            return (!ids.is_empty()).then(|| HiddenColumns { ids: ids.clone(), names: Vec::new(), requests });
        }
        // Its definition has expired, so it cannot be restored, and removing too much does no harm.
        let later = || requests.iter().filter(|request| id < request.table.generation);
        let ids = later().flat_map(|request| request.table.shaping.hidden.keys().copied()).collect();
        let names: Vec<_> = later().flat_map(PurgeRequest::column_names).map(String::from).collect();
        (!names.is_empty()).then_some(HiddenColumns { ids, names, requests })
    }

    fn manifest(&self, number: BatchId, object: Bytes) -> Result<Option<Bytes>> {
        let mut batch: Batch = parse_batch(number, Some(object))?;
        let mut is_changed = false;
        for entry in &mut batch.manifest.entries {
            let Entry::Table(tracked) = entry else { continue };
            for request in self.requests.get(&keys::folder(&tracked.table.name)).into_iter().flatten() {
                is_changed |= request.scrub_tracked(tracked);
            }
        }
        let (mut parts, mut inline, mut offset) = (std::mem::take(&mut batch.manifest.parts), Vec::new(), 0);
        for part in parts.iter_mut().filter(|part| part.file().is_none()) {
            let (_, mut file) = batch.inline_file(part);
            let hidden = self.hidden_in(&keys::folder(&part.table), part.generation, false);
            // The part keeps its checksum, which a purged file names.
            if let Some(purged) = hidden.and_then(|it| purge_file(file.clone(), &it).unwrap_or(Some(Bytes::new()))) {
                file = purged;
                is_changed = true;
            }
            part.location = PartLocation::Inline(offset);
            part.bytes = file.len() as u64;
            offset += part.bytes;
            inline.push(file);
        }
        batch.manifest.parts = parts;
        is_changed.then(|| envelope::seal(&keys::numbered(MANIFESTS, number), &batch.manifest, &inline)).transpose()
    }

    fn pack(&self, key: &str, object: &Bytes) -> Result<Option<Bytes>> {
        let (generations, mut manifests): (_, Pack) = if key.starts_with(UNLOADED) {
            let (PackIndex { generations, manifests }, compressed) = envelope::open(key, object)?;
            (Some(generations), split_pack(key, manifests, &compressed)?)
        } else {
            (None, decode_pack(key, object)?)
        };
        let mut is_changed = false;
        for (number, manifest) in manifests.iter_mut().filter(|(_, manifest)| !manifest.is_empty()) {
            let purged = match self.manifest(*number, manifest.clone()) {
                Err(error) if error.reason == Reason::ZoneDamaged => Some(Bytes::new()),
                purged => purged?,
            };
            if let Some(purged) = purged {
                *manifest = purged;
                is_changed = true;
            }
        }
        if !is_changed {
            return Ok(None);
        }
        let lengths: Vec<_> = manifests.iter().map(|(&number, manifest)| (number, manifest.len())).collect();
        let joined = manifests.into_values().collect::<Vec<_>>().concat();
        let compressed = [compress_manifests(&joined)?];
        match generations {
            Some(generations) => envelope::seal(key, &PackIndex { generations, manifests: lengths }, &compressed),
            None => envelope::seal(key, &lengths, &compressed),
        }
        .map(Some)
    }
}
