//! Which tables are selected, and what they are named in the target.

use serde_json::{Value, json};

use crate::rig::{CHANGES, ITEMS, OTHERS, Postgres, River, eventually, holds, same};

fn target_tables(river: &River) -> String {
    river.target.sql(
        "SELECT string_agg(schemaname || '.' || tablename, ' ' ORDER BY schemaname, tablename) FROM pg_tables
         WHERE schemaname NOT IN ('pg_catalog', 'information_schema', '_tailrace')",
    )
}

#[test]
fn later_entries_refine_earlier_ones() {
    let mut river = River::new(&format!(
        "{ITEMS} {OTHERS} CREATE SCHEMA tenant_a; CREATE SCHEMA private;
         CREATE TABLE tenant_a.orders (id int PRIMARY KEY); CREATE TABLE private.orders (id int PRIMARY KEY)"
    ));
    let tables = json!([
        {"name": "public.*"},
        {"name": "tenant_*.orders"},
        {"name": "public.others", "skip": true},
        {"name": "public.items", "targetName": "goods", "targetSchema": "shop"},
    ]);
    river.set("tables", tables).set("target.schema", Value::Null).once();
    assert_eq!(target_tables(&river), "shop.goods tenant_a.orders");
    same(&river.source, "items", &river.target, "shop.goods", "shop.goods").unwrap();
    assert_eq!(river.source.sql("SELECT tablename FROM pg_publication_tables ORDER BY 1"), "items\norders");
}

#[test]
fn a_name_once_given_stays_when_a_clash_comes_later() {
    let river = River::new(ITEMS);
    river.once();
    river.source.sql(
        "CREATE SCHEMA archive; CREATE TABLE archive.items (id int PRIMARY KEY); INSERT INTO archive.items VALUES (9)",
    );
    river.replicate(CHANGES, &["items"]);
    assert_eq!(target_tables(&river), "public.archive_items public.items");
    assert_eq!(river.target.sql("SELECT id FROM archive_items"), "9");
}

