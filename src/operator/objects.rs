//! The objects that a River needs, as pure functions of its spec.

use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    component::{Child, ChildKind, Component, RELEASE, RIVER},
    pod::PodTemplate,
    settings::Settings,
};
use crate::api::{Binding, BoundZone, GROUP, River, Worker, pod::PORT};

pub fn worker_selector(river: &River) -> String {
    Component::worker(river).selector().map(|(label, value)| format!("{label}={value}")).join(",")
}

/// The claim is named after the River's id, so that a renamed River finds it again.
pub fn claim_name(river: &River) -> String {
    format!("tailrace-zone-{}", river.id().replace('_', "-"))
}

/// Returns the ServiceAccount that the River names, or else the one that its Target names.
pub fn service_account<'a>(river: &'a River, binding: &'a Binding) -> Option<&'a str> {
    let own = river.spec.worker.as_ref().and_then(|worker| worker.service_account_name.as_deref());
    own.or(binding.spec.service_account_name.as_deref())
}

/// Builds the worker's RBAC objects. A worker may read its River and the RiverActions of its namespace, create Events,
/// and write the status of its River and of the named `actions`.
pub fn rbac(river: &River, binding: &Binding, actions: &[String]) -> [Child; 3] {
    let component = Component::worker(river);
    let names = [river.name_any()];
    let mut rules = vec![
        json!({"apiGroups": [GROUP], "resources": ["rivers"], "resourceNames": names, "verbs": ["get", "list", "watch"]}),
        json!({"apiGroups": [GROUP], "resources": ["rivers/status"], "resourceNames": names, "verbs": ["patch"]}),
        json!({"apiGroups": ["events.k8s.io"], "resources": ["events"], "verbs": ["create"]}),
        json!({"apiGroups": [GROUP], "resources": ["riveractions"], "verbs": ["list", "watch"]}),
    ];
    // A rule with an empty list of names would apply to every action.
    if !actions.is_empty() {
        rules.push(
            json!({"apiGroups": [GROUP], "resources": ["riveractions/status"], "resourceNames": actions, "verbs": ["patch"]}),
        );
    }
    rbac_objects(&component, service_account(river, binding).unwrap_or(&component.name()), &rules)
}

/// Builds the component's own ServiceAccount, a Role with these rules, and a RoleBinding of that Role to `account`.
pub fn rbac_objects(component: &Component, account: &str, rules: &[Value]) -> [Child; 3] {
    let name = component.name();
    let role_binding = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": component.namespace}],
    });
    [
        component.child(ChildKind::ServiceAccount, name.clone(), json!({})),
        component.child(ChildKind::Role, name.clone(), json!({"rules": rules})),
        component.child(ChildKind::RoleBinding, name.clone(), role_binding),
    ]
}

/// Builds the File Zone's volume claim. It has no owner, because a foreground deletion of the River would otherwise
/// remove it before the teardown's final load.
pub fn claim(river: &River, settings: &Settings, existing: Option<&Value>) -> Child {
    let spec = claim_spec(river.spec.worker.as_ref(), settings, existing);
    Component::of(river, RIVER, "zone").unowned().child(ChildKind::Claim, claim_name(river), json!({"spec": spec}))
}

/// `existing` is the spec of the claim if it already exists. The chart's defaults apply only to a new claim.
pub fn claim_spec(worker: Option<&Worker>, settings: &Settings, existing: Option<&Value>) -> Value {
    let storage = worker.and_then(|worker| worker.storage.clone()).unwrap_or_default();
    let (size, class) = match existing {
        Some(spec) => (spec["resources"]["requests"]["storage"].clone(), spec["storageClassName"].clone()),
        None => (json!(settings.options.zone_size), json!(settings.options.zone_storage_class)),
    };
    json!({
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": storage.storage_class_name.map_or(class, Value::from),
        "resources": {"requests": {"storage": storage.size.map_or(size, Value::from)}},
    })
}

pub fn deployment(river: &River, binding: &Binding, settings: &Settings) -> Child {
    let component = Component::worker(river);
    let name = component.name();
    let claim = (binding.zone == BoundZone::Local).then(|| claim_name(river));
    let mut template =
        PodTemplate::for_river(river, binding, claim).render(&component, &["worker", &river.name_any()], settings);
    template["spec"]["serviceAccountName"] = json!(service_account(river, binding).unwrap_or(&name));
    template["spec"]["automountServiceAccountToken"] = json!(true);
    let container = &mut template["spec"]["containers"][0];
    container["ports"] = json!([{"name": "metrics", "containerPort": PORT, "protocol": "TCP"}]);
    container["readinessProbe"] = json!({"httpGet": {"path": "/readyz", "port": "metrics"}, "periodSeconds": 3});
    container["livenessProbe"] =
        json!({"httpGet": {"path": "/healthz", "port": "metrics"}, "timeoutSeconds": 10, "failureThreshold": 6});
    let object = json!({
        "metadata": {"annotations": {RELEASE: settings.release()}},
        "spec": {
            "replicas": 1,
            "strategy": {"type": "Recreate"},
            "revisionHistoryLimit": 1,
            "selector": {"matchLabels": component.labels()},
            "template": template,
        },
    });
    component.child(ChildKind::Deployment, name, object)
}
