//! Athena's SQL. DDL uses Hive's syntax and queries use Trino's. The two differ in their quotes and their type names.

use super::{Athena, NAME};
use crate::{
    model::{ColumnKind, MergeMethod, PartitionField, TableName, Transform},
    target::{
        layout::Limits,
        warehouse::{
            ColumnDef, Dialect, StagingTable,
            commit_log::CommitStep,
            dialect::{
                Alteration, COMMON_ERA, Capabilities, list, rebuild_and_rename, replacement_name, standard_type,
                text_if_unsupported,
            },
            dml::Dml,
            layout_columns::LayoutSupport,
        },
    },
};

/// How many partitions one statement may write to.
const MAX_OPEN_PARTITIONS: usize = 100;

const CAPABILITIES: Capabilities = Capabilities {
    limits: Limits {
        name: NAME,
        day_range: COMMON_ERA,
        max_text_bytes: 32_000_000,
        max_binary_bytes: 32_000_000,
        ..Limits::PARQUET
    },
    quotes: ('"', '"'),
    backslash_escapes: false,
    max_transaction_statements: None,
    merge_methods: &[MergeMethod::Merge],
    layout: LayoutSupport { refuse_partitions, ..LayoutSupport::NONE },
};

impl Athena {
    /// Picks a unique folder for a table, because the folder of a dropped table may not be empty.
    fn folder(&self, table: &TableName) -> String {
        let plain = |name: &str| name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let root = self.settings.location.trim_end_matches('/');
        let schema = plain(&table.schema);
        let name = plain(&table.name);
        self.string(&format!("{root}/{schema}/{name}-{:08x}/", fastrand::u32(..)))
    }

    fn create_in(&self, table: &Dml, folder: &str) -> String {
        let field = |&(transform, index): &(Transform, usize)| {
            PartitionField { transform, column: hive_name(&table.columns[index].name) }.to_string()
        };
        let partitions = match list(table.layout.partition_by.iter().map(field)) {
            none if none.is_empty() => none,
            fields => format!(" PARTITIONED BY ({fields})"),
        };
        let (name, columns) = (hive_table(table.name), list(table.columns.iter().map(hive_column)));
        format!(
            "CREATE TABLE {name} ({columns}){partitions} LOCATION {folder} TBLPROPERTIES ('table_type' = 'ICEBERG')"
        )
    }
}

impl Dialect for Athena {
    fn capabilities(&self) -> &Capabilities {
        &CAPABILITIES
    }

    fn type_name(&self, kind: ColumnKind) -> String {
        match kind {
            ColumnKind::Float64 => "DOUBLE".into(),
            ColumnKind::Timestamp | ColumnKind::TimestampTz => "TIMESTAMP(6)".into(),
            ColumnKind::List(element) => format!("ARRAY({})", self.type_name(element.kind())),
            kind => standard_type(kind),
        }
    }

    fn stored_kind(&self, kind: ColumnKind) -> ColumnKind {
        match kind {
            ColumnKind::Int16 => ColumnKind::Int32,
            ColumnKind::Time => ColumnKind::Text,
            kind => text_if_unsupported(kind),
        }
    }

    /// An external table would round timestamps to milliseconds.
    fn staged_kind(&self, kind: ColumnKind) -> ColumnKind {
        if matches!(kind, ColumnKind::Timestamp | ColumnKind::TimestampTz) { ColumnKind::Text } else { kind }
    }

    fn json_text(&self, value: &str, _: ColumnKind) -> String {
        format!("json_format(CAST(CAST({value} AS ARRAY(VARCHAR)) AS JSON))")
    }

    fn comparable(&self, value: &str, kind: ColumnKind) -> Option<String> {
        kind.is_nested().then(|| self.json_text(value, kind))
    }

    fn lossless(&self, value: &str, kind: ColumnKind) -> String {
        self.comparable(value, kind).unwrap_or_else(|| value.into())
    }

    fn parse(&self, text: &str, kind: ColumnKind) -> String {
        if let Some(element) = kind.element() {
            return format!("transform({text}, tr_element -> {})", self.parse("tr_element", element));
        }
        self.cast(
            &if kind == ColumnKind::TimestampTz { format!("replace({text}, '+00', '')") } else { text.into() },
            kind,
        )
    }

    fn create_schema(&self, schema: &str) -> String {
        format!("CREATE SCHEMA IF NOT EXISTS {}", hive_name(schema))
    }

    fn drop_schema(&self, schema: &str) -> Option<String> {
        Some(format!("DROP SCHEMA IF EXISTS {}", hive_name(schema)))
    }

    fn partition_limit(&self, table: &Dml) -> Option<(String, usize)> {
        let fields = &table.layout.partition_by;
        let name = |&(transform, index): &(Transform, usize)| {
            let value = match (transform, transform.time_unit()) {
                (Transform::Bucket(_), _) => return None,
                (_, Some(unit)) => format!("date_trunc('{unit}', q.c{index})"),
                (_, None) => format!("q.c{index}"),
            };
            Some(format!("COALESCE(CAST({value} AS VARCHAR), '')"))
        };
        let names: Vec<_> = fields.iter().filter_map(name).collect();
        // A margin is left because NULL and empty text have one name, but are two partitions.
        let per_statement = (MAX_OPEN_PARTITIONS - 10) / buckets(fields.iter().map(|&(transform, _)| transform));
        (!names.is_empty()).then(|| (format!("({})", names.join(" || '/' || ")), per_statement.max(1)))
    }

