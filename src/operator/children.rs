//! Writes to children, each made only when the caches show that it is needed.

use std::sync::PoisonError;

use kube::{
    Api, ResourceExt,
    api::{DeleteParams, DynamicObject, Patch, PatchParams, Preconditions},
};

use super::{
    controller::Context,
    objects::{Child, ChildKind, Part},
};
use crate::api::short_hash;

const FIELD_MANAGER: &str = "tailrace";

impl Context {
    pub fn children(&self, kind: ChildKind, namespace: &str) -> Api<DynamicObject> {
        Api::namespaced_with(self.client.clone(), namespace, &kind.resource())
    }

    /// Applies a child unless it is as this process last left it. So an edited or deleted one is repaired.
    pub async fn apply(&self, child: &Child) -> kube::Result<()> {
        let Child { kind, namespace, name, object } = child;
        let (key, wanted) = ((*kind, format!("{namespace}/{name}")), short_hash(&object.to_string()));
        let applied = || self.applied.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(cached) = self.cache.child(*kind, namespace, name)
            && applied().get(&key) == Some(&(wanted.clone(), edition(&cached)))
        {
            return Ok(());
        }
        let params = PatchParams::apply(FIELD_MANAGER).force();
        let stored = self.children(*kind, namespace).patch(name, &params, &Patch::Apply(object)).await?;
        applied().insert(key, (wanted, edition(&stored)));
        Ok(())
    }

    /// For children that the garbage collector removes.
    pub fn forget_children(&self, part: &Part) {
        let gone = format!("{}/{}", part.namespace, part.name());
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

/// Changes when someone edits the object. A generation, where there is one, ignores changes of status.
fn edition(object: &DynamicObject) -> String {
    let version = object.metadata.generation.map(|generation| generation.to_string()).or(object.resource_version());
    format!("{}/{}", object.uid().unwrap_or_default(), version.unwrap_or_default())
}
