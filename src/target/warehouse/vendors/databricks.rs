//! Databricks SQL, over the Statement Execution API. Files go to a volume through the Files API.

use std::sync::Arc;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use reqwest::Method;
use serde_json::{Value as Json, json};
use url::Url;
use uuid::Uuid;

use super::{from_base64, no_login};
use crate::{
    model::{ColumnKind, MergeMethod::*, Result, TableName, Warehouse, warehouse},
    target::{
        plain::Limits,
        warehouse::{
            Answer, Cells, Client, Dialect, Heading, Stage,
            auth::{Login, Tokens},
            cells::kind_of,
            client::refusal,
            dialect::{COMMON_ERA, Traits, standard_type, textual},
            dml::Dml,
            files::parquet,
            http::{Call, Http, Reply, Verdict, address, cell, items, poll, rows, text},
        },
    },
};

const NAME: &str = "Databricks";
const VOLUME: &str = "staging";

const TRAITS: Traits = Traits {
    limits: Limits { name: NAME, days: COMMON_ERA, ..Limits::PARQUET },
    quotes: ('`', '`'),
    backslashes: true,
    transaction: None,
    methods: &[Merge, DeleteInsert, SwitchMerge],
};

pub struct Databricks {
    http: Http,
    /// For links to results, which must not get the token.
    anonymous: Http,
    url: Url,
    settings: warehouse::Databricks,
}

impl Databricks {
    pub fn new(settings: &warehouse::Databricks, warehouse: &Warehouse) -> Result<Self> {
        let url = address(Some(&settings.host), "")?;
        let login = match (warehouse.login.clone(), settings.client_id.clone()) {
            (warehouse::Login::Password(token), _) => Login::Fixed("authorization", "Bearer ", token),
            (warehouse::Login::Key(secret), Some(id)) => {
                Login::Bearer(Tokens::oauth(NAME, Call::post(&url, &["oidc", "v1", "token"]).url, move || {
                    let fixed = [("grant_type", "client_credentials"), ("scope", "all-apis")];
                    let own = [("client_id", &*id), ("client_secret", secret.expose())];
                    Ok([fixed, own].concat().into_iter().map(|(name, value)| (name, value.into())).collect())
                }))
            }
            _ => return Err(no_login()),
        };
        let judge = |reply: &Reply| match reply.status {
            403 if reply.says(&["Invalid access token", "Token is expired", "Invalid Token"]) => {
                Some(Verdict::Unauthorized)
            }
            _ if reply.says(&["TEMPORARILY_UNAVAILABLE", "RESOURCE_EXHAUSTED"]) => Some(Verdict::Throttled),
            _ => None,
        };
        let (http, anonymous) = (Http::new(NAME, login, None)?.judged_by(judge), Http::new(NAME, Login::None, None)?);
        Ok(Self { http, anonymous, url, settings: settings.clone() })
    }

    fn statements(&self, method: Method, rest: &[&str]) -> Call {
        Call::new(method, &self.url, &[&["api", "2.0", "sql", "statements"], rest].concat())
    }

    /// `kind` is `files` or `directories`.
    fn volume(&self, method: Method, kind: &str, stage: &TableName, file: Option<&str>) -> Call {
        let folder = ["api", "2.0", "fs", kind, "Volumes", &self.settings.catalog, &stage.schema, VOLUME, &stage.name];
        Call::new(method, &self.url, &[&folder[..], file.as_slice()].concat())
    }

    /// There is no request id, so only a statement that `reads` is sent again.
    async fn run(&self, sql: &str, disposition: &str, reads: bool) -> Result<Json> {
        let call = self.statements(Method::POST, &[]).json(&json!({
            "statement": sql,
            "warehouse_id": self.settings.warehouse_id,
            "catalog": self.settings.catalog,
            "wait_timeout": "30s",
            "on_wait_timeout": "CONTINUE",
            "format": "JSON_ARRAY",
            "disposition": disposition,
        }));
        let has_ended = |about: &Json| !["PENDING", "RUNNING"].contains(&text(&about["status"]["state"]));
        let mut about = self.http.json(if reads { call.safe() } else { call }).await?;
        if !has_ended(&about) {
            let id = text(&about["statement_id"]).to_owned();
            about = poll(|| async {
                Ok(Some(self.http.json(self.statements(Method::GET, &[&id])).await?).filter(has_ended))
            })
            .await?;
        }
        match (text(&about["status"]["state"]), &about["status"]["error"]) {
            ("SUCCEEDED", _) => Ok(about),
            (state, error) => {
                Err(refusal(NAME, &format!("{state} {} {}", text(&error["error_code"]), text(&error["message"]))))
            }
        }
    }

    async fn chunk(&self, chunk: &Json, columns: &[Heading]) -> Result<(Vec<Cells>, Option<String>)> {
        let (mut all, mut next) = (rows(&chunk["data_array"]), cell(&chunk["next_chunk_index"]));
        for link in items(&chunk["external_links"]) {
            let url = address(cell(&link["external_link"]).as_ref(), "")?;
            all.extend(rows(&self.anonymous.json(Call::get(&url, &[])).await?));
            next = cell(&link["next_chunk_index"]);
        }
        let cells = all.iter_mut().flat_map(|row| row.iter_mut().zip(columns));
        cells
            .filter(|(_, column)| column.kind == ColumnKind::Bytes)
            .for_each(|(cell, _)| *cell = cell.take().map(from_base64));
        Ok((all, next))
    }

