//! Rights under real RBAC, and the rules for specs.

use serde_json::{Value, json};

use super::namespace::{BINARY, Namespace, OPERATOR, kubectl, repository, resource, river, tool};
use crate::rig::{CommandOutput, run};

pub fn each_part_has_only_the_rights_that_it_needs() {
    let namespace = Namespace::streaming("rights", json!({}));
    namespace.kubectl("create rolebinding viewer --clusterrole view --user viewer");
    namespace.kubectl("create rolebinding editor --clusterrole edit --user editor");
    let worker = "system:serviceaccount:rights:tailrace-worker-shop";
    for (user, request, wanted) in [
        (OPERATOR, "get secrets", "no"),
        (OPERATOR, "list secrets", "no"),
        (OPERATOR, "watch secrets", "no"),
        (OPERATOR, "get secrets -n tailrace", "no"),
        (OPERATOR, "create pods --subresource exec", "no"),
        (OPERATOR, "escalate roles", "no"),
        (OPERATOR, "create deployments", "yes"),
        (worker, "patch rivers/shop --subresource status", "yes"),
        (worker, "patch rivers/other --subresource status", "no"),
        (worker, "patch rivers/shop --subresource status -n default", "no"),
        (worker, "get rivers/other", "no"),
        (worker, "get secrets/source", "no"),
        ("viewer", "list rivers", "yes"),
        ("viewer", "create rivers", "no"),
        ("editor", "create targets", "yes"),
        ("editor", "patch rivers --subresource status", "no"),
    ] {
        let answer =
            CommandOutput::of(&mut kubectl(&namespace.name, &format!("auth can-i {request} --as {user}")), "").stdout;
        assert_eq!(answer, wanted, "may {user} {request}?");
    }
    let rights = namespace.kubectl(&format!("auth can-i --list --no-headers --as {worker}"));
    let writes = rights
        .lines()
        .filter(|line| ["create", "update", "patch", "delete", "[*]"].iter().any(|verb| line.contains(verb)));
    let written = writes.filter_map(|line| line.split(' ').next()).filter(|resource| !resource.starts_with("self"));
    assert_eq!(written.collect::<Vec<_>>(), ["events.events.k8s.io", "rivers.tailrace.dev/status"]);

    // A spec may not name a file of the pod.
    let url = namespace.target.url();
    for (name, spec, word) in [
        ("folder", json!({"postgres": {"url": url}, "fileZone": {"url": "file:///tmp"}}), "outside a cluster"),
        ("file", json!({"postgres": {"url": format!("{url}?passfile=/tmp/passwords")}}), "passwordFrom"),
    ] {
        namespace.apply(&[resource("Target", name, spec)]);
        namespace.await_reason(&format!("target/{name}"), "InvalidSpec", &[word]);
    }
    namespace.kubectl("delete rivers,targets --all --timeout 90s");
}

pub fn the_api_server_and_files_refuse_the_same_specs() {
    let namespace = Namespace::empty("rules", "");
    let source = |postgres: Value| river("shop", json!({"source": {"postgres": postgres}}));
    let zone = |zone: Value| resource("Target", "copy", json!({"postgres": {"url": "x"}, "fileZone": zone}));
    let key = json!({"name": "db", "key": "uri"});
    for (object, word) in [
        (river("shop", json!({"flushIntervall": "1s"})), "flushIntervall"),
        (river("shop", json!({"flushInterval": "16m"})), "at most 15m"),
        (river("shop", json!({"maxLag": "soon"})), "maxLag"),
        (river("shop", json!({"id": "../other"})), "spec.id"),
        (river("shop", json!({"tables": []})), "spec.tables"),
        (river("shop", json!({"tables": [{"name": "orders"}]})), "spec.tables[0].name"),
        (river("shop", json!({"snapshot": {"parallelism": 0}})), "parallelism"),
        (river("shop", json!({"deletionPolicy": "Keep"})), "Retain"),
        (river("shop", json!({"target": {"name": "copy", "namespace": "other"}})), "spec.target.namespace"),
        (source(json!({"url": "x", "urlFrom": key})), "exactly one of url and urlFrom"),
        (source(json!({"urlFrom": {"name": "db", "key": "../token"}})), "urlFrom.key"),
        (source(json!({"url": "x", "tls": {"certFrom": key}})), "together"),
        (source(json!({"url": "x", "slot": "a'b"})), "slot"),
        (river("shop", json!({"schedule": "often"})), "spec.schedule"),
        (
            resource("RiverAction", "two", json!({"river": {"name": "shop"}, "runNow": {}, "verify": {}})),
            "exactly one action",
        ),
        (
            resource("RiverAction", "all", json!({"river": {"name": "shop"}, "restartHistoricalLoad": {}})),
            "needs tables",
        ),
        (resource("Target", "copy", json!({})), "exactly one connector"),
        (zone(json!({"url": "s3://lake"})), "credentialsFrom"),
        (zone(json!({"url": "ftp://lake", "ambientCredentials": true})), "fileZone.url"),
    ] {
        CommandOutput::of(&mut kubectl(&namespace.name, "create --dry-run=server -f -"), &object.to_string())
            .expect(1, &[word]);
        CommandOutput::of(tool(BINARY).args(["status", "-f", "-"]), &object.to_string()).expect(2, &[word]);
    }

    namespace.apply(&[river("shop", json!({"id": "first"}))]);
    for id in [json!("second"), Value::Null] {
        let patch = json!({"spec": {"id": id}}).to_string();
        CommandOutput::of(kubectl(&namespace.name, "patch river shop --type merge -p").arg(patch), "")
            .expect(1, &["id cannot be"]);
    }
    let samples = repository("config/samples");
    run(kubectl("default", "create --dry-run=server -f").arg(samples));
    namespace.kubectl("delete river shop --timeout 30s");
}
