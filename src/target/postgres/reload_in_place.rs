//! The statements that bring a snapshot's rows into a table that exists. No I/O.

use std::sync::Arc;

use super::{
    TableDefinition,
    current_rows::present_rows,
    fields::{Field, FieldContent, fields, key_list, list, member_filter_sql, same_key_sql, same_values_sql},
};
use crate::{
    model::{ChangeMetadata, Table, metadata::*},
    postgres::{ident, literal, qualified},
    target::reload_plan::{Merge, Strategy},
};

pub struct Refill<'a> {
    pub table: &'a Table,
    pub definition: Arc<TableDefinition>,
    /// The quoted name of the staging table.
    pub staging: String,
    /// A condition for the rows of `t` that the snapshot replaces.
    pub reloaded_rows: &'a str,
    /// The metadata of the rows that the reload marks as deleted, and of the rows that say so in a history.
    pub metadata: ChangeMetadata,
    /// See [`crate::target::reload_plan::ReloadPlan::keeps_equal_rows`].
    pub keeps_equal_rows: bool,
}

impl Refill<'_> {
    /// Returns the statements that bring in the snapshot. A strategy that keeps no row has run
    /// [`Refill::delete_replaced`] before.
    pub fn statements(&self, strategy: Strategy) -> String {
        let insert = self.insert();
        let delete = self.delete();
        let is_missing = format!("NOT EXISTS ({})", self.row_in_snapshot());
        match strategy {
            Strategy::Empty if self.keeps_equal_rows => {
                let (table, same_key) = (&self.definition.relation, same_key_sql(self.table));
                format!("{insert} WHERE NOT EXISTS (SELECT FROM {table} t WHERE {same_key} AND {})", self.reloaded_rows)
            }
            Strategy::Create | Strategy::Convert | Strategy::Empty | Strategy::Merge(Merge::Append) => insert,
            Strategy::UpdateInPlace => format!("{delete} AND {is_missing}; {}", self.upsert()),
            Strategy::Merge(Merge::Skip) => String::new(),
            Strategy::Merge(Merge::AppendToHistory) => format!("{}; {insert}", self.truncate_row()),
            Strategy::Merge(Merge::AppendDeletes) => format!("{}; {insert}", self.delete_rows()),
            Strategy::Merge(Merge::ReplaceLiveRows) => format!("{delete} AND NOT {DELETED}; {insert}"),
            Strategy::Merge(Merge::KeepMissing) => self.upsert(),
            Strategy::Merge(Merge::SoftDeleteMissing) => {
                let mark_deleted = mark_all_deleted(self.table, &self.definition, self.metadata);
                format!("{mark_deleted} AND {} AND {is_missing}; {}", self.reloaded_rows, self.upsert())
            }
            Strategy::Merge(Merge::KeepAdopted) => {
                format!("{delete} AND {TRANSACTION_ORDER} IS NOT NULL AND {is_missing}; {}", self.upsert())
            }
            Strategy::Merge(Merge::AddVersions(missing)) => self.add_versions(missing),
        }
    }

    /// Returns the statement with which [`Strategy::Empty`] begins. TRUNCATE would be faster, but it shows an empty table
    /// to a reader whose transaction began earlier.
    pub fn delete_replaced(&self) -> String {
        match self.keeps_equal_rows {
            true => {
                format!("{} AND NOT EXISTS ({} AND {})", self.delete(), self.row_in_snapshot(), self.is_equal_to("s"))
            }
            false => self.delete(),
        }
    }

    /// Returns a condition that the row `t` can stay in place of the snapshot's row with this alias.
    fn is_equal_to(&self, alias: &str) -> String {
        let mut fields = fields(self.table);
        fields.retain(|field| match field.content {
            FieldContent::Data(index) => !self.table.columns[index].is_dropped(),
            content => matches!(content, FieldContent::Calculated | FieldContent::Deleted),
        });
        let values = fields.iter().map(|field| (field, format!("{alias}.{}", field.ident())));
        format!("(t.{TRANSACTION_ORDER} IS NOT NULL AND {})", same_values_sql(self.table, values))
    }

    fn upsert(&self) -> String {
        let mut statements = String::new();
        // An identity column cannot be updated, so a row whose value there differs is deleted and inserted again.
        for column in self.definition.non_key_identity_columns(self.table) {
            let differs = format!("s.{0} <> t.{0}", ident(column));
            statements += &format!("{} AND EXISTS ({} AND {differs});", self.delete(), self.row_in_snapshot());
        }
        statements += &format!("{} {}", self.insert(), on_conflict(self.table, &fields(self.table), &self.definition));
        if self.keeps_equal_rows {
            statements += &format!(" WHERE NOT {}", self.is_equal_to("excluded"));
        }
        statements
    }

    /// Returns a statement that deletes the reloaded rows. It calls the table `t`, and ends in a condition.
    fn delete(&self) -> String {
        format!("DELETE FROM {} t WHERE {}", self.definition.relation, self.reloaded_rows)
    }

    /// Returns a query for the snapshot's row `s` that has the key of the row `t`. It ends in a condition.
    pub fn row_in_snapshot(&self) -> String {
        format!("SELECT FROM {} s WHERE {}", self.staging, same_key_sql(self.table))
    }

    /// Returns a query that finds a row if a generated column differs from the snapshot, or `None` if there is none.
    pub fn differing_generated_values(&self) -> Option<String> {
        let generated = self.table.columns.iter().filter(|column| !self.definition.can_insert(&column.target));
        let generated: Vec<_> = generated.filter(|column| !column.is_dropped()).cloned().collect();
        let columns = self.table.key_columns().into_iter().chain(generated.clone());
        let row = format!("ROW({})::text", list(columns.map(|column| ident(&column.target))));
        let differing =
            format!("SELECT {row} FROM {} EXCEPT SELECT {row} FROM {}", self.staging, self.definition.relation);
        (!generated.is_empty()).then_some(differing + " LIMIT 1")
    }

    fn insert(&self) -> String {
        self.insert_with(|_| None)
    }

    /// Returns an INSERT of the snapshot's rows `s`, with other values for the fields for which `replacement` has one.
    pub fn insert_with(&self, replacement: impl Fn(&Field) -> Option<String>) -> String {
        let mut columns = fields(self.table);
        columns.retain(|field| self.definition.can_insert(&field.name));
        let value = |field: &Field| match field.content {
            FieldContent::LoadedAt => "now()".into(),
            _ => replacement(field).unwrap_or_else(|| field.ident()),
        };
        format!(
            "INSERT INTO {} AS t ({}) OVERRIDING SYSTEM VALUE SELECT {} FROM {} s",
            qualified(&self.table.target),
            list(columns.iter().map(Field::ident)),
            list(columns.iter().map(value)),
            self.staging
        )
    }

    /// Returns the INSERT of a `delete` row for each reloaded row that an `AppendOnly` table shows as present.
    fn delete_rows(&self) -> String {
        let ChangeMetadata { order, position, .. } = self.metadata;
        let time_ms = self.metadata.time_ms();
        let present = present_rows(self.table, &self.definition.relation, self.reloaded_rows);
        let values = fields(self.table)
            .into_iter()
            .filter(|field| !field.is_metadata() && self.definition.can_insert(&field.name));
        let values = list(values.map(|field| field.ident()));
        format!(
            "INSERT INTO {} ({values}, {TRANSACTION_ORDER}, {LSN}, {TS_MS}, {LOADED_AT}, {DELETED}, {OP}) OVERRIDING SYSTEM VALUE
             SELECT {values}, {order}, {}, {time_ms}, now(), true, 'delete' FROM {present}",
            qualified(&self.table.target),
            position.0
        )
    }

    /// Returns the INSERT of the row that separates two generations in an `AppendOnly` table.
    fn truncate_row(&self) -> String {
        let ChangeMetadata { order, position, .. } = self.metadata;
        let time_ms = self.metadata.time_ms();
        let mut names = format!("{TRANSACTION_ORDER}, {LSN}, {TS_MS}, {LOADED_AT}, {DELETED}, {OP}");
        let mut values = format!("{order}, {}, {time_ms}, now(), true, 'truncate'", position.0);
        if let Some(member) = self.table.member_name() {
            names += &format!(", {SOURCE}");
            values += &format!(", {}", literal(&member));
        }
        format!("INSERT INTO {} ({names}) VALUES ({values})", qualified(&self.table.target))
    }
}

pub fn on_conflict(table: &Table, fields: &[Field], definition: &TableDefinition) -> String {
    let assigned = fields.iter().filter(|field| definition.can_update(&field.name));
    let assignments = list(assigned.map(|field| format!("{0} = excluded.{0}", field.ident())));
    format!("ON CONFLICT ({}) DO UPDATE SET {assignments}", key_list(table))
}

/// Returns a statement that soft-deletes the table's own rows. It calls the table `t`, and ends in a condition.
pub fn mark_all_deleted(table: &Table, definition: &TableDefinition, metadata: ChangeMetadata) -> String {
    let ChangeMetadata { transaction, order, position, .. } = metadata;
    let time_ms = metadata.time_ms();
    let name = &definition.relation;
    let member_filter = member_filter_sql(table);
    let transaction = transaction.map_or("NULL".into(), |id| id.to_string());
    format!(
        "UPDATE {name} t SET ({DELETED}, {TRANSACTION_ID}, {TRANSACTION_ORDER}, {LSN}, {TS_MS}, {LOADED_AT}) = \
         (true, {transaction}, {order}, {}, {time_ms}, now()) WHERE {member_filter} AND NOT {DELETED}",
        position.0
    )
}
