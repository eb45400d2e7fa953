//! What the status says when something is missing or broken, and that fixing the cause is enough to recover.

use serde_json::{Value, json};

use super::namespace::{BINARY, Namespace, condition, health, resource, river, secret, tool};
use crate::rig::{CHANGES, CommandOutput, ITEMS, eventually, holds};

pub fn a_river_waits_for_what_it_lacks_and_follows_changes() {
    let namespace = Namespace::empty("waiting", ITEMS);
    let admin = namespace.source.server.admin();
    admin.sql("CREATE ROLE guarded LOGIN REPLICATION PASSWORD 'hunter-one' IN ROLE with_password, app");
    let login =
        |url: String, name: &str| json!({"postgres": {"url": url, "passwordFrom": {"name": name, "key": "password"}}});
    let password = |name, password: &str| secret(name, json!({"password": password}));
    let shop =
        [river("shop", json!({"source": login(namespace.source.as_user("guarded").url(), "source"), "maxLag": "2s"}))];

    namespace.apply(&shop);
    assert_eq!(health(&namespace.await_reason("river/shop", "TargetNotFound", &["Target copy"])), "Progressing");
    namespace.apply(&[resource("Target", "copy", login(namespace.target.as_user("guarded").url(), "target"))]);
    namespace.await_reason("river/shop", "TargetNotReady", &["Secret target"]);
    assert_eq!(health(&namespace.get("target/copy")), "Progressing");
    namespace.apply(&[password("target", "hunter-wrong")]);
    assert_eq!(health(&namespace.await_reason("target/copy", "AuthenticationFailed", &["guarded"])), "Degraded");
    namespace.apply(&[password("target", "hunter-one")]);
    namespace.await_reason("river/shop", "SecretNotFound", &["Secret source"]);
    assert_eq!(health(&namespace.get("target/copy")), "Healthy");

    let incarnation =
        |pod: &Value| json!([pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["restartCount"]]);
    let first = incarnation(&namespace.worker());
    namespace.apply(&[password("source", "hunter-wrong")]);
    let refused = namespace.await_reason("river/shop", "AuthenticationFailed", &["guarded"]);
    assert_eq!((health(&refused).as_str(), &condition(&refused, "Stalled")["status"]), ("Degraded", &json!("True")));
    namespace.apply(&[password("source", "hunter-one")]);
    let mut streaming = namespace.await_streaming("shop");
    assert_eq!(namespace.apply(&shop), "river.tailrace.dev/shop unchanged");
    assert_eq!(streaming["spec"], shop[0]["spec"]);
    streaming["metadata"]["generation"] = json!(2);
    assert_eq!(health(&streaming), "Progressing");

    admin.sql("ALTER ROLE guarded PASSWORD 'hunter-two'");
    admin.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'guarded'");
    namespace.apply(&[password("source", "hunter-two"), password("target", "hunter-two")]);
    namespace.source.sql(CHANGES);
    namespace.target.as_superuser().await_answer("SELECT max(id) FROM items", "6");

    namespace.patch("river/shop", json!({"target": {"paused": true}}));
    namespace.await_streaming("shop");
    eventually(|| {
        namespace.source.sql(CHANGES);
        holds(condition(&namespace.get("river/shop"), "Lagging")["status"] == "True", "it is not Lagging")
    });
    namespace.patch("river/shop", json!({"target": {"paused": false}}));
    namespace.await_that("river/shop", |river| condition(river, "Lagging").is_null());
    assert_eq!(incarnation(&namespace.worker()), first, "the worker was restarted");

    let shown = namespace.kubectl("get rivers,targets,events,pods -o json")
        + &namespace.kubectl("logs deploy/tailrace-worker-shop");
    assert!(shown.contains("AuthenticationFailed") && !shown.contains("hunter"));

    // A Secret that only a table names.
    let columns = json!([{"name": "name", "hash": {"keyFrom": {"name": "pepper", "key": "password"}}}]);
    namespace.patch("river/shop", json!({"tables": [{"name": "public.items", "columns": columns}]}));
    namespace.await_reason("river/shop", "SecretNotFound", &["Secret pepper"]);
    namespace.apply(&[password("pepper", "hunter-pepper")]);
    namespace.target.as_superuser().await_answer("SELECT min(length(name)) FROM items", "64");

    // The last valid spec keeps running, but the status does not claim that the new one is.
    let columns = json!([{"name": "name", "hash": {"keyFrom": {"name": "pepper", "key": "absent"}}}]);
    namespace.patch("river/shop", json!({"tables": [{"name": "public.items", "columns": columns}]}));
    namespace.await_reason("river/shop", "SecretKeyNotFound", &["absent"]);
    for command in ["check", "verify"] {
        CommandOutput::of(tool(BINARY).args([command, "shop", "-n", "waiting"]), "").expect(1, &["pepper", "absent"]);
    }
    namespace.patch("river/shop", json!({"tables": [{"name": "public.items"}]}));
    namespace.await_streaming("shop");
    namespace.kubectl("delete river shop --timeout 90s");
}

pub fn a_dead_worker_says_why_and_children_are_repaired() {
    let namespace = Namespace::streaming("repair", json!({"worker": {"resources": {"requests": {"cpu": 0}}}}));
    namespace.kubectl("delete role,rolebinding,deployment tailrace-worker-shop");
    namespace.await_that("rolebinding/tailrace-worker-shop", Value::is_object);
    namespace.await_that("deployment/tailrace-worker-shop", Value::is_object);
    namespace.kubectl("scale deployment tailrace-worker-shop --replicas 0");
    namespace.await_that("deployment/tailrace-worker-shop", |deployment| deployment["spec"]["replicas"] == 1);
    namespace.assert_replicates();

    for (worker, reason, word) in [
        (json!({"image": "localhost/absent:one"}), "ImagePullFailed", "localhost/absent:one"),
        (json!({"image": null, "serviceAccountName": "absent"}), "PodRefused", "absent"),
        (json!({"serviceAccountName": null, "nodeSelector": {"zone": "none"}}), "Unschedulable", "selector"),
    ] {
        namespace.patch("river/shop", json!({"worker": worker}));
        assert_eq!(health(&namespace.await_reason("river/shop", reason, &[word])), "Degraded");
        namespace.await_event(reason);
    }
    // The row must stay under the row size limit, or the worker would refuse it and never run out of memory.
    namespace.source.sql("UPDATE items SET name = repeat('x', 8000000) WHERE id = 4");
    namespace
        .patch("river/shop", json!({"worker": {"nodeSelector": null, "resources": {"limits": {"memory": "16Mi"}}}}));
    namespace.await_reason("river/shop", "OutOfMemory", &["spec.worker.resources"]);
    namespace.patch("river/shop", json!({"worker": null}));
    namespace.await_streaming("shop");
    namespace.assert_replicates();

    // It never reaches its source, so nothing may hold up its deletion.
    let nowhere = json!({"postgres": {"urlFrom": {"name": "absent", "key": "uri"}}});
    namespace
        .apply(&[river("unbound", json!({"source": nowhere, "worker": {"storage": {"storageClassName": "absent"}}}))]);
    namespace.await_reason("river/unbound", "Unschedulable", &["storage class"]);
    namespace.kubectl("delete rivers --all --timeout 90s");
}

pub fn a_worker_that_hangs_is_restarted() {
    let namespace = Namespace::streaming("hung", json!({}));
    super::namespace::signal(&namespace.worker(), "STOP");
    crate::rig::eventually_within(std::time::Duration::from_secs(300), || namespace.restarted_once());
    namespace.assert_replicates();
    namespace.kubectl("delete river shop --timeout 90s");
}
