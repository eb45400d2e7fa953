//! What the status says when something is missing or broken, and that mending it is enough.

use serde_json::{Value, json};

use super::space::{BINARY, Space, condition, health, resource, river, secret, tool};
use crate::rig::{CHANGES, ITEMS, Ran, eventually, holds};

pub fn a_river_waits_for_what_it_lacks_and_follows_changes() {
    let space = Space::empty("waiting", ITEMS);
    let admin = space.source.server.admin();
    admin.sql("CREATE ROLE guarded LOGIN REPLICATION PASSWORD 'hunter-one' IN ROLE with_password, app");
    let login =
        |url: String, name: &str| json!({"postgres": {"url": url, "passwordFrom": {"name": name, "key": "password"}}});
    let password = |name, password: &str| secret(name, json!({"password": password}));
    let shop =
        [river("shop", json!({"source": login(space.source.as_user("guarded").url(), "source"), "maxLag": "2s"}))];

    space.apply(&shop);
    assert_eq!(health(&space.await_reason("river/shop", "TargetNotFound", &["Target copy"])), "Progressing");
    space.apply(&[resource("Target", "copy", login(space.target.as_user("guarded").url(), "target"))]);
    space.await_reason("river/shop", "TargetNotReady", &["Secret target"]);
    assert_eq!(health(&space.get("target/copy")), "Progressing");
    space.apply(&[password("target", "hunter-wrong")]);
    assert_eq!(health(&space.await_reason("target/copy", "AuthenticationFailed", &["guarded"])), "Degraded");
    space.apply(&[password("target", "hunter-one")]);
    space.await_reason("river/shop", "SecretNotFound", &["Secret source"]);
    assert_eq!(health(&space.get("target/copy")), "Healthy");

    let incarnation =
        |pod: &Value| json!([pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["restartCount"]]);
    let first = incarnation(&space.worker());
    space.apply(&[password("source", "hunter-wrong")]);
    let refused = space.await_reason("river/shop", "AuthenticationFailed", &["guarded"]);
    assert_eq!((health(&refused).as_str(), &condition(&refused, "Stalled")["status"]), ("Degraded", &json!("True")));
    space.apply(&[password("source", "hunter-one")]);
    let mut streaming = space.await_streaming("shop");
    assert_eq!(space.apply(&shop), "river.tailrace.dev/shop unchanged");
    assert_eq!(streaming["spec"], shop[0]["spec"]);
    streaming["metadata"]["generation"] = json!(2);
    assert_eq!(health(&streaming), "Progressing");

    admin.sql("ALTER ROLE guarded PASSWORD 'hunter-two'");
    admin.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'guarded'");
    space.apply(&[password("source", "hunter-two"), password("target", "hunter-two")]);
    space.source.sql(CHANGES);
    space.target.as_superuser().await_answer("SELECT max(id) FROM items", "6");

    space.patch("river/shop", json!({"target": {"paused": true}}));
    space.await_streaming("shop");
    eventually(|| {
        space.source.sql(CHANGES);
        holds(condition(&space.get("river/shop"), "Lagging")["status"] == "True", "it is not Lagging")
    });
    space.patch("river/shop", json!({"target": {"paused": false}}));
    space.await_that("river/shop", |river| condition(river, "Lagging").is_null());
    assert_eq!(incarnation(&space.worker()), first, "the worker was restarted");

    let shown =
        space.kubectl("get rivers,targets,events,pods -o json") + &space.kubectl("logs deploy/tailrace-worker-shop");
    assert!(shown.contains("AuthenticationFailed") && !shown.contains("hunter"));

    // A Secret that only a table names.
    let columns = json!([{"name": "name", "hash": {"keyFrom": {"name": "pepper", "key": "password"}}}]);
    space.patch("river/shop", json!({"tables": [{"name": "public.items", "columns": columns}]}));
    space.await_reason("river/shop", "SecretNotFound", &["Secret pepper"]);
    space.apply(&[password("pepper", "hunter-pepper")]);
    space.target.as_superuser().await_answer("SELECT min(length(name)) FROM items", "64");

    // The last good spec runs on, but is not passed off as this one.
    let columns = json!([{"name": "name", "hash": {"keyFrom": {"name": "pepper", "key": "absent"}}}]);
    space.patch("river/shop", json!({"tables": [{"name": "public.items", "columns": columns}]}));
    space.await_reason("river/shop", "SecretKeyNotFound", &["absent"]);
    for command in ["check", "verify"] {
        Ran::of(tool(BINARY).args([command, "shop", "-n", "waiting"]), "").expect(1, &["pepper", "absent"]);
    }
    space.patch("river/shop", json!({"tables": [{"name": "public.items"}]}));
    space.await_streaming("shop");
    space.kubectl("delete river shop --timeout 90s");
}

pub fn a_dead_worker_says_why_and_children_are_repaired() {
    let space = Space::streaming("repair", json!({"worker": {"resources": {"requests": {"cpu": 0}}}}));
    space.kubectl("delete role,rolebinding,deployment tailrace-worker-shop");
    space.await_that("rolebinding/tailrace-worker-shop", Value::is_object);
    space.await_that("deployment/tailrace-worker-shop", Value::is_object);
    space.kubectl("scale deployment tailrace-worker-shop --replicas 0");
    space.await_that("deployment/tailrace-worker-shop", |deployment| deployment["spec"]["replicas"] == 1);
    space.assert_flows();

    for (worker, reason, word) in [
        (json!({"image": "localhost/absent:one"}), "ImagePullFailed", "localhost/absent:one"),
        (json!({"image": null, "serviceAccountName": "absent"}), "PodRefused", "absent"),
        (json!({"serviceAccountName": null, "nodeSelector": {"zone": "none"}}), "Unschedulable", "selector"),
    ] {
        space.patch("river/shop", json!({"worker": worker}));
        assert_eq!(health(&space.await_reason("river/shop", reason, &[word])), "Degraded");
        space.await_event(reason);
    }
    // The row must stay under the row size limit, or the worker would refuse it and never run out of memory.
    space.source.sql("UPDATE items SET name = repeat('x', 8000000) WHERE id = 4");
    space.patch("river/shop", json!({"worker": {"nodeSelector": null, "resources": {"limits": {"memory": "16Mi"}}}}));
    space.await_reason("river/shop", "OutOfMemory", &["spec.worker.resources"]);
    space.patch("river/shop", json!({"worker": null}));
    space.await_streaming("shop");
    space.assert_flows();

    // It never reaches its source, so nothing may hold up its deletion.
    let nowhere = json!({"postgres": {"urlFrom": {"name": "absent", "key": "uri"}}});
    space.apply(&[river("unbound", json!({"source": nowhere, "worker": {"storage": {"storageClassName": "absent"}}}))]);
    space.await_reason("river/unbound", "Unschedulable", &["storage class"]);
    space.kubectl("delete rivers --all --timeout 90s");
}

pub fn a_worker_that_hangs_is_restarted() {
    let space = Space::streaming("hung", json!({}));
    super::space::signal(&space.worker(), "STOP");
    crate::rig::eventually_within(std::time::Duration::from_secs(300), || space.restarted_once());
    space.assert_flows();
    space.kubectl("delete river shop --timeout 90s");
}
