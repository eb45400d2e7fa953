//! Values as TDS carries them.

use tiberius::{
    ColumnData, ColumnType,
    numeric::Numeric,
    time::{Date, DateTime2, DateTimeOffset, Time},
};

use crate::{
    model::{Kind, Value, calendar::MICROS_A_DAY},
    target::warehouse::cells::print,
};

/// From the year 1 to 1970.
const EPOCH_DAYS: i64 = 719_162;
/// From 1900, where the older types begin.
const OLD_EPOCH_DAYS: i64 = 25_567;

/// The client takes the mark of a `(max)` column for its length. Text is sent as UTF-16, which may double it.
pub fn fits_bulk(value: Value) -> bool {
    const LONGEST: usize = 0xffff;
    match value {
        Value::Text(text) => text.len() * 2 <= LONGEST,
        Value::Bytes(bytes) => bytes.len() <= LONGEST,
        _ => true,
    }
}

pub fn to_tds(kind: Kind, value: Value<'_>) -> ColumnData<'_> {
    macro_rules! take {
        ($variant:ident) => {
            if let Value::$variant(value) = value { Some(value) } else { None }
        };
    }
    let date = |days: i64| Date::new((days + EPOCH_DAYS) as u32);
    let time = |micros: i64| Time::new(micros.rem_euclid(MICROS_A_DAY) as u64, 6);
    let moment = |micros: i64| DateTime2::new(date(micros.div_euclid(MICROS_A_DAY)), time(micros));
    match kind {
        Kind::Bool => ColumnData::Bit(take!(Bool)),
        Kind::Int16 => ColumnData::I16(take!(Int16)),
        Kind::Int32 => ColumnData::I32(take!(Int32)),
        Kind::Int64 => ColumnData::I64(take!(Int64)),
        Kind::Float32 => ColumnData::F32(take!(Float32)),
        Kind::Float64 => ColumnData::F64(take!(Float64)),
        Kind::Decimal { scale, .. } => {
            ColumnData::Numeric(take!(Decimal).map(|digits| Numeric::new_with_scale(digits, scale)))
        }
        Kind::Date => ColumnData::Date(take!(Int32).map(|days| date(days.into()))),
        Kind::Time => ColumnData::Time(take!(Int64).map(time)),
        Kind::Timestamp => ColumnData::DateTime2(take!(Int64).map(moment)),
        Kind::TimestampTz => {
            ColumnData::DateTimeOffset(take!(Int64).map(|micros| DateTimeOffset::new(moment(micros), 0)))
        }
        Kind::Bytes => ColumnData::Binary(take!(Bytes).map(Into::into)),
        _ => ColumnData::String(take!(Text).map(Into::into)),
    }
}

/// PostgreSQL's text form.
pub fn to_text(data: &ColumnData) -> Option<String> {
    let time =
        |time: Time| (i128::from(time.increments()) * 1_000_000 / 10_i128.pow(time.scale().min(9).into())) as i64;
    let days = |date: Date| i64::from(date.days()) - EPOCH_DAYS;
    let moment = |moment: DateTime2| Value::Int64(days(moment.date()) * MICROS_A_DAY + time(moment.time()));
    let old =
        |days: i64, micros: i64| print(Kind::Timestamp, Value::Int64((days - OLD_EPOCH_DAYS) * MICROS_A_DAY + micros));
    match data {
        ColumnData::Bit(value) => print(Kind::Bool, Value::Bool((*value)?)),
        ColumnData::U8(value) => value.map(|value| value.to_string()),
        ColumnData::I16(value) => value.map(|value| value.to_string()),
        ColumnData::I32(value) => value.map(|value| value.to_string()),
        ColumnData::I64(value) => value.map(|value| value.to_string()),
        ColumnData::F32(value) => print(Kind::Float32, Value::Float32((*value)?)),
        ColumnData::F64(value) => print(Kind::Float64, Value::Float64((*value)?)),
        ColumnData::Numeric(value) => {
            print(Kind::Decimal { precision: 38, scale: (*value)?.scale() }, Value::Decimal((*value)?.value()))
        }
        ColumnData::String(value) => value.as_deref().map(Into::into),
        ColumnData::Guid(value) => value.map(|value| value.to_string()),
        ColumnData::Xml(value) => value.as_ref().map(|value| value.to_string()),
        ColumnData::Binary(value) => print(Kind::Bytes, Value::Bytes(value.as_deref()?)),
        ColumnData::Date(value) => print(Kind::Date, Value::Int32(days((*value)?) as i32)),
        ColumnData::Time(value) => print(Kind::Time, Value::Int64(time((*value)?))),
        ColumnData::DateTime2(value) => print(Kind::Timestamp, moment((*value)?)),
        ColumnData::DateTimeOffset(value) => print(Kind::TimestampTz, moment((*value)?.datetime2())),
        ColumnData::DateTime(value) => {
            old((*value)?.days().into(), i64::from((*value)?.seconds_fragments()) * 10_000 / 3)
        }
        ColumnData::SmallDateTime(value) => {
            old((*value)?.days().into(), i64::from((*value)?.seconds_fragments()) * 60_000_000)
        }
    }
}

/// The client does not tell a decimal column's scale, but each of its values shows it, so also the `first`.
pub fn kind(column: ColumnType, first: Option<&str>) -> Kind {
    use ColumnType::*;
    let scale = first.map(|text| text.split_once('.').map_or(0, |(_, fraction)| fraction.len() as u8));
    match column {
        Bit | Bitn => Kind::Bool,
        Int1 | Int2 => Kind::Int16,
        Int4 => Kind::Int32,
        Int8 | Intn => Kind::Int64,
        Float4 => Kind::Float32,
        Float8 | Floatn | Money | Money4 => Kind::Float64,
        Decimaln | Numericn => scale.map_or(Kind::Other, |scale| Kind::Decimal { precision: 38, scale }),
        Daten => Kind::Date,
        Timen => Kind::Time,
        Datetime4 | Datetime | Datetimen | Datetime2 => Kind::Timestamp,
        DatetimeOffsetn => Kind::TimestampTz,
        BigVarBin | BigBinary | Image => Kind::Bytes,
        _ => Kind::Text,
    }
}
