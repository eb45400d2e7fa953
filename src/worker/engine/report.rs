//! The zone's state and the board's view, as a report. No I/O.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    model::{
        Error, ErrorClass, Position, PrintedPosition, Reason, Report, SnapshotProgress, TableName, TableReport,
        TableState, calendar::now_ms,
    },
    source::Source,
    worker_state::{Stage, StateView},
    zone::{GenerationState, SnapshotState, ZoneState},
};

/// The report of a worker that has not claimed its File Zone yet, and so knows only what has failed.
pub fn report_without_zone(view: &StateView) -> Report {
    let (errors, warnings) = errors_and_warnings(view);
    Report { errors, warnings, ..Report::default() }
}

/// An error of an auxiliary stage counts as a warning, since only capture and load decide whether a River works.
fn errors_and_warnings(view: &StateView) -> (Vec<Error>, Vec<Error>) {
    let status = &view.status;
    let errors_of = |is_auxiliary: bool| {
        let failures = status.errors.iter().filter(move |(stage, _)| stage.is_auxiliary() == is_auxiliary);
        failures.map(|(_, failure)| &failure.error)
    };
    let mut errors: Vec<_> = errors_of(false).cloned().collect();
    errors.dedup();
    let auxiliary = errors_of(true).filter(|error| errors.iter().all(|other| other.reason != error.reason));
    let warnings = status.warnings.values().chain(auxiliary).chain(&status.unmatched).cloned().collect();
    (errors, warnings)
}

pub fn report(state: &ZoneState, view: &StateView, source: &dyn Source, paused: bool) -> Report {
    let mut tables = BTreeMap::new();
    for (name, log) in state.tables.iter().filter(|(_, log)| log.tracked.is_active() || log.tracked.dropped) {
        tables.insert(name, followed(log, state, view, source));
    }
    let unfit = view.status.table_errors.keys().filter(|(_, stage)| *stage == Stage::Capture).map(|(name, _)| name);
    let is_captured = |name: &&TableName| state.tables.get(*name).is_some_and(|log| log.tracked.loading_stopped);
    for name in view.status.skipped.iter().chain(unfit.filter(|name| !is_captured(name))) {
        tables.insert(name, left_out(name, state.tables.get(name), view));
    }
    let tables: Vec<_> = tables.into_values().collect();

    let capture_lag = age(view.status.uncaptured_since_ms);
    let unloaded = state.first_commit_after(view.load().batch.unwrap_or(0));
    // A table that is still being copied for the first time is not late.
    let is_copied =
        |table: &&TableReport| matches!(table.state, TableState::Streaming | TableState::Polling | TableState::Failed);
    let table_lag = tables.iter().filter(is_copied).map(|table| table.lag).max().unwrap_or_default();
    let moving = tables.iter().filter(|table| table.state == TableState::Streaming);
    let (errors, warnings) = errors_and_warnings(view);
    let suspended =
        [Stage::Capture, Stage::Snapshot, Stage::Load].iter().all(|stage| view.status.suspended.contains(stage));
    Report {
        started: suspended || view.capture.discovered.is_some() && (paused || view.load().batch.is_some()),
        suspended,
        last_load_ms: view.load().last_load_ms,
        next_load_ms: view.load().next_load_ms.filter(|_| !paused && !suspended),
        warnings,
        errors,
        source: view.status.source_position.max(state.captured).map(|position| print(position, state, source)),
        captured: state.captured.map(|position| print(position, state, source)),
        loaded: moving.filter_map(|table| table.loaded.clone()).min(),
        lag: age(unloaded).max(capture_lag).max(table_lag),
        capture_lag,
        retained_wal_bytes: view.status.retained_wal_bytes,
        zone_bytes: 0,
        tables,
    }
}

fn print(position: Position, zone: &ZoneState, source: &dyn Source) -> PrintedPosition {
    PrintedPosition { position, text: source.format_position(zone, position) }
}

