//! When something is due.

use std::time::Duration;

use chrono::{DateTime, Timelike, Utc};
use chrono_tz::Tz;
use croner::{
    Cron,
    parser::{CronParser, Seconds, Year},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Schedule {
    /// Counted from 1970, so that neither a restart nor a run by hand shifts it.
    Every(Duration),
    Cron(Box<Cron>, Tz),
}

impl Schedule {
    /// The zone is UTC unless one is named. The error is a sentence for a person.
    pub fn parse(text: &str, zone: Option<&str>) -> Result<Self, String> {
        let zone = zone.map_or(Ok(Tz::UTC), |name| {
            name.parse().map_err(|_| format!("timeZone {name:?} is not a zone such as Europe/Berlin or Etc/UTC."))
        })?;
        let wrong = |why: &dyn std::fmt::Display| {
            format!("schedule {text:?} is not valid: {why}. Write it as \"*/15 * * * *\" or \"@every 5m\".")
        };
        if let Some(interval) = text.trim().strip_prefix("@every") {
            return match humantime::parse_duration(interval.trim()).map_err(|error| wrong(&error))? {
                interval if interval < Duration::from_secs(1) => Err(wrong(&"the shortest interval is 1s")),
                interval => Ok(Self::Every(interval)),
            };
        }
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).sloppy_ranges(true);
        let schedule = Self::Cron(Box::new(parser.build().parse(text).map_err(|error| wrong(&error))?), zone);
        schedule.next_after(Utc::now()).map(|_| schedule).ok_or_else(|| wrong(&"that time never comes"))
    }

    pub fn next_after(&self, time: DateTime<Utc>) -> Option<DateTime<Utc>> {
        match self {
            Self::Every(interval) => {
                let interval = i64::try_from(interval.as_millis()).ok()?;
                let ticks = time.timestamp_millis().checked_div_euclid(interval)? + 1;
                DateTime::from_timestamp_millis(ticks.checked_mul(interval)?)
            }
            Self::Cron(cron, zone) => {
                let next = cron.find_next_occurrence(&time.with_nanosecond(0)?.with_timezone(zone), false);
                next.ok().map(|next| next.to_utc())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next(text: &str, zone: Option<&str>, after: &str) -> String {
        format!("{:?}", Schedule::parse(text, zone).unwrap().next_after(after.parse().unwrap()).unwrap())
    }

    #[test]
    fn ticks_do_not_depend_on_when_one_asks() {
        assert_eq!(next("@every 5m", None, "2030-01-01T00:03:59.5Z"), "2030-01-01T00:05:00Z");
        assert_eq!(next("@every 5m", None, "2030-01-01T00:05:00Z"), "2030-01-01T00:10:00Z");
        assert_eq!(next("*/15 * * * *", None, "2030-01-01T00:15:00.2Z"), "2030-01-01T00:30:00Z");
        assert_eq!(next("@daily", None, "2030-01-01T23:59:59.9Z"), "2030-01-02T00:00:00Z");
    }

    #[test]
    fn a_daily_time_comes_once_on_the_days_when_clocks_change() {
        let berlin = |after| next("30 2 * * *", Some("Europe/Berlin"), after);
        assert_eq!(berlin("2030-03-30T12:00:00Z"), "2030-03-31T01:00:00Z");
        assert_eq!(berlin("2030-10-26T12:00:00Z"), "2030-10-27T00:30:00Z");
        assert_eq!(berlin("2030-10-27T00:30:00Z"), "2030-10-28T01:30:00Z");
    }

    #[test]
    fn refuses_what_is_no_schedule() {
        for text in ["", "often", "61 * * * *", "* * * * * *", "0 0 30 2 *", "@every", "@every 0s", "@reboot"] {
            assert!(Schedule::parse(text, None).unwrap_err().contains("is not valid"), "{text}");
        }
        assert!(Schedule::parse("@daily", Some("Mars/Base")).unwrap_err().contains("timeZone"));
    }
}
