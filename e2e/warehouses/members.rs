//! `mergeInto` on a warehouse.

use serde_json::json;

use super::attach;
use crate::{
    conformance::Trial,
    rig::{LARGE, River},
};

/// A table of each name for each loading mode.
fn for_each(script: &str) -> String {
    ["hard", "soft", "log", "bag"].map(|kind| format!("{};", script.replace("KIND", kind))).concat()
}

pub fn each_member_keeps_to_its_own_rows(vendor: &'static str) {
    let tables = for_each(
        "CREATE TABLE KIND_east (id int PRIMARY KEY, n int, body text);
         CREATE TABLE KIND_west (own text, id int PRIMARY KEY, n int8, body text);
         INSERT INTO KIND_east SELECT g, g, large(g) FROM generate_series(1, 4) g;
         INSERT INTO KIND_west SELECT 'own', g, g * 10000000000, 'west' FROM generate_series(1, 4) g",
    );
    let keyless = ["east", "west"]
        .map(|side| format!("ALTER TABLE bag_{side} DROP CONSTRAINT bag_{side}_pkey, REPLICA IDENTITY FULL;"));
    let mut trial =
        Trial::new(&|river: &mut River| attach(vendor, river), &format!("{LARGE} {tables} {}", keyless.concat()));
    let rules = |columns: serde_json::Value| {
        json!([
            {"name": "public.*", "columns": columns},
            {"name": "public.hard_*", "mergeInto": "hard"},
            {"name": "public.soft_*", "mergeInto": "soft", "deletes": "Soft"},
            {"name": "public.log_*", "mergeInto": "history", "loadingMode": "AppendOnly"},
            {"name": "public.bag_*", "mergeInto": "bag"},
        ])
    };
    let next = json!({"name": "later", "expression": "id + 1", "type": "bigint"});
    let retypes = trial.subject.retypes_merged_columns();
    trial.refine(rules(if retypes { json!([next]) } else { json!([next, {"name": "n", "type": "bigint"}]) }));
    if !trial.subject.merges_tables() {
        trial.river.cli(&["run", "--once"]).expect(2, &["mergeInto"]);
        return;
    }
    let follow = |trial: &Trial, changes: &str| {
        trial.follow(&for_each(changes), &[]);
        trial.river.cli(&["verify"]).expect(0, &[]);
    };
    follow(&trial, "");
    follow(
        &trial,
        "UPDATE KIND_east SET n = 0 WHERE id = 1; DELETE FROM KIND_west WHERE id = 1; UPDATE KIND_west SET n = 5 WHERE id = 2",
    );
    follow(&trial, "TRUNCATE KIND_east; INSERT INTO KIND_east VALUES (2, 2, 'after')");
    follow(
        &trial,
        "ALTER TABLE KIND_east ADD extra int DEFAULT 3;
         ALTER TABLE KIND_west RENAME body TO title; ALTER TABLE KIND_west DROP own",
    );
    assert!(!trial.river.logs().contains("loaded again"), "{}", trial.river.logs());
    let members =
        |east: usize, west: usize, kind: &str| format!("public.{kind}_east: {east}, public.{kind}_west: {west}");
    assert_eq!(trial.tally("hard_east", "__source"), members(1, 3, "hard"));
    assert_eq!(trial.tally("soft_east", "__source"), members(4, 4, "soft"));
    assert_eq!(trial.tally("log_east", "__source"), members(7, 6, "log"));
    assert_eq!(trial.tally("bag_east", "__source"), members(1, 3, "bag"));
    assert_eq!(trial.tally("hard_east", "later"), "3: 2, 4: 1, 5: 1");
    assert_eq!(
        trial
            .rows("hard_east")
            .iter()
            .filter(|row| row["body"].is_some() || row.get("own").is_some_and(Option::is_some))
            .count(),
        1
    );

    trial.refine(rules(json!([next, {"name": "n", "hash": {}}])));
    if !retypes {
        trial.river.once_fails(&["column n", "drop the table"]);
        return;
    }
    follow(&trial, "DELETE FROM KIND_west WHERE id = 4");
    assert!(trial.rows("log_east").iter().all(|row| row["n"].as_ref().is_none_or(|hash| hash.len() == 64)));
}
