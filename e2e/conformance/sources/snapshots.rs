//! A snapshot shows a table exactly at one position of the log, and can be finished after a restart.

use rustix::process::Signal;
use serde_json::json;

use super::{
    Server, TestSource,
    pipeline::{SourcePipeline, insert_rows, many},
};
use crate::rig::{duckdb, eventually, holds};

/// Transactions commit while the snapshot's position is chosen, before its first chunk, and while its chunks are read.
/// `events` is `AppendOnly`, so a row that came by both the snapshot and the stream would be there twice.
pub fn a_snapshot_under_writes_joins_the_stream_with_no_row_missing_or_doubled<S: TestSource>() {
    let events = format!("CREATE TABLE events (id int PRIMARY KEY, name text); {}", insert_rows("events", 1..=3000));
    let mut river = SourcePipeline::<S>::new(Server::Dedicated, &format!("{} {events}", many(3000)));
    river.source.analyze("many");
    river.source.analyze("events");
    let tables = json!([{"name": "*.*"}, {"name": river.qualified("events"), "loadingMode": "AppendOnly"}]);
    river.set("tables", tables).tune("CHUNK_ROWS", 300);
    let mut id = 0;
    let mut write = || {
        for _ in 0..5 {
            id += 1;
            river.source.execute(&format!(
                "BEGIN; INSERT INTO events VALUES (-{id}, 'new'); UPDATE many SET id = -id WHERE id = 3000 - {id};
                 DELETE FROM many WHERE id = {id}; COMMIT"
            ));
        }
    };

    let mut worker = river.start_to_freeze("snapshot.point_taken");
    eventually(|| {
        write();
        holds(worker.is_frozen(), "the worker has not begun its snapshot")
    });
    write();
    worker.signal(Signal::CONT);
    eventually(|| {
        write();
        holds(river.target.has_table("events") && river.target.has_table("many"), "the snapshots are not loaded")
    });
    river.await_equal(&["many", "events"]);
    worker.stop();
    river.replicate("", &["many", "events"]);
    assert_eq!(river.target.sql("SELECT DISTINCT __op FROM events ORDER BY 1"), "insert\nsnapshot");
}

pub fn a_snapshot_resumes_without_reading_finished_chunks_while_keys_move<S: TestSource>() {
    let mut river = SourcePipeline::<S>::new(Server::Shared, &many(10_000));
    river.source.analyze("many");
    river.set("snapshot.parallelism", 1).tune("CHUNK_ROWS", 1000);
    river.crash_at("snapshot.chunk_committed:4");
    river.source.execute(
        "UPDATE many SET id = id + 20000 WHERE id < 10; UPDATE many SET id = -id WHERE id BETWEEN 9990 AND 10000",
    );
    river.crash_at("snapshot.chunk_committed:3");
    river.replicate("UPDATE many SET name = NULL WHERE id % 500 = 0; DELETE FROM many WHERE id % 777 = 0", &["many"]);
    let count = format!("SELECT count(*) FROM 'data/{}/snapshot/*.parquet'", river.qualified("many"));
    let read = duckdb(&river.zone(), &count).unwrap();
    assert!((9_900..11_500).contains(&read.parse().unwrap()), "{read} rows were read");
}
