//! What a River keeps does not grow without bound.

use std::fs;

use crate::{
    housekeeping::{await_round, kept_for, under},
    rig::{CHANGES, ITEMS, OTHERS, eventually, holds},
};

#[test]
fn a_dropped_table_is_forgotten_once_its_changes_have_expired() {
    let river = kept_for("1ms", &format!("{ITEMS} {OTHERS}"));
    let worker = river.stream();
    river.source.sql("DROP TABLE items");
    eventually(|| {
        await_round(&river);
        let state = fs::read(under(&river, "checkpoints").pop().unwrap()).map_err(|error| error.to_string())?;
        holds(!String::from_utf8_lossy(&state).contains("items"), "the last checkpoint has the table")?;
        holds(river.table("public.items").is_null(), "the status has the table")
    });
    assert_eq!(river.target.number("SELECT count(*) FROM items"), 5);
    river.source.sql("CREATE TABLE items (id int PRIMARY KEY, other int); INSERT INTO items VALUES (9, 9)");
    river.await_equal(&["items"]);
    worker.stop();
}

#[test]
fn a_table_that_stands_still_keeps_its_own_changes_and_no_others() {
    let mut river = kept_for("1ms", &format!("{ITEMS} {OTHERS}"));
    let worker = river.set("target.loadingMode", "AppendOnly").stream();
    river.target.sql("ALTER TABLE items ADD CONSTRAINT obstacle CHECK (name <> 'new')");
    for _ in 0..3 {
        river.source.sql(CHANGES);
        river.await_captured();
        let newest = under(&river, "manifests").pop().unwrap();
        eventually(|| {
            await_round(&river);
            holds(!newest.exists(), "the failed table pins a manifest")
        });
    }
    assert!(!under(&river, "unloaded").is_empty());
    worker.stop();

    river.target.sql("ALTER TABLE items DROP CONSTRAINT obstacle");
    let worker = river.start();
    let operations = "SELECT string_agg(left(__op, 1), '' ORDER BY __transaction_order) FROM items";
    river.target.await_answer(operations, "sssssiudiudiud");
    eventually(|| {
        await_round(&river);
        holds(under(&river, "unloaded").is_empty(), "what is loaded is still kept")
    });
    worker.stop();
}
