//! Runs SQL steps on a warehouse.

use async_trait::async_trait;
use futures::TryStreamExt;
use sqlparser::dialect::{self as lexers, Dialect};

use super::{Receipt, RowSource, SETTLE_TIMEOUT, SqlEngine, Syntax, TableWrite, render::statements};
use crate::{
    logic::{
        files,
        spool::{Field, Spool, SpoolWriter},
        step_failed,
    },
    model::{self, ColumnKind, Error, LoadingMode, NameCase, Reason, Result, TableName, warehouse::Vendor},
    target::warehouse::{BadKey, ColumnDef, QueryResult, Session, SqlStep},
};

/// The statements that every warehouse with transactions accepts inside one.
const DML_KEYWORDS: [&str; 4] = ["INSERT", "UPDATE", "DELETE", "MERGE"];
/// A script with a statement that starts with one of these words is procedural, and must be sent in one piece.
const PROCEDURAL_KEYWORDS: [&str; 3] = ["BEGIN", "DECLARE", "END"];

pub fn lexer(warehouse: &model::Warehouse) -> &'static dyn Dialect {
    match warehouse.vendor {
        Vendor::Snowflake(_) => &lexers::SnowflakeDialect,
        Vendor::BigQuery(_) => &lexers::BigQueryDialect,
        Vendor::Redshift(_) => &lexers::RedshiftSqlDialect {},
        Vendor::Databricks(_) => &lexers::DatabricksDialect,
        Vendor::AzureSql(_) | Vendor::Synapse(_) => &lexers::MsSqlDialect {},
        Vendor::ClickHouse(_) => &lexers::ClickHouseDialect {},
        Vendor::Firebolt(_) => &lexers::PostgreSqlDialect {},
        Vendor::Athena(_) | Vendor::TreasureData(_) => &lexers::AnsiDialect {},
    }
}

pub struct WarehouseEngine {
    sql_step: SqlStep,
    lexer: &'static dyn Dialect,
    case: NameCase,
}

impl WarehouseEngine {
    pub async fn connect(warehouse: &model::Warehouse, Receipt { logic_river, run, step }: Receipt) -> Result<Self> {
        let sql_step = SqlStep::new(Session::connect(warehouse).await?, &logic_river, run, &step);
        Ok(Self { sql_step, lexer: lexer(warehouse), case: warehouse.naming(NameCase::Native).case })
    }

    /// Gives a name the case that a River would give it in this warehouse.
    fn cased(&self, name: &str) -> String {
        match self.case {
            NameCase::Upper => name.to_uppercase(),
            NameCase::Lower => name.to_lowercase(),
            NameCase::Native | NameCase::Preserve => name.into(),
        }
    }

    fn cased_table(&self, table: &TableName) -> TableName {
        TableName::new(self.cased(&table.schema), self.cased(&table.name))
    }

    async fn run(&mut self, sql: &str) -> Result<()> {
        let statements = statements(sql, self.lexer);
        let begins_with = |statement: &str, words: &[&str]| {
            let first = statement.split(|c: char| !c.is_alphabetic()).next().unwrap_or_default();
            words.iter().any(|word| word.eq_ignore_ascii_case(first))
        };
        let transaction_limit = self.sql_step.session.dialect.capabilities().max_transaction_statements;
        let fits = transaction_limit.is_some_and(|limit| statements.len() < limit);
        if statements.iter().any(|statement| begins_with(statement, &PROCEDURAL_KEYWORDS)) {
            self.sql_step.execute(sql).await?;
        } else if fits && statements.iter().all(|statement| begins_with(statement, &DML_KEYWORDS)) {
            let end = |statement: &&str| self.terminated(statement);
            return self.sql_step.commit(statements.iter().map(end).collect(), 0).await;
        } else {
            for statement in statements {
                self.sql_step.execute(&self.terminated(statement)).await?;
            }
        }
        self.sql_step.commit(Vec::new(), 0).await
    }

    fn terminated(&self, statement: &str) -> String {
        format!("{statement}{}", self.sql_step.session.dialect.terminator())
    }

