//! Runs an errand in a Job, and runs it again after a failure.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{ResourceExt, api::PostParams};
use serde_json::{Value, json};

use super::{
    controller::Context,
    diagnose::{STARTING, diagnose, ending},
    objects::{Child, ChildKind, Part},
    pod::Template,
    settings::Settings,
};
use crate::api::{Problem, elapsed, short_hash};

const FINGERPRINT: &str = "tailrace.dev/fingerprint";
/// After this long with no pod, something refuses it.
const POD_EXPECTED_WITHIN: Duration = Duration::from_secs(30);

pub enum Progress {
    Running,
    /// Its pod cannot start.
    Stuck(Problem),
    Failed {
        problem: Problem,
        ago: Duration,
    },
    Succeeded,
}

/// `occasion` tells this run from earlier ones with the same errand.
pub fn job(part: &Part, template: &Template, account: Option<&str>, occasion: &str, settings: &Settings) -> Child {
    let mut template = template.render(part, &["errand"], settings);
    template["spec"]["restartPolicy"] = json!("Never");
    template["spec"]["serviceAccountName"] = json!(account);
    template["spec"]["automountServiceAccountToken"] = json!(false);
    let object = json!({
        "metadata": {"annotations": {FINGERPRINT: short_hash(&format!("{occasion}{template}"))}},
        // The operator retries, and deletes the Job. The time to live is for when it dies in between.
        "spec": {"backoffLimit": 0, "ttlSecondsAfterFinished": 3600, "template": template},
    });
    part.child(ChildKind::Job, part.name(), object)
}

/// Half as long as the trouble has lasted, so that tries thin out with no count to keep.
pub fn retry_delay(problem: &Problem, troubled_since: Option<&Time>) -> Duration {
    let longest = Duration::from_secs(if problem.stalled { 120 } else { 60 });
    (troubled_since.map(elapsed).unwrap_or_default() / 2).clamp(Duration::from_secs(3), longest)
}

impl Context {
    /// None if the Job has yet to be made.
    pub async fn progress(&self, job: &Child) -> kube::Result<Option<Progress>> {
        let Child { namespace, name, object, .. } = job;
        let Some(made) = self.cache.child(ChildKind::Job, namespace, name) else { return Ok(None) };
        if made.annotations().get(FINGERPRINT).map(String::as_str)
            != object["metadata"]["annotations"][FINGERPRINT].as_str()
        {
            self.delete(ChildKind::Job, namespace, name).await?;
            return Ok(Some(Progress::Running));
        }

        let pod = self.cache.pod(namespace, &[("batch.kubernetes.io/controller-uid", &made.uid().unwrap_or_default())]);
        let (status, ending) = (&made.data["status"], pod.as_deref().and_then(ending));
        let progress = if ending.is_some_and(|ending| ending.exit_code == 0) || status["succeeded"] == 1 {
            Progress::Succeeded
        } else if let Some(ending) = ending {
            let told = ending.message.as_deref().and_then(|message| serde_json::from_str(message).ok());
            let problem = told.or_else(|| diagnose(pod.as_deref())).unwrap_or_else(|| lost(name));
            Progress::Failed { problem, ago: ending.finished_at.as_ref().map_or(Duration::MAX, elapsed) }
        } else if let Some(ago) = failed_since(status) {
            Progress::Failed { problem: lost(name), ago }
        } else if pod.is_none() && made.creation_timestamp().is_some_and(|made| elapsed(&made) > POD_EXPECTED_WITHIN) {
            let remedy = "Its Events name the quota, the policy or the missing ServiceAccount";
            Progress::Stuck(Problem::stalled("PodRefused", format!("Job {name} has no pod. {remedy}.")))
        } else {
            diagnose(pod.as_deref())
                .filter(|problem| problem.reason != STARTING)
                .map_or(Progress::Running, Progress::Stuck)
        };
        Ok(Some(progress))
    }

    pub async fn start(&self, job: &Child) -> kube::Result<()> {
        let object = serde_json::from_value(job.object.clone()).map_err(kube::Error::SerdeError)?;
        match self.children(ChildKind::Job, &job.namespace).create(&PostParams::default(), &object).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Deletes a failed Job once the time has come, so that it is made again. Returns the time that is left.
    pub async fn retry(&self, job: &Child, failed_ago: Duration, delay: Duration) -> kube::Result<Duration> {
        if failed_ago < delay {
            return Ok(delay - failed_ago);
        }
        self.delete(ChildKind::Job, &job.namespace, &job.name).await.map(|()| delay)
    }
}

fn failed_since(status: &Value) -> Option<Duration> {
    let failed = status["conditions"].as_array()?.iter().find(|it| it["type"] == "Failed" && it["status"] == "True")?;
    Some(serde_json::from_value(failed["lastTransitionTime"].clone()).map_or(Duration::MAX, |time| elapsed(&time)))
}

fn lost(job: &str) -> Problem {
    Problem::passing("PodCrashed", format!("Job {job} lost its pod, and will run again."))
}
