//! SQL steps, containers and variables.

use std::fs;

use serde_json::json;

use super::{Logic, ORDERS};
use crate::rig::{assert_says, duckdb};

#[test]
fn the_sample_loads_its_river_and_builds_its_mart() {
    let sample = include_str!("../../config/samples/logic-river.yaml").replace("{name: shop}", "{name: test}");
    let mut logic = Logic::new("steps: []");
    logic.river.set("target.schema", "shop");
    logic.with_river = true;
    logic.write(sample.split_once("\nspec:\n").unwrap().1);
    // Only its River step loads here.
    logic.cli(&["run", "daily", "--once"]).expect(0, &["score| 2 regions are above the threshold"]);
    let target = logic.target();
    assert_eq!(target.sql("TABLE mart.totals ORDER BY 1"), "EU|2|110.50\nO'Hare|1|300.00\nUS|1|9.00");
    assert_eq!(target.sql("TABLE mart.ranks ORDER BY 1"), "1|O'Hare\n2|EU");
    let exported = duckdb(&logic.zone("files"), "SELECT sum(amount), typeof(min(amount)) FROM 'totals.parquet'");
    assert_eq!(exported.unwrap(), "419.50|DECIMAL(38,2)");

    logic.river.source.sql("INSERT INTO orders VALUES (5, 'US', 1000)");
    logic.cli(&["run-now", "daily"]).expect(0, &["Run 2 succeeded"]);
    assert_eq!(target.sql("TABLE mart.ranks ORDER BY 1"), "1|US\n2|O'Hare\n3|EU");
    let totals = logic.step("totals");
    assert_eq!([&totals["state"], &totals["times"], &totals["rows"]], [&json!("Succeeded"), &json!(3), &json!(3)]);
    let shown = logic.cli(&["status"]).said();
    assert_says(&shown, &["River test:", "LogicRiver daily: Succeeded, run 2, 10/10 steps", "Output of score:"]);
    let tree = shown.lines().skip_while(|line| !line.starts_with("publish")).take(5);
    let names: Vec<_> = tree.map(|line| line.chars().take(12).collect::<String>().trim_end().to_owned()).collect();
    assert_eq!(names, ["publish", "├─ export", "└─ rank", "   ├─ large", "   └─ score"]);
}

