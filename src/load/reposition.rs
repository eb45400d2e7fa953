//! Moves tables' checkpoints to another position, while the loader is paused.
//!
//! Replaying changes over newer rows ends with the right rows as long as every row keeps its key. If a key changed, or
//! the table has none, the table must be resynced instead.

use super::{Loader, checkpoints::Checkpoints, loaded_table};
use crate::{
    model::{Error, Op, Position, Reason, Result, testing::crash_point},
    target::{TableCheckpoint, TableRole},
    worker_state::Stage,
    zone::{BatchDraft, Entry, GenerationState, HistoryView, Reposition},
};

/// What repositioning did to one table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RepositionOutcome {
    Back,
    /// If the move skips any changes, this holds the position at which they begin.
    Forward(Option<Position>),
    /// The checkpoint was not moved, and the table needs a resync. The reason is a clause that follows "because".
    Resync(&'static str),
}

impl Loader {
    /// Moves the tables to the position of `history` in one transaction. `action` is a digest of the action's name.
    pub async fn reposition(
        &self,
        history: &HistoryView,
        generations: &[GenerationState],
        action: u32,
    ) -> Result<Vec<RepositionOutcome>> {
        let (mut target, stored) = self.open(TableRole::Live).await?;
        let checkpoints = Checkpoints::new(self.zone_id(), stored);
        let captured = self.zone.state().captured.unwrap_or(Position::START);
        let mut moves = Vec::new();
        let mut skipped_ranges = Vec::new();
        let mut replacements = Vec::new();
        for generation in generations {
            let table = generation.table();
            let is_up_to_date =
                |live: &&TableCheckpoint| live.table.snapshot_id() == generation.tracked.latest_snapshot_id();
            let old = checkpoints.find(TableRole::Live, table).filter(is_up_to_date).ok_or_else(|| {
                let cause = format!(
                    "Cannot change the position of {}, because its snapshot is not in the target yet",
                    table.name
                );
                Error::new(Reason::OutOfReach, cause, "Wait until the table is streaming, or leave it out.")
            })?;
            let chosen = self.choose_move(history, generation, old).await?;
            moves.push(chosen);
            let skipped_before = generation.reposition.skipped_range;
            let skipped_range = match chosen {
                RepositionOutcome::Resync(_) => continue,
                RepositionOutcome::Back => skipped_before.filter(|(start, _)| *start < history.position),
                RepositionOutcome::Forward(None) => skipped_before,
                RepositionOutcome::Forward(Some(from)) => {
                    Some((skipped_before.map_or(from, |(start, _)| start), history.position))
                }
            };
            skipped_ranges.push((table, skipped_range));
            let batch = history.batch.max(generation.first_batch - 1);
            replacements.push((old, TableCheckpoint { batch, position: history.position, ..old.clone() }));
        }
        target.begin().await?;
        for (old, new) in &replacements {
            if old.table.is_append_only() && new.position < old.position {
                target.rewind(&old.table, new.position).await?;
            }
            target.replace_checkpoint(Some(old), Some(new)).await?;
        }

        let journal_entries = |by| {
            BatchDraft::of(skipped_ranges.iter().map(|&(table, skipped_range)| {
                let reposition = Reposition { replays_until: captured, skipped_range, action_digest: by };
                Entry::Repositioned { table: table.name.clone(), generation: table.generation, reposition }
            }))
        };
        // The zone is written first. If a crash then loses the move, the loader only merges in a slower way, whereas a
        // move that the zone did not record would make it take replayed keys for new ones.
        self.zone.commit(journal_entries(None)).await?;
        target.commit().await?;
        crash_point("action.moved");
        self.zone.commit(journal_entries(Some(action))).await?;
        for (_, new) in &replacements {
            self.report_move(new);
        }
        Ok(moves)
    }

    async fn choose_move(
        &self,
        history: &HistoryView,
        generation: &GenerationState,
        live: &TableCheckpoint,
    ) -> Result<RepositionOutcome> {
        let table = generation.table();
        if history.position >= live.position {
            let skipped = live.position..history.position;
            let skips_changes = match self.zone.has_change(table.generation, live.batch, skipped, |_| true).await {
                // An unreadable change may be the very reason for the move, so it must not make the move fail.
                Err(error) if error.reason == Reason::ZoneDamaged => true,
                found => found?,
            };
            return Ok(RepositionOutcome::Forward(skips_changes.then_some(live.position)));
        }
        if table.keeps_versions() {
            return Ok(RepositionOutcome::Resync("its Scd2 history cannot be replayed"));
        }
        let is_keyless = table.key.is_empty();
        let prevents_replay = |op| is_keyless || op == Op::Before;
        let replayed = history.position..live.position;
        if table.is_append_only()
            || !self.zone.has_change(table.generation, history.batch, replayed, prevents_replay).await?
        {
            return Ok(RepositionOutcome::Back);
        }
        Ok(RepositionOutcome::Resync(if is_keyless {
            "it has no key, so its changes cannot be replayed"
        } else {
            "a row's key changed after that position"
        }))
    }

    fn report_move(&self, checkpoint: &TableCheckpoint) {
        let name = &checkpoint.table.name;
        // The move may have skipped the change that made the table fail.
        self.status.set_table_error(name, Stage::Load, None);
        self.update_progress(|progress| {
            progress.tables.insert(name.clone(), loaded_table(checkpoint));
        });
    }
}
