//! Prints a target's rows and the source's rows as text, so that `verify` can compare them. Equal values print alike.

use futures::stream::BoxStream;

use super::{
    layout::{ChangeRow, FieldSource, Layout, comparable_json, lists_as_text},
    warehouse::{TextRow, cell, print},
};
use crate::model::{ChangeSet, ColumnKind, Result, Rows};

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
            let array = lists_as_text(&self.column(field, &changes, &rows, 0)?, field.target_kind.element());
            for (row, cells) in texts.iter_mut().enumerate() {
                let text = print(field.target_kind, cell(&array, row));
                let is_json = field.target_kind == ColumnKind::NativeJson;
                cells.push(if is_json { text.map(|json| comparable_json(&json)) } else { text });
            }
        }
        Ok(texts)
    }
}
