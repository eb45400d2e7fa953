//! What users read before anything connects: the CRDs, and the errors for invalid manifests.

use serde_json::{Value, json};

use crate::rig::{CommandOutput, program, run, scratch};

const BINARY: &str = env!("CARGO_BIN_EXE_tailrace");

/// Runs a command on a Target and one other object, whose spec gets the fields in `extra`.
fn tailrace(command: &str, kind: &str, extra: Value) -> CommandOutput {
    let postgres = json!({"postgres": {"url": "host=/nonexistent user=app"}});
    let mut spec = match kind {
        "River" => json!({"source": postgres, "target": {"name": "copy"}, "tables": [{"name": "*.*"}]}),
        _ => json!({"target": {"name": "copy"}, "steps": [{"name": "one", "sql": "SELECT 1"}]}),
    };
    spec.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    let object = |kind, name, spec| json!({"apiVersion": "tailrace.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let manifests = format!("{}\n---\n{}", object("Target", "copy", postgres), object(kind, "shop", spec));
    let folder = scratch();
    CommandOutput::of(program(BINARY).args([command, "-f", "-"]).current_dir(&folder), &manifests)
}

#[test]
fn an_unknown_time_zone_is_refused_even_without_a_schedule() {
    for kind in ["River", "LogicRiver"] {
        tailrace("status", kind, json!({"timeZone": "Berlin"})).expect(2, &["spec.timeZone", "Europe/Berlin"]);
        tailrace("status", kind, json!({"timeZone": "Europe/Berlin"})).expect(0, &[]);
    }
}

#[test]
fn a_wrong_cron_names_its_field_and_gives_an_example() {
    for kind in ["River", "LogicRiver"] {
        tailrace("check", kind, json!({"schedule": "0 25 * * *"}))
            .expect(2, &["hour field", "0 to 23", "*/15 * * * *"]);
    }
}

#[test]
fn an_enum_accepts_null_but_does_not_list_it() {
    tailrace("status", "River", json!({"deletionPolicy": null})).expect(0, &[]);
    tailrace("status", "River", json!({"deletionPolicy": "Keep"})).expect(2, &["is not one of Delete, Retain."]);
    let crds = run(program(BINARY).arg("crds"));
    assert!(crds.contains("- Retain") && !crds.lines().any(|line| line.trim() == "- null"));
}

#[test]
fn the_wide_listing_of_targets_has_the_ready_message() {
    let crds = run(program(BINARY).arg("crds"));
    let targets = crds.split("\n---\n").find(|crd| crd.contains("name: targets.tailrace.dev")).unwrap();
    let (columns, _) = targets.split_once("openAPIV3Schema").unwrap();
    assert!(["].message", "name: Message", "priority: 1"].iter().all(|part| columns.contains(part)), "{columns}");
}
