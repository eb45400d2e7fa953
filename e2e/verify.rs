//! `tailrace verify` on keyless and busy tables. The source suite has the basic cases.

use crate::rig::{Bank, River};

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
