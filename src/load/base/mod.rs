//! The background task that keeps the File Zone's history restorable: it folds expiring changes into each table's base,
//! purges hidden columns, and keeps the record of what can be restored up to date.
//!
//! It runs separately from housekeeping, because a fold can take hours, and capture depends on housekeeping for space. It
//! belongs to `load`, because a base is what a restore would have loaded.

mod gather;
mod generation;
mod merge;
mod schedule;
mod split;
#[cfg(test)]
mod tests;
mod workspace;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use indicatif::HumanBytes;
use tokio_util::sync::CancellationToken;

use self::workspace::Blocking;
use crate::{
    model::{Activity, BatchId, Error, Reason, Result, Severity, calendar::now_ms, count_with_noun},
    worker_state::{Stage, Status},
    zone::{Expiry, GenerationState, SpacePriority, Zone, round_interval},
};

/// Surveys take at most this share of the time.
const SURVEY_SHARE: u32 = 20;

pub struct BaseKeeper {
    pub zone: Arc<Zone>,
    pub status: Status,
    pub retention: Option<Duration>,
    /// Whether an action that reads the history is unfinished. Nothing expires then, even between its attempts.
    pub is_history_in_use: Box<dyn Fn() -> bool + Send + Sync>,
}

impl BaseKeeper {
    pub async fn run(&self) -> Result<()> {
        self.zone.delete_expired().await?;
        let mut next_survey = Instant::now();
        let mut last_round = None;
        loop {
            tokio::time::sleep(round_interval().min(Duration::from_secs(1))).await;
            if Instant::now() >= next_survey {
                let began = Instant::now();
                self.survey_if_needed().await?;
                next_survey = began + began.elapsed() * SURVEY_SHARE;
            }
            self.purge().await?;
            // Only a round of housekeeping lets more batches expire.
            let round = Some(self.zone.state().last_housekeeping_batch);
            if round != last_round && !(self.is_history_in_use)() {
                self.expire_if_due().await?;
                last_round = round;
            }
            self.warn_of_small_volume();
            self.status.clear_error(Stage::Bases);
        }
    }

    /// Does all that is due, for a worker that is about to exit.
    pub async fn run_once(&self) -> Result<()> {
        self.zone.delete_expired().await?;
        self.survey_if_needed().await?;
        self.purge().await?;
        self.expire_if_due().await?;
        self.warn_of_small_volume();
        Ok(())
    }

    async fn survey_if_needed(&self) -> Result<()> {
        let is_needed = self.zone.state().coverage.needs_survey();
        if is_needed { self.zone.survey().await } else { Ok(()) }
    }

    async fn purge(&self) -> Result<()> {
        // A restore that began before the column was hidden would get it for only some of its rows.
        if (self.is_history_in_use)() {
            return Ok(());
        }
        for request in self.zone.purge_hidden_columns().await? {
            let name = &request.table.name;
            let message = format!("The File Zone no longer holds any hidden value of {name}.");
            self.status.activity.announce(Activity::new(Severity::Medium, "HiddenValuesPurged", message).on(name));
        }
        Ok(())
    }

    async fn expire_if_due(&self) -> Result<()> {
        let (zone, now) = (&self.zone, now_ms());
        let coverage = zone.state().coverage.clone();
        let (base_bytes, change_bytes) = coverage.bytes_to_fold();
        let history = schedule::History {
            oldest_ms: match &coverage.horizon {
                Some(horizon) => horizon.time_ms,
                None => zone.oldest_batch_ms().await?,
            },
            last_fold_ms: coverage.horizon.as_ref().map_or(0, |horizon| horizon.folded_ms),
            base_bytes,
            change_bytes,
        };
        let due = self.retention.and_then(|retention| history.due_cutoff(retention, now));
        let early = self.is_filling_up(&history).then(|| history.early_cutoff(now)).filter(|early| Some(*early) > due);
        let Some(cutoff_ms) = early.or(due) else { return Ok(()) };
        let Some(expiry) = zone.plan_expiry(cutoff_ms, self.first_batch_of_running_snapshots()).await? else {
            return Ok(());
        };
        let Expiry { horizon, time_ms, .. } = self.fold(expiry).await?;
        zone.move_horizon(horizon, time_ms, early.is_some()).await
    }

