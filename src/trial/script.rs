//! The notation in which the cases are written, and its translation to tables and rows. No I/O.
//!
//! Columns and values are separated by `|`. A column is its name and its PostgreSQL type, and `*` stands for one column
//! of each of [`TYPES`]. A row may leave out its last values, which are then NULL. These values are special:
//!
//! | Value | Meaning |
//! | --- | --- |
//! | `~` | NULL |
//! | `=` | A large value that the update did not send |
//! | `#n` | A large value, which differs for each `n` |
//! | `*n` | The value with this index for each of [`TYPES`], or NULL for a type that has fewer |

use std::collections::BTreeMap;

use super::cases::TYPES;
use crate::model::{
    BackfillMode, ChangeMetadata, Column, ColumnId, ColumnKind, Connector, DataLayout, Deletes, Error, Extract,
    Generation, Loading, LoadingMode, MergeMethod, NameCase, Naming, Op, Reason, Result, Rows, RowsBuilder, Shaping,
    Table, TableName, Truncates, TypeMapping, Value,
};

pub const UNCHANGED: &str = "=";

/// The values of a row that are not NULL, in PostgreSQL's text form, by their columns' target names.
pub type Row = BTreeMap<String, String>;

/// What happens to one table.
pub struct Case {
    pub name: &'static str,
    pub columns: &'static str,
    /// How many of the first columns are the key.
    pub key: usize,
    /// Its arrays are lists in a target that has those.
    pub has_lists: bool,
    pub mode: LoadingMode,
    pub merge_method: Option<MergeMethod>,
    pub deletes: Deletes,
    pub truncates: Truncates,
    /// The reason with which a connector says that it does not support the case.
    pub may_refuse: Option<Reason>,
    pub steps: &'static [Step],
}

pub const PLAIN: Case = Case {
    name: "",
    columns: "id integer|name text|body text",
    key: 1,
    has_lists: false,
    mode: LoadingMode::UpsertMerge,
    merge_method: None,
    deletes: Deletes::Hard,
    truncates: Truncates::Apply,
    may_refuse: None,
    steps: &[],
};

