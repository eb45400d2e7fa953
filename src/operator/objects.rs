//! The objects that a River needs, as pure functions of its spec.

use k8s_openapi::api::{
    apps::v1::Deployment,
    batch::v1::Job,
    core::v1::{PersistentVolumeClaim, ServiceAccount},
    rbac::v1::{Role, RoleBinding},
};
use kube::{Resource, ResourceExt, api::ApiResource};
use serde_json::{Value, json};

use super::{pod::Template, settings::Settings};
use crate::api::{Binding, GROUP, River, Worker, Zone, pod::PORT, short_hash};

pub const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "tailrace");
pub const COMPONENT: &str = "app.kubernetes.io/component";
pub const RIVER: &str = "tailrace.dev/river";
pub const TARGET: &str = "tailrace.dev/target";
pub const RELEASE: &str = "tailrace.dev/release";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ChildKind {
    ServiceAccount,
    Role,
    RoleBinding,
    Claim,
    Deployment,
    Job,
}

impl ChildKind {
    pub const ALL: [Self; 6] =
        [Self::ServiceAccount, Self::Role, Self::RoleBinding, Self::Claim, Self::Deployment, Self::Job];

    pub fn resource(self) -> ApiResource {
        match self {
            Self::ServiceAccount => ApiResource::erase::<ServiceAccount>(&()),
            Self::Role => ApiResource::erase::<Role>(&()),
            Self::RoleBinding => ApiResource::erase::<RoleBinding>(&()),
            Self::Claim => ApiResource::erase::<PersistentVolumeClaim>(&()),
            Self::Deployment => ApiResource::erase::<Deployment>(&()),
            Self::Job => ApiResource::erase::<Job>(&()),
        }
    }
}

pub struct Child {
    pub kind: ChildKind,
    pub namespace: String,
    pub name: String,
    pub object: Value,
}

/// The River or Target that a child serves, and in which part.
#[derive(Clone)]
pub struct Part {
    pub namespace: String,
    /// The parent's label and its value.
    pub parent: (&'static str, String),
    pub component: &'static str,
    pub owner: Option<Value>,
}

impl Part {
    pub fn of(parent: &impl Resource<DynamicType = ()>, label: &'static str, component: &'static str) -> Self {
        Self {
            namespace: parent.namespace().unwrap_or_default(),
            parent: (label, label_value(&parent.name_any())),
            component,
            owner: Some(json!(parent.controller_owner_ref(&()))),
        }
    }

    pub fn worker(river: &River) -> Self {
        Self::of(river, RIVER, "worker")
    }

    /// For what must outlive a foreground delete of the parent.
    pub fn unowned(self) -> Self {
        Self { owner: None, ..self }
    }

    pub fn name(&self) -> String {
        format!("tailrace-{}-{}", self.component, self.parent.1)
    }

    pub fn selector(&self) -> [(&str, &str); 3] {
        [MANAGED_BY, (COMPONENT, self.component), (self.parent.0, &self.parent.1)]
    }

    pub fn labels(&self) -> Value {
        self.selector().into_iter().collect()
    }