    /// Whether the changes take much of a volume that will soon have no room for a fold. Folding them early shortens the
    /// history, whereas waiting would lose the bases.
    fn is_filling_up(&self, history: &schedule::History) -> bool {
        let Some(space) = self.zone.disk_space() else { return false };
        let has_room = |bytes| self.zone.has_room(bytes, SpacePriority::Base);
        history.change_bytes >= space.total / 20
            && has_room(history.base_bytes)
            && !has_room(history.base_bytes + history.change_bytes + space.total / 10)
    }

    /// A snapshot that is being read needs the changes from its beginning, and has no rows yet to fold them into. One
    /// that has stopped continues at a later position, so it needs none of them.
    fn first_batch_of_running_snapshots(&self) -> BatchId {
        let (state, status) = (self.zone.state(), self.status.read());
        let is_running = |generation: &&GenerationState| {
            let table = generation.table();
            generation.tracked.is_active()
                && table.is_streamed()
                && generation.snapshot_done().is_none()
                && !generation.is_paused()
                && status.table_error(&table.name).is_none()
                && !state.coverage.has_no_room_for(table.generation)
        };
        state.tables.values().filter(is_running).map(|generation| generation.first_batch).min().unwrap_or(BatchId::MAX)
    }

    /// Runs the fold on a thread of its own, since capture shares the runtime's few blocking threads.
    async fn fold(&self, mut expiry: Expiry) -> Result<Expiry> {
        let cancelled = CancellationToken::new();
        let _cancel_on_drop = cancelled.clone().drop_guard();
        let (zone, blocking) = (self.zone.clone(), Blocking::new(cancelled));
        let (sender, folded) = tokio::sync::oneshot::channel();
        let work = move || {
            let began = Instant::now();
            let outcome = generation::fold_all(&zone, &blocking, &mut expiry).map(|(tables, bytes)| {
                if tables > 0 {
                    let (tables, seconds) = (count_with_noun(tables, "table"), began.elapsed().as_secs_f64());
                    tracing::info!(
                        "Folded the expired changes of {tables} in {seconds:.2} s, and wrote {bytes} bytes."
                    );
                }
                expiry
            });
            sender.send(outcome).ok();
        };
        std::thread::Builder::new().name("fold".into()).spawn(work).map_err(Error::internal)?;
        folded.await.map_err(Error::internal)?
    }

    fn warn_of_small_volume(&self) {
        let warning = self.small_volume_warning();
        if self.status.read().warnings.get(&Stage::Bases) != warning.as_ref() {
            self.status.set_warning(Stage::Bases, warning);
        }
    }

    fn small_volume_warning(&self) -> Option<Error> {
        let state = self.zone.state();
        let coverage = &state.coverage;
        let active = state.tables.values().filter(|state| state.tracked.is_active()).map(GenerationState::table);
        let mut without_base = active.filter(|table| coverage.has_no_room_for(table.generation));
        let first = without_base.next();
        if first.is_none() && !coverage.is_shortened() {
            return None;
        }
        let volume = self.zone.volume_for(coverage.bytes_needed(self.retention, now_ms()));
        let enlarge = match volume {
            Some(bytes) => format!("A volume of {} would do.", HumanBytes(bytes).to_string().replace(".00", "")),
            None => "The volume is large enough while few changes wait to be loaded.".into(),
        };
        let Some(first) = first else {
            let cause = "The File Zone's volume is too small for its retention, so a restore reaches less far back";
            let remedy = match self.retention {
                Some(_) => volume.map(|_| format!("{enlarge} Or shorten the retention."))?,
                None => "No volume can keep changes forever. Set a retention, or use a bucket.".into(),
            };
            return Some(Error::new(Reason::ZoneTooSmall, cause, remedy));
        };
        let others = match without_base.count() as u64 {
            0 => String::new(),
            count => format!(" and {}", count_with_noun(count, "more table")),
        };
        let cause = format!(
            "The File Zone's volume had no room to keep a base of {}{others}, so a restore is not possible",
            first.name
        );
        let remedy = format!("{enlarge} With enough room, `tailrace history restart` gives a table a base again.");
        Some(Error::new(Reason::ZoneTooSmall, cause, remedy))
    }
}
