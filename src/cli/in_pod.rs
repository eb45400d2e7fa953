//! The commands that the chart and the operator start.

use kube::{Client, Config};
use tokio_util::sync::CancellationToken;

use super::{Failure, Outcome, print};
use crate::{
    api::{Problem, pod::CONTROL_SOCKET},
    operator,
    worker::{self, ControlClient, Response},
};

pub async fn operator(options: operator::Options, stop: CancellationToken) -> Outcome {
    operator::run(client()?, options, stop).await.map_err(Failure::Failed)
}

pub async fn worker(river: String, stop: CancellationToken) -> Outcome {
    Ok(worker::run_in_pod(client()?, river, stop).await?)
}

pub async fn job(stop: CancellationToken) -> Outcome {
    let outcome = stop.run_until_cancelled(worker::run_job()).await;
    outcome.ok_or(Failure::Failed("stopped by a signal".into()))?.map_err(|problem| Failure::Failed(problem.message))
}

/// Forwards a command's request to this pod's worker, and prints the response.
pub async fn forward_request(request: &str) -> Outcome {
    let response: Response =
        match (serde_json::from_str(request), ControlClient::connect(CONTROL_SOCKET.as_ref()).await) {
            (Err(error), _) => Err(Problem::versions_differ(error)),
            (_, None) => {
                Err(Problem::transient("Starting", "The worker has not started yet. Run `tailrace status` to see why."))
            }
            (Ok(request), Some(client)) => client.send(&request).await,
        };
    print(serde_json::json!(response));
    Ok(())
}

/// Uses only the pod's ServiceAccount, never a kubeconfig that happens to be present.
fn client() -> Result<Client, Failure> {
    let outside = |error: String| {
        Failure::Usage(format!("this command only runs in a pod: {error}. Outside a cluster, use `tailrace run`."))
    };
    let config = Config::incluster().map_err(|error| outside(error.to_string()))?;
    Client::try_from(config).map_err(|error| outside(error.to_string()))
}
