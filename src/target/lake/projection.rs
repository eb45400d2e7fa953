//! Projects the rows of a change set onto the columns of a lake table, as Arrow arrays. This module does no I/O.

use std::{collections::HashMap, sync::Arc};

use arrow_array::{ArrayRef, StringArray};

use super::{LakeColumn, PendingVersion, arrays::nulls, diverged, index::keys_of};
use crate::{
    model::{ChangeMetadata, ChangeSet, Op, Result, RowRef, Table, Value, metadata},
    target::layout::{ChangeRow, FieldSource, Layout, TargetField},
};

/// Limits how much is converted at once. Many rows can share one unchanged TOAST value, and each gets its own copy.
pub const PIECE_BYTES: usize = 8 << 20;

pub struct Projection {
    pub layout: Layout,
    pub columns: Vec<LakeColumn>,
    /// The field that fills each of `columns`, or `None` if this source table does not fill it.
    pub fields: Vec<Option<TargetField>>,
    /// The indexes of the columns that identify a row. For a table without a key, these are all source columns.
    key: Vec<usize>,
    pub member: Option<String>,
    /// The load time, in microseconds since 1970.
    pub now: i64,
    /// For each version that must begin later than its change set says: its metadata row, and its start.
    pub later_starts: HashMap<RowRef, i64>,
}

impl Projection {
    pub fn new(pending: &PendingVersion, table: &Table, now: i64) -> Result<Self> {
        let mut layout = Layout::new(table, pending.capabilities.limits.clone());
        let columns = pending.schema.columns.clone();
        let mut fields = vec![None; columns.len()];
        let mut lake_indexes = Vec::new();
        for field in &mut layout.fields {
            let missing_column = || diverged(format!("{} in the target has no column {}", table.target, field.name));
            let lake_index = pending.schema.index_of(&field.name).ok_or_else(missing_column)?;
            field.target_kind = columns[lake_index].kind;
            fields[lake_index] = Some(field.clone());
            lake_indexes.push(lake_index);
        }
        let is_data = |&lake_index: &usize| {
            columns[lake_index].name == metadata::SOURCE
                || !metadata::RESERVED.contains(&columns[lake_index].name.as_str())
        };
        let key = match table.member_name() {
            _ if !table.key.is_empty() => table.key_indexes().into_iter().map(|index| lake_indexes[index]).collect(),
            // All members share one key index, so they must use the same columns.
            Some(_) => (0..columns.len()).filter(is_data).collect(),
            None => lake_indexes[..table.columns.len()].to_vec(),
        };
        Ok(Self { layout, columns, fields, key, member: table.member_name(), now, later_starts: HashMap::new() })
    }

    pub fn key(&self) -> Vec<LakeColumn> {
        self.key.iter().map(|&lake_index| self.columns[lake_index].clone()).collect()
    }

    /// Returns the columns with these names, skipping any that the table does not have.
    pub fn columns_named(&self, names: &[&str]) -> Vec<LakeColumn> {
        names.iter().filter_map(|name| self.columns.iter().find(|column| column.name == *name)).cloned().collect()
    }

    pub fn keys(&self, changes: &ChangeSet, rows: &[ChangeRow]) -> Result<Vec<u128>> {
        let arrays = self.key.iter().map(|&lake_index| self.array(lake_index, changes, rows));
        keys_of(&self.key(), &arrays.collect::<Result<Vec<_>>>()?)
    }

    /// Returns one array for each column. An unchanged TOAST value that only the target has is NULL.
    pub fn arrays(&self, changes: &ChangeSet, rows: &[ChangeRow]) -> Result<Vec<ArrayRef>> {
        (0..self.columns.len()).map(|lake_index| self.array(lake_index, changes, rows)).collect()
    }

    /// Returns the index of the column that gets its values from this source.
    pub fn index_of(&self, source: FieldSource) -> Option<usize> {
        self.fields.iter().position(|field| field.as_ref().is_some_and(|field| field.source == source))
    }

