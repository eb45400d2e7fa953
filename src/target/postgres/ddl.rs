//! Statements that make and finish a table aside.

use super::fields::{Field, fields, key_list, list, while_filling};
use crate::{
    model::{ChangeMetadata, Table, TableName, metadata},
    postgres::{ident, qualified},
};

/// No defaults, no NOT NULL and no other constraints: the source has checked its rows already.
pub fn create(name: &TableName, table: &Table) -> String {
    let columns = list(while_filling(table).iter().map(|field| format!("{} {}", field.ident(), field.sql_type)));
    // With room in its page, an update needs no second page and no index entry.
    let is_updated = !table.is_append_only() && !table.key.is_empty() && !table.is_read_in_full();
    let options = if is_updated { "WITH (fillfactor = 90)" } else { "" };
    // A publication of the target may cover it from the start, and refuses deletes without a replica identity.
    let (drop, name) = (drop(name), qualified(name));
    format!("{drop}; CREATE TABLE {name} ({columns}) {options}; ALTER TABLE {name} REPLICA IDENTITY FULL")
}

/// As people see them, with ours last.
pub fn in_order(table: &Table) -> Vec<Field> {
    let mut fields = fields(table);
    fields.sort_by_key(Field::is_ours);
    fields
}

pub fn drop(name: &TableName) -> String {
    format!("DROP TABLE IF EXISTS {}, {}", qualified(name), qualified(&receipts(name)))
}

/// A resumed snapshot removes rows by key, and may hold a key twice until it is done.
pub fn index_for_now(name: &TableName, table: &Table) -> String {
    format!("CREATE INDEX IF NOT EXISTS {} ON {} ({})", ident(&for_now(name).name), qualified(name), key_list(table))
}

/// The index comes last, since building it at once is much faster than keeping it up row by row.
pub fn finish(name: &TableName, table: &Table, stamp: ChangeMetadata) -> String {
    let (index, receipts) = (qualified(&for_now(name)), qualified(&receipts(name)));
    let ours: Vec<_> = fields(table).into_iter().filter(Field::is_ours).collect();
    let add =
        |field: &Field| format!("ADD {} {} DEFAULT {}", field.ident(), field.sql_type, field.snapshot_value(stamp));
    let alter = format!("ALTER TABLE {}", qualified(name));
    format!(
        "DROP INDEX IF EXISTS {index}; DROP TABLE IF EXISTS {receipts}; {alter} {}; {alter} {}; {}",
        list(ours.iter().map(add)),
        list(ours.iter().map(|field| format!("ALTER {} DROP DEFAULT", field.ident()))),
        add_key(name, table)
    )
}

pub fn add_key(name: &TableName, table: &Table) -> String {
    let (name, key) = (qualified(name), key_list(table));
    match (table.key.is_empty(), table.is_append_only()) {
        (true, _) => String::new(),
        // Finds a key's latest row, for the large values that an update does not send.
        (false, true) => format!("CREATE INDEX ON {name} ({key}, {})", metadata::TRANSACTION_ORDER),
        (false, false) => format!("ALTER TABLE {name} ADD PRIMARY KEY ({key}), REPLICA IDENTITY DEFAULT"),
    }
}

pub fn receipts(name: &TableName) -> TableName {
    TableName::new(&name.schema, format!("{}_lanes", name.name))
}

fn for_now(name: &TableName) -> TableName {
    TableName::new(&name.schema, format!("{}_resumed", name.name))
}
