//! A delta's rows as arrays in the columns of a table in the lake. No I/O.

use std::sync::Arc;

use arrow_array::{ArrayRef, StringArray};

use super::{Draft, Stored, arrays::nulls, diverged, index::keys_of};
use crate::{
    model::{ChangeMetadata, ChangeSet, Op, Result, Table, Value, metadata},
    target::plain::{Field, Fill, Layout, Row},
};

/// Many rows may share one large value, and each gets a copy.
pub const PIECE_BYTES: usize = 8 << 20;

pub struct Fitted {
    pub layout: Layout,
    pub columns: Vec<Stored>,
    /// By column, unless it is someone else's.
    pub fields: Vec<Option<Field>>,
    /// The columns that tell rows apart: all of the source's, if there is no key.
    key: Vec<usize>,
    pub member: Option<String>,
    /// In microseconds since 1970.
    now: i64,
}

impl Fitted {
    pub fn new(draft: &Draft, table: &Table, now: i64) -> Result<Self> {
        let (mut layout, columns) = (Layout::new(table, draft.traits.limits.clone()), draft.schema.columns.clone());
        let (mut fields, mut places) = (vec![None; columns.len()], Vec::new());
        for field in &mut layout.fields {
            let lacks = || diverged(format!("{} in the target has no column {}", table.target, field.name));
            let place = draft.schema.position(&field.name).ok_or_else(lacks)?;
            field.stored = columns[place].kind;
            fields[place] = Some(field.clone());
            places.push(place);
        }
        let is_data = |&place: &usize| {
            columns[place].name == metadata::SOURCE || !metadata::RESERVED.contains(&columns[place].name.as_str())
        };
        let key = match table.member_name() {
            _ if !table.key.is_empty() => table.key_indexes().into_iter().map(|position| places[position]).collect(),
            // All members share one index.
            Some(_) => (0..columns.len()).filter(is_data).collect(),
            None => places[..table.columns.len()].to_vec(),
        };
        Ok(Self { layout, columns, fields, key, member: table.member_name(), now })
    }

    pub fn key(&self) -> Vec<Stored> {
        self.key.iter().map(|&place| self.columns[place].clone()).collect()
    }

    /// Those of these columns that the table has.
    pub fn named(&self, names: &[&str]) -> Vec<Stored> {
        names.iter().filter_map(|name| self.columns.iter().find(|column| column.name == *name)).cloned().collect()
    }

    pub fn keys(&self, delta: &ChangeSet, rows: &[Row]) -> Result<Vec<u128>> {
        let arrays = self.key.iter().map(|&place| self.array(place, delta, rows));
        keys_of(&self.key(), &arrays.collect::<Result<Vec<_>>>()?)
    }

    /// A value that only the target holds is NULL here.
    pub fn arrays(&self, delta: &ChangeSet, rows: &[Row]) -> Result<Vec<ArrayRef>> {
        (0..self.columns.len()).map(|place| self.array(place, delta, rows)).collect()
    }

    fn array(&self, place: usize, delta: &ChangeSet, rows: &[Row]) -> Result<ArrayRef> {
        match &self.fields[place] {
            Some(field) => self.layout.column(field, delta, rows, self.now),
            None if self.columns[place].name == metadata::UNCHANGED => {
                Ok(Arc::new(rows.iter().map(|row| self.unchanged(row)).collect::<StringArray>()))
            }
            None => Ok(nulls(self.columns[place].kind, rows.len())),
        }
    }

    /// The columns whose values were not sent, as a JSON array.
    fn unchanged(&self, row: &Row) -> Option<String> {
        let lacking = row.image?.unchanged_toast.as_ref()?.cells.iter().filter(|(_, holder)| holder.is_none());
        let names: Vec<_> = lacking.map(|(position, _)| &self.layout.fields[*position].name).collect();
        names.first().and_then(|_| serde_json::to_string(&names).ok())
    }

    /// Gives rows our own columns anew, and keeps the source's.
    pub fn mark(&self, mut arrays: Vec<ArrayRef>, op: Op, stamps: &[ChangeMetadata]) -> Result<Vec<ArrayRef>> {
        for (array, field) in arrays.iter_mut().zip(&self.fields) {
            if let Some(field) = field.as_ref().filter(|field| !matches!(field.fill, Fill::Data(_))) {
                *array = self.layout.array(field, stamps.iter().map(|&stamp| field.fill.mark(op, stamp, self.now)))?;
            }
        }
        Ok(arrays)
    }

    /// The row with which a reload begins anew in a log.
    pub fn truncate_row(&self, stamp: ChangeMetadata) -> Result<Vec<ArrayRef>> {
        let blank = |column: &Stored| match &self.member {
            Some(member) if column.name == metadata::SOURCE => Arc::new(StringArray::from(vec![member.as_str()])),
            _ => nulls(column.kind, 1),
        };
        self.mark(self.columns.iter().map(blank).collect(), Op::Truncate, &[stamp])
    }
}

/// The bytes that a row takes from other rows of its delta.
pub fn borrowed_bytes(delta: &ChangeSet, row: &Row) -> usize {
    let cells =
        row.image.and_then(|image| image.unchanged_toast.as_ref()).into_iter().flat_map(|carried| &carried.cells);
    cells.filter_map(|(position, holder)| Some(length(delta.value((*holder)?, *position)))).sum()
}

pub fn length(value: Value) -> usize {
    match value {
        Value::Text(text) => text.len(),
        Value::Bytes(bytes) => bytes.len(),
        _ => 0,
    }
}

/// Cuts items into runs of about [`PIECE_BYTES`].
pub fn pieces<T>(items: &[T], bytes: impl Fn(&T) -> usize) -> Vec<&[T]> {
    let mut sum = 0;
    let fits = |before: &T, _: &T| {
        sum += bytes(before);
        sum < PIECE_BYTES || std::mem::take(&mut sum) == 0
    };
    items.chunk_by(fits).collect()
}
