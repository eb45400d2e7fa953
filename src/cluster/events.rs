//! Publishes Kubernetes Events.

use std::time::Duration;

use k8s_openapi::{
    api::events::v1::Event,
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use kube::{Api, Client, Resource, ResourceExt, api::PostParams};

/// The API server rejects an Event whose note is longer than this.
const MAX_NOTE_BYTES: usize = 1024;
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

/// Creates Events and never updates one, so that no pod needs the permission to patch them.
#[derive(Clone)]
pub struct Events {
    client: Client,
    component: &'static str,
}

impl Events {
    pub fn new(client: Client, component: &'static str) -> Self {
        Self { client, component }
    }

    /// Creates an Event about an object. This is best effort: a failure is only logged.
    pub async fn publish(&self, about: &impl Resource<DynamicType = ()>, warning: bool, reason: &str, message: &str) {
        let event = Event {
            metadata: ObjectMeta { generate_name: Some("tailrace-".into()), ..ObjectMeta::default() },
            regarding: Some(about.object_ref(&())),
            type_: Some(if warning { "Warning" } else { "Normal" }.into()),
            reason: Some(reason.into()),
            action: Some(reason.into()),
            note: Some(message[..message.floor_char_boundary(MAX_NOTE_BYTES)].into()),
            event_time: Some(MicroTime(Timestamp::now())),
            reporting_controller: Some(format!("tailrace.dev/{}", self.component)),
            reporting_instance: Some(self.component.into()),
            ..Event::default()
        };
        let api = Api::namespaced(self.client.clone(), &about.namespace().unwrap_or_default());
        if let Ok(Err(error)) = tokio::time::timeout(WRITE_TIMEOUT, api.create(&PostParams::default(), &event)).await {
            tracing::debug!("Could not create the Event {reason}: {error}");
        }
    }
}
