//! How a vendor's SQL differs from the standard. The default methods write standard SQL.

use std::ops::RangeInclusive;

use super::{
    ColumnDef, StagingTable, commit_log::CommitStep, dml::Dml, layout_columns::LayoutSupport, sliced_read::ResultLimits,
};
use crate::{
    model::{ColumnKind, MergeMethod, TableName, array_text},
    target::layout::Limits,
};

/// The years 1 to 9999, in days since 1970.
pub const COMMON_ERA: RangeInclusive<i32> = -719_162..=2_932_896;

/// What a warehouse supports.
pub struct Capabilities {
    pub limits: Limits,
    /// The opening and closing quotes of an identifier.
    pub quotes: (char, char),
    /// Whether a backslash in a string literal escapes the next character.
    pub backslash_escapes: bool,
    /// `None` if the warehouse has no transactions.
    pub max_transaction_statements: Option<usize>,
    /// The supported methods. The first is the default.
    pub merge_methods: &'static [MergeMethod],
    pub layout: LayoutSupport,
}

/// What a schema change involves, for [`Dialect::can_alter_in_place`].
#[derive(Clone, Copy, Default)]
pub struct Alteration {
    pub only_adds: bool,
    pub touches_key: bool,
    /// The table gets another layout, or a column of its layout is dropped or gets new values.
    pub changes_layout: bool,
    pub renames_layout_column: bool,
}

/// Writes SQL for one vendor. Each `rows` parameter is a query as [`super::dml`] describes, and each `temp_table` is an
/// unused name that the statements may give to a temporary table.
pub trait Dialect: Send + Sync {
    fn capabilities(&self) -> &Capabilities;

    /// The SQL type for a kind that [`Dialect::stored_kind`] returned.
    fn type_name(&self, kind: ColumnKind) -> String;

    /// The kind in which the warehouse stores a source column of this kind.
    fn stored_kind(&self, kind: ColumnKind) -> ColumnKind {
        text_if_unsupported(kind)
    }

    /// The kind in which a stored kind is uploaded. If that is text, [`Dialect::parse`] converts it back.
    fn staged_kind(&self, kind: ColumnKind) -> ColumnKind {
        kind
    }

    fn column_type(&self, kind: ColumnKind, _is_key: bool) -> String {
        self.type_name(kind)
    }

    /// The name under which a column is stored.
    fn column_name(&self, name: &str) -> String {
        name.into()
    }

    /// The name under which one of Tailrace's metadata columns is stored.
    fn metadata_column_name(&self, name: &str) -> String {
        self.column_name(name)
    }

    /// Whether the warehouse or this dialect adds this column by itself, so that it belongs to no source or user.
    fn is_implicit(&self, _column: &str) -> bool {
        false
    }

    fn ident(&self, name: &str) -> String {
        let (open, close) = self.capabilities().quotes;
        format!("{open}{}{close}", name.replace(close, &format!("{close}{close}")))
    }

    fn table(&self, name: &TableName) -> String {
        format!("{}.{}", self.ident(&name.schema), self.ident(&name.name))
    }

    fn string(&self, text: &str) -> String {
        match self.capabilities().backslash_escapes {
            true => {
                format!(
                    "'{}'",
                    text.replace('\\', "\\\\").replace('\'', "\\'").replace('\n', "\\n").replace('\r', "\\r")
                )
            }
            false => format!("'{}'", text.replace('\'', "''")),
        }
    }

    /// A literal for a value in PostgreSQL's text form.
    fn literal(&self, kind: ColumnKind, text: Option<&str>) -> String {
        match (self.stored_kind(kind), text) {
            (kind, None) => self.cast("NULL", kind),
            (kind @ ColumnKind::List(element), Some(array)) => {
                let elements = array_text::elements(array).into_iter().flatten();
                self.list(&list(elements.map(|text| self.literal(element.kind(), text.as_deref()))), kind)
            }
            (ColumnKind::Bool, Some(text)) => self.boolean(text == "t"),
            (ColumnKind::Bytes, Some(text)) => self.unhex(&self.string(text.trim_start_matches("\\x"))),
            (kind, Some(text)) => self.parse(&self.string(text), kind),
        }
    }

    /// A list of this kind, from the literals of its elements.
    fn list(&self, elements: &str, kind: ColumnKind) -> String {
        self.cast(&format!("ARRAY[{elements}]"), kind)
    }

    /// Whether a list can be NULL. If not, the warehouse would store an empty list instead.
    fn has_null_lists(&self) -> bool {
        true
    }

    /// An expression for a list or for native JSON as JSON text.
    fn json_text(&self, value: &str, _kind: ColumnKind) -> String {
        self.cast(value, ColumnKind::Text)
    }

    fn boolean(&self, value: bool) -> String {
        if value { "TRUE" } else { "FALSE" }.into()
    }

