//! Loading modes, with changes that are hard to fold and large values that an update does not send.

use serde_json::json;

use super::{
    Attach, Pipeline,
    pipeline::{is_deleted, text},
};
use crate::rig::LARGE;

const KEYED: &[&str] = &["merged", "soft", "history", "overwritten", "emptied", "emptied_softly", "accumulated"];
const KEYLESS: &[&str] = &["bag", "soft_bag", "bag_history"];

const FIRST: &str = "
    INSERT INTO @ VALUES (21, 'new', NULL), (22, 'gone again', NULL), (23, '', large(23));
    DELETE FROM @ WHERE id IN (2, 22);
    UPDATE @ SET name = 'large value not sent' WHERE id IN (3, 23);
    UPDATE @ SET id = 104 WHERE id = 4;
    BEGIN; UPDATE @ SET id = -1 WHERE id = 5; UPDATE @ SET id = 5 WHERE id = 6; UPDATE @ SET id = 6 WHERE id = -1; COMMIT;
    UPDATE @ SET name = NULL, body = NULL WHERE id = 7;";

const SECOND: &str = "
    UPDATE @ SET name = 'and again' WHERE id IN (3, 5, 23, 104);
    INSERT INTO @ VALUES (2, 'back', NULL);
    DELETE FROM @ WHERE id IN (8, 21);";

fn on(tables: &[&str], script: &str) -> String {
    tables.iter().map(|table| script.replace('@', table)).collect()
}

pub fn every_loading_mode_follows_the_source(attach: Attach) {
    let keyed = "CREATE TABLE @ (id int PRIMARY KEY, name text, body text);
                 INSERT INTO @ SELECT g, 'row ' || g, CASE WHEN g < 8 THEN large(g) END FROM generate_series(1, 10) g;";
    let keyless = "CREATE TABLE @ (n int, name text); ALTER TABLE @ REPLICA IDENTITY FULL;
                   INSERT INTO @ VALUES (1, 'a'), (1, 'a'), (1, 'a'), (2, NULL), (2, NULL), (3, '');";
    let others = "CREATE TABLE empty (id int PRIMARY KEY);
                  CREATE TABLE pairs (region text, id uuid, n int, PRIMARY KEY (region, id));
                  INSERT INTO pairs SELECT 'r' || g % 2, md5(g::text)::uuid, g FROM generate_series(1, 6) g;";
    let mut pipeline =
        Pipeline::new(attach, &format!("{LARGE} {} {} {others}", on(KEYED, keyed), on(KEYLESS, keyless)));
    pipeline.override_tables(json!([
        {"name": "public.*soft*", "deletes": "Soft"},
        {"name": "public.*history", "loadingMode": "AppendOnly"},
        {"name": "public.overwritten", "loadingMode": "Overwrite"},
        {"name": "public.accumulated", "truncates": "Ignore"},
    ]));
    let all = [KEYED, KEYLESS, &["pairs"]].concat();
    pipeline.river.cli(&["check"]).expect(0, &[]);
    pipeline.replicate("", &all);
    let table_formats = !pipeline.target.only_appends();
    assert!(!table_formats || pipeline.rows("empty").is_empty());

    let one_copy = "DELETE FROM @ WHERE ctid = (SELECT min(ctid) FROM @ WHERE n = 1);
                    UPDATE @ SET n = 4 WHERE ctid = (SELECT min(ctid) FROM @ WHERE n = 2); INSERT INTO @ VALUES (3, '');";
    let pairs = "UPDATE pairs SET region = 'r2' WHERE n = 1; UPDATE pairs SET n = 0 WHERE n = 2; DELETE FROM pairs WHERE n = 3;";
    pipeline.replicate(&format!("{} {} {pairs}", on(KEYED, FIRST), on(KEYLESS, one_copy)), &all);
    assert_eq!(pipeline.count_by("history", "__op"), "delete: 6, insert: 3, snapshot: 10, update: 7");
    let rows = pipeline.rows("merged");
    let new = rows.iter().find(|row| text(row, "id") == "21").unwrap();
    for column in ["__transaction_id", "__transaction_order", "__lsn", "__ts_ms"] {
        assert!(text(new, column).parse::<i64>().is_ok_and(|number| number > 0), "{column} in {new:?}");
    }
    assert!(text(new, "__loaded_at").starts_with("20"), "{new:?}");

    let truncate = "CREATE TEMP TABLE was AS TABLE accumulated; TRUNCATE emptied, emptied_softly, accumulated;
                    INSERT INTO emptied VALUES (1, 'after', NULL); INSERT INTO emptied_softly VALUES (1, 'after', NULL);
                    CREATE SCHEMA expected; CREATE TABLE expected.accumulated AS TABLE was;";
    let all_but_one: Vec<_> = all.iter().copied().filter(|table| *table != "accumulated").collect();
    pipeline.replicate(&format!("{} {} {truncate}", on(KEYED, SECOND), on(KEYLESS, one_copy)), &all_but_one);
    pipeline.compare("accumulated", "expected.accumulated").unwrap();

    // Deleted rows keep their values, and a reload keeps them and the history.
    let deleted = |table| {
        let rows = pipeline.rows(table).into_iter().filter(is_deleted);
        let mut names: Vec<_> = rows.map(|row| text(&row, "name").to_owned()).collect();
        names.sort();
        names
    };
    let reloaded = ["merged", "soft", "history"];
    let before = table_formats.then(|| deleted("soft"));
    pipeline.replicate(&on(&reloaded, "ALTER TABLE @ ALTER id TYPE bigint;"), &reloaded);
    assert_eq!(pipeline.count_by("history", "__op"), "delete: 8, insert: 4, snapshot: 20, truncate: 1, update: 11");
    if let Some(before) = before {
        assert!(
            ["gone again", "new", "row 4", "row 8"].iter().all(|name| before.contains(&name.to_string())),
            "{before:?}"
        );
        assert_eq!(deleted("soft"), before);
        assert_eq!(deleted("soft_bag"), ["a", "a", "null", "null"]);
        assert!(deleted("emptied_softly").contains(&"row 10".into()));
    }
    pipeline.replicate(&on(&reloaded, "UPDATE @ SET name = 'after the reload' WHERE id < 4;"), &reloaded);
}
