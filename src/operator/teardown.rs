//! Deleting a River: stop the worker, run a Job that loads and tears down, and only then let the River go.
//!
//! A forgotten slot fills the source's disk. So a River whose teardown fails stays, and says what is left, until
//! the teardown works or a person abandons it.

use std::time::Duration;

use kube::{ResourceExt, runtime::controller::Action};
use serde_json::json;

use super::{
    controller::{Context, refusal},
    jobs::{Progress, job, retry_delay},
    objects::{Child, ChildKind, Part, RIVER, chosen_account, claim_name},
    pod::Template,
    river::{FINALIZER, amend, api, has_begun, holder_of_id, never_reached_source, patch_metadata},
};
use crate::{
    api::{Binding, Phase, Problem, River, pod::Errand},
    model::DeletionPolicy,
};

pub const UNDER_WAY: &str = "TearingDown";
const ABANDON: &str = "tailrace.dev/abandon";
const LOOK_AGAIN: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq)]
enum End {
    TornDown,
    Abandoned,
    /// The slot and the zone are another River's.
    NothingOwned,
}

pub async fn reconcile(river: &River, context: &Context) -> kube::Result<Action> {
    context.settings.end_turn(&river.uid().unwrap_or_default());
    if !has_begun(river) {
        return Ok(Action::await_change());
    }
    let worker = Part::worker(river);
    context.delete(ChildKind::Deployment, &worker.namespace, &worker.name()).await?;
    if holder_of_id(river, context).is_some() {
        return release(river, context, End::NothingOwned).await;
    }
    if river.annotations().get(ABANDON).is_some_and(|value| value == "true") {
        return release(river, context, End::Abandoned).await;
    }
    let Some(binding) = Binding::of(river) else {
        let cause = format!("The annotation {} is gone, so the Target is not known.", Binding::ANNOTATION);
        return hindered(river, context, Problem::stalled("TargetNotFound", cause)).await;
    };
    // The zone's volume can be on only one node. A pod that was evicted holds nothing.
    let pod = context.cache.pod(&worker.namespace, &worker.selector());
    if pod.is_some_and(|pod| pod.status.as_ref().is_none_or(|status| status.phase.as_deref() != Some("Failed"))) {
        return report(river, context, &Problem::passing(UNDER_WAY, "Waiting for the worker's pod to end.")).await;
    }

    let job = teardown_job(river, &binding, context);
    match context.progress(&job).await? {
        None => start(river, context, &job).await,
        Some(Progress::Running) => Ok(Action::requeue(LOOK_AGAIN)),
        Some(Progress::Succeeded) => release(river, context, End::TornDown).await,
        Some(Progress::Stuck(problem)) if !problem.stalled => {
            report(river, context, &with_way_out(river, problem)).await
        }
        Some(Progress::Stuck(problem)) => hindered(river, context, problem).await,
        Some(Progress::Failed { problem, ago }) => {
            let delay = retry_delay(&problem, river.metadata.deletion_timestamp.as_ref());
            hindered(river, context, problem).await?;
            context.retry(&job, ago, delay).await.map(Action::requeue)
        }
    }
}

fn part(river: &River) -> Part {
    Part::of(river, RIVER, "teardown").unowned()
}

fn teardown_job(river: &River, binding: &Binding, context: &Context) -> Child {
    let part = part(river);
    let mut bare = River::new(&river.name_any(), river.spec.clone());
    (bare.metadata.namespace, bare.spec.worker) = (river.namespace(), None);
    let errand = Errand::Teardown(bare.into(), binding.clone().into());
    // A pod would wait for ever for a claim that is gone, or that was never bound.
    let claim = context.cache.child(ChildKind::Claim, &part.namespace, &claim_name(river));
    let claim = claim.filter(|it| it.data["status"]["phase"] == "Bound" && it.metadata.deletion_timestamp.is_none());
    let template = Template::for_river(river, binding, claim.map(|claim| claim.name_any())).with_errand(&errand);
    job(&part, &template, chosen_account(river, binding), &river.uid().unwrap_or_default(), &context.settings)
}

