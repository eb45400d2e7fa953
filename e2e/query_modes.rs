//! Tables, views and queries that are polled.

use std::{os::unix::process::ExitStatusExt, sync::Arc};

use serde_json::{Value, json};

use crate::rig::{CHANGES, ITEMS, NEVER, Postgres, River, eventually, holds, same};

/// A table for each mode with a cursor, and a view of it for each mode that can read one.
const TABLES: [&str; 4] = ["by_time", "by_both", "by_count", "by_xmin"];
const VIEWS: [&str; 3] = ["by_time_view", "by_both_view", "by_count_view"];

fn for_each_table(sql: &str) -> String {
    TABLES.map(|table| format!("{};", sql.replace("TBL", table))).concat()
}

fn every_mode(server: &Arc<Postgres>) -> River {
    let mut river = River::on(
        server,
        &for_each_table(
            "CREATE TABLE TBL (id serial PRIMARY KEY, name text, at timestamptz DEFAULT now());
             INSERT INTO TBL (name, at) SELECT 'old', '2020-01-01' FROM generate_series(1, 300);
             CREATE VIEW TBL_view AS TABLE TBL",
        ),
    );
    let modes = [
        json!({"mode": "DeltaTimestamp", "timestampColumn": "at", "delay": "0s"}),
        json!({"mode": "IncrementingTimestamp", "timestampColumn": "at", "incrementingColumns": ["id"], "delay": "0s"}),
        json!({"mode": "UniqueIncrementing", "incrementingColumns": ["id"]}),
        json!({"mode": "Xmin"}),
    ];
    let entry =
        |(name, extract): (&str, &Value)| json!({"name": format!("public.{name}"), "key": ["id"], "extract": extract});
    let mut tables: Vec<_> = TABLES.into_iter().zip(&modes).chain(VIEWS.into_iter().zip(&modes)).map(entry).collect();
    tables.push(json!({"name": "public.by_*", "extract": {"every": "200ms"}}));
    river.set("tables", tables);
    river
}

fn all() -> Vec<&'static str> {
    [TABLES.as_slice(), &VIEWS].concat()
}

#[test]
fn every_mode_follows_its_rows_with_no_slot_and_no_right_to_replicate() {
    let river = every_mode(&Postgres::for_polling());
    let advice = r#"CREATE INDEX ON public.by_time ("at")"#;
    let said = river.cli(&["check"]).expect(0, &["none is needed", "warning table public.by_time:", advice]).said();
    assert!(!said.contains("table public.by_count:"), "{said}");
    river.replicate("", &all());
    assert_eq!(river.status()["tableCounts"], json!({"Polling": 7}));
    assert_eq!(river.source.number("SELECT count(*) FROM pg_publication"), 0);

    // A row from the future must not hide those that follow it.
    river.replicate(
        &for_each_table("INSERT INTO TBL (name, at) VALUES ('early', '2999-01-01'), ('undated', NULL)"),
        &all(),
    );
    river.replicate(&for_each_table("INSERT INTO TBL (name) VALUES ('new')"), &all());
    river.cli(&["verify"]).expect(0, &["public.by_time_view", "303"]);

    let worker = river.start();
    river.source.sql(&for_each_table(
        "UPDATE TBL SET name = 'changed', at = now() WHERE id = 1; INSERT INTO TBL DEFAULT VALUES",
    ));
    river.await_equal(&["by_time", "by_both", "by_xmin", "by_time_view", "by_both_view"]);
    river.target.await_answer("SELECT count(*) FROM by_count", "304");
    worker.stop();

    river.source.sql("DELETE FROM by_time WHERE id = 2");
    river.cli(&["verify"]).expect(1, &["public.by_time", "(id) = (2)"]);
    river.cli(&["verify", "--repair"]).expect(0, &[]);
    river.assert_equal(&all());
    river.replicate("ALTER TABLE by_xmin ADD note text DEFAULT 'x'; TRUNCATE by_count", &["by_xmin", "by_count"]);
    river.cli(&["teardown"]).expect(0, &[]);
}

#[test]
fn xmin_goes_on_across_wraparound() {
    let server = Postgres::with(&[("autovacuum", "off")]);
    server.skip_to_transaction(u32::MAX - 400);
    let mut river = River::on(&server, ITEMS);
    river
        .set("tables", json!([{"name": "public.items", "extract": {"mode": "Xmin"}, "loadingMode": "AppendOnly"}]))
        .once();
    let late = river.source.begin("INSERT INTO items VALUES (6, 'late')");
    let inserts: String = (7..507).map(|id| format!("INSERT INTO items VALUES ({id});")).collect();
    river.replicate(&inserts, &["items"]);
    assert_eq!(
        river.source.sql("SELECT txid_current() >> 32, min(xmin::text::int8), max(xmin::text::int8) >> 31 FROM items"),
        "1|3|1"
    );
    late.commit();
    river.replicate("", &["items"]);
    river.replicate("INSERT INTO items VALUES (507)", &["items"]);
}

