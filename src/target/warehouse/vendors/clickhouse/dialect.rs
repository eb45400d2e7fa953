//! ClickHouse's SQL. It has no MERGE, so a table with a key is a ReplacingMergeTree, and a delete inserts a tombstone.

use super::{ClickHouse, NAME};
use crate::{
    model::{ColumnKind, MergeMethod, TableName, Transform, metadata},
    target::{
        layout::Limits,
        warehouse::{
            Dialect,
            commit_log::CommitStep,
            dialect::{Alteration, Capabilities, list, text_if_unsupported},
            dml::{Dml, IS_DELETE, TOMBSTONE},
            layout_columns::{LayoutSupport, distinct},
        },
    },
};

const CAPABILITIES: Capabilities = Capabilities {
    // The years 1900 to 2299.
    limits: Limits { name: NAME, day_range: -25_567..=120_529, ..Limits::PARQUET },
    quotes: ('`', '`'),
    backslash_escapes: true,
    max_transaction_statements: None,
    merge_methods: &[MergeMethod::InsertOnConflict],
    layout: LayoutSupport {
        // The key always ends the sorting key.
        clusters_by_key: false,
        max_cluster_columns: usize::MAX,
        can_cluster: |kind| !matches!(kind, ColumnKind::Float32 | ColumnKind::Float64),
        refuse_partitions: |_| None,
        partitions_by_clustering: false,
    },
};

impl Dialect for ClickHouse {
    fn capabilities(&self) -> &Capabilities {
        &CAPABILITIES
    }

    fn type_name(&self, kind: ColumnKind) -> String {
        match kind.element() {
            // An array cannot be Nullable.
            Some(element) => format!("Array({})", self.type_name(element)),
            None => format!("Nullable({})", plain_type(kind)),
        }
    }

    fn stored_kind(&self, kind: ColumnKind) -> ColumnKind {
        if kind == ColumnKind::Time { ColumnKind::Text } else { text_if_unsupported(kind) }
    }

    fn column_type(&self, kind: ColumnKind, is_key: bool) -> String {
        if is_key { plain_type(kind) } else { self.type_name(kind) }
    }

    fn is_implicit(&self, column: &str) -> bool {
        column == TOMBSTONE
    }

    fn ident(&self, name: &str) -> String {
        format!("`{}`", name.replace('\\', "\\\\").replace('`', "\\`"))
    }

    fn has_null_lists(&self) -> bool {
        false
    }

    fn list(&self, elements: &str, kind: ColumnKind) -> String {
        self.cast(&format!("[{elements}]"), kind)
    }

    /// The elements are cast first, because ClickHouse writes NaN and the infinities as `null`.
    fn json_text(&self, value: &str, _: ColumnKind) -> String {
        format!("toJSONString({})", self.cast(value, ColumnKind::list_of(ColumnKind::Text)))
    }

    /// A row that has no array, such as a delete, gets an empty one.
    fn cast(&self, value: &str, kind: ColumnKind) -> String {
        format!("CAST({} AS {})", if value == "NULL" && kind.is_nested() { "[]" } else { value }, self.type_name(kind))
    }

    /// Older servers cannot parse a UTC offset. It is safe to remove, because the column's time zone is UTC.
    fn parse(&self, text: &str, kind: ColumnKind) -> String {
        self.cast(
            &if kind == ColumnKind::TimestampTz { format!("replaceOne({text}, '+00', '')") } else { text.into() },
            kind,
        )
    }

    fn unhex(&self, text: &str) -> String {
        format!("unhex({text})")
    }

    fn lossless(&self, value: &str, kind: ColumnKind) -> String {
        match kind {
            ColumnKind::Bytes => format!("hex({value})"),
            ColumnKind::List(_) => self.json_text(value, kind),
            _ => value.into(),
        }
    }

    fn create_schema(&self, schema: &str) -> String {
        format!("CREATE DATABASE IF NOT EXISTS {}", self.ident(schema))
    }

