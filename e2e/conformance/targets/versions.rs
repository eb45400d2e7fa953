//! `Scd2`. A seeded workload records the source's state at random moments, and the target must show each of them.

use serde_json::json;

use super::{
    Attach, Pipeline,
    pipeline::{Row, text},
};
use crate::rig::LARGE;

const SETUP: &str = "
    CREATE TABLE items (id int PRIMARY KEY, name text, body text);
    INSERT INTO items SELECT g, 'row ' || g, CASE WHEN g % 2 = 0 THEN large(g) END FROM generate_series(1, 6) g;
    CREATE SCHEMA expected;
    CREATE VIEW expected.state AS SELECT coalesce(string_agg(md5(i::text), ',' ORDER BY id), '') AS state FROM items i;
    CREATE TABLE expected.moments (moment timestamptz, state text);";

const RECORD: &str = "INSERT INTO expected.moments SELECT clock_timestamp(), state FROM expected.state;";

/// Each query lists faults of the table `versions`.
const FAULTS: &[&str] = &[
    "SELECT 'wrong as of ' || moment FROM expected.moments
     WHERE state <> (SELECT coalesce(string_agg(md5((id, name, body)::text), ',' ORDER BY id), '') FROM versions
                     WHERE valid_from <= moment AND (valid_to > moment OR valid_to IS NULL))",
    "SELECT 'overlap in ' || id FROM (SELECT *, lead(valid_from) OVER (PARTITION BY id ORDER BY valid_from) AS next FROM versions) v
     WHERE next < coalesce(valid_to, 'infinity')",
    "SELECT 'no duration in ' || id FROM versions WHERE (valid_from < coalesce(valid_to, 'infinity')) IS NOT TRUE",
    "SELECT 'wrong __is_current in ' || id FROM versions WHERE is_current IS DISTINCT FROM (valid_to IS NULL)",
    "SELECT 'a state within a transaction in ' || id FROM versions WHERE name = 'never committed'",
];

fn random_statement(random: &mut fastrand::Rng) -> String {
    let (id, other, value) = (random.u8(1..9), random.u8(1..9), random.u16(..));
    let is_free = format!("NOT EXISTS (SELECT FROM items WHERE id = {other})");
    match random.u8(..20) {
        0..3 => format!("INSERT INTO items VALUES ({id}, 'new {value}', large({value})) ON CONFLICT DO NOTHING;"),
        3..5 => format!("INSERT INTO items VALUES ({id}, NULL, NULL) ON CONFLICT DO NOTHING;"),
        5..7 => format!("DELETE FROM items WHERE id = {id};"),
        7..10 => format!("UPDATE items SET name = 'name {value}' WHERE id = {id};"),
        10..12 => format!("UPDATE items SET body = large({value}) WHERE id = {id};"),
        12..15 => format!("UPDATE items SET id = {other} WHERE id = {id} AND {is_free};"),
        15 => format!("DELETE FROM items WHERE id = {other}; UPDATE items SET id = {other} WHERE id = {id};"),
        16..18 => "UPDATE items SET name = name;".into(),
        _ => format!("UPDATE items SET name = 'never committed'; UPDATE items SET name = id * {value};"),
    }
}

fn random_transactions(random: &mut fastrand::Rng, count: usize) -> String {
    let mut transaction = || {
        let statements: String = (0..random.u8(1..4)).map(|_| random_statement(random)).collect();
        format!("BEGIN; {statements} COMMIT; {}\n", if random.u8(..4) > 0 { RECORD } else { "" })
    };
    (0..count).map(|_| transaction()).collect()
}

#[track_caller]
fn assert_history_is_right(pipeline: &Pipeline) {
    let columns = ["id", "name", "body", "__valid_from", "__valid_to", "__is_current"];
    let rows = pipeline.rows("items");
    let values: Vec<_> = rows.iter().map(|row| columns.map(|name| &row[name])).collect();
    let faults = pipeline.river.source.sql(&format!(
        "SET TimeZone = UTC;
         CREATE TEMP TABLE versions AS
         SELECT (r->>0)::int AS id, r->>1 AS name, r->>2 AS body, (r->>3)::timestamptz AS valid_from,
                (r->>4)::timestamptz AS valid_to, (r->>5)::boolean AS is_current
         FROM json_array_elements($rows${}$rows$) r;
         {} LIMIT 10",
        json!(values),
        FAULTS.join(" UNION ALL ")
    ));
    assert_eq!(faults, "");
}

