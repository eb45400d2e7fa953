//! The manifests in the manual, whole or in part.

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::rig::{Ran, program, run, scratch};

/// A block is an object, or fields of one. These go where their first key belongs.
fn documents(block: &Value) -> [Value; 3] {
    let object = |kind: &str, spec: Value| json!({"apiVersion": "tailrace.dev/v1alpha1", "kind": kind, "metadata": {"name": "shop"}, "spec": spec});
    let database = json!({"url": "postgres://app@127.0.0.1/shop"});
    let mut river = json!({"source": {"postgres": database}, "target": {"name": "shop"}, "tables": [{"name": "*.*"}]});
    let (mut target, mut other) = (json!({"postgres": database}), json!({"apiVersion": "v1", "kind": "ConfigMap"}));
    let fields = block.get("spec").unwrap_or(block).as_object().into_iter().flatten();
    if block.get("apiVersion").is_some() {
        other = block.clone();
    } else if block.is_array() {
        let totals = json!({"name": "totals", "sql": "SELECT 1", "into": {"table": "mart.totals"}});
        other = object("LogicRiver", json!({"target": {"name": "shop"}, "steps": [totals, block[0]]}));
    } else {
        for (key, value) in fields {
            match key.as_str() {
                "tables" | "target" | "schedule" | "timeZone" => river[key] = value.clone(),
                "walBudget" => river["source"]["postgres"][key] = value.clone(),
                "fileZone" | "serviceAccountName" => target[key] = value.clone(),
                _connector => {
                    target["postgres"] = Value::Null;
                    target[key] = value.clone();
                }
            }
        }
    }
    [object("River", river), object("Target", target), other]
}

#[test]
fn every_manifest_in_the_manual_is_valid() {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    // The YAML of that page is kustomize's.
    let pages = run(program("find").arg(docs).args(["-name", "*.md", "-not", "-name", "gitops.md"]));
    let (folder, mut checked) = (scratch(), 0);
    for page in pages.lines() {
        let text = fs::read_to_string(page).unwrap();
        for block in text.split("```yaml\n").skip(1).map(|rest| rest.split_once("```").unwrap().0) {
            let documents = documents(&serde_saphyr::from_str(block).unwrap()).map(|it| it.to_string());
            let mut status = program(env!("CARGO_BIN_EXE_tailrace"));
            let ran = Ran::of(status.args(["status", "-f", "-"]).current_dir(&folder), &documents.join("\n---\n"));
            assert!(ran.status.success(), "{page}:\n{block}\n{}", ran.said());
            checked += 1;
        }
    }
    assert!(checked > 20, "{checked}");
}
