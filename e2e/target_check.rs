//! The check of a Target and the conformance run, on PostgreSQL and the lakes.

use std::{fs, os::unix::process::ExitStatusExt};

use rustix::process::Signal;

use crate::{
    lakes::lake::{Format, Lake},
    rig::{CHANGES, CommandOutput, Database, ITEMS, NEWEST, Postgres, Proxy, River, each, files, program},
};

pub const CONFORMANCE: &[&str] = &["check", "--conformance"];

/// Runs a command on the Secret and the Target, without the River.
pub fn without_river(river: &River, arguments: &[&str]) -> CommandOutput {
    let manifests = fs::read_to_string(river.path("river.yaml")).unwrap();
    let documents: Vec<_> = manifests.split("\n---\n").take(2).collect();
    let mut command = program(&river.binary);
    command.args(arguments).args(["-f", "-"]).current_dir(river.path("")).envs(&river.env);
    CommandOutput::of(&mut command, &documents.join("\n---\n"))
}

#[track_caller]
pub fn kill_at(river: &River, arguments: &[&str], point: &str) {
    let status = river.spawn(river.command(arguments).env("TAILRACE_CRASH_AT", point)).wait();
    assert_eq!(status.signal(), Some(Signal::ABORT.as_raw()), "it ended, but not at {point}");
}

/// The names of the cases that a conformance report lists as refused, cut to their first two words.
pub fn refused(report: &str) -> Vec<String> {
    let names = report.lines().filter_map(|line| line.strip_prefix("  refused "));
    names.map(|name| name.split(' ').take(2).collect::<Vec<_>>().join(" ")).collect()
}

/// The tables, schemas and checkpoints that trials have made.
fn leftovers(target: &Database) -> String {
    let mut query = String::from(
        r"SELECT tablename FROM pg_tables WHERE tablename LIKE '\_tailrace\_%'
          UNION ALL SELECT nspname FROM pg_namespace WHERE nspname LIKE 'tailrace%'",
    );
    if target.sql("SELECT to_regclass('_tailrace.positions') IS NOT NULL") == "t" {
        query += " UNION ALL SELECT river FROM _tailrace.positions WHERE river LIKE 'tailrace%'";
    }
    target.sql(&query)
}

#[test]
fn postgres_conforms_beside_a_river_that_is_loading() {
    let river = River::new(ITEMS);
    let worker = river.stream();
    let sessions =
        "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'tailrace'";
    river.source.sql(CHANGES);
    river.await_equal(&["items"]);
    let before = river.target.sql(sessions);

    let header = concat!("Conformance report of Tailrace ", env!("CARGO_PKG_VERSION"), "\nConnector: postgres");
    let report = without_river(&river, CONFORMANCE).expect(0, &[header, "0 failed, 0 not run"]).said();
    assert_eq!(refused(&report), ["partitionBy, with", "clusterBy, with", "a new"], "{report}");
    without_river(&river, &["check"]).expect(0, &["Target copy", "ok      target: PostgreSQL"]);
    assert_eq!(leftovers(&river.target), "");

    river.source.sql(CHANGES);
    river.await_equal(&["items"]);
    let after = river.target.sql(sessions);
    assert!(before.lines().count() > 1 && before.lines().all(|pid| after.lines().any(|it| it == pid)), "{after}");
    worker.stop();
}

#[test]
fn the_oldest_postgres_conforms() {
    let target = Postgres::shared("targets", 10).database();
    let river = River::between(Postgres::shared("sources", NEWEST).database(), target, "");
    without_river(&river, CONFORMANCE).expect(0, &["PostgreSQL 10", "0 failed, 0 not run"]);
}

/// Makes the target round the timestamps of each new table to this many digits.
fn round_timestamps(target: &Database, digits: u32) {
    target.as_superuser().sql(&format!(
        "CREATE OR REPLACE FUNCTION round_timestamps() RETURNS event_trigger LANGUAGE plpgsql AS $$
         DECLARE found record;
         BEGIN
             FOR found IN SELECT object_identity, attname FROM pg_event_trigger_ddl_commands()
                          JOIN pg_attribute ON attrelid = objid WHERE atttypid = 'timestamp'::regtype LOOP
                 EXECUTE format('ALTER TABLE %s ALTER %I TYPE timestamp({digits})', found.object_identity, found.attname);
             END LOOP;
         END $$;
         DROP EVENT TRIGGER IF EXISTS rounding;
         CREATE EVENT TRIGGER rounding ON ddl_command_end WHEN TAG IN ('CREATE TABLE')
             EXECUTE FUNCTION round_timestamps();
         ALTER EVENT TRIGGER rounding ENABLE ALWAYS"
    ));
}

#[test]
fn a_target_that_stores_a_wrong_value_fails_and_is_cleaned_up() {
    let river = River::new("");
    round_timestamps(&river.target, 0);
    let wrong = r#"timestamp_16 is "2024-02-29 12:34:57", not "2024-02-29 12:34:56.789""#;
    without_river(&river, &["check"]).expect(1, &["FAILED", wrong]);
    river.cli(&["check"]).expect(1, &["FAILED", wrong]);

    round_timestamps(&river.target, 3);
    let wrong = r#"timestamp_16 is "2038-01-19 03:14:08", not "2038-01-19 03:14:08.000001""#;
    river.cli(CONFORMANCE).expect(1, &["FAILED  edge values", "CheckFailed", wrong, "ok      Overwrite"]);
    assert_eq!(leftovers(&river.target), "");
}