#[test]
fn full_loads_and_queries_run_alongside_the_log_and_a_change_of_mode_resyncs() {
    let mut river = River::new(&format!(
        "{ITEMS} CREATE TABLE notes (line text); INSERT INTO notes VALUES ('a'), ('a');
         CREATE VIEW totals AS SELECT id % 2 AS odd, count(*) FROM items GROUP BY 1;
         CREATE MATERIALIZED VIEW frozen AS TABLE items"
    ));
    let tables = |items: &str, query: &str| {
        json!([
            {"name": "public.*", "extract": {"mode": "FullLoad", "every": "300ms"}},
            {"name": "public.items", "extract": {"mode": items}},
            {"name": "public.frozen"},
            {"name": "sums", "query": query},
        ])
    };
    let query = "SELECT id % 2 AS odd, count(*) FROM items GROUP BY 1 -- by parity";
    let has_sums = |river: &River| same(&river.source, "totals", &river.target, "sums", "sums");
    let names = ["items", "notes", "frozen"];
    river.set("tables", tables("Xmin", query)).replicate("", &names);
    assert_eq!((has_sums(&river), river.source.slots().as_str()), (Ok(()), ""));
    assert!(!river.target.has_table("totals"), "a pattern takes no view");

    let worker = river.start();
    river.await_warning("FullLoad tables account for more than 10%");
    river.source.sql(&format!("{CHANGES} DELETE FROM notes; REFRESH MATERIALIZED VIEW frozen"));
    river.await_equal(&["notes", "frozen"]);
    eventually(|| has_sums(&river));
    // Xmin has not seen the delete, and the resync does.
    river.set("tables", tables("Log", query)).await_state("public.items", "Streaming");
    river.source.sql(CHANGES);
    river.await_equal(&["items"]);
    assert_eq!(river.source.sql("SELECT tablename FROM pg_publication_tables"), "items");

    river.set("tables", tables("FullLoad", "SELECT name FROM items;")).await_state("public.items", "Polling");
    river.source.await_answer("SELECT count(*) FROM pg_publication", "0");
    assert_eq!(river.source.slots(), "");
    worker.stop();
    river.replicate(CHANGES, &["items"]);
    assert_eq!(river.target.columns("sums").unwrap(), "name");
    river.cli(&["verify"]).expect(0, &["public.sums"]);
}

#[test]
fn what_cannot_be_polled_says_why_and_the_rest_goes_on() {
    let mut river = River::on(
        &Postgres::for_polling(),
        "CREATE TABLE pairs (a int, b text); INSERT INTO pairs VALUES (1, 'x'), (2, 'a');
         CREATE TABLE keyless (at date); CREATE TABLE untimed (id int PRIMARY KEY); CREATE VIEW v AS SELECT 1 AS id",
    );
    let pairs =
        json!({"name": "public.pairs", "extract": {"mode": "UniqueIncrementing", "incrementingColumns": ["a", "b"]}});
    let by = |column| json!({"mode": "DeltaTimestamp", "timestampColumn": column});
    let refused = [
        (json!({"name": "public.keyless", "extract": by("at")}), "has no key"),
        (json!({"name": "public.untimed", "extract": by("id")}), "neither a timestamp nor a date"),
        (json!({"name": "public.v", "extract": {"mode": "Xmin"}}), "is a view"),
        (
            json!({"name": "public.absent", "query": "TABLE untimed", "key": ["id"], "extract": by("at")}),
            "no column at",
        ),
        (json!({"name": "public.typo", "query": "SELEC 1"}), "syntax error"),
        (json!({"name": "public.two", "query": "SELECT 1; DROP TABLE pairs"}), "multiple commands"),
        (json!({"name": "public.twice", "query": "SELECT 1 AS a, 2 AS a"}), "two columns named a"),
        (json!({"name": "public.fails", "query": "SELECT 1 / (a - 1) AS x FROM pairs"}), "division by zero"),
    ];
    let tables: Vec<_> = refused.iter().map(|(table, _)| table).chain([&pairs]).cloned().collect();
    assert_ne!(river.set("tables", tables).cli(&["run", "--once"]).status.code(), Some(0));
    for (table, words) in refused {
        let status = river.table(table["name"].as_str().unwrap());
        assert!(status["state"] == "Failed" && status["message"].as_str().unwrap().contains(words), "{status}");
    }
    river.assert_equal(&["pairs"]);

    river.set("tables", json!([pairs])).replicate("INSERT INTO pairs VALUES (2, 'it''s'), (3, 'a')", &["pairs"]);
    river.source.sql("INSERT INTO pairs VALUES (4, NULL)");
    river.once_fails(&["column b of public.pairs is NULL"]);
    river.replicate("UPDATE pairs SET b = 'fixed' WHERE a = 4", &["pairs"]);

    river.set("tables", json!([{"name": "public.pairs", "extract": {"mode": "DeltaTimestamp"}}]));
    river.cli(&["run", "--once"]).expect(2, &["timestampColumn"]);
}

