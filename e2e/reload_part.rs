//! Reloading the rows that match a condition, in a PostgreSQL target. `conformance::targets::parts` covers the others.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use crate::rig::{CommandOutput, ITEMS, LARGE, River};

const ORDERS: &str = "
    CREATE TABLE orders (id int PRIMARY KEY, at timestamptz, amount numeric, region text, email text);
    INSERT INTO orders SELECT g, now() - g * interval '1 hour' + interval '30 minutes', g / 4.0,
                              (ARRAY['EU', 'us'])[g % 2 + 1], 'to' || g FROM generate_series(1, 100) g;";

fn reload(river: &River, table: &str, condition: &str) -> CommandOutput {
    river.cli(&["history", "restart", table, "--where", condition])
}

fn all_of(river: &River, rows: &str) -> String {
    river.target.sql(&format!("SELECT t::text FROM {rows} ORDER BY 1"))
}

#[test]
fn any_condition_of_the_source_selects_the_part() {
    let river = River::new(&format!(
        "{ORDERS} CREATE FUNCTION is_big(n numeric) RETURNS boolean LANGUAGE sql AS 'SELECT n > 20'"
    ));
    let worker = river.stream();
    for condition in [
        "at >= now() - interval '1 day'",
        "id BETWEEN 10 AND 20 AND amount > 3.1",
        "id % 2 = 0",
        "region IN ('EU') OR upper(email) LIKE 'TO7%' -- a comment",
        "is_big(amount)",
        "id > 90.4 AND id < 9999999999",
        "false",
    ] {
        river.target.sql("UPDATE orders SET __lsn = 0, email = email || '!'");
        let wanted = river.source.sql(&format!("SELECT id FROM orders WHERE {condition}\n ORDER BY id"));
        reload(&river, "orders", condition).expect(0, &[]);
        assert_eq!(river.target.sql("SELECT id FROM orders WHERE __lsn > 0 ORDER BY id"), wanted, "{condition}");
        assert_eq!(river.target.sql("SELECT id FROM orders WHERE email NOT LIKE '%!' ORDER BY id"), wanted);
    }
    worker.stop();
}

#[test]
fn a_bad_condition_changes_nothing() {
    let mut river = River::new(&format!(
        "{ORDERS} {ITEMS} CREATE FUNCTION wipe() RETURNS boolean LANGUAGE sql AS 'DELETE FROM items; SELECT true'"
    ));
    river.set(
        "tables",
        json!([{"name": "public.*"}, {"name": "public.orders", "columns": [{"name": "email", "hash": {}}]}]),
    );
    let worker = river.stream();
    river.target.sql("UPDATE orders SET region = 'stale'; UPDATE items SET name = 'stale'");
    let before = (all_of(&river, "orders t"), all_of(&river, "items t"));
    for (condition, status, words) in [
        ("true; DELETE FROM orders", 2, "second statement"),
        ("true) OR (true", 2, "parentheses"),
        ("id IN (SELECT 1)", 2, "subquery"),
        ("nope = 1", 1, "\"nope\" does not exist"),
        ("id", 1, "must be type boolean"),
        ("at > 'soon'", 1, "Correct the condition"),
        ("random() < 0.5", 1, "random"),
        ("email = 'to1'", 1, "column email, whose values the target does not have"),
        ("wipe()", 1, "read-only"),
        ("1 / (id - 50) = 0", 1, "division by zero"),
    ] {
        reload(&river, "orders", condition).expect(status, &[words]);
    }
    // The first table's rows are already merged when the second table fails.
    reload(&river, "public.*", "1 / (id - 50) = 0").expect(1, &["division by zero"]);
    river.cli(&["history", "restart", "orders", "--where", "true", "--discard-history"]).expect(2, &["discardHistory"]);
    assert_eq!((all_of(&river, "orders t"), all_of(&river, "items t")), before);
    assert_eq!(river.source.number("SELECT count(*) FROM items"), 5);
    river.source.sql("UPDATE items SET name = 'streamed'");
    river.await_equal(&["items"]);
    worker.stop();
}

#[test]
fn the_source_reads_the_part_through_its_index_and_a_crash_changes_nothing() {
    let mut river = River::new(
        "CREATE TABLE events (id int PRIMARY KEY, note text);
         INSERT INTO events SELECT g, 'n' FROM generate_series(1, 20000) g; ANALYZE events",
    );
    river.once();
    let scanned = |river: &River| {
        let sessions = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()";
        river.source.await_answer(sessions, "1");
        river.source.number("SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables")
    };
    let before = scanned(&river);
    river.target.sql("DELETE FROM events WHERE id > 19950; INSERT INTO events (id) VALUES (30000)");
    let damaged = all_of(&river, "events t");
    river.act("part", json!({"tables": ["public.events"], "restartHistoricalLoad": {"where": "id > 19900"}}));
    river.crash_at("hold.before_commit");
    assert_eq!(all_of(&river, "events t"), damaged);
    river.crash_at("action.done");
    river.once();
    assert!(scanned(&river) - before < 1000);
    river.assert_equal(&["events"]);
}

