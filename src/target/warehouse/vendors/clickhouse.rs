//! ClickHouse, over its HTTP interface. It has no MERGE, so a table with a key is a ReplacingMergeTree.

use std::sync::Arc;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use futures::TryStreamExt;
use url::Url;
use uuid::Uuid;

use crate::{
    model::{self, ColumnKind, Error, MergeMethod, Reason, Result, TableName, Warehouse, metadata, warehouse},
    target::{
        layout::Limits,
        warehouse::{
            Client, ColumnDef, Dialect, QueryResult, StagingTable, TextRow,
            auth::Authenticator,
            cells::kind_of,
            client::{classify_error, into_pages, malformed_response, vendor_error},
            commit_log::CommitStep,
            dialect::{Alteration, Capabilities},
            dml::{Dml, TOMBSTONE},
            http::{Call, Http, Reply, RetryClass, endpoint_url},
            staging_location::parquet,
        },
    },
};

const NAME: &str = "ClickHouse";
const EXCEPTION: &str = "x-clickhouse-exception-code";
/// Newer servers need this setting to replace a partition with an empty one, and older servers reject it.
const FROM_EMPTY: &str = "allow_replace_partition_from_empty_source";

const CAPABILITIES: Capabilities = Capabilities {
    // The years 1900 to 2299.
    limits: Limits { name: NAME, day_range: -25_567..=120_529, ..Limits::PARQUET },
    quotes: ('`', '`'),
    backslash_escapes: true,
    max_transaction_statements: None,
    merge_methods: &[MergeMethod::InsertOnConflict],
};

const SETTINGS: [(&str, &str); 7] = [
    // Without this, a query can fail after the server has sent status 200.
    ("wait_end_of_query", "1"),
    ("final", "1"),
    ("mutations_sync", "2"),
    ("async_insert", "0"),
    ("insert_deduplicate", "0"),
    ("select_sequential_consistency", "1"),
    ("max_query_size", "16777216"),
];

pub struct ClickHouse {
    http: Http,
    url: Url,
    user: String,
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
            "202" => Some(RetryClass::Throttled),
            // Timeouts, out of memory, too many parts, a read-only replica, Keeper, and an insert with unknown outcome.
            "159" | "209" | "210" | "241" | "242" | "252" | "319" | "999" => Some(RetryClass::Unknown),
            _ => Some(RetryClass::Final),
        };
        Ok(Self {
            http: Http::new(NAME, login, warehouse.ca.as_ref())?.with_classifier(classify),
            url: endpoint_url(Some(&settings.url), "")?,
            user: settings.user.clone().unwrap_or("default".into()),
        })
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
        let message = || self.http.error_text(reply);
        match reply.header(EXCEPTION) {
            None if reply.is_success() => Ok(()),
            Some("60" | "81") => Err(vendor_error(NAME, Reason::TableNotFound, &message())),
            Some("497") => Err(vendor_error(NAME, Reason::PermissionDenied, &message())),
            Some(_) => Err(vendor_error(NAME, Reason::StatementFailed, &message())),
            None => Err(classify_error(NAME, &message())),
        }
    }

    fn definition(&self, table: &Dml) -> String {
        let name = table.name();
        let columns = table.definitions();
        if table.key.is_empty() {
            return format!("{name} ({columns}) ENGINE = MergeTree ORDER BY tuple()");
        }
        // The version column of a ReplacingMergeTree cannot be Nullable.
        let version = format!("{} {}", self.ident(metadata::LOADED_AT), self.type_name(ColumnKind::TimestampTz));
        let columns =
            columns.replace(&version, &format!("{} {}", metadata::LOADED_AT, plain_type(ColumnKind::TimestampTz)));
        format!(
            "{name} ({columns}, {TOMBSTONE} UInt8 DEFAULT 0) ENGINE = ReplacingMergeTree({}, {TOMBSTONE}) ORDER BY ({})",
            metadata::LOADED_AT,
            table.key_names()
        )
    }
}

fn plain_type(kind: ColumnKind) -> String {
    match kind {
        ColumnKind::Bool
        | ColumnKind::Int16
        | ColumnKind::Int32
        | ColumnKind::Int64
        | ColumnKind::Float32
        | ColumnKind::Float64 => format!("{kind:?}"),
        ColumnKind::Decimal { precision, scale } => format!("Decimal({precision}, {scale})"),
        ColumnKind::Date => "Date32".into(),
        // Without a time zone, values would be shown in the server's.
        ColumnKind::Timestamp | ColumnKind::TimestampTz => "DateTime64(6, 'UTC')".into(),
        _ => "String".into(),
    }
}

