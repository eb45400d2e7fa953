//! Plans the DDL that gives an existing table the columns it should have. Columns that users added are kept. No I/O.

use super::{
    ColumnDef, Session,
    commit_log::CommitStep,
    dialect::{Alteration, Dialect, list},
    diverged, nested,
    table_schema::TableSchema,
};
use crate::{
    model::{Column, Error, Reason, Result, SchemaDiff, TableName},
    target::reload_plan::{ClearedColumns, ExistingRows},
};

/// Returns the columns of `old` whose values must not reach `new`.
///
/// DDL is not rolled back, so a reload that failed may have left the table with other columns than its checkpoint has.
/// That is why this starts from the columns that the table was last given, and not from the plan's earlier table.
pub fn cleared_columns<'a>(old: &'a TableSchema, new: &'a TableSchema, existing_rows: ExistingRows) -> Vec<&'a Column> {
    let mut cleared = ClearedColumns::between(&old.table, &new.table);
    let diff = SchemaDiff::between(&old.table, &new.table);
    let is_text_key = |column: &Column| {
        let index = diff.successor(column).and_then(|later| new.table.column_index(later.id));
        index.is_some_and(|index| new.columns[index].kind.is_text() && new.dml().key.contains(&index))
    };
    // Rows that are discarded need no clearing, and a key cannot be NULL.
    cleared.unhashed.retain(|column| existing_rows == ExistingRows::Kept && !is_text_key(column));
    cleared.all()
}

/// Where a column's values come from.
enum ValueSource {
    /// An existing column, which needs a cast if its type differs.
    Column { from: ColumnDef, cast: bool },
    /// The column is new. Existing rows get this literal, or NULL.
    Value(Option<String>),
}

pub struct AlterPlan<'a> {
    session: &'a Session,
    new: &'a TableSchema,
    /// One for each column of `new`.
    sources: Vec<ValueSource>,
    dropped: Vec<String>,
    user_columns: Vec<String>,
    existing_rows: ExistingRows,
    touches_key: bool,
    recalculates: bool,
    changes_layout: bool,
    renames_layout_column: bool,
}

impl<'a> AlterPlan<'a> {
    /// `actual` is what the warehouse reports. `old` is `None` for a table that this River did not create.
    pub fn new(
        session: &'a Session,
        actual: &[ColumnDef],
        old: Option<&TableSchema>,
        new: &'a TableSchema,
        existing_rows: ExistingRows,
    ) -> Result<Self> {
        let dialect = &*session.dialect;
        let key = new.dml().key;
        let find = |name: &str| actual.iter().find(|column| session.same_name(&column.name, name));
        let cleared = old.map(|old| cleared_columns(old, new, existing_rows)).unwrap_or_default();
        let mut sources = Vec::new();
        for (index, column) in new.columns.iter().enumerate() {
            let field = new.layout.fields.get(index);
            let sql_type = dialect.column_type(column.kind, key.contains(&index));
            let found = match old {
                Some(old) => {
                    let calculated = || {
                        (old.layout.fields.len()..old.columns.len())
                            .find(|&old_index| old.columns[old_index] == *column)
                    };
                    let is_kept = |old_index: &usize| {
                        old.table.columns.get(*old_index).is_none_or(|previous| !cleared.contains(&previous))
                    };
                    let old_index =
                        if field.is_some() { new.index_in(old, index).filter(is_kept) } else { calculated() };
                    match old_index.map(|old_index| (old_index, find(&old.columns[old_index].name))) {
                        Some((old_index, None)) if existing_rows == ExistingRows::Current => {
                            let table = &new.table.target;
                            let name = &old.columns[old_index].name;
                            return Err(diverged(format!(
                                "The column {name} is missing from the target table {table}"
                            )));
                        }
                        Some((old_index, Some(_))) => {
                            let previous =
                                dialect.column_type(old.columns[old_index].kind, old.dml().key.contains(&old_index));
                            Some((old.columns[old_index].clone(), previous != sql_type))
                        }
                        _ => None,
                    }
                }
                None => find(&column.name).map(|found| {
                    let same = dialect.type_name(found.kind) == dialect.type_name(column.kind);
                    let are_lists = found.kind.element().and(column.kind.element()).is_some();
                    let cast = !same && !are_lists && !found.kind.holds(column.kind);
                    (ColumnDef::new(&column.name, found.kind), cast)
                }),
            };
            let converts = |from: &ColumnDef| match existing_rows {
                ExistingRows::Kept => true,
                ExistingRows::Current => column.kind.holds(from.kind) || new.is_refitted_from(index, from.kind),
                ExistingRows::Discarded => column.kind.holds(from.kind),
            };
            sources.push(match found {
                Some((from, cast)) if !cast || converts(&from) => ValueSource::Column { from, cast },
                Some(_) if existing_rows == ExistingRows::Current => {
                    return Err(diverged(format!("The column {} of {} changed its type", column.name, new.table.name)));
                }
                _ => ValueSource::Value(field.map(|field| new.older_value(field)).transpose()?.flatten()),
            });
        }
        let named = |name: &str, column: &ColumnDef| session.same_name(&column.name, name);
        let is_read = |name: &str| {
            sources.iter().any(|source| matches!(source, ValueSource::Column { from, .. } if named(name, from)))
        };
        let is_ours = |name: &String| {
            old.iter().chain([&new]).flat_map(|schema| &schema.columns).any(|column| named(name, column))
        };
        let unused =
            actual.iter().map(|column| column.name.clone()).filter(|name| !is_read(name) && !dialect.is_implicit(name));
        let (dropped, user_columns) = unused.partition(is_ours);
        let same_key = old.is_some_and(|old| old.dml().key_names() == new.dml().key_names());
        let recalculates = old.is_none_or(|old| old.table.shaping.calculated != new.table.shaping.calculated);
        let mut alter = Self {
            session,
            new,
            sources,
            dropped,
            user_columns,
            existing_rows,
            touches_key: !same_key,
            recalculates,
            changes_layout: old.map_or(!new.table.layout.is_none(), |old| old.table.layout != new.table.layout),
            renames_layout_column: false,
        };
        alter.touches_key |= key.iter().any(|&index| !alter.is_unchanged(index));
        alter.recalculates |= !(0..new.columns.len()).all(|index| alter.is_unchanged(index));
        alter.recalculates &= existing_rows != ExistingRows::Discarded && !new.table.shaping.calculated.is_empty();
        // Only the catalog knows whether a table with no layout is clustered by its key: see `note_layout_columns`.
        if let Some(old) = old.filter(|old| !old.table.layout.is_none()) {
            let names = old.dml().layout.indexes().into_iter().map(|index| old.columns[index].name.clone());
            alter.note_layout_columns(&names.collect::<Vec<_>>());
        }
        Ok(alter)
    }

