//! Why a pod is not running, in words that say what to do.

use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod};
use kube::ResourceExt;
use serde_json::Value;

use crate::api::Problem;

pub const STARTING: &str = "PodStarting";

/// None while the pod's container runs.
pub fn diagnose(pod: Option<&Pod>) -> Option<Problem> {
    let starting = || Problem::passing(STARTING, "Waiting for the pod to start.");
    let Some(pod) = pod.filter(|pod| pod.metadata.deletion_timestamp.is_none()) else { return Some(starting()) };
    let (name, container) = (pod.name_any(), container(pod));
    let state = container.and_then(|container| container.state.clone()).unwrap_or_default();
    if state.running.is_some() {
        return None;
    }

    let waiting = state.waiting.unwrap_or_default();
    let conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let unscheduled = conditions.into_iter().find(|it| it.type_ == "PodScheduled" && it.status == "False");
    Some(match (waiting.reason.as_deref(), ending(pod), unscheduled) {
        (Some("ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName"), ..) => {
            let image = container.map(|container| container.image.as_str()).unwrap_or_default();
            let remedy = "Correct the image's name, or give this namespace the pull secret.";
            Problem::stalled("ImagePullFailed", format!("Pod {name} cannot pull image {image}. {remedy}"))
        }
        (Some("CreateContainerConfigError" | "CreateContainerError"), ..) => {
            let cause = waiting.message.unwrap_or_default();
            Problem::stalled("PodRefused", format!("Pod {name} cannot start: {cause}. Correct spec.worker."))
        }
        (_, Some(ending), _) if ending.reason.as_deref() == Some("OOMKilled") => {
            let remedy = "Raise the limit in spec.worker.resources, or in the chart's worker.resources.";
            Problem::stalled("OutOfMemory", format!("Pod {name} ran out of memory. {remedy}"))
        }
        (_, Some(ending), _) if ending.exit_code != 0 => {
            let last_words = ending.message.as_deref().and_then(|log| log.trim_end().lines().last()).unwrap_or("");
            let cause = format!("Pod {name} exited with status {}. {last_words}", ending.exit_code);
            Problem::passing("PodCrashed", format!("{} Read its log with kubectl logs --previous.", cause.trim_end()))
        }
        (.., Some(unscheduled)) => {
            let cause = unscheduled.message.as_deref().unwrap_or_default();
            let remedy = if cause.to_lowercase().contains("persistentvolumeclaim") {
                "See that the zone's claim can be bound: it needs a default storage class, or spec.worker.storage."
            } else {
                "Add a node that fits, or change spec.worker."
            };
            Problem::passing("Unschedulable", format!("Pod {name} has no node: {cause} {remedy}"))
        }
        _ => starting(),
    })
}

/// How the container last ended.
pub fn ending(pod: &Pod) -> Option<&ContainerStateTerminated> {
    let container = container(pod)?;
    [&container.state, &container.last_state].into_iter().find_map(|state| state.as_ref()?.terminated.as_ref())
}

/// Ours, among any that a service mesh added.
fn container(pod: &Pod) -> Option<&ContainerStatus> {
    let component = pod.labels().get(super::objects::COMPONENT)?;
    pod.status.as_ref()?.container_statuses.iter().flatten().find(|container| container.name == *component)
}

/// A quota, a policy or a missing ServiceAccount keeps a Deployment from making its pod at all.
pub fn refusal(deployment_status: &Value) -> Option<Problem> {
    let mut conditions = deployment_status["conditions"].as_array()?.iter();
    let failure = conditions.find(|it| it["type"] == "ReplicaFailure" && it["status"] == "True")?;
    let cause = failure["message"].as_str().unwrap_or_default();
    Some(Problem::stalled(
        "PodRefused",
        format!("The worker's pod was refused: {cause}. Mend that, or change spec.worker."),
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn problem(mut container: Value) -> Option<Problem> {
        container["name"] = json!("worker");
        let metadata = json!({"name": "p", "labels": {"app.kubernetes.io/component": "worker"}});
        let pod = json!({"metadata": metadata, "status": {"containerStatuses": [container]}});
        diagnose(Some(&serde_json::from_value(pod).unwrap()))
    }

    #[test]
    fn names_why_a_container_ended() {
        let backing_off =
            |ending| json!({"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": {"terminated": ending}});
        let killed = problem(backing_off(json!({"exitCode": 137, "reason": "OOMKilled"}))).unwrap();
        assert_eq!((killed.reason.as_str(), killed.stalled), ("OutOfMemory", true));
        let crashed = problem(backing_off(json!({"exitCode": 1, "message": "first\nerror: fenced.\n"}))).unwrap();
        assert!(crashed.message.starts_with("Pod p exited with status 1. error: fenced. Read"), "{crashed}");
    }

    #[test]
    fn a_container_that_runs_again_is_well() {
        assert_eq!(problem(json!({"state": {"running": {}}, "lastState": {"terminated": {"exitCode": 1}}})), None);
    }
}
