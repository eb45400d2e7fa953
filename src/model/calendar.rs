//! PostgreSQL's ISO dates and times. Its calendar runs to the year 5874897, beyond that of the date crates.

use std::fmt::Write;

use chrono::Datelike;

pub const END_OF_DAY: &str = "24:00:00";
pub const MICROS_PER_DAY: i64 = 86_400_000_000;
/// PostgreSQL counts from 2000, Arrow from 1970.
pub const POSTGRES_EPOCH_DAYS: i32 = 10_957;
pub const POSTGRES_EPOCH_MICROS: i64 = POSTGRES_EPOCH_DAYS as i64 * MICROS_PER_DAY;

/// The calendar repeats every 400 years, which brings any date within chrono's reach.
const DAYS_A_CYCLE: i64 = 146_097;

pub fn now_ms() -> i64 {
    chrono::Utc::now().timestamp_millis()
}

/// Days since 1970.
pub fn parse_date(text: &str) -> Option<i32> {
    let (date, before_christ) = era(text);
    days(date.as_bytes(), before_christ)?.try_into().ok()
}

/// Microseconds since midnight.
pub fn parse_time(text: &str) -> Option<i64> {
    let ([h1, h2, b':', m1, m2, b':', s1, s2], rest) = text.as_bytes().split_first_chunk()? else { return None };
    let seconds = digits(&[*h1, *h2])? * 3600 + digits(&[*m1, *m2])? * 60 + digits(&[*s1, *s2])?;
    let micros = match rest {
        [] => 0,
        [b'.', fraction @ ..] if fraction.len() <= 6 => digits(fraction)? * 10_i64.pow(6 - fraction.len() as u32),
        _ => return None,
    };
    Some(seconds * 1_000_000 + micros)
}

/// Microseconds since 1970. PostgreSQL's last thirty years do not fit 64 bits.
pub fn parse_timestamp(text: &str) -> Option<i128> {
    let (text, before_christ) = era(text);
    let (date, time) = text.strip_suffix("+00").unwrap_or(text).split_once(' ')?;
    Some(i128::from(days(date.as_bytes(), before_christ)?) * i128::from(MICROS_PER_DAY) + i128::from(parse_time(time)?))
}

/// The text form of a timestamp after 2000, given in PostgreSQL's microseconds.
pub fn print_late_timestamp(micros: i64, with_zone: bool) -> Option<String> {
    let cycle = DAYS_A_CYCLE * MICROS_PER_DAY;
    let near = chrono::DateTime::from_timestamp_micros(micros % cycle + POSTGRES_EPOCH_MICROS)?;
    let year = i64::from(near.year()) + micros / cycle * 400;
    let clock = near.format("%m-%d %H:%M:%S%.6f").to_string();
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

/// Returns the era, which comes after the time.
fn print_day(days: i64, out: &mut String) -> &'static str {
    let near = chrono::NaiveDate::from_epoch_days(days.rem_euclid(DAYS_A_CYCLE) as i32).unwrap_or_default();
    let year = i64::from(near.year()) + days.div_euclid(DAYS_A_CYCLE) * 400;
    let (year, era) = if year > 0 { (year, "") } else { (1 - year, " BC") };
    let _ = write!(out, "{year:04}-{:02}-{:02}", near.month(), near.day());
    era
}

fn era(text: &str) -> (&str, bool) {
    text.strip_suffix(" BC").map_or((text, false), |date| (date, true))
}

fn days(date: &[u8], before_christ: bool) -> Option<i64> {
    let (year, [b'-', m1, m2, b'-', d1, d2]) = date.split_last_chunk()? else { return None };
    let year = if before_christ { 1 - digits(year)? } else { digits(year)? };
    let (month, day) = (digits(&[*m1, *m2])? as u32, digits(&[*d1, *d2])? as u32);
    let near = chrono::NaiveDate::from_ymd_opt(year.rem_euclid(400) as i32, month, day)?;
    Some(i64::from(near.to_epoch_days()) + year.div_euclid(400) * DAYS_A_CYCLE)
}

fn digits(text: &[u8]) -> Option<i64> {
    let valid = (1..=9).contains(&text.len()) && text.iter().all(u8::is_ascii_digit);
    valid.then(|| text.iter().fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0')))
}
