//! A table's columns in one dialect, and the queries that combine its staged changes. No I/O.
//!
//! Most methods take or return a *change query*. It has a column `c0`, `c1`, ... for each field, then [`SEQUENCE`] and
//! [`IS_DELETE`]. Subqueries always have the alias `q`.

use std::sync::Arc;

use super::{
    ColumnDef, Dialect,
    cells::{cell, print},
    commit_log::SnapshotSegment,
    dialect::list,
    dml::{Dml, IS_DELETE, all_equal, group_by_list},
    layout_columns::LayoutColumns,
    nested,
};
use crate::{
    model::{ChangeMetadata, ColumnKind, Error, MergeMethod, Op, Reason, Result, SchemaDiff, StoredType, Table, Value},
    target::layout::{FieldSource, Layout, TargetField, lists_as_text},
};

/// A column that orders changes: of two rows with one key, the higher number is later. Existing rows have 0.
pub const SEQUENCE: &str = "tr_slice";

pub struct TableSchema {
    pub dialect: Arc<dyn Dialect>,
    pub table: Arc<Table>,
    pub layout: Layout,
    /// The fields, and then the calculated columns.
    pub columns: Vec<ColumnDef>,
    /// The indexes of the source's key.
    pub key: Vec<usize>,
    /// The indexes of the columns that identify a row in the target. Empty if none do.
    unique_key: Vec<usize>,
    /// An error here fails the table before anything is written to it: see [`TableSchema::check_supported`].
    layout_columns: Result<LayoutColumns>,
}

impl TableSchema {
    pub fn new(dialect: &Arc<dyn Dialect>, table: Arc<Table>) -> Self {
        let mut layout = Layout::new(&table, dialect.capabilities().limits.clone());
        layout
            .fields
            .iter_mut()
            .for_each(|field| field.target_kind = nested::stored_kind(&**dialect, field.target_kind));
        let fields = layout.fields.iter().map(|field| (&field.name, field.target_kind));
        let calculated =
            table.shaping.calculated.iter().map(|column| (&column.target, dialect.stored_kind(column.kind)));
        let columns = fields.chain(calculated).map(|(name, kind)| ColumnDef::new(dialect.column_name(name), kind));
        let mut columns: Vec<_> = columns.collect();
        for (column, field) in columns.iter_mut().zip(&layout.fields).skip(table.columns.len()) {
            column.name = dialect.metadata_column_name(&field.name);
        }
        let key = table.key_indexes();
        let valid_from = layout.fields.iter().position(|field| field.source == FieldSource::ValidFrom);
        let unique_key =
            if table.is_append_only() { Vec::new() } else { key.iter().copied().chain(valid_from).collect() };
        let layout_columns = LayoutColumns::resolve(&**dialect, &table, &columns, &key);
        // Error messages use the source's names, as the River's rules do.
        layout.table = table.name.clone();
        layout.fields.iter_mut().zip(&table.columns).for_each(|(field, column)| field.name.clone_from(&column.name));
        Self { dialect: dialect.clone(), columns, key, unique_key, layout_columns, layout, table }
    }

