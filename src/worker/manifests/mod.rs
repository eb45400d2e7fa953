//! Reads Tailrace's resources and Secrets from files, and validates them as a cluster would.

mod files;
#[cfg(test)]
mod tests;
mod yaml;

use std::collections::BTreeMap;

pub use files::{File, Files};
use k8s_openapi::ByteString;
use kube::core::object::HasSpec;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Secrets;
use crate::{
    api::{
        API_VERSION, FromJson, GROUP, Kind, River, RiverAction, Target, Violation, did_you_mean, logic::LogicRiver,
        validate,
    },
    model::Schedule,
};

const MAX_ERRORS_PER_DOCUMENT: usize = 20;

/// What is wrong with the manifests, and where.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidManifest(pub String);

/// Namespace and name.
type Key = (String, String);

/// As with `kubectl apply`, a later document replaces an earlier one of the same kind and name.
#[derive(Debug, Default)]
pub struct Manifests {
    pub rivers: BTreeMap<Key, River>,
    pub targets: BTreeMap<Key, Target>,
    pub logic_rivers: BTreeMap<Key, LogicRiver>,
    /// In the order in which they are written.
    pub actions: Vec<RiverAction>,
    /// By namespace.
    pub secrets: BTreeMap<String, Secrets>,
}

impl Manifests {
    pub fn parse(files: &[File]) -> Result<Self, InvalidManifest> {
        let mut manifests = Self::default();
        let mut errors = Vec::new();
        for File { name, bytes } in files {
            let in_file = |message| InvalidManifest(format!("{name}: {message}"));
            let text = yaml::decode(bytes).map_err(in_file)?;
            for (index, document) in yaml::documents(&text).map_err(in_file)?.iter().enumerate() {
                for Violation { field, message } in manifests.add(document).into_iter().take(MAX_ERRORS_PER_DOCUMENT) {
                    let line = yaml::line_of(&text, index, &field).map(|line| format!(":{line}")).unwrap_or_default();
                    errors.push(format!("{name}{line}: {field}: {}", message.trim_end()));
                }
            }
        }
        if errors.is_empty() { Ok(manifests) } else { Err(InvalidManifest(errors.join("\n"))) }
    }

    fn add(&mut self, document: &Value) -> Vec<Violation> {
        let version = text(&document["apiVersion"]);
        let kind = text(&document["kind"]);
        let namespace = Some(text(&document["metadata"]["namespace"])).filter(|name| !name.is_empty());
        let key = (namespace.unwrap_or("default").to_owned(), text(&document["metadata"]["name"]).to_owned());
        let known = Kind::ALL.into_iter().find(|known| known.name() == kind);
        let ours = version.split('/').next() == Some(GROUP);

        let outcome = match known {
            _ if kind.ends_with("List") && document["items"].is_array() => return self.add_list(&document["items"]),
            _ if kind.is_empty() && (ours || !document.is_object() || document.get("metadata").is_some()) => {
                Err(violation("kind", "is required: each document must be a Kubernetes object"))
            }
            Some(kind) if version == API_VERSION => self.add_resource(kind, document, key),
            Some(_) if ours || version.is_empty() || strsim::levenshtein(version, API_VERSION) < 5 => {
                Err(violation("apiVersion", format!("must be {API_VERSION}")))
            }
            None if ours => {
                let hint = did_you_mean(kind, Kind::ALL.map(Kind::name));
                Err(violation("kind", format!("{kind:?} is not a Tailrace kind.{hint}")))
            }
            None if kind == "Secret" && matches!(version, "v1" | "") => {
                secret_data(document).map(|data| self.secrets.entry(key.0).or_default().insert(key.1, data))
            }
            // Other kinds often share a file with ours.
            _ => Ok(()),
        };
        outcome.err().unwrap_or_default()
    }

