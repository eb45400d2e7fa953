//! What only `files` does.

use std::fs;

use serde_json::json;

use super::{Format, pipeline};
use crate::rig::{CHANGES, ITEMS, LARGE, OTHERS, files};

#[test]
fn a_file_appears_whole_and_once_even_if_its_reader_takes_it_away() {
    let (mut pipeline, lake) = pipeline(Format::Parquet, ITEMS);
    pipeline.crash_at("files.committed");
    assert!(files(&lake.folder("items")).is_empty());
    pipeline.replicate("", &["items"]);
    let [snapshot] = &files(&lake.folder("items"))[..] else { panic!("a snapshot of five rows is one file") };
    let day = snapshot.parent().unwrap().file_name().unwrap().to_str().unwrap();
    assert!(day.parse::<chrono::NaiveDate>().is_ok() && snapshot.extension().unwrap() == "parquet", "{snapshot:?}");

    fs::remove_file(snapshot).unwrap();
    pipeline.capture(CHANGES);
    pipeline.crash_at("lake.table_committed");
    pipeline.river.once();
    assert_eq!(pipeline.count_by("items", "__op"), "delete: 1, insert: 1, update: 1");
    pipeline.river.cli(&["verify"]).expect(1, &["cannot compare"]);
}

#[test]
fn csv_keeps_null_apart_and_can_keep_formulas_as_text() {
    let (mut pipeline, lake) = pipeline(
        Format::Csv,
        &format!(
            "{LARGE} CREATE TABLE cells (id int PRIMARY KEY, words text, amount numeric);
             INSERT INTO cells VALUES (1, NULL, -1), (2, '', NULL), (3, '=1+1', -1), (4, '@a\"b', 0), (5, large(5), 0)"
        ),
    );
    lake.set(&mut pipeline.river, "compression", "Snappy");
    pipeline.river.cli(&["run", "--once"]).expect(2, &["Snappy only with Parquet"]);
    lake.set(&mut pipeline.river, "compression", "None").set(&mut pipeline.river, "escapeFormulas", true);
    pipeline.replicate("", &[]);
    pipeline.replicate("UPDATE cells SET amount = 1 WHERE id = 5", &[]);
    let written: Vec<_> = files(&lake.folder("cells")).iter().map(|file| fs::read_to_string(file).unwrap()).collect();
    let starts = ["id,words,amount,__", "1,,-1,", "2,\"\",,", "3,\"'=1+1\",-1,", "4,\"'@a\"\"b\",0,"];
    assert!(written[0].lines().zip(starts).all(|(line, start)| line.starts_with(start)), "{}", written[0]);
    assert!(written[1].contains("\n5,,1,") && written[1].ends_with(",update,\"[\"\"words\"\"]\"\n"), "{}", written[1]);
}

#[test]
fn a_resumed_snapshot_has_each_row_once_and_an_overwrite_leaves_one_copy() {
    let many = "CREATE TABLE many (id int PRIMARY KEY, name text);
                INSERT INTO many SELECT g, md5(g::text) FROM generate_series(1, 3000) g; ANALYZE many;";
    let (mut pipeline, lake) = pipeline(Format::JsonLines, &format!("{many} {OTHERS}"));
    lake.set(&mut pipeline.river, "compression", "Zstd");
    pipeline.override_tables(json!([{"name": "public.others", "loadingMode": "Overwrite"}]));
    pipeline.river.set("snapshot.parallelism", 1).tune("CHUNK_ROWS", 500);
    pipeline.crash_at("snapshot.chunk_committed:3");
    pipeline.replicate(
        "UPDATE many SET id = -id WHERE id % 100 = 0; DELETE FROM many WHERE id % 77 = 0",
        &["many", "others"],
    );
    pipeline.replicate("INSERT INTO others DEFAULT VALUES", &["others"]);
    assert_eq!(files(&lake.folder("others")).len(), 1);
}
