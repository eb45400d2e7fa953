//! The statements that bring a snapshot's rows into a table that exists. No I/O.

use super::{
    Definition,
    fields::{Field, Fill, fields, key_list, list, own_rows},
};
use crate::{
    model::{ChangeMetadata, Table, metadata::*},
    postgres::{ident, literal, qualified},
    target::reload_plan::{Merge, Strategy},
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
    /// Returns the statements that bring in the snapshot. A strategy that keeps no row has emptied the table before.
    pub fn statements(&self, strategy: Strategy) -> String {
        let insert = self.insert();
        let delete = self.delete();
        let is_missing = format!("NOT EXISTS ({})", self.row_in_snapshot());
        match strategy {
            Strategy::Create | Strategy::Convert | Strategy::Empty | Strategy::Merge(Merge::Append) => insert,
            Strategy::UpdateInPlace => format!("{delete} AND {is_missing}; {}", self.upsert()),
            Strategy::Merge(Merge::Skip) => String::new(),
            Strategy::Merge(Merge::AppendToHistory) => format!("{}; {insert}", self.truncate_row()),
            Strategy::Merge(Merge::ReplaceLiveRows) => format!("{delete} AND NOT {DELETED}; {insert}"),
            Strategy::Merge(Merge::KeepMissing) => self.upsert(),
            Strategy::Merge(Merge::SoftDeleteMissing) => {
                let mark_deleted = mark_all_deleted(self.table, self.definition, self.stamp);
                format!("{mark_deleted} AND {is_missing}; {}", self.upsert())
            }
            Strategy::Merge(Merge::KeepAdopted) => {
                format!("{delete} AND {TRANSACTION_ORDER} IS NOT NULL AND {is_missing}; {}", self.upsert())
            }
        }
    }

    fn upsert(&self) -> String {
        let mut statements = String::new();
        // An identity column cannot be updated, so a row whose value there differs is deleted and inserted again.
        for column in self.definition.unkeyed_identity(self.table) {
            let differs = format!("s.{0} <> t.{0}", ident(column));
            statements += &format!("{} AND EXISTS ({} AND {differs});", self.delete(), self.row_in_snapshot());
        }
        format!("{statements} {} {}", self.insert(), on_conflict(self.table, &fields(self.table), self.definition))
    }

    /// Returns a statement that deletes the table's own rows. It calls the table `t`, and ends in a condition.
    fn delete(&self) -> String {
        format!("DELETE FROM {} t WHERE {}", self.definition.rows, own_rows(self.table))
    }

    /// Returns a query for the snapshot's row `s` that has the key of the row `t`. It ends in a condition.
    fn row_in_snapshot(&self) -> String {
        let key = self.table.key_columns();
        let same_key: Vec<_> = key.iter().map(|column| format!("s.{0} = t.{0}", ident(&column.target))).collect();
        format!("SELECT FROM {} s WHERE {}", self.aside, same_key.join(" AND "))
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
