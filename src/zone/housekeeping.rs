//! The background task that rolls up small parts, writes zone checkpoints, and deletes orphaned files.
//!
//! Each step is committed to the journal before anything that it makes unnecessary is deleted. A crash can therefore
//! leave extra files, but never lose a needed one.

use std::{
    sync::{Arc, PoisonError},
    time::Duration,
};

use super::{
    BatchDraft, Entry, SpacePriority, Zone,
    keys::{DATA, MANIFESTS, WRITERS},
    manifest::HousekeepingRecord,
    retention::{self, UnreferencedFiles},
    rollup,
};
use crate::{
    model::{
        BatchId, Result,
        calendar::now_ms,
        testing::{self, crash_point},
    },
    worker_state::{Consumer, LoaderPositions, Stage, Status},
};

/// A starting worker reads every batch since the last zone checkpoint, so this many batches start a round early.
const BATCHES_PER_ROUND: BatchId = 1000;

pub struct Housekeeper {
    pub zone: Arc<Zone>,
    pub positions: LoaderPositions,
    pub status: Status,
}

impl Housekeeper {
    pub async fn run(&self) -> Result<()> {
        self.zone.measure_size().await?;
        loop {
            let is_short_of_space = tokio::select! {
                () = self.zone.short_of_space.notified() => true,
                () = tokio::time::sleep(round_interval().min(Duration::from_secs(5))) => false,
            };
            if is_short_of_space || self.is_due() {
                self.run_round().await?;
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            self.record_loaded_generations().await?;
            self.status.clear_error(Stage::Housekeeping);
        }
    }

    /// Records which generations are in the target, so that a later worker can report that before it has connected.
    pub async fn record_loaded_generations(&self) -> Result<()> {
        let newly_loaded: Vec<_> = {
            let (state, positions) = (self.zone.state(), self.positions.read());
            let snapshots = state
                .tables
                .values()
                .flat_map(|current| [current].into_iter().chain(current.partial_reload.as_deref()));
            let unrecorded = snapshots.filter(|current| !current.is_in_target && !current.is_repeated_full_load());
            let loaded =
                unrecorded.filter(|current| positions.of(Consumer::TARGET).has_loaded_snapshot(current.table()));
            loaded.map(|current| (current.table().name.clone(), current.table().snapshot_id())).collect()
        };
        if !newly_loaded.is_empty() {
            self.zone.commit(BatchDraft::of([Entry::GenerationsLoaded(newly_loaded)])).await?;
        }
        Ok(())
    }

    pub fn is_due(&self) -> bool {
        let state = self.zone.state();
        now_ms() - state.last_housekeeping_ms >= round_interval().as_millis() as i64
            || state.head - state.last_housekeeping_batch >= BATCHES_PER_ROUND
    }

    pub async fn run_round(&self) -> Result<()> {
        let zone = &self.zone;
        let _no_purge = zone.housekeeping_lock.lock().await;
        if !zone.has_room(0, SpacePriority::Retention) {
            // A completely full volume cannot take a commit until something is deleted.
            self.sweep(0).await?;
        }
        let swept = zone.oldest_uncommitted_write().max(zone.state().swept_before);
        zone.resolve_pending_commits().await?;
        self.sweep(swept).await?;

        let rolled = self.roll_up().await?;
        let checkpoint = zone.checkpoint().await?;
        crash_point("housekeeping.checkpointed");
        let record = {
            let (state, positions) = (zone.state(), self.positions.read());
            // Passing a stalled table means copying its changes, which needs free space.
            let needed = if zone.has_room(0, SpacePriority::Capture) {
                retention::first_needed_unless_stalled(&state, &positions, &self.status.read())
            } else {
                retention::first_needed(&state, &positions)
            };
            let floor = needed.min(rolled + 1).min(checkpoint + 1).max(state.floor);
            let released = retention::releasable(&state, &positions, swept);
            let behind = retention::behind_floor(&state, &positions, floor);
            HousekeepingRecord {
                floor,
                rolled_up_through: rolled,
                swept_before: swept,
                released_files: released,
                behind_floor: behind,
            }
        };
        let floor = record.floor;
        zone.pack_unloaded(record.behind_floor.iter().map(|(generation, _)| *generation).collect(), floor).await?;
        // A pack is smaller than the manifests that it replaces.
        if zone.has_room(0, SpacePriority::Unblocking) {
            zone.pack_manifests(floor).await?;
        } else if floor > zone.state().floor {
            zone.mark_all_unrestorable().await?;
        }
        zone.commit(BatchDraft::of([Entry::Housekeeping(record)])).await?;
        crash_point("housekeeping.floor_published");

        zone.delete_below(WRITERS, zone.epoch()).await?;
        zone.expire_unloaded().await?;
        zone.delete_below(MANIFESTS, floor).await?;
        crash_point("housekeeping.deleted");
        self.sweep(swept).await?;
        zone.store.sweep_temporaries(round_interval().max(Duration::from_secs(60))).await?;
        zone.cached_pack.lock().unwrap_or_else(PoisonError::into_inner).take();
        zone.measure_size().await
    }

    /// Rolls up the inline parts of all batches so far. Returns the last batch that needs no more rolling up.
    async fn roll_up(&self) -> Result<BatchId> {
        let (mut rolled, head, floor, swept) = {
            let state = self.zone.state();
            (state.rolled_up_through, state.head, state.floor, state.swept_before)
        };
        while rolled < head {
            if !self.zone.has_room(0, SpacePriority::Retention) {
                // Space is short, so a file of changes that are already loaded would be deleted at once. Skip writing
                // it.
                return Ok(rolled.max(retention::first_needed(&self.zone.state(), &self.positions.read()) - 1));
            }
            let mut draft = BatchDraft::default();
            rolled = rollup::roll_up(&self.zone, &mut draft, rolled + 1, head).await?;
            if !draft.parts.is_empty() {
                crash_point("housekeeping.rolled_up");
                draft.entries.push(Entry::Housekeeping(HousekeepingRecord {
                    floor,
                    rolled_up_through: rolled,
                    swept_before: swept,
                    ..HousekeepingRecord::default()
                }));
                self.zone.commit(draft).await?;
            }
        }
        Ok(rolled)
    }

    /// Deletes orphans that were written before the batch `sweep_before`. If space is short, it also deletes history.
    async fn sweep(&self, sweep_before: BatchId) -> Result<()> {
        let files = self.zone.store.list(DATA, None).await?;
        let UnreferencedFiles { orphans, history } =
            retention::unreferenced_files(&self.zone.state(), files, sweep_before, self.zone.epoch());
        self.zone.store.delete(orphans.into_iter().map(|file| file.key).collect()).await?;
        self.zone.make_room(history).await
    }
}

pub fn round_interval() -> Duration {
    testing::interval("HOUSEKEEPING_MS", Duration::from_secs(300))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::Location, storage};

    #[tokio::test]
    async fn nothing_expires_while_the_history_is_being_read() {
        let folder = tempfile::tempdir().unwrap();
        let store = storage::open(&Location::Folder(folder.path().into()), "zone").unwrap();
        let zone = Arc::new(Zone::claim(store).await.unwrap());
        let housekeeper =
            Housekeeper { zone: zone.clone(), positions: LoaderPositions::default(), status: Status::default() };
        for _ in 0..4 {
            housekeeper.run_round().await.unwrap();
        }
        assert!(zone.state().floor > 1);

        let kept = zone.keep_history().await;
        let expiry = zone.plan_expiry(i64::MAX, BatchId::MAX).await.unwrap().unwrap();
        let mut expire = std::pin::pin!(zone.move_horizon(expiry.horizon, expiry.time_ms, false));
        assert!(tokio::time::timeout(Duration::from_millis(300), &mut expire).await.is_err());
        assert_eq!(zone.first_batch().await.unwrap(), 1);
        assert_eq!(zone.batch(1).await.unwrap().manifest.batch, 1);

        drop(kept);
        expire.await.unwrap();
        assert_eq!(zone.first_batch().await.unwrap(), zone.state().floor);
    }
}
