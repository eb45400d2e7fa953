//! A target never differs from its source without an error or a warning.

use std::fs;

use serde_json::json;

use super::Engine;
use crate::rig::{CHANGES, ITEMS, OTHERS, River, assert_says, each};

#[test]
fn a_change_that_is_made_and_undone_while_no_worker_runs_is_noticed() {
    let setup = "CREATE SCHEMA attic; CREATE TYPE mood AS ENUM ('calm');
        CREATE TABLE notes (id int PRIMARY KEY, mood mood, moods mood[]); INSERT INTO notes VALUES (1, 'calm');
        CREATE TABLE numbers (id int PRIMARY KEY);";
    let cases = [
        (
            "FOR TABLES IN SCHEMA public",
            "ALTER TABLE notes SET SCHEMA attic; INSERT INTO attic.notes VALUES (2); ALTER TABLE attic.notes SET SCHEMA public",
        ),
        (
            "FOR TABLES IN SCHEMA public",
            "ALTER PUBLICATION mine DROP TABLES IN SCHEMA public; INSERT INTO notes VALUES (2);
             ALTER PUBLICATION mine ADD TABLES IN SCHEMA public",
        ),
        (
            "FOR ALL TABLES",
            "ALTER TABLE notes SET UNLOGGED; INSERT INTO notes VALUES (2); ALTER TABLE notes SET LOGGED",
        ),
        (
            "FOR ALL TABLES",
            "ALTER TABLE numbers SET UNLOGGED; INSERT INTO numbers VALUES (2); ALTER TABLE numbers SET LOGGED",
        ),
        (
            "FOR ALL TABLES",
            "ALTER TYPE mood ADD VALUE 'tpyo'; INSERT INTO notes VALUES (2, 'tpyo'); ALTER TYPE mood RENAME VALUE 'tpyo' TO 'glad'",
        ),
        (
            "FOR ALL TABLES",
            "ALTER TYPE mood ADD VALUE 'a b'; UPDATE notes SET moods = '{calm,a b}'; ALTER TYPE mood RENAME VALUE 'a b' TO 'glad'",
        ),
        (
            "FOR ALL TABLES",
            "ALTER TYPE mood RENAME VALUE 'calm' TO 'still'; INSERT INTO notes VALUES (2, 'still');
             ALTER TYPE mood RENAME VALUE 'still' TO 'calm'",
        ),
    ];
    each(cases, |(scope, change)| {
        let mut river = River::new(setup);
        river.source.as_superuser().sql(&format!("CREATE PUBLICATION mine {scope}"));
        river.set("source.postgres.publication", "mine").once();
        river.source.as_superuser().sql(change);
        river.replicate("INSERT INTO notes VALUES (3)", &["notes", "numbers"]);
    });
}

#[test]
fn a_parent_fails_until_the_spec_says_what_becomes_of_its_children() {
    let mut river = River::new(&format!(
        "{ITEMS} {OTHERS} CREATE SCHEMA internal; CREATE TABLE internal.chunk (PRIMARY KEY (id)) INHERITS (items);
         INSERT INTO internal.chunk VALUES (50, 'in a child')"
    ));
    river.set("tables", json!([{"name": "public.*"}])).once_fails(&["public.items", "internal.chunk", "mergeInto"]);
    river.assert_equal(&["others"]);
    let merged = ["public.items", "internal.*"].map(|name| json!({"name": name, "mergeInto": "items"}));
    river.set("tables", json!(merged)).replicate("", &["items"]);
}

#[test]
fn a_lost_zone_leaves_no_gap_where_the_historical_load_was_skipped() {
    each(Engine::ALL, |engine| {
        let mut pipeline = engine.pipeline("CREATE TABLE items (id int PRIMARY KEY, name text)");
        pipeline.river.set("tables", json!([{"name": "public.items", "historicalLoad": "Skip"}])).once();
        pipeline.replicate("INSERT INTO items VALUES (1, 'a'), (2, 'b')", &["items"]);
        fs::remove_dir_all(pipeline.river.path(".tailrace")).unwrap();
        pipeline.replicate(CHANGES, &["items"]);
    });
}

#[test]
fn a_type_change_that_alters_only_the_text_form_reaches_a_lake() {
    each([Engine::Iceberg, Engine::Delta], |engine| {
        let pipeline = engine
            .pipeline("CREATE TABLE hosts (net cidr PRIMARY KEY, n int); INSERT INTO hosts VALUES ('10.0.0.1/32', 1)");
        pipeline.river.once();
        pipeline.replicate("ALTER TABLE hosts ALTER net TYPE inet; UPDATE hosts SET n = 2", &["hosts"]);
        assert_eq!(pipeline.count_by("hosts", "net"), "10.0.0.1: 1");
    });
}