    fn create(&self, table: &Dml) -> String {
        self.create_in(table, &self.folder(table.name))
    }

    /// Athena cannot change a table's partitions.
    fn can_alter_in_place(&self, alteration: Alteration) -> bool {
        !alteration.changes_layout && !alteration.renames_layout_column
    }

    fn rebuild(&self, table: &Dml, batches: &[String], spare: &TableName) -> Vec<CommitStep> {
        let replacement = Dml { name: &replacement_name(table.name, spare), ..*table };
        let create = self.create_in(&replacement, &self.folder(table.name));
        let rename = format!("ALTER TABLE {} RENAME TO {}", hive_table(replacement.name), hive_table(table.name));
        rebuild_and_rename(&replacement, create, batches, table.name, rename)
    }

    fn create_staging_table(&self, staging_table: &StagingTable) -> Option<String> {
        let name = hive_table(&staging_table.name);
        let columns = list(staging_table.columns.iter().map(hive_column));
        let folder = self.string(&self.staging_location.url(&staging_table.name));
        Some(format!("CREATE EXTERNAL TABLE {name} ({columns}) STORED AS PARQUET LOCATION {folder}"))
    }

    fn create_as(&self, name: &TableName, select: &str) -> String {
        let properties = format!("table_type = 'ICEBERG', is_external = false, location = {}", self.folder(name));
        format!("CREATE TABLE {} WITH ({properties}) AS {select}", self.table(name))
    }

    fn drop_table(&self, name: &TableName) -> String {
        format!("DROP TABLE IF EXISTS {}", hive_table(name))
    }

    fn add_column(&self, table: &TableName, column: &ColumnDef, _: bool) -> String {
        format!("ALTER TABLE {} ADD COLUMNS ({})", hive_table(table), hive_column(column))
    }

    fn drop_column(&self, table: &TableName, column: &str) -> String {
        format!("ALTER TABLE {} DROP COLUMN {}", hive_table(table), hive_name(column))
    }

    fn rename_column(&self, table: &TableName, from: &ColumnDef, to: &str) -> String {
        let to = hive_column(&ColumnDef::new(to, from.kind));
        format!("ALTER TABLE {} CHANGE COLUMN {} {to}", hive_table(table), hive_name(&from.name))
    }

    /// A single MERGE is the only way to delete and insert in one commit. All old rows match one extra source row. The
    /// join condition is an equality, so that the join is not a cross product.
    fn overwrite(&self, table: &Dml, rows: &str, _: &TableName) -> Vec<String> {
        let new = table.map_columns(|index| format!("q.c{index} AS c{index}"));
        let extra = table.map_columns(|index| format!("NULL AS c{index}"));
        vec![format!(
            "MERGE INTO {} AS tr_old USING (SELECT {new}, 2 AS tr_mark FROM ({rows}) q UNION ALL SELECT {extra}, 1 AS tr_mark) \
             AS tr_new ON tr_new.tr_mark = CASE WHEN tr_old.{} IS NULL THEN 1 ELSE 1 END WHEN MATCHED THEN DELETE \
             WHEN NOT MATCHED AND tr_new.tr_mark = 2 THEN INSERT ({}) VALUES ({})",
            table.name(),
            table.column(0),
            table.names(),
            table.values()
        )]
    }
}

/// Rows cannot be split among statements by their bucket, because Athena has no function that computes it.
fn refuse_partitions(fields: &[(&PartitionField, ColumnKind)]) -> Option<String> {
    (buckets(fields.iter().map(|(field, _)| field.transform)) > MAX_OPEN_PARTITIONS)
        .then(|| format!("supports at most {MAX_OPEN_PARTITIONS} buckets in partitionBy"))
}

fn buckets(transforms: impl Iterator<Item = Transform>) -> usize {
    let count = |transform| if let Transform::Bucket(count) = transform { count as usize } else { 1 };
    transforms.map(count).fold(1, usize::saturating_mul)
}

fn hive_name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

fn hive_table(table: &TableName) -> String {
    format!("{}.{}", hive_name(&table.schema), hive_name(&table.name))
}

fn hive_column(ColumnDef { name, kind }: &ColumnDef) -> String {
    format!("{} {}", hive_name(name), hive_type(*kind))
}

fn hive_type(kind: ColumnKind) -> String {
    match kind {
        ColumnKind::List(element) => format!("ARRAY<{}>", hive_type(element.kind())),
        ColumnKind::Int32 => "INT".into(),
        ColumnKind::Float32 => "FLOAT".into(),
        ColumnKind::Float64 => "DOUBLE".into(),
        ColumnKind::TimestampTz => "TIMESTAMP".into(),
        ColumnKind::Bytes => "BINARY".into(),
        ColumnKind::Text => "STRING".into(),
        kind => standard_type(kind),
    }
}
