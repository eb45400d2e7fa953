//! The operator's watch caches.
//!
//! They keep only the fields that the reconcilers read, so that memory does not grow with the number of tables.

use std::{fmt::Debug, hash::Hash, sync::Arc};

use futures::{StreamExt, future::ready};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, Resource, ResourceExt,
    api::DynamicObject,
    core::{DeserializeGuard, NamespaceResourceScope},
    runtime::{
        WatchStreamExt,
        reflector::{ObjectRef, Store, store::Writer},
        watcher::{self, Event, watcher},
    },
};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::mpsc;

use super::component::{ChildKind, MANAGED_BY};
use crate::api::{AUTHOR, AUTHOR_GENERATION, River, RiverAction, Target, author_of, logic::LogicRiver};

/// A list request is paged, so that only this many complete objects are in memory at a time.
const PAGE_SIZE: u32 = 20;
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// An object that was created, updated or deleted.
pub enum Change {
    River(ObjectRef<River>),
    Target(ObjectRef<Target>),
    Action(Box<RiverAction>),
    Logic(ObjectRef<LogicRiver>),
    Child(Box<kube::api::ObjectMeta>),
    /// A watch has listed its objects again. Deletions while it was down have no event, so anything may have changed.
    Relisted,
}

pub struct Cache {
    pub rivers: Store<River>,
    pub targets: Store<Target>,
    pub actions: Store<RiverAction>,
    pub logic_rivers: Store<LogicRiver>,
    pods: Store<Pod>,
    children: Vec<(ChildKind, Store<DynamicObject>)>,
}

impl Cache {
    /// Starts the watches, and returns once each has listed its objects.
    pub async fn start(client: &Client, namespace: Option<&str>, changes: &mpsc::UnboundedSender<Change>) -> Self {
        let all = watcher::Config::default().page_size(PAGE_SIZE);
        let managed = all.clone().labels(&format!("{}={}", MANAGED_BY.0, MANAGED_BY.1));
        let children = ChildKind::ALL.map(|kind| {
            let resource = kind.resource();
            let api = match namespace {
                Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
                None => Api::all_with(client.clone(), &resource),
            };
            (kind, start_watch(api, managed.clone(), resource, slim_child, child_change, changes.clone()))
        });
        let river_change = |river: &River| Change::River(ObjectRef::from_obj(river));
        let target_change = |target: &Target| Change::Target(ObjectRef::from_obj(target));
        let action_change = |action: &RiverAction| Change::Action(Box::new(action.clone()));
        let logic_change = |logic: &LogicRiver| Change::Logic(ObjectRef::from_obj(logic));
        let cache = Self {
            logic_rivers: start_watch(
                api(client, namespace),
                all.clone(),
                (),
                slim_logic,
                logic_change,
                changes.clone(),
            ),
            rivers: start_watch(api(client, namespace), all.clone(), (), slim_river, river_change, changes.clone()),
            actions: start_watch(api(client, namespace), all.clone(), (), slim_action, action_change, changes.clone()),
            targets: start_watch(api(client, namespace), all, (), skip_invalid, target_change, changes.clone()),
            pods: start_watch(api(client, namespace), managed, (), slim_pod, child_change, changes.clone()),
            children: children.into(),
        };
        // These fail only if a watch has ended, and the watches retry forever.
        let _ = tokio::join!(
            cache.rivers.wait_until_ready(),
            cache.targets.wait_until_ready(),
            cache.actions.wait_until_ready(),
            cache.logic_rivers.wait_until_ready(),
            cache.pods.wait_until_ready()
        );
        for (_, store) in &cache.children {
            let _ = store.wait_until_ready().await;
        }
        cache
    }

    pub fn child(&self, kind: ChildKind, namespace: &str, name: &str) -> Option<Arc<DynamicObject>> {
        let (_, store) = self.children.iter().find(|(stored, _)| *stored == kind)?;
        store.get(&ObjectRef::new_with(name, kind.resource()).within(namespace))
    }

    /// Returns the newest pod with these labels, preferring one that is not being deleted.
    pub fn pod(&self, namespace: &str, labels: &[(&str, &str)]) -> Option<Arc<Pod>> {
        let pods = self.pods.state_filter(|pod| {
            let has = |(name, value): &(&str, &str)| pod.labels().get(*name).is_some_and(|label| label == value);
            pod.metadata.namespace.as_deref() == Some(namespace) && labels.iter().all(has)
        });
        pods.into_iter().max_by_key(|pod| (pod.metadata.deletion_timestamp.is_none(), pod.creation_timestamp()))
    }

    /// Returns the sorted names of the River's unfinished actions.
    pub fn open_actions(&self, river: &River) -> Vec<String> {
        let is_open = |action: &RiverAction| {
            action.metadata.namespace == river.metadata.namespace
                && action.river() == river.metadata.name.as_deref()
                && !action.has_ended()
        };
        let mut names: Vec<_> = self.actions.state_filter(is_open).iter().map(|action| action.name_any()).collect();
        names.sort();
        names
    }

