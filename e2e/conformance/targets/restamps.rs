//! What an incremental model needs of `__loaded_at`: a row that is new or has changed comes after every earlier stamp.

use serde_json::{Value, json};

use super::{
    Attach, Pipeline,
    pipeline::{Row, text},
};
use crate::rig::eventually;

const CREATE: &str = "CREATE TABLE NAME (id int PRIMARY KEY, email text, n int);
                      INSERT INTO NAME SELECT g, 'to' || g, g FROM generate_series(1, 3) g;";

/// Runs the River after `change`, and returns how many rows of each table an incremental model would then select.
/// Fails if it would miss a row whose values have changed.
#[track_caller]
fn selected_after(pipeline: &mut Pipeline, tables: &[&str], change: impl FnOnce(&mut Pipeline)) -> Vec<usize> {
    let before: Vec<_> = tables.iter().map(|table| pipeline.rows(table)).collect();
    change(pipeline);
    pipeline.river.once();
    let stamps = |rows: &[Row]| -> Vec<i64> {
        let texts = json!(rows.iter().map(|row| text(row, "__loaded_at")).collect::<Vec<_>>());
        let micros = format!(
            "SELECT (extract(epoch FROM t::timestamptz) * 1e6)::int8 FROM json_array_elements_text('{texts}') t"
        );
        pipeline.river.source.sql(&micros).lines().map(|line| line.parse().unwrap()).collect()
    };
    let mut counts = Vec::new();
    for (table, before) in tables.iter().zip(before) {
        let (newest, after) = (stamps(&before).into_iter().max().unwrap(), pipeline.rows(table));
        let unselected = after.iter().zip(stamps(&after)).filter(|(_, stamp)| *stamp <= newest).map(|(row, _)| row);
        let unselected: Vec<_> = unselected.collect();
        for row in &unselected {
            let is_same = |old: &Row| row.keys().all(|name| text(row, name) == text(old, name));
            assert!(before.iter().any(is_same), "{table} has changed unnoticed: {row:?}");
        }
        counts.push(after.len() - unselected.len());
    }
    counts
}

pub fn a_row_whose_values_change_gets_a_later_stamp(attach: Attach) {
    let on =
        |tables: &[&str], script: &str| tables.iter().map(|table| script.replace("NAME", table)).collect::<String>();
    let mut pipeline = Pipeline::new(attach, &on(&["soft", "history", "part_a", "part_b"], CREATE));
    if pipeline.target.only_appends() {
        return;
    }
    let merges = pipeline.target.merges_tables();
    let rules = |columns: Value| {
        json!([
            {"name": "public.soft", "deletes": "Soft", "columns": columns},
            {"name": "public.history", "loadingMode": "AppendOnly", "columns": columns},
            if merges { json!({"name": "public.part_*", "mergeInto": "parts"}) } else { json!({"name": "public.part_*"}) },
        ])
    };
    pipeline.override_tables(rules(json!([])));
    pipeline.river.once();
    let tables = ["soft", "history", "part_a"];
    let alter = |script: &str| {
        let script = on(&tables, script);
        move |pipeline: &mut Pipeline| drop(pipeline.river.source.sql(&script))
    };
    assert_eq!(
        selected_after(&mut pipeline, &tables, alter("ALTER TABLE NAME ADD empty int; DELETE FROM NAME WHERE id = 1;")),
        [1, 1, 0]
    );
    assert_eq!(
        selected_after(&mut pipeline, &tables, alter("ALTER TABLE NAME ADD kind text DEFAULT 'web';")),
        [3, 4, 2]
    );
    pipeline.assert_equal(&["soft", "history"]);

    let hash = json!({"name": "email", "hash": {}});
    selected_after(&mut pipeline, &tables[..2], |pipeline| pipeline.override_tables(rules(json!([hash]))));
    if pipeline.target.calculates() {
        let twice = json!({"name": "twice", "expression": "n * 2", "type": "int"});
        selected_after(&mut pipeline, &tables[..2], |pipeline| pipeline.override_tables(rules(json!([hash, twice]))));
    }
    selected_after(&mut pipeline, &tables, alter("TRUNCATE NAME; INSERT INTO NAME (id) VALUES (7);"));
    if !merges {
        return;
    }

    // A new member's snapshot is staged, another member is loaded, and only then is the snapshot loaded.
    pipeline.river.source.sql(&on(&["part_c"], CREATE));
    pipeline.crash_at("load.before_reload");
    pipeline.river.source.sql("UPDATE part_b SET n = 0");
    pipeline.river.tune("INSTALLS_TOGETHER", 2);
    let worker = pipeline.river.start();
    eventually(|| pipeline.compare_member("part_b"));
    worker.stop();
    pipeline.river.tune("INSTALLS_TOGETHER", 0);
    assert_eq!(selected_after(&mut pipeline, &["part_a"], |_| ()), [3]);
}
