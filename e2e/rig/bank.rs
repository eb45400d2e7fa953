//! pgbench moving money between accounts: a source that is always being written, with sums that must hold.

use std::fs;

use rustix::process::Signal;
use tempfile::TempDir;

use super::{Database, Outcome, Process, River, eventually, holds, same, scratch};

/// Some transfers also renumber an account, so that keys move between a snapshot's ranges.
const TRANSFER: &str = r"
\set payer random(1, 600)
\set payee random(1, 600)
\set amount random(1, 100)
BEGIN;
UPDATE accounts SET balance = balance - :amount WHERE id IN (:payer, -:payer);
UPDATE accounts SET balance = balance + :amount, id = CASE WHEN :amount > 70 THEN -id ELSE id END WHERE id IN (:payee, -:payee);
INSERT INTO transfers (amount) VALUES (:amount);
INSERT INTO audit VALUES (:amount);
COMMIT;";

pub struct Bank {
    source: Database,
    pgbench: Process,
    _folder: TempDir,
}

impl Bank {
    /// Account 0 never changes, and `audit` has no key.
    pub const TABLES: &str = "
        CREATE TABLE accounts (id int PRIMARY KEY, balance int, owner text);
        CREATE TABLE transfers (id serial PRIMARY KEY, amount int);
        CREATE TABLE audit (amount int); ALTER TABLE audit REPLICA IDENTITY FULL;
        INSERT INTO accounts SELECT g, 0, md5(g::text) FROM generate_series(0, 600) g; ANALYZE;";

    pub const NAMES: &[&str] = &["accounts", "transfers", "audit"];

    pub fn open(source: &Database) -> Self {
        let folder = scratch();
        let script = folder.path().join("transfer.sql");
        fs::write(&script, TRANSFER).unwrap();
        let mut pgbench = source.server.program("pgbench");
        pgbench.args(["-n", "-T", "3600", "-R", "100", "-f"]).arg(script).arg(source.url()).env("PGAPPNAME", "bank");
        let pgbench = Process::start(&mut pgbench, &folder.path().join("log"), Signal::KILL);
        Self { source: source.clone(), pgbench, _folder: folder }
    }

    /// Waits until `count` more transfers have committed.
    #[track_caller]
    pub fn await_transfers(&self, count: i64) {
        let made = || self.source.number("SELECT count(*) FROM transfers");
        let wanted = made() + count;
        eventually(|| holds(made() >= wanted, format!("the bank stands still: {}", self.pgbench.log())));
    }

    /// Returns once the last transfer has ended.
    pub fn close(self) {
        drop(self.pgbench);
        let tellers =
            "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'bank' AND datname = current_database()";
        self.source.await_answer(tellers, "0");
    }

    /// The histories in an `AppendOnly` target hold each change exactly once, and replay to the source.
    pub fn compare_history(river: &River) -> Outcome {
        let current = |table: &str| {
            format!(
                "{table} WHERE __transaction_order >= (SELECT coalesce(max(__transaction_order), 0) FROM {table} WHERE __op = 'truncate') AND __op <> 'truncate'"
            )
        };
        for table in ["transfers", "audit"] {
            same(&river.source, table, &river.target, table, &current(table))?;
        }
        let latest = format!(
            "(SELECT DISTINCT ON (id) * FROM {} ORDER BY id, __transaction_order DESC) latest WHERE NOT __deleted",
            current("accounts")
        );
        same(&river.source, "accounts", &river.target, "accounts", &latest)?;
        let odd = river.target.try_sql(
            "SELECT __transaction_id FROM accounts WHERE __op = 'update' GROUP BY 1 HAVING count(*) <> 2
             UNION ALL SELECT __transaction_order FROM accounts WHERE __op = 'update' GROUP BY 1 HAVING count(*) > 1",
        )?;
        holds(odd.is_empty(), format!("these transfers do not have exactly two updates: {odd}"))
    }
}
