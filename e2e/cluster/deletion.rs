//! Deleting a River, in every order that Git or a person may choose.

use serde_json::json;

use super::space::{Space, condition, health, river, secret, server};
use crate::rig::ITEMS;

pub fn a_retained_river_carries_on_under_a_new_name() {
    let space = Space::streaming("rename", json!({"id": "the_shop", "deletionPolicy": "Retain"}));
    let untouched = "SELECT __loaded_at FROM items WHERE id = 3";
    let loaded_at = space.target.sql(untouched);

    space.apply(&[river("rival", json!({"id": "the-shop"}))]);
    assert_eq!(health(&space.await_reason("river/rival", "IdTaken", &["River shop"])), "Degraded");
    space.kubectl("delete river rival --timeout 30s");
    assert_eq!(space.source.slots(), "tailrace_the_shop");

    let longest_name = format!("{}.store", "a".repeat(247));
    space.apply(&[river(&longest_name, json!({"id": "the_shop"}))]);
    space.kubectl("delete river shop --timeout 90s");
    assert!(space.await_event("Retained").contains("tailrace_the_shop"));
    space.assert_flows();
    space.await_streaming(&longest_name);
    assert_eq!(space.target.sql(untouched), loaded_at, "the table was copied again");

    space.kubectl("delete rivers --all --timeout 90s");
    assert_eq!(space.source.slots(), "");
}

pub fn the_last_load_outlives_the_target_and_a_foreground_delete() {
    let space = Space::streaming("target-first", json!({}));
    space.kubectl("delete target copy");
    space.await_reason("river/shop", "TargetNotFound", &[]);
    let written =
        space.source.sql("INSERT INTO items VALUES (6, 'last') RETURNING pg_current_wal_insert_lsn() - '0/0'");
    space.await_that("river/shop", |river| {
        river["status"]["position"]["capturedOffset"].as_i64() > written.parse().ok()
    });
    assert!(space.compare("items").is_err(), "it loaded into a Target that is gone");

    space.kubectl("delete river shop --cascade=foreground --timeout 90s");
    space.compare("items").unwrap();
    assert_eq!(space.source.slots(), "");
}

pub fn a_teardown_that_cannot_finish_says_what_is_left() {
    let source = server();
    let space = Space::between("source-down", source.database(), server().database(), ITEMS).furnished();
    space.apply(&[river("shop", json!({"id": "shop"}))]);
    space.await_streaming("shop");
    let restored = secret("source", json!({"uri": space.source.url()}));

    space.kubectl("delete secret source");
    space.kubectl("delete river shop --wait=false");
    let sql = "SELECT pg_drop_replication_slot('tailrace_shop')";
    let held = space.await_reason("river/shop", "SecretNotFound", &[sql, "tailrace.dev/abandon"]);
    assert_eq!(held["status"]["phase"], "Deleting");
    source.crash();
    space.apply(&[restored]);
    space.await_reason("river/shop", "Unreachable", &[sql]);
    source.resume();
    space.await_gone("river/shop");
    assert_eq!(space.source.slots(), "");
}

pub fn a_namespace_that_is_going_names_the_slot() {
    let space = Space::streaming("going", json!({}));
    space.kubectl("delete namespace going --wait=false");
    let held = space.await_reason("river/shop", "ChildRefused", &["being terminated", "pg_drop_replication_slot"]);

    // Both things that the message offers must work as they are printed.
    let message = condition(&held, "Ready")["message"].as_str().unwrap().to_owned();
    let (sql, way_out) = message.split_once("run there: ").unwrap().1.split_once(" To delete").unwrap();
    assert_eq!(space.source.slots(), "tailrace_going_shop");
    space.source.sql(sql);
    assert_eq!(space.source.sql("SELECT count(*) FROM pg_publication") + &space.source.slots(), "0");
    space.kubectl(way_out.split_once("kubectl ").unwrap().1);
    space.await_gone("river/shop");
}

pub fn a_river_with_no_status_is_not_abandoned_unless_it_is_known_to_be_new() {
    let space = Space::empty("no-status", ITEMS).furnished();
    let away = json!({"postgres": {"url": "postgres://app@127.0.0.1:1/away"}});
    space.apply(&[river("new", json!({"source": away}))]);
    let new = space.await_reason("river/new", "Unreachable", &[]);

    // A restore from a backup keeps the annotations, and gives the River a new uid and no status.
    let mut restored = river("restored", json!({"source": away}));
    restored["metadata"]["annotations"] = new["metadata"]["annotations"].clone();
    space.apply(&[restored]);
    space.await_reason("river/restored", "Unreachable", &[]);

    space.kubectl("delete rivers --all --wait=false");
    space.await_gone("river/new");
    space.await_reason("river/restored", "Unreachable", &["pg_drop_replication_slot", "tailrace.dev/abandon"]);
    space.kubectl("annotate river restored tailrace.dev/abandon=true");
    space.await_gone("river/restored");
}