#[test]
fn a_crash_at_any_step_of_a_poll_loses_and_repeats_nothing() {
    let mut river = every_mode(&Postgres::for_polling());
    river.set("target.loadingMode", "AppendOnly").tune("CHUNK_ROWS", 100).tune("BATCH_BYTES", 4000);
    let crash_after_inserts = |point| {
        river.source.sql(&for_each_table("INSERT INTO TBL (name) SELECT 'more' FROM generate_series(1, 150)"));
        assert!(river.start_to_crash(point).wait().signal().is_some(), "it ended, but not at {point}");
    };
    ["snapshot.chunk_committed:2", "snapshot.file_written:3", "snapshot.reread"]
        .into_iter()
        .for_each(crash_after_inserts);
    river.replicate("", &all());
    ["poll.spilled", "poll.before_commit:2", "poll.committed:2", "load.before_commit"]
        .into_iter()
        .for_each(crash_after_inserts);
    river.replicate("", &all());
}

#[test]
fn the_oldest_server_is_polled_alike() {
    let river = every_mode(&Postgres::shared("sources", 10));
    river.once();
    river.replicate(&for_each_table("INSERT INTO TBL (name) VALUES ('new')"), &all());
}

#[test]
fn polled_rows_are_shaped_as_streamed_ones_are() {
    let mut river = River::new(
        "CREATE TABLE logged (id int PRIMARY KEY, email text, card text, n int, at timestamptz DEFAULT now());
         CREATE TABLE parted (LIKE logged INCLUDING ALL) PARTITION BY HASH (id);
         CREATE TABLE part PARTITION OF parted FOR VALUES WITH (MODULUS 1, REMAINDER 0);
         CREATE VIEW viewed AS TABLE logged",
    );
    let by_time = json!({"mode": "DeltaTimestamp", "timestampColumn": "at"});
    let columns = json!([
        {"name": "email", "hash": {}}, {"name": "card", "exclude": true}, {"name": "share", "sourceExpression": "12 / n"},
    ]);
    let tables = json!([
        {"name": "public.parted", "extract": {"mode": "Xmin"}},
        {"name": "public.viewed", "key": ["id"], "extract": by_time},
        {"name": "public.queried", "key": ["id"], "extract": by_time, "query": "TABLE logged"},
        {"name": "public.*", "where": "n > 0", "columns": columns},
    ]);
    river.set("tables", tables);
    let change = |sql: &str, shares: &str| {
        river.source.sql(&["logged", "parted"].map(|table| sql.replace("TBL", table)).concat());
        river.once();
        let rows = |table| river.target.sql(&format!("SELECT id, email, share FROM {table} ORDER BY id"));
        assert_eq!(["parted", "viewed", "queried"].map(rows), ["logged"; 3].map(rows));
        assert_eq!(river.target.sql("SELECT string_agg(id || ':' || share, ' ' ORDER BY id) FROM logged"), shares);
    };
    change("INSERT INTO TBL SELECT g, g || '@example.com', 'secret', g - 1 FROM generate_series(1, 3) g;", "2:12 3:6");
    change("UPDATE TBL SET n = 2 - n, at = now();", "1:6 2:12");
    assert_eq!(river.target.columns("queried").unwrap(), "at, email, id, n, share");
    river.cli(&["verify"]).expect(0, &["public.queried"]);
    river.set("tables", json!([{"name": "public.logged"}])).once();
    assert_eq!(river.table("public.queried"), Value::Null, "a query that leaves the spec is not a dropped table");
}