    fn cast(&self, value: &str, kind: ColumnKind) -> String {
        format!("CAST({value} AS {})", self.type_name(kind))
    }

    /// An expression that converts `text`, an expression for a value in PostgreSQL's text form, to `kind`.
    fn parse(&self, text: &str, kind: ColumnKind) -> String {
        self.cast(text, kind)
    }

    fn unhex(&self, text: &str) -> String {
        format!("from_hex({text})")
    }

    /// An expression that can be grouped by and that distinguishes all different values. `None` if `value` already
    /// does.
    fn comparable(&self, _value: &str, _kind: ColumnKind) -> Option<String> {
        None
    }

    /// An expression that returns `value` in a query result with no loss of precision.
    fn lossless(&self, value: &str, _kind: ColumnKind) -> String {
        value.into()
    }

    fn create_schema(&self, schema: &str) -> String {
        format!("CREATE SCHEMA IF NOT EXISTS {}", self.ident(schema))
    }

    /// Drops an empty schema. `None` if the warehouse has no schemas.
    fn drop_schema(&self, schema: &str) -> Option<String> {
        Some(format!("DROP SCHEMA IF EXISTS {}", self.ident(schema)))
    }

    /// A query for the names of all schemas, in a column called `name`.
    fn list_schemas(&self) -> String {
        "SELECT schema_name AS name FROM information_schema.schemata".into()
    }

    /// A query for the names of a schema's tables, in a column called `name`.
    fn list_tables(&self, schema: &str) -> String {
        format!("SELECT table_name AS name FROM information_schema.tables WHERE table_schema = {}", self.string(schema))
    }

    /// A query for the name, the precision and the scale of each decimal column, if an empty result does not have those.
    fn decimal_columns_query(&self, _table: &TableName) -> Option<String> {
        None
    }

    /// Whether a condition on a column lets the warehouse skip the blocks or files that cannot match it.
    fn skips_blocks_by_value(&self) -> bool {
        true
    }

    /// `None` if a query may return any amount of data.
    fn result_limits(&self) -> Option<ResultLimits> {
        None
    }

    /// The most text that the statements of one transaction should have together.
    fn max_transaction_bytes(&self) -> usize {
        usize::MAX
    }

    /// If one statement can write to only so many partitions: an expression on `q` that names a row's partition, and
    /// how many different names a statement may have.
    fn partition_limit(&self, _table: &Dml) -> Option<(String, usize)> {
        None
    }

    fn create(&self, table: &Dml) -> String {
        format!("CREATE TABLE {} ({})", table.name(), table.definitions())
    }

    /// `None` if a staging table is created like any other table.
    fn create_staging_table(&self, _staging_table: &StagingTable) -> Option<String> {
        None
    }

    /// A statement that loads the uploaded files whose names start with `prefix`. `None` if the client loads them.
    fn copy_into(&self, _staging_table: &StagingTable, _prefix: &str) -> Option<String> {
        None
    }

    fn create_as(&self, name: &TableName, select: &str) -> String {
        format!("CREATE TABLE {} AS {select}", self.table(name))
    }

    /// Like [`Dialect::create_as`], for a table that will soon be dropped and so needs no backup.
    fn create_scratch_as(&self, name: &TableName, select: &str) -> String {
        self.create_as(name, select)
    }

    fn drop_table(&self, name: &TableName) -> String {
        format!("DROP TABLE IF EXISTS {}", self.table(name))
    }

    /// Whether `ALTER TABLE` can make this change. If not, the table is rebuilt.
    fn can_alter_in_place(&self, _alteration: Alteration) -> bool {
        true
    }

    /// A statement that the table needs before it can have a column of this kind.
    fn prepare_for_column(&self, _table: &TableName, _kind: ColumnKind) -> Option<String> {
        None
    }

    fn add_column(&self, table: &TableName, column: &ColumnDef, is_key: bool) -> String {
        let name = self.ident(&column.name);
        let sql_type = self.column_type(column.kind, is_key);
        format!("ALTER TABLE {} ADD COLUMN {name} {sql_type}", self.table(table))
    }

    fn drop_column(&self, table: &TableName, column: &str) -> String {
        format!("ALTER TABLE {} DROP COLUMN {}", self.table(table), self.ident(column))
    }

    fn rename_column(&self, table: &TableName, from: &ColumnDef, to: &str) -> String {
        format!("ALTER TABLE {} RENAME COLUMN {} TO {}", self.table(table), self.ident(&from.name), self.ident(to))
    }

    /// The statements to run before and after a change to the key columns.
    fn reindex(&self, _table: &Dml) -> (Option<String>, Option<String>) {
        (None, None)
    }

    /// For a layout that changes in place: a statement that frees its columns, and those that set the table's layout.
    fn recluster(&self, _table: &Dml) -> (Option<String>, Vec<String>) {
        (None, Vec::new())
    }

