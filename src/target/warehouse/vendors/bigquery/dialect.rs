//! BigQuery's SQL.

use super::NAME;
use crate::{
    model::{ColumnKind, MergeMethod::*, PartitionField, TableName, Transform},
    target::{
        layout::Limits,
        warehouse::{
            Dialect,
            commit_log::CommitStep,
            dialect::{
                Alteration, COMMON_ERA, Capabilities, rebuild_and_rename, replacement_name, standard_type,
                text_if_unsupported,
            },
            dml::Dml,
            layout_columns::LayoutSupport,
        },
    },
};

/// A statement may change 4,000 partitions, and a row that moves changes two.
const PARTITIONS_PER_STATEMENT: usize = 2000;
const RESERVED: [&str; 7] =
    ["_PARTITION", "_TABLE_", "_FILE_", "_ROW_TIMESTAMP", "__ROOT__", "_COLIDENTIFIER", "_CHANGE_"];

const CAPABILITIES: Capabilities = Capabilities {
    limits: Limits {
        name: NAME,
        day_range: COMMON_ERA,
        max_text_bytes: 100_000_000,
        max_binary_bytes: 100_000_000,
        ..Limits::PARQUET
    },
    quotes: ('`', '`'),
    backslash_escapes: true,
    // A transaction can change at most 100 tables.
    max_transaction_statements: Some(100),
    merge_methods: &[Merge, DeleteInsert, SwitchMerge],
    layout: LayoutSupport {
        clusters_by_key: true,
        max_cluster_columns: 4,
        can_cluster: |kind| !matches!(kind, ColumnKind::Float64 | ColumnKind::Bytes | ColumnKind::Time),
        refuse_partitions,
        partitions_by_clustering: false,
    },
};

pub struct GoogleSql;

impl Dialect for GoogleSql {
    fn capabilities(&self) -> &Capabilities {
        &CAPABILITIES
    }

    fn type_name(&self, kind: ColumnKind) -> String {
        match kind {
            ColumnKind::Bool => "BOOL",
            ColumnKind::Int16 | ColumnKind::Int32 | ColumnKind::Int64 => "INT64",
            ColumnKind::Float32 | ColumnKind::Float64 => "FLOAT64",
            ColumnKind::Decimal { precision, scale } if scale <= 9 && precision - scale <= 29 => "NUMERIC",
            ColumnKind::Decimal { .. } => "BIGNUMERIC",
            ColumnKind::Date | ColumnKind::Time => return standard_type(kind),
            ColumnKind::Timestamp => "DATETIME",
            ColumnKind::TimestampTz => "TIMESTAMP",
            ColumnKind::Bytes => "BYTES",
            ColumnKind::List(element) => return format!("ARRAY<{}>", self.type_name(element.kind())),
            ColumnKind::NativeJson => "JSON",
            _ => "STRING",
        }
        .into()
    }

    fn stored_kind(&self, kind: ColumnKind) -> ColumnKind {
        match kind {
            ColumnKind::Int16 | ColumnKind::Int32 => ColumnKind::Int64,
            ColumnKind::Float32 => ColumnKind::Float64,
            kind => text_if_unsupported(kind),
        }
    }

    /// BigQuery loads every Parquet timestamp as a TIMESTAMP, so a DATETIME is uploaded as text.
    fn staged_kind(&self, kind: ColumnKind) -> ColumnKind {
        if kind == ColumnKind::Timestamp { ColumnKind::Text } else { kind }
    }

    fn column_name(&self, name: &str) -> String {
        let is_reserved = RESERVED.iter().any(|prefix| name.to_uppercase().starts_with(prefix));
        if is_reserved { format!("c{name}") } else { name.into() }
    }

    fn ident(&self, name: &str) -> String {
        format!("`{}`", name.replace('\\', "\\\\").replace('`', "\\`"))
    }

    fn has_null_lists(&self) -> bool {
        false
    }

    fn list(&self, elements: &str, kind: ColumnKind) -> String {
        format!("{}[{elements}]", self.type_name(kind))
    }

