//! What a person does to a River that loads a warehouse.

use serde_json::json;

use super::trials::{TABLES, begin, on_each};
use crate::rig::CHANGES;

pub fn history_is_skipped_replayed_discarded_and_adopted(vendor: &'static str) {
    let (mut trial, _stand_in) = begin(vendor, "");
    let history = json!({"name": "public.history", "loadingMode": "AppendOnly"});
    trial.refine(json!([history, {"name": "public.items", "historicalLoad": "Skip"}]));
    trial.follow("", &["history", "bag"]);
    let before = trial.river.source.sql("SELECT pg_current_wal_insert_lsn()");
    trial.follow(&on_each(CHANGES), &["history", "bag"]);
    assert_eq!(trial.tally("items", "name"), "item 5+: 1, new: 1");
    trial.refine(json!([history]));
    trial.follow("", TABLES);

    trial.river.cli(&["position", "public.history", "--lsn", &before]).expect(0, &[]);
    assert_eq!(trial.tally("history", "__op"), "delete: 1, insert: 1, snapshot: 5, update: 1");
    trial.river.cli(&["history", "restart", "public.history", "--discard-history"]).expect(0, &[]);
    assert_eq!(trial.tally("history", "__op"), "snapshot: 5");

    let other = format!("{}b", trial.river.id);
    trial.river.set("tables", json!([{"name": "public.items"}])).set("id", other);
    trial.river.set("target.onExistingTable", "Adopt");
    trial.follow("DELETE FROM items WHERE id = 2; UPDATE items SET name = 'adopted'", &[]);
    assert_eq!(trial.tally("items", "name"), "adopted: 4, item 2: 1");
}
