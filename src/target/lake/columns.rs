//! The columns that a table in the lake must have after a change at the source. Those that others added stay. No I/O.

use super::{Schema, Stored, Traits};
use crate::{
    model::{ColumnKind, SchemaDiff, Table, metadata},
    target::plain::{Field, Fill, Layout},
};

/// What the rows that are there hold in a column.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// The values of the column at this position in the old schema.
    Column(usize),
    Null,
    /// In its text form.
    Constant(ColumnKind, String),
}

#[derive(Debug, Default)]
pub struct Evolution {
    pub schema: Schema,
    pub sources: Vec<Source>,
}

impl Evolution {
    /// From `old`, as which the table was loaded, to `new`. `others` are merged into the same table.
    pub fn new(schema: &Schema, old: Option<&Table>, new: &Table, others: &[&Table], traits: &Traits) -> Self {
        let fields = |table: &Table| Layout::new(table, traits.limits.clone()).fields;
        let (wanted, earlier) = (fields(new), old.map(fields).unwrap_or_default());
        let shared: Vec<_> = others.iter().flat_map(|other| fields(other)).map(|field| field.name).collect();
        // Members go by name. Any other table follows a column through its renames.
        let former_name = |field: &Field| match (field.fill, old) {
            (Fill::Data(position), Some(old)) if others.is_empty() => {
                SchemaDiff::between(old, new).predecessor(&new.columns[position]).map(|column| column.target.clone())
            }
            _ => Some(field.name.clone()),
        };
        let was_ours = |name: &str| earlier.iter().any(|field| field.name == name);
        let followed: Vec<_> = wanted.iter().map(former_name).collect();
        let is_reload = old.is_none_or(|old| old.generation != new.generation);

        let mut next = Self { schema: Schema { columns: Vec::new(), last_id: schema.last_id }, sources: Vec::new() };
        for (field, former) in wanted.iter().zip(&followed) {
            // On a reload a new column takes over the history of a dropped one of its name.
            let namesake = (is_reload && !followed.contains(&Some(field.name.clone()))).then_some(&field.name);
            let from = former.as_ref().or(namesake).and_then(|name| schema.position(name));
            let kind = match from.filter(|_| shared.contains(&field.name)) {
                // Where the members' kinds have nothing in common, the column holds each value's text.
                Some(from) => schema.columns[from].kind.common_kind(field.stored).unwrap_or(ColumnKind::Text),
                None => field.stored,
            };
            let id = from.map(|from| &schema.columns[from]).filter(|from| from.kind == kind).map(|from| from.id);
            let older = || if others.is_empty() { older_value(new, field) } else { Source::Null };
            next.add(id, &field.name, kind, from.map_or_else(older, Source::Column), traits);
        }
        for (position, column) in schema.columns.iter().enumerate() {
            let is_taken = next.schema.columns.iter().any(|own| own.name.to_lowercase() == column.name.to_lowercase());
            if !is_taken && (shared.contains(&column.name) || !was_ours(&column.name)) {
                next.add(Some(column.id), &column.name, column.kind, Source::Column(position), traits);
            }
        }
        if !traits.mirrors && new.is_append_only() && next.schema.position(metadata::UNCHANGED).is_none() {
            next.add(None, metadata::UNCHANGED, ColumnKind::Text, Source::Null, traits);
        }
        if !others.is_empty() {
            let mut both: Vec<_> = next.schema.columns.into_iter().zip(next.sources).collect();
            both.sort_by_key(|(column, _)| schema.position(&column.name).unwrap_or(usize::MAX));
            (next.schema.columns, next.sources) = both.into_iter().unzip();
        }
        next
    }

    pub fn by_name(from: &Schema, to: &Schema) -> Self {
        let source = |column: &Stored| from.position(&column.name).map_or(Source::Null, Source::Column);
        Self { schema: to.clone(), sources: to.columns.iter().map(source).collect() }
    }

    fn add(&mut self, id: Option<i32>, name: &str, kind: ColumnKind, source: Source, traits: &Traits) {
        self.schema.last_id += i32::from(traits.by_id && id.is_none());
        self.schema.columns.push(Stored { id: id.unwrap_or(self.schema.last_id), name: name.into(), kind });
        self.sources.push(source);
    }

    /// Whether files of the old schema read rightly in the new. Unless it `forgets` the ids of dropped columns, a
    /// table never uses them again.
    pub fn keeps_files(&self, old: &Schema, forgets: bool) -> bool {
        let same = |old: &Stored, new: &Stored| if new.id > 0 { old.id == new.id } else { old.name == new.name };
        let reads_rightly = |(column, source): (&Stored, &Source)| match source {
            Source::Column(from) => same(&old.columns[*from], column) && old.columns[*from].kind == column.kind,
            Source::Null => !old.columns.iter().any(|old| same(old, column)),
            Source::Constant(..) => false,
        };
        let drops = (0..old.columns.len()).any(|position| !self.sources.contains(&Source::Column(position)));
        self.schema.columns.iter().zip(&self.sources).all(reads_rightly) && !(drops && forgets)
    }
}

fn older_value(table: &Table, field: &Field) -> Source {
    match field.fill {
        Fill::Data(position) => table.columns[position]
            .value_in_older_rows
            .clone()
            .map_or(Source::Null, |text| Source::Constant(field.sent, text)),
        Fill::Deleted => Source::Constant(ColumnKind::Bool, "f".into()),
        _ => Source::Null,
    }
}
