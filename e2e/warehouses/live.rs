//! The conformance suite against an account of yours. `docs/warehouses/README.md` says how to run it.

use std::{env, fs, process::Command};

use serde_json::Value;

use super::{stand_in::cannot_hold, suite};
use crate::{
    conformance::targets::{TableContents, TestTarget},
    rig::{Outcome, River, try_run},
};

#[derive(serde::Deserialize)]
struct Live {
    connector: String,
    spec: Value,
    /// The keys of the Secret `keys`.
    secret: std::collections::BTreeMap<String, String>,
    /// A program that is given a schema and a table, and prints a [`TableContents`] as JSON.
    reader: String,
}

fn attach(river: &mut River) -> Box<dyn TestTarget> {
    let file = env::var("TAILRACE_LIVE").expect("TAILRACE_LIVE names no file");
    let live: Live = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    for (key, value) in &live.secret {
        river.secret(key, value);
    }
    river.id = format!("trial_{:08x}", fastrand::u32(..));
    let id = river.id.clone();
    river.set("id", &*id).set("target.schema", id).set("schedule", "@every 1s");
    river.set_target("postgres", Value::Null).set_target(&live.connector, live.spec.clone());
    Box::new(live)
}

impl TestTarget for Live {
    fn read(&self, schema: &str, table: &str) -> Outcome<TableContents> {
        serde_json::from_str(&try_run(Command::new(&self.reader).args([schema, table]), "")?)
            .map_err(|error| error.to_string())
    }

    fn cannot_hold(&self) -> &[&str] {
        cannot_hold(&self.connector)
    }

    fn merges_tables(&self) -> bool {
        self.connector != "treasureData"
    }

    fn retypes_merged_columns(&self) -> bool {
        self.connector != "firebolt"
    }
}

suite!([ignore = "needs TAILRACE_LIVE"] attach);
