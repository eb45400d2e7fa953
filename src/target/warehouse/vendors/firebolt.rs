//! Firebolt, over HTTP, with files in S3. The client keeps the session state, and response headers update it.

use std::{collections::BTreeMap, sync::Arc};

use arrow_array::RecordBatch;
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, future::ready, stream};
use serde_json::Value as Json;
use url::Url;
use uuid::Uuid;

use super::no_credentials;
use crate::{
    model::{ColumnKind, Error, MergeMethod::*, Reason, Result, TableName, Warehouse, warehouse},
    target::{
        layout::Limits,
        warehouse::{
            Client, ColumnDef, Dialect, QueryResult, StagingTable,
            auth::{Authenticator, Tokens},
            cells::kind_of,
            client::{classify_error, malformed_response, vendor_error},
            dialect::{Alteration, COMMON_ERA, Capabilities, list, standard_type, text_if_unsupported},
            http::{Call, Http, Reply, RetryClass, endpoint_url, exact_json, items, rows, text, unreachable},
            layout_columns::LayoutSupport,
            staging_location::StagingLocation,
        },
    },
};

const NAME: &str = "Firebolt";

const CAPABILITIES: Capabilities = Capabilities {
    limits: Limits { name: NAME, day_range: COMMON_ERA, ..Limits::PARQUET },
    quotes: ('"', '"'),
    backslash_escapes: false,
    max_transaction_statements: Some(500),
    merge_methods: &[Merge, SwitchMerge],
    layout: LayoutSupport::NONE,
};

pub struct Firebolt {
    http: Http,
    endpoint: Endpoint,
    location: String,
    staging_location: StagingLocation,
}

/// The URL that statements are sent to, and the session's parameters.
#[derive(Clone)]
struct Endpoint {
    url: Url,
    parameters: BTreeMap<String, String>,
}

impl Endpoint {
    /// `address` may have no scheme, and may include parameters.
    fn set_address(&mut self, address: &str) -> Result<()> {
        let full = if address.contains("://") { address.into() } else { format!("{}://{address}", self.url.scheme()) };
        self.url = Url::parse(&full).map_err(|_| malformed_response(NAME, "an engine's address"))?;
        self.parameters.extend(self.url.query_pairs().into_owned());
        self.url.set_query(None);
        Ok(())
    }

    fn apply_headers(&mut self, reply: &Reply) -> Result<()> {
        let listed = |name: &'static str| {
            reply.headers.get_all(name).into_iter().flat_map(|value| value.to_str()).flat_map(|value| value.split(','))
        };
        if let Some(address) = reply.header("firebolt-update-endpoint") {
            self.set_address(address)?;
        }
        if reply.header("firebolt-reset-session").is_some() {
            self.parameters.retain(|name, _| !name.starts_with("transaction_"));
        }
        let updates = listed("firebolt-update-parameters").filter_map(|pair| pair.split_once('='));
        self.parameters.extend(updates.map(|(name, value)| (name.trim().into(), value.trim().into())));
        for name in listed("firebolt-remove-parameters") {
            self.parameters.remove(name.trim());
        }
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
    pub fn new(settings: &warehouse::Firebolt, warehouse: &Warehouse) -> Result<Self> {
        let staging_location = StagingLocation::open(warehouse, NAME, Some("s3://"))?;
        let (warehouse::Login::Key(secret), id) = (warehouse.login.clone(), settings.client_id.clone()) else {
            return Err(no_credentials());
        };
        let authority = endpoint_url(settings.auth_endpoint.as_ref(), "https://id.app.firebolt.io")?;
        let tokens = Tokens::oauth(NAME, Call::post(&authority, &["oauth", "token"]).url, move || {
            let fixed = [("grant_type", "client_credentials"), ("audience", "https://api.firebolt.io")];
            let own = [("client_id", &*id), ("client_secret", secret.expose())];
            Ok([fixed, own].concat().into_iter().map(|(name, value)| (name, value.into())).collect())
        });
        // Firebolt can report an ordinary SQL error with status 500.
        let classify =
            |reply: &Reply| (reply.status == 500 && reply.error_mentions(&["\"errors\""])).then_some(RetryClass::Final);
        let http = Http::new(NAME, Authenticator::Bearer(tokens), None)?.with_classifier(classify);
        let url = endpoint_url(settings.endpoint.as_ref(), "https://api.app.firebolt.io")?;
        let endpoint = Endpoint { url, parameters: BTreeMap::new() };
        Ok(Self { http, endpoint, location: settings.location.clone(), staging_location })
    }

    /// Finds the engine's address, and chooses the database.
    pub async fn connect(self, settings: &warehouse::Firebolt) -> Result<Self> {
        let mut endpoint = self.endpoint.clone();
        let path = ["web", "v3", "account", &settings.account_name, "engineUrl"];
        let account = self.http.json(Call::get(&endpoint.url, &path)).await?;
        endpoint.set_address(text(&account["engineUrl"]))?;
        for (kind, name) in [("DATABASE", &settings.database), ("ENGINE", &settings.engine_name)] {
            self.run(&mut endpoint, &format!("USE {kind} {}", self.ident(name)), true).await?;
        }
        endpoint.parameters.insert("time_zone".into(), "UTC".into());
        Ok(Self { endpoint, ..self })
    }

