//! The objects that a LogicRiver's run needs, as pure functions of its spec.

use std::collections::BTreeMap;

use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{
    api::{
        AUTHOR, Binding, GROUP, Zone, author_of,
        logic::{LogicRiver, Program, Python, Request},
        pod::{Errand, POD_NAME, POD_UID},
    },
    operator::{
        jobs,
        objects::{Child, ChildKind, Part, claim_spec, grant},
        pod::Template,
        settings::Settings,
    },
};

pub const LOGIC_RIVER: &str = "tailrace.dev/logic-river";
const TOKEN_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const LISTENER: &str = include_str!("listen.py");

pub fn part(logic: &LogicRiver) -> Part {
    Part::of(logic, LOGIC_RIVER, "logic")
}

/// A LogicRiver that can run.
pub struct Admitted<'a> {
    pub logic: &'a LogicRiver,
    pub program: Program,
    pub binding: Binding,
}

impl Admitted<'_> {
    fn account(&self) -> String {
        let own = self.logic.spec.worker.as_ref().and_then(|worker| worker.service_account_name.clone());
        own.or(self.binding.spec.service_account_name.clone()).unwrap_or_else(|| part(self.logic).name())
    }

    /// A run may write its LogicRiver's status. Only one with River steps may make actions.
    pub fn access(&self) -> [Child; 3] {
        let only = [self.logic.name_any()];
        let status = json!({"apiGroups": [GROUP], "resources": ["logicrivers/status"], "resourceNames": only, "verbs": ["patch"]});
        let actions = json!({"apiGroups": [GROUP], "resources": ["riveractions"], "verbs": ["create", "get"]});
        let rules: Vec<_> = [status].into_iter().chain(self.program.rivers().next().map(|_| actions)).collect();
        grant(&part(self.logic), &self.account(), &rules)
    }

    /// Goes with the LogicRiver. `made` is the spec of the one that exists.
    pub fn claim(&self, settings: &Settings, made: Option<&Value>) -> Option<Child> {
        let (part, spec) = (part(self.logic), claim_spec(self.logic.spec.worker.as_ref(), settings, made));
        (self.binding.zone == Zone::Local).then(|| part.child(ChildKind::Claim, part.name(), json!({"spec": spec})))
    }

    pub fn job(&self, request: &Request, settings: &Settings) -> Child {
        let (logic, part) = (self.logic, part(self.logic));
        let mut bare = LogicRiver::new(&logic.name_any(), logic.spec.clone());
        (bare.metadata.namespace, bare.metadata.uid, bare.spec.worker) = (logic.namespace(), logic.uid(), None);
        bare.annotations_mut().insert(AUTHOR.into(), author_of(logic));
        let errand = Errand::Run(bare.into(), self.binding.clone().into(), request.clone());
        let sources = self.program.scripts().flat_map(|(_, script)| script.env_from.iter().flatten());
        let secrets = self.binding.secret_names().chain(sources.map(|source| source.secret_ref.name.as_str()));
        let (worker, claim) = (logic.spec.worker.clone(), (self.binding.zone == Zone::Local).then(|| part.name()));
        let template = Template::new(worker.unwrap_or_default(), secrets.collect(), claim).with_errand(&errand);
        let mut job = jobs::job(&part, &template, Some(&self.account()), &self.account(), settings);

        let pod = &mut job.object["spec"]["template"]["spec"];
        let scripts: BTreeMap<_, _> = self.program.scripts().map(|(_, script)| (script.container(), script)).collect();
        pod["initContainers"] = scripts.into_values().map(|script| sidecar(script, &pod["containers"][0])).collect();
        let field = |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        push(&mut pod["containers"][0]["env"], [field(POD_NAME, "metadata.name"), field(POD_UID, "metadata.uid")]);
        // Mounted by hand, since the usual way would give it to the Python containers too.
        push(&mut pod["containers"][0]["volumeMounts"], [json!({"name": "token", "mountPath": TOKEN_FOLDER})]);
        let sources = json!([
            {"serviceAccountToken": {"path": "token"}},
            {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
            {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
        ]);
        push(&mut pod["volumes"], [json!({"name": "token", "projected": {"sources": sources}})]);
        job
    }
}

/// Waits for steps until the run's own container ends. It sees neither the zone nor the Secrets' mounts.
fn sidecar(script: &Python, own: &Value) -> Value {
    json!({
        "name": script.container(),
        "image": script.image(),
        "restartPolicy": "Always",
        "command": ["python3", "-c", LISTENER, script.socket()],
        "env": [{"name": "HOME", "value": "/tmp"}],
        "resources": script.resources.as_ref().map_or_else(|| own["resources"].clone(), |resources| json!(resources)),
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
        "securityContext": own["securityContext"],
    })
}

fn push<const N: usize>(list: &mut Value, items: [Value; N]) {
    list.as_array_mut().into_iter().zip([items]).for_each(|(list, items)| list.extend(items));
}
