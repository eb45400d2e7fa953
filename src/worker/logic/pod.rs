//! One run in its Job. Python steps run in other containers of the pod, which share `/tmp` but have no API token.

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

use super::{Resolver, load_now, loaded};
use crate::{
    api::{
        Binding, Problem, RiverAction,
        logic::{LogicRiver, Python, Record, Request},
        pod::{POD_NAME, POD_UID},
    },
    logic::{self, Channel, Host, failed},
    model::{Error, Result},
};

const QUIET_TIME: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(10);
/// A container that ran out of memory comes back after the kubelet's back-off.
const PYTHON_EXPECTED_WITHIN: Duration = Duration::from_secs(330);

struct Pod<'a> {
    client: Client,
    logic: &'a LogicRiver,
}

/// A run that fails is reported, and is no problem of the Job's.
pub async fn run_in_pod(
    resolver: &Resolver<'_>,
    logic: &LogicRiver,
    binding: &Binding,
    request: &Request,
) -> Result<(), Problem> {
    let problem = |error: Error| Problem::from(&error);
    let config = Config::incluster().map_err(Error::internal).map_err(problem)?;
    let pod = Pod { client: Client::try_from(config).map_err(Error::internal).map_err(problem)?, logic };
    let plan = resolver.logic_plan(logic, binding)?;
    let records = watch::Sender::default();
    tokio::select! {
        run = logic::answer(&plan, &pod, request, &records) => tracing::info!("{}", run.map_err(problem)?.message),
        never = pod.keep_reporting(records.subscribe()) => match never {},
    }
    let last = records.borrow().clone();
    pod.report(&last)
        .await
        .map_err(|why| Problem::passing("Unreachable", format!("Could not write the status: {why}.")))
}

impl Pod<'_> {
    async fn keep_reporting(&self, mut records: watch::Receiver<Record>) -> Infallible {
        loop {
            let _ = records.changed().await;
            let record = records.borrow_and_update().clone();
            if let Err(why) = self.report(&record).await {
                tracing::warn!("cannot write the status: {why}");
                records.mark_changed();
            }
            sleep(QUIET_TIME).await;
        }
    }

    /// Leaves the operator's fields alone.
    async fn report(&self, record: &Record) -> Result<(), String> {
        // A LogicRiver of the same name that was made since is not ours.
        let mut steps = vec![json!({"op": "test", "path": "/metadata/uid", "value": self.logic.uid()})];
        for (field, value) in json!(record).as_object().into_iter().flatten() {
            steps.push(json!({"op": "add", "path": format!("/status/{field}"), "value": value}));
        }
        let patch = Patch::<()>::Json(serde_json::from_value(steps.into()).map_err(|error| error.to_string())?);
        let (api, name) = (Api::<LogicRiver>::default_namespaced(self.client.clone()), self.logic.name_any());
        match timeout(PATIENCE, api.patch_status(&name, &PatchParams::default(), &patch)).await {
            Ok(answer) => answer.map(drop).map_err(|error| error.to_string()),
            Err(_) => Err("the API server does not answer".into()),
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
        let mut action = load_now(self.logic, river);
        // So that these do not pile up.
        action.owner_references_mut().push(OwnerReference {
            api_version: "v1".into(),
            kind: "Pod".into(),
            name: env::var(POD_NAME).unwrap_or_default(),
            uid: env::var(POD_UID).unwrap_or_default(),
            ..OwnerReference::default()
        });
        let name = action.name_any();
        action = api.create(&PostParams::default(), &action).await.map_err(|error| {
            failed(format!("Could not create RiverAction {name}: {error}"), "Mend that, or give the step retries.")
        })?;
        while !action.has_ended() {
            sleep(Duration::from_secs(1)).await;
            match api.get_opt(&name).await {
                Ok(Some(newer)) => action = newer,
                Ok(None) => return Err(failed(format!("RiverAction {name} was deleted"), "Run again.")),
                Err(error) => tracing::warn!("cannot read RiverAction {name}: {error}"),
            }
        }
        let status = action.status.unwrap_or_default();
        loaded(river, status.phase.unwrap_or_default(), &status.message.unwrap_or_default())
    }

    async fn start_python(&self, step: &Python, program: &Path) -> Result<Channel> {
        let began = Instant::now();
        let start = async || {
            let mut channel = Channel::connect(step.socket()).await?;
            channel.write_all(format!("{}\n", program.display()).as_bytes()).await.map(|()| channel)
        };
        loop {
            match start().await {
                Ok(channel) => return Ok(channel),
                Err(_) if began.elapsed() < PYTHON_EXPECTED_WITHIN => sleep(Duration::from_millis(200)).await,
                Err(error) => {
                    let cause = format!("Container {} does not answer: {error}", step.container());
                    return Err(failed(cause, format!("See that the image {} has python3.", step.image())));
                }
            }
        }
    }
}
