//! A crash in mid-load, a load whose commit was not acknowledged, and a worker that wakes after its successor.

use rustix::process::Signal;
use serde_json::json;

use super::{Attach, Trial};
use crate::rig::{CHANGES, ITEMS, eventually};

const TABLES: &[&str] = &["items", "history", "bag"];

fn on_each(script: &str) -> String {
    TABLES.iter().map(|table| script.replace("items", table)).collect()
}

pub fn each_change_lands_once_despite_crashes_and_a_stale_writer(attach: Attach) {
    let keyless = "ALTER TABLE bag DROP CONSTRAINT bag_pkey, REPLICA IDENTITY FULL";
    let mut trial = Trial::new(attach, &on_each(ITEMS));
    trial.river.source.sql(keyless);
    trial.refine(json!([{"name": "public.history", "loadingMode": "AppendOnly"}]));
    for point in ["load.aside_filled:2", "load.before_install", "load.before_commit"] {
        trial.crash_at(point);
    }
    trial.follow("", TABLES);

    trial.capture(&on_each(CHANGES));
    trial.crash_at("load.before_commit");
    trial.crash_at("load.committed");
    trial.follow("", TABLES);

    trial.capture(&on_each(CHANGES));
    let mut sleeper = trial.river.start_to_freeze("load.before_commit");
    sleeper.await_frozen();
    trial.river.source.sql(&on_each(CHANGES));
    let successor = trial.river.start();
    eventually(|| TABLES.iter().try_for_each(|table| trial.compare(table, table)));
    successor.stop();
    sleeper.signal(Signal::CONT);
    assert_eq!(sleeper.wait().code(), Some(1), "{}", sleeper.log());
    trial.assert_equal(TABLES);

    trial.follow(&on_each(CHANGES), TABLES);
    assert_eq!(trial.tally("history", "__op"), "delete: 4, insert: 4, snapshot: 5, update: 4");
}
