//! BigQuery, over its REST API. Files are uploaded with their load jobs.

mod dialect;
mod load_jobs;

use std::{sync::Arc, time::Duration};

use arrow_array::RecordBatch;
use async_trait::async_trait;
use object_store::gcp::GoogleCloudStorageBuilder;
use serde_json::{Value as Json, json};
use url::Url;
use uuid::Uuid;

pub use self::dialect::GoogleSql;
use self::load_jobs::LoadJobs;
use super::{from_base64, no_credentials, script};
use crate::{
    model::{ColumnKind, Reason, Result, Secret, TableName, Value, Warehouse, warehouse},
    target::warehouse::{
        Client, ColumnDef, QueryResult, StagingTable, TextRow,
        auth::{Authenticator, Signer, Tokens, no_identity},
        cells::{kind_of, print},
        client::{WIDE_DECIMAL, classify_error, vendor_error},
        http::{Call, Http, Reply, RetryClass, cell, endpoint_url, invalid_target, items, poll, text},
        staging_location::parquet,
    },
};

const NAME: &str = "BigQuery";
const SCOPE: &str = "https://www.googleapis.com/auth/bigquery";

pub struct BigQuery {
    http: Http,
    url: Url,
    settings: warehouse::BigQuery,
    load_jobs: LoadJobs,
}

/// A job that has been started, as BigQuery last described it.
struct Job {
    id: String,
    description: Json,
}

impl BigQuery {
    pub fn new(settings: &warehouse::BigQuery, warehouse: &Warehouse) -> Result<Self> {
        let tokens = match &warehouse.login {
            warehouse::Login::Key(key) => service_account(key)?,
            warehouse::Login::Ambient => {
                // The builder is used only for its credential provider, which caches and renews. No bucket is accessed.
                let store = GoogleCloudStorageBuilder::from_env().with_bucket_name("unused").build();
                let provider = store.map_err(no_identity)?.credentials().clone();
                Tokens::new(move || {
                    let provider = provider.clone();
                    async move {
                        let credential = provider.get_credential().await.map_err(no_identity)?;
                        Ok((Secret::new(&credential.bearer), Duration::ZERO))
                    }
                })
            }
            _ => return Err(no_credentials()),
        };
        let classify = |reply: &Reply| {
            if reply.error_mentions(&["\"rateLimitExceeded\""]) {
                Some(RetryClass::Throttled)
            } else if reply.error_mentions(&["\"backendError\"", "\"internalError\""]) {
                Some(RetryClass::Unknown)
            } else {
                None
            }
        };
        Ok(Self {
            http: Http::new(NAME, Authenticator::Bearer(tokens), None)?.with_classifier(classify),
            url: endpoint_url(settings.endpoint.as_ref(), "https://bigquery.googleapis.com")?,
            settings: settings.clone(),
            load_jobs: LoadJobs::default(),
        })
    }

    fn get(&self, kind: &str, job: &str) -> Call {
        let path = ["bigquery", "v2", "projects", &self.settings.project, kind, job];
        Call::get(&self.url, &path).query("location", &self.settings.location)
    }

    fn job(&self, id: &str, configuration: Json) -> Json {
        let warehouse::BigQuery { project, location, .. } = &self.settings;
        json!({"jobReference": {"projectId": project, "location": location, "jobId": id}, "configuration": configuration})
    }

    /// Asks for a dataset, or for something in it.
    async fn describe(&self, path: &[&str]) -> Result<Reply> {
        let datasets = ["bigquery", "v2", "projects", &self.settings.project, "datasets"];
        self.http.send(Call::get(&self.url, &[&datasets, path].concat())).await
    }

    /// Sends a request that creates the job with this id.
    async fn start(&self, call: Call, id: String) -> Result<Job> {
        let reply = self.http.send(call.safe()).await?;
        // A 409 means that an earlier attempt of this request created the job.
        if !reply.is_success() && reply.status != 409 {
            return Err(self.http.error_from(&reply));
        }
        let description = reply.json().unwrap_or_default();
        Ok(Job { id: description["jobReference"]["jobId"].as_str().map_or(id, Into::into), description })
    }

    /// Waits for the job to finish, and returns its id if it succeeded.
    async fn finish(&self, Job { id, description }: Job) -> Result<String> {
        let job = if description["status"]["state"] == "DONE" { description } else { self.wait(&id).await? };
        let failure = &job["status"]["errorResult"];
        let message = text(&failure["message"]);
        match text(&failure["reason"]).to_lowercase().trim_start_matches("job") {
            _ if failure.is_null() => Ok(id),
            "ratelimitexceeded" | "backenderror" | "internalerror" => {
                Err(vendor_error(NAME, Reason::ServerBusy, message))
            }
            _ => Err(classify_error(NAME, message)),
        }
    }

    async fn wait(&self, id: &str) -> Result<Json> {
        poll(|| async {
            Ok(Some(self.http.json(self.get("jobs", id)).await?).filter(|job| job["status"]["state"] == "DONE"))
        })
        .await
    }

    async fn run(&self, sql: &str, id: Uuid) -> Result<String> {
        self.finish(self.start_query(sql, id).await?).await
    }

