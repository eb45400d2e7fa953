//! The queries that hash a table, written so that equal rows give equal hashes at both ends.
//!
//! A range is a range of the keys' hashes, since the two servers need not sort the keys themselves alike.

use super::hashed;
use crate::{
    model::{CalculatedColumn, Column, ColumnKind, Expression, Table, TypeMapping, metadata},
    postgres::{binary::output_text_sql, ident, literal},
    source::postgres::Shaper,
    target::cast,
};

/// One end's rows as `key_hash`, `row_hash`, `key`, `weight`, `adopted`, and the values of hashed columns as `left_out`.
pub struct Hashed(String);

impl Hashed {
    /// Before version 12 floats print otherwise, so with `by_bits` they are compared as bits.
    pub fn source(shaper: &Shaper, from: &str, by_bits: bool) -> Self {
        let from = format!("{from} WHERE {}", shaper.filter());
        Self::new(&shaper.table, |column| shaper.expression(column), "true", ("1", "false"), &from, by_bits)
    }

    /// Only the rows that stand for the source's present ones count.
    pub fn target(table: &Table, rows: &str, by_bits: bool) -> Self {
        use metadata::{DELETED, OP, SOURCE, TRANSACTION_ORDER as ORDER};
        let name = match table.member_name() {
            Some(member) => format!("(SELECT * FROM {rows} WHERE {SOURCE} = {}) own", literal(&member)),
            None => rows.to_owned(),
        };
        let log =
            format!("{name} WHERE {ORDER} > (SELECT coalesce(max({ORDER}), 0) FROM {name} WHERE {OP} = 'truncate')");
        let key = table.key_columns().iter().map(|column| ident(&column.target)).collect::<Vec<_>>().join(", ");
        let (weight, from) = match (table.is_append_only(), table.key.is_empty()) {
            (true, true) => (format!("CASE WHEN {DELETED} THEN -1 ELSE 1 END"), log),
            (true, false) => (
                "1".into(),
                format!("(SELECT DISTINCT ON ({key}) * FROM {log} ORDER BY {key}, {ORDER} DESC) t WHERE NOT {DELETED}"),
            ),
            _ if table.has_soft_deletes() => ("1".into(), format!("{name} WHERE NOT {DELETED}")),
            _ => ("1".into(), name),
        };
        // A column that the target calculates is compared with its own expression, unless that reads the clock.
        let is_steady = |column: &&CalculatedColumn| {
            Expression::parse(&column.expression, true).is_ok_and(|parsed| parsed.volatile_word.is_none())
        };
        let holds = |column: &CalculatedColumn| {
            format!(" AND {}::text IS NOT DISTINCT FROM {}::text", ident(&column.target), cast(column))
        };
        let sound = format!("true{}", table.shaping.calculated.iter().filter(is_steady).map(holds).collect::<String>());
        Self::new(table, |column| ident(&column.target), &sound, (&weight, &format!("{ORDER} IS NULL")), &from, by_bits)
    }

    fn new(
        table: &Table,
        name: impl Fn(&Column) -> String,
        sound: &str,
        (weight, adopted): (&str, &str),
        from: &str,
        by_bits: bool,
    ) -> Self {
        let value = |column: &Column| {
            let name = name(column);
            let float = match column.kind {
                _ if table.shaping.hashing(column.id).is_some() => return "0".into(),
                ColumnKind::Float32 => format!("{name}::float4::float8"),
                ColumnKind::Float64 => format!("{name}::float8"),
                _ if column.is_numeric() && table.mapping_of(column) == TypeMapping::Rivery => {
                    format!("{name}::float8")
                }
                _ => return name,
            };
            if by_bits { format!("CASE WHEN {float} = 'NaN' THEN '' ELSE float8send({float}) END") } else { float }
        };
        let hash = |columns: &[Column], sound: &str| {
            let values: Vec<_> = columns.iter().map(value).chain([sound.into()]).collect();
            format!("md5(convert_to(ROW({})::text, 'UTF8'))", values.join(", "))
        };
        let key = table.key_columns();
        let key_texts: Vec<_> = key.iter().map(|column| output_text_sql(&name(column))).collect();
        let left_out: Vec<_> = hashed::positions(table).map(|at| output_text_sql(&name(&table.columns[at]))).collect();
        Self(format!(
            "SELECT {} COLLATE \"C\" AS key_hash, {} COLLATE \"C\" AS row_hash, ARRAY[{}]::text[] AS key, {weight} AS weight, {adopted} AS adopted, ARRAY[{}]::text[] AS left_out FROM {from}",
            hash(if key.is_empty() { &table.columns } else { &key }, "true"),
            hash(&table.columns, sound),
            key_texts.join(", "),
            left_out.join(", "),
        ))
    }

    /// Every row, for [`hashed`] to finish.
    pub fn unfinished(&self) -> String {
        format!("SELECT key_hash, row_hash, key, weight::int8, left_out, adopted FROM ({}) hashed", self.0)
    }

    /// Each range with its count of rows and the sum of their hashes.
    pub fn ranges(&self) -> String {
        format!(
            "SELECT left(key_hash, 3), sum(weight)::int8, sum(weight * ('x' || left(row_hash, 15))::bit(60)::int8)::text
             FROM ({}) hashed GROUP BY 1 HAVING sum(weight) <> 0",
            self.0
        )
    }

    /// The rows of the ranges in `$1` by key, in an order that is the same at both ends.
    pub fn groups(&self) -> String {
        format!(
            "SELECT key_hash, sum(weight)::int8,
                    (sum(weight * ('x' || left(row_hash, 15))::bit(60)::int8) % (1::int8 << 60))::int8,
                    min(key), bool_or(adopted)
             FROM ({}) hashed WHERE left(key_hash, 3) = ANY ($1) GROUP BY key_hash ORDER BY key_hash",
            self.0
        )
    }
}