#[test]
fn a_variable_is_a_value_wherever_it_stands() {
    let logic = Logic::new(
        r#"
variables:
  odd: "it's \\' \"$$ -- /* {{minus}}; é\n"
  minus: -5
  columns: [id, 'a "b"']
  ids: [1, 3]
  none: []
  row: {part: "x.Y/z"}
steps:
  - name: wide
    sql: SELECT 12345678901234567890.123456789 AS n, DATE '2030-01-31' AS day, NULL AS nothing
    into: {variable: wide}
  - name: values
    sql: |
      SELECT {{odd}} AS bare, '<é{{odd}}''>' AS quoted, 1-{{ minus }} AS six, '{{1,2},{3,4}}'::int[] AS braces,
             {{wide.n}} AS n, {{wide.day}} + 1 AS day, {{wide.nothing}}::int AS nothing, 3 IN ({{ids}}) AS found,
             (3 IN ({{none}})) IS TRUE AS lost, {{run.start}} - {{run.lastSuccess}} > interval '1 year' AS first;
      -- {{commented}}
    into: {table: 'Mart."Odd {{row.part}}"'}
  - name: script
    sql: |
      CREATE TABLE {{row.part | name}} (id int, "a ""b""" text);
      DO $$ BEGIN INSERT INTO {{row.part | name}} ({{columns | name}}) VALUES ({{run.number}}, {{odd}}); END $$;
  - {name: outside-a-transaction, sql: "VACUUM {{row.part | name}}"}
  - {name: csv, sql: "SELECT '' AS empty, NULL AS n, 'a,\"' AS t, true AS b", into: {file: "by/{{row.part}}.csv"}}
  - {name: lines, sql: "SELECT {{wide.n}} AS n, 'NaN'::float AS f", into: {file: a.jsonl}}
"#,
    );
    logic.once();
    let odd = "it's \\' \"$$ -- /* {{minus}}; é\n";
    let wanted =
        format!("{odd}|<é{odd}'>|6|{{{{1,2}},{{3,4}}}}|12345678901234567890.123456789|2030-02-01|<null>|t|f|t");
    assert_eq!(logic.target().sql(r#"TABLE mart."Odd x.Y/z""#), wanted);
    assert_eq!(logic.target().sql(r#"SELECT *, 0 FROM "x.Y/z""#), format!("1|{odd}|0"));
    let file = |path| fs::read_to_string(logic.zone(path)).unwrap();
    assert_eq!(file("files/by/x.Y%2Fz.csv"), "\"empty\",\"n\",\"t\",\"b\"\n\"\",,\"a,\"\"\",true\n");
    assert_eq!(file("files/a.jsonl"), "{\"n\":12345678901234567890.123456789,\"f\":\"NaN\"}\n");
}

#[test]
fn each_loading_mode_keeps_what_it_should() {
    let spec = |more: &str| {
        format!(
            r#"
steps:
  - name: merged
    sql: SELECT region, sum(amount) AS amount {more} FROM orders GROUP BY region
    into: {{table: mart.merged, key: [region]}}
  - name: appended
    sql: SELECT {{{{run.number}}}} AS run, id FROM orders WHERE at > {{{{run.lastSuccess}}}}
    into: {{table: mart.appended, loadingMode: AppendOnly}}
  - name: from-itself
    sql: SELECT n + 1 AS n FROM counter
    into: {{table: public.counter, loadingMode: Overwrite}}
"#
        )
    };
    let logic = Logic::new(&spec(""));
    let target = logic.target();
    target.sql(&format!(
        "{ORDERS} ALTER TABLE orders ADD at timestamptz DEFAULT now(); INSERT INTO orders VALUES (5, NULL, 1);
         CREATE TABLE counter AS SELECT 0 AS n; CREATE VIEW seen AS TABLE counter"
    ));
    logic.once();
    target.sql("DELETE FROM orders WHERE region = 'US'; INSERT INTO orders VALUES (6, NULL, 2), (7, 'Asia', 3)");
    logic.write(&spec(", count(*) AS n"));
    logic.once();
    let merged = "Asia|3.00|1\nEU|110.50|2\nO'Hare|300.00|1\nUS|9.00|<null>\n<null>|3.00|2";
    assert_eq!(target.sql("TABLE mart.merged ORDER BY 1"), merged);
    assert_eq!(target.sql("SELECT run, count(*) FROM mart.appended GROUP BY 1 ORDER BY 1"), "1|5\n2|2");
    assert_eq!(target.sql("TABLE seen"), "2");
    assert_eq!(target.sql("SELECT DISTINCT run FROM _tailrace.logic_steps"), "2");
}

#[test]
fn conditions_compare_numbers_as_numbers_and_times_as_times() {
    let cases = [
        (json!("{{nine}}"), "LessThan", json!("10"), true),
        (json!("{{nine}}"), "Equals", json!("9.00"), true),
        (json!("-10"), "GreaterThan", json!(-9.5), false),
        (json!("1e3"), "GreaterThanOrEqual", json!(1000), true),
        (json!("0.05"), "LessThanOrEqual", json!("0.0499"), false),
        (json!("9007199254740993"), "NotEquals", json!("9007199254740992"), true),
        (json!("n{{nine}}"), "LessThan", json!("n10"), false),
        (json!("{{run.lastSuccess}}"), "Equals", json!("1970-01-01T01:00:00+01:00"), true),
        (json!("{{run.start}}"), "GreaterThan", json!("2020-01-01"), true),
        (json!("{{none}}"), "LessThan", json!(1), false),
        (json!("{{none}}"), "IsEmpty", json!(null), true),
        (json!("{{yes}}"), "Equals", json!("true"), true),
    ];
    let note =
        |name: String, value: String| json!([{"name": name, "sql": format!("INSERT INTO taken VALUES ({value})")}]);
    let conditions = cases.iter().enumerate().map(|(at, (left, operator, right, _))| {
        let when = json!({"left": left, "operator": operator, "right": right});
        let branch = json!({"when": when, "steps": note(format!("yes{at}"), format!("{at}, true"))});
        let otherwise = json!({"steps": note(format!("no{at}"), format!("{at}, false"))});
        json!({"name": format!("if{at}"), "condition": {"branches": [branch], "else": otherwise}})
    });
    let never = json!({"when": {"left": 1, "operator": "Equals", "right": 2}});
    let stop = json!({"name": "gate", "condition": {"branches": [never], "else": {"action": "Stop"}}});
    let steps: Vec<_> = conditions.chain([stop, json!({"name": "after", "sql": "DROP TABLE taken"})]).collect();
    let logic = Logic::new(&json!({"variables": {"nine": 9, "none": [], "yes": true}, "steps": steps}).to_string());
    logic.target().sql("CREATE TABLE taken (at int, holds bool)");
    assert_says(&logic.once(), &["stopped by step gate"]);
    let wanted: String = cases.iter().map(|case| if case.3 { 't' } else { 'f' }).collect();
    assert_eq!(logic.target().sql("SELECT holds FROM taken ORDER BY at").replace('\n', ""), wanted);
    assert_eq!([&logic.step("after")["state"], &logic.step("no0")["state"]], ["Skipped", "Skipped"]);
}

#[test]
fn parallel_steps_run_together_and_no_more_than_allowed() {
    let waiter = |name| json!({"name": name, "sql": "SELECT pg_advisory_xact_lock_shared(7)"});
    let steps = ["a", "b", "c"].map(waiter);
    let logic =
        Logic::new(&json!({"steps": [{"name": "all", "parallel": {"maxParallel": 2, "steps": steps}}]}).to_string());
    let gate = logic.target().begin("SELECT pg_advisory_xact_lock(7)");
    let mut run = logic.start(&["run", "--once"]);
    let waiting = "SELECT count(*) FROM pg_locks l, pg_database d
                   WHERE NOT granted AND objid = 7 AND l.database = d.oid AND datname = current_database()";
    logic.target().await_answer(waiting, "2");
    let status = logic.await_status(|status| super::step(status, "b")["state"] == "Running");
    assert_eq!([&status["phase"], &super::step(&status, "c")["state"]], ["Running", "Pending"]);
    gate.commit();
    assert!(run.wait().success());
    assert_eq!(logic.status()["run"]["stepsDone"], "4/4");
}
