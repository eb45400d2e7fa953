//! What warehouses must do beyond the conformance suite.

use std::rc::Rc;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::StandIn;
use crate::{
    conformance::Trial,
    rig::{CHANGES, ITEMS, LARGE, River, eventually, holds},
};

pub const TABLES: &[&str] = &["items", "history", "bag"];

pub fn on_each(script: &str) -> String {
    TABLES.iter().map(|table| script.replace("items", table)).collect()
}

pub fn begin(vendor: &'static str, more: &str) -> (Trial, Rc<StandIn>) {
    let stand_in = Rc::new(StandIn::start(vendor));
    let attach = |river: &mut River| {
        stand_in.aim(river);
        Box::new(stand_in.clone()) as _
    };
    let keyless = "ALTER TABLE bag DROP CONSTRAINT bag_pkey, REPLICA IDENTITY FULL;";
    let mut trial = Trial::new(&attach, &format!("{} {keyless} {more}", on_each(ITEMS)));
    trial.refine(json!([{"name": "public.history", "loadingMode": "AppendOnly"}]));
    (trial, stand_in)
}

/// As the vendor's SQL names a table of the schema `shop`.
pub fn named(vendor: &str, table: &str) -> String {
    if vendor == "firebolt" { format!("shop_{table}") } else { format!("shop.{table}") }
}

#[track_caller]
fn assert_tidy(stand_in: &StandIn) {
    let tables = stand_in.ask("tables", "tailrace".into());
    let is_journal =
        |name: &Value| ["positions_", "snapshots_"].iter().any(|kind| name.as_str().unwrap().starts_with(kind));
    assert!(tables.as_array().is_some_and(|all| all.len() == 2 && all.iter().all(is_journal)), "{tables}");
}

pub fn faults(vendor: &'static str) {
    let (mut trial, stand_in) = begin(vendor, "");
    trial.river.tune("SILENCE_MS", 4000);
    let kinds = ["lose", "throttle", "lose", "expire", "gateway", "unavailable", "lose", "hang"];

    let (worker, mut rounds) = (trial.river.start(), 0);
    let catches_up = || eventually(|| TABLES.iter().try_for_each(|table| trial.compare(table, table)));
    catches_up();
    // One at a time, since a worker waits longer after each failure in a row.
    for kind in kinds {
        let mut waiting = stand_in.ask("faults", json!([kind]));
        while waiting != json!([]) {
            trial.river.source.sql(&on_each(CHANGES));
            rounds += 1;
            catches_up();
            waiting = stand_in.ask("faults", json!([]));
        }
    }
    worker.stop();
    trial.follow("", TABLES);
    let tally = format!("delete: {rounds}, insert: {rounds}, snapshot: 5, update: {rounds}");
    assert_eq!(trial.tally("history", "__op"), tally);
    assert_tidy(&stand_in);
}

