//! Prints values in PostgreSQL's text format. This is the inverse of [`Value::parse`].

use std::fmt::{self, Write};

use super::{ColumnKind, Value, calendar};

impl Value<'_> {
    /// Appends the value as PostgreSQL prints it under Tailrace's session settings. NULL appends nothing.
    pub fn print(self, kind: ColumnKind, out: &mut String) {
        match (self, kind) {
            (Self::Null | Self::Unchanged, _) => {}
            (Self::Text(text) | Self::OutOfRange(text), _) => out.push_str(text),
            (Self::Bool(value), _) => out.push(if value { 't' } else { 'f' }),
            (Self::Int32(days), ColumnKind::Date) => calendar::print_date(days, out),
            (Self::Int64(micros), ColumnKind::Time) => calendar::print_time(micros, out),
            (Self::Int64(micros), ColumnKind::Timestamp | ColumnKind::TimestampTz) => {
                calendar::print_timestamp(micros, kind == ColumnKind::TimestampTz, out)
            }
            (Self::Int16(value), _) => out.push_str(itoa::Buffer::new().format(value)),
            (Self::Int32(value), _) => out.push_str(itoa::Buffer::new().format(value)),
            (Self::Int64(value), _) => out.push_str(itoa::Buffer::new().format(value)),
            (Self::Float32(value), _) => print_float(value, 1e-4_f32.into()..1e6, out),
            (Self::Float64(value), _) => print_float(value, 1e-4..1e15, out),
            (Self::Decimal(value), ColumnKind::Decimal { scale, .. }) => print_decimal(value, scale.into(), out),
            (Self::Decimal(value), _) => print_decimal(value, 0, out),
            (Self::Bytes(bytes), ColumnKind::Uuid) => {
                for (at, byte) in bytes.iter().enumerate() {
                    if matches!(at, 4 | 6 | 8 | 10) {
                        out.push('-');
                    }
                    print_hex(*byte, out);
                }
            }
            (Self::Bytes(bytes), _) => {
                out.push_str("\\x");
                bytes.iter().for_each(|byte| print_hex(*byte, out));
            }
        }
    }
}

fn print_hex(byte: u8, out: &mut String) {
    out.extend([byte >> 4, byte & 15].map(|nibble| char::from(b"0123456789abcdef"[usize::from(nibble)])));
}

/// Prints the shortest digits that parse back to the same value. A magnitude outside `plain` gets an exponent.
fn print_float<T: Copy + Into<f64> + fmt::Display + fmt::LowerExp>(
    value: T,
    plain: std::ops::Range<f64>,
    out: &mut String,
) {
    let _ = match value.into() {
        f64::INFINITY => write!(out, "Infinity"),
        f64::NEG_INFINITY => write!(out, "-Infinity"),
        wide if wide == 0.0 || wide.is_nan() || plain.contains(&wide.abs()) => write!(out, "{value}"),
        _ => {
            let text = format!("{value:e}");
            let (digits, exponent) = text.split_once('e').unwrap_or_default();
            write!(out, "{digits}e{:+03}", exponent.parse::<i32>().unwrap_or_default())
        }
    };
}

fn print_decimal(value: i128, scale: usize, out: &mut String) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(value.unsigned_abs());
    let (whole, fraction) = digits.split_at(digits.len().saturating_sub(scale));
    if value < 0 {
        out.push('-');
    }
    out.push_str(if whole.is_empty() { "0" } else { whole });
    if scale > 0 {
        out.push('.');
    }
    out.extend(std::iter::repeat_n('0', scale - fraction.len()));
    out.push_str(fraction);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prints_what_postgres_printed() {
        let money = ColumnKind::Decimal { precision: 12, scale: 2 };
        let texts: [(ColumnKind, &[&str]); _] = [
            (money, &["-0.07", "0.00", "1200.50", "NaN"]),
            (ColumnKind::Decimal { precision: 3, scale: 0 }, &["0", "-120"]),
            (ColumnKind::Float32, &["0.0001", "1e-05", "100000", "1e+06", "3.4028235e+38", "-0", "NaN"]),
            (ColumnKind::Float64, &["123456789012345", "1e+15", "5e-324", "0.1", "-Infinity"]),
            (ColumnKind::Date, &["1969-12-31", "0001-12-31 BC", "4714-11-24 BC", "5874897-12-31", "infinity"]),
            (ColumnKind::Time, &["00:00:00", "23:59:59.999999", "01:02:03.05", "24:00:00"]),
            (ColumnKind::Timestamp, &["1969-12-31 23:59:59.5", "0044-03-15 12:00:00 BC"]),
            (ColumnKind::TimestampTz, &["2030-01-01 00:00:00+00", "0044-03-15 12:00:00+00 BC"]),
            (ColumnKind::Uuid, &["00112233-4455-6677-8899-aabbccddeeff"]),
            (ColumnKind::Bytes, &["\\x", "\\x00ff"]),
        ];
        for (kind, text) in texts.iter().flat_map(|(kind, texts)| texts.iter().map(|text| (*kind, *text))) {
            let mut printed = String::new();
            Value::parse(kind, text.as_bytes(), &mut Vec::new()).unwrap().print(kind, &mut printed);
            assert_eq!(printed, text);
        }
    }
}
