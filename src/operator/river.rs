//! Gives a River its worker. A running worker writes the status; whenever none runs, the operator says why.

use std::{sync::Arc, time::Duration};

use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{controller::Action, reflector::ObjectRef},
};
use serde_json::{Value, json};

use super::{
    controller::{Context, refusal},
    diagnose::{self, STARTING},
    objects::{self, ChildKind, Part, RELEASE},
    target, teardown,
};
use crate::api::{Binding, Problem, River, RiverStatus, Zone};

/// A River has this from just before its first worker, and so whenever it may have a slot.
pub const FINALIZER: &str = "tailrace.dev/teardown";

/// Holds the River's own uid from before its first worker until a worker has reported a position. A River that was
/// restored from a backup has another uid, and may have a slot though it has no status.
const UNSTARTED: &str = "tailrace.dev/unstarted";
/// For what no watch announces: another River's end, or a turn to restart.
const SOON: Duration = Duration::from_secs(3);
/// For a status that grows old.
const LATER: Duration = Duration::from_secs(30);

pub async fn reconcile(river: Arc<River>, context: Arc<Context>) -> kube::Result<Action> {
    if river.metadata.deletion_timestamp.is_some() {
        return teardown::reconcile(&river, &context).await;
    }
    let binding = match admit(&river, &context) {
        Ok(binding) => binding,
        Err(problem) => return explain(&river, &context, &problem).await.map(|()| Action::requeue(SOON)),
    };
    let has_just_started = river.annotations().contains_key(UNSTARTED) && !never_reached_source(&river);
    if !has_begun(&river) || has_just_started || Binding::of(&river).as_ref() != Some(&binding) {
        let mut finalizers = river.finalizers().to_vec();
        finalizers.extend((!has_begun(&river)).then(|| FINALIZER.to_owned()));
        // One that was bound before may have run before.
        let is_new = !has_begun(&river) && Binding::of(&river).is_none();
        let unstarted = river.uid().filter(|_| is_new || never_reached_source(&river));
        let annotations = json!({Binding::ANNOTATION: json!(binding).to_string(), UNSTARTED: unstarted});
        patch_metadata(&river, &context, json!({"finalizers": finalizers, "annotations": annotations})).await?;
        return Ok(Action::await_change());
    }

    let provided = provide(&river, &binding, &context).await;
    match (worker_problem(&river, &context), provided.as_ref().err().and_then(refusal)) {
        (Some(_), Some(problem)) | (Some(problem), None) => explain(&river, &context, &problem).await?,
        // The worker that still runs owns the status.
        (None, Some(refused)) => context.events.publish(&*river, true, &refused.reason, &refused.message).await,
        (None, None) => amend(&river, &context, RiverStatus::expire_if_stale).await?,
    }
    provided
}

pub fn has_begun(river: &River) -> bool {
    river.finalizers().iter().any(|finalizer| finalizer == FINALIZER)
}

pub fn never_reached_source(river: &River) -> bool {
    let has_position = river.status.as_ref().is_some_and(|status| status.position.is_some());
    !has_position && river.annotations().get(UNSTARTED).is_some_and(|uid| river.uid().as_ref() == Some(uid))
}

/// The Target to run with, or what the River waits for. One that has begun runs on whatever happens to its Target.
fn admit(river: &River, context: &Context) -> Result<Binding, Problem> {
    if let Some(holder) = holder_of_id(river, context) {
        let remedy =
            "Give this River another spec.id, or delete that one with deletionPolicy: Retain to take its place.";
        return Err(Problem::stalled("IdTaken", format!("River {holder} has id {} too. {remedy}", river.id())));
    }
    let (namespace, name) = (river.namespace().unwrap_or_default(), &river.spec.target.name);
    let earlier = Binding::of(river);
    match context.cache.targets.get(&ObjectRef::new(name).within(&namespace)) {
        Some(target) if has_begun(river) || target::is_ready(&target) => {
            let managed = context.settings.managed_zone(&namespace);
            Ok(Binding::new(name, &target.spec, managed, earlier.map(|earlier| earlier.zone)))
        }
        Some(target) => Err(target::not_ready(&target)),
        None => match earlier.filter(|_| has_begun(river)) {
            Some(earlier) => Ok(Binding { missing: true, ..earlier }),
            None => Err(Problem::target_not_found(name)),
        },
    }
}

