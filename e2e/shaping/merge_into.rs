//! `mergeInto`: several source tables, its members, load into one target table.

use serde_json::json;

use super::{CRYPTO, compare, replicate};
use crate::rig::{LARGE, River, each};

/// The same keys in both, and neither has quite the other's columns.
const TENANTS: &str = "
    CREATE SCHEMA tenant_a; CREATE SCHEMA tenant_b;
    CREATE TABLE tenant_a.orders (id int PRIMARY KEY, pin int, doc text);
    CREATE TABLE tenant_b.orders (extra text, id bigint PRIMARY KEY, doc text, pin int);
    INSERT INTO tenant_a.orders SELECT g, g, large(g) FROM generate_series(1, 30) g;
    INSERT INTO tenant_b.orders SELECT 'b', g, large(-g), -g FROM generate_series(1, 30) g;";

fn tenants() -> River {
    let mut river = River::new(&format!("{LARGE} {CRYPTO} {TENANTS}"));
    river
        .set("target.schema", json!(null))
        .set("tables", json!([{"name": "tenant_*.orders", "mergeInto": "everything"}]));
    river
}

/// The view would be in the way of changes to the tables, so it lasts only for the comparison.
#[track_caller]
fn expect(river: &River, changes: &str, [a, b]: [&str; 2], live: &str) {
    river.source.sql(changes);
    river.once();
    river.source.sql(&format!(
        "CREATE VIEW wanted.everything AS SELECT {a} FROM tenant_a.orders UNION ALL SELECT {b} FROM tenant_b.orders"
    ));
    compare(river, "everything", live).unwrap();
    river.source.sql("DROP VIEW wanted.everything");
    let count = "SELECT count(*) FROM";
    let of_a = river.target.sql(&format!("{count} (SELECT * FROM {live}) t WHERE __source = 'tenant_a.orders'"));
    assert_eq!(of_a, river.source.sql(&format!("{count} tenant_a.orders")));
}

const COLUMNS: [&str; 2] = ["id, pin, doc, NULL AS extra", "id, pin, doc, extra"];

#[test]
fn each_member_changes_truncates_and_reloads_only_its_own_rows() {
    let latest = "(SELECT DISTINCT ON (__source, id) * FROM everything e WHERE __transaction_order > (
                       SELECT coalesce(max(__transaction_order), 0) FROM everything WHERE __op = 'truncate' AND __source = e.__source)
                   ORDER BY __source, id, __transaction_order DESC) t WHERE NOT __deleted";
    let modes = [
        ("deletes", "Hard", "everything"),
        ("mergeMethod", "SwitchMerge", "everything"),
        ("deletes", "Soft", "everything WHERE NOT __deleted"),
        ("loadingMode", "AppendOnly", latest),
    ];
    each(modes, |(field, value, live)| {
        let mut river = tenants();
        river.set(&format!("target.{field}"), value);
        expect(&river, "", COLUMNS, live);
        let changes = "UPDATE tenant_a.orders SET pin = 0 WHERE id < 5; DELETE FROM tenant_b.orders WHERE id < 3;
                       UPDATE tenant_a.orders SET id = 99 WHERE id = 9; INSERT INTO tenant_a.orders SELECT generate_series(100, 150)";
        expect(&river, changes, COLUMNS, live);
        let of_b = "SELECT sum(hashtext(e::text || xmin)) FROM everything e WHERE __source = 'tenant_b.orders'";
        let before = river.target.sql(of_b);
        expect(&river, "TRUNCATE tenant_a.orders; INSERT INTO tenant_a.orders VALUES (5), (6)", COLUMNS, live);
        expect(
            &river,
            "DELETE FROM tenant_a.orders WHERE id = 6; ALTER TABLE tenant_a.orders ALTER pin TYPE int2 USING 7",
            COLUMNS,
            live,
        );
        assert_eq!(river.logs().matches("Resyncing ").count(), 1);
        river.cli(&["verify"]).expect(0, &[]);
        river.target.sql("UPDATE everything SET pin = 1 WHERE id = 5 AND __source = 'tenant_a.orders'");
        river.cli(&["verify"]).expect(1, &["(tenant_a.orders, 5)", "tenant_b.orders: 28 rows"]);
        river.cli(&["verify", "--repair"]).expect(0, &[]);
        assert_eq!(river.target.sql(of_b), before);

        river.target.sql("DROP TABLE everything");
        expect(&river, "INSERT INTO tenant_a.orders VALUES (7)", COLUMNS, live);
    });
}

