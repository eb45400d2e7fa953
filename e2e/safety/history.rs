//! History and soft-deleted rows are never discarded unless the user asks for it.

use serde_json::{Value, json};

use super::Engine;
use crate::rig::{CHANGES, ITEMS, OTHERS, Postgres, River, each};

/// The first letter of each `__op`, in order.
const OPERATIONS: &str = "SELECT string_agg(left(__op, 1), '' ORDER BY __transaction_order) FROM items";

#[test]
fn an_edit_that_would_discard_history_stops_its_table_until_that_is_asked_for() {
    let keepers = [("loadingMode", "AppendOnly"), ("deletes", "Soft")];
    each(
        Engine::ALL.into_iter().flat_map(|engine| keepers.map(|keeper| (engine, keeper))),
        |(engine, (field, value))| {
            let mut pipeline = engine.pipeline(&format!("{ITEMS} {OTHERS}"));
            let keeping = json!([{"name": "public.items", field: value}]);
            pipeline.override_tables(keeping.clone());
            pipeline.river.once();
            pipeline.replicate(CHANGES, &["items"]);
            let kept = pipeline.count_by("items", "name");

            pipeline.override_tables(json!([]));
            pipeline.river.cli(&["check", "--plan"]).expect(1, &["would be stopped", "--discard-history"]);
            pipeline.river.source.sql(&format!("{CHANGES} INSERT INTO others DEFAULT VALUES"));
            pipeline.river.once_fails(&["public.items is stopped", "discardHistory"]);
            pipeline.assert_equal(&["others"]);
            assert_eq!(pipeline.count_by("items", "name"), kept);

            // Undoing the edit needs no reload, which would have brought snapshot rows with no transaction.
            pipeline.override_tables(keeping);
            pipeline.replicate("", &["items"]);
            let snapshot_rows = if value == "Soft" { "null: 2" } else { "null: 5" };
            assert!(pipeline.count_by("items", "__transaction_id").ends_with(snapshot_rows));

            pipeline.override_tables(json!([]));
            pipeline.river.cli(&["history", "restart", "public.items", "--discard-history"]).expect(0, &[]);
            pipeline.replicate("", &["items"]);
            assert_eq!(pipeline.rows("items").len(), 5);
        },
    );
}

#[test]
fn history_is_safe_from_an_edit_also_when_the_zone_is_new() {
    let mut river = River::new(ITEMS);
    river.set("target.loadingMode", "AppendOnly").once();
    river.source.sql(CHANGES);
    river.once();
    river.cli(&["teardown"]).expect(0, &[]);
    river.set("target.loadingMode", Value::Null).once_fails(&["AppendOnly history"]);
    assert_eq!(river.target.number("SELECT count(*) FROM items"), 8);
}

#[test]
fn a_table_with_history_keeps_a_dropped_column_unless_it_is_told_otherwise() {
    each(Engine::ALL, |engine| {
        let tables = ["history", "soft", "mirror_that_keeps", "history_that_drops", "mirror"];
        let on_all = |script: &str| tables.map(|table| script.replace("items", table)).concat();
        let mut pipeline = engine.pipeline(&on_all(ITEMS));
        pipeline.override_tables(json!([
            {"name": "public.history*", "loadingMode": "AppendOnly"},
            {"name": "public.soft", "deletes": "Soft"},
            {"name": "public.*_keeps", "droppedColumns": "Keep"},
            {"name": "public.*_drops", "droppedColumns": "Drop"},
        ]));
        pipeline.river.once();
        pipeline
            .river
            .source
            .sql(&on_all("DELETE FROM items WHERE id > 1; ALTER TABLE items DROP name; INSERT INTO items VALUES (6);"));
        pipeline.replicate("", &tables[3..]);
        assert_eq!(pipeline.count_by("mirror_that_keeps", "name"), "item 1: 1, null: 1");
        let old_names = "item 1: 1, item 2: 1, item 3: 1, item 4: 1, item 5: 1";
        assert_eq!(pipeline.count_by("soft", "name"), format!("{old_names}, null: 1"));

        // The old values outlast a new column of that name, and a reload.
        pipeline.river.source.sql(&on_all("ALTER TABLE items ADD name int DEFAULT 7;"));
        pipeline.river.once();
        pipeline.river.source.sql(&on_all("ALTER TABLE items ALTER id TYPE bigint;"));
        pipeline.river.cli(&["verify"]).expect(0, &[]);
        assert!(pipeline.count_by("history", "name__old").starts_with(old_names));
        assert!(pipeline.count_by("soft", "name__old").contains("item 2: 1, item 3: 1, item 4: 1, item 5: 1"));
    });
}

