//! Applies and deletes child objects. A request is sent only if the cache shows that it is needed.

use std::sync::PoisonError;

use kube::{
    Api, ResourceExt,
    api::{DeleteParams, DynamicObject, Patch, PatchParams, Preconditions},
};

use super::{
    component::{Child, ChildKind, Component},
    context::{Applied, Context},
};
use crate::api::short_hash;

const FIELD_MANAGER: &str = "tailrace";

impl Context {
    pub fn children(&self, kind: ChildKind, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), namespace, &kind.resource())
    }

    /// Applies a child, unless both it and its desired state are unchanged since this process last applied it.
    /// This repairs a child that someone edited or deleted.
    pub async fn apply(&self, child: &Child) -> kube::Result<()> {
        let Child { kind, namespace, name, object } = child;
        let key = (*kind, format!("{namespace}/{name}"));
        let desired_hash = short_hash(&object.to_string());
        let applied = || self.applied.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(cached) = self.cache.child(*kind, namespace, name)
            && applied()
                .get(&key)
                .is_some_and(|last| last.desired_hash == desired_hash && last.version == version(&cached))
        {
            return Ok(());
        }
        let params = PatchParams::apply(FIELD_MANAGER).force();
        let stored = self.children(*kind, namespace).patch(name, &params, &Patch::Apply(object)).await?;
        applied().insert(key, Applied { desired_hash, version: version(&stored) });
        Ok(())
    }

    /// Forgets what was applied to children that Kubernetes' garbage collector is about to delete.
    pub fn forget_children(&self, component: &Component) {
        let gone = format!("{}/{}", component.namespace, component.name());
        self.applied.lock().unwrap_or_else(PoisonError::into_inner).retain(|(_, child), _| *child != gone);
    }

    /// Deletes the child that the cache shows, and never a newer one of the same name.
    pub async fn delete(&self, kind: ChildKind, namespace: &str, name: &str) -> kube::Result<()> {
        self.applied.lock().unwrap_or_else(PoisonError::into_inner).remove(&(kind, format!("{namespace}/{name}")));
        let cached = self.cache.child(kind, namespace, name);
        let Some(cached) = cached.filter(|cached| cached.metadata.deletion_timestamp.is_none()) else { return Ok(()) };
        let params =
            DeleteParams::background().preconditions(Preconditions { uid: cached.uid(), resource_version: None });
        self.children(kind, namespace).delete_opt(name, &params).await.map(drop)
    }
}

/// Returns a value that changes when someone edits or recreates the object. It uses the generation if the object has
/// one, because status updates do not change that.
fn version(object: &DynamicObject) -> String {
    let version = object.metadata.generation.map(|generation| generation.to_string()).or(object.resource_version());
    format!("{}/{}", object.uid().unwrap_or_default(), version.unwrap_or_default())
}
