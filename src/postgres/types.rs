//! Maps PostgreSQL's built-in types to column kinds.

use tokio_postgres::types::Type;

use crate::model::ColumnKind;

pub fn column_kind((oid, modifier): (u32, i32)) -> ColumnKind {
    match Type::from_oid(oid) {
        Some(Type::BOOL) => ColumnKind::Bool,
        Some(Type::INT2) => ColumnKind::Int16,
        Some(Type::INT4) => ColumnKind::Int32,
        Some(Type::INT8) => ColumnKind::Int64,
        Some(Type::FLOAT4) => ColumnKind::Float32,
        Some(Type::FLOAT8) => ColumnKind::Float64,
        Some(Type::NUMERIC) => decimal(modifier).unwrap_or(ColumnKind::Other),
        Some(Type::DATE) => ColumnKind::Date,
        Some(Type::TIME) => ColumnKind::Time,
        Some(Type::TIMESTAMP) => ColumnKind::Timestamp,
        Some(Type::TIMESTAMPTZ) => ColumnKind::TimestampTz,
        Some(Type::UUID) => ColumnKind::Uuid,
        Some(Type::BYTEA) => ColumnKind::Bytes,
        Some(Type::TEXT | Type::VARCHAR | Type::BPCHAR | Type::NAME) => ColumnKind::Text,
        Some(Type::JSON) => ColumnKind::Json,
        Some(Type::JSONB) => ColumnKind::Jsonb,
        _ => ColumnKind::Other,
    }
}

/// Returns `None` if the numeric has no precision, has more digits than fit in 128 bits, or has a scale that is
/// negative or greater than its precision.
fn decimal(modifier: i32) -> Option<ColumnKind> {
    let packed = u32::try_from(modifier - 4).ok()?;
    let (precision, scale) = (u8::try_from(packed >> 16).ok()?, u8::try_from(packed & 0xffff).ok()?);
    (precision <= 38 && scale <= precision).then_some(ColumnKind::Decimal { precision, scale })
}
