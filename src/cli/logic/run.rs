//! Runs the LogicRivers in the files that are given to `tailrace run`.

use futures::future::join_all;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::{
    logic::RunPlan,
    model::{ActionPhase, Error, Reason},
    worker::{InvalidManifest, LocalLogicRiver, Workspace},
};

pub struct LogicRiverRunner {
    planned: Vec<(LocalLogicRiver, RunPlan)>,
    workspace: Workspace,
}

#[derive(Clone, Copy, PartialEq)]
enum Start {
    Immediately,
    /// This process runs the Rivers too, so the LogicRivers wait for them to come up.
    AfterRivers,
}

impl LogicRiverRunner {
    /// Plans every LogicRiver first, so that an invalid manifest stops the command before anything runs.
    pub fn new(workspace: Workspace) -> Result<Self, InvalidManifest> {
        let planned = workspace.logic_rivers()?.into_iter().map(|local| local.plan().map(|plan| (local, plan)));
        Ok(Self { planned: planned.collect::<Result<_, _>>()?, workspace })
    }

    /// Runs the LogicRivers and returns the errors. `rivers` runs the Rivers in the same files, if there are any.
    pub async fn run_with_rivers(
        self,
        rivers: Option<impl Future<Output = Vec<Error>>>,
        once: bool,
        stop: &CancellationToken,
    ) -> Vec<Error> {
        match rivers {
            Some(rivers) if once => match rivers.await {
                errors if errors.is_empty() => self.once(stop).await,
                errors => errors,
            },
            Some(rivers) => {
                let start = if self.workspace.only.is_none() { Start::AfterRivers } else { Start::Immediately };
                tokio::select! { errors = rivers => errors, errors = self.run_on_triggers(start) => errors }
            }
            None if once || !self.planned.iter().any(|(local, _)| local.has_triggers()) => self.once(stop).await,
            None => stop.run_until_cancelled(self.run_on_triggers(Start::Immediately)).await.unwrap_or_default(),
        }
    }

    async fn once(self, stop: &CancellationToken) -> Vec<Error> {
        let once = async |(local, plan): &(LocalLogicRiver, RunPlan)| {
            let name = local.name();
            let run_failed = |message: &str| Error::new(Reason::StepFailed, format!("LogicRiver {name}"), message);
            let runs = local.once(plan).instrument(tracing::info_span!("logic", name));
            match stop.run_until_cancelled(runs).await {
                None => vec![run_failed(
                    "The run was interrupted. The next `tailrace run` resumes it after its finished steps.",
                )],
                Some(Err(error)) => vec![Error { cause: format!("LogicRiver {name}: {}", error.cause), ..error }],
                Some(Ok(runs)) => {
                    let mut errors = Vec::new();
                    for run in runs {
                        match run.phase {
                            ActionPhase::Succeeded => tracing::info!("LogicRiver {name}: {}", run.message),
                            _ => errors.push(run_failed(&run.message)),
                        }
                    }
                    errors
                }
            }
        };
        join_all(self.planned.iter().map(once)).await.concat()
    }

    async fn run_on_triggers(self, start: Start) -> Vec<Error> {
        let Self { planned, workspace } = self;
        let run = |(local, plan): (LocalLogicRiver, RunPlan)| {
            let span = tracing::info_span!("logic", name = local.name());
            local.run_on_triggers(plan, &workspace, start == Start::AfterRivers).instrument(span)
        };
        join_all(planned.into_iter().map(run)).await;
        std::future::pending().await
    }
}
