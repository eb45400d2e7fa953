//! Changes a table's columns and its layout. Its files are rewritten only if they would not fit the new schema.

use arrow_array::ArrayRef;

use super::{
    Chunk, PendingVersion, Schema,
    arrays::nulls,
    merge::TableLoader,
    pending::FileRows,
    reader::convert,
    schema_evolution::{ColumnSource, SchemaEvolution},
};
use crate::{
    model::{Column, Error, Result, SchemaDiff, Table, Value},
    target::layout::{FieldSource, Layout, TargetField},
};

impl PendingVersion {
    pub async fn evolve(&mut self, evolution: &SchemaEvolution) -> Result<()> {
        let files = self.all_files().await?;
        let old = std::mem::replace(&mut self.schema, evolution.schema.clone());
        if !evolution.keeps_files(&old, !self.capabilities.has_field_ids || self.log.is_none()) {
            for file in files {
                let live = self.live_rows(file).await?;
                self.copy_as(&live, &old, evolution).await?;
                self.delete(live).await?;
            }
        }
        Ok(())
    }

    async fn copy_as(&mut self, file_rows: &FileRows, old: &Schema, evolution: &SchemaEvolution) -> Result<()> {
        let converter = self.converter();
        self.copy(file_rows, &old.columns, |chunk| evolved(&converter, evolution, &chunk)).await
    }
}

impl TableLoader<'_> {
    /// Changes the columns to those of `new`. `other_members` are merged into the same table.
    pub async fn alter_columns(&mut self, new: &Table, other_members: &[&Table]) -> Result<()> {
        let old = self.table;
        let schema = self.pending.schema.clone();
        let capabilities = self.pending.capabilities.clone();
        let mut merged = SchemaEvolution::new(&schema, Some(old), new, other_members, &capabilities)?;
        if other_members.is_empty() && new.changes_values_of(old) {
            merged.restamp(self.projection.now);
        }
        if other_members.is_empty() || keeps_names(old, new) {
            return self.pending.evolve(&merged).await;
        }
        // The other members still need the old columns, so this member's rows are rewritten into the new ones.
        let rows = self.select_all().await?;
        self.delete(rows.clone()).await?;
        self.pending.evolve(&merged).await?;
        let alone = SchemaEvolution::new(&schema, Some(old), new, &[], &capabilities)?;
        let source = |name: &str| alone.schema.index_of(name).map_or(ColumnSource::Null, |i| alone.sources[i].clone());
        let sources = merged.schema.columns.iter().map(|column| source(&column.name)).collect();
        let mut own = SchemaEvolution { sources, ..merged };
        own.restamp(self.projection.now);
        for file_rows in rows {
            self.pending.copy_as(&file_rows, &schema, &own).await?;
        }
        Ok(())
    }

    /// Sets these columns to NULL in the rows of this source table.
    pub async fn set_null(&mut self, columns: &[&Column]) -> Result<()> {
        let schema = self.pending.schema.clone();
        let mut evolution = SchemaEvolution::by_name(&schema, &schema);
        for index in columns.iter().filter_map(|column| schema.index_of(&column.target)) {
            evolution.sources[index] = ColumnSource::Null;
        }
        evolution.restamp(self.projection.now);
        for file_rows in self.select_all().await? {
            self.pending.copy_as(&file_rows, &schema, &evolution).await?;
            self.pending.delete(file_rows).await?;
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

fn evolved(converter: &Layout, evolution: &SchemaEvolution, chunk: &Chunk) -> Result<Vec<ArrayRef>> {
    let columns = evolution.schema.columns.iter().zip(&evolution.sources);
    let arrays = columns.map(|(column, source)| match source {
        ColumnSource::Column(index) => convert(converter, chunk.arrays[*index].clone(), column),
        ColumnSource::Null => Ok(nulls(column.kind, chunk.rows.len())),
        ColumnSource::Constant(sent, text) => {
            let field = TargetField {
                name: column.name.clone(),
                source_kind: *sent,
                target_kind: column.kind,
                source: FieldSource::Data(0),
            };
            let mut scratch = Vec::new();
            let value = Value::parse(*sent, text.as_bytes(), &mut scratch).map_err(Error::internal)?;
            converter.array(&field, std::iter::repeat_n(value, chunk.rows.len()))
        }
    });
    arrays.collect()
}
