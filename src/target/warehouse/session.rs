//! Runs SQL on any warehouse, retrying while it is busy. No state is kept on the server between calls.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use uuid::Uuid;

use super::{
    Client, Dialect, QueryResult,
    cells::{to_postgres_text, without_nested_kinds},
    client::{TextRow, WIDE_DECIMAL, malformed_response},
    vendors,
};
use crate::model::{self, ColumnKind, NameCase, Reason, Result, TableName, backoff};

/// How many tables are processed concurrently. Most of a statement's time is spent waiting.
pub const CONCURRENT_TABLES: usize = 4;
const MAX_BUSY_RETRIES: u32 = 7;

#[derive(Clone)]
pub struct Session {
    pub dialect: Arc<dyn Dialect>,
    pub(super) client: Arc<dyn Client>,
    /// The database schema that holds Tailrace's own tables.
    pub(super) internal_schema: String,
    case_insensitive: bool,
}

impl Session {
    pub async fn connect(warehouse: &model::Warehouse) -> Result<Self> {
        let (dialect, client) = vendors::connect(warehouse).await?;
        Ok(Self::new(warehouse, dialect, client))
    }

    pub(super) fn new(warehouse: &model::Warehouse, dialect: Arc<dyn Dialect>, client: Arc<dyn Client>) -> Self {
        let upper = warehouse.naming(NameCase::Native).case == NameCase::Upper;
        Self {
            dialect,
            client,
            internal_schema: if upper { "TAILRACE" } else { "tailrace" }.into(),
            case_insensitive: warehouse.naming(NameCase::Preserve).case_insensitive,
        }
    }

    pub async fn execute(&self, sql: &str) -> Result<()> {
        retry_while_busy(|| self.client.execute(sql, Uuid::new_v4())).await
    }

    /// Retries once if the response is lost. The statement must be safe to repeat, even while the first is running.
    pub(super) async fn execute_idempotent(&self, sql: &str) -> Result<()> {
        match self.execute(sql).await {
            Err(error) if error.reason == Reason::Unreachable => self.execute(sql).await,
            outcome => outcome,
        }
    }

    /// Runs the statements in order, in one transaction if the warehouse has transactions.
    pub async fn script(&self, statements: &[String]) -> Result<()> {
        if self.dialect.capabilities().max_transaction_statements.is_some() {
            return retry_while_busy(|| self.client.transaction(statements)).await;
        }
        for statement in statements {
            self.execute(statement).await?;
        }
        Ok(())
    }

    /// Runs a query, and returns its values in PostgreSQL's text form.
    pub async fn query(&self, sql: &str) -> Result<QueryResult> {
        let QueryResult { columns, pages } = self.raw_query(sql).await?;
        let mut columns = without_nested_kinds(columns);
        for column in columns.iter_mut().filter(|column| column.kind == WIDE_DECIMAL) {
            column.kind = ColumnKind::Other;
        }
        let kinds: Vec<_> = columns.iter().map(|column| column.kind).collect();
        let read = move |page: Vec<TextRow>| {
            let row = |row: TextRow| {
                row.into_iter().zip(&kinds).map(|(cell, &kind)| Some(to_postgres_text(kind, cell?))).collect()
            };
            page.into_iter().map(row).collect()
        };
        Ok(QueryResult { columns, pages: pages.map_ok(read).boxed() })
    }

    /// Runs a query, and returns its columns and values as the vendor's client gives them.
    pub(super) async fn raw_query(&self, sql: &str) -> Result<QueryResult> {
        retry_while_busy(|| self.client.clone().query(sql)).await
    }

    /// Runs a query that returns one integer. NULL counts as 0.
    pub(super) async fn query_number(&self, sql: &str) -> Result<i64> {
        let rows = self.query(sql).await?.rows().await?;
        let number = rows.first().and_then(|row| row.first()?.as_deref().unwrap_or("0").parse().ok());
        number.ok_or_else(|| malformed_response(self.dialect.capabilities().limits.name, "the expected number"))
    }

    pub(super) fn same_name(&self, one: &str, other: &str) -> bool {
        one == other || self.case_insensitive && one.to_lowercase() == other.to_lowercase()
    }

    /// Returns a unique table name in Tailrace's own database schema.
    pub(super) fn temp_table_name(&self, prefix: &str) -> TableName {
        TableName::new(&self.internal_schema, format!("{prefix}{:016x}", Uuid::new_v4().as_u64_pair().1))
    }

    /// Drops staging tables and their files. A failure is only logged, since the next start drops what is left.
    pub(super) async fn drop_temp_tables(&self, tables: Vec<TableName>) {
        if let Err(error) = self.drop_tables(tables).await {
            tracing::warn!("Could not drop a staging table. {}", error.cause);
        }
    }

    /// Tries to drop every table with its staged files, and returns the first error.
    pub(super) async fn drop_tables(&self, tables: Vec<TableName>) -> Result<()> {
        let drop_one = |table: TableName| async move {
            // Drop the table last, because it is the only sign that there may be files to delete.
            if table.schema == self.internal_schema {
                self.client.delete_files(&table).await?;
            }
            self.execute_idempotent(&self.dialect.drop_table(&table)).await
        };
        let outcomes: Vec<_> = stream::iter(tables).map(drop_one).buffer_unordered(CONCURRENT_TABLES).collect().await;
        outcomes.into_iter().collect()
    }
}

/// Retries after `ServerBusy`, which means that the attempt had no effect.
pub async fn retry_while_busy<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    let mut failures = 0;
    loop {
        match attempt().await {
            Err(error) if error.reason == Reason::ServerBusy && failures < MAX_BUSY_RETRIES => failures += 1,
            outcome => return outcome,
        }
        tokio::time::sleep(backoff(failures, Duration::from_secs(10))).await;
    }
}
