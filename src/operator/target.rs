//! Reconciles a Target. It becomes Ready once a Job has logged in and written with the current generation of its spec.

use std::{sync::Arc, time::Duration};

use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
    runtime::controller::Action,
};
use serde_json::json;

use super::{
    component::{ChildKind, Component, TARGET},
    context::Context,
    diagnose::api_refusal,
    jobs::{JobState, job, retry_delay},
    pod::PodTemplate,
};
use crate::api::{ConditionStatus, Problem, Target, TargetStatus, pod::JobTask};

const RECHECK_INTERVAL: Duration = Duration::from_secs(15);

pub fn is_ready(target: &Target) -> bool {
    current_status(target).is_some_and(|status| status.conditions.is_true("Ready"))
}

/// Returns the problem that a River or LogicRiver reports while it waits for this Target.
pub fn not_ready(target: &Target) -> Problem {
    let name = target.name_any();
    let cause = current_status(target).and_then(|status| status.conditions.problem());
    let message = format!("Waiting for Target {name}. {}", cause.as_ref().map_or("", |cause| &cause.message));
    let stalled = cause.is_some_and(|cause| cause.stalled);
    Problem { stalled, ..Problem::transient("TargetNotReady", message.trim_end()) }
}

/// Returns the status only if it describes the current generation of the spec.
pub fn current_status(target: &Target) -> Option<&TargetStatus> {
    target.status.as_ref().filter(|status| Some(status.observed_generation) == target.metadata.generation)
}

pub async fn reconcile(target: Arc<Target>, context: Arc<Context>) -> kube::Result<Action> {
    let component = Component::of(&*target, TARGET, "check");
    if is_ready(&target) || target.metadata.deletion_timestamp.is_some() {
        context.delete(ChildKind::Job, &component.namespace, &component.name()).await?;
        return Ok(Action::await_change());
    }
    if current_status(&target).is_none() {
        let checking = Problem::transient("Checking", "A Job is checking that Tailrace can log in and write.");
        return report(&context, &target, Some(checking)).await.map(|()| Action::await_change());
    }

    let task = JobTask::CheckTarget(target.spec.clone().into());
    let template = PodTemplate::for_target(&target.spec, &context.settings).with_task(&task);
    let run_key = json!([target.uid(), target.metadata.generation]).to_string();
    let job = job(&component, &template, target.spec.service_account_name.as_deref(), &run_key, &context.settings);
    // The status keeps showing the last failure while a retry is running.
    match context.job_state(&job).await? {
        None => {
            if let Err(error) = context.create_job(&job).await {
                if let Some(problem) = api_refusal(&error) {
                    report(&context, &target, Some(problem)).await?;
                }
                return Err(error);
            }
        }
        Some(JobState::Running) => {}
        Some(JobState::Succeeded) => report(&context, &target, None).await?,
        Some(JobState::Stuck(problem)) => report(&context, &target, Some(problem)).await?,
        Some(JobState::Failed { problem, ago }) => {
            let ready = target.status.as_ref().and_then(|status| status.conditions.get("Ready"));
            let delay = retry_delay(&problem, ready.map(|ready| &ready.last_transition_time));
            report(&context, &target, Some(problem)).await?;
            return context.retry_job(&job, ago, delay).await.map(Action::requeue);
        }
    }
    Ok(Action::requeue(RECHECK_INTERVAL))
}

async fn report(context: &Context, target: &Target, problem: Option<Problem>) -> kube::Result<()> {
    let earlier = target.status.clone().unwrap_or_default();
    let generation = target.metadata.generation.unwrap_or(0);
    let mut status = TargetStatus {
        observed_generation: generation,
        conditions: earlier.conditions.clone(),
        connector: target.spec.connector().map(|chosen| chosen.name.into()),
        stage: target.spec.connector().map(|chosen| chosen.stage.into()),
    };
    match &problem {
        Some(problem) => status.conditions.set_not_ready(generation, ConditionStatus::False, problem),
        None => status.conditions.set_ready(generation, "Checked", "Tailrace can log in and write to this target."),
    }
    if status == earlier {
        return Ok(());
    }
    let patch = json!({"metadata": {"resourceVersion": target.resource_version()}, "status": status});
    let api = Api::<Target>::namespaced(context.client.clone(), &target.namespace().unwrap_or_default());
    api.patch_status(&target.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
    if !status.conditions.same_state(&earlier.conditions)
        && let Some(ready) = status.conditions.get("Ready")
    {
        let warning = problem.is_some_and(|problem| problem.reason != "Checking");
        context.events.publish(target, warning, &ready.reason, &ready.message).await;
    }
    Ok(())
}
