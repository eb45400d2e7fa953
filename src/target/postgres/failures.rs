//! When the target refuses a table: naming the cause, and keeping that table from holding up the others.

use super::Postgres;
use crate::{
    model::{Error, Reason, Result, Table, TableName},
    postgres::qualified,
    target::Target,
};

/// The sessions that hold the strongest locks on the table. Row locks show only as their table's weak lock.
const LOCK_HOLDERS: &str = "
    SELECT string_agg(DISTINCT holder, ', ') FROM (
        SELECT CASE WHEN l.pid IS NULL THEN 'a prepared transaction'
                    ELSE format('process %s (user %s, application %L)', l.pid, usename, application_name) END AS holder,
               rank() OVER (ORDER BY CASE WHEN mode = 'AccessShareLock' THEN 2 WHEN mode LIKE 'Row%' THEN 1 ELSE 0 END)
        FROM pg_locks l LEFT JOIN pg_stat_activity USING (pid)
        WHERE relation = to_regclass($1) AND granted
          AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
        ORDER BY 2 LIMIT 5) holders
    WHERE rank = 1";

impl Postgres {
    /// Call before the statements on an installed table, and [`Postgres::end_table`] after them.
    ///
    /// All tables share one transaction, so they all wait for one's lock. A table that was locked before is therefore
    /// tried only briefly, except now and then, so that DDL gets its turn among steady readers.
    pub(super) async fn begin_table(&mut self, table: &Table) -> Result<()> {
        self.written.insert(table.target.clone());
        let Some(failures) = self.lock_failures.get(&table.target) else { return Ok(()) };
        let timeout = if failures % 10 == 0 { "5s" } else { "50ms" };
        self.run(table, &format!("SET LOCAL lock_timeout = '{timeout}'")).await
    }

    /// After an error, this may roll the transaction back.
    pub(super) async fn end_table(&mut self, table: &Table, outcome: Result<()>) -> Result<()> {
        match outcome {
            Err(error) => Err(self.explain_failure(&table.target, error).await),
            Ok(()) if self.lock_failures.remove(&table.target).is_some() => {
                self.run(table, &format!("SET LOCAL lock_timeout = '{}'", super::LOCK_TIMEOUT)).await
            }
            Ok(()) => Ok(()),
        }
    }

    /// Adds who holds the lock, or which right would have avoided the failure.
    pub(super) async fn explain_failure(&mut self, table: &TableName, error: Error) -> Error {
        let may_lack_right = error.reason == Reason::StatementFailed && !self.is_replica;
        if !(error.reason == Reason::ServerBusy || may_lack_right) || self.rollback().await.is_err() {
            return error;
        }
        if may_lack_right {
            let found = self.acting_objects(std::slice::from_ref(table)).await.unwrap_or_default();
            let Some(acting) = found.into_values().next() else { return error };
            self.ask_for_new_session();
            return Error { remedy: acting.to_string(), ..error };
        }
        *self.lock_failures.entry(table.clone()).or_default() += 1;
        match self.session.query_one_scalar::<Option<String>, _>(LOCK_HOLDERS, &[&qualified(table)]).await {
            Ok(Some(holders)) => Error::new(
                Reason::ServerBusy,
                format!("{table} in the target is locked by {holders}"),
                "The other tables go on, and this one follows when that transaction ends.",
            ),
            _ => error,
        }
    }
}
