use serde_json::json;

use super::{compare, replicate};
use crate::rig::{LARGE, River, each};

const SALES: &str = "
    CREATE SCHEMA wanted; CREATE TABLE sales (id int PRIMARY KEY, region text, n int, doc text);
    INSERT INTO sales SELECT g, (ARRAY['EU', 'US', NULL])[g % 3 + 1], 0, large(g) FROM generate_series(1, 30) g;";

fn sales(filter: &str, more: &str) -> River {
    let view = format!("CREATE VIEW wanted.sales AS SELECT * FROM sales WHERE {filter}");
    let mut river = River::new(&format!("{LARGE} {SALES} {more}; {view}"));
    river.set("tables", json!([{"name": "public.sales", "where": filter}]));
    river
}

/// Seeded changes of a few rows, so that each enters, leaves, moves and is replaced many times in one batch.
fn churn(random: &mut fastrand::Rng) -> String {
    let change = |_| {
        let (id, other, region) = (random.u8(1..13), random.u8(1..13), ["'EU'", "'US'", "NULL"][random.usize(..3)]);
        match random.u8(..8) {
            0 => format!("DELETE FROM sales WHERE id = {id};"),
            1 | 2 => format!(
                "INSERT INTO sales SELECT {id}, {region}, 0, large({}) WHERE {id} NOT IN (SELECT id FROM sales);",
                random.u16(..)
            ),
            3 => format!("UPDATE sales SET id = {other} WHERE id = {id} AND {other} NOT IN (SELECT id FROM sales);"),
            4 => format!("UPDATE sales SET doc = large({}) WHERE id = {id};", random.u16(..)),
            5 => format!("UPDATE sales SET n = n + 1 WHERE id = {id};"),
            _ => format!("UPDATE sales SET region = {region} WHERE id = {id};"),
        }
    };
    (0..80).map(change).collect()
}

#[test]
fn rows_enter_and_leave_with_their_large_values() {
    let full = "ALTER TABLE sales REPLICA IDENTITY FULL";
    let keyless = "ALTER TABLE sales REPLICA IDENTITY FULL, DROP CONSTRAINT sales_pkey";
    let region = "region = 'EU'";
    let cases = [(region, ""), (region, full), (region, keyless), ("id % 2 = 0", ""), ("doc < '8' OR n = 1", "")];
    each(cases, |(filter, identity)| {
        let (river, mut random) = (sales(filter, identity), fastrand::Rng::with_seed(7));
        replicate(&river, "", &["sales"]);
        for _ in 0..3 {
            replicate(&river, &churn(&mut random), &["sales"]);
        }
        river.cli(&["verify"]).expect(0, &[]);
        replicate(&river, "TRUNCATE sales; INSERT INTO sales VALUES (1, 'US', 0, '9'), (2, 'EU', 1, '1')", &["sales"]);
        assert!(!river.logs().to_lowercase().contains("resync"), "{}", river.logs());
    });
}

#[test]
fn history_shows_a_row_leave_once_and_nothing_of_rows_outside() {
    let mut river = sales("region = 'EU'", "");
    river.set("target.loadingMode", "AppendOnly").once();
    river.source.sql(
        "UPDATE sales SET n = 1 WHERE id = 1; DELETE FROM sales WHERE id = 2; UPDATE sales SET region = 'US' WHERE id = 3;
         UPDATE sales SET n = 1 WHERE id = 3; UPDATE sales SET region = 'EU' WHERE id = 4",
    );
    river.once();
    let history =
        "SELECT id, __op, region, length(doc) FROM sales WHERE __op <> 'snapshot' ORDER BY __transaction_order";
    assert_eq!(river.target.sql(history), "3|delete|<null>|<null>\n4|update|EU|9600");
    river.cli(&["verify"]).expect(0, &[]);
}

#[test]
fn a_row_that_leaves_is_deleted_softly_and_can_return() {
    let mut river = sales("region = 'EU'", "");
    river.set("target.deletes", "Soft").once();
    for region in ["US", "EU"] {
        river.source.sql(&format!("UPDATE sales SET region = '{region}' WHERE id = 3; UPDATE sales SET n = n + 1"));
        river.once();
        compare(&river, "sales", "sales WHERE NOT __deleted").unwrap();
        assert_eq!(river.target.number("SELECT count(*) FROM sales"), 10);
    }
    river.target.sql("INSERT INTO sales (id, region, __deleted) VALUES (1, 'US', false)");
    river.cli(&["verify", "--repair"]).expect(0, &["1 deleted"]);
    compare(&river, "sales", "sales WHERE NOT __deleted").unwrap();
}

