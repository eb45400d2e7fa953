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
            // Without this, kstatus takes an object that nobody has looked at yet for a healthy one.
            schema["properties"]["status"]["default"] = json!({"observedGeneration": -1});
            unwrap_descriptions(schema);
        }
        crd
    }

    pub fn derive_schema(self) -> Value {
        self.crd().pointer_mut(SCHEMA).map(Value::take).unwrap_or_default()
    }

    /// As `make generate` stored it. Deriving it would be most of what a short command does.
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

/// Ours come from doc comments, whose line breaks `kubectl explain` would keep beside its own. Those with paragraphs
/// are Kubernetes', and are laid out on purpose.
fn unwrap_descriptions(schema: &mut Value) {
    if let Some(Value::String(text)) = schema.get_mut("description")
        && !text.contains("\n\n")
    {
        *text = text.replace('\n', " ");
    }
    schema.as_object_mut().into_iter().flat_map(|fields| fields.values_mut()).for_each(unwrap_descriptions);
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
            found.extend(field["description"].as_str().is_none_or(str::is_empty).then_some(path));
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
