//! Measures what it costs to fold expired changes into a base.

use std::{fs, time::Instant};

use crate::{
    figures::Figures,
    rig::{OTHERS, River, eventually, files, holds},
    testbed::Testbed,
};

const MIB: f64 = (1 << 20) as f64;

/// Each row takes 0.5 kB, and 30% of them are updated, all over the table.
pub fn fold(testbed: &Testbed, figures: &mut Figures, rows: u64) {
    let mut river = testbed.river(&testbed.sources.database());
    river.source.sql(&format!(
        "{OTHERS} CREATE TABLE notes (id bigint PRIMARY KEY, version int, body text);
         WITH noise AS MATERIALIZED (SELECT convert_to(string_agg(md5(g::text), ''), 'UTF8') AS text FROM generate_series(1, 500000) g)
         INSERT INTO notes SELECT g, 0, encode(substr(text, (g::bigint * 500 % 15000000)::int + 1, 500), 'escape')
         FROM noise, generate_series(1, {rows}) g; ANALYZE"
    ));
    testbed.once(&river);
    river.source.sql("UPDATE notes SET version = 1 WHERE id % 10 < 3");
    testbed.once(&river);
    for (name, folder) in [("base, MiB", "snapshot"), ("changes, MiB", "changes")] {
        figures.record(name, mebibytes(&river, &format!("data/public.notes/{folder}")));
    }

    // Only batches that housekeeping has packed can expire, and a thousand batches start a round.
    let newest = files(&river.zone().join("manifests")).pop().unwrap();
    let worker = river.set("flushInterval", "10ms").start();
    while newest.exists() {
        river.source.sql(&"INSERT INTO others DEFAULT VALUES; SELECT pg_sleep(0.01);".repeat(100));
    }
    worker.stop();

    let worker = river.set_target("fileZone.retention", "1ms").start();
    river.await_slot("active");
    let mut slowest = 0f64;
    let report = loop {
        let (id, committed) = (river.source.sql("INSERT INTO others DEFAULT VALUES RETURNING id"), Instant::now());
        river.target.await_answer("SELECT max(id) FROM others", &id);
        slowest = slowest.max(committed.elapsed().as_secs_f64());
        if let Some((_, report)) = worker.log().split_once("Folded the expired changes") {
            break report.to_owned();
        }
        std::thread::sleep(std::time::Duration::from_millis(500));
    };
    let number_after = |word| report.split_once(word).unwrap().1.split(' ').next().unwrap().parse::<f64>().unwrap();
    figures.record("fold, seconds", number_after(" in "));
    figures.record("written, MiB", number_after("wrote ") / MIB);
    figures.record("slowest commit to target meanwhile, seconds", slowest);
    eventually(|| holds(mebibytes(&river, "data/public.notes") == 0.0, "the snapshot is kept"));
    figures.record("peak MiB", worker.memory_mib("VmHWM").unwrap());
    worker.stop();

    let lsn = river.source.sql("SELECT pg_current_wal_insert_lsn()");
    river
        .set_target("fileZone.retention", "Forever")
        .act("back", serde_json::json!({"restore": {"lsn": lsn, "schema": "old"}}));
    figures.record("restore, seconds", testbed.once(&river).seconds);
    let digest =
        |table| format!("SELECT count(*), sum(hashtextextended(ROW(id, version, body)::text, 0)) FROM {table}");
    assert_eq!(river.target.sql(&digest("old.notes")), river.source.sql(&digest("notes")));
}

fn mebibytes(river: &River, folder: &str) -> f64 {
    let sizes = files(&river.zone().join(folder)).into_iter().filter_map(|file| Some(fs::metadata(file).ok()?.len()));
    sizes.sum::<u64>() as f64 / MIB
}
