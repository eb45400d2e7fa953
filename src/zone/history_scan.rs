//! Scans the retained batches to build a [`HistoryView`], to convert a time to a position, or to search for a change.

use std::{
    collections::HashSet,
    ops::{Range, RangeInclusive},
    sync::Arc,
};

use super::{
    Batch, Entry, HistoryView, Part, PartContent, SnapshotStep, Zone,
    keys::{BASES, DATA},
    manifest::Manifest,
};
use crate::model::{BatchId, Generation, Op, PointInTime, Position, Reason, Result};

/// What a scan does when a batch or the horizon cannot be read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OnDamage {
    Fail,
    /// The history counts as beginning after it. Otherwise one damaged file would stop expiry forever.
    Restart,
}

impl Zone {
    /// Builds the view of the history for one point. A time before all retained history gives [`Position::START`].
    pub async fn history_at(&self, point: PointInTime) -> Result<HistoryView> {
        let (mut history, first) = self.view_at_horizon(OnDamage::Fail).await?;
        let head = self.state().head;
        history.position = match (point, history.start) {
            (PointInTime::Position(position), _) => position,
            (PointInTime::Time(time), Some((_, start_ms))) if time.timestamp_millis() < start_ms => Position::START,
            (PointInTime::Time(time), _) => {
                self.position_at(time.timestamp_millis(), history.end, first..head + 1).await?
            }
        };
        let files = self.history_files().await?;
        history.check_files(&files);
        self.scan(&mut history, first..=head, &files, OnDamage::Fail, |_| {}).await?;
        history.hide(&self.state().purges);
        if let (PointInTime::Time(time), Some((_, start_ms))) = (point, history.start)
            && history.follows_another_server
            && time.timestamp_millis() < start_ms
        {
            history.position = Position::START;
        }
        Ok(history)
    }

    /// Returns the view that a scan begins with, and the first batch to add to it. The view is empty if there is no
    /// horizon, or if batches after it are lost.
    pub(super) async fn view_at_horizon(&self, on_damage: OnDamage) -> Result<(HistoryView, BatchId)> {
        let first = self.first_batch().await?;
        let horizon = self.state().coverage.horizon.clone().filter(|horizon| first <= horizon.batch + 1);
        let Some(horizon) = horizon else { return Ok((HistoryView::default(), first)) };
        match self.read_horizon(&horizon).await {
            Err(error) if error.reason == Reason::ZoneDamaged && on_damage == OnDamage::Restart => {
                Ok((HistoryView::default(), horizon.batch + 1))
            }
            view => Ok((view?, horizon.batch + 1)),
        }
    }

    pub(super) async fn history_files(&self) -> Result<HashSet<String>> {
        let files = [self.store.list(DATA, None).await?, self.store.list(BASES, None).await?];
        Ok(files.into_iter().flatten().map(|file| file.key).collect())
    }

    /// Adds the batches to the view, and shows each to `visit`.
    pub(super) async fn scan(
        &self,
        view: &mut HistoryView,
        batches: RangeInclusive<BatchId>,
        files: &HashSet<String>,
        on_damage: OnDamage,
        mut visit: impl FnMut(&Manifest),
    ) -> Result<()> {
        for number in batches {
            match self.batch_of_scan(number, on_damage).await? {
                Some(batch) => {
                    view.apply(&batch.manifest, |key| files.contains(key));
                    visit(&batch.manifest);
                }
                None => *view = HistoryView::new(view.position),
            }
        }
        Ok(())
    }

    pub async fn batch_unless_damaged(&self, number: BatchId) -> Result<Option<Arc<Batch>>> {
        self.batch_of_scan(number, OnDamage::Restart).await
    }

    /// When the oldest batch was written. One that is damaged counts as very old.
    pub async fn oldest_batch_ms(&self) -> Result<i64> {
        let oldest = self.batch_unless_damaged(self.first_batch().await?).await?;
        Ok(oldest.map_or(0, |batch| batch.manifest.written_ms))
    }

