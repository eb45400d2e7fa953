//! The status reports the River's real state.

use crate::rig::{CHANGES, ITEMS, OTHERS, River, eventually, holds};

#[test]
fn the_lag_counts_a_failed_table_and_each_table_has_its_own() {
    let river = River::new(&format!("{ITEMS} {OTHERS}"));
    let worker = river.stream();
    river.target.sql("ALTER TABLE items ADD CHECK (name <> 'new')");
    river.source.sql(CHANGES);
    river.await_state("public.items", "Failed");
    let lags = || {
        let status = river.status();
        let of_table = |name: &str| {
            status["tables"].as_array().unwrap().iter().find(|table| table["name"] == name).unwrap()["lagSeconds"]
                .as_i64()
        };
        [status["position"]["lagSeconds"].as_i64(), of_table("public.items"), of_table("public.others")]
            .map(Option::unwrap)
    };
    eventually(|| {
        river.source.sql("INSERT INTO others DEFAULT VALUES; UPDATE items SET name = name WHERE id = 3");
        let [whole, failed, working] = lags();
        holds(failed >= 4 && whole >= failed && working < 2, format!("the lags are {:?}", lags()))
    });
    river.target.sql("ALTER TABLE items DROP CONSTRAINT items_name_check");
    eventually(|| holds(lags() == [0; 3], format!("the lags are {:?}", lags())));
    worker.stop();
}

#[test]
fn a_loaded_table_is_not_shown_as_waiting_for_its_snapshot_while_the_target_is_away() {
    let mut river = River::new(ITEMS);
    river.once();
    let worker = river.set_target("postgres.url", "postgres://app@127.0.0.1:1/away").start();
    river.await_reason("Unreachable");
    let table = river.table("public.items");
    assert_eq!((&table["state"], &table["snapshot"]["percent"]), (&"Streaming".into(), &100.into()), "{table}");
    worker.stop();
}

#[test]
fn schema_changes_are_in_the_activity_log() {
    let river = River::new(ITEMS);
    river.once();
    river.replicate("ALTER TABLE items ADD note text; ALTER TABLE items RENAME name TO title", &["items"]);
    river.replicate("ALTER TABLE items DROP note", &["items"]);
    river
        .cli(&["activity", "--table", "public.items"])
        .expect(0, &["the column name was renamed to title; the column note was added", "the column note was dropped"]);
}

#[test]
fn an_edit_of_the_file_zone_that_is_not_followed_is_reported() {
    let mut river = River::new(ITEMS);
    let worker = river.stream();
    river.set_target("fileZone.url", format!("file://{}", river.path("lake").display()));
    river.await_warning("still uses the managed File Zone");
    river.cli(&["check"]).expect(0, &["warning", "still uses the managed File Zone"]);
    worker.stop();
}

#[test]
fn a_rows_lsn_is_accepted_by_commands_and_in_manifests() {
    let mut river = River::new(ITEMS);
    river.once();
    river.replicate("UPDATE items SET name = 'good'; UPDATE items SET name = 'bad'", &["items"]);
    let lsn = river.target.number("SELECT max(__lsn) FROM items");
    river.cli(&["restore", "public.items", "--lsn", &lsn.to_string(), "--schema", "by_command"]).expect(0, &[]);
    let restore = serde_json::json!({"tables": ["public.items"], "restore": {"lsn": lsn, "schema": "by_manifest"}});
    river.act("by-number", restore).once();
    assert_eq!(river.target.sql("SELECT name FROM by_command.items UNION SELECT name FROM by_manifest.items"), "good");
}
