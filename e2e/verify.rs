//! `tailrace verify`.

use crate::rig::{Bank, ITEMS, River};

const MANY: &str = "CREATE TABLE many (id int PRIMARY KEY, name text);
                    INSERT INTO many SELECT g, md5(g::text) FROM generate_series(1, 30000) g;";

/// As many rows as before, so that a count would not notice.
const TAMPER: &str = "UPDATE many SET name = NULL WHERE id = 12345; DELETE FROM many WHERE id = 23456;
                      INSERT INTO many (id, name) VALUES (77777, 'extra')";

fn assert_found_and_repaired(river: &River) {
    river.cli(&["verify"]).expect(0, &[]);
    river.target.sql(TAMPER);
    river.cli(&["verify"]).expect(1, &["public.many", "12345", "23456", "77777"]);
    river.cli(&["verify", "--repair"]).expect(0, &[]);
    river.assert_equal(&["many", "items"]);
}

#[test]
fn names_the_differing_keys_and_repairs_them() {
    let river = River::new(&format!("{MANY} {ITEMS}"));
    river.once();
    assert_found_and_repaired(&river);
}

#[test]
fn repairs_through_a_running_worker_without_fencing_it() {
    let river = River::new(&format!("{MANY} {ITEMS}"));
    let worker = river.stream();
    assert_found_and_repaired(&river);
    worker.stop();
}

#[test]
fn counts_the_duplicates_of_a_keyless_table() {
    let river = River::new(
        "CREATE TABLE marks (n int); ALTER TABLE marks REPLICA IDENTITY FULL; INSERT INTO marks VALUES (1), (1), (2)",
    );
    river.once();
    river.target.sql("UPDATE marks SET n = 3 - n");
    river.cli(&["verify"]).expect(1, &["public.marks"]);
    river.cli(&["verify", "--repair"]).expect(0, &[]);
    river.assert_equal(&["marks"]);
}

#[test]
fn raises_no_false_alarm_while_the_source_is_written() {
    let river = River::new(Bank::TABLES);
    let worker = river.stream();
    let bank = Bank::open(&river.source);
    for _ in 0..3 {
        bank.await_transfers(20);
        river.cli(&["verify"]).expect(0, &[]);
    }
    river.target.sql("UPDATE accounts SET owner = 'thief' WHERE id = 0");
    river.cli(&["verify"]).expect(1, &["public.accounts"]);
    worker.stop();
}
