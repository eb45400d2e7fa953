//! Runs a one-off task (a Target check, a teardown or a LogicRiver run) in a Job, and retries it after a failure.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{ResourceExt, api::PostParams};
use serde_json::{Value, json};

use super::{
    component::{Child, ChildKind, Component},
    context::Context,
    diagnose::{STARTING, diagnose, last_termination},
    pod::PodTemplate,
    settings::Settings,
};
use crate::api::{Problem, elapsed, short_hash};

const FINGERPRINT: &str = "tailrace.dev/fingerprint";
/// If a Job has no pod after this long, Kubernetes is refusing to create one.
const POD_EXPECTED_WITHIN: Duration = Duration::from_secs(30);

pub enum JobState {
    Running,
    /// The Job's pod cannot start.
    Stuck(Problem),
    Failed {
        problem: Problem,
        ago: Duration,
    },
    Succeeded,
}

/// Builds a Job. `run_key` distinguishes it from earlier Jobs with the same task: a change in it replaces the Job.
pub fn job(
    component: &Component,
    template: &PodTemplate,
    account: Option<&str>,
    run_key: &str,
    settings: &Settings,
) -> Child {
    let mut template = template.render(component, &["errand"], settings);
    template["spec"]["restartPolicy"] = json!("Never");
    template["spec"]["serviceAccountName"] = json!(account);
    template["spec"]["automountServiceAccountToken"] = json!(false);
    let object = json!({
        "metadata": {"annotations": {FINGERPRINT: short_hash(&format!("{run_key}{template}"))}},
        // The operator retries and deletes the Job itself. The time to live cleans up if the operator dies first.
        "spec": {"backoffLimit": 0, "ttlSecondsAfterFinished": 3600, "template": template},
    });
    component.child(ChildKind::Job, component.name(), object)
}

/// Returns half of the time that the problem has lasted, within limits. This backs off without storing a retry count.
pub fn retry_delay(problem: &Problem, failing_since: Option<&Time>) -> Duration {
    let max_delay = Duration::from_secs(if problem.stalled { 120 } else { 60 });
    (failing_since.map(elapsed).unwrap_or_default() / 2).clamp(Duration::from_secs(3), max_delay)
}

impl Context {
    /// Returns the state of the Job, or `None` if it does not exist yet.
    ///
    /// A Job of this name with another fingerprint is out of date. It is deleted, and counts as running meanwhile.
    pub async fn job_state(&self, job: &Child) -> kube::Result<Option<JobState>> {
        let Child { namespace, name, object, .. } = job;
        let Some(existing) = self.cache.child(ChildKind::Job, namespace, name) else { return Ok(None) };
        let fingerprint = object["metadata"]["annotations"][FINGERPRINT].as_str();
        if existing.annotations().get(FINGERPRINT).map(String::as_str) != fingerprint {
            self.delete(ChildKind::Job, namespace, name).await?;
            return Ok(Some(JobState::Running));
        }

        let uid = existing.uid().unwrap_or_default();
        let pod = self.cache.pod(namespace, &[("batch.kubernetes.io/controller-uid", &uid)]);
        let status = &existing.data["status"];
        let exit = pod.as_deref().and_then(last_termination);
        let is_pod_overdue =
            existing.creation_timestamp().is_some_and(|created| elapsed(&created) > POD_EXPECTED_WITHIN);
        let state = if exit.is_some_and(|exit| exit.exit_code == 0) || status["succeeded"] == 1 {
            JobState::Succeeded
        } else if let Some(exit) = exit {
            // A task that fails writes its problem as JSON to the termination message.
            let reported = exit.message.as_deref().and_then(|message| serde_json::from_str(message).ok());
            let problem = reported.or_else(|| diagnose(pod.as_deref())).unwrap_or_else(|| pod_lost(name));
            JobState::Failed { problem, ago: exit.finished_at.as_ref().map_or(Duration::MAX, elapsed) }
        } else if let Some(ago) = time_since_failure(status) {
            JobState::Failed { problem: pod_lost(name), ago }
        } else if pod.is_none() && is_pod_overdue {
            let fix = "Check the Job's Events for a quota, a policy or a missing ServiceAccount.";
            JobState::Stuck(Problem::stalled("PodRefused", format!("Job {name} has no pod. {fix}")))
        } else {
            diagnose(pod.as_deref())
                .filter(|problem| problem.reason != STARTING)
                .map_or(JobState::Running, JobState::Stuck)
        };
        Ok(Some(state))
    }

    pub async fn create_job(&self, job: &Child) -> kube::Result<()> {
        let object = serde_json::from_value(job.object.clone()).map_err(kube::Error::SerdeError)?;
        match self.children(ChildKind::Job, &job.namespace).create(&PostParams::default(), &object).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Deletes a failed Job once `delay` has passed, so that it is created again. Returns when to reconcile next.
    pub async fn retry_job(&self, job: &Child, failed_ago: Duration, delay: Duration) -> kube::Result<Duration> {
        if failed_ago < delay {
            return Ok(delay - failed_ago);
        }
        self.delete(ChildKind::Job, &job.namespace, &job.name).await.map(|()| delay)
    }
}

fn time_since_failure(status: &Value) -> Option<Duration> {
    let failed = status["conditions"]
        .as_array()?
        .iter()
        .find(|condition| condition["type"] == "Failed" && condition["status"] == "True")?;
    Some(serde_json::from_value(failed["lastTransitionTime"].clone()).map_or(Duration::MAX, |time| elapsed(&time)))
}

fn pod_lost(job: &str) -> Problem {
    Problem::transient("PodCrashed", format!("Job {job} lost its pod. Tailrace will run the Job again."))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::jiff::Timestamp;

    use super::*;

    #[test]
    fn the_retry_delay_grows_with_the_age_of_the_problem() {
        let delay = |problem: &Problem, age: u64| {
            retry_delay(problem, Some(&Time(Timestamp::now() - Duration::from_secs(age)))).as_secs()
        };
        let transient = Problem::transient("Unreachable", "");
        assert_eq!(delay(&transient, 0), 3);
        assert!((20..30).contains(&delay(&transient, 41)));
        assert_eq!(delay(&transient, 3600), 60);
        assert_eq!(delay(&Problem::stalled("PodRefused", ""), 3600), 120);
    }
}
