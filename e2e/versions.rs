//! `Scd2` together with the other settings and commands. `conformance::targets::versions` tests it on every target.

use serde_json::json;

use crate::rig::{LARGE, River};

const ITEMS: &str = "CREATE TABLE items (id int PRIMARY KEY, name text); INSERT INTO items VALUES (1, 'a'), (2, 'b');";

fn with_history(setup: &str) -> River {
    let mut river = River::new(setup);
    river.set("target.loadingMode", "Scd2").once();
    river
}

/// Each key's versions in order. The current one ends in `*`.
fn history(river: &River, table: &str) -> String {
    river.target.sql(&format!(
        "SELECT string_agg(id || coalesce(name, '') || CASE WHEN __is_current THEN '*' ELSE '' END, ' ' ORDER BY id, __valid_from)
         FROM {table}"
    ))
}

fn change(river: &River, changes: &str) -> String {
    river.source.sql(changes);
    river.once();
    history(river, "items")
}

#[test]
fn a_version_begins_with_its_commit_and_a_delete_adds_none() {
    let river = with_history(ITEMS);
    let times = river.source.sql(
        "SELECT clock_timestamp(); UPDATE items SET name = 'c' WHERE id = 1; SELECT clock_timestamp(); DELETE FROM items WHERE id = 2",
    );
    assert_eq!(change(&river, ""), "1a 1c* 2b");
    let (before, after) = times.split_once('\n').unwrap();
    let boundary = format!(
        "SELECT count(*) FROM items old JOIN items new USING (id)
         WHERE old.__valid_to = new.__valid_from AND new.__valid_from BETWEEN '{before}' AND '{after}'
           AND old.__loaded_at = new.__loaded_at"
    );
    assert_eq!(river.target.number(&boundary), 1);
    assert_eq!(river.target.columns("items").unwrap(), river.source.columns("items").unwrap());
}

#[test]
fn versions_do_not_overlap_when_the_sources_clock_is_set_back() {
    let river = with_history(ITEMS);
    assert_eq!(change(&river, "DELETE FROM items WHERE id = 2"), "1a* 2b");
    river.target.sql("UPDATE items SET __valid_from = __valid_from + '1 day', __valid_to = __valid_to + '1 day'");
    let times = "SELECT string_agg(__valid_from::text, ' ' ORDER BY id) FROM items WHERE __is_current";
    let latest =
        river.target.sql("SELECT string_agg(coalesce(__valid_to, __valid_from)::text, ' ' ORDER BY id) FROM items");

    assert_eq!(change(&river, "UPDATE items SET name = 'c'; INSERT INTO items VALUES (2, 'd')"), "1c* 2b 2d*");
    assert_eq!(river.target.sql(times), latest);
    assert_eq!(change(&river, "ALTER TABLE items ALTER name TYPE text USING upper(name)"), "1C* 2b 2D*");
    let second = "SELECT max(__valid_from) = max(__valid_to) FROM items WHERE id = 2";
    assert_eq!(river.target.sql(second), "t");
}

#[test]
fn verify_compares_the_current_versions_and_a_repair_keeps_the_history() {
    let river = with_history(ITEMS);
    change(&river, "UPDATE items SET name = 'c' WHERE id = 1");
    river.cli(&["verify"]).expect(0, &["2 rows"]);
    river.target.sql(
        "UPDATE items SET name = 'wrong' WHERE id = 1 AND __is_current; DELETE FROM items WHERE id = 2;
         INSERT INTO items (id, name, __transaction_order, __valid_from, __is_current) VALUES (3, 'stray', 1, '2020-01-01', true)",
    );
    river.cli(&["verify"]).expect(1, &["DIFFERS", "(1), (2), (3)"]);
    river.cli(&["verify", "--repair"]).expect(0, &["repaired"]);
    assert_eq!(history(&river, "items"), "1a 1wrong 1c* 2b* 3stray");
}

#[test]
fn an_edit_that_would_discard_the_history_stops_the_table() {
    let mut river = River::new(ITEMS);
    river.once();
    river.set("target.loadingMode", "Scd2").once();
    assert_eq!(change(&river, "UPDATE items SET name = 'c' WHERE id = 1"), "1a 1c* 2b*");

    river.set("target.loadingMode", "UpsertMerge");
    river.source.sql("UPDATE items SET name = 'd' WHERE id = 1");
    river.once_fails(&["Scd2 history", "--discard-history"]);
    river.set("target.loadingMode", "Scd2");
    assert_eq!(change(&river, "UPDATE items SET name = 'e' WHERE id = 1"), "1a 1c 1d 1e* 2b*");

    river.set("target.loadingMode", "UpsertMerge");
    river.act("reset", json!({"tables": ["public.items"], "restartHistoricalLoad": {"discardHistory": true}}));
    river.replicate("", &["items"]);
    river.replicate("UPDATE items SET name = 'f'", &["items"]);
}

#[test]
fn a_table_that_cannot_have_versions_says_why_and_stops_no_other() {
    let mut river = River::new(&format!(
        "{ITEMS} CREATE TABLE bag (n int); ALTER TABLE bag REPLICA IDENTITY FULL;
         CREATE TABLE chained (id int PRIMARY KEY, __valid_from date, __ts_us bigint);"
    ));
    river.set("target.loadingMode", "Scd2");
    river.once_fails(&["public.bag has no key", "public.chained has a column __valid_from"]);
    assert_eq!(history(&river, "items"), "1a* 2b*");

    let others =
        json!([{"name": "public.*", "loadingMode": "UpsertMerge"}, {"name": "public.items", "loadingMode": "Scd2"}]);
    river.set("tables", others).once();
    river.replicate("INSERT INTO chained VALUES (1, '2020-01-01', 7)", &["bag"]);
    let chained = "SELECT __valid_from, __ts_us, __ts_ms > 1e12 FROM chained";
    assert_eq!(river.target.sql(chained), "2020-01-01|7|t");
}

