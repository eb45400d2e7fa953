//! The operator itself: failover, upgrade, uninstall and scale.

use std::fs;

use serde_json::{Value, json};

use super::namespace::{
    Namespace, OPERATOR, condition, kubectl, metrics, node_ip, release, repository, resource, river, running_pod,
    secret, signal, tool, writes_by,
};
use crate::rig::{
    CHANGES, Cloud, CommandOutput, ITEMS, ObjectStore, SECRET_KEY, eventually, eventually_within, holds, run,
};

fn leader() -> Value {
    eventually(|| {
        let name = run(&mut kubectl("tailrace", "get lease tailrace-operator -o jsonpath={.spec.holderIdentity}"));
        let pod = CommandOutput::of(&mut kubectl("tailrace", &format!("get -o json pod/{name}")), "").stdout;
        running_pod(serde_json::from_str(&pod).map_err(|_| format!("{name:?} holds the Lease"))?)
    })
}

pub fn the_standby_takes_over() {
    let namespace = Namespace::empty("failover", "");
    let pods: Value = serde_json::from_str(&run(&mut kubectl("tailrace", "get pods -o json"))).unwrap();
    let leading = pods["items"].as_array().unwrap().iter().filter(|pod| metrics(pod).contains("operator_leader 1"));
    let first = leader()["metadata"]["name"].clone();
    assert_eq!(leading.map(|pod| &pod["metadata"]["name"]).collect::<Vec<_>>(), [&first]);

    run(kubectl("tailrace", "delete pod").arg(first.as_str().unwrap()));
    namespace.apply(&[river("shop", json!({}))]);
    namespace.await_reason("river/shop", "TargetNotFound", &[]);
    let sample = r#"tailrace_river_condition{namespace="failover",river="shop",condition="Ready"} 0"#;
    eventually(|| {
        let measured = metrics(&leader());
        holds(measured.contains(sample), measured)
    });

    // A leader that hangs cannot resign, and must not go on when it wakes.
    let hung = leader();
    signal(&hung, "STOP");
    namespace.patch("river/shop", json!({"target": {"name": "other"}}));
    namespace.await_reason("river/shop", "TargetNotFound", &["Target other"]);
    assert_ne!(leader()["metadata"]["name"], hung["metadata"]["name"]);
    signal(&hung, "CONT");
    eventually(|| {
        let query = "get pod -o jsonpath={.status.containerStatuses[0].restartCount}";
        let restarts = run(kubectl("tailrace", query).arg(hung["metadata"]["name"].as_str().unwrap()));
        holds(restarts == "1", "the old leader runs on")
    });
    namespace.kubectl("delete river shop");
}

pub fn an_upgrade_rolls_workers_in_turn_and_an_uninstall_leaves_them() {
    let spaces = ["upgrade-a", "upgrade-b"].map(|name| Namespace::empty(name, ITEMS).with_target_and_secrets());
    spaces.iter().for_each(|namespace| drop(namespace.apply(&[river("shop", json!({}))])));
    spaces.iter().for_each(|namespace| drop(namespace.await_streaming("shop")));
    let columns = "/spec/versions/0/additionalPrinterColumns";
    let older_crd = json!([{"op": "remove", "path": columns}]).to_string();
    run(kubectl("default", "patch crd rivers.tailrace.dev --type json -p").arg(older_crd));

    release(json!({"image": {"tag": "two"}, "worker": {"rolling": 1}, "logFormat": "json"}));
    assert!(spaces[0].get("crd/rivers.tailrace.dev").pointer(columns).is_some(), "the CRD was not upgraded");
    let mut pods = spaces.each_ref().map(|namespace| {
        namespace.source.sql(CHANGES);
        eventually(|| {
            let upgraded = |pod: &Value| pod["spec"]["containers"][0]["image"] == "localhost/tailrace:two";
            let pod = namespace
                .workers()
                .into_iter()
                .find(|pod| upgraded(pod) && condition(pod, "Ready")["status"] == "True");
            pod.ok_or(format!("{} has no new worker", namespace.name))
        })
    });
    let created = |pod: &Value| pod["metadata"]["creationTimestamp"].to_string();
    pods.sort_by_key(created);
    let first_ready = condition(&pods[0], "Ready")["lastTransitionTime"].to_string();
    assert!(created(&pods[1]) >= first_ready, "both restarted at once");
    spaces.iter().for_each(Namespace::assert_replicates);
    let log = spaces[0].kubectl("logs deploy/tailrace-worker-shop")
        + "\n"
        + &run(&mut kubectl("tailrace", "logs -l app.kubernetes.io/name=tailrace"));
    let entries: Vec<Value> =
        log.lines().filter(|line| !line.is_empty()).map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(entries.iter().any(|entry| entry["message"] == "This replica is the leader."), "{log}");

    run(tool("helm").args(["uninstall", "tailrace", "-n", "tailrace", "--wait"]));
    spaces.iter().for_each(Namespace::assert_replicates);
    // The kustomize base can take over what the chart left, and the chart can come back.
    run(kubectl("tailrace", "apply --server-side --force-conflicts --dry-run=server -k")
        .arg(repository("config/default")));
    release(json!({"image": {"tag": "two"}, "logFormat": "json"}));
    spaces.iter().for_each(|namespace| drop(namespace.kubectl("delete river shop --wait=false")));
    for namespace in &spaces {
        namespace.await_gone("river/shop");
        assert_eq!(namespace.source.slots(), "");
    }
}

