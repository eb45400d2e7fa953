//! Builds the CustomResourceDefinitions from the Rust types.

use kube::CustomResourceExt;
use serde_json::{Value, json};

use super::{River, RiverAction, Target, logic::LogicRiver};

pub const GROUP: &str = "tailrace.dev";
pub const API_VERSION: &str = "tailrace.dev/v1alpha1";

const SCHEMA: &str = "/spec/versions/0/schema/openAPIV3Schema";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    River,
    Target,
    RiverAction,
    LogicRiver,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::River, Self::Target, Self::RiverAction, Self::LogicRiver];

    pub fn name(self) -> &'static str {
        match self {
            Self::River => "River",
            Self::Target => "Target",
            Self::RiverAction => "RiverAction",
            Self::LogicRiver => "LogicRiver",
        }
    }

    pub fn crd(self) -> Value {
        let mut crd = json!(match self {
            Self::River => River::crd(),
            Self::Target => Target::crd(),
            Self::RiverAction => RiverAction::crd(),
            Self::LogicRiver => LogicRiver::crd(),
        });
        if let Some(schema) = crd.pointer_mut(SCHEMA) {
            // Without this default, kstatus reports an object as healthy before any controller has seen it.
            schema["properties"]["status"]["default"] = json!({"observedGeneration": -1});
            unwrap_descriptions(schema);
            rewrite_optional_enums(schema);
        }
        crd
    }

    pub fn derive_schema(self) -> Value {
        self.crd().pointer_mut(SCHEMA).map(Value::take).unwrap_or_default()
    }

    /// The schema that `make generate` stored. Deriving it at run time would dominate the time of a short command.
    pub fn schema(self) -> Value {
        let stored = match self {
            Self::River => include_str!("schemas/rivers.json"),
            Self::Target => include_str!("schemas/targets.json"),
            Self::RiverAction => include_str!("schemas/riveractions.json"),
            Self::LogicRiver => include_str!("schemas/logicrivers.json"),
        };
        serde_json::from_str(stored).unwrap_or_default()
    }
}

/// Removes the line breaks of our doc comments, which `kubectl explain` would keep in addition to its own wrapping.
/// Descriptions with paragraphs come from Kubernetes' types, and keep their layout.
fn unwrap_descriptions(schema: &mut Value) {
    if let Some(Value::String(text)) = schema.get_mut("description")
        && !text.contains("\n\n")
    {
        *text = text.replace('\n', " ");
    }
    schema.as_object_mut().into_iter().flat_map(|fields| fields.values_mut()).for_each(unwrap_descriptions);
}

/// Lets an optional enum accept an explicit null, which Helm templates produce, without listing null as a value.
///
/// The derived schema has null in `enum`. The API server prints that as `"null"`, `kubectl explain` prints it as
/// `<no value>`, and a null is refused all the same, because no `enum` ever matches one. Dropping `nullable` makes the
/// server prune nulls, but not in a server-side apply. The server does skip `anyOf` for a null, so the values go there.
/// `kubectl explain` does not show `anyOf`, so the description lists them too.
fn rewrite_optional_enums(schema: &mut Value) {
    let Some(fields) = schema.as_object_mut() else { return };
    if fields.get("nullable") == Some(&Value::Bool(true))
        && let Some(Value::Array(values)) = fields.remove("enum")
    {
        let values: Vec<_> = values.iter().filter_map(Value::as_str).collect();
        if let Some(Value::String(description)) = fields.get_mut("description") {
            description.push_str(&format!(" Allowed values: {}.", values.join(", ")));
        }
        fields.insert("anyOf".into(), json!([{"enum": values}]));
    }
    fields.values_mut().for_each(rewrite_optional_enums);
}

/// The values that a field's schema allows. Empty if the field is not an enum.
pub(super) fn enum_values(schema: &Value) -> Vec<&str> {
    let values = schema.get("enum").or(schema.pointer("/anyOf/0/enum")).and_then(Value::as_array);
    values.into_iter().flatten().filter_map(Value::as_str).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn undescribed(schema: &Value, path: &str) -> Vec<String> {
        let fields = schema["properties"].as_object().into_iter().flatten();
        let mut found: Vec<_> = schema.get("items").map(|items| undescribed(items, path)).unwrap_or_default();
        for (name, field) in fields {
            let path = format!("{path}.{name}");
            found.extend(undescribed(field, &path));
            if field["description"].as_str().is_none_or(str::is_empty) {
                found.push(path);
            }
        }
        found
    }

    #[test]
    fn the_stored_schemas_are_those_of_the_types() {
        for kind in Kind::ALL {
            assert!(kind.schema() == kind.derive_schema(), "{kind:?} has changed: run `make generate`");
        }
    }

    #[test]
    fn every_field_has_a_description() {
        for kind in Kind::ALL {
            assert_eq!(undescribed(&kind.schema(), kind.name()), [""; 0]);
        }
    }
}