#[test]
fn a_retyped_column_reloads_and_its_old_values_stay_where_rows_are_kept() {
    each(Engine::ALL, |engine| {
        let flags = "CREATE TABLE @ (id int PRIMARY KEY, v bool); INSERT INTO @ VALUES (1, true), (2, false);";
        let on_both = |script: &str| script.replace('@', "history") + &script.replace('@', "soft");
        let mut pipeline = engine.pipeline(&on_both(flags));
        pipeline.override_tables(json!([
            {"name": "public.history", "loadingMode": "AppendOnly"},
            {"name": "public.soft", "deletes": "Soft"},
        ]));
        pipeline.river.once();
        pipeline.river.source.sql(&on_both("DELETE FROM @ WHERE id = 2;"));
        pipeline.river.once();
        pipeline.river.source.sql(&on_both("ALTER TABLE @ ALTER v TYPE int USING v::int + 6;"));
        pipeline.river.cli(&["verify"]).expect(0, &[]);
        assert_eq!(pipeline.count_by("soft", "v"), "7: 1, null: 1");
        assert_eq!(pipeline.count_by("soft", "v__old").to_lowercase(), "false: 1, null: 1");
        assert_eq!(pipeline.count_by("history", "v__old").to_lowercase().matches(": 1").count(), 2);
    });
}

#[test]
fn a_retyped_column_reloads_under_a_foreign_key_of_the_target() {
    let river = River::new("CREATE TABLE flags (id int PRIMARY KEY, v bool); INSERT INTO flags VALUES (1, true)");
    river.once();
    river.target.sql("CREATE TABLE notes (flag int REFERENCES flags ON DELETE CASCADE); INSERT INTO notes VALUES (1)");
    river.replicate("ALTER TABLE flags ALTER v TYPE int USING v::int", &["flags"]);
    assert_eq!(river.target.sql("TABLE notes"), "1");
}

#[test]
fn a_river_of_the_same_id_leaves_another_sources_rows_alone() {
    each(Engine::ALL, |engine| {
        let mut pipeline = engine.pipeline(ITEMS);
        pipeline.river.once();
        std::fs::remove_dir_all(pipeline.river.path(".tailrace")).unwrap();
        let staging = Postgres::shared("sources", 13).database();
        staging.sql("CREATE TABLE items (id int PRIMARY KEY, name text)");
        pipeline.river.set("source.postgres.url", staging.url()).once_fails(&["another source", "onExistingTable"]);
        pipeline.assert_equal(&["items"]);
        pipeline.river.set("target.onExistingTable", "Replace").once();
        assert!(pipeline.rows("items").is_empty());
    });
}

#[test]
fn a_repair_keeps_the_rows_of_an_ignored_truncate() {
    each(Engine::ALL, |engine| {
        let mut pipeline = engine.pipeline(ITEMS);
        pipeline.river.set("target.truncates", "Ignore").once();
        pipeline.river.source.sql("TRUNCATE items; INSERT INTO items VALUES (1, 'again')");
        pipeline.river.cli(&["verify", "--repair"]).expect(0, &["1 row, and 4 that only the target keeps"]);
        assert_eq!(pipeline.rows("items").len(), 5);
    });
}

#[test]
fn a_repair_keeps_adopted_rows_and_counts_deletions_as_deletions() {
    let mut river = River::new(ITEMS);
    river.target.sql("CREATE TABLE items (id int PRIMARY KEY, name text); INSERT INTO items VALUES (90, 'adopted')");
    river.set("target.onExistingTable", "Adopt").once();
    river.target.sql(
        "UPDATE items SET name = 'changed' WHERE id = 1;
         INSERT INTO items (id, __transaction_order) VALUES (70, 1), (71, 1)",
    );
    river.cli(&["verify", "--repair"]).expect(0, &["1 read again and 2 deleted"]);
    river.cli(&["history", "restart", "public.items"]).expect(0, &[]);
    assert_eq!(
        river.target.sql("SELECT string_agg(name, ',' ORDER BY id) FROM items WHERE id NOT BETWEEN 2 AND 5"),
        "item 1,adopted"
    );
}

