//! Evaluates the `when` of a condition's branch.

use std::cmp::Ordering;

use chrono::{DateTime, NaiveDate, NaiveDateTime};

use super::{
    step_failed,
    variable::{Scope, Variable},
};
use crate::{
    api::logic::{Comparison, Operator},
    model::Result,
};

pub fn holds(when: &Comparison, scope: &Scope) -> Result<bool> {
    let left = unwrap_list(scope.evaluate(&when.left)?);
    let right = unwrap_list(when.right.as_ref().map_or(Ok(Variable::Null), |right| scope.evaluate(right))?);
    let is_empty = left == Variable::Null || left.text().is_empty();
    let ordered = |wanted: fn(Ordering) -> bool| match order(&left, &right) {
        None if left != Variable::Null && right != Variable::Null => Err(step_failed(
            format!("The operator {:?} needs two numbers, two times or two strings", when.operator),
            "Correct the comparison, or the step that sets its variable.",
        )),
        found => Ok(found.is_some_and(wanted)),
    };
    let are_equal = left == right || order(&left, &right) == Some(Ordering::Equal);
    match when.operator {
        Operator::Equals => Ok(are_equal),
        Operator::NotEquals => Ok(!are_equal),
        Operator::GreaterThan => ordered(Ordering::is_gt),
        Operator::GreaterThanOrEqual => ordered(Ordering::is_ge),
        Operator::LessThan => ordered(Ordering::is_lt),
        Operator::LessThanOrEqual => ordered(Ordering::is_le),
        Operator::IsEmpty => Ok(is_empty),
        Operator::IsNotEmpty => Ok(!is_empty),
    }
}

/// Unwraps a list of one item, and turns an empty list into NULL.
fn unwrap_list(value: Variable) -> Variable {
    match value {
        Variable::List(mut items) if items.len() < 2 => items.pop().unwrap_or(Variable::Null),
        value => value,
    }
}

/// Compares two values as numbers, times or text. Returns `None` for NULL, a list, or a number against anything else.
fn order(left: &Variable, right: &Variable) -> Option<Ordering> {
    let text = |side: &Variable| (!matches!(side, Variable::Null | Variable::List(_))).then(|| side.text());
    let (left, right) = (text(left)?, text(right)?);
    match (Number::parse(&left), Number::parse(&right), parse_time(&left).zip(parse_time(&right))) {
        (Some(left), Some(right), _) => Some(left.order(&right)),
        (None, None, Some((left, right))) => Some(left.cmp(&right)),
        (None, None, None) => Some(left.cmp(&right)),
        _ => None,
    }
}

/// Parses a date or a timestamp into UTC. A value without a time zone is taken to be in UTC.
fn parse_time(text: &str) -> Option<NaiveDateTime> {
    let text = text.replacen('T', " ", 1).replace('Z', "+00");
    let zoned = DateTime::parse_from_str(&text, "%Y-%m-%d %H:%M:%S%.f%#z").map(|time| time.naive_utc());
    let plain = zoned.or_else(|_| NaiveDateTime::parse_from_str(&text, "%Y-%m-%d %H:%M:%S%.f"));
    plain.ok().or_else(|| text.parse::<NaiveDate>().ok()?.and_hms_opt(0, 0, 0))
}

/// A decimal of any length. Its magnitude is `0.<digits>` times ten to the power of `exponent`.
pub struct Number {
    sign: i8,
    exponent: i64,
    digits: String,
}

impl Number {
    pub fn parse(text: &str) -> Option<Self> {
        let (mantissa, power) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let all = format!("{whole}{fraction}");
        let power = i64::from(power.parse::<i32>().ok()?);
        if all.is_empty() || !all.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        Some(match all.trim_start_matches('0') {
            "" => Self { sign: 0, exponent: 0, digits: String::new() },
            digits => Self {
                sign: if mantissa.starts_with('-') { -1 } else { 1 },
                exponent: digits.len() as i64 - fraction.len() as i64 + power,
                digits: digits.trim_end_matches('0').into(),
            },
        })
    }

    fn order(&self, other: &Self) -> Ordering {
        let magnitude = (self.exponent, &self.digits).cmp(&(other.exponent, &other.digits));
        self.sign.cmp(&other.sign).then(if self.sign < 0 { magnitude.reverse() } else { magnitude })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn compare(left: Value, operator: Operator, right: Value) -> Result<bool> {
        holds(&Comparison { left, operator, right: Some(right) }, &Scope::default())
    }

    #[test]
    fn numbers_compare_exactly_even_in_quotes() {
        assert!(compare(json!("10"), Operator::GreaterThan, json!(9)).unwrap());
        assert!(compare(json!("-10"), Operator::LessThan, json!("-9.5")).unwrap());
        assert!(compare(json!("1.50e1"), Operator::Equals, json!(15)).unwrap());
        assert!(compare(json!("9007199254740993.1"), Operator::GreaterThan, json!("9007199254740993")).unwrap());
    }

    #[test]
    fn times_compare_across_zones() {
        assert!(compare(json!("2030-01-01T01:00:00+01:00"), Operator::Equals, json!("2030-01-01")).unwrap());
    }

    #[test]
    fn null_has_no_order_and_a_number_has_none_against_text() {
        assert!(!compare(Value::Null, Operator::LessThan, json!(1)).unwrap());
        assert!(!compare(Value::Null, Operator::GreaterThanOrEqual, json!(1)).unwrap());
        assert!(compare(json!("one"), Operator::LessThan, json!(1)).is_err());
    }
}
