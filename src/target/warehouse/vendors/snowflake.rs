//! Snowflake, over its SQL API, with files in an external stage.

use std::{io::Read, sync::Arc};

use arrow_array::RecordBatch;
use async_trait::async_trait;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value as Json, json};
use url::Url;
use uuid::Uuid;

use super::{no_login, script};
use crate::{
    model::{ColumnKind, MergeMethod::*, Result, Secret, TableName, Value, Warehouse, metadata, warehouse},
    target::{
        plain::Limits,
        warehouse::{
            Answer, Cells, Client, Dialect, Heading, Stage,
            auth::{Login, Signer, Tokens},
            cells::{kind_of, print},
            client::garbled,
            dialect::{COMMON_ERA, Traits, standard_type, textual},
            files::Staging,
            http::{Call, Http, Reply, address, exact_json, items, poll, rows, text},
        },
    },
};

const NAME: &str = "Snowflake";

const TRAITS: Traits = Traits {
    limits: Limits { name: NAME, days: COMMON_ERA, longest: 16 << 20, ..Limits::PARQUET },
    quotes: ('"', '"'),
    backslashes: true,
    transaction: Some(500),
    methods: &[Merge, DeleteInsert, SwitchMerge],
};

pub struct Snowflake {
    http: Http,
    url: Url,
    settings: warehouse::Snowflake,
    token_type: &'static str,
    staging: Staging,
}

impl Snowflake {
    pub fn new(settings: &warehouse::Snowflake, warehouse: &Warehouse) -> Result<Self> {
        let (login, token_type) = match &warehouse.login {
            warehouse::Login::Password(token) => {
                (Login::Fixed("authorization", "Bearer ", token.clone()), "PROGRAMMATIC_ACCESS_TOKEN")
            }
            warehouse::Login::Key(key) => {
                let signer = Signer::new(key.expose(), "privateKeyFrom")?;
                // An account locator loses its region.
                let account = settings.account.split('.').next().unwrap_or_default();
                let user = format!("{account}.{}", settings.user).to_uppercase();
                let issuer = format!("{user}.SHA256:{}", BASE64_STANDARD.encode(signer.fingerprint()));
                let sign = move || signer.sign(json!({"iss": issuer, "sub": user}));
                let token = move || std::future::ready(sign().map(|token| (Secret::new(token), Signer::GOOD_FOR)));
                (Login::Bearer(Tokens::new(token)), "KEYPAIR_JWT")
            }
            _ => return Err(no_login()),
        };
        let usual = format!("https://{}.snowflakecomputing.com", settings.account.replace('_', "-"));
        Ok(Self {
            http: Http::new(NAME, login, None)?,
            url: address(settings.endpoint.as_ref(), &usual)?,
            staging: Staging::open(warehouse, NAME, None)?,
            settings: settings.clone(),
            token_type,
        })
    }

    async fn call(&self, call: Call) -> Result<Reply> {
        let call = call.header("accept", "application/json");
        self.http.send(call.header("x-snowflake-authorization-token-type", self.token_type)).await
    }

    fn result(&self, handle: &str) -> Call {
        Call::get(&self.url, &["api", "v2", "statements", handle])
    }

    async fn run(&self, sql: &str, statements: usize, id: Uuid) -> Result<Json> {
        let warehouse::Snowflake { database, warehouse, role, .. } = &self.settings;
        let parameters = json!({
            "MULTI_STATEMENT_COUNT": statements.to_string(),
            "timezone": "UTC",
            "query_tag": "tailrace",
            "client_result_chunk_size": 16,
        });
        let mut body = json!({"statement": sql, "timeout": 0, "database": database, "parameters": parameters});
        for (name, value) in [("warehouse", warehouse), ("role", role)].into_iter().filter(|(_, value)| value.is_some())
        {
            body[name] = json!(value);
        }
        let call = Call::post(&self.url, &["api", "v2", "statements"]).query("requestId", &id.to_string());
        let mut reply = self.call(call.json(&body).safe_with("retry", "true")).await?;
        if reply.status == 202 {
            let started = reply.json().unwrap_or_default();
            let handle = started["statementHandle"].as_str().ok_or_else(|| garbled(NAME, "a statement's handle"))?;
            reply =
                poll(|| async { Ok(Some(self.call(self.result(handle)).await?).filter(|reply| reply.status != 202)) })
                    .await?;
        }
        self.read(&reply)
    }

    /// Later partitions come gzipped.
    fn read(&self, reply: &Reply) -> Result<Json> {
        if !reply.is_success() {
            return Err(self.http.refusal(reply));
        }
        let mut plain = Vec::new();
        let unpacked = flate2::read::GzDecoder::new(&reply.body[..]).read_to_end(&mut plain).is_ok();
        exact_json(if unpacked { &plain } else { &reply.body }).ok_or_else(|| garbled(NAME, "valid JSON"))
    }
}

