//! Azure SQL and Synapse, over TDS. The first takes rows in bulk, and the second copies files from Azure Storage.

mod connection;
mod dialect;
mod tunnel;
mod values;

use std::sync::Arc;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use tiberius::TokenRow;
use tokio::sync::{mpsc, oneshot};
use uuid::Uuid;

use self::connection::Pool;
use super::script;
use crate::{
    model::{Credentials, Error, Location, MergeMethod::*, Reason, Result, TableName, Warehouse, warehouse},
    target::{
        plain::Limits,
        warehouse::{
            Answer, Cells, Client, Dialect, Heading, Stage,
            cells::{cell, print},
            client::into_pages,
            dialect::{COMMON_ERA, Traits, list},
            files::Staging,
            http::invalid,
        },
    },
};

const AZURE_SQL: Traits = Traits {
    limits: Limits { name: "Azure SQL", days: COMMON_ERA, finite: true, ..Limits::PARQUET },
    quotes: ('[', ']'),
    backslashes: false,
    transaction: Some(500),
    methods: &[Merge, DeleteInsert, SwitchMerge],
};

const SYNAPSE: Traits = Traits {
    // COPY takes rows of 1 MB.
    limits: Limits { name: "Synapse", longest: 500_000, ..AZURE_SQL.limits },
    methods: &[DeleteInsert, SwitchMerge],
    ..AZURE_SQL
};

pub struct SqlServer {
    pool: Pool,
    traits: Traits,
    /// Synapse has one, with the address under which it reads it.
    staging: Option<(Staging, String)>,
}

impl SqlServer {
    pub fn azure_sql(settings: &warehouse::SqlServer, warehouse: &Warehouse) -> Result<Self> {
        Ok(Self { pool: Pool::new(AZURE_SQL.limits.name, settings, warehouse)?, traits: AZURE_SQL, staging: None })
    }

    pub fn synapse(settings: &warehouse::SqlServer, warehouse: &Warehouse) -> Result<Self> {
        let name = SYNAPSE.limits.name;
        let staging = Some((Staging::open(warehouse, name, Some("az://"))?, storage_address(warehouse)?));
        Ok(Self { pool: Pool::new(name, settings, warehouse)?, traits: SYNAPSE, staging })
    }

    async fn bulk_load(&self, stage: &Stage, rows: &[(&RecordBatch, usize)]) -> Result<()> {
        let (mut connection, table) = (self.pool.take().await?, self.table(&stage.name));
        let sending = async {
            let mut bulk = connection.client.bulk_insert(&table).await?;
            for &(batch, row) in rows {
                let mut cells = TokenRow::with_capacity(stage.columns.len());
                for (column, array) in stage.columns.iter().zip(batch.columns()) {
                    cells.push(values::to_tds(column.kind, cell(array, row)));
                }
                bulk.send(cells).await?;
            }
            bulk.finalize().await
        };
        sending.await.map_err(|error| self.pool.explain(error))?;
        self.pool.give_back(connection);
        Ok(())
    }

    /// For rows that a bulk load does not take. They are long, so a page has far fewer than the 1,000 that VALUES allows.
    async fn insert(&self, stage: &Stage, rows: &[(&RecordBatch, usize)]) -> Result<()> {
        let kinds = || stage.columns.iter().map(|column| column.kind);
        let as_text = |at: usize| {
            let (batch, row) = rows[at];
            Ok(kinds().zip(batch.columns()).map(|(kind, array)| print(kind, cell(array, row))).collect())
        };
        let literals = |row: Cells| list(kinds().zip(row).map(|(kind, text)| self.literal(kind, text.as_deref())));
        let mut pages = into_pages(stream::iter(0..rows.len()).map(as_text));
        while let Some(page) = pages.try_next().await? {
            let values = list(page.into_iter().map(|row| format!("({})", literals(row))));
            self.execute(&format!("INSERT INTO {} VALUES {values}", self.table(&stage.name)), Uuid::new_v4()).await?;
        }
        Ok(())
    }

    /// Sends the columns, and then the pages.
    async fn read(
        &self,
        sql: &str,
        columns: &mut Option<oneshot::Sender<Result<Vec<Heading>>>>,
        pages: &mpsc::Sender<Result<Vec<Cells>>>,
    ) -> Result<()> {
        let (mut connection, explain) = (self.pool.take().await?, |error| self.pool.explain(error));
        let mut result = connection.client.simple_query(sql).await.map_err(explain)?;
        let described = result.columns().await.map_err(explain)?.unwrap_or_default().to_vec();
        let as_text = |row: tiberius::Row| row.cells().map(|(_, data)| values::to_text(data)).collect();
        let mut chunks = into_pages(result.into_row_stream().map_ok(as_text).map_err(explain));
        loop {
            let page = chunks.try_next().await?.unwrap_or_default();
            if let Some(columns) = columns.take() {
                let heading = |(at, column): (usize, &tiberius::Column)| {
                    let first = page.iter().find_map(|row| row.get(at)?.as_deref());
                    Heading::new(column.name(), values::kind(column.column_type(), first))
                };
                columns.send(Ok(described.iter().enumerate().map(heading).collect())).ok();
            }
            if page.is_empty() {
                break;
            }
            if pages.send(Ok(page)).await.is_err() {
                return Ok(());
            }
        }
        drop(chunks);
        self.pool.give_back(connection);
        Ok(())
    }
}

