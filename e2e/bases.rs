//! Restoring after the snapshot has expired, from the bases into which the zone folds its expired changes.

use std::{fs, path::PathBuf};

use chrono::{DateTime, SecondsFormat, TimeDelta, Utc};
use rustix::process::Signal;
use serde_json::json;

use crate::{
    housekeeping::{await_round, under},
    rig::{CHANGES, Database, ITEMS, LARGE, OTHERS, River, Volume, assert_says, each, eventually, holds, same},
};

type Time = DateTime<Utc>;

fn printed(time: Time) -> String {
    time.to_rfc3339_opts(SecondsFormat::AutoSi, true)
}

/// Its history expires as soon as it is loaded.
pub fn expiring(setup: &str) -> River {
    let mut river = River::new(setup);
    river.set_target("fileZone.retention", "1ms").tune("HOUSEKEEPING_MS", 200);
    river
}

/// Its table `items` has a base, into which changes have been folded.
fn stopped_after_a_fold() -> River {
    let river = expiring(ITEMS);
    let worker = river.stream();
    river.source.sql(CHANGES);
    river.await_folded("public.items");
    worker.stop();
    river
}

impl River {
    pub fn restorable_from(&self, table: &str) -> Option<Time> {
        self.table(table)["restorableFrom"].as_str().map(|time| time.parse().unwrap())
    }

    /// Waits until every commit so far has expired.
    pub fn await_folded(&self, table: &str) {
        let now = Utc::now() + TimeDelta::seconds(1);
        eventually(|| holds(self.restorable_from(table) > Some(now), format!("not folded: {}", self.table(table))));
    }

    /// Stops expiry, and checks that the table can be restored to the present, from the time that its status gives.
    pub fn assert_restores(&mut self, table: &str) {
        self.set_target("fileZone.retention", "Forever").once();
        let from = self.restorable_from(&format!("public.{table}")).unwrap();
        self.cli(&["restore", table, "--time", &printed(from), "--schema", "earliest"]).expect(0, &[]);
        self.cli(&["restore", table, "--lsn", &self.lsn(), "--schema", "old"]).expect(0, &[]);
        let copy = format!("old.{table}");
        same(&self.source, table, &self.target, &copy, &copy).unwrap();
    }
}

const TABLES: [&str; 4] = ["pages", "marks", "log", "events"];

