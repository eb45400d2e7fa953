//! Databricks' SQL.

use super::{Databricks, NAME, VOLUME};
use crate::{
    model::{ColumnKind, MergeMethod::*, TableName},
    target::{
        layout::Limits,
        warehouse::{
            Dialect, StagingTable,
            dialect::{COMMON_ERA, Capabilities, standard_type, text_if_unsupported},
            dml::Dml,
            layout_columns::{LayoutSupport, refuse_buckets},
        },
    },
};

const CAPABILITIES: Capabilities = Capabilities {
    limits: Limits { name: NAME, day_range: COMMON_ERA, ..Limits::PARQUET },
    quotes: ('`', '`'),
    backslash_escapes: true,
    max_transaction_statements: None,
    merge_methods: &[Merge, DeleteInsert, SwitchMerge],
    layout: LayoutSupport {
        clusters_by_key: true,
        max_cluster_columns: 4,
        can_cluster: |kind| !matches!(kind, ColumnKind::Bool | ColumnKind::Bytes),
        refuse_partitions: refuse_buckets,
        // Liquid clustering takes the place of partitions, and a table cannot have both.
        partitions_by_clustering: true,
    },
};

/// By default, only this many columns have statistics, and a table can be clustered only by those.
const COLUMNS_WITH_STATISTICS: usize = 32;
const STATISTICS_FOR_ALL: &str = "'delta.dataSkippingNumIndexedCols' = '-1'";

impl Dialect for Databricks {
    fn capabilities(&self) -> &Capabilities {
        &CAPABILITIES
    }

    fn type_name(&self, kind: ColumnKind) -> String {
        match kind {
            ColumnKind::Float32 => "FLOAT",
            ColumnKind::Float64 => "DOUBLE",
            ColumnKind::Timestamp => "TIMESTAMP_NTZ",
            ColumnKind::TimestampTz => "TIMESTAMP",
            ColumnKind::Bytes => "BINARY",
            ColumnKind::List(element) => return format!("ARRAY<{}>", self.type_name(element.kind())),
            ColumnKind::NativeJson => "VARIANT",
            kind if kind.is_text() => "STRING",
            kind => return standard_type(kind),
        }
        .into()
    }

    fn stored_kind(&self, kind: ColumnKind) -> ColumnKind {
        if kind == ColumnKind::Time { ColumnKind::Text } else { text_if_unsupported(kind) }
    }

    /// Spark rejects old dates in Parquet, because they could have been written in a different calendar.
    fn staged_kind(&self, kind: ColumnKind) -> ColumnKind {
        if matches!(kind, ColumnKind::Date | ColumnKind::Timestamp | ColumnKind::TimestampTz) {
            ColumnKind::Text
        } else {
            kind
        }
    }

    fn list(&self, elements: &str, kind: ColumnKind) -> String {
        self.cast(&format!("array({elements})"), kind)
    }

    fn json_text(&self, value: &str, kind: ColumnKind) -> String {
        match kind.element() {
            Some(element) => {
                let text = self.cast(&self.lossless("tr_element", element), ColumnKind::Text);
                format!("to_json(transform({value}, tr_element -> {text}))")
            }
            None => format!("to_json({value})"),
        }
    }

    fn parse(&self, text: &str, kind: ColumnKind) -> String {
        if kind == ColumnKind::NativeJson { format!("parse_json({text})") } else { self.cast(text, kind) }
    }

    fn comparable(&self, value: &str, kind: ColumnKind) -> Option<String> {
        (kind == ColumnKind::NativeJson).then(|| self.json_text(value, kind))
    }

    fn unhex(&self, text: &str) -> String {
        format!("unhex({text})")
    }

    /// Query results have only millisecond precision.
    fn lossless(&self, value: &str, kind: ColumnKind) -> String {
        match kind {
            ColumnKind::Timestamp => self.cast(value, ColumnKind::Text),
            ColumnKind::TimestampTz => {
                self.cast(&format!("to_utc_timestamp({value}, current_timezone())"), ColumnKind::Text)
            }
            kind if kind.is_nested() => self.json_text(value, kind),
            _ => value.into(),
        }
    }

    /// Unity Catalog stores names in lower case.
    fn list_tables(&self, schema: &str) -> String {
        let schema = self.string(&schema.to_lowercase());
        format!("SELECT table_name AS name FROM information_schema.tables WHERE table_schema = {schema}")
    }

    /// Delta Lake can rename and drop columns only if they are mapped by name.
    fn create(&self, table: &Dml) -> String {
        let cluster_by = cluster_by(table).map(|clause| format!(" {clause}")).unwrap_or_default();
        let statistics = if needs_more_statistics(table) { format!(", {STATISTICS_FOR_ALL}") } else { String::new() };
        format!(
            "CREATE TABLE {} ({}){cluster_by} TBLPROPERTIES ('delta.columnMapping.mode' = 'name'{statistics})",
            table.name(),
            table.definitions()
        )
    }

    fn copy_into(&self, staging_table: &StagingTable, prefix: &str) -> Option<String> {
        let TableName { schema, name } = &staging_table.name;
        let folder = self.string(&format!("/Volumes/{}/{schema}/{VOLUME}/{name}/", self.settings.catalog));
        Some(format!(
            "COPY INTO {} FROM {folder} FILEFORMAT = PARQUET PATTERN = '{prefix}*'",
            self.table(&staging_table.name)
        ))
    }

    /// `CREATE TABLE` turns the feature on when it is needed, but `ADD COLUMN` does not.
    fn prepare_for_column(&self, table: &TableName, kind: ColumnKind) -> Option<String> {
        let feature = match kind.scalar_kind() {
            ColumnKind::Timestamp => "timestampNtz",
            ColumnKind::NativeJson => "variantType-preview",
            _ => return None,
        };
        Some(format!("ALTER TABLE {} SET TBLPROPERTIES ('delta.feature.{feature}' = 'supported')", self.table(table)))
    }

    fn recluster(&self, table: &Dml) -> (Option<String>, Vec<String>) {
        let alter = |action: &str| format!("ALTER TABLE {} {action}", table.name());
        let mut statements = Vec::new();
        if needs_more_statistics(table) {
            statements.push(alter(&format!("SET TBLPROPERTIES ({STATISTICS_FOR_ALL})")));
        }
        if let Some(cluster_by) = cluster_by(table) {
            statements.extend([alter(&cluster_by), format!("OPTIMIZE {} FULL", table.name())]);
        }
        (Some(alter("CLUSTER BY NONE")), statements)
    }

    fn overwrite(&self, table: &Dml, rows: &str, _: &TableName) -> Vec<String> {
        vec![format!("INSERT OVERWRITE TABLE {} ({}) {}", table.name(), table.names(), table.named(rows))]
    }
}

fn cluster_by(table: &Dml) -> Option<String> {
    (!table.layout.is_none()).then(|| format!("CLUSTER BY ({})", table.names_of(&table.layout.indexes())))
}

fn needs_more_statistics(table: &Dml) -> bool {
    !table.layout.is_none() && table.columns.len() > COLUMNS_WITH_STATISTICS
}
