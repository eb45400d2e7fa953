//! `__loaded_at`, by which an incremental model finds the rows that have changed.

use std::collections::BTreeMap;

use serde_json::json;

use super::{Attach, Pipeline, pipeline::text};

const TABLES: &[&str] = &["merged", "soft", "overwritten"];

fn on_each(script: &str) -> String {
    TABLES.iter().map(|table| script.replace('@', table)).collect()
}

pub fn a_reload_stamps_only_the_rows_that_differ(attach: Attach) {
    let setup = "CREATE TABLE @ (id int PRIMARY KEY, name text, amount float8, attributes json);
                 INSERT INTO @ VALUES (1, 'same', 1.5, '{}'), (2, NULL, NULL, NULL), (3, 'Case', 0, '1'), (4, 'gone', 0, '1'),
                                      (5, 'deleted', 0, '1'), (6, NULL, 0, '1');";
    let mut pipeline = Pipeline::new(attach, &on_each(setup));
    if pipeline.target.only_appends() {
        return;
    }
    pipeline.override_tables(json!([
        {"name": "public.soft", "deletes": "Soft"},
        {"name": "public.overwritten", "loadingMode": "Overwrite"},
    ]));
    pipeline.replicate("", TABLES);
    pipeline.replicate(&on_each("DELETE FROM @ WHERE id = 5;"), TABLES);
    let stamps = |table: &&str| -> BTreeMap<_, _> {
        let rows = pipeline.rows(table);
        rows.iter().map(|row| (text(row, "id").to_owned(), text(row, "__loaded_at").to_owned())).collect()
    };
    let before: Vec<_> = TABLES.iter().map(stamps).collect();

    // A rewrite changes rows without a trace in the log, so only a reload can bring these changes.
    let rewrite = "ALTER TABLE @ ALTER name TYPE text USING CASE id WHEN 3 THEN 'case' WHEN 6 THEN '' ELSE name END,
                                 ALTER id TYPE int USING CASE id WHEN 4 THEN 7 ELSE id END;
                   INSERT INTO @ VALUES (5, 'deleted', 0, '1');";
    pipeline.replicate(&on_each(rewrite), TABLES);
    for (table, before) in TABLES.iter().zip(before) {
        let unchanged: Vec<_> = stamps(table).into_iter().filter(|(id, stamp)| before.get(id) == Some(stamp)).collect();
        assert_eq!(unchanged.iter().map(|(id, _)| id).collect::<Vec<_>>(), ["1", "2"], "{table}");
    }
    pipeline.replicate(&on_each("UPDATE @ SET name = 'after the reload' WHERE id IN (1, 3);"), TABLES);
}