    /// `TO_JSON_STRING` would turn NULL into JSON's `null`.
    fn json_text(&self, value: &str, _: ColumnKind) -> String {
        format!("CASE WHEN {value} IS NOT NULL THEN TO_JSON_STRING({value}) END")
    }

    /// An array can be cast only to its own type.
    fn cast(&self, value: &str, kind: ColumnKind) -> String {
        match kind.element().filter(|_| value != "NULL") {
            Some(element) => format!(
                "ARRAY(SELECT {} FROM UNNEST({value}) AS tr_element WITH OFFSET AS tr_offset ORDER BY tr_offset)",
                self.cast("tr_element", element)
            ),
            None => format!("CAST({value} AS {})", self.type_name(kind)),
        }
    }

    fn parse(&self, text: &str, kind: ColumnKind) -> String {
        if kind == ColumnKind::NativeJson { format!("PARSE_JSON({text})") } else { self.cast(text, kind) }
    }

    fn lossless(&self, value: &str, kind: ColumnKind) -> String {
        if kind.is_nested() { self.json_text(value, kind) } else { value.into() }
    }

    fn comparable(&self, value: &str, kind: ColumnKind) -> Option<String> {
        if kind.is_nested() {
            return Some(self.json_text(value, kind));
        }
        (kind == ColumnKind::Float64).then(|| self.cast(value, ColumnKind::Text))
    }

    fn list_tables(&self, schema: &str) -> String {
        format!("SELECT table_name AS name FROM {}.INFORMATION_SCHEMA.TABLES", self.ident(schema))
    }

    fn partition_limit(&self, table: &Dml) -> Option<(String, usize)> {
        let partition = partition(table, |index| format!("q.c{index}"))?;
        Some((format!("COALESCE(CAST({partition} AS STRING), '')"), PARTITIONS_PER_STATEMENT))
    }

    fn create(&self, table: &Dml) -> String {
        let mut create = format!("CREATE TABLE {} ({})", table.name(), table.definitions());
        if let Some(partition) = partition(table, |index| table.column(index)) {
            create += &format!(" PARTITION BY {partition}");
        }
        if !table.layout.cluster_by.is_empty() {
            create += &format!(" CLUSTER BY {}", table.names_of(&table.layout.cluster_by));
        }
        create
    }

    /// A column that the table is partitioned or clustered by can be neither dropped nor renamed.
    fn can_alter_in_place(&self, alteration: Alteration) -> bool {
        !alteration.changes_layout && !alteration.renames_layout_column
    }

    fn rebuild(&self, table: &Dml, batches: &[String], spare: &TableName) -> Vec<CommitStep> {
        let replacement = Dml { name: &replacement_name(table.name, spare), ..*table };
        let rename = format!("ALTER TABLE {} RENAME TO {}", replacement.name(), self.ident(&table.name.name));
        rebuild_and_rename(&replacement, self.create(&replacement), batches, table.name, rename)
    }
}

fn refuse_partitions(fields: &[(&PartitionField, ColumnKind)]) -> Option<String> {
    match fields {
        [(field, _)] if field.transform.time_unit().is_some() => None,
        [(PartitionField { transform: Transform::Identity, .. }, ColumnKind::Date)] => None,
        [(field, _)] => Some(format!(
            "does not support partitionBy {field}: it takes a date column, or year, month, day or hour of a column. \
             List {} under clusterBy instead",
            field.column
        )),
        _ => Some("takes only one entry in partitionBy. List the other columns under clusterBy".into()),
    }
}

/// The expression that the table is partitioned by. `column` returns the expression for the column at an index.
fn partition(table: &Dml, column: impl Fn(usize) -> String) -> Option<String> {
    let &(transform, index) = table.layout.partition_by.first()?;
    let unit = transform.time_unit().unwrap_or("day").to_uppercase();
    let column = column(index);
    Some(match table.columns[index].kind {
        ColumnKind::Date if unit == "DAY" => column,
        ColumnKind::Date => format!("DATE_TRUNC({column}, {unit})"),
        ColumnKind::Timestamp => format!("DATETIME_TRUNC({column}, {unit})"),
        _ => format!("TIMESTAMP_TRUNC({column}, {unit})"),
    })
}
