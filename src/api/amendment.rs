//! The edits that commands such as `skip` and `suspend` make to a River's spec.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::model::TablePattern;

/// Sets one field: on the entries for `tables`, or on the River itself if that is `None`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Amendment {
    pub tables: Option<TablePattern>,
    pub field: String,
    pub value: Value,
}

impl Amendment {
    /// Later entries of `tables` override earlier ones, so the value goes into an entry that nothing overrides.
    pub fn apply(&self, spec: &mut Value) {
        let Self { tables, field, value } = self;
        let Some(tables) = tables else {
            spec[field] = value.clone();
            return;
        };
        let Some(entries) = spec["tables"].as_array_mut() else { return };
        let is_own = |entry: &Value| pattern_of(entry).is_some_and(|pattern| pattern.is_same(tables));
        let last_relevant = entries.iter().rposition(|entry| is_own(entry) || self.is_set_by(entry));
        match last_relevant.filter(|&index| is_own(&entries[index])) {
            Some(index) => entries[index][field] = value.clone(),
            None => {
                // Drop entries that hold only the name and this field. Otherwise alternating `skip` and `include`
                // would grow the list forever.
                let has_two_fields = |entry: &Value| entry.as_object().is_some_and(|fields| fields.len() == 2);
                entries.retain(|entry| !(is_own(entry) && has_two_fields(entry) && self.is_set_by(entry)));
                entries.push(json!({"name": tables, field: value}));
            }
        }
    }

    /// The values that `spec` gives to the field that this amendment sets.
    pub fn value_in(&self, spec: &Value) -> Value {
        if self.tables.is_none() {
            return spec[&self.field].clone();
        }
        let entries = spec["tables"].as_array().into_iter().flatten().filter(|entry| self.is_set_by(entry));
        entries.map(|entry| json!([entry["name"], entry[&self.field]])).collect()
    }

    /// Whether `entry` sets the same field for tables that may include this amendment's.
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
