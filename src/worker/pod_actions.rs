//! Hands a River's actions to its engine, and writes how far each has come.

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
const PATIENCE: Duration = Duration::from_secs(10);

/// By name. Only those that have not ended, since a namespace may hold years of others.
type Open = BTreeMap<String, RiverAction>;

pub async fn follow(client: kube::Client, river: String, agenda: ActionQueue, listed: oneshot::Sender<()>) {
    let api = Api::<DeserializeGuard<RiverAction>>::default_namespaced(client);
    let mut events = pin!(watcher(api.clone(), Config::default().page_size(50)).default_backoff());
    let (mut open, mut listing, mut listed) = (Open::new(), Open::new(), Some(listed));
    let note = |actions: &mut Open, action: DeserializeGuard<RiverAction>| {
        let name = action.name_any();
        match action.0.ok().filter(|action| action.river() == Some(&river) && !action.has_ended()) {
            Some(action) => actions.insert(name, action),
            None => actions.remove(&name),
        }
    };
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            Some(event) = events.next() => {
                match event {
                    Ok(Event::Init) => listing.clear(),
                    Ok(Event::InitApply(action)) => drop(note(&mut listing, action)),
                    Ok(Event::InitDone) => {
                        open = std::mem::take(&mut listing);
                        declare(&agenda, &open);
                        listed.take().map(|listed| listed.send(()));
                    }
                    Ok(Event::Apply(action)) => drop(note(&mut open, action)),
                    Ok(Event::Delete(action)) => drop(open.remove(&action.name_any())),
                    Err(error) => tracing::warn!("cannot watch RiverActions: {error}"),
                }
                declare(&agenda, &open);
            }
            _ = ticks.tick(), if !open.is_empty() => {
                for action in open.values() {
                    report(&api, &agenda, action).await;
                }
            }
        }
    }
}

fn declare(agenda: &ActionQueue, open: &Open) {
    let mut actions: Vec<_> = open.values().collect();
    actions.sort_by_key(|action| action.creation_timestamp());
    agenda.declare(actions.into_iter().map(RiverAction::resolve).collect());
}

async fn report(api: &Api<DeserializeGuard<RiverAction>>, agenda: &ActionQueue, action: &RiverAction) {
    let status = agenda.progress(&action.resolve()).map(|progress| action.status_at(&progress));
    if status.is_none() || status == action.status {
        return;
    }
    // An action of the same name that was made since is another.
    let patch = Patch::Merge(json!({"metadata": {"resourceVersion": action.resource_version()}, "status": status}));
    let (name, params) = (action.name_any(), PatchParams::default());
    // The right to write it comes a moment after the action does.
    if let Ok(Err(error)) = tokio::time::timeout(PATIENCE, api.patch_status(&name, &params, &patch)).await {
        tracing::debug!("cannot write the status of RiverAction {name}: {error}");
    }
}
