//! Schema changes, hostile names, and tables that another River loaded.

use serde_json::json;

use super::{Attach, Pipeline};
use crate::rig::ITEMS;

/// As the status prints them.
const HOSTILE: &[&str] = &[r#""Order Lines""#, "order", r#""../x'; DROP TABLE items; --""#, r#""名前%2F""#];

const HOSTILE_COLUMNS: &str = r#"(id int PRIMARY KEY, "from" text, "Mixed" text, mixed text, "a b" text, "a""b" text,
                                  "1st" text, "größe" text, __lsn text)"#;

pub fn columns_and_names_follow_the_source(attach: Attach) {
    let on_hostile =
        |script: &str| HOSTILE.iter().map(|table| script.replace('@', &format!("public.{table}"))).collect::<String>();
    let more = "ALTER TABLE items ADD code varchar(3) DEFAULT 'abc', ADD price numeric(5,2) DEFAULT 1.25, ADD old int;";
    let both = |script: &str| format!("{script}; {};", script.replace("items", "history"));
    let hostile = on_hostile(&format!(
        "CREATE TABLE @ {HOSTILE_COLUMNS};
         INSERT INTO @ SELECT g, 'a', 'b', 'c', 'd', 'e', 'f', 'g', 'h' FROM generate_series(1, 3) g;"
    ));
    let mut pipeline = Pipeline::new(attach, &format!("{} {hostile}", both(&format!("{ITEMS} {more}"))));
    pipeline.river.source.sql(&format!("{ITEMS} {more}").replace("items", "kept"));
    pipeline.override_tables(json!([
        {"name": "public.history", "loadingMode": "AppendOnly", "droppedColumns": "Drop"},
        {"name": "public.kept", "loadingMode": "AppendOnly"},
    ]));
    let tables = ["items", "history"];
    pipeline.replicate("", &tables);

    pipeline.river.source.sql(&on_hostile("UPDATE @ SET mixed = 'z' WHERE id = 1; DELETE FROM @ WHERE id = 2;"));
    pipeline.river.source.sql("ALTER TABLE kept DROP code; INSERT INTO kept VALUES (6)");
    for change in [
        "ALTER TABLE items ADD note text, ADD stock int DEFAULT 7; INSERT INTO items VALUES (6, 'six', 'x', 2, 3, 'n', 4)",
        "ALTER TABLE items RENAME name TO title; ALTER TABLE items DROP old, ALTER code TYPE text, ALTER price TYPE numeric(20,2);
         UPDATE items SET title = 'renamed', code = 'longer', price = 123456789012345678.99 WHERE id = 1",
        "ALTER TABLE items ADD name int, ADD old text; UPDATE items SET name = 1, old = 'new' WHERE id = 2",
    ] {
        // What such a target has written keeps its columns.
        let touch = if pipeline.target.only_appends() { "; UPDATE items SET id = id" } else { "" };
        pipeline.replicate(&both(&format!("{change}{touch}")), &tables);
    }
    for table in HOSTILE {
        pipeline.compare_by_index(table).unwrap();
    }

    assert_eq!(pipeline.count_by("kept", "code"), "abc: 5, null: 1", "a history keeps a dropped column");

    let other = format!("{}b", pipeline.river.id);
    pipeline.river.set("tables", json!([{"name": "public.items"}])).set("id", other);
    pipeline.river.source.sql("DELETE FROM items WHERE id = 3");
    pipeline.river.once_fails(&["items", "onExistingTable"]);
    assert!(pipeline.compare("items", "items").is_err(), "another River's table was changed");
    pipeline.river.set("target.onExistingTable", "Replace");
    pipeline.replicate("", &["items"]);
}
