//! File Zones in object stores, and on a volume that fills up.

use std::fs;

use serde_json::json;

use crate::rig::{Bank, CHANGES, Cloud, ITEMS, ObjectStore, River, Volume, assert_says, each, files};

#[test]
fn a_river_runs_through_each_object_store_and_fences_its_predecessor() {
    each([Cloud::S3, Cloud::Azure], |cloud| {
        let store = ObjectStore::start(cloud);
        let mut river = River::new(Bank::TABLES);
        store.host_zone_of(&mut river);
        river
            .set("target.loadingMode", "AppendOnly")
            .set_target("fileZone.retention", "1s")
            .tune("HOUSEKEEPING_MS", 500);
        river.cli(&["check"]).expect(0, &[]);
        let mut first = river.stream();
        let bank = Bank::open(&river.source);
        bank.await_transfers(100);
        let second = river.start();
        assert_eq!(first.wait().code(), Some(1));
        bank.await_transfers(100);
        drop(second);
        bank.close();
        river.once();
        Bank::compare_history(&river).unwrap();
        assert!(!river.zone().exists());
    });
}

#[test]
fn wrong_or_missing_credentials_are_refused_before_a_slot_is_made() {
    let store = ObjectStore::start(Cloud::S3);
    let mut river = River::new(ITEMS);
    store.host_zone_of(&mut river);
    river.secret("AWS_SECRET_ACCESS_KEY", "hunter2-hunter2");
    river.once_fails(&["s3://lake/zone", "credentials"]);
    assert_eq!(river.ready()["reason"], "ZoneRefused");

    river.set_target("fileZone.credentialsFrom", json!(null));
    river.cli(&["run", "--once"]).expect(2, &["credentialsFrom", "ambientCredentials"]);
    assert!(!river.logs().contains("hunter2"));
    assert_eq!(river.source.slots(), "");
}

#[test]
fn a_snapshot_larger_than_the_volume_completes() {
    // 24 MB that do not compress.
    let mut river = River::new(
        "CREATE TABLE blobs (id int PRIMARY KEY, content bytea);
         INSERT INTO blobs SELECT g, (SELECT string_agg(sha512((g * 100 + i)::text::bytea), '') FROM generate_series(1, 25) i)
         FROM generate_series(1, 15000) g; ANALYZE",
    );
    let _volume = Volume::for_zone_of(&river, "8m");
    river.tune("CHUNK_ROWS", 400).once();
    let digest = "SELECT count(*), md5(string_agg(id || md5(content), '' ORDER BY id)) FROM blobs";
    assert_eq!(river.target.sql(digest), river.source.sql(digest));
}

#[test]
fn a_full_disk_pauses_capture_and_says_so() {
    let river = River::new(ITEMS);
    let volume = Volume::for_zone_of(&river, "4m");
    let worker = river.stream();
    let ballast = volume.path.join("ballast");
    assert!(fs::write(&ballast, vec![0; 5 << 20]).is_err());
    river.source.sql(&format!("{CHANGES} INSERT INTO items SELECT g, md5(g::text) FROM generate_series(100, 9000) g"));
    assert_says(&river.await_reason("ZoneFull"), &["File Zone"]);
    fs::remove_file(ballast).unwrap();
    river.await_equal(&["items"]);
    river.await_reason("Running");
    worker.stop();
}

#[test]
fn a_custom_zone_outlives_its_river() {
    let mut river = River::new(ITEMS);
    let lake = river.path("lake");
    river.set_target("fileZone.url", format!("file://{}", lake.display())).once();
    river.cli(&["teardown"]).expect(0, &[]);
    assert_eq!(river.source.slots(), "");
    assert!(files(&lake).iter().any(|file| file.extension().is_some_and(|end| end == "parquet")));
}
