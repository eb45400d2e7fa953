//! A poll by cursor delivers each row once, even if it ties with the cursor or commits after the cursor has passed it.

use serde_json::{Value, json};

use super::{
    Server, TestSource, TwoPhaseCommit,
    pipeline::{SourcePipeline, values},
};

/// A table for each mode with a cursor that the source supports, with its `extract`.
fn tables_by_mode<S: TestSource>() -> Vec<(&'static str, Value)> {
    let by_both =
        json!({"mode": "IncrementingTimestamp", "timestampColumn": "at", "incrementingColumns": ["id"], "delay": "0s"});
    let mut tables = vec![
        ("by_time", json!({"mode": "DeltaTimestamp", "timestampColumn": "at", "delay": "0s"})),
        ("by_both", by_both),
        ("by_count", json!({"mode": "UniqueIncrementing", "incrementingColumns": ["id"]})),
    ];
    if S::CAPABILITIES.has_row_transaction_ids {
        tables.push(("by_xmin", json!({"mode": "Xmin"})));
    }
    tables
}

pub fn ties_and_late_commits_arrive_exactly_once<S: TestSource>() {
    let tables = tables_by_mode::<S>();
    let for_each_table =
        |sql: &str| tables.iter().map(|(table, _)| format!("{};", sql.replace("TBL", table))).collect::<String>();
    let insert = |name: &str| for_each_table(&format!("INSERT INTO TBL (name) VALUES ('{name}')"));
    let setup = for_each_table(&format!(
        "CREATE TABLE TBL (id serial PRIMARY KEY, name text, at {});
         INSERT INTO TBL (name, at) VALUES {};
         CREATE VIEW TBL_view AS SELECT * FROM TBL",
        S::INSERT_TIME,
        values(0..300, |_| "'old', '2020-01-01'".into())
    ));
    let mut river = SourcePipeline::<S>::new(Server::WithoutLog, &setup);

    // Every mode but Xmin also polls a view of its table.
    let (mut names, mut entries) = (Vec::new(), Vec::new());
    for (table, extract) in &tables {
        let suffixes: &[&str] = if extract["mode"] == "Xmin" { &[""] } else { &["", "_view"] };
        for suffix in suffixes {
            let name = format!("{table}{suffix}");
            entries.push(json!({"name": river.qualified(&name), "key": ["id"], "extract": extract}));
            names.push(name);
        }
    }
    entries.push(json!({"name": river.qualified("by_*"), "extract": {"every": "200ms"}}));
    let all: Vec<_> = names.iter().map(String::as_str).collect();
    river.set("tables", entries).set("target.loadingMode", "AppendOnly").once();
    river.replicate(&for_each_table("INSERT INTO TBL (name, at) VALUES ('tie', '2020-01-01')"), &all);

    let nested = format!("{} SAVEPOINT s; {} RELEASE SAVEPOINT s", insert("late"), insert("nested"));
    let late = river.source.open_transaction(&nested);
    river.replicate(&insert("overtakes"), &all);
    river.replicate(&insert("overtakes again"), &all);
    S::commit(late);
    river.replicate("", &all);
    river.replicate("", &all);
    assert_eq!(river.target.sql("SELECT DISTINCT __op FROM by_count ORDER BY 1"), "insert\nsnapshot");

    if let Some(TwoPhaseCommit { begin, prepare, commit }) = S::CAPABILITIES.two_phase_commit {
        river.source.execute(&format!("{begin}; {} {prepare}", insert("prepared")));
        river.replicate(&insert("overtakes"), &all);
        river.replicate(commit, &all);
    }

    // A transaction that is open during a resync is not missed either.
    let late = river.source.open_transaction(&insert("late"));
    river.source.execute(&insert("overtakes"));
    river.set("target.loadingMode", "UpsertMerge");
    river.cli(&["history", "restart", "*.*", "--discard-history"]).expect(0, &[]);
    river.assert_equal(&all);
    S::commit(late);
    river.replicate("", &all);
}