#[test]
fn a_numeric_that_is_widened_before_its_snapshot_loads_arrives() {
    each(Engine::ALL, |engine| {
        let mut pipeline = engine.pipeline(
            "CREATE TABLE prices (id int PRIMARY KEY, amount numeric(5,2)); INSERT INTO prices VALUES (1, 1.25)",
        );
        pipeline.capture("");
        pipeline.capture("ALTER TABLE prices ALTER amount TYPE numeric(20,2); INSERT INTO prices VALUES (2, 1e15)");
        pipeline.replicate("", &["prices"]);
    });
}

#[test]
fn a_streamed_key_must_be_unique_by_an_index_and_never_null() {
    let mut river = River::new(&format!("{ITEMS} ALTER TABLE items REPLICA IDENTITY FULL"));
    river.set("tables", json!([{"name": "public.items", "key": ["name"]}]));
    river.once_fails(&["CREATE UNIQUE INDEX CONCURRENTLY ON public.items"]);
    river.replicate("CREATE UNIQUE INDEX ON items (name)", &["items"]);
    river.source.sql("INSERT INTO items VALUES (50, NULL), (51, NULL)");
    river.once_fails(&["key column name", "NULL"]);
    river.replicate("UPDATE items SET name = id WHERE name IS NULL", &["items"]);
}

#[test]
fn a_polled_key_that_two_rows_come_to_share_fails_its_table() {
    let mut river = River::new(ITEMS);
    let extract = json!({"mode": "UniqueIncrementing", "incrementingColumns": ["id"]});
    river
        .set("tables", json!([{"name": "public.items", "key": ["name"], "extract": extract}]))
        .replicate("", &["items"]);
    river.source.sql("INSERT INTO items VALUES (50, 'item 1')");
    river.once_fails(&["(name)", "not unique"]);
    river.replicate("UPDATE items SET name = 'its own' WHERE id = 50", &["items"]);
}

#[test]
fn partitions_whose_keys_are_unique_only_in_each_keep_all_their_rows() {
    each(Engine::ALL, |engine| {
        let pipeline = engine.pipeline(
            "CREATE TABLE audit (n int NOT NULL, day int NOT NULL, v text) PARTITION BY RANGE (day);
             CREATE TABLE audit_1 PARTITION OF audit (PRIMARY KEY (n)) FOR VALUES FROM (0) TO (10);
             CREATE TABLE audit_2 PARTITION OF audit (PRIMARY KEY (n)) FOR VALUES FROM (10) TO (20);
             INSERT INTO audit VALUES (1, 1, 'a'), (1, 11, 'b'), (2, 2, 'c'), (2, 12, 'd'), (3, 3, 'e')",
        );
        pipeline.river.once();
        pipeline.river.source.sql(
            "UPDATE audit SET v = 'B' WHERE day = 11; DELETE FROM audit WHERE day = 2; UPDATE audit SET day = 13 WHERE n = 3",
        );
        pipeline.river.once();
        assert_eq!(pipeline.count_by("audit", "v"), "B: 1, a: 1, d: 1, e: 1");
        pipeline.river.cli(&["verify"]).expect(0, &[]);
    });
}

#[test]
fn a_likely_typo_in_what_keeps_data_back_holds_the_table_back() {
    let typos = [
        json!({"name": "public.staf", "skip": true}),
        json!({"name": "public.staf", "columns": [{"name": "password", "exclude": true}]}),
        json!({"name": "public.*", "columns": [{"name": "pasword", "exclude": true, "optional": true}]}),
    ];
    each(typos, |typo| {
        let mut river = River::new(&format!("{ITEMS} CREATE TABLE staff (id int PRIMARY KEY, password text)"));
        river.set("tables", json!([{"name": "public.*"}, typo]));
        river.cli(&["check"]).expect(1, &["public.staff", "may be meant for"]);
        river.once_fails(&["public.staff", "may be meant for"]);
        river.assert_equal(&["items"]);
        assert!(!river.target.has_table("staff"));
    });
}

#[test]
fn an_entry_that_matches_nothing_is_reported_unless_it_once_did() {
    let mut river = River::new(&format!("{ITEMS} CREATE TABLE item (id int)"));
    river.set("tables", json!([{"name": "public.*"}, {"name": "public.item", "skip": true}, {"name": "sales.*"}]));
    river.cli(&["check"]).expect(0, &["warning", "The entry sales.* of tables matches no table"]);
    river.once();
    river.replicate(&format!("DROP TABLE item; {CHANGES}"), &["items"]);
    assert_says(&river.status()["warnings"].to_string(), &["The entry sales.* of tables"]);
}

#[test]
fn a_hiding_rule_that_has_matched_is_no_typo_when_its_table_goes() {
    let mut river = River::new(
        "CREATE TABLE users (id int PRIMARY KEY, email text); CREATE TABLE totals (id int PRIMARY KEY, emails int)",
    );
    river.set(
        "tables",
        json!([{"name": "public.*", "columns": [{"name": "email", "exclude": true, "optional": true}]}]),
    );
    river.once();
    river.replicate("DROP TABLE users; INSERT INTO totals VALUES (1, 7)", &["totals"]);
}