fn heading(column: &Json) -> Heading {
    let kind = match text(&column["type"]).to_lowercase().as_str() {
        "fixed" => kind_of(&format!("number({}, {})", text(&column["precision"]), text(&column["scale"]))),
        "real" => ColumnKind::Float64,
        other => kind_of(other),
    };
    Heading::new(text(&column["name"]), kind)
}

/// Dates come as days, and times as seconds that a zone may follow.
fn page(json: &Json, columns: &[Heading]) -> Vec<Cells> {
    let read = |cell: &str, kind: ColumnKind| match kind {
        ColumnKind::Date => print(kind, Value::Int32(cell.parse().ok()?)),
        ColumnKind::Time | ColumnKind::Timestamp | ColumnKind::TimestampTz => {
            let (seconds, mut scratch) = (cell.split(' ').next()?.as_bytes(), Vec::new());
            let Ok(Value::Decimal(nanos)) =
                Value::parse(ColumnKind::Decimal { precision: 38, scale: 9 }, seconds, &mut scratch)
            else {
                return None;
            };
            print(kind, Value::Int64(nanos.div_euclid(1000).try_into().ok()?))
        }
        _ => None,
    };
    let cell = |(cell, column): (Option<String>, &Heading)| cell.map(|cell| read(&cell, column.kind).unwrap_or(cell));
    rows(&json["data"]).into_iter().map(|row| row.into_iter().zip(columns).map(cell).collect()).collect()
}

#[async_trait]
impl Client for Snowflake {
    async fn execute(&self, sql: &str, id: Uuid) -> Result<()> {
        self.run(sql, 1, id).await.map(drop)
    }

    async fn query(self: Arc<Self>, sql: &str) -> Result<Answer> {
        let result = self.run(sql, 1, Uuid::new_v4()).await?;
        let (about, handle) = (&result["resultSetMetaData"], text(&result["statementHandle"]).to_owned());
        let columns: Vec<_> = items(&about["rowType"]).iter().map(heading).collect();
        let count = items(&about["partitionInfo"]).len();
        let after = move |partition: usize| Some(partition + 1).filter(|next| *next < count);
        Ok(Answer::paged(columns.clone(), (page(&result, &columns), after(0)), move |partition| {
            let (this, columns) = (self.clone(), columns.clone());
            let call = self.result(&handle).query("partition", &partition.to_string());
            async move { Ok((page(&this.read(&this.call(call).await?)?, &columns), after(partition))) }
        }))
    }

    async fn transaction(&self, statements: &[String]) -> Result<()> {
        self.run(&script("BEGIN", statements, "COMMIT"), statements.len() + 2, Uuid::new_v4()).await.map(drop)
    }

    async fn send(&self, stage: &Stage, file: &str, rows: Vec<RecordBatch>) -> Result<()> {
        self.staging.put(stage, file, rows).await
    }

    async fn load(&self, stage: &Stage, prefix: &str) -> Result<()> {
        let copy = format!(
            "COPY INTO {} FROM @{}/{}/{prefix} FILE_FORMAT = (TYPE = PARQUET USE_LOGICAL_TYPE = TRUE BINARY_AS_TEXT = FALSE) \
             MATCH_BY_COLUMN_NAME = CASE_INSENSITIVE",
            self.table(&stage.name),
            self.settings.stage,
            stage.name.name
        );
        self.execute(&copy, Uuid::new_v4()).await
    }

    async fn discard(&self, stage: &TableName) -> Result<()> {
        self.staging.discard(stage).await
    }
}

impl Dialect for Snowflake {
    fn traits(&self) -> &Traits {
        &TRAITS
    }

    fn type_name(&self, kind: ColumnKind) -> String {
        match kind {
            ColumnKind::Timestamp => "TIMESTAMP_NTZ".into(),
            ColumnKind::TimestampTz => "TIMESTAMP_TZ".into(),
            kind => standard_type(kind),
        }
    }

    fn stored(&self, kind: ColumnKind) -> ColumnKind {
        match kind {
            ColumnKind::Int16 | ColumnKind::Int32 => ColumnKind::Int64,
            ColumnKind::Float32 => ColumnKind::Float64,
            kind => textual(kind),
        }
    }

    /// Our own columns need no quotes.
    fn column_name(&self, name: &str) -> String {
        if metadata::RESERVED.contains(&name) { name.to_uppercase() } else { name.into() }
    }

    fn unhex(&self, text: &str) -> String {
        format!("HEX_DECODE_BINARY({text})")
    }

    /// A result has a float's first ten digits.
    fn exactly(&self, value: &str, kind: ColumnKind) -> String {
        if kind == ColumnKind::Float64 {
            format!("TRIM(TO_VARCHAR({value}, 'S9.9999999999999999EEEEE'))")
        } else {
            value.into()
        }
    }

    fn create_stage(&self, stage: &Stage) -> Option<String> {
        let columns = stage.columns.iter().map(|column| format!("{} {}", column.name, self.type_name(column.kind)));
        Some(format!("CREATE TRANSIENT TABLE {} ({})", self.table(&stage.name), columns.collect::<Vec<_>>().join(", ")))
    }
}