    pub fn dml(&self) -> Dml<'_> {
        let layout = self.layout_columns.as_ref().unwrap_or(LayoutColumns::NONE);
        Dml { dialect: &*self.dialect, name: &self.table.target, columns: &self.columns, key: &self.unique_key, layout }
    }

    /// Fails if the warehouse does not support the table's merge method or its layout.
    pub fn check_supported(&self) -> Result<()> {
        self.merge_method()?;
        self.layout_columns.as_ref().map(drop).map_err(Error::clone)
    }

    pub fn merge_method(&self) -> Result<MergeMethod> {
        let capabilities = self.dialect.capabilities();
        // A member must not rebuild the table that it shares.
        let requested = self
            .table
            .loading
            .merge_method
            .filter(|&method| method != MergeMethod::SwitchMerge || !self.table.is_member());
        let method = requested.unwrap_or(capabilities.merge_methods[0]);
        if capabilities.merge_methods.contains(&method) {
            return Ok(method);
        }
        let supported = list(capabilities.merge_methods.iter().map(|method| format!("{method:?}")));
        let cause = format!("{} does not support mergeMethod {method:?}", capabilities.limits.name);
        Err(Error::new(Reason::InvalidSpec, cause, format!("Remove mergeMethod, or choose one of: {supported}.")))
    }

    pub fn field_index(&self, fill: FieldSource) -> Option<usize> {
        self.layout.fields.iter().position(|field| field.source == fill)
    }

    /// A literal for the field. `value` must be of the field's `sent` kind.
    pub fn literal(&self, field: &TargetField, value: Value) -> Result<String> {
        let array = lists_as_text(&self.layout.array(field, [value])?, field.target_kind.element());
        Ok(self.dialect.literal(field.target_kind, print(field.target_kind, cell(&array, 0)).as_deref()))
    }

    /// A literal for the field's value in rows that existed before it was added. `None` means NULL.
    pub fn older_value(&self, field: &TargetField) -> Result<Option<String>> {
        let mut scratch = Vec::new();
        let text = match field.source {
            FieldSource::Data(index) => {
                let column = &self.table.columns[index];
                column.value_in_older_rows.as_ref().map(|text| column.plain_number(text))
            }
            metadata => metadata.metadata_in_older_rows().map(Into::into),
        };
        let value = text.as_ref().map(|text| Value::parse(field.source_kind, text.as_bytes(), &mut scratch));
        value.map(|value| self.literal(field, value.map_err(Error::internal)?)).transpose()
    }

    /// The index that the field at `index` has in the `earlier` schema.
    pub fn index_in(&self, earlier: &Self, index: usize) -> Option<usize> {
        match self.layout.fields.get(index)?.source {
            FieldSource::Data(index) => {
                let diff = SchemaDiff::between(&earlier.table, &self.table);
                earlier.table.column_index(diff.predecessor(&self.table.columns[index])?.id)
            }
            fill => earlier.field_index(fill),
        }
    }

    /// Whether the loader has given the column at `index` another stored type, which its values of this kind convert to.
    pub fn is_refitted_from(&self, index: usize, kind: ColumnKind) -> bool {
        let column = self.table.columns.get(index);
        column.is_some_and(|column| column.is_refitted_from(kind) || column.stored == Some(StoredType::Text))
    }

    /// Builds a change query. `value` returns the expression for a field's index, and `from` is the rest of the query.
    pub fn select(&self, value: impl Fn(usize) -> String, sequence: &str, is_delete: &str, from: &str) -> String {
        let fields = list((0..self.layout.fields.len()).map(|index| format!("{} AS c{index}", value(index))));
        format!("SELECT {fields}, {sequence} AS {SEQUENCE}, {is_delete} AS {IS_DELETE} {from}")
    }

    /// A change query that passes on the columns of `q` unchanged.
    pub fn select_all(&self, from: &str) -> String {
        self.select(column_ref, &format!("q.{SEQUENCE}"), &format!("q.{IS_DELETE}"), from)
    }

    pub fn int_literal(&self, number: i64) -> String {
        self.dialect.cast(&number.to_string(), ColumnKind::Int64)
    }

    /// A change query for the rows that are in the target table.
    pub fn current_rows(&self) -> String {
        self.current_rows_where(None)
    }

    /// Like [`TableSchema::current_rows`], with a condition on [`TableSchema::stored_column`].
    pub fn current_rows_where(&self, condition: Option<String>) -> String {
        let dml = self.dml();
        let zero = self.int_literal(0);
        let column = |index| self.stored_column(index);
        let own = self.table.is_member().then(|| self.member_filter(column));
        let conditions: Vec<_> = own.into_iter().chain(condition).collect();
        let filter = if conditions.is_empty() { String::new() } else { format!(" WHERE {}", conditions.join(" AND ")) };
        self.select(column, &zero, &zero, &format!("FROM {} q{filter}", dml.name()))
    }

    /// A column of the target table, whose alias is `q`.
    pub fn stored_column(&self, index: usize) -> String {
        format!("q.{}", self.dml().column(index))
    }

    /// A condition that excludes the rows of other members of a `mergeInto`. `column` returns an index's expression.
    pub fn member_filter(&self, column: impl Fn(usize) -> String) -> String {
        let same = |member: String| {
            let source = column(self.table.columns.len() - 1);
            all_equal(
                &*self.dialect,
                [(source, self.dialect.literal(ColumnKind::Text, Some(&member)), ColumnKind::Text)].into_iter(),
            )
        };
        self.table.member_name().map_or("1 = 1".into(), same)
    }

    /// Converts a staging table's column to the stored kind of the field at `index`.
    pub fn parse_staged(&self, column: &str, index: usize) -> String {
        let kind = self.columns[index].kind;
        if nested::staged_kind(&*self.dialect, kind) == kind { column.into() } else { self.dialect.parse(column, kind) }
    }

    /// A change query for the rows of a staging table.
    pub fn staged_rows(&self, staging_table: &str) -> String {
        let value = |index| self.parse_staged(&column_ref(index), index);
        self.select(value, &format!("q.{SEQUENCE}"), &format!("q.{IS_DELETE}"), &format!("FROM {staging_table} q"))
    }

    /// A change query for a snapshot segment, in the current columns. `None` if a value cannot be converted safely.
    pub fn segment_rows(&self, segment: &SnapshotSegment) -> Result<Option<String>> {
        let earlier = Self::new(&self.dialect, segment.table.clone());
        let mut values = Vec::new();
        for (index, field) in self.layout.fields.iter().enumerate() {
            let source = self
                .index_in(&earlier, index)
                .map(|from| (earlier.parse_staged(&column_ref(from), from), earlier.columns[from].kind));
            values.push(match source {
                Some((value, kind)) if kind == field.target_kind => value,
                Some((value, kind)) if field.target_kind.holds(kind) || self.is_refitted_from(index, kind) => {
                    nested::convert(&*self.dialect, &value, kind, field.target_kind)
                }
                Some(_) => return Ok(None),
                None => self.older_value(field)?.unwrap_or_else(|| self.dialect.literal(field.target_kind, None)),
            });
        }
        let from =
            format!("FROM {} q WHERE q.{SEQUENCE} <= {}", self.dialect.table(&segment.name), segment.last_sequence);
        Ok(Some(self.select(|index| values[index].clone(), &format!("q.{SEQUENCE}"), &format!("q.{IS_DELETE}"), &from)))
    }

    /// A literal for each field of a row that `op` produces. Data columns are NULL, except `__source`.
    pub fn metadata_literals(&self, op: Op, metadata: ChangeMetadata, loaded_at: i64) -> Result<Vec<String>> {
        let member = self.table.member_name();
        let last = FieldSource::Data(self.table.columns.len().saturating_sub(1));
        let value = |field: &TargetField| {
            member
                .as_deref()
                .filter(|_| field.source == last)
                .map_or(field.source.metadata_value(op, metadata, loaded_at), Value::Text)
        };
        self.layout.fields.iter().map(|field| self.literal(field, value(field))).collect()
    }

    /// A condition that a row of `q` is, or is not, marked as deleted.
    pub fn is_deleted(&self, deleted: bool) -> String {
        let value = self.dialect.literal(ColumnKind::Bool, Some(if deleted { "t" } else { "f" }));
        self.field_index(FieldSource::Deleted)
            .map_or(format!("1 = {}", u8::from(!deleted)), |index| format!("q.c{index} = {value}"))
    }

    pub fn filter(&self, changes: &str, condition: &str) -> String {
        self.select_all(&format!("FROM ({changes}) q WHERE {condition}"))
    }

    /// Keeps only the last change of each key. In an `Scd2` table, that is the last change of each version.
    pub fn latest_per_key(&self, changes: &str) -> String {
        let key = if self.table.keeps_versions() { &self.unique_key } else { &self.key };
        self.first_per_key(changes, key, &self.newest_first())
    }

    /// Keeps only the last change of each of the source's keys.
    pub fn latest_per_source_key(&self, changes: &str) -> String {
        self.first_per_key(changes, &self.key, &self.newest_first())
    }

    /// Of the rows that are equal in the columns `key`, keeps the one that `order` sorts first.
    pub fn first_per_key(&self, changes: &str, key: &[usize], order: &str) -> String {
        let window = format!("PARTITION BY {} ORDER BY {order}", self.group_by_list(key.iter().copied()));
        self.filter(&format!("SELECT q.*, ROW_NUMBER() OVER ({window}) AS tr_rank FROM ({changes}) q"), "q.tr_rank = 1")
    }

    /// Applies the deletes of a keyless table. Each delete cancels the oldest identical row.
    pub fn apply_keyless_deletes(&self, changes: &str) -> String {
        let row = self.whole_row();
        let order = self.field_index(FieldSource::Order).unwrap_or_default();
        let counted = format!(
            "SELECT q.*, SUM(q.{IS_DELETE}) OVER (PARTITION BY {row}) AS tr_cancelled, \
             ROW_NUMBER() OVER (PARTITION BY {row}, q.{IS_DELETE} ORDER BY q.c{order}) AS tr_rank FROM ({changes}) q"
        );
        self.filter(&counted, &format!("q.{IS_DELETE} = 0 AND q.tr_rank > q.tr_cancelled"))
    }

    /// A query that counts the distinct rows of a keyless table that are deleted more often than they were inserted.
    pub fn count_unmatched_deletes(&self, changes: &str) -> String {
        let short = format!(
            "SELECT 1 AS n FROM ({changes}) q GROUP BY {} HAVING SUM(1 - 2 * q.{IS_DELETE}) < 0",
            self.whole_row()
        );
        format!("SELECT count(*) FROM ({short}) q")
    }

    /// Fills in the missing values of partial rows (see [`super::staging_writer::PartialRow`]) from the latest row with
    /// their old key. `missing_columns` has the indexes of the columns that may be missing. A row whose old row is not
    /// found is left out.
    pub fn fill_from_old_rows(&self, staging_table: &str, history: &str, missing_columns: &[usize]) -> String {
        let pair = |&index: &usize| {
            (column_ref(index), self.parse_staged(&format!("n.o{index}"), index), self.columns[index].kind)
        };
        let value = |index: usize| {
            let sent = self.parse_staged(&format!("n.c{index}"), index);
            match missing_columns.iter().position(|&column| column == index) {
                Some(flag) => {
                    format!("CASE WHEN substring(n.tr_lacks, {}, 1) = 'y' THEN q.c{index} ELSE {sent} END", flag + 1)
                }
                None => sent,
            }
        };
        let is_gone = match self.table.is_append_only() {
            true => format!("CASE WHEN {} THEN 1 ELSE 0 END", self.is_deleted(true)),
            false => format!("q.{IS_DELETE}"),
        };
        let rest = format!(
            ", n.tr_needed AS tr_needed, {is_gone} AS tr_lost, \
             ROW_NUMBER() OVER (PARTITION BY n.tr_row ORDER BY {}) AS tr_rank FROM ({history}) q JOIN {staging_table} n ON {}",
            self.newest_first(),
            all_equal(&*self.dialect, self.key.iter().map(pair))
        );
        let joined = self.select(value, &format!("n.{SEQUENCE}"), &format!("n.{IS_DELETE}"), &rest);
        self.select_all(&format!(", q.tr_needed AS tr_needed FROM ({joined}) q WHERE q.tr_rank = 1 AND q.tr_lost = 0"))
    }

    /// Adds the calculated columns to a change query, and drops its [`SEQUENCE`] column.
    pub fn with_calculated(&self, changes: &str) -> String {
        let dml = self.dml();
        let fields = self.layout.fields.len();
        let value = |index: usize| match index.checked_sub(fields) {
            None => format!("q.{} AS c{index}", dml.column(index)),
            Some(_) => format!("CASE WHEN q.{IS_DELETE} = 0 THEN {} END AS c{index}", self.expression(index)),
        };
        let named = list((0..fields).map(|index| format!("q.c{index} AS {}", dml.column(index))));
        format!(
            "SELECT {}, q.{IS_DELETE} AS {IS_DELETE} FROM (SELECT {named}, q.{IS_DELETE} AS {IS_DELETE} FROM ({changes}) q) q",
            dml.map_columns(value)
        )
    }

    /// The expression of the calculated column at `index`.
    pub fn expression(&self, index: usize) -> String {
        let column = &self.table.shaping.calculated[index - self.layout.fields.len()];
        self.dialect.cast(&format!("({}\n)", column.expression), self.columns[index].kind)
    }

    fn newest_first(&self) -> String {
        format!("q.{SEQUENCE} DESC, coalesce(q.c{}, 0) DESC", self.field_index(FieldSource::Order).unwrap_or_default())
    }

    fn whole_row(&self) -> String {
        self.group_by_list((0..self.table.columns.len()).chain(self.field_index(FieldSource::Deleted)))
    }

    /// Lists the columns of `q` that decide whether a row has changed, for a `PARTITION BY`. Unlike `=`, that takes a
    /// NULL to equal a NULL.
    pub fn compared_values(&self) -> String {
        self.group_by_list(self.table.compared_columns().map(|(index, _)| index))
    }

    pub fn group_by_list(&self, indexes: impl Iterator<Item = usize>) -> String {
        group_by_list(&*self.dialect, indexes.map(|index| (column_ref(index), self.columns[index].kind)))
    }
}

pub fn column_ref(index: usize) -> String {
    format!("q.c{index}")
}
