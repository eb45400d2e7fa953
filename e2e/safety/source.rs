//! The source and its application are never harmed.

use std::fs;

use serde_json::json;

use crate::rig::{CHANGES, Database, ITEMS, OTHERS, Postgres, River, Setup, each, eventually, holds, run};

const DROP_KEY: &str = "ALTER TABLE items DROP CONSTRAINT items_pkey";
const UPDATE: &str = "UPDATE items SET name = 'written'";

#[test]
fn a_river_into_its_own_source_is_refused_however_slow_the_login() {
    let mut river = River::new(ITEMS);
    river.set_target("postgres.url", format!("{}?options=-c%20post_auth_delay%3D6", river.source.url()));
    river.cli(&["run", "--once"]).expect(2, &["the same database", "target.schema"]);
    assert_eq!(river.source.number("SELECT count(*) FROM pg_attribute WHERE attname = '__lsn'"), 0);
}

#[test]
fn a_read_gives_way_to_a_migration_and_is_then_repeated() {
    let gate = "CREATE FUNCTION gate(id int) RETURNS bool LANGUAGE sql IMMUTABLE
        AS 'SELECT pg_advisory_xact_lock_shared(7) IS NOT NULL AND id > 0';
        ALTER FUNCTION gate SET lock_timeout = 0;";
    each(["snapshot", "poll", "verify"], |reader| {
        // Its own server, since the migration would hold up other tests' slots.
        let mut river = River::on(&Postgres::with(&[]), &format!("{ITEMS} {gate}"));
        let extract = (reader == "poll").then(|| json!({"mode": "FullLoad", "every": "1h"}));
        river.set("tables", json!([{"name": "public.items", "where": "gate(id)", "extract": extract}]));
        if reader == "verify" {
            river.once();
        }
        let closed_gate = river.source.begin("SELECT pg_advisory_xact_lock(7)");
        let mut command = river.spawn(&mut river.command(&[if reader == "verify" { "verify" } else { "run" }]));
        river.source.await_answer("SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted", "t");

        river.source.sql("SET lock_timeout = '60s'; ALTER TABLE items ALTER name SET DEFAULT 'migrated'");
        drop(closed_gate);
        river.await_equal(&["items"]);
        assert!(reader != "verify" || command.wait().success(), "{}", command.log());
    });
}

#[test]
fn the_worker_never_becomes_a_synchronous_standby_and_still_releases_wal() {
    let server = Postgres::with(&[("synchronous_standby_names", "*"), ("synchronous_commit", "local")]);
    let mut river = River::on(&server, ITEMS);
    let worker = river.tune("WAL_RELEASE_MS", 2000).stream();
    river.source.sql(CHANGES);
    let written = river.source.sql("SELECT pg_current_wal_lsn()");
    let chosen = "SELECT count(*) FROM pg_stat_replication WHERE sync_state <> 'async' OR flush_lsn IS NOT NULL";
    eventually(|| {
        assert_eq!(server.admin().number(chosen), 0);
        let released = format!("SELECT bool_and(confirmed_flush_lsn >= '{written}') FROM pg_replication_slots");
        holds(river.source.sql(&released) == "t", "the slot has not moved")
    });
    river.await_equal(&["items"]);
    worker.stop();
}

#[test]
fn a_table_that_loses_its_key_can_be_written_whatever_the_worker_is_doing() {
    each(["suspended", "slot lost", "zone refused"], |state| {
        let mut river = River::new(ITEMS);
        let zone = river.path("lake");
        river.set_target("fileZone.url", format!("file://{}", zone.display())).once();
        match state {
            "suspended" => drop(river.set("suspend", true)),
            "slot lost" => drop(river.source.sql(&format!("SELECT pg_drop_replication_slot('{}')", river.slot()))),
            _ => fs::remove_dir_all(&zone).and_then(|()| fs::write(&zone, "not a folder")).unwrap(),
        }
        river.source.sql(DROP_KEY);
        assert!(river.source.try_sql(UPDATE).unwrap_err().contains("replica identity"));
        let _worker = river.start();
        river.await_writable(UPDATE);
    });
}

#[test]
fn a_table_that_loses_its_key_can_be_written_during_an_index_build() {
    let river = River::on(&Postgres::with(&[]), &format!("{ITEMS} {OTHERS}"));
    river.once();
    river.source.sql(DROP_KEY);
    let index_build = river.source.begin("LOCK items IN SHARE UPDATE EXCLUSIVE MODE");
    let worker = river.start();
    river.await_writable(UPDATE);
    drop(index_build);
    river.source.sql("ALTER TABLE items ADD PRIMARY KEY (id); INSERT INTO others DEFAULT VALUES");
    river.await_equal(&["items", "others"]);
    worker.stop();
}

#[test]
fn the_application_can_write_after_pg_upgrade() {
    let old = Postgres::start(Setup { version: 13, ..Setup::default() });
    let mut river = River::on(
        &old,
        "CREATE TABLE items (id int PRIMARY KEY, name text, twice int GENERATED ALWAYS AS (id * 2) STORED);
         ALTER TABLE items REPLICA IDENTITY FULL; INSERT INTO items VALUES (1)",
    );
    river.once();
    river.source = Database { server: old.upgrade(), ..river.source.clone() };
    assert!(river.source.try_sql(UPDATE).unwrap_err().contains("generated"));
    let worker = river.set("source.postgres.url", river.source.url()).start();
    river.await_writable(UPDATE);
    river.set("source.postgres.onSlotLost", "Resnapshot").await_equal(&["items"]);
    worker.stop();
}

