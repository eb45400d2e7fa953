//! Rows from Arrow to the server, in binary.
//!
//! New rows go by COPY. Rows to be joined with the table go as one array for each column, which spares a staging table
//! and the catalog rows, locks and vacuuming that thousands of those would cost.

use std::pin::pin;

use bytes::Bytes;
use futures::{SinkExt, TryStreamExt, stream::FuturesOrdered};

use super::{
    Loading, calculated,
    fields::{Field, Fill, Row, list},
    merge::Load,
};
use crate::{
    model::{ColumnKind, Error, Result, Value, Write},
    postgres::binary::{self, ArrayParameter, COPY_HEADER, COPY_TRAILER},
};

const CELLS_A_PIECE: usize = 15_000;
/// Each statement is parsed and planned, which takes longer the more columns it has.
const FEWEST_ROWS_A_PIECE: usize = 500;
const PIECES_AHEAD: usize = 4;
const COPY_CHUNK: usize = 256 << 10;
/// Rows may share one large value, so a delta can be far larger on the wire than in memory.
const RUN_BYTES: usize = 8 << 20;

/// Rows as a subquery. The column for field number `n` is `cn`.
#[derive(Default)]
pub struct Sent {
    columns: Vec<String>,
    pub arrays: Vec<ArrayParameter>,
    /// Over those columns, and after them.
    calculated: Vec<String>,
}

impl Sent {
    pub fn add<'a>(
        &mut self,
        alias: String,
        kind: ColumnKind,
        cast: Option<&str>,
        values: impl ExactSizeIterator<Item = Value<'a>>,
    ) -> Result<()> {
        self.arrays.push(ArrayParameter::new(kind, values).map_err(Error::internal)?);
        let cast = cast.map(|sql_type| format!("::{sql_type}")).unwrap_or_default();
        self.columns.push(format!("unnest(${}){cast} AS {alias}", self.arrays.len()));
        Ok(())
    }

    pub fn select(&self) -> String {
        let sent = format!("SELECT {}", self.columns.join(", "));
        if self.calculated.is_empty() {
            sent
        } else {
            format!("SELECT *, {} FROM ({sent}) s", self.calculated.join(", "))
        }
    }
}

pub fn row(write: &Write) -> Row<'_> {
    Row { op: write.op, stamp: write.metadata_row, image: Some(&write.image) }
}