    async fn run(&self, endpoint: &mut Endpoint, sql: &str, safe: bool) -> Result<()> {
        let call = endpoint.call(sql, "JSON_Compact");
        let reply = self.http.send(if safe { call.safe() } else { call }).await?;
        endpoint.apply_headers(&reply)?;
        let failed = !reply.is_success() || reply.json().is_some_and(|json| !items(&json["errors"]).is_empty());
        if failed { Err(self.error_from(&reply)) } else { Ok(()) }
    }

    fn error_from(&self, reply: &Reply) -> Error {
        match reply.status {
            // The statement conflicted with another transaction, and was rolled back.
            409 => vendor_error(NAME, Reason::ServerBusy, &self.http.error_text(reply)),
            _ => self.http.error_from(reply),
        }
    }
}

/// Parses one line of the JSONLines_Compact format.
fn message(line: &[u8]) -> Result<Json> {
    let message = exact_json(line).ok_or_else(|| malformed_response(NAME, "valid JSON"))?;
    match items(&message["errors"]).first() {
        Some(error) => Err(classify_error(NAME, text(&error["description"]))),
        None => Ok(message),
    }
}

#[async_trait]
impl Client for Firebolt {
    async fn execute(&self, sql: &str, _: Uuid) -> Result<()> {
        self.run(&mut self.endpoint.clone(), sql, false).await
    }

    async fn query(self: Arc<Self>, sql: &str) -> Result<QueryResult> {
        let (reply, lines) = self.http.lines(self.endpoint.call(sql, "JSONLines_Compact").safe()).await?;
        if !reply.is_success() {
            return Err(self.error_from(&reply));
        }
        let mut messages = lines.try_filter(|line| ready(!line.is_empty())).and_then(|line| ready(message(&line)));
        let start = messages.try_next().await?.ok_or_else(|| malformed_response(NAME, "columns"))?;
        let column_def = |column: &Json| {
            let kind = match text(&column["type"]).trim_end_matches(" null") {
                "float" => ColumnKind::Float32,
                other => kind_of(other),
            };
            ColumnDef::new(text(&column["name"]), kind)
        };
        // A result that ends without the final message is incomplete.
        let pages = messages
            .chain(stream::once(ready(Err(unreachable(NAME, "a result was cut short")))))
            .try_take_while(|message| ready(Ok(message["message_type"] != "FINISH_SUCCESSFULLY")))
            .map_ok(|message| rows(&message["data"]));
        Ok(QueryResult {
            columns: items(&start["result_columns"]).iter().map(column_def).collect(),
            pages: pages.boxed(),
        })
    }

    async fn transaction(&self, statements: &[String]) -> Result<()> {
        let mut endpoint = self.endpoint.clone();
        self.run(&mut endpoint, "BEGIN TRANSACTION", true).await?;
        for statement in statements {
            if let Err(error) = self.run(&mut endpoint, statement, false).await {
                if error.reason != Reason::Unreachable {
                    self.run(&mut endpoint, "ROLLBACK", true).await.ok();
                }
                return Err(error);
            }
        }
        self.run(&mut endpoint, "COMMIT", false).await
    }

    /// A schema is only a prefix of its tables' names.
    async fn has_schema(&self, _: &str) -> Result<Option<bool>> {
        Ok(Some(true))
    }

    async fn upload(&self, staging_table: &StagingTable, file: &str, rows: Vec<RecordBatch>) -> Result<()> {
        self.staging_location.put(staging_table, file, rows).await
    }

    async fn delete_files(&self, staging_table: &TableName) -> Result<()> {
        self.staging_location.discard(staging_table).await
    }
}

impl Dialect for Firebolt {
    fn capabilities(&self) -> &Capabilities {
        &CAPABILITIES
    }

    fn type_name(&self, kind: ColumnKind) -> String {
        match kind {
            ColumnKind::Bytes => "BYTEA".into(),
            ColumnKind::List(element) => format!("ARRAY({})", self.type_name(element.kind())),
            kind if kind.is_text() => "TEXT".into(),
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

    fn table(&self, TableName { schema, name }: &TableName) -> String {
        self.ident(&(name_prefix(schema) + name))
    }

    fn unhex(&self, text: &str) -> String {
        format!("DECODE({text}, 'HEX')")
    }

    fn drop_schema(&self, _: &str) -> Option<String> {
        None
    }

    fn list_tables(&self, schema: &str) -> String {
        let prefix = name_prefix(schema);
        let (length, prefix) = (prefix.chars().count(), self.string(&prefix));
        format!(
            "SELECT substring(table_name, {}) AS name FROM information_schema.tables \
             WHERE substring(table_name, 1, {length}) = {prefix}",
            length + 1
        )
    }

    fn copy_into(&self, staging_table: &StagingTable, prefix: &str) -> Option<String> {
        let table = self.table(&staging_table.name);
        let columns = list(staging_table.columns.iter().map(|column| column.name.clone()));
        let files =
            format!("LOCATION => {}, PATTERN => '{}/{prefix}*'", self.string(&self.location), staging_table.name.name);
        Some(format!("INSERT INTO {table} ({columns}) SELECT {columns} FROM READ_PARQUET({files})"))
    }

    fn can_alter_in_place(&self, alteration: Alteration) -> bool {
        alteration.only_adds
    }
}

/// Every database has the schema `public`, but not all can have others. So other schemas become a name prefix.
fn name_prefix(schema: &str) -> String {
    if schema == "public" { String::new() } else { format!("{schema}_") }
}
