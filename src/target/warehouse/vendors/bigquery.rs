//! BigQuery, over its REST API. Files are uploaded with their load jobs.

use std::{sync::Arc, time::Duration};

use arrow_array::RecordBatch;
use async_trait::async_trait;
use object_store::gcp::GoogleCloudStorageBuilder;
use reqwest::Method;
use serde_json::{Value as Json, json};
use url::Url;
use uuid::Uuid;

use super::{from_base64, no_credentials, script};
use crate::{
    model::{ColumnKind, MergeMethod::*, Reason, Result, Secret, Value, Warehouse, warehouse},
    target::{
        layout::Limits,
        warehouse::{
            Client, ColumnDef, Dialect, QueryResult, StagingTable, TextRow,
            auth::{Authenticator, Signer, Tokens, no_identity},
            cells::{kind_of, print},
            client::{classify_error, malformed_response, vendor_error},
            dialect::{COMMON_ERA, Capabilities, standard_type, text_if_unsupported},
            http::{Call, Http, Reply, RetryClass, cell, endpoint_url, invalid_target, items, poll, text},
            staging_location::parquet,
        },
    },
};

const NAME: &str = "BigQuery";
const SCOPE: &str = "https://www.googleapis.com/auth/bigquery";
const RESERVED: [&str; 7] =
    ["_PARTITION", "_TABLE_", "_FILE_", "_ROW_TIMESTAMP", "__ROOT__", "_COLIDENTIFIER", "_CHANGE_"];

const CAPABILITIES: Capabilities = Capabilities {
    limits: Limits { name: NAME, day_range: COMMON_ERA, max_value_bytes: 100_000_000, ..Limits::PARQUET },
    quotes: ('`', '`'),
    backslash_escapes: true,
    // A transaction can change at most 100 tables.
    max_transaction_statements: Some(100),
    merge_methods: &[Merge, DeleteInsert, SwitchMerge],
};

pub struct BigQuery {
    http: Http,
    url: Url,
    settings: warehouse::BigQuery,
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

