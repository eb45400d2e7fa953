//! Watches that keep only what the operator decides by, so that its memory does not grow with Rivers' tables.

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

use super::objects::{ChildKind, MANAGED_BY};
use crate::api::{AUTHOR, AUTHOR_GENERATION, River, RiverAction, Target, author_of, logic::LogicRiver};

/// A listing is held in memory a page at a time.
const PAGE_SIZE: u32 = 20;
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// Something that a watch saw.
pub enum Change {
    River(ObjectRef<River>),
    Target(ObjectRef<Target>),
    Action(Box<RiverAction>),
    Logic(ObjectRef<LogicRiver>),
    Child(Box<kube::api::ObjectMeta>),
    /// Whatever was deleted while a watch was broken is known only by its absence.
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
    /// Returns once everything has been listed.
    pub async fn start(client: &Client, namespace: Option<&str>, changes: &mpsc::UnboundedSender<Change>) -> Self {
        let all = watcher::Config::default().page_size(PAGE_SIZE);
        let ours = all.clone().labels(&format!("{}={}", MANAGED_BY.0, MANAGED_BY.1));
        let children = ChildKind::ALL.map(|kind| {
            let resource = kind.resource();
            let api = match namespace {
                Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
                None => Api::all_with(client.clone(), &resource),
            };
            (kind, keep(api, ours.clone(), resource, slim_child, child_change, changes.clone()))
        });
        let river_change = |river: &River| Change::River(ObjectRef::from_obj(river));
        let target_change = |target: &Target| Change::Target(ObjectRef::from_obj(target));
        let action_change = |action: &RiverAction| Change::Action(Box::new(action.clone()));
        let logic_change = |logic: &LogicRiver| Change::Logic(ObjectRef::from_obj(logic));
        let cache = Self {
            logic_rivers: keep(api(client, namespace), all.clone(), (), slim_logic, logic_change, changes.clone()),
            rivers: keep(api(client, namespace), all.clone(), (), slim_river, river_change, changes.clone()),
            actions: keep(api(client, namespace), all.clone(), (), slim_action, action_change, changes.clone()),
            targets: keep(api(client, namespace), all, (), readable, target_change, changes.clone()),
            pods: keep(api(client, namespace), ours, (), slim_pod, child_change, changes.clone()),
            children: children.into(),
        };
        // These fail only if a watch has ended, which none does.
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

    /// The newest pod that has these labels.
    pub fn pod(&self, namespace: &str, labels: &[(&str, &str)]) -> Option<Arc<Pod>> {
        let pods = self.pods.state_filter(|pod| {
            let has = |(name, value): &(&str, &str)| pod.labels().get(*name).is_some_and(|label| label == value);
            pod.metadata.namespace.as_deref() == Some(namespace) && labels.iter().all(has)
        });
        pods.into_iter().max_by_key(|pod| (pod.metadata.deletion_timestamp.is_none(), pod.creation_timestamp()))
    }

    /// The names of the River's actions that have not ended, in order.
    pub fn open_actions(&self, river: &River) -> Vec<String> {
        let is_open = |action: &RiverAction| {
            (&action.metadata.namespace, action.river()) == (&river.metadata.namespace, river.metadata.name.as_deref())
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

/// Watches objects as `Wire`, and stores them as `K`.
fn keep<Wire, K>(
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
                tracing::warn!("cannot watch {plural}: {error}");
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

/// One object that cannot be read must not stop the watch of all others.
fn readable<K>(guard: DeserializeGuard<K>) -> Option<K> {
    let unreadable = |invalid: &kube::core::error_boundary::InvalidObject| {
        let (namespace, name) = (&invalid.metadata.namespace, &invalid.metadata.name);
        tracing::warn!(namespace, name, "ignoring an object that this release cannot read: {}", invalid.error);
    };
    guard.0.inspect_err(unreadable).ok()
}

fn slim_river(guard: DeserializeGuard<River>) -> Option<River> {
    let mut river = readable(guard)?;
    // Only a teardown needs all the tables. A worker's pod needs their Secrets.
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
    let mut action = signed(readable(guard)?);
    if let Some(status) = action.status.as_mut().filter(|status| status.finished_at.is_some()) {
        (status.details, status.message, status.conditions) = Default::default();
    }
    Some(action)
}

fn slim_logic(guard: DeserializeGuard<LogicRiver>) -> Option<LogicRiver> {
    let mut logic = signed(readable(guard)?);
    let steps = logic.status.iter_mut().flat_map(|status| &mut status.record.run).flat_map(|run| &mut run.steps);
    steps.for_each(|step| (step.message, step.output) = Default::default());
    Some(logic)
}

/// The managed fields, which may be all that names the author, are not kept.
fn signed<K: Resource>(mut object: K) -> K {
    let (author, generation) = (author_of(&object), object.meta().generation.unwrap_or(1).to_string());
    object.annotations_mut().extend([(AUTHOR.into(), author), (AUTHOR_GENERATION.into(), generation)]);
    object
}

fn slim_pod(mut pod: Pod) -> Option<Pod> {
    (pod.spec, pod.metadata.annotations) = (None, None);
    Some(pod)
}

fn slim_child(mut child: DynamicObject) -> Option<DynamicObject> {
    let is_claim = child.data["spec"].get("accessModes").is_some();
    child.data = json!({"status": child.data.get("status"), "spec": child.data.get("spec").filter(|_| is_claim)});
    Some(child)
}
