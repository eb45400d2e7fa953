//! Claiming a zone, and committing to it.
//!
//! Of two workers, the one that loses the write of a manifest stops. That alone is not enough: a frozen worker could
//! wake and create a number that retention has deleted, and then confirm data that nobody will load. So each worker
//! also keeps a marker under `writers`, which its successor removes before it deletes any manifest, and a commit
//! counts only if the marker is still there afterwards.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use tokio::sync::{Notify, watch};

use super::{
    envelope::{self, damaged},
    history::Pack,
    keys::{self, CHECKPOINTS, MANIFESTS, WRITERS},
    manifest::{Batch, Entry, Manifest, Part},
    parts::Hold,
    state::ZoneState,
    unloaded::UnloadedPack,
};
use crate::{
    model::{BatchId, Error, Reason, Result, calendar::now_ms},
    storage::Store,
};

/// The newest batches stay in memory, since the loader asks for them at once.
const RECENT: usize = 4;

/// A zone that this worker has claimed.
pub struct Zone {
    pub(super) store: Store,
    /// The batch that claimed the zone. A later worker has a higher one.
    epoch: BatchId,
    writer: u64,
    state: watch::Sender<ZoneState>,
    committing: tokio::sync::Mutex<()>,
    recent: Mutex<VecDeque<Arc<Batch>>>,
    /// The pack that was read last.
    pub(super) open_pack: Mutex<Option<Arc<Pack>>>,
    /// The same of `unloaded`, with the batch from which whole ones were kept at that time.
    pub(super) open_unloaded: Mutex<Option<(Arc<UnloadedPack>, BatchId)>>,
    /// As last measured, and with what this worker has written since.
    pub(super) bytes: AtomicU64,
    /// Read by those who go back, and written by retention.
    pub(super) history: tokio::sync::RwLock<()>,
    /// The staging batch of each file that is written and not yet committed or given up.
    pub(super) holds: Arc<Mutex<Vec<BatchId>>>,
    pub(super) serial: AtomicU64,
    pub(super) short_of_space: Notify,
}

/// A batch in the making.
#[derive(Default)]
pub struct BatchDraft {
    pub entries: Vec<Entry>,
    pub(super) parts: Vec<Part>,
    pub(super) inline: Vec<Bytes>,
    pub(super) inline_bytes: u64,
    pub(super) holds: Vec<Hold>,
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

    /// Opens or makes the zone, and fences whoever had it.
    pub async fn claim(store: Store) -> Result<Self> {
        store.check_conditional_writes().await?;
        let writer = fastrand::u64(..);
        loop {
            let mut state = recover(&store).await?;
            if state.head == 0 {
                state.zone = format!("{:016x}", fastrand::u64(..));
            }
            // A predecessor that still runs may take the next few numbers.
            while let Written::Lost(batch) =
                write(&store, next_manifest(&state, writer, &BatchDraft::default()), &[]).await?
            {
                state.apply(&batch.manifest);
            }
            state.apply(&next_manifest(&state, writer, &BatchDraft::default()));
            let epoch = state.head;
            store.put(&keys::numbered(WRITERS, epoch), Bytes::from_static(b"\n")).await?;
            // Had we been frozen since reading the state, the number that we took may be one that was deleted.
            if last_checkpoint(&store).await?.is_some_and(|checkpoint| checkpoint >= epoch) {
                continue;
            }
            let zone = Self::new(store, epoch, writer, state);
            zone.delete_below(WRITERS, epoch).await?;
            return Ok(zone);
        }
    }

    /// For reading only, as it is now. It fences nobody.
    pub async fn view(store: Store) -> Result<Self> {
        let state = recover(&store).await?;
        Ok(Self::new(store, 0, 0, state))
    }

