//! How the values of a built-in type travel.

use tokio_postgres::types::Type;

use crate::model::Kind;

pub fn kind_of((oid, modifier): (u32, i32)) -> Kind {
    match Type::from_oid(oid) {
        Some(Type::BOOL) => Kind::Bool,
        Some(Type::INT2) => Kind::Int16,
        Some(Type::INT4) => Kind::Int32,
        Some(Type::INT8) => Kind::Int64,
        Some(Type::FLOAT4) => Kind::Float32,
        Some(Type::FLOAT8) => Kind::Float64,
        Some(Type::NUMERIC) => decimal(modifier).unwrap_or(Kind::Other),
        Some(Type::DATE) => Kind::Date,
        Some(Type::TIME) => Kind::Time,
        Some(Type::TIMESTAMP) => Kind::Timestamp,
        Some(Type::TIMESTAMPTZ) => Kind::TimestampTz,
        Some(Type::UUID) => Kind::Uuid,
        Some(Type::BYTEA) => Kind::Bytes,
        Some(Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::NAME) => Kind::Text,
        Some(Type::JSON) => Kind::Json,
        Some(Type::JSONB) => Kind::Jsonb,
        _ => Kind::Other,
    }
}

/// None for a numeric with no precision, with more digits than 128 bits hold, or with a scale outside its digits.
fn decimal(modifier: i32) -> Option<Kind> {
    let packed = u32::try_from(modifier - 4).ok()?;
    let (precision, scale) = (u8::try_from(packed >> 16).ok()?, u8::try_from(packed & 0xffff).ok()?);
    (precision <= 38 && scale <= precision).then_some(Kind::Decimal { precision, scale })
}