    pub(super) async fn batch_of_scan(&self, number: BatchId, on_damage: OnDamage) -> Result<Option<Arc<Batch>>> {
        // The batches of a pack are read without waiting for anything, which would keep capture off this thread.
        tokio::task::yield_now().await;
        match self.batch(number).await {
            Err(error) if error.reason == Reason::ZoneDamaged && on_damage == OnDamage::Restart => Ok(None),
            batch => batch.map(Some),
        }
    }

    /// Whether a generation has a change with a `wanted` operation among `commits`. Only the batches after `after` are
    /// searched.
    pub async fn has_change(
        &self,
        generation: Generation,
        after: BatchId,
        commits: Range<Position>,
        wanted: impl Fn(Op) -> bool,
    ) -> Result<bool> {
        let head = self.state().head;
        for number in after + 1..=head {
            let batch = self.batch_or_unloaded_changes(number).await?;
            batch.check_covers(generation)?;
            for part in batch.manifest.parts.iter().filter(|part| part.is_changes() && part.generation == generation) {
                let rows = self.read_part(Some(&batch), part, &[]).await?;
                if (0..rows.len()).any(|row| commits.contains(&rows.metadata(row).position) && wanted(rows.op(row))) {
                    return Ok(true);
                }
            }
            if batch.manifest.captured() >= Some(commits.end) {
                break;
            }
        }
        Ok(false)
    }

    /// Returns the position that follows all commits up to this time.
    ///
    /// It is the earliest position that the batches show to do so. A later one could be past a column that was dropped
    /// between this time and the next commit.
    async fn position_at(&self, time_ms: i64, start: Position, batches: Range<BatchId>) -> Result<Position> {
        let mut position = start;
        let mut last_with_commits = None;
        for number in batches {
            let batch = self.batch(number).await?;
            let manifest = &batch.manifest;
            let commits = manifest.parts.iter().filter_map(|part| match part.content {
                PartContent::Changes { first_commit_ms, .. } => manifest.captured().and(Some(first_commit_ms)),
                _ => None,
            });
            match commits.min() {
                Some(first) if first > time_ms => break,
                Some(_) => last_with_commits = Some(batch.clone()),
                None if manifest.written_ms > time_ms => continue,
                None => {}
            }
            // The stream may continue on another server, whose positions are lower.
            if manifest.entries.iter().any(|entry| matches!(entry, Entry::StreamReset | Entry::LogReadingStopped)) {
                (position, last_with_commits) = (Position::START, None);
            }
            position = positions_reached(manifest).fold(position, Position::max);
        }
        let Some(batch) = last_with_commits else { return Ok(position) };
        match self.first_commit_after(&batch, time_ms).await {
            // The batch's files have expired or are damaged, so the time counts as before all retained history.
            Err(error) if error.reason == Reason::ZoneDamaged => Ok(Position::START),
            later => Ok(later?.unwrap_or(position)),
        }
    }

    /// Returns the position of the batch's first commit after this time, if it has one.
    async fn first_commit_after(&self, batch: &Batch, time_ms: i64) -> Result<Option<Position>> {
        let mut first = None;
        // The files of a table that cannot be restored for lack of room are gone, and its commits matter to no other.
        let is_kept = |part: &&Part| part.is_changes() && !self.state().coverage.has_no_room_for(part.generation);
        for part in batch.manifest.parts.iter().filter(is_kept) {
            let rows = self.read_part(Some(batch), part, &[]).await?;
            let later = (0..rows.len()).map(|row| rows.metadata(row)).filter(|change| change.time_ms() > time_ms);
            first = later.map(|change| change.position).chain(first).min();
        }
        Ok(first)
    }
}

/// The positions that the source had reached when the batch was written.
pub(super) fn positions_reached(manifest: &Manifest) -> impl Iterator<Item = Position> {
    manifest.entries.iter().filter_map(|entry| match entry {
        Entry::Captured { position, .. }
        | Entry::Snapshot {
            step: SnapshotStep::Planned { position, .. } | SnapshotStep::Resumed { position }, ..
        } => Some(*position),
        _ => None,
    })
}
