//! What `check`, `run --once`, `verify` and `teardown` need of a source.

use serde_json::json;

use super::{
    Server, TestSource,
    pipeline::{ITEMS, SourcePipeline, item_changes, many},
};

pub fn check_changes_nothing<S: TestSource>() {
    let river = SourcePipeline::<S>::new(Server::Shared, ITEMS);
    river.cli(&["check"]).expect(0, &[]);
    assert_eq!(river.source.created_objects(), [""; 0]);
    assert_eq!(river.target.number("SELECT count(*) FROM pg_stat_user_tables"), 0);
}

/// The stream must reach the barrier although nothing is written after it. The server is dedicated, because another
/// test's writes would move the log forward.
pub fn run_once_catches_up_with_an_idle_source<S: TestSource>() {
    let setup = format!("{ITEMS} CREATE TABLE unselected (id int PRIMARY KEY)");
    let mut river = SourcePipeline::<S>::new(Server::Dedicated, &setup);
    let tables = json!([{"name": river.qualified("items")}]);
    river.set("tables", tables).once();
    river.replicate("", &["items"]);
    // The log ends in a transaction that has nothing for the River.
    river.replicate(&format!("{} INSERT INTO unselected VALUES (1)", item_changes(1)), &["items"]);
}

fn assert_found_and_repaired<S: TestSource>(river: &SourcePipeline<S>) {
    river.cli(&["verify"]).expect(0, &[]);
    // This leaves as many rows as before, so that a count would not notice.
    river.target.sql(
        "UPDATE many SET name = NULL WHERE id = 12345; DELETE FROM many WHERE id = 23456;
         INSERT INTO many (id, name) VALUES (77777, 'extra')",
    );
    river.cli(&["verify"]).expect(1, &[&river.qualified("many"), "12345", "23456", "77777"]);
    river.cli(&["verify", "--repair"]).expect(0, &[]);
    river.assert_equal(&["many", "items"]);
}

pub fn verify_names_the_differing_keys_and_repairs_them<S: TestSource>() {
    let river = SourcePipeline::<S>::new(Server::Shared, &format!("{} {ITEMS}", many(30_000)));
    river.once();
    assert_found_and_repaired(&river);
}

pub fn verify_repairs_through_a_running_worker_without_fencing_it<S: TestSource>() {
    let river = SourcePipeline::<S>::new(Server::Shared, &format!("{} {ITEMS}", many(30_000)));
    let worker = river.stream();
    assert_found_and_repaired(&river);
    worker.stop();
}

pub fn teardown_loads_what_is_captured_and_leaves_nothing_at_the_source<S: TestSource>() {
    let mut river = SourcePipeline::<S>::new(Server::Shared, ITEMS);
    river.once();
    river.set("target.paused", true);
    river.source.execute(&item_changes(1));
    river.once();
    assert!(river.compare(&["items"]).is_err(), "a paused target was loaded");

    river.set("target.paused", false);
    river.cli(&["teardown"]).expect(0, &[]);
    river.assert_equal(&["items"]);
    assert_eq!(river.source.created_objects(), [""; 0]);
    assert!(!river.zone().exists());
}
