//! Redshift, over its Data API, with files in S3.

use std::sync::Arc;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use serde_json::{Value as Json, json};
use uuid::Uuid;

use super::{
    aws::{Aws, Service},
    from_base64,
};
use crate::{
    model::{ColumnKind, MergeMethod::*, PartitionField, Result, TableName, Transform, Warehouse, warehouse},
    target::{
        layout::Limits,
        warehouse::{
            Client, ColumnDef, Dialect, QueryResult, StagingTable, TextRow,
            cells::kind_of,
            client::classify_error,
            dialect::{Alteration, COMMON_ERA, Capabilities, standard_type, text_if_unsupported},
            dml::Dml,
            http::{cell, items, poll, text},
            layout_columns::{LayoutSupport, distinct},
            sliced_read::ResultLimits,
            staging_location::StagingLocation,
        },
    },
};

const NAME: &str = "Redshift";

const MAX_BINARY_BYTES: usize = 1_024_000;
const SYSTEM_COLUMNS: [&str; 9] = ["oid", "tableoid", "xmin", "cmin", "xmax", "cmax", "ctid", "insertxid", "deletexid"];

const CAPABILITIES: Capabilities = Capabilities {
    limits: Limits {
        name: NAME,
        day_range: COMMON_ERA,
        max_text_bytes: 65_535,
        max_binary_bytes: MAX_BINARY_BYTES,
        ..Limits::PARQUET
    },
    quotes: ('"', '"'),
    backslash_escapes: true,
    max_transaction_statements: Some(40),
    // Redshift's MERGE cannot both update and delete.
    merge_methods: &[DeleteInsert, SwitchMerge],
    layout: LayoutSupport {
        clusters_by_key: true,
        max_cluster_columns: 400,
        can_cluster: |kind| kind != ColumnKind::Bytes,
        refuse_partitions,
        partitions_by_clustering: true,
    },
};

pub struct Redshift {
    aws: Aws,
    settings: warehouse::Redshift,
    staging_location: StagingLocation,
}

impl Redshift {
    pub fn new(settings: &warehouse::Redshift, warehouse: &Warehouse) -> Result<Self> {
        let service = Service { vendor: NAME, name: "redshift-data", target: "RedshiftData" };
        Ok(Self {
            staging_location: StagingLocation::open(warehouse, NAME, Some("s3://"))?,
            aws: Aws::new(service, &settings.region, settings.endpoint.as_ref(), warehouse)?,
            settings: settings.clone(),
        })
    }

    /// Returns the statement's id.
    async fn run(&self, operation: &str, (field, sql): (&str, Json), id: Uuid) -> Result<String> {
        let warehouse::Redshift { database, workgroup_name, cluster_identifier, db_user, secret_arn, .. } =
            &self.settings;
        let request = json!({
            field: sql,
            "ClientToken": id.to_string(),
            "Database": database,
            "WorkgroupName": workgroup_name,
            "ClusterIdentifier": cluster_identifier,
            "DbUser": db_user,
            "SecretArn": secret_arn,
        });
        let id = text(&self.aws.call(operation, request).await?["Id"]).to_owned();
        let has_ended = |description: &Json| ["FINISHED", "FAILED", "ABORTED"].contains(&text(&description["Status"]));
        let description =
            poll(|| async { Ok(Some(self.aws.call("DescribeStatement", json!({"Id": id})).await?).filter(has_ended)) })
                .await?;
        match description["Error"].as_str() {
            _ if description["Status"] == "FINISHED" => Ok(id),
            error => Err(classify_error(NAME, error.unwrap_or("The statement was cancelled"))),
        }
    }

    async fn page(&self, id: &str, token: Option<String>) -> Result<(Vec<ColumnDef>, (Vec<TextRow>, Option<String>))> {
        let page = self.aws.call("GetStatementResult", json!({"Id": id, "NextToken": token})).await?;
        let column_def = |column: &Json| {
            let [name, precision, scale] = ["typeName", "precision", "scale"].map(|field| text(&column[field]));
            ColumnDef::new(text(&column["name"]), kind_of(&format!("{name}({precision}, {scale})")))
        };
        let read = |field: &Json| {
            let plain =
                ["stringValue", "longValue", "doubleValue", "booleanValue"].iter().find_map(|name| cell(&field[name]));
            plain.or_else(|| cell(&field["blobValue"]).map(from_base64))
        };
        let rows = items(&page["Records"]).iter().map(|row| items(row).iter().map(read).collect()).collect();
        let next = cell(&page["NextToken"]).filter(|token| !token.is_empty());
        Ok((items(&page["ColumnMetadata"]).iter().map(column_def).collect(), (rows, next)))
    }
}

#[async_trait]
impl Client for Redshift {
    async fn execute(&self, sql: &str, id: Uuid) -> Result<()> {
        self.run("ExecuteStatement", ("Sql", sql.into()), id).await.map(drop)
    }

    async fn query(self: Arc<Self>, sql: &str) -> Result<QueryResult> {
        let id = self.run("ExecuteStatement", ("Sql", sql.into()), Uuid::new_v4()).await?;
        let (columns, first) = self.page(&id, None).await?;
        Ok(QueryResult::paged(columns, first, move |token| {
            let this = self.clone();
            let id = id.clone();
            async move { Ok(this.page(&id, Some(token)).await?.1) }
        }))
    }

    async fn transaction(&self, statements: &[String]) -> Result<()> {
        self.run("BatchExecuteStatement", ("Sqls", statements.into()), Uuid::new_v4()).await.map(drop)
    }

