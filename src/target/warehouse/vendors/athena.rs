//! Athena, with Iceberg tables in Glue. A staging table is an external table over files in S3.
//!
//! DDL uses Hive's syntax and queries use Trino's. The two differ in their quotes and their type names.

use std::sync::Arc;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use serde_json::{Value as Json, json};
use uuid::Uuid;

use super::aws::{Aws, Service};
use crate::{
    model::{ColumnKind, MergeMethod, Reason, Result, TableName, Warehouse, warehouse},
    target::{
        layout::Limits,
        warehouse::{
            Client, ColumnDef, Dialect, QueryResult, StagingTable, TextRow,
            cells::kind_of,
            client::{PAGE_BYTES, classify_error, row_bytes, vendor_error},
            dialect::{COMMON_ERA, Capabilities, list, standard_type, text_if_unsupported},
            dml::Dml,
            http::{cell, items, poll, text},
            staging_location::StagingLocation,
        },
    },
};

const FIRST_PAGE_ROWS: usize = 16;
const MAX_PAGE_ROWS: usize = 1000;

/// A page's token, and how many rows to ask for.
type NextPage = (String, usize);

const NAME: &str = "Athena";

const CAPABILITIES: Capabilities = Capabilities {
    limits: Limits { name: NAME, day_range: COMMON_ERA, max_value_bytes: 32_000_000, ..Limits::PARQUET },
    quotes: ('"', '"'),
    backslash_escapes: false,
    max_transaction_statements: None,
    merge_methods: &[MergeMethod::Merge],
};

pub struct Athena {
    aws: Aws,
    settings: warehouse::Athena,
    staging_location: StagingLocation,
}

impl Athena {
    pub fn new(settings: &warehouse::Athena, warehouse: &Warehouse) -> Result<Self> {
        let service = Service { vendor: NAME, name: "athena", target: "AmazonAthena" };
        Ok(Self {
            staging_location: StagingLocation::open(warehouse, NAME, Some("s3://"))?,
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
            let mut description = self.aws.call("GetQueryExecution", json!({"QueryExecutionId": id})).await?;
            let status = description.pointer_mut("/QueryExecution/Status").map(Json::take);
            Ok(status.filter(|status| !["QUEUED", "RUNNING"].contains(&text(&status["State"]))))
        });
        let status = status.await?;
        match text(&status["StateChangeReason"]) {
            _ if status["State"] == "SUCCEEDED" => Ok(id),
            message if status["AthenaError"]["Retryable"] == true => {
                Err(vendor_error(NAME, Reason::ServerBusy, message))
            }
            // Glue says "Database", and Trino says "Schema".
            message
                if (message.contains("Database") || message.contains("Schema")) && message.contains("not found") =>
            {
                Err(vendor_error(NAME, Reason::TableNotFound, message))
            }
            message => Err(classify_error(NAME, message)),
        }
    }

    /// Athena's page size is in rows, however wide. So the first page is short, and each page's widest row sizes the
    /// next.
    async fn page(
        &self,
        id: &str,
        next: Option<NextPage>,
    ) -> Result<(Vec<ColumnDef>, (Vec<TextRow>, Option<NextPage>))> {
        let (token, length) = next.map_or((None, FIRST_PAGE_ROWS), |(token, length)| (Some(token), length));
        let has_names = token.is_none();
        let request = json!({"QueryExecutionId": id, "NextToken": token, "MaxResults": length});
        let page = self.aws.call("GetQueryResults", request).await?;
        let column_def = |column: &Json| {
            let kind = match text(&column["Type"]) {
                "float" => ColumnKind::Float32,
                "decimal" => kind_of(&format!("decimal({}, {})", text(&column["Precision"]), text(&column["Scale"]))),
                other => kind_of(other),
            };
            ColumnDef::new(text(&column["Name"]), kind)
        };
        let columns = items(&page["ResultSet"]["ResultSetMetadata"]["ColumnInfo"]).iter().map(column_def).collect();
        let read = |row: &Json| items(&row["Data"]).iter().map(|value| cell(&value["VarCharValue"])).collect();
        let rows: Vec<TextRow> = items(&page["ResultSet"]["Rows"]).iter().skip(has_names.into()).map(read).collect();
        let widest = rows.iter().map(|row| row_bytes(row)).max();
        let length = widest.map_or(length, |widest| (PAGE_BYTES / widest.max(1)).clamp(1, MAX_PAGE_ROWS));
        Ok((columns, (rows, cell(&page["NextToken"]).map(|token| (token, length)))))
    }

    /// Picks a unique folder for a table, because the folder of a dropped table may not be empty.
    fn folder(&self, table: &TableName) -> String {
        let plain = |name: &str| name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let root = self.settings.location.trim_end_matches('/');
        let schema = plain(&table.schema);
        let name = plain(&table.name);
        self.string(&format!("{root}/{schema}/{name}-{:08x}/", fastrand::u32(..)))
    }
}

fn hive_name(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

fn hive_table(table: &TableName) -> String {
    format!("{}.{}", hive_name(&table.schema), hive_name(&table.name))
}

fn hive_column(ColumnDef { name, kind }: &ColumnDef) -> String {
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

    async fn query(self: Arc<Self>, sql: &str) -> Result<QueryResult> {
        let id = self.run(sql, Uuid::new_v4()).await?;
        let (columns, first) = self.page(&id, None).await?;
        Ok(QueryResult::paged(columns, first, move |token| {
            let this = self.clone();
            let id = id.clone();
            async move { Ok(this.page(&id, Some(token)).await?.1) }
        }))
    }

    /// Resending the token waits for the existing execution. If there is none, it starts one, which is harmless.
    async fn wait_for_statement(&self, sql: &str, id: Uuid) -> Result<()> {
        match self.run(sql, id).await {
            Err(error) if error.reason == Reason::Unreachable => Err(error),
            _ => Ok(()),
        }
    }

    async fn upload(&self, staging_table: &StagingTable, file: &str, rows: Vec<RecordBatch>) -> Result<()> {
        self.staging_location.put(staging_table, file, rows).await
    }

    async fn delete_files(&self, staging_table: &TableName) -> Result<()> {
        self.staging_location.discard(staging_table).await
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
        let name = hive_table(table.name);
        let columns = list(table.columns.iter().map(hive_column));
        format!(
            "CREATE TABLE {name} ({columns}) LOCATION {} TBLPROPERTIES ('table_type' = 'ICEBERG')",
            self.folder(table.name)
        )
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