/// An id belongs to the River that has begun with it, else to the oldest.
pub fn holder_of_id(river: &River, context: &Context) -> Option<String> {
    let rank = |river: &River| (!has_begun(river), river.creation_timestamp(), river.name_any());
    let claim = river.claim();
    let others = |other: &River| other.metadata.name != river.metadata.name && other.claim() == claim;
    let rivals = context.cache.rivers_in(river.metadata.namespace.as_deref(), others);
    rivals.iter().map(|rival| rank(rival)).filter(|rival| *rival < rank(river)).min().map(|(.., name)| name)
}

async fn provide(river: &River, binding: &Binding, context: &Context) -> kube::Result<Action> {
    let (part, settings, uid) = (Part::worker(river), &context.settings, river.uid().unwrap_or_default());
    for child in objects::access(river, binding, &context.cache.open_actions(river)) {
        context.apply(&child).await?;
    }
    if binding.zone == Zone::Local {
        let made = context.cache.child(ChildKind::Claim, &part.namespace, &objects::claim_name(river));
        context.apply(&objects::claim(river, settings, made.as_ref().map(|made| &made.data["spec"]))).await?;
    }
    // A worker that is down has nothing to lose, and needs no turn.
    if let Some(running) = context.cache.child(ChildKind::Deployment, &part.namespace, &part.name())
        && running.data["status"]["observedGeneration"].as_i64() == running.metadata.generation
        && running.data["status"]["updatedReplicas"] == 1
        && running.data["status"]["availableReplicas"] == 1
    {
        if running.annotations().get(RELEASE) == Some(&settings.release()) {
            settings.end_turn(&uid);
        } else if !settings.take_turn(&uid) {
            return Ok(Action::requeue(SOON));
        }
    }
    context.apply(&objects::deployment(river, binding, settings)).await?;
    Ok(Action::requeue(LATER))
}

fn worker_problem(river: &River, context: &Context) -> Option<Problem> {
    let part = Part::worker(river);
    let problem = diagnose::diagnose(context.cache.pod(&part.namespace, &part.selector()).as_deref())?;
    let deployment = context.cache.child(ChildKind::Deployment, &part.namespace, &part.name());
    Some(deployment.and_then(|deployment| diagnose::refusal(&deployment.data["status"])).unwrap_or(problem))
}

async fn explain(river: &River, context: &Context, problem: &Problem) -> kube::Result<()> {
    amend(river, context, |status, generation| status.without_worker(generation, problem)).await
}

/// Writes phase and conditions if `change` alters them, and leaves the worker's figures alone.
pub async fn amend(river: &River, context: &Context, change: impl FnOnce(&mut RiverStatus, i64)) -> kube::Result<()> {
    let earlier = river.status.clone().unwrap_or_default();
    let mut status = earlier.clone();
    change(&mut status, river.metadata.generation.unwrap_or_default());
    if status == earlier {
        return Ok(());
    }
    let RiverStatus { observed_generation, phase, conditions, .. } = &status;
    let patch = json!({
        // Fails if the worker has reported meanwhile.
        "metadata": {"resourceVersion": river.resource_version()},
        "status": {"observedGeneration": observed_generation, "id": river.id(), "phase": phase, "conditions": conditions},
    });
    api(river, context).patch_status(&river.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
    if let Some(problem) = conditions.problem().filter(|_| !conditions.same_state(&earlier.conditions)) {
        let routine = [STARTING, "TargetNotReady", teardown::UNDER_WAY].contains(&problem.reason.as_str());
        context.events.publish(river, problem.stalled || !routine, &problem.reason, &problem.message).await;
    }
    Ok(())
}

pub async fn patch_metadata(river: &River, context: &Context, mut metadata: Value) -> kube::Result<()> {
    metadata["resourceVersion"] = json!(river.resource_version());
    let patch = Patch::Merge(json!({"metadata": metadata}));
    api(river, context).patch_metadata(&river.name_any(), &PatchParams::default(), &patch).await.map(drop)
}

pub fn api(river: &River, context: &Context) -> Api<River> {
    Api::namespaced(context.client.clone(), &river.namespace().unwrap_or_default())
}
