//! One cell, borrowed from a read buffer or from an Arrow array, and how PostgreSQL's text forms become one.

use std::str::{self, FromStr};

use super::{ColumnKind, calendar};

/// The largest value that Tailrace carries. Arrow and Parquet address one column of one file with 31 bits.
pub const VALUE_LIMIT: usize = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    /// A large value that an update left as it was, and that the source therefore did not send.
    Unchanged,
    Bool(bool),
    Int16(i16),
    /// Also a date, in days since 1970.
    Int32(i32),
    /// Also a time or a timestamp, in microseconds since midnight or since 1970.
    Int64(i64),
    Float32(f32),
    Float64(f64),
    /// Without its decimal point.
    Decimal(i128),
    /// Also a UUID.
    Bytes(&'a [u8]),
    Text(&'a str),
    /// The text form of a value that its column's natural type cannot hold, such as an infinite date.
    OutOfRange(&'a str),
}

/// Why bytes are not a value. It never holds the value itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadValue {
    #[error("bytes that are not UTF-8")]
    Encoding,
    #[error("a value that is not of the column's type")]
    Malformed,
    #[error("a value larger than {} MiB", VALUE_LIMIT >> 20)]
    TooLarge,
}

impl<'a> Value<'a> {
    /// Reads a text form, as a session with Tailrace's settings prints it.
    pub fn parse(kind: ColumnKind, bytes: &'a [u8], scratch: &'a mut Vec<u8>) -> Result<Self, BadValue> {
        let text = str::from_utf8(bytes).map_err(|_| BadValue::Encoding)?;
        let parsed = match kind {
            ColumnKind::Text | ColumnKind::Json | ColumnKind::Jsonb | ColumnKind::Other => Some(Self::Text(text)),
            ColumnKind::Bool => matches!(text, "t" | "f").then(|| Self::Bool(text == "t")),
            ColumnKind::Int16 => number(text).map(Self::Int16),
            ColumnKind::Int32 => number(text).map(Self::Int32),
            ColumnKind::Int64 => number(text).map(Self::Int64),
            ColumnKind::Float32 => number(text).map(Self::Float32),
            ColumnKind::Float64 => number(text).map(Self::Float64),
            ColumnKind::Uuid => {
                unhex(bytes.split(|&byte| byte == b'-'), scratch).filter(|uuid| uuid.len() == 16).map(Self::Bytes)
            }
            ColumnKind::Bytes => bytes.strip_prefix(b"\\x").and_then(|hex| unhex([hex], scratch)).map(Self::Bytes),
            ColumnKind::Decimal { .. } if text == "NaN" => Some(Self::OutOfRange(text)),
            ColumnKind::Decimal { scale, .. } => decimal(text, scale).map(Self::Decimal),
            ColumnKind::Time if text == calendar::END_OF_DAY => Some(Self::OutOfRange(text)),
            ColumnKind::Time => calendar::parse_time(text).map(Self::Int64),
            _ if matches!(text, "infinity" | "-infinity") => Some(Self::OutOfRange(text)),
            ColumnKind::Date => calendar::parse_date(text).map(Self::Int32),
            ColumnKind::Timestamp | ColumnKind::TimestampTz => calendar::parse_timestamp(text)
                .map(|micros| i64::try_from(micros).map_or(Self::OutOfRange(text), Self::Int64)),
        };
        parsed.ok_or(BadValue::Malformed)
    }

    /// Appends bytes that are equal for equal values of a column, and that sort most keys as an index does.
    pub fn write_key(self, key: &mut Vec<u8>) {
        let mut put = |tag: u8, bytes: &[u8]| {
            key.push(tag);
            key.extend_from_slice(bytes);
        };
        match self {
            Self::Null => put(0, &[]),
            Self::Unchanged => put(1, &[]),
            Self::Bool(value) => put(2, &[value.into()]),
            Self::Int16(value) => put(2, &value.to_be_bytes()),
            Self::Int32(value) => put(2, &value.to_be_bytes()),
            Self::Int64(value) => put(2, &value.to_be_bytes()),
            Self::Float32(value) => put(2, &value.to_be_bytes()),
            Self::Float64(value) => put(2, &value.to_be_bytes()),
            Self::Decimal(value) => put(2, &value.to_be_bytes()),
            Self::Bytes(bytes) => {
                put(2, &(bytes.len() as u32).to_be_bytes());
                key.extend_from_slice(bytes);
            }
            // PostgreSQL's text holds no zero byte, so one can end it.
            Self::Text(text) | Self::OutOfRange(text) => {
                put(3, text.as_bytes());
                key.push(0);
            }
        }
    }
}

fn number<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

fn decimal(text: &str, scale: u8) -> Option<i128> {
    let digits = text.strip_prefix('-').unwrap_or(text);
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let padding = u32::from(scale).checked_sub(u32::try_from(fraction.len()).ok()?)?;
    let append = |sum: i128, digit: u8| sum.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?.into());
    let magnitude =
        whole.bytes().chain(fraction.bytes()).try_fold(0, append)?.checked_mul(10_i128.checked_pow(padding)?)?;
    (!whole.is_empty()).then_some(if digits.len() < text.len() { -magnitude } else { magnitude })
}

fn unhex<'a, 'b>(groups: impl IntoIterator<Item = &'b [u8]>, bytes: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    let nibble = |digit: u8| char::from(digit).to_digit(16);
    bytes.clear();
    for group in groups {
        let (pairs, []) = group.as_chunks() else { return None };
        for &[high, low] in pairs {
            bytes.push((nibble(high)? << 4 | nibble(low)?) as u8);
        }
    }
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_text_forms() {
        let money = ColumnKind::Decimal { precision: 12, scale: 2 };
        for (kind, text, value) in [
            (money, "-0.07", Value::Decimal(-7)),
            (money, "12", Value::Decimal(1200)),
            (money, "NaN", Value::OutOfRange("NaN")),
            (ColumnKind::Float64, "-Infinity", Value::Float64(f64::NEG_INFINITY)),
            (ColumnKind::Bytes, "\\x00ff", Value::Bytes(&[0, 255])),
            (ColumnKind::Date, "1969-12-31", Value::Int32(-1)),
            (ColumnKind::Date, "0001-12-31 BC", Value::Int32(-719_163)),
            (ColumnKind::Time, "00:00:01.5", Value::Int64(1_500_000)),
            (ColumnKind::Time, "24:00:00", Value::OutOfRange("24:00:00")),
            (ColumnKind::TimestampTz, "1969-12-31 23:59:59.999999+00", Value::Int64(-1)),
            (ColumnKind::Timestamp, "294276-12-31 23:59:59", Value::OutOfRange("294276-12-31 23:59:59")),
        ] {
            assert_eq!(Value::parse(kind, text.as_bytes(), &mut Vec::new()), Ok(value), "{text}");
        }
    }

    #[test]
    fn refuses_what_it_cannot_read_exactly() {
        let money = ColumnKind::Decimal { precision: 12, scale: 2 };
        for (kind, text) in [
            (money, "0.001"),
            (money, "-"),
            (ColumnKind::Uuid, "00"),
            (ColumnKind::Bytes, "\\x0"),
            (ColumnKind::Date, "04/03/2030"),
        ] {
            assert_eq!(Value::parse(kind, text.as_bytes(), &mut Vec::new()), Err(BadValue::Malformed), "{text}");
        }
        assert_eq!(Value::parse(ColumnKind::Text, b"caf\xe9", &mut Vec::new()), Err(BadValue::Encoding));
    }
}