    async fn start_query(&self, sql: &str, id: Uuid) -> Result<Job> {
        let call = Call::post(&self.url, &["bigquery", "v2", "projects", &self.settings.project, "jobs"]);
        let job = self.job(&job_id(id), json!({"query": {"query": sql, "useLegacySql": false}}));
        self.start(call.json(&job), job_id(id)).await
    }

    async fn page(&self, id: &str, token: Option<String>) -> Result<(Vec<ColumnDef>, (Vec<TextRow>, Option<String>))> {
        let call =
            self.get("queries", id).query("formatOptions.useInt64Timestamp", "true").query("maxResults", "10000");
        let page = self.http.json(token.iter().fold(call, |call, token| call.query("pageToken", token))).await?;
        let columns: Vec<_> = items(&page["schema"]["fields"]).iter().map(column_def).collect();
        let read = |(value, column): (&Json, &ColumnDef)| {
            cell(&value["v"]).map(|text| match column.kind {
                ColumnKind::Bytes => from_base64(text),
                ColumnKind::TimestampTz => {
                    text.parse().ok().and_then(|micros| print(column.kind, Value::Int64(micros))).unwrap_or(text)
                }
                _ => text,
            })
        };
        let rows =
            items(&page["rows"]).iter().map(|row| items(&row["f"]).iter().zip(&columns).map(read).collect()).collect();
        Ok((columns, (rows, cell(&page["pageToken"]))))
    }
}

fn service_account(key: &Secret) -> Result<Tokens> {
    let key: Json = serde_json::from_str(key.expose())
        .map_err(|_| invalid_target("keyFrom is not a service account's JSON key"))?;
    let signer = Signer::new(text(&key["private_key"]), "The private_key in keyFrom")?;
    let url = endpoint_url(cell(&key["token_uri"]).as_ref(), "https://oauth2.googleapis.com/token")?;
    let claims = json!({"iss": key["client_email"], "scope": SCOPE, "aud": url.as_str()});
    Ok(Tokens::oauth(NAME, url, move || {
        let grant = "urn:ietf:params:oauth:grant-type:jwt-bearer".into();
        Ok(vec![("grant_type", grant), ("assertion", signer.sign(claims.clone())?)])
    }))
}

fn job_id(id: Uuid) -> String {
    format!("tailrace_{}", id.simple())
}

fn column_def(field: &Json) -> ColumnDef {
    let kind = match text(&field["type"]) {
        "INTEGER" => ColumnKind::Int64,
        "TIMESTAMP" => ColumnKind::TimestampTz,
        "NUMERIC" => ColumnKind::Decimal { precision: 38, scale: 9 },
        "BIGNUMERIC" => WIDE_DECIMAL,
        other => kind_of(other),
    };
    ColumnDef::new(text(&field["name"]), if field["mode"] == "REPEATED" { ColumnKind::list_of(kind) } else { kind })
}

#[async_trait]
impl Client for BigQuery {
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

    async fn transaction(&self, statements: &[String]) -> Result<()> {
        self.execute(&script("BEGIN TRANSACTION", statements, "COMMIT TRANSACTION"), Uuid::new_v4()).await
    }

    /// An id names one job. If it is still unused, a query that does nothing uses it up, so that the other worker cannot
    /// start its statement later.
    async fn wait_for_statement(&self, _: &str, id: Uuid) -> Result<()> {
        let job = self.start_query("SELECT 1", id).await?;
        self.wait(&job.id).await.map(drop)
    }

    /// BigQuery may answer 403 for a dataset that does not exist.
    async fn has_schema(&self, schema: &str) -> Result<Option<bool>> {
        match self.describe(&[schema]).await? {
            reply if reply.is_success() || [403, 404].contains(&reply.status) => Ok(Some(reply.is_success())),
            reply => Err(self.http.error_from(&reply)),
        }
    }

    async fn has_table(&self, table: &TableName) -> Result<Option<bool>> {
        match self.describe(&[&table.schema, "tables", &table.name]).await? {
            reply if reply.is_success() || reply.status == 404 => Ok(Some(reply.is_success())),
            reply if reply.status == 403 && self.has_schema(&table.schema).await? == Some(false) => Ok(Some(false)),
            reply => Err(self.http.error_from(&reply)),
        }
    }

    async fn layout_columns(self: Arc<Self>, table: &TableName) -> Result<Vec<String>> {
        let reply = self.describe(&[&table.schema, "tables", &table.name]).await?;
        let table = reply.json().filter(|_| reply.is_success()).ok_or_else(|| self.http.error_from(&reply))?;
        let partitioned = [&table["timePartitioning"]["field"], &table["rangePartitioning"]["field"]];
        Ok(items(&table["clustering"]["fields"]).iter().chain(partitioned).filter_map(cell).collect())
    }

    async fn upload(&self, staging_table: &StagingTable, _: &str, rows: Vec<RecordBatch>) -> Result<()> {
        self.add_load_job(&staging_table.name, parquet(rows).await?).await
    }

    async fn load(&self, staging_table: &StagingTable, _: &str) -> Result<()> {
        self.finish_load_jobs(&staging_table.name).await
    }

    async fn delete_files(&self, staging_table: &TableName) -> Result<()> {
        self.load_jobs.forget(staging_table);
        Ok(())
    }
}
