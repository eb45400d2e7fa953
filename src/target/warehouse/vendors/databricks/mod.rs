//! Databricks SQL, over the Statement Execution API. Files go to a volume through the Files API.

mod dialect;

use std::sync::Arc;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use reqwest::Method;
use serde_json::{Value as Json, json};
use url::Url;
use uuid::Uuid;

use super::{from_base64, no_credentials};
use crate::{
    model::{ColumnKind, Reason, Result, TableName, Warehouse, warehouse},
    target::warehouse::{
        Client, ColumnDef, Dialect, QueryResult, StagingTable, TextRow,
        auth::{Authenticator, Tokens},
        cells::kind_of,
        client::{classify_error, vendor_error},
        http::{Call, Http, Reply, RetryClass, cell, endpoint_url, items, poll, rows, text},
        staging_location::parquet,
    },
};

const NAME: &str = "Databricks";
const VOLUME: &str = "staging";

pub struct Databricks {
    http: Http,
    /// Downloads results from external links, which must not receive the token.
    anonymous: Http,
    url: Url,
    settings: warehouse::Databricks,
}

impl Databricks {
    pub fn new(settings: &warehouse::Databricks, warehouse: &Warehouse) -> Result<Self> {
        let url = endpoint_url(Some(&settings.host), "")?;
        let login = match (warehouse.login.clone(), settings.client_id.clone()) {
            (warehouse::Login::Password(token), _) => Authenticator::Fixed("authorization", "Bearer ", token),
            (warehouse::Login::Key(secret), Some(id)) => {
                Authenticator::Bearer(Tokens::oauth(NAME, Call::post(&url, &["oidc", "v1", "token"]).url, move || {
                    let fixed = [("grant_type", "client_credentials"), ("scope", "all-apis")];
                    let own = [("client_id", &*id), ("client_secret", secret.expose())];
                    Ok([fixed, own].concat().into_iter().map(|(name, value)| (name, value.into())).collect())
                }))
            }
            _ => return Err(no_credentials()),
        };
        let classify = |reply: &Reply| match reply.status {
            403 if reply.error_mentions(&["Invalid access token", "Token is expired", "Invalid Token"]) => {
                Some(RetryClass::Unauthorized)
            }
            _ if reply.error_mentions(&["TEMPORARILY_UNAVAILABLE", "RESOURCE_EXHAUSTED"]) => {
                Some(RetryClass::Throttled)
            }
            _ => None,
        };
        let http = Http::new(NAME, login, None)?.with_classifier(classify);
        let anonymous = Http::new(NAME, Authenticator::None, None)?;
        Ok(Self { http, anonymous, url, settings: settings.clone() })
    }

    fn statements(&self, method: Method, rest: &[&str]) -> Call {
        Call::new(method, &self.url, &[&["api", "2.0", "sql", "statements"], rest].concat())
    }

    /// `kind` is `files` or `directories`.
    fn volume(&self, method: Method, kind: &str, staging_table: &TableName, file: Option<&str>) -> Call {
        let folder = [
            "api",
            "2.0",
            "fs",
            kind,
            "Volumes",
            &self.settings.catalog,
            &staging_table.schema,
            VOLUME,
            &staging_table.name,
        ];
        Call::new(method, &self.url, &[&folder[..], file.as_slice()].concat())
    }

    /// The API has no idempotency token, so a statement is resent only if it is `read_only`.
    async fn run(&self, sql: &str, disposition: &str, read_only: bool) -> Result<Json> {
        let call = self.statements(Method::POST, &[]).json(&json!({
            "statement": sql,
            "warehouse_id": self.settings.warehouse_id,
            "catalog": self.settings.catalog,
            "wait_timeout": "30s",
            "on_wait_timeout": "CONTINUE",
            "format": "JSON_ARRAY",
            "disposition": disposition,
        }));
        let has_ended = |description: &Json| !["PENDING", "RUNNING"].contains(&text(&description["status"]["state"]));
        let mut description = self.http.json(if read_only { call.safe() } else { call }).await?;
        if !has_ended(&description) {
            let id = text(&description["statement_id"]).to_owned();
            description = poll(|| async {
                Ok(Some(self.http.json(self.statements(Method::GET, &[&id])).await?).filter(has_ended))
            })
            .await?;
        }
        match (text(&description["status"]["state"]), &description["status"]["error"]) {
            ("SUCCEEDED", _) if description["manifest"]["truncated"] == true => {
                Err(vendor_error(NAME, Reason::StatementFailed, "The result is too large, and was truncated"))
            }
            ("SUCCEEDED", _) => Ok(description),
            (state, error) => Err(classify_error(
                NAME,
                &format!("{state} {} {}", text(&error["error_code"]), text(&error["message"])),
            )),
        }
    }

