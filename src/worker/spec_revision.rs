//! Flattens a River's spec into a list of settings, which the activity log compares to find what changed.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    api::{River, author_of, short_hash, without_nulls},
    model::{SettingValue, SpecRevision},
};

const MAX_VALUE_BYTES: usize = 200;

pub fn of(river: &River) -> SpecRevision {
    let mut spec = without_nulls(&json!(river.spec));
    let tables = spec.as_object_mut().and_then(|spec| spec.remove("tables")).unwrap_or_default();
    let mut settings = BTreeMap::<String, BTreeMap<_, _>>::new();
    flatten("", &spec, settings.entry(String::new()).or_default());
    for entry in tables.as_array().into_iter().flatten() {
        flatten("", entry, settings.entry(entry["name"].as_str().unwrap_or_default().into()).or_default());
    }
    SpecRevision { author: author_of(river), settings }
}

fn flatten(field: &str, value: &Value, into: &mut BTreeMap<String, SettingValue>) {
    if let Some(fields) = value.as_object().filter(|fields| !fields.is_empty()) {
        let path = |name: &str| if field.is_empty() { name.to_owned() } else { format!("{field}.{name}") };
        for (name, value) in fields {
            flatten(&path(name), value, into);
        }
        return;
    }
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    // A URL may contain a password. A hash of it is enough to detect a change.
    let hidden = field.ends_with(".url") || text.len() > MAX_VALUE_BYTES;
    into.insert(
        field.into(),
        SettingValue { value: if hidden { short_hash(&text) } else { text }, hidden, author: None },
    );
}
