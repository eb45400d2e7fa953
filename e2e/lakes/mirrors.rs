//! `iceberg` and `delta` over time, and beside other writers.

use std::fs;

use rustix::process::Signal;
use serde_json::json;

use super::{Format, Lake, trial};
use crate::{
    conformance::Trial,
    random::{Author, SETUP, TABLES},
    rig::{CHANGES, Cloud, ITEMS, LARGE, OTHERS, ObjectStore, River, SECRET_KEY, each, eventually, files, holds},
};

const MIRRORS: [Format; 2] = [Format::Iceberg, Format::Delta];

fn count(lake: &Lake, table: &str, ending: &str) -> usize {
    files(&lake.folder(table)).iter().filter(|file| file.to_str().unwrap().ends_with(ending)).count()
}

#[test]
fn any_history_ends_equal() {
    let setups = [
        (Format::Iceberg, "deletes", "Hard"),
        (Format::Delta, "deletes", "Soft"),
        (Format::Iceberg, "loadingMode", "AppendOnly"),
    ];
    each(setups.into_iter().zip(1..), |((format, field, value), seed)| {
        let mut author = Author::new(seed);
        let mut script = || author.script().replace("infinity", "2020-01-02");
        let (mut trial, _) = trial(format, &format!("{LARGE} {SETUP} {}", script()));
        trial.river.set(&format!("target.{field}"), value);
        trial.river.tune("CHUNK_ROWS", 10).tune("BATCH_BYTES", 50_000).tune("FILE_ROWS", 7).tune("INDEX_ROWS", 5);
        // The suite's replay takes `id` for a key.
        let tables: Vec<_> = TABLES.into_iter().filter(|table| value != "AppendOnly" || *table != "keyless").collect();
        for _ in 0..2 {
            let worker = trial.river.stream();
            trial.river.source.sql(&script());
            drop(worker);
            trial.follow(&script(), &tables);
        }
        trial.river.cli(&["verify"]).expect(0, &[]);
    });
}

#[test]
fn a_long_stream_leaves_few_files_and_few_versions() {
    each(MIRRORS, |format| {
        let (mut trial, lake) =
            trial(format, &format!("{ITEMS} {OTHERS} INSERT INTO items SELECT generate_series(6, 200)"));
        trial.river.set("flushInterval", "20ms").tune("LAKE_RETENTION_MS", 700).tune("HOUSEKEEPING_MS", 200);
        let worker = trial.river.stream();
        let bystander =
            lake.folder("items").join(if format == Format::Iceberg { "data/mine.parquet" } else { "mine.parquet" });
        fs::write(&bystander, "never the table's").unwrap();
        let of_idle_table = files(&lake.folder("others"));
        let (version, log) = match format {
            Format::Iceberg => ("lake.iceberg_table('public', 'items').metadata.last_sequence_number", ".avro"),
            _ => ("lake.delta_table('public', 'items').version()", ".json"),
        };
        eventually(|| {
            trial.river.source.sql(&format!("{CHANGES} SELECT pg_sleep(0.03);").repeat(10));
            holds(lake.try_python(version)?.as_u64() >= Some(45), "there are few versions")
        });
        eventually(|| {
            trial.river.source.sql("SELECT pg_logical_emit_message(true, 'test', '')");
            let left = [count(&lake, "items", ".parquet"), count(&lake, "items", log), count(&lake, "items", ".bin")];
            holds(left.iter().all(|files| *files <= 16), format!("{left:?} files are left"))
        });
        worker.stop();
        assert_eq!(files(&lake.folder("others")), of_idle_table);
        assert!(bystander.exists());
        if format == Format::Iceberg {
            // A crash right after a commit must not leave the metadata file that the commit dropped from the log.
            trial.capture(CHANGES);
            trial.crash_at("iceberg.committed");
        }
        let versions = count(&lake, "items", ".json");
        assert!(versions <= 21, "{versions} versions are left");
        trial.follow(&format!("{CHANGES} INSERT INTO others DEFAULT VALUES"), &["items", "others"]);
        assert!(!trial.river.logs().contains("WARN"), "{}", trial.river.logs());
    });
}

#[test]
fn a_load_reads_only_the_files_that_it_must_and_mends_its_index() {
    each(MIRRORS, |format| {
        let (mut trial, lake) = trial(
            format,
            "CREATE TABLE many (id text PRIMARY KEY, n int);
             INSERT INTO many SELECT md5(g::text), g FROM generate_series(1, 3000) g; ANALYZE many",
        );
        trial.river.tune("CHUNK_ROWS", 700).tune("FILE_ROWS", 500).tune("INDEX_ROWS", 400).once();
        let data: Vec<_> = files(&lake.folder("many"))
            .into_iter()
            .filter(|file| file.extension().is_some_and(|end| end == "parquet"))
            .collect();
        assert!(data.len() > 2);
        data.iter().for_each(|file| fs::rename(file, file.with_extension("away")).unwrap());
        trial.follow("UPDATE many SET n = -n WHERE n % 100 = 0; DELETE FROM many WHERE n % 77 = 0", &[]);
        data.iter().for_each(|file| fs::rename(file.with_extension("away"), file).unwrap());
        trial.assert_equal(&["many"]);

        let index = files(&trial.river.path("lake/_tailrace/tables/public/many/index"));
        fs::write(index.iter().find(|file| file.extension().unwrap() == "keys").unwrap(), "damaged").unwrap();
        trial.follow("UPDATE many SET n = 0 WHERE n % 10 = 1", &["many"]);
        assert_eq!(trial.river.logs().matches("is in the target").count(), 1, "it was reloaded");
    });
}

