//! Runs SQL steps on PostgreSQL. Each step is one transaction, which includes its receipt in `_tailrace.logic_steps`.

mod write;

use std::pin::pin;

use async_trait::async_trait;
use futures::TryStreamExt;
use sqlparser::dialect::PostgreSqlDialect;
use tokio_postgres::{SimpleQueryMessage, error::SqlState, types::Type};

use super::{Receipt, RowSource, SETTLE_TIMEOUT, SqlEngine, Syntax, TableWrite, render::statements};
use crate::{
    api::short_hash,
    logic::spool::{Field, Spool, SpoolWriter},
    model::{ColumnKind, Connection, Error, Reason, Result},
    postgres::{Server, Session, Side, SqlContext, column_kind, ident, literal},
};

/// The user's SQL runs with the role's own settings, except for those that control how values are printed.
const SETTINGS: &str = "RESET search_path; RESET row_security; RESET jit; RESET statement_timeout; RESET lock_timeout";

/// Makes the server notice a disconnected client while a statement runs. Some platforms do not support it.
const WATCH_CLIENT: &str = "SET client_connection_check_interval = '2s'";

const CREATE_RECEIPTS: &str = "
    CREATE TABLE IF NOT EXISTS _tailrace.logic_steps (
        logic_river text,
        run         bigint,
        step        text,
        row_count   bigint NOT NULL,
        PRIMARY KEY (logic_river, run, step)
    )";

pub struct PostgresSyntax;

impl Syntax for PostgresSyntax {
    fn name(&self, name: &str) -> String {
        ident(name)
    }

    fn text(&self, text: &str) -> String {
        literal(text)
    }

    fn boolean(&self, boolean: bool) -> String {
        boolean.to_string()
    }

    fn temporal(&self, kind: ColumnKind, text: &str) -> String {
        format!("CAST({} AS {})", literal(text), write::type_name(kind))
    }
}

pub struct PostgresEngine {
    server: Server,
    session: Session,
    receipt: Receipt,
}

impl PostgresEngine {
    pub async fn connect(connection: &Connection, receipt: Receipt) -> Result<Self> {
        let server = Server::new(connection, Side::Target)?;
        Ok(Self { session: open(&server, &receipt).await?, server, receipt })
    }

    async fn run(&self, statements: &str) -> Result<()> {
        self.session.batch_execute(statements).await.or_step_error()
    }

    async fn is_true(&self, condition: &str) -> Result<bool> {
        self.session.query_one_scalar(&format!("SELECT {condition}"), &[]).await.or_step_error()
    }

    /// Must run in a transaction. Checks first, because IF NOT EXISTS needs the CREATE privilege even if the schema
    /// exists.
    async fn ensure_schema(&self, schema: &str) -> Result<()> {
        if self.is_true(&format!("to_regnamespace({}) IS NULL", literal(&ident(schema)))).await? {
            let lock = "SELECT pg_advisory_xact_lock(hashtext('tailrace'))";
            self.run(&format!("{lock}; CREATE SCHEMA IF NOT EXISTS {}", ident(schema))).await?;
        }
        Ok(())
    }

    /// Returns the row count from the step's receipt, if there is one.
    async fn read_receipt(&self) -> Result<Option<u64>> {
        if self.is_true("to_regclass('_tailrace.logic_steps') IS NULL").await? {
            return Ok(None);
        }
        let Receipt { logic_river, run, step } = &self.receipt;
        let query = "SELECT row_count FROM _tailrace.logic_steps WHERE (logic_river, run, step) = ($1, $2, $3)";
        let rows: Option<i64> =
            self.session.query_opt_scalar(query, &[logic_river, run, step]).await.or_step_error()?;
        Ok(rows.map(i64::unsigned_abs))
    }

    /// Opens the step's transaction. If the step has already committed, returns its row count instead.
    async fn begin(&self) -> Result<Option<u64>> {
        if self.is_true("to_regclass('_tailrace.logic_steps') IS NULL").await? {
            self.run("BEGIN; SELECT pg_advisory_xact_lock(hashtext('tailrace'))").await?;
            self.ensure_schema("_tailrace").await?;
            self.run(&format!("{CREATE_RECEIPTS}; COMMIT")).await?;
        }
        let delete_old = "DELETE FROM _tailrace.logic_steps WHERE logic_river = $1 AND run < $2";
        self.session.execute(delete_old, &[&self.receipt.logic_river, &self.receipt.run]).await.or_step_error()?;
        let done = self.read_receipt().await?;
        if done.is_none() {
            self.run("BEGIN").await?;
        }
        Ok(done)
    }

    /// Writes the receipt last, so that a script with its own COMMIT is not taken as finished when it is only halfway.
    async fn commit(&self, rows: u64) -> Result<u64> {
        let Receipt { logic_river, run, step } = &self.receipt;
        let values = format!("{}, {run}, {}, {rows}", literal(logic_river), literal(step));
        self.run(&format!("RESET ROLE; INSERT INTO _tailrace.logic_steps VALUES ({values}); COMMIT")).await?;
        Ok(rows)
    }

