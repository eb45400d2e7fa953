//! Who last changed an object's spec.

use kube::{Resource, ResourceExt};

/// Names the author. The chart's admission policy lets users write only their own name here.
pub const AUTHOR: &str = "tailrace.dev/author";
/// The generation that the author wrote, 1 by default. It is needed because [`AUTHOR`] survives other users' edits.
pub const AUTHOR_GENERATION: &str = "tailrace.dev/author-generation";

pub fn author_of(object: &impl Resource) -> String {
    let annotations = object.annotations();
    let authored_generation = annotations.get(AUTHOR_GENERATION).map_or(Some(1), |number| number.parse().ok());
    let is_current = object.meta().generation.is_none_or(|generation| authored_generation == Some(generation));
    if is_current && let Some(author) = annotations.get(AUTHOR) {
        return author.clone();
    }
    let writers = object.managed_fields().iter().filter(|entry| {
        entry.subresource.as_deref().unwrap_or_default().is_empty()
            && entry.fields_v1.as_ref().is_some_and(|fields| fields.0.get("f:spec").is_some())
    });
    match writers.max_by_key(|entry| entry.time.clone()).and_then(|entry| entry.manager.as_ref()) {
        Some(manager) => format!("{manager} (field manager)"),
        // Only an API server sets a generation.
        None if object.meta().generation.is_none() => "manifest (file)".into(),
        None => "unknown".into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::Target;

    #[test]
    fn a_signature_counts_for_one_generation() {
        let writer = |name, time, field: &str| json!({"manager": name, "time": time, "fieldsV1": {field: {}}});
        let author = |generation: i64| {
            let metadata = json!({
                "generation": generation,
                "annotations": {AUTHOR: "signer", AUTHOR_GENERATION: "4"},
                "managedFields": [
                    writer("kubectl-edit", "2030-01-02T00:00:00Z", "f:spec"),
                    writer("helm", "2030-01-01T00:00:00Z", "f:spec"),
                    writer("tailrace", "2030-01-03T00:00:00Z", "f:metadata"),
                ],
            });
            author_of(&serde_json::from_value::<Target>(json!({"metadata": metadata, "spec": {}})).unwrap())
        };
        assert_eq!([author(4), author(5)], ["signer", "kubectl-edit (field manager)"]);
    }
}