    pub fn child(&self, kind: ChildKind, name: String, mut object: Value) -> Child {
        let ApiResource { api_version, kind: kind_name, .. } = kind.resource();
        (object["apiVersion"], object["kind"]) = (api_version.into(), kind_name.into());
        object["metadata"]["name"] = json!(name);
        object["metadata"]["labels"] = self.labels();
        object["metadata"]["ownerReferences"] = json!(self.owner.as_slice());
        drop_nulls(&mut object);
        Child { kind, namespace: self.namespace.clone(), name, object }
    }
}

/// To server-side apply, a null is a claim on the field, and would clear the API server's default.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// A name may have 253 characters, and dots. A label, or the name of a Job, may not.
pub fn label_value(name: &str) -> String {
    if name.len() < 40 && !name.contains('.') {
        return name.to_owned();
    }
    format!("{:.29}-{}", name.replace('.', "-"), short_hash(name))
}

pub fn worker_selector(river: &River) -> String {
    Part::worker(river).selector().map(|(label, value)| format!("{label}={value}")).join(",")
}

/// By id, so that a renamed River finds it again.
pub fn claim_name(river: &River) -> String {
    format!("tailrace-zone-{}", river.id().replace('_', "-"))
}

/// The account that a spec chose, if any.
pub fn chosen_account<'a>(river: &'a River, binding: &'a Binding) -> Option<&'a str> {
    let own = river.spec.worker.as_ref().and_then(|worker| worker.service_account_name.as_deref());
    own.or(binding.spec.service_account_name.as_deref())
}

/// A worker may read its River and the namespace's actions, and write Events and the status of its River and of
/// `actions`.
pub fn access(river: &River, binding: &Binding, actions: &[String]) -> [Child; 3] {
    let part = Part::worker(river);
    let only = [river.name_any()];
    let mut rules = vec![
        json!({"apiGroups": [GROUP], "resources": ["rivers"], "resourceNames": only, "verbs": ["get", "list", "watch"]}),
        json!({"apiGroups": [GROUP], "resources": ["rivers/status"], "resourceNames": only, "verbs": ["patch"]}),
        json!({"apiGroups": ["events.k8s.io"], "resources": ["events"], "verbs": ["create"]}),
        json!({"apiGroups": [GROUP], "resources": ["riveractions"], "verbs": ["list", "watch"]}),
    ];
    // A rule with no names would be one for all.
    rules.extend((!actions.is_empty()).then(|| {
        json!({"apiGroups": [GROUP], "resources": ["riveractions/status"], "resourceNames": actions, "verbs": ["patch"]})
    }));
    grant(&part, chosen_account(river, binding).unwrap_or(&part.name()), &rules)
}

/// The part's own account, and a role with these rules for `account`.
pub fn grant(part: &Part, account: &str, rules: &[Value]) -> [Child; 3] {
    let name = part.name();
    let grant = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": part.namespace}],
    });
    [
        part.child(ChildKind::ServiceAccount, name.clone(), json!({})),
        part.child(ChildKind::Role, name.clone(), json!({"rules": rules})),
        part.child(ChildKind::RoleBinding, name.clone(), grant),
    ]
}

/// Has no owner, or a foreground delete would take it before the last load. The chart's defaults count only for a
/// new claim, so `made` is the spec of the one that exists.
pub fn claim(river: &River, settings: &Settings, made: Option<&Value>) -> Child {
    let spec = claim_spec(river.spec.worker.as_ref(), settings, made);
    Part::of(river, RIVER, "zone").unowned().child(ChildKind::Claim, claim_name(river), json!({"spec": spec}))
}

pub fn claim_spec(worker: Option<&Worker>, settings: &Settings, made: Option<&Value>) -> Value {
    let storage = worker.and_then(|worker| worker.storage.clone()).unwrap_or_default();
    let (size, class) = match made {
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
    let part = Part::worker(river);
    let (name, claim) = (part.name(), (binding.zone == Zone::Local).then(|| claim_name(river)));
    let mut template =
        Template::for_river(river, binding, claim).render(&part, &["worker", &river.name_any()], settings);
    template["spec"]["serviceAccountName"] = json!(chosen_account(river, binding).unwrap_or(&name));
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
            "selector": {"matchLabels": part.labels()},
            "template": template,
        },
    });
    part.child(ChildKind::Deployment, name, object)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_legal_name_makes_a_distinct_label() {
        let long = "a".repeat(252);
        let labels = ["shop", "sh.op", "sh-op", &format!("{long}1"), &format!("{long}2")].map(label_value);
        assert_eq!(labels[0], "shop");
        assert_eq!(labels.iter().collect::<std::collections::BTreeSet<_>>().len(), labels.len());
        assert!(labels.iter().all(|label| format!("tailrace-teardown-{label}").len() <= 63 && !label.contains('.')));
    }
}
