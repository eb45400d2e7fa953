use std::sync::Arc;

use tokio::sync::{broadcast, watch};
use tokio_util::sync::CancellationToken;

use crate::model::{Connector, DeletionPolicy, Error, Finding, Notice, Plan, Report, Result, ZonePlan};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// Retries every fault, and returns only when stopped or fenced.
    Stopped,
    /// Captures up to the source's present position and loads it. Fails if the River or any table does.
    CaughtUp,
}

/// Capture and load for one River. Clones share one state.
#[derive(Clone)]
pub struct Engine {
    notices: broadcast::Sender<Notice>,
}

impl Engine {
    pub fn new() -> Self {
        Self { notices: broadcast::channel(256).0 }
    }

    pub fn report(&self) -> Report {
        Report::default()
    }

    /// Notices are logged too.
    pub fn notices(&self) -> broadcast::Receiver<Notice> {
        self.notices.subscribe()
    }

    /// Follows each new plan without a restart. A command reaches the engine through a socket at `control`.
    pub async fn run(
        &self,
        _plans: watch::Receiver<Arc<Plan>>,
        _until: Until,
        _control: Option<std::path::PathBuf>,
        _stop: CancellationToken,
    ) -> Result<()> {
        Err(Error::internal("the engine is not built yet"))
    }
}

/// Tries source, zone and target, and changes nothing.
pub async fn check(_plan: &Plan) -> Vec<Finding> {
    Vec::new()
}

/// A real login and write check, and the same for a custom zone.
pub async fn check_target(_connector: &Connector, _zone: Option<&ZonePlan>) -> Result<()> {
    Err(Error::internal("the engine is not built yet"))
}

/// Loads what is captured, then removes what the policy says. Fences a worker that still runs.
pub async fn teardown(_plan: &Plan, _policy: DeletionPolicy) -> Result<()> {
    Err(Error::internal("the engine is not built yet"))
}
