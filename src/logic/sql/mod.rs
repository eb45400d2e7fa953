//! Runs SQL steps. [`SqlEngine`] is the contract that PostgreSQL and the warehouses implement.

mod postgres;
mod render;
mod warehouse;

use async_trait::async_trait;
pub use render::{render, sole_statement};
use sqlparser::dialect::{Dialect, PostgreSqlDialect};

use super::{
    spool::{Spool, SpoolWriter},
    step_failed,
};
use crate::{
    api::logic::{Destination, Program, Task},
    model::{ColumnKind, Connector, Error, LoadingMode, Reason, Result, TableName},
};

/// How long to wait for an abandoned statement to end.
const SETTLE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);

/// Identifies one execution of one step. It is committed in the target with the step's rows.
#[derive(Clone)]
pub struct Receipt {
    pub logic_river: String,
    pub run: i64,
    pub step: String,
}

pub enum RowSource<'a> {
    Query(&'a str),
    Rows(&'a Spool),
}

pub struct TableWrite<'a> {
    pub table: TableName,
    pub mode: LoadingMode,
    pub key: &'a [String],
}

impl TableWrite<'_> {
    /// Returns the key columns as the result spells them, because some warehouses change the case of names.
    pub fn resolve_key<'a>(&self, columns: &[&'a str]) -> Result<Vec<&'a str>> {
        let resolve = |wanted: &String| {
            let ignoring_case = || columns.iter().find(|column| column.eq_ignore_ascii_case(wanted));
            columns.iter().find(|column| *column == wanted).or_else(ignoring_case).copied().ok_or_else(|| {
                step_failed(
                    format!("The result has no column {wanted}"),
                    format!("Choose into.key from its columns: {}.", columns.join(", ")),
                )
            })
        };
        self.key.iter().map(resolve).collect()
    }

    pub fn duplicate_key_error(&self) -> Error {
        let cause = format!("Two rows for {} have the same {}", self.table, self.key.join(", "));
        step_failed(cause, "Return one row for each key, or add columns to the key.")
    }
}

/// A connection for one step. `script` and `write` commit a receipt, and do nothing if that receipt already exists.
#[async_trait(?Send)]
pub trait SqlEngine {
    fn syntax(&self) -> &dyn Syntax;
    /// Runs any number of statements. Returns the number of rows, if the target reports it.
    async fn script(&mut self, sql: &str) -> Result<Option<u64>>;
    async fn query(&mut self, sql: &str, rows: SpoolWriter) -> Result<Spool>;
    /// Changes the table atomically. Creates the table if it does not exist, and adds any missing columns.
    async fn write(&mut self, source: RowSource<'_>, into: &TableWrite<'_>) -> Result<u64>;
    /// Call this after a call that failed or was dropped. Ends whatever that call left running, and returns its row
    /// count if it committed after all.
    async fn settle(&mut self) -> Result<Option<u64>>;
}

/// Writes identifiers and literals in a target's SQL dialect.
pub trait Syntax {
    fn name(&self, name: &str) -> String;
    fn text(&self, text: &str) -> String;
    fn boolean(&self, boolean: bool) -> String;
    /// Writes a date or a timestamp. `text` is the value as PostgreSQL prints it.
    fn temporal(&self, kind: ColumnKind, text: &str) -> String;

    fn table(&self, table: &TableName) -> String {
        format!("{}.{}", self.name(&table.schema), self.name(&table.name))
    }
}

/// Returns the dialect that recognizes the target's strings, identifiers and comments.
pub fn lexer(connector: &Connector) -> Result<&'static dyn Dialect> {
    if let Connector::Warehouse(settings) = connector {
        return Ok(warehouse::lexer(settings));
    }
    connector.postgres().ok_or_else(runs_no_sql).map(|_| &PostgreSqlDialect {} as _)
}

pub async fn connect(connector: &Connector, receipt: Receipt) -> Result<Box<dyn SqlEngine>> {
    if let Connector::Warehouse(settings) = connector {
        return Ok(Box::new(warehouse::WarehouseEngine::connect(settings, receipt).await?));
    }
    Ok(Box::new(postgres::PostgresEngine::connect(connector.postgres().ok_or_else(runs_no_sql)?, receipt).await?))
}

fn runs_no_sql() -> Error {
    let remedy = "Point the LogicRiver at a Target that is a database or a warehouse.";
    Error::new(Reason::InvalidSpec, "The Target cannot run SQL", remedy)
}

/// Refuses steps that would fail on this connector whatever the values of their variables.
pub fn check(program: &Program, connector: &Connector) -> Result<()> {
    let check = |task: &Task| match task {
        Task::Sql(text, into) => {
            let lexer = lexer(connector)?;
            let text = render(text, lexer, &postgres::PostgresSyntax, None)?;
            into.as_ref().map_or(Ok(()), |_| sole_statement(&text, lexer).map(drop))
        }
        Task::Python(_, Some(Destination::Table { .. })) => lexer(connector).map(drop),
        _ => Ok(()),
    };
    program.tasks().try_for_each(|(step, task)| {
        check(task)
            .map_err(|error| Error::new(Reason::InvalidSpec, format!("Step {step}: {}", error.cause), error.remedy))
    })
}