/// Makes changes, and lets another program commit while the worker is about to.
pub fn race(trial: &mut Trial, lake: &Lake, other: &str) {
    trial.capture(CHANGES);
    let mut worker = trial.river.start_to_freeze("load.before_commit");
    worker.await_frozen();
    lake.python(other);
    worker.signal(Signal::CONT);
    eventually(|| trial.compare("items", "items"));
    worker.stop();
}

#[test]
fn delta_adopts_a_table_and_outlasts_another_writers_commits() {
    let (mut trial, lake) = trial(Format::Delta, ITEMS);
    lake.python(
        "rows = pyarrow.table({'id': [1, 99], 'name': ['old', 'theirs']})
         deltalake.write_deltalake(lake.folder('public', 'items'), rows)",
    );
    lake.set(&mut trial.river, "deletionVectors", false);
    trial.river.once_fails(&["has rows that this River did not load"]);
    trial.river.set("target.onExistingTable", "Adopt").once();
    assert_eq!(trial.tally("items", "id"), "1: 1, 2: 1, 3: 1, 4: 1, 5: 1, 99: 1");
    trial.river.cli(&["verify", "--repair"]).expect(0, &["1 that only the target keeps"]);
    trial.river.set("target.onExistingTable", "Fail").cli(&["verify"]).expect(1, &["DIFFERS", "(99)"]);
    trial.river.cli(&["verify", "--repair"]).expect(0, &[]);

    let table = "lake.delta_table('public', 'items')";
    trial.follow("INSERT INTO items VALUES (6, 'a second file')", &["items"]);
    race(&mut trial, &lake, &format!("{table}.optimize.compact()\n{table}.create_checkpoint()"));
    race(&mut trial, &lake, &format!("{table}.alter.set_table_description('theirs')"));
    assert_eq!(
        lake.python(&format!("[{table}.metadata().description, {table}.to_pyarrow_table().num_rows]")),
        json!(["theirs", 6])
    );
}

#[test]
fn a_position_moves_back_and_a_restore_lands_beside() {
    each(MIRRORS, |format| {
        let (mut trial, lake) = trial(format, &format!("{ITEMS} {}", ITEMS.replace("items", "history")));
        trial.refine(json!([{"name": "public.history", "loadingMode": "AppendOnly"}]));
        trial.river.once();
        let before = trial.river.source.sql("SELECT pg_current_wal_insert_lsn()");
        trial.capture(&format!("{CHANGES} {}", CHANGES.replace("items", "history")));
        trial.crash_at(if format == Format::Iceberg { "iceberg.committed" } else { "lake.table_committed" });
        trial.follow("", &["items", "history"]);
        trial.river.act("back", json!({"tables": ["*.*"], "changePosition": {"lsn": before}}));
        trial.river.act("old", json!({"tables": ["*.*"], "restore": {"lsn": before, "schema": "old"}}));
        trial.follow("", &["items", "history"]);
        assert_eq!(trial.tally("history", "__op"), "delete: 1, insert: 1, snapshot: 5, update: 1");
        let names = format!("[row[1] for row in lake.{}('old', 'items')['rows']]", format.connector());
        assert_eq!(lake.python(&names), json!(["item 1", "item 2", "item 3", "item 4", "item 5"]));
    });
}

#[test]
fn a_lake_can_be_on_azure() {
    let azurite = ObjectStore::start(Cloud::Azure);
    each(MIRRORS, |format| {
        let mut river = River::new(ITEMS);
        let url = format!("az://lake/{}", river.id);
        let lake = Lake::at(&mut river, format, url);
        lake.set(&mut river, "endpoint", format!("http://127.0.0.1:{}/dummy", azurite.port));
        lake.set(&mut river, "credentialsFrom.name", "keys");
        river.secret("AZURE_STORAGE_ACCOUNT_NAME", "dummy");
        river.secret("AZURE_STORAGE_ACCOUNT_KEY", "d3Jvbmc=");
        river.cli(&["check"]).expect(1, &["credentials may read, write"]);
        river.secret("AZURE_STORAGE_ACCOUNT_KEY", SECRET_KEY);
        river.once();
        river.source.sql(CHANGES);
        river.cli(&["verify"]).expect(0, &["public.items: 5 rows"]);
    });
}