    /// Takes into account that the table is laid out by these of its existing columns.
    pub fn note_layout_columns(&mut self, names: &[String]) {
        for name in names {
            let kept_as = self.sources.iter().position(|source| {
                matches!(source, ValueSource::Column { from, cast: false } if self.session.same_name(&from.name, name))
            });
            let is_recalculated = |index: usize| self.recalculates && index >= self.new.layout.fields.len();
            match kept_as {
                None if self.user_columns.iter().any(|column| self.session.same_name(column, name)) => {}
                Some(index) if !is_recalculated(index) => self.renames_layout_column |= !self.is_unchanged(index),
                _ => self.changes_layout = true,
            }
        }
    }

    pub fn only_adds(&self) -> bool {
        let adds = |index: usize| self.is_unchanged(index) || matches!(self.sources[index], ValueSource::Value(_));
        self.dropped.is_empty() && (0..self.sources.len()).all(adds)
    }

    pub fn is_needed(&self) -> bool {
        self.touches_key
            || self.changes_layout
            || self.recalculates
            || !self.dropped.is_empty()
            || !(0..self.sources.len()).all(|index| self.is_unchanged(index))
    }

    /// Whether [`AlterPlan::steps`] can be used. If not, the table must be rebuilt from [`AlterPlan::rows`].
    pub fn is_in_place(&self) -> Result<bool> {
        let Self { touches_key, changes_layout, renames_layout_column, .. } = *self;
        let alteration = Alteration { only_adds: self.only_adds(), touches_key, changes_layout, renames_layout_column };
        let in_place = self.session.dialect.can_alter_in_place(alteration);
        if in_place || self.user_columns.is_empty() {
            return Ok(in_place);
        }
        Err(would_lose_columns(&self.new.table.target, &self.user_columns))
    }

    /// A query for the table's rows, converted to the new columns.
    pub fn rows(&self) -> String {
        let new = self.new;
        let dialect = &self.session.dialect;
        let value = |index: usize| match (&self.sources[index], new.columns[index].kind) {
            (ValueSource::Column { from, cast: false }, _) => format!("q.{}", dialect.ident(&from.name)),
            (ValueSource::Column { from, .. }, kind) => {
                nested::convert(&**dialect, &format!("q.{}", dialect.ident(&from.name)), from.kind, kind)
            }
            (ValueSource::Value(value), kind) => value.clone().unwrap_or_else(|| dialect.literal(kind, None)),
        };
        let changes =
            new.select(value, &new.int_literal(0), &new.int_literal(0), &format!("FROM {} q", new.dml().name()));
        new.with_calculated(&changes)
    }

