//! How long snapshots will take, from how fast they have gone. No I/O.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use crate::api::Rows;

const WINDOW: Duration = Duration::from_secs(60);
const BAR_WIDTH: usize = 20;

/// For each name, when it had copied how many rows.
#[derive(Default)]
pub struct Pace(HashMap<String, VecDeque<(Instant, i64)>>);

impl Pace {
    /// Such as `[#####---] 62%, 4m left`.
    pub fn progress(&mut self, name: &str, rows: Rows, now: Instant) -> String {
        let filled = BAR_WIDTH * rows.percent.clamp(0, 100) as usize / 100;
        let left = self.time_left(name, rows, now).map(|left| format!(", {:#} left", indicatif::HumanDuration(left)));
        format!("[{:-<BAR_WIDTH$}] {}%{}", "#".repeat(filled), rows.percent, left.unwrap_or_default())
    }

    fn time_left(&mut self, name: &str, rows: Rows, now: Instant) -> Option<Duration> {
        let seen = self.0.entry(name.into()).or_default();
        seen.retain(|(time, copied)| now - *time < WINDOW && *copied <= rows.rows_copied);
        if seen.back().is_none_or(|(_, copied)| *copied < rows.rows_copied) {
            seen.push_back((now, rows.rows_copied));
        }
        let ((began, first), (ended, last)) = (seen.front()?, seen.back()?);
        let rounds = (rows.rows_estimated - last) as f64 / (last - first) as f64;
        Duration::try_from_secs_f64((*ended - *began).as_secs_f64() * rounds).ok().filter(|left| !left.is_zero())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_left_follows_the_recent_rate() {
        let (mut pace, start) = (Pace::default(), Instant::now());
        let mut at = |seconds, percent: i64| {
            let rows = Rows { rows_copied: percent * 10, rows_estimated: 1000, percent };
            pace.progress("t", rows, start + Duration::from_secs(seconds))
        };
        assert_eq!(at(0, 10), "[##------------------] 10%");
        assert_eq!(at(5, 20), "[####----------------] 20%, 40s left");
        assert_eq!(at(200, 20), "[####----------------] 20%");
        assert_eq!(at(230, 25), "[#####---------------] 25%, 8m left");
    }
}
