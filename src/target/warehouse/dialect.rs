//! How a vendor's SQL differs from the standard, which the defaults write.

use std::ops::RangeInclusive;

use super::{Heading, Stage, dml::Dml, journal::Step};
use crate::{
    model::{ColumnKind, MergeMethod, TableName},
    target::plain::Limits,
};

/// The years 1 to 9999, in days since 1970.
pub const COMMON_ERA: RangeInclusive<i32> = -719_162..=2_932_896;

pub struct Traits {
    pub limits: Limits,
    pub quotes: (char, char),
    /// A backslash escapes the next character of a string.
    pub backslashes: bool,
    /// The most statements in a transaction, if there are transactions.
    pub transaction: Option<usize>,
    /// The first is the default.
    pub methods: &'static [MergeMethod],
}

/// What a change of columns involves.
#[derive(Clone, Copy)]
pub struct Alteration {
    pub only_adds: bool,
    pub touches_key: bool,
}

pub trait Dialect: Send + Sync {
    fn traits(&self) -> &Traits;

    /// For a kind that [`Dialect::stored`] gives.
    fn type_name(&self, kind: ColumnKind) -> String;

    fn stored(&self, kind: ColumnKind) -> ColumnKind {
        textual(kind)
    }

    /// What a stored kind is sent as. Where that is text, [`Dialect::parse`] reads it.
    fn staged(&self, kind: ColumnKind) -> ColumnKind {
        kind
    }

    fn column_type(&self, kind: ColumnKind, _is_key: bool) -> String {
        self.type_name(kind)
    }

    /// The name under which a column is stored.
    fn column_name(&self, name: &str) -> String {
        name.into()
    }

    /// Whether every table has this column, whatever it was created with.
    fn is_implied(&self, _column: &str) -> bool {
        false
    }

    fn ident(&self, name: &str) -> String {
        let (open, close) = self.traits().quotes;
        format!("{open}{}{close}", name.replace(close, &format!("{close}{close}")))
    }

    fn table(&self, name: &TableName) -> String {
        format!("{}.{}", self.ident(&name.schema), self.ident(&name.name))
    }

    fn string(&self, text: &str) -> String {
        match self.traits().backslashes {
            true => {
                format!(
                    "'{}'",
                    text.replace('\\', "\\\\").replace('\'', "\\'").replace('\n', "\\n").replace('\r', "\\r")
                )
            }
            false => format!("'{}'", text.replace('\'', "''")),
        }
    }

    /// A value from PostgreSQL's text form.
    fn literal(&self, kind: ColumnKind, text: Option<&str>) -> String {
        match (self.stored(kind), text) {
            (kind, None) => self.cast("NULL", kind),

            (ColumnKind::Bool, Some(text)) => self.boolean(text == "t"),
            (ColumnKind::Bytes, Some(text)) => self.unhex(&self.string(text.trim_start_matches("\\x"))),
            (kind, Some(text)) => self.parse(&self.string(text), kind),
        }
    }

    fn boolean(&self, value: bool) -> String {
        if value { "TRUE" } else { "FALSE" }.into()
    }

    fn cast(&self, value: &str, kind: ColumnKind) -> String {
        format!("CAST({value} AS {})", self.type_name(kind))
    }

    /// From text in PostgreSQL's form.
    fn parse(&self, text: &str, kind: ColumnKind) -> String {
        self.cast(text, kind)
    }

    fn unhex(&self, text: &str) -> String {
        format!("from_hex({text})")
    }

    /// The value in a form that can be grouped by, and that tells all different values apart. None if it is one.
    fn comparable(&self, _value: &str, _kind: ColumnKind) -> Option<String> {
        None
    }

    /// The value in a form that a result carries without loss.
    fn exactly(&self, value: &str, _kind: ColumnKind) -> String {
        value.into()
    }

    fn create_schema(&self, schema: &str) -> String {
        format!("CREATE SCHEMA IF NOT EXISTS {}", self.ident(schema))
    }

