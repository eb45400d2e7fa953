//! Decimals whose scale follows the data, and arrays as lists.

use serde_json::{Value, json};

use super::{Attach, Pipeline};
use crate::rig::assert_says;

/// `verify` cannot read published files.
fn verify(pipeline: &Pipeline) {
    if !pipeline.target.only_appends() {
        pipeline.river.cli(&["verify"]).expect(0, &[]);
    }
}

/// Returns the entry of `tables` that a failed table's message says to add.
fn fix_for(pipeline: &Pipeline, table: &str, cause: &str) -> Value {
    let message = pipeline.river.await_state(&format!("public.{table}"), "Failed");
    assert_says(&message, &[cause]);
    let line = message.split('`').nth(1).unwrap();
    serde_saphyr::from_str::<Value>(line).unwrap()[0].take()
}

pub fn decimals_widen_or_name_their_fix(attach: Attach) {
    let mut pipeline = Pipeline::new(
        attach,
        "CREATE TABLE prices (id numeric PRIMARY KEY, amount numeric, wide numeric(60,2), cash money, unset numeric);
         INSERT INTO prices VALUES (1, 998.73, 1e20, -1234.5), (2.50, 1364.520, NULL, 92233720368547758.07);
         CREATE TABLE bag (n int, amount numeric); ALTER TABLE bag REPLICA IDENTITY FULL;
         INSERT INTO bag VALUES (1, 1.5), (1, 1.50);
         CREATE TABLE log (id int PRIMARY KEY, amount numeric);",
    );
    if !pipeline.target.has_decimals() {
        return;
    }
    let log = json!({"name": "public.log", "loadingMode": "AppendOnly"});
    pipeline.override_tables(json!([log]));
    pipeline.replicate("", &["prices", "bag"]);
    pipeline.replicate(
        "UPDATE prices SET id = 2.5000 WHERE id = 2.5; DELETE FROM bag WHERE amount::text = '1.50';
         ALTER TABLE prices ADD rate numeric DEFAULT 0.250, ADD fee money DEFAULT 7;
         INSERT INTO prices VALUES (3, -0.001, 0.01, 0, 5); INSERT INTO log VALUES (1, 1.25)",
        &[],
    );
    if pipeline.target.only_appends() {
        pipeline.river.source.sql("INSERT INTO log VALUES (2, 0.12345678901234567890)");
        pipeline.river.once_fails(&["published files"]);
        pipeline.override_tables(json!([log, fix_for(&pipeline, "log", "published files")]));
        pipeline.river.once();
        return assert_eq!(pipeline.count_by("log", "__op"), "insert: 2, snapshot: 2, truncate: 1");
    }
    pipeline.assert_equal(&["prices", "bag", "log"]);
    let plan = pipeline.river.cli(&["check", "--plan"]).said().to_lowercase();
    let mut amounts = plan.lines().filter(|line| line.trim_start().starts_with("amount"));
    assert!(
        amounts.clone().count() == 3 && amounts.all(|line| line.contains("decimal") || line.contains("numeric")),
        "{plan}"
    );

    // The first attempt changes the columns, and crashes before it commits their rows.
    pipeline.capture(
        "INSERT INTO prices (id, amount) VALUES (0.0000000001, 0.1234567891); INSERT INTO bag VALUES (2, 1e-10)",
    );
    pipeline.crash_at("load.before_commit");
    pipeline.replicate("UPDATE prices SET amount = 1.10 WHERE id = 1", &["prices", "bag"]);
    assert_eq!(pipeline.river.logs().matches("Loaded the snapshot of").count(), 3);

    pipeline.river.source.sql("INSERT INTO prices (id, amount) VALUES (4, 1e30); INSERT INTO log VALUES (2, 'NaN')");
    pipeline.river.once_fails(&["31 digits before the point and 10 after"]);
    let fixes = [fix_for(&pipeline, "prices", "38 digits"), fix_for(&pipeline, "log", "NaN")];
    pipeline.override_tables(json!([log, fixes[0], fixes[1]]));
    pipeline.replicate("", &["prices", "bag", "log"]);
    assert_eq!(pipeline.count_by("log", "__op"), "insert: 2, snapshot: 2, truncate: 1");
    verify(&pipeline);
}