    async fn chunk(&self, chunk: &Json, columns: &[ColumnDef]) -> Result<(Vec<TextRow>, Option<String>)> {
        let mut all = rows(&chunk["data_array"]);
        let mut next = cell(&chunk["next_chunk_index"]);
        for link in items(&chunk["external_links"]) {
            let url = endpoint_url(cell(&link["external_link"]).as_ref(), "")?;
            // The headers may hold the key that the result is encrypted with.
            let headers = link["http_headers"].as_object().into_iter().flatten();
            let download = headers.fold(Call::get(&url, &[]), |call, (name, value)| call.header(name, text(value)));
            all.extend(rows(&self.anonymous.json(download).await?));
            next = cell(&link["next_chunk_index"]);
        }
        for (cell, column) in all.iter_mut().flat_map(|row| row.iter_mut().zip(columns)) {
            if column.kind == ColumnKind::Bytes {
                *cell = cell.take().map(from_base64);
            }
        }
        Ok((all, next))
    }

    async fn delete(&self, call: Call) -> Result<()> {
        let reply = self.http.send(call).await?;
        if reply.is_success() || reply.status == 404 { Ok(()) } else { Err(self.http.error_from(&reply)) }
    }
}

#[async_trait]
impl Client for Databricks {
    async fn execute(&self, sql: &str, _: Uuid) -> Result<()> {
        self.run(sql, "INLINE", false).await.map(drop)
    }

    async fn query(self: Arc<Self>, sql: &str) -> Result<QueryResult> {
        let description = match self.run(sql, "INLINE", true).await {
            Err(error) if error.cause.contains("EXTERNAL_LINKS") => self.run(sql, "EXTERNAL_LINKS", true).await?,
            description => description?,
        };
        let column_def = |column: &Json| {
            let kind = match &*text(&column["type_text"]).to_uppercase() {
                "FLOAT" => ColumnKind::Float32,
                "TIMESTAMP" => ColumnKind::TimestampTz,
                "ARRAY<FLOAT>" => ColumnKind::list_of(ColumnKind::Float32),
                "ARRAY<TIMESTAMP>" => ColumnKind::list_of(ColumnKind::TimestampTz),
                other => kind_of(other),
            };
            ColumnDef::new(text(&column["name"]), kind)
        };
        let columns: Vec<_> = items(&description["manifest"]["schema"]["columns"]).iter().map(column_def).collect();
        let first = self.chunk(&description["result"], &columns).await?;
        let id = text(&description["statement_id"]).to_owned();
        Ok(QueryResult::paged(columns.clone(), first, move |index| {
            let this = self.clone();
            let columns = columns.clone();
            let call = self.statements(Method::GET, &[&id, "result", "chunks", &index]);
            async move { this.chunk(&this.http.json(call).await?, &columns).await }
        }))
    }

    async fn layout_columns(self: Arc<Self>, table: &TableName) -> Result<Vec<String>> {
        let detail = self.clone().query(&format!("DESCRIBE DETAIL {}", self.table(table))).await?;
        let index = detail.columns.iter().position(|column| column.name == "clusteringColumns");
        let rows = detail.rows().await?;
        let names = index.and_then(|index| serde_json::from_str(rows.first()?.get(index)?.as_deref()?).ok());
        Ok(names.unwrap_or_default())
    }

    async fn upload(&self, staging_table: &StagingTable, file: &str, rows: Vec<RecordBatch>) -> Result<()> {
        let bytes = parquet(rows).await?;
        let upload = || {
            let call = self.volume(Method::PUT, "files", &staging_table.name, Some(file)).query("overwrite", "true");
            self.http.send(call.body("application/octet-stream", bytes.clone()))
        };
        let mut reply = upload().await?;
        if reply.status == 404 {
            let volume = self.table(&TableName::new(&staging_table.name.schema, VOLUME));
            self.execute(&format!("CREATE VOLUME IF NOT EXISTS {volume}"), Uuid::new_v4()).await?;
            reply = upload().await?;
        }
        if reply.is_success() { Ok(()) } else { Err(self.http.error_from(&reply)) }
    }

    async fn delete_files(&self, staging_table: &TableName) -> Result<()> {
        loop {
            let listed = self.http.send(self.volume(Method::GET, "directories", staging_table, None)).await?;
            if listed.status == 404 {
                return Ok(());
            }
            let listing = listed.json().filter(|_| listed.is_success()).ok_or_else(|| self.http.error_from(&listed))?;
            for file in items(&listing["contents"]) {
                self.delete(self.volume(Method::DELETE, "files", staging_table, Some(text(&file["name"])))).await?;
            }
            if listing["next_page_token"].is_null() || items(&listing["contents"]).is_empty() {
                return self.delete(self.volume(Method::DELETE, "directories", staging_table, None)).await;
            }
        }
    }
}