#[test]
fn a_restore_from_a_dump_succeeds_while_a_worker_runs() {
    let slow = "CREATE TABLE slow (id int PRIMARY KEY); INSERT INTO slow VALUES (3);
        ALTER TABLE slow ADD CHECK (pg_sleep(id * (current_setting('application_name') = 'pg_restore')::int)::text = '')";
    let river = River::on(&Postgres::with(&[]), &format!("{ITEMS} {slow}"));
    let worker = river.stream();
    let (server, url, dump) = (&river.source.server, river.source.url(), river.path("dump"));
    run(server.program("pg_dump").args(["-Fc", &url, "-f"]).arg(&dump));
    river.source.sql(CHANGES);
    run(server.program("pg_restore").args(["--clean", "--if-exists", "-d", &url]).arg(&dump));
    river.source.sql("INSERT INTO items VALUES (50, 'after the restore')");
    river.await_equal(&["items", "slow"]);
    worker.stop();
}

#[test]
fn the_sources_event_triggers_run_as_in_any_session() {
    let river = River::new(&format!("{ITEMS} CREATE TABLE ddl_log (id serial PRIMARY KEY, tag text)"));
    river.source.as_superuser().sql(
        "CREATE FUNCTION log_ddl() RETURNS event_trigger LANGUAGE plpgsql
             AS 'BEGIN INSERT INTO ddl_log (tag) VALUES (tg_tag); END';
         CREATE EVENT TRIGGER log_ddl ON ddl_command_end EXECUTE PROCEDURE log_ddl()",
    );
    river.once();
    river.replicate(CHANGES, &["items", "ddl_log"]);
    river.cli(&["teardown"]).expect(0, &[]);
    assert_eq!(river.source.sql("SELECT tag FROM ddl_log ORDER BY id DESC LIMIT 1"), "DROP PUBLICATION");
}

#[test]
fn temporary_files_stay_in_proportion_to_the_backlog() {
    let server = Postgres::with(&[("log_temp_files", "0")]);
    let mut river = River::on(&server, "CREATE TABLE docs (id int PRIMARY KEY, body text)");
    river.tune("BATCH_BYTES", 50_000).once();
    let start = river.source.sql("SELECT pg_current_wal_lsn()");
    river.source.sql("INSERT INTO docs SELECT id, repeat(md5(id::text), 2000) FROM generate_series(1, 500) id");
    let wal = river.source.number(&format!("SELECT (pg_current_wal_lsn() - '{start}')::int8"));
    river.once();
    // Read first, since comparing sorts the rows in a file too.
    let log = server.log();
    river.assert_equal(&["docs"]);
    let sizes = log.lines().filter(|line| line.contains("temporary file: ")).filter_map(|line| line.rsplit(' ').next());
    let largest = sizes.map(|size| size.parse::<i64>().unwrap()).max().expect("a round was tried");
    assert!(largest < 4 * wal, "{wal} bytes of WAL made a file of {largest}");
}

/// The server refuses a round first, and releases the slot only after it has deleted the round's temporary file. The
/// padding makes that file large, so that deleting it takes longer than starting to stream.
#[test]
fn a_backlog_that_outgrows_its_temporary_file_is_streamed_at_the_first_try() {
    let server = Postgres::with(&[]);
    let mut river = River::on(
        &server,
        "CREATE TABLE docs (id int PRIMARY KEY, body text);
         CREATE TABLE padding (body text); ALTER TABLE padding ALTER body SET STORAGE EXTERNAL",
    );
    river.set("tables", json!([{"name": "public.docs", "columns": [{"name": "body", "exclude": true}]}])).once();
    river.source.sql("INSERT INTO docs SELECT id, repeat(md5(id::text), 3000) FROM generate_series(1, 1500) id");
    river.source.sql("INSERT INTO padding SELECT repeat('x', 1000000) FROM generate_series(1, 34)");
    river.once();
    assert_eq!(river.target.number("SELECT count(*) FROM docs"), 1500);
    let log = server.log();
    assert_eq!(log.matches("ERROR:  temporary file size exceeds").count(), 1, "{log}");
    assert!(!log.contains("is active for PID"), "{log}");
}

#[test]
fn a_slot_is_removed_or_named_when_the_zone_is_gone() {
    each([false, true], |is_named| {
        let mut river = River::new(ITEMS);
        let slot = format!("feed_{}", river.id);
        river.set("source.postgres.slot", is_named.then(|| slot.clone())).once();
        fs::remove_dir_all(river.path(".tailrace")).unwrap();
        let teardown = river.cli(&["teardown"]);
        if is_named {
            teardown.expect(0, &[&format!("pg_drop_replication_slot('{slot}')")]);
        } else {
            assert_eq!((teardown.status.code(), river.source.slots()), (Some(0), String::new()));
        }
        assert_eq!(river.source.number("SELECT count(*) FROM pg_publication"), 0);
    });
}

#[test]
fn a_river_that_is_given_another_slot_and_publication_removes_the_old_ones() {
    let mut river = River::new(ITEMS);
    river.once();
    let name = format!("feed_{}", river.id);
    river.set("source.postgres.slot", name.clone()).set("source.postgres.publication", name.clone());
    river.set("source.postgres.onSlotLost", "Resnapshot").replicate(CHANGES, &["items"]);
    assert_eq!([river.source.slots(), river.source.sql("SELECT pubname FROM pg_publication")], [name.as_str(); 2]);
}
