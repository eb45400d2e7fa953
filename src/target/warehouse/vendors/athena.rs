//! Athena, with Iceberg tables in Glue. A stage is an external table over files in S3.
//!
//! Its DDL is Hive's and its queries are Trino's, with other quotes and other names for the types.

use std::sync::Arc;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use serde_json::{Value as Json, json};
use uuid::Uuid;

use super::aws::{Aws, Service};
use crate::{
    model::{ColumnKind, MergeMethod, Reason, Result, TableName, Warehouse, warehouse},
    target::{
        plain::Limits,
        warehouse::{
            Answer, Cells, Client, Dialect, Heading, Stage,
            cells::kind_of,
            client::{PAGE_BYTES, refusal, refused, weight},
            dialect::{COMMON_ERA, Traits, list, standard_type, textual},
            dml::Dml,
            files::Staging,
            http::{cell, items, poll, text},
        },
    },
};

const FIRST_PAGE: usize = 16;
const LONGEST_PAGE: usize = 1000;

/// A page's token, and how many rows to ask for.
type Next = (String, usize);

const NAME: &str = "Athena";

const TRAITS: Traits = Traits {
    limits: Limits { name: NAME, days: COMMON_ERA, longest: 32_000_000, ..Limits::PARQUET },
    quotes: ('"', '"'),
    backslashes: false,
    transaction: None,
    methods: &[MergeMethod::Merge],
};

pub struct Athena {
    aws: Aws,
    settings: warehouse::Athena,
    staging: Staging,
}

impl Athena {
    pub fn new(settings: &warehouse::Athena, warehouse: &Warehouse) -> Result<Self> {
        let service = Service { vendor: NAME, name: "athena", target: "AmazonAthena" };
        Ok(Self {
            staging: Staging::open(warehouse, NAME, Some("s3://"))?,
            aws: Aws::new(service, &settings.region, settings.endpoint.as_ref(), warehouse)?,
            settings: settings.clone(),
        })
    }

    /// Returns the execution's id.
    async fn run(&self, sql: &str, id: Uuid) -> Result<String> {
        let request = json!({
            "QueryString": sql,
            "ClientRequestToken": id.to_string(),
            "WorkGroup": self.settings.work_group,
            "ResultConfiguration": self.settings.output_location.as_ref().map(|url| json!({"OutputLocation": url})),
        });
        let id = text(&self.aws.call("StartQueryExecution", request).await?["QueryExecutionId"]).to_owned();
        let status = poll(|| async {
            let mut about = self.aws.call("GetQueryExecution", json!({"QueryExecutionId": id})).await?;
            let status = about.pointer_mut("/QueryExecution/Status").map(Json::take);
            Ok(status.filter(|status| !["QUEUED", "RUNNING"].contains(&text(&status["State"]))))
        });
        let status = status.await?;
        match text(&status["StateChangeReason"]) {
            _ if status["State"] == "SUCCEEDED" => Ok(id),
            said if status["AthenaError"]["Retryable"] == true => Err(refused(NAME, Reason::ServerBusy, said)),
            // Glue's word for it, and Trino's.
            said if (said.contains("Database") || said.contains("Schema")) && said.contains("not found") => {
                Err(refused(NAME, Reason::TableNotFound, said))
            }
            said => Err(refusal(NAME, said)),
        }
    }

    /// Athena pages by rows, however wide they are. So the first page is short, and each sets the length of the next.
    async fn page(&self, id: &str, next: Option<Next>) -> Result<(Vec<Heading>, (Vec<Cells>, Option<Next>))> {
        let (token, length) = next.map_or((None, FIRST_PAGE), |(token, length)| (Some(token), length));
        let has_names = token.is_none();
        let request = json!({"QueryExecutionId": id, "NextToken": token, "MaxResults": length});
        let page = self.aws.call("GetQueryResults", request).await?;
        let heading = |column: &Json| {
            let kind = match text(&column["Type"]) {
                "float" => ColumnKind::Float32,
                "decimal" => kind_of(&format!("decimal({}, {})", text(&column["Precision"]), text(&column["Scale"]))),
                other => kind_of(other),
            };
            Heading::new(text(&column["Name"]), kind)
        };
        let columns = items(&page["ResultSet"]["ResultSetMetadata"]["ColumnInfo"]).iter().map(heading).collect();
        let read = |row: &Json| items(&row["Data"]).iter().map(|value| cell(&value["VarCharValue"])).collect();
        let rows: Vec<Cells> = items(&page["ResultSet"]["Rows"]).iter().skip(has_names.into()).map(read).collect();
        let widest = rows.iter().map(|row| weight(row)).max();
        let length = widest.map_or(length, |widest| (PAGE_BYTES / widest.max(1)).clamp(1, LONGEST_PAGE));
        Ok((columns, (rows, cell(&page["NextToken"]).map(|token| (token, length)))))
    }

    /// A new folder, since one that a dropped table had may not be empty.
    fn folder(&self, table: &TableName) -> String {
        let plain = |name: &str| name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let (root, schema, name) =
            (self.settings.location.trim_end_matches('/'), plain(&table.schema), plain(&table.name));
        self.string(&format!("{root}/{schema}/{name}-{:08x}/", fastrand::u32(..)))
    }
}

fn hive_name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

