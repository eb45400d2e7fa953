//! SQL steps on a warehouse, in SQL that all of them take.

use serde_json::json;

use super::Logic;
use crate::warehouses::StandIn;

const STEPS: &str = r#"
variables: {odd: "it's \\ \"é\"; --"}
steps:
  - {name: refresh, river: {name: test}}
  - {name: regions, sql: SELECT DISTINCT region FROM shop.orders ORDER BY region, into: {variable: regions}}
  - name: each
    loop:
      over: regions
      as: region
      steps:
        - name: totals
          sql: SELECT region, COUNT(*) AS orders MORE FROM shop.orders WHERE region = {{region}} GROUP BY region;
          into: {table: mart.totals, key: [region]}
  - name: log
    sql: "SELECT {{run.number}} AS run, {{odd}} AS odd FROM shop.orders WHERE id = 1 AND {{run.start}} > {{run.lastSuccess}}"
    into: {table: mart.log, loadingMode: AppendOnly}
  - name: script
    sql: |
      INSERT INTO mart.log (run, odd) VALUES (0, 'a;b');
      INSERT INTO mart.log (run, odd) VALUES (0, '<{{odd}}>'); -- The end.
  - name: python
    python:
      inputs: [totals]
      script: |
        import datetime, decimal
        assert open(tailrace.inputs["totals"], "rb").read(4) == b"PAR1"
        rows = [(region, decimal.Decimal("1.25"), datetime.date(2030, 1, 2)) for region in tailrace.variables["regions"]]
        tailrace.return_table(rows, columns=["region", "share", "since"])
    into: {table: mart.shares}
"#;

pub fn steps(vendor: &'static str) {
    let (stand_in, mut logic) = (StandIn::start(vendor), Logic::new("steps: []"));
    stand_in.set_as_target(&mut logic.river);
    logic.with_river = true;
    // Firebolt has one schema, so a table's name begins with that of its own.
    let own = |sql: &str| {
        let joint = if vendor == "firebolt" { "_" } else { "." };
        ["FROM shop", "FROM mart", "INTO mart"]
            .iter()
            .fold(sql.to_owned(), |sql, it| sql.replace(&format!("{it}."), &format!("{it}{joint}")))
    };
    let rows = |query: &str| {
        let mut rows: Vec<_> = stand_in.sql(&own(query)).lines().map(String::from).collect();
        rows.sort();
        rows
    };
    logic.write(&own(STEPS).replace("MORE", ""));
    // The sixth task is `log`, which the receipt must keep from appending twice.
    logic.crash_after(6, &["run", "daily", "--once"]);
    logic.cli(&["run", "daily", "--once"]).expect(0, &["Run 1 succeeded"]);
    let odd = r#"it's \ "é"; --"#;
    assert_eq!(rows("SELECT run, odd FROM mart.log"), [format!("0|<{odd}>"), "0|a;b".into(), format!("1|{odd}")]);
    assert_eq!(logic.step("totals")["rows"], 3);

    logic.river.source.sql("UPDATE orders SET region = 'EU' WHERE region = 'US'");
    logic.write(&own(STEPS).replace("MORE", ", MAX(id) AS newest"));
    logic.cli(&["run-now", "daily"]).expect(0, &[]);
    let totals = || rows("SELECT region, orders, newest FROM mart.totals");
    assert_eq!(totals(), ["EU|3|4", "O'Hare|1|3", "US|1|"]);
    assert_eq!(rows("SELECT region FROM mart.shares WHERE share = 1.25 AND since IS NOT NULL"), ["EU", "O'Hare"]);
    assert_eq!(rows("SELECT run FROM mart.log WHERE run > 0"), ["1", "2"]);

    for (sql, words) in [
        ("SELECT region, id AS orders FROM shop.orders", "the same region"),
        ("SELECT NULLIF(region, 'EU') AS region FROM shop.orders", "NULL in its key"),
        ("SELECT region FROM shop.absent", "answered: "),
    ] {
        let step = json!({"name": "bad", "sql": own(sql), "into": {"table": "mart.totals", "key": ["region"]}});
        logic.write(&json!({"steps": [step]}).to_string());
        logic.cli(&["run-now", "daily"]).expect(1, &["step bad", words]);
    }
    assert_eq!(totals(), ["EU|3|4", "O'Hare|1|3", "US|1|"]);
}
