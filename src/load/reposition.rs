//! Moving tables' records to another position, while the loader rests.
//!
//! Replaying changes over newer rows ends in the right rows as long as each keeps its key. Where one does not, or there
//! is no key, only a reload does.

use std::sync::Arc;

use super::{Loader, ledger::Checkpoints};
use crate::{
    model::{Error, Op, Position, Reason, Result, testing::crash_point},
    target::{TableCheckpoint, TableRole},
    worker_state::{LoadedTable, Stage},
    zone::{BatchDraft, Entry, GenerationState, HistoryView, Reposition},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Move {
    Back,
    /// Over changes from this position on, if there are any.
    Forward(Option<Position>),
    /// The record stays, and the table needs a new generation, for this reason.
    Reload(&'static str),
}

impl Loader {
    /// All the tables move, or none does.
    pub async fn reposition(&self, past: &HistoryView, logs: &[GenerationState], by: u32) -> Result<Vec<Move>> {
        let (mut target, records) = self.open(TableRole::Live).await?;
        let ledger = Checkpoints::new(self.zone_id(), records);
        let (mut moves, mut marks, mut changed) = (Vec::new(), Vec::new(), Vec::new());
        let captured = self.zone.state().captured.unwrap_or_default();
        for log in logs {
            let table = log.table();
            let old = ledger.find(TableRole::Live, table).ok_or_else(|| {
                let cause = format!("{} is not in the target yet, so it has no position to change", table.name);
                Error::new(Reason::OutOfReach, cause, "Wait until it is streaming, or leave it out.")
            })?;
            let how = self.choose_move(past, log, old).await?;
            moves.push(how);
            let passed_over = match (how, log.reposition.skipped_range) {
                (Move::Reload(_), _) => continue,
                (Move::Back, earlier) => earlier.filter(|(from, _)| *from < past.position),
                (Move::Forward(from), earlier) => {
                    from.map(|from| (earlier.map_or(from, |earlier| earlier.0), past.position)).or(earlier)
                }
            };
            marks.push((table, passed_over));
            changed.push((
                old,
                TableCheckpoint { batch: past.batch.max(log.began - 1), position: past.position, ..old.clone() },
            ));
        }
        target.begin().await?;
        for (old, new) in &changed {
            if old.table.is_append_only() && new.position < old.position {
                target.rewind(&old.table, new.position).await?;
            }
            target.replace_checkpoint(Some(old), Some(new)).await?;
        }

        let marks = |by| {
            BatchDraft::of(marks.iter().map(|&(table, passed_over)| {
                let moved = Reposition { replays_until: captured, skipped_range: passed_over, by };
                Entry::Repositioned { table: table.name.clone(), generation: table.generation, reposition: moved }
            }))
        };
        // First, since a mark without its move only makes the loader careful.
        self.zone.commit(marks(None)).await?;
        target.commit().await?;
        crash_point("action.moved");
        self.zone.commit(marks(Some(by))).await?;
        changed.iter().for_each(|(_, new)| self.note_move(new));
        Ok(moves)
    }

    async fn choose_move(&self, past: &HistoryView, log: &GenerationState, record: &TableCheckpoint) -> Result<Move> {
        let table: &Arc<_> = log.table();
        if past.position >= record.position {
            // A change that cannot be read is a good reason to pass over it.
            let skips = match self
                .zone
                .has_change(table.generation, record.batch, record.position..past.position, |_| true)
                .await
            {
                Err(error) if error.reason == Reason::ZoneDamaged => true,
                found => found?,
            };
            return Ok(Move::Forward(skips.then_some(record.position)));
        }
        let keyless = table.key.is_empty();
        let spoils = |op| keyless || op == Op::Before;
        if table.is_append_only()
            || !self.zone.has_change(table.generation, past.batch, past.position..record.position, spoils).await?
        {
            return Ok(Move::Back);
        }
        Ok(Move::Reload(if keyless {
            "it has no key to replay changes by"
        } else {
            "a key changed since that position"
        }))
    }

    fn note_move(&self, TableCheckpoint { table, batch, position: lsn, .. }: &TableCheckpoint) {
        // What stopped it at the old position may lie behind it now.
        self.status.set_table_error(&table.name, Stage::Load, None);
        let loaded =
            LoadedTable { generation: table.generation, position: *lsn, batch: *batch, checkpoint_batch: *batch };
        self.update_progress(|progress| progress.tables.extend([(table.name.clone(), loaded)]));
    }
}
