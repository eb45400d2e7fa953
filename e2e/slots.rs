//! The slot and the publication: taken, blocked, or holding too much.

use rustix::process::Signal;
use serde_json::json;

use crate::rig::{
    CHANGES, ITEMS, NOISE, OTHERS, Postgres, Process, River, Worker, assert_says, each, eventually, holds,
};

fn await_confirmed_to_the_present(river: &River) {
    let present = river.source.sql("SELECT pg_current_wal_lsn()");
    river.await_slot(&format!("confirmed_flush_lsn >= '{present}'"));
}

#[test]
fn an_idle_slot_advances_while_another_database_writes() {
    each([18, 10], |version| {
        let server = Postgres::shared("sources", version);
        let river = River::on(&server, ITEMS);
        let worker = river.stream();
        server.database().sql("CREATE TABLE elsewhere AS SELECT generate_series(1, 10000)");
        await_confirmed_to_the_present(&river);
        drop(worker);
        river.replicate(CHANGES, &["items"]);
    });
}

#[test]
fn with_the_target_down_capture_goes_on_and_the_slot_advances() {
    let target = Postgres::with(&[]);
    let river = River::between(Postgres::shared("sources", 18).database(), target.database(), ITEMS);
    river.once();
    target.crash();
    let worker = river.start();
    river.source.sql(CHANGES);
    await_confirmed_to_the_present(&river);
    assert_says(&river.await_reason("Unreachable"), &["the target"]);
    target.resume();
    river.await_equal(&["items"]);
    worker.stop();
}

#[test]
fn another_client_on_the_slot_is_named_and_left_alone() {
    let river = River::on(&Postgres::with(&[]), ITEMS);
    river.once();
    river.await_slot("NOT active");
    // It only reads: a confirmation would open a gap.
    let mut stranger = river.source.server.program("pg_recvlogical");
    stranger.args(["-d", &format!("{}?application_name=stranger", river.source.url()), "-S", &river.slot()]);
    stranger.args(["--start", "-n", "-F0", "-s0", "-f-", "-oproto_version=1", "-opublication_names=none"]);
    let mut stranger = Process::start(&mut stranger, &river.path("stranger"), Signal::KILL);
    river.await_slot("active");
    stranger.signal(Signal::STOP);
    let holder = || river.source.sql("SELECT active_pid FROM pg_replication_slots");
    let pid = holder();

    let worker = river.start();
    assert_says(&river.await_reason("SlotActive"), &[&pid, "stranger"]);
    assert_eq!(holder(), pid);
    drop(stranger);
    river.await_reason("Running");
    river.source.sql(CHANGES);
    river.await_equal(&["items"]);
    worker.stop();
}

#[test]
fn a_transaction_that_holds_up_a_new_slot_is_named_and_no_slot_is_left() {
    let river = River::on(&Postgres::with(&[]), ITEMS);
    let blocker = river.source.begin("INSERT INTO items VALUES (50, 'slow')");
    let slots = "SELECT count(*) FROM pg_replication_slots";
    // The server goes on making the slot after its worker has gone, so a successor or a teardown must end that.
    for _ in 0..2 {
        let worker = river.start();
        eventually(|| holds(worker.log().contains(&format!("process {}", blocker.pid)), "the log names nobody"));
        river.await_warning(&format!("open transaction of process {}", blocker.pid));
        worker.stop();
        assert_eq!(river.source.number(slots), 1);
    }
    river.cli(&["teardown"]).expect(0, &[]);
    assert_eq!(river.source.number(slots), 0);

    let worker = river.start();
    blocker.commit();
    river.await_equal(&["items"]);
    worker.stop();
}

#[test]
fn a_publication_younger_than_its_slot_does_not_stop_the_stream() {
    each([18, 13], |version| {
        let mut river = River::on(&Postgres::shared("sources", version), ITEMS);
        river.source.sql(&format!(
            "SELECT pg_create_logical_replication_slot('early', 'pgoutput');
             {CHANGES} CREATE PUBLICATION late FOR TABLE items"
        ));
        river.set("source.postgres.slot", "early").set("source.postgres.publication", "late").once();
        river.replicate(CHANGES, &["items"]);
    });
}

#[test]
fn changes_made_while_a_table_was_unpublished_still_arrive() {
    let gaps = [
        "ALTER PUBLICATION OURS DROP TABLE items; CHANGES",
        "ALTER PUBLICATION OURS DROP TABLE items; CHANGES ALTER PUBLICATION OURS ADD TABLE items",
        "DROP PUBLICATION OURS; CHANGES",
        "ALTER PUBLICATION OURS SET (publish = 'insert'); CHANGES
         ALTER PUBLICATION OURS SET (publish = 'insert, update, delete, truncate')",
    ];
    each(gaps, |gap| {
        let river = River::new(ITEMS);
        river.once();
        river.replicate(&gap.replace("OURS", &river.slot()).replace("CHANGES", CHANGES), &["items"]);
        river.replicate(CHANGES, &["items"]);
    });
}

#[test]
fn a_table_that_leaves_someone_elses_publication_fails() {
    let mut river = River::new(&format!("{ITEMS} {OTHERS} CREATE PUBLICATION theirs FOR TABLE items, others"));
    river.set("source.postgres.publication", "theirs").once();
    river
        .source
        .sql(&format!("ALTER PUBLICATION theirs DROP TABLE items; {CHANGES} INSERT INTO others DEFAULT VALUES"));
    river.once_fails(&["public.items", "theirs"]);
    river.assert_equal(&["others"]);
    river.replicate("ALTER PUBLICATION theirs ADD TABLE items", &["items"]);
}

/// A River whose capture is stuck, since a file stands where its zone should be.
fn over_budget(action: &str) -> (River, Worker, impl FnOnce()) {
    let mut river = River::on(&Postgres::with(&[]), ITEMS);
    river.set("source.postgres.walBudget", json!({"limit": "20Mi", "action": action}));
    let worker = river.stream();
    let (manifests, moved) = (river.zone().join("manifests"), river.path("manifests"));
    eventually(|| {
        let _ = std::fs::rename(&manifests, &moved);
        std::fs::write(&manifests, "").map_err(|error| error.to_string())
    });
    river.source.sql(&format!("{CHANGES} {NOISE} {CHANGES}"));
    let repair_zone = move || {
        std::fs::remove_file(&manifests).unwrap();
        std::fs::rename(&moved, &manifests).unwrap();
    };
    (river, worker, repair_zone)
}

#[test]
fn a_wal_budget_warns_and_keeps_the_slot() {
    let (river, worker, repair_zone) = over_budget("Warn");
    river.await_warning("walBudget");
    assert_eq!(river.source.slots(), river.slot());
    drop(worker);
    repair_zone();
    river.replicate("", &["items"]);
}

#[test]
fn a_wal_budget_may_drop_the_slot_and_resync_later() {
    let (river, worker, repair_zone) = over_budget("DropSlot");
    river.source.await_answer("SELECT count(*) FROM pg_replication_slots", "0");
    river.source.sql(CHANGES);
    repair_zone();
    river.await_equal(&["items"]);
    worker.stop();
    river.replicate(CHANGES, &["items"]);
}
