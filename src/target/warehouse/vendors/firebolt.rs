//! Firebolt, over HTTP, with files in S3. The client holds the session, which reply headers change.

use std::{collections::BTreeMap, sync::Arc};

use arrow_array::RecordBatch;
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, future::ready, stream};
use serde_json::Value as Json;
use url::Url;
use uuid::Uuid;

use super::no_login;
use crate::{
    model::{ColumnKind, MergeMethod::*, Reason, Result, TableName, Warehouse, warehouse},
    target::{
        plain::Limits,
        warehouse::{
            Answer, Client, Dialect, Heading, Stage,
            auth::{Login, Tokens},
            cells::kind_of,
            client::{garbled, refusal},
            dialect::{Alteration, COMMON_ERA, Traits, list, standard_type, textual},
            files::Staging,
            http::{Call, Http, Reply, Verdict, address, exact_json, items, rows, text, unreachable},
        },
    },
};

const NAME: &str = "Firebolt";

const TRAITS: Traits = Traits {
    limits: Limits { name: NAME, days: COMMON_ERA, ..Limits::PARQUET },
    quotes: ('"', '"'),
    backslashes: false,
    transaction: Some(500),
    methods: &[Merge, SwitchMerge],
};

pub struct Firebolt {
    http: Http,
    place: Place,
    location: String,
    staging: Staging,
}

/// Where statements go, and with which parameters.
#[derive(Clone)]
struct Place {
    url: Url,
    parameters: BTreeMap<String, String>,
}

impl Place {
    /// The address may lack its scheme, and may carry parameters.
    fn go_to(&mut self, address: &str) -> Result<()> {
        let full = if address.contains("://") { address.into() } else { format!("{}://{address}", self.url.scheme()) };
        self.url = Url::parse(&full).map_err(|_| garbled(NAME, "an engine's address"))?;
        self.parameters.extend(self.url.query_pairs().into_owned());
        self.url.set_query(None);
        Ok(())
    }

    fn obey(&mut self, reply: &Reply) -> Result<()> {
        let listed = |name: &'static str| {
            reply.headers.get_all(name).into_iter().flat_map(|value| value.to_str()).flat_map(|value| value.split(','))
        };
        if let Some(address) = reply.header("firebolt-update-endpoint") {
            self.go_to(address)?;
        }
        if reply.header("firebolt-reset-session").is_some() {
            self.parameters.retain(|name, _| !name.starts_with("transaction_"));
        }
        let updates = listed("firebolt-update-parameters").filter_map(|pair| pair.split_once('='));
        self.parameters.extend(updates.map(|(name, value)| (name.trim().into(), value.trim().into())));
        listed("firebolt-remove-parameters").for_each(|name| drop(self.parameters.remove(name.trim())));
        Ok(())
    }

    fn call(&self, sql: &str, format: &str) -> Call {
        let call = Call::post(&self.url, &[]).header("firebolt-protocol-version", "2.4").query("output_format", format);
        self.parameters
            .iter()
            .fold(call, |call, (name, value)| call.query(name, value))
            .body("text/plain", sql.to_owned())
    }
}

impl Firebolt {
    pub async fn connect(settings: &warehouse::Firebolt, warehouse: &Warehouse) -> Result<Self> {
        let staging = Staging::open(warehouse, NAME, Some("s3://"))?;
        let (warehouse::Login::Key(secret), id) = (warehouse.login.clone(), settings.client_id.clone()) else {
            return Err(no_login());
        };
        let authority = address(settings.auth_endpoint.as_ref(), "https://id.app.firebolt.io")?;
        let tokens = Tokens::oauth(NAME, Call::post(&authority, &["oauth", "token"]).url, move || {
            let fixed = [("grant_type", "client_credentials"), ("audience", "https://api.firebolt.io")];
            let own = [("client_id", &*id), ("client_secret", secret.expose())];
            Ok([fixed, own].concat().into_iter().map(|(name, value)| (name, value.into())).collect())
        });
        // A statement's own failure can come as a 500.
        let judge = |reply: &Reply| (reply.status == 500 && reply.says(&["\"errors\""])).then_some(Verdict::Final);
        let http = Http::new(NAME, Login::Bearer(tokens), None)?.judged_by(judge);
        let url = address(settings.endpoint.as_ref(), "https://api.app.firebolt.io")?;
        let account =
            http.json(Call::get(&url, &["web", "v3", "account", &settings.account_name, "engineUrl"])).await?;

        let mut place = Place { url, parameters: BTreeMap::new() };
        place.go_to(text(&account["engineUrl"]))?;
        let mut firebolt = Self { http, place: place.clone(), location: settings.location.clone(), staging };
        for (kind, name) in [("DATABASE", &settings.database), ("ENGINE", &settings.engine_name)] {
            firebolt.run(&mut place, &format!("USE {kind} {}", firebolt.ident(name)), true).await?;
        }
        place.parameters.insert("time_zone".into(), "UTC".into());
        firebolt.place = place;
        Ok(firebolt)
    }

