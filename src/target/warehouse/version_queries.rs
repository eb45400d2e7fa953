//! The queries that add and end the versions of an `Scd2` table, by the rules of [`crate::model::VersionChange`]. No I/O.
//!
//! They put each key's latest version and its changes in one list, and relate them through window functions. Outer joins
//! would be shorter, but the warehouses differ in what those return for a row with no match.

use super::{
    dml::IS_DELETE,
    table_schema::{SEQUENCE, TableSchema, column_ref},
};
use crate::{
    model::{ColumnKind, Result, Value},
    target::layout::FieldSource,
};

pub struct VersionQueries<'a>(pub &'a TableSchema);

/// Ends current versions whose keys have no change.
pub struct EndOthers {
    /// A condition on `q` for the versions to end.
    pub condition: String,
    pub time_us: i64,
}

impl VersionQueries<'_> {
    /// Keeps the latest version of each key. Its [`SEQUENCE`] is 0.
    pub fn latest(&self, versions: &str) -> String {
        let schema = self.0;
        let latest =
            schema.first_per_key(versions, &schema.key, &format!("{} DESC", self.column(FieldSource::ValidFrom)));
        let zero = schema.int_literal(0);
        schema.select(column_ref, &zero, &zero, &format!("FROM ({latest}) q"))
    }

    /// A condition that `q` is a current version.
    pub fn is_current(&self) -> String {
        format!("{} = {}", self.column(FieldSource::IsCurrent), self.0.dialect.literal(ColumnKind::Bool, Some("t")))
    }

    /// A condition that compares the start of the version `q` with a time.
    pub fn starts(&self, operator: &str, time_us: i64) -> Result<String> {
        Ok(format!("{} {operator} {}", self.column(FieldSource::ValidFrom), self.time_literal(time_us)?))
    }

    pub fn time_literal(&self, time_us: i64) -> Result<String> {
        let index = self.0.field_index(FieldSource::ValidFrom).unwrap_or_default();
        self.0.literal(&self.0.layout.fields[index], Value::Int64(time_us))
    }

    /// Returns a change query for the versions that `changes` end, remove and add. The last get `sequence + 1`, and the
    /// others `sequence`, because a new version may take the key of a removed one.
    ///
    /// `latest` comes from [`VersionQueries::latest`]. `changes` has new versions and deletes, with a [`SEQUENCE`] over 0.
    pub fn apply(
        &self,
        latest: &str,
        changes: &[String],
        others: Option<&EndOthers>,
        sequence: i64,
        loaded_at: &str,
    ) -> Result<String> {
        let schema = self.0;
        let (from, to) = (self.column(FieldSource::ValidFrom), self.column(FieldSource::ValidTo));
        let of_key = format!("OVER (PARTITION BY {})", schema.group_by_list(schema.key.iter().copied()));
        let is_stored = format!("q.{SEQUENCE} = 0");
        let is_current = format!("{is_stored} AND {}", self.is_current());
        let is_version = format!("q.{SEQUENCE} > 0 AND q.{IS_DELETE} = 0");

        let all: Vec<_> = [latest].into_iter().chain(changes.iter().map(String::as_str)).collect();
        let with_times = format!(
            "SELECT q.*, MAX(CASE WHEN {is_stored} THEN coalesce({to}, {from}) END) {of_key} AS tr_earliest, \
             MIN(CASE WHEN q.{SEQUENCE} > 0 THEN {from} END) {of_key} AS tr_first FROM ({}) q",
            all.join(" UNION ALL ")
        );
        let is_other = others.map_or(String::new(), |others| format!(" OR ({})", others.condition));
        let affected = format!("SELECT q.* FROM ({with_times}) q WHERE q.tr_first IS NOT NULL{is_other}");

        // A key's current version and its first new version are compared by counting how many of them have the values.
        let is_first_version = format!("{is_version} AND {from} = q.tr_first");
        let with_counts = format!(
            "SELECT q.*, SUM(CASE WHEN {is_current} OR {is_first_version} THEN 1 ELSE 0 END) \
             OVER (PARTITION BY {}) AS tr_alike FROM ({affected}) q",
            schema.compared_values()
        );
        let is_repeat = format!("CASE WHEN {is_first_version} AND q.tr_alike = 2 THEN 1 ELSE 0 END");
        let with_ends = format!(
            "SELECT q.*, {is_repeat} AS tr_repeat, \
             MIN(CASE WHEN {is_repeat} = 1 THEN {to} WHEN q.{SEQUENCE} > 0 THEN {from} END) {of_key} AS tr_end \
             FROM ({with_counts}) q"
        );

        let ends_at = match others {
            Some(others) => {
                format!("CASE WHEN q.tr_first IS NULL THEN {} ELSE q.tr_end END", self.time_literal(others.time_us)?)
            }
            None => "q.tr_end".into(),
        };
        let starts_at = format!("CASE WHEN q.tr_earliest > {from} THEN q.tr_earliest ELSE {from} END");
        let written = format!(
            "SELECT q.* FROM ({with_ends}) q WHERE {is_current} AND {ends_at} IS NOT NULL \
             OR {is_version} AND q.tr_repeat = 0 AND ({to} IS NULL OR {to} > {starts_at})"
        );
        let if_ended = |ended: &str, added: &str| format!("CASE WHEN {is_stored} THEN {ended} ELSE {added} END");
        let value = |index: usize| match schema.layout.fields[index].source {
            FieldSource::ValidFrom => starts_at.clone(),
            FieldSource::ValidTo => if_ended(&ends_at, &to),
            FieldSource::IsCurrent => {
                if_ended(&schema.dialect.literal(ColumnKind::Bool, Some("f")), &column_ref(index))
            }
            FieldSource::LoadedAt => loaded_at.into(),
            _ => column_ref(index),
        };
        let (yes, no) = (schema.int_literal(1), schema.int_literal(0));
        Ok(schema.select(
            value,
            &if_ended(&schema.int_literal(sequence), &schema.int_literal(sequence + 1)),
            &format!("CASE WHEN {is_stored} AND {ends_at} <= {from} THEN {yes} ELSE {no} END"),
            &format!("FROM ({written}) q"),
        ))
    }

    fn column(&self, source: FieldSource) -> String {
        column_ref(self.0.field_index(source).unwrap_or_default())
    }
}