    async fn delete(&self, call: Call) -> Result<()> {
        let reply = self.http.send(call).await?;
        if reply.is_success() || reply.status == 404 { Ok(()) } else { Err(self.http.refusal(&reply)) }
    }
}

#[async_trait]
impl Client for Databricks {
    async fn execute(&self, sql: &str, _: Uuid) -> Result<()> {
        self.run(sql, "INLINE", false).await.map(drop)
    }

    async fn query(self: Arc<Self>, sql: &str) -> Result<Answer> {
        let about = match self.run(sql, "INLINE", true).await {
            Err(error) if error.cause.contains("EXTERNAL_LINKS") => self.run(sql, "EXTERNAL_LINKS", true).await?,
            about => about?,
        };
        let heading = |column: &Json| {
            let kind = match &*text(&column["type_text"]).to_uppercase() {
                "FLOAT" => ColumnKind::Float32,
                "TIMESTAMP" => ColumnKind::TimestampTz,
                other => kind_of(other),
            };
            Heading::new(text(&column["name"]), kind)
        };
        let columns: Vec<_> = items(&about["manifest"]["schema"]["columns"]).iter().map(heading).collect();
        let (first, id) = (self.chunk(&about["result"], &columns).await?, text(&about["statement_id"]).to_owned());
        Ok(Answer::paged(columns.clone(), first, move |index| {
            let (this, columns) = (self.clone(), columns.clone());
            let call = self.statements(Method::GET, &[&id, "result", "chunks", &index]);
            async move { this.chunk(&this.http.json(call).await?, &columns).await }
        }))
    }

    async fn send(&self, stage: &Stage, file: &str, rows: Vec<RecordBatch>) -> Result<()> {
        let bytes = parquet(rows).await?;
        let upload = || {
            let call = self.volume(Method::PUT, "files", &stage.name, Some(file)).query("overwrite", "true");
            self.http.send(call.body("application/octet-stream", bytes.clone()))
        };
        let mut reply = upload().await?;
        if reply.status == 404 {
            let volume = self.table(&TableName::new(&stage.name.schema, VOLUME));
            self.execute(&format!("CREATE VOLUME IF NOT EXISTS {volume}"), Uuid::new_v4()).await?;
            reply = upload().await?;
        }
        if reply.is_success() { Ok(()) } else { Err(self.http.refusal(&reply)) }
    }

    async fn load(&self, stage: &Stage, prefix: &str) -> Result<()> {
        let TableName { schema, name } = &stage.name;
        let folder = self.string(&format!("/Volumes/{}/{schema}/{VOLUME}/{name}/", self.settings.catalog));
        let copy =
            format!("COPY INTO {} FROM {folder} FILEFORMAT = PARQUET PATTERN = '{prefix}*'", self.table(&stage.name));
        self.execute(&copy, Uuid::new_v4()).await
    }

    async fn discard(&self, stage: &TableName) -> Result<()> {
        loop {
            let listed = self.http.send(self.volume(Method::GET, "directories", stage, None)).await?;
            if listed.status == 404 {
                return Ok(());
            }
            let listing = listed.json().filter(|_| listed.is_success()).ok_or_else(|| self.http.refusal(&listed))?;
            for file in items(&listing["contents"]) {
                self.delete(self.volume(Method::DELETE, "files", stage, Some(text(&file["name"])))).await?;
            }
            if listing["next_page_token"].is_null() || items(&listing["contents"]).is_empty() {
                return self.delete(self.volume(Method::DELETE, "directories", stage, None)).await;
            }
        }
    }
}

impl Dialect for Databricks {
    fn traits(&self) -> &Traits {
        &TRAITS
    }

    fn type_name(&self, kind: ColumnKind) -> String {
        match kind {
            ColumnKind::Float32 => "FLOAT",
            ColumnKind::Float64 => "DOUBLE",
            ColumnKind::Timestamp => "TIMESTAMP_NTZ",
            ColumnKind::TimestampTz => "TIMESTAMP",
            ColumnKind::Bytes => "BINARY",
            kind if kind.is_text() => "STRING",
            kind => return standard_type(kind),
        }
        .into()
    }

    fn stored(&self, kind: ColumnKind) -> ColumnKind {
        if kind == ColumnKind::Time { ColumnKind::Text } else { textual(kind) }
    }

    /// Spark refuses old dates in Parquet, for fear of another calendar.
    fn staged(&self, kind: ColumnKind) -> ColumnKind {
        if matches!(kind, ColumnKind::Date | ColumnKind::Timestamp | ColumnKind::TimestampTz) {
            ColumnKind::Text
        } else {
            kind
        }
    }

    fn unhex(&self, text: &str) -> String {
        format!("unhex({text})")
    }

    /// A result has milliseconds.
    fn exactly(&self, value: &str, kind: ColumnKind) -> String {
        match kind {
            ColumnKind::Timestamp => self.cast(value, ColumnKind::Text),
            ColumnKind::TimestampTz => {
                self.cast(&format!("to_utc_timestamp({value}, current_timezone())"), ColumnKind::Text)
            }
            _ => value.into(),
        }
    }

    /// Only columns that are mapped by name can be renamed and dropped.
    fn create(&self, table: &Dml) -> String {
        format!(
            "CREATE TABLE {} ({}) TBLPROPERTIES ('delta.columnMapping.mode' = 'name')",
            table.name(),
            table.definitions()
        )
    }

    fn overwrite(&self, table: &Dml, rows: &str, _: &TableName) -> Vec<String> {
        vec![format!("INSERT OVERWRITE TABLE {} ({}) {}", table.name(), table.names(), table.named(rows))]
    }
}