    pub fn rivers_in(&self, namespace: Option<&str>, wanted: impl Fn(&River) -> bool) -> Vec<Arc<River>> {
        self.rivers.state_filter(|river| river.metadata.namespace.as_deref() == namespace && wanted(river))
    }
}

fn api<K>(client: &Client, namespace: Option<&str>) -> Api<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
{
    namespace.map_or_else(|| Api::all(client.clone()), |namespace| Api::namespaced(client.clone(), namespace))
}

/// Starts a watch that deserializes each object as `Wire`, reduces it with `slim` and stores it as `K`.
fn start_watch<Wire, K>(
    api: Api<Wire>,
    config: watcher::Config,
    kind: K::DynamicType,
    slim: fn(Wire) -> Option<K>,
    change: fn(&K) -> Change,
    changes: mpsc::UnboundedSender<Change>,
) -> Store<K>
where
    Wire: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    K: Resource<DynamicType: Eq + Hash + Clone + Send + Sync> + Clone + Send + Sync + 'static,
{
    let plural = K::plural(&kind).into_owned();
    let mut writer = Writer::new(kind);
    let store = writer.as_reader();
    let slim = move |wire| {
        let mut object = slim(wire)?;
        object.meta_mut().managed_fields = None;
        object.annotations_mut().remove(LAST_APPLIED);
        Some(object)
    };
    tokio::spawn(watcher(api, config).default_backoff().for_each(move |event| {
        let event = match event {
            Ok(Event::Apply(wire)) => slim(wire).map(Event::Apply),
            Ok(Event::Delete(wire)) => slim(wire).map(Event::Delete),
            Ok(Event::InitApply(wire)) => slim(wire).map(Event::InitApply),
            Ok(Event::Init) => Some(Event::Init),
            Ok(Event::InitDone) => Some(Event::InitDone),
            Err(error) => {
                tracing::warn!("Could not watch {plural}, and will retry: {error}");
                None
            }
        };
        if let Some(event) = event {
            writer.apply_watcher_event(&event);
            let _ = match &event {
                Event::Apply(object) | Event::Delete(object) => changes.send(change(object)),
                Event::InitDone => changes.send(Change::Relisted),
                Event::Init | Event::InitApply(_) => Ok(()),
            };
        }
        ready(())
    }));
    store
}

fn child_change(child: &impl Resource) -> Change {
    Change::Child(Box::new(child.meta().clone()))
}

/// Skips an object that cannot be deserialized, so that it does not stop the watch for all other objects.
fn skip_invalid<K>(guard: DeserializeGuard<K>) -> Option<K> {
    let warn = |invalid: &kube::core::error_boundary::InvalidObject| {
        let (namespace, name) = (&invalid.metadata.namespace, &invalid.metadata.name);
        tracing::warn!(
            namespace,
            name,
            "Ignoring an object that this version of Tailrace cannot read: {}",
            invalid.error
        );
    };
    guard.0.inspect_err(warn).ok()
}

fn slim_river(guard: DeserializeGuard<River>) -> Option<River> {
    let mut river = skip_invalid(guard)?;
    // Only a teardown needs every table. To build the worker's pod, the tables that name a Secret are enough.
    if river.metadata.deletion_timestamp.is_none() {
        river.spec.tables.retain(|table| table.shaping.secret_names().next().is_some());
        river.spec.tables.shrink_to_fit();
    }
    if let Some(status) = &mut river.status {
        status.tables = Vec::new();
    }
    Some(river)
}

fn slim_action(guard: DeserializeGuard<RiverAction>) -> Option<RiverAction> {
    let mut action = with_author(skip_invalid(guard)?);
    if let Some(status) = action.status.as_mut().filter(|status| status.finished_at.is_some()) {
        status.details = Default::default();
        status.message = None;
        status.conditions = Default::default();
    }
    Some(action)
}

fn slim_logic(guard: DeserializeGuard<LogicRiver>) -> Option<LogicRiver> {
    let mut logic = with_author(skip_invalid(guard)?);
    let steps = logic.status.iter_mut().flat_map(|status| &mut status.record.run).flat_map(|run| &mut run.steps);
    for step in steps {
        step.message = Default::default();
        step.output = Default::default();
    }
    Some(logic)
}

/// Copies the author into annotations. The cache drops `managedFields`, which may be the only record of the author.
fn with_author<K: Resource>(mut object: K) -> K {
    let author = author_of(&object);
    let generation = object.meta().generation.unwrap_or(1).to_string();
    object.annotations_mut().extend([(AUTHOR.into(), author), (AUTHOR_GENERATION.into(), generation)]);
    object
}

fn slim_pod(mut pod: Pod) -> Option<Pod> {
    pod.spec = None;
    pod.metadata.annotations = None;
    Some(pod)
}

fn slim_child(mut child: DynamicObject) -> Option<DynamicObject> {
    let is_claim = child.data["spec"].get("accessModes").is_some();
    child.data = json!({"status": child.data.get("status"), "spec": child.data.get("spec").filter(|_| is_claim)});
    Some(child)
}
