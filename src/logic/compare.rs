//! The comparisons of a condition.

use std::cmp::Ordering;

use chrono::{DateTime, NaiveDate, NaiveDateTime};

use super::{
    failed,
    variable::{Scope, Variable},
};
use crate::{
    api::logic::{Comparison, Operator},
    model::Result,
};

pub fn holds(when: &Comparison, scope: &Scope) -> Result<bool> {
    let left = single(scope.evaluate(&when.left)?);
    let right = single(when.right.as_ref().map_or(Ok(Variable::Null), |right| scope.evaluate(right))?);
    let is_empty = left == Variable::Null || left.text().is_empty();
    let ordered = |wanted: fn(Ordering) -> bool| match order(&left, &right) {
        None if left != Variable::Null && right != Variable::Null => Err(failed(
            format!("{:?} needs two numbers, two times or two texts", when.operator),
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

/// A list of one is its item, and a list of none is NULL.
fn single(value: Variable) -> Variable {
    match value {
        Variable::List(mut items) if items.len() < 2 => items.pop().unwrap_or(Variable::Null),
        value => value,
    }
}

fn order(left: &Variable, right: &Variable) -> Option<Ordering> {
    let text = |side: &Variable| (!matches!(side, Variable::Null | Variable::List(_))).then(|| side.text());
    let (left, right) = (text(left)?, text(right)?);
    match (Number::parse(&left), Number::parse(&right), instant(&left).zip(instant(&right))) {
        (Some(left), Some(right), _) => Some(left.order(&right)),
        (None, None, Some((left, right))) => Some(left.cmp(&right)),
        (None, None, None) => Some(left.cmp(&right)),
        _ => None,
    }
}

/// In UTC, which is also the zone of a time that names none.
fn instant(text: &str) -> Option<NaiveDateTime> {
    let text = text.replacen('T', " ", 1).replace('Z', "+00");
    let zoned = DateTime::parse_from_str(&text, "%Y-%m-%d %H:%M:%S%.f%#z").map(|time| time.naive_utc());
    let plain = zoned.or_else(|_| NaiveDateTime::parse_from_str(&text, "%Y-%m-%d %H:%M:%S%.f"));
    plain.ok().or_else(|| text.parse::<NaiveDate>().ok()?.and_hms_opt(0, 0, 0))
}

/// A decimal of any length: `0.digits` times ten to the `exponent`.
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
        let (all, power) = (format!("{whole}{fraction}"), i64::from(power.parse::<i32>().ok()?));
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
