//! Wrong manifests, and steps that fail.

use serde_json::{Value, json};

use super::{Logic, ORDERS};

#[test]
fn what_is_sure_to_fail_is_refused_before_anything_runs() {
    let sql = |text: &str| json!({"name": "s", "sql": text});
    let into = |into: Value| json!({"name": "s", "sql": "SELECT 1", "into": into});
    let within = |depth, step| json!({"name": format!("n{depth}"), "sequence": {"steps": [step]}});
    let each = |name: &str, step| json!({"name": name, "loop": {"over": "many", "as": name, "steps": [step]}});
    let setter = json!({"name": "a", "sql": "SELECT 1", "into": {"variable": "x"}});
    let many: Vec<_> = (0..200).map(|at| json!({"name": format!("s{at}"), "sql": "SELECT 1"})).collect();
    let logic = Logic::new("steps: []");
    for (step, words) in [
        (sql("SELECT {{treshold}}"), ["spec.steps[1].sql: unknown variable treshold", "Did you mean threshold?"]),
        (sql("SELECT {{run.end}}"), ["one of its fields", "lastSuccess"]),
        (sql("SELECT {{threshold | raw}}"), ["unknown filter | raw", "name"]),
        (sql(r#"SELECT 1 AS "{{threshold}}""#), ["Step s", "{{threshold | name}}"]),
        (
            json!({"name": "p", "parallel": {"steps": [setter, sql("SELECT {{x}}")]}}),
            ["parallel.steps[1].sql", "variable x"],
        ),
        (within(1, json!({"name": "first", "sql": "SELECT 1"})), ["sequence.steps[0].name", "is also named first"]),
        (within(1, json!({"name": "s", "sqll": "SELECT 1"})), ["sequence.steps[0].sqll", "Did you mean sql?"]),
        (within(1, json!({"name": "s"})), ["sequence.steps[0]", "exactly one of sql"]),
        (json!({"name": "s", "sql": "SELECT 1", "river": {"name": "r"}}), ["spec.steps[1]", "exactly one of sql"]),
        ((0..8).fold(sql("SELECT 1"), |step, depth| within(depth, step)), ["at most 8 deep", "Move"]),
        (json!({"name": "p", "sequence": {"steps": many}}), ["at most 200 steps", "split"]),
        (each("outer", each("inner", sql("SELECT 1"))), ["10201 times", "10000"]),
        (into(json!({"table": "totals"})), ["into.table", "schema.table"]),
        (into(json!({"table": "a.b", "loadingMode": "UpsertMerge"})), ["into", "needs key"]),
        (into(json!({"file": "../state.csv"})), ["into.file", "relative"]),
        (into(json!({"variable": "run"})), ["into.variable", "cannot be run"]),
        (json!({"name": "s", "sql": "SELECT 1; SELECT 2", "into": {"table": "a.b"}}), ["Step s", "one query"]),
        (json!({"name": "s", "python": {"script": "pass", "inputs": ["first"]}}), ["python.inputs", "no earlier step"]),
        (
            json!({"name": "s", "python": {"script": "pass", "envFrom": [{"secretRef": {"name": "gone"}}]}}),
            ["Secret", "gone"],
        ),
        (json!({"name": "s", "river": {"name": "gone"}}), ["River gone", "not in the files"]),
    ] {
        let steps = json!([{"name": "first", "sql": "CREATE TABLE ran ()"}, step]);
        logic.write(&json!({"variables": {"threshold": 1, "many": vec![0; 101]}, "steps": steps}).to_string());
        logic.cli(&["run", "--once"]).expect(2, &words);
    }
    logic.write("{schedule: '0 2 * * *', timeZone: Mars/Base, steps: [{name: s, sql: CREATE TABLE ran ()}]}");
    logic.cli(&["run"]).expect(2, &["timeZone"]);
    assert!(!logic.target().has_table("ran"));
}

#[test]
fn a_failed_step_changes_no_table_and_stops_what_follows() {
    let logic = Logic::new("steps: []");
    let target = logic.target();
    target.sql(&format!("{ORDERS} CREATE TABLE kept (n int CHECK (n < 3)); INSERT INTO kept VALUES (0)"));
    let into = |sql: &str, into: Value| json!({"name": "bad", "sql": sql, "into": into});
    let fail = json!({"when": {"left": 1, "operator": "Equals", "right": 1}, "action": "Fail"});
    let looping = json!([
        into("SELECT generate_series(1, 10001)", json!({"variable": "all"})),
        {"name": "long", "loop": {"over": "all", "as": "n", "steps": [{"name": "turn", "sql": "DELETE FROM kept"}]}},
    ]);
    for (step, words) in [
        (
            json!({"name": "bad", "sql": "DELETE FROM kept; SELECT * FROM absent"}),
            ["step bad", r#"relation "absent" does not"#],
        ),
        (into("SELECT id AS n, 1 AS more FROM orders", json!({"table": "public.kept"})), ["step bad", "kept_n_check"]),
        (into("SELECT 1 AS n FROM orders", json!({"table": "public.kept", "key": ["n"]})), ["Two rows", "the same n"]),
        (
            into("SELECT 1 AS n", json!({"table": "public.kept", "key": ["id"]})),
            ["no column id", "from its columns: n"],
        ),
        (into("DELETE FROM kept RETURNING n", json!({"variable": "gone"})), ["step bad", "read-only"]),
        (into("SELECT 'infinity'::date AS day", json!({"file": "a.parquet"})), ["column day", "Cast"]),
        (
            json!({"name": "bad", "sql": "DELETE FROM kept; SELECT pg_sleep(600)", "timeout": "1s"}),
            ["step bad", "timed out after 1s"],
        ),
        (json!({"name": "bad", "condition": {"branches": [fail]}}), ["step bad", "action is Fail"]),
        (json!({"name": "both", "sequence": {"steps": looping}}), ["step long", "10001 times"]),
    ] {
        let sibling = json!({"name": "sibling", "sql": "SELECT 1"});
        let steps = json!([
            {"name": "all", "parallel": {"maxParallel": 1, "steps": [step, sibling]}},
            {"name": "after", "sql": "DELETE FROM kept"},
        ]);
        logic.write(&json!({"steps": steps}).to_string());
        logic.fails(&words);
        assert_eq!(target.sql("TABLE kept"), "0");
        let status = logic.status();
        let states = ["all", "sibling", "after"].map(|name| super::step(&status, name)["state"].clone());
        assert_eq!(states, ["Failed", "Succeeded", "Skipped"]);
        assert_eq!([&status["phase"], &status["conditions"][0]["reason"]], ["Failed", "RunFailed"]);
    }
    assert_eq!(
        target
            .sql("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"),
        "0"
    );

    logic.write("steps: [{name: good, sql: SELECT 1}]");
    assert_eq!(logic.status()["conditions"][0]["status"], "True");
    logic.once();
    logic.once();
    let status = logic.status();
    let numbers: Vec<_> = status["history"].as_array().unwrap().iter().map(|run| run["number"].clone()).collect();
    assert_eq!(numbers, (2..=11).rev().collect::<Vec<_>>());
    assert_eq!([&status["runsFailed"], &status["runsSucceeded"]], [9, 2]);
    let failures = logic.cli(&["activity", "--severity", "Critical", "-o", "json"]).expect(0, &["kept_n_check"]).said();
    assert_eq!(failures.trim().lines().count(), 9);
}

#[test]
fn a_container_that_is_tried_again_repeats_no_finished_step() {
    let logic = Logic::new(
        r#"
variables: {items: [1, 2]}
steps:
  - name: each
    retries: 1
    retryDelay: 1ms
    loop:
      over: items
      as: item
      steps:
        - {name: add, sql: "SELECT {{item}} AS item", into: {table: public.added, loadingMode: AppendOnly}}
        - {name: flaky, sql: "SELECT 1 / (nextval('tries') NOT IN (2, 3, 4))::int", retries: 1, retryDelay: 1ms}
"#,
    );
    logic.target().sql("CREATE SEQUENCE tries");
    assert!(logic.once().contains("flaky (item 2) failed"));
    assert_eq!(logic.target().sql("TABLE added ORDER BY 1"), "1\n2");
    assert_eq!(
        [&logic.step("add")["rows"], &logic.step("flaky")["retries"], &logic.step("each")["retries"]],
        [2, 2, 1]
    );
}
