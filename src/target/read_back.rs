//! Prints a target's rows and the source's rows as text, so that `verify` can compare them. Equal values print alike.

use futures::stream::BoxStream;

use super::{
    layout::{ChangeRow, FieldSource, Layout},
    warehouse::{TextRow, cell, print},
};
use crate::model::{ChangeSet, Result, Rows};

pub struct ReadBack {
    pub layout: Layout,
    /// The rows that correspond to the source's current rows, in any order. Each has the source columns, in
    /// PostgreSQL's text form for their stored kinds, followed by `__transaction_order`.
    pub pages: BoxStream<'static, Result<Vec<TextRow>>>,
}

impl Layout {
    /// Prints source rows as they should appear in [`ReadBack::pages`].
    pub fn print_rows(&self, rows: Rows) -> Result<Vec<TextRow>> {
        let changes = ChangeSet::of_snapshot(rows);
        let rows: Vec<_> = changes.writes.iter().map(ChangeRow::from).collect();
        let mut texts = vec![TextRow::new(); rows.len()];
        for field in self.fields.iter().filter(|field| matches!(field.source, FieldSource::Data(_))) {
            let array = self.column(field, &changes, &rows, 0)?;
            for (row, cells) in texts.iter_mut().enumerate() {
                cells.push(print(field.target_kind, cell(&array, row)));
            }
        }
        Ok(texts)
    }
}
