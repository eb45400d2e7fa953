//! Reconciles a River: creates its worker and what the worker needs.
//!
//! While a worker is running, it owns the River's status. While none is running, the operator writes the reason there.

use std::{sync::Arc, time::Duration};

use kube::{
    ResourceExt,
    runtime::{controller::Action, reflector::ObjectRef},
};
use serde_json::json;

use super::{
    component::{ChildKind, Component, RELEASE},
    context::Context,
    diagnose::{api_refusal, deployment_failure, diagnose},
    objects,
    river_state::{
        FINALIZER, UNSTARTED, has_finalizer, never_reached_source, other_owner_of_id, patch_metadata, update_status,
    },
    target, teardown,
};
use crate::api::{Binding, BoundZone, Problem, River, RiverStatus};

/// How often to check for what no watch event announces: that another River is gone, or that this worker may restart.
const WAIT_INTERVAL: Duration = Duration::from_secs(3);
/// How often to check whether the worker has stopped updating the status.
const STALE_STATUS_INTERVAL: Duration = Duration::from_secs(30);

pub async fn reconcile(river: Arc<River>, context: Arc<Context>) -> kube::Result<Action> {
    if river.metadata.deletion_timestamp.is_some() {
        return teardown::reconcile(&river, &context).await;
    }
    let binding = match bind_target(&river, &context) {
        Ok(binding) => binding,
        Err(problem) => {
            report_problem(&river, &context, &problem).await?;
            return Ok(Action::requeue(WAIT_INTERVAL));
        }
    };
    let has_just_started = river.annotations().contains_key(UNSTARTED) && !never_reached_source(&river);
    if !has_finalizer(&river) || has_just_started || Binding::of(&river).as_ref() != Some(&binding) {
        store_binding(&river, &binding, &context).await?;
        return Ok(Action::await_change());
    }

    let applied = apply_children(&river, &binding, &context).await;
    match (worker_problem(&river, &context), applied.as_ref().err().and_then(api_refusal)) {
        (Some(_), Some(problem)) | (Some(problem), None) => report_problem(&river, &context, &problem).await?,
        // The worker is still running and owns the status, so the refusal is only an Event.
        (None, Some(refused)) => context.events.publish(&*river, true, &refused.reason, &refused.message).await,
        (None, None) => update_status(&river, &context, RiverStatus::expire_if_stale).await?,
    }
    applied
}

/// Stores the binding in the River's metadata, adds the finalizer, and sets or removes [`UNSTARTED`].
async fn store_binding(river: &River, binding: &Binding, context: &Context) -> kube::Result<()> {
    let mut finalizers = river.finalizers().to_vec();
    if !has_finalizer(river) {
        finalizers.push(FINALIZER.to_owned());
    }
    // A River that already has a binding may have run before, even if it has no finalizer.
    let is_new = !has_finalizer(river) && Binding::of(river).is_none();
    let unstarted = river.uid().filter(|_| is_new || never_reached_source(river));
    let annotations = json!({Binding::ANNOTATION: json!(binding).to_string(), UNSTARTED: unstarted});
    patch_metadata(river, context, json!({"finalizers": finalizers, "annotations": annotations})).await
}

/// Returns the Target to run with, or what the River is waiting for.
///
/// A River that has started keeps running even if its Target is deleted or stops being ready.
fn bind_target(river: &River, context: &Context) -> Result<Binding, Problem> {
    if let Some(owner) = other_owner_of_id(river, context) {
        let message = format!(
            "River {owner} already has the id {}. Give this River another spec.id. To replace that River instead, \
             delete it with deletionPolicy: Retain.",
            river.id()
        );
        return Err(Problem::stalled("IdTaken", message));
    }
    let namespace = river.namespace().unwrap_or_default();
    let name = &river.spec.target.name;
    let earlier = Binding::of(river);
    match context.cache.targets.get(&ObjectRef::new(name).within(&namespace)) {
        Some(target) if has_finalizer(river) || target::is_ready(&target) => {
            let managed = context.settings.managed_zone(&namespace);
            Ok(Binding::new(name, &target.spec, managed, earlier.map(|earlier| earlier.zone)))
        }
        Some(target) => Err(target::not_ready(&target)),
        None => match earlier.filter(|_| has_finalizer(river)) {
            Some(earlier) => Ok(Binding { missing: true, ..earlier }),
            None => Err(Problem::target_not_found(name)),
        },
    }
}

async fn apply_children(river: &River, binding: &Binding, context: &Context) -> kube::Result<Action> {
    let worker = Component::worker(river);
    let settings = &context.settings;
    for child in objects::rbac(river, binding, &context.cache.open_actions(river)) {
        context.apply(&child).await?;
    }
    if binding.zone == BoundZone::Local {
        let existing = context.cache.child(ChildKind::Claim, &worker.namespace, &objects::claim_name(river));
        context.apply(&objects::claim(river, settings, existing.as_ref().map(|claim| &claim.data["spec"]))).await?;
    }
    // Only an available worker waits for its turn in a rolling upgrade. Restarting one that is down interrupts nothing.
    if let Some(running) = context.cache.child(ChildKind::Deployment, &worker.namespace, &worker.name())
        && running.data["status"]["observedGeneration"].as_i64() == running.metadata.generation
        && running.data["status"]["updatedReplicas"] == 1
        && running.data["status"]["availableReplicas"] == 1
    {
        let uid = river.uid().unwrap_or_default();
        if running.annotations().get(RELEASE) == Some(&settings.release()) {
            settings.finish_upgrade(&uid);
        } else if !settings.try_start_upgrade(&uid) {
            return Ok(Action::requeue(WAIT_INTERVAL));
        }
    }
    context.apply(&objects::deployment(river, binding, settings)).await?;
    Ok(Action::requeue(STALE_STATUS_INTERVAL))
}

/// Returns why the worker is not running, or `None` if it is running.
fn worker_problem(river: &River, context: &Context) -> Option<Problem> {
    let worker = Component::worker(river);
    let problem = diagnose(context.cache.pod(&worker.namespace, &worker.selector()).as_deref())?;
    let deployment = context.cache.child(ChildKind::Deployment, &worker.namespace, &worker.name());
    Some(deployment.and_then(|deployment| deployment_failure(&deployment.data["status"])).unwrap_or(problem))
}

async fn report_problem(river: &River, context: &Context, problem: &Problem) -> kube::Result<()> {
    update_status(river, context, |status, generation| status.without_worker(generation, problem)).await
}