const SETUP: &str = "
    CREATE TABLE pages (id int PRIMARY KEY, n numeric(6,1), day date, body text, spare text);
    INSERT INTO pages SELECT g, g, 'infinity', CASE WHEN g % 4 = 0 THEN large(g) END, 's' FROM generate_series(1, 80) g;
    CREATE TABLE marks (n int, note text); ALTER TABLE marks REPLICA IDENTITY FULL;
    INSERT INTO marks SELECT g % 5, NULL FROM generate_series(1, 40) g;
    CREATE TABLE log (id int PRIMARY KEY, n int);
    CREATE SCHEMA parts; CREATE TABLE events (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
    CREATE TABLE parts.p0 PARTITION OF events FOR VALUES FROM (0) TO (100);
    INSERT INTO events SELECT g, 0 FROM generate_series(0, 99) g;";

fn random_changes(random: &mut fastrand::Rng) -> String {
    let statement = |_| {
        let (some, other) = (random.u32(0..5), random.u32(0..1000));
        match random.u32(0..12) {
            0 => format!("INSERT INTO pages (id, body) SELECT max(id) + 1, large({other}) FROM pages"),
            1 | 2 => format!("UPDATE pages SET n = {other} WHERE id % 5 = {some}"),
            3 | 4 => format!("UPDATE pages SET id = id + {} WHERE id % 5 = {some}", 1000 * random.u32(1..10_000) + 1),
            5 => format!("DELETE FROM pages WHERE id % 40 = {some}"),
            6 => format!("INSERT INTO marks SELECT g % 5, NULL FROM generate_series(1, {some} * 3) g"),
            7 => format!("DELETE FROM marks WHERE ctid IN (SELECT ctid FROM marks WHERE n = {some} LIMIT 2)"),
            8 => format!("UPDATE marks SET n = {some} WHERE ctid IN (SELECT ctid FROM marks LIMIT 3)"),
            9 if some == 0 => "TRUNCATE log".into(),
            9 | 10 => format!("INSERT INTO log VALUES ({some}, 0) ON CONFLICT (id) DO UPDATE SET n = {other}"),
            _ => format!("UPDATE events SET n = {other} WHERE id % 5 = {some}"),
        }
    };
    format!("BEGIN; {}; COMMIT", (0..5).map(statement).collect::<Vec<_>>().join("; "))
}

/// Changes that the log does not show as rows. Each cycle of the test makes its own.
fn migrations(cycle: usize) -> [String; 2] {
    let (from, to) = (cycle * 100 + 100, cycle * 100 + 200);
    let attach = format!(
        "CREATE TABLE parts.p{from} (LIKE events INCLUDING ALL);
         INSERT INTO parts.p{from} SELECT g, 1 FROM generate_series({from}, {from} + 30) g;
         ALTER TABLE events ATTACH PARTITION parts.p{from} FOR VALUES FROM ({from}) TO ({to});"
    );
    let alter = [
        "ALTER TABLE pages ADD added text DEFAULT 'older'; ALTER TABLE marks ADD flag bool DEFAULT true",
        "ALTER TABLE pages RENAME day TO date; ALTER TABLE pages ALTER n TYPE numeric(9,1); DROP TABLE parts.p0",
        "ALTER TABLE pages DROP spare; ALTER TABLE marks DROP flag; TRUNCATE parts.p100",
    ];
    [attach, alter[cycle].into()]
}

fn state(database: &Database, schema: &str) -> String {
    let digest = |table| {
        format!(
            "SELECT '{table}', count(*), md5(string_agg(r::text, '' ORDER BY r::text)) FROM (
                 SELECT to_jsonb(t) - ARRAY(SELECT jsonb_path_query(to_jsonb(t), '$.keyvalue() ? (@.key starts with \"__\").key') #>> '{{}}') AS r
                 FROM {schema}.{table} t) rows;"
        )
    };
    database.sql(&TABLES.map(digest).concat())
}

/// The source had `state` from `from` until `until`.
struct Moment {
    from: Time,
    until: Time,
    state: String,
}

struct Recorder(Vec<Moment>);

impl Recorder {
    fn record(&mut self, source: &Database, change: impl FnOnce()) {
        if let Some(last) = self.0.last_mut() {
            last.until = Utc::now() - TimeDelta::milliseconds(1);
        }
        change();
        let from = Utc::now();
        self.0.push(Moment { from, until: Time::MAX_UTC, state: state(source, "public") });
    }
}

#[test]
fn a_restore_shows_the_sources_own_states_after_many_rounds_of_expiry() {
    let mut river = expiring(&format!("{LARGE} {SETUP}"));
    let tables = json!([
        {"name": "public.*"},
        {"name": "public.pages", "deletes": "Soft"},
        {"name": "public.log", "loadingMode": "AppendOnly"},
    ]);
    river.set("tables", tables).tune("FOLD_BYTES", 40_000).tune("BATCH_BYTES", 30_000).once();
    let (source, mut random) = (river.source.clone(), fastrand::Rng::with_seed(18));
    let mut recorder = Recorder(Vec::new());
    let mut change = |recorder: &mut Recorder, transactions| {
        (0..transactions).for_each(|_| recorder.record(&source, || drop(source.sql(&random_changes(&mut random)))));
    };
    for cycle in 0..3 {
        let worker = river.set_target("fileZone.retention", "1ms").start();
        for migration in migrations(cycle) {
            change(&mut recorder, 6);
            recorder.record(&source, || {
                source.sql(&migration);
                river.cli(&["run-now"]).expect(0, &[]);
            });
        }
        change(&mut recorder, 6);
        river.await_folded("public.pages");
        worker.stop();

        let worker = river.set_target("fileZone.retention", "Forever").stream();
        let from = |table| river.restorable_from(&format!("public.{table}")).ok_or(format!("{table} has no base"));
        let froms = TABLES.map(|table| eventually(|| from(table)));
        let earliest = froms.into_iter().max().unwrap();
        eventually(|| holds(Utc::now() > earliest, "it is still ahead"));
        change(&mut recorder, 4);
        for (index, time) in [earliest, recorder.0[recorder.0.len() - 2].from].into_iter().enumerate() {
            let schema = format!("back_{cycle}_{index}");
            river.cli(&["restore", "--time", &printed(time), "--schema", &schema]).expect(0, &["4 tables"]);
            let moment = recorder.0.iter().find(|moment| (moment.from..=moment.until).contains(&time)).unwrap();
            assert_eq!(state(&river.target, &schema), moment.state, "{schema}");
        }
        let too_early = printed(froms[0] - TimeDelta::seconds(1));
        let refused = river.cli(&["restore", "pages", "--time", &too_early, "--schema", "never"]);
        refused.expect(1, &[&format!("the earliest time to which it can be restored is {}", printed(froms[0]))]);
        worker.stop();
    }
    assert!(!river.logs().contains("Resyncing"), "a new snapshot has stood in for a base:\n{}", river.logs());
    assert!(under(&river, "data/public.pages/snapshot").is_empty());
}

#[test]
fn a_fold_survives_a_crash_or_a_successor_at_each_step() {
    let points = ["base.file_written:2", "base.horizon_written", "base.committed", "base.deleted"];
    each(points.into_iter().flat_map(|point| [(point, "crash"), (point, "freeze")]), |(point, fault)| {
        let mut river = River::new(ITEMS);
        river.tune("HOUSEKEEPING_MS", 200).once();
        river.replicate(CHANGES, &["items"]);
        river.set_target("fileZone.retention", "1ms");
        let frozen = (fault == "freeze").then(|| river.start_to_freeze(point));
        match &frozen {
            Some(worker) => worker.await_frozen(),
            None => river.crash_at(point),
        }
        let successor = river.start();
        river.source.sql(CHANGES);
        river.await_equal(&["items"]);
        river.await_folded("public.items");
        if let Some(mut worker) = frozen {
            worker.signal(Signal::CONT);
            assert_eq!(worker.wait().code(), Some(1), "{}", worker.log());
        }
        let left = || (under(&river, "bases/public.items").len(), under(&river, "data").len());
        eventually(|| holds(left() == (1, 0), format!("{:?} files are left", left())));
        successor.stop();
        river.assert_restores("items");
    });
}

#[test]
fn a_resumed_snapshot_becomes_a_base_without_its_retracted_rows() {
    let mut river =
        expiring(&format!("{ITEMS} INSERT INTO items SELECT g, 'x' FROM generate_series(6, 3000) g; ANALYZE"));
    river.set("snapshot.parallelism", 1).tune("CHUNK_ROWS", 500).crash_at("snapshot.chunk_committed:3");
    river.source.sql("DELETE FROM items WHERE id % 7 = 0; UPDATE items SET id = -id WHERE id % 11 = 0");
    river.set_target("fileZone.retention", "Forever").once();
    assert!(!under(&river, "data/public.items/retracted").is_empty());
    river.source.sql(CHANGES);
    let worker = river.set_target("fileZone.retention", "1ms").start();
    eventually(|| holds(under(&river, "data/public.items/retracted").is_empty(), "the snapshot is kept"));
    worker.stop();
    river.assert_restores("items");
}

#[test]
fn the_retention_is_kept_in_full_and_an_idle_table_is_not_rewritten() {
    let more = "CREATE TABLE polled (id int PRIMARY KEY); CREATE TABLE skipped (id int PRIMARY KEY);";
    let mut river = River::new(&format!("{ITEMS} {OTHERS} {more}"));
    let tables = json!([
        {"name": "public.*"},
        {"name": "public.polled", "extract": {"mode": "UniqueIncrementing", "incrementingColumns": ["id"]}},
        {"name": "public.skipped", "historicalLoad": "Skip"},
    ]);
    let worker = river.set("tables", tables).tune("HOUSEKEEPING_MS", 200).stream();
    let snapshot: Vec<PathBuf> = under(&river, "data/public.items");
    river
        .source
        .sql("INSERT INTO others DEFAULT VALUES; INSERT INTO skipped VALUES (1); INSERT INTO polled VALUES (1)");

    river.set_target("fileZone.retention", "3s").await_folded("public.items");
    let from = river.restorable_from("public.items").unwrap();
    assert!(Utc::now() - from >= TimeDelta::seconds(2), "{from}");
    assert_eq!((under(&river, "data/public.items"), under(&river, "bases/public.items")), (snapshot, vec![]));
    assert_eq!(under(&river, "bases/public.others").len(), 1);
    for table in ["polled", "skipped"] {
        assert_eq!(river.restorable_from(&format!("public.{table}")), None);
        assert_eq!(river.table(&format!("public.{table}"))["message"], "");
        eventually(|| holds(under(&river, &format!("data/public.{table}")).is_empty(), "its files are kept"));
    }
    river.cli(&["status"]).expect(0, &["RESTORABLE FROM"]);
    worker.stop();
    river.assert_restores("items");
}

#[test]
fn a_moment_before_a_resync_is_restored_from_the_earlier_generations_base() {
    let mut river = stopped_after_a_fold();
    river.set_target("fileZone.retention", "Forever").once();
    let from = river.restorable_from("public.items").unwrap();
    eventually(|| holds(Utc::now() > from, "it is still ahead"));
    river.source.sql("CREATE MATERIALIZED VIEW kept AS TABLE items; DELETE FROM items WHERE id > 3");
    river.cli(&["history", "restart", "items"]).expect(0, &[]);
    river.once();
    assert_eq!(river.restorable_from("public.items"), Some(from));
    river.cli(&["restore", "items", "--time", &printed(from), "--schema", "before"]).expect(0, &[]);
    same(&river.source, "kept", &river.target, "before.items", "before.items").unwrap();

    let worker = river.set_target("fileZone.retention", "1ms").start();
    eventually(|| holds(under(&river, "bases/public.items").is_empty(), "the earlier base is kept"));
    worker.stop();
    river.assert_restores("items");
}

#[test]
fn changes_expire_while_a_backfill_or_a_partial_reload_is_paused() {
    let mut river = expiring(&format!("{LARGE} {SETUP}"));
    let with_backfill = |mode| json!([{"name": "public.*"}, {"name": "public.events", "historicalLoad": mode}]);
    let worker = river.set("tables", with_backfill("Paused")).stream();
    for changes in [String::new(), migrations(0)[0].clone()] {
        river.source.sql(&changes);
        river.await_state("public.events", "SnapshotPaused");
        river.source.sql("UPDATE events SET n = n + 1; DELETE FROM events WHERE id % 10 = n");
        river.await_folded("public.log");
        assert_eq!(river.restorable_from("public.events"), None);

        river.set("tables", with_backfill("Include")).await_equal(&["events"]);
        river.source.sql("UPDATE events SET n = n + 1 WHERE id % 2 = 0");
        if changes.is_empty() {
            river.await_folded("public.events");
            river.set("tables", with_backfill("Paused")).cli(&["run-now"]).expect(0, &[]);
        }
    }
    river.await_folded("public.events");
    worker.stop();
    assert!(!river.logs().contains("Resyncing"), "{}", river.logs());
    river.assert_restores("events");
}

#[test]
fn nothing_expires_under_a_restore() {
    let mut river = River::new(&format!("{ITEMS} {OTHERS}"));
    let worker = river.tune("HOUSEKEEPING_MS", 200).stream();
    river.source.sql(&format!("{CHANGES} CREATE MATERIALIZED VIEW kept AS TABLE items"));
    let obstacle = river.target.begin("CREATE SCHEMA old");
    river.act("back", json!({"tables": ["public.items"], "restore": {"lsn": river.lsn(), "schema": "old"}}));
    let waiting =
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    river.target.await_answer(waiting, "1");
    let from = river.restorable_from("public.items");
    river.set_target("fileZone.retention", "1ms").source.sql(CHANGES);
    (0..8).for_each(|_| await_round(&river));
    assert_eq!(river.restorable_from("public.items"), from);

    drop(obstacle);
    eventually(|| same(&river.source, "kept", &river.target, "old.items", "old.items"));
    river.await_folded("public.items");
    worker.stop();
}

#[test]
fn the_managed_zone_takes_a_retention_and_no_other_field() {
    let mut river = expiring(ITEMS);
    river.set_target("fileZone.region", "eu-west-1").cli(&["run", "--once"]).expect(2, &["fileZone", "set url too"]);
}

#[test]
fn a_table_whose_snapshot_is_gone_says_what_gives_it_a_base() {
    let mut river = River::new(&format!("{ITEMS} {OTHERS}"));
    river.tune("HOUSEKEEPING_MS", 200).once();
    under(&river, "data/public.items/snapshot").iter().for_each(|file| fs::remove_file(file).unwrap());
    let worker = river.set_target("fileZone.retention", "1ms").start();
    river.await_folded("public.others");
    let remedy = "tailrace history restart RIVER public.items";
    assert_says(&river.await_state("public.items", "Streaming"), &["cannot be restored", remedy]);
    assert_eq!(river.restorable_from("public.items"), None);
    river.cli(&["restore", "items", "--lsn", &river.lsn(), "--schema", "old"]).expect(1, &[remedy]);

    river.cli(&["history", "restart", "items"]).expect(0, &[]);
    river.await_folded("public.items");
    assert_eq!(river.table("public.items")["message"], "");
    worker.stop();
    river.assert_restores("items");
}

#[test]
fn a_damaged_list_of_bases_deletes_no_base() {
    let mut river = stopped_after_a_fold();
    river.set_target("fileZone.retention", "1h").once();
    let files = under(&river, "bases");
    let horizon = files.iter().find(|file| file.extension().is_some_and(|it| it == "horizon")).unwrap();
    let backup = fs::read(horizon).unwrap();
    fs::write(horizon, "damaged").unwrap();

    let worker = river.start();
    eventually(|| holds(river.restorable_from("public.items").is_none(), "it can still be restored"));
    worker.stop();
    assert!(files.iter().all(|file| file.exists()));
    fs::write(horizon, backup).unwrap();
    river.cli(&["restore", "items", "--lsn", &river.lsn(), "--schema", "old"]).expect(0, &[]);
    same(&river.source, "items", &river.target, "old.items", "old.items").unwrap();
}

/// Some 1.6 kB that do not compress.
const NOISE: &str = "(SELECT string_agg(sha512((random() + id + i)::text::bytea), '') FROM generate_series(1, 25) i)";

#[test]
fn a_volume_that_cannot_hold_a_base_names_a_size_that_can() {
    let blobs = format!(
        "CREATE TABLE blobs (id int PRIMARY KEY, content bytea);
         INSERT INTO blobs SELECT id, {NOISE} FROM generate_series(1, 6000) id; ANALYZE"
    );
    let mut river = River::new(&format!("{ITEMS} {blobs}"));
    let _volume = Volume::for_zone_of(&river, "8m");
    let worker = river.tune("CHUNK_ROWS", 100).tune("HOUSEKEEPING_MS", 200).stream();
    river.await_warning("no room to keep a base of public.blobs");
    river.await_warning("A volume of 32 MiB would do");
    assert_says(&river.await_state("public.blobs", "Streaming"), &["no room for its base"]);
    assert_eq!(river.restorable_from("public.blobs"), None);
    river.source.sql(&format!("{CHANGES} DELETE FROM blobs WHERE id > 10"));
    river.await_equal(&["items", "blobs"]);
    worker.stop();
}

#[test]
fn a_volume_that_fills_up_with_changes_shortens_the_history_and_keeps_the_base() {
    let mut river = River::new(
        "CREATE TABLE blobs (id int PRIMARY KEY, content bytea); INSERT INTO blobs SELECT generate_series(1, 100)",
    );
    let _volume = Volume::for_zone_of(&river, "8m");
    let worker = river.tune("HOUSEKEEPING_MS", 100).stream();
    // More than the volume, with the copies in the manifests.
    for _ in 0..40 {
        river.source.sql(&format!("UPDATE blobs SET content = {NOISE}"));
        let newest = under(&river, "checkpoints").pop();
        eventually(|| holds(under(&river, "checkpoints").pop() > newest, "no round of housekeeping has passed"));
    }
    river.await_warning("too small for its retention");
    river.await_warning("iB would do");
    worker.stop();
    river.assert_restores("blobs");
}
