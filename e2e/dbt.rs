//! The project of `docs/dbt.md`, run by real dbt on a PostgreSQL target.

use std::{fs, path::Path};

use serde_json::json;

use crate::rig::{CommandOutput, River, program, same, tools};

const PAGE: &str = include_str!("../docs/dbt.md");

/// Writes each code block that follows a line such as "`models/orders.sql`:" to that file.
fn write_project(folder: &Path, river: &River) {
    fs::create_dir_all(folder.join("models")).unwrap();
    let files: Vec<_> = PAGE.split("\n`models/").skip(1).map(|rest| rest.split_once("`:\n\n```").unwrap()).collect();
    assert_eq!(files.len(), 3);
    for (name, rest) in files {
        let block = rest.split_once('\n').unwrap().1.split_once("```").unwrap().0;
        fs::write(folder.join("models").join(name), block).unwrap();
    }
    let project = json!({"name": "shop", "profile": "shop", "flags": {"send_anonymous_usage_stats": false}});
    let port: u16 = river.target.sql("SHOW port").parse().unwrap();
    let output = json!({
        "type": "postgres", "host": "127.0.0.1", "port": port, "user": river.target.user, "password": "",
        "dbname": river.target.name, "schema": "mart",
    });
    fs::write(folder.join("dbt_project.yml"), project.to_string()).unwrap();
    let profiles = json!({"shop": {"target": "test", "outputs": {"test": output}}});
    fs::write(folder.join("profiles.yml"), profiles.to_string()).unwrap();
}

fn dbt(folder: &Path, arguments: &[&str]) -> CommandOutput {
    let mut dbt = program(tools().join("dbt/bin/dbt"));
    dbt.args(["--no-send-anonymous-usage-stats", "--no-version-check", "--no-use-colors"])
        .args(arguments)
        .current_dir(folder);
    CommandOutput::of(dbt.env("DO_NOT_TRACK", "1").env("HOME", folder).env("DBT_PROFILES_DIR", folder), "")
}

#[test]
#[ignore = "make test-dbt"]
fn the_project_in_the_manual_follows_the_source() {
    let mut river = River::new(
        "CREATE TABLE orders (id int PRIMARY KEY, code varchar(3), email text, note text);
         INSERT INTO orders SELECT g, 'abc', 'secret' || g, 'note' FROM generate_series(1, 10) g",
    );
    river.set("target.schema", "shop").set("target.deletes", "Soft").once();
    let folder = river.path("dbt");
    write_project(&folder, &river);
    let run = |river: &River, changes: &str, rows_read: &str| {
        river.source.sql(changes);
        river.once();
        dbt(&folder, &["run"]).expect(0, &[&format!("[{rows_read} in")]);
        same(&river.source, "orders", &river.target, "mart.orders", "mart.orders").unwrap();
    };
    run(&river, "", "SELECT 10");
    dbt(&folder, &["source", "freshness"]).expect(0, &["PASS"]);
    let changes =
        "UPDATE orders SET note = 'new' WHERE id = 1; DELETE FROM orders WHERE id = 2; INSERT INTO orders VALUES (11)";
    run(&river, changes, "INSERT 0 3");
    run(&river, "ALTER TABLE orders ADD channel text DEFAULT 'web'", "INSERT 0 11");
    river.set("target.droppedColumns", "Drop");
    run(
        &river,
        "ALTER TABLE orders DROP note, ALTER code TYPE text; UPDATE orders SET code = 'longer' WHERE id = 3",
        "INSERT 0 1",
    );

    river.set("tables", json!([{"name": "public.orders", "columns": [{"name": "email", "exclude": true}]}])).once();
    assert_eq!(river.target.sql("SELECT count(*), count(email) FROM mart.stg_orders"), "11|0");
    dbt(&folder, &["run"]).expect(0, &[]);
    assert_eq!(river.target.columns("mart.orders").unwrap(), "channel, code, id");
}
