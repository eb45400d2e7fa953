//! The target's records as the loader believes them, and the columns that each table should have there. No I/O.

use std::{collections::HashMap, sync::Arc};

use crate::{
    model::{Column, ColumnId, Error, Reason, Result, SchemaChanges, Table, TableName},
    target::{Place, Record},
};

/// By [`Table::record_name`].
pub struct Ledger {
    pub zone: String,
    pub installed: HashMap<TableName, Record>,
    pub asides: HashMap<TableName, Record>,
}

/// A table with the columns that the target takes.
#[derive(Clone)]
pub struct Shape {
    pub table: Arc<Table>,
    pub ignored: Vec<ColumnId>,
}

impl Ledger {
    pub fn new(zone: String, records: Vec<Record>) -> Self {
        let (asides, installed) = records
            .into_iter()
            .map(|record| (record.table.record_name(), record))
            .partition(|(_, record)| record.place == Place::Aside);
        Self { zone, installed, asides }
    }

    /// The record of this very generation.
    pub fn find(&self, place: Place, table: &Table) -> Option<&Record> {
        let records = if place == Place::Aside { &self.asides } else { &self.installed };
        records
            .get(&table.record_name())
            .filter(|record| record.zone == self.zone && record.table.generation == table.generation)
    }

    pub fn shape(&self, table: &Arc<Table>, policy: SchemaChanges) -> Result<Shape> {
        let whole = Shape { table: table.clone(), ignored: Vec::new() };
        let installed = self
            .installed
            .get(&table.record_name())
            .filter(|record| record.zone == self.zone && record.table.name == table.name);
        let Some(loaded) = installed.map(|record| &record.table).filter(|loaded| !Arc::ptr_eq(loaded, table)) else {
            return Ok(whole);
        };
        match policy {
            SchemaChanges::Apply => Ok(whole),
            SchemaChanges::Stop => difference(loaded, table).map_or(Ok(whole), |difference| {
                Err(Error::new(
                    Reason::SchemaChanged,
                    format!("In {}, {difference}, and schemaChanges is Stop", table.name),
                    "Its changes are kept. Set schemaChanges to Apply to load them.",
                ))
            }),
            SchemaChanges::IgnoreNewColumns => {
                let is_known = |column: &_| {
                    loaded.counterpart(table, column).is_some()
                        || table.key.contains(&column.id)
                        || is_ruled(loaded, table, column)
                };
                let (columns, ignored): (Vec<_>, Vec<_>) = table.columns.iter().cloned().partition(is_known);
                if ignored.is_empty() {
                    return Ok(whole);
                }
                Ok(Shape {
                    table: Arc::new(Table { columns, ..(**table).clone() }),
                    ignored: ignored.iter().map(|column| column.id).collect(),
                })
            }
        }
    }
}

impl Shape {
    pub fn is_recorded(&self, record: &Record) -> bool {
        self.ignored == record.ignored && (Arc::ptr_eq(&self.table, &record.table) || self.table == record.table)
    }

    /// Whether it has a column whose values were passed over.
    pub fn needs_ignored(&self, record: &Record) -> bool {
        record.ignored.iter().any(|&id| self.table.position(id).is_some())
    }
}

/// What the spec asks for is no change of the source's schema.
fn is_ruled(loaded: &Table, now: &Table, column: &Column) -> bool {
    loaded.is_ruled(column.id) || now.is_ruled(column.id)
}

fn difference(loaded: &Table, now: &Table) -> Option<String> {
    let changed = now.columns.iter().filter(|column| !is_ruled(loaded, now, column)).find_map(|column| {
        match loaded.counterpart(now, column) {
            None => Some(format!("the column {} was added", column.name)),
            Some(old) if old.name != column.name => {
                Some(format!("the column {} was renamed to {}", old.name, column.name))
            }
            Some(old) if old.postgres_type != column.postgres_type => {
                Some(format!("the column {} became {}", column.name, column.postgres_type))
            }
            Some(_) => None,
        }
    });
    let dropped =
        || loaded.columns.iter().find(|old| now.counterpart(loaded, old).is_none() && !is_ruled(loaded, now, old));
    changed.or_else(|| dropped().map(|old| format!("the column {} was dropped", old.name)))
}
