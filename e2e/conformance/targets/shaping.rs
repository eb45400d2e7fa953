//! The part of shaping that is left to a connector: `type`, `expression` and `mergeInto`.

use serde_json::json;

use super::{Attach, Pipeline};
use crate::rig::LARGE;

const SETUP: &str = "
    CREATE TABLE orders (id int PRIMARY KEY, price int, qty int, due date, body text);
    INSERT INTO orders SELECT g, g * 10, g, 'infinity', large(g) FROM generate_series(1, 4) g;
    CREATE SCHEMA expected;
    CREATE VIEW expected.plain AS SELECT id, price, qty AS quantity, due::text, body FROM orders;
    CREATE VIEW expected.calculated AS SELECT *, price * quantity AS total FROM expected.plain;
    CREATE TABLE east (id int PRIMARY KEY, n int, name text);
    CREATE TABLE west (id int PRIMARY KEY, n bigint, name text, own text);
    INSERT INTO east SELECT g, g, 'east' FROM generate_series(1, 4) g;
    INSERT INTO west SELECT g, g * 10000000000, 'west', 'own' FROM generate_series(1, 4) g;";

const CHANGES: &str = "
    UPDATE orders SET qty = 7 WHERE id = 1; DELETE FROM orders WHERE id = 2; INSERT INTO orders VALUES (5, 2, 3);
    UPDATE east SET name = 'changed' WHERE id = 1; DELETE FROM west WHERE id = 1;
    TRUNCATE east; INSERT INTO east VALUES (2, 2, 'after');
    CREATE TABLE coast (id int PRIMARY KEY, n int, name text); INSERT INTO coast VALUES (1, 1, 'coast')";

pub fn rules_apply_or_are_refused(attach: Attach) {
    let mut pipeline = Pipeline::new(attach, &format!("{LARGE} {SETUP}"));
    let (calculates, merges) = (pipeline.target.calculates(), pipeline.target.merges_tables());
    let one_type =
        Vec::from_iter((!pipeline.target.retypes_merged_columns()).then(|| json!({"name": "n", "type": "bigint"})));
    let rules = |calculates: bool, merges: bool| {
        let mut columns =
            vec![json!({"name": "qty", "targetName": "quantity"}), json!({"name": "due", "type": "text"})];
        columns
            .extend(calculates.then(|| json!({"name": "total", "expression": "price * quantity", "type": "bigint"})));
        let members = merges.then_some("compass");
        json!([
            {"name": "public.orders", "columns": columns},
            {"name": "public.*st", "mergeInto": members, "columns": one_type},
        ])
    };
    for (refused, word) in [((true, merges), "expression"), ((calculates, true), "mergeInto")] {
        if refused != (calculates, merges) {
            pipeline.override_tables(rules(refused.0, refused.1));
            pipeline.river.cli(&["run", "--once"]).expect(2, &[word]);
        }
    }
    pipeline.override_tables(rules(calculates, merges));

    let replicate = |pipeline: &Pipeline, changes: &str, members: &[&str]| {
        pipeline.replicate(changes, &[]);
        pipeline.compare("orders", if calculates { "expected.calculated" } else { "expected.plain" }).unwrap();
        for member in members.iter().filter(|_| merges) {
            pipeline.compare_member(member).unwrap();
        }
    };
    // Two members arrive in one load, and a third in a later one.
    pipeline.river.tune("INSTALLS_TOGETHER", 3);
    replicate(&pipeline, "", &["east", "west"]);
    pipeline.river.tune("INSTALLS_TOGETHER", 0);
    let members = &["east", "west", "coast"];
    replicate(&pipeline, CHANGES, members);
    replicate(
        &pipeline,
        "ALTER TABLE west ALTER n TYPE bigint USING n + 1; ALTER TABLE east ADD extra int DEFAULT 3; UPDATE east SET n = 5",
        members,
    );
    if !pipeline.target.only_appends() {
        // In one load, a member takes up the column that the next one gives up.
        pipeline.capture("ALTER TABLE east ADD own text DEFAULT 'mine'; ALTER TABLE west DROP own");
        replicate(&pipeline, "", members);
        replicate(&pipeline, "ALTER TABLE east RENAME name TO title; UPDATE west SET n = 0", members);
    }
}
