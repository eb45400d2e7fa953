//! Schedules, `run-now` and `suspend`.

use chrono::{DateTime, Utc};
use serde_json::json;

use crate::rig::{CHANGES, ITEMS, NEVER, OTHERS, River, eventually, holds};

#[test]
fn changes_wait_in_the_zone_until_someone_runs_them() {
    let mut river = River::new(&format!("{ITEMS} {OTHERS}"));
    let worker = river.set("schedule", NEVER).set("timeZone", "Asia/Tokyo").start();
    river.await_state("public.items", "Streaming");
    river.await_state("public.others", "Streaming");
    river.assert_equal(&["items", "others"]);

    river.source.sql(&format!("{CHANGES} INSERT INTO others DEFAULT VALUES"));
    river.await_captured();
    let next_load =
        || eventually(|| river.status()["nextLoadAt"].as_str().map(String::from).ok_or("no load is due".into()));
    let due = next_load();
    assert!(due.ends_with("-02-28T15:00:00Z"), "{due} is not a leap day's midnight in Tokyo");
    assert!(river.compare(&["items"]).is_err() && river.compare(&["others"]).is_err());

    river.cli(&["run-now", "public.items"]).expect(0, &["is loaded"]);
    river.assert_equal(&["items"]);
    assert!(river.compare(&["others"]).is_err(), "a table that nobody asked for was loaded");
    assert_eq!(next_load(), due);
    river.cli(&["run-now"]).expect(0, &[]);
    river.assert_equal(&["items", "others"]);
    river.cli(&["run-now", "public.itmes"]).expect(2, &["The most similar names are public.items"]);
    worker.stop();

    // With no worker, and whatever the schedule says.
    river.source.sql(CHANGES);
    river.cli(&["run-now"]).expect(0, &[]);
    river.assert_equal(&["items"]);
    river.replicate(CHANGES, &["items"]);
}

#[test]
fn loads_come_at_ticks_and_a_missed_one_is_made_up_for() {
    let polled = "CREATE TABLE polled (id serial PRIMARY KEY)";
    let mut river = River::new(&format!("{ITEMS} {OTHERS} {polled}"));
    river.set("tables", json!([{"name": "*.*"}, {"name": "public.polled", "extract": {"mode": "FullLoad"}}]));
    river.set("schedule", "@every 2s").once();
    let worker = river.start();
    for _ in 0..3 {
        river.source.sql("INSERT INTO others DEFAULT VALUES; INSERT INTO polled DEFAULT VALUES");
        river.await_equal(&["others", "polled"]);
    }
    let early = "SELECT count(*) FILTER (WHERE floor(extract(epoch FROM __loaded_at) / 2) <= __ts_ms / 2000), count(*)
                 FROM others WHERE __transaction_id IS NOT NULL";
    assert_eq!(river.target.sql(early), "0|3", "a row was loaded before the tick after its commit");

    river.set("schedule", NEVER).await_generation(2);
    river.source.sql(CHANGES);
    river.await_captured();
    worker.stop();
    assert!(river.compare(&["items"]).is_err());
    // A daily tick that passes while no worker runs, so that the next is a day away.
    let tick: DateTime<Utc> = Utc::now() + chrono::Duration::seconds(1);
    eventually(|| holds(Utc::now() > tick, "the tick has not passed"));
    let _worker = river.set("schedule", format!("@every {}s", tick.timestamp())).start();
    river.await_equal(&["items"]);
}

#[test]
fn a_wrong_schedule_is_refused() {
    let mut river = River::new("");
    river.set("schedule", "often").cli(&["run", "--once"]).expect(2, &["spec.schedule"]);
    river.set("schedule", "61 * * * *").cli(&["run", "--once"]).expect(2, &["is not valid", "@every 5m"]);
    river.set("schedule", "@daily").set("timeZone", "Berlin").cli(&["run", "--once"]).expect(2, &["Europe/Berlin"]);
}

#[test]
fn a_suspended_river_holds_its_place_and_keeps_its_wal_budget_in_view() {
    let mut river = River::new(ITEMS);
    let worker = river.stream();
    river.cli(&["suspend"]).expect(0, &["is suspended"]);
    river.await_slot("NOT active");
    assert_eq!((&river.status()["phase"], &river.ready()["status"]), (&json!("Suspended"), &json!("True")));
    river.source.sql(CHANGES);
    river.cli(&["run-now"]).expect(1, &["suspended"]);
    river.set("source.postgres.walBudget", json!({"limit": "1"})).await_warning("walBudget");
    river.set("source.postgres.walBudget", json!(null));
    worker.stop();

    river.once();
    assert!(river.compare(&["items"]).is_err(), "a suspended River was loaded");
    let worker = river.start();
    river.await_worker();
    river.cli(&["resume"]).expect(0, &["is resumed"]);
    river.await_equal(&["items"]);
    assert_eq!(river.target.number("SELECT count(__transaction_id) FROM items"), 2, "the table was reloaded");

    // Editing the field in the file overrides the command.
    river.set("suspend", true).await_reason("Suspended");
    river.set("suspend", json!(null)).await_reason("Running");
    worker.stop();
}