pub fn features(vendor: &'static str) {
    let sales = "CREATE TABLE sales (id int PRIMARY KEY, qty int, body text);
                 INSERT INTO sales SELECT g, g, CASE WHEN g < 4 THEN large(g) END FROM generate_series(1, 300) g;
                 CREATE TABLE kinds AS SELECT 0.1::real r, pi() f, 1.5::numeric(12,2) n, '\\x00ff'::bytea b, false t,
                     date '1969-12-31' d, time '01:02:03.000004' c, timestamp '1969-12-31 23:59:59.000001' s,
                     timestamptz '2024-03-31 02:30:00.123456+05:45' z, md5('')::uuid u, E'a\\tb\\\\' x, NULL::int o;
                 ALTER TABLE kinds ADD PRIMARY KEY (x, u);";
    let (mut trial, stand_in) = begin(vendor, &format!("{LARGE} {sales}"));
    let rules = |method: Value, factor: u32| {
        let twice = json!({"name": "twice", "expression": format!("qty * {factor}"), "type": "bigint"});
        let mut sales = json!({"name": "public.sales", "columns": [twice]});
        sales.as_object_mut().unwrap().extend(method.as_object().cloned().unwrap_or_default());
        json!([{"name": "public.history", "loadingMode": "AppendOnly"}, sales])
    };
    let expect =
        |factor: u32| format!("CREATE OR REPLACE VIEW expected AS SELECT *, qty::int8 * {factor} AS twice FROM sales");
    trial.refine(rules(Value::Null, 2));
    trial.river.cli(&["check", "--plan"]).expect(0, &["writable"]);
    trial.follow(&expect(2), TABLES);
    trial.compare("sales", "expected").unwrap();

    let methods: &[_] = match vendor {
        "snowflake" | "bigquery" | "databricks" | "azureSql" => &["DeleteInsert", "SwitchMerge"],
        "redshift" | "synapse" | "firebolt" => &["SwitchMerge"],
        _ => &[],
    };
    let changes =
        "UPDATE sales SET qty = qty + 1 WHERE id < 9; DELETE FROM sales WHERE id = (SELECT max(id) FROM sales)";
    for (factor, method) in (3..).zip(methods.iter().map(|method| json!({"mergeMethod": method})).chain([Value::Null]))
    {
        trial.refine(rules(method, factor));
        trial.follow(&format!("{}; {changes}", expect(factor)), &[]);
        trial.compare("sales", "expected").unwrap();
    }

    let statements = |rows: u32| {
        let before = stand_in.ask("statements", Value::Null).as_u64().unwrap();
        let insert = format!("INSERT INTO items SELECT max(id) + generate_series(1, {rows}), 'bulk' FROM items");
        trial.follow(&insert, &[]);
        stand_in.ask("statements", Value::Null).as_u64().unwrap() - before
    };
    let (few, many) = (statements(2), statements(2000));
    assert!(many < few + 15, "{few} statements for 2 rows, and {many} for 2000");

    trial.follow(&on_each(CHANGES), TABLES);
    trial.river.cli(&["verify"]).expect(0, &["public.kinds: 1 row", "public.bag: 5 rows", "public.history: 5 rows"]);
    stand_in.sql(&format!("DELETE FROM {} WHERE id IN (4, 1000)", named(vendor, "items")));
    trial.river.cli(&["verify"]).expect(1, &["public.items: 2 of 2007 rows", "(4)", "(1000)"]);
    trial.river.cli(&["verify", "--repair"]).expect(0, &["2 read again"]);
    trial.assert_equal(&["items"]);

    let secret = if stand_in.spec().1["login"].is_null() { "AWS_SECRET_ACCESS_KEY" } else { "login" };
    trial.river.secret(secret, "wrong-secret");
    // A key that cannot even be read is a wrong manifest.
    let code = if ["snowflake", "bigquery"].contains(&vendor) { 2 } else { 1 };
    let said = trial.river.cli(&["check"]).expect(code, &["Secret"]).said();
    assert!(!said.contains("wrong-secret"), "{said}");
}

pub fn interruptions(vendor: &'static str) {
    let (mut trial, stand_in) = begin(vendor, "");
    trial.follow("", TABLES);
    let mut rounds = 0;

    // Two columns trade their names, and each step is run and not recorded.
    trial.follow("ALTER TABLE items ADD other text DEFAULT 'x'", &["items"]);
    let trade = "ALTER TABLE items RENAME name TO n; ALTER TABLE items RENAME other TO name; ALTER TABLE items RENAME n TO other;";
    trial.capture(&format!("{trade} UPDATE items SET name = 'y' WHERE id = 5"));
    if vendor != "firebolt" {
        trial.crash_at("warehouse.stepped");
        trial.crash_at("warehouse.stepped");
    }
    trial.follow("", TABLES);

    if ["clickhouse", "databricks", "athena", "treasureData"].contains(&vendor) {
        trial.capture(&on_each(CHANGES));
        trial.crash_at("warehouse.applied");
        trial.follow("", TABLES);

        // It wakes after its successor has finished its load, and a later one.
        trial.capture(&on_each(CHANGES));
        let mut sleeper = trial.river.start_to_freeze("warehouse.decided");
        sleeper.await_frozen();
        trial.river.source.sql(&on_each(CHANGES));
        let successor = trial.river.start();
        eventually(|| TABLES.iter().try_for_each(|table| trial.compare(table, table)));
        successor.stop();
        sleeper.signal(Signal::CONT);
        assert_eq!(sleeper.wait().code(), Some(1), "{}", sleeper.log());
        trial.follow("", TABLES);
        rounds += 3;
    }

    // One table is refused, and the others go on.
    stand_in.ask("refuse", json!(["INSERT INTO", "history"]));
    trial.river.source.sql(&on_each(CHANGES));
    let worker = trial.river.start();
    let message = trial.river.await_state("public.history", "Failed");
    assert!(message.contains("told to refuse"), "{message}");
    trial.river.source.sql(&on_each(CHANGES));
    eventually(|| ["items", "bag"].iter().try_for_each(|table| trial.compare(table, table)));
    stand_in.ask("refuse", json!([]));
    rounds += 2;
    let tally = format!("delete: {rounds}, insert: {rounds}, snapshot: 5, update: {rounds}");
    eventually(|| holds(trial.tally("history", "__op") == tally, trial.tally("history", "__op")));
    worker.stop();

    stand_in.sql(&format!("DROP TABLE {}", named(vendor, "items")));
    trial.follow(&on_each(CHANGES), TABLES);
    assert_tidy(&stand_in);
}
