//! One table's changes on their way into a batch.

use std::sync::Arc;

use super::pgoutput::{Datum, Old, Tuple};
use crate::{
    model::{
        BackfillMode, BadValue, ChangeCounts, ChangeMetadata, Op, Result, RowsBuilder, SOURCE_COLUMN, Table, Value,
    },
    postgres::binary,
    source::shape::Pending,
    zone::{EncodedPart, PartContent},
};

pub struct Buffer {
    pub table: Arc<Table>,
    rows: RowsBuilder,
    counts: ChangeCounts,
    first_commit_ms: i64,
    key: Vec<usize>,
    scratch: Vec<u8>,
    /// The value of `__source`.
    member: Option<String>,
    /// The changes after `rows`, from the first that must be shaped or completed.
    pub pending: Option<Pending>,
}

/// For each of [`Table::streamed_columns`], its place in a relation's tuples. None where the relation is older than it.
pub type Places = [Option<usize>];

impl Buffer {
    pub fn new(table: Arc<Table>, first_commit_ms: i64) -> Self {
        let (rows, key, member) =
            (RowsBuilder::with_metadata(&table.columns), table.key_indexes(), table.member_name());
        let pending = table.shaping.changes_rows().then(|| Pending::new(table.clone()));
        Self {
            table,
            rows,
            counts: ChangeCounts::default(),
            first_commit_ms,
            key,
            scratch: Vec::new(),
            member,
            pending,
        }
    }

    /// For more shaped rows of the same batch.
    pub fn successor(&self) -> Self {
        Self { pending: None, ..Self::new(self.table.clone(), self.first_commit_ms) }
    }

    pub fn bytes(&self) -> usize {
        self.rows.bytes() + self.pending.as_ref().map_or(0, |pending| pending.bytes)
    }

    /// Raises `stamp.order` for each row. An error says why this table's changes cannot be captured.
    pub fn change<'a>(
        &mut self,
        places: &Places,
        old: Option<Old<'a>>,
        mut new: Option<Tuple<'a>>,
        stamp: &mut ChangeMetadata,
    ) -> Result<(), String> {
        if self.key.is_empty() && old.as_ref().is_some_and(|old| !old.whole) {
            return Err("a change came without its old row".into());
        }
        if let Some((old, new)) = old.as_ref().zip(new.as_mut()) {
            // A large value is never NULL, so a NULL here only means that the old row does not hold it either.
            for (new, old) in
                new.iter_mut().zip(&old.tuple).filter(|(new, old)| **new == Datum::Unchanged && **old != Datum::Null)
            {
                *new = *old;
            }
        }
        if self.table.start == BackfillMode::Skipped && new.as_ref().is_some_and(|new| new.contains(&Datum::Unchanged))
        {
            self.pending.get_or_insert_with(|| Pending::new(self.table.clone()));
        }
        if let Some(pending) = &mut self.pending {
            pending.add(places, old, new, stamp);
            return Ok(());
        }
        match (old, new) {
            (None, Some(new)) => self.row(Op::Insert, places, &new, stamp),
            (Some(old), Some(new)) => {
                let differs = |&position: &usize| places[position].is_some_and(|place| old.tuple[place] != new[place]);
                if self.key.is_empty() || !old.tuple.is_empty() && self.key.iter().any(differs) {
                    self.row(Op::Before, places, &old.tuple, stamp)?;
                }
                self.row(Op::Update, places, &new, stamp)
            }
            (Some(old), None) => self.row(Op::Delete, places, &old.tuple, stamp),
            (None, None) => Ok(()),
        }
    }

    pub fn truncate(&mut self, stamp: &mut ChangeMetadata) -> Result<(), String> {
        if let Some(pending) = &mut self.pending {
            pending.add(&[], None, None, stamp);
            return Ok(());
        }
        self.shaped(Op::Truncate, &vec![Datum::Null; self.table.columns.len()], stamp)
    }

    /// A row in the table's own columns. `__source` is filled in here.
    pub fn shaped(&mut self, op: Op, row: &[Datum], stamp: &mut ChangeMetadata) -> Result<(), String> {
        let own = self.table.columns.iter().enumerate();
        let places: Vec<_> = own.map(|(place, column)| (column.id != SOURCE_COLUMN).then_some(place)).collect();
        self.row(op, &places, row, stamp)
    }

    fn row(&mut self, op: Op, places: &Places, tuple: &[Datum], stamp: &mut ChangeMetadata) -> Result<(), String> {
        for (position, (column, place)) in self.table.columns.iter().zip(places).enumerate() {
            let older = || {
                let text = if column.id == SOURCE_COLUMN { self.member.as_deref() } else { column.value_if_absent() };
                text.map_or(Datum::Null, |text| Datum::Text(text.as_bytes()))
            };
            let datum = if let Some(place) = *place { tuple[place] } else { older() };
            let value = match datum {
                Datum::Null if op != Op::Truncate && self.table.requires_value_in(column.id) => {
                    return Err(format!("its key column {} is NULL in some row", column.name));
                }
                Datum::Null => Ok(Value::Null),
                Datum::Text(bytes) => Value::parse(column.kind, bytes, &mut self.scratch),
                Datum::Binary(bytes) => binary::decode(column.kind, bytes, &mut self.scratch),
                // Such a value is found later by the row's key, so it cannot be part of that key.
                Datum::Unchanged if op == Op::Update && !self.key.is_empty() && !self.key.contains(&position) => {
                    Ok(Value::Unchanged)
                }
                Datum::Unchanged => return Err(format!("the source did not send its column {}", column.name)),
            };
            let bad = |bad: BadValue| format!("its column {} holds {bad}", column.name);
            self.rows.push(position, value.map_err(bad)?).map_err(bad)?;
        }
        self.rows.end_change(op, *stamp);
        match op {
            Op::Insert => self.counts.inserts += 1,
            Op::Update => self.counts.updates += 1,
            Op::Delete => self.counts.deletes += 1,
            Op::Truncate => self.counts.truncates += 1,
            _ => {}
        }
        stamp.order += 1;
        Ok(())
    }

    pub fn encode(self) -> Result<EncodedPart> {
        EncodedPart::new(
            &self.table,
            PartContent::Changes { counts: self.counts, first_commit_ms: self.first_commit_ms },
            self.rows,
        )
    }
}
