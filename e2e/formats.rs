//! Compatibility of stored formats between versions of Tailrace.

use std::{fs, path::Path};

use crate::rig::{CHANGES, ITEMS, LARGE, River, copy_folder, each, files};

#[test]
fn a_newer_zone_is_refused() {
    let river = River::new(ITEMS);
    river.once();
    let newest = files(&river.zone().join("manifests")).pop().unwrap();
    let mut manifest = fs::read(&newest).unwrap();
    manifest["TAILRACE".len()..][..4].copy_from_slice(&99u32.to_be_bytes());
    fs::write(newest, manifest).unwrap();
    river.once_fails(&["format 99", "newer version"]);
}

#[test]
fn a_newer_position_table_is_refused() {
    let river = River::new(ITEMS);
    river.once();
    river.target.sql("UPDATE _tailrace.positions SET format = 99");
    let before = river.target.sql("TABLE items");
    river.source.sql(CHANGES);
    river.once_fails(&["99", "newer version"]);
    assert_eq!(river.target.sql("TABLE items"), before);
}

#[test]
fn a_river_whose_zone_is_lost_does_not_carry_on_in_silence() {
    let mut river = River::new(ITEMS);
    river.once();
    river.source.sql(CHANGES);
    river.set("target.paused", true).once();
    fs::remove_dir_all(river.zone()).unwrap();
    river.set("target.paused", false).replicate(CHANGES, &["items"]);
}

#[test]
fn a_second_river_cannot_take_the_tables_of_the_first() {
    let first = River::new(ITEMS);
    first.once();
    let second = River::between(first.source.server.database(), first.target.clone(), &format!("{ITEMS} {CHANGES}"));
    second.once_fails(&["public.items"]);
    first.assert_equal(&["items"]);
}

/// The history in each stored zone: before its snapshot, and after.
const HISTORY: [&str; 2] = [
    "CREATE TABLE goods (id int PRIMARY KEY, price numeric(8,2), made date, body text);
     INSERT INTO goods VALUES (1, 1.5, '2020-01-02', large(1)), (2, 'NaN', 'infinity', NULL), (3, NULL, NULL, '')",
    "UPDATE goods SET id = 10 WHERE id = 1; DELETE FROM goods WHERE id = 3; ALTER TABLE goods ADD tags text[] DEFAULT '{a}';
     INSERT INTO goods VALUES (4, 'NaN', '0044-03-15 BC', 'é', NULL)",
];

fn stored_zones() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/e2e/zones"))
}

#[test]
fn every_stored_zone_still_loads() {
    let zones: Vec<_> = fs::read_dir(stored_zones()).unwrap().map(|zone| zone.unwrap().path()).collect();
    each(zones, |zone| {
        let mut river = River::new(&format!("{LARGE} {}", HISTORY.join(";")));
        copy_folder(&zone, &river.zone());
        river.set("deletionPolicy", "Retain").cli(&["teardown"]).expect(0, &[]);
        river.assert_equal(&["goods"]);
    });
}
