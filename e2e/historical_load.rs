//! Skipping, pausing and resuming a table's historical load.

use rustix::process::Signal;
use serde_json::json;

use crate::rig::{CHANGES, ITEMS, OTHERS, Postgres, River, duckdb, each};

fn with_history(river: &mut River, historical_load: &str, mode: &str) {
    let entry = json!({"name": "public.items", "historicalLoad": historical_load, "extract": {"mode": mode}});
    river.set("tables", json!([{"name": "public.*"}, entry]));
}

#[test]
fn a_skipped_load_takes_only_changes_until_it_is_included() {
    each(["Log", "Xmin"], |mode| {
        let mut river = River::new(&format!("{ITEMS} {OTHERS}"));
        with_history(&mut river, "Skip", mode);
        river.replicate("", &["others"]);
        assert_eq!(river.target.number("SELECT count(*) FROM items"), 0);
        river.replicate(CHANGES, &[]);
        assert_eq!(river.target.sql("SELECT id, name FROM items ORDER BY id"), "5|item 5+\n6|new");
        with_history(&mut river, "Include", mode);
        river.replicate("", &["items"]);
    });
}

#[test]
fn adopting_a_table_and_skipping_its_load_is_a_cut_over() {
    let keyless =
        "CREATE TABLE lines (line text); ALTER TABLE lines REPLICA IDENTITY FULL; INSERT INTO lines VALUES ('old');";
    let mut river = River::new(&format!("{ITEMS} {keyless}"));
    river.target.sql(&format!("{ITEMS} UPDATE items SET name = 'as the other tool left it' WHERE id = 3"));
    river
        .set("target.onExistingTable", "Adopt")
        .set("tables", json!([{"name": "*.*", "historicalLoad": "Skip"}]))
        .once();
    // The other tool has loaded this one too.
    river.target.sql("INSERT INTO items VALUES (6, 'new')");
    river.replicate(
        &format!("{CHANGES} INSERT INTO lines VALUES ('old'), ('new'); DELETE FROM lines WHERE line = 'old'"),
        &["lines"],
    );
    let names = river.target.sql("SELECT string_agg(name, ', ' ORDER BY id) FROM items");
    assert_eq!(names, "item 2, as the other tool left it, item 4, item 5+, new");
}

#[test]
fn a_paused_load_goes_on_where_it_stopped() {
    each(["Log", "Xmin"], |mode| {
        let mut river = River::on(
            &Postgres::with(&[]),
            &format!("{ITEMS} {OTHERS} INSERT INTO items SELECT generate_series(6, 5000), 'more'; ANALYZE items"),
        );
        river.set("snapshot.parallelism", 1).tune("CHUNK_ROWS", 200);
        with_history(&mut river, "Paused", mode);
        river.replicate("", &["others"]);
        assert_eq!(river.table("public.items")["state"], "SnapshotPaused");

        with_history(&mut river, "Include", mode);
        let mut worker = river.start_to_freeze("snapshot.chunk_committed:3");
        worker.await_frozen();
        let snapshots_held = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT pg_export_snapshot()%'";
        assert_eq!(river.source.sql(snapshots_held), "1");

        // The lock keeps the worker from reading another chunk before it sees the pause.
        with_history(&mut river, "Paused", mode);
        let lock = river.source.begin("LOCK items");
        worker.signal(Signal::CONT);
        river.await_state("public.items", "SnapshotPaused");
        // The first pass has ended once its snapshot is released. Until then, lifting the pause would continue it.
        river.source.await_answer(snapshots_held, "0");
        lock.commit();
        river.source.sql("INSERT INTO others DEFAULT VALUES; UPDATE items SET name = 'meanwhile' WHERE id % 50 = 0");
        river.await_equal(&["others"]);
        let copied = river.table("public.items")["snapshot"]["rowsCopied"].as_i64().unwrap();
        assert!((1..2000).contains(&copied) && !river.target.has_table("items"), "{copied}");

        with_history(&mut river, "Include", mode);
        river.await_equal(&["items"]);
        worker.stop();
        let files = r"SELECT regexp_extract(file_name, '-g\d+') AS generation,
                             regexp_extract(decode(value), 'taken_ms.:(\d+)', 1) AS taken
                      FROM parquet_kv_metadata('data/public.items/snapshot/*.parquet') WHERE key = 'tailrace'";
        let read = |what: &str| duckdb(&river.zone(), &format!("SELECT {what} FROM ({files})")).unwrap();
        assert_eq!(read("count(DISTINCT generation), count(DISTINCT taken)"), "1|2", "one snapshot, of both passes");
        assert_eq!(river.target.sql("SELECT DISTINCT __ts_ms FROM items"), read("max(taken)"));
    });
}

#[test]
fn tables_that_a_pattern_skipped_are_loaded_again_when_included() {
    let mut river = River::new(&format!("{ITEMS} {OTHERS} CREATE TABLE items_too (id int PRIMARY KEY)"));
    let worker = river.stream();
    river
        .set("tables", json!([{"name": "*.*"}, {"name": "public.item*", "skip": true}]))
        .await_state("public.items_too", "Skipped");
    river.source.sql(&format!("{CHANGES} INSERT INTO items_too VALUES (1); INSERT INTO others DEFAULT VALUES"));
    river.await_equal(&["others"]);
    assert_eq!(river.target.sql("SELECT max(id), (SELECT count(*) FROM items_too) FROM items"), "5|0");
    river.set("tables", json!([{"name": "*.*"}])).await_equal(&["items", "items_too"]);
    worker.stop();
}

#[test]
fn a_restart_loads_a_skipped_table_once_and_leaves_a_paused_one_waiting() {
    let mut river = River::new(&format!(
        "{ITEMS} {OTHERS} CREATE TABLE soft AS TABLE items; ALTER TABLE soft ADD PRIMARY KEY (id);
         CREATE TABLE never AS TABLE items; CREATE VIEW polled AS TABLE items"
    ));
    let extract = json!({"mode": "UniqueIncrementing", "incrementingColumns": ["id"]});
    let tables = json!([
        {"name": "public.*", "historicalLoad": "Skip"},
        {"name": "public.polled", "extract": extract},
        {"name": "public.soft", "historicalLoad": "Include", "deletes": "Soft"},
        {"name": "public.never", "skip": true},
        {"name": "public.others", "historicalLoad": "Paused"},
    ]);
    river.set("tables", tables).replicate("", &["soft"]);
    river.replicate("DELETE FROM soft WHERE id = 1", &[]);
    let counts = ["items", "polled", "soft"].map(|table| river.target.number(&format!("SELECT count(*) FROM {table}")));
    assert_eq!(counts, [0, 0, 5]);

    river.act("all", json!({"tables": ["*.*", "public.never"], "restartHistoricalLoad": {"discardHistory": true}}));
    river.replicate("", &["items", "polled", "soft", "never"]);
    river.replicate("INSERT INTO items VALUES (6); DELETE FROM never", &["items", "polled"]);
    assert_eq!(river.target.number("SELECT count(*) FROM never"), 5);
    assert_eq!(river.status()["tableCounts"], json!({"Streaming": 2, "Polling": 1, "Skipped": 1, "SnapshotPaused": 1}));
}
