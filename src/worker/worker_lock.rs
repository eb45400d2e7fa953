//! Keeps a command from fencing a worker that runs outside a cluster.
//!
//! A worker's socket shows that it is running, but only after it has started. So workers also hold a shared lock on a
//! file in the state folder, and a command that needs the File Zone to itself takes that lock exclusively. A process
//! that holds the lock and does not answer on the socket is assumed to be frozen, and is fenced.

use std::{
    fs::{self, File, TryLockError},
    time::Duration,
};

use tokio::time::Instant;

use super::{ControlClient, LocalRiver, Request, engine::view_zone};
use crate::{
    model::{Error, Plan, Reason, Result},
    source,
};

pub const LOCK_FILE: &str = "lock";

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// Releases the lock when it is dropped. It holds no file if the previous holder was assumed to be frozen.
pub struct WorkerLock {
    _file: Option<File>,
}

pub enum Access {
    /// A worker is running, and requests must go to it.
    Worker(ControlClient),
    /// This process may run a worker of its own.
    Exclusive(WorkerLock),
}

impl LocalRiver {
    /// Connects to the running worker or, if there is none, takes the lock exclusively.
    pub(super) async fn access(&self, plan: impl FnOnce() -> Option<Plan>) -> Result<Access> {
        let deadline = Instant::now() + RESPONSE_TIMEOUT;
        loop {
            if let Some(client) = ControlClient::connect(&self.control_socket()).await {
                return Ok(Access::Worker(client));
            }
            if let Some(lock) = self.try_lock(File::try_lock)? {
                if let Some(plan) = plan() {
                    self.check_no_worker_elsewhere(&plan).await?;
                }
                return Ok(Access::Exclusive(lock));
            }
            if Instant::now() > deadline {
                return Ok(Access::Exclusive(WorkerLock { _file: None }));
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    /// Takes the lock for `run --once` and `teardown`. Fails if a worker is running.
    pub async fn lock_exclusive(&self, plan: &Plan) -> Result<WorkerLock> {
        match self.access(|| Some(plan.clone())).await? {
            Access::Exclusive(lock) => Ok(lock),
            Access::Worker(client) => {
                if is_responsive(client).await {
                    return Err(self.worker_running("with this state folder"));
                }
                Ok(WorkerLock { _file: None })
            }
        }
    }

    /// Takes the lock for `run`, which takes over from another worker but waits for a command to finish.
    pub(super) async fn lock_shared(&self) -> Result<WorkerLock> {
        let mut deadline = Instant::now() + RESPONSE_TIMEOUT;
        loop {
            if let Some(lock) = self.try_lock(File::try_lock_shared)? {
                return Ok(lock);
            }
            if let Some(client) = ControlClient::connect(&self.control_socket()).await
                && is_responsive(client).await
            {
                deadline = Instant::now() + RESPONSE_TIMEOUT;
            } else if Instant::now() > deadline {
                return Ok(WorkerLock { _file: None });
            }
            tokio::time::sleep(5 * RETRY_INTERVAL).await;
        }
    }

    /// A zone outside the state folder may have a worker on any machine, so this asks the source whether one is connected.
    async fn check_no_worker_elsewhere(&self, plan: &Plan) -> Result<()> {
        if plan.zone.managed {
            return Ok(());
        }
        // If the zone cannot be reached, the command itself reports that.
        let Ok(Some(zone)) = view_zone(plan).await else { return Ok(()) };
        match source::for_plan(plan).has_running_worker(plan, &zone).await {
            Ok(true) => Err(self.worker_running("elsewhere, with the same File Zone")),
            _ => Ok(()),
        }
    }

    fn try_lock(&self, lock: fn(&File) -> Result<(), TryLockError>) -> Result<Option<WorkerLock>> {
        let folder = self.folder();
        let file =
            fs::create_dir_all(&folder).and_then(|()| File::create(folder.join(LOCK_FILE))).map_err(|error| {
                let cause = format!("Cannot create the lock file in {}: {error}", folder.display());
                Error::new(Reason::ZoneRefused, cause, "Give --state-dir a folder that you can write to.")
            })?;
        match lock(&file) {
            Err(TryLockError::WouldBlock) => Ok(None),
            // Some network file systems do not support locks. There, only the socket shows that a worker is running.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(Some(WorkerLock { _file: Some(file) })),
        }
    }

    fn worker_running(&self, place: &str) -> Error {
        Error::new(
            Reason::WorkerRunning,
            format!("A worker of River {} is running {place}, and this command would take over from it", self.name()),
            "Stop that worker first. To have it load at once, run `tailrace run-now` where it runs.",
        )
    }
}

async fn is_responsive(client: ControlClient) -> bool {
    tokio::time::timeout(RESPONSE_TIMEOUT, client.send(&Request::Status)).await.is_ok_and(|answer| answer.is_ok())
}