#[test]
fn no_command_fences_a_running_worker() {
    let mut river = River::new(ITEMS);
    river.set_target("fileZone.url", format!("file://{}", river.path("lake").display())).once();
    let worker = river.start();
    // The worker may be anywhere in its start.
    river.cli(&["verify"]).expect(0, &[]);
    river.await_worker();
    river.await_slot("active");
    for command in [&["run", "--once"][..], &["teardown"], &["run", "--once", "--state-dir", "elsewhere"]] {
        river.cli(command).expect(1, &["is running", "Stop that worker"]);
    }
    river.source.sql(CHANGES);
    river.await_equal(&["items"]);
    worker.stop();
}

#[test]
fn a_plan_says_which_tables_an_edit_would_reload_or_empty() {
    let mut river = River::new(&format!("{ITEMS} {OTHERS} CREATE TABLE third (id int PRIMARY KEY)"));
    river.set("tables", json!([{"name": "public.items"}, {"name": "public.others"}])).once();
    assert!(!river.cli(&["check", "--plan"]).expect(0, &[]).said().contains("would be"));

    river.target.sql("CREATE TABLE third AS SELECT 1 AS id");
    river.set("tables", json!([{"name": "public.*"}, {"name": "public.items", "where": "id > 2"}]));
    let plan = river.set("target.onExistingTable", "Replace").cli(&["check", "--plan"]).expect(0, &[]).said();
    let effect_on = |table: &str| {
        let line = plan.lines().skip_while(|line| !line.contains(&format!("public.{table} ->"))).nth(1).unwrap();
        line.trim().strip_prefix("! ").map(|effect| effect.split(',').next().unwrap().to_owned())
    };
    assert_eq!(
        ["items", "others", "third"].map(effect_on),
        [Some("would be resynced".into()), None, Some("would be emptied first".into())]
    );
    assert_eq!(river.target.number("SELECT count(*) FROM items"), 5);
}

#[test]
fn an_edit_to_overwrite_keeps_the_slot_until_the_history_may_go() {
    let mut river = River::new(ITEMS);
    river.set("target.loadingMode", "AppendOnly").once();
    river.source.sql(CHANGES);
    river.set("target.loadingMode", "Overwrite").once_fails(&["AppendOnly history"]);
    river.source.sql(CHANGES);
    river.set("target.loadingMode", "AppendOnly").once();
    assert_eq!(river.target.sql(OPERATIONS), "sssssiudiud");

    river.set("target.loadingMode", "Overwrite");
    river.cli(&["history", "restart", "public.items", "--discard-history"]).expect(0, &[]);
    river.replicate(CHANGES, &["items"]);
    assert_eq!(river.source.slots(), "");
}

#[test]
fn a_truncate_costs_a_history_no_reload_though_a_spell_of_being_unlogged_does() {
    let mut river = River::new("CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)");
    river.source.as_superuser().sql("CREATE PUBLICATION mine FOR ALL TABLES");
    river.set("source.postgres.publication", "mine").set("target.loadingMode", "AppendOnly").once();
    let refill = "INSERT INTO items VALUES (2); TRUNCATE items; INSERT INTO items VALUES (3);";
    river.source.sql(refill);
    let worker = river.stream();
    river.source.sql(refill);
    river.target.await_answer(OPERATIONS, "sitiiti");

    river.source.sql(
        "BEGIN; ALTER TABLE items SET UNLOGGED; INSERT INTO items VALUES (4); ALTER TABLE items SET LOGGED; COMMIT",
    );
    river.target.await_answer(OPERATIONS, "sitiititss");
    worker.stop();
}

#[test]
fn a_repair_that_would_delete_adopted_rows_is_refused() {
    let mut river =
        River::new("CREATE TABLE bag (v int); ALTER TABLE bag REPLICA IDENTITY FULL; INSERT INTO bag VALUES (1)");
    river.target.sql("CREATE TABLE bag AS SELECT 90 AS v");
    river.set("target.onExistingTable", "Adopt").once();
    river.target.sql("DELETE FROM bag WHERE v = 1");
    river.cli(&["verify", "--repair"]).expect(1, &["would delete 1 row that only the target keeps"]);
    assert_eq!(river.target.sql("SELECT v FROM bag"), "90");
}
