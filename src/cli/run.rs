//! `tailrace run`: runs Rivers and LogicRivers from files, without a cluster.

use futures::future::join_all;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{ManifestOptions, Outcome, logging, logic::LogicRiverRunner, progress};
use crate::worker::{LocalWorker, Until};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    manifests: ManifestOptions,
    /// Capture up to the source's current position, load it, and exit
    #[arg(long)]
    once: bool,
}

/// One River's failure does not stop the others.
pub async fn run(options: Options, stop: CancellationToken) -> Outcome {
    let until = if options.once { Until::CaughtUp } else { Until::Stopped };
    let runs = LogicRiverRunner::new(options.manifests.workspace())?;
    let has_rivers = !options.manifests.workspace().has_only_logic_rivers()?;
    let workers = if has_rivers { LocalWorker::all(options.manifests.workspace())? } else { Vec::new() };
    let several = workers.len() > 1;
    let run_one = async |worker: LocalWorker| {
        let name = worker.name();
        let bars = logging::is_interactive().then(|| tokio::spawn(progress::show(name.clone(), worker.statuses())));
        let outcome = worker.run(until, stop.clone()).instrument(tracing::info_span!("river", name)).await;
        join_all(bars).await;
        outcome.map_err(|mut error| {
            if several {
                error.cause = format!("River {name}: {}", error.cause);
            }
            error
        })
    };
    let rivers = async { join_all(workers.into_iter().map(run_one)).await.into_iter().flat_map(Result::err).collect() };
    let mut errors = runs.run_with_rivers(has_rivers.then_some(rivers), options.once, &stop).await;
    let last = errors.pop();
    for error in &errors {
        logging::print_error(&error.to_string());
    }
    last.map_or(Ok(()), |error| Err(error.into()))
}
