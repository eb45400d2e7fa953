//! `columns`, `where` and `mergeInto`. What the target should hold is written once more, as a view in the source.

mod columns;
mod filters;
mod merge_into;
mod purge;
mod refusals;

use crate::rig::{Outcome, River, duckdb, files, same};

/// For `hmac()` in the views, which no River reads.
const CRYPTO: &str = "CREATE SCHEMA wanted; CREATE EXTENSION pgcrypto SCHEMA wanted;
    CREATE FUNCTION wanted.sha(text) RETURNS text LANGUAGE sql AS $$ SELECT encode(wanted.digest($1, 'sha256'), 'hex') $$;
    CREATE FUNCTION wanted.mac(text, text) RETURNS text LANGUAGE sql AS $$ SELECT encode(wanted.hmac($1, $2, 'sha256'), 'hex') $$;";

/// The target's table against the view `wanted.TABLE`.
fn compare(river: &River, table: &str, rows: &str) -> Outcome {
    same(&river.source, &format!("wanted.{table}"), &river.target, table, rows)
}

#[track_caller]
fn replicate(river: &River, changes: &str, tables: &[&str]) {
    river.source.sql(changes);
    river.once();
    for table in tables {
        compare(river, table, table).unwrap();
    }
}

/// Looks in the logs, in the status, and in every file of the zone, packed or not.
#[track_caller]
fn assert_nowhere(river: &River, secret: &str) {
    assert!(!river.logs().contains(secret) && !river.status().to_string().contains(secret), "{}", river.logs());
    let (mut unpacked, all) = (0, files(&river.zone()));
    for file in all.iter().map(|file| river.zone().join(file)) {
        let bytes = std::fs::read(&file).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains(secret), "{file:?} holds {secret}");
        if file.extension().is_some_and(|end| end == "parquet") {
            let rows = duckdb(&river.zone(), &format!("FROM '{}'", file.display())).unwrap();
            assert!(!rows.contains(secret), "{file:?} holds {secret}");
            unpacked += 1;
        }
    }
    assert!(unpacked > 0, "the zone has no Parquet to look into");
}
