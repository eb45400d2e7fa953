//! The queries that hash a table, written so that equal rows give equal hashes at both ends.
//!
//! A range is a range of the keys' hashes, since the two servers need not sort the keys themselves alike.

use crate::{
    model::{Column, Kind, Table, TypeMapping, metadata},
    postgres::{binary::text_form, ident, qualified},
};

pub const RANGES: usize = 16 * 16 * 16;

/// One end's rows as `key_hash`, `row_hash`, `key` and `weight`.
pub struct Hashed(String);

impl Hashed {
    /// Before version 12 floats print otherwise, so with `by_bits` they are compared as bits.
    pub fn source(table: &Table, from: &str, by_bits: bool) -> Self {
        Self::new(table, |column| &column.name, "1", from, by_bits)
    }

    /// Only the rows that stand for the source's present ones count.
    pub fn target(table: &Table, by_bits: bool) -> Self {
        use metadata::{DELETED, OP, TRANSACTION_ORDER as ORDER};
        let name = qualified(&table.target);
        let log =
            format!("{name} WHERE {ORDER} > (SELECT coalesce(max({ORDER}), 0) FROM {name} WHERE {OP} = 'truncate')");
        let key = table.key_columns().iter().map(|column| ident(&column.target)).collect::<Vec<_>>().join(", ");
        let (weight, from) = match (table.appends(), table.key.is_empty()) {
            (true, true) => (format!("CASE WHEN {DELETED} THEN -1 ELSE 1 END"), log),
            (true, false) => (
                "1".into(),
                format!("(SELECT DISTINCT ON ({key}) * FROM {log} ORDER BY {key}, {ORDER} DESC) t WHERE NOT {DELETED}"),
            ),
            _ if table.deletes_softly() => ("1".into(), format!("{name} WHERE NOT {DELETED}")),
            _ => ("1".into(), name),
        };
        Self::new(table, |column| &column.target, &weight, &from, by_bits)
    }

    fn new(table: &Table, name: fn(&Column) -> &String, weight: &str, from: &str, by_bits: bool) -> Self {
        let value = |column: &Column| {
            let name = ident(name(column));
            let float = match column.kind {
                Kind::Float32 => format!("{name}::float4::float8"),
                Kind::Float64 => format!("{name}::float8"),
                _ if column.is_numeric() && table.type_mapping == TypeMapping::Rivery => format!("{name}::float8"),
                _ => return name,
            };
            if by_bits { format!("CASE WHEN {float} = 'NaN' THEN '' ELSE float8send({float}) END") } else { float }
        };
        let hash = |columns: &[Column]| {
            format!("md5(convert_to(ROW({})::text, 'UTF8'))", columns.iter().map(value).collect::<Vec<_>>().join(", "))
        };
        let key = table.key_columns();
        let key_texts: Vec<_> = key.iter().map(|column| text_form(&ident(name(column)))).collect();
        Self(format!(
            "SELECT {} COLLATE \"C\" AS key_hash, {} COLLATE \"C\" AS row_hash, ARRAY[{}]::text[] AS key, {weight} AS weight FROM {from}",
            hash(if key.is_empty() { &table.columns } else { &key }),
            hash(&table.columns),
            key_texts.join(", "),
        ))
    }

    /// Each range with its count of rows and the sum of their hashes.
    pub fn ranges(&self) -> String {
        format!(
            "SELECT left(key_hash, 3), sum(weight)::int8, sum(weight * ('x' || left(row_hash, 15))::bit(60)::int8)::text
             FROM ({}) hashed GROUP BY 1 HAVING sum(weight) <> 0",
            self.0
        )
    }

    /// The rows of the ranges in `$1`, in an order that is the same at both ends.
    pub fn rows(&self) -> String {
        format!(
            "SELECT concat(key_hash, row_hash, sum(weight)), min(key) FROM ({}) hashed WHERE left(key_hash, 3) = ANY ($1)
             GROUP BY key_hash, row_hash HAVING sum(weight) <> 0 ORDER BY key_hash, row_hash",
            self.0
        )
    }
}
