//! Requesting a poll and waiting for it, and reporting what polls have done.

use crate::{
    capture::Capture,
    model::{CompletedPoll, Error, ErrorClass, LoadingMode, Position, Reason, RecentPolls, Table, TableName},
    worker_state::{Command, Stage},
    zone::{GenerationState, ZoneState},
};

impl Capture {
    /// Polls these tables, or with None all polled tables, unless they were polled after the barrier. It returns once
    /// each of them is in the zone, has failed or is paused. While the whole River fails, it keeps waiting.
    pub async fn poll_now(&self, barrier: Position, tables: Option<&[TableName]>) {
        self.wait_until(|| {
            // Read first, because a discovery may add tables that have to be polled too.
            let is_discovered = self.state.capture.borrow().discovered >= Some(barrier);
            let unpolled = self.unpolled_tables(barrier, tables);
            for table in &unpolled {
                let is_requested = self.state.commands.pending().polls.get(table) >= Some(&barrier);
                if !is_requested {
                    self.state.commands.send(Command::Poll { table: table.clone(), after: barrier });
                }
            }
            (is_discovered && unpolled.is_empty()).then_some(())
        })
        .await;
    }

    fn unpolled_tables(&self, barrier: Position, tables: Option<&[TableName]>) -> Vec<TableName> {
        let (zone, state) = (self.zone.state(), self.state.view());
        let has_failed = |name: &TableName| {
            let errors = [Stage::Capture, Stage::Snapshot].map(|stage| state.status.table_error_in(name, stage));
            errors.into_iter().flatten().any(|error| error.class() == ErrorClass::NeedsFix)
        };
        let polled = zone.tables.iter().filter(|(_, generation)| generation.is_polled()).map(|(name, _)| name);
        polled
            .filter(|name| tables.is_none_or(|tables| tables.contains(name)))
            .filter(|name| !has_failed(name) && !state.capture.has_polled(name, barrier))
            .cloned()
            .collect()
    }

    /// Records that the zone holds a read of this table which saw every commit before `position`.
    pub(super) fn record_poll(&self, table: &Table, position: Position) {
        if table.is_read_in_full() {
            self.warn_of_costly_full_loads();
        }
        let batch =
            self.zone.state().generation(&table.name, table.generation).map_or(0, |state| state.last_change_batch);
        let requested = self.state.commands.pending().polls.get(&table.name).copied();
        let latest = CompletedPoll { position, generation: table.generation, batch };
        self.state.capture.send_modify(|progress| {
            let earlier = progress.polls.get(&table.name).map(|polls| polls.first_since_request);
            let answered = earlier.filter(|poll| requested.is_some_and(|requested| poll.position >= requested));
            let polls = RecentPolls { latest, first_since_request: answered.unwrap_or(latest) };
            progress.polls.insert(table.name.clone(), polls);
        });
    }

    pub(super) fn warn_of_costly_full_loads(&self) {
        let warning = costly_full_loads(&self.zone.state());
        self.state.status.set_warning(Stage::Poll, warning);
    }
}

fn costly_full_loads(zone: &ZoneState) -> Option<Error> {
    let active = || zone.tables.values().filter(|generation| generation.tracked.is_active());
    let could_be_incremental = |generation: &&GenerationState| {
        let table = generation.table();
        // Overwrite has no cheaper alternative.
        table.is_read_in_full() && table.loading.mode != LoadingMode::Overwrite && !generation.tracked.options.load_once
    };
    let events = |state: &GenerationState| {
        state.rows_copied + state.counts.inserts + state.counts.updates + state.counts.deletes
    };
    let full_load_rows: u64 = active().filter(could_be_incremental).map(|generation| generation.rows_copied).sum();
    if full_load_rows * 10 <= active().map(events).sum() {
        return None;
    }
    let largest = &active().filter(could_be_incremental).max_by_key(|generation| generation.rows_copied)?.table().name;
    Some(Error::new(
        Reason::CostlyExtract,
        format!("FullLoad tables account for more than 10% of this River's events, and {largest} has the most"),
        "Give that table an extract mode that reads only changed rows, or a longer extract.every.",
    ))
}
