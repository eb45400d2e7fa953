//! Which generations can be restored, and from what time. Nothing here does I/O. These types are stored in the zone.
//!
//! Only a scan of the whole history can prove that, and a worker must not need one to report its status. So the journal
//! records the result of each scan, which is called a survey. The common case needs none: a new snapshot can be
//! restored from the time when it was taken.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{GenerationState, Part};
use crate::model::{BackfillMode, BatchId, Generation, TableName};

/// A shorter run of changes says too little about their rate.
const MIN_SAMPLE_MS: i64 = 3_600_000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Coverage {
    /// False in a zone that an earlier version wrote, until its first survey.
    pub is_known: bool,
    pub horizon: Option<Horizon>,
    /// The last batch that the last survey read.
    surveyed_through: BatchId,
    /// The last batch with an event whose effect only a survey can tell.
    unsettled_in: BatchId,
    /// The streamed generations that the history has.
    generations: BTreeMap<Generation, GenerationCoverage>,
}

/// Where the history begins. The bases stand for all batches up to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Horizon {
    /// The object that lists the bases.
    pub key: String,
    pub batch: BatchId,
    /// Every commit in the bases was made by this time.
    pub time_ms: i64,
    pub folded_ms: i64,
    /// Whether it passed changes that were not as old as the retention, because the volume was filling up.
    pub is_early: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GenerationCoverage {
    pub table: TableName,
    pub restorable: Restorable,
    /// The size of its base or snapshot.
    pub base_bytes: u64,
    /// The size of the changes that were captured since `since_ms`.
    pub change_bytes: u64,
    pub since_ms: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Restorable {
    /// From this time on, in milliseconds since 1970. It is a whole second.
    From(i64),
    /// Its snapshot is unfinished or was skipped, or it ended too soon.
    NotYet,
    /// A file that it needs is gone or cannot be read.
    Lost,
    /// Its files were deleted to make room. This is final.
    NoRoom,
}

/// What a scan of the history has found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Survey {
    pub through: BatchId,
    pub horizon: Option<Horizon>,
    pub generations: Vec<(Generation, GenerationCoverage)>,
}

impl Coverage {
    pub fn needs_survey(&self) -> bool {
        !self.is_known || self.unsettled_in > self.surveyed_through
    }

    /// Whether the history is shorter than the retention, because the volume was filling up.
    pub fn is_shortened(&self) -> bool {
        self.horizon.as_ref().is_some_and(|horizon| horizon.is_early)
    }

    pub fn of(&self, generation: Generation) -> Option<&GenerationCoverage> {
        self.generations.get(&generation)
    }

    pub fn has_no_room_for(&self, generation: Generation) -> bool {
        self.of(generation).is_some_and(|covered| covered.restorable == Restorable::NoRoom)
    }

    pub(super) fn generations(&self) -> impl Iterator<Item = (Generation, &GenerationCoverage)> {
        self.generations.iter().map(|(generation, covered)| (*generation, covered))
    }

    /// The earliest time to which each table can be restored.
    pub fn restorable_from(&self) -> HashMap<&TableName, i64> {
        let mut earliest = HashMap::new();
        for covered in self.generations.values() {
            if let Restorable::From(time_ms) = covered.restorable {
                earliest.entry(&covered.table).or_insert(time_ms);
            }
        }
        earliest
    }

    /// The size of the bases that a fold may have to rewrite, and the size of the changes that follow them.
    pub fn bytes_to_fold(&self) -> (u64, u64) {
        let is_changed = |covered: &&GenerationCoverage| {
            covered.change_bytes > 0 && matches!(covered.restorable, Restorable::From(_))
        };
        let changed = self.generations.values().filter(is_changed);
        changed.fold((0, 0), |(bases, changes), covered| (bases + covered.base_bytes, changes + covered.change_bytes))
    }

    /// Estimates the bytes that bases and changes take when every table can be restored for the whole retention.
    pub fn bytes_needed(&self, retention: Option<Duration>, now_ms: i64) -> u64 {
        // Changes that have filled the volume are a sample however short their run.
        let min_sample_ms = if self.is_shortened() { 1 } else { MIN_SAMPLE_MS };
        let needed = |covered: &GenerationCoverage| {
            let sampled_ms = now_ms - covered.since_ms;
            let kept_ms = retention.map_or(0.0, |retention| retention.as_millis() as f64 * 1.25);
            let factor = if sampled_ms < min_sample_ms { 1.0 } else { (kept_ms / sampled_ms as f64).max(1.0) };
            // A fold needs a second copy of both, and small changes are also kept in their manifests.
            2 * covered.base_bytes + 3 * (covered.change_bytes as f64 * factor) as u64
        };
        self.generations.values().map(needed).sum()
    }

    pub(super) fn begin(&mut self, state: &GenerationState) {
        let table = state.table();
        if table.is_streamed() {
            let covered = GenerationCoverage {
                table: table.name.clone(),
                restorable: Restorable::NotYet,
                base_bytes: 0,
                change_bytes: 0,
                since_ms: state.began_ms,
            };
            self.generations.insert(table.generation, covered);
        }
    }

    pub(super) fn unsettle(&mut self, batch: BatchId) {
        self.unsettled_in = batch;
    }

    pub(super) fn count(&mut self, part: &Part) {
        let Some(covered) = self.generations.get_mut(&part.generation) else { return };
        if part.is_snapshot() {
            covered.base_bytes += part.bytes;
        } else if part.is_changes() {
            covered.change_bytes += part.bytes;
        }
    }

    /// Call this when the batch `head` has completed the snapshot of a generation or of a partial reload.
    pub(super) fn complete(&mut self, state: &GenerationState, head: BatchId) {
        let (table, Some(snapshot)) = (state.table(), &state.snapshot) else { return };
        if table.partial_reload.is_some() {
            self.unsettle(head);
        } else if let Some(covered) = self.generations.get_mut(&table.generation)
            && covered.restorable == Restorable::NotYet
            && table.backfill_mode != BackfillMode::Skipped
            && state.tracked.is_active()
        {
            covered.restorable = Restorable::From(next_second(snapshot.time_ms()));
        }
    }

    pub(super) fn mark_unrestorable(&mut self, generations: &[Generation]) {
        for generation in generations {
            if let Some(covered) = self.generations.get_mut(generation) {
                covered.restorable = Restorable::NoRoom;
            }
        }
    }

    /// `began_later` says whether a generation began after the batches that the survey has read.
    pub(super) fn apply_survey(&mut self, survey: &Survey, began_later: impl Fn(&TableName, Generation) -> bool) {
        let mut earlier = std::mem::take(&mut self.generations);
        for (generation, found) in &survey.generations {
            let mut covered = found.clone();
            match earlier.remove(generation) {
                // Its figures are kept too, because they say how much room it would need.
                Some(known) if known.restorable == Restorable::NoRoom => covered = known,
                Some(known) if found.restorable == Restorable::NoRoom => {
                    covered = GenerationCoverage { restorable: Restorable::NoRoom, ..known };
                }
                _ => {}
            }
            self.generations.insert(*generation, covered);
        }
        self.generations.extend(earlier.into_iter().filter(|(id, covered)| began_later(&covered.table, *id)));
        self.horizon.clone_from(&survey.horizon);
        self.surveyed_through = survey.through;
        self.is_known = true;
    }
}

/// Rounds up, because a status has whole seconds and an earlier time could not be restored.
pub(super) fn next_second(time_ms: i64) -> i64 {
    (time_ms + 999).div_euclid(1000) * 1000
}
