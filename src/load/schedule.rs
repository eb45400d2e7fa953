//! Decides which changes wait for the River's load schedule, and until when. No I/O.

use chrono::{DateTime, Utc};

use crate::model::{BatchId, Schedule};

pub struct LoadSchedule {
    schedule: Option<Schedule>,
    /// When the last scheduled load began.
    last_run: Option<DateTime<Utc>>,
    /// The zone's last batch at that time. A table keeps loading until it has this batch, even if attempts fail.
    due_batch: BatchId,
}

impl LoadSchedule {
    pub fn new(schedule: Option<Schedule>) -> Self {
        Self { schedule, last_run: None, due_batch: 0 }
    }

    pub fn is_scheduled(&self) -> bool {
        self.schedule.is_some()
    }

    /// Whether the changes after the batch `loaded` must wait for the next run.
    pub fn defers_after(&self, loaded: BatchId) -> bool {
        self.is_scheduled() && loaded >= self.due_batch
    }

    /// Returns when to load changes that have waited since `oldest`. That is in the past if a run was missed because no
    /// worker was up.
    pub fn next_run(&self, oldest: DateTime<Utc>) -> Option<DateTime<Utc>> {
        self.schedule.as_ref()?.next_after(self.last_run.map_or(oldest, |last_run| last_run.max(oldest)))
    }

    /// Makes every batch up to `head` due.
    pub fn start_run(&mut self, now: DateTime<Utc>, head: BatchId) {
        self.last_run = Some(now);
        self.due_batch = head;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missed_run_is_made_up_for_and_none_happens_twice() {
        let at = |time: &str| format!("2030-01-01T{time}Z").parse().unwrap();
        let mut schedule = LoadSchedule::new(Schedule::parse("@hourly", None).ok());
        assert!(schedule.defers_after(4));
        assert_eq!(schedule.next_run(at("09:30:00")), Some(at("10:00:00")));

        schedule.start_run(at("12:00:00"), 9);
        assert!(!schedule.defers_after(8) && schedule.defers_after(9));
        assert_eq!(schedule.next_run(at("11:59:59")), Some(at("13:00:00")));
    }
}
