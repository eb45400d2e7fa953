//! A crash in mid-load, a load whose commit was not acknowledged, and a worker that wakes after its successor.

use rustix::process::Signal;
use serde_json::json;

use super::{Attach, Pipeline};
use crate::rig::{CHANGES, ITEMS, eventually};

const TABLES: &[&str] = &["items", "history", "bag"];

fn on_each(script: &str) -> String {
    TABLES.iter().map(|table| script.replace("items", table)).collect()
}

pub fn each_change_lands_once_despite_crashes_and_a_stale_writer(attach: Attach) {
    let keyless = "ALTER TABLE bag DROP CONSTRAINT bag_pkey, REPLICA IDENTITY FULL";
    let mut pipeline = Pipeline::new(attach, &on_each(ITEMS));
    pipeline.river.source.sql(keyless);
    pipeline.override_tables(json!([{"name": "public.history", "loadingMode": "AppendOnly"}]));
    for point in ["load.staging_filled:2", "load.before_reload", "load.before_commit"] {
        pipeline.crash_at(point);
    }
    pipeline.replicate("", TABLES);

    pipeline.capture(&on_each(CHANGES));
    pipeline.crash_at("load.before_commit");
    pipeline.crash_at("load.committed");
    pipeline.replicate("", TABLES);

    pipeline.capture(&on_each(CHANGES));
    let mut stale_worker = pipeline.river.start_to_freeze("load.before_commit");
    stale_worker.await_frozen();
    pipeline.river.source.sql(&on_each(CHANGES));
    let successor = pipeline.river.start();
    eventually(|| TABLES.iter().try_for_each(|table| pipeline.compare(table, table)));
    successor.stop();
    stale_worker.signal(Signal::CONT);
    assert_eq!(stale_worker.wait().code(), Some(1), "{}", stale_worker.log());
    pipeline.assert_equal(TABLES);

    pipeline.replicate(&on_each(CHANGES), TABLES);
    assert_eq!(pipeline.count_by("history", "__op"), "delete: 4, insert: 4, snapshot: 5, update: 4");
}
