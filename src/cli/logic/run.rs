//! The LogicRivers of `tailrace run`.

use futures::future::join_all;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::{
    logic::Plan,
    model::{ActionPhase, Error, Reason},
    worker::{Invalid, LocalLogic, Workspace},
};

pub struct Runs(Vec<(LocalLogic, Plan)>, Workspace);

impl Runs {
    /// A wrong manifest stops the command before anything runs.
    pub fn new(workspace: Workspace) -> Result<Self, Invalid> {
        let planned = workspace.logic_rivers()?.into_iter().map(|local| local.plan().map(|plan| (local, plan)));
        Ok(Self(planned.collect::<Result<_, _>>()?, workspace))
    }

    /// `rivers` runs the Rivers of the same files, if there are any, and gives their errors.
    pub async fn beside(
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
            Some(rivers) => tokio::select! { errors = rivers => errors, errors = self.follow(true) => errors },
            None if once || !self.0.iter().any(|(local, _)| local.has_triggers()) => self.once(stop).await,
            None => stop.run_until_cancelled(self.follow(false)).await.unwrap_or_default(),
        }
    }

    async fn once(self, stop: &CancellationToken) -> Vec<Error> {
        let once = async |(local, plan): &(LocalLogic, Plan)| {
            let name = local.name();
            let failed = |message: &str| Error::new(Reason::StepFailed, format!("LogicRiver {name}"), message);
            let runs = local.once(plan).instrument(tracing::info_span!("logic", name));
            match stop.run_until_cancelled(runs).await {
                None => vec![failed("Its run was cut off. The next `tailrace run` goes on after its finished steps.")],
                Some(Err(error)) => vec![Error { cause: format!("LogicRiver {name}: {}", error.cause), ..error }],
                Some(Ok(runs)) => {
                    let (good, bad): (Vec<_>, Vec<_>) =
                        runs.iter().partition(|run| run.phase == ActionPhase::Succeeded);
                    good.iter().for_each(|run| tracing::info!("LogicRiver {name}: {}", run.message));
                    bad.iter().map(|run| failed(&run.message)).collect()
                }
            }
        };
        join_all(self.0.iter().map(once)).await.concat()
    }

    async fn follow(self, beside_rivers: bool) -> Vec<Error> {
        let Self(all, workspace) = self;
        let follow = |(local, plan): (LocalLogic, Plan)| {
            let span = tracing::info_span!("logic", name = local.name());
            local.follow(plan, &workspace, beside_rivers && workspace.only.is_none()).instrument(span)
        };
        join_all(all.into_iter().map(follow)).await;
        std::future::pending().await
    }
}
