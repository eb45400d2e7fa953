//! Executes one run in the pod of its Job. Python steps run in other containers of the pod, which share `/tmp` with
//! this one but have no API token.

use std::{convert::Infallible, env, path::Path, time::Duration};

use async_trait::async_trait;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    Api, Client, Config, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::json;
use tokio::{
    io::AsyncWriteExt,
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::{Resolver, load_outcome, run_now_action};
use crate::{
    api::{
        Binding, Problem, RiverAction,
        logic::{LogicRiver, PythonSpec, RunRecords, RunRequest},
        pod::{POD_NAME, POD_UID},
    },
    logic::{self, Channel, Host, step_failed},
    model::{Error, Result},
};

const REPORT_INTERVAL: Duration = Duration::from_secs(2);
const API_TIMEOUT: Duration = Duration::from_secs(10);
/// A container that ran out of memory restarts only after the kubelet's back-off, which can reach five minutes.
const PYTHON_START_TIMEOUT: Duration = Duration::from_secs(330);

struct Pod<'a> {
    client: Client,
    logic: &'a LogicRiver,
}

/// A failed run is reported in the status and returns `Ok`, because the Job itself must not be retried for it.
pub async fn run_in_pod(
    resolver: &Resolver<'_>,
    logic: &LogicRiver,
    binding: &Binding,
    request: &RunRequest,
) -> Result<(), Problem> {
    let problem = |error: Error| Problem::from(&error);
    let config = Config::incluster().map_err(Error::internal).map_err(problem)?;
    let pod = Pod { client: Client::try_from(config).map_err(Error::internal).map_err(problem)?, logic };
    let plan = resolver.logic_plan(logic, binding)?;
    let records = watch::Sender::default();
    tokio::select! {
        run = logic::run_request(&plan, &pod, request, &records) => tracing::info!("{}", run.map_err(problem)?.message),
        never = pod.keep_reporting(records.subscribe()) => match never {},
    }
    let last = records.borrow().clone();
    pod.report(&last)
        .await
        .map_err(|why| Problem::transient("Unreachable", format!("Could not write the status: {why}.")))
}

impl Pod<'_> {
    async fn keep_reporting(&self, mut records: watch::Receiver<RunRecords>) -> Infallible {
        loop {
            let _ = records.changed().await;
            let record = records.borrow_and_update().clone();
            if let Err(why) = self.report(&record).await {
                tracing::warn!("Could not write the status: {why}");
                records.mark_changed();
            }
            sleep(REPORT_INTERVAL).await;
        }
    }

    /// Patches only the fields of the status that a run owns, and leaves the operator's fields alone.
    async fn report(&self, record: &RunRecords) -> Result<(), String> {
        // The test keeps this run from writing to a newer LogicRiver of the same name.
        let mut operations = vec![json!({"op": "test", "path": "/metadata/uid", "value": self.logic.uid()})];
        for (field, value) in json!(record).as_object().into_iter().flatten() {
            operations.push(json!({"op": "add", "path": format!("/status/{field}"), "value": value}));
        }
        let patch = Patch::<()>::Json(serde_json::from_value(operations.into()).map_err(|error| error.to_string())?);
        let api = Api::<LogicRiver>::default_namespaced(self.client.clone());
        let name = self.logic.name_any();
        match timeout(API_TIMEOUT, api.patch_status(&name, &PatchParams::default(), &patch)).await {
            Ok(answer) => answer.map(drop).map_err(|error| error.to_string()),
            Err(_) => Err("the API server did not respond in time".into()),
        }
    }
}

#[async_trait(?Send)]
impl Host for Pod<'_> {
    fn scratch(&self) -> &Path {
        Path::new("/tmp/steps")
    }

    async fn load_river(&self, river: &str) -> Result<()> {
        let api = Api::<RiverAction>::default_namespaced(self.client.clone());
        let mut action = run_now_action(self.logic, river);
        // The pod owns the action, so that Kubernetes deletes it with the pod.
        action.owner_references_mut().push(OwnerReference {
            api_version: "v1".into(),
            kind: "Pod".into(),
            name: env::var(POD_NAME).unwrap_or_default(),
            uid: env::var(POD_UID).unwrap_or_default(),
            ..OwnerReference::default()
        });
        let name = action.name_any();
        action = api.create(&PostParams::default(), &action).await.map_err(|error| {
            step_failed(
                format!("Could not create RiverAction {name}: {error}"),
                "Fix the error, or set `retries` on the step.",
            )
        })?;
        while !action.has_ended() {
            sleep(Duration::from_secs(1)).await;
            match api.get_opt(&name).await {
                Ok(Some(newer)) => action = newer,
                Ok(None) => {
                    let cause = format!("RiverAction {name} was deleted before it finished");
                    return Err(step_failed(cause, "Run the LogicRiver again."));
                }
                Err(error) => tracing::warn!("Could not read RiverAction {name}: {error}"),
            }
        }
        let status = action.status.unwrap_or_default();
        load_outcome(river, status.phase.unwrap_or_default(), &status.message.unwrap_or_default())
    }

    async fn start_python(&self, step: &PythonSpec, program: &Path) -> Result<Channel> {
        let began = Instant::now();
        let start = async || {
            let mut channel = Channel::connect(step.socket()).await?;
            channel.write_all(format!("{}\n", program.display()).as_bytes()).await.map(|()| channel)
        };
        loop {
            match start().await {
                Ok(channel) => return Ok(channel),
                Err(_) if began.elapsed() < PYTHON_START_TIMEOUT => sleep(Duration::from_millis(200)).await,
                Err(error) => {
                    let cause = format!("Could not connect to container {}: {error}", step.container());
                    return Err(step_failed(cause, format!("Check that the image {} has python3.", step.image())));
                }
            }
        }
    }
}
