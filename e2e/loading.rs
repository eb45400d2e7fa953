//! Loading modes, and what users have built on the target's tables.

use serde_json::json;

use crate::{
    keys::MERGE_METHODS,
    rig::{CHANGES, ITEMS, LARGE, OTHERS, Postgres, River, assert_says, each, same},
};

const RELOAD: &str = "ALTER TABLE items ALTER name TYPE text USING upper(name);";

#[test]
fn soft_deletes_keep_the_row_through_a_reload_under_every_merge_method() {
    each(MERGE_METHODS, |method| {
        let mut river = River::new(ITEMS);
        river.set("target.deletes", "Soft").set("target.mergeMethod", method).once();
        for (changes, deleted) in [
            ("DELETE FROM items WHERE id < 3; UPDATE items SET id = 30 WHERE id = 3", "1|item 1\n2|item 2\n3|item 3"),
            ("INSERT INTO items VALUES (2, 'back')", "1|item 1\n3|item 3"),
            (RELOAD, "1|item 1\n3|item 3"),
        ] {
            river.source.sql(changes);
            river.once();
            same(&river.source, "items", &river.target, "items", "items WHERE NOT __deleted").unwrap();
            assert_eq!(river.target.sql("SELECT id, name FROM items WHERE __deleted ORDER BY id"), deleted);
        }
        river.cli(&["verify"]).expect(0, &[]);
    });
}

#[test]
fn append_only_keeps_every_change_in_order_and_its_history_through_a_reload() {
    let mut river = River::new("CREATE TABLE items (id int PRIMARY KEY, name text); INSERT INTO items VALUES (1, 'a')");
    river.set("target.loadingMode", "AppendOnly").once();
    river.source.sql(
        "INSERT INTO items VALUES (2, 'b'); UPDATE items SET name = 'c' WHERE id = 2; UPDATE items SET id = 3 WHERE id = 2;
         DELETE FROM items WHERE id = 1; TRUNCATE items; INSERT INTO items VALUES (4, 'd')",
    );
    river.once();
    river.source.sql(RELOAD);
    river.once();
    let history = "SELECT string_agg(concat_ws(' ', __op, id), ', ' ORDER BY __transaction_order) FROM items";
    assert_eq!(
        river.target.sql(history),
        "snapshot 1, insert 2, update 2, delete 2, update 3, delete 1, truncate, insert 4, truncate, snapshot 4"
    );
    assert_eq!(river.target.sql("SELECT id FROM items WHERE __deleted AND __op = 'delete' ORDER BY id"), "1\n2");
}

#[test]
fn append_only_fills_in_unchanged_large_values() {
    let mut river =
        River::new(&format!("{LARGE} {ITEMS} ALTER TABLE items ADD n int; UPDATE items SET name = large(id)"));
    river.set("target.loadingMode", "AppendOnly").once();
    river.source.sql("UPDATE items SET n = 1 WHERE id = 1; UPDATE items SET id = 10 WHERE id = 1; UPDATE items SET n = 2 WHERE id = 10");
    river.once();
    let updates = river.target.sql("SELECT count(*), md5(name) FROM items WHERE __op = 'update' GROUP BY 2");
    assert_eq!(updates, river.source.sql("SELECT 3, md5(large(1))"));
}

#[test]
fn metadata_columns_describe_the_source_transaction() {
    let river = River::new(ITEMS);
    river.once();
    let (lsn, clock) = ("SELECT pg_current_wal_insert_lsn() - '0/0'", "SELECT floor(extract(epoch FROM now()) * 1000)");
    let before = [lsn, clock].map(|query| river.source.number(query));
    let transaction = river.source.number("UPDATE items SET name = 'x' WHERE id = 1 RETURNING txid_current()");
    let after = [lsn, clock].map(|query| river.source.number(query));
    river.once();
    let column = |name: &str| river.target.number(&format!("SELECT {name} FROM items WHERE id = 1"));
    assert_eq!(column("__transaction_id"), transaction);
    assert!((before[0]..=after[0]).contains(&column("__lsn")));
    assert!((before[1]..=after[1]).contains(&column("__ts_ms")));
    assert_eq!(river.target.sql("SELECT count(__transaction_id), count(__loaded_at) FROM items"), "1|5");
}

