//! The commands that show what a River is doing: `sample`, `activity` and `status --watch`.

use serde_json::{Value, json};

use crate::rig::{CHANGES, ITEMS, LARGE, OTHERS, River, assert_says, eventually, holds, run};

fn lines(river: &River, arguments: &[&str]) -> Vec<Value> {
    let printed = run(river.command(arguments).args(["-o", "json"]));
    printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_sample_shows_events_as_they_will_be_loaded() {
    let pages = "CREATE TABLE pages (id int PRIMARY KEY, \"Page no\" numeric(4,1), mail text, card text, body text);
                 INSERT INTO pages VALUES (1, 1.5, 'a@example.com', '4111', large(1))";
    let mut river = River::new(&format!("{LARGE} {pages}"));
    let columns = json!([{"name": "card", "exclude": true}, {"name": "mail", "hash": {}}]);
    river.set("tables", json!([{"name": "public.pages", "columns": columns}])).once();
    let worker = river.set("target.paused", true).start();
    river.source.sql("UPDATE pages SET \"Page no\" = 2; INSERT INTO pages (id, body) VALUES (2, E'\\x1b[2J'); DELETE FROM pages WHERE id = 1");
    river.await_captured();

    let events = lines(&river, &["sample", "--table", "public.pages"]);
    let brief: Vec<_> = events.iter().map(|event| json!([event["__op"], event["id"], event["Page_no"]])).collect();
    assert_eq!(
        json!(brief),
        json!([["snapshot", 1, "1.5"], ["update", 1, "2.0"], ["insert", 2, null], ["delete", 1, null]])
    );
    assert_eq!((&events[1]["__unchanged"], events[1].get("body")), (&json!(["body"]), None));
    assert_eq!(events[1]["mail"], river.source.sql("SELECT encode(sha256('a@example.com'), 'hex')"));
    assert!(events.iter().all(|event| event.get("card").is_none()));
    let shown = river.cli(&["sample", "pages"]).expect(0, &["(unchanged)", r"\u{1b}[2J"]).said();
    assert!(!shown.contains('\x1b'));
    worker.stop();

    assert_eq!(lines(&river, &["sample", "pages", "--limit", "2"]), events[2..]);
    river.cli(&["sample", "--table", "public.page"]).expect(2, &["The most similar names are public.pages"]);
    river.set("target.paused", false).once();
    let loaded = river.target.sql("SELECT __transaction_id, __transaction_order, __lsn, __ts_ms FROM pages");
    let metadata =
        ["__transaction_id", "__transaction_order", "__lsn", "__ts_ms"].map(|name| events[2][name].to_string());
    assert_eq!(loaded, metadata.join("|"));
}

#[test]
fn the_activity_log_says_who_did_what_for_the_whole_life_of_a_river() {
    let mut river = River::new(&format!("{ITEMS} {OTHERS}"));
    let url = format!("file://{}", river.path("lake").display());
    river.set_target("fileZone", json!({"url": url, "retention": "1ms"})).tune("HOUSEKEEPING_MS", 100);
    river.env.insert("USER".into(), "operator-on-duty".into());
    // Each change that is undone below is undone before the log is written again.
    let worker = river.tune("ACTIVITY_MS", 3_600_000).stream();
    for command in
        [&["suspend"][..], &["resume"], &["skip", "public.others"], &["run-now", "items", "--name", "by-hand"]]
    {
        river.cli(command).expect(0, &[]);
    }
    river.source.sql(CHANGES);
    river.await_equal(&["items"]);

    let right = river.source.url();
    river.set("source.postgres.url", "postgres://me:sesame@127.0.0.1:1/shop").await_reason("Unreachable");
    river.set("source.postgres.url", right).await_reason("Running");
    river.source.sql("CREATE TABLE keyless (n int)");
    river.await_state("public.keyless", "Failed");
    worker.stop();
    run(&mut river.command(&["teardown"]));

    let actions = |filter: &[&str]| {
        let entries = lines(&river, &[&["activity"], filter].concat());
        let mut actions: Vec<_> = entries.iter().map(|entry| entry["action"].as_str().unwrap().to_owned()).collect();
        actions.dedup();
        actions.join(" ")
    };
    assert_eq!(actions(&["--author", "operator-on-duty"]), "Suspended Resumed SpecChanged Skipped RunNow");
    assert_eq!(actions(&["--severity", "medium", "--author", "manifest"]), "SpecChanged");
    assert_eq!(actions(&["--severity", "High"]), "Created Unreachable Deleted");
    assert_eq!(actions(&["--severity", "Critical"]), "NoReplicaIdentity");
    assert_eq!(actions(&["--table", "public.items"]), "SnapshotLoaded RunNow Synced");
    assert_eq!(actions(&["--author", "nobody"]), "");
    let all = river
        .cli(&["activity"])
        .expect(0, &["by-hand began", "1 inserts, 1 updates", "Changed source.postgres.url"])
        .said();
    assert!(!all.contains("sesame"), "{all}");
    let first = lines(&river, &["activity"]).remove(0);
    assert_eq!(first.as_object().unwrap().keys().count(), 6);
    assert_eq!((&first["message"], &first["table"]), (&json!("Created the River."), &Value::Null));
}

#[test]
fn a_watched_status_shows_a_bar_and_then_the_stream() {
    let mut river =
        River::new("CREATE TABLE many (id int PRIMARY KEY); INSERT INTO many SELECT generate_series(1, 3000)");
    river.target.sql("CREATE TABLE many (id int PRIMARY KEY)");
    let holds_the_snapshot_up = river.target.begin("LOCK many IN SHARE MODE");
    let worker = river.tune("CHUNK_ROWS", 500).start();
    let mut watcher = river.spawn(&mut river.command(&["status", "--watch"]));
    watcher.await_ready(|| river.logs().contains("[###################-] 99%"));
    drop(holds_the_snapshot_up);
    eventually(|| holds(watcher.log().contains("Streaming  100% (3,000 rows)"), watcher.log()));
    worker.stop();
}

#[test]
fn there_are_completions_and_examples_and_a_plug_in() {
    let river = River::new("");
    let script = run(crate::rig::program(&river.binary).args(["completions", "bash"]));
    let complete = "COMP_WORDS=(tailrace res); COMP_CWORD=1; _tailrace tailrace res tailrace; echo ${COMPREPLY[*]}";
    assert_eq!(
        crate::rig::try_run(&mut crate::rig::program("bash"), &format!("{script}\n{complete}")).unwrap(),
        "resume restore"
    );

    std::os::unix::fs::symlink(&river.binary, river.path("kubectl-tailrace")).unwrap();
    let mut kubectl = crate::rig::program(crate::rig::tools().join("bin/kubectl"));
    let help = run(kubectl.env("PATH", river.path("")).args(["tailrace", "restore", "--help"]));
    assert_says(&help, &["Usage: kubectl tailrace restore", "Examples:", "--schema recovered"]);
}