fn kind(sql_type: &str) -> ColumnKind {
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
        match self.run(self.statement(&format!("KILL QUERY WHERE query_id = '{id}' SYNC")).safe()).await {
            Err(Error { cause, .. }) if cause.contains("NOTHING_TO_KILL") => Ok(()),
            outcome => outcome,
        }
    }

    async fn upload(&self, staging_table: &StagingTable, _: &str, rows: Vec<RecordBatch>) -> Result<()> {
        let call =
            self.call().query("query", &format!("INSERT INTO {} FORMAT Parquet", self.table(&staging_table.name)));
        self.run(call.body("application/octet-stream", parquet(rows).await?)).await
    }
}

impl Dialect for ClickHouse {
    fn capabilities(&self) -> &Capabilities {
        &CAPABILITIES
    }

    fn type_name(&self, kind: ColumnKind) -> String {
        format!("Nullable({})", plain_type(kind))
    }

    fn stored_kind(&self, kind: ColumnKind) -> ColumnKind {
        if kind == ColumnKind::Time { ColumnKind::Text } else { super::super::dialect::text_if_unsupported(kind) }
    }

    fn column_type(&self, kind: ColumnKind, is_key: bool) -> String {
        if is_key { plain_type(kind) } else { self.type_name(kind) }
    }

    fn is_implicit(&self, column: &str) -> bool {
        column == TOMBSTONE
    }

    fn ident(&self, name: &str) -> String {
        format!("`{}`", name.replace('\\', "\\\\").replace('`', "\\`"))
    }

    /// Older servers cannot parse a UTC offset. It is safe to remove, because the column's time zone is UTC.
    fn parse(&self, text: &str, kind: ColumnKind) -> String {
        self.cast(
            &if kind == ColumnKind::TimestampTz { format!("replaceOne({text}, '+00', '')") } else { text.into() },
            kind,
        )
    }

    fn unhex(&self, text: &str) -> String {
        format!("unhex({text})")
    }

    fn lossless(&self, value: &str, kind: ColumnKind) -> String {
        if kind == ColumnKind::Bytes { format!("hex({value})") } else { value.into() }
    }

    fn create_schema(&self, schema: &str) -> String {
        format!("CREATE DATABASE IF NOT EXISTS {}", self.ident(schema))
    }

    fn list_tables(&self, schema: &str) -> String {
        format!("SELECT name FROM system.tables WHERE database = {}", self.string(schema))
    }

    fn create(&self, table: &Dml) -> String {
        format!("CREATE TABLE {}", self.definition(table))
    }

    fn create_as(&self, name: &TableName, select: &str) -> String {
        format!("CREATE TABLE {} ENGINE = MergeTree ORDER BY tuple() AS {select}", self.table(name))
    }

    fn drop_table(&self, name: &TableName) -> String {
        format!("DROP TABLE IF EXISTS {} SYNC", self.table(name))
    }

    fn can_alter_in_place(&self, alteration: Alteration) -> bool {
        !alteration.touches_key
    }

    fn update_all(&self, table: &TableName, assignments: &str) -> String {
        format!("ALTER TABLE {} UPDATE {assignments} WHERE 1", self.table(table))
    }

    fn overwrite(&self, table: &Dml, rows: &str, temp_table: &TableName) -> Vec<String> {
        let (name, copy) = (table.name(), Dml { name: temp_table, ..*table });
        vec![
            self.drop_table(temp_table),
            format!("CREATE TABLE {} AS {name}", copy.name()),
            copy.insert(rows),
            format!("ALTER TABLE {name} REPLACE PARTITION tuple() FROM {}", copy.name()),
        ]
    }

    fn insert_atomically(&self, table: &Dml, rows: &str, temp_table: &TableName) -> Vec<String> {
        let mut statements = self.overwrite(table, rows, temp_table);
        statements.pop();
        statements.push(format!("ALTER TABLE {} ATTACH PARTITION ALL FROM {}", table.name(), self.table(temp_table)));
        statements
    }

    fn rebuild(&self, table: &Dml, rows: &str, temp_table: &TableName) -> Vec<String> {
        let copy = Dml { name: temp_table, ..*table };
        let exchange = format!("EXCHANGE TABLES {} AND {}", copy.name(), table.name());
        vec![self.drop_table(temp_table), self.create(&copy), copy.insert(rows), exchange]
    }

    /// An insert of several blocks can be applied partly, so its rows are deleted before it is repeated.
    fn append(&self, table: &Dml, rows: &str, ours: &str) -> CommitStep {
        CommitStep {
            undo: Some(format!("ALTER TABLE {} DELETE WHERE {ours}", table.name())),
            ..CommitStep::dml(vec![table.insert(rows)])
        }
    }
}
