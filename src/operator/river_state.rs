//! Reads and writes what the operator stores on a River: its finalizer, annotations and status.

use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};

use super::{context::Context, diagnose::STARTING};
use crate::api::{River, RiverStatus};

/// The operator adds this before it creates the first worker, so every River that may have a slot has it.
pub const FINALIZER: &str = "tailrace.dev/teardown";

/// This annotation holds the River's uid from before its first worker starts until a worker reports a position.
///
/// An empty status does not prove that a River never started: one that was restored from a backup has no status, but
/// may have a slot. Such a River has a new uid, so the annotation does not match it.
pub const UNSTARTED: &str = "tailrace.dev/unstarted";

/// The reason that a River reports while its teardown is in progress.
pub const TEARING_DOWN: &str = "TearingDown";

pub fn has_finalizer(river: &River) -> bool {
    river.finalizers().iter().any(|finalizer| finalizer == FINALIZER)
}

pub fn never_reached_source(river: &River) -> bool {
    let has_position = river.status.as_ref().is_some_and(|status| status.position.is_some());
    !has_position && river.annotations().get(UNSTARTED).is_some_and(|uid| river.uid().as_ref() == Some(uid))
}

/// Returns the name of the River that owns this River's id, if that is another one.
///
/// An id belongs to the River that has started with it. If none has, it belongs to the oldest.
pub fn other_owner_of_id(river: &River, context: &Context) -> Option<String> {
    let rank = |river: &River| (!has_finalizer(river), river.creation_timestamp(), river.name_any());
    let claim = river.claim();
    let has_same_id = |other: &River| other.metadata.name != river.metadata.name && other.claim() == claim;
    let others = context.cache.rivers_in(river.metadata.namespace.as_deref(), has_same_id);
    others.iter().map(|other| rank(other)).filter(|other| *other < rank(river)).min().map(|(.., name)| name)
}

/// Writes the phase and the conditions if `change` alters the status. The fields that the worker reports are untouched.
///
/// `change` receives the status and the River's generation.
pub async fn update_status(
    river: &River,
    context: &Context,
    change: impl FnOnce(&mut RiverStatus, i64),
) -> kube::Result<()> {
    let earlier = river.status.clone().unwrap_or_default();
    let mut status = earlier.clone();
    change(&mut status, river.metadata.generation.unwrap_or_default());
    if status == earlier {
        return Ok(());
    }
    let RiverStatus { observed_generation, phase, conditions, .. } = &status;
    let patch = json!({
        // The resourceVersion makes the patch fail if the worker has written the status in the meantime.
        "metadata": {"resourceVersion": river.resource_version()},
        "status": {"observedGeneration": observed_generation, "id": river.id(), "phase": phase, "conditions": conditions},
    });
    api(river, context).patch_status(&river.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
    if !conditions.same_state(&earlier.conditions)
        && let Some(problem) = conditions.problem()
    {
        let is_routine = [STARTING, "TargetNotReady", TEARING_DOWN].contains(&problem.reason.as_str());
        context.events.publish(river, problem.stalled || !is_routine, &problem.reason, &problem.message).await;
    }
    Ok(())
}

/// Fails with a conflict if the River has changed since it was read.
pub async fn patch_metadata(river: &River, context: &Context, mut metadata: Value) -> kube::Result<()> {
    metadata["resourceVersion"] = json!(river.resource_version());
    let patch = Patch::Merge(json!({"metadata": metadata}));
    api(river, context).patch_metadata(&river.name_any(), &PatchParams::default(), &patch).await.map(drop)
}

pub fn api(river: &River, context: &Context) -> Api<River> {
    Api::namespaced(context.client.clone(), &river.namespace().unwrap_or_default())
}