    fn drop_schema(&self, schema: &str) -> Option<String> {
        Some(format!("DROP DATABASE IF EXISTS {} SYNC", self.ident(schema)))
    }

    fn list_schemas(&self) -> String {
        "SELECT name FROM system.databases".into()
    }

    fn list_tables(&self, schema: &str) -> String {
        format!("SELECT name FROM system.tables WHERE database = {}", self.string(schema))
    }

    fn create(&self, table: &Dml) -> String {
        let mut columns = table.definitions();
        if !table.key.is_empty() {
            // The version column of a ReplacingMergeTree cannot be Nullable.
            let version = format!("{} {}", self.ident(metadata::LOADED_AT), self.type_name(ColumnKind::TimestampTz));
            columns =
                columns.replace(&version, &format!("{} {}", metadata::LOADED_AT, plain_type(ColumnKind::TimestampTz)));
            columns += &format!(", {TOMBSTONE} UInt8 DEFAULT 0");
        }
        format!("CREATE TABLE {} ({columns}) ENGINE = {}", table.name(), engine(table))
    }

    fn create_as(&self, name: &TableName, select: &str) -> String {
        format!("CREATE TABLE {} ENGINE = MergeTree ORDER BY tuple() AS {select}", self.table(name))
    }

    fn drop_table(&self, name: &TableName) -> String {
        format!("DROP TABLE IF EXISTS {} SYNC", self.table(name))
    }

    fn can_alter_in_place(&self, alteration: Alteration) -> bool {
        !alteration.touches_key && !alteration.changes_layout && !alteration.renames_layout_column
    }

    fn versions_rows_by_loaded_at(&self) -> bool {
        true
    }

    fn can_update_layout_columns(&self) -> bool {
        false
    }

    /// A row replaces only one in its own partition that has its whole sorting key. So a row that is deleted or that
    /// moves needs a tombstone at its old place. The tombstone has the old row's version, so that it wins over that row
    /// by being later, and loses to the new row in a query that merges all partitions.
    fn with_moved_rows(&self, table: &Dml, movable: &[usize], rows: &str) -> String {
        let version = table.columns.iter().position(|column| column.name == metadata::LOADED_AT);
        let kept = distinct(table.key.iter().chain(movable).copied().chain(version));
        let old_rows = format!(
            "SELECT {} FROM {} q WHERE ({}) IN (SELECT {} FROM ({rows}) tr_new)",
            list(kept.iter().map(|&index| format!("q.{} AS tr_{index}", table.column(index)))),
            table.name(),
            list(table.key.iter().map(|&index| format!("q.{}", table.column(index)))),
            list(table.key.iter().map(|index| format!("tr_new.c{index}"))),
        );
        let tombstone = table.map_columns(|index| match kept.contains(&index) {
            true => format!("tr_old.tr_{index}"),
            false => self.literal(table.columns[index].kind, None),
        });
        let is_equal = |index: &usize| format!("tr_old.tr_{index} = tr_new.c{index}");
        let is_same = |index: &usize| {
            format!("ifNull({}, tr_old.tr_{index} IS NULL AND tr_new.c{index} IS NULL)", is_equal(index))
        };
        format!(
            "SELECT {}, tr_new.{IS_DELETE} AS {IS_DELETE} FROM ({rows}) tr_new WHERE tr_new.{IS_DELETE} = 0 UNION ALL \
             SELECT {tombstone}, 1 FROM ({old_rows}) tr_old INNER JOIN ({rows}) tr_new ON {} \
             WHERE tr_new.{IS_DELETE} = 1 OR NOT ({})",
            table.map_columns(|index| format!("tr_new.c{index} AS c{index}")),
            table.key.iter().map(is_equal).collect::<Vec<_>>().join(" AND "),
            movable.iter().map(is_same).collect::<Vec<_>>().join(" AND "),
        )
    }

