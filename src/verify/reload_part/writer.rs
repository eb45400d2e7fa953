//! Collects the writes and removals of a partial reload, and merges them into the held target in groups.

use std::sync::Arc;

use crate::{
    load::{HeldAtPosition, fold},
    model::{BadValue, ChangeMetadata, Column, Error, Op, Position, Reason, Result, Rows, RowsBuilder, Table, Value},
    target::{MergeAttempt, warehouse::TextRow},
};

const MERGE_BYTES: usize = 8 << 20;

/// It is given rows without the table's dropped columns, and writes NULL in those.
pub struct PartWriter<'a> {
    held: &'a HeldAtPosition,
    table: &'a Arc<Table>,
    /// For each column of the table, its index in the given rows.
    given_indexes: Vec<Option<usize>>,
    /// The metadata of the written rows. Removals have the order before it.
    metadata: ChangeMetadata,
    attempt: MergeAttempt,
    changes: RowsBuilder,
}

impl<'a> PartWriter<'a> {
    pub fn new(
        held: &'a HeldAtPosition,
        table: &'a Arc<Table>,
        metadata: ChangeMetadata,
        attempt: MergeAttempt,
    ) -> Self {
        let mut indexes = 0..;
        let given_index = |column: &Column| if column.is_dropped() { None } else { indexes.next() };
        let given_indexes = table.columns.iter().map(given_index).collect();
        Self { held, table, given_indexes, metadata, attempt, changes: RowsBuilder::with_metadata(&table.columns) }
    }

    /// Writes one of the source's rows.
    pub async fn write(&mut self, rows: &Rows, row: usize) -> Result<()> {
        for (index, given) in self.given_indexes.iter().enumerate() {
            let value = given.map_or(Value::Null, |given| rows.value(given, row));
            self.changes.push(index, value).map_err(Error::internal)?;
        }
        let op = if self.table.is_append_only() {
            Op::Snapshot
        } else if self.table.key.is_empty() {
            Op::Insert
        } else {
            Op::Update
        };
        self.changes.end_change(op, self.metadata);
        self.flush_if_full().await
    }

    /// Removes one of the target's rows. As in the stream, a delete has only its key if the table has one.
    pub async fn remove(&mut self, row: &TextRow) -> Result<()> {
        let (table, mut scratch) = (self.table, Vec::new());
        for (index, (column, given)) in table.columns.iter().zip(&self.given_indexes).enumerate() {
            let is_needed = table.key.is_empty() || table.key.contains(&column.id);
            let text = given.filter(|_| is_needed).and_then(|given| row[given].as_deref());
            let pushed = parse(column, text, &mut scratch).and_then(|value| self.changes.push(index, value));
            pushed.map_err(|bad| unreadable(table, column, bad))?;
        }
        self.changes.end_change(Op::Delete, ChangeMetadata { order: self.metadata.order - 1, ..self.metadata });
        self.flush_if_full().await
    }

    /// Call it for a row of the target whose key will be written. A history records the end of that row.
    pub async fn supersede(&mut self, row: &TextRow) -> Result<()> {
        if self.table.is_append_only() { self.remove(row).await } else { Ok(()) }
    }

    async fn flush_if_full(&mut self) -> Result<()> {
        if self.changes.bytes() >= MERGE_BYTES { self.flush().await } else { Ok(()) }
    }

    pub async fn flush(&mut self) -> Result<()> {
        let columns = &self.table.columns;
        let changes = std::mem::replace(&mut self.changes, RowsBuilder::with_metadata(columns));
        if changes.rows() == 0 {
            return Ok(());
        }
        let rows = Rows::new(&changes.finish()?, columns, self.metadata)?;
        let changes = fold(self.table, vec![rows], Position::START..Position::MAX);
        self.held.merge(self.table.clone(), changes, self.attempt).await
    }
}

/// Returns the keys of the target's rows, in the table's key columns.
pub fn parse_keys(table: &Table, rows: &[TextRow]) -> Result<Rows> {
    let (columns, indexes, mut scratch) = (table.key_columns(), table.key_indexes(), Vec::new());
    let mut keys = RowsBuilder::without_metadata(&columns);
    for row in rows {
        for (part, (column, &index)) in columns.iter().zip(&indexes).enumerate() {
            let pushed = parse(column, row[index].as_deref(), &mut scratch).and_then(|value| keys.push(part, value));
            pushed.map_err(|bad| unreadable(table, column, bad))?;
        }
        keys.end_row();
    }
    Rows::new(&keys.finish()?, &columns, ChangeMetadata::default())
}

fn parse<'a>(column: &Column, text: Option<&'a str>, scratch: &'a mut Vec<u8>) -> Result<Value<'a>, BadValue> {
    text.map_or(Ok(Value::Null), |text| Value::parse(column.kind, text.as_bytes(), scratch))
}

fn unreadable(table: &Table, column: &Column, bad: BadValue) -> Error {
    let cause = format!("The column {} of {} in the target holds {bad}", column.target, table.target);
    Error::new(Reason::InvalidValue, cause, "Resync the whole table instead.")
}
