//! Moving tables' records to another position, while the loader rests.
//!
//! Replaying changes over newer rows ends in the right rows as long as each keeps its key. Where one does not, or there
//! is no key, only a reload does.

use std::sync::Arc;

use super::{Loader, ledger::Ledger};
use crate::{
    model::{Error, Loaded, Lsn, Op, Reason, Result, Stage, testing::crash_point},
    target::{Place, Record},
    zone::{Draft, Entry, Moved, Past, TableLog},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Move {
    Back,
    /// Over changes from this position on, if there are any.
    Forward(Option<Lsn>),
    /// The record stays, and the table needs a new generation, for this reason.
    Reload(&'static str),
}

impl Loader {
    /// All the tables move, or none does.
    pub async fn reposition(&self, past: &Past, logs: &[TableLog], by: u32) -> Result<Vec<Move>> {
        let (mut target, records) = self.open(Place::Installed).await?;
        let ledger = Ledger::new(self.zone_id(), records);
        let (mut moves, mut marks, mut changed) = (Vec::new(), Vec::new(), Vec::new());
        let captured = self.zone.state().captured.unwrap_or_default();
        for log in logs {
            let table = log.table();
            let old = ledger.find(Place::Installed, table).ok_or_else(|| {
                let cause = format!("{} is not in the target yet, so it has no position to change", table.name);
                Error::new(Reason::OutOfReach, cause, "Wait until it is streaming, or leave it out.")
            })?;
            let how = self.choose_move(past, log, old).await?;
            moves.push(how);
            let passed_over = match (how, log.moved.passed_over) {
                (Move::Reload(_), _) => continue,
                (Move::Back, earlier) => earlier.filter(|(from, _)| *from < past.position),
                (Move::Forward(from), earlier) => {
                    from.map(|from| (earlier.map_or(from, |earlier| earlier.0), past.position)).or(earlier)
                }
            };
            marks.push((table, passed_over));
            changed.push((old, Record { batch: past.batch.max(log.began - 1), lsn: past.position, ..old.clone() }));
        }
        target.begin().await?;
        for (old, new) in &changed {
            if old.table.appends() && new.lsn < old.lsn {
                target.rewind(&old.table, new.lsn).await?;
            }
            target.replace_record(Some(old), Some(new)).await?;
        }

        let marks = |by| {
            Draft::of(marks.iter().map(|&(table, passed_over)| {
                let moved = Moved { replays_until: captured, passed_over, by };
                Entry::Moved { table: table.name.clone(), generation: table.generation, moved }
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

    async fn choose_move(&self, past: &Past, log: &TableLog, record: &Record) -> Result<Move> {
        let table: &Arc<_> = log.table();
        if past.position >= record.lsn {
            // A change that cannot be read is a good reason to pass over it.
            let skips =
                match self.zone.has_change(table.generation, record.batch, record.lsn..past.position, |_| true).await {
                    Err(error) if error.reason == Reason::ZoneDamaged => true,
                    found => found?,
                };
            return Ok(Move::Forward(skips.then_some(record.lsn)));
        }
        let keyless = table.key.is_empty();
        let spoils = |op| keyless || op == Op::Before;
        if table.appends()
            || !self.zone.has_change(table.generation, past.batch, past.position..record.lsn, spoils).await?
        {
            return Ok(Move::Back);
        }
        Ok(Move::Reload(if keyless {
            "it has no key to replay changes by"
        } else {
            "a key changed since that position"
        }))
    }

    fn note_move(&self, Record { table, batch, lsn, .. }: &Record) {
        // What stopped it at the old position may lie behind it now.
        self.board.trouble(&table.name, Stage::Load, None);
        let loaded = Loaded { generation: table.generation, lsn: *lsn, batch: *batch, recorded: *batch };
        self.board.update(|facts| facts.loaded.extend([(table.name.clone(), loaded)]));
    }
}
