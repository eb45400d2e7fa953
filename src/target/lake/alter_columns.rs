//! Giving a table other columns. Its files are rewritten only if they would not read rightly.

use arrow_array::ArrayRef;

use super::{
    Chunk, Draft, Schema,
    arrays::nulls,
    columns::{Evolution, Source},
    draft::Picked,
    merge::Load,
    reader::convert,
};
use crate::{
    model::{Column, Error, Result, SchemaDiff, Table, Value},
    target::plain::{Field, Fill, Layout},
};

impl Draft {
    pub async fn evolve(&mut self, evolution: &Evolution) -> Result<()> {
        let files = self.all_files().await?;
        let old = std::mem::replace(&mut self.schema, evolution.schema.clone());
        if !evolution.keeps_files(&old, !self.traits.by_id || self.log.is_none()) {
            for file in files {
                let live = self.live(file).await?;
                self.copy_as(&live, &old, evolution).await?;
                self.delete(live).await?;
            }
        }
        Ok(())
    }

    async fn copy_as(&mut self, picked: &Picked, old: &Schema, evolution: &Evolution) -> Result<()> {
        let converter = self.converter();
        self.copy(picked, &old.columns, |chunk| evolved(&converter, evolution, &chunk)).await
    }
}

impl Load<'_> {
    /// From this load's table to `new`, beside the `others` that are merged into the same table.
    pub async fn alter_columns(&mut self, new: &Table, others: &[&Table]) -> Result<()> {
        let (old, schema, traits) = (self.table, self.draft.schema.clone(), self.draft.traits.clone());
        let together = Evolution::new(&schema, Some(old), new, others, &traits);
        if others.is_empty() || keeps_names(old, new) {
            return self.draft.evolve(&together).await;
        }
        // The columns stay for the others, so this member's rows are moved between them.
        let rows = self.select_all().await?;
        self.delete(rows.clone()).await?;
        self.draft.evolve(&together).await?;
        let alone = Evolution::new(&schema, Some(old), new, &[], &traits);
        let source = |name: &str| alone.schema.position(name).map_or(Source::Null, |at| alone.sources[at].clone());
        let sources = together.schema.columns.iter().map(|column| source(&column.name)).collect();
        let own = Evolution { sources, ..together };
        for picked in rows {
            self.draft.copy_as(&picked, &schema, &own).await?;
        }
        Ok(())
    }

    /// Empties these columns in the rows of this load's table.
    pub async fn erase(&mut self, columns: &[&Column]) -> Result<()> {
        let schema = self.draft.schema.clone();
        let mut erasure = Evolution::by_name(&schema, &schema);
        for position in columns.iter().filter_map(|column| schema.position(&column.target)) {
            erasure.sources[position] = Source::Null;
        }
        for picked in self.select_all().await? {
            self.draft.copy_as(&picked, &schema, &erasure).await?;
            self.draft.delete(picked).await?;
        }
        Ok(())
    }
}

/// Whether no column is dropped or renamed, and every added column is NULL in the existing rows.
fn keeps_names(old: &Table, new: &Table) -> bool {
    let diff = SchemaDiff::between(old, new);
    diff.dropped().next().is_none()
        && diff.renamed().next().is_none()
        && diff.added().all(|column| column.value_in_older_rows.is_none())
}

fn evolved(converter: &Layout, evolution: &Evolution, chunk: &Chunk) -> Result<Vec<ArrayRef>> {
    let columns = evolution.schema.columns.iter().zip(&evolution.sources);
    let arrays = columns.map(|(column, source)| match source {
        Source::Column(position) => convert(converter, chunk.arrays[*position].clone(), column),
        Source::Null => Ok(nulls(column.kind, chunk.rows.len())),
        Source::Constant(sent, text) => {
            let field = Field { name: column.name.clone(), sent: *sent, stored: column.kind, fill: Fill::Data(0) };
            let mut scratch = Vec::new();
            let value = Value::parse(*sent, text.as_bytes(), &mut scratch).map_err(Error::internal)?;
            converter.array(&field, std::iter::repeat_n(value, chunk.rows.len()))
        }
    });
    arrays.collect()
}