pub fn members_share_one_scale(attach: Attach) {
    let mut pipeline = Pipeline::new(
        attach,
        "CREATE TABLE part_a (id int PRIMARY KEY, early numeric, late numeric);
         CREATE TABLE part_b (LIKE part_a INCLUDING ALL);
         INSERT INTO part_a VALUES (1, 1.5, 2.5); INSERT INTO part_b VALUES (1, 0.1234567891, 3);",
    );
    if !pipeline.target.merges_tables() || !pipeline.target.retypes_merged_columns() {
        return;
    }
    pipeline.override_tables(json!([{"name": "public.part_*", "mergeInto": "merged"}]));
    for changes in ["", "INSERT INTO part_a VALUES (2, 1, 1e-10); INSERT INTO part_b VALUES (2, 12345678, 0.25)"] {
        pipeline.replicate(changes, &[]);
        pipeline.compare_member("part_a").and(pipeline.compare_member("part_b")).unwrap();
    }
    verify(&pipeline);
}

pub fn arrays_arrive_as_lists_or_name_their_fix(attach: Attach) {
    let row = |id: u32| {
        format!(
            r#"INSERT INTO lists VALUES ({id}, '{{1,-2}}', '{{"a b","","NULL","q\"\\,{{}}",é}}', '{{1.50,-20}}', '{{t,f}}',
               '{{0.1,1e300}}', '{{2024-02-29}}', '{{"2024-02-29 10:00:00.000001+00"}}', '{{"1969-12-31 23:59:59.5"}}',
               '{{00112233-4455-6677-8899-aabbccddeeff}}', '{{"\\x00ff"}}'),
               ({id} + 1, {});"#,
            ["'{}'"; 10].join(", ")
        )
    };
    let mut pipeline = Pipeline::new(
        attach,
        &format!(
            "CREATE TABLE lists (id int PRIMARY KEY, small smallint[], tags text[], amounts numeric[], flags bool[],
                 floats float8[], days date[], moments timestamptz[], clocks timestamp[], uuids uuid[], blobs bytea[]); {}
             CREATE TABLE bag (n int, tags text[]); ALTER TABLE bag REPLICA IDENTITY FULL;
             INSERT INTO bag VALUES (1, '{{a}}'), (1, '{{a}}'), (1, '{{b}}');
             CREATE TABLE nulls (id int PRIMARY KEY, items int[]); INSERT INTO nulls VALUES (1, NULL), (2, '{{NULL,1}}');
             CREATE TABLE shapes (id int PRIMARY KEY, items int[]); INSERT INTO shapes VALUES (1, '{{1}}');",
            row(1)
        ),
    );
    pipeline.replicate("", &["lists", "bag", "nulls", "shapes"]);
    pipeline.replicate(
        &(row(3)
            + "DELETE FROM lists WHERE id = 2; UPDATE lists SET amounts = '{0.0000000001}' WHERE id = 3;
         DELETE FROM bag WHERE ctid = '(0,1)'; INSERT INTO nulls VALUES (3, NULL), (4, '{}')"),
        &["lists", "bag", "nulls"],
    );
    if !pipeline.target.only_appends() {
        pipeline.replicate("ALTER TABLE lists ADD filled text[] DEFAULT '{x,\"y z\"}', ADD unset int[]", &["lists"]);
    }
    verify(&pipeline);
    if !pipeline.target.has_lists() {
        return;
    }
    pipeline.river.source.sql("INSERT INTO shapes VALUES (2, '{{1,2},{3,4}}'), (3, '[0:1]={1,2}')");
    pipeline.river.once_fails(&["several dimensions"]);
    pipeline.override_tables(json!([fix_for(&pipeline, "shapes", "several dimensions")]));
    pipeline.river.once();
    // One reader cannot combine files that have a list with files that have text.
    if !pipeline.target.only_appends() {
        pipeline.assert_equal(&["shapes"]);
    }
}
