//! Restarts a stage when it fails or when its settings change.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch, time::Instant};

use crate::{
    model::{Error, Plan, Reason, Result, backoff},
    worker_state::{Stage, Status},
};

pub type Plans = watch::Receiver<Arc<Plan>>;

const MAX_BACKOFF: Duration = Duration::from_secs(10);

/// Starts `work` again after each failure, and at once when the `settings` that it depends on change.
/// Returns only when another worker has taken over.
pub async fn supervise<Settings: PartialEq, Work: Future<Output = Result<()>>>(
    status: Status,
    stage: Stage,
    mut plans: Plans,
    settings: impl Fn(&Plan) -> Settings,
    work: impl Fn(Arc<Plan>) -> Work,
) -> Error {
    let mut failures = 0;
    loop {
        let plan = plans.borrow_and_update().clone();
        let (current, started) = (settings(&plan), Instant::now());
        let attempt = async {
            let error = work(plan).await.err().unwrap_or_else(|| Error::internal(format!("{stage:?} ended by itself")));
            if error.reason == Reason::Fenced {
                return Some(error);
            }
            failures = if started.elapsed() > MAX_BACKOFF { 1 } else { failures + 1 };
            status.set_error(stage, error);
            tokio::time::sleep(backoff(failures, MAX_BACKOFF)).await;
            None
        };
        let changed = async { plans.wait_for(|plan| settings(plan) != current).await.is_ok() };
        tokio::select! {
            fenced = attempt => if let Some(error) = fenced {
                status.set_error(stage, error.clone());
                return error;
            },
            true = changed => {}
        }
    }
}