    /// Redshift may have chosen a sort key or a distribution key by itself.
    async fn layout_columns(self: Arc<Self>, table: &TableName) -> Result<Vec<String>> {
        let query = format!(
            "SELECT column_name FROM svv_redshift_columns WHERE database_name = current_database() \
             AND schema_name = {} AND table_name = {} AND (distkey OR sortkey <> 0)",
            self.string(&table.schema),
            self.string(&table.name)
        );
        self.query(&query).await?.values().await
    }

    async fn upload(&self, staging_table: &StagingTable, file: &str, rows: Vec<RecordBatch>) -> Result<()> {
        self.staging_location.put(staging_table, file, rows).await
    }

    async fn delete_files(&self, staging_table: &TableName) -> Result<()> {
        self.staging_location.discard(staging_table).await
    }
}

impl Dialect for Redshift {
    fn capabilities(&self) -> &Capabilities {
        &CAPABILITIES
    }

    fn type_name(&self, kind: ColumnKind) -> String {
        match kind {
            ColumnKind::Bytes => format!("VARBYTE({MAX_BINARY_BYTES})"),
            ColumnKind::NativeJson => "SUPER".into(),
            kind if kind.is_text() || kind == ColumnKind::Uuid => "VARCHAR(65535)".into(),
            kind => standard_type(kind),
        }
    }

    fn stored_kind(&self, kind: ColumnKind) -> ColumnKind {
        match kind {
            ColumnKind::Uuid => kind,
            // Redshift's largest scale is 37.
            ColumnKind::Decimal { scale: 38, .. } => ColumnKind::Text,
            // A decimal of 19 digits is stored in 64 bits, which do not hold all of its values.
            ColumnKind::Decimal { precision: 19, scale } => ColumnKind::Decimal { precision: 20, scale },
            kind => text_if_unsupported(kind),
        }
    }

    /// COPY cannot load a TIME from Parquet, and Redshift has no type for UUIDs.
    fn staged_kind(&self, kind: ColumnKind) -> ColumnKind {
        if matches!(kind, ColumnKind::Time | ColumnKind::Uuid) { ColumnKind::Text } else { kind }
    }

    /// A join or a sort reserves memory for a column's declared length.
    fn column_type(&self, kind: ColumnKind, is_key: bool) -> String {
        if is_key && kind == ColumnKind::Uuid { "VARCHAR(36)".into() } else { self.type_name(kind) }
    }

    fn column_name(&self, name: &str) -> String {
        if SYSTEM_COLUMNS.contains(&name) { format!("_{name}") } else { name.into() }
    }

    fn json_text(&self, value: &str, _: ColumnKind) -> String {
        format!("JSON_SERIALIZE({value})")
    }

    fn parse(&self, text: &str, kind: ColumnKind) -> String {
        if kind == ColumnKind::NativeJson { format!("JSON_PARSE({text})") } else { self.cast(text, kind) }
    }

    /// Redshift ignores trailing spaces in comparisons.
    fn comparable(&self, value: &str, kind: ColumnKind) -> Option<String> {
        if kind.is_nested() {
            return Some(self.json_text(value, kind));
        }
        (kind == ColumnKind::Text).then(|| format!("({value} || '.')"))
    }

    fn lossless(&self, value: &str, kind: ColumnKind) -> String {
        if kind == ColumnKind::Bytes { format!("TO_HEX({value})") } else { value.into() }
    }

    /// The information schema lists only the schemas that the user owns.
    fn list_schemas(&self) -> String {
        "SELECT nspname AS name FROM pg_namespace".into()
    }

    /// The Data API returns at most 64 KB for a row, and 500 MB for a query.
    fn result_limits(&self) -> Option<ResultLimits> {
        Some(ResultLimits { row_bytes: 48_000, result_bytes: 128 << 20 })
    }

    /// The Data API takes 100 KB of SQL, and the commit log's entry needs the rest.
    fn max_transaction_bytes(&self) -> usize {
        80_000
    }

    fn create(&self, table: &Dml) -> String {
        let mut create = format!("CREATE TABLE {} ({})", table.name(), table.definitions());
        let (buckets, ranges): (Vec<_>, Vec<_>) =
            table.layout.partition_by.iter().partition(|(transform, _)| is_bucket(*transform));
        if let Some(&(_, index)) = buckets.first() {
            create += &format!(" DISTKEY ({})", table.column(index));
        }
        let sort_key = distinct(ranges.iter().map(|&(_, index)| index).chain(table.layout.cluster_by.iter().copied()));
        if !sort_key.is_empty() {
            create += &format!(" SORTKEY ({})", table.names_of(&sort_key));
        }
        create
    }

    fn copy_into(&self, staging_table: &StagingTable, prefix: &str) -> Option<String> {
        let role = self.settings.iam_role.as_ref().map_or("default".into(), |role| self.string(role));
        let table = self.table(&staging_table.name);
        let files = self.string(&(self.staging_location.url(&staging_table.name) + prefix));
        Some(format!("COPY {table} FROM {files} IAM_ROLE {role} FORMAT AS PARQUET"))
    }

    /// A column of the sort key or the distribution key cannot be dropped.
    fn can_alter_in_place(&self, alteration: Alteration) -> bool {
        !alteration.changes_layout
    }
}

fn is_bucket(transform: Transform) -> bool {
    matches!(transform, Transform::Bucket(_))
}

fn refuse_partitions(fields: &[(&PartitionField, ColumnKind)]) -> Option<String> {
    let second = fields.iter().filter(|(field, _)| is_bucket(field.transform)).nth(1);
    second.map(|_| "takes only one bucket in partitionBy, which becomes the distribution key".into())
}
