//! A target's rows and the source's as text that is equal where the values are.

use futures::stream::BoxStream;

use super::{
    plain::{Fill, Layout, Row},
    warehouse::{Cells, cell, print},
};
use crate::model::{ChangeSet, Result, Rows};

pub struct ReadBack {
    pub layout: Layout,
    /// The rows that stand for the source's present ones, in any order. Each has the table's own columns, in
    /// PostgreSQL's text form for their stored kinds, and then `__transaction_order`.
    pub pages: BoxStream<'static, Result<Vec<Cells>>>,
}

impl Layout {
    /// Rows of the source, as [`ReadBack::pages`] should have them.
    pub fn texts(&self, rows: Rows) -> Result<Vec<Cells>> {
        let delta = ChangeSet::of_snapshot(rows);
        let rows: Vec<_> = delta.writes.iter().map(Row::from).collect();
        let mut texts = vec![Cells::new(); rows.len()];
        for field in self.fields.iter().filter(|field| matches!(field.fill, Fill::Data(_))) {
            let array = self.column(field, &delta, &rows, 0)?;
            texts.iter_mut().enumerate().for_each(|(row, cells)| cells.push(print(field.stored, cell(&array, row))));
        }
        Ok(texts)
    }
}