/// What takes the place of `az:/` in the staging's URL.
fn storage_address(warehouse: &Warehouse) -> Result<String> {
    if let Some(Location::Bucket { endpoint: Some(endpoint), .. }) = &warehouse.staging {
        return Ok(endpoint.trim_end_matches('/').into());
    }
    let account = ["AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"].into_iter().find_map(|name| match warehouse
        .staging_credentials()?
    {
        Credentials::Keys(keys) => keys.get(name).map(|account| account.expose().trim().to_owned()),
        Credentials::Ambient => std::env::var(name).ok(),
    });
    let account =
        account.ok_or_else(|| invalid("The staging has neither an endpoint nor AZURE_STORAGE_ACCOUNT_NAME"))?;
    Ok(format!("https://{account}.blob.core.windows.net"))
}

#[async_trait]
impl Client for SqlServer {
    async fn execute(&self, sql: &str, _: Uuid) -> Result<()> {
        let mut connection = self.pool.take().await?;
        let outcome =
            async { connection.client.simple_query(sql).await?.try_for_each(|_| async { Ok(()) }).await }.await;
        outcome.map_err(|error| self.pool.explain(error))?;
        self.pool.give_back(connection);
        Ok(())
    }

    async fn query(self: Arc<Self>, sql: &str) -> Result<Answer> {
        let ((tell, told), (sender, mut receiver), sql) = (oneshot::channel(), mpsc::channel(1), sql.to_owned());
        // The rows borrow their connection, so a task must own both.
        tokio::spawn(async move {
            let mut tell = Some(tell);
            match (self.read(&sql, &mut tell, &sender).await, tell) {
                (Err(error), Some(tell)) => drop(tell.send(Err(error))),
                (Err(error), None) => drop(sender.send(Err(error)).await),
                (Ok(()), _) => {}
            }
        });
        let columns = told.await.map_err(Error::internal)??;
        Ok(Answer { columns, pages: stream::poll_fn(move |context| receiver.poll_recv(context)).boxed() })
    }

    /// As one batch, so that a worker that freezes holds no lock.
    async fn transaction(&self, statements: &[String]) -> Result<()> {
        self.execute(&script("SET XACT_ABORT ON; BEGIN TRANSACTION", statements, "COMMIT TRANSACTION"), Uuid::new_v4())
            .await
    }

    async fn check(self: Arc<Self>) -> Result<()> {
        if self.staging.is_none() {
            return Ok(());
        }
        let setting = "SELECT is_read_committed_snapshot_on FROM sys.databases WHERE name = DB_NAME()";
        if self.query(setting).await?.rows().await? != [[Some("f".to_owned())]] {
            return Ok(());
        }
        let remedy = "In master, run: ALTER DATABASE [the pool] SET READ_COMMITTED_SNAPSHOT ON;";
        Err(Error::new(
            Reason::TargetConflict,
            "Readers of this Synapse pool would see loads that are half done",
            remedy,
        ))
    }

    async fn send(&self, stage: &Stage, file: &str, rows: Vec<RecordBatch>) -> Result<()> {
        if let Some((staging, _)) = &self.staging {
            return staging.put(stage, file, rows).await;
        }
        let all = rows.iter().flat_map(|batch| (0..batch.num_rows()).map(move |row| (batch, row)));
        let fits = |(batch, row): &(&RecordBatch, usize)| {
            batch.columns().iter().all(|array| values::fits_bulk(cell(array, *row)))
        };
        let (short, long): (Vec<_>, Vec<_>) = all.partition(fits);
        if !short.is_empty() {
            self.bulk_load(stage, &short).await?;
        }
        // Some rows may be in, so the call may no longer pass for one that had no effect.
        self.insert(stage, &long).await.map_err(|error| match error.reason {
            Reason::ServerBusy => Error { reason: Reason::Unreachable, ..error },
            _ => error,
        })
    }

    async fn load(&self, stage: &Stage, prefix: &str) -> Result<()> {
        let Some((staging, address)) = &self.staging else { return Ok(()) };
        let files = format!("{}{prefix}*", staging.url(&stage.name).replacen("az:/", address, 1)).replace('\'', "''");
        let options = "FILE_TYPE = 'PARQUET', CREDENTIAL = (IDENTITY = 'Managed Identity')";
        self.execute(&format!("COPY INTO {} FROM '{files}' WITH ({options})", self.table(&stage.name)), Uuid::new_v4())
            .await
    }

    async fn discard(&self, stage: &TableName) -> Result<()> {
        match &self.staging {
            Some((staging, _)) => staging.discard(stage).await,
            None => Ok(()),
        }
    }
}
