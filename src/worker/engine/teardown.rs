//! Tears down a River that is being deleted.
//!
//! The replication slot is dropped even if the last load fails, because it would fill the source's disk. A managed
//! File Zone is removed only after that load has succeeded, so a teardown that failed can run again and lose nothing.

use std::sync::Arc;

use super::{
    catch_up::{check_no_lasting_error, is_loaded_or_stopped},
    same_database::check_no_feedback_loop,
};
use crate::{
    load::{Loader, LoaderControl},
    model::{Activity, DeletionPolicy, Plan, Reason, Result, Severity},
    source,
    storage::{self, Store},
    worker_state::WorkerState,
    zone::{ActivityLog, BatchDraft, Entry, GenerationState, Zone},
};

/// Loads what is captured, then removes what the policy says. This fences a worker that is still running.
///
/// Returns a warning for each slot that it had to leave on the source.
pub async fn teardown(plan: &Plan, policy: DeletionPolicy) -> Result<Vec<String>> {
    let store = storage::open(&plan.zone.location, &plan.id)?;
    let zone = claim_if_exists(&store).await;
    let loaded = match &zone {
        Ok(Some(zone)) => last_load(plan, zone, policy).await,
        Ok(None) => Ok(()),
        // Deleting the River is how a user recovers from a damaged zone, so the damage must not prevent it.
        Err(error) if error.reason == Reason::ZoneDamaged => Ok(()),
        Err(error) => Err(error.clone()),
    };
    let zone = zone.ok().flatten();
    if zone.is_some() && loaded.is_ok() {
        let deleted =
            Activity::new(Severity::High, "Deleted", format!("Deleted the River, with the policy {policy:?}."));
        // A zone that is too full for this entry must not keep the slot from being dropped.
        ActivityLog::new(store.clone()).append(&[deleted]).await.unwrap_or_else(|error| tracing::warn!("{error}"));
    }
    if policy == DeletionPolicy::Retain {
        return loaded.map(|()| Vec::new());
    }
    let warnings = source::for_plan(plan).teardown(plan, zone.as_deref()).await?;
    if let Some(zone) = &zone {
        zone.commit(BatchDraft::of([Entry::StreamReset])).await?;
    }
    loaded?;
    if plan.zone.managed {
        store.remove_all().await?;
    }
    Ok(warnings)
}

async fn claim_if_exists(store: &Store) -> Result<Option<Arc<Zone>>> {
    if !Zone::exists(store).await? {
        return Ok(None);
    }
    Ok(Some(Arc::new(Zone::claim(store.clone()).await?)))
}

async fn last_load(plan: &Plan, zone: &Arc<Zone>, policy: DeletionPolicy) -> Result<()> {
    if zone.state().tables.is_empty() {
        return Ok(());
    }
    check_no_feedback_loop(plan, Some(zone)).await?;
    let worker = WorkerState::default();
    let loader = Loader::new(Arc::new(plan.clone()), zone.clone(), &worker, LoaderControl::default());
    let _ignore_schedule = loader.control.force_load(&[]);
    tokio::select! {
        failed = loader.run() => failed?,
        drained = wait_until_drained(zone, &worker) => drained?,
    }
    if policy == DeletionPolicy::Delete { loader.drop_staging_tables().await } else { Ok(()) }
}

async fn wait_until_drained(zone: &Zone, worker: &WorkerState) -> Result<()> {
    loop {
        // Subscribing before the check ensures that no change is missed.
        let mut zone_changes = zone.watch();
        let worker_changed = worker.next_change();
        if is_drained(zone, worker)? {
            return Ok(());
        }
        tokio::select! {
            Ok(()) = zone_changes.changed() => {}
            () = worker_changed => {}
        }
    }
}

/// Whether every table is loaded that can be. Capture is not running, so a table that needs more from it is left out.
fn is_drained(zone: &Zone, worker: &WorkerState) -> Result<bool> {
    // These are taken in the lock order that `worker_state` prescribes.
    let state = zone.state();
    let view = worker.view();
    let pending = worker.commands.pending();
    check_no_lasting_error(&view)?;
    let captured = state.captured.unwrap_or_default();
    let can_load = |generation: &&GenerationState| {
        let snapshot = generation.snapshot.as_ref();
        !pending.resyncs.contains_key(&generation.table().name)
            && snapshot.is_some_and(|snapshot| snapshot.done_in_batch.is_some() && snapshot.position <= captured)
    };
    Ok(view.load().batch >= Some(state.head)
        && state.tables.values().filter(can_load).all(|generation| is_loaded_or_stopped(generation, &view, captured)))
}
