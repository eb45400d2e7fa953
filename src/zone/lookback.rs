//! Reading back through the batches that are still kept.

use std::{collections::HashSet, ops::Range};

use super::{Batch, Content, Entry, Past, SnapshotStep, Zone, keys::DATA};
use crate::model::{BatchId, Generation, Lsn, Moment, Op, Reason, Result};

impl Zone {
    /// A time before all that is kept comes out as position zero.
    pub async fn past(&self, moment: Moment) -> Result<Past> {
        let (first, head) = (self.first_batch().await?, self.state().head);
        let mut past = Past::new(match moment {
            Moment::Lsn(position) => position,
            Moment::Time(time) => self.position_at(time.timestamp_millis(), first..head + 1).await?,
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
        commits: Range<Lsn>,
        wanted: impl Fn(Op) -> bool,
    ) -> Result<bool> {
        let head = self.state().head;
        for number in after + 1..=head {
            let batch = self.batch_or_remainder(number).await?;
            batch.check_has(generation)?;
            for part in batch.manifest.parts.iter().filter(|part| part.is_changes() && part.generation == generation) {
                let rows = self.rows(Some(&batch), part, &[]).await?;
                if (0..rows.len()).any(|row| commits.contains(&rows.stamp(row).lsn) && wanted(rows.op(row))) {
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
    async fn position_at(&self, time_ms: i64, batches: Range<BatchId>) -> Result<Lsn> {
        let (mut position, mut last_with_commits) = (Lsn(0), None);
        for number in batches {
            let batch = self.batch(number).await?;
            let manifest = &batch.manifest;
            let commits = manifest.parts.iter().filter_map(|part| match part.content {
                Content::Changes { first_commit_ms, .. } => manifest.captured().and(Some(first_commit_ms)),
                _ => None,
            });
            match commits.min() {
                Some(first) if first > time_ms => break,
                Some(_) => last_with_commits = Some(batch.clone()),
                None if manifest.written_ms > time_ms => continue,
                None => {}
            }
            let reached = manifest.entries.iter().filter_map(|entry| match entry {
                Entry::Captured { lsn, .. } => Some(*lsn),
                Entry::Snapshot {
                    step: SnapshotStep::Planned { point, .. } | SnapshotStep::Resumed { point }, ..
                } => Some(*point),
                _ => None,
            });
            position = reached.fold(position, Lsn::max);
        }
        let Some(batch) = last_with_commits else { return Ok(position) };
        match self.first_commit_after(&batch, time_ms).await {
            Err(error) if error.reason == Reason::ZoneDamaged => Ok(Lsn(0)),
            later => Ok(later?.unwrap_or(position)),
        }
    }

    async fn first_commit_after(&self, batch: &Batch, time_ms: i64) -> Result<Option<Lsn>> {
        let mut first = None;
        for part in batch.manifest.parts.iter().filter(|part| part.is_changes()) {
            let rows = self.rows(Some(batch), part, &[]).await?;
            let later = (0..rows.len()).map(|row| rows.stamp(row)).filter(|stamp| stamp.time_ms > time_ms);
            first = later.map(|stamp| stamp.lsn).chain(first).min();
        }
        Ok(first)
    }
}
