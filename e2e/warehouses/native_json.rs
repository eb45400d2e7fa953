//! `target.json: Native`.

use std::rc::Rc;

use super::StandIn;
use crate::{conformance::targets::Pipeline, rig::River};

pub fn is_stored_and_verified_or_refused(vendor: &'static str) {
    let mut river = River::new(
        r#"CREATE TABLE docs (id int PRIMARY KEY, body jsonb, raw json);
           INSERT INTO docs VALUES (1, '{"b": [1, "é"], "a": null}', '{"z": 1,  "y": 2}'), (2, 'null', NULL);
           CREATE TABLE bag (n int, body jsonb); ALTER TABLE bag REPLICA IDENTITY FULL;
           INSERT INTO bag VALUES (1, '[1]'), (1, '"x"');"#,
    );
    let stand_in = Rc::new(StandIn::start(vendor));
    stand_in.set_as_target(&mut river);
    let native_type = match vendor {
        "snowflake" | "databricks" => "VARIANT",
        "bigquery" => "JSON",
        "redshift" => "SUPER",
        _ => {
            river.set("target.json", "Native").cli(&["check"]).expect(2, &["target.json is Native"]);
            return;
        }
    };
    let mut pipeline = Pipeline::of(river, Box::new(stand_in.clone()));
    pipeline.replicate("", &["docs", "bag"]);
    pipeline
        .river
        .set("target.json", "Native")
        .cli(&["check", "--plan"])
        .expect(0, &[native_type, "would be resynced"]);
    stand_in.ask("log", serde_json::Value::Null);
    pipeline.replicate("", &["docs", "bag"]);
    assert!(stand_in.ask("log", serde_json::Value::Null).to_string().contains(&format!(" {native_type}")));
    pipeline.replicate(
        r#"UPDATE docs SET body = '{"n": 1.5}' WHERE id = 2; DELETE FROM bag WHERE body = '[1]';
           ALTER TABLE docs ADD extra jsonb DEFAULT '{"k": true}'"#,
        &["docs", "bag"],
    );
    pipeline.river.cli(&["verify"]).expect(0, &["public.docs: 2 rows"]);

    pipeline.river.source.sql(&format!("INSERT INTO docs VALUES (3, '[{}]')", "7".repeat(40)));
    pipeline.river.once_fails(&["a number of too many digits", "type: text"]);
}
