//! Deleting a River, in every order that Git or a user may choose.

use serde_json::json;

use super::namespace::{Namespace, condition, health, river, secret, server};
use crate::rig::ITEMS;

pub fn a_retained_river_carries_on_under_a_new_name() {
    let namespace = Namespace::streaming("rename", json!({"id": "the_shop", "deletionPolicy": "Retain"}));
    let untouched = "SELECT __loaded_at FROM items WHERE id = 3";
    let loaded_at = namespace.target.sql(untouched);

    namespace.apply(&[river("rival", json!({"id": "the-shop"}))]);
    assert_eq!(health(&namespace.await_reason("river/rival", "IdTaken", &["River shop"])), "Degraded");
    namespace.kubectl("delete river rival --timeout 30s");
    assert_eq!(namespace.source.slots(), "tailrace_the_shop");

    let longest_name = format!("{}.store", "a".repeat(247));
    namespace.apply(&[river(&longest_name, json!({"id": "the_shop"}))]);
    namespace.kubectl("delete river shop --timeout 90s");
    assert!(namespace.await_event("Retained").contains("tailrace_the_shop"));
    namespace.assert_replicates();
    namespace.await_streaming(&longest_name);
    assert_eq!(namespace.target.sql(untouched), loaded_at, "the table was copied again");

    namespace.kubectl("delete rivers --all --timeout 90s");
    assert_eq!(namespace.source.slots(), "");
}

pub fn the_last_load_outlives_the_target_and_a_foreground_delete() {
    let namespace = Namespace::streaming("target-first", json!({}));
    namespace.kubectl("delete target copy");
    namespace.await_reason("river/shop", "TargetNotFound", &[]);
    let written =
        namespace.source.sql("INSERT INTO items VALUES (6, 'last') RETURNING pg_current_wal_insert_lsn() - '0/0'");
    namespace.await_that("river/shop", |river| {
        river["status"]["position"]["capturedOffset"].as_i64() > written.parse().ok()
    });
    assert!(namespace.compare("items").is_err(), "it loaded into a Target that is gone");

    namespace.kubectl("delete river shop --cascade=foreground --timeout 90s");
    namespace.compare("items").unwrap();
    assert_eq!(namespace.source.slots(), "");
}

pub fn a_teardown_that_cannot_finish_says_what_is_left() {
    let source = server();
    let namespace =
        Namespace::between("source-down", source.database(), server().database(), ITEMS).with_target_and_secrets();
    namespace.apply(&[river("shop", json!({"id": "shop"}))]);
    namespace.await_streaming("shop");
    let restored = secret("source", json!({"uri": namespace.source.url()}));

    namespace.kubectl("delete secret source");
    namespace.kubectl("delete river shop --wait=false");
    let sql = "SELECT pg_drop_replication_slot('tailrace_shop')";
    let held = namespace.await_reason("river/shop", "SecretNotFound", &[sql, "tailrace.dev/abandon"]);
    assert_eq!(held["status"]["phase"], "Deleting");
    source.crash();
    namespace.apply(&[restored]);
    namespace.await_reason("river/shop", "Unreachable", &[sql]);
    source.resume();
    namespace.await_gone("river/shop");
    assert_eq!(namespace.source.slots(), "");
}

pub fn a_namespace_that_is_going_names_the_slot() {
    let namespace = Namespace::streaming("going", json!({}));
    namespace.kubectl("delete namespace going --wait=false");
    let held = namespace.await_reason("river/shop", "ChildRefused", &["being terminated", "pg_drop_replication_slot"]);

    // Both things that the message offers must work as they are printed.
    let message = condition(&held, "Ready")["message"].as_str().unwrap().to_owned();
    let (sql, way_out) = message.split_once("run this on the source: ").unwrap().1.split_once(" To delete").unwrap();
    assert_eq!(namespace.source.slots(), "tailrace_going_shop");
    // The source may notice only after a while that the worker's pod is gone, and refuses to drop the slot until then.
    namespace
        .source
        .await_answer("SELECT active FROM pg_replication_slots WHERE slot_name = 'tailrace_going_shop'", "f");
    namespace.source.sql(sql);
    assert_eq!(namespace.source.sql("SELECT count(*) FROM pg_publication") + &namespace.source.slots(), "0");
    namespace.kubectl(way_out.split_once("kubectl ").unwrap().1);
    namespace.await_gone("river/shop");
}

pub fn a_river_with_no_status_is_not_abandoned_unless_it_is_known_to_be_new() {
    let namespace = Namespace::empty("no-status", ITEMS).with_target_and_secrets();
    let away = json!({"postgres": {"url": "postgres://app@127.0.0.1:1/away"}});
    namespace.apply(&[river("new", json!({"source": away}))]);
    let new = namespace.await_reason("river/new", "Unreachable", &[]);

    // A restore from a backup keeps the annotations, and gives the River a new uid and no status.
    let mut restored = river("restored", json!({"source": away}));
    restored["metadata"]["annotations"] = new["metadata"]["annotations"].clone();
    namespace.apply(&[restored]);
    namespace.await_reason("river/restored", "Unreachable", &[]);

    namespace.kubectl("delete rivers --all --wait=false");
    namespace.await_gone("river/new");
    namespace.await_reason("river/restored", "Unreachable", &["pg_drop_replication_slot", "tailrace.dev/abandon"]);
    namespace.kubectl("annotate river restored tailrace.dev/abandon=true");
    namespace.await_gone("river/restored");
}