fn hive_table(table: &TableName) -> String {
    format!("{}.{}", hive_name(&table.schema), hive_name(&table.name))
}

fn hive_column(Heading { name, kind }: &Heading) -> String {
    let sql_type = match kind {
        ColumnKind::Int32 => "INT".into(),
        ColumnKind::Float32 => "FLOAT".into(),
        ColumnKind::Float64 => "DOUBLE".into(),
        ColumnKind::TimestampTz => "TIMESTAMP".into(),
        ColumnKind::Bytes => "BINARY".into(),
        ColumnKind::Text => "STRING".into(),
        kind => standard_type(*kind),
    };
    format!("{} {sql_type}", hive_name(name))
}

#[async_trait]
impl Client for Athena {
    async fn execute(&self, sql: &str, id: Uuid) -> Result<()> {
        self.run(sql, id).await.map(drop)
    }

    async fn query(self: Arc<Self>, sql: &str) -> Result<Answer> {
        let id = self.run(sql, Uuid::new_v4()).await?;
        let (columns, first) = self.page(&id, None).await?;
        Ok(Answer::paged(columns, first, move |token| {
            let (this, id) = (self.clone(), id.clone());
            async move { Ok(this.page(&id, Some(token)).await?.1) }
        }))
    }

    /// The same token joins the execution, or else starts it, which does no harm.
    async fn settle(&self, sql: &str, id: Uuid) -> Result<()> {
        match self.run(sql, id).await {
            Err(error) if error.reason == Reason::Unreachable => Err(error),
            _ => Ok(()),
        }
    }

    async fn send(&self, stage: &Stage, file: &str, rows: Vec<RecordBatch>) -> Result<()> {
        self.staging.put(stage, file, rows).await
    }

    async fn discard(&self, stage: &TableName) -> Result<()> {
        self.staging.discard(stage).await
    }
}

impl Dialect for Athena {
    fn traits(&self) -> &Traits {
        &TRAITS
    }

    fn type_name(&self, kind: ColumnKind) -> String {
        match kind {
            ColumnKind::Float64 => "DOUBLE".into(),
            ColumnKind::Timestamp | ColumnKind::TimestampTz => "TIMESTAMP(6)".into(),
            kind => standard_type(kind),
        }
    }

    fn stored(&self, kind: ColumnKind) -> ColumnKind {
        match kind {
            ColumnKind::Int16 => ColumnKind::Int32,
            ColumnKind::Time => ColumnKind::Text,
            kind => textual(kind),
        }
    }

    /// An external table would round timestamps to milliseconds.
    fn staged(&self, kind: ColumnKind) -> ColumnKind {
        if matches!(kind, ColumnKind::Timestamp | ColumnKind::TimestampTz) { ColumnKind::Text } else { kind }
    }

    fn parse(&self, text: &str, kind: ColumnKind) -> String {
        self.cast(
            &if kind == ColumnKind::TimestampTz { format!("replace({text}, '+00', '')") } else { text.into() },
            kind,
        )
    }

    fn create_schema(&self, schema: &str) -> String {
        format!("CREATE SCHEMA IF NOT EXISTS {}", hive_name(schema))
    }

    fn create(&self, table: &Dml) -> String {
        let (name, columns) = (hive_table(table.name), list(table.columns.iter().map(hive_column)));
        format!(
            "CREATE TABLE {name} ({columns}) LOCATION {} TBLPROPERTIES ('table_type' = 'ICEBERG')",
            self.folder(table.name)
        )
    }

    fn create_stage(&self, stage: &Stage) -> Option<String> {
        let (name, columns) = (hive_table(&stage.name), list(stage.columns.iter().map(hive_column)));
        let folder = self.string(&self.staging.url(&stage.name));
        Some(format!("CREATE EXTERNAL TABLE {name} ({columns}) STORED AS PARQUET LOCATION {folder}"))
    }

    fn create_as(&self, name: &TableName, select: &str) -> String {
        let properties = format!("table_type = 'ICEBERG', is_external = false, location = {}", self.folder(name));
        format!("CREATE TABLE {} WITH ({properties}) AS {select}", self.table(name))
    }

    fn drop_table(&self, name: &TableName) -> String {
        format!("DROP TABLE IF EXISTS {}", hive_table(name))
    }

    fn add_column(&self, table: &TableName, column: &Heading, _: bool) -> String {
        format!("ALTER TABLE {} ADD COLUMNS ({})", hive_table(table), hive_column(column))
    }

    fn drop_column(&self, table: &TableName, column: &str) -> String {
        format!("ALTER TABLE {} DROP COLUMN {}", hive_table(table), hive_name(column))
    }

    fn rename_column(&self, table: &TableName, from: &Heading, to: &str) -> String {
        let to = hive_column(&Heading::new(to, from.kind));
        format!("ALTER TABLE {} CHANGE COLUMN {} {to}", hive_table(table), hive_name(&from.name))
    }

    /// One MERGE is the only way to delete and insert in one commit. All old rows match one extra row of the source,
    /// by an equality, so that the join is not a product.
    fn overwrite(&self, table: &Dml, rows: &str, _: &TableName) -> Vec<String> {
        let new = table.each(|at| format!("q.c{at} AS c{at}"));
        let extra = table.each(|at| format!("NULL AS c{at}"));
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
