//! Converts values to the types that a target stores. A value that does not fit fails its table, and is never truncated
//! or replaced.

use arrow_array::ArrayRef;

use super::{Layout, Limits, TargetField, json::has_inexact_number};
use crate::model::{CellsBuilder, ColumnKind, Error, Reason, Result, Value, calendar::MICROS_PER_DAY};

/// Why a target cannot hold a value.
enum Unfit {
    /// The value is outside the range of its type. The text describes it, as in "NaN or an infinity".
    OutOfRange(String),
    TooLong {
        bytes: usize,
        limit: usize,
    },
}

impl Layout {
    /// Converts values of the field's `sent` kind to an array of its `stored` kind.
    pub fn array<'a>(&self, field: &TargetField, values: impl IntoIterator<Item = Value<'a>>) -> Result<ArrayRef> {
        match field.target_kind.element() {
            Some(element) => self.lists(field, element, &mut values.into_iter()),
            None => self.scalars(field, values),
        }
    }

    pub(super) fn scalars<'a>(
        &self,
        field: &TargetField,
        values: impl IntoIterator<Item = Value<'a>>,
    ) -> Result<ArrayRef> {
        let mut cells = CellsBuilder::new(field.target_kind);
        let (mut text, mut scratch) = (String::new(), Vec::new());
        let takes_any = self.takes_any(field);
        for value in values {
            let value = match value {
                value if takes_any && !matches!(value, Value::OutOfRange(_)) => value,
                value => convert(field, value, &mut text, &mut scratch)
                    .and_then(|value| self.limits.check(field.target_kind, value))
                    .map_err(|unfit| self.cannot_hold(field, unfit))?,
            };
            cells.push(value).map_err(Error::internal)?;
        }
        Ok(cells.finish())
    }

    /// Returns whether every in-range value of the field can be stored without a conversion or a check.
    pub(super) fn takes_any(&self, TargetField { source_kind: sent, target_kind: stored, .. }: &TargetField) -> bool {
        let (own, widest) = (&self.limits, Limits::PARQUET);
        (sent == stored || sent.is_text() && stored.is_text())
            && match stored {
                ColumnKind::Date | ColumnKind::Timestamp | ColumnKind::TimestampTz => own.day_range == widest.day_range,
                ColumnKind::Float32 | ColumnKind::Float64 => !own.finite_floats_only,
                kind if kind.is_text() => own.max_text_bytes >= widest.max_text_bytes,
                ColumnKind::Bytes => own.max_binary_bytes >= widest.max_binary_bytes,
                _ => true,
            }
    }

    pub(super) fn not_a_list(&self, field: &TargetField) -> Error {
        self.cannot_hold(
            field,
            Unfit::OutOfRange("an array with several dimensions, or one that does not start at 1".into()),
        )
    }

    fn cannot_hold(&self, field: &TargetField, unfit: Unfit) -> Error {
        let (column, table, target) = (&field.name, &self.table, self.limits.name);
        let (what, setting) = match unfit {
            // `type: text` would not help: text has its own limit, and binary data doubles in size as hex.
            Unfit::TooLong { bytes, limit } => (
                format!("a value of {bytes} bytes (the limit is {limit})"),
                "a `sourceExpression` that shortens the value, or `exclude: true`,",
            ),
            Unfit::OutOfRange(what) if field.target_kind.is_text() => (what, "`exclude: true`"),
            Unfit::OutOfRange(what) => (what, "`type: text`"),
        };
        Error::new(
            Reason::InvalidValue,
            format!("The column {column} of {table} has {what}, which {target} cannot hold"),
            format!(
                "Give the column {setting} under the table's columns. Or correct the value in the source and restart \
                 the table's historical load."
            ),
        )
    }
}

/// Converts one value. An error describes the value without quoting the user's data.
fn convert<'a>(
    &TargetField { source_kind: sent, target_kind: stored, .. }: &TargetField,
    value: Value<'a>,
    text: &'a mut String,
    scratch: &'a mut Vec<u8>,
) -> Result<Value<'a>, Unfit> {
    let converted = match (value, stored) {
        (Value::Null | Value::Unchanged, _) => Value::Null,
        (Value::Text(text) | Value::OutOfRange(text), _) if stored.is_text() => Value::Text(text),
        (Value::Text(json), ColumnKind::NativeJson) if has_inexact_number(json) => {
            return Err(Unfit::OutOfRange("JSON with a number of too many digits".into()));
        }
        (Value::Text(_), ColumnKind::NativeJson) => value,
        _ if sent == stored => value,
        (Value::Int16(value), ColumnKind::Int32) => Value::Int32(value.into()),
        (Value::Int16(value), ColumnKind::Int64) => Value::Int64(value.into()),
        (Value::Int32(value), ColumnKind::Int64) if sent == ColumnKind::Int32 => Value::Int64(value.into()),
        (Value::Float32(value), ColumnKind::Float64) => Value::Float64(value.into()),
        _ => {
            text.clear();
            value.print(sent, text);
            let fits = |parsed: &Value| match (*parsed, stored) {
                (Value::Float64(0.0), _) => !text.contains(|digit| ('1'..='9').contains(&digit)),
                (Value::Float64(float), _) => !float.is_infinite() || text.ends_with("Infinity"),
                (Value::Decimal(digits), ColumnKind::Decimal { precision, .. }) => {
                    digits.unsigned_abs() < 10_u128.pow(precision.into())
                }
                _ => true,
            };
            let parsed = Value::parse(stored, text.as_bytes(), scratch).ok().filter(fits);
            parsed.ok_or_else(|| Unfit::OutOfRange("a value beyond its type's range".into()))?
        }
    };
    match converted {
        Value::OutOfRange(word @ ("NaN" | "infinity" | "-infinity" | "24:00:00")) => {
            Err(Unfit::OutOfRange(format!("the value {word}")))
        }
        Value::OutOfRange(_) => Err(Unfit::OutOfRange("a timestamp after the year 294246".into())),
        converted => Ok(converted),
    }
}

