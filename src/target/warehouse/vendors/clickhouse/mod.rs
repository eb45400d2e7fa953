//! ClickHouse, over its HTTP interface.

mod dialect;

use std::sync::{Arc, OnceLock};

use arrow_array::RecordBatch;
use async_trait::async_trait;
use futures::{TryStreamExt, future::try_join_all};
use url::Url;
use uuid::Uuid;

use crate::{
    model::{self, ColumnKind, Error, Reason, Result, TableName, Warehouse, warehouse},
    target::warehouse::{
        Client, ColumnDef, Dialect, QueryResult, StagingTable, TextRow,
        auth::Authenticator,
        cells::{element_type, kind_of},
        client::{classify_error, into_pages, malformed_response, vendor_error},
        http::{Call, Http, Reply, RetryClass, endpoint_url, unreachable},
        staging_location::parquet,
    },
};

const NAME: &str = "ClickHouse";
const EXCEPTION: &str = "x-clickhouse-exception-code";
const SERVER_NAME: &str = "x-clickhouse-server-display-name";
/// Newer servers need this setting to replace a partition with an empty one, and older servers reject it.
const FROM_EMPTY: &str = "allow_replace_partition_from_empty_source";

/// How many connections are opened at once, to find out whether they all reach one server.
const PROBES: usize = 8;

const SETTINGS: [(&str, &str); 11] = [
    // Without this, a query can fail after the server has sent status 200.
    ("wait_end_of_query", "1"),
    ("final", "1"),
    ("mutations_sync", "2"),
    // Without this, an ALTER fails if another replica has not yet applied the one before it.
    ("alter_sync", "2"),
    // By default, nothing over 50 GB can be dropped or replaced, and an insert can write to 100 partitions.
    ("max_table_size_to_drop", "0"),
    ("max_partition_size_to_drop", "0"),
    ("max_partitions_per_insert_block", "0"),
    ("async_insert", "0"),
    ("insert_deduplicate", "0"),
    ("select_sequential_consistency", "1"),
    ("max_query_size", "16777216"),
];

pub struct ClickHouse {
    http: Http,
    url: Url,
    user: String,
    /// Whether this is ClickHouse Cloud, whose replicas share their tables.
    is_cloud: bool,
    /// The name of the one server that has the tables. It is never set for ClickHouse Cloud.
    server: OnceLock<String>,
}

impl ClickHouse {
    pub fn new(settings: &warehouse::ClickHouse, warehouse: &Warehouse) -> Result<Self> {
        let login = match &warehouse.login {
            model::warehouse::Login::Password(password) => {
                Authenticator::Fixed("x-clickhouse-key", "", password.clone())
            }
            _ => Authenticator::None,
        };
        let classify = |reply: &Reply| match reply.header(EXCEPTION)? {
            "192" | "193" | "194" | "516" => Some(RetryClass::Unauthorized),
            // Too many queries, and a replica that is behind on an earlier ALTER.
            "202" | "517" => Some(RetryClass::Throttled),
            // Timeouts, out of memory, too many parts, a read-only replica, Keeper, and an insert with unknown outcome.
            "159" | "209" | "210" | "241" | "242" | "252" | "319" | "999" => Some(RetryClass::Unknown),
            _ => Some(RetryClass::Final),
        };
        Ok(Self {
            http: Http::new(NAME, login, warehouse.ca.as_ref())?.with_classifier(classify),
            url: endpoint_url(Some(&settings.url), "")?,
            user: settings.user.clone().unwrap_or("default".into()),
            is_cloud: false,
            server: OnceLock::new(),
        })
    }

    pub async fn connect(mut self) -> Result<Self> {
        let cloud_mode = self.ask("SELECT value FROM system.settings WHERE name = 'cloud_mode'").await?;
        self.is_cloud = cloud_mode.body.starts_with(b"1");
        if !self.is_cloud {
            self.expect_one_server().await?;
        }
        Ok(self)
    }

    /// A table is on the server that created it. Behind a load balancer, rows and checkpoints would be scattered.
    async fn expect_one_server(&self) -> Result<()> {
        let replies = try_join_all((0..PROBES).map(|_| self.ask("SELECT serverUUID()"))).await?;
        if replies.iter().any(|reply| reply.body != replies[0].body) {
            return Err(Error::new(
                Reason::InvalidSpec,
                "The Target's url reaches several ClickHouse servers, which would each get only some of the rows",
                "Set url to the address of one server, and not to a load balancer or a Service of several pods.",
            ));
        }
        if let Some(name) = replies[0].header(SERVER_NAME) {
            self.server.get_or_init(|| name.into());
        }
        Ok(())
    }

    async fn ask(&self, query: &str) -> Result<Reply> {
        let reply = self.http.send(self.statement(query).safe()).await?;
        self.expect(&reply).map(|()| reply)
    }

    fn call(&self) -> Call {
        let call = Call::post(&self.url, &[]).header("x-clickhouse-user", &self.user);
        SETTINGS.iter().fold(call, |call, (name, value)| call.query(name, value))
    }

