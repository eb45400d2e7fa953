//! The rows of a table that stand for the source's present ones, for `verify`.

use std::sync::{
    Arc,
    atomic::{AtomicI64, Ordering},
};

use futures::{StreamExt, stream};

use super::{
    Chunk, DataFile, Draft, Reader, fitted::Fitted, index::keys_of, locate::Spot, records::index_folder, view,
};
use crate::{
    model::{Op, Result, Rows, Table, Value, metadata},
    target::{ReadBack, TableRole, warehouse::Cells},
};

struct Present {
    draft: Draft,
    table: Arc<Table>,
    fitted: Fitted,
    files: Vec<Arc<DataFile>>,
    reading: Option<(Arc<DataFile>, Reader)>,
    /// In a log, the order of its last truncate.
    truncated: i64,
}

pub async fn read_back(mut draft: Draft, table: &Arc<Table>) -> Result<ReadBack> {
    let fitted = Fitted::new(&draft, table, 0)?;
    let (layout, files) = (fitted.layout.clone(), draft.all_files().await?);
    let mut present = Present { draft, table: table.clone(), fitted, files, reading: None, truncated: i64::MIN };
    if table.is_append_only() {
        present.find_truncate().await?;
    }
    let next = |mut present: Present| async move { Ok(present.page().await?.map(|page| (page, present))) };
    Ok(ReadBack { layout, pages: stream::try_unfold(present, next).boxed() })
}

impl Present {
    async fn find_truncate(&mut self) -> Result<()> {
        let names = [metadata::OP, metadata::TRANSACTION_ORDER, metadata::SOURCE];
        let (columns, last) = (self.fitted.named(&names), AtomicI64::new(i64::MIN));
        let note = |rows: &Rows, at| {
            if rows.value(0, at) == Value::Text(Op::Truncate.as_str())
                && self.fitted.member.as_deref().is_none_or(|member| rows.value(2, at) == Value::Text(member))
                && let Value::Int64(order) = rows.value(1, at)
            {
                last.fetch_max(order, Ordering::Relaxed);
            }
            false
        };
        self.draft.select(&columns, note).await?;
        self.truncated = last.into_inner();
        Ok(())
    }

    async fn page(&mut self) -> Result<Option<Vec<Cells>>> {
        loop {
            if let Some((file, reader)) = &mut self.reading
                && let Some(chunk) = reader.next().await?
            {
                let file = file.clone();
                return self.texts(&file, chunk).await.map(Some);
            }
            let Some(file) = self.files.pop() else { return Ok(None) };
            let live = self.draft.live(file.clone()).await?;
            self.reading = Some((file, self.draft.read(&live, &self.fitted.columns).await?));
        }
    }

    async fn texts(&mut self, file: &DataFile, chunk: Chunk) -> Result<Vec<Cells>> {
        let stands = match self.table.is_append_only() {
            true => self.last_in_log(file, &chunk).await?,
            false => vec![true; chunk.rows.len()],
        };
        let (rows, schema) = (view(&chunk.arrays)?, &self.draft.schema);
        let (deleted, source) = (schema.position(metadata::DELETED), schema.position(metadata::SOURCE));
        let member = source.zip(self.fitted.member.as_deref());
        let is_present = |&at: &usize| {
            stands[at]
                && deleted.is_none_or(|deleted| rows.value(deleted, at) != Value::Bool(true))
                && member.is_none_or(|(source, member)| rows.value(source, at) == Value::Text(member))
        };
        let names = self.table.columns.iter().map(|column| &*column.target).chain([metadata::TRANSACTION_ORDER]);
        let places: Vec<_> = names.filter_map(|name| schema.position(name)).collect();
        let text = |place: usize, at| {
            let (value, mut text) = (rows.value(place, at), String::new());
            value.print(schema.columns[place].kind, &mut text);
            (value != Value::Null).then_some(text)
        };
        Ok((0..rows.len()).filter(is_present).map(|at| places.iter().map(|&place| text(place, at)).collect()).collect())
    }

    /// For each row, whether nothing later has replaced or deleted it.
    async fn last_in_log(&mut self, file: &DataFile, chunk: &Chunk) -> Result<Vec<bool>> {
        let key = self.fitted.key();
        let places = key.iter().filter_map(|column| self.draft.schema.position(&column.name));
        let keys = keys_of(&key, &places.map(|place| chunk.arrays[place].clone()).collect::<Vec<_>>())?;
        let mut found = self.draft.locate(&index_folder(&self.table, TableRole::Live), &key, &keys).await?;
        for spots in found.values_mut() {
            spots.retain(|spot| spot.rank >> 1 > self.truncated);
            spots.sort_by(|a, b| (b.rank, &b.file.key, b.row).cmp(&(a.rank, &a.file.key, a.row)));
            if self.table.key.is_empty() {
                let deletes = spots.extract_if(.., |spot| spot.rank & 1 == 0).count();
                spots.truncate(spots.len().saturating_sub(deletes));
            } else {
                spots.truncate(1);
            }
        }
        let stands = |(key, row): (&u128, &u32)| {
            let is_this = |spot: &Spot| spot.row == *row && spot.file.key == file.key;
            found.get(key).is_some_and(|spots| spots.iter().any(is_this))
        };
        Ok(keys.iter().zip(&chunk.rows).map(stands).collect())
    }
}
