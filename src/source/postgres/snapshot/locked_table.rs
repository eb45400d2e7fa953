//! The queries that read a locked table in a snapshot.

use std::{pin::Pin, sync::Arc};

use async_trait::async_trait;
use futures::TryStreamExt;
use tokio_postgres::{CopyOutStream, RowStream};

use super::{View, data_files, has_data_files, page_ranges};
use crate::{
    model::{Column, ColumnKind, Error, Plan, Result, Rows, RowsBuilder, Table, TrackedTable},
    postgres::{
        Session, Side, SqlContext,
        binary::{ArrayParameter, COPY_HEADER, COPY_TRAILER},
        literal,
    },
    source::{
        poll::Poll,
        postgres::{
            poll::{PollTransaction, sql},
            shaping::{Shaper, binary_fields},
        },
        snapshot::{Chunk, Page, ReadCondition, RowPages, RowSet, TableReader},
    },
    zone::Extent,
};

/// A transaction in a snapshot, in which the table is locked and has the columns of `tracked`.
pub struct LockedTable {
    pub session: Session,
    /// What was locked, for a FROM clause.
    pub from: String,
    pub(super) tracked: Arc<TrackedTable>,
    pub(super) plan: Arc<Plan>,
}

pub struct ViewReader<'a> {
    pub view: &'a View,
    pub locked: LockedTable,
}

#[async_trait]
impl TableReader for ViewReader<'_> {
    fn tracked(&self) -> &Arc<TrackedTable> {
        &self.locked.tracked
    }

    async fn is_rewritten(&self, extents: Option<&[Extent]>) -> Result<bool> {
        Ok(!has_data_files(&self.locked.session, data_files(self.tracked(), extents)).await?)
    }

    async fn read(&self, table: &Arc<Table>, rows: RowSet<'_>) -> Result<Box<dyn RowPages>> {
        let (locked, shaper) = (&self.locked, self.locked.shaper(table)?);
        let what = format!("read {}", table.name);
        let rows = match rows {
            RowSet::Chunk(chunk) => Output::Copy(Box::pin(locked.copy_chunk(&shaper, chunk, &what).await?)),
            RowSet::All => Output::Query(Box::pin(locked.query(&shaper, "true", &[], &what).await?)),
            RowSet::WrittenSince(horizon) => {
                Output::Query(Box::pin(locked.query(&shaper, &sql::written_since(horizon), &[], &what).await?))
            }
            RowSet::Matching(condition) => {
                Output::Query(Box::pin(locked.query(&shaper, &condition.sql, &[], &what).await?))
            }
            RowSet::Keys(keys) => Output::Query(Box::pin(locked.query_keys(&shaper, keys, &what).await?)),
        };
        Ok(Box::new(Pages { rows, shaper, what, scratch: Vec::new(), next_rows: None }))
    }

    async fn check_condition(&self, table: &Table, text: &str) -> Result<ReadCondition> {
        self.locked.check_condition(table, text).await
    }

    async fn find_matches(
        &self,
        table: &Table,
        condition: &ReadCondition,
        rows: &[Vec<Option<String>>],
    ) -> Result<Vec<usize>> {
        self.locked.find_matches(table, condition, rows).await
    }

    fn as_poll<'a>(&'a self, table: Arc<TrackedTable>) -> Result<Box<dyn Poll + 'a>> {
        Ok(Box::new(PollTransaction::within(&self.locked.session, table, &self.locked.plan)?))
    }

    fn as_postgres(&self) -> Option<&LockedTable> {
        Some(&self.locked)
    }

    async fn close(self: Box<Self>) -> Result<()> {
        self.view.unlock(self.locked).await
    }
}

impl LockedTable {
    pub fn shaper(&self, table: &Arc<Table>) -> Result<Shaper> {
        Shaper::new(table.clone(), &self.plan)
    }

    fn select(&self, shaper: &Shaper, condition: &str) -> String {
        format!("SELECT {} FROM {} WHERE {condition} AND {}", shaper.select_list(), self.from, shaper.filter())
    }

    async fn copy_chunk(&self, shaper: &Shaper, chunk: &Chunk, what: &str) -> Result<CopyOutStream> {
        // The planner may think that scanning the whole table is cheaper than scanning a range of its pages.
        self.session.batch_execute("SET LOCAL enable_seqscan = off").await.context(Side::Source, what)?;
        let select = self.select(shaper, &page_ranges::condition(chunk, self.session.version()));
        shaper.explain(self.session.copy_out(&format!("COPY ({select}) TO STDOUT (FORMAT binary)")).await, what)
    }

