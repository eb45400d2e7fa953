//! Runs the source suite on PostgreSQL.

use serde_json::Value;

use super::{Capabilities, Server, TestSource, TwoPhaseCommit, source_suite};
use crate::{
    conformance::targets::{TableContents, TestTarget},
    rig::{Database, NEWEST, NOISE, Outcome, Postgres, Transaction, eventually, holds},
};

source_suite!(Database);

impl TestSource for Database {
    const CAPABILITIES: Capabilities = Capabilities {
        has_row_transaction_ids: true,
        two_phase_commit: Some(TwoPhaseCommit {
            begin: "BEGIN",
            prepare: "PREPARE TRANSACTION 'late'",
            commit: "COMMIT PREPARED 'late'",
        }),
    };
    const INSERT_TIME: &str = "timestamptz DEFAULT now()";
    const ON_POSITION_LOST: &str = "source.postgres.onSlotLost";
    const POSITION_LOSSES: &[&str] = &["dropped", "recreated", "advanced", "invalidated"];

    type Transaction = Transaction;

    fn create(server: Server) -> Self {
        let server = match server {
            Server::Shared => Postgres::shared("sources", NEWEST),
            Server::Dedicated => Postgres::with(&[]),
            Server::ShortLogRetention => Postgres::with(&[("max_slot_wal_keep_size", "16MB")]),
            Server::WithoutLog => Postgres::for_polling(),
        };
        server.database()
    }

    fn remove(&self) {
        Database::remove(self);
    }

    fn spec(&self) -> Value {
        self.source_spec()
    }

    fn schema(&self) -> &str {
        "public"
    }

    fn execute(&self, script: &str) {
        self.sql(script);
    }

    fn open_transaction(&self, script: &str) -> Transaction {
        self.begin(script)
    }

    fn commit(transaction: Transaction) {
        transaction.commit();
    }

    fn read_table(&self, table: &str) -> Outcome<TableContents> {
        self.read("public", table)
    }

    fn created_objects(&self) -> Vec<String> {
        let (slots, publications) = (self.slots(), self.sql("SELECT pubname FROM pg_publication"));
        slots.lines().chain(publications.lines()).map(String::from).collect()
    }

    fn has_log_reader(&self) -> bool {
        self.sql("SELECT active FROM pg_replication_slots WHERE database = current_database() AND NOT temporary") == "t"
    }

    fn lose_position(&self, river_id: &str, loss: &str) {
        eventually(|| holds(!self.has_log_reader(), "the slot is still active"));
        let slot = format!("tailrace_{river_id}");
        let drop_slot = format!("SELECT pg_drop_replication_slot('{slot}');");
        self.as_superuser().sql(&match loss {
            "dropped" => drop_slot,
            "recreated" => format!("{drop_slot} SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')"),
            "advanced" => format!("SELECT pg_replication_slot_advance('{slot}', pg_current_wal_lsn())"),
            "invalidated" => format!("{NOISE} CHECKPOINT"),
            _ => panic!("{loss} is not in POSITION_LOSSES"),
        });
    }

    fn analyze(&self, table: &str) {
        self.sql(&format!("ANALYZE {table}"));
    }

    fn log_whole_rows(&self, table: &str) {
        self.sql(&format!("ALTER TABLE {table} REPLICA IDENTITY FULL"));
    }

    /// COPY gives all of its rows one LSN, so only their order in the log tells them apart.
    fn bulk_insert(&self, table: &str, ids: &[u32]) {
        let lines: String = ids.iter().map(|id| format!("{id}\n")).collect();
        self.sql(&format!("COPY {table} (id) FROM STDIN;\n{lines}\\.\n"));
    }
}
