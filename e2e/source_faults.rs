//! Source settings, poolers and concurrent sessions that get in the way of capture.

use rustix::process::Signal;
use serde_json::json;

use crate::rig::{
    CHANGES, ITEMS, LARGE, OTHERS, PgBouncer, Postgres, River, Setup, assert_says, each, eventually, holds,
};

#[test]
fn a_transaction_that_is_open_while_its_table_joins_is_not_missed() {
    let mut river = River::on(&Postgres::with(&[]), &format!("{ITEMS} {OTHERS}"));
    river.set("tables", json!([{"name": "public.others"}]));
    let worker = river.stream();
    let open = river.source.begin("INSERT INTO items VALUES (50, 'before the publication')");
    river.set("tables", json!([{"name": "public.*"}]));
    river.source.await_answer("SELECT count(*) FROM pg_publication_tables", "2");
    open.commit();
    river.await_equal(&["items"]);
    worker.stop();
}

#[test]
fn a_load_that_outlasts_wal_sender_timeout_keeps_the_connection() {
    // From 12 a session sets its own timeout.
    let server = Postgres::start(Setup { version: 10, settings: &[("wal_sender_timeout", "3s")], ..Setup::default() });
    let river = River::on(&server, ITEMS);
    let worker = river.stream();
    let lock = river.target.begin("LOCK items");
    river.source.sql(CHANGES);
    river.source.await_answer("SELECT now() - min(backend_start) > '7s' FROM pg_stat_replication", "t");
    lock.commit();
    river.await_equal(&["items"]);
    assert!(!river.source.server.log().contains("replication timeout"));
    worker.stop();
}

#[test]
fn the_servers_timeouts_do_not_apply_to_our_sessions() {
    let mut river = River::new(ITEMS);
    let role = format!("hurried_{}", river.id);
    for database in [&river.source, &river.target] {
        let limits = ["statement", "lock", "idle_in_transaction_session", "idle_session", "transaction"];
        let limits = limits.map(|limit| format!("ALTER ROLE {role} SET {limit}_timeout = '1s';")).concat();
        database.as_superuser().sql(&format!("CREATE ROLE {role} LOGIN REPLICATION IN ROLE app; {limits}"));
    }
    river.set("source.postgres.url", river.source.as_user(&role).url());
    river.set_target("postgres.url", river.target.as_user(&role).url());
    river.target = river.target.as_superuser();

    let mut worker = river.start_to_freeze("snapshot.point_taken");
    worker.await_frozen();
    let old = format!("SELECT bool_and(now() - state_change > '2s') FROM pg_stat_activity WHERE usename = '{role}'");
    for database in [&river.source, &river.target] {
        database.as_superuser().await_answer(&old, "t");
    }
    worker.signal(Signal::CONT);
    river.await_equal(&["items"]);
    assert!(!worker.log().contains("timeout"), "{}", worker.log());
    worker.stop();
}

#[test]
fn a_pooler_before_the_source_is_named() {
    each(["session", "transaction"], |mode| {
        let mut river = River::new(ITEMS);
        let pooler = PgBouncer::before(&river.source, mode);
        river.set("source.postgres.url", pooler.url.as_str());
        river.once_fails(&["pooler", "direct connection"]);
        assert_eq!(river.source.slots(), "");
    });
}

#[test]
fn row_security_fails_its_table_and_names_the_right() {
    let river = River::new(&format!(
        "{ITEMS} {OTHERS} ALTER TABLE items ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
         CREATE POLICY few ON items USING (id < 3)"
    ));
    river.once_fails(&[]);
    assert_says(&river.await_state("public.items", "Failed"), &["BYPASSRLS"]);
    river.assert_equal(&["others"]);
    assert!(!river.target.has_table("items"));
}

#[test]
fn a_table_that_changes_during_its_snapshot_still_arrives() {
    let changes = [
        "ALTER TABLE items ADD extra int DEFAULT 7; UPDATE items SET extra = 8 WHERE id % 50 = 0",
        "ALTER TABLE items DROP name",
        "ALTER TABLE items ALTER id TYPE bigint",
        "TRUNCATE items; INSERT INTO items VALUES (1, 'again')",
    ];
    let moments = ["snapshot.point_taken", "snapshot.chunk_committed:2"];
    each(moments.into_iter().flat_map(|point| changes.map(|change| (point, change))), |(point, change)| {
        // Its own server, since the change may wait for the snapshot's lock, and other tests' slots for the change.
        let mut river = River::on(
            &Postgres::with(&[]),
            &format!("{ITEMS} INSERT INTO items SELECT generate_series(6, 2000); ANALYZE"),
        );
        river.set("snapshot.parallelism", 1).tune("CHUNK_ROWS", 300);
        let mut worker = river.start_to_freeze(point);
        worker.await_frozen();
        std::thread::scope(|scope| {
            let changing = scope.spawn(|| river.source.sql(change));
            let is_waiting = || river.source.number("SELECT count(*) FROM pg_locks WHERE NOT granted") > 0;
            eventually(|| holds(changing.is_finished() || is_waiting(), "the change has not begun"));
            worker.signal(Signal::CONT);
        });
        river.await_equal(&["items"]);
        worker.stop();
    });
}

#[test]
fn large_values_are_not_filled_from_an_old_row_that_only_claims_to_be_full() {
    let mut river = River::new(&format!(
        "{LARGE} CREATE TABLE docs (id int PRIMARY KEY, body text, n int) PARTITION BY RANGE (id);
         CREATE TABLE docs_all PARTITION OF docs DEFAULT; ALTER TABLE docs REPLICA IDENTITY FULL;
         INSERT INTO docs VALUES (1, large(1), 0), (2, large(2), 0);
         CREATE PUBLICATION theirs FOR TABLE docs WITH (publish_via_partition_root)"
    ));
    river.set("source.postgres.publication", "theirs").once();
    river.replicate("UPDATE docs SET n = 1; UPDATE docs SET id = 3 WHERE id = 2", &["docs"]);
}
