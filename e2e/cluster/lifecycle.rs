//! A River's whole lifecycle under load, from `kubectl apply` to `kubectl delete`.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use rustix::process::Signal;
use serde_json::{Value, json};

use super::namespace::{BINARY, Namespace, health, metrics, river, server, signal, tool, writes_by};
use crate::rig::{Database, Process, eventually, holds, run, scratch};

const TABLES: [&str; 4] = ["pgbench_accounts", "pgbench_branches", "pgbench_history", "pgbench_tellers"];

/// Each transfer adds the same amount to all four tables.
const SUMS: &str = "SELECT (SELECT sum(abalance) FROM pgbench_accounts), (SELECT sum(bbalance) FROM pgbench_branches),
    (SELECT sum(tbalance) FROM pgbench_tellers), (SELECT coalesce(sum(delta), 0) FROM pgbench_history)";

pub fn pgbench_is_copied_through_kills() {
    let namespace =
        Namespace::between("lifecycle", server().database(), server().database(), "").with_target_and_secrets();
    let pgbench = |words: &str| {
        let mut command = namespace.source.server.program("pgbench");
        command.args(words.split(' ')).arg(namespace.source.url());
        command
    };
    run(&mut pgbench("--initialize --scale 5"));
    namespace.source.sql("ALTER TABLE pgbench_history REPLICA IDENTITY FULL");
    let folder = scratch();
    let mut writer =
        Process::start(&mut pgbench("--no-vacuum --time 900 --rate 50"), &folder.path().join("log"), Signal::TERM);
    namespace.source.await_answer("SELECT count(*) > 0 FROM pgbench_history", "t");

    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let reader = scope.spawn(|| read_balances(&namespace.target, &done));
        let ends_the_reader = SetOnDrop(&done);
        namespace.apply(&[river("shop", json!({}))]);
        namespace.await_that("river/shop", |river| river["status"]["phase"] == "Snapshotting");
        // Deleting a pod would not send this at first.
        signal(&namespace.worker(), "KILL");
        namespace.await_streaming("shop");
        eventually(|| namespace.restarted_once());

        namespace.kubectl("delete pods -l app.kubernetes.io/component=worker");
        for more in [1, 800] {
            let transfers = namespace.source.number("SELECT count(*) FROM pgbench_history") + more;
            namespace.target.await_answer(&format!("SELECT count(*) >= {transfers} FROM pgbench_history"), "t");
        }
        drop(ends_the_reader);
        assert!(reader.join().unwrap() > 3, "the reader saw too few states to prove anything");
    });
    assert_eq!(writer.exited(), None, "{}", writer.log());
    drop(writer);
    namespace.source.await_answer("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'", "0");

    let last_write = namespace
        .source
        .sql("UPDATE pgbench_branches SET filler = 'end' WHERE bid = 1 RETURNING pg_current_wal_insert_lsn()");
    let is_past = |lsn: &Value| {
        lsn.as_str().is_some_and(|lsn| namespace.source.sql(&format!("SELECT '{lsn}'::pg_lsn > '{last_write}'")) == "t")
    };
    let shop = namespace.await_that("river/shop", |river| {
        let tables = river["status"]["tables"].as_array().cloned().unwrap_or_default();
        is_past(&river["status"]["position"]["loaded"]) && tables.iter().all(|table| is_past(&table["loaded"]))
    });
    TABLES.iter().for_each(|table| namespace.compare(table).unwrap());
    let tables = shop["status"]["tables"].as_array().unwrap().iter();
    let states: Vec<_> = tables.map(|table| json!([table["name"], table["state"]])).collect();
    assert_eq!(states, TABLES.map(|table| json!([format!("public.{table}"), "Streaming"])));
    is_shown_everywhere(&namespace, &shop);

    namespace.kubectl("delete river shop --timeout 90s");
    assert_eq!(namespace.source.slots(), "");
    assert_eq!(namespace.source.sql("SELECT count(*) FROM pg_publication"), "0");
    eventually(|| {
        let left = namespace.kubectl("get deployments,jobs,pods,pvc,roles,rolebindings -o name");
        holds(left.is_empty(), left)
    });
    TABLES.iter().for_each(|table| namespace.compare(table).unwrap());
}

fn is_shown_everywhere(namespace: &Namespace, shop: &Value) {
    let line = namespace.kubectl("get rivers --no-headers");
    let columns: Vec<_> = line.split_whitespace().collect();
    assert_eq!(columns[..5], ["shop", "True", "Streaming", "4/4", "100"]);
    assert!(columns[5].starts_with("0/"), "{line}");
    assert!(run(tool(BINARY).args(["status", "shop", "-n", "lifecycle"])).contains("public.pgbench_tellers"));
    assert_eq!(health(shop), "Healthy");
    assert!(namespace.await_event("Streaming").contains("4 of 4"));
    let measured = metrics(&namespace.worker());
    for sample in [r#"tailrace_tables{river="shop",state="Streaming"} 4"#, "tailrace_lag_seconds{"] {
        assert!(measured.contains(sample), "{measured}");
    }
    let zone_bytes = measured.lines().find(|line| line.starts_with("tailrace_zone_bytes{")).unwrap();
    let zone_bytes: f64 = zone_bytes.rsplit(' ').next().unwrap().parse().unwrap();
    assert!(zone_bytes > 100_000.0, "the zone has a snapshot and 800 transfers: {measured}");

    // The last worker was busy for 800 transfers, and changed state only as it started.
    let writes = writes_by("system:serviceaccount:lifecycle:tailrace-worker-shop");
    let patches = writes.iter().filter(|write| write["verb"] == "patch");
    let time =
        |write: &Value| chrono::DateTime::parse_from_rfc3339(write["requestReceivedTimestamp"].as_str().unwrap());
    let times: Vec<_> = patches.rev().take(3).map(|write| time(write).unwrap()).collect();
    assert!(times.len() == 3 && times.windows(2).all(|pair| (pair[0] - pair[1]).num_seconds() >= 5), "{times:?}");
}

/// Returns how many different states it saw.
fn read_balances(target: &Database, done: &AtomicBool) -> usize {
    let mut seen = std::collections::BTreeSet::new();
    while !done.load(Relaxed) {
        match target.try_sql(SUMS) {
            Ok(row) => {
                let sums: Vec<_> = row.split('|').collect();
                assert!(sums.iter().all(|sum| *sum == sums[0]), "a reader saw half of a transfer: {row}");
                seen.insert(row);
            }
            Err(error) => assert!(seen.is_empty() && error.contains("does not exist"), "{error}"),
        }
        thread::sleep(std::time::Duration::from_millis(200));
    }
    seen.len()
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
