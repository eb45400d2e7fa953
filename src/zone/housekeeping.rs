//! Roll-up, checkpoints, orphans and retention.
//!
//! Each step is recorded before anything that depends on it is deleted, so a crash leaves only too much.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use super::{
    BatchDraft, Entry, SpacePriority, Zone,
    keys::{DATA, MANIFESTS, WRITERS},
    manifest::HousekeepingRecord,
    retention, rollup,
};
use crate::{
    model::{
        BatchId, Generation, Result, TableName,
        calendar::now_ms,
        testing::{self, crash_point},
    },
    storage::Object,
    worker_state::{Consumer, LoaderPositions, Stage, Status},
};

/// A start reads every batch since the last checkpoint, so many batches bring a round forward.
const BATCHES_A_ROUND: BatchId = 1000;

pub struct Housekeeper {
    pub zone: Arc<Zone>,
    pub positions: LoaderPositions,
    pub status: Status,
    pub retention: Option<Duration>,
}

impl Housekeeper {
    pub async fn run(&self) -> Result<()> {
        self.measure().await?;
        loop {
            let pressed = tokio::select! {
                () = self.zone.short_of_space.notified() => true,
                () = tokio::time::sleep(period().min(Duration::from_secs(5))) => false,
            };
            if pressed || self.is_due() {
                self.round().await?;
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            self.record_installs().await?;
            self.status.clear_error(Stage::Housekeeping);
        }
    }

    /// Lets a later worker show which tables are in the target before it has reached that.
    pub async fn record_installs(&self) -> Result<()> {
        let installed: Vec<_> = {
            let (state, positions) = (self.zone.state(), self.positions.read());
            let unrecorded = state.tables.values().filter(|log| !log.installed && !log.is_repeated_full_load());
            let generations = unrecorded.map(|log| (log.table().name.clone(), log.table().generation));
            let is_loaded = |(table, generation): &(TableName, Generation)| {
                positions.of(Consumer::TARGET).tables.get(table).is_some_and(|loaded| loaded.generation == *generation)
            };
            generations.filter(is_loaded).collect()
        };
        if !installed.is_empty() {
            self.zone.commit(BatchDraft::of([Entry::Installed(installed)])).await?;
        }
        Ok(())
    }

    pub fn is_due(&self) -> bool {
        let state = self.zone.state();
        now_ms() - state.housekept_ms >= period().as_millis() as i64
            || state.head - state.housekept_at >= BATCHES_A_ROUND
    }

    pub async fn round(&self) -> Result<()> {
        let zone = &self.zone;
        if !zone.has_room(0, SpacePriority::Retention) {
            // On a volume that is quite full, nothing can be recorded until something is gone.
            self.sweep(0).await?;
        }
        let swept = zone.first_unsettled().max(zone.state().swept);
        zone.resolve_pending_commits().await?;
        self.sweep(swept).await?;

        let rolled = self.roll_up().await?;
        let checkpoint = zone.checkpoint().await?;
        crash_point("housekeeping.checkpointed");
        let housekept = {
            let (state, positions) = (zone.state(), self.positions.read());
            let needed = match zone.has_room(0, SpacePriority::Capture) {
                true => retention::first_needed_by_moving(&state, &positions, &self.status.read()),
                false => retention::first_needed(&state, &positions),
            };
            let floor = needed.min(rolled + 1).min(checkpoint + 1).max(state.floor);
            let (released, behind) =
                (retention::releasable(&state, &positions, swept), retention::behind(&state, &positions, floor));
            HousekeepingRecord { floor, rolled, swept, released, behind }
        };
        let floor = housekept.floor;
        zone.keep_unloaded(housekept.behind.iter().map(|(generation, _)| *generation).collect(), floor).await?;
        if zone.has_room(0, SpacePriority::Retention) {
            zone.pack(floor).await?;
        }
        zone.commit(BatchDraft::of([Entry::Housekeeping(housekept)])).await?;
        crash_point("housekeeping.floor_published");

        zone.delete_below(WRITERS, zone.epoch()).await?;
        zone.expire_unloaded().await?;
        zone.delete_below(MANIFESTS, floor).await?;
        crash_point("housekeeping.deleted");
        self.sweep(swept).await?;
        zone.store.sweep_temporaries(period().max(Duration::from_secs(60))).await?;
        self.measure().await
    }

    /// Returns the last batch that is rolled up.
    async fn roll_up(&self) -> Result<BatchId> {
        let (mut rolled, head, floor, swept) = {
            let state = self.zone.state();
            (state.rolled, state.head, state.floor, state.swept)
        };
        while rolled < head {
            if !self.zone.has_room(0, SpacePriority::Retention) {
                // What is loaded would be deleted at once, so it need not be written.
                return Ok(rolled.max(retention::first_needed(&self.zone.state(), &self.positions.read()) - 1));
            }
            let mut draft = BatchDraft::default();
            rolled = rollup::roll_up(&self.zone, &mut draft, rolled + 1, head).await?;
            if !draft.parts.is_empty() {
                crash_point("housekeeping.rolled_up");
                draft.entries.push(Entry::Housekeeping(HousekeepingRecord {
                    floor,
                    rolled,
                    swept,
                    ..HousekeepingRecord::default()
                }));
                self.zone.commit(draft).await?;
            }
        }
        Ok(rolled)
    }

    /// Deletes orphans, and history that is too old or in the way.
    async fn sweep(&self, unsettled: BatchId) -> Result<()> {
        let unread = self.zone.history.try_write();
        let retention = self.retention.filter(|_| unread.is_ok());
        let files = self.zone.store.list(DATA, None).await?;

        let (orphans, history) = retention::sort_out(&self.zone.state(), files, unsettled, self.zone.epoch());

        let expired = history.partition_point(|file| retention.is_some_and(|retention| file.age() > retention));
        self.delete(&orphans).await?;
        self.delete(&history[..expired]).await?;
        // A margin, so that the next few writes do not each bring a round.
        let margin = self.zone.store.disk_space().map_or(0, |space| (space.total / 10).min(1 << 30));
        if !self.zone.has_room(0, SpacePriority::Retention) {
            for files in
                history[expired..].chunks(8).take_while(|_| !self.zone.has_room(margin, SpacePriority::Retention))
            {
                self.delete(files).await?;
            }
        }
        let is_pressed = !self.zone.has_room(0, SpacePriority::Retention);
        self.zone.expire_packs(if is_pressed { Some(Duration::ZERO) } else { retention }).await
    }

    async fn delete(&self, files: &[Object]) -> Result<()> {
        self.zone.store.delete(files.iter().map(|file| file.key.clone()).collect()).await
    }

    async fn measure(&self) -> Result<()> {
        let bytes = self.zone.store.list("", None).await?.iter().map(|object| object.bytes).sum();
        self.zone.bytes.store(bytes, Ordering::Relaxed);
        Ok(())
    }
}

fn period() -> Duration {
    testing::interval("HOUSEKEEPING_MS", Duration::from_secs(300))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::Location, storage};

    #[tokio::test]
    async fn nothing_expires_under_one_who_goes_back() {
        let folder = tempfile::tempdir().unwrap();
        let store = storage::open(&Location::Folder(folder.path().into()), "zone").unwrap();
        let zone = Arc::new(Zone::claim(store).await.unwrap());
        let housekeeper = Housekeeper {
            zone: zone.clone(),
            positions: LoaderPositions::default(),
            status: Status::default(),
            retention: Some(Duration::ZERO),
        };

        let kept = zone.keep_history().await;
        for _ in 0..4 {
            housekeeper.round().await.unwrap();
        }
        assert!(zone.state().floor > 1);
        assert_eq!(zone.first_batch().await.unwrap(), 1);
        assert_eq!(zone.batch(1).await.unwrap().manifest.batch, 1);

        drop(kept);
        housekeeper.round().await.unwrap();
        assert_eq!(zone.first_batch().await.unwrap(), zone.state().floor);
    }
}
