//! Runs a River in its pod: follows the River and its mounted Secrets, and reports to the API server.
//!
//! Once it has a plan, capture and load go on whether or not the API server answers.

use std::{path::Path, pin::pin, sync::Arc, time::Duration};

use futures::StreamExt;
use kube::{
    Api, Client,
    runtime::{WatchStreamExt, watcher::watch_object},
};
use tokio::sync::{oneshot, watch};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    Engine, Secrets, Until, control,
    desk::Desk,
    metrics::WorkerMetrics,
    pod_actions,
    reporter::Reporter,
    resolve::Resolver,
    status::{StatusContext, status_of},
};
use crate::{
    api::{
        Binding, Problem, River, RiverStatus,
        pod::{CONTROL_SOCKET, SECRETS_FOLDER},
    },
    cluster::serve,
    model::{Connection, Error, Plan, Result},
    source::postgres::protect_application,
    worker_state::{CaptureCommands, Status},
};

const TICK: Duration = Duration::from_secs(1);

pub async fn run_in_pod(client: Client, name: String, stop: CancellationToken) -> Result<()> {
    let metrics = Arc::new(WorkerMetrics::new(&name));
    serve(metrics.clone()).await.map_err(Error::internal)?;
    let (engine, (plans, mut first_plan)) = (Engine::new(), watch::channel(None));
    let ((listed, actions), (statuses, latest)) = (oneshot::channel(), watch::channel(RiverStatus::default()));
    tokio::spawn(pod_actions::follow(client.clone(), name.clone(), engine.actions.clone(), listed));
    let (problems, outdated) = watch::channel(None);
    let attendant = Attendant {
        statuses,
        problems,
        rivers: follow(Api::default_namespaced(client.clone()), name),
        reporter: Reporter::new(client, engine.notices()),
        engine: engine.clone(),
        metrics,
        plans: None,
        first_plan: plans,
        resolved: None,
        early_guard: None,
        setting: StatusContext::default(),
    };
    tokio::spawn(stop.clone().run_until_cancelled_owned(attendant.attend()));

    let waited = stop.run_until_cancelled(first_plan.wait_for(Option::is_some)).await;
    let Some(plans) = waited.and_then(|plans| plans.ok()?.clone()) else { return Ok(()) };
    // A change of position that is waiting must come before the first load.
    tokio::time::timeout(Duration::from_secs(5), actions).await.ok();
    let desk = Desk { engine, plans, statuses: latest, outdated: Some(outdated) };
    tokio::select! {
        outcome = desk.engine.run(desk.plans.clone(), Until::Stopped, stop) => outcome,
        never = control::serve(&desk, Path::new(CONTROL_SOCKET)) => match never {},
    }
}

async fn keep_protecting(source: Connection, river: String) {
    loop {
        protect_application(&source, &river, &Status::default(), &CaptureCommands::default())
            .await
            .unwrap_or_else(|error| tracing::debug!("{error}"));
        tokio::time::sleep(5 * TICK).await;
    }
}

/// The River as last seen.
fn follow(api: Api<River>, name: String) -> watch::Receiver<Option<Arc<River>>> {
    let (sender, receiver) = watch::channel(None);
    tokio::spawn(async move {
        let mut versions = pin!(watch_object(api, &name).default_backoff());
        while let Some(version) = versions.next().await {
            match version {
                Ok(river) => drop(sender.send_replace(river.map(Arc::new))),
                Err(error) => tracing::warn!("cannot watch River {name}: {error}"),
            }
        }
    });
    receiver
}

struct Attendant {
    rivers: watch::Receiver<Option<Arc<River>>>,
    reporter: Reporter,
    engine: Engine,
    metrics: Arc<WorkerMetrics>,
    /// With every table.
    statuses: watch::Sender<RiverStatus>,
    problems: watch::Sender<Option<Problem>>,
    plans: Option<watch::Sender<Arc<Plan>>>,
    /// The engine cannot start before there is a plan.
    first_plan: watch::Sender<Option<watch::Receiver<Arc<Plan>>>>,
    /// What the plan was made from: the River's generation, its Target and its Secrets.
    resolved: Option<(i64, Option<Binding>, Secrets)>,
    /// Until there is a plan, this does the engine's work of protecting the source's application.
    early_guard: Option<AbortOnDropHandle<()>>,
    setting: StatusContext,
}

impl Attendant {
    async fn attend(mut self) {
        loop {
            self.metrics.heartbeat();
            let river = self.rivers.borrow().clone();
            // The operator speaks for a River that is being deleted.
            if let Some(river) = river.filter(|river| river.metadata.deletion_timestamp.is_none()) {
                self.resolve(&river);
                let report = self.engine.report();
                let status = status_of(&report, &self.setting, self.reporter.earlier(&river));
                self.metrics.observe(report, status.clone());
                self.statuses.send_replace(RiverStatus {
                    reported_at: river.status.as_ref().and_then(|status| status.reported_at.clone()),
                    ..status.clone()
                });
                self.reporter.report(&river, status).await;
            }
            tokio::time::sleep(TICK).await;
        }
    }

    /// A spec that cannot be resolved is reported, and the last good plan runs on.
    fn resolve(&mut self, river: &River) {
        let generation = river.metadata.generation.unwrap_or_default();
        let inputs = (generation, Binding::of(river), Secrets::mounted(Path::new(SECRETS_FOLDER)));
        if self.resolved.as_ref() == Some(&inputs) {
            return;
        }
        let problem = self.adopt(river, inputs.1.as_ref(), &inputs.2).err();
        if let Some(problem) = &problem {
            tracing::warn!("{problem}");
        }
        self.problems.send_replace(problem.clone());
        let source = Resolver::in_pod(&inputs.2).connection(&river.spec.source.postgres.connection).ok();
        let guard = |source| AbortOnDropHandle::new(tokio::spawn(keep_protecting(source, river.id())));
        self.early_guard = source.filter(|_| self.plans.is_none()).map(guard);
        self.setting = StatusContext::of(river, generation, problem);
        self.resolved = Some(inputs);
    }

    fn adopt(&mut self, river: &River, binding: Option<&Binding>, secrets: &Secrets) -> Result<(), Problem> {
        let not_found = || Problem::target_not_found(&river.spec.target.name);
        let binding = binding.ok_or_else(not_found)?;
        let mut plan = Resolver::in_pod(secrets).plan(river, binding)?;
        // Capture goes on without a Target, or the source would have to keep its WAL.
        let has_target = !binding.missing && binding.name == river.spec.target.name;
        plan.target.paused |= !has_target;
        match &self.plans {
            Some(plans) if **plans.borrow() == plan => {}
            Some(plans) => {
                tracing::info!("following a changed spec or Secret");
                plans.send_replace(Arc::new(plan));
            }
            None => {
                let plans = self.plans.insert(watch::Sender::new(Arc::new(plan)));
                self.first_plan.send_replace(Some(plans.subscribe()));
            }
        }
        if has_target { Ok(()) } else { Err(not_found()) }
    }
}