#[test]
fn more_ties_than_a_cursor_remembers_are_not_sent_again_while_nothing_changes() {
    let mut river = every_mode(&Postgres::for_polling());
    river.tune("TOKENS", 10).once();
    river.once();
    assert_eq!(river.table("public.by_time_view")["updates"], 0);
    river.replicate("INSERT INTO by_time (name, at) VALUES ('tie', '2020-01-01')", &["by_time_view"]);
    let sent = river.table("public.by_time_view")["updates"].clone();
    river.once();
    assert_eq!(river.table("public.by_time_view")["updates"], sent);
}

#[test]
fn verify_raises_no_alarm_over_rows_that_were_written_after_a_poll() {
    let mut river = River::on(&Postgres::for_polling(), ITEMS);
    river.set("tables", json!([{"name": "public.items", "extract": {"mode": "Xmin"}}])).once();
    let script = river.path("inserts.sql");
    std::fs::write(&script, r"INSERT INTO items SELECT max(id) + 1 FROM items \watch 0.01").unwrap();
    let _writer = river.spawn(river.source.psql().arg("-f").arg(script));
    river.source.await_answer("SELECT count(*) > 10 FROM items", "t");
    river.cli(&["verify"]).expect(0, &["equal"]);
}

#[test]
fn a_foreign_table_whose_server_is_away_fails_alone() {
    let mut river = River::on(&Postgres::for_polling(), ITEMS);
    river.source.as_superuser().sql(&format!(
        "CREATE EXTENSION postgres_fdw;
         CREATE SERVER remote FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '127.0.0.1', port '{}', dbname 'absent');
         CREATE USER MAPPING FOR app SERVER remote OPTIONS (user 'app', password_required 'false');
         CREATE FOREIGN TABLE far (id int, name text) SERVER remote OPTIONS (table_name 'items'); GRANT SELECT ON far TO app",
        river.source.server.port
    ));
    river.set("tables", json!([{"name": "public.far"}, {"name": "public.*", "loadingMode": "Overwrite"}]));
    river.once_fails(&["public.far", "could not connect"]);
    river.assert_equal(&["items"]);
    river.source.as_superuser().sql(&format!("ALTER SERVER remote OPTIONS (SET dbname '{}')", river.source.name));
    river.replicate("", &["far"]);
}

#[test]
fn a_cursor_of_any_mode_is_set_once_and_a_wrong_one_is_refused() {
    let mut river = every_mode(&Postgres::for_polling());
    river.set("target.loadingMode", "AppendOnly").once();
    let xmin = river.source.sql("SELECT txid_current()");
    river.replicate(&for_each_table("INSERT INTO TBL (name, at) VALUES ('again', '2021-01-01')"), &all());
    let cursors = [
        ("by_time", json!({"at": "2021-01-01"})),
        ("by_both", json!({"at": "2021-01-01", "id": "301"})),
        ("by_count", json!({"id": "300"})),
        ("by_xmin", json!({"xmin": xmin})),
        ("by_time_view", json!({"at": "2020-06-01 12:00+02"})),
    ];
    for (table, cursor) in &cursors {
        let spec = json!({"tables": [format!("public.{table}")], "changePosition": {"cursor": cursor}});
        river.act(&table.replace('_', "-"), spec);
    }
    assert!(!river.start_to_crash("action.done").wait().success());
    river.once();
    let copies = |table| river.target.sql(&format!("SELECT count(*), count(*) FILTER (WHERE id = 301) FROM {table}"));
    assert_eq!(cursors.map(|(table, _)| copies(table)), ["302|2"; 5]);

    for (table, cursor, words) in
        [("by_time", "at=soon", "value of its type"), ("by_xmin", "xmin=99999999", "that the source has not reached")]
    {
        river.cli(&["position", table, "--cursor", cursor]).expect(1, &[words]);
    }
}

#[test]
fn a_full_read_that_waits_for_the_schedule_gives_way_to_newer_ones() {
    let mut river = River::on(&Postgres::for_polling(), ITEMS);
    let items = json!({"name": "public.items", "extract": {"mode": "FullLoad", "every": "200ms"}});
    river.set("schedule", NEVER).set("tables", json!([items])).once();
    let worker = river.start();
    river.await_worker();
    for rows in [6, 7] {
        river.source.sql(&format!("INSERT INTO items VALUES ({rows})"));
        eventually(|| holds(river.table("public.items")["snapshot"]["rowsCopied"] == rows, "it is not read"));
    }
    assert_eq!(river.target.number("SELECT count(*) FROM items"), 5);
    river.cli(&["run-now"]).expect(0, &[]);
    river.assert_equal(&["items"]);
    worker.stop();
}
