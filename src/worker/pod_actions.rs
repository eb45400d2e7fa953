//! Watches a River's RiverActions, queues them in the engine, and writes their progress to their status.

use std::{collections::BTreeMap, pin::pin, time::Duration};

use futures::StreamExt;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
    core::DeserializeGuard,
    runtime::{
        WatchStreamExt,
        watcher::{Config, Event, watcher},
    },
};
use serde_json::json;
use tokio::sync::oneshot;

use super::engine::ActionQueue;
use crate::api::RiverAction;

const TICK: Duration = Duration::from_millis(500);
const API_TIMEOUT: Duration = Duration::from_secs(10);

/// The actions that have not ended, by name. Ended ones are not kept, since a namespace may hold years of them.
type OpenActions = BTreeMap<String, RiverAction>;

/// Runs forever. `listed` is signalled once the actions that already exist are queued.
pub async fn watch_actions(client: kube::Client, river: String, queue: ActionQueue, listed: oneshot::Sender<()>) {
    let api = Api::<DeserializeGuard<RiverAction>>::default_namespaced(client);
    let mut events = pin!(watcher(api.clone(), Config::default().page_size(50)).default_backoff());
    let mut open = OpenActions::new();
    let mut listing = OpenActions::new();
    let mut listed = Some(listed);
    let update = |actions: &mut OpenActions, action: DeserializeGuard<RiverAction>| {
        let name = action.name_any();
        match action.0.ok().filter(|action| action.river() == Some(&river) && !action.has_ended()) {
            Some(action) => actions.insert(name, action),
            None => actions.remove(&name),
        };
    };
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            Some(event) = events.next() => {
                match event {
                    Ok(Event::Init) => listing.clear(),
                    Ok(Event::InitApply(action)) => update(&mut listing, action),
                    Ok(Event::InitDone) => {
                        open = std::mem::take(&mut listing);
                        declare(&queue, &open);
                        if let Some(listed) = listed.take() {
                            listed.send(()).ok();
                        }
                    }
                    Ok(Event::Apply(action)) => update(&mut open, action),
                    Ok(Event::Delete(action)) => {
                        open.remove(&action.name_any());
                    }
                    Err(error) => tracing::warn!("cannot watch RiverActions: {error}"),
                }
                declare(&queue, &open);
            }
            _ = ticks.tick(), if !open.is_empty() => {
                for action in open.values() {
                    report(&api, &queue, action).await;
                }
            }
        }
    }
}

fn declare(queue: &ActionQueue, open: &OpenActions) {
    let mut actions: Vec<_> = open.values().collect();
    actions.sort_by_key(|action| action.creation_timestamp());
    queue.declare(actions.into_iter().map(RiverAction::resolve).collect());
}

async fn report(api: &Api<DeserializeGuard<RiverAction>>, queue: &ActionQueue, action: &RiverAction) {
    let status = queue.progress(&action.resolve()).map(|progress| action.status_at(&progress));
    if status.is_none() || status == action.status {
        return;
    }
    // The resource version keeps the patch from reaching a newer action with the same name.
    let patch = Patch::Merge(json!({"metadata": {"resourceVersion": action.resource_version()}, "status": status}));
    let name = action.name_any();
    let params = PatchParams::default();
    // A failure is expected at first: the worker is granted access to an action shortly after it is created.
    if let Ok(Err(error)) = tokio::time::timeout(API_TIMEOUT, api.patch_status(&name, &params, &patch)).await {
        tracing::debug!("cannot write the status of RiverAction {name}: {error}");
    }
}
