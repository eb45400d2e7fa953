//! Feeds changes to the reconcilers, and decides when a failed one runs again.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, Mutex, PoisonError, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::{FutureExt, StreamExt, channel::mpsc::UnboundedReceiver, future::ready};
use kube::{
    Client, Resource, ResourceExt,
    runtime::{
        controller::{Action, Config, applier},
        reflector::{ObjectRef, Store},
    },
};

use super::{
    action,
    cache::{Cache, Change},
    logic,
    objects::{ChildKind, RIVER, TARGET, label_value},
    river,
    settings::Settings,
    target,
    vitals::Vitals,
};
use crate::{
    api::{Problem, River, RiverAction, Target},
    cluster::Events,
};

const AT_ONCE: u16 = 8;
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

pub struct Context {
    pub client: Client,
    pub cache: Cache,
    pub settings: Arc<Settings>,
    pub events: Events,
    /// For each child, a hash of what was applied, and the edition that this gave.
    pub applied: Mutex<HashMap<(ChildKind, String), (String, String)>>,
    /// Failures in a row, by uid.
    failures: Mutex<HashMap<Option<String>, u32>>,
    vitals: Arc<Vitals>,
}

pub async fn control(client: Client, namespace: Option<String>, settings: Arc<Settings>, vitals: Arc<Vitals>) {
    let (sender, mut changes) = tokio::sync::mpsc::unbounded_channel();
    let cache = Cache::start(&client, namespace.as_deref(), &sender).await;
    vitals.include(&cache);
    let events = Events::new(client.clone(), "operator");
    let context = Arc::new(Context {
        client,
        cache,
        settings,
        events,
        applied: Mutex::default(),
        failures: Mutex::default(),
        vitals,
    });

    let (rivers, river_queue) = futures::channel::mpsc::unbounded();
    let (targets, target_queue) = futures::channel::mpsc::unbounded();
    let (actions, action_queue) = futures::channel::mpsc::unbounded();
    let (logic_rivers, logic_queue) = futures::channel::mpsc::unbounded();
    let route = async {
        while let Some(change) = changes.recv().await {
            let logic = logic::concerned(&context.cache, &change);
            logic.iter().for_each(|logic| drop(logic_rivers.unbounded_send(ObjectRef::from_obj(&**logic))));
            let waiting = waiting_actions(&context.cache, &change);
            waiting.iter().for_each(|action| drop(actions.unbounded_send(ObjectRef::from_obj(&**action))));
            let concerned = concerned(&context.cache, change);
            concerned.0.iter().for_each(|river| drop(rivers.unbounded_send(ObjectRef::from_obj(&**river))));
            concerned.1.iter().for_each(|target| drop(targets.unbounded_send(ObjectRef::from_obj(&**target))));
        }
    };
    tokio::join!(
        route,
        drive(&context, context.cache.rivers.clone(), river_queue, river::reconcile),
        drive(&context, context.cache.targets.clone(), target_queue, target::reconcile),
        drive(&context, context.cache.actions.clone(), action_queue, action::reconcile),
        drive(&context, context.cache.logic_rivers.clone(), logic_queue, logic::reconcile),
    );
}

fn waiting_actions(cache: &Cache, change: &Change) -> Vec<Arc<RiverAction>> {
    match change {
        Change::Relisted => cache.actions.state_filter(|action| !action.has_ended()),
        Change::Action(action) => cache.actions.get(&ObjectRef::from_obj(action)).into_iter().collect(),
        Change::River(river) => cache.actions.state_filter(|action| {
            !action.has_ended() && action.metadata.namespace == river.namespace && action.river() == Some(&river.name)
        }),
        Change::Logic(logic) => {
            cache.actions.state_filter(|it| !it.has_ended() && it.logic_river() == Some(&logic.name))
        }
        _ => Vec::new(),
    }
}

fn concerned(cache: &Cache, change: Change) -> (Vec<Arc<River>>, Vec<Arc<Target>>) {
    match change {
        Change::Relisted => (cache.rivers.state(), cache.targets.state()),
        Change::River(river) => (cache.rivers.get(&river).into_iter().collect(), Vec::new()),
        Change::Target(target) => (
            cache.rivers_in(target.namespace.as_deref(), |river| river.spec.target.name == target.name),
            cache.targets.get(&target).into_iter().collect(),
        ),
        Change::Action(action) => {
            let is_named = |river: &River| river.metadata.name.as_deref() == action.river();
            (cache.rivers_in(action.metadata.namespace.as_deref(), is_named), Vec::new())
        }
        Change::Logic(_) => (Vec::new(), Vec::new()),
        Change::Child(child) => {
            let labels = child.labels.unwrap_or_default();
            let names = |label, name: String| labels.get(label).is_some_and(|value| *value == label_value(&name));
            (
                cache.rivers_in(child.namespace.as_deref(), |river| names(RIVER, river.name_any())),
                cache
                    .targets
                    .state_filter(|it| it.metadata.namespace == child.namespace && names(TARGET, it.name_any())),
            )
        }
    }
}

async fn drive<K, F>(
    context: &Arc<Context>,
    store: Store<K>,
    queue: UnboundedReceiver<ObjectRef<K>>,
    reconcile: fn(Arc<K>, Arc<Context>) -> F,
) where
    K: Resource<DynamicType = ()> + Clone + 'static,
    F: Future<Output = kube::Result<Action>>,
{
    let attempt = |object: Arc<K>, context: Arc<Context>| {
        Box::pin(reconcile(object.clone(), context.clone()).inspect(move |outcome| {
            if outcome.is_ok() {
                context.vitals.reconciled.fetch_add(1, Relaxed);
                context.failures.lock().unwrap_or_else(PoisonError::into_inner).remove(&object.uid());
            }
        }))
    };
    // The pause lets a write of ours come back through the watch before the object is looked at again.
    let config = Config::default().concurrency(AT_ONCE).debounce(Duration::from_millis(100));
    applier(attempt, back_off, context.clone(), store, queue.map(Ok::<_, Infallible>), config)
        .for_each(|_| ready(()))
        .await;
}

fn back_off<K: Resource<DynamicType = ()>>(object: Arc<K>, error: &kube::Error, context: Arc<Context>) -> Action {
    // The cache was behind, and is about to catch up.
    if matches!(error, kube::Error::Api(status) if matches!(status.code, 404 | 409)) {
        return Action::requeue(Duration::from_secs(1));
    }
    context.vitals.failed.fetch_add(1, Relaxed);
    tracing::warn!(kind = %K::kind(&()), namespace = object.namespace(), name = object.name_any(), "{error}");
    let mut failures = context.failures.lock().unwrap_or_else(PoisonError::into_inner);
    let count = failures.entry(object.uid()).or_default();
    *count = count.saturating_add(1);
    let first_wait = Duration::from_secs(if refusal(error).is_some() { 5 } else { 1 });
    Action::requeue((first_wait * (1 << (*count - 1).min(6))).min(LONGEST_BACKOFF))
}

/// An answer of the API server that trying again will not change.
pub fn refusal(error: &kube::Error) -> Option<Problem> {
    let kube::Error::Api(status) = error else { return None };
    let message = format!("Kubernetes refused what Tailrace needs: {}. Mend that, or change the spec.", status.message);
    matches!(status.code, 400 | 403 | 422).then(|| Problem::stalled("ChildRefused", message))
}
