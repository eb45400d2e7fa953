//! Works out the schema that a lake table needs after a schema change in the source. Columns that other programs added
//! are kept. This module does no I/O.

use super::{Capabilities, LakeColumn, Schema, partition_name};
use crate::{
    model::{ColumnKind, DataLayout, PartitionField, Result, SchemaDiff, Table, Transform, metadata},
    target::layout::{FieldSource, Layout, TargetField},
};

/// Where the existing rows get their value for a column of the new schema.
#[derive(Clone, Debug, PartialEq)]
pub enum ColumnSource {
    /// The column at this index in the old schema.
    Column(usize),
    Null,
    /// One value for all rows, in its text form.
    Constant(ColumnKind, String),
}

#[derive(Debug, Default)]
pub struct SchemaEvolution {
    pub schema: Schema,
    /// One for each column of `schema`.
    pub sources: Vec<ColumnSource>,
}

impl SchemaEvolution {
    /// Evolves `schema` from the definition that was loaded, `old`, to `new`. `other_members` are merged into the same
    /// table. Fails if the format cannot apply the layout of `new`.
    pub fn new(
        schema: &Schema,
        old: Option<&Table>,
        new: &Table,
        other_members: &[&Table],
        capabilities: &Capabilities,
    ) -> Result<Self> {
        let fields = |table: &Table| Layout::new(table, capabilities.limits.clone()).fields;
        let wanted = fields(new);
        let earlier = old.map(fields).unwrap_or_default();
        let shared: Vec<_> = other_members.iter().flat_map(|other| fields(other)).map(|field| field.name).collect();
        // Members of a merged table match columns by name. Any other table tracks a column through its renames.
        let former_name = |field: &TargetField| match (field.source, old) {
            (FieldSource::Data(index), Some(old)) if other_members.is_empty() => {
                SchemaDiff::between(old, new).predecessor(&new.columns[index]).map(|column| column.target.clone())
            }
            _ => Some(field.name.clone()),
        };
        let was_loaded = |name: &str| earlier.iter().any(|field| field.name == name);
        let former_names: Vec<_> = wanted.iter().map(former_name).collect();
        let is_reload = old.is_none_or(|old| old.generation != new.generation);

        let mut next = Self::default();
        next.schema.last_id = schema.last_id;
        for (field, former) in wanted.iter().zip(&former_names) {
            // In a reload, a new column inherits the values of a dropped column with the same name.
            let same_name = (is_reload && !former_names.contains(&Some(field.name.clone()))).then_some(&field.name);
            let from = former.as_ref().or(same_name).and_then(|name| schema.index_of(name));
            let kind = match from.filter(|_| shared.contains(&field.name)) {
                Some(from) if is_refitted(new, field, schema.columns[from].kind) => field.target_kind,
                // If the members' kinds have no common kind, the column stores each value as text.
                Some(from) => schema.columns[from].kind.common_kind(field.target_kind).unwrap_or(ColumnKind::Text),
                None => field.target_kind,
            };
            let id = from.map(|from| &schema.columns[from]).filter(|from| from.kind == kind).map(|from| from.id);
            let older = || if other_members.is_empty() { older_value(new, field) } else { ColumnSource::Null };
            next.add(id, &field.name, kind, from.map_or_else(older, ColumnSource::Column), capabilities);
        }
        for (index, column) in schema.columns.iter().enumerate() {
            let is_taken = next.schema.columns.iter().any(|own| own.name.to_lowercase() == column.name.to_lowercase());
            if !is_taken && (shared.contains(&column.name) || !was_loaded(&column.name)) {
                next.add(Some(column.id), &column.name, column.kind, ColumnSource::Column(index), capabilities);
            }
        }
        if !capabilities.owns_files && new.is_append_only() && next.schema.index_of(metadata::UNCHANGED).is_none() {
            next.add(None, metadata::UNCHANGED, ColumnKind::Text, ColumnSource::Null, capabilities);
        }
        if !other_members.is_empty() {
            let mut both: Vec<_> = next.schema.columns.into_iter().zip(next.sources).collect();
            both.sort_by_key(|(column, _)| schema.index_of(&column.name).unwrap_or(usize::MAX));
            (next.schema.columns, next.sources) = both.into_iter().unzip();
        }
        next.number_elements(schema, capabilities);
        next.schema.layout = next.layout(schema, old, new, capabilities)?;
        Ok(next)
    }

