//! What is done to a River once: checking it, and tearing it down.

use std::{path::Path, sync::Arc, time::Duration};

use super::{
    catch_up::{check_going, is_loaded},
    same_database::check_apart,
};
use crate::{
    api::Problem,
    capture,
    load::{Loader, LoaderControl},
    model::{Activity, Connector, DeletionPolicy, Error, Finding, Location, Plan, Reason, Result, Severity, ZonePlan},
    source, storage, target,
    worker::{PlannedTable, preview},
    worker_state::WorkerState,
    zone::{ActivityLog, BatchDraft, Entry, Zone},
};

/// What `tailrace check` prints.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct CheckReport {
    pub findings: Vec<(String, Result<String, Problem>)>,
    pub tables: Vec<PlannedTable>,
}

pub async fn check_river(plan: &Plan, with_tables: bool) -> CheckReport {
    // The check of the zone says why it cannot be read.
    let zone = view_zone(plan).await.ok().flatten();
    let findings = check(plan, zone.as_ref()).await;
    let (tables, refused) = preview(plan, zone.as_ref(), with_tables).await;
    // A status shortens a long message, but the remedy here may be a statement that has to be copied whole.
    let unabridged = |error: &Error| Problem { message: error.to_string(), ..error.into() };
    let finding = |Finding { subject, outcome }| (subject, outcome.map_err(|error| unabridged(&error)));

    CheckReport { findings: findings.into_iter().chain(refused).map(finding).collect(), tables }
}

/// The River's zone as it is now, if it has one. That fences no worker.
pub async fn view_zone(plan: &Plan) -> Result<Option<Zone>> {
    if matches!(&plan.zone.location, Location::Folder(folder) if !folder.join(&plan.id).exists()) {
        return Ok(None);
    }
    let store = storage::open(&plan.zone.location, &plan.id)?;
    if Zone::exists(&store).await? { Zone::view(store).await.map(Some) } else { Ok(None) }
}

/// Tries source, zone and target, and changes nothing.
async fn check(plan: &Plan, zone: Option<&Zone>) -> Vec<Finding> {
    let mut findings = capture::check_source(plan, zone).await;
    findings.push(Finding { subject: "file zone".into(), outcome: check_zone(&plan.zone).await });
    findings.extend(
        plan.zone.ignored_edit.clone().map(|warning| Finding { subject: "file zone".into(), outcome: Err(warning) }),
    );
    let target = async {
        check_apart(plan, zone).await?;
        target::connect(&plan.target.connector).await?.check(plan.target.schema.as_deref()).await
    };
    findings.push(Finding { subject: "target".into(), outcome: target.await });
    findings
}

/// A real login and write check, and the same for a custom zone.
pub async fn check_target(connector: &Connector, zone: Option<&ZonePlan>) -> Result<()> {
    target::connect(connector).await?.check(None).await?;
    match zone {
        Some(zone) => check_zone(zone).await.map(drop),
        None => Ok(()),
    }
}

async fn check_zone(zone: &ZonePlan) -> Result<String> {
    let Location::Folder(folder) = &zone.location else {
        let store = storage::open(&zone.location, ".check")?;
        return store.check_conditional_writes().await.map(|()| "writable, and refuses a second create".into());
    };
    // Probing would make the folder, so ask the nearest one that exists.
    let nearest = folder.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."));
    rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK)
        .map(|()| format!("{} is writable", folder.display()))
        .map_err(|error| {
            Error::new(
                Reason::ZoneRefused,
                format!("{} is not writable: {error}", nearest.display()),
                "Choose another folder, or let this user write there.",
            )
        })
}

/// Loads what is captured, then removes what the policy says. Fences a worker that still runs.
///
/// Returns a sentence on each slot that it had to leave.
pub async fn teardown(plan: &Plan, policy: DeletionPolicy) -> Result<Vec<String>> {
    let store = storage::open(&plan.zone.location, &plan.id)?;
    let zone = match Zone::exists(&store).await {
        Ok(true) => Zone::claim(store.clone()).await.map(|zone| Some(Arc::new(zone))),
        other => other.map(|_| None),
    };
    let loaded = match &zone {
        Ok(Some(zone)) => last_load(plan, zone, policy).await,
        // Deleting the River is the way out of a zone that cannot be read.
        Err(error) if error.reason == Reason::ZoneDamaged => Ok(()),
        other => other.as_ref().map(drop).map_err(Error::clone),
    };
    if matches!(zone, Ok(Some(_))) && loaded.is_ok() {
        let deleted =
            Activity::new(Severity::High, "Deleted", format!("Deleted the River, with the policy {policy:?}."));
        // A full zone must not keep the slot alive.
        ActivityLog::new(store.clone()).append(&[deleted]).await.unwrap_or_else(|error| tracing::warn!("{error}"));
    }
    if policy == DeletionPolicy::Retain {
        return loaded.map(|()| Vec::new());
    }
    // Whatever became of the load, what is captured is safe in the zone, and the slot must not fill the source's disk.
    let zone = zone.ok().flatten();
    let left = source::for_plan(plan).teardown(plan, zone.as_deref()).await?;
    if let Some(zone) = &zone {
        zone.commit(BatchDraft::of([Entry::StreamReset])).await?;
    }
    loaded?;
    if plan.zone.managed {
        store.remove_all().await?;
    }
    Ok(left)
}

async fn last_load(plan: &Plan, zone: &Arc<Zone>, policy: DeletionPolicy) -> Result<()> {
    if zone.state().tables.is_empty() {
        return Ok(());
    }
    check_apart(plan, Some(zone)).await?;
    let worker = WorkerState::default();
    let loader = Loader::new(Arc::new(plan.clone()), zone.clone(), &worker, LoaderControl::default());
    let _whatever_the_schedule = loader.control.force_load(&[]);
    let drained = async {
        loop {
            {
                let (state, view) = (zone.state(), worker.view());
                let captured = state.captured.unwrap_or_default();
                let can_load = |log: &&crate::zone::GenerationState| {
                    let reloading = worker.commands.pending().resyncs.contains_key(&log.table().name);
                    !reloading
                        && log
                            .snapshot
                            .as_ref()
                            .is_some_and(|snapshot| snapshot.done.is_some() && snapshot.position <= captured)
                };
                check_going(&view, false)?;
                if view.load().batch >= Some(state.head)
                    && state.tables.values().filter(can_load).all(|log| is_loaded(log, &view, captured))
                {
                    return Ok(());
                }
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        failed = loader.run() => failed?,
        drained = drained => drained?,
    }
    if policy == DeletionPolicy::Delete { loader.abandon_snapshots().await } else { Ok(()) }
}
