//! What triggers a run, and what happens to a run that is interrupted.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Logic, step};
use crate::rig::{CommandOutput, each, eventually, holds, program};

const NOTE: &str =
    "{name: note, sql: 'SELECT {{run.number}} AS run', into: {table: public.runs, loadingMode: AppendOnly}}";

fn successes(status: &Value) -> i64 {
    status["runsSucceeded"].as_i64().unwrap()
}

#[test]
fn a_crash_after_any_commit_repeats_nothing() {
    each(1..=6, |crash_after| {
        let logic = Logic::new(
            r#"
steps:
  - {name: draw, sql: "SELECT nextval FROM dice", into: {variable: items}}
  - name: each
    loop:
      over: items
      as: item
      steps:
        - {name: add, sql: "SELECT {{item}} AS item, {{run.start}} AS began", into: {table: public.added, loadingMode: AppendOnly}}
        - {name: script, sql: "UPDATE dice SET nextval = nextval + 10"}
  - name: python
    python: {script: "tailrace.return_table([{'item': 0, 'began': tailrace.variables['run']['start']}])"}
    into: {table: public.added, loadingMode: AppendOnly}
"#,
        );
        logic.target().sql("CREATE TABLE dice AS SELECT generate_series(1, 2) AS nextval");
        logic.crash_after(crash_after, &["run", "--once"]);
        logic.cli(&["run", "--once"]).expect(0, &["Run 1 was interrupted", "Run 1 succeeded"]);
        let added = "SELECT array_agg(item ORDER BY item), count(DISTINCT began) FROM added";
        assert_eq!(logic.target().sql(added), "{0,1,2}|1");
        assert_eq!(logic.target().sql("TABLE dice ORDER BY 1"), "21\n22");
        assert_eq!(logic.step("add")["rows"], 2);
    });
}

#[test]
fn a_run_killed_in_a_statement_goes_on_there_and_a_second_run_waits() {
    let logic = Logic::new(&format!("steps: [{NOTE}, {{name: slow, sql: 'INSERT INTO slow VALUES (1); LOCK gate'}}]"));
    let target = logic.target();
    target.sql("CREATE TABLE slow (n int); CREATE TABLE gate ()");
    let gate = target.begin("LOCK gate");
    let mut killed = logic.start(&["run", "--once"]);
    target.await_answer("SELECT count(*) FROM pg_locks WHERE relation = 'gate'::regclass AND NOT granted", "1");
    logic.await_status(|status| step(status, "slow")["state"] == "Running");
    killed.signal(Signal::KILL);
    killed.wait();
    assert_eq!(logic.status()["conditions"][0]["reason"], "CutOff");

    let mut resumed = logic.start(&["run"]);
    logic.await_status(|status| status["phase"] == "Running");
    let mut second = logic.start(&["run-now"]);
    eventually(|| holds(second.log().contains("Waiting for another run"), second.log()));
    assert_eq!(target.sql("TABLE runs"), "1");
    gate.commit();
    assert!(resumed.wait().success() && second.wait().success());
    assert_eq!(target.sql("TABLE runs ORDER BY 1; SELECT count(*) FROM slow"), "1\n2\n2");
    logic.cli(&["activity"]).expect(0, &["The first run started", "Run 1 was interrupted", "Run 2 succeeded"]);
}

#[test]
fn a_schedule_runs_until_it_is_suspended_and_follows_edits() {
    let spec = |schedule: &str| format!("{{schedule: '{schedule}', timeZone: Asia/Kolkata, steps: [{NOTE}]}}");
    let logic = Logic::new(&spec("@every 1s"));
    let worker = logic.start(&["run"]);
    let status = logic.await_status(|status| successes(status) >= 2);
    assert_eq!(status["history"][0]["request"]["trigger"], "Schedule");

    logic.cli(&["suspend"]).expect(0, &["is suspended"]);
    let held = logic.await_status(|status| status["phase"] == "Suspended" && status["nextRunAt"].is_null());
    logic.cli(&["run-now"]).expect(1, &["Resume it first"]);
    logic.once();
    logic.write(&spec("0 2 29 2 *"));
    logic.cli(&["resume"]).expect(0, &["is resumed"]);
    let resumed = logic.await_status(|status| status["nextRunAt"].is_string());
    assert!(resumed["nextRunAt"].as_str().unwrap().ends_with("-02-28T20:30:00Z"), "{resumed}");
    assert!(successes(&resumed) <= successes(&held) + i64::from(held["request"].is_object()));
    worker.stop();
}

#[test]
fn a_rivers_load_begins_a_run() {
    let mut logic = Logic::new("steps: []");
    logic.with_river = true;
    logic.write(
        "{afterRiver: {name: test}, steps: [{name: count, sql: SELECT count(*) FROM orders, into: {table: mart.n}}]}",
    );
    let worker = logic.start(&["run"]);
    logic.target().await_answer("TABLE mart.n", "4");
    logic.river.source.sql("DELETE FROM orders WHERE id = 1");
    logic.target().await_answer("TABLE mart.n", "3");
    assert_eq!(logic.await_status(|status| successes(status) >= 2)["history"][0]["request"]["trigger"], "RiverLoad");
    worker.stop();

    // With --once, the Rivers come first.
    logic.river.source.sql("DELETE FROM orders WHERE id = 2");
    logic.once();
    assert_eq!(logic.target().sql("TABLE mart.n"), "2");
}

#[test]
fn an_action_runs_once_for_each_name() {
    let mut logic = Logic::new("steps: []");
    let action = |name: &str| {
        let spec = json!({"logicRiver": {"name": "daily"}, "runNow": {}});
        json!({"apiVersion": "tailrace.dev/v1alpha1", "kind": "RiverAction", "metadata": {"name": name}, "spec": spec})
    };
    let spec = format!("{{schedule: '0 0 29 2 *', steps: [{NOTE}]}}");
    logic.more = format!("{}\n---\n{}", action("first"), action("second"));
    logic.write(&spec);
    logic.once();
    logic.cli(&["run-now", "--name", "first"]).expect(0, &["Run 1 succeeded"]);
    let worker = logic.start(&["run"]);
    logic.more += &format!("\n---\n{}", logic.cli(&["run-now", "--name", "third", "--dry-run"]).stdout);
    logic.write(&spec);
    let status = logic.await_status(|status| status["history"][0]["request"]["id"] == "third");
    assert_eq!(successes(&status), 3);
    worker.stop();
    assert_eq!(logic.target().sql("TABLE runs ORDER BY 1"), "1\n2\n3");

    let manifests = std::fs::read_to_string(logic.river.path("logic.yaml")).unwrap();
    let mut piped = program(&logic.river.binary);
    CommandOutput::of(piped.args(["run", "--once", "-f", "-"]).current_dir(logic.river.path("")), &manifests)
        .expect(0, &["Run 4"]);
    logic.cli(&["check"]).expect(0, &["LogicRiver daily", "ok"]);
    logic.cli(&["teardown"]).expect(0, &["LogicRiver daily"]);
    assert!(!logic.zone("state.json").exists() && logic.target().has_table("runs"));
}
