//! Writes the activity log: what the stages tell the board, changes of the spec, and an hourly summary.

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, watch},
    time::Instant,
};

use crate::{
    capture::Capture,
    model::{Activity, ChangeCounts, Error, Reason, Result, Severity, SpecRevision, TableName, testing},
    storage::Store,
    zone::ActivityLog,
};

const SUMMARY_EVERY: Duration = Duration::from_secs(3600);
/// Beyond this, a summary is one entry for the River.
const MOST_SUMMED_UP: usize = 50;

pub struct ActivityWriter {
    capture: Capture,
    /// The spec at the start, which is compared with the one that the log last told of.
    first: SpecRevision,
    /// The newest spec whose changes are on the board.
    seen: watch::Sender<SpecRevision>,
    pages: Mutex<Pages>,
}

struct Pages {
    log: ActivityLog,
    /// The spec that the log has told of. Unknown until the first write.
    told: Option<SpecRevision>,
    /// As of the last summary.
    counts: HashMap<TableName, ChangeCounts>,
}

impl ActivityWriter {
    pub fn new(capture: Capture, store: Store) -> Self {
        let pages = Pages { log: ActivityLog::new(store), told: None, counts: counts(&capture) };
        let first = capture.plan().spec_revision.clone();
        Self { capture, seen: watch::Sender::new(first.clone()), first, pages: Mutex::new(pages) }
    }

    pub async fn run(self: &Arc<Self>) -> Infallible {
        tokio::join!(self.keep_writing(), self.watch_the_spec()).0
    }

    async fn keep_writing(self: &Arc<Self>) -> Infallible {
        let (mut editions, mut unlogged) =
            (self.seen.subscribe(), self.capture.state.status.activity.unwritten.subscribe());
        let mut summary_at = Instant::now() + SUMMARY_EVERY;
        loop {
            let failed = self.write().await.inspect_err(|error| tracing::debug!("{error}")).is_err();
            // Gathers a burst into one write.
            tokio::time::sleep(testing::interval("ACTIVITY_MS", Duration::from_secs(if failed { 5 } else { 1 }))).await;
            tokio::select! {
                () = async {}, if failed => {}
                Ok(()) = editions.changed() => {}
                _ = async { unlogged.wait_for(|entries| !entries.is_empty()).await.map(drop) } => {}
                () = tokio::time::sleep_until(summary_at) => {
                    summary_at += SUMMARY_EVERY;
                    self.sum_up().await;
                }
            }
        }
    }

    /// Apart from the writes, since a change may be undone before the next of them.
    async fn watch_the_spec(&self) {
        let mut plans = self.capture.plans.clone();
        while plans.changed().await.is_ok() {
            self.note_the_spec();
        }
    }

    fn note_the_spec(&self) {
        self.seen.send_if_modified(|seen| {
            let earlier = std::mem::replace(seen, self.capture.plan().spec_revision.clone());
            seen.changes_since(&earlier)
                .into_iter()
                .for_each(|change| self.capture.state.status.activity.record(change));
            *seen != earlier
        });
    }

    /// At the end of a run.
    pub async fn close(self: &Arc<Self>) {
        self.sum_up().await;
        match tokio::time::timeout(Duration::from_secs(3), self.write()).await {
            Ok(Err(error)) if error.reason != Reason::Fenced => tracing::debug!("{error}"),
            _ => {}
        }
    }

    /// Brings the log up to date. It goes on if the caller gives up, so that it cannot land on top of a later write.
    pub async fn write(self: &Arc<Self>) -> Result<()> {
        let this = self.clone();
        tokio::spawn(async move { this.write_now().await }).await.map_err(Error::internal)?
    }

    async fn write_now(&self) -> Result<()> {
        let (pages, unwritten) = (&mut *self.pages.lock().await, &self.capture.state.status.activity.unwritten);
        self.note_the_spec();
        let edition = self.seen.borrow().clone();
        let mut entries = unwritten.borrow().clone();
        let taken = entries.len();
        if taken == 0 && pages.told.as_ref() == Some(&edition) {
            return Ok(());
        }
        // A zone that was torn down must not come back.
        self.capture.zone.check_claim().await?;
        let earlier = if pages.told.is_some() { pages.told.clone() } else { pages.log.spec_revision().await? };
        if pages.told.is_none() {
            let created =
                || vec![Activity::new(Severity::High, "Created", "Created the River.").by(&self.first.author)];
            let changes = earlier.as_ref().map_or_else(created, |earlier| self.first.changes_since(earlier));
            // They are the cause of what the stages have said since.
            let time = entries.first().map(|first| first.time);
            entries.splice(..0, changes.into_iter().map(|it| Activity { time: time.unwrap_or(it.time), ..it }));
        }
        pages.log.append(&entries).await?;
        unwritten.send_modify(|unlogged| drop(unlogged.drain(..taken)));
        pages.told = Some(edition.clone());
        if earlier == pages.told { Ok(()) } else { pages.log.set_spec_revision(&edition).await }
    }

    async fn sum_up(&self) {
        let now = counts(&self.capture);
        let before = std::mem::replace(&mut self.pages.lock().await.counts, now.clone());
        let since = |(table, now): (TableName, ChangeCounts)| {
            let before = before.get(&table).copied().unwrap_or_default();
            // A table that was forgotten and made again counts from zero.
            let more = [
                now.inserts.saturating_sub(before.inserts),
                now.updates.saturating_sub(before.updates),
                now.deletes.saturating_sub(before.deletes),
            ];
            (more != [0; 3]).then_some((table, more))
        };
        let mut changed: Vec<_> = now.into_iter().filter_map(since).collect();
        changed.sort();
        let entry = |[inserts, updates, deletes]: [u64; 3], of: &dyn std::fmt::Display| {
            let message = format!("Captured {inserts} inserts, {updates} updates and {deletes} deletes of {of}.");
            Activity::new(Severity::Low, "Synced", message)
        };
        if changed.len() > MOST_SUMMED_UP {
            let sums = std::array::from_fn(|kind| changed.iter().map(|(_, more)| more[kind]).sum());
            return self.capture.state.status.activity.record(entry(sums, &format_args!("{} tables", changed.len())));
        }
        changed
            .iter()
            .for_each(|(table, more)| self.capture.state.status.activity.record(entry(*more, table).on(table)));
    }
}

fn counts(capture: &Capture) -> HashMap<TableName, ChangeCounts> {
    capture.zone.state().tables.iter().map(|(name, log)| (name.clone(), log.counts)).collect()
}
