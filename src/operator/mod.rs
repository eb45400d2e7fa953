//! Turns Rivers and Targets into Deployments, Jobs and RBAC.
//!
//! The operator never reads a Secret and never connects to a database: pods in the River's namespace do that.
//! It decides from its caches, so while nothing changes it writes nothing but its Lease.

mod action;
mod cache;
mod children;
mod controller;
mod diagnose;
mod jobs;
mod lease;
mod logic;
mod objects;
mod pod;
mod river;
mod settings;
mod target;
mod teardown;
mod vitals;

use std::sync::Arc;

use futures::future::join_all;
use kube::Client;
pub use objects::worker_selector;
pub use settings::Options;
use tokio_util::sync::CancellationToken;

use self::{lease::Election, settings::Settings, vitals::Vitals};
use crate::cluster::serve;

pub async fn run(client: Client, options: Options, stop: CancellationToken) -> Result<(), String> {
    let vitals = Arc::new(Vitals::default());
    serve(vitals.clone()).await.map_err(|error| format!("cannot listen for probes: {error}"))?;
    let mut election = Election::new(client.clone(), options.pod.clone(), vitals.clone());
    let namespaces = match options.namespaces.as_slice() {
        [] => vec![None],
        named => named.iter().cloned().map(Some).collect(),
    };
    let settings = Arc::new(Settings::read(&client, options).await?);

    if stop.run_until_cancelled(election.win()).await.is_none() {
        return Ok(());
    }
    tracing::info!("leading");
    // No object refers to another namespace, so each watched one gets a controller of its own.
    let control = |namespace| controller::control(client.clone(), namespace, settings.clone(), vitals.clone());
    tokio::select! {
        () = stop.cancelled() => {}
        () = election.hold() => return Err("lost the Lease, so another replica leads now".into()),
        _ = join_all(namespaces.into_iter().map(control)) => return Err("the watches ended".into()),
    }
    election.resign().await;
    Ok(())
}
