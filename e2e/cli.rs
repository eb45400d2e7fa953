//! The commands that act on files.

use std::fs;

use serde_json::json;

use crate::rig::{CHANGES, CommandOutput, ITEMS, River, eventually, holds, program};

#[test]
fn a_wrong_call_or_manifest_exits_2_and_starts_nothing() {
    let mut river = River::new(ITEMS);
    river.cli(&["run", "--twice"]).expect(2, &["--twice"]);
    river.cli(&["run", "-f", "absent.yaml"]).expect(2, &["absent.yaml"]);
    river.cli(&["run", "other"]).expect(2, &["no River named other"]);
    river.set("flushIntervall", "1s").cli(&["run"]).expect(2, &["river.yaml:", "Did you mean flushInterval?"]);
    river.set("flushIntervall", json!(null)).set("target.name", "absent").cli(&["check"]).expect(2, &["Target absent"]);
    river.set("target.name", "copy").set("source.postgres.userFrom", json!({"name": "absent", "key": "user"}));
    river.cli(&["teardown"]).expect(2, &["Secret absent"]);
    assert!(!river.path(".tailrace").exists() && river.source.slots().is_empty());
}

#[test]
fn status_and_teardown_follow_a_river_through_its_life() {
    let mut river = River::new(ITEMS);
    assert_eq!(river.ready()["reason"], "NotStarted");

    river.once();
    river.cli(&["status"]).expect(0, &["Streaming, 1/1 tables", "public.items"]);
    river.set("deletionPolicy", "Retain").cli(&["teardown"]).expect(0, &["pg_drop_replication_slot"]);
    river.replicate(CHANGES, &["items"]);
    river.set("deletionPolicy", "Delete").cli(&["teardown"]).expect(0, &[]);
    assert!(river.source.slots().is_empty() && !river.zone().exists());
    assert_eq!(river.ready()["reason"], "NotStarted");
    river.assert_equal(&["items"]);
}

#[test]
fn a_running_worker_follows_its_files_and_survives_a_wrong_edit() {
    let mut river = River::new(&format!("{ITEMS} CREATE TABLE later (id int PRIMARY KEY)"));
    let worker = river.set("tables", json!([{"name": "public.items"}])).stream();
    river.set("tabels", json!([]));
    eventually(|| holds(worker.log().contains("Did you mean tables?"), worker.log()));
    river.set("tabels", json!(null)).set("target.name", "absent");
    eventually(|| holds(river.await_reason("InvalidSpec").contains("Target absent"), "it names another mistake"));
    river.source.sql(CHANGES);
    river.await_equal(&["items"]);

    river.set("target.name", "copy").set("tables", json!([{"name": "public.*"}]));
    river.await_state("public.later", "Streaming");
    river.await_reason("Running");
    worker.stop();
}

#[test]
fn a_river_keeps_the_zone_that_it_began_with() {
    let mut river = River::new(ITEMS);
    river.once();
    let elsewhere = river.path("elsewhere");
    river.set_target("fileZone.url", format!("file://{}", elsewhere.display()));
    river.replicate(CHANGES, &["items"]);
    assert!(!elsewhere.exists());
}

#[test]
fn several_rivers_run_from_a_folder_and_from_standard_input() {
    let (first, second) = (River::new(ITEMS), River::new(ITEMS));
    let in_namespace = r#""metadata": {"namespace": "second","#;
    let piped = fs::read_to_string(second.path("river.yaml")).unwrap().replace(r#""metadata": {"#, in_namespace);
    let mut command = program(&first.binary);
    command.current_dir(first.path("")).args(["run", "--once", "--log-format", "json", "-f", ".", "-f", "-"]);
    let ran = CommandOutput::of(&mut command, &piped);
    assert!(ran.expect(0, &[]).stderr.lines().all(|line| line.starts_with('{')), "{}", ran.stderr);
    first.assert_equal(&["items"]);
    second.assert_equal(&["items"]);
}

#[test]
fn a_terminal_shows_progress_bars() {
    let river = River::new(
        "CREATE TABLE items AS SELECT generate_series(1, 1000000) AS id; ALTER TABLE items ADD PRIMARY KEY (id); ANALYZE items",
    );
    let mut terminal = program("script");
    terminal.current_dir(river.path("")).env("TERM", "xterm").env("BINARY", &river.binary);
    let screen = river.spawn(terminal.args(["-qfec", r#""$BINARY" run --once -f river.yaml"#, "/dev/null"]));
    eventually(|| holds(screen.log().contains("Streaming, 1/1 tables"), screen.log()));
    assert!(screen.log().lines().any(|line| line.contains("public.items") && line.contains('░')), "{}", screen.log());
}
