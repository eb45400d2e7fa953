//! Common mistakes in a first setup. Each gives one message, with its cause and its fix.

use crate::rig::{CHANGES, ITEMS, Postgres, River, Setup, eventually, free_port, holds};

/// Asserts that `run --once`, `check` and the status of a retrying worker all report the error.
#[track_caller]
fn assert_reported(river: &River, reason: &str, words: &[&str]) {
    let worker = river.start();
    // Until the worker has written a status, the last one's is there, perhaps with the same reason.
    eventually(|| {
        let message = river.await_reason(reason);
        holds(words.iter().all(|word| message.contains(word)), format!("wanted {words:?} in: {message}"))
    });
    worker.stop();
    river.once_fails(words);
    river.cli(&["check"]).expect(1, words);
}

#[test]
fn a_wrong_password_is_named_and_never_printed() {
    let server = Postgres::start(Setup { hba: "host all app all scram-sha-256", ..Setup::default() });
    server.admin().sql("ALTER ROLE app PASSWORD 'right-one'");
    let (source, target) = (server.database().as_superuser(), server.database().as_superuser());
    let mut river = River::between(source.clone(), target.clone(), ITEMS);
    river.env.insert("RUST_LOG".into(), "trace".into());

    river.set("source.postgres.url", server.url("app:hunter2", &source.name));
    assert_reported(&river, "AuthenticationFailed", &["the source", "password authentication failed", "Secret"]);
    river.set("source.postgres.url", source.url());
    river.set_target("postgres.url", server.url("app:hunter2", &target.name));
    assert_reported(&river, "AuthenticationFailed", &["the target", "password authentication failed", "Secret"]);
    assert!(!format!("{}{}", river.logs(), river.status()).contains("hunter2"));
}

#[test]
fn wal_level_must_be_logical() {
    let river = River::on(&Postgres::with(&[("wal_level", "replica")]), ITEMS);
    assert_reported(&river, "WalLevelNotLogical", &["wal_level", "ALTER SYSTEM", "restart"]);
}

#[test]
fn a_missing_replication_right_is_named_and_its_grant_is_noticed() {
    let server = Postgres::with(&[]);
    server.admin().sql("ALTER ROLE app NOREPLICATION");
    let river = River::on(&server, ITEMS);
    assert_reported(&river, "NoReplicationRight", &["ALTER ROLE", "REPLICATION", "rds_replication"]);

    let worker = river.start();
    server.admin().sql("ALTER ROLE app REPLICATION");
    river.await_equal(&["items"]);
    worker.stop();
}

#[test]
fn no_free_slot_is_named() {
    let river = River::on(&Postgres::with(&[("max_replication_slots", "1")]), ITEMS);
    river.source.sql("SELECT pg_create_physical_replication_slot('taken')");
    assert_reported(&river, "NoFreeSlot", &["max_replication_slots"]);
}

#[test]
fn an_unreachable_host_is_named() {
    let mut river = River::new(ITEMS);
    let address = format!("127.0.0.1:{}", free_port());
    river.set("source.postgres.url", format!("postgres://app:hunter2@{address}/shop"));
    assert_reported(&river, "Unreachable", &["the source", &address, "Check that the server is running"]);
    assert!(!river.logs().contains("hunter2"));
}

#[test]
fn an_unknown_field_is_refused_before_anything_is_made() {
    let mut river = River::new(ITEMS);
    river.set("target.loadingMod", "AppendOnly");
    river.cli(&["run", "--once"]).expect(2, &["loadingMod", "loadingMode"]);
    assert_eq!(river.source.slots(), "");
}

#[test]
fn teardown_leaves_what_someone_else_made() {
    let mut river = River::new(&format!("{ITEMS} CREATE PUBLICATION theirs FOR TABLE items"));
    let slot = format!("theirs_{}", river.id);
    river.source.sql(&format!("SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')"));
    river.set("source.postgres.slot", slot.as_str()).set("source.postgres.publication", "theirs");
    river.once();
    river.replicate(CHANGES, &["items"]);
    river.cli(&["teardown"]).expect(0, &[]);
    assert_eq!(river.source.slots(), slot);
    assert_eq!(river.source.sql("SELECT pubname, tablename FROM pg_publication_tables"), "theirs|items");
}