    fn new(store: Store, epoch: BatchId, writer: u64, state: ZoneState) -> Self {
        Self {
            store,
            epoch,
            writer,
            state: watch::Sender::new(state),
            committing: tokio::sync::Mutex::default(),
            recent: Mutex::default(),
            open_pack: Mutex::default(),
            open_unloaded: Mutex::default(),
            bytes: AtomicU64::default(),
            history: tokio::sync::RwLock::default(),
            holds: Arc::default(),
            serial: AtomicU64::default(),
            short_of_space: Notify::new(),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    pub fn epoch(&self) -> BatchId {
        self.epoch
    }

    /// Commits wait while this is held, so let it go before any `await`.
    pub fn state(&self) -> watch::Ref<'_, ZoneState> {
        self.state.borrow()
    }

    pub fn watch(&self) -> watch::Receiver<ZoneState> {
        self.state.subscribe()
    }

    /// After an error the batch may still exist. [`Zone::settle`] finds out.
    pub async fn commit(&self, draft: BatchDraft) -> Result<BatchId> {
        let _turn = self.committing.lock().await;
        loop {
            let manifest = next_manifest(&self.state(), self.writer, &draft);
            let (batch, done) = match write(&self.store, manifest, &draft.inline).await? {
                Written::Won(batch, bytes) => {
                    self.bytes.fetch_add(bytes, Ordering::Relaxed);
                    (batch, true)
                }
                Written::Lost(batch) if batch.manifest.writer == self.writer => (batch, false),
                Written::Lost(_) => return Err(self.fenced()),
            };
            self.check_claim().await?;
            let number = batch.manifest.batch;
            self.publish(batch);
            if done {
                return Ok(number);
            }
        }
    }

    /// Makes sure that no failed or abandoned commit can still take effect, so that the state is the whole truth.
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
        let mut object = self.unpack(number).await?;
        if object.is_none() {
            object = self.store.get(&keys::numbered(MANIFESTS, number)).await?;
        }
        if object.is_none() {
            // Housekeeping may have packed it in between.
            object = self.unpack(number).await?;
        }
        parse(number, object).map(Arc::new)
    }

    /// Stores the state, and returns the batch that it stands at.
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
            .delete(keys.filter(|key| keys::number(key).is_some_and(|number| number < first_kept)).collect())
            .await
    }

    fn publish(&self, batch: Batch) {
        let batch = Arc::new(batch);
        let mut recent = self.recent();
        if recent.len() == RECENT {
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
            format!("another worker has taken over the File Zone {}", self.store),
            "Run one worker for each River, and give each River an id of its own.",
        )
    }
}

enum Written {
    /// With the size of its object.
    Won(Batch, u64),
    /// This was there first.
    Lost(Batch),
}

fn next_manifest(state: &ZoneState, writer: u64, draft: &BatchDraft) -> Manifest {
    let (entries, parts) = (draft.entries.clone(), draft.parts.clone());
    Manifest { zone: state.zone.clone(), batch: state.head + 1, writer, written_ms: now_ms(), entries, parts }
}

async fn write(store: &Store, manifest: Manifest, inline: &[Bytes]) -> Result<Written> {
    let key = keys::numbered(MANIFESTS, manifest.batch);
    let object = envelope::seal(&key, &manifest, inline)?;
    if !store.create(&key, object.clone()).await? {
        return Ok(Written::Lost(read(store, manifest.batch).await?));
    }
    let inline = object.slice(object.len() - inline.iter().map(Bytes::len).sum::<usize>()..);
    Ok(Written::Won(Batch { manifest, inline, only: None }, object.len() as u64))
}

async fn read(store: &Store, number: BatchId) -> Result<Batch> {
    parse(number, store.get(&keys::numbered(MANIFESTS, number)).await?)
}

pub(super) fn parse(number: BatchId, object: Option<Bytes>) -> Result<Batch> {
    let key = keys::numbered(MANIFESTS, number);
    let object = object.ok_or_else(|| damaged(&key, "is missing"))?;
    let (manifest, inline): (Manifest, _) = envelope::open(&key, &object)?;
    if manifest.batch != number {
        return Err(damaged(&key, &format!("holds batch {}", manifest.batch)));
    }
    Ok(Batch { manifest, inline, only: None })
}

async fn last_checkpoint(store: &Store) -> Result<Option<BatchId>> {
    Ok(store.list(CHECKPOINTS, None).await?.iter().filter_map(|object| keys::number(&object.key)).max())
}

async fn recover(store: &Store) -> Result<ZoneState> {
    use futures::StreamExt;

    let mut state = ZoneState::default();
    if let Some(number) = last_checkpoint(store).await? {
        let key = keys::numbered(CHECKPOINTS, number);
        state = envelope::open(&key, &store.get(&key).await?.ok_or_else(|| damaged(&key, "is missing"))?)?.0;
    }
    let later = store.list(MANIFESTS, Some(&keys::numbered(MANIFESTS, state.head))).await?;
    let last = later.iter().filter_map(|object| keys::number(&object.key)).max().unwrap_or(0);
    let mut batches = futures::stream::iter(state.head + 1..=last).map(|number| read(store, number)).buffered(8);
    while let Some(batch) = batches.next().await {
        state.apply(&batch?.manifest);
    }
    Ok(state)
}
