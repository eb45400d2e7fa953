//! DDL at the source, under each policy.

use crate::rig::{CHANGES, ITEMS, OTHERS, River, assert_says, each};

const SETUP: &str = "
    CREATE TYPE mood AS ENUM ('sad', 'glad');
    CREATE TABLE things (id int PRIMARY KEY, n int, label varchar(5), feeling mood);
    INSERT INTO things SELECT g, g, 'x', 'sad' FROM generate_series(1, 4) g;";

/// The source suite checks that these apply in place.
const ADD_AND_DROP: &[&str] = &["ALTER TABLE things ADD extra text", "ALTER TABLE things DROP n"];

/// Changes that need no resync, so that the target's existing rows stay in place.
const IN_PLACE: &[&str] = &[
    "ALTER TABLE things ADD extra int[] NOT NULL DEFAULT '{1,2}'",
    "ALTER TABLE things RENAME n TO m",
    "ALTER TABLE things RENAME id TO key; ALTER TABLE things RENAME n TO id; ALTER TABLE things RENAME key TO n",
    "ALTER TABLE things ALTER label TYPE varchar(50)",
    "ALTER TYPE mood ADD VALUE 'calm'",
    "VACUUM FULL things",
    "CREATE INDEX ON things (n); ALTER TABLE things ALTER n SET DEFAULT 1",
];

const REWRITING: &[&str] = &[
    "ALTER TABLE things ADD extra float8 DEFAULT random()",
    "ALTER TABLE things ADD extra int DEFAULT 1; ALTER TABLE things ALTER extra SET DEFAULT 2; VACUUM FULL things",
    "ALTER TABLE things DROP n; ALTER TABLE things ADD n int",
    "ALTER TABLE things ALTER id TYPE bigint",
    "ALTER TABLE things ALTER n TYPE int USING n * 2",
    "ALTER TABLE things ALTER n TYPE text USING 'n' || n",
    "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
    "ALTER TABLE things DROP CONSTRAINT things_pkey, ADD PRIMARY KEY (n)",
    "ALTER TABLE things REPLICA IDENTITY FULL",
    "BEGIN; ALTER TABLE things RENAME TO old; CREATE TABLE things (LIKE old INCLUDING ALL);
     INSERT INTO things SELECT * FROM old LIMIT 3; COMMIT",
];

/// Row changes before and after the DDL, so that one load holds both shapes.
fn amid_rows(ddl: &str) -> String {
    format!("UPDATE things SET label = 'early' WHERE id = 1; {ddl}; UPDATE things SET label = 'late' WHERE id = 2;")
}

#[test]
fn simple_changes_apply_in_place() {
    each(IN_PLACE, |ddl| {
        let river = River::new(SETUP);
        river.once();
        river.replicate(&amid_rows(ddl), &["things"]);
        let streamed = river.target.number("SELECT count(*) FROM things WHERE __transaction_id IS NOT NULL");
        assert_eq!(streamed, 2, "the table was reloaded");
    });
}

#[test]
fn a_change_that_the_stream_cannot_express_reloads_its_table_alone() {
    each(REWRITING, |ddl| {
        let river = River::new(&format!("{SETUP} {ITEMS}"));
        river.once();
        river.replicate(&format!("{CHANGES} {}", amid_rows(ddl)), &["things", "items"]);
        assert_eq!(river.target.number("SELECT count(__transaction_id) FROM items"), 2);
    });
}

#[test]
fn a_running_worker_notices_a_change_that_no_row_follows() {
    each(ADD_AND_DROP.iter().chain(&IN_PLACE[..2]).chain(&REWRITING[..7]), |ddl| {
        let river = River::new(SETUP);
        let worker = river.stream();
        river.source.sql(ddl);
        river.await_equal(&["things"]);
        worker.stop();
    });
}

#[test]
fn stop_holds_the_changed_table_until_the_policy_is_lifted() {
    each(["ALTER TABLE things ADD extra int DEFAULT 7", "ALTER TABLE things DROP n", REWRITING[5]], |ddl| {
        let mut river = River::new(&format!("{SETUP} {ITEMS}"));
        river.set("schemaChanges", "Stop").once();
        let columns = river.target.columns("things");
        river.source.sql(&format!("{} {CHANGES}", amid_rows(ddl)));
        river.once_fails(&["things", "schemaChanges"]);
        river.assert_equal(&["items"]);
        assert_eq!(river.target.columns("things"), columns);
        assert_eq!(river.target.number("SELECT count(*) FROM things WHERE label = 'late'"), 0);

        river.set("schemaChanges", "Apply").replicate("", &["things"]);
    });
}

#[test]
fn ignore_new_columns_applies_everything_else() {
    let mut river = River::new(SETUP);
    river.set("schemaChanges", "IgnoreNewColumns").once();
    for ddl in ["ALTER TABLE things ADD extra int DEFAULT 7, DROP feeling", REWRITING[4]] {
        river.source.sql(&amid_rows(ddl));
        river.once();
        assert_eq!(river.target.columns("things").unwrap(), "id, label, n");
        let rows = "SELECT id, n, label FROM things ORDER BY id";
        assert_eq!(river.target.sql(rows), river.source.sql(rows));
    }
    river.cli(&["verify"]).expect(0, &[]);
}

#[test]
fn a_dropped_table_stays_in_the_target_and_is_reported() {
    let river = River::new(&format!("{ITEMS} {OTHERS}"));
    river.once();
    river.replicate(&format!("DROP TABLE others; {CHANGES}"), &["items"]);
    assert_says(&river.await_state("public.others", "Skipped"), &["dropped"]);
    assert_eq!(river.target.number("SELECT count(*) FROM others"), 1);
    river.replicate(&format!("{OTHERS} INSERT INTO others DEFAULT VALUES"), &["others"]);
}

#[test]
fn two_tables_that_swap_names_swap_rows() {
    let river = River::new(&format!("{ITEMS} CREATE TABLE spare (LIKE items INCLUDING ALL)"));
    river.once();
    let swap = "BEGIN; ALTER TABLE items RENAME TO passing; ALTER TABLE spare RENAME TO items;
                ALTER TABLE passing RENAME TO spare; COMMIT; INSERT INTO items VALUES (9, 'after')";
    river.replicate(swap, &["items", "spare"]);
}
