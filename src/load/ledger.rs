//! The target's records as the loader believes them, and the columns that each table should have there. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    model::{BackfillMode, Column, ColumnId, Error, KeptRows, Plan, Reason, Result, SchemaChanges, Table, TableName},
    target::{TableCheckpoint, TableRole},
};

/// By [`Table::record_name`].
pub struct Checkpoints {
    pub zone: String,
    pub installed: BTreeMap<TableName, TableCheckpoint>,
    pub asides: BTreeMap<TableName, TableCheckpoint>,
}

/// A table with the columns that the target takes.
#[derive(Clone)]
pub struct Shape {
    pub table: Arc<Table>,
    pub ignored: Vec<ColumnId>,
}

impl Checkpoints {
    pub fn new(zone: String, records: Vec<TableCheckpoint>) -> Self {
        let (asides, installed) = records
            .into_iter()
            .map(|record| (record.table.checkpoint_name(), record))
            .partition(|(_, record)| record.role == TableRole::Staging);
        Self { zone, installed, asides }
    }

    /// The record of this very generation.
    pub fn find(&self, place: TableRole, table: &Table) -> Option<&TableCheckpoint> {
        let records = if place == TableRole::Staging { &self.asides } else { &self.installed };
        records
            .get(&table.checkpoint_name())
            .filter(|record| record.zone == self.zone && record.table.generation == table.generation)
    }

    /// The table under `schemaChanges`, and with the columns that the target keeps beyond the source's.
    pub fn shape(&self, table: &Arc<Table>, plan: &Plan) -> Result<Shape> {
        let mut shape = self.under_policy(table, plan.schema_changes)?;
        let earlier = self.installed.get(&table.checkpoint_name()).map(|record| &record.table);
        let Some(earlier) = earlier.filter(|earlier| *earlier != table && !plan.target.connector.only_appends()) else {
            return Ok(shape);
        };
        let is_reload = earlier.generation != table.generation;
        if is_reload && table.start == BackfillMode::DiscardHistory {
            return Ok(shape);
        }
        let mut kept = (*shape.table).clone();
        if is_reload && KeptRows::of(Some(earlier), table, plan.target.on_existing_table, false) != KeptRows::Nothing {
            kept.keep_retyped_columns(earlier);
        }
        kept.keep_dropped_columns(earlier);
        if kept.columns.len() > shape.table.columns.len() {
            shape.table = kept.into();
        }
        Ok(shape)
    }

    /// The installed tables whose rows a snapshot of this table would replace.
    pub fn replaced_by(&self, table: &Table) -> impl Iterator<Item = &TableCheckpoint> {
        // The record of a member of a `mergeInto` is named `target/member`.
        let prefix = TableName::new(&table.target.schema, format!("{}/", table.target.name));
        let members = self.installed.range(prefix..).map(|(_, record)| record);
        let members = members.take_while(|record| !table.is_member() && record.table.target == table.target);
        let unmerged = self.installed.get(&table.target).filter(|_| table.is_member());
        self.installed.get(&table.checkpoint_name()).into_iter().chain(unmerged).chain(members)
    }

    fn under_policy(&self, table: &Arc<Table>, policy: SchemaChanges) -> Result<Shape> {
        let whole = Shape { table: table.clone(), ignored: Vec::new() };
        let installed = self
            .installed
            .get(&table.checkpoint_name())
            .filter(|record| record.zone == self.zone && record.table.name == table.name);
        let Some(loaded) = installed.map(|record| &record.table).filter(|loaded| !Arc::ptr_eq(loaded, table)) else {
            return Ok(whole);
        };
        match policy {
            SchemaChanges::Apply => Ok(whole),
            SchemaChanges::Stop => table.column_changes(loaded).first().map_or(Ok(whole), |difference| {
                Err(Error::new(
                    Reason::SchemaChanged,
                    format!("In {}, {difference}, and schemaChanges is Stop", table.name),
                    "Its changes are kept. Set schemaChanges to Apply to load them.",
                ))
            }),
            SchemaChanges::IgnoreNewColumns => {
                let is_known = |column: &Column| {
                    loaded.matching_column(table, column).is_some()
                        || table.key.contains(&column.id)
                        || loaded.has_column_rule(column.id)
                        || table.has_column_rule(column.id)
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
    pub fn is_recorded(&self, record: &TableCheckpoint) -> bool {
        self.ignored == record.ignored && (Arc::ptr_eq(&self.table, &record.table) || self.table == record.table)
    }

    /// Whether it has a column whose values were passed over.
    pub fn needs_ignored(&self, record: &TableCheckpoint) -> bool {
        record.ignored.iter().any(|&id| self.table.column_index(id).is_some())
    }
}
