//! Describes in words how the source's columns differ between two versions of a table.

use super::{Column, SchemaDiff, Table};

impl Table {
    /// Returns one clause for each change, such as "the column note was added". Changes that come from the spec's
    /// column rules are left out.
    pub fn column_changes(&self, earlier: &Table) -> Vec<String> {
        let is_plain_source_column = |column: &&Column| {
            !column.is_dropped() && !self.has_column_rule(column.id) && !earlier.has_column_rule(column.id)
        };
        let diff = SchemaDiff::between(earlier, self);
        let mut changes = Vec::new();
        for column in self.columns.iter().filter(is_plain_source_column) {
            let Some(old) = diff.predecessor(column) else {
                changes.push(format!("the column {} was added", column.name));
                continue;
            };
            if old.name != column.name {
                changes.push(format!("the column {} was renamed to {}", old.name, column.name));
            }
            if old.canonical_type != column.canonical_type {
                changes.push(format!("the column {} became {}", column.name, column.canonical_type));
            }
        }
        for old in earlier.columns.iter().filter(is_plain_source_column) {
            if diff.successor(old).is_none_or(Column::is_dropped) {
                changes.push(format!("the column {} was dropped", old.name));
            }
        }
        changes
    }
}
