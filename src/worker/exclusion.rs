//! Keeps a command from fencing a worker that runs with no cluster.
//!
//! A worker's socket shows that it runs, but only once it has started. So workers also share a lock on a file in the
//! state folder, and a command that needs the File Zone to itself takes that lock alone. A process that holds the lock
//! and does not answer is taken for frozen, and is fenced.

use std::{
    fs::{self, File, TryLockError},
    time::Duration,
};

use tokio::time::Instant;

use super::{Line, LocalRiver, Question, engine::view_zone};
use crate::{
    model::{Error, Plan, Reason, Result},
    source,
};

pub const LOCK: &str = "lock";

const PATIENCE: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// Dropping it lets others in.
pub struct Exclusion {
    _lock: Option<File>,
}

pub enum Access {
    Worker(Line),
    Alone(Exclusion),
}

impl LocalRiver {
    /// For a question: the running worker, or the right to be one for a while.
    pub(super) async fn access(&self, plan: impl FnOnce() -> Option<Plan>) -> Result<Access> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(line) = Line::open(&self.control_socket()).await {
                return Ok(Access::Worker(line));
            }
            if let Some(exclusion) = self.try_lock(File::try_lock)? {
                if let Some(plan) = plan() {
                    self.check_none_elsewhere(&plan).await?;
                }
                return Ok(Access::Alone(exclusion));
            }
            if Instant::now() > deadline {
                return Ok(Access::Alone(Exclusion { _lock: None }));
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    /// For `run --once` and `teardown`.
    pub async fn exclude_workers(&self, plan: &Plan) -> Result<Exclusion> {
        match self.access(|| Some(plan.clone())).await? {
            Access::Alone(exclusion) => Ok(exclusion),
            Access::Worker(line) => match answers(line).await {
                true => Err(self.worker_running("with this state folder")),
                false => Ok(Exclusion { _lock: None }),
            },
        }
    }

    /// For `run`, which takes over from another worker, but lets a command finish.
    pub(super) async fn await_commands(&self) -> Result<Exclusion> {
        let mut deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(exclusion) = self.try_lock(File::try_lock_shared)? {
                return Ok(exclusion);
            }
            if let Some(line) = Line::open(&self.control_socket()).await
                && answers(line).await
            {
                deadline = Instant::now() + PATIENCE;
            } else if Instant::now() > deadline {
                return Ok(Exclusion { _lock: None });
            }
            tokio::time::sleep(5 * LOOK_EVERY).await;
        }
    }

    /// A zone that is not in the state folder may have a worker on any machine, which shows on the source.
    async fn check_none_elsewhere(&self, plan: &Plan) -> Result<()> {
        if plan.zone.managed {
            return Ok(());
        }
        // The command itself says what cannot be reached.
        let Ok(Some(zone)) = view_zone(plan).await else { return Ok(()) };
        match source::for_plan(plan).has_running_worker(plan, &zone).await {
            Ok(true) => Err(self.worker_running("elsewhere, with the same File Zone")),
            _ => Ok(()),
        }
    }

    fn try_lock(&self, lock: fn(&File) -> Result<(), TryLockError>) -> Result<Option<Exclusion>> {
        let folder = self.folder();
        let file = fs::create_dir_all(&folder).and_then(|()| File::create(folder.join(LOCK))).map_err(|error| {
            let cause = format!("cannot make {}: {error}", folder.display());
            Error::new(Reason::ZoneRefused, cause, "Give --state-dir a folder that you can write to.")
        })?;
        // Some network file systems have no locks, and there the socket must do.
        Ok((!matches!(lock(&file), Err(TryLockError::WouldBlock))).then_some(Exclusion { _lock: Some(file) }))
    }

    fn worker_running(&self, place: &str) -> Error {
        Error::new(
            Reason::WorkerRunning,
            format!("A worker of River {} is running {place}, and this command would take over from it", self.name()),
            "Stop that worker first. To have it load at once, run `tailrace run-now` where it runs.",
        )
    }
}

async fn answers(line: Line) -> bool {
    tokio::time::timeout(PATIENCE, line.ask(&Question::Status)).await.is_ok_and(|answer| answer.is_ok())
}