    /// Sends a request that creates a job, and waits for the job to finish. Returns the job's id.
    async fn complete(&self, call: Call, id: String) -> Result<String> {
        let reply = self.http.send(call.safe()).await?;
        // A 409 means that an earlier attempt of this request created the job.
        if !reply.is_success() && reply.status != 409 {
            return Err(self.http.error_from(&reply));
        }
        let first = reply.json().unwrap_or_default();
        let id = first["jobReference"]["jobId"].as_str().map_or(id, Into::into);
        let job = if first["status"]["state"] == "DONE" { first } else { self.wait(&id).await? };
        let failure = &job["status"]["errorResult"];
        let reason = text(&failure["reason"]).to_lowercase();
        let message = text(&failure["message"]);
        match reason.trim_start_matches("job") {
            _ if failure.is_null() => Ok(id),
            "ratelimitexceeded" | "backenderror" | "internalerror" => {
                Err(vendor_error(NAME, Reason::ServerBusy, message))
            }
            "notfound" => Err(vendor_error(NAME, Reason::TableNotFound, message)),
            // BigQuery reports a missing dataset this way.
            _ if message.contains("or perhaps it does not exist") => {
                Err(vendor_error(NAME, Reason::TableNotFound, message))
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
        let call = Call::post(&self.url, &["bigquery", "v2", "projects", &self.settings.project, "jobs"]);
        let job = self.job(&job_id(id), json!({"query": {"query": sql, "useLegacySql": false}}));
        self.complete(call.json(&job), job_id(id)).await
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
        _ if field["mode"] == "REPEATED" => ColumnKind::Other,
        "INTEGER" => ColumnKind::Int64,
        "TIMESTAMP" => ColumnKind::TimestampTz,
        "NUMERIC" => ColumnKind::Decimal { precision: 38, scale: 9 },
        other => kind_of(other),
    };
    ColumnDef::new(text(&field["name"]), kind)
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

    async fn wait_for_statement(&self, _: &str, id: Uuid) -> Result<()> {
        if self.http.send(self.get("jobs", &job_id(id))).await?.is_success() {
            self.wait(&job_id(id)).await?;
        }
        Ok(())
    }

    async fn upload(&self, staging_table: &StagingTable, _: &str, rows: Vec<RecordBatch>) -> Result<()> {
        let id = job_id(Uuid::new_v4());
        let project = &self.settings.project;
        let load = json!({"load": {
            "destinationTable": {"projectId": project, "datasetId": staging_table.name.schema, "tableId": staging_table.name.name},
            "sourceFormat": "PARQUET",
            "createDisposition": "CREATE_NEVER",
            "writeDisposition": "WRITE_APPEND",
            "decimalTargetTypes": ["NUMERIC", "BIGNUMERIC"],
        }});
        let begin = Call::post(&self.url, &["upload", "bigquery", "v2", "projects", project, "jobs"]);
        let begun = self.http.send(begin.query("uploadType", "resumable").json(&self.job(&id, load)).safe()).await?;
        if !begun.is_success() {
            return Err(self.http.error_from(&begun));
        }
        let location = begun.header("location").and_then(|location| Url::parse(location).ok());
        let location = location.ok_or_else(|| malformed_response(NAME, "an upload URL"))?;
        // Keep the configured host. The token must go to no other, and a private endpoint returns the public host's
        // URL.
        let mut url = self.url.clone();
        url.set_path(location.path());
        url.set_query(location.query());
        let file = parquet(rows).await?;
        let range = format!("bytes 0-{}/{}", file.len() - 1, file.len());
        let upload = Call::new(Method::PUT, &url, &[]).header("content-range", range);
        self.complete(upload.body("application/octet-stream", file), id).await.map(drop)
    }
}

impl Dialect for BigQuery {
    fn capabilities(&self) -> &Capabilities {
        &CAPABILITIES
    }

    fn type_name(&self, kind: ColumnKind) -> String {
        match kind {
            ColumnKind::Bool => "BOOL",
            ColumnKind::Int16 | ColumnKind::Int32 | ColumnKind::Int64 => "INT64",
            ColumnKind::Float32 | ColumnKind::Float64 => "FLOAT64",
            ColumnKind::Decimal { precision, scale } if scale <= 9 && precision - scale <= 29 => "NUMERIC",
            ColumnKind::Decimal { .. } => "BIGNUMERIC",
            ColumnKind::Date | ColumnKind::Time => return standard_type(kind),
            ColumnKind::Timestamp => "DATETIME",
            ColumnKind::TimestampTz => "TIMESTAMP",
            ColumnKind::Bytes => "BYTES",
            _ => "STRING",
        }
        .into()
    }

    fn stored_kind(&self, kind: ColumnKind) -> ColumnKind {
        match kind {
            ColumnKind::Int16 | ColumnKind::Int32 => ColumnKind::Int64,
            ColumnKind::Float32 => ColumnKind::Float64,
            kind => text_if_unsupported(kind),
        }
    }

    /// BigQuery loads every Parquet timestamp as a TIMESTAMP, so a DATETIME is uploaded as text.
    fn staged_kind(&self, kind: ColumnKind) -> ColumnKind {
        if kind == ColumnKind::Timestamp { ColumnKind::Text } else { kind }
    }

    fn column_name(&self, name: &str) -> String {
        let is_reserved = RESERVED.iter().any(|prefix| name.to_uppercase().starts_with(prefix));
        if is_reserved { format!("c{name}") } else { name.into() }
    }

    fn ident(&self, name: &str) -> String {
        format!("`{}`", name.replace('\\', "\\\\").replace('`', "\\`"))
    }

    fn comparable(&self, value: &str, kind: ColumnKind) -> Option<String> {
        (kind == ColumnKind::Float64).then(|| self.cast(value, ColumnKind::Text))
    }

    fn list_tables(&self, schema: &str) -> String {
        format!("SELECT table_name FROM {}.INFORMATION_SCHEMA.TABLES", self.ident(schema))
    }
}
