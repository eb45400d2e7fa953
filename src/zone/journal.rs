//! Claims a File Zone for one worker, and commits batches to its journal.
//!
//! Only one worker may commit at a time. Manifests are written create-only, so when two workers write the same number,
//! one loses and stops. That alone is not enough. A frozen worker could wake up, create a manifest whose number
//! retention has already deleted, and then confirm data to the source that will never be loaded.
//!
//! So each worker also keeps a marker under `writers`. Its successor removes that marker before it deletes any
//! manifest, and a commit counts only if the worker's marker still exists after the write.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use tokio::sync::{Notify, watch};

use super::{
    envelope::{self, damaged},
    keys::{self, CHECKPOINTS, MANIFESTS, WRITERS},
    manifest::{Batch, Entry, Manifest, Part},
    manifest_packs::Pack,
    parts::OrphanGuard,
    state::ZoneState,
    unloaded_packs::UnloadedPack,
};
use crate::{
    model::{BatchId, Error, Reason, Result, calendar::now_ms},
    storage::Store,
};

/// How many of the newest batches stay in memory, because the loader reads them right after they are committed.
const RECENT_BATCHES: usize = 4;

/// A File Zone that this worker has claimed, or a read-only view of one.
pub struct Zone {
    pub(super) store: Store,
    /// The number of the batch with which this worker claimed the zone. A later worker has a higher one.
    epoch: BatchId,
    writer: u64,
    state: watch::Sender<ZoneState>,
    commit_lock: tokio::sync::Mutex<()>,
    recent: Mutex<VecDeque<Arc<Batch>>>,
    /// The pack of manifests that was read last.
    pub(super) cached_pack: Mutex<Option<Arc<Pack>>>,
    /// The pack of unloaded changes that was read last, and the oldest batch that was still kept whole at that time.
    pub(super) cached_unloaded_pack: Mutex<Option<(Arc<UnloadedPack>, BatchId)>>,
    /// The zone's size when it was last measured, plus what this worker has written since.
    pub(super) bytes: AtomicU64,
    /// Readers of the history hold this lock shared. Moving the horizon needs it exclusively.
    pub(super) history_lock: tokio::sync::RwLock<()>,
    /// For each data file that is neither committed nor abandoned yet, the journal's head when its write began.
    pub(super) orphan_guards: Arc<Mutex<Vec<BatchId>>>,
    /// Counts this worker's data files, to give each a unique key.
    pub(super) file_counter: AtomicU64,
    pub(super) short_of_space: Notify,
    /// Set when a write that the River cannot do without was refused for lack of space.
    pub(super) is_writer_blocked: AtomicBool,
    /// Held during a round of housekeeping, and while a purge replaces an object that a round might copy.
    pub(super) housekeeping_lock: tokio::sync::Mutex<()>,
}

/// A batch that is being built and has not been committed.
#[derive(Default)]
pub struct BatchDraft {
    pub entries: Vec<Entry>,
    pub(super) parts: Vec<Part>,
    pub(super) inline: Vec<Bytes>,
    pub(super) inline_bytes: u64,
    pub(super) orphan_guards: Vec<OrphanGuard>,
}

impl BatchDraft {
    pub fn of(entries: impl IntoIterator<Item = Entry>) -> Self {
        Self { entries: entries.into_iter().collect(), ..Self::default() }
    }
}

impl Zone {
    pub async fn exists(store: &Store) -> Result<bool> {
        Ok(!store.list(WRITERS, None).await?.is_empty() || store.exists(&keys::numbered(MANIFESTS, 1)).await?)
    }

    /// Opens or creates the zone, and fences the worker that had claimed it before.
    pub async fn claim(store: Store) -> Result<Self> {
        store.check_conditional_writes().await?;
        let writer = fastrand::u64(..);
        loop {
            let mut state = recover(&store).await?;
            if state.head == 0 {
                state.zone_id = format!("{:016x}", fastrand::u64(..));
            }
            // The previous worker may still be running, and may take the next few numbers first.
            while let WriteOutcome::Lost(batch) =
                write(&store, next_manifest(&state, writer, &BatchDraft::default()), &[]).await?
            {
                state.apply(&batch.manifest);
            }
            state.apply(&next_manifest(&state, writer, &BatchDraft::default()));
            let epoch = state.head;
            store.put(&keys::numbered(WRITERS, epoch), Bytes::from_static(b"\n")).await?;
            // If this process was frozen after it read the state, it may have taken a number that retention had
            // deleted.
            if last_checkpoint(&store).await?.is_some_and(|checkpoint| checkpoint >= epoch) {
                continue;
            }
            let zone = Self::new(store, epoch, writer, state);
            zone.delete_below(WRITERS, epoch).await?;
            return Ok(zone);
        }
    }

