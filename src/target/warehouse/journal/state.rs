//! What a journal says. These types are stored in warehouses. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    model::{BatchId, ColumnId, Position, Table, TableName},
    target::{TableCheckpoint, TableRole},
};

/// By [`Table::record_name`].
#[derive(Default)]
pub struct State {
    pub stored: BTreeMap<TableName, Stored>,
    pub pending: BTreeMap<TableName, Pending>,
    /// The highest `__loaded_at` so far.
    pub clock: i64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Stored {
    pub zone: String,
    pub table: Arc<Table>,
    pub ignored: Vec<ColumnId>,
    pub batch: BatchId,
    pub lsn: Position,
    /// The columns that the table has, where they are ahead of `table`: DDL cannot wait for the commit.
    pub built: Option<Arc<Table>>,
    /// Aside, the stages that hold the snapshot.
    pub segments: Vec<Segment>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Segment {
    pub name: TableName,
    /// With the columns that it was filled in.
    pub table: Arc<Table>,
    /// Rows of later slices were never committed.
    pub last: i64,
    pub removes: bool,
}

/// A change of one table that is decided, and that any worker can finish.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pending {
    pub name: TableName,
    /// Gives its statements their ids.
    pub attempt: u64,
    /// Only the first may have begun.
    pub steps: Vec<Step>,
    /// The tables that the steps read. Once they are dropped, a late statement fails.
    pub scratch: Vec<TableName>,
    pub table: Arc<Table>,
    pub next: Option<Stored>,
}

/// Statements that can be run again from the first, however far they came.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Step {
    pub statements: Vec<String>,
    /// They belong in a transaction, where there is one.
    pub atomic: bool,
    /// Run first, if they may have begun.
    pub undo: Option<String>,
    /// They are done if the table has this column (true), or lacks it (false).
    pub done_if: Option<(String, bool)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Change {
    /// Also ends what was pending.
    Set(TableName, Option<Stored>),
    Pend(Box<Pending>),
    /// The first pending step is done.
    Stepped(TableName),
    Moved(Vec<TableName>, BatchId, Position),
    Clock(i64),
}

impl State {
    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Set(name, stored) => {
                self.pending.remove(&name);
                self.stored.remove(&name);
                self.stored.extend(stored.map(|stored| (name, stored)));
            }
            Change::Pend(pending) => drop(self.pending.insert(pending.name.clone(), *pending)),
            Change::Stepped(name) => match self.pending.remove(&name) {
                Some(mut pending) if pending.steps.len() > 1 => {
                    pending.steps.remove(0);
                    self.pending.insert(name, pending);
                }
                Some(pending) => self.apply(Change::Set(name, pending.next)),
                None => {}
            },
            Change::Moved(names, batch, lsn) => {
                for name in names {
                    self.stored.entry(name).and_modify(|stored| (stored.batch, stored.lsn) = (batch, lsn));
                }
            }
            Change::Clock(clock) => self.clock = self.clock.max(clock),
        }
    }

    /// The changes that make this state from none.
    pub fn whole(&self) -> Vec<Change> {
        let stored = self.stored.iter().map(|(name, stored)| Change::Set(name.clone(), Some(stored.clone())));
        let pending = self.pending.values().map(|pending| Change::Pend(pending.clone().into()));
        stored.chain(pending).chain([Change::Clock(self.clock)]).collect()
    }

    pub fn knows(&self, name: &TableName) -> bool {
        let tables = self.stored.values().map(|stored| &stored.table);
        tables.chain(self.pending.values().map(|pending| &pending.table)).any(|table| table.target == *name)
    }

    pub fn needs(&self, scratch: &TableName) -> bool {
        self.pending.values().any(|pending| pending.scratch.contains(scratch))
            || self.stored.values().flat_map(|stored| &stored.segments).any(|segment| segment.name == *scratch)
    }
}

impl Stored {
    pub fn new(TableCheckpoint { zone, table, ignored, batch, position: lsn, .. }: TableCheckpoint) -> Self {
        Self { zone, table, ignored, batch, lsn, built: None, segments: Vec::new() }
    }

    pub fn record(&self, place: TableRole) -> TableCheckpoint {
        let Self { zone, table, ignored, batch, lsn, .. } = self.clone();
        TableCheckpoint { role: place, zone, table, ignored, batch, position: lsn }
    }

    pub fn stands_at(&self, record: &TableCheckpoint) -> bool {
        (&self.zone, self.table.generation, self.batch, self.lsn)
            == (&record.zone, record.table.generation, record.batch, record.position)
    }

    pub fn built(&self) -> &Arc<Table> {
        self.built.as_ref().unwrap_or(&self.table)
    }
}

impl Step {
    pub fn rows(statements: Vec<String>) -> Self {
        Self { statements, atomic: true, ..Self::default() }
    }

    pub fn alone(statement: String, done_if: Option<(&str, bool)>) -> Self {
        let done_if = done_if.map(|(column, present)| (column.to_owned(), present));
        Self { statements: vec![statement], done_if, ..Self::default() }
    }
}
