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
    model::{ColumnKind, MergeMethod::*, Result, TableName, Warehouse, warehouse},
    target::{
        layout::Limits,
        warehouse::{
            Client, ColumnDef, Dialect, QueryResult, StagingTable, TextRow,
            cells::kind_of,
            client::classify_error,
            dialect::{COMMON_ERA, Capabilities, standard_type},
            http::{cell, items, poll, text},
            staging_location::StagingLocation,
        },
    },
};

const NAME: &str = "Redshift";

const CAPABILITIES: Capabilities = Capabilities {
    limits: Limits { name: NAME, day_range: COMMON_ERA, max_value_bytes: 65_535, ..Limits::PARQUET },
    quotes: ('"', '"'),
    backslash_escapes: true,
    max_transaction_statements: Some(40),
    // Redshift's MERGE cannot both update and delete.
    merge_methods: &[DeleteInsert, SwitchMerge],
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

    async fn upload(&self, staging_table: &StagingTable, file: &str, rows: Vec<RecordBatch>) -> Result<()> {
        self.staging_location.put(staging_table, file, rows).await
    }

    async fn load(&self, staging_table: &StagingTable, prefix: &str) -> Result<()> {
        let role = self.settings.iam_role.as_ref().map_or("default".into(), |role| self.string(role));
        let table = self.table(&staging_table.name);
        let files = self.string(&(self.staging_location.url(&staging_table.name) + prefix));
        self.execute(&format!("COPY {table} FROM {files} IAM_ROLE {role} FORMAT AS PARQUET"), Uuid::new_v4()).await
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
            ColumnKind::Bytes => "VARBYTE(65535)".into(),
            kind if kind.is_text() => "VARCHAR(65535)".into(),
            kind => standard_type(kind),
        }
    }

    /// COPY cannot load a TIME from Parquet.
    fn staged_kind(&self, kind: ColumnKind) -> ColumnKind {
        if kind == ColumnKind::Time { ColumnKind::Text } else { kind }
    }

    /// Redshift ignores trailing spaces in comparisons.
    fn comparable(&self, value: &str, kind: ColumnKind) -> Option<String> {
        (kind == ColumnKind::Text).then(|| format!("({value} || '.')"))
    }

    fn lossless(&self, value: &str, kind: ColumnKind) -> String {
        if kind == ColumnKind::Bytes { format!("TO_HEX({value})") } else { value.into() }
    }
}
