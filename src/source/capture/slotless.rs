//! A River with no `Log` table: no slot and no publication, and so only the watch on the catalog.

use super::{Capture, writer::vouch};
use crate::{
    model::{Position, Result},
    postgres::Session,
    source::{Source, remove, slot, survey::Survey, wal_position},
    zone::{BatchDraft, Entry, GenerationState, StreamOrigin, ZoneState},
};

/// A dropped table's last changes are still to be read from the slot, and a table with history keeps the slot until a
/// survey has found that it may leave.
pub fn needs_slot(survey: &Survey, state: &ZoneState) -> bool {
    let is_draining = |log: &GenerationState| match log.tracked.ends {
        None => !survey.existing.contains(&log.table().name) || log.table().keeps_history(),
        ends => ends > state.captured && state.captured.is_some(),
    };
    survey.streams || state.tables.values().any(|log| log.table().is_streamed() && is_draining(log))
}

impl Source {
    /// Gives up the slot if there was one, and returns the position to count from.
    pub(super) async fn open_without_slot(&self, session: &Session) -> Result<Position> {
        slot::end_predecessors(session, &self.zone).await?;
        let origin = self.zone.state().origin.clone();
        if let Some(StreamOrigin { slot, owns_slot, .. }) = origin {
            self.zone.commit(BatchDraft::of([Entry::SlotDroppedForBudget])).await?;
            remove(&self.plan(), Some(&self.zone)).await?;
            self.zone.commit(BatchDraft::of([Entry::LogReadingStopped])).await?;
            let why = "No table is read from the log";
            if owns_slot {
                self.board.alert("SlotDropped", format!("{why}, so the slot {slot} is dropped."));
            } else {
                self.board.alert(
                    "SlotUnused",
                    format!("{why}. Tailrace did not make the slot {slot}, which holds WAL until you drop it."),
                );
            }
        }
        let (lsn, next_order) = (wal_position(session).await?, slot::first_order(self.zone.state().next_order));
        self.zone.commit(BatchDraft::of([Entry::Captured { position: lsn, next_order }])).await?;
        Ok(lsn)
    }
}

impl Capture {
    pub(super) async fn only_watch(&mut self) -> Result<()> {
        let (mut requests, mut plans) = (self.source.board.requests().subscribe(), self.source.plans.clone());
        loop {
            plans.mark_unchanged();
            let reach = requests.borrow_and_update().reach;
            self.survey().await?;
            self.decoder.caught_up(self.surveyed.unwrap_or_default());
            if self.decoder.tracker.entries.is_empty() && reach <= self.committed {
                vouch(&self.source, self.surveyed.take());
            } else {
                self.commit().await?;
                self.writer.finish().await?;
            }
            tokio::select! {
                () = tokio::time::sleep_until(self.survey_due) => {}
                _ = requests.changed() => {}
                Ok(()) = plans.changed() => {}
            }
        }
    }
}