    fn add_resource(&mut self, kind: Kind, document: &Value, key: Key) -> Result<(), Vec<Violation>> {
        match kind {
            Kind::River => {
                let river: River = read(kind, document, &key)?;
                check_time_zone(river.spec.time_zone.as_deref())?;
                self.rivers.insert(key, river);
            }
            Kind::Target => {
                let target = read(kind, document, &key)?;
                self.targets.insert(key, target);
            }
            Kind::RiverAction => self.add_action(read(kind, document, &key)?)?,
            Kind::LogicRiver => {
                let logic: LogicRiver = read(kind, document, &key)?;
                check_time_zone(logic.spec.time_zone.as_deref())?;
                logic.spec.compile().map_err(|violation| vec![violation])?;
                self.logic_rivers.insert(key, logic);
            }
        }
        Ok(())
    }

    fn add_action(&mut self, action: RiverAction) -> Result<(), Vec<Violation>> {
        action.resolve().operation.map_err(|why| violation("spec", why))?;
        let key = |action: &RiverAction| (action.metadata.namespace.clone(), action.metadata.name.clone());
        self.actions.retain(|earlier| key(earlier) != key(&action));
        self.actions.push(action);
        Ok(())
    }

    fn add_list(&mut self, items: &Value) -> Vec<Violation> {
        let mut violations = Vec::new();
        for (index, item) in items.as_array().into_iter().flatten().enumerate() {
            let within = |inner: Violation| Violation { field: format!("items[{index}].{}", inner.field), ..inner };
            violations.extend(self.add(item).into_iter().map(within));
        }
        violations
    }
}

fn read<T: DeserializeOwned + HasSpec<Spec: FromJson>>(
    kind: Kind,
    document: &Value,
    (namespace, name): &Key,
) -> Result<T, Vec<Violation>> {
    let violations = validate(kind, document);
    if !violations.is_empty() {
        return Err(violations);
    }
    // The spec is read by itself first, because only that gives the path of a wrong field.
    T::Spec::from_json(document["spec"].clone()).map_err(|error| {
        let is_in_a_field = error.path().iter().next().is_some();
        violation(&if is_in_a_field { format!("spec.{}", error.path()) } else { "spec".into() }, error.inner())
    })?;
    let metadata = json!({"namespace": namespace, "name": name, "annotations": document["metadata"]["annotations"]});
    let object = json!({"metadata": metadata, "spec": document["spec"]});
    serde_path_to_error::deserialize(object).map_err(|error| violation(&error.path().to_string(), error.inner()))
}

fn check_time_zone(name: Option<&str>) -> Result<(), Vec<Violation>> {
    Schedule::parse_time_zone(name).map_err(|message| violation("spec.timeZone", message))?;
    Ok(())
}

/// Reads a Secret's keys. `stringData` overrides `data`. No message here may quote a value.
fn secret_data(document: &Value) -> Result<BTreeMap<String, Vec<u8>>, Vec<Violation>> {
    const FIELDS: [&str; 7] = ["apiVersion", "kind", "metadata", "type", "immutable", "data", "stringData"];
    let mut fields = document.as_object().into_iter().flat_map(|fields| fields.keys());
    if let Some(unknown) = fields.find(|field| !FIELDS.contains(&field.as_str())) {
        return Err(violation(unknown, format!("unknown field.{}", did_you_mean(unknown, FIELDS))));
    }
    let mut data = BTreeMap::new();
    for section in ["data", "stringData"] {
        for (key, value) in document[section].as_object().into_iter().flatten() {
            let refuse = |message| violation(&format!("{section}.{key}"), message);
            let value = value.as_str().ok_or_else(|| refuse("must be a string. Put it in quotes."))?;
            let bytes = if section == "data" {
                let decoded = serde_json::from_value::<ByteString>(value.replace(['\r', '\n'], "").into());
                decoded.map_err(|_| refuse("is not base64. Encode it, or move it to stringData."))?.0
            } else {
                value.into()
            };
            data.insert(key.clone(), bytes);
        }
    }
    Ok(data)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn violation(field: &str, message: impl ToString) -> Vec<Violation> {
    vec![Violation { field: field.to_owned(), message: message.to_string() }]
}
