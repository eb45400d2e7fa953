//! The changes of a River's spec that commands make.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::model::TablePattern;

/// Gives one field a value: the River's own, or that of some tables.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Amendment {
    pub tables: Option<TablePattern>,
    pub field: String,
    pub value: Value,
}

impl Amendment {
    /// A later entry of `tables` refines an earlier one, so the value goes where none overrides it.
    pub fn apply(&self, spec: &mut Value) {
        let Self { tables, field, value } = self;
        let Some(tables) = tables else { return spec[field] = value.clone() };
        let Some(entries) = spec["tables"].as_array_mut() else { return };
        let is_own = |entry: &Value| pattern_of(entry).is_some_and(|pattern| pattern.is_same(tables));
        let last_word = entries.iter().rposition(|entry| is_own(entry) || self.is_set_by(entry));
        match last_word.filter(|&at| is_own(&entries[at])) {
            Some(at) => entries[at][field] = value.clone(),
            None => {
                // Otherwise skipping and including by turns would make the list grow without end.
                entries.retain(|entry| {
                    !(is_own(entry) && entry.as_object().is_some_and(|set| set.len() == 2) && self.is_set_by(entry))
                });
                entries.push(json!({"name": tables, field: value}));
            }
        }
    }

    /// What a spec says about the same field.
    pub fn counterpart(&self, spec: &Value) -> Value {
        if self.tables.is_none() {
            return spec[&self.field].clone();
        }
        let entries = spec["tables"].as_array().into_iter().flatten().filter(|entry| self.is_set_by(entry));
        entries.map(|entry| json!([entry["name"], entry[&self.field]])).collect()
    }

    fn is_set_by(&self, entry: &Value) -> bool {
        let may_share = |(own, other): (&TablePattern, TablePattern)| {
            own.overlaps(&other) || own.exact().is_none() && other.exact().is_none()
        };
        !entry[&self.field].is_null() && self.tables.as_ref().zip(pattern_of(entry)).is_some_and(may_share)
    }
}

fn pattern_of(entry: &Value) -> Option<TablePattern> {
    TablePattern::parse_argument(entry["name"].as_str()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_amendment_has_the_last_word() {
        let mut spec = json!({"tables": [{"name": "public.*"}, {"name": "public.a", "key": ["id"]}]});
        let mut skip = |tables: &str, value: bool| {
            Amendment { tables: tables.parse().ok(), field: "skip".into(), value: value.into() }.apply(&mut spec);
            spec["tables"]
                .as_array()
                .unwrap()
                .iter()
                .map(|entry| format!("{}={} ", entry["name"], entry["skip"]))
                .collect::<String>()
                .replace('"', "")
        };
        assert_eq!(skip("public.a", true), "public.*=null public.a=true ");
        assert_eq!(skip("public.b", true), "public.*=null public.a=true public.b=true ");
        assert_eq!(skip("PUBLIC.A", false), "public.*=null public.a=false public.b=true ");
        assert_eq!(skip("public.*", false), "public.*=null public.a=false public.b=true public.*=false ");
        assert_eq!(skip("public.b", true), "public.*=null public.a=false public.*=false public.b=true ");
    }
}