    /// Runs a script and adds up the row counts of its statements. Selected rows are discarded as they arrive.
    async fn count(&self, sql: &str) -> Result<u64, tokio_postgres::Error> {
        let add = |sum, message| async move {
            Ok(if let SimpleQueryMessage::CommandComplete(rows) = message { sum + rows } else { sum })
        };
        self.session.simple_query_raw(sql).await?.try_fold(0, add).await
    }
}

/// Connects and takes an advisory lock that is derived from the receipt. If an earlier attempt's session still holds
/// that lock, this terminates the session and waits until it is gone.
async fn open(server: &Server, Receipt { logic_river, run, step }: &Receipt) -> Result<Session> {
    let session = server.connect("tailrace logic").await?;
    let lock = i64::from_str_radix(&short_hash(&format!("{logic_river}/{run}/{step}")), 16).map_err(Error::internal)?;
    let claim = format!(
        "SELECT pg_terminate_backend(pid) FROM pg_locks
         WHERE locktype = 'advisory' AND objsubid = 1 AND (classid::int8 << 32 | objid::int8) = {lock};
         SELECT pg_advisory_lock({lock}); {SETTINGS}"
    );
    session.batch_execute(&claim).await.context(Side::Target, "set up the session")?;
    if session.version() >= 14 {
        let _ = session.batch_execute(WATCH_CLIENT).await;
    }
    Ok(session)
}

#[async_trait(?Send)]
impl SqlEngine for PostgresEngine {
    fn syntax(&self) -> &dyn Syntax {
        &PostgresSyntax
    }
    async fn script(&mut self, sql: &str) -> Result<Option<u64>> {
        if let Some(rows) = self.begin().await? {
            return Ok(Some(rows));
        }
        let mut outcome = self.count(sql).await;
        let refusals = [SqlState::ACTIVE_SQL_TRANSACTION, SqlState::INVALID_TRANSACTION_TERMINATION];
        let code = outcome.as_ref().err().and_then(|error| error.code());
        // A single statement that cannot run in a transaction, such as VACUUM or a procedure that commits, runs outside
        // one.
        if code.is_some_and(|code| refusals.contains(code)) && statements(sql, &PostgreSqlDialect {}).len() == 1 {
            self.run("ROLLBACK").await?;
            outcome = self.count(sql).await;
        }
        self.commit(outcome.or_step_error()?).await.map(Some)
    }

    async fn query(&mut self, sql: &str, mut rows: SpoolWriter) -> Result<Spool> {
        self.run("BEGIN READ ONLY").await?;
        let field = |column: &tokio_postgres::Column| {
            let kind = column_kind((column.type_().oid(), column.type_modifier()));
            Field {
                name: column.name().into(),
                kind,
                numeric: kind == ColumnKind::Other && *column.type_() == Type::NUMERIC,
            }
        };
        let fields = self.session.prepare(sql).await.or_step_error()?.columns().iter().map(field).collect();
        let mut messages = pin!(self.session.simple_query_raw(sql).await.or_step_error()?);
        while let Some(message) = messages.try_next().await.or_step_error()? {
            if let SimpleQueryMessage::Row(row) = message {
                rows.push(&(0..row.len()).map(|at| row.try_get(at)).collect::<Result<Vec<_>, _>>().or_step_error()?)?;
            }
        }
        self.run("COMMIT").await?;
        rows.finish(fields)
    }

    async fn write(&mut self, source: RowSource<'_>, into: &TableWrite<'_>) -> Result<u64> {
        match self.begin().await? {
            Some(rows) => Ok(rows),
            None => self.commit(self.load(source, into).await?).await,
        }
    }

    async fn settle(&mut self) -> Result<Option<u64>> {
        let settle = async {
            self.session = open(&self.server, &self.receipt).await?;
            self.read_receipt().await
        };
        tokio::time::timeout(SETTLE_TIMEOUT, settle).await.unwrap_or(Ok(None))
    }
}

trait StepErrorContext<T> {
    fn or_step_error(self) -> Result<T>;
}

/// Replaces the usual remedies, which promise an automatic retry. A step is retried only if it has `retries`.
impl<T> StepErrorContext<T> for Result<T, tokio_postgres::Error> {
    fn or_step_error(self) -> Result<T> {
        self.context(Side::Target, "run the SQL").map_err(|error| match error.reason {
            Reason::StatementFailed | Reason::Internal => {
                crate::logic::step_failed(error.cause, "Fix the error, and run the LogicRiver again.")
            }
            Reason::ServerBusy => {
                Error { remedy: "Run the LogicRiver again, or set `retries` on the step.".into(), ..error }
            }
            _ => error,
        })
    }
}