fn followed(log: &GenerationState, zone: &ZoneState, view: &StateView, source: &dyn Source) -> TableReport {
    let (table, active) = (log.table(), log.tracked.is_active());
    let known = view.load().tables.get(&table.name);
    let loaded = known.filter(|loaded| loaded.generation == table.generation);
    // While the target is paused or away, the zone can tell: it lets go only of what is loaded.
    let unknown = !view.load().has_read_checkpoints && log.snapshot_done().is_some();
    let installed =
        loaded.is_some() || unknown && (log.installed || log.is_repeated_full_load() || log.began < zone.floor_of(log));
    let blocked = || {
        view.status.warnings.values().find(|warning| warning.reason == Reason::SlotBlocked && log.snapshot.is_none())
    };
    let error = view.status.table_error(&table.name).or_else(blocked).filter(|_| active).cloned();
    let state = match &error {
        _ if !active => TableState::Skipped,
        Some(error) if error.class() == ErrorClass::NeedsFix => TableState::Failed,
        _ if log.is_paused() => TableState::SnapshotPaused,
        _ if log.tracked.options.load_once && installed => TableState::Skipped,
        _ if installed && table.is_streamed() => TableState::Streaming,
        _ if installed || log.is_polled() && log.is_repeated_full_load() && known.is_some() => TableState::Polling,
        _ if log.snapshot.is_some() && !unknown => TableState::Snapshotting,
        _ => TableState::Waiting,
    };
    let differs = |(from, to)| {
        format!(
            "It differs from its source: changePosition passed over changes from {from} to {to}. To mend that, go back, \
             or run `tailrace verify --repair`."
        )
    };
    let dropped = || "The source table was dropped or renamed. Its table in the target stays as it was.".to_owned();
    TableReport {
        name: table.name.clone(),
        target: Some(table.target.clone()),
        state,
        snapshot: log.snapshot.as_ref().filter(|_| active).map(|snapshot| progress(snapshot, installed)),
        loaded: known.map(|loaded| print(loaded.position, zone, source)),
        lag: lag(log, state, zone, view),
        counts: log.counts,
        error,
        note: if active {
            log.reposition.skipped_range.map(differs).or_else(|| view.status.notes.get(&table.name).cloned())
        } else {
            Some(dropped())
        },
    }
}

fn left_out(name: &TableName, log: Option<&GenerationState>, view: &StateView) -> TableReport {
    let error = view.status.table_errors.get(&(name.clone(), Stage::Capture)).cloned();
    let state = match error.as_ref().map(|error| error.class()) {
        Some(ErrorClass::NeedsFix) => TableState::Failed,
        Some(ErrorClass::Transient) => TableState::Waiting,
        None => TableState::Skipped,
    };
    let (target, counts) = (log.map(|log| log.table().target.clone()), log.map(|log| log.counts).unwrap_or_default());
    // Its changes are not captured, so all that is known is when that began.
    let since = log.and_then(|log| log.ended_ms).or_else(|| view.status.failing_since_ms.get(name).copied());
    let lag = age(since.filter(|_| state == TableState::Failed));
    TableReport { name: name.clone(), target, state, snapshot: None, loaded: None, lag, counts, error, note: None }
}

fn progress(snapshot: &SnapshotState, done: bool) -> SnapshotProgress {
    // The catalog's figure may be far off, so the chunks that are read count for more and more.
    let unread = (snapshot.chunks() - snapshot.finished.len()) as u64;
    let read = snapshot.rows - snapshot.begun.values().sum::<u64>();
    let expected = read + snapshot.rows_estimated * unread / snapshot.chunks().max(1) as u64;
    SnapshotProgress { rows_copied: snapshot.rows, rows_estimated: expected.max(snapshot.rows), done }
}

fn lag(log: &GenerationState, state: TableState, zone: &ZoneState, view: &StateView) -> Duration {
    let table = log.table();
    let loaded = view.load().tables.get(&table.name).filter(|loaded| loaded.generation == table.generation);
    let batch = loaded.map_or(zone.floor_of(log).saturating_sub(1), |loaded| loaded.batch);
    let unloaded = age(zone.first_commit_of(log, batch));
    match state {
        TableState::Skipped => Duration::ZERO,
        TableState::Streaming => unloaded.max(age(view.status.uncaptured_since_ms)),
        // The source has rows that the zone does not, from no later than this.
        TableState::Failed if loaded.is_none() && view.load().has_read_checkpoints => {
            unloaded.max(age(Some(log.began_ms)))
        }
        TableState::Failed if !table.is_streamed() => {
            unloaded.max(age(view.status.failing_since_ms.get(&table.name).copied()))
        }
        _ => unloaded,
    }
}

fn age(time_ms: Option<i64>) -> Duration {
    Duration::from_millis(time_ms.map_or(0, |time| (now_ms() - time).max(0) as u64))
}
