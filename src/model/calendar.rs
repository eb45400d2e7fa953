//! Parses and prints dates and times in PostgreSQL's ISO format. Its calendar runs to the year 5874897, which is beyond
//! the range of the date crates.

use std::fmt::Write;

use chrono::Datelike;

pub const END_OF_DAY: &str = "24:00:00";
pub const MICROS_PER_DAY: i64 = 86_400_000_000;
/// PostgreSQL's epoch is the year 2000, and Arrow's is 1970. This is the difference.
pub const POSTGRES_EPOCH_DAYS: i32 = 10_957;
pub const POSTGRES_EPOCH_MICROS: i64 = POSTGRES_EPOCH_DAYS as i64 * MICROS_PER_DAY;

/// The calendar repeats every 400 years, so any date can be shifted by whole cycles into chrono's range.
const DAYS_PER_CYCLE: i64 = 146_097;

pub fn now_ms() -> i64 {
    chrono::Utc::now().timestamp_millis()
}

/// Returns the days since 1970.
pub fn parse_date(text: &str) -> Option<i32> {
    let (date, before_christ) = split_era(text);
    parse_days(date.as_bytes(), before_christ)?.try_into().ok()
}

/// Returns the microseconds since midnight.
pub fn parse_time(text: &str) -> Option<i64> {
    let ([h1, h2, b':', m1, m2, b':', s1, s2], rest) = text.as_bytes().split_first_chunk()? else { return None };
    let seconds = parse_digits(&[*h1, *h2])? * 3600 + parse_digits(&[*m1, *m2])? * 60 + parse_digits(&[*s1, *s2])?;
    let micros = match rest {
        [] => 0,
        [b'.', fraction @ ..] if fraction.len() <= 6 => parse_digits(fraction)? * 10_i64.pow(6 - fraction.len() as u32),
        _ => return None,
    };
    Some(seconds * 1_000_000 + micros)
}

/// Returns the microseconds since 1970. The last thirty years of PostgreSQL's range need more than 64 bits.
pub fn parse_timestamp(text: &str) -> Option<i128> {
    let (text, before_christ) = split_era(text);
    let (date, time) = text.strip_suffix("+00").unwrap_or(text).split_once(' ')?;
    let days = parse_days(date.as_bytes(), before_christ)?;
    Some(i128::from(days) * i128::from(MICROS_PER_DAY) + i128::from(parse_time(time)?))
}

/// Prints a timestamp after the year 2000, given as microseconds since PostgreSQL's epoch.
pub fn print_late_timestamp(micros: i64, with_zone: bool) -> Option<String> {
    let cycle = DAYS_PER_CYCLE * MICROS_PER_DAY;
    let shifted = chrono::DateTime::from_timestamp_micros(micros % cycle + POSTGRES_EPOCH_MICROS)?;
    let year = i64::from(shifted.year()) + micros / cycle * 400;
    let clock = shifted.format("%m-%d %H:%M:%S%.6f").to_string();
    let zone = if with_zone { "+00" } else { "" };
    Some(format!("{year}-{}{zone}", clock.trim_end_matches('0').trim_end_matches('.')))
}

pub fn print_date(days: i32, out: &mut String) {
    let era = print_day(days.into(), out);
    out.push_str(era);
}

pub fn print_time(micros: i64, out: &mut String) {
    let (seconds, fraction) = (micros / 1_000_000, micros % 1_000_000);
    let _ = write!(out, "{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    if fraction > 0 {
        let _ = write!(out, ".{fraction:06}");
        out.truncate(out.trim_end_matches('0').len());
    }
}

pub fn print_timestamp(micros: i64, with_zone: bool, out: &mut String) {
    let era = print_day(micros.div_euclid(MICROS_PER_DAY), out);
    out.push(' ');
    print_time(micros.rem_euclid(MICROS_PER_DAY), out);
    out.extend([if with_zone { "+00" } else { "" }, era]);
}

/// Prints the date without its era. Returns the era's suffix, because in a timestamp that follows the time.
fn print_day(days: i64, out: &mut String) -> &'static str {
    let shifted = chrono::NaiveDate::from_epoch_days(days.rem_euclid(DAYS_PER_CYCLE) as i32).unwrap_or_default();
    let year = i64::from(shifted.year()) + days.div_euclid(DAYS_PER_CYCLE) * 400;
    let (year, era) = if year > 0 { (year, "") } else { (1 - year, " BC") };
    let _ = write!(out, "{year:04}-{:02}-{:02}", shifted.month(), shifted.day());
    era
}

/// Removes the suffix " BC", and returns whether it was there.
fn split_era(text: &str) -> (&str, bool) {
    text.strip_suffix(" BC").map_or((text, false), |date| (date, true))
}

fn parse_days(date: &[u8], before_christ: bool) -> Option<i64> {
    let (year, [b'-', m1, m2, b'-', d1, d2]) = date.split_last_chunk()? else { return None };
    let year = if before_christ { 1 - parse_digits(year)? } else { parse_digits(year)? };
    let (month, day) = (parse_digits(&[*m1, *m2])? as u32, parse_digits(&[*d1, *d2])? as u32);
    let shifted = chrono::NaiveDate::from_ymd_opt(year.rem_euclid(400) as i32, month, day)?;
    Some(i64::from(shifted.to_epoch_days()) + year.div_euclid(400) * DAYS_PER_CYCLE)
}

fn parse_digits(text: &[u8]) -> Option<i64> {
    let valid = (1..=9).contains(&text.len()) && text.iter().all(u8::is_ascii_digit);
    valid.then(|| text.iter().fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0')))
}
