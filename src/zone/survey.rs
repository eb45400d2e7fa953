//! Scans the history to find the earliest time to which each generation can be restored.

use std::collections::HashMap;

use super::{
    Entry, GenerationHistory, HistoryView, PartContent, Zone, ZoneState,
    coverage::{GenerationCoverage, Horizon, Restorable, Survey, next_second},
    history_scan::{OnDamage, positions_reached},
    manifest::Manifest,
};
use crate::model::{BackfillMode, Generation, Position, Result, calendar::now_ms};

/// What a survey gathers beside the view.
#[derive(Default)]
struct Tally {
    /// For each batch that reaches a position, that position and the earliest time that may be converted to it.
    timeline: Vec<(Position, i64)>,
    change_bytes: HashMap<Generation, u64>,
}

impl Zone {
    /// Scans the history, and records the result in the journal.
    pub async fn survey(&self) -> Result<()> {
        let (view, _) = self.view_at_horizon(OnDamage::Restart).await?;
        let horizon = self.state().coverage.horizon.clone();
        self.commit_survey_from(view, horizon).await
    }

    /// `view` is the view at `horizon`, or an empty one if the history does not reach back to that.
    pub(super) async fn commit_survey_from(&self, mut view: HistoryView, horizon: Option<Horizon>) -> Result<()> {
        let first = self.first_batch().await?;
        if first > view.batch + 1 {
            view = HistoryView::default();
        }
        let (first, through) = (first.max(view.batch + 1), self.state().head);
        let files = self.history_files().await?;
        let mut tally = Tally::default();
        view.position = Position::MAX;
        view.check_files(&files);
        self.scan(&mut view, first..=through, &files, OnDamage::Restart, |manifest| tally.add(manifest)).await?;
        let generations = {
            let state = self.state();
            view.hide(&state.purges);
            tally.coverage(&view, &state)
        };
        self.commit_entry(Entry::Surveyed(Survey { through, horizon, generations })).await
    }
}

impl Tally {
    fn add(&mut self, manifest: &Manifest) {
        let mut time_ms = manifest.written_ms;
        for part in &manifest.parts {
            if let PartContent::Changes { first_commit_ms, .. } = part.content {
                time_ms = time_ms.min(first_commit_ms);
                *self.change_bytes.entry(part.generation).or_default() += part.bytes;
            }
        }
        self.timeline.extend(positions_reached(manifest).max().map(|position| (position, time_ms)));
    }

    fn coverage(mut self, view: &HistoryView, state: &ZoneState) -> Vec<(Generation, GenerationCoverage)> {
        // Each entry gets the earliest time of any batch that reaches its position or a later one.
        self.timeline.sort_unstable();
        for index in (1..self.timeline.len()).rev() {
            self.timeline[index - 1].1 = self.timeline[index - 1].1.min(self.timeline[index].1);
        }
        let since_ms = view.start.map_or_else(now_ms, |(_, time_ms)| time_ms);
        let covered = |table: &crate::model::Table, restorable, base_bytes| {
            let change_bytes = self.change_bytes.get(&table.generation).copied().unwrap_or(0);
            let covered =
                GenerationCoverage { table: table.name.clone(), restorable, base_bytes, change_bytes, since_ms };
            (table.generation, covered)
        };
        let seen = view.generations.values().map(|history| {
            let base_bytes = history.snapshot.files.iter().map(|(_, part)| part.bytes).sum();
            covered(&history.table, self.restorable(view, history, state), base_bytes)
        });
        let unseen = state.tables.values().filter(|current| {
            let table = current.table();
            current.tracked.is_active()
                && table.is_streamed()
                && current.first_batch <= view.last_batch()
                && !view.generations.contains_key(&table.generation)
        });
        seen.chain(unseen.map(|current| covered(current.table(), Restorable::Lost, 0))).collect()
    }

    fn restorable(&self, view: &HistoryView, history: &GenerationHistory, state: &ZoneState) -> Restorable {
        let table = &history.table;
        if history.has_no_room {
            return Restorable::NoRoom;
        }
        let is_in_time = |last: Position, time_ms: i64| {
            let passed = self.timeline.get(self.timeline.partition_point(|(position, _)| *position <= last));
            passed.is_none_or(|(_, passed_ms)| time_ms < *passed_ms)
        };
        let mut ranges = view.timed_ranges(history).into_iter().filter(|_| !history.has_hidden_key);
        if let Some(range) = ranges.find(|range| is_in_time(range.last, next_second(range.first_ms))) {
            return Restorable::From(next_second(range.first_ms));
        }
        // In a zone of an earlier version, the history may begin after the snapshot was taken.
        let done_in = state.generation(&table.name, table.generation).and_then(|state| state.snapshot_done());
        let has_expired = history.snapshot.position.is_none() && done_in.is_some_and(|done| done <= view.last_batch());
        let lacks_files = history.snapshot.is_incomplete
            || history.partial_reloads.iter().any(|reload| reload.snapshot.is_incomplete)
            || history.snapshot.position.is_some_and(|first| first < view.changes_retained_from(table.generation));
        if table.backfill_mode != BackfillMode::Skipped && (has_expired || lacks_files) {
            Restorable::Lost
        } else {
            Restorable::NotYet
        }
    }
}
