//! The statements that create, finish and drop a staging table. No I/O.

use super::{
    fields::{Field, fields, key_list, list, staging_fields},
    keyless,
};
use crate::{
    model::{ChangeMetadata, Table, TableName, metadata},
    postgres::{ident, qualified},
};

/// The table gets no defaults and no constraints, not even NOT NULL, because the source has already checked its rows.
pub fn create_staging(name: &TableName, table: &Table) -> String {
    let columns = list(staging_fields(table).iter().map(|field| format!("{} {}", field.ident(), field.sql_type)));
    // With free space in its page, an updated row needs no second page and no new index entry.
    let is_updated = !table.is_append_only() && !table.key.is_empty() && !table.is_read_in_full();
    let options = if is_updated { "WITH (fillfactor = 90)" } else { "" };
    let drop = drop_staging(name);
    let name = qualified(name);
    // A publication in the target may include the table at once, and then deletes fail without a replica identity.
    format!("{drop}; CREATE TABLE {name} ({columns}) {options}; ALTER TABLE {name} REPLICA IDENTITY FULL")
}

/// Returns the fields in the order that users see, with the metadata columns last.
pub fn fields_in_display_order(table: &Table) -> Vec<Field> {
    let mut fields = fields(table);
    fields.sort_by_key(Field::is_metadata);
    fields
}

pub fn drop_staging(name: &TableName) -> String {
    format!("DROP TABLE IF EXISTS {}, {}", qualified(name), qualified(&receipts(name)))
}

/// A resumed snapshot needs an index to delete rows by key. It is not unique, since a key may appear twice until the
/// snapshot is complete.
pub fn create_resume_index(name: &TableName, table: &Table) -> String {
    format!(
        "CREATE INDEX IF NOT EXISTS {} ON {} ({})",
        ident(&resume_index(name).name),
        qualified(name),
        key_list(table)
    )
}

/// Adds the metadata columns and the key. Building the index at the end is much faster than maintaining it row by row.
pub fn finish_staging(name: &TableName, table: &Table, metadata: ChangeMetadata) -> String {
    let index = qualified(&resume_index(name));
    let receipts = qualified(&receipts(name));
    let metadata_fields: Vec<_> = fields(table).into_iter().filter(Field::is_metadata).collect();
    let add =
        |field: &Field| format!("ADD {} {} DEFAULT {}", field.ident(), field.sql_type, field.snapshot_value(metadata));
    let alter = format!("ALTER TABLE {}", qualified(name));
    format!(
        "DROP INDEX IF EXISTS {index}; DROP TABLE IF EXISTS {receipts}; {alter} {}; {alter} {}; {}",
        list(metadata_fields.iter().map(add)),
        list(metadata_fields.iter().map(|field| format!("ALTER {} DROP DEFAULT", field.ident()))),
        add_key(name, table)
    )
}

/// Returns the statement that creates the index by which the table's rows are found.
pub fn add_key(name: &TableName, table: &Table) -> String {
    let (name, key) = (qualified(name), key_list(table));
    match (table.key.is_empty(), table.is_append_only()) {
        (true, _) => keyless::create_row_index_for_new_table(&name, table),
        // This index finds a key's latest row, which holds the unchanged TOAST values of the next update.
        (false, true) => format!("CREATE INDEX ON {name} ({key}, {})", metadata::TRANSACTION_ORDER),
        (false, false) if table.keeps_versions() => {
            format!("ALTER TABLE {name} ADD PRIMARY KEY ({key}, {}), REPLICA IDENTITY DEFAULT", metadata::VALID_FROM)
        }
        (false, false) => format!("ALTER TABLE {name} ADD PRIMARY KEY ({key}), REPLICA IDENTITY DEFAULT"),
    }
}

/// Names the table of receipts that [`super::parallel_copy`] keeps for this staging table.
pub fn receipts(name: &TableName) -> TableName {
    TableName::new(&name.schema, format!("{}_lanes", name.name))
}

fn resume_index(name: &TableName) -> TableName {
    TableName::new(&name.schema, format!("{}_resumed", name.name))
}