#[test]
fn the_first_streamed_change_has_its_full_transaction_id() {
    // The log carries only 32 bits of an id, and one this high is negative unless it is completed from the catalog.
    let server = Postgres::with(&[("autovacuum", "off")]);
    server.skip_to_transaction(3_000_000_000);
    let river = River::on(&server, ITEMS);
    river.once();
    let transaction = river.source.number("UPDATE items SET name = 'x' WHERE id = 1 RETURNING txid_current()");
    river.once();
    assert_eq!(river.target.number("SELECT __transaction_id FROM items WHERE id = 1"), transaction);
}

#[test]
fn the_rows_of_a_snapshot_share_its_metadata_and_leave_no_defaults() {
    let river = River::new(ITEMS);
    let (lsn, clock) = ("SELECT pg_current_wal_insert_lsn() - '0/0'", "SELECT floor(extract(epoch FROM now()) * 1000)");
    let before = [lsn, clock].map(|query| river.source.number(query));
    river.once();
    let after = [lsn, clock].map(|query| river.source.number(query));
    // A rewrite must keep what the rows did not store.
    river.target.sql("VACUUM FULL items");
    let column = |name: &str| river.target.number(&format!("SELECT DISTINCT {name} FROM items"));
    assert!((before[0]..=after[0]).contains(&column("__lsn")));
    assert!((before[1]..=after[1]).contains(&column("__ts_ms")));
    assert!((column("__ts_ms")..=after[1]).contains(&column("floor(extract(epoch FROM __loaded_at) * 1000)")));
    assert!(column("__transaction_order") > 0);
    assert_eq!(river.target.sql("SELECT count(*) FROM pg_attrdef"), "0");
    assert_eq!(river.target.sql("SELECT reloptions FROM pg_class WHERE relname = 'items'"), "{fillfactor=90}");
}

#[test]
fn overwrite_reads_the_whole_table_each_time_and_needs_no_identity() {
    let mut river = River::new(&format!("{ITEMS} ALTER TABLE items DROP CONSTRAINT items_pkey"));
    river.set("target.loadingMode", "Overwrite").replicate("", &["items"]);
    river.replicate(CHANGES, &["items"]);
    assert_eq!(river.source.number("SELECT count(*) FROM pg_publication_tables"), 0);
}

#[test]
fn a_table_may_ignore_truncates() {
    let mut river = River::new(&format!("{ITEMS} {OTHERS}"));
    river.set("tables", json!([{"name": "public.*"}, {"name": "public.items", "truncates": "Ignore"}])).once();
    river.replicate("TRUNCATE items, others; INSERT INTO items VALUES (5, 'again'), (6, 'new')", &["others"]);
    assert_eq!(river.target.sql("SELECT count(*), min(name) FROM items"), "6|again");
}

#[test]
fn an_existing_table_is_refused_adopted_or_replaced() {
    each(
        [("Fail", "1|stale\n99|theirs"), ("Adopt", "1|item 1\n99|theirs"), ("Replace", "1|item 1")],
        |(policy, rows)| {
            let mut river = River::new(&format!("{ITEMS} {OTHERS}"));
            river.target.sql("CREATE TABLE items (id int PRIMARY KEY, name text); INSERT INTO items VALUES (1, 'stale'), (99, 'theirs')");
            river.set("target.onExistingTable", policy);
            match policy {
                "Fail" => drop(river.once_fails(&["public.items", "onExistingTable"])),
                _ => river.once(),
            }
            assert_eq!(river.target.sql("SELECT id, name FROM items WHERE id IN (1, 99) ORDER BY id"), rows);
            river.assert_equal(&["others"]);
        },
    );
}