    /// A query for the names of a schema's tables.
    fn list_tables(&self, schema: &str) -> String {
        format!("SELECT table_name FROM information_schema.tables WHERE table_schema = {}", self.string(schema))
    }

    fn create(&self, table: &Dml) -> String {
        format!("CREATE TABLE {} ({})", table.name(), table.definitions())
    }

    /// None if the stage is made like any table.
    fn create_stage(&self, _stage: &Stage) -> Option<String> {
        None
    }

    fn create_as(&self, name: &TableName, select: &str) -> String {
        format!("CREATE TABLE {} AS {select}", self.table(name))
    }

    fn drop_table(&self, name: &TableName) -> String {
        format!("DROP TABLE IF EXISTS {}", self.table(name))
    }

    /// Otherwise the table is built anew.
    fn alters(&self, _alteration: Alteration) -> bool {
        true
    }

    fn add_column(&self, table: &TableName, column: &Heading, is_key: bool) -> String {
        let (name, sql_type) = (self.ident(&column.name), self.column_type(column.kind, is_key));
        format!("ALTER TABLE {} ADD COLUMN {name} {sql_type}", self.table(table))
    }

    fn drop_column(&self, table: &TableName, column: &str) -> String {
        format!("ALTER TABLE {} DROP COLUMN {}", self.table(table), self.ident(column))
    }

    fn rename_column(&self, table: &TableName, from: &Heading, to: &str) -> String {
        format!("ALTER TABLE {} RENAME COLUMN {} TO {}", self.table(table), self.ident(&from.name), self.ident(to))
    }

    /// What to run before and after a change to the key's columns.
    fn reindex(&self, _table: &Dml) -> (Option<String>, Option<String>) {
        (None, None)
    }

    fn update_all(&self, table: &TableName, assignments: &str) -> String {
        format!("UPDATE {} SET {assignments} WHERE 1 = 1", self.table(table))
    }

    /// Ends a statement that must be ended.
    fn terminator(&self) -> &'static str {
        ""
    }

    /// Replaces all rows, in one step for a reader. `spare` is a name that may be used for a table.
    fn overwrite(&self, table: &Dml, rows: &str, _spare: &TableName) -> Vec<String> {
        vec![format!("DELETE FROM {} WHERE 1 = 1", table.name()), table.insert(rows)]
    }

    /// Adds all rows or none.
    fn add_all(&self, table: &Dml, rows: &str, _spare: &TableName) -> Vec<String> {
        vec![table.insert(rows)]
    }

    /// Replaces the table by one of other columns.
    fn rebuild(&self, table: &Dml, rows: &str, _spare: &TableName) -> Vec<String> {
        vec![self.drop_table(table.name), self.create(table), table.insert(rows)]
    }

    /// Adds rows. `ours` is true of those rows alone.
    fn append(&self, table: &Dml, rows: &str, ours: &str) -> Step {
        let unless_there = format!(" WHERE NOT EXISTS (SELECT 1 FROM {} WHERE {ours})", table.name());
        let condition = if self.traits().transaction.is_some() { "" } else { &unless_there };
        Step::rows(vec![table.insert(rows) + condition])
    }
}

/// UUIDs, JSON and all other types without a counterpart are text, which loses nothing.
pub fn textual(kind: ColumnKind) -> ColumnKind {
    if kind.is_text() || kind == ColumnKind::Uuid { ColumnKind::Text } else { kind }
}

/// The standard's names.
pub fn standard_type(kind: ColumnKind) -> String {
    match kind {
        ColumnKind::Bool => "BOOLEAN",
        ColumnKind::Int16 => "SMALLINT",
        ColumnKind::Int32 => "INTEGER",
        ColumnKind::Int64 => "BIGINT",
        ColumnKind::Float32 => "REAL",
        ColumnKind::Float64 => "DOUBLE PRECISION",
        ColumnKind::Decimal { precision, scale } => return format!("DECIMAL({precision}, {scale})"),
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