    fn update_all(&self, table: &TableName, assignments: &str) -> String {
        format!("ALTER TABLE {} UPDATE {assignments} WHERE 1", self.table(table))
    }

    fn overwrite(&self, table: &Dml, rows: &str, temp_table: &TableName) -> Vec<String> {
        let (name, copy) = (table.name(), Dml { name: temp_table, ..*table });
        let replace = match table.layout.partition_by.is_empty() {
            true => format!("ALTER TABLE {name} REPLACE PARTITION tuple() FROM {}", copy.name()),
            // Only one partition can be replaced at a time.
            false => format!("EXCHANGE TABLES {} AND {name}", copy.name()),
        };
        vec![self.drop_table(temp_table), format!("CREATE TABLE {} AS {name}", copy.name()), copy.insert(rows), replace]
    }

    fn insert_atomically(&self, table: &Dml, rows: &str, temp_table: &TableName) -> Vec<String> {
        let mut statements = self.overwrite(table, rows, temp_table);
        statements.pop();
        statements.push(format!("ALTER TABLE {} ATTACH PARTITION ALL FROM {}", table.name(), self.table(temp_table)));
        statements
    }

    fn rebuild(&self, table: &Dml, batches: &[String], temp_table: &TableName) -> Vec<CommitStep> {
        let copy = Dml { name: temp_table, ..*table };
        let exchange = format!("EXCHANGE TABLES {} AND {}", copy.name(), table.name());
        let inserts = batches.iter().map(|rows| copy.insert(rows));
        vec![CommitStep::dml(
            [self.drop_table(temp_table), self.create(&copy)].into_iter().chain(inserts).chain([exchange]).collect(),
        )]
    }

    /// An insert of several blocks can be applied partly, so its rows are deleted before it is repeated.
    fn append(&self, table: &Dml, rows: &str, ours: &str) -> CommitStep {
        CommitStep {
            undo: Some(format!("ALTER TABLE {} DELETE WHERE {ours}", table.name())),
            ..CommitStep::dml(vec![table.insert(rows)])
        }
    }
}

fn plain_type(kind: ColumnKind) -> String {
    match kind {
        ColumnKind::Bool
        | ColumnKind::Int16
        | ColumnKind::Int32
        | ColumnKind::Int64
        | ColumnKind::Float32
        | ColumnKind::Float64 => format!("{kind:?}"),
        ColumnKind::Decimal { precision, scale } => format!("Decimal({precision}, {scale})"),
        ColumnKind::Date => "Date32".into(),
        // Without a time zone, values would be shown in the server's.
        ColumnKind::Timestamp | ColumnKind::TimestampTz => "DateTime64(6, 'UTC')".into(),
        _ => "String".into(),
    }
}

fn engine(table: &Dml) -> String {
    let mut engine = match table.key {
        [] => "MergeTree".into(),
        _ => format!("ReplacingMergeTree({}, {TOMBSTONE})", metadata::LOADED_AT),
    };
    let partition = |&(transform, index): &(Transform, usize)| {
        let column = table.column(index);
        match transform {
            Transform::Identity => column,
            Transform::Year => format!("toYear({column})"),
            Transform::Month => format!("toYYYYMM({column})"),
            Transform::Day => format!("toYYYYMMDD({column})"),
            Transform::Hour => format!("intDiv(toYYYYMMDDhhmmss({column}), 10000)"),
            Transform::Bucket(count) => format!("cityHash64({column}) % {count}"),
        }
    };
    if !table.layout.partition_by.is_empty() {
        engine += &format!(" PARTITION BY ({})", list(table.layout.partition_by.iter().map(partition)));
    }
    engine += &match &distinct(table.layout.cluster_by.iter().chain(table.key).copied())[..] {
        [] => " ORDER BY tuple()".into(),
        indexes => format!(" ORDER BY ({})", table.names_of(indexes)),
    };
    if !table.layout.is_none() {
        engine += " SETTINGS allow_nullable_key = 1";
    }
    engine
}