    fn statement(&self, sql: &str) -> Call {
        self.call().body("text/plain; charset=utf-8", sql.to_owned())
    }

    async fn run(&self, call: Call) -> Result<()> {
        self.expect(&self.http.send(call).await?)
    }

    fn expect(&self, reply: &Reply) -> Result<()> {
        if let Some((first, now)) = self.server.get().zip(reply.header(SERVER_NAME)).filter(|(first, now)| first != now)
        {
            return Err(unreachable(NAME, &format!("the server {now} answered in place of {first}")));
        }
        let message = || self.http.error_text(reply);
        match reply.header(EXCEPTION) {
            None if reply.is_success() => Ok(()),
            Some("497") => Err(vendor_error(NAME, Reason::PermissionDenied, &message())),
            Some(_) => Err(vendor_error(NAME, Reason::StatementFailed, &message())),
            None => Err(classify_error(NAME, &message())),
        }
    }
}

fn kind(sql_type: &str) -> ColumnKind {
    if let Some(element) = element_type(sql_type) {
        return ColumnKind::list_of(kind(element));
    }
    let unwrap =
        |text, wrapper| str::strip_prefix(text, wrapper).and_then(|rest: &str| rest.strip_suffix(')')).unwrap_or(text);
    match unwrap(unwrap(sql_type, "LowCardinality("), "Nullable(") {
        "Int8" | "UInt8" | "Int16" => ColumnKind::Int16,
        "UInt16" | "Int32" => ColumnKind::Int32,
        "UInt32" => ColumnKind::Int64,
        "UInt64" => ColumnKind::Decimal { precision: 20, scale: 0 },
        "Float32" => ColumnKind::Float32,
        "Date32" => ColumnKind::Date,
        other if other.starts_with("DateTime") => ColumnKind::Timestamp,
        other => kind_of(other),
    }
}

/// Parses one line of the TabSeparated format.
fn fields(line: &[u8]) -> TextRow {
    let unescape = |field: &[u8]| {
        let mut bytes = Vec::with_capacity(field.len());
        let mut rest = field.iter().copied();
        while let Some(byte) = rest.next() {
            bytes.push(match (byte == b'\\').then(|| rest.next()).flatten() {
                Some(b'n') => b'\n',
                Some(b't') => b'\t',
                Some(b'r') => b'\r',
                Some(b'b') => 8,
                Some(b'f') => 12,
                Some(b'0') => 0,
                escaped => escaped.unwrap_or(byte),
            });
        }
        String::from_utf8_lossy(&bytes).into_owned()
    };
    line.split(|&byte| byte == b'\t').map(|field| (field != b"\\N").then(|| unescape(field))).collect()
}

#[async_trait]
impl Client for ClickHouse {
    async fn execute(&self, sql: &str, id: Uuid) -> Result<()> {
        let call = || self.statement(sql).query("query_id", &id.to_string());
        match self.run(call()).await {
            Err(error) if error.cause.contains(FROM_EMPTY) => self.run(call().query(FROM_EMPTY, "1")).await,
            outcome => outcome,
        }
    }

    async fn query(self: Arc<Self>, sql: &str) -> Result<QueryResult> {
        let call = self.statement(sql).query("default_format", "TabSeparatedWithNamesAndTypes").safe();
        let (reply, lines) = self.http.lines(call).await?;
        self.expect(&reply)?;
        let mut rows = lines.map_ok(|line| fields(&line));
        let (names, types) =
            rows.try_next().await?.zip(rows.try_next().await?).ok_or_else(|| malformed_response(NAME, "columns"))?;
        let columns = names.into_iter().flatten().zip(types.iter().flatten());
        Ok(QueryResult {
            columns: columns.map(|(name, sql_type)| ColumnDef::new(name, kind(sql_type))).collect(),
            pages: into_pages(rows),
        })
    }

    async fn wait_for_statement(&self, _: &str, id: Uuid) -> Result<()> {
        // The statement may be running on any replica.
        let everywhere = if self.is_cloud { " ON CLUSTER default" } else { "" };
        match self.run(self.statement(&format!("KILL QUERY{everywhere} WHERE query_id = '{id}' SYNC")).safe()).await {
            Err(Error { cause, .. }) if cause.contains("NOTHING_TO_KILL") => Ok(()),
            outcome => outcome,
        }
    }

    async fn layout_columns(self: Arc<Self>, table: &TableName) -> Result<Vec<String>> {
        let query = format!(
            "SELECT name FROM system.columns WHERE database = {} AND table = {} AND (is_in_partition_key OR is_in_sorting_key)",
            self.string(&table.schema),
            self.string(&table.name)
        );
        self.query(&query).await?.values().await
    }

    async fn upload(&self, staging_table: &StagingTable, _: &str, rows: Vec<RecordBatch>) -> Result<()> {
        let call =
            self.call().query("query", &format!("INSERT INTO {} FORMAT Parquet", self.table(&staging_table.name)));
        self.run(call.body("application/octet-stream", parquet(rows).await?)).await
    }
}
