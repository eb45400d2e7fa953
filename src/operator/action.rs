//! Reports why a RiverAction is waiting, until a worker starts it.

use std::sync::Arc;

use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{controller::Action, reflector::ObjectRef},
};
use serde_json::json;

use super::context::Context;
use crate::{api::RiverAction, model::ActionProgress};

/// Starts the messages that the operator writes, which tells them apart from a worker's.
const WAITING: &str = "Waiting for River";
const NOT_FOUND: &str = "which does not exist. Create it, or create a new RiverAction with the correct name.";

pub async fn reconcile(action: Arc<RiverAction>, context: Arc<Context>) -> kube::Result<Action> {
    if !action.has_ended()
        && let Some(message) = waiting_message(&action, &context)
    {
        report(&action, &ActionProgress { message, ..ActionProgress::default() }, &context).await?;
    }
    Ok(Action::await_change())
}

/// Returns `None` if a worker or the LogicRiver's reconciler reports on this action.
fn waiting_message(action: &RiverAction, context: &Context) -> Option<String> {
    let namespace = action.namespace().unwrap_or_default();
    if let Some(name) = action.logic_river()
        && context.cache.logic_rivers.get(&ObjectRef::new(name).within(&namespace)).is_none()
    {
        return Some(format!("Waiting for LogicRiver {name}, {NOT_FOUND}"));
    }
    let name = action.river()?;
    if context.cache.rivers.get(&ObjectRef::new(name).within(&namespace)).is_none() {
        return Some(format!("{WAITING} {name}, {NOT_FOUND}"));
    }
    let current = action.status.as_ref().and_then(|status| status.message.as_deref());
    current
        .is_none_or(|message| message.starts_with(WAITING))
        .then(|| format!("{WAITING} {name} to start this action."))
}

/// Writes the action's status if its message or phase has changed.
pub async fn report(action: &RiverAction, progress: &ActionProgress, context: &Context) -> kube::Result<()> {
    let status = action.status_at(progress);
    if action.status.as_ref().is_some_and(|current| current.message == status.message && current.phase == status.phase)
    {
        return Ok(());
    }
    // The resourceVersion makes the patch fail if the worker has written the status in the meantime.
    let patch = json!({"metadata": {"resourceVersion": action.resource_version()}, "status": status});
    let api = Api::<RiverAction>::namespaced(context.client.clone(), &action.namespace().unwrap_or_default());
    api.patch_status(&action.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
}
