//! Looks into JSON text that a target stores in its own type, which keeps the values but not how they are written.

use std::ops::Range;

/// Starts a string that stands for a number, as JSON writes it. PostgreSQL's `jsonb` cannot hold a NUL.
const NUMBER_MARK: &str = "\"\\u0000#";

/// Writes a document in a standard way, so that two have the same text exactly if they have the same values.
pub fn comparable_json(text: &str) -> String {
    // Numbers become strings, because parsing one could round it.
    let (mut quoted, mut copied) = (String::with_capacity(text.len()), 0);
    for range in numbers(text) {
        quoted.extend([&text[copied..range.start], NUMBER_MARK, &Number::parse(&text[range.clone()]).print(), "\""]);
        copied = range.end;
    }
    quoted.push_str(&text[copied..]);
    let Ok(mut document) = serde_json::from_str::<serde_json::Value>(&quoted) else { return text.into() };
    document.sort_all_objects();
    let sorted = document.to_string();
    let unquoted = |(index, piece): (usize, &str)| piece.replacen('"', "", usize::from(index > 0));
    sorted.split(NUMBER_MARK).enumerate().map(unquoted).collect()
}

/// Whether the document has a number that fits neither a decimal of 38 digits nor a 64-bit float. Warehouses read a
/// number with an exponent as a float.
pub fn has_inexact_number(text: &str) -> bool {
    numbers(text).map(|range| &text[range]).any(|written| {
        let is_decimal = !written.contains(['e', 'E']) && written.bytes().filter(u8::is_ascii_digit).count() <= 38;
        let as_float = || written.parse::<f64>().ok().map(|float| Number::parse(&format!("{float:e}")));
        !is_decimal && as_float() != Some(Number::parse(written))
    })
}

/// The digits, without zeros at either end, times ten to the exponent.
#[derive(PartialEq)]
struct Number {
    sign: &'static str,
    digits: String,
    exponent: i64,
}

impl Number {
    fn print(self) -> String {
        let Self { sign, digits, exponent } = self;
        match exponent {
            _ if digits.is_empty() => "0".into(),
            0..=38 => format!("{sign}{digits}{}", "0".repeat(exponent as usize)),
            -38..0 => {
                let scale = exponent.unsigned_abs() as usize;
                let padded = format!("{digits:0>width$}", width = scale + 1);
                let (whole, fraction) = padded.split_at(padded.len() - scale);
                format!("{sign}{whole}.{fraction}")
            }
            _ => format!("{sign}{digits}e{exponent}"),
        }
    }

    fn parse(written: &str) -> Self {
        let (mantissa, exponent) = written.split_once(['e', 'E']).unwrap_or((written, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let all = [whole.trim_start_matches('-'), fraction].concat();
        let trailing_zeros = all.len() - all.trim_end_matches('0').len();
        let shift = trailing_zeros as i64 - fraction.len() as i64;
        match all.trim_matches('0') {
            "" => Self { sign: "", digits: String::new(), exponent: 0 },
            digits => Self {
                sign: if whole.starts_with('-') { "-" } else { "" },
                digits: digits.into(),
                exponent: exponent.parse().unwrap_or(i64::MAX).saturating_add(shift),
            },
        }
    }
}

/// Returns where the document's numbers are.
fn numbers(text: &str) -> impl Iterator<Item = Range<usize>> {
    let (bytes, mut at, mut in_string) = (text.as_bytes(), 0, false);
    std::iter::from_fn(move || {
        loop {
            let start = at;
            at += 1;
            match *bytes.get(start)? {
                b'"' => in_string = !in_string,
                b'\\' => at += 1,
                b'-' | b'0'..=b'9' if !in_string => {
                    at += bytes[at..].iter().take_while(|byte| b"0123456789+-.eE".contains(byte)).count();
                    return Some(start..at);
                }
                _ => {}
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documents_compare_by_their_values() {
        let same = |one, other| comparable_json(one) == comparable_json(other);
        assert!(same(r#"{"b": [1.50, 100, -0.0], "a": "\u00e9 \" 1.0"}"#, r#"{"a":"é \" 1.0","b":[1.5,1e+2,0]}"#));
        assert_eq!(comparable_json(r#"{"b": [-0.050, 1e2, 1E99], "a": "1"}"#), r#"{"a":"1","b":[-0.05,100,1e99]}"#);
        assert!(!same("12345678901234567890123", "12345678901234567890124"));
        assert!(
            !same(r#"["1e0"]"#, "[1]") && !same(r#""1.0""#, r#""1""#) && !same("[1,2]", "[2,1]") && !same("1", "-1")
        );
    }

    #[test]
    fn a_number_that_would_be_rounded_is_found() {
        assert!(!has_inexact_number(&format!(
            r#"[1e300, 1{}, {}, "{}"]"#,
            "0".repeat(50),
            "7".repeat(38),
            "7".repeat(50)
        )));
        for inexact in [&"7".repeat(39), "1.2345678901234567890123e5", "1e400"] {
            assert!(has_inexact_number(inexact), "{inexact}");
        }
    }
}
