//! What identifies a row, and large values that an update leaves unchanged.

use serde_json::json;

use crate::rig::{LARGE, OTHERS, River, assert_says, each};

pub const MERGE_METHODS: [&str; 4] = ["Merge", "DeleteInsert", "InsertOnConflict", "SwitchMerge"];

#[test]
fn large_values_follow_their_rows_through_key_changes_under_every_merge_method() {
    each(MERGE_METHODS, |method| {
        let mut river = River::new(&format!(
            "{LARGE} CREATE TABLE docs (shelf text, place int, body text, notes text, n int, PRIMARY KEY (place, shelf));
             INSERT INTO docs SELECT 'a', g, large(g), large(-g), 0 FROM generate_series(1, 8) g"
        ));
        river.set("target.mergeMethod", method).once();
        let changes = "
            UPDATE docs SET n = 1 WHERE place = 1;
            UPDATE docs SET place = 0 WHERE place = 2; UPDATE docs SET place = 2 WHERE place = 3;
            UPDATE docs SET place = 3 WHERE place = 0;
            UPDATE docs SET shelf = 'b' WHERE place = 4; INSERT INTO docs VALUES ('a', 4, large(40), NULL, 0);
            UPDATE docs SET n = 2 WHERE place = 4;
            UPDATE docs SET body = large(50) WHERE place = 5; UPDATE docs SET place = 55 WHERE place = 5;
            DELETE FROM docs WHERE place = 6; UPDATE docs SET place = 6 WHERE place = 7;
            UPDATE docs SET notes = NULL WHERE place = 8;";
        river.replicate(changes, &["docs"]);
        river.replicate("UPDATE docs SET place = place + 100; UPDATE docs SET n = n + 1", &["docs"]);
    });
}

#[test]
fn a_large_value_whose_row_is_missing_in_the_target_is_read_again() {
    let river = River::new(&format!(
        "{LARGE} CREATE TABLE docs (id int PRIMARY KEY, body text, n int); INSERT INTO docs VALUES (1, large(1), 0)"
    ));
    let worker = river.stream();
    river.target.sql("DELETE FROM docs");
    river.source.sql("UPDATE docs SET n = 1");
    river.await_equal(&["docs"]);
    worker.stop();
}

#[test]
fn a_key_that_is_itself_stored_outside_its_row() {
    let river = River::new(&format!(
        "{LARGE} CREATE TABLE docs (id text PRIMARY KEY, n int); ALTER TABLE docs ALTER id SET STORAGE EXTERNAL;
         INSERT INTO docs SELECT left(large(g), 2500), g FROM generate_series(1, 3) g"
    ));
    river.once();
    river.replicate("UPDATE docs SET n = 10 WHERE n = 1; DELETE FROM docs WHERE n = 2", &["docs"]);
}

#[test]
fn keys_that_are_equal_but_read_differently_are_one_row() {
    let river =
        River::new("CREATE TABLE prices (id numeric PRIMARY KEY, n int); INSERT INTO prices VALUES (1.0, 1), (2, 2)");
    river.once();
    let changes =
        "UPDATE prices SET id = 1.00 WHERE n = 1; DELETE FROM prices WHERE n = 2; INSERT INTO prices VALUES (2.0, 3)";
    river.replicate(changes, &["prices"]);
}

#[test]
fn duplicate_rows_of_a_keyless_table_are_counted() {
    let river = River::new(&format!(
        "{LARGE} CREATE TABLE marks (a int, b text); ALTER TABLE marks REPLICA IDENTITY FULL;
         INSERT INTO marks SELECT g % 2, CASE WHEN g % 3 = 0 THEN large(1) END FROM generate_series(1, 24) g"
    ));
    river.once();
    let changes = "DELETE FROM marks WHERE ctid IN (SELECT ctid FROM marks WHERE b IS NULL LIMIT 5);
                   UPDATE marks SET a = 1 - a WHERE ctid IN (SELECT ctid FROM marks WHERE b IS NOT NULL LIMIT 3);
                   INSERT INTO marks VALUES (NULL, NULL), (NULL, NULL);";
    river.replicate(changes, &["marks"]);
    river.replicate(changes, &["marks"]);
}

#[test]
fn a_table_with_no_identity_fails_alone_and_joins_once_fixed() {
    let river = River::new(&format!("{OTHERS} CREATE TABLE events (n int); INSERT INTO events VALUES (1), (2)"));
    river.cli(&["check"]).expect(1, &["REPLICA IDENTITY FULL"]);
    let worker = river.start();
    assert_says(&river.await_state("public.events", "Failed"), &["ALTER TABLE", "REPLICA IDENTITY FULL"]);
    river.source.sql("UPDATE events SET n = 3 WHERE n = 1; INSERT INTO others DEFAULT VALUES");
    river.await_equal(&["others"]);

    river.source.sql("ALTER TABLE events REPLICA IDENTITY FULL; DELETE FROM events WHERE n = 2");
    river.await_equal(&["events"]);
    river.await_state("public.events", "Streaming");
    worker.stop();
}

#[test]
fn a_table_that_loses_its_key_is_unpublished_so_that_the_application_can_write() {
    let river = River::new(OTHERS);
    let worker = river.stream();
    river.source.sql("ALTER TABLE others DROP CONSTRAINT others_pkey");
    river.await_state("public.others", "Failed");
    river.source.await_answer("UPDATE others SET id = 7 RETURNING id", "7");
    river.source.sql("ALTER TABLE others ADD PRIMARY KEY (id)");
    river.await_equal(&["others"]);
    worker.stop();
}

#[test]
fn a_chosen_key_must_be_covered_by_the_identity() {
    let mut river =
        River::new("CREATE TABLE people (id int PRIMARY KEY, email text); INSERT INTO people VALUES (1, 'a')");
    river.set("tables", json!([{"name": "public.people", "key": ["email"]}]));
    river.once_fails(&["email", "REPLICA IDENTITY"]);
    river.replicate("ALTER TABLE people REPLICA IDENTITY FULL, ADD UNIQUE (email)", &["people"]);
    river.replicate("UPDATE people SET email = 'b'; INSERT INTO people VALUES (2, 'a')", &["people"]);
}

#[test]
fn a_generated_column_under_full_identity_never_breaks_the_applications_updates() {
    each(["STORED", "VIRTUAL"], |kind| {
        let river = River::new(&format!(
            "CREATE TABLE tiles (w int, area int GENERATED ALWAYS AS (w * w) {kind});
             ALTER TABLE tiles REPLICA IDENTITY FULL; INSERT INTO tiles VALUES (2)"
        ));
        let code = river.cli(&["run", "--once"]).status.code();
        river.source.sql("UPDATE tiles SET w = 3");
        match kind {
            "STORED" => river.replicate("", &["tiles"]),
            _ => assert_eq!((code, &river.table("public.tiles")["state"]), (Some(1), &json!("Failed"))),
        }
    });
}