#[test]
fn rows_cross_the_condition_while_a_large_part_is_reloaded_in_rounds() {
    let create = |table| {
        format!(
            "CREATE TABLE {table} (id int PRIMARY KEY, n int, body text);
             INSERT INTO {table} SELECT g, g, CASE WHEN g <= 20 THEN large(g) END FROM generate_series(1, 300) g;"
        )
    };
    let mut river = River::new(&format!("{LARGE} {} {}", create("mirror"), create("history")));
    river.set("tables", json!([{"name": "public.*"}, {"name": "public.history", "loadingMode": "AppendOnly"}]));
    let worker = river.tune("RELOADED_ROWS", 50).stream();
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // The limit ends the thread if the test fails.
            for _ in (0..2000).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                river
                    .source
                    .sql("UPDATE mirror SET n = 300 - n WHERE id <= 40; UPDATE history SET n = 300 - n WHERE id <= 40");
            }
        });
        for _ in 0..3 {
            for table in ["mirror", "history"] {
                river.target.sql(&format!(
                    "DELETE FROM {table} WHERE id BETWEEN 200 AND 220; UPDATE {table} SET n = 299 WHERE id BETWEEN 50 AND 60;
                     UPDATE {table} SET n = 0 WHERE id > 280"
                ));
            }
            reload(&river, "public.*", "n > 150").expect(0, &["52 written, 0 removed"]);
        }
        is_done.store(true, Ordering::Relaxed);
    });
    river.cli(&["verify"]).expect(0, &[]);
    assert!(!river.logs().contains("Resyncing"));
    worker.stop();
}

#[test]
fn shaped_merged_and_polled_tables_are_reloaded() {
    let like = |table| format!("CREATE TABLE {table} (LIKE orders INCLUDING ALL); INSERT INTO {table} TABLE orders;");
    let mut river = River::new(&format!("{ORDERS} {}", ["one", "two", "polled", "kept", "late"].map(like).concat()));
    let columns = json!([
        {"name": "email", "hash": {}},
        {"name": "region", "targetName": "area"},
        {"name": "amount", "type": "numeric(10,3)"},
        {"name": "twice", "expression": "amount * 2"},
    ]);
    river.set(
        "tables",
        json!([
            {"name": "public.orders", "where": "id <> 4", "columns": columns},
            {"name": "public.one", "mergeInto": "both"},
            {"name": "public.two", "mergeInto": "both"},
            {"name": "public.polled", "extract": {"mode": "Xmin"}},
            {"name": "public.kept", "truncates": "Ignore"},
            {"name": "public.late", "historicalLoad": "Skip"},
        ]),
    );
    let worker = river.stream();
    river.source.sql("DELETE FROM polled WHERE id IN (2, 50)");
    river.target.sql(
        r#"UPDATE orders SET twice = 0 WHERE id = 2; UPDATE orders SET email = '' WHERE id = 6;
           INSERT INTO orders (id, area, amount) VALUES (4, 'EU', 1);
           UPDATE "both" SET email = 'stale' WHERE id = 2; INSERT INTO kept (id, region, amount) VALUES (0, 'EU', 0)"#,
    );
    for table in ["orders", "one", "polled", "late"] {
        reload(&river, table, "region = 'EU' AND amount < 5").expect(0, &[]);
    }
    reload(&river, "kept", "id < 5").expect(0, &["0 removed, 1 kept"]);
    river.cli(&["verify", "orders", "one"]).expect(0, &[]);
    assert_eq!(river.target.sql(r#"SELECT __source FROM "both" WHERE email = 'stale'"#), "public.two");
    assert_eq!(river.target.sql("SELECT id FROM polled WHERE id IN (2, 50)"), "50");
    assert_eq!(river.target.number("SELECT count(*) FROM late"), 9);
    worker.stop();
}

#[test]
fn a_stale_row_with_a_hashed_key_is_corrected_and_not_removed() {
    let mut river = River::new(ITEMS);
    river.set("tables", json!([{"name": "public.items", "columns": [{"name": "id", "hash": {}}]}])).once();
    river.target.sql("UPDATE items SET name = 'stale' WHERE name = 'item 1'; INSERT INTO items VALUES ('x', 'stale')");
    reload(&river, "items", "name = 'stale'").expect(0, &["1 written, 1 removed"]);
    river.cli(&["verify"]).expect(0, &[]);
}
