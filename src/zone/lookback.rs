//! Reading back through the batches that are still kept.

use std::{collections::HashSet, ops::Range};

use super::{Batch, Entry, HistoryView, PartContent, SnapshotStep, Zone, keys::DATA};
use crate::model::{BatchId, Generation, Op, PointInTime, Position, Reason, Result};

impl Zone {
    /// A time before all that is kept comes out as position zero.
    pub async fn history_at(&self, moment: PointInTime) -> Result<HistoryView> {
        let (first, head) = (self.first_batch().await?, self.state().head);
        let mut past = HistoryView::new(match moment {
            PointInTime::Position(position) => position,
            PointInTime::Time(time) => self.position_at(time.timestamp_millis(), first..head + 1).await?,
        });
        let files: HashSet<_> = self.store.list(DATA, None).await?.into_iter().map(|file| file.key).collect();
        for number in first..=head {
            past.take(&self.batch(number).await?.manifest, |key| files.contains(key));
        }
        Ok(past)
    }

    /// Whether a generation has such a change among the commits, which lie in the batches after `after`.
    pub async fn has_change(
        &self,
        generation: Generation,
        after: BatchId,
        commits: Range<Position>,
        wanted: impl Fn(Op) -> bool,
    ) -> Result<bool> {
        let head = self.state().head;
        for number in after + 1..=head {
            let batch = self.batch_or_remainder(number).await?;
            batch.check_has(generation)?;
            for part in batch.manifest.parts.iter().filter(|part| part.is_changes() && part.generation == generation) {
                let rows = self.rows(Some(&batch), part, &[]).await?;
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

    /// No later than it has to be, for a column may have been dropped between that time and the next commit.
    async fn position_at(&self, time_ms: i64, batches: Range<BatchId>) -> Result<Position> {
        let (mut position, mut last_with_commits) = (Position(0), None);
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
                Entry::Captured { position: lsn, .. } => Some(*lsn),
                Entry::Snapshot {
                    step: SnapshotStep::Planned { position: point, .. } | SnapshotStep::Resumed { position: point },
                    ..
                } => Some(*point),
                _ => None,
            });
            position = reached.fold(position, Position::max);
        }
        let Some(batch) = last_with_commits else { return Ok(position) };
        match self.first_commit_after(&batch, time_ms).await {
            Err(error) if error.reason == Reason::ZoneDamaged => Ok(Position(0)),
            later => Ok(later?.unwrap_or(position)),
        }
    }

    async fn first_commit_after(&self, batch: &Batch, time_ms: i64) -> Result<Option<Position>> {
        let mut first = None;
        for part in batch.manifest.parts.iter().filter(|part| part.is_changes()) {
            let rows = self.rows(Some(batch), part, &[]).await?;
            let later = (0..rows.len()).map(|row| rows.metadata(row)).filter(|stamp| stamp.time_ms > time_ms);
            first = later.map(|stamp| stamp.position).chain(first).min();
        }
        Ok(first)
    }
}
