//! Unusual sources and targets, in which the target could silently end up with wrong rows.

use serde_json::json;

use crate::rig::{ITEMS, OTHERS, River};

#[test]
fn a_key_that_is_only_deferrably_unique_is_refused() {
    let mut river =
        River::new("CREATE TABLE ranks (id int PRIMARY KEY DEFERRABLE); ALTER TABLE ranks REPLICA IDENTITY FULL");
    river.set("tables", json!([{"name": "public.ranks", "key": ["id"]}])).once_fails(&["public.ranks", "deferrable"]);
}

#[test]
fn a_primary_key_that_is_dropped_and_made_again_under_full_identity_loses_no_row() {
    let river = River::new(&format!("{ITEMS} ALTER TABLE items REPLICA IDENTITY FULL"));
    river.once();
    river.replicate(
        "ALTER TABLE items DROP CONSTRAINT items_pkey; INSERT INTO items VALUES (1, 'new');
         DELETE FROM items WHERE id = 1 AND name <> 'new'; ALTER TABLE items ADD PRIMARY KEY (id)",
        &["items"],
    );
}

#[test]
fn append_only_loads_what_was_captured_before_a_reload() {
    let mut river = River::new("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0)");
    river.set("target.loadingMode", "AppendOnly").once();
    river.set("target.paused", true).tune("HOUSEKEEPING_MS", 1);
    for changes in [
        "UPDATE t SET n = 1; INSERT INTO t VALUES (2, 2); DELETE FROM t WHERE id = 2",
        "ALTER TABLE t ALTER n TYPE bigint",
    ] {
        river.source.sql(changes);
        river.once();
    }
    river.set("target.paused", false).once();
    let history = river.target.sql("SELECT string_agg(__op, ' ' ORDER BY __transaction_order) FROM t");
    assert_eq!(history, "snapshot update insert delete truncate snapshot");
}

#[test]
fn a_reload_keeps_the_rows_of_an_ignored_truncate() {
    let mut river = River::new("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    river.set("target.truncates", "Ignore").once();
    river.source.sql("TRUNCATE t; INSERT INTO t VALUES (2); ALTER TABLE t ALTER id TYPE bigint");
    river.once();
    assert_eq!(river.target.sql("SELECT id FROM t ORDER BY id"), "1\n2");
}

#[test]
fn a_column_that_was_added_to_the_target_first_gets_the_default() {
    let river = River::new(ITEMS);
    river.once();
    river.target.sql("ALTER TABLE items ADD n int");
    river.replicate("ALTER TABLE items ADD n int DEFAULT 5", &["items"]);
}

#[test]
fn a_keyless_delete_spares_the_other_partitions_of_the_target() {
    let river =
        River::new("CREATE TABLE t (k int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1), (2)");
    river.target.sql(
        "CREATE TABLE t (k int) PARTITION BY LIST (k);
         CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1); CREATE TABLE t2 PARTITION OF t FOR VALUES IN (2)",
    );
    river.once();
    river.source.sql("DELETE FROM t WHERE k = 1");
    river.once();
    assert_eq!(river.target.sql("SELECT k FROM t"), "2");
}

#[test]
fn a_broken_trigger_or_a_deferred_constraint_fails_its_table_alone() {
    for (obstacle, named) in [
        ("ALTER TABLE items ADD CONSTRAINT one_name UNIQUE (name) DEFERRABLE INITIALLY DEFERRED", "one_name"),
        (
            "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN DELETE FROM nowhere; RETURN NEW; END';
             CREATE TRIGGER g AFTER INSERT ON items FOR EACH ROW EXECUTE FUNCTION f()",
            "nowhere",
        ),
    ] {
        let river = River::new(&format!("{ITEMS} {OTHERS}"));
        river.once();
        river.target.sql(obstacle);
        river.source.sql("INSERT INTO items VALUES (1000, 'item 1'); DELETE FROM others");
        river.once_fails(&[named]);
        river.assert_equal(&["others"]);
    }
}

#[test]
fn a_backlog_is_read_in_rounds_in_binary_and_in_text() {
    for extra in ["numeric(9,2) DEFAULT 'NaN'", "int[] DEFAULT '{1}'"] {
        let mut river =
            River::new(&format!("CREATE TABLE t (id int PRIMARY KEY, at timestamptz, doc jsonb, extra {extra})"));
        river.tune("BATCH_BYTES", 16 << 10).once();
        river.replicate(
            "DO $$ BEGIN FOR i IN 0..40 LOOP
                 INSERT INTO t SELECT i * 100 + g, now(), to_jsonb(g) FROM generate_series(1, 100) g;
                 UPDATE t SET id = -id, at = 'infinity' WHERE id = i * 100 + 1; DELETE FROM t WHERE id = i * 100 + 2;
                 COMMIT;
             END LOOP; END $$",
            &["t"],
        );
        assert_eq!(river.table("public.t")["inserts"], 4100);
    }
}
