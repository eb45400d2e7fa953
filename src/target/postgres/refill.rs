//! The statements that bring a snapshot's rows into a table that exists. No I/O.

use super::{
    Definition,
    columns::Contents,
    fields::{Field, Fill, fields, key_list, list, own_rows},
};
use crate::{
    model::{ChangeMetadata, KeptRows, Table, metadata::*},
    postgres::{ident, literal, qualified},
};

pub struct Refill<'a> {
    pub table: &'a Table,
    pub definition: &'a Definition,
    /// The quoted name of the table that holds the snapshot.
    pub aside: String,
    /// Marks what the reload itself does to kept rows.
    pub stamp: ChangeMetadata,
}

impl Refill<'_> {
    pub fn statements(&self, kept: KeptRows, contents: Contents) -> String {
        let (table, insert) = (self.table, self.insert());
        let delete = format!("DELETE FROM {} t WHERE {}", self.definition.rows, own_rows(table));
        match kept {
            KeptRows::Untouched => return String::new(),
            KeptRows::History => return format!("{}; {insert}", self.truncate_row()),
            KeptRows::SoftDeleted if table.key.is_empty() => return format!("{delete} AND NOT {DELETED}; {insert}"),
            _ if contents == Contents::Empty || table.key.is_empty() => return insert,
            _ => {}
        }
        let same_key = table.key_columns().into_iter().map(|column| format!("s.{0} = t.{0}", ident(&column.target)));
        let in_snapshot = format!("SELECT FROM {} s WHERE {}", self.aside, same_key.collect::<Vec<_>>().join(" AND "));
        let gone = format!("NOT EXISTS ({in_snapshot})");
        let mut statements = match kept {
            KeptRows::Unreplaced => String::new(),
            KeptRows::SoftDeleted => format!("{} AND {gone};", mark_all_deleted(table, self.definition, self.stamp)),
            KeptRows::Adopted => format!("{delete} AND {TRANSACTION_ORDER} IS NOT NULL AND {gone};"),
            _ => format!("{delete} AND {gone};"),
        };
        for column in self.definition.unkeyed_identity(table) {
            statements += &format!("{delete} AND EXISTS ({in_snapshot} AND s.{0} <> t.{0});", ident(column));
        }
        format!("{statements} {insert} {}", on_conflict(table, &fields(table), self.definition))
    }

    /// A query with a row if the target has computed a value that the snapshot does not have.
    pub fn differing_generated_values(&self) -> Option<String> {
        let generated = self.table.columns.iter().filter(|column| !self.definition.can_insert(&column.target));
        let generated: Vec<_> = generated.filter(|column| !column.is_dropped()).cloned().collect();
        let columns = self.table.key_columns().into_iter().chain(generated.clone());
        let row = format!("ROW({})::text", list(columns.map(|column| ident(&column.target))));
        let differing = format!("SELECT {row} FROM {} EXCEPT SELECT {row} FROM {}", self.aside, self.definition.rows);
        (!generated.is_empty()).then_some(differing + " LIMIT 1")
    }

    fn insert(&self) -> String {
        let mut columns = fields(self.table);
        columns.retain(|field| self.definition.can_insert(&field.name));
        let value = |field: &Field| if field.fill == Fill::LoadedAt { "now()".into() } else { field.ident() };
        format!(
            "INSERT INTO {} ({}) OVERRIDING SYSTEM VALUE SELECT {} FROM {}",
            qualified(&self.table.target),
            list(columns.iter().map(Field::ident)),
            list(columns.iter().map(value)),
            self.aside
        )
    }

    fn truncate_row(&self) -> String {
        let ChangeMetadata { order, position: lsn, time_ms, .. } = self.stamp;
        let mut names = format!("{TRANSACTION_ORDER}, {LSN}, {TS_MS}, {LOADED_AT}, {DELETED}, {OP}");
        let mut values = format!("{order}, {}, {time_ms}, now(), true, 'truncate'", lsn.0);
        if let Some(member) = self.table.member_name() {
            names += &format!(", {SOURCE}");
            values += &format!(", {}", literal(&member));
        }
        format!("INSERT INTO {} ({names}) VALUES ({values})", qualified(&self.table.target))
    }
}

pub fn on_conflict(table: &Table, fields: &[Field], definition: &Definition) -> String {
    let assigned = fields.iter().filter(|field| definition.can_update(&field.name));
    let assignments = list(assigned.map(|field| format!("{0} = excluded.{0}", field.ident())));
    format!("ON CONFLICT ({}) DO UPDATE SET {assignments}", key_list(table))
}

/// The table is `t`, and the statement ends in a condition.
pub fn mark_all_deleted(table: &Table, definition: &Definition, stamp: ChangeMetadata) -> String {
    let ChangeMetadata { transaction, order, position: lsn, time_ms } = stamp;
    let (name, own) = (&definition.rows, own_rows(table));
    let transaction = transaction.map_or("NULL".into(), |id| id.to_string());
    format!(
        "UPDATE {name} t SET ({DELETED}, {TRANSACTION_ID}, {TRANSACTION_ORDER}, {LSN}, {TS_MS}, {LOADED_AT}) = \
         (true, {transaction}, {order}, {}, {time_ms}, now()) WHERE {own} AND NOT {DELETED}",
        lsn.0
    )
}
