//! Says why an action waits, while no worker has taken it up.

use std::sync::Arc;

use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{controller::Action, reflector::ObjectRef},
};
use serde_json::json;

use super::controller::Context;
use crate::{api::RiverAction, model::ActionProgress};

const WAITING: &str = "Waiting for River";

pub async fn reconcile(action: Arc<RiverAction>, context: Arc<Context>) -> kube::Result<Action> {
    if let Some(name) = action.logic_river().filter(|_| !action.has_ended())
        && context
            .cache
            .logic_rivers
            .get(&ObjectRef::new(name).within(&action.namespace().unwrap_or_default()))
            .is_none()
    {
        let message = format!("Waiting for LogicRiver {name}. Create it, or make another action with the right name.");
        report(&action, &ActionProgress { message, ..ActionProgress::default() }, &context).await?;
    }
    let Some(name) = action.river().filter(|_| !action.has_ended()) else { return Ok(Action::await_change()) };
    let namespace = action.namespace().unwrap_or_default();
    let said = action.status.as_ref().and_then(|status| status.message.as_deref());
    let message = match context.cache.rivers.get(&ObjectRef::new(name).within(&namespace)) {
        None => format!("{WAITING} {name}. Create it, or make another action with the right name."),
        Some(_) if said.is_none_or(|said| said.starts_with(WAITING)) => format!("{WAITING} {name} to take it up."),
        Some(_) => return Ok(Action::await_change()),
    };
    report(&action, &ActionProgress { message, ..ActionProgress::default() }, &context)
        .await
        .map(|()| Action::await_change())
}

pub async fn report(action: &RiverAction, progress: &ActionProgress, context: &Context) -> kube::Result<()> {
    let status = action.status_at(progress);
    if action.status.as_ref().is_some_and(|said| (&said.message, said.phase) == (&status.message, status.phase)) {
        return Ok(());
    }
    // Fails if the worker has reported meanwhile.
    let patch = json!({"metadata": {"resourceVersion": action.resource_version()}, "status": status});
    let api = Api::<RiverAction>::namespaced(context.client.clone(), &action.namespace().unwrap_or_default());
    api.patch_status(&action.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
}
