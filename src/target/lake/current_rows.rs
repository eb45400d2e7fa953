//! Reads back the rows of a table that correspond to the source's current rows, for `verify`.

use std::sync::{
    Arc,
    atomic::{AtomicI64, Ordering},
};

use futures::{StreamExt, stream};

use super::{
    Chunk, DataFile, DataFileReader, PendingVersion, as_rows, index::keys_of, locate::RowLocation,
    projection::Projection, state_store::index_folder,
};
use crate::{
    model::{Op, Result, Rows, Table, Value, metadata},
    target::{ReadBack, TableRole, warehouse::TextRow},
};

struct CurrentRows {
    pending: PendingVersion,
    table: Arc<Table>,
    projection: Projection,
    files: Vec<Arc<DataFile>>,
    reading: Option<(Arc<DataFile>, DataFileReader)>,
    /// The `__transaction_order` of the last truncate in an append-only table.
    last_truncate: i64,
}

pub async fn read_back(mut pending: PendingVersion, table: &Arc<Table>) -> Result<ReadBack> {
    let projection = Projection::new(&pending, table, 0)?;
    let layout = projection.layout.clone();
    let files = pending.all_files().await?;
    let mut current =
        CurrentRows { pending, table: table.clone(), projection, files, reading: None, last_truncate: i64::MIN };
    if table.is_append_only() {
        current.find_truncate().await?;
    }
    let next = |mut current: CurrentRows| async move { Ok(current.page().await?.map(|page| (page, current))) };
    Ok(ReadBack { layout, pages: stream::try_unfold(current, next).boxed() })
}

impl CurrentRows {
    async fn find_truncate(&mut self) -> Result<()> {
        let names = [metadata::OP, metadata::TRANSACTION_ORDER, metadata::SOURCE];
        let columns = self.projection.columns_named(&names);
        let last = AtomicI64::new(i64::MIN);
        // The predicate selects nothing. It only uses the scan to find the highest order.
        let track_truncate = |rows: &Rows, i| {
            if rows.value(0, i) == Value::Text(Op::Truncate.as_str())
                && self.projection.member.as_deref().is_none_or(|member| rows.value(2, i) == Value::Text(member))
                && let Value::Int64(order) = rows.value(1, i)
            {
                last.fetch_max(order, Ordering::Relaxed);
            }
            false
        };
        self.pending.select(&columns, track_truncate).await?;
        self.last_truncate = last.into_inner();
        Ok(())
    }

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
        let is_latest = match self.table.is_append_only() {
            true => self.latest_in_history(file, &chunk).await?,
            false => vec![true; chunk.rows.len()],
        };
        let rows = as_rows(&chunk.arrays)?;
        let schema = &self.pending.schema;
        let (deleted, source) = (schema.index_of(metadata::DELETED), schema.index_of(metadata::SOURCE));
        let member = source.zip(self.projection.member.as_deref());
        let is_current = |&i: &usize| {
            is_latest[i]
                && deleted.is_none_or(|deleted| rows.value(deleted, i) != Value::Bool(true))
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

    /// Returns, for each row of an append-only table, whether no later row has replaced or deleted it.
    async fn latest_in_history(&mut self, file: &DataFile, chunk: &Chunk) -> Result<Vec<bool>> {
        let key = self.projection.key();
        let lake_indexes = key.iter().filter_map(|column| self.pending.schema.index_of(&column.name));
        let keys = keys_of(&key, &lake_indexes.map(|lake_index| chunk.arrays[lake_index].clone()).collect::<Vec<_>>())?;
        let mut found = self.pending.locate(&index_folder(&self.table, TableRole::Live), &key, &keys).await?;
        for locations in found.values_mut() {
            locations.retain(|location| location.transaction_order() > self.last_truncate);
            locations.sort_by(|a, b| (b.rank, &b.file.key, b.row).cmp(&(a.rank, &a.file.key, a.row)));
            if self.table.key.is_empty() {
                let deletes = locations.extract_if(.., |location| location.is_marked_deleted()).count();
                locations.truncate(locations.len().saturating_sub(deletes));
            } else {
                locations.truncate(1);
            }
        }
        let is_latest = |(key, row): (&u128, &u32)| {
            let is_this = |location: &RowLocation| location.row == *row && location.file.key == file.key;
            found.get(key).is_some_and(|locations| locations.iter().any(is_this))
        };
        Ok(keys.iter().zip(&chunk.rows).map(is_latest).collect())
    }
}
