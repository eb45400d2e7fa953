//! Writes the activity log: the entries that the stages report, changes to the spec, and an hourly summary.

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

const SUMMARY_INTERVAL: Duration = Duration::from_secs(3600);
/// If more tables than this have changed, the summary is a single entry for the whole River.
const MAX_TABLES_IN_SUMMARY: usize = 50;

pub struct ActivityWriter {
    capture: Capture,
    /// The spec that the worker started with. The first flush compares it with the last spec in the log.
    initial_spec: SpecRevision,
    /// The newest spec whose changes have been queued as entries.
    latest_spec: watch::Sender<SpecRevision>,
    state: Mutex<WriterState>,
}

struct WriterState {
    log: ActivityLog,
    /// The newest spec whose changes are in the log. It is `None` until the first flush.
    logged_spec: Option<SpecRevision>,
    /// Each table's counts at the last summary.
    counts: HashMap<TableName, ChangeCounts>,
}

impl ActivityWriter {
    pub fn new(capture: Capture, store: Store) -> Self {
        let state = WriterState { log: ActivityLog::new(store), logged_spec: None, counts: counts(&capture) };
        let initial_spec = capture.plan().spec_revision.clone();
        Self { capture, latest_spec: watch::Sender::new(initial_spec.clone()), initial_spec, state: Mutex::new(state) }
    }

    pub async fn run(self: &Arc<Self>) -> Infallible {
        tokio::join!(self.keep_flushing(), self.watch_spec()).0
    }

    async fn keep_flushing(self: &Arc<Self>) -> Infallible {
        let mut specs = self.latest_spec.subscribe();
        let mut unwritten = self.capture.state.status.activity.unwritten.subscribe();
        let mut summary_at = Instant::now() + SUMMARY_INTERVAL;
        loop {
            let failed = self.flush().await.inspect_err(|error| tracing::debug!("{error}")).is_err();
            // The pause gathers a burst of entries into one write.
            tokio::time::sleep(testing::interval("ACTIVITY_MS", Duration::from_secs(if failed { 5 } else { 1 }))).await;
            tokio::select! {
                () = async {}, if failed => {}
                Ok(()) = specs.changed() => {}
                _ = async { unwritten.wait_for(|entries| !entries.is_empty()).await.map(drop) } => {}
                () = tokio::time::sleep_until(summary_at) => {
                    summary_at += SUMMARY_INTERVAL;
                    self.queue_summary().await;
                }
            }
        }
    }

    /// This runs separately from the flushes, so that it also sees an edit that is reverted before the next flush.
    async fn watch_spec(&self) {
        let mut plans = self.capture.plans.clone();
        while plans.changed().await.is_ok() {
            self.queue_spec_changes();
        }
    }

    fn queue_spec_changes(&self) {
        self.latest_spec.send_if_modified(|latest| {
            let earlier = std::mem::replace(latest, self.capture.plan().spec_revision.clone());
            for change in latest.changes_since(&earlier) {
                self.capture.state.status.activity.record(change);
            }
            *latest != earlier
        });
    }

    /// Writes a last summary and the pending entries at the end of a run.
    pub async fn close(self: &Arc<Self>) {
        self.queue_summary().await;
        match tokio::time::timeout(Duration::from_secs(3), self.flush()).await {
            Ok(Err(error)) if error.reason != Reason::Fenced => tracing::debug!("{error}"),
            _ => {}
        }
    }

    /// Writes the pending entries. The write runs in its own task and keeps the lock even if the caller is cancelled,
    /// because an abandoned request could otherwise overwrite a later one.
    pub async fn flush(self: &Arc<Self>) -> Result<()> {
        let this = self.clone();
        tokio::spawn(async move { this.write_pending().await }).await.map_err(Error::internal)?
    }

    async fn write_pending(&self) -> Result<()> {
        let state = &mut *self.state.lock().await;
        let unwritten = &self.capture.state.status.activity.unwritten;
        self.queue_spec_changes();
        let spec = self.latest_spec.borrow().clone();
        let mut entries = unwritten.borrow().clone();
        let taken = entries.len();
        if taken == 0 && state.logged_spec.as_ref() == Some(&spec) {
            return Ok(());
        }
        // A write must not recreate a zone that was torn down.
        self.capture.zone.check_claim().await?;
        let earlier =
            if state.logged_spec.is_some() { state.logged_spec.clone() } else { state.log.spec_revision().await? };
        if state.logged_spec.is_none() {
            let changes = match &earlier {
                Some(earlier) => self.initial_spec.changes_since(earlier),
                None => {
                    vec![Activity::new(Severity::High, "Created", "Created the River.").by(&self.initial_spec.author)]
                }
            };
            // These changes caused what the stages have reported since, so they go first and are dated accordingly.
            let time = entries.first().map(|first| first.time);
            entries.splice(
                ..0,
                changes.into_iter().map(|change| Activity { time: time.unwrap_or(change.time), ..change }),
            );
        }
        state.log.append(&entries).await?;
        unwritten.send_modify(|unwritten| {
            unwritten.drain(..taken);
        });
        state.logged_spec = Some(spec.clone());
        if earlier == state.logged_spec { Ok(()) } else { state.log.set_spec_revision(&spec).await }
    }

    /// Queues entries that say how many changes were captured since the last summary.
    async fn queue_summary(&self) {
        let current = counts(&self.capture);
        let previous = std::mem::replace(&mut self.state.lock().await.counts, current.clone());
        let mut changed = Vec::new();
        for (table, now) in current {
            let before = previous.get(&table).copied().unwrap_or_default();
            // The counts restart from zero if a table was forgotten and then created again.
            let added = [
                now.inserts.saturating_sub(before.inserts),
                now.updates.saturating_sub(before.updates),
                now.deletes.saturating_sub(before.deletes),
            ];
            if added != [0; 3] {
                changed.push((table, added));
            }
        }
        changed.sort();
        let entry = |[inserts, updates, deletes]: [u64; 3], of: &dyn std::fmt::Display| {
            let message = format!("Captured {inserts} inserts, {updates} updates and {deletes} deletes of {of}.");
            Activity::new(Severity::Low, "Synced", message)
        };
        let activity = &self.capture.state.status.activity;
        if changed.len() > MAX_TABLES_IN_SUMMARY {
            let totals = std::array::from_fn(|kind| changed.iter().map(|(_, added)| added[kind]).sum());
            activity.record(entry(totals, &format_args!("{} tables", changed.len())));
        } else {
            for (table, added) in &changed {
                activity.record(entry(*added, table).on(table));
            }
        }
    }
}

fn counts(capture: &Capture) -> HashMap<TableName, ChangeCounts> {
    capture.zone.state().tables.iter().map(|(name, generation)| (name.clone(), generation.counts)).collect()
}
