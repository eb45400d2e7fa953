//! Random transactions, key changes, large values and DDL through a real River. `SEED=n` tries another sequence.

use fastrand::Rng;

use crate::{
    keys::MERGE_METHODS,
    rig::{LARGE, River, each},
};

pub const TABLES: [&str; 3] = ["keyed", "keyless", "parted"];

pub const SETUP: &str = "
    CREATE TABLE keyed (id int PRIMARY KEY, n int, body text);
    CREATE TABLE keyless (id int, n int, body text); ALTER TABLE keyless REPLICA IDENTITY FULL;
    CREATE TABLE parted (id int PRIMARY KEY, n int, body text) PARTITION BY RANGE (id);
    CREATE TABLE parted_low PARTITION OF parted FOR VALUES FROM (MINVALUE) TO (15);
    CREATE TABLE parted_high PARTITION OF parted DEFAULT;";

pub struct Author {
    random: Rng,
    /// The columns that were added and are still there.
    added: Vec<(&'static str, String)>,
    /// The default of the date columns that it adds.
    pub date: &'static str,
}

impl Author {
    pub fn new(seed: u64) -> Self {
        Self { random: Rng::with_seed(seed), added: Vec::new(), date: "infinity" }
    }

    fn table(&mut self) -> &'static str {
        self.random.choice(TABLES).unwrap()
    }

    fn row_change(&mut self) -> String {
        let (table, id, other) = (self.table(), self.random.u32(..30), self.random.u32(..30));
        let body = self.random.choice(["NULL", "'short'", &format!("large({other})")]).unwrap().to_owned();
        let mv = |from, to| format!("UPDATE {table} SET id = {to} WHERE id = {from};");
        match self.random.u32(..100) {
            0..35 => format!(
                "INSERT INTO {table} (id, n, body) VALUES ({id}, 0, {body}), ({other}, 0, large(0)) ON CONFLICT DO NOTHING;"
            ),
            35..55 => format!("UPDATE {table} SET n = n + 1 WHERE id BETWEEN {id} AND {id} + 4;"),
            55..65 => format!("UPDATE {table} SET body = {body} WHERE id = {id};"),
            65..85 => [mv(id, 99), mv(other, id), mv(99, other)].concat(),
            85..99 => format!("DELETE FROM {table} WHERE id = {id};"),
            _ => format!("TRUNCATE {table};"),
        }
    }

    fn schema_change(&mut self) -> String {
        let (table, name) = (self.table(), format!("c{}", self.random.u32(..)));
        match (self.random.u32(..6), self.added.pop()) {
            (0, Some((table, column))) => format!("ALTER TABLE {table} DROP {column};"),
            (1, Some((table, column))) => {
                self.added.push((table, name.clone()));
                format!("ALTER TABLE {table} RENAME {column} TO {name};")
            }
            (2, _) => format!("ALTER TABLE {table} ALTER n TYPE bigint USING n + 1;"),
            _ => {
                self.added.push((table, name.clone()));
                let date = format!("date DEFAULT '{}'", self.date);
                let kind = self.random.choice(["text", "int DEFAULT 7", &date]).unwrap();
                format!("ALTER TABLE {table} ADD {name} {kind};")
            }
        }
    }

    fn row_changes(&mut self) -> String {
        (0..self.random.u32(1..6)).map(|_| self.row_change()).collect()
    }

    fn transaction(&mut self) -> String {
        let (first, second) = (self.row_changes(), self.row_changes());
        match self.random.u32(..25) {
            0 => format!("BEGIN; {first} {} {second} COMMIT;\n", self.schema_change()),
            1..3 => format!("BEGIN; {first} ROLLBACK;\n"),
            3..6 => format!("BEGIN; SAVEPOINT s; {first} ROLLBACK TO s; {second} COMMIT;\n"),
            _ => format!("BEGIN; {first} {second} COMMIT;\n"),
        }
    }

    pub fn script(&mut self) -> String {
        (0..20).map(|_| self.transaction()).collect()
    }
}

#[test]
fn any_history_ends_equal() {
    let seeds = std::env::var("SEED").map_or(vec![1, 2, 3, 4], |seed| vec![seed.parse().unwrap()]);
    each(seeds, |seed: u64| {
        let mut author = Author::new(seed);
        let mut river = River::new(&format!("{LARGE} {SETUP} {}", author.script()));
        river
            .set("target.mergeMethod", MERGE_METHODS[seed as usize % 4])
            .tune("CHUNK_ROWS", 10)
            .tune("BATCH_BYTES", 50_000);
        for _ in 0..3 {
            let worker = river.start();
            river.source.sql(&author.script());
            river.await_equal(&TABLES);
            river.source.sql(&author.script());
            drop(worker);
            river.replicate(&author.script(), &TABLES);
        }
        river.cli(&["verify"]).expect(0, &[]);
    });
}