    async fn run(&self, place: &mut Place, sql: &str, safe: bool) -> Result<()> {
        let call = place.call(sql, "JSON_Compact");
        let reply = self.http.send(if safe { call.safe() } else { call }).await?;
        place.obey(&reply)?;
        let failed = !reply.is_success() || reply.json().is_some_and(|json| !items(&json["errors"]).is_empty());
        if failed { Err(self.http.refusal(&reply)) } else { Ok(()) }
    }
}

/// A line of JSONLines_Compact.
fn message(line: &[u8]) -> Result<Json> {
    let message = exact_json(line).ok_or_else(|| garbled(NAME, "valid JSON"))?;
    match items(&message["errors"]).first() {
        Some(error) => Err(refusal(NAME, text(&error["description"]))),
        None => Ok(message),
    }
}

#[async_trait]
impl Client for Firebolt {
    async fn execute(&self, sql: &str, _: Uuid) -> Result<()> {
        self.run(&mut self.place.clone(), sql, false).await
    }

    async fn query(self: Arc<Self>, sql: &str) -> Result<Answer> {
        let (reply, lines) = self.http.lines(self.place.call(sql, "JSONLines_Compact").safe()).await?;
        if !reply.is_success() {
            return Err(self.http.refusal(&reply));
        }
        let mut messages = lines.try_filter(|line| ready(!line.is_empty())).and_then(|line| ready(message(&line)));
        let start = messages.try_next().await?.ok_or_else(|| garbled(NAME, "columns"))?;
        let heading = |column: &Json| {
            let kind = match text(&column["type"]).trim_end_matches(" null") {
                "float" => ColumnKind::Float32,
                other => kind_of(other),
            };
            Heading::new(text(&column["name"]), kind)
        };
        // Rows that end without the last message are not all.
        let pages = messages
            .chain(stream::once(ready(Err(unreachable(NAME, "a result was cut short")))))
            .try_take_while(|message| ready(Ok(message["message_type"] != "FINISH_SUCCESSFULLY")))
            .map_ok(|message| rows(&message["data"]));
        Ok(Answer { columns: items(&start["result_columns"]).iter().map(heading).collect(), pages: pages.boxed() })
    }

    async fn transaction(&self, statements: &[String]) -> Result<()> {
        let mut place = self.place.clone();
        self.run(&mut place, "BEGIN TRANSACTION", true).await?;
        for statement in statements {
            if let Err(error) = self.run(&mut place, statement, false).await {
                if error.reason != Reason::Unreachable {
                    self.run(&mut place, "ROLLBACK", true).await.ok();
                }
                return Err(error);
            }
        }
        self.run(&mut place, "COMMIT", false).await
    }

    async fn send(&self, stage: &Stage, file: &str, rows: Vec<RecordBatch>) -> Result<()> {
        self.staging.put(stage, file, rows).await
    }

    async fn load(&self, stage: &Stage, prefix: &str) -> Result<()> {
        let (table, columns) = (self.table(&stage.name), list(stage.columns.iter().map(|column| column.name.clone())));
        let files = format!("LOCATION => {}, PATTERN => '{}/{prefix}*'", self.string(&self.location), stage.name.name);
        let insert = format!("INSERT INTO {table} ({columns}) SELECT {columns} FROM READ_PARQUET({files})");
        self.execute(&insert, Uuid::new_v4()).await
    }

    async fn discard(&self, stage: &TableName) -> Result<()> {
        self.staging.discard(stage).await
    }
}

impl Dialect for Firebolt {
    fn traits(&self) -> &Traits {
        &TRAITS
    }

    fn type_name(&self, kind: ColumnKind) -> String {
        match kind {
            ColumnKind::Bytes => "BYTEA".into(),
            kind if kind.is_text() => "TEXT".into(),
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

    /// Every database has the schema `public`, and not every one can have others.
    fn table(&self, TableName { schema, name }: &TableName) -> String {
        self.ident(&if schema == "public" { name.clone() } else { format!("{schema}_{name}") })
    }

    fn unhex(&self, text: &str) -> String {
        format!("DECODE({text}, 'HEX')")
    }

    fn list_tables(&self, schema: &str) -> String {
        let (prefix, length) = (self.string(&format!("{schema}_")), schema.len() + 1);
        format!(
            "SELECT substring(table_name, {}) FROM information_schema.tables WHERE substring(table_name, 1, {length}) = {prefix}",
            length + 1
        )
    }

    fn alters(&self, alteration: Alteration) -> bool {
        alteration.only_adds
    }
}
