//! Rows on their way into a staging table.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, RecordBatch, StringArray};

use super::{
    Heading, Session, Stage,
    dml::{Dml, GONE},
    form::{Form, SLICE},
    session::patiently,
};
use crate::{
    model::{ChangeSet, ColumnKind, Error, Reason, Result, RowRef, TableName},
    target::plain::{Field, Row, named},
};

pub struct Filling {
    pub stage: Stage,
    is_made: bool,
    unsent: Vec<RecordBatch>,
    /// The files of one round are loaded together.
    round: u32,
    unloaded: bool,
    pub files: u32,
}

/// What a row that lacks values carries besides.
pub struct Extra {
    /// Holds the key of the row that has them.
    pub origin: RowRef,
    /// `y` or `n` for each column that some row lacks.
    pub lacks: String,
    /// The old row must be there.
    pub needed: bool,
}

impl Filling {
    pub fn new(name: TableName) -> Self {
        let stage = Stage { name, columns: Vec::new() };
        Self { stage, is_made: false, unsent: Vec::new(), round: 0, unloaded: false, files: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.unsent.iter().map(RecordBatch::get_array_memory_size).sum()
    }

    /// `extras` are none, or one for each row.
    pub fn add(&mut self, form: &Form, delta: &ChangeSet, rows: &[Row], mark: Mark, extras: &[Extra]) -> Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let mut columns = Vec::new();
        let mut push = |name: String, kind, array: ArrayRef| columns.push((Heading::new(name, kind), array));
        let staged = |field: &Field, rows: &[Row]| {
            // The warehouse's limits are those of the stored kind.
            let (array, stored) =
                (form.layout.column(field, delta, rows, mark.now)?, form.dialect.staged(field.stored));
            let text = || form.layout.column(&Field { stored, ..field.clone() }, delta, rows, mark.now);
            Ok::<_, Error>((stored, if stored == field.stored { array } else { text()? }))
        };
        for (position, field) in form.layout.fields.iter().enumerate() {
            let (kind, array) = staged(field, rows)?;
            if array.null_count() > 0 && form.dml().key.contains(&position) {
                let cause =
                    format!("The column {} of {} is in the key, and NULL in a row", field.name, form.table.name);
                return Err(Error::new(Reason::InvalidValue, cause, "Give the table a key that is never NULL."));
            }
            push(format!("c{position}"), kind, array);
        }
        let numbers = |of: &dyn Fn(usize) -> i64| Arc::new(Int64Array::from_iter_values((0..rows.len()).map(of)));
        push(SLICE.into(), ColumnKind::Int64, numbers(&|_| mark.slice));
        push(GONE.into(), ColumnKind::Int64, numbers(&|_| mark.gone.into()));
        if !extras.is_empty() {
            let origins: Vec<_> = extras.iter().map(|extra| Row::removed(extra.origin)).collect();
            for &position in &form.key {
                let (kind, array) = staged(&form.layout.fields[position], &origins)?;
                push(format!("o{position}"), kind, array);
            }
            let lacks = StringArray::from_iter_values(extras.iter().map(|extra| &extra.lacks));
            push("tr_lacks".into(), ColumnKind::Text, Arc::new(lacks));
            push("tr_row".into(), ColumnKind::Int64, numbers(&|row| row as i64));
            push("tr_needed".into(), ColumnKind::Int64, numbers(&|row| extras[row].needed.into()));
        }
        self.push(columns)
    }

    pub fn push(&mut self, columns: Vec<(Heading, ArrayRef)>) -> Result<()> {
        self.stage.columns = columns.iter().map(|(heading, _)| heading.clone()).collect();
        self.unsent.push(named(columns.into_iter().map(|(heading, array)| (heading.name, array)))?);
        Ok(())
    }

    /// Gets the rows out of memory.
    pub async fn send(&mut self, session: &Session) -> Result<()> {
        if self.unsent.is_empty() {
            return Ok(());
        }
        let (dialect, Stage { name, columns }) = (&*session.dialect, &self.stage);
        if !self.is_made {
            let plain = || dialect.create(&Dml { dialect, name, columns, key: &[] });
            session.create(name, &dialect.create_stage(&self.stage).unwrap_or_else(plain)).await?;
            self.is_made = true;
        }
        let (file, rows) = (format!("{}{:06}.parquet", self.prefix(), self.files), std::mem::take(&mut self.unsent));
        (self.files, self.unloaded) = (self.files + 1, true);
        patiently(|| session.client.send(&self.stage, &file, rows.clone())).await
    }

    /// Makes all rows so far readable.
    pub async fn load(&mut self, session: &Session) -> Result<()> {
        self.send(session).await?;
        if std::mem::take(&mut self.unloaded) {
            let prefix = self.prefix();
            self.round += 1;
            patiently(|| session.client.load(&self.stage, &prefix)).await?;
        }
        Ok(())
    }

    fn prefix(&self) -> String {
        format!("r{:06}-", self.round)
    }
}

#[derive(Clone, Copy)]
pub struct Mark {
    pub slice: i64,
    pub gone: bool,
    /// For `__loaded_at`.
    pub now: i64,
}