    /// Returns the layout that `new` asks for. Partitions or a sort order that another program gave the table stay,
    /// unless the River sets its own.
    fn layout(
        &self,
        schema: &Schema,
        old: Option<&Table>,
        new: &Table,
        capabilities: &Capabilities,
    ) -> Result<DataLayout> {
        let mut layout = new.target_layout()?;
        let kind =
            |field: &PartitionField| self.schema.layout_column(&field.column).map(|i| self.schema.columns[i].kind);
        let mut names = Vec::new();
        for field in &layout.partition_by {
            field.check_kind(new, kind(field)?)?;
            let name = partition_name(&field.column, field.transform);
            match field.transform {
                _ if !capabilities.has_partition_columns => {}
                Transform::Bucket(_) => {
                    return Err(new.invalid_layout(&format!("Delta Lake cannot partition by {field}")));
                }
                Transform::Identity => {}
                _ if self.schema.index_of(&name).is_none() && !names.contains(&name) => names.push(name),
                _ => return Err(new.invalid_layout(&format!("partitionBy {field} needs the column name {name}"))),
            }
        }
        let carry = |layout: DataLayout| self.carried_over(schema, layout).unwrap_or_default();
        let existing = DataLayout {
            partition_by: carry(DataLayout { cluster_by: Vec::new(), ..schema.layout.clone() }).partition_by,
            cluster_by: carry(DataLayout { partition_by: Vec::new(), ..schema.layout.clone() }).cluster_by,
        };
        let applies = |field: &PartitionField| kind(field).is_ok_and(|kind| field.transform.accepts(kind));
        if layout.partition_by.is_empty()
            && old.is_none_or(|old| old.layout.partition_by.is_empty())
            && existing.partition_by.iter().all(applies)
        {
            layout.partition_by = existing.partition_by;
        }
        if layout.cluster_by.is_empty() && old.is_none_or(|old| old.layout.cluster_by.is_empty()) {
            layout.cluster_by = existing.cluster_by;
        }
        Ok(layout)
    }

    /// Returns a layout of the old schema with the new names of its columns, or `None` if one of them is dropped.
    fn carried_over(&self, old: &Schema, mut layout: DataLayout) -> Option<DataLayout> {
        for name in layout.partition_by.iter_mut().map(|field| &mut field.column).chain(&mut layout.cluster_by) {
            let source = ColumnSource::Column(old.index_of(name)?);
            name.clone_from(&self.schema.columns[self.sources.iter().position(|own| *own == source)?].name);
        }
        Some(layout)
    }

    pub fn by_name(from: &Schema, to: &Schema) -> Self {
        let source = |column: &LakeColumn| from.index_of(&column.name).map_or(ColumnSource::Null, ColumnSource::Column);
        Self { schema: to.clone(), sources: to.columns.iter().map(source).collect() }
    }

    fn add(
        &mut self,
        id: Option<i32>,
        name: &str,
        kind: ColumnKind,
        source: ColumnSource,
        capabilities: &Capabilities,
    ) {
        if capabilities.has_field_ids && id.is_none() {
            self.schema.last_id += 1;
        }
        self.schema.columns.push(LakeColumn::new(id.unwrap_or(self.schema.last_id), name, kind));
        self.sources.push(source);
    }

    /// Gives the elements of lists their field ids. Those follow the ids of all columns, because a catalog that creates
    /// a table numbers its fields again in that order.
    fn number_elements(&mut self, old: &Schema, capabilities: &Capabilities) {
        let Schema { columns, last_id, .. } = &mut self.schema;
        for column in columns.iter_mut().filter(|column| capabilities.has_field_ids && column.kind.is_nested()) {
            let known = old.columns.iter().find(|old| old.id == column.id).map(|old| old.element_id);
            column.element_id = known.unwrap_or_else(|| {
                *last_id += 1;
                *last_id
            });
        }
    }