    pub fn array(&self, lake_index: usize, changes: &ChangeSet, rows: &[ChangeRow]) -> Result<ArrayRef> {
        match &self.fields[lake_index] {
            Some(field) if field.source == FieldSource::ValidFrom && !self.later_starts.is_empty() => {
                let start = |row: RowRef| self.later_starts.get(&row).copied().unwrap_or(changes.validity(row).from_us);
                self.layout.array(field, rows.iter().map(|row| Value::Int64(start(row.metadata_row))))
            }
            Some(field) => self.layout.column(field, changes, rows, self.now),
            None if self.columns[lake_index].name == metadata::UNCHANGED => {
                Ok(Arc::new(rows.iter().map(|row| self.unchanged(row)).collect::<StringArray>()))
            }
            None => Ok(nulls(self.columns[lake_index].kind, rows.len())),
        }
    }

    /// Returns the names of the columns whose TOAST values the source did not send, as a JSON array.
    fn unchanged(&self, row: &ChangeRow) -> Option<String> {
        let missing = row.image?.unchanged_toast.as_ref()?.cells.iter().filter(|(_, holder)| holder.is_none());
        let names: Vec<_> = missing.map(|(index, _)| &self.layout.fields[*index].name).collect();
        names.first().and_then(|_| serde_json::to_string(&names).ok())
    }

    /// Replaces the metadata columns of these rows, and keeps their source columns.
    pub fn set_metadata_columns(
        &self,
        mut arrays: Vec<ArrayRef>,
        op: Op,
        row_metadata: &[ChangeMetadata],
    ) -> Result<Vec<ArrayRef>> {
        for (array, field) in arrays.iter_mut().zip(&self.fields) {
            if let Some(field) = field.as_ref().filter(|field| !matches!(field.source, FieldSource::Data(_))) {
                *array = self.layout.array(
                    field,
                    row_metadata.iter().map(|&metadata| field.source.metadata_value(op, metadata, self.now)),
                )?;
            }
        }
        Ok(arrays)
    }

    /// Replaces the values of one metadata column in these rows.
    pub fn set_column<'a>(
        &self,
        arrays: &mut [ArrayRef],
        source: FieldSource,
        values: impl IntoIterator<Item = Value<'a>>,
    ) -> Result<()> {
        let Some(lake_index) = self.index_of(source) else { return Ok(()) };
        if let Some(field) = &self.fields[lake_index] {
            arrays[lake_index] = self.layout.array(field, values)?;
        }
        Ok(())
    }

    /// Returns the truncate row that marks the start of a new generation in an append-only table.
    pub fn truncate_row(&self, metadata: ChangeMetadata) -> Result<Vec<ArrayRef>> {
        let blank = |column: &LakeColumn| match &self.member {
            Some(member) if column.name == metadata::SOURCE => Arc::new(StringArray::from(vec![member.as_str()])),
            _ => nulls(column.kind, 1),
        };
        self.set_metadata_columns(self.columns.iter().map(blank).collect(), Op::Truncate, &[metadata])
    }
}

/// Returns the size of the unchanged TOAST values that a row copies from other rows of its change set.
pub fn copied_toast_bytes(changes: &ChangeSet, row: &ChangeRow) -> usize {
    let cells = row.image.and_then(|image| image.unchanged_toast.as_ref()).into_iter().flat_map(|toast| &toast.cells);
    cells.filter_map(|(index, holder)| Some(length(changes.value((*holder)?, *index)))).sum()
}

pub fn length(value: Value) -> usize {
    match value {
        Value::Text(text) => text.len(),
        Value::Bytes(bytes) => bytes.len(),
        _ => 0,
    }
}

/// Splits items into slices of about [`PIECE_BYTES`].
pub fn split_by_size<T>(items: &[T], bytes: impl Fn(&T) -> usize) -> Vec<&[T]> {
    let mut sum = 0;
    let fits = |before: &T, _: &T| {
        sum += bytes(before);
        let has_room = sum < PIECE_BYTES;
        if !has_room {
            sum = 0;
        }
        has_room
    };
    items.chunk_by(fits).collect()
}