    async fn query(
        &self,
        shaper: &Shaper,
        condition: &str,
        arrays: &[ArrayParameter],
        what: &str,
    ) -> Result<RowStream> {
        let rows =
            self.session.query_typed_raw(&self.select(shaper, condition), ArrayParameter::parameters(arrays)).await;
        shaper.explain(rows, what)
    }

    async fn query_keys(&self, shaper: &Shaper, keys: &Rows, what: &str) -> Result<RowStream> {
        let (mut arrays, mut names, mut values) = (Vec::new(), Vec::new(), Vec::new());
        for (index, column) in self.tracked.table.key_columns().iter().enumerate() {
            let array = ArrayParameter::new(column.kind, (0..keys.len()).map(|row| keys.value(index, row)));
            arrays.push(array.map_err(Error::internal)?);
            names.push(shaper.expression(column));
            values.push(format!("unnest(${})::{}", arrays.len(), column.canonical_type));
        }
        let condition = format!("({}) IN (SELECT {})", names.join(", "), values.join(", "));
        self.query(shaper, &condition, &arrays, what).await
    }

    /// The column that has the chunk's largest value.
    pub(super) async fn largest_column(&self, chunk: &Chunk) -> Result<Option<String>> {
        let shaper = self.shaper(&self.tracked.table)?;
        let size = |column: &Column| {
            let cast = if column.kind == ColumnKind::Bytes { "" } else { "::text" };
            format!("({}, octet_length(({}){cast}))", literal(&column.name), shaper.expression(column))
        };
        let largest = format!(
            "SELECT _tailrace_name FROM {}, LATERAL (VALUES {}) sizes (_tailrace_name, _tailrace_size)
             WHERE {} AND {} ORDER BY _tailrace_size DESC NULLS LAST LIMIT 1",
            self.from,
            shaper.table.columns.iter().map(size).collect::<Vec<_>>().join(", "),
            page_ranges::condition(chunk, self.session.version()),
            shaper.filter()
        );
        shaper.explain(self.session.query_opt_scalar(&largest, &[]).await, "measure a row")
    }
}

enum Output {
    Copy(Pin<Box<CopyOutStream>>),
    Query(Pin<Box<RowStream>>),
}

struct Pages {
    rows: Output,
    shaper: Shaper,
    /// Completes "Could not ...".
    what: String,
    scratch: Vec<u8>,
    next_rows: Option<RowsBuilder>,
}

#[async_trait]
impl RowPages for Pages {
    async fn next(&mut self, bytes: usize) -> Result<Page> {
        let Self { shaper, what, scratch, .. } = self;
        let mut rows = self.next_rows.take().unwrap_or_else(|| RowsBuilder::without_metadata(&shaper.table.columns));
        loop {
            match &mut self.rows {
                Output::Copy(messages) => {
                    // The server sends one row in each message.
                    let Some(message) = shaper.explain(messages.try_next().await, what)? else { break };
                    let row = message.strip_prefix(COPY_HEADER).unwrap_or(&message);
                    if row == COPY_TRAILER {
                        continue;
                    }
                    shaper.push(&mut rows, scratch, copied_fields(row))?;
                }
                Output::Query(results) => {
                    let Some(row) = shaper.explain(results.try_next().await, what)? else { break };
                    shaper.push(&mut rows, scratch, binary_fields(&row))?;
                }
            }
            rows.end_row();
            if rows.bytes() >= bytes {
                // One large row says nothing about the next page.
                self.next_rows = (rows.bytes() < 2 * bytes).then(|| rows.sized_like());
                return Ok(Page { rows, is_last: false });
            }
        }
        Ok(Page { rows, is_last: true })
    }
}

/// The fields of a row of binary COPY. If the row is cut short, there are fewer.
fn copied_fields(row: &[u8]) -> impl Iterator<Item = Option<&[u8]>> {
    let mut rest = row.get(2..).unwrap_or_default();
    std::iter::from_fn(move || {
        let length = i32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?);
        match usize::try_from(length) {
            Ok(length) => rest.split_off(..length).map(Some),
            // A negative length stands for NULL.
            Err(_) => Some(None),
        }
    })
}