    /// A query that fails if a value cannot be converted or calculated. It runs first, since a pending step must not
    /// fail.
    pub fn validation_query(&self) -> Option<String> {
        let is_computed = |&index: &usize| {
            matches!(self.sources[index], ValueSource::Column { cast: true, .. })
                || self.recalculates && index >= self.new.layout.fields.len()
        };
        let counts =
            list((0..self.sources.len()).filter(is_computed).map(|index| format!("count(q.c{index}) AS n{index}")));
        (!counts.is_empty()).then(|| format!("SELECT {counts} FROM ({}) q", self.rows()))
    }

    pub fn steps(&self) -> Vec<CommitStep> {
        let dialect = &*self.session.dialect;
        let table = self.new.dml();
        let add =
            |column: &ColumnDef, index: usize| add_column(dialect, table.name, column, table.key.contains(&index));
        let drop = |name: &str| CommitStep::single(dialect.drop_column(table.name, name), Some((name, false)));
        let rename = |from: &ColumnDef, to: &str| {
            CommitStep::single(dialect.rename_column(table.name, from, to), Some((to, true)))
        };
        let update = |assignments: Vec<String>| {
            (!assignments.is_empty())
                .then(|| CommitStep::single(dialect.update_all(table.name, &list(assignments)), None))
        };
        let (before, after) = if self.touches_key { dialect.reindex(&table) } else { (None, None) };
        let (free_layout, set_layout) =
            if self.changes_layout { dialect.recluster(&table) } else { (None, Vec::new()) };

        let mut steps: Vec<_> =
            before.into_iter().chain(free_layout).map(|sql| CommitStep::single(sql, None)).collect();
        steps.extend(self.dropped.iter().map(|name| drop(name)));
        let (mut later, mut values) = (Vec::new(), Vec::new());
        for (index, column) in table.columns.iter().enumerate().filter(|(index, _)| !self.is_unchanged(*index)) {
            let temp_column = ColumnDef::new(format!("tailrace_{index}"), column.kind);
            let is_taken = |source: &ValueSource| match source {
                ValueSource::Column { from, .. } => self.session.same_name(&from.name, &column.name),
                ValueSource::Value(_) => false,
            };
            match &self.sources[index] {
                ValueSource::Column { from, cast: true } => {
                    let cast = nested::convert(dialect, &dialect.ident(&from.name), from.kind, column.kind);
                    steps.extend(add(&temp_column, index));
                    steps.extend(update(vec![format!("{} = {cast}", dialect.ident(&temp_column.name))]));
                    steps.push(drop(&from.name));
                    later.push(rename(&temp_column, &column.name));
                }
                // Columns may swap names, so go through a temporary name.
                ValueSource::Column { from, .. } if self.sources.iter().any(is_taken) => {
                    steps.push(rename(from, &temp_column.name));
                    later.push(rename(&temp_column, &column.name));
                }
                ValueSource::Column { from, .. } => steps.push(rename(from, &column.name)),
                ValueSource::Value(value) => {
                    later.extend(add(column, index));
                    let value = value.as_ref().filter(|_| self.existing_rows != ExistingRows::Discarded);
                    values.extend(value.map(|value| format!("{} = {value}", table.column(index))));
                }
            }
        }
        steps.extend(later);
        steps.extend(update(values));
        let calculated = (self.new.layout.fields.len()..table.columns.len()).filter(|_| self.recalculates);
        steps.extend(update(
            calculated.map(|index| format!("{} = {}", table.column(index), self.new.expression(index))).collect(),
        ));
        steps.extend(after.into_iter().chain(set_layout).map(|sql| CommitStep::single(sql, None)));
        steps
    }

    fn is_unchanged(&self, index: usize) -> bool {
        let name = &self.new.columns[index].name;
        matches!(&self.sources[index], ValueSource::Column { from, cast: false } if from.name == *name)
    }
}

pub fn add_column(dialect: &dyn Dialect, table: &TableName, column: &ColumnDef, is_key: bool) -> Vec<CommitStep> {
    let prepare = dialect.prepare_for_column(table, column.kind).map(|sql| CommitStep::single(sql, None));
    let add = CommitStep::single(dialect.add_column(table, column, is_key), Some((&column.name, true)));
    prepare.into_iter().chain([add]).collect()
}

pub fn would_lose_columns(table: &TableName, user_columns: &[String]) -> Error {
    let cause =
        format!("The target table {table} must be rebuilt, which would lose the columns {}", user_columns.join(", "));
    Error::new(Reason::TargetConflict, cause, "Drop those columns, or drop the table.")
}
