//! Access to a River in a cluster. Every request goes through the API server, with the user's own permissions.

use std::time::Duration;

use k8s_openapi::api::{authentication::v1::SelfSubjectReview, core::v1::Pod};
use kube::{
    Api, Client, Config, ResourceExt,
    api::{AttachParams, ListParams, Patch, PatchParams, PostParams},
    config::KubeConfigOptions,
};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use super::{Failure, subject::RiverSelector};
use crate::{
    api::{AUTHOR, AUTHOR_GENERATION, Problem, River, RiverAction, RiverActionStatus, did_you_mean, pod::BINARY},
    operator,
    worker::{Request, Response},
};

pub const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct Remote {
    pub client: Client,
    pub namespace: String,
    pub name: String,
}

impl Remote {
    pub async fn connect(which: &RiverSelector, name: String) -> Result<Self, Failure> {
        let no_cluster = |error: String| {
            Failure::Usage(format!("no cluster is configured: {error}. Set KUBECONFIG, or use -f to read files."))
        };
        let config = match which.context.clone() {
            None => Config::infer().await.map_err(|error| error.to_string()),
            context => Config::from_kubeconfig(&KubeConfigOptions { context, ..Default::default() })
                .await
                .map_err(|error| error.to_string()),
        };
        let client = Client::try_from(config.map_err(no_cluster)?).map_err(|error| no_cluster(error.to_string()))?;
        let namespace = which.namespace.clone().unwrap_or_else(|| client.default_namespace().to_owned());
        Ok(Self { client, namespace, name })
    }

    pub fn api<K>(&self) -> Api<K>
    where
        K: kube::Resource<DynamicType = (), Scope = kube::core::NamespaceResourceScope>,
    {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    pub async fn river(&self) -> Result<River, Failure> {
        let Self { name, namespace, .. } = self;
        let rivers = self.api::<River>();
        if let Some(river) = rivers.get_opt(name).await.map_err(cannot("read the River"))? {
            return Ok(river);
        }
        let others = rivers.list_metadata(&ListParams::default()).await.map(|list| list.items).unwrap_or_default();
        let hint = did_you_mean(name, others.iter().filter_map(|other| other.metadata.name.as_deref()));
        let hint = if hint.is_empty() { " Use -n to choose another namespace." } else { &hint };
        Err(Failure::Failed(format!("there is no River {name} in the namespace {namespace}.{hint}")))
    }

    /// Runs `tailrace ask` in the worker's pod, so only users who may exec there can see row data.
    pub async fn send(&self, request: &Request) -> Result<Response, Failure> {
        let river = self.river().await?;
        let pods = self.api::<Pod>();
        let running = ListParams::default().labels(&operator::worker_selector(&river)).fields("status.phase=Running");
        let found = pods.list_metadata(&running).await.map_err(cannot("find the worker's pod"))?;
        let Some(pod) = found.into_iter().find(|pod| pod.metadata.deletion_timestamp.is_none()) else {
            return Err(Failure::Failed(format!(
                "River {} has no running worker. Run `tailrace status` to see why.",
                self.name
            )));
        };
        let params = AttachParams::default().container("worker").stderr(false).max_stdout_buf_size(1 << 16);
        let command = [BINARY.into(), "ask".into(), json!(request).to_string()];
        let started = pods.exec(&pod.name_any(), command, &params).await;
        let mut process = started.map_err(cannot("reach the worker (you need get and create on pods/exec)"))?;
        let mut answer = Vec::new();
        if let Some(mut output) = process.stdout() {
            output.read_to_end(&mut answer).await.ok();
        }
        let lost = |_| Problem::transient("WorkerStopped", "The worker did not answer. Check its log, and try again.");
        Ok(serde_json::from_slice(&answer).map_err(lost)?)
    }

    /// The annotations that name the user in the activity log. Without them, the log names a field manager.
    pub async fn author_annotations(&self, generation: i64) -> Value {
        let review = Api::all(self.client.clone()).create(&PostParams::default(), &SelfSubjectReview::default()).await;
        let user = review.ok().and_then(|review| review.status?.user_info?.username);
        user.map_or(json!({}), |user| json!({AUTHOR: user, AUTHOR_GENERATION: generation.to_string()}))
    }

    /// Patches the spec with the fields that `change` returns. Returns the generation that contains the change.
    pub async fn amend(&self, change: impl Fn(&River) -> Value) -> Result<i64, Failure> {
        loop {
            let river = self.river().await?;
            let spec = change(&river);
            let generation = river.metadata.generation.unwrap_or_default();
            if spec.as_object().is_some_and(|fields| fields.is_empty()) {
                return Ok(generation);
            }
            let annotations = self.author_annotations(generation + 1).await;
            let metadata = json!({"resourceVersion": river.resource_version(), "annotations": annotations});
            let params = PatchParams { field_manager: Some("tailrace-command".into()), ..PatchParams::default() };
            let patch = Patch::Merge(json!({"metadata": metadata, "spec": spec}));
            match self.api::<River>().patch(&self.name, &params, &patch).await {
                // The River changed since it was read, usually by a status update. Read it again.
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                patched => {
                    return Ok(patched.map_err(cannot("change the River"))?.metadata.generation.unwrap_or_default());
                }
            }
        }
    }

    /// Creates the action. It also succeeds if an action with the same name and spec exists already.
    pub async fn submit(&self, mut action: RiverAction) -> Result<(), Failure> {
        action.metadata.annotations = serde_json::from_value(self.author_annotations(1).await).ok();
        let params = PostParams { field_manager: Some("tailrace-command".into()), ..PostParams::default() };
        match self.api().create(&params, &action).await {
            Err(kube::Error::Api(status)) if status.code == 409 => {
                let name = action.name_any();
                let existing = self.api::<RiverAction>().get(&name).await.map_err(cannot("read the RiverAction"))?;
                if existing.spec == action.spec {
                    return Ok(());
                }
                Err(Failure::Usage(format!("The name {name} was used for another action. Choose a new name.")))
            }
            created => created.map(drop).map_err(cannot("create the RiverAction")),
        }
    }

    /// Waits for the action to finish, and logs each new progress message.
    pub async fn wait_for_action(&self, name: &str) -> Result<RiverActionStatus, Failure> {
        let mut last_logged = None;
        loop {
            let action = self.api::<RiverAction>().get(name).await.map_err(cannot("read the RiverAction"))?;
            let has_ended = action.has_ended();
            let status = action.status.unwrap_or_default();
            if has_ended {
                return Ok(status);
            }
            if let Some(message) = status.message.filter(|message| last_logged.as_ref() != Some(message)) {
                tracing::info!("{message}");
                last_logged = Some(message);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

pub fn cannot(what: &str) -> impl FnOnce(kube::Error) -> Failure {
    move |error| match error {
        kube::Error::Api(status) => Failure::Failed(format!("cannot {what}: {}", status.message)),
        error => Failure::Failed(format!("cannot {what}: {error}")),
    }
}

/// The GitOps tool that manages this object, judging by its labels, annotations and field managers.
pub fn gitops_tool(object: &impl ResourceExt) -> Option<&'static str> {
    let managers = object.managed_fields().iter().filter_map(|entry| entry.manager.as_ref());
    let mut marks = object.labels().keys().chain(object.annotations().keys()).chain(managers);
    marks.find_map(|mark| match mark.as_str() {
        "argocd.argoproj.io/tracking-id" | "argocd.argoproj.io/instance" | "argocd-controller" => Some("Argo CD"),
        "kustomize.toolkit.fluxcd.io/name" | "helm.toolkit.fluxcd.io/name" => Some("Flux"),
        _ => None,
    })
}