impl Load<'_> {
    /// The fields that `wanted` picks, of these rows.
    pub fn send(&self, rows: &[Row], wanted: impl Fn(usize, &Field) -> bool) -> Result<Sent> {
        let mut sent = Sent::default();
        for (number, field) in self.sent_fields().filter(|(number, field)| wanted(*number, field)) {
            let values = rows.iter().map(|&row| field.value(self.delta, row, self.target.now));
            sent.add(format!("c{number}"), field.kind, Some(&field.sql_type), values)?;
        }
        Ok(sent)
    }

    fn sent_fields(&self) -> impl Iterator<Item = (usize, &Field)> {
        self.fields.iter().enumerate().filter(|(_, field)| field.fill != Fill::Calculated)
    }

    /// Rows that hold all their values.
    pub fn send_whole(&self, writes: &[&Write]) -> Result<Sent> {
        let values: Vec<_> = self.sent_fields().map(|(number, _)| format!("s.c{number}")).collect();
        let calculated = calculated::over(self.table, &values).into_iter().zip(values.len()..);
        let calculated = calculated.map(|(value, number)| format!("{value} AS c{number}")).collect();
        Ok(Sent { calculated, ..self.send_writes(writes)? })
    }

    /// Rows for [`Load::add_origins`] to complete.
    pub fn send_writes(&self, writes: &[&Write]) -> Result<Sent> {
        self.send(&writes.iter().map(|write| row(write)).collect::<Vec<_>>(), |_, _| true)
    }

    /// Returns how many rows the statement changed.
    pub async fn execute(&self, statement: &str, sent: &Sent) -> Result<usize> {
        Ok(self
            .target
            .session
            .execute_typed(statement, &ArrayParameter::parameters(&sent.arrays))
            .await
            .loading(self.table)? as usize)
    }

    /// One statement for each few rows, sent ahead so that the server never waits. Returns how many rows each changed.
    ///
    /// The server copies its parameters several times over, which is cheap only while they fit its processor's cache.
    pub async fn execute_in_pieces<T: Sync>(
        &self,
        rows: &[T],
        statement: impl Fn(&[T]) -> Result<(String, Sent)>,
    ) -> Result<Vec<usize>> {
        let (mut sending, mut counts) = (FuturesOrdered::new(), Vec::new());
        for piece in rows.chunks(self.rows_a_piece()) {
            let (statement, sent) = statement(piece)?;
            sending.push_back(async move { self.execute(&statement, &sent).await });
            if sending.len() > PIECES_AHEAD {
                counts.extend(sending.try_next().await?);
            }
        }
        while let Some(count) = sending.try_next().await? {
            counts.push(count);
        }
        Ok(counts)
    }

    pub fn rows_a_piece(&self) -> usize {
        (CELLS_A_PIECE / self.fields.len()).max(FEWEST_ROWS_A_PIECE)
    }

    /// The query has the columns of a [`Sent`], and is `s` in what follows this statement.
    pub fn insert_from(&self, rows: &str) -> String {
        let (names, values) = (self.inserted_names(), self.inserted_values());
        format!("INSERT INTO {} ({names}) OVERRIDING SYSTEM VALUE SELECT {values} FROM ({rows}) s", self.name)
    }

    fn inserted_fields(&self) -> impl Iterator<Item = (usize, &Field)> {
        self.fields.iter().enumerate().filter(|(_, field)| self.definition.can_insert(&field.name))
    }

    pub fn inserted_names(&self) -> String {
        list(self.inserted_fields().map(|(_, field)| field.ident()))
    }

    pub fn inserted_values(&self) -> String {
        list(self.inserted_fields().map(|(number, _)| format!("s.c{number}")))
    }

    pub async fn insert(&self, writes: &[&Write]) -> Result<()> {
        if !self.fields.iter().any(|field| field.is_cast) && !self.is_shared && writes.len() > 20 {
            return self.copy(writes).await;
        }
        for run in self.runs(writes) {
            let insert = |piece: &[&Write]| self.send_whole(piece).map(|sent| (self.insert_from(&sent.select()), sent));
            self.execute_in_pieces(run, insert).await?;
        }
        Ok(())
    }

    pub fn runs<'a, 'b>(&self, writes: &'a [&'b Write]) -> Vec<&'a [&'b Write]> {
        let size = |write: &Write| {
            let carried = write.image.unchanged_toast.iter().flat_map(|carried| &carried.cells);
            let sizes = carried.map(|(position, _)| match self.delta.cell(&write.image, *position) {
                Value::Text(text) => text.len(),
                Value::Bytes(bytes) => bytes.len(),
                _ => 0,
            });
            sizes.sum::<usize>()
        };
        let mut bytes = 0;
        let same_run = |write: &&Write, _: &&Write| {
            bytes = if bytes < RUN_BYTES { bytes + size(write) } else { 0 };
            bytes < RUN_BYTES
        };
        writes.chunk_by(same_run).collect()
    }

    async fn copy(&self, writes: &[&Write]) -> Result<()> {
        let copy = format!("COPY {} ({}) FROM STDIN (FORMAT binary)", self.name, self.inserted_names());
        let begun = self.target.session.copy_in::<_, Bytes>(&copy).await;
        // If the server refuses to begin, the client still ends the COPY, and then misreads every later answer.
        let mut sink = pin!(begun.inspect_err(|_| self.target.ask_for_new_session()).loading(self.table)?);
        let fields: Vec<_> = self.inserted_fields().map(|(_, field)| field).collect();
        let mut chunk = COPY_HEADER.to_vec();
        for write in writes {
            chunk.extend_from_slice(&(fields.len() as i16).to_be_bytes());
            for field in &fields {
                binary::encode(field.kind, field.value(self.delta, row(write), self.target.now), &mut chunk)
                    .map_err(Error::internal)?;
            }
            if chunk.len() >= COPY_CHUNK {
                let full = std::mem::replace(&mut chunk, Vec::with_capacity(COPY_CHUNK + COPY_CHUNK / 8));
                sink.send(full.into()).await.loading(self.table)?;
            }
        }
        chunk.extend_from_slice(COPY_TRAILER);
        sink.send(chunk.into()).await.loading(self.table)?;
        sink.finish().await.map(drop).loading(self.table)
    }

    /// Adds to each row which of its values the target holds (`kn`), and under which key (`on`).
    /// Returns the expression for each field, where `t` is the row that holds them.
    pub fn add_origins(&self, sent: &mut Sent, writes: &[&Write]) -> Result<Vec<String>> {
        for &position in &self.key {
            let origins =
                writes.iter().map(|write| self.delta.value(write.image.origin().unwrap_or(write.image.row), position));
            sent.add(
                format!("o{position}"),
                self.fields[position].kind,
                Some(&self.fields[position].sql_type),
                origins,
            )?;
        }
        let mut expressions = Vec::new();
        for (number, field) in self.sent_fields() {
            let is_held =
                |write: &&Write| field.fill == Fill::Data(number) && write.image.row_holding(number).is_none();
            expressions.push(if writes.iter().any(is_held) {
                sent.add(
                    format!("k{number}"),
                    ColumnKind::Bool,
                    None,
                    writes.iter().map(|write| Value::Bool(is_held(write))),
                )?;
                format!("CASE WHEN s.k{number} THEN t.{} ELSE s.c{number} END", field.ident())
            } else {
                format!("s.c{number}")
            });
        }
        expressions.extend(calculated::over(self.table, &expressions));
        Ok(expressions)
    }
}