#[test]
fn names_that_clash_after_cleaning_and_columns_named_like_ours_all_arrive() {
    let river = River::new(
        r#"CREATE TABLE "a b" (id int PRIMARY KEY, "x y" text, "x-y" text, __lsn text); CREATE TABLE "a-b" (id int PRIMARY KEY);
           INSERT INTO "a b" VALUES (1, 'space', 'dash', 'theirs'); INSERT INTO "a-b" VALUES (2)"#,
    );
    river.once();
    let rows = |table| {
        let target = river.table(table)["target"].as_str().unwrap().to_owned();
        river.target.sql(&format!("SELECT * FROM {target}"))
    };
    assert!(rows(r#"public."a b""#).starts_with("1|space|dash|theirs|"));
    assert!(rows(r#"public."a-b""#).starts_with("2|"));
}

#[test]
fn a_table_joins_and_leaves_a_running_worker() {
    let mut river = River::new(&format!("{ITEMS} {OTHERS}"));
    river.set("tables", json!([{"name": "public.items"}]));
    let worker = river.stream();
    river.set("tables", json!([{"name": "public.*"}]));
    river.await_equal(&["others"]);

    river.set("tables", json!([{"name": "public.*"}, {"name": "public.others", "skip": true}]));
    river.source.await_answer("SELECT tablename FROM pg_publication_tables", "items");
    river.source.sql(&format!("INSERT INTO others DEFAULT VALUES; {CHANGES}"));
    river.await_equal(&["items"]);
    assert_eq!(river.target.number("SELECT count(*) FROM others"), 1);

    river.set("tables", json!([{"name": "public.*"}]));
    river.await_equal(&["others"]);
    worker.stop();
}

#[test]
fn the_others_stream_while_a_joining_table_waits_for_a_lock() {
    let mut river = River::on(&Postgres::with(&[]), &format!("{ITEMS} {OTHERS}"));
    river.set("tables", json!([{"name": "public.items"}]));
    let worker = river.stream();
    let lock = river.source.begin("LOCK others");
    river.set("tables", json!([{"name": "public.*"}]));
    eventually(|| holds(!river.table("public.others").is_null(), "the table is not noticed"));
    river.source.sql(CHANGES);
    river.await_equal(&["items"]);
    lock.commit();
    river.await_equal(&["others"]);
    worker.stop();
}

#[test]
fn a_named_table_that_is_missing_fails_alone() {
    let mut river = River::new(ITEMS);
    river.set("tables", json!([{"name": "public.items"}, {"name": "public.others"}]));
    river.once_fails(&["public.others"]);
    river.assert_equal(&["items"]);
    river.replicate(OTHERS, &["others"]);
}

#[test]
fn a_table_of_another_owner_fails_with_the_sql_that_publishes_it() {
    let river = River::new(ITEMS);
    let admin = river.source.as_superuser();
    admin.sql(&format!("{OTHERS} GRANT SELECT ON others TO app"));
    river.once_fails(&["ALTER PUBLICATION", "ADD TABLE"]);
    river.assert_equal(&["items"]);
    admin.sql(&format!("ALTER PUBLICATION {} ADD TABLE ONLY others", river.slot()));
    river.replicate("", &["others"]);
}

const PARTITIONED: &str = "
    CREATE TABLE logs (id int, year int, PRIMARY KEY (id, year)) PARTITION BY LIST (year);
    CREATE TABLE logs_1 PARTITION OF logs FOR VALUES IN (1);
    CREATE TABLE logs_2 (year int NOT NULL, id int NOT NULL) PARTITION BY RANGE (id);
    CREATE TABLE logs_2_all PARTITION OF logs_2 DEFAULT; ALTER TABLE logs ATTACH PARTITION logs_2 FOR VALUES IN (2);
    INSERT INTO logs VALUES (10, 1), (20, 2), (30, 2);";

#[test]
fn nested_partitions_with_their_own_column_order_arrive_as_one_table() {
    let river = River::new(PARTITIONED);
    river.replicate("", &["logs"]);
    let changes = "CREATE TABLE logs_3 PARTITION OF logs FOR VALUES IN (3); INSERT INTO logs VALUES (40, 3), (50, 2);
                   UPDATE logs SET year = 3 WHERE id = 20";
    river.replicate(changes, &["logs"]);
    assert_eq!(target_tables(&river), "public.logs");
}

#[test]
fn someone_elses_publication_may_publish_through_the_root() {
    let publication = "CREATE PUBLICATION theirs FOR TABLE logs WITH (publish_via_partition_root)";
    let mut river = River::new(&format!("{PARTITIONED} {publication}"));
    river.set("source.postgres.publication", "theirs").once();
    river.replicate("INSERT INTO logs VALUES (40, 2); UPDATE logs SET year = 1 WHERE id = 20", &["logs"]);
    river.replicate("TRUNCATE logs_1", &["logs"]);
}

#[test]
fn a_new_partition_or_child_without_identity_never_breaks_the_applications_updates() {
    let river = River::new(&format!(
        "{ITEMS} CREATE TABLE logs (n int) PARTITION BY LIST (n); CREATE TABLE logs_1 PARTITION OF logs FOR VALUES IN (1);
         ALTER TABLE logs REPLICA IDENTITY FULL; ALTER TABLE logs_1 REPLICA IDENTITY FULL"
    ));
    river.once();
    let writes = "INSERT INTO logs VALUES (2); UPDATE logs SET n = n; UPDATE items SET name = name;";
    river.source.sql("CREATE TABLE logs_2 PARTITION OF logs FOR VALUES IN (2); CREATE TABLE child () INHERITS (items)");
    river.source.sql(writes);
    river.once_fails(&[]);
    river.source.sql(writes);
    river.replicate("ALTER TABLE logs_2 REPLICA IDENTITY FULL; DROP TABLE child", &["logs", "items"]);
}
