//! Moving a table's position backward or forward, and restoring tables to an earlier position.

use serde_json::json;

use crate::rig::{CHANGES, ITEMS, LARGE, OTHERS, River, each, eventually, files, holds};

const MORE: &str = "CREATE TABLE marks (n int); ALTER TABLE marks REPLICA IDENTITY FULL; INSERT INTO marks VALUES (1);
                    CREATE TABLE renumbered (id int PRIMARY KEY); INSERT INTO renumbered VALUES (1);
                    CREATE TABLE events (id serial PRIMARY KEY);";

impl River {
    pub fn lsn(&self) -> String {
        self.source.sql("SELECT pg_current_wal_insert_lsn()")
    }

    /// As PostgreSQL prints it. Commit times are kept in milliseconds, so the next must come in another.
    fn time(&self) -> String {
        self.source.sql("SELECT clock_timestamp() FROM pg_sleep(0.002); DO $$ BEGIN PERFORM pg_sleep(0.002); END $$")
    }

    /// Waits until housekeeping has deleted every manifest that is there now.
    fn await_packed(&self) {
        let newest = files(&self.zone().join("manifests")).pop().unwrap();
        eventually(|| {
            self.source.sql("INSERT INTO others DEFAULT VALUES");
            holds(!newest.exists(), "the manifests are still there")
        });
    }
}

#[test]
fn going_back_loads_the_changes_again_and_doubles_none() {
    let mut river = River::new(&format!("{ITEMS} {OTHERS} {MORE}"));
    river.set("tables", json!([{"name": "*.*"}, {"name": "public.events", "loadingMode": "AppendOnly"}]));
    let worker = river.tune("HOUSEKEEPING_MS", 200).stream();
    river.source.sql("INSERT INTO events DEFAULT VALUES");
    let before = river.lsn();
    let changes = "INSERT INTO marks VALUES (1); UPDATE renumbered SET id = id + 1; INSERT INTO events DEFAULT VALUES;";
    river.source.sql(&format!("{CHANGES} {changes} {CHANGES} {changes}"));
    river.cli(&["run-now"]).expect(0, &[]);
    river.await_packed();

    // A replay fixes the first of these, and only a resync would fix the second.
    river.target.sql("DELETE FROM items WHERE id = 7; UPDATE items SET name = 'own' WHERE id = 3");
    let reloads = ["public.marks: it is resynced", "public.renumbered: it is resynced"];
    river.cli(&["position", "*.*", "--lsn", &before]).expect(0, &reloads);
    assert_eq!(river.target.sql("SELECT name FROM items WHERE id IN (3, 7) ORDER BY id"), "own\nnew");
    river.target.sql("UPDATE items SET name = 'item 3' WHERE id = 3");
    river.assert_equal(&["items", "others", "marks", "renumbered", "events"]);
    river.source.sql(&format!("{CHANGES} {changes}"));
    river.await_equal(&["items", "marks", "renumbered", "events"]);

    for lsn in ["0/1", "FFF/0"] {
        river
            .cli(&["position", "public.items", "--lsn", lsn])
            .expect(1, &["Cannot change the position", "public.items from 0/"]);
    }
    river
        .cli(&["position", "items", "--time", "2001-01-01T00:00:00Z"])
        .expect(1, &["Cannot change the position", "oldest batch"]);
    river.cli(&["position", "items", "--time", "2999-01-01T00:00:00Z"]).expect(1, &["in the future"]);
    river.cli(&["position", "items", "--lsn", "soon"]).expect(2, &["0/16B3700"]);
    worker.stop();
}

#[test]
fn going_forward_skips_a_mistake_and_says_so_until_it_is_fixed() {
    each(["going back", "repair"], |fix| {
        let mut river = River::new(ITEMS);
        river.once();
        let before = river.time();
        river.source.sql("DELETE FROM items");
        let after = river.time();
        river.source.sql("INSERT INTO items VALUES (1, 'after')");
        river.act("over", json!({"tables": ["public.items"], "changePosition": {"time": after}}));
        assert!(!river.start_to_crash("action.moved").wait().success());
        river.once();
        assert_eq!(river.target.sql("SELECT count(*), min(name) FROM items"), "5|after");
        assert!(river.table("public.items")["message"].as_str().unwrap().contains("differs from its source"));

        let command =
            if fix == "repair" { vec!["verify", "--repair"] } else { vec!["position", "items", "--time", &before] };
        river.cli(&command).expect(0, &[]);
        river.assert_equal(&["items"]);
        assert_eq!(river.table("public.items")["message"], "");
    });
}

#[test]
fn a_move_that_was_made_is_not_made_again_after_a_crash() {
    let mut river = River::new(MORE);
    river.once();
    river.source.sql("DELETE FROM marks");
    let after = river.lsn();
    river.source.sql("INSERT INTO marks VALUES (2)");
    river.act("over", json!({"tables": ["public.marks"], "changePosition": {"lsn": after}}));
    assert!(!river.start_to_crash("action.done").wait().success());
    river.once();
    assert_eq!(river.target.sql("SELECT n FROM marks ORDER BY n"), "1\n2");
}