#[test]
fn a_killed_trial_is_removed_by_the_next_and_a_running_one_is_not() {
    let river = River::new("");
    for (arguments, point) in
        [(&["check"][..], "trial.staged"), (&["check"], "trial.before_commit"), (CONFORMANCE, "trial.staged:3")]
    {
        kill_at(&river, arguments, point);
        assert_ne!(leftovers(&river.target), "");
        river.cli(&["check", "copy"]).expect(0, &[]);
        assert_eq!(leftovers(&river.target), "");
    }

    let mut running = river.spawn(river.command(&["check", "copy"]).env("TAILRACE_FREEZE_AT", "trial.before_commit"));
    running.await_frozen();
    river.cli(&["check", "copy"]).expect(0, &[]);
    running.signal(Signal::CONT);
    assert!(running.wait().success(), "{}", running.log());

    let mut stopped = river.spawn(river.command(CONFORMANCE).env("TAILRACE_FREEZE_AT", "trial.staged:2"));
    stopped.await_frozen();
    stopped.signal(Signal::INT);
    stopped.signal(Signal::CONT);
    assert_eq!(stopped.wait().code(), Some(1), "{}", stopped.log());
    assert!(stopped.log().contains("ok      clean-up"), "{}", stopped.log());
    assert_eq!(leftovers(&river.target), "");
}

#[test]
fn a_role_that_may_not_create_schemas_is_enough() {
    let mut river = River::new("");
    let admin = river.target.as_superuser();
    let role = format!("narrow_{}", river.id);
    admin.sql(&format!(
        "CREATE ROLE {role} LOGIN; CREATE SCHEMA _tailrace; GRANT USAGE, CREATE ON SCHEMA _tailrace TO {role}"
    ));
    let url = admin.server.url(&format!("{role}:hunter2"), &admin.name);
    river.set_target("postgres.url", url);
    without_river(&river, &["check"]).expect(0, &[]);
    let report = river.cli(CONFORMANCE).expect(1, &["PermissionDenied", "--no-scratch-schema"]).said();
    assert!(!report.contains("hunter2"), "{report}");
    river.cli(&["check", "--conformance", "--no-scratch-schema"]).expect(0, &["0 failed, 0 not run"]);
    assert_eq!(leftovers(&admin), "");
    // The role could not create it again.
    assert_eq!(admin.number("SELECT count(*) FROM pg_namespace WHERE nspname = '_tailrace'"), 1);
}

#[test]
fn a_target_that_stops_answering_fails_the_check() {
    let mut river = River::new("");
    let proxy = Proxy::to(&river.target);
    proxy.blackhole_at("_tailrace_check_");
    river.set_target("postgres.url", &*proxy.url).tune("TRIAL_LIMIT_MS", 1000);
    without_river(&river, &["check"]).expect(1, &["did not finish a test in 1s"]);
}

#[test]
fn a_conformance_run_needs_one_target_in_files() {
    let river = River::new("");
    river.cli(&["check", "--conformance", "absent"]).expect(2, &["no Target named absent"]);
    CommandOutput::of(program(&river.binary).args(["check", "--conformance", "copy"]), "").expect(2, &["--filename"]);
}

#[test]
fn every_lake_conforms_and_keeps_nothing() {
    each([Format::Iceberg, Format::Delta, Format::Parquet, Format::Csv, Format::JsonLines], |format| {
        let mut river = River::new("");
        Lake::on_disk(&mut river, format);
        without_river(&river, &["check"]).expect(0, &[]);
        assert!(!river.path("lake").exists());

        kill_at(&river, &["check"], "trial.before_commit");
        assert_ne!(files(&river.path("lake")).len(), 0);
        let is_files = format.connector() == "files";
        assert!(!is_files || files(&river.path("lake")) == files(&river.path("lake/_tailrace")));

        let report = without_river(&river, CONFORMANCE).expect(0, &["0 failed, 0 not run"]).said();
        let values: &[&str] = match format {
            Format::Csv | Format::JsonLines => &[],
            Format::Iceberg | Format::Delta => &["a decimal", "infinite dates"],
            Format::Parquet => &["a decimal", "infinite dates", "the time"],
        };
        let features: &[&str] =
            if is_files { &["Scd2: the", "partitionBy, with", "clusterBy, with", "a new"] } else { &[] };
        assert_eq!(refused(&report), [values, features].concat(), "{report}");
        assert_eq!(files(&river.path("lake")), [] as [std::path::PathBuf; 0]);
    });
}

#[test]
fn a_lake_in_a_bucket_conforms_and_keeps_nothing() {
    each([Format::Iceberg, Format::Csv], |format| {
        let mut river = River::new("");
        let lake = Lake::on_minio(&mut river, format);
        let objects = format!("lake.aws('s3').list_objects_v2(Bucket='lake', Prefix='{}/')['KeyCount']", river.id);
        kill_at(&river, &["check"], "trial.staged");
        assert_ne!(lake.python(&objects), 0);
        without_river(&river, CONFORMANCE).expect(0, &["0 failed, 0 not run"]);
        assert_eq!(lake.python(&objects), 0);
    });
}
