//! Reads back the rows of a table that correspond to the source's current rows, for `verify`.

use std::sync::Arc;

use futures::{StreamExt, stream};

use super::{Chunk, DataFile, DataFileReader, PendingVersion, as_rows, history::History, projection::Projection};
use crate::{
    model::{Result, Table, Value, metadata},
    target::{ReadBack, warehouse::TextRow},
};

struct CurrentRows {
    pending: PendingVersion,
    table: Arc<Table>,
    projection: Projection,
    files: Vec<Arc<DataFile>>,
    reading: Option<(Arc<DataFile>, DataFileReader)>,
    /// Set for an append-only table.
    history: Option<History>,
}

pub async fn read_back(mut pending: PendingVersion, table: &Arc<Table>) -> Result<ReadBack> {
    let projection = Projection::new(&pending, table, 0)?;
    let layout = projection.layout.clone();
    let files = pending.all_files().await?;
    let history =
        if table.is_append_only() { Some(History::read(&mut pending, table, &projection).await?) } else { None };
    let current = CurrentRows { pending, table: table.clone(), projection, files, reading: None, history };
    let next = |mut current: CurrentRows| async move { Ok(current.page().await?.map(|page| (page, current))) };
    Ok(ReadBack { layout, pages: stream::try_unfold(current, next).boxed() })
}

impl CurrentRows {
    async fn page(&mut self) -> Result<Option<Vec<TextRow>>> {
        loop {
            if let Some((file, reader)) = &mut self.reading
                && let Some(chunk) = reader.next().await?
            {
                let file = file.clone();
                return self.print_rows(&file, chunk).await.map(Some);
            }
            let Some(file) = self.files.pop() else { return Ok(None) };
            let live = self.pending.live_rows(file.clone()).await?;
            self.reading = Some((file, self.pending.read(&live, &self.projection.columns).await?));
        }
    }

    async fn print_rows(&mut self, file: &DataFile, chunk: Chunk) -> Result<Vec<TextRow>> {
        let is_latest = match &self.history {
            Some(history) => {
                let lake_indexes = history.key.iter().filter_map(|column| self.pending.schema.index_of(&column.name));
                let key_arrays: Vec<_> = lake_indexes.map(|lake_index| chunk.arrays[lake_index].clone()).collect();
                history.are_latest(&mut self.pending, file, &chunk.rows, &key_arrays).await?
            }
            None => vec![true; chunk.rows.len()],
        };
        let rows = as_rows(&chunk.arrays)?;
        let schema = &self.pending.schema;
        let (deleted, source) = (schema.index_of(metadata::DELETED), schema.index_of(metadata::SOURCE));
        // A trial lists `__deleted` among the table's columns, to see the deleted rows too.
        let deleted = deleted.filter(|_| self.table.columns.iter().all(|column| column.target != metadata::DELETED));
        let is_current_version = schema.index_of(metadata::IS_CURRENT).filter(|_| self.table.keeps_versions());
        let member = source.zip(self.projection.member.as_deref());
        let is_current = |&i: &usize| {
            is_latest[i]
                && deleted.is_none_or(|deleted| rows.value(deleted, i) != Value::Bool(true))
                && is_current_version.is_none_or(|is_current| rows.value(is_current, i) == Value::Bool(true))
                && member.is_none_or(|(source, member)| rows.value(source, i) == Value::Text(member))
        };
        let names = self.table.columns.iter().map(|column| &*column.target).chain([metadata::TRANSACTION_ORDER]);
        let lake_indexes: Vec<_> = names.filter_map(|name| schema.index_of(name)).collect();
        let text = |lake_index: usize, i| {
            let (value, mut text) = (rows.value(lake_index, i), String::new());
            value.print(schema.columns[lake_index].kind, &mut text);
            (value != Value::Null).then_some(text)
        };
        Ok((0..rows.len())
            .filter(is_current)
            .map(|i| lake_indexes.iter().map(|&lake_index| text(lake_index, i)).collect())
            .collect())
    }
}
