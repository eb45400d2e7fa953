//! What the chart tells the operator about the pods that it starts.

use std::{
    collections::HashSet,
    sync::{Mutex, PoisonError},
};

use k8s_openapi::api::core::v1::{LocalObjectReference, Pod, ResourceRequirements};
use kube::{Api, Client};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::api::{FileZone, Worker, Zone, short_hash};

#[derive(Clone, clap::Args)]
pub struct Options {
    /// The operator's own pod. Workers use its image, pull policy and pull secrets
    #[arg(long, env = "POD_NAME")]
    pub pod: String,
    /// Watch only this namespace. May be repeated
    #[arg(long = "watch-namespace", value_name = "NAME")]
    pub namespaces: Vec<String>,
    /// Requests and limits for a River that sets none
    #[arg(long, value_name = "JSON", default_value = "{}", value_parser = from_json::<ResourceRequirements>)]
    pub worker_resources: ResourceRequirements,
    /// The size of a zone's volume claim, for a River that sets none
    #[arg(long, value_name = "SIZE", default_value = "10Gi")]
    pub zone_size: String,
    /// Its storage class
    #[arg(long, value_name = "NAME")]
    pub zone_storage_class: Option<String>,
    /// A bucket for all managed zones in place of volume claims, with the fields of a Target's fileZone
    #[arg(long, value_name = "JSON", value_parser = from_json::<FileZone>)]
    pub shared_zone: Option<FileZone>,
    /// How many workers an upgrade restarts at a time
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    pub rolling_workers: u16,
    /// The form of the workers' logs
    #[arg(long, value_name = "FORMAT", default_value = "text", value_parser = ["text", "json"])]
    pub worker_log_format: String,
}

fn from_json<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text)
}

pub struct Settings {
    pub options: Options,
    pub image: String,
    pub pull_policy: Option<String>,
    pub pull_secrets: Option<Vec<LocalObjectReference>>,
    /// The operator's own nodes, which check Jobs use since a Target names none.
    pub placement: Worker,
    /// The Rivers whose workers are being restarted for an upgrade.
    rolling: Mutex<HashSet<String>>,
}

impl Settings {
    pub async fn read(client: &Client, options: Options) -> Result<Self, String> {
        let pod = Api::<Pod>::default_namespaced(client.clone()).get(&options.pod).await;
        let spec =
            pod.map_err(|error| format!("cannot read the operator's own pod: {error}"))?.spec.unwrap_or_default();
        let own = spec.containers.into_iter().find(|container| container.name == "operator");
        let own = own.ok_or("the operator's pod has no container named operator")?;
        Ok(Self {
            options,
            image: own.image.unwrap_or_default(),
            pull_policy: own.image_pull_policy,
            pull_secrets: spec.image_pull_secrets,
            placement: Worker { node_selector: spec.node_selector, tolerations: spec.tolerations, ..Worker::default() },
            rolling: Mutex::default(),
        })
    }

    /// Changes with whatever an upgrade can change in a worker's pod.
    pub fn release(&self) -> String {
        let Options { worker_resources, worker_log_format, .. } = &self.options;
        let image = json!([env!("CARGO_PKG_VERSION"), self.image, self.pull_policy, self.pull_secrets]);
        short_hash(&json!([image, worker_resources, worker_log_format]).to_string())
    }

    /// Each namespace has its own folder in a shared bucket, since ids are unique only within one.
    pub fn managed_zone(&self, namespace: &str) -> Zone {
        self.options.shared_zone.clone().map_or(Zone::Local, |mut zone| {
            zone.location.url = format!("{}/{namespace}", zone.location.url.trim_end_matches('/'));
            Zone::Shared(zone)
        })
    }

    /// Whether this River's worker may restart now. A release that cannot start so stops after the first few.
    pub fn take_turn(&self, river: &str) -> bool {
        let mut rolling = self.rolling.lock().unwrap_or_else(PoisonError::into_inner);
        rolling.contains(river) || (rolling.len() < self.options.rolling_workers.into() && rolling.insert(river.into()))
    }

    pub fn end_turn(&self, river: &str) {
        self.rolling.lock().unwrap_or_else(PoisonError::into_inner).remove(river);
    }
}
