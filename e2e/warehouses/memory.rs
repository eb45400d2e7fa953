//! Loads that are larger than the worker's memory.

use super::scenarios::{begin, named};
use crate::rig::River;

/// 300 MB, which the source stores in far less.
const BULK: &str = "CREATE TABLE bulk (id int PRIMARY KEY, n int, body text);
                    INSERT INTO bulk SELECT g, 0, repeat(md5(g::text), 313) FROM generate_series(1, 30000) g;";

pub fn a_large_load_stays_within_memory(vendor: &'static str) {
    let (mut pipeline, stand_in) = begin(vendor, BULK);
    let load = |river: &River| {
        let worker = river.start();
        river.await_worker();
        river.cli(&["run-now"]).expect(0, &[]);
        let sums = |table: &str| format!("SELECT count(*), sum(n) FROM {table} WHERE body LIKE 'a%'");
        assert_eq!(stand_in.sql(&sums(&named(vendor, "bulk"))), river.source.sql(&sums("bulk")));
        let peak = worker.memory_mib("VmHWM").unwrap();
        println!("{vendor}: {peak:.0} MiB");
        assert!(peak < 256.0, "{peak} MiB");
        worker.stop();
    };
    load(&pipeline.river);
    // A key that changes twice is in two slices of one load.
    pipeline
        .capture("UPDATE bulk SET n = 1; UPDATE bulk SET n = 2 WHERE id % 9 = 0; DELETE FROM bulk WHERE id % 7 = 0");
    load(&pipeline.river);
}
