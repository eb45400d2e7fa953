//! A worker's probes and metrics. Labels come from fixed sets, so a River of any size has the same few series.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use crate::{
    api::RiverStatus,
    cluster::{Metrics, Observed, Pulse},
    model::{ChangeCounts, Position, Reason, Report, TableReport},
};

/// The worker's own loop comes round every second.
const LONGEST_SILENCE: Duration = Duration::from_secs(120);
/// Capture that is behind, names no error and moves nothing for this long is stuck.
const LONGEST_STANDSTILL: Duration = Duration::from_secs(3600);

pub struct Vitals {
    river: String,
    latest: Mutex<Latest>,
    came_round: Pulse,
    progressed: Pulse,
}

#[derive(Default)]
struct Latest {
    observed: bool,
    report: Report,
    status: RiverStatus,
    errors_seen: BTreeMap<Reason, u64>,
}

impl Vitals {
    pub fn new(river: &str) -> Self {
        Self {
            river: river.into(),
            latest: Mutex::default(),
            came_round: Pulse::default(),
            progressed: Pulse::default(),
        }
    }

    pub fn came_round(&self) {
        self.came_round.beat();
    }

    pub fn observe(&self, report: Report, status: RiverStatus) {
        let mut latest = self.latest();
        if !is_standing_still(&latest.report, &report) {
            self.progressed.beat();
        }
        for reason in &reasons(&report) - &reasons(&latest.report) {
            *latest.errors_seen.entry(reason).or_default() += 1;
        }
        (latest.observed, latest.report, latest.status) = (true, report, status);
    }

    fn latest(&self) -> MutexGuard<'_, Latest> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A restart does not mend a database that is down, so a worker that names an error is not stuck.
fn is_standing_still(before: &Report, now: &Report) -> bool {
    let marks = |report: &Report| -> (Option<Position>, Option<Position>, u64) {
        (report.captured, report.loaded, report.zone_bytes)
    };
    let waits_for_nothing = now.started && now.errors.is_empty() && !now.capture_lag.is_zero();
    // A lag grows by standing still.
    let tables = |report: &Report| -> Vec<_> {
        report.tables.iter().map(|table| TableReport { lag: Duration::ZERO, ..table.clone() }).collect()
    };
    waits_for_nothing && marks(before) == marks(now) && tables(before) == tables(now)
}

fn reasons(report: &Report) -> BTreeSet<Reason> {
    let of_tables = report.tables.iter().filter_map(|table| table.error.as_ref());
    report.errors.iter().chain(of_tables).map(|error| error.reason).collect()
}

impl Observed for Vitals {
    fn is_alive(&self) -> bool {
        self.came_round.silence() < LONGEST_SILENCE && self.progressed.silence() < LONGEST_STANDSTILL
    }

    /// Says nothing of the databases, or a River that cannot log in would hold up an upgrade.
    fn is_ready(&self) -> bool {
        self.latest().observed
    }

    fn measure(&self, metrics: &mut Metrics) {
        let Latest { report, status, errors_seen, .. } = &*self.latest();
        let river = ("river", self.river.as_str());
        let (position, rows) = (status.position.as_ref(), status.snapshot.as_ref().map(|snapshot| snapshot.rows));
        let known = |value: f64| report.started.then_some(value);
        let gauges = [
            ("lag_seconds", "Age of the oldest commit not yet loaded.", known(report.lag.as_secs_f64())),
            ("capture_lag_seconds", "The same for the File Zone.", known(report.capture_lag.as_secs_f64())),
            ("lag_bytes", "WAL not yet loaded.", position.and_then(|at| at.lag_bytes).map(|bytes| bytes as f64)),
            ("retained_wal_bytes", "WAL that the slot holds.", report.retained_wal_bytes.map(|bytes| bytes as f64)),
            ("zone_bytes", "Size of the File Zone.", known(report.zone_bytes as f64)),
            ("snapshot_rows_copied", "Existing rows read.", rows.map(|rows| rows.rows_copied as f64)),
            ("snapshot_rows_estimated", "Existing rows in all.", rows.map(|rows| rows.rows_estimated as f64)),
        ];
        for (name, help, value) in gauges {
            if let Some(value) = value {
                metrics.family(name, help).sample(&[river], value);
            }
        }

        if report.started {
            let sum =
                |count: fn(&ChangeCounts) -> u64| report.tables.iter().map(|table| count(&table.counts)).sum::<u64>();
            metrics
                .family("rows_total", "Changes captured.")
                .sample(&[river, ("operation", "insert")], sum(|counts| counts.inserts))
                .sample(&[river, ("operation", "update")], sum(|counts| counts.updates))
                .sample(&[river, ("operation", "delete")], sum(|counts| counts.deletes));
        }
        metrics.family("tables", "Tables in each state.");
        for (state, count) in &status.table_counts {
            metrics.sample(&[river, ("state", state)], count);
        }
        metrics.family("errors_total", "Times that an error of this reason began.");
        for (reason, count) in errors_seen {
            metrics.sample(&[river, ("reason", reason.as_str())], count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Error;

    fn unreachable() -> Report {
        Report { errors: vec![Error::new(Reason::Unreachable, "a", "b")], ..behind() }
    }

    fn behind() -> Report {
        Report { started: true, capture_lag: Duration::from_secs(9), ..Report::default() }
    }

    #[test]
    fn only_silent_and_motionless_lag_is_a_standstill() {
        let idle = Report { capture_lag: Duration::ZERO, ..behind() };
        assert!(is_standing_still(&behind(), &behind()));
        assert!(!is_standing_still(&idle, &idle));
        assert!(!is_standing_still(&unreachable(), &unreachable()));
        assert!(!is_standing_still(&behind(), &Report { zone_bytes: 1, ..behind() }));
    }

    #[test]
    fn an_error_counts_once_while_it_lasts() {
        let vitals = Vitals::new("shop");
        for report in [unreachable(), unreachable(), behind(), unreachable()] {
            vitals.observe(report, RiverStatus::default());
        }
        let mut metrics = Metrics::default();
        vitals.measure(&mut metrics);
        assert!(metrics.into_text().contains("tailrace_errors_total{river=\"shop\",reason=\"Unreachable\"} 2\n"));
    }
}
