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
        plain::Limits,
        warehouse::{
            Answer, Cells, Client, Dialect, Heading, Stage,
            cells::kind_of,
            client::refusal,
            dialect::{COMMON_ERA, Traits, standard_type},
            files::Staging,
            http::{cell, items, poll, text},
        },
    },
};

const NAME: &str = "Redshift";

const TRAITS: Traits = Traits {
    limits: Limits { name: NAME, days: COMMON_ERA, longest: 65_535, ..Limits::PARQUET },
    quotes: ('"', '"'),
    backslashes: true,
    transaction: Some(40),
    // Its MERGE cannot both update and delete.
    methods: &[DeleteInsert, SwitchMerge],
};

pub struct Redshift {
    aws: Aws,
    settings: warehouse::Redshift,
    staging: Staging,
}

impl Redshift {
    pub fn new(settings: &warehouse::Redshift, warehouse: &Warehouse) -> Result<Self> {
        let service = Service { vendor: NAME, name: "redshift-data", target: "RedshiftData" };
        Ok(Self {
            staging: Staging::open(warehouse, NAME, Some("s3://"))?,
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
        let has_ended = |about: &Json| ["FINISHED", "FAILED", "ABORTED"].contains(&text(&about["Status"]));
        let about =
            poll(|| async { Ok(Some(self.aws.call("DescribeStatement", json!({"Id": id})).await?).filter(has_ended)) })
                .await?;
        match about["Error"].as_str() {
            _ if about["Status"] == "FINISHED" => Ok(id),
            error => Err(refusal(NAME, error.unwrap_or("The statement was cancelled"))),
        }
    }

    async fn page(&self, id: &str, token: Option<String>) -> Result<(Vec<Heading>, (Vec<Cells>, Option<String>))> {
        let page = self.aws.call("GetStatementResult", json!({"Id": id, "NextToken": token})).await?;
        let heading = |column: &Json| {
            let [name, precision, scale] = ["typeName", "precision", "scale"].map(|field| text(&column[field]));
            Heading::new(text(&column["name"]), kind_of(&format!("{name}({precision}, {scale})")))
        };
        let read = |field: &Json| {
            let plain =
                ["stringValue", "longValue", "doubleValue", "booleanValue"].iter().find_map(|name| cell(&field[name]));
            plain.or_else(|| cell(&field["blobValue"]).map(from_base64))
        };
        let rows = items(&page["Records"]).iter().map(|row| items(row).iter().map(read).collect()).collect();
        let next = cell(&page["NextToken"]).filter(|token| !token.is_empty());
        Ok((items(&page["ColumnMetadata"]).iter().map(heading).collect(), (rows, next)))
    }
}

#[async_trait]
impl Client for Redshift {
    async fn execute(&self, sql: &str, id: Uuid) -> Result<()> {
        self.run("ExecuteStatement", ("Sql", sql.into()), id).await.map(drop)
    }

    async fn query(self: Arc<Self>, sql: &str) -> Result<Answer> {
        let id = self.run("ExecuteStatement", ("Sql", sql.into()), Uuid::new_v4()).await?;
        let (columns, first) = self.page(&id, None).await?;
        Ok(Answer::paged(columns, first, move |token| {
            let (this, id) = (self.clone(), id.clone());
            async move { Ok(this.page(&id, Some(token)).await?.1) }
        }))
    }

    async fn transaction(&self, statements: &[String]) -> Result<()> {
        self.run("BatchExecuteStatement", ("Sqls", statements.into()), Uuid::new_v4()).await.map(drop)
    }

    async fn send(&self, stage: &Stage, file: &str, rows: Vec<RecordBatch>) -> Result<()> {
        self.staging.put(stage, file, rows).await
    }

    async fn load(&self, stage: &Stage, prefix: &str) -> Result<()> {
        let role = self.settings.iam_role.as_ref().map_or("default".into(), |role| self.string(role));
        let (table, files) = (self.table(&stage.name), self.string(&(self.staging.url(&stage.name) + prefix)));
        self.execute(&format!("COPY {table} FROM {files} IAM_ROLE {role} FORMAT AS PARQUET"), Uuid::new_v4()).await
    }

    async fn discard(&self, stage: &TableName) -> Result<()> {
        self.staging.discard(stage).await
    }
}

impl Dialect for Redshift {
    fn traits(&self) -> &Traits {
        &TRAITS
    }

    fn type_name(&self, kind: ColumnKind) -> String {
        match kind {
            ColumnKind::Bytes => "VARBYTE(65535)".into(),
            kind if kind.is_text() => "VARCHAR(65535)".into(),
            kind => standard_type(kind),
        }
    }

    /// COPY takes no time from Parquet.
    fn staged(&self, kind: ColumnKind) -> ColumnKind {
        if kind == ColumnKind::Time { ColumnKind::Text } else { kind }
    }

    /// Trailing blanks would not count.
    fn comparable(&self, value: &str, kind: ColumnKind) -> Option<String> {
        (kind == ColumnKind::Text).then(|| format!("({value} || '.')"))
    }

    fn exactly(&self, value: &str, kind: ColumnKind) -> String {
        if kind == ColumnKind::Bytes { format!("TO_HEX({value})") } else { value.into() }
    }
}
