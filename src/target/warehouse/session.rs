//! SQL on any warehouse. No state is kept on the server between calls.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use uuid::Uuid;

use super::{
    Answer, Client, Dialect, Heading,
    cells::normal,
    client::{Cells, garbled},
    vendors,
};
use crate::model::{self, NameCase, Reason, Result, TableName, backoff};

/// How many tables are worked on at once. A statement's time is mostly waiting.
pub const AT_ONCE: usize = 4;
const TRIES_WHEN_BUSY: u32 = 7;

#[derive(Clone)]
pub struct Session {
    pub dialect: Arc<dyn Dialect>,
    pub(super) client: Arc<dyn Client>,
    /// The schema of Tailrace's own tables.
    pub(super) home: String,
    case_blind: bool,
}

impl Session {
    pub async fn connect(warehouse: &model::Warehouse) -> Result<Self> {
        let (dialect, client) = vendors::connect(warehouse).await?;
        let upper = warehouse.naming(NameCase::Native).case == NameCase::Upper;
        let home = if upper { "TAILRACE" } else { "tailrace" }.into();
        Ok(Self { dialect, client, home, case_blind: warehouse.naming(NameCase::Preserve).case_insensitive })
    }

    pub async fn execute(&self, sql: &str) -> Result<()> {
        patiently(|| self.client.execute(sql, Uuid::new_v4())).await
    }

    /// For a statement that does no harm twice, even if the first still runs.
    pub(super) async fn insist(&self, sql: &str) -> Result<()> {
        match self.execute(sql).await {
            Err(error) if error.reason == Reason::Unreachable => self.execute(sql).await,
            outcome => outcome,
        }
    }

    /// One transaction, where the warehouse has them.
    pub async fn script(&self, statements: &[String]) -> Result<()> {
        if self.dialect.traits().transaction.is_some() {
            return patiently(|| self.client.transaction(statements)).await;
        }
        for statement in statements {
            self.execute(statement).await?;
        }
        Ok(())
    }

    /// Cells are in PostgreSQL's text form.
    pub async fn query(&self, sql: &str) -> Result<Answer> {
        let Answer { columns, pages } = patiently(|| self.client.clone().query(sql)).await?;
        let kinds: Vec<_> = columns.iter().map(|column| column.kind).collect();
        let read = move |page: Vec<Cells>| {
            let row = |row: Cells| row.into_iter().zip(&kinds).map(|(cell, &kind)| Some(normal(kind, cell?))).collect();
            page.into_iter().map(row).collect()
        };
        Ok(Answer { columns, pages: pages.map_ok(read).boxed() })
    }

    /// The one whole number that a query gives. NULL is 0.
    pub(super) async fn number(&self, sql: &str) -> Result<i64> {
        let rows = self.query(sql).await?.rows().await?;
        let number = rows.first().and_then(|row| row.first()?.as_deref().unwrap_or("0").parse().ok());
        number.ok_or_else(|| garbled(self.dialect.traits().limits.name, "the number that was asked for"))
    }

    /// None if there is no such table.
    pub async fn columns(&self, table: &TableName) -> Result<Option<Vec<Heading>>> {
        match self.query(&format!("SELECT * FROM {} WHERE 1 = 0", self.dialect.table(table))).await {
            Ok(answer) => Ok(Some(answer.columns)),
            Err(error) if error.reason == Reason::TableNotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(super) fn same_name(&self, one: &str, other: &str) -> bool {
        one == other || self.case_blind && one.to_lowercase() == other.to_lowercase()
    }

    /// Runs a statement that creates a table. Its schema is made only if need be, since that takes another grant.
    pub(super) async fn create(&self, table: &TableName, sql: &str) -> Result<()> {
        match self.execute(sql).await {
            Err(error) if error.reason == Reason::TableNotFound => {
                // Another worker may be making it too.
                let made = self.execute(&self.dialect.create_schema(&table.schema)).await;
                self.execute(sql).await.map_err(|error| made.err().unwrap_or(error))
            }
            outcome => outcome,
        }
    }

    /// A new name in Tailrace's own schema.
    pub(super) fn scratch(&self, prefix: &str) -> TableName {
        TableName::new(&self.home, format!("{prefix}{:016x}", Uuid::new_v4().as_u64_pair().1))
    }

    /// A table that stays is dropped at the next start.
    pub(super) async fn discard(&self, tables: Vec<TableName>) {
        let drop_one = |table: TableName| async move {
            // The table goes last, as it is what shows that there may be files.
            self.client.discard(&table).await?;
            self.insist(&self.dialect.drop_table(&table)).await
        };
        let outcomes: Vec<_> = stream::iter(tables).map(drop_one).buffer_unordered(AT_ONCE).collect().await;
        if let Some(error) = outcomes.into_iter().find_map(Result::err) {
            tracing::warn!("A staging table could not be dropped. {}", error.cause);
        }
    }
}

/// Tries again what has failed for the moment, and so had no effect.
pub async fn patiently<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    let mut failures = 0;
    loop {
        match attempt().await {
            Err(error) if error.reason == Reason::ServerBusy && failures < TRIES_WHEN_BUSY => failures += 1,
            outcome => return outcome,
        }
        tokio::time::sleep(backoff(failures, Duration::from_secs(10))).await;
    }
}
