//! Removing from the File Zone the values that a column had before it was hidden.

use std::{fs, path::Path};

use bytes::Bytes;
use memchr::memmem;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::{Value, json};

use crate::{
    bases::expiring,
    housekeeping::{await_round, under},
    rig::{OTHERS, River, assert_says, each, eventually, files, holds},
};

/// Long and repetitive, so that compression hides it from a search of the raw bytes.
const SECRET: &str = "SECRET-SECRET-SECRET-SECRET";

/// A file's bytes, with what its pack holds and the values of every Parquet file in it.
fn decoded(file: &Path) -> Vec<u8> {
    let mut bytes = fs::read(file).unwrap_or_default();
    if bytes.starts_with(b"TAILRACE") {
        let json_length = u32::from_be_bytes(bytes[12..16].try_into().unwrap()) as usize;
        bytes.extend(zstd::decode_all(&bytes[20 + json_length..]).unwrap_or_default());
    }
    let marks: Vec<_> = memmem::find_iter(&bytes, "PAR1").collect();
    for ends in marks.windows(2).filter(|ends| ends[1] > ends[0] + 4) {
        let Ok(reader) = ParquetRecordBatchReaderBuilder::try_new(Bytes::copy_from_slice(&bytes[ends[0]..ends[1] + 4]))
        else {
            continue;
        };
        for rows in reader.build().unwrap() {
            for column in rows.unwrap().columns() {
                column.to_data().buffers().iter().for_each(|buffer| bytes.extend(buffer.as_slice()));
            }
        }
    }
    bytes
}

/// The kinds of file that hold the text, each named by its folder.
fn holders(river: &River, text: &str) -> Vec<String> {
    let holding =
        files(&river.zone()).into_iter().filter(|file| memmem::find(&decoded(file), text.as_bytes()).is_some());
    let mut folders: Vec<_> =
        holding.map(|file| file.parent().unwrap().file_name().unwrap().to_string_lossy().into_owned()).collect();
    folders.sort();
    folders.dedup();
    folders
}

fn people(columns: Value) -> Value {
    json!([{"name": "public.*"}, {"name": "public.people", "loadingMode": "AppendOnly", "columns": columns}])
}

fn await_purged(river: &River) {
    eventually(|| holds(river.table("public.people")["hiddenValues"] == "Purged", "it is not purged"));
}