async fn start(river: &River, context: &Context, job: &Child) -> kube::Result<Action> {
    // The cache may still show a River that has been released, and whose id another has taken since.
    let stored = api(river, context).get_opt(&river.name_any()).await?;
    if !stored.is_some_and(|stored| stored.uid() == river.uid() && has_begun(&stored)) {
        return Ok(Action::await_change());
    }
    match context.start(job).await {
        // During a new try, the last failure stays on show.
        Ok(()) if shows_hindrance(river) => Ok(Action::requeue(LOOK_AGAIN)),
        Ok(()) => report(river, context, &Problem::passing(UNDER_WAY, "A Job is loading what is captured.")).await,
        Err(error) => match refusal(&error) {
            Some(problem) => hindered(river, context, problem).await,
            None => Err(error),
        },
    }
}

fn shows_hindrance(river: &River) -> bool {
    let status = river.status.as_ref().filter(|status| status.phase == Some(Phase::Deleting));
    status.and_then(|status| status.conditions.problem()).is_some_and(|problem| problem.reason != UNDER_WAY)
}

/// A River that never reached its source, as with a mistyped password, is not held for a teardown that fails too.
async fn hindered(river: &River, context: &Context, problem: Problem) -> kube::Result<Action> {
    if never_reached_source(river) {
        return release(river, context, End::Abandoned).await;
    }
    report(river, context, &with_way_out(river, problem)).await
}

fn with_way_out(river: &River, problem: Problem) -> Problem {
    let (namespace, name) = (river.namespace().unwrap_or_default(), river.name_any());
    let way_out =
        format!("To delete the River with no teardown: kubectl annotate river {name} -n {namespace} {ABANDON}=true");
    Problem { message: format!("The teardown cannot finish. {problem} {} {way_out}", river.leftovers()), ..problem }
}

async fn report(river: &River, context: &Context, problem: &Problem) -> kube::Result<Action> {
    let change = |status: &mut crate::api::RiverStatus, generation| {
        status.without_worker(generation, problem);
        status.phase = Some(Phase::Deleting);
    };
    amend(river, context, change).await.map(|()| Action::requeue(LOOK_AGAIN))
}

async fn release(river: &River, context: &Context, end: End) -> kube::Result<Action> {
    let (part, policy) = (part(river), river.spec.deletion_policy.unwrap_or_default());
    let finalizers: Vec<_> = river.finalizers().iter().filter(|finalizer| *finalizer != FINALIZER).collect();
    if policy == DeletionPolicy::Delete && end != End::NothingOwned {
        context.delete(ChildKind::Claim, &part.namespace, &claim_name(river)).await?;
    }
    patch_metadata(river, context, json!({"finalizers": finalizers})).await?;
    context.forget_children(&Part::worker(river));

    let (reason, message) = match (end, policy) {
        (End::NothingOwned, _) => ("Deleted", "The slot and the zone belong to another River, and stay.".to_owned()),
        (End::TornDown, DeletionPolicy::Delete) => {
            let named = river.spec.source.postgres.slot.as_ref();
            let unless = named.map(|slot| {
                format!(" The slot {slot} stays and holds WAL, unless the File Zone showed that Tailrace made it.")
            });
            ("Deleted", format!("What Tailrace made on the source is removed.{}", unless.unwrap_or_default()))
        }
        (End::TornDown, DeletionPolicy::Retain) => ("Retained", river.leftovers()),
        (End::Abandoned, _) => ("Abandoned", format!("Deleted with no teardown. {}", river.leftovers())),
    };
    // The Event goes when its namespace does, so the log has it too.
    tracing::info!(namespace = part.namespace, river = river.name_any(), reason, "{message}");
    context.events.publish(river, end == End::Abandoned, reason, &message).await;
    context.delete(ChildKind::Job, &part.namespace, &part.name()).await.map(|()| Action::await_change())
}
