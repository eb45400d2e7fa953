//! What a connector must do for SQL steps.

mod postgres;
mod render;
mod warehouse;

use async_trait::async_trait;
pub use render::{render, sole_statement};
use sqlparser::dialect::{Dialect, PostgreSqlDialect};

use super::{
    failed,
    spool::{Spool, SpoolWriter},
};
use crate::{
    api::logic::{Destination, Program, Task},
    model::{ColumnKind, Connector, Error, LoadingMode, Reason, Result, TableName},
};

/// For ending a statement that was given up.
const TIME_TO_SETTLE: std::time::Duration = std::time::Duration::from_secs(30);

/// Names one turn of one step in the target.
#[derive(Clone)]
pub struct Receipt {
    pub logic_river: String,
    pub run: i64,
    pub step: String,
}

pub enum Source<'a> {
    Query(&'a str),
    Rows(&'a Spool),
}

pub struct TableWrite<'a> {
    pub table: TableName,
    pub mode: LoadingMode,
    pub key: &'a [String],
}

impl TableWrite<'_> {
    /// The key as the result spells it, since some warehouses change the case of names.
    pub fn resolve_key<'a>(&self, columns: &[&'a str]) -> Result<Vec<&'a str>> {
        let resolve = |wanted: &String| {
            let like = || columns.iter().find(|column| column.eq_ignore_ascii_case(wanted));
            columns.iter().find(|column| *column == wanted).or_else(like).copied().ok_or_else(|| {
                failed(
                    format!("The result has no column {wanted}"),
                    format!("Take the key from {}.", columns.join(", ")),
                )
            })
        };
        self.key.iter().map(resolve).collect()
    }

    pub fn repeated_key(&self) -> Error {
        let cause = format!("Two rows for {} have the same {}", self.table, self.key.join(", "));
        failed(cause, "Return one row for each key, or add columns to the key.")
    }
}

/// A connection for one step. `script` and `write` leave a receipt, and do nothing if they find it.
#[async_trait(?Send)]
pub trait Engine {
    fn syntax(&self) -> &dyn Syntax;
    /// Returns the number of rows, where the target tells it.
    async fn script(&mut self, sql: &str) -> Result<Option<u64>>;
    async fn query(&mut self, sql: &str, rows: SpoolWriter) -> Result<Spool>;
    /// Changes the table in one step, or not at all. Makes it if need be, and adds the columns that it lacks.
    async fn write(&mut self, source: Source<'_>, into: &TableWrite<'_>) -> Result<u64>;
    /// After a call that failed or was dropped: ends what it left running, and returns its rows if it took effect.
    async fn settle(&mut self) -> Result<Option<u64>>;
}

/// How a target spells things.
pub trait Syntax {
    fn name(&self, name: &str) -> String;
    fn text(&self, text: &str) -> String;
    fn truth(&self, truth: bool) -> String;
    /// A date or a timestamp, given as PostgreSQL prints it.
    fn moment(&self, kind: ColumnKind, text: &str) -> String;

    fn table(&self, table: &TableName) -> String {
        format!("{}.{}", self.name(&table.schema), self.name(&table.name))
    }
}

/// What tells the target's strings, names and comments apart.
pub fn lexer(connector: &Connector) -> Result<&'static dyn Dialect> {
    if let Connector::Warehouse(settings) = connector {
        return Ok(warehouse::lexer(settings));
    }
    connector.postgres().ok_or_else(runs_no_sql).map(|_| &PostgreSqlDialect {} as _)
}

pub async fn connect(connector: &Connector, receipt: Receipt) -> Result<Box<dyn Engine>> {
    if let Connector::Warehouse(settings) = connector {
        return Ok(Box::new(warehouse::Warehouse::connect(settings, receipt).await?));
    }
    Ok(Box::new(postgres::Postgres::connect(connector.postgres().ok_or_else(runs_no_sql)?, receipt).await?))
}

fn runs_no_sql() -> Error {
    let remedy = "Point the LogicRiver at a Target that is a database or a warehouse.";
    Error::new(Reason::InvalidSpec, "The Target runs no SQL", remedy)
}

/// Refuses SQL that no value of its variables can mend.
pub fn check(program: &Program, connector: &Connector) -> Result<()> {
    let check = |task: &Task| match task {
        Task::Sql(text, into) => {
            let lexer = lexer(connector)?;
            let text = render(text, lexer, &postgres::Spelling, None)?;
            into.as_ref().map_or(Ok(()), |_| sole_statement(&text, lexer).map(drop))
        }
        Task::Python(_, Some(Destination::Table { .. })) => lexer(connector).map(drop),
        _ => Ok(()),
    };
    program.tasks().try_for_each(|(step, task)| {
        check(task).map_err(|it| Error::new(Reason::InvalidSpec, format!("Step {step}: {}", it.cause), it.remedy))
    })
}