#[test]
fn a_snapshot_that_is_cut_off_resumes_while_rows_cross_the_filter() {
    let mut river =
        sales("region = 'EU'", "INSERT INTO sales SELECT g, 'EU', 0, g FROM generate_series(31, 5000) g; ANALYZE");
    river.set("snapshot.parallelism", 1).tune("CHUNK_ROWS", 500);
    assert!(!river.start_to_crash("snapshot.chunk_committed:4").wait().success());
    replicate(
        &river,
        "UPDATE sales SET region = CASE region WHEN 'EU' THEN 'US' ELSE 'EU' END WHERE id % 7 = 0",
        &["sales"],
    );
    assert!(!river.logs().to_lowercase().contains("resync"), "{}", river.logs());
}

#[test]
fn a_row_whose_load_was_skipped_arrives_with_its_large_values() {
    let mut river = sales(
        "n > 0",
        "CREATE TYPE area AS ENUM ('EU'); ALTER TABLE sales ADD area area DEFAULT 'EU', DROP CONSTRAINT sales_pkey, ADD PRIMARY KEY (id, area)",
    );
    river.set("tables", json!([{"name": "public.sales", "historicalLoad": "Skip"}])).once();
    let changes =
        "INSERT INTO sales VALUES (40, 'EU', 1, 'small'); UPDATE sales SET n = n + 1 WHERE id IN (1, 2, 3, 40);
                   DELETE FROM sales WHERE id = 2; UPDATE sales SET id = 33 WHERE id = 3";
    replicate(&river, changes, &["sales"]);
    assert!(!river.logs().to_lowercase().contains("resync"), "{}", river.logs());
}

#[test]
fn a_poll_does_not_cast_a_key_that_the_filter_keeps_out() {
    let mut river = River::new("CREATE TABLE codes (code text PRIMARY KEY); INSERT INTO codes VALUES ('1'), ('x')");
    let columns = json!([{"name": "code", "type": "int"}]);
    river
        .set(
            "tables",
            json!([{"name": "public.codes", "where": "code < 'a'", "columns": columns, "extract": {"mode": "Xmin"}}]),
        )
        .once();
    river.replicate("INSERT INTO codes VALUES ('2'), ('y')", &[]);
    assert_eq!(river.target.sql("SELECT sum(code) FROM codes"), "3");
}

#[test]
fn streamed_values_keep_their_collation() {
    let river = sales("region < 'b'", "ALTER TABLE sales ALTER region TYPE text COLLATE \"und-x-icu\"");
    replicate(&river, "", &["sales"]);
    replicate(&river, "INSERT INTO sales VALUES (41, 'A'), (42, 'Z')", &["sales"]);
    assert_eq!(river.target.sql("SELECT id FROM sales"), "41");
}

#[test]
fn sql_means_what_it_means_in_the_roles_own_sessions() {
    each(["Log", "Xmin"], |mode| {
        let twice = "CREATE FUNCTION twice(int) RETURNS int LANGUAGE sql AS 'SELECT $1 * 2'";
        let mut river = River::new(&format!(
            "{twice}; {LARGE} CREATE EXTENSION citext; CREATE EXTENSION ltree;
             CREATE TABLE places (path ltree PRIMARY KEY, region citext, n int, doc text);
             INSERT INTO places VALUES ('a', 'Eu', 1, ''), ('b', 'us', 2, large(1))"
        ));
        river.target.sql(twice);
        let columns = json!([{"name": "n", "sourceExpression": "twice(n)"}, {"name": "m", "expression": "twice(n)"}]);
        let entry =
            json!({"name": "public.places", "where": "region = 'EU'", "columns": columns, "extract": {"mode": mode}});
        river.set("tables", json!([entry])).once();
        river.replicate("UPDATE places SET region = 'eU' WHERE path = 'b'", &[]);
        assert_eq!(river.target.sql("SELECT path, n, m, length(doc) FROM places ORDER BY 1"), "a|2|4|0\nb|4|8|9600");
        river.cli(&["verify"]).expect(0, &[]);
        assert!(!river.logs().to_lowercase().contains("resync"), "{}", river.logs());
    });
}