    /// Returns whether files written with the old schema read correctly with the new one, and have its layout.
    ///
    /// With `may_reuse_columns`, a later column could get the id or name of a dropped one and expose its values, so
    /// dropping a column requires a rewrite.
    pub fn keeps_files(&self, old: &Schema, may_reuse_columns: bool) -> bool {
        let same =
            |old: &LakeColumn, new: &LakeColumn| if new.id > 0 { old.id == new.id } else { old.name == new.name };
        let reads_correctly = |(column, source): (&LakeColumn, &ColumnSource)| match source {
            ColumnSource::Column(from) => {
                let from = &old.columns[*from];
                same(from, column) && (from.kind, from.element_id) == (column.kind, column.element_id)
            }
            ColumnSource::Null => !old.columns.iter().any(|old| same(old, column)),
            ColumnSource::Constant(..) => false,
        };
        let drops = (0..old.columns.len()).any(|index| !self.sources.contains(&ColumnSource::Column(index)));
        self.schema.columns.iter().zip(&self.sources).all(reads_correctly)
            && !(drops && may_reuse_columns)
            && self.carried_over(old, old.layout.clone()).as_ref() == Some(&self.schema.layout)
    }
}

fn is_refitted(table: &Table, field: &TargetField, from: ColumnKind) -> bool {
    matches!(field.source, FieldSource::Data(index) if table.columns[index].is_refitted_from(from))
}

fn older_value(table: &Table, field: &TargetField) -> ColumnSource {
    match field.source {
        FieldSource::Data(index) => table.columns[index]
            .value_in_older_rows
            .as_ref()
            .map(|text| table.columns[index].plain_number(text))
            .map_or(ColumnSource::Null, |text| ColumnSource::Constant(field.source_kind, text.into())),
        metadata => metadata
            .metadata_in_older_rows()
            .map_or(ColumnSource::Null, |text| ColumnSource::Constant(field.source_kind, text.into())),
    }
}

#[cfg(test)]
mod tests {
    use parquet::basic::Compression;

    use super::*;
    use crate::target::layout::Limits;

    /// Returns a table's schema, and its evolution when `alter` changes the table.
    fn evolve(has_field_ids: bool, alter: impl Fn(&mut Table)) -> (Schema, SchemaEvolution) {
        let capabilities = Capabilities {
            limits: Limits::PARQUET,
            types: &[],
            has_field_ids,
            supports_row_deletes: true,
            owns_files: true,
            has_partition_columns: !has_field_ids,
            compression: Compression::UNCOMPRESSED,
            extension: "parquet",
        };
        let old = Table::sample(&[ColumnKind::Int32, ColumnKind::Text], 1);
        let schema = SchemaEvolution::new(&Schema::default(), None, &old, &[], &capabilities).unwrap().schema;
        let mut new = old.clone();
        alter(&mut new);
        let evolution = SchemaEvolution::new(&schema, Some(&old), &new, &[], &capabilities).unwrap();
        (schema, evolution)
    }

    #[test]
    fn a_rename_keeps_the_files_only_with_field_ids() {
        for has_field_ids in [true, false] {
            let (old, evolution) = evolve(has_field_ids, |table| table.columns[1].target = "renamed".into());
            assert_eq!(evolution.sources[1], ColumnSource::Column(1));
            assert_eq!(evolution.keeps_files(&old, !has_field_ids), has_field_ids);
        }
    }

    #[test]
    fn a_new_type_gets_a_new_field_id_and_rewrites_the_files() {
        let (old, evolution) = evolve(true, |table| table.columns[0].kind = ColumnKind::Int64);
        assert_eq!(evolution.schema.columns[0].id, old.last_id + 1);
        assert!(!evolution.keeps_files(&old, false));
    }

    #[test]
    fn a_new_layout_rewrites_the_files() {
        let (old, evolution) = evolve(true, |table| table.layout.cluster_by = vec!["c2".into()]);
        assert!(!evolution.keeps_files(&old, false));
        assert!(SchemaEvolution::by_name(&evolution.schema, &evolution.schema).keeps_files(&evolution.schema, true));
    }

    #[test]
    fn a_drop_rewrites_the_files_only_if_the_column_could_be_reused() {
        let (old, evolution) = evolve(true, |table| table.columns.truncate(1));
        assert!(evolution.keeps_files(&old, false));
        assert!(!evolution.keeps_files(&old, true));
    }
}
