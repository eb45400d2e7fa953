//! The changes to a table that need a resync whatever its source is. A source adds its own through
//! [`crate::source::discovery::SchemaRules`]. Each reason completes "Resyncing TABLE, because ...". No I/O.

use crate::model::{SchemaDiff, Table};

/// Compares what decides which rows the table has, and how they are stored.
pub fn reason_in_definition(old: &Table, new: &Table) -> Option<&'static str> {
    let loading =
        |table: &Table| (table.loading.mode, table.has_soft_deletes(), table.type_mapping, table.target.clone());
    let has_same_column_rules =
        old.shaping.derived == new.shaping.derived && old.shaping.hidden.keys().eq(new.shaping.hidden.keys());
    let has_other_json = SchemaDiff::between(old, new)
        .common()
        .any(|pair| pair.earlier.kind == pair.later.kind && pair.earlier.stored != pair.later.stored);
    let checks = [
        (old.extract.definition_digest != new.extract.definition_digest, "its definition changed"),
        (new.has_different_source_than(old), "the source is a different database"),
        (old.extract != new.extract, "its extract mode changed"),
        (old.source_id != new.source_id, "another table has taken its name"),
        (old.shaping.filter != new.shaping.filter, "its where changed"),
        (!has_same_column_rules, "the rules for its columns changed"),
        (old.is_member() != new.is_member(), "its mergeInto changed"),
        (old.key != new.key, "its key changed"),
        (loading(old) != loading(new) || has_other_json, "its target settings changed"),
    ];
    checks.into_iter().find_map(|(has_changed, reason)| has_changed.then_some(reason))
}

/// Rows of a table with no key are matched by all their values. Once a column is dropped from the source and kept in
/// the target, the target's rows have its old values and the stream's have none, so they no longer match.
pub fn reason_in_columns(old: &Table, new: &Table) -> Option<&'static str> {
    let has_lost_a_column =
        old.columns.iter().any(|column| !column.is_dropped() && new.column_index(column.id).is_none());
    let matches_whole_rows = new.key.is_empty() && !new.is_append_only();
    (has_lost_a_column && matches_whole_rows && new.keeps_dropped_columns())
        .then_some("it has no key, and a column was dropped")
}
