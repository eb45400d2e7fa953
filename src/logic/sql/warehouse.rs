//! SQL steps on the warehouses.

use async_trait::async_trait;
use futures::TryStreamExt;
use sqlparser::dialect::{self as lexers, Dialect};

use super::{Engine, Receipt, Source, Syntax, TIME_TO_SETTLE, TableWrite, render::statements};
use crate::{
    logic::{
        failed, files,
        spool::{Field, Spool, SpoolWriter},
    },
    model::{self, ColumnKind, Error, LoadingMode, NameCase, Reason, Result, TableName, warehouse::Vendor},
    target::warehouse::{Answer, BadKey, Errand, Heading, Session},
};

/// What every warehouse with transactions takes in one.
const CHANGES_ROWS: [&str; 4] = ["INSERT", "UPDATE", "DELETE", "MERGE"];
/// A script with one of these is a program, whose statements cannot be sent one by one.
const PROCEDURAL: [&str; 3] = ["BEGIN", "DECLARE", "END"];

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

pub struct Warehouse {
    errand: Errand,
    lexer: &'static dyn Dialect,
    case: NameCase,
}

impl Warehouse {
    pub async fn connect(warehouse: &model::Warehouse, Receipt { logic_river, run, step }: Receipt) -> Result<Self> {
        let errand = Errand::new(Session::connect(warehouse).await?, &logic_river, run, &step);
        Ok(Self { errand, lexer: lexer(warehouse), case: warehouse.naming(NameCase::Native).case })
    }

    /// As a River would name it there.
    fn cased(&self, name: &str) -> String {
        match self.case {
            NameCase::Upper => name.to_uppercase(),
            NameCase::Lower => name.to_lowercase(),
            NameCase::Native | NameCase::Preserve => name.into(),
        }
    }

    fn own(&self, table: &TableName) -> TableName {
        TableName::new(self.cased(&table.schema), self.cased(&table.name))
    }

    async fn run(&mut self, sql: &str) -> Result<()> {
        let statements = statements(sql, self.lexer);
        let begins_with = |statement: &str, words: &[&str]| {
            let first = statement.split(|c: char| !c.is_alphabetic()).next().unwrap_or_default();
            words.iter().any(|word| word.eq_ignore_ascii_case(first))
        };
        let fits = self.errand.session.dialect.traits().transaction.is_some_and(|most| statements.len() < most);
        if statements.iter().any(|statement| begins_with(statement, &PROCEDURAL)) {
            self.errand.execute(sql).await?;
        } else if fits && statements.iter().all(|statement| begins_with(statement, &CHANGES_ROWS)) {
            let end = |statement: &&str| self.ended(statement);
            return self.errand.commit(statements.iter().map(end).collect(), 0).await;
        } else {
            for statement in statements {
                self.errand.execute(&self.ended(statement)).await?;
            }
        }
        self.errand.commit(Vec::new(), 0).await
    }

    fn ended(&self, statement: &str) -> String {
        format!("{statement}{}", self.errand.session.dialect.terminator())
    }

    async fn staged(&self, spool: &Spool) -> Result<String> {
        let heading = |(field, kind): (&Field, ColumnKind)| Heading::new(self.cased(&field.name), kind);
        let columns: Vec<_> = spool.fields.iter().zip(spool.fixed_kinds()?).map(heading).collect();
        let kinds: Vec<_> = columns.iter().map(|column| self.errand.sent_as(column.kind)).collect();
        self.errand.stage(&columns, files::batches(spool, &kinds)?).await
    }

    async fn load(&mut self, source: Source<'_>, into: &TableWrite<'_>) -> Result<u64> {
        let table = self.own(&into.table);
        let query = match source {
            Source::Query(query) => query.to_owned(),
            Source::Rows(spool) if !spool.fields.is_empty() => self.staged(spool).await?,
            Source::Rows(_) if self.errand.columns(&table).await?.is_none() => return Ok(0),
            Source::Rows(_) => format!("SELECT * FROM {} WHERE 1 = 0", self.table(&into.table)),
        };
        let columns = self.errand.build(&query).await?;
        let mut key = Vec::new();
        if into.mode == LoadingMode::UpsertMerge {
            let names = into.resolve_key(&columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>())?;
            key = columns.iter().filter(|column| names.contains(&column.name.as_str())).collect();
            match self.errand.check_key(&key).await? {
                Some(BadKey::Repeated) => return Err(into.repeated_key()),
                Some(BadKey::Null) => {
                    let cause = format!("A row for {table} has NULL in its key, which a warehouse cannot match");
                    return Err(failed(cause, "Replace it with COALESCE, or leave the row out."));
                }
                None => {}
            }
        }
        self.errand.put(&columns, &table, into.mode, &key).await
    }
}

impl Syntax for Warehouse {
    fn name(&self, name: &str) -> String {
        self.errand.session.dialect.ident(name)
    }

    fn text(&self, text: &str) -> String {
        self.errand.session.dialect.string(text)
    }

    fn truth(&self, truth: bool) -> String {
        self.errand.session.dialect.boolean(truth)
    }

    fn moment(&self, kind: ColumnKind, text: &str) -> String {
        self.errand.session.dialect.literal(kind, Some(text))
    }

    fn table(&self, table: &TableName) -> String {
        self.errand.session.dialect.table(&self.own(table))
    }
}

#[async_trait(?Send)]
impl Engine for Warehouse {
    fn syntax(&self) -> &dyn Syntax {
        self
    }

    async fn script(&mut self, sql: &str) -> Result<Option<u64>> {
        if self.errand.recall().await?.is_none() {
            self.run(sql).await.map_err(for_a_step)?;
        }
        Ok(None)
    }

    async fn query(&mut self, sql: &str, mut rows: SpoolWriter) -> Result<Spool> {
        let Answer { columns, mut pages } = self.errand.session.query(sql).await.map_err(for_a_step)?;
        while let Some(page) = pages.try_next().await.map_err(for_a_step)? {
            page.iter().try_for_each(|row| rows.push(&row.iter().map(Option::as_deref).collect::<Vec<_>>()))?;
        }
        rows.finish(columns.into_iter().map(|Heading { name, kind }| Field { name, kind, numeric: false }).collect())
    }

    async fn write(&mut self, source: Source<'_>, into: &TableWrite<'_>) -> Result<u64> {
        let done = self.errand.recall().await?;
        // A try that was cut off has left its tables.
        self.errand.discard().await;
        if let Some(rows) = done {
            return Ok(rows);
        }
        let rows = self.load(source, into).await.map_err(for_a_step)?;
        self.errand.discard().await;
        Ok(rows)
    }

    async fn settle(&mut self) -> Result<Option<u64>> {
        self.errand.settle(TIME_TO_SETTLE).await
    }
}

/// The usual remedy promises that Tailrace tries again by itself, which a step does only if it is told to.
fn for_a_step(error: Error) -> Error {
    match error.reason {
        Reason::ServerBusy | Reason::Unreachable => {
            Error { remedy: "Run again, or give the step retries.".into(), ..error }
        }
        _ => error,
    }
}
