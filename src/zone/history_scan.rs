//! Scans the retained batches to build a [`HistoryView`], to convert a time to a position, or to search for a change.

use std::{collections::HashSet, ops::Range};

use super::{Batch, Entry, HistoryView, PartContent, SnapshotStep, Zone, keys::DATA};
use crate::model::{BatchId, Generation, Op, PointInTime, Position, Reason, Result};

impl Zone {
    /// Builds the view of the history for one point. A time before all retained history gives [`Position::START`].
    pub async fn history_at(&self, point: PointInTime) -> Result<HistoryView> {
        let first = self.first_batch().await?;
        let head = self.state().head;
        let mut history = HistoryView::new(match point {
            PointInTime::Position(position) => position,
            PointInTime::Time(time) => self.position_at(time.timestamp_millis(), first..head + 1).await?,
        });
        let files: HashSet<_> = self.store.list(DATA, None).await?.into_iter().map(|file| file.key).collect();
        for number in first..=head {
            history.apply(&self.batch(number).await?.manifest, |key| files.contains(key));
        }
        Ok(history)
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
    async fn position_at(&self, time_ms: i64, batches: Range<BatchId>) -> Result<Position> {
        let mut position = Position::START;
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
            let reached = manifest.entries.iter().filter_map(|entry| match entry {
                Entry::Captured { position, .. }
                | Entry::Snapshot {
                    step: SnapshotStep::Planned { position, .. } | SnapshotStep::Resumed { position },
                    ..
                } => Some(*position),
                _ => None,
            });
            position = reached.fold(position, Position::max);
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
        for part in batch.manifest.parts.iter().filter(|part| part.is_changes()) {
            let rows = self.read_part(Some(batch), part, &[]).await?;
            let later = (0..rows.len()).map(|row| rows.metadata(row)).filter(|change| change.time_ms() > time_ms);
            first = later.map(|change| change.position).chain(first).min();
        }
        Ok(first)
    }
}