/// After each step that has rows, the table is read back and compared. The other steps change the table's definition,
/// which reaches the target with the next rows.
#[derive(Clone, Copy)]
pub enum Step {
    /// The first one creates the table, and a later one reloads it.
    Snapshot(&'static [&'static str]),
    Load(&'static [(Op, &'static str)]),
    /// A load that a new connection has to finish.
    Interrupted(Interruption, &'static [(Op, &'static str)]),
    /// A new column, and its value in the existing rows.
    Add(&'static str, Option<&'static str>),
    /// Gives the named column a new name or a new type.
    Change(&'static str, &'static str),
    Remove(&'static str),
    PartitionBy(&'static str),
    ClusterBy(&'static str),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Interruption {
    BeforeCommit,
    /// The connection is dropped when the commit waits for the nth time.
    InCommit(usize),
    AfterCommit,
    /// The connection commits only after a new one has loaded the same changes.
    Stalled,
}

impl Case {
    pub fn table(&self, target: TableName, connector: &Connector) -> Table {
        let every_type = || TYPES.iter().zip(1..).map(|((name, _), number)| format!("{} {name}", label(name, number)));
        let expand = |column: &str| if column == "*" { every_type().collect() } else { vec![column.to_owned()] };
        let naming = connector.naming(NameCase::Native);
        let columns = self.columns.split('|').flat_map(expand).zip(1..).map(|(text, id)| column(id, &text, naming));
        let table = Table {
            name: target.clone(),
            target,
            generation: Generation(0),
            source_id: 1,
            columns: columns.collect(),
            key: (1..).take(self.key).collect(),
            loading: Loading {
                mode: connector.effective_loading_mode(self.mode),
                merge_method: self.merge_method,
                deletes: self.deletes,
                truncates: self.truncates,
                ..Loading::default()
            },
            type_mapping: TypeMapping::Native,
            shaping: Shaping::default(),
            layout: DataLayout::default(),
            extract: Extract::default(),
            backfill_mode: BackfillMode::Snapshot,
            source_database: None,
            partial_reload: None,
            kept_partitions: Vec::new(),
        };
        if self.has_lists { crate::load::with_default_types(&table, connector.type_support()) } else { table }
    }
}

/// A column name that tells the reader of an error which type it is about.
fn label(sql_type: &str, number: u32) -> String {
    format!("{}_{number}", sql_type.split([' ', '(', '[']).next().unwrap_or_default())
}

pub fn column(id: ColumnId, name_and_type: &str, naming: Naming) -> Column {
    let (name, sql_type) = name_and_type.split_once(' ').unwrap_or_default();
    Column {
        target: naming.sanitize(name),
        kind: kind_of(sql_type),
        canonical_type: sql_type.into(),
        ..Column::text(id, name)
    }
}

pub fn kind_of(sql_type: &str) -> ColumnKind {
    let digits = sql_type.strip_prefix("numeric(").and_then(|rest| rest.strip_suffix(')')?.split_once(','));
    if let Some((Ok(precision), Ok(scale))) = digits.map(|(precision, scale)| (precision.parse(), scale.parse())) {
        return ColumnKind::Decimal { precision, scale };
    }
    match sql_type {
        "boolean" => ColumnKind::Bool,
        "smallint" => ColumnKind::Int16,
        "integer" => ColumnKind::Int32,
        "bigint" => ColumnKind::Int64,
        "real" => ColumnKind::Float32,
        "double precision" => ColumnKind::Float64,
        "date" => ColumnKind::Date,
        "time without time zone" => ColumnKind::Time,
        "timestamp without time zone" => ColumnKind::Timestamp,
        "timestamp with time zone" => ColumnKind::TimestampTz,
        "uuid" => ColumnKind::Uuid,
        "bytea" => ColumnKind::Bytes,
        "text" | "character varying(3)" => ColumnKind::Text,
        "json" => ColumnKind::Json,
        "jsonb" => ColumnKind::Jsonb,
        _ => ColumnKind::Other,
    }
}

pub fn row(table: &Table, text: &str) -> Row {
    let mut values = Vec::new();
    for value in text.split('|').filter(|_| !text.is_empty()) {
        match value.strip_prefix('*').and_then(|index| index.parse::<usize>().ok()) {
            Some(index) => values.extend(TYPES.iter().map(|(_, values)| values.get(index).map(|&text| text.into()))),
            // This is within 64 KiB as UTF-8 and beyond it as UTF-16, where a client may send it in another way.
            None if value.starts_with('#') => values.push(Some(format!("{value}{}", "it's é".repeat(9000)))),
            None => values.push((value != "~").then(|| value.to_owned())),
        }
    }
    table.columns.iter().zip(values).filter_map(|(column, value)| Some((column.target.clone(), value?))).collect()
}

/// Encodes rows as the File Zone would hand them to the loader. Changes are numbered from `metadata.order` on.
pub fn encode(columns: &[Column], rows: &[(Op, Row)], metadata: ChangeMetadata) -> Result<Rows> {
    let is_snapshot = rows.iter().all(|(op, _)| *op == Op::Snapshot);
    // Columns are found by id. Their own names may be those of metadata columns, which a batch has too.
    let renamed = columns.iter().map(|column| Column { target: column.id.to_string(), ..column.clone() });
    let new_builder = if is_snapshot { RowsBuilder::without_metadata } else { RowsBuilder::with_metadata };
    let mut builder = new_builder(&renamed.collect::<Vec<_>>());
    let mut scratch = Vec::new();
    for ((op, row), order) in rows.iter().zip(metadata.order..) {
        for (index, column) in columns.iter().enumerate() {
            let value = match row.get(&column.target).map(String::as_str) {
                None => Value::Null,
                Some(UNCHANGED) => Value::Unchanged,
                Some(text) => Value::parse(column.kind, text.as_bytes(), &mut scratch).map_err(Error::internal)?,
            };
            builder.push(index, value).map_err(Error::internal)?;
        }
        builder.end_change(*op, ChangeMetadata { order, ..metadata });
    }
    Rows::new(&builder.finish()?, columns, metadata)
}