impl Limits {
    fn check<'a>(&self, kind: ColumnKind, value: Value<'a>) -> Result<Value<'a>, Unfit> {
        let is_far = |days: i64| !i32::try_from(days).is_ok_and(|days| self.day_range.contains(&days));
        let out_of_range = |what: &str| Err(Unfit::OutOfRange(what.into()));
        match (value, kind) {
            (Value::Int32(days), ColumnKind::Date) if is_far(days.into()) => {
                out_of_range("a date too far from the present")
            }
            (Value::Int64(micros), ColumnKind::Timestamp | ColumnKind::TimestampTz)
                if is_far(micros.div_euclid(MICROS_PER_DAY)) =>
            {
                out_of_range("a timestamp too far from the present")
            }
            (Value::Float32(float), _) if self.finite_floats_only && !float.is_finite() => {
                out_of_range("NaN or an infinity")
            }
            (Value::Float64(float), _) if self.finite_floats_only && !float.is_finite() => {
                out_of_range("NaN or an infinity")
            }
            (Value::Text(text), _) if text.len() > self.max_text_bytes => {
                Err(Unfit::TooLong { bytes: text.len(), limit: self.max_text_bytes })
            }
            (Value::Bytes(bytes), _) if bytes.len() > self.max_binary_bytes => {
                Err(Unfit::TooLong { bytes: bytes.len(), limit: self.max_binary_bytes })
            }
            _ => Ok(value),
        }
    }
}

#[cfg(test)]
mod tests {
    use arrow_array::{cast::AsArray, types::Float64Type};

    use super::*;
    use crate::model::{Table, TypeMapping};

    fn store(kind: ColumnKind, mapping: TypeMapping, limits: Limits, value: Value) -> Result<ArrayRef> {
        let mut table = Table { type_mapping: mapping, ..Table::sample(&[kind], 0) };
        if matches!(kind, ColumnKind::Other | ColumnKind::Decimal { .. }) {
            table.columns[0].canonical_type = "numeric".into();
        }
        let layout = Layout::new(&table, limits);
        layout.array(&layout.fields[0], [value])
    }

    #[test]
    fn rivery_makes_floats_and_text() {
        let rivery = |kind, value| store(kind, TypeMapping::Rivery, Limits::PARQUET, value);
        let price = rivery(ColumnKind::Decimal { precision: 5, scale: 2 }, Value::Decimal(-150)).unwrap();
        assert_eq!(price.as_primitive::<Float64Type>().value(0), -1.5);
        assert_eq!(
            rivery(ColumnKind::Date, Value::OutOfRange("infinity")).unwrap().as_string::<i32>().value(0),
            "infinity"
        );
        let beyond = [format!("1{}", "0".repeat(400)), format!("0.{}1", "0".repeat(400))];
        for beyond in &beyond {
            assert_eq!(rivery(ColumnKind::Other, Value::Text(beyond)).unwrap_err().reason, Reason::InvalidValue);
        }
    }

    #[test]
    fn a_value_that_does_not_fit_names_its_column_and_a_remedy() {
        let narrow = Limits { day_range: 0..=10, finite_floats_only: true, max_text_bytes: 3, ..Limits::PARQUET };
        for (kind, fitting, unfit) in [
            (ColumnKind::Date, Value::Int32(10), Value::Int32(11)),
            (ColumnKind::Date, Value::Null, Value::OutOfRange("infinity")),
            (ColumnKind::Timestamp, Value::Int64(0), Value::Int64(-1)),
            (ColumnKind::Float32, Value::Float32(f32::MAX), Value::Float32(f32::NAN)),
            (ColumnKind::Text, Value::Text("abc"), Value::Text("abcd")),
        ] {
            assert!(store(kind, TypeMapping::Native, narrow.clone(), fitting).is_ok());
            let message = store(kind, TypeMapping::Native, narrow.clone(), unfit).unwrap_err().to_string();
            assert!(message.contains("column c1 of public.t") && message.contains("Give the column"), "{message}");
        }
    }

    #[test]
    fn type_text_is_advised_for_a_value_out_of_range_but_not_for_a_long_one() {
        let narrow = Limits { day_range: 0..=10, max_text_bytes: 3, max_binary_bytes: 3, ..Limits::PARQUET };
        let error = |kind, value| store(kind, TypeMapping::Native, narrow.clone(), value).unwrap_err().to_string();
        assert!(error(ColumnKind::Date, Value::Int32(11)).contains("`type: text`"));
        for message in [error(ColumnKind::Bytes, Value::Bytes(b"abcd")), error(ColumnKind::Text, Value::Text("abcd"))] {
            assert!(message.contains("`sourceExpression`") && message.contains("`exclude: true`"), "{message}");
            assert!(!message.contains("type: text"), "{message}");
        }
    }
}
