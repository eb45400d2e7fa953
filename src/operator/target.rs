//! A Target is Ready once a Job has logged in with this generation of its spec.

use std::{sync::Arc, time::Duration};

use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
    runtime::controller::Action,
};
use serde_json::json;

use super::{
    controller::{Context, refusal},
    jobs::{Progress, job, retry_delay},
    objects::{ChildKind, Part, TARGET},
    pod::Template,
};
use crate::api::{Problem, Target, TargetStatus, Truth, pod::Errand};

const LOOK_AGAIN: Duration = Duration::from_secs(15);

pub fn is_ready(target: &Target) -> bool {
    current_status(target).is_some_and(|status| status.conditions.holds("Ready"))
}

/// What those who wait for it say.
pub fn not_ready(target: &Target) -> Problem {
    let (name, cause) = (target.name_any(), current_status(target).and_then(|status| status.conditions.problem()));
    let message = format!("Waiting for Target {name}. {}", cause.as_ref().map_or("", |cause| &cause.message));
    let stalled = cause.is_some_and(|cause| cause.stalled);
    Problem { stalled, ..Problem::passing("TargetNotReady", message.trim_end()) }
}

pub fn current_status(target: &Target) -> Option<&TargetStatus> {
    target.status.as_ref().filter(|status| Some(status.observed_generation) == target.metadata.generation)
}

pub async fn reconcile(target: Arc<Target>, context: Arc<Context>) -> kube::Result<Action> {
    let part = Part::of(&*target, TARGET, "check");
    if is_ready(&target) || target.metadata.deletion_timestamp.is_some() {
        context.delete(ChildKind::Job, &part.namespace, &part.name()).await?;
        return Ok(Action::await_change());
    }
    if current_status(&target).is_none() {
        let checking = Problem::passing("Checking", "A Job is logging in and trying a write.");
        return report(&context, &target, Some(checking)).await.map(|()| Action::await_change());
    }

    let errand = Errand::CheckTarget(target.spec.clone().into());
    let template = Template::for_target(&target.spec, &context.settings).with_errand(&errand);
    let occasion = json!([target.uid(), target.metadata.generation]).to_string();
    let job = job(&part, &template, target.spec.service_account_name.as_deref(), &occasion, &context.settings);
    // During a new try, the last failure stays on show.
    match context.progress(&job).await? {
        None => {
            if let Err(error) = context.start(&job).await {
                if let Some(problem) = refusal(&error) {
                    report(&context, &target, Some(problem)).await?;
                }
                return Err(error);
            }
        }
        Some(Progress::Running) => {}
        Some(Progress::Succeeded) => report(&context, &target, None).await?,
        Some(Progress::Stuck(problem)) => report(&context, &target, Some(problem)).await?,
        Some(Progress::Failed { problem, ago }) => {
            let ready = target.status.as_ref().and_then(|status| status.conditions.get("Ready"));
            let delay = retry_delay(&problem, ready.map(|ready| &ready.last_transition_time));
            report(&context, &target, Some(problem)).await?;
            return context.retry(&job, ago, delay).await.map(Action::requeue);
        }
    }
    Ok(Action::requeue(LOOK_AGAIN))
}

async fn report(context: &Context, target: &Target, problem: Option<Problem>) -> kube::Result<()> {
    let (earlier, generation) = (target.status.clone().unwrap_or_default(), target.metadata.generation.unwrap_or(0));
    let mut status = TargetStatus {
        observed_generation: generation,
        conditions: earlier.conditions.clone(),
        connector: target.spec.connector().map(|chosen| chosen.name.into()),
        stage: target.spec.connector().map(|chosen| chosen.stage.into()),
    };
    match &problem {
        Some(problem) => status.conditions.set_not_ready(generation, Truth::False, problem),
        None => status.conditions.set_ready(generation, "Checked", "A login and a write check passed."),
    }
    if status == earlier {
        return Ok(());
    }
    let patch = json!({"metadata": {"resourceVersion": target.resource_version()}, "status": status});
    let api = Api::<Target>::namespaced(context.client.clone(), &target.namespace().unwrap_or_default());
    api.patch_status(&target.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
    if let Some(ready) = status.conditions.get("Ready").filter(|_| !status.conditions.same_state(&earlier.conditions)) {
        let warning = problem.is_some_and(|problem| problem.reason != "Checking");
        context.events.publish(target, warning, &ready.reason, &ready.message).await;
    }
    Ok(())
}
