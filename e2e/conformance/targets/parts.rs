//! `history restart --where`. The target is made stale by skipping changes, which works in any kind of target.

use serde_json::json;

use super::{
    Attach, Pipeline,
    pipeline::{is_deleted, text},
};

const TABLES: &[&str] = &["merged", "soft", "history", "bag", "bag_history"];
const CONDITION: &str = "day >= date '2030-01-01' + 5 AND price < 100 AND lower(note) <> 'other'";

fn on_all(script: &str) -> String {
    let for_table = |table: &&str| {
        script.replace("TABLE_NAME", table).replace("ROW_ID", if table.starts_with("bag") { "n" } else { "id" })
    };
    TABLES.iter().map(for_table).collect()
}

pub fn only_the_matching_rows_are_reloaded(attach: Attach) {
    let create = on_all(
        "CREATE TABLE TABLE_NAME (ROW_ID int, day date, price numeric(8,2), note text);
         ALTER TABLE TABLE_NAME REPLICA IDENTITY FULL;
         INSERT INTO TABLE_NAME SELECT g, date '2030-01-01' + g, g * 1.5, 'first' FROM generate_series(1, 10) g;",
    );
    let keys: String = TABLES[..3].iter().map(|table| format!("ALTER TABLE {table} ADD PRIMARY KEY (id);")).collect();
    let mut pipeline = Pipeline::new(attach, &(create + &keys));
    pipeline.override_tables(json!([
        {"name": "public.soft", "deletes": "Soft"},
        {"name": "public.*history", "loadingMode": "AppendOnly"},
    ]));
    pipeline.river.once();
    let reload = |pipeline: &Pipeline, condition: &str| {
        pipeline.river.cli(&["history", "restart", "public.*", "--where", condition])
    };
    if pipeline.target.only_appends() {
        reload(&pipeline, CONDITION).expect(1, &["files target", "resync the whole table"]);
        return;
    }

    // 1 and 2 are outside the part. 3 moves into it, 6 changes within it, 7 leaves it, and 8 is deleted.
    pipeline.capture(&on_all(
        "UPDATE TABLE_NAME SET note = 'missed' WHERE ROW_ID IN (1, 6); DELETE FROM TABLE_NAME WHERE ROW_ID IN (2, 8);
         UPDATE TABLE_NAME SET day = '2030-02-01' WHERE ROW_ID = 3; UPDATE TABLE_NAME SET note = 'Other' WHERE ROW_ID = 7;
         INSERT INTO TABLE_NAME VALUES (11, '2030-03-01', 1, 'missed');",
    ));
    let now = pipeline.river.source.sql("SELECT pg_current_wal_insert_lsn()");
    pipeline.river.cli(&["position", "public.*", "--lsn", &now]).expect(0, &[]);
    let untouched = |pipeline: &Pipeline, table: &str| {
        let mut rows = pipeline.rows(table);
        rows.retain(|row| {
            ["1", "2", "4", "5", "9", "10"].iter().any(|id| [text(row, "id"), text(row, "n")].contains(id))
        });
        rows.sort();
        rows
    };
    let before: Vec<_> = TABLES.iter().map(|table| untouched(&pipeline, table)).collect();

    // Without a key, nothing connects the old and the new version of the rows 3 and 7.
    reload(&pipeline, CONDITION).expect(
        0,
        &[
            "public.merged: 6 matching rows in the source, 4 written, 1 removed",
            "public.history: 6 matching rows in the source, 4 written, 1 removed",
            "public.bag: 6 matching rows in the source, 3 written, 3 removed",
        ],
    );
    for (table, before) in TABLES.iter().zip(before) {
        assert_eq!(untouched(&pipeline, table), before, "{table}");
    }
    assert_eq!(pipeline.count_by("merged", "note"), "Other: 1, first: 7, missed: 2");
    assert_eq!(pipeline.rows("soft").iter().filter(|row| is_deleted(row)).count(), 1);

    reload(&pipeline, "price IN (1.5, 3, 4.5) OR note = 'Other'").expect(0, &[]);
    pipeline.assert_equal(TABLES);
    pipeline.replicate(
        &on_all("UPDATE TABLE_NAME SET note = 'last' WHERE ROW_ID < 7; DELETE FROM TABLE_NAME WHERE ROW_ID = 11;"),
        TABLES,
    );
}