pub fn a_confined_release_keeps_zones_in_one_bucket() {
    // All addresses here are inside the cluster's own network namespace.
    let store = ObjectStore::listening_on("0.0.0.0", Cloud::S3);
    let namespace = Namespace::empty("confined", ITEMS);
    let bucket = json!({"url": "s3://lake/zones", "endpoint": format!("http://{}:{}", node_ip(), store.port), "credentialsFrom": {"name": "lake"}});
    release(json!({"watchNamespaces": ["confined", "default"], "managedZone": {"bucket": bucket}}));
    let may = |namespace| {
        CommandOutput::of(&mut kubectl(namespace, &format!("auth can-i create jobs --as {OPERATOR}")), "").stdout
    };
    assert_eq!([may("confined"), may("kube-system")], ["yes", "no"]);

    let namespace = namespace.with_target_and_secrets();
    let keys = json!({"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": SECRET_KEY});
    namespace.apply(&[secret("lake", keys), river("shop", json!({}))]);
    namespace.await_streaming("shop");
    namespace.assert_replicates();
    assert!(store.has_folder("zones/confined/confined-shop") && namespace.kubectl("get pvc -o name").is_empty());
    namespace.kubectl("delete river shop --timeout 90s");
    assert_eq!(namespace.source.slots(), "");
    release(json!({}));
}

/// The workers find no node, which spares this machine and costs the operator the same.
pub fn two_hundred_rivers_cost_little_and_cause_no_writes() {
    let namespace = Namespace::empty("many", "");
    namespace.apply(&[resource("Target", "copy", json!({"postgres": {"url": namespace.target.url()}}))]);
    let homeless = json!({"worker": {"storage": {"storageClassName": "absent"}}});
    namespace.apply(&(0..200).map(|number| river(&format!("r{number}"), homeless.clone())).collect::<Vec<_>>());
    let patience = std::time::Duration::from_secs(300);
    eventually_within(patience, || {
        let reasons = namespace.kubectl(r#"get rivers -o jsonpath={..conditions[?(@.type=="Ready")].reason}"#);
        holds(reasons.matches("Unschedulable").count() == 200, reasons)
    });

    // Seven renewals outlast the half minute in which every River is reconciled again.
    eventually_within(patience, || {
        let writes = writes_by(OPERATOR);
        let other = writes.iter().rev().take(8).find(|write| write["objectRef"]["resource"] != "leases");
        holds(other.is_none(), format!("it wrote {other:?}"))
    });
    let container =
        leader()["status"]["containerStatuses"][0]["containerID"].as_str().unwrap().replace("containerd://", "");
    let tasks = run(tool("ctr").args(["-n", "k8s.io", "tasks", "list"]));
    let pid = tasks.lines().find(|line| line.starts_with(&container)).unwrap().split_whitespace().nth(1).unwrap();
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let [peak, files, shared] = ["VmHWM:", "RssFile:", "RssShmem:"].map(|name| {
        let kibibytes = status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim_end_matches("kB");
        kibibytes.trim().parse::<f64>().unwrap() / 1024.0
    });
    let code = files + shared;
    eprintln!("with 200 Rivers, the operator's memory peaked at {peak:.0} MiB, of which {code:.0} are code");
    // A debug build maps most of 64 MiB just to start, so there the data must leave 40 MiB for a release's code.
    assert!(if cfg!(debug_assertions) { peak - code < 24.0 } else { peak < 64.0 });
}