#[test]
fn a_cursor_is_set_by_a_command() {
    let mut river = River::new(ITEMS);
    let extract = json!({"mode": "UniqueIncrementing", "incrementingColumns": ["id"]});
    river.set("tables", json!([{"name": "public.items", "extract": extract}])).once();
    river.source.sql("UPDATE items SET name = 'changed'");
    river.cli(&["position", "items", "--cursor", "id=3"]).expect(0, &[]);
    assert_eq!(river.target.sql("SELECT name FROM items WHERE id IN (2, 4) ORDER BY id"), "item 2\nchanged");
    river.cli(&["position", "items", "--cursor", "name=x"]).expect(1, &["id"]);
    river.cli(&["position", "items", "--lsn", "0/1"]).expect(1, &["For a polled table, give a cursor"]);
}

#[test]
fn a_restore_shows_the_tables_as_they_were_while_the_river_goes_on() {
    let pages = "CREATE TABLE pages (id int PRIMARY KEY, n int, body text); INSERT INTO pages VALUES (1, 0, large(1));";
    let mut river = River::new(&format!("{ITEMS} {OTHERS} {MORE} {LARGE} {pages}"));
    river.set("tables", json!([{"name": "*.*"}, {"name": "public.items", "loadingMode": "AppendOnly"}]));
    let worker = river.tune("HOUSEKEEPING_MS", 200).stream();
    let tables = ["items", "marks", "renumbered", "pages"];
    let changes = format!(
        "{CHANGES} INSERT INTO marks VALUES (1); UPDATE renumbered SET id = id + 1; UPDATE pages SET n = n + 1;"
    );
    let rows = |database: &crate::rig::Database, table: &str| {
        let columns = database.columns(table).unwrap();
        format!("{columns}: {}", database.sql(&format!("SELECT {columns} FROM {table} ORDER BY {columns}")))
    };
    let state = |river: &River| tables.map(|table| rows(&river.source, table));

    river.source.sql(&changes);
    let (lsn, at_lsn) = (river.lsn(), state(&river));
    river.source.sql(&changes);
    river.cli(&["run-now"]).expect(0, &[]);
    let (time, at_time) = (river.time(), state(&river));
    river
        .source
        .sql("ALTER TABLE items DROP name; TRUNCATE marks; DROP TABLE pages; CREATE TABLE late (id int PRIMARY KEY)");
    river.cli(&["history", "restart", "renumbered"]).expect(0, &[]);
    river.await_packed();

    for (flag, moment, schema, wanted) in [("--lsn", &lsn, "one", at_lsn), ("--time", &time, "Two x", at_time)] {
        river.cli(&["restore", flag, moment, "--schema", schema]).expect(0, &["6 tables restored"]);
        assert_eq!(tables.map(|table| rows(&river.target, &format!("\"{schema}\".{table}"))), wanted);
    }
    river.source.sql("INSERT INTO marks VALUES (9)");
    river.await_equal(&["marks", "renumbered", "others"]);

    river.cli(&["restore", "--lsn", &lsn, "--schema", "one"]).expect(1, &["another schema"]);
    river.cli(&["restore", "--lsn", &lsn, "--schema", "public"]).expect(1, &["loads into"]);
    river.cli(&["restore", "late", "--lsn", &lsn, "--schema", "three"]).expect(1, &["public.late from 0/"]);
    assert_eq!(river.target.sql(r"SELECT count(*) FROM pg_tables WHERE tablename LIKE '\_tailrace\_%'"), "0");
    worker.stop();
}

#[test]
fn a_restore_goes_on_after_a_crash_and_fails_once_its_position_has_expired() {
    let mut river = River::new(&format!("{ITEMS} {OTHERS}"));
    river.set_target("fileZone.url", format!("file://{}", river.path(".tailrace/zone").display())).once();
    river.replicate(CHANGES, &["items"]);
    let lsn = river.lsn();
    river.act("back", json!({"restore": {"lsn": lsn, "schema": "old"}}));
    for point in ["load.before_commit", "action.done"] {
        assert!(!river.start_to_crash(point).wait().success());
    }
    river.once();
    crate::rig::same(&river.source, "items", &river.target, "old.items", "old.items").unwrap();

    let worker = river.set_target("fileZone.retention", "1ms").tune("HOUSEKEEPING_MS", 200).start();
    river.source.sql(CHANGES);
    river.await_folded("public.items");
    river
        .cli(&["restore", "items", "--lsn", &lsn, "--schema", "older"])
        .expect(1, &["the earliest time to which it can be restored"]);
    worker.stop();
}
