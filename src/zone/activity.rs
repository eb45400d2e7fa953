//! The activity log, which no retention touches.
//!
//! Each writer has segments of its own, and rewrites its last one until that is full. So writers need no fence, and a
//! quiet year is a few files.

use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{
    envelope,
    keys::{ACTIVITY, EDITION},
};
use crate::{
    model::{Activity, ActivityFilter, Reason, Result, Severity, SpecRevision, calendar::now_ms},
    storage::Store,
};

const SEGMENT_BYTES: usize = 256 << 10;
const ENTRIES_A_PAGE: usize = 10_000;

pub struct ActivityLog {
    store: Store,
    /// The key and the entries of the segment that is not full.
    open: Option<(String, Vec<Activity>)>,
}

#[derive(Serialize, Deserialize)]
pub struct ActivityPage {
    /// Oldest first.
    pub entries: Vec<Activity>,
    /// Where the next page begins, if there is one.
    pub after: Option<String>,
}

impl ActivityLog {
    pub fn new(store: Store) -> Self {
        Self { store, open: None }
    }

    /// For the only writer of a log, who would otherwise leave a segment with each start.
    pub async fn resume(store: Store) -> Result<Self> {
        let last = store.list(ACTIVITY, None).await?.pop().filter(|last| last.bytes < SEGMENT_BYTES as u64);
        let Some(key) = last.map(|last| last.key) else { return Ok(Self::new(store)) };
        let entries = store.get(&key).await?.and_then(|object| envelope::open(&key, &object).ok());
        Ok(Self { store, open: entries.map(|(entries, _)| (key, entries)) })
    }

    /// After an error, the same entries may be given again and are not doubled.
    pub async fn append(&mut self, entries: &[Activity]) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let begin = || (format!("{ACTIVITY}/{:020}-{:08x}", now_ms(), fastrand::u32(..)), Vec::new());
        let (key, written) = self.open.get_or_insert_with(begin);
        let object = envelope::seal(key, &written.iter().chain(entries).collect::<Vec<_>>(), &[])?;
        let is_full = object.len() >= SEGMENT_BYTES;
        self.store.put(key, object).await?;
        written.extend_from_slice(entries);
        self.open.take_if(|_| is_full);
        Ok(())
    }

    pub async fn read(&self, filter: &ActivityFilter, after: Option<&str>) -> Result<ActivityPage> {
        let keys = self.store.list(ACTIVITY, after).await?.into_iter().map(|object| object.key);
        let read = |key: String| async move { (self.store.get(&key).await, key) };
        let (mut segments, mut page) = (stream::iter(keys).map(read).buffered(8), Vec::new());
        let mut after = None;
        while let Some((object, key)) = segments.next().await {
            let entries = match object?.map(|object| envelope::open::<Vec<Activity>>(&key, &object)) {
                Some(Err(error)) if error.reason == Reason::ZoneDamaged => {
                    vec![Activity::new(
                        Severity::High,
                        "ZoneDamaged",
                        format!("{}, so entries are missing.", error.cause),
                    )]
                }
                opened => opened.transpose()?.map(|(entries, _)| entries).unwrap_or_default(),
            };
            page.extend(entries.into_iter().filter(|entry| filter.matches(entry)));
            if page.len() >= ENTRIES_A_PAGE {
                after = Some(key);
                break;
            }
        }
        page.sort_by_key(|entry| entry.time);
        Ok(ActivityPage { entries: page, after })
    }

    /// The spec that the log last told of.
    pub async fn spec_revision(&self) -> Result<Option<SpecRevision>> {
        let Some(object) = self.store.get(EDITION).await? else { return Ok(None) };
        envelope::open(EDITION, &object).map(|(edition, _)| Some(edition))
    }

    pub async fn set_spec_revision(&self, edition: &SpecRevision) -> Result<()> {
        self.store.put(EDITION, envelope::seal(EDITION, edition, &[])?).await
    }
}
