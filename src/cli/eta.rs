//! Estimates how long snapshots will take from their recent rate. This module does no I/O.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use crate::api::RowProgress;

const WINDOW: Duration = Duration::from_secs(60);
const BAR_WIDTH: usize = 20;

/// Recent samples for each snapshot, by name: a time, and the rows copied by then.
#[derive(Default)]
pub struct EtaEstimator(HashMap<String, VecDeque<(Instant, i64)>>);

impl EtaEstimator {
    /// Records a sample and returns a progress bar, such as `[#####---] 62%, 4m left`.
    pub fn progress(&mut self, name: &str, rows: RowProgress, now: Instant) -> String {
        let filled = BAR_WIDTH * rows.percent.clamp(0, 100) as usize / 100;
        let left = self.time_left(name, rows, now).map(|left| format!(", {:#} left", indicatif::HumanDuration(left)));
        format!("[{:-<BAR_WIDTH$}] {}%{}", "#".repeat(filled), rows.percent, left.unwrap_or_default())
    }

    fn time_left(&mut self, name: &str, rows: RowProgress, now: Instant) -> Option<Duration> {
        let samples = self.0.entry(name.into()).or_default();
        samples.retain(|(time, copied)| now - *time < WINDOW && *copied <= rows.rows_copied);
        if samples.back().is_none_or(|(_, copied)| *copied < rows.rows_copied) {
            samples.push_back((now, rows.rows_copied));
        }
        let (first_time, first_rows) = *samples.front()?;
        let (last_time, last_rows) = *samples.back()?;
        let windows_left = (rows.rows_estimated - last_rows) as f64 / (last_rows - first_rows) as f64;
        let seconds_left = (last_time - first_time).as_secs_f64() * windows_left;
        Duration::try_from_secs_f64(seconds_left).ok().filter(|left| !left.is_zero())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_left_follows_the_recent_rate() {
        let mut eta = EtaEstimator::default();
        let start = Instant::now();
        let mut at = |seconds, percent: i64| {
            let rows = RowProgress { rows_copied: percent * 10, rows_estimated: 1000, percent };
            eta.progress("t", rows, start + Duration::from_secs(seconds))
        };
        assert_eq!(at(0, 10), "[##------------------] 10%");
        assert_eq!(at(5, 20), "[####----------------] 20%, 40s left");
        assert_eq!(at(200, 20), "[####----------------] 20%");
        assert_eq!(at(230, 25), "[#####---------------] 25%, 8m left");
    }
}
