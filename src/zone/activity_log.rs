//! Stores the activity log. Retention never deletes any of it.
//!
//! Each writer has its own segments, and rewrites its last segment until that is full. Writers therefore need no
//! fencing, and a quiet year takes only a few files.

use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{
    envelope,
    keys::{ACTIVITY, SPEC_REVISION},
};
use crate::{
    model::{Activity, ActivityFilter, Reason, Result, Severity, SpecRevision, calendar::now_ms},
    storage::Store,
};

const SEGMENT_BYTES: usize = 256 << 10;
const ENTRIES_PER_PAGE: usize = 10_000;

pub struct ActivityLog {
    store: Store,
    open_segment: Option<Segment>,
}

/// The segment that this writer appends to, with the entries that are stored in it.
struct Segment {
    key: String,
    entries: Vec<Activity>,
}

#[derive(Serialize, Deserialize)]
pub struct ActivityPage {
    /// The entries, oldest first.
    pub entries: Vec<Activity>,
    /// The value to pass as `after` for the next page, if there is one.
    pub after: Option<String>,
}

impl ActivityLog {
    pub fn new(store: Store) -> Self {
        Self { store, open_segment: None }
    }

    /// Continues the last segment, so that each start does not leave a small one. Use this only for a log's sole
    /// writer.
    pub async fn resume(store: Store) -> Result<Self> {
        let last = store.list(ACTIVITY, None).await?.pop().filter(|last| last.bytes < SEGMENT_BYTES as u64);
        let Some(key) = last.map(|last| last.key) else { return Ok(Self::new(store)) };
        let entries = store.get(&key).await?.and_then(|object| envelope::open(&key, &object).ok());
        Ok(Self { store, open_segment: entries.map(|(entries, _)| Segment { key, entries }) })
    }

    /// After an error it is safe to append the same entries again: they will not appear twice.
    pub async fn append(&mut self, entries: &[Activity]) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let segment = self.open_segment.get_or_insert_with(|| Segment {
            key: format!("{ACTIVITY}/{:020}-{:08x}", now_ms(), fastrand::u32(..)),
            entries: Vec::new(),
        });
        let object = envelope::seal(&segment.key, &segment.entries.iter().chain(entries).collect::<Vec<_>>(), &[])?;
        let is_full = object.len() >= SEGMENT_BYTES;
        self.store.put(&segment.key, object).await?;
        segment.entries.extend_from_slice(entries);
        if is_full {
            self.open_segment = None;
        }
        Ok(())
    }

    pub async fn read(&self, filter: &ActivityFilter, after: Option<&str>) -> Result<ActivityPage> {
        let keys = self.store.list(ACTIVITY, after).await?.into_iter().map(|object| object.key);
        let read = |key: String| async move { (self.store.get(&key).await, key) };
        let mut segments = stream::iter(keys).map(read).buffered(8);
        let mut page = Vec::new();
        let mut after = None;
        while let Some((object, key)) = segments.next().await {
            let entries = match object?.map(|object| envelope::open::<Vec<Activity>>(&key, &object)) {
                Some(Err(error)) if error.reason == Reason::ZoneDamaged => {
                    vec![Activity::new(
                        Severity::High,
                        "ZoneDamaged",
                        format!("{}, so some activity entries are missing.", error.cause),
                    )]
                }
                opened => opened.transpose()?.map(|(entries, _)| entries).unwrap_or_default(),
            };
            page.extend(entries.into_iter().filter(|entry| filter.matches(entry)));
            if page.len() >= ENTRIES_PER_PAGE {
                after = Some(key);
                break;
            }
        }
        page.sort_by_key(|entry| entry.time);
        Ok(ActivityPage { entries: page, after })
    }

    /// Returns the last revision of the spec whose changes are in the log.
    pub async fn spec_revision(&self) -> Result<Option<SpecRevision>> {
        let Some(object) = self.store.get(SPEC_REVISION).await? else { return Ok(None) };
        envelope::open(SPEC_REVISION, &object).map(|(revision, _)| Some(revision))
    }

    pub async fn set_spec_revision(&self, revision: &SpecRevision) -> Result<()> {
        self.store.put(SPEC_REVISION, envelope::seal(SPEC_REVISION, revision, &[])?).await
    }
}
