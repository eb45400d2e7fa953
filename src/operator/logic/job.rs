//! Keeps a Job at work on the request.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::{
    LOOK_AGAIN,
    objects::{Admitted, part},
};
use crate::{
    api::{
        Problem,
        logic::{LogicRiver, Request},
    },
    operator::{
        controller::Context,
        diagnose::diagnose,
        jobs::{Progress, retry_delay},
        objects::ChildKind,
    },
};

/// Also one that is being deleted, since its statements may still run.
pub fn has_running_pod(logic: &LogicRiver, context: &Context) -> bool {
    let part = part(logic);
    context.cache.pod(&part.namespace, &part.selector()).is_some_and(|pod| {
        let mut pod = Pod::clone(&pod);
        pod.metadata.deletion_timestamp = None;
        diagnose(Some(&pod)).is_none()
    })
}

/// Returns what hinders the run, and when to look again. A pod that runs is left alone, whatever has changed.
pub async fn attend(
    admitted: &Admitted<'_>,
    request: &Request,
    context: &Context,
) -> kube::Result<(Option<Problem>, Duration)> {
    let (logic, settings) = (admitted.logic, &context.settings);
    let (namespace, name) = (&part(logic).namespace, &part(logic).name());
    if has_running_pod(logic, context) {
        return Ok((None, LOOK_AGAIN));
    }
    if logic.is_suspended() {
        return context.delete(ChildKind::Job, namespace, name).await.map(|()| (None, LOOK_AGAIN));
    }
    let made = context.cache.child(ChildKind::Claim, namespace, name);
    let claim = admitted.claim(settings, made.as_ref().map(|made| &made.data["spec"]));
    for child in admitted.access().into_iter().chain(claim) {
        context.apply(&child).await?;
    }
    let job = admitted.job(request, settings);
    let pod = context.cache.pod(namespace, &part(logic).selector());
    // During a new try, the last failure stays on show.
    let current = logic.status.as_ref().filter(|status| Some(status.observed_generation) == logic.metadata.generation);
    let shown = current.and_then(|status| status.conditions.problem());
    Ok(match context.progress(&job).await? {
        None => context.start(&job).await.map(|()| (shown, LOOK_AGAIN))?,
        Some(Progress::Running) => (pod.as_deref().and_then(python_problem).or(shown), LOOK_AGAIN),
        Some(Progress::Succeeded) => (None, LOOK_AGAIN),
        Some(Progress::Stuck(problem)) => (Some(problem), LOOK_AGAIN),
        Some(Progress::Failed { problem, ago }) => {
            let ready = current.and_then(|status| status.conditions.get("Ready")).filter(|_| shown.is_some());
            let delay = retry_delay(&problem, ready.map(|ready| &ready.last_transition_time));
            (Some(problem), context.retry(&job, ago, delay).await?)
        }
    })
}

/// The run's container does not start before those for Python have.
fn python_problem(pod: &Pod) -> Option<Problem> {
    pod.status.as_ref()?.init_container_statuses.iter().flatten().find_map(|container| {
        let (reason, remedy) = match container.state.as_ref()?.waiting.as_ref()?.reason.as_deref()? {
            "PodInitializing" | "ContainerCreating" => return None,
            pull if pull.contains("Image") => ("ImagePullFailed", "Correct python.image, or add the pull secret."),
            _ => ("PodRefused", "The image must have python3 on its PATH."),
        };
        Some(Problem::stalled(reason, format!("Pod {} cannot run image {}. {remedy}", pod.name_any(), container.image)))
    })
}
