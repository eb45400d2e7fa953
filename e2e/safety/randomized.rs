//! Random DML, DDL, edits of the spec and kills, all at once. `SEED=n` tries another sequence.

use std::collections::BTreeSet;

use fastrand::Rng;
use serde_json::{Value, json};

use super::Engine;
use crate::{
    conformance::targets::Pipeline,
    random::{Author, SETUP, TABLES},
    rig::{LARGE, each},
};

const ROUNDS: usize = 8;

/// Its rows only ever go, so all that were deleted must be in the target in the end, whatever was edited meanwhile.
const LEDGER: &str = "CREATE TABLE ledger (id int PRIMARY KEY, entry text, spare int);
    INSERT INTO ledger SELECT g, 'entry ' || g FROM generate_series(1, 20) g;";

const CRASH_POINTS: [&str; 4] =
    ["capture.before_commit", "capture.committed", "snapshot.chunk_committed", "load.committed"];

/// An entry for each table, with settings that may come and go in any order.
fn random_entries(random: &mut Rng) -> Vec<Value> {
    let settings = [
        json!({}),
        json!({}),
        json!({"skip": true}),
        json!({"where": "id % 3 > 0"}),
        json!({"columns": [{"name": "body", "exclude": true}]}),
        json!({"columns": [{"name": "n", "targetName": "amount"}]}),
        json!({"historicalLoad": "Paused"}),
    ];
    let mut entry = |table| {
        let mut entry = random.choice(&settings).unwrap().clone();
        entry["name"] = format!("public.{table}").into();
        entry
    };
    TABLES.map(&mut entry).into()
}

fn set_entries(pipeline: &mut Pipeline, mut entries: Vec<Value>, ledger_deletes: &str) {
    entries.push(json!({"name": "public.ledger", "deletes": ledger_deletes}));
    pipeline.override_tables(entries.into());
}

#[test]
fn any_mix_of_changes_edits_and_kills_ends_equal_and_keeps_history() {
    let seeds = std::env::var("SEED").map_or(vec![1, 2], |seed| vec![seed.parse().unwrap()]);
    each(seeds.into_iter().flat_map(|seed: u64| Engine::ALL.map(|engine| (seed, engine))), |(seed, engine)| {
        let seed = seed * 3 + engine as u64;
        let (mut author, mut random) = (Author::new(seed), Rng::with_seed(seed));
        // A lake cannot hold an infinite date.
        author.date = "2020-02-29";
        let mut pipeline = engine.pipeline(&format!("{LARGE} {SETUP} {LEDGER} {}", author.script()));
        set_entries(&mut pipeline, Vec::new(), "Soft");
        pipeline.river.tune("CHUNK_ROWS", 10).tune("BATCH_BYTES", 50_000).tune("HOUSEKEEPING_MS", 500).once();

        for round in 1..=ROUNDS {
            let point = format!("{}:{}", random.choice(CRASH_POINTS).unwrap(), random.u32(1..4));
            let worker = if random.bool() { pipeline.river.start_to_crash(&point) } else { pipeline.river.start() };
            pipeline.river.source.sql(&author.script());
            set_entries(&mut pipeline, random_entries(&mut random), random.choice(["Soft", "Soft", "Hard"]).unwrap());
            let ddl = [
                "",
                "",
                "ALTER TABLE ledger DROP IF EXISTS spare",
                "ALTER TABLE ledger ALTER id TYPE bigint USING id + 0",
            ];
            pipeline
                .river
                .source
                .sql(&format!("DELETE FROM ledger WHERE id = {round}; {}", random.choice(ddl).unwrap()));
            pipeline.river.source.sql(&author.script());
            drop(worker);
            if random.bool() {
                // It exits 1 while the ledger is stopped.
                assert!(pipeline.river.cli(&["run", "--once"]).status.code().is_some_and(|code| code < 2));
            }
        }

        set_entries(&mut pipeline, Vec::new(), "Soft");
        pipeline.replicate(&author.script(), &TABLES);
        pipeline.river.cli(&["verify"]).expect(0, &[]);
        let entries: BTreeSet<_> = pipeline.rows("ledger").into_iter().filter_map(|row| row["entry"].clone()).collect();
        assert_eq!(entries.len(), 20, "{entries:?}");
        let logs = pipeline.river.logs();
        assert!(!logs.contains("panicked") && !logs.contains("defect"), "{logs}");
    });
}
