//! Snowflake's SQL.

use super::{NAME, Snowflake};
use crate::{
    model::{ColumnKind, Element, MergeMethod::*, TableName, Transform, metadata},
    target::{
        layout::Limits,
        warehouse::{
            Dialect, StagingTable,
            dialect::{COMMON_ERA, Capabilities, list, standard_type, text_if_unsupported},
            dml::Dml,
            layout_columns::{LayoutSupport, distinct, refuse_buckets},
        },
    },
};

const CAPABILITIES: Capabilities = Capabilities {
    limits: Limits {
        name: NAME,
        day_range: COMMON_ERA,
        max_text_bytes: 16 << 20,
        max_binary_bytes: 8 << 20,
        ..Limits::PARQUET
    },
    quotes: ('"', '"'),
    backslash_escapes: true,
    max_transaction_statements: Some(500),
    merge_methods: &[Merge, DeleteInsert, SwitchMerge],
    layout: LayoutSupport {
        // A clustering key is billed for as long as the table changes. Rows are inserted in the key's order instead.
        clusters_by_key: false,
        max_cluster_columns: usize::MAX,
        can_cluster: |_| true,
        refuse_partitions: refuse_buckets,
        partitions_by_clustering: true,
    },
};

/// A table with this option that is also transient is not billed for after it is dropped.
const NO_TIME_TRAVEL: &str = "DATA_RETENTION_TIME_IN_DAYS = 0";

impl Dialect for Snowflake {
    fn capabilities(&self) -> &Capabilities {
        &CAPABILITIES
    }

    fn type_name(&self, kind: ColumnKind) -> String {
        match kind {
            ColumnKind::Timestamp => "TIMESTAMP_NTZ".into(),
            ColumnKind::TimestampTz => "TIMESTAMP_TZ".into(),
            ColumnKind::List(_) => "ARRAY".into(),
            ColumnKind::NativeJson => "VARIANT".into(),
            kind => standard_type(kind),
        }
    }

    fn stored_kind(&self, kind: ColumnKind) -> ColumnKind {
        match kind {
            ColumnKind::Int16 | ColumnKind::Int32 => ColumnKind::Int64,
            ColumnKind::Float32 => ColumnKind::Float64,
            // Snowflake's largest scale is 37.
            ColumnKind::Decimal { scale: 38, .. } => ColumnKind::Text,
            // The elements of an ARRAY have JSON's types.
            ColumnKind::List(Element::Date | Element::Timestamp | Element::TimestampTz) => {
                ColumnKind::List(Element::Text)
            }
            kind => text_if_unsupported(kind),
        }
    }

    /// Metadata columns are upper case, so that users can query them without quotes.
    fn column_name(&self, name: &str) -> String {
        if metadata::RESERVED.contains(&name) { name.to_uppercase() } else { name.into() }
    }

    fn metadata_column_name(&self, name: &str) -> String {
        name.to_uppercase()
    }

    fn list(&self, elements: &str, _: ColumnKind) -> String {
        format!("ARRAY_CONSTRUCT({elements})")
    }

    fn json_text(&self, value: &str, _: ColumnKind) -> String {
        format!("TO_JSON({value})")
    }

    fn parse(&self, text: &str, kind: ColumnKind) -> String {
        if kind == ColumnKind::NativeJson { format!("PARSE_JSON({text})") } else { self.cast(text, kind) }
    }

    fn unhex(&self, text: &str) -> String {
        format!("HEX_DECODE_BINARY({text})")
    }

    /// Query results have only a float's first ten digits.
    fn lossless(&self, value: &str, kind: ColumnKind) -> String {
        if kind == ColumnKind::Float64 {
            format!("TRIM(TO_VARCHAR({value}, 'S9.9999999999999999EEEEE'))")
        } else if kind.is_nested() {
            self.json_text(value, kind)
        } else {
            value.into()
        }
    }

    fn create_staging_table(&self, staging_table: &StagingTable) -> Option<String> {
        let columns =
            staging_table.columns.iter().map(|column| format!("{} {}", column.name, self.type_name(column.kind)));
        Some(format!("CREATE TRANSIENT TABLE {} ({}) {NO_TIME_TRAVEL}", self.table(&staging_table.name), list(columns)))
    }

    fn copy_into(&self, staging_table: &StagingTable, prefix: &str) -> Option<String> {
        Some(format!(
            "COPY INTO {} FROM @{}/{}/{prefix} \
             FILE_FORMAT = (TYPE = PARQUET USE_LOGICAL_TYPE = TRUE BINARY_AS_TEXT = FALSE USE_VECTORIZED_SCANNER = TRUE) \
             MATCH_BY_COLUMN_NAME = CASE_INSENSITIVE",
            self.table(&staging_table.name),
            self.settings.stage,
            staging_table.name.name
        ))
    }

    fn create_scratch_as(&self, name: &TableName, select: &str) -> String {
        format!("CREATE TRANSIENT TABLE {} {NO_TIME_TRAVEL} AS {select}", self.table(name))
    }

    fn create(&self, table: &Dml) -> String {
        let cluster_by = cluster_by(table).map(|clause| format!(" {clause}")).unwrap_or_default();
        format!("CREATE TABLE {} ({}){cluster_by}", table.name(), table.definitions())
    }

    /// Snowflake then rewrites the table in the background.
    fn recluster(&self, table: &Dml) -> (Option<String>, Vec<String>) {
        let alter = |action: String| format!("ALTER TABLE {} {action}", table.name());
        (Some(alter("DROP CLUSTERING KEY".into())), cluster_by(table).into_iter().map(alter).collect())
    }

    /// Micro-partitions are filled in the order of insertion, so sorted rows let a later merge skip most of them.
    fn overwrite(&self, table: &Dml, rows: &str, _: &TableName) -> Vec<String> {
        let sorted_by = distinct(table.layout.indexes().into_iter().chain(table.key.iter().copied()));
        let mut insert = table.insert(rows);
        if !sorted_by.is_empty() {
            insert += &format!(" ORDER BY {}", list(sorted_by.iter().map(|index| format!("tr_new.c{index}"))));
        }
        vec![format!("DELETE FROM {} WHERE 1 = 1", table.name()), insert]
    }
}

fn cluster_by(table: &Dml) -> Option<String> {
    let truncated = |&(transform, index): &(Transform, usize)| match transform.time_unit() {
        Some(unit) => format!("DATE_TRUNC('{unit}', {})", table.column(index)),
        None => table.column(index),
    };
    let mut parts: Vec<_> = table.layout.partition_by.iter().map(truncated).collect();
    for column in table.layout.cluster_by.iter().map(|&index| table.column(index)) {
        if !parts.contains(&column) {
            parts.push(column);
        }
    }
    (!parts.is_empty()).then(|| format!("CLUSTER BY ({})", list(parts)))
}
