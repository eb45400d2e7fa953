//! Roll-up, retention, orphans, and files that were damaged.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::rig::{CHANGES, ITEMS, OTHERS, River, assert_says, duckdb, each, eventually, files, holds};

pub fn kept_for(retention: &str, setup: &str) -> River {
    let mut river = River::new(setup);
    let url = format!("file://{}", river.path(".tailrace/zone").display());
    river.set_target("fileZone.url", url).set_target("fileZone.retention", retention).tune("HOUSEKEEPING_MS", 200);
    river
}

pub fn under(river: &River, folder: &str) -> Vec<PathBuf> {
    files(&river.zone().join(folder))
}

/// Waits until the checkpoints that are there now have been replaced.
pub fn await_round(river: &River) {
    let newest = under(river, "checkpoints").pop();
    eventually(|| {
        river.source.sql("INSERT INTO others DEFAULT VALUES");
        holds(under(river, "checkpoints").pop() > newest, "no round of housekeeping has passed")
    });
}

#[test]
fn small_batches_become_plain_parquet_and_their_manifests_go() {
    let river = kept_for("Forever", "CREATE TABLE sales (id int PRIMARY KEY, price numeric(8,2), day date, note text)");
    let worker = river.stream();
    for id in 1..=12 {
        river.source.sql(&format!("INSERT INTO sales VALUES ({id}, 1.25, '2020-01-{id}', 'é')"));
        river.target.await_answer("SELECT max(id) FROM sales", &id.to_string());
    }
    let query = "SELECT count(*), sum(price), max(day) + 1, min(note) FROM 'data/public.sales/changes/*.parquet'";
    eventually(|| duckdb(&river.zone(), query).and_then(|got| holds(got == "12|15.00|2020-01-13|é", got)));
    // What a start must read does not grow with the history.
    eventually(|| holds(under(&river, "manifests").len() + under(&river, "checkpoints").len() < 8, "too much is left"));
    worker.stop();
    river.replicate("DELETE FROM sales WHERE id < 5", &["sales"]);
}

#[test]
fn retention_takes_only_what_is_loaded() {
    let mut river = kept_for("1ms", &format!("{ITEMS} {OTHERS}"));
    river.once();
    let worker = river.set("target.paused", true).start();
    for _ in 0..4 {
        river.source.sql(CHANGES);
        await_round(&river);
    }
    assert!(river.compare(&["items"]).is_err(), "a paused target was loaded");
    worker.stop();

    let worker = river.set("target.paused", false).start();
    river.await_equal(&["items"]);
    assert_eq!(river.target.number("SELECT count(__transaction_id) FROM items"), 5, "the table was reloaded");
    eventually(|| holds(under(&river, "data/public.items").is_empty(), "loaded files are left"));
    worker.stop();
}

#[test]
fn files_that_a_crash_left_uncommitted_are_removed() {
    let mut river = kept_for("Forever", &format!("{ITEMS} {OTHERS}"));
    river.tune("BATCH_BYTES", 50_000).once();
    let committed = under(&river, "data/public.items");
    river.source.sql("INSERT INTO items SELECT g, md5(g::text) FROM generate_series(10, 9000) g");
    river.start_to_crash("capture.spilled:3").wait();
    let mut orphans = under(&river, "data/public.items");
    orphans.retain(|file| !committed.contains(file));
    assert!(!orphans.is_empty());

    let worker = river.start();
    river.await_equal(&["items"]);
    eventually(|| holds(!orphans.iter().any(|file| file.exists()), "orphans are left"));
    assert!(committed.iter().all(|file| file.exists()));
    worker.stop();
}

#[derive(Clone, Copy, Debug)]
enum Damage {
    Flipped,
    Cut,
    Missing,
}

impl Damage {
    const ALL: [Self; 3] = [Self::Flipped, Self::Cut, Self::Missing];

    /// Returns the file's name.
    fn inflict(self, file: &Path) -> String {
        let mut bytes = fs::read(file).unwrap();
        let place = bytes.len().min(80) / 2;
        bytes[place] ^= 1;
        match self {
            Self::Flipped => fs::write(file, bytes).unwrap(),
            Self::Cut => fs::write(file, &bytes[..place]).unwrap(),
            Self::Missing => fs::remove_file(file).unwrap(),
        }
        file.file_name().unwrap().to_string_lossy().into_owned()
    }
}

#[test]
fn a_damaged_data_file_is_named_and_fails_only_its_table() {
    each(Damage::ALL, |damage| {
        let mut river = River::new(&format!("{ITEMS} {OTHERS}"));
        river.tune("BATCH_BYTES", 50_000).once();
        river.source.sql("INSERT INTO items SELECT g, md5(g::text) FROM generate_series(10, 9000) g; INSERT INTO others DEFAULT VALUES");
        river.set("target.paused", true).once();
        let name = damage.inflict(&under(&river, "data/public.items/changes")[1]);

        river.set("target.paused", false).once_fails(&[&name]);
        assert_says(&river.await_state("public.items", "Failed"), &[&name]);
        assert_eq!(river.target.number("SELECT count(*) FROM items"), 5);
        river.assert_equal(&["others"]);
        river.cli(&["verify", "--repair"]).expect(0, &[]);
        river.assert_equal(&["items"]);
    });
}

#[test]
fn a_damaged_manifest_is_named_and_nothing_after_it_is_loaded() {
    each(Damage::ALL, |damage| {
        let mut river = River::new(ITEMS);
        river.once();
        let (before, loaded) = (river.target.sql("TABLE items"), under(&river, "manifests").len());
        river.set("target.paused", true);
        for _ in 0..2 {
            river.source.sql(CHANGES);
            river.once();
        }
        let has_rows = |file: &&PathBuf| fs::read(file).unwrap().ends_with(b"PAR1");
        let name = damage.inflict(under(&river, "manifests")[loaded..].iter().find(has_rows).unwrap());
        river.set("target.paused", false).once_fails(&[&name]);
        assert_eq!(river.target.sql("TABLE items"), before);
    });
}