    /// Uploads the rows to a staging table, and returns a query that reads them.
    async fn stage_rows(&self, spool: &Spool) -> Result<String> {
        let column = |(field, kind): (&Field, ColumnKind)| ColumnDef::new(self.cased(&field.name), kind);
        let columns: Vec<_> = spool.fields.iter().zip(spool.fixed_scale_kinds()?).map(column).collect();
        let kinds: Vec<_> = columns.iter().map(|column| self.sql_step.sent_as(column.kind)).collect();
        self.sql_step.stage_rows(&columns, files::batches(spool, &kinds)?).await
    }

    async fn load(&mut self, source: RowSource<'_>, into: &TableWrite<'_>) -> Result<u64> {
        let table = self.cased_table(&into.table);
        let query = match source {
            RowSource::Query(query) => query.to_owned(),
            RowSource::Rows(spool) if !spool.fields.is_empty() => self.stage_rows(spool).await?,
            RowSource::Rows(_) if self.sql_step.columns(&table).await?.is_none() => return Ok(0),
            RowSource::Rows(_) => format!("SELECT * FROM {} WHERE 1 = 0", self.table(&into.table)),
        };
        let columns = self.sql_step.build_result(&query).await?;
        let mut key = Vec::new();
        if into.mode == LoadingMode::UpsertMerge {
            let names = into.resolve_key(&columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>())?;
            key = columns.iter().filter(|column| names.contains(&column.name.as_str())).collect();
            match self.sql_step.check_key(&key).await? {
                Some(BadKey::Repeated) => return Err(into.duplicate_key_error()),
                Some(BadKey::Null) => {
                    let cause = format!("A row for {table} has NULL in its key, which a warehouse cannot match");
                    return Err(step_failed(cause, "Replace the NULL with COALESCE, or filter the row out."));
                }
                None => {}
            }
        }
        self.sql_step.write_result(&columns, &table, into.mode, &key).await
    }
}

impl Syntax for WarehouseEngine {
    fn name(&self, name: &str) -> String {
        self.sql_step.session.dialect.ident(name)
    }

    fn text(&self, text: &str) -> String {
        self.sql_step.session.dialect.string(text)
    }

    fn boolean(&self, boolean: bool) -> String {
        self.sql_step.session.dialect.boolean(boolean)
    }

    fn temporal(&self, kind: ColumnKind, text: &str) -> String {
        self.sql_step.session.dialect.literal(kind, Some(text))
    }

    fn table(&self, table: &TableName) -> String {
        self.sql_step.session.dialect.table(&self.cased_table(table))
    }
}

#[async_trait(?Send)]
impl SqlEngine for WarehouseEngine {
    fn syntax(&self) -> &dyn Syntax {
        self
    }

    async fn script(&mut self, sql: &str) -> Result<Option<u64>> {
        if self.sql_step.completed_rows().await?.is_none() {
            self.run(sql).await.map_err(with_step_remedy)?;
        }
        Ok(None)
    }

    async fn query(&mut self, sql: &str, mut rows: SpoolWriter) -> Result<Spool> {
        let QueryResult { columns, mut pages } = self.sql_step.session.query(sql).await.map_err(with_step_remedy)?;
        while let Some(page) = pages.try_next().await.map_err(with_step_remedy)? {
            page.iter().try_for_each(|row| rows.push(&row.iter().map(Option::as_deref).collect::<Vec<_>>()))?;
        }
        rows.finish(columns.into_iter().map(|ColumnDef { name, kind }| Field { name, kind, numeric: false }).collect())
    }

    async fn write(&mut self, source: RowSource<'_>, into: &TableWrite<'_>) -> Result<u64> {
        let done = self.sql_step.completed_rows().await?;
        // An interrupted attempt may have left its staging tables behind.
        self.sql_step.drop_temp_tables().await;
        if let Some(rows) = done {
            return Ok(rows);
        }
        let rows = self.load(source, into).await.map_err(with_step_remedy)?;
        self.sql_step.drop_temp_tables().await;
        Ok(rows)
    }

    async fn settle(&mut self) -> Result<Option<u64>> {
        self.sql_step.settle(SETTLE_TIMEOUT).await
    }
}

/// Replaces the usual remedy, which promises an automatic retry. A step is retried only if it has `retries`.
fn with_step_remedy(error: Error) -> Error {
    match error.reason {
        Reason::ServerBusy | Reason::Unreachable => {
            Error { remedy: "Run the LogicRiver again, or set `retries` on the step.".into(), ..error }
        }
        _ => error,
    }
}
