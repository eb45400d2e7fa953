//! Which changes wait for the schedule. No I/O.

use chrono::{DateTime, Utc};

use crate::model::{BatchId, Schedule};

pub struct Timetable {
    schedule: Option<Schedule>,
    /// When a tick was last acted on.
    served: Option<DateTime<Utc>>,
    /// The zone's last batch at that time. A table that is behind it goes on until it is not, whatever fails on the way.
    due: BatchId,
}

impl Timetable {
    pub fn new(schedule: Option<Schedule>) -> Self {
        Self { schedule, served: None, due: 0 }
    }

    pub fn is_scheduled(&self) -> bool {
        self.schedule.is_some()
    }

    /// Whether the changes after this batch must wait.
    pub fn holds(&self, loaded: BatchId) -> bool {
        self.is_scheduled() && loaded >= self.due
    }

    /// The tick for changes that wait since `oldest`. It lies in the past if no worker ran then.
    pub fn next(&self, oldest: DateTime<Utc>) -> Option<DateTime<Utc>> {
        self.schedule.as_ref()?.next_after(self.served.map_or(oldest, |served| served.max(oldest)))
    }

    pub fn serve(&mut self, now: DateTime<Utc>, head: BatchId) {
        (self.served, self.due) = (Some(now), head);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missed_tick_is_made_up_for_and_none_is_served_twice() {
        let at = |time: &str| format!("2030-01-01T{time}Z").parse().unwrap();
        let mut timetable = Timetable::new(Schedule::parse("@hourly", None).ok());
        assert!(timetable.holds(4));
        assert_eq!(timetable.next(at("09:30:00")), Some(at("10:00:00")));

        timetable.serve(at("12:00:00"), 9);
        assert!(!timetable.holds(8) && timetable.holds(9));
        assert_eq!(timetable.next(at("11:59:59")), Some(at("13:00:00")));
    }
}