/// Lists the rows that `after` has and `before` does not, as `id name` and whether they are current.
fn changed_rows(before: &[Row], after: &[Row]) -> Vec<String> {
    let describe = |row: &Row| {
        let state = if row["__valid_to"].is_none() { "current" } else { "ended" };
        format!("{} {} {state}", text(row, "id"), text(row, "name"))
    };
    let mut changed: Vec<_> = after.iter().filter(|row| !before.contains(row)).map(describe).collect();
    changed.sort();
    changed
}

pub fn scd2_shows_each_state_that_the_source_had(attach: Attach) {
    let mut pipeline = Pipeline::new(attach, &format!("{LARGE} {SETUP}"));
    pipeline.override_tables(json!([{"name": "public.items", "loadingMode": "Scd2"}]));
    if pipeline.target.only_appends() {
        pipeline.river.cli(&["run", "--once"]).expect(2, &["Scd2", "AppendOnly"]);
        return;
    }
    let random = &mut fastrand::Rng::with_seed(18);
    let load = |pipeline: &Pipeline, changes: &str| {
        pipeline.river.source.sql(changes);
        pipeline.river.once();
        assert_history_is_right(pipeline);
    };
    load(&pipeline, "");
    load(&pipeline, &format!("{RECORD} {}", random_transactions(random, 30)));

    let truncate = format!("TRUNCATE items; {RECORD}");
    let refill = format!(
        "BEGIN; CREATE TEMP TABLE was AS TABLE items; TRUNCATE items; INSERT INTO items TABLE was; COMMIT; {RECORD}"
    );
    let [first, second, third] = [(); 3].map(|()| random_transactions(random, 10));
    pipeline.capture(&format!("{first} {refill} {second} {truncate} {third}"));
    pipeline.crash_at("load.before_commit");
    pipeline.crash_at("load.committed");
    load(&pipeline, "");

    // With these sizes, a transaction is spread over several slices, and a slice over several statements.
    pipeline.river.tune("BATCH_BYTES", 30_000).tune("SLICE_BYTES", 1).tune("STATEMENT_ROWS", 3);
    let long_transaction: String = (0..30).map(|_| random_statement(random)).collect();
    load(&pipeline, &format!("BEGIN; {long_transaction} COMMIT; {RECORD} {}", random_transactions(random, 8)));

    let known = "DELETE FROM items; INSERT INTO items VALUES (1, 'same', large(1)), (2, 'old', NULL), (3, 'moved', NULL), (4, NULL, NULL);";
    load(&pipeline, &format!("{known} {RECORD}"));
    let before = pipeline.rows("items");
    load(&pipeline, &format!("UPDATE items SET name = name; {RECORD}"));
    assert_eq!(changed_rows(&before, &pipeline.rows("items")), [""; 0]);

    // A rewrite changes rows without a trace in the log, so only a reload can bring these changes.
    pipeline.river.source.sql(
        "DROP VIEW expected.state;
         ALTER TABLE items ALTER name TYPE text USING replace(name, 'old', 'new'), ALTER id TYPE int USING CASE id WHEN 3 THEN 5 ELSE id END;",
    );
    pipeline.crash_at("load.before_reload");
    load(&pipeline, "");
    let changed = changed_rows(&before, &pipeline.rows("items"));
    assert_eq!(changed, ["2 new current", "2 old ended", "3 moved ended", "5 moved current"]);

    let view = SETUP.lines().find(|line| line.contains("CREATE VIEW")).unwrap();
    load(&pipeline, &format!("{view} {RECORD} {}", random_transactions(random, 5)));
    pipeline.river.cli(&["verify"]).expect(0, &["equal"]);
}
