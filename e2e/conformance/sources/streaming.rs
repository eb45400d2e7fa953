//! A stream delivers only committed transactions, each whole and in commit order, and never resumes across a gap.

use rustix::process::Signal;

use super::{
    Server, TestSource,
    pipeline::{ITEMS, SourcePipeline, insert_rows, item_changes},
};
use crate::rig::{each, files};

/// The changes that an `AppendOnly` table `items` has received from the stream, in order.
const HISTORY: &str = "SELECT string_agg(__op || ' ' || id, ', ' ORDER BY __transaction_order) FROM items
                       WHERE __op <> 'snapshot'";

pub fn rolled_back_changes_never_arrive<S: TestSource>() {
    let mut river = SourcePipeline::<S>::new(Server::Shared, ITEMS);
    river.set("target.loadingMode", "AppendOnly").once();
    river.source.execute(
        "BEGIN; INSERT INTO items VALUES (10, 'rolled back'); DELETE FROM items WHERE id = 1; ROLLBACK;
         BEGIN; INSERT INTO items VALUES (11, 'before the savepoints');
         SAVEPOINT undone; INSERT INTO items VALUES (12, 'undone'); UPDATE items SET name = 'undone';
         ROLLBACK TO SAVEPOINT undone;
         SAVEPOINT kept; DELETE FROM items WHERE id = 2; RELEASE SAVEPOINT kept;
         UPDATE items SET name = 'after the savepoints' WHERE id = 3; COMMIT",
    );
    river.once();
    assert_eq!(river.target.sql(HISTORY), "insert 11, delete 2, update 3");
    assert_eq!(river.target.number("SELECT count(DISTINCT __transaction_id) FROM items"), 1);
}

pub fn transactions_are_ordered_and_resumed_by_their_commits<S: TestSource>() {
    let mut river = SourcePipeline::<S>::new(Server::Dedicated, ITEMS);
    river.set("target.loadingMode", "AppendOnly");
    let worker = river.stream();
    let slow = river.source.open_transaction("INSERT INTO items VALUES (10, 'began first')");
    river.source.bulk_insert("items", &[21, 20, 22]);
    river.target.await_answer("SELECT count(*) FROM items WHERE __op = 'insert'", "3");
    drop(worker);
    S::commit(slow);
    river.once();
    assert_eq!(river.target.sql(HISTORY), "insert 21, insert 20, insert 22, insert 10");
}

pub fn a_large_transaction_spills_to_files_and_shows_only_when_whole<S: TestSource>() {
    let mut river = SourcePipeline::<S>::new(Server::Shared, ITEMS);
    river.tune("BATCH_BYTES", 100_000).once();
    let data = river.zone().join("data");
    let before = files(&data).len();
    river.source.execute(&insert_rows("items", 10..=20_000));
    let mut worker = river.start_to_freeze("capture.spilled:4");
    worker.await_frozen();
    assert!(files(&data).len() > before);
    assert_eq!(river.target.number("SELECT count(*) FROM items"), 5);
    worker.signal(Signal::CONT);
    river.await_equal(&["items"]);
    worker.stop();
}

pub fn key_changes_keyless_tables_and_truncates_arrive<S: TestSource>() {
    let keyless =
        "CREATE TABLE marks (n int, note text); INSERT INTO marks VALUES (1, 'a'), (1, 'a'), (2, NULL), (2, NULL)";
    let river = SourcePipeline::<S>::new(Server::Shared, &format!("{ITEMS} {keyless}"));
    river.source.log_whole_rows("marks");
    let tables = &["items", "marks"];
    river.replicate("", tables);
    // Rows 1 and 2 swap their keys, and a new row takes the key that row 3 had.
    river.replicate(
        "UPDATE items SET id = 0 WHERE id = 1; UPDATE items SET id = 1 WHERE id = 2; UPDATE items SET id = 2 WHERE id = 0;
         UPDATE items SET id = 30 WHERE id = 3; INSERT INTO items VALUES (3, 'reused');
         UPDATE marks SET n = 3 WHERE n = 1; DELETE FROM marks WHERE n = 2; INSERT INTO marks VALUES (3, 'a'), (2, NULL)",
        tables,
    );
    river.replicate(
        "INSERT INTO items VALUES (6, 'before'); TRUNCATE TABLE items; INSERT INTO items VALUES (1, 'after');
         TRUNCATE TABLE marks",
        tables,
    );
}

/// The worker dies before a batch is durable, after it is durable but before the source knows, and while streaming.
pub fn a_killed_worker_resumes_with_no_gap_or_duplicate<S: TestSource>() {
    let mut river = SourcePipeline::<S>::new(Server::Shared, ITEMS);
    river.set("target.loadingMode", "AppendOnly").once();
    for (round, point) in [(1, "capture.before_commit"), (2, "capture.committed")] {
        river.source.execute(&item_changes(round));
        river.crash_at(point);
    }
    let worker = river.stream();
    river.source.execute(&item_changes(3));
    drop(worker);
    river.source.execute(&item_changes(4));
    river.once();
    let rounds = [1, 2, 3, 4].map(|round| format!("insert {}, update {}, delete {round}", round + 5, round + 4));
    assert_eq!(river.target.sql(HISTORY), rounds.join(", "));
}

pub fn a_lost_position_stops_the_river_until_a_resync_is_allowed<S: TestSource>() {
    each(S::POSITION_LOSSES, |loss| {
        let mut river = SourcePipeline::<S>::new(Server::ShortLogRetention, ITEMS);
        river.once();
        let before = river.target.sql("TABLE items");
        river.source.execute(&item_changes(1));
        river.source.lose_position(&river.id, loss);
        river.source.execute(&item_changes(2));
        river.once_fails(&[S::ON_POSITION_LOST.rsplit('.').next().unwrap()]);
        assert_eq!(river.ready()["reason"], "SlotLost");
        assert_eq!(river.target.sql("TABLE items"), before);

        river.set(S::ON_POSITION_LOST, "Resnapshot");
        river.replicate("", &["items"]);
        river.replicate(&item_changes(3), &["items"]);
    });
}
