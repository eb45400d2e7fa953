//! Measures loads into a lake on disk.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::{
    figures::Figures,
    rig::{River, duckdb},
    testbed::Testbed,
    workloads::Workload,
};

/// How many loads are timed. The median is reported.
const LOADS: u64 = 5;

fn river(testbed: &Testbed, workload: &Workload, connector: &str) -> River {
    let mut river = testbed.river(&testbed.sources.database());
    river.source.sql(&format!("\\set rows {}\n{}", workload.rows, workload.tables));
    let url = format!("file://{}", river.path("lake").display());
    river.set_target("postgres", Value::Null).set_target(connector, json!({"url": url}));
    river
}

/// A snapshot into Parquet files, compared with a COPY whose rows are thrown away.
pub fn files(testbed: &Testbed, figures: &mut Figures, rows: u64) {
    let river = river(testbed, &Workload::orders(rows), "files");
    let copy =
        || river.source.psql().args(["-c", "COPY orders TO STDOUT (FORMAT binary)"]).stdout(Stdio::null()).status();
    let read_only = testbed.time(|| assert!(copy().unwrap().success()));
    let run = testbed.once(&river);
    figures.record("read only, rows a second", rows as f64 / read_only);
    figures.record("tailrace, rows a second", rows as f64 / run.seconds);
    figures.record("tailrace, times read only", read_only / run.seconds);
    figures.record("tailrace, peak MiB", run.peak_mib);
    let digest = "SELECT count(DISTINCT id), count(*), sum(amount), count(note), sum(customer_id) FROM";
    let copied = duckdb(&river.path("lake"), &format!("{digest} 'public/orders/*/*.parquet'")).unwrap();
    assert_eq!(copied, river.source.sql(&format!("{digest} orders")));
}

/// The same number of changes, spread evenly over a table and over one with ten times the rows.
pub fn tenfold(testbed: &Testbed, figures: &mut Figures, connector: &str, rows: u64) {
    for (key, expression) in [("bigint", "g"), ("uuid", "md5(g::text)::uuid")] {
        let [small, large] = [("small", rows), ("large", rows * 10)].map(|(size, all)| {
            let mut workload = Workload::orders(all);
            if key == "uuid" {
                workload.tables += "ALTER TABLE orders DROP CONSTRAINT orders_pkey, ADD PRIMARY KEY (reference);";
            }
            let (river, column) =
                (river(testbed, &workload, connector), if key == "uuid" { "reference" } else { "id" });
            let snapshot = testbed.once(&river);
            let mut loads: Vec<_> = (1..=LOADS)
                .map(|load| {
                    let step = all / (rows / 50).max(1);
                    let keys = format!("SELECT {expression} FROM generate_series({load}::bigint, {all}, {step}) g");
                    river
                        .source
                        .sql(&format!("UPDATE orders SET amount = amount + 1 WHERE {column} = ANY (ARRAY({keys}))"));
                    testbed.once(&river)
                })
                .collect();
            loads.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
            let (median, name) = (loads[loads.len() / 2].seconds, format!("{key} key, {size}"));
            figures.record(&format!("{name}, snapshot, rows a second"), all as f64 / snapshot.seconds);
            figures.record(&format!("{name}, snapshot, peak MiB"), snapshot.peak_mib);
            figures.record(&format!("{name}, load, seconds"), median);
            figures
                .record(&format!("{name}, load, peak MiB"), loads.iter().map(|run| run.peak_mib).fold(0.0, f64::max));
            let verified = river.command(&["verify"]).output().unwrap();
            assert!(verified.status.success(), "{verified:?}");
            median
        });
        figures.record(&format!("{key} key, load, large, times as long as small"), large / small);
    }
}