#[test]
fn views_grants_and_indexes_survive_every_way_to_replace_rows() {
    let ways = [
        ("loadingMode", "UpsertMerge", RELOAD),
        ("loadingMode", "Overwrite", CHANGES),
        ("mergeMethod", "SwitchMerge", CHANGES),
    ];
    each(ways, |(field, value, changes)| {
        let mut river = River::new(ITEMS);
        river.set(&format!("target.{field}"), value).once();
        river.target.sql(
            "CREATE VIEW names AS SELECT id, name FROM items; CREATE INDEX by_name ON items (name);
             GRANT SELECT ON items TO pg_monitor",
        );
        river.replicate(changes, &["items"]);
        same(&river.source, "items", &river.target, "names", "names").unwrap();
        let kept = "SELECT has_table_privilege('pg_monitor', 'items', 'SELECT'), tablename FROM pg_indexes WHERE indexname = 'by_name'";
        assert_eq!(river.target.sql(kept), "t|items");
    });
}

#[test]
fn an_object_that_blocks_a_change_of_column_is_named() {
    let river = River::new(&format!("{ITEMS} {OTHERS}"));
    river.once();
    river.target.sql("CREATE POLICY report ON items USING (name <> '')");
    river.source.sql("ALTER TABLE items DROP name; INSERT INTO items VALUES (6); INSERT INTO others DEFAULT VALUES");
    river.once_fails(&["public.items", "report"]);
    river.assert_equal(&["others"]);
    river.target.sql("DROP POLICY report ON items");
    river.replicate("", &["items"]);
}

#[test]
fn a_failed_load_changes_nothing_and_its_table_catches_up_when_fixed() {
    let river = River::new(&format!("{ITEMS} {OTHERS}"));
    let worker = river.stream();
    river.target.sql("ALTER TABLE items ADD CONSTRAINT polite CHECK (name <> 'private')");
    let before = river.target.sql("TABLE items");
    river.source.sql(&format!("BEGIN; {CHANGES} INSERT INTO items VALUES (50, 'private'); COMMIT"));
    let message = river.await_state("public.items", "Failed");
    assert_says(&message, &["polite"]);
    assert!(!message.contains("private"), "a row's values are in {message}");
    river.source.sql("INSERT INTO items VALUES (60, 'later'); INSERT INTO others DEFAULT VALUES");
    river.await_equal(&["others"]);
    assert_eq!(river.target.sql("TABLE items"), before);

    river.target.sql("ALTER TABLE items DROP CONSTRAINT polite");
    river.await_equal(&["items"]);
    river.await_state("public.items", "Streaming");
    worker.stop();
}

#[test]
fn values_swap_under_a_users_unique_index_with_every_merge_method() {
    each(MERGE_METHODS, |method| {
        let mut river = River::new(ITEMS);
        river.set("target.mergeMethod", method).once();
        river.target.sql("CREATE UNIQUE INDEX ON items (name)");
        river.replicate("UPDATE items SET name = 'item ' || 6 - id", &["items"]);
    });
}

#[test]
fn an_update_never_fires_a_users_cascade() {
    let river = River::new(ITEMS);
    river.once();
    river.target.sql(
        "CREATE UNIQUE INDEX ON items (name); CREATE TABLE notes (item int REFERENCES items ON DELETE CASCADE);
         INSERT INTO notes VALUES (1), (5)",
    );
    river.source.sql("UPDATE items SET name = 'item ' || 6 - id");
    river.once_fails(&["public.items"]);
    assert_eq!(river.target.number("SELECT count(*) FROM notes"), 2);
}

#[test]
fn a_target_table_that_someone_dropped_is_loaded_again() {
    let river = River::new(ITEMS);
    river.once();
    river.target.sql("DROP TABLE items");
    river.source.sql(CHANGES);
    let worker = river.start();
    river.await_equal(&["items"]);
    worker.stop();
}