    /// For [`MergeMethod::InsertOnConflict`]: adds to `rows` what removes a row from its old place if it is deleted, or
    /// if one of the columns at the indexes `movable` changes. The result reads the table.
    fn with_moved_rows(&self, _table: &Dml, _movable: &[usize], rows: &str) -> String {
        rows.into()
    }

    /// Whether an `UPDATE` may set a column that the table is partitioned or clustered by.
    fn can_update_layout_columns(&self) -> bool {
        true
    }

    /// Whether `__loaded_at` decides which of two rows with one key is the newer, so that it cannot be updated.
    fn versions_rows_by_loaded_at(&self) -> bool {
        false
    }

    fn update_all(&self, table: &TableName, assignments: &str) -> String {
        format!("UPDATE {} SET {assignments} WHERE 1 = 1", self.table(table))
    }

    /// The terminator to append to statements that require one, such as `MERGE` in T-SQL.
    fn terminator(&self) -> &'static str {
        ""
    }

    /// Replaces all rows. Readers see either the old rows or the new ones.
    fn overwrite(&self, table: &Dml, rows: &str, _spare: &TableName) -> Vec<String> {
        vec![format!("DELETE FROM {} WHERE 1 = 1", table.name()), table.insert(rows)]
    }

    /// Inserts all of the rows or none of them.
    fn insert_atomically(&self, table: &Dml, rows: &str, _spare: &TableName) -> Vec<String> {
        vec![table.insert(rows)]
    }

    /// Replaces the table with one that has different columns or a different layout, and the rows of all `batches`.
    fn rebuild(&self, table: &Dml, batches: &[String], _spare: &TableName) -> Vec<CommitStep> {
        let inserts = batches.iter().map(|rows| table.insert(rows));
        vec![CommitStep::dml([self.drop_table(table.name), self.create(table)].into_iter().chain(inserts).collect())]
    }

    /// Inserts rows in a step that is safe to repeat. `ours` is a condition that matches only those rows.
    fn append(&self, table: &Dml, rows: &str, ours: &str) -> CommitStep {
        let unless_there = format!(" WHERE NOT EXISTS (SELECT 1 FROM {} WHERE {ours})", table.name());
        let condition = if self.capabilities().max_transaction_statements.is_some() { "" } else { &unless_there };
        CommitStep::dml(vec![table.insert(rows) + condition])
    }
}

/// Names the table in which a replacement for `table` is built. A table can be renamed only within its schema.
pub fn replacement_name(table: &TableName, spare: &TableName) -> TableName {
    TableName::new(&table.schema, format!("tailrace_{}", spare.name))
}

/// Rebuilds a table where DDL cannot be in a transaction. The table is dropped only once the commit log records that its
/// replacement is complete.
pub fn rebuild_and_rename(
    replacement: &Dml,
    create: String,
    batches: &[String],
    table: &TableName,
    rename: String,
) -> Vec<CommitStep> {
    let dialect = replacement.dialect;
    let mut build = vec![dialect.drop_table(replacement.name), create];
    build.extend(batches.iter().map(|rows| replacement.insert(rows)));
    let swap = vec![dialect.drop_table(table), rename];
    vec![
        CommitStep { statements: build, ..CommitStep::default() },
        CommitStep { statements: swap, done_if_missing: Some(replacement.name.clone()), ..CommitStep::default() },
    ]
}

/// Maps UUIDs, JSON and all other types that warehouses lack to text, which loses nothing.
pub fn text_if_unsupported(kind: ColumnKind) -> ColumnKind {
    if kind.is_text() || kind == ColumnKind::Uuid { ColumnKind::Text } else { kind }
}

/// The type's name in standard SQL.
pub fn standard_type(kind: ColumnKind) -> String {
    match kind {
        ColumnKind::Bool => "BOOLEAN",
        ColumnKind::Int16 => "SMALLINT",
        ColumnKind::Int32 => "INTEGER",
        ColumnKind::Int64 => "BIGINT",
        ColumnKind::Float32 => "REAL",
        ColumnKind::Float64 => "DOUBLE PRECISION",
        ColumnKind::Decimal { precision, scale } => return format!("DECIMAL({precision}, {scale})"),
        ColumnKind::List(element) => return format!("ARRAY({})", standard_type(element.kind())),
        ColumnKind::NativeJson => "JSON",
        ColumnKind::Date => "DATE",
        ColumnKind::Time => "TIME",
        ColumnKind::Timestamp => "TIMESTAMP",
        ColumnKind::TimestampTz => "TIMESTAMPTZ",
        ColumnKind::Bytes => "VARBINARY",
        ColumnKind::Uuid | ColumnKind::Text | ColumnKind::Json | ColumnKind::Jsonb | ColumnKind::Other => "VARCHAR",
    }
    .into()
}

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}
