//! LogicRivers as Jobs.

use serde_json::{Value, json};

use super::namespace::{
    BINARY, Namespace, cluster_file, health, kubectl, metrics, repository, resource, river, secret, tool,
};
use crate::{
    logic::{ORDERS, step},
    rig::{CommandOutput, assert_says, run},
};

const IMAGE: &str = "localhost/python:test";
const DAILY: &str = "logicriver/daily";

pub fn every_kind_of_step_runs_and_a_lost_pod_repeats_none() {
    let image = cluster_file("python");
    run(tool(repository("e2e/tools/python-root")).arg(&image));
    run(tool(cluster_file("bin/load-image")).arg(IMAGE).arg(&image).arg("python3"));
    let namespace = Namespace::empty("logic", ORDERS).with_target_and_secrets();
    let command = |words: &str| CommandOutput::of(tool(BINARY).args(words.split(' ')).args(["-n", "logic"]), "");

    // The sample has every kind of step and container. The River loads only when a step asks it to.
    let sample = include_str!("../../config/samples/logic-river.yaml").replace("python:3.13-slim", IMAGE);
    let mut daily: Value = serde_saphyr::from_str(&sample).unwrap();
    daily["spec"]["target"]["name"] = json!("copy");
    let script = "import os; assert not os.path.exists('/var/run/secrets') and os.environ['KEY'] == 'value'";
    daily["spec"]["steps"].as_array_mut().unwrap().extend([
        json!({"name": "confined", "python": {"script": script, "image": IMAGE, "envFrom": [{"secretRef": {"name": "keys"}}]}}),
        json!({"name": "note", "sql": "INSERT INTO runs VALUES ({{run.number}})"}),
        json!({"name": "gated", "sql": "LOCK gate"}),
    ]);
    namespace.target.sql("CREATE TABLE runs (n int); CREATE TABLE gate ()");
    namespace.apply(&[daily, secret("keys", json!({"KEY": "value"}))]);
    assert_eq!(health(&namespace.await_reason(DAILY, "RiverNotFound", &["shop"])), "Progressing");
    namespace.apply(&[river("shop", json!({"target": {"name": "copy", "schema": "shop"}, "schedule": "0 0 29 2 *"}))]);
    assert_eq!(health(&namespace.await_reason(DAILY, "Idle", &[])), "Healthy");
    namespace.await_streaming("shop");
    namespace.source.sql("INSERT INTO orders VALUES (5, 'US', 1000)");

    let gate = namespace.target.begin("LOCK gate");
    let action = resource("RiverAction", "first", json!({"logicRiver": {"name": "daily"}, "runNow": {}}));
    namespace.apply(std::slice::from_ref(&action));
    namespace.await_that(DAILY, |found| step(&found["status"], "gated")["state"] == "Running");
    namespace.await_that("riveraction/first", |found| found["status"]["phase"] == "Running");
    namespace.kubectl("delete pods -l app.kubernetes.io/component=logic");
    gate.commit();
    namespace.await_that("riveraction/first", |found| found["status"]["phase"] == "Succeeded");
    let target = &namespace.target;
    assert_eq!(target.sql("TABLE mart.totals ORDER BY 1"), "EU|2|110.50\nO'Hare|1|300.00\nUS|2|1009.00");
    assert_eq!(target.sql("TABLE mart.ranks ORDER BY 1; TABLE runs"), "1|US\n2|O'Hare\n3|EU\n1");
    namespace.await_reason(DAILY, "Succeeded", &["Run 1"]);
    assert_says(&namespace.kubectl("get logicrivers"), &["LAST SUCCESS", "Succeeded", "13/13"]);
    command("status daily").expect(0, &["└─ score", "3 regions are above the threshold"]);

    namespace.kubectl("delete riveraction first");
    namespace.patch(DAILY, json!({"steps": [{"name": "bad", "sql": "TABLE absent"}]}));
    command("run-now daily").expect(1, &["Run 2 failed at step bad", "\"absent\" does not exist"]);
    assert_eq!(health(&namespace.await_reason(DAILY, "RunFailed", &["absent"])), "Degraded");
    assert_says(&namespace.await_event("RunFailed"), &["absent"]);
    command("run-now daily --name first").expect(0, &["Run 1 succeeded"]);
    command("activity daily --severity Critical").expect(0, &["admin", "Run 2 failed"]);
    assert_measured_and_confined(&namespace);

    let nested = json!({"name": "outer", "sequence": {"steps": [{"name": "inner", "sql": "SELECT {{nothing}}"}]}});
    namespace.patch(DAILY, json!({"steps": [nested]}));
    namespace.await_reason(DAILY, "InvalidSpec", &["sequence.steps[0].sql", "unknown variable nothing"]);
    let unpullable = json!({"name": "py", "python": {"script": "pass", "image": "localhost/Not An Image"}});
    namespace.patch(DAILY, json!({"steps": [unpullable], "schedule": "@every 1s"}));
    namespace.await_reason(DAILY, "ImagePullFailed", &["python.image"]);
    let count = json!({"name": "n", "sql": "SELECT count(*) FROM shop.orders", "into": {"table": "mart.n"}});
    namespace.patch(DAILY, json!({"steps": [count]}));
    let last = |found: &Value, trigger: &str| found["status"]["history"][0]["request"]["trigger"] == trigger;
    namespace.await_that(DAILY, |found| last(found, "Schedule"));
    command("suspend daily").expect(0, &["is suspended"]);
    assert_eq!(health(&namespace.await_reason(DAILY, "Suspended", &[])), "Suspended");

    namespace.patch(DAILY, json!({"schedule": null, "afterRiver": {"name": "shop"}, "suspend": false}));
    namespace.source.sql("DELETE FROM orders WHERE id < 3");
    command("run-now shop").expect(0, &[]);
    target.await_answer("TABLE mart.n", "3");
    namespace.await_that(DAILY, |found| last(found, "RiverLoad"));
    namespace.kubectl("delete logicrivers,rivers --all --timeout 90s");
    namespace.await_gone("pvc/tailrace-logic-daily");
}

fn assert_measured_and_confined(namespace: &Namespace) {
    let operators: Value = serde_json::from_str(&run(&mut kubectl("tailrace", "get pods -o json"))).unwrap();
    let measured: String = operators["items"].as_array().unwrap().iter().map(metrics).collect();
    assert_says(&measured, &[r#"logic_river_runs_total{namespace="logic",logic_river="daily",result="failure"} 1"#]);
    for (request, wanted) in [
        ("patch logicrivers/daily --subresource status", "yes"),
        ("patch logicrivers/other --subresource status", "no"),
        ("patch logicrivers/daily", "no"),
        // It has no River step any more.
        ("create riveractions", "no"),
        ("get secrets/keys", "no"),
    ] {
        let ask = format!("auth can-i {request} --as system:serviceaccount:logic:tailrace-logic-daily");
        assert_eq!(CommandOutput::of(&mut kubectl(&namespace.name, &ask), "").stdout, wanted, "may a run {request}?");
    }
}
