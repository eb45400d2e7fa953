//! Asking for a poll, and telling what polls have done.

use std::time::Duration;

use crate::{
    model::{CompletedPoll, Error, ErrorClass, LoadingMode, Position, Reason, RecentPolls, Stage, Table, TableName},
    source::Source,
    zone::{GenerationState, ZoneState},
};

impl Source {
    /// Reads these polled tables, or all, unless that was done after the marker. Returns when what was read is in the
    /// zone, or the table has failed or is paused. While the River as a whole fails, it waits.
    pub async fn poll_now(&self, marker: Position, tables: Option<&[TableName]>) {
        loop {
            let (started, mut waiting) = (tokio::time::Instant::now(), Vec::new());
            let surveyed = {
                let (state, facts) = (self.zone.state(), self.board.facts());
                for (name, log) in state.tables.iter().filter(|(_, log)| log.is_polled()) {
                    let mut troubles = [Stage::Capture, Stage::Snapshot]
                        .into_iter()
                        .filter_map(|stage| facts.troubles.get(&(name.clone(), stage)));
                    let failed = troubles.any(|error| error.class() == ErrorClass::NeedsFix);
                    if !failed && !facts.has_polled(name, marker) && tables.is_none_or(|tables| tables.contains(name)) {
                        waiting.push(log.table().name.clone());
                    }
                }
                facts.surveyed >= Some(marker)
            };
            if surveyed && waiting.is_empty() {
                return;
            }
            self.board.requests().send_if_modified(|requests| {
                waiting.retain(|name| requests.polls.get(name) < Some(&marker));
                requests.polls.extend(waiting.iter().map(|name| (name.clone(), marker)));
                !waiting.is_empty()
            });
            tokio::time::sleep((started.elapsed() * 20).max(Duration::from_millis(10))).await;
        }
    }

    /// The zone holds a read of this table that saw every commit before `at`.
    pub(super) fn note_poll(&self, table: &Table, at: Position) {
        if table.is_read_in_full() {
            self.warn_of_full_loads();
        }
        let batch = self.zone.state().generation(&table.name, table.generation).map_or(0, |log| log.last_change);
        let asked = self.board.requests().borrow().polls.get(&table.name).copied().unwrap_or(Position::MAX);
        let latest = CompletedPoll { position: at, generation: table.generation, batch };
        self.board.update(|facts| {
            let earlier = facts
                .polls
                .get(&table.name)
                .map(|polls| polls.first_since_request)
                .filter(|answer| answer.position >= asked);
            facts
                .polls
                .insert(table.name.clone(), RecentPolls { latest, first_since_request: earlier.unwrap_or(latest) });
        });
    }

    pub(super) fn warn_of_full_loads(&self) {
        let warning = full_loads(&self.zone.state());
        self.board.warn(Stage::Poll, warning);
    }
}

fn full_loads(state: &ZoneState) -> Option<Error> {
    let events = |log: &GenerationState| log.rows_copied + log.counts.inserts + log.counts.updates + log.counts.deletes;
    let active = || state.tables.values().filter(|log| log.tracked.is_active());
    // Whoever asks for Overwrite has no other way to get it.
    let full = || {
        active().filter(|log| {
            log.table().is_read_in_full()
                && log.table().loading.mode != LoadingMode::Overwrite
                && !log.tracked.options.load_once
        })
    };
    let (share, all) = (full().map(|log| log.rows_copied).sum::<u64>(), active().map(events).sum::<u64>());
    let most = full().max_by_key(|log| log.rows_copied).filter(|_| share * 10 > all)?;
    Some(Error::new(
        Reason::CostlyExtract,
        format!("FullLoad makes more than 10% of this River's events, and most of those for {}", most.table().name),
        "Give that table a mode that reads only what has changed, or a longer extract.every.",
    ))
}