#[test]
fn a_column_that_comes_or_goes_adds_no_version() {
    // Each change gets a River of its own, because a drop that is soon followed by an add may cause a resync.
    for (alteration, values) in [("DROP old", "kept\n<null>"), ("ADD new text DEFAULT 'added'", "added\nadded")] {
        let river = with_history(
            "CREATE TABLE items (id int PRIMARY KEY, name text, old text); INSERT INTO items VALUES (1, 'a', 'kept')",
        );
        assert_eq!(change(&river, &format!("ALTER TABLE items {alteration}; UPDATE items SET name = name")), "1a*");
        assert_eq!(change(&river, "ALTER TABLE items ALTER name TYPE text USING lower(name)"), "1a*");
        assert_eq!(change(&river, "UPDATE items SET name = 'b'"), "1a 1b*");
        let column = alteration.split(' ').nth(1).unwrap();
        assert_eq!(river.target.sql(&format!("SELECT {column} FROM items ORDER BY __valid_from")), values);
    }
}

#[test]
fn a_partition_that_comes_or_goes_changes_only_its_own_versions() {
    let mut river = with_history(
        "CREATE TABLE items (id int PRIMARY KEY, name text) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (10);
         CREATE TABLE high PARTITION OF items FOR VALUES FROM (10) TO (20);
         INSERT INTO items VALUES (1, 'a'), (11, 'b');",
    );
    // The version ends when the partition is found missing, however much later that is loaded.
    river.source.sql("ALTER TABLE items DETACH PARTITION high");
    river.set("target.paused", true).once();
    let before_load = river.source.sql("SELECT clock_timestamp()");
    river.set("target.paused", false);
    assert_eq!(change(&river, ""), "1a* 11b");
    assert_eq!(river.target.sql(&format!("SELECT max(__valid_to) < '{before_load}' FROM items")), "t");
    let attach = "UPDATE high SET name = 'c'; ALTER TABLE items ATTACH PARTITION high FOR VALUES FROM (10) TO (20)";
    assert_eq!(change(&river, attach), "1a* 11b 11c*");
    assert_eq!(change(&river, "UPDATE items SET id = 12 WHERE id = 1"), "1a 11b 11c* 12a*");
}

#[test]
fn shaped_merged_and_polled_tables_keep_versions() {
    let table = |name: &str| ITEMS.replace("items", name);
    let mut river = River::new(&format!(
        "{LARGE} {} {} {} {} ALTER TABLE shaped ADD secret text, ADD body text; UPDATE shaped SET body = large(id);",
        table("east"),
        table("west"),
        table("polled"),
        table("shaped")
    ));
    let columns = json!([{"name": "secret", "exclude": true}, {"name": "size", "expression": "length(body) / id", "type": "integer"}]);
    let tables = json!([
        {"name": "public.*st", "mergeInto": "regions"},
        {"name": "public.polled", "extract": {"mode": "FullLoad"}},
        {"name": "public.shaped", "where": "id < 5", "columns": columns},
    ]);
    river.set("target.loadingMode", "Scd2").set("tables", tables).once();
    river.source.sql(
        "TRUNCATE east; UPDATE west SET name = 'c' WHERE id = 1;
         UPDATE polled SET name = 'c' WHERE id = 1; INSERT INTO polled VALUES (3, 'd');
         UPDATE shaped SET secret = 'x'; UPDATE shaped SET id = 9 WHERE id = 1; UPDATE shaped SET name = 'c' WHERE id = 2;",
    );
    river.once();
    assert_eq!(history(&river, "regions WHERE __source = 'public.east'"), "1a 2b");
    assert_eq!(history(&river, "regions WHERE __source = 'public.west'"), "1a 1c* 2b*");
    assert_eq!(history(&river, "polled"), "1a 1c* 2b* 3d*");
    assert_eq!(history(&river, "shaped"), "1a 2b 2c*");
    assert_eq!(river.target.number("SELECT size FROM shaped WHERE __is_current"), 4800);
    river.cli(&["verify"]).expect(0, &[]);
}

#[test]
fn adopted_rows_become_versions_that_began_in_1970() {
    let mut river = River::new(ITEMS);
    river
        .target
        .sql("CREATE TABLE items (id int, name text); INSERT INTO items VALUES (1, 'a'), (2, 'older'), (3, 'own')");
    river.set("target.loadingMode", "Scd2").set("target.onExistingTable", "Adopt").once();
    assert_eq!(history(&river, "items"), "1a* 2older 2b* 3own*");
    assert_eq!(history(&river, "items WHERE __valid_from = 'epoch'"), "1a* 2older 3own*");
    assert_eq!(change(&river, "ALTER TABLE items ALTER id TYPE int USING id * id"), "1a* 2older 2b 3own* 4b*");
}

#[test]
fn reloading_a_part_adds_versions_only_for_the_matching_rows_that_differ() {
    let river = with_history(&format!("{ITEMS} INSERT INTO items VALUES (3, 'c'), (4, 'd');"));
    river.target.sql("UPDATE items SET name = 'x' WHERE id IN (1, 2); UPDATE items SET id = 5 WHERE id = 4");
    river.cli(&["history", "restart", "public.items", "--where", "id > 1"]).expect(0, &[]);
    assert_eq!(history(&river, "items"), "1x* 2x 2b* 3c* 4d* 5d");
}