    /// Opens a read-only view of the zone's current state, without fencing any worker.
    pub async fn open_read_only(store: Store) -> Result<Self> {
        let state = recover(&store).await?;
        Ok(Self::new(store, 0, 0, state))
    }

    fn new(store: Store, epoch: BatchId, writer: u64, state: ZoneState) -> Self {
        Self {
            store,
            epoch,
            writer,
            state: watch::Sender::new(state),
            commit_lock: tokio::sync::Mutex::default(),
            recent: Mutex::default(),
            cached_pack: Mutex::default(),
            cached_unloaded_pack: Mutex::default(),
            bytes: AtomicU64::default(),
            history_lock: tokio::sync::RwLock::default(),
            orphan_guards: Arc::default(),
            file_counter: AtomicU64::default(),
            short_of_space: Notify::new(),
            is_writer_blocked: AtomicBool::default(),
            housekeeping_lock: tokio::sync::Mutex::default(),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    pub(super) async fn measure_size(&self) -> Result<()> {
        let bytes = self.store.list("", None).await?.iter().map(|object| object.bytes).sum();
        self.bytes.store(bytes, Ordering::Relaxed);
        Ok(())
    }

    pub fn epoch(&self) -> BatchId {
        self.epoch
    }

    /// Commits block while the returned guard is held, so drop it before any `await`.
    pub fn state(&self) -> watch::Ref<'_, ZoneState> {
        self.state.borrow()
    }

    pub fn watch(&self) -> watch::Receiver<ZoneState> {
        self.state.subscribe()
    }

    /// Writes the draft as the next batch, and returns its number. After an error the batch may exist all the same.
    /// Call [`Zone::resolve_pending_commits`] to find out.
    pub async fn commit(&self, draft: BatchDraft) -> Result<BatchId> {
        let _guard = self.commit_lock.lock().await;
        self.check_poll_hides_enough(&draft)?;
        loop {
            let manifest = next_manifest(&self.state(), self.writer, &draft);
            let (batch, is_this_draft) = match write(&self.store, manifest, &draft.inline).await? {
                WriteOutcome::Won(batch, bytes) => {
                    self.bytes.fetch_add(bytes, Ordering::Relaxed);
                    (batch, true)
                }
                // An earlier commit of this worker seemed to fail, but was written. Apply it and try the next number.
                WriteOutcome::Lost(batch) if batch.manifest.writer == self.writer => (batch, false),
                WriteOutcome::Lost(_) => return Err(self.fenced()),
            };
            self.check_claim().await?;
            let number = batch.manifest.batch;
            self.publish(batch);
            if is_this_draft {
                return Ok(number);
            }
        }
    }

    /// Commits an empty batch. After that, no failed or cancelled commit can still take effect, so the state is
    /// complete.
    pub async fn resolve_pending_commits(&self) -> Result<()> {
        self.commit(BatchDraft::default()).await.map(drop)
    }

    pub async fn check_claim(&self) -> Result<()> {
        if self.store.exists(&keys::numbered(WRITERS, self.epoch)).await? { Ok(()) } else { Err(self.fenced()) }
    }

    pub async fn batch(&self, number: BatchId) -> Result<Arc<Batch>> {
        let recent = self.recent().iter().find(|batch| batch.manifest.batch == number).cloned();
        if let Some(batch) = recent {
            return Ok(batch);
        }
        let mut object = self.read_packed_manifest(number).await?;
        if object.is_none() {
            object = self.store.get(&keys::numbered(MANIFESTS, number)).await?;
        }
        if object.is_none() {
            // Housekeeping may have packed it in between.
            object = self.read_packed_manifest(number).await?;
        }
        parse_batch(number, object).map(Arc::new)
    }

    /// Writes a zone checkpoint, and returns the last batch that it covers.
    pub(super) async fn checkpoint(&self) -> Result<BatchId> {
        let (head, key, object) = {
            let state = self.state();
            let key = keys::numbered(CHECKPOINTS, state.head);
            (state.head, key.clone(), envelope::seal(&key, &*state, &[])?)
        };
        self.store.put(&key, object).await?;
        self.delete_below(CHECKPOINTS, head).await?;
        Ok(head)
    }

    pub(super) async fn delete_below(&self, folder: &str, first_kept: BatchId) -> Result<()> {
        let keys = self.store.list(folder, None).await?.into_iter().map(|object| object.key);
        self.store
            .delete(keys.filter(|key| keys::parse_number(key).is_some_and(|number| number < first_kept)).collect())
            .await
    }

    pub(super) fn forget_cached_batches(&self) {
        self.recent().clear();
        self.cached_pack.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.cached_unloaded_pack.lock().unwrap_or_else(PoisonError::into_inner).take();
    }

    fn publish(&self, batch: Batch) {
        let batch = Arc::new(batch);
        let mut recent = self.recent();
        if recent.len() == RECENT_BATCHES {
            recent.pop_front();
        }
        recent.push_back(batch.clone());
        drop(recent);
        self.state.send_modify(|state| state.apply(&batch.manifest));
    }

    fn recent(&self) -> std::sync::MutexGuard<'_, VecDeque<Arc<Batch>>> {
        self.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fenced(&self) -> Error {
        Error::new(
            Reason::Fenced,
            format!("Another worker has taken over the File Zone {}", self.store),
            "Run only one worker for each River, and give each River its own id.",
        )
    }
}

enum WriteOutcome {
    /// The manifest was created. Holds the batch and its size in bytes.
    Won(Batch, u64),
    /// A manifest with this number already existed. Holds that batch.
    Lost(Batch),
}

fn next_manifest(state: &ZoneState, writer: u64, draft: &BatchDraft) -> Manifest {
    Manifest {
        zone_id: state.zone_id.clone(),
        batch: state.head + 1,
        writer,
        written_ms: now_ms(),
        entries: draft.entries.clone(),
        parts: draft.parts.clone(),
    }
}

async fn write(store: &Store, manifest: Manifest, inline: &[Bytes]) -> Result<WriteOutcome> {
    let key = keys::numbered(MANIFESTS, manifest.batch);
    let object = envelope::seal(&key, &manifest, inline)?;
    if !store.create(&key, object.clone()).await? {
        return Ok(WriteOutcome::Lost(read(store, manifest.batch).await?));
    }
    let inline = object.slice(object.len() - inline.iter().map(Bytes::len).sum::<usize>()..);
    Ok(WriteOutcome::Won(Batch { manifest, inline, kept_generations: None }, object.len() as u64))
}

async fn read(store: &Store, number: BatchId) -> Result<Batch> {
    parse_batch(number, store.get(&keys::numbered(MANIFESTS, number)).await?)
}

pub(super) fn parse_batch(number: BatchId, object: Option<Bytes>) -> Result<Batch> {
    let key = keys::numbered(MANIFESTS, number);
    let object = object.ok_or_else(|| damaged(&key, "is missing"))?;
    let (manifest, inline): (Manifest, _) = envelope::open(&key, &object)?;
    if manifest.batch != number {
        return Err(damaged(&key, &format!("contains the wrong batch, number {}", manifest.batch)));
    }
    Ok(Batch { manifest, inline, kept_generations: None })
}

async fn last_checkpoint(store: &Store) -> Result<Option<BatchId>> {
    Ok(store.list(CHECKPOINTS, None).await?.iter().filter_map(|object| keys::parse_number(&object.key)).max())
}

/// Rebuilds the state from the last zone checkpoint and the manifests after it.
async fn recover(store: &Store) -> Result<ZoneState> {
    use futures::StreamExt;

    let mut state = ZoneState::default();
    if let Some(number) = last_checkpoint(store).await? {
        let key = keys::numbered(CHECKPOINTS, number);
        state = envelope::open(&key, &store.get(&key).await?.ok_or_else(|| damaged(&key, "is missing"))?)?.0;
    }
    let later = store.list(MANIFESTS, Some(&keys::numbered(MANIFESTS, state.head))).await?;
    let last = later.iter().filter_map(|object| keys::parse_number(&object.key)).max().unwrap_or(0);
    let mut batches = futures::stream::iter(state.head + 1..=last).map(|number| read(store, number)).buffered(8);
    while let Some(batch) = batches.next().await {
        state.apply(&batch?.manifest);
    }
    Ok(state)
}
