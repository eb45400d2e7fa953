//! Creates, monitors and retries the Job of a LogicRiver's requested run.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::objects::{Runnable, run_component};
use crate::{
    api::{
        Problem,
        logic::{LogicRiver, RunRequest},
    },
    operator::{
        component::ChildKind,
        context::Context,
        diagnose::diagnose,
        jobs::{JobState, retry_delay},
    },
};

pub const RECHECK_INTERVAL: Duration = Duration::from_secs(15);

pub struct JobCheck {
    /// What blocks the run, if anything.
    pub problem: Option<Problem>,
    pub recheck_after: Duration,
}

impl JobCheck {
    fn new(problem: Option<Problem>) -> Self {
        Self { problem, recheck_after: RECHECK_INTERVAL }
    }
}

/// A pod that is being deleted counts as running, because its statements may still be executing.
pub fn has_running_pod(logic: &LogicRiver, context: &Context) -> bool {
    let component = run_component(logic);
    context.cache.pod(&component.namespace, &component.selector()).is_some_and(|pod| {
        let mut pod = Pod::clone(&pod);
        pod.metadata.deletion_timestamp = None;
        diagnose(Some(&pod)).is_none()
    })
}

/// Makes sure that the request has a Job. A running pod is never interrupted, even if the spec has changed.
pub async fn reconcile_job(runnable: &Runnable<'_>, request: &RunRequest, context: &Context) -> kube::Result<JobCheck> {
    let logic = runnable.logic;
    let settings = &context.settings;
    let component = run_component(logic);
    let (namespace, name) = (&component.namespace, &component.name());
    if has_running_pod(logic, context) {
        return Ok(JobCheck::new(None));
    }
    if logic.is_suspended() {
        context.delete(ChildKind::Job, namespace, name).await?;
        return Ok(JobCheck::new(None));
    }
    let existing = context.cache.child(ChildKind::Claim, namespace, name);
    let claim = runnable.claim(settings, existing.as_ref().map(|claim| &claim.data["spec"]));
    for child in runnable.rbac().into_iter().chain(claim) {
        context.apply(&child).await?;
    }
    let job = runnable.job(request, settings);
    let pod = context.cache.pod(namespace, &component.selector());
    // The status keeps showing the last failure while a retry is running.
    let current = logic.status.as_ref().filter(|status| Some(status.observed_generation) == logic.metadata.generation);
    let last_problem = current.and_then(|status| status.conditions.problem());
    Ok(match context.job_state(&job).await? {
        None => {
            context.create_job(&job).await?;
            JobCheck::new(last_problem)
        }
        Some(JobState::Running) => JobCheck::new(pod.as_deref().and_then(python_problem).or(last_problem)),
        Some(JobState::Succeeded) => JobCheck::new(None),
        Some(JobState::Stuck(problem)) => JobCheck::new(Some(problem)),
        Some(JobState::Failed { problem, ago }) => {
            let ready = current.and_then(|status| status.conditions.get("Ready")).filter(|_| last_problem.is_some());
            let delay = retry_delay(&problem, ready.map(|ready| &ready.last_transition_time));
            JobCheck { problem: Some(problem), recheck_after: context.retry_job(&job, ago, delay).await? }
        }
    })
}

/// Returns why a Python sidecar cannot start. The run's own container starts only after all sidecars have.
fn python_problem(pod: &Pod) -> Option<Problem> {
    pod.status.as_ref()?.init_container_statuses.iter().flatten().find_map(|container| {
        let (reason, fix) = match container.state.as_ref()?.waiting.as_ref()?.reason.as_deref()? {
            "PodInitializing" | "ContainerCreating" => return None,
            pull if pull.contains("Image") => ("ImagePullFailed", "Correct python.image, or add the pull secret."),
            _ => ("PodRefused", "The image must have python3 on its PATH."),
        };
        Some(Problem::stalled(reason, format!("Pod {} cannot run image {}. {fix}", pod.name_any(), container.image)))
    })
}