#[test]
fn members_change_their_columns_one_by_one_and_their_rules_together() {
    let mut river = tenants();
    let step = |river: &River, changes: &str, columns: [&str; 2]| expect(river, changes, columns, "everything");
    step(&river, "", COLUMNS);
    step(&river, "ALTER TABLE tenant_a.orders ADD extra text DEFAULT 'a'", ["id, pin, doc, extra"; 2]);
    step(&river, "ALTER TABLE tenant_b.orders DROP extra", ["id, pin, doc, extra", "id, pin, doc, NULL"]);
    let renamed = "ALTER TABLE tenant_a.orders DROP extra; ALTER TABLE tenant_b.orders RENAME doc TO paper";
    step(&river, renamed, ["id, pin, doc, NULL AS paper", "id, pin, NULL, paper"]);
    step(&river, "ALTER TABLE tenant_a.orders RENAME doc TO paper", ["id, pin, paper"; 2]);
    assert!(!river.logs().to_lowercase().contains("resync"), "{}", river.logs());

    let columns = json!([{"name": "pin", "hash": {}}, {"name": "paper", "exclude": true},
                         {"name": "id", "targetName": "number"}, {"name": "next", "expression": "number + 1"}]);
    river.set("tables", json!([{"name": "tenant_*.orders", "mergeInto": "everything", "columns": columns}]));
    step(&river, "", ["id AS number, wanted.sha(pin::text) AS pin, id + 1 AS next"; 2]);

    river.source.sql("CREATE SCHEMA tenant_c; CREATE TABLE tenant_c.orders (id int, pin int PRIMARY KEY, paper text)");
    river.once_fails(&["tenant_c.orders", "the key (__source, pin)", "the key (__source, number)"]);
    river
        .source
        .sql("DROP TABLE tenant_c.orders; CREATE TABLE tenant_c.orders (id uuid PRIMARY KEY, pin int, paper text)");
    river.set(
        "tables",
        json!([{"name": "tenant_*.orders", "mergeInto": "everything", "columns": columns.as_array().unwrap()[..3]}]),
    );
    river.once_fails(&["uuid in tenant_c.orders", "bigint in the other members"]);
}

#[test]
fn a_table_becomes_a_member_under_its_own_name_and_leaves_again() {
    let mut river = River::new(
        "CREATE SCHEMA wanted; CREATE TABLE marks (n int); CREATE TABLE marks_old (n int8); INSERT INTO marks VALUES (1), (1);
         ALTER TABLE marks REPLICA IDENTITY FULL; ALTER TABLE marks_old REPLICA IDENTITY FULL; INSERT INTO marks_old VALUES (1), (2);
         CREATE VIEW wanted.marks AS TABLE marks UNION ALL TABLE marks_old",
    );
    let apart = json!([{"name": "public.marks", "targetName": "marks"}]);
    river.set("tables", apart.clone()).once();
    river.set("tables", json!([{"name": "public.marks*", "mergeInto": "marks"}]));
    replicate(&river, "", &["marks"]);
    replicate(&river, "DELETE FROM marks_old WHERE n = 1; UPDATE marks SET n = 2", &["marks"]);
    river.set("tables", apart).replicate("INSERT INTO marks VALUES (3)", &["marks"]);
}

#[test]
fn an_existing_table_is_adopted_only_if_its_rows_name_their_member() {
    let mut river = tenants();
    river.target.sql("CREATE TABLE everything (id int8); INSERT INTO everything VALUES (1)");
    river.once_fails(&["did not load"]);
    river.set("target.onExistingTable", "Adopt").once_fails(&["no column __source"]);
    river.target.sql("ALTER TABLE everything ADD __source text DEFAULT 'tenant_a.orders'");
    expect(&river, "", COLUMNS, "everything");
}

#[test]
fn a_member_that_joins_keeps_the_adopted_rows_that_name_it() {
    let mut river = tenants();
    river.target.sql(
        "CREATE TABLE everything (id int8, __source text);
         INSERT INTO everything VALUES (901, 'tenant_a.orders'), (902, 'tenant_b.orders')",
    );
    river.set("target.onExistingTable", "Adopt").once();
    assert_eq!(river.target.sql("SELECT count(*) FROM everything WHERE id > 900"), "2");
}

#[test]
fn a_table_with_adopted_rows_needs_a_source_column_to_become_a_merge_into() {
    let mut river = River::new(
        "CREATE TABLE a (id int PRIMARY KEY); INSERT INTO a VALUES (1);
         CREATE TABLE b (id int PRIMARY KEY); INSERT INTO b VALUES (1)",
    );
    river.target.sql("CREATE TABLE b (id int); INSERT INTO b VALUES (9)");
    river.set("target.onExistingTable", "Adopt");
    river.set("tables", json!([{"name": "public.a"}, {"name": "public.b"}])).once();
    // All rows of `a` came from the River, so it can be converted. `b` has an adopted row.
    river.set("tables", json!([{"name": "public.a", "mergeInto": "a"}, {"name": "public.b"}])).once();
    river.set("tables", json!([{"name": "public.a", "mergeInto": "a"}, {"name": "public.b", "mergeInto": "b"}]));
    river.once_fails(&["no column __source"]);
    assert_eq!(river.target.sql("SELECT count(*) FROM b"), "2");
}