#[test]
fn a_hidden_column_leaves_every_kind_of_file_and_the_rest_can_be_restored() {
    let mut river = expiring(&format!(
        "{OTHERS} CREATE SCHEMA parts;
         CREATE TABLE people (id int PRIMARY KEY, email text, born date, gone text, age int) PARTITION BY RANGE (id);
         CREATE TABLE parts.low PARTITION OF people FOR VALUES FROM (0) TO (100);
         INSERT INTO people SELECT g, '{SECRET}', '-infinity', '{SECRET}', 1 FROM generate_series(1, 3) g"
    ));
    let worker = river.set("tables", people(json!([]))).stream();
    river.source.sql(&format!("ALTER TABLE people ADD card text DEFAULT '{SECRET}'; UPDATE people SET age = 2"));
    river.await_folded("public.people");
    worker.stop();

    let worker = river.set_target("fileZone.retention", "Forever").stream();
    river.source.sql(
        "CREATE TABLE parts.high (LIKE people INCLUDING ALL);
         INSERT INTO parts.high SELECT 100, email, born, gone, age, card FROM people LIMIT 1;
         ALTER TABLE people ATTACH PARTITION parts.high FOR VALUES FROM (100) TO (200)",
    );
    river.cli(&["run-now"]).expect(0, &[]);
    river.source.sql("UPDATE people SET age = 3");
    let lsn = river.lsn();
    river.cli(&["run-now"]).expect(0, &[]);
    river.source.sql("ALTER TABLE people DROP gone");
    river.cli(&["history", "restart", "people"]).expect(0, &[]);

    // A table that fails to load has its changes copied out of the journal.
    river.target.sql("ALTER TABLE people ADD CONSTRAINT young CHECK (age < 4) NOT VALID");
    river.source.sql("UPDATE people SET age = 4");
    river.await_state("public.people", "Failed");
    eventually(|| {
        await_round(&river);
        holds(!under(&river, "unloaded").is_empty(), "nothing is copied")
    });
    worker.stop();
    river.source.sql("UPDATE people SET age = 5");
    river.set("target.paused", true).tune("HOUSEKEEPING_MS", 3_600_000).cli(&["run", "--once"]);
    let everywhere = ["bases", "changes", "history", "manifests", "public.people", "reloads", "snapshot", "unloaded"];
    assert_eq!(holders(&river, SECRET), everywhere);
    assert!(!holders(&river, "-infinity").is_empty());

    let hidden = json!([
        {"name": "email", "hash": {}},
        {"name": "born", "exclude": true},
        {"name": "gone", "exclude": true, "optional": true},
        {"name": "card", "sourceExpression": "left(card, 1)"},
    ]);
    let worker = river.set("tables", people(hidden)).start();
    await_purged(&river);
    assert_eq!([holders(&river, SECRET), holders(&river, "-infinity")], [[""; 0]; 2]);
    assert_says(river.table("public.people")["message"].as_str().unwrap(), &["email", "removed from the File Zone"]);

    river.target.sql("ALTER TABLE people DROP CONSTRAINT young");
    river.set("target.paused", false);
    river.target.await_answer("SELECT count(*) FROM people WHERE __op = 'update' AND age >= 4", "8");
    worker.stop();
    // The values are gone, so the columns must stay out of a restore even without their rules.
    river.set("tables", people(json!([]))).once();
    river.cli(&["restore", "people", "--lsn", &lsn, "--schema", "old"]).expect(0, &[]);
    assert_eq!(river.target.columns("old.people").unwrap(), "age, id");
    assert_eq!(river.target.sql("SELECT sum(id), sum(age) FROM old.people"), "106|12");
}

#[test]
fn a_purge_is_finished_after_a_crash_and_only_then_reported() {
    each(["purge.manifests", "purge.file_replaced", "purge.before_commit"], |point| {
        let mut river = River::new(&format!(
            "CREATE TABLE people (email text, age int); ALTER TABLE people REPLICA IDENTITY FULL;
             INSERT INTO people VALUES ('{SECRET}', 1), ('{SECRET}-2', 1)"
        ));
        river.once();
        river.replicate("UPDATE people SET age = 2 WHERE email LIKE '%2'", &["people"]);
        let lsn = river.lsn();
        river.once();
        river.set("tables", json!([{"name": "public.people", "columns": [{"name": "email", "exclude": true}]}]));
        river.crash_at(point);
        assert_ne!(river.table("public.people")["hiddenValues"], "Purged");
        river.once();
        await_purged(&river);
        assert_eq!(holders(&river, SECRET), [""; 0]);
        river.cli(&["restore", "people", "--lsn", &lsn, "--schema", "old"]).expect(0, &[]);
        assert_eq!(river.target.sql("SELECT age FROM old.people ORDER BY age"), "1\n2");
    });
}

#[test]
fn a_hashed_key_and_a_former_name_of_the_table_are_purged_too() {
    let mut river =
        River::new(&format!("CREATE TABLE staff (email text PRIMARY KEY); INSERT INTO staff VALUES ('{SECRET}')"));
    river.once();
    river.source.sql("ALTER TABLE staff RENAME TO people");
    river.once();
    let lsn = river.lsn();
    river.once();
    river.set(
        "tables",
        json!([{"name": "public.*"}, {"name": "public.people", "columns": [{"name": "email", "hash": {}}]}]),
    );
    river.once();
    await_purged(&river);
    assert_eq!(holders(&river, SECRET), [""; 0]);
    river.cli(&["restore", "people", "--lsn", &lsn, "--schema", "old"]).expect(1, &["key column email"]);
}
