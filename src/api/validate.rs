//! Validates manifests that never reach an API server, against the same CRD schema that the server uses.
//!
//! A message quotes a value only if its field has a fixed format, so that no message can contain a password.

use std::collections::HashMap;

use kube::core::cel::Validator;
use regex::Regex;
use serde_json::{Map, Value, json};

use super::{Kind, crd::enum_values, names::OBJECT_NAME};

#[derive(Debug, PartialEq)]
pub struct Violation {
    /// The field's path, such as `spec.tables[0].name`.
    pub field: String,
    pub message: String,
}

/// Nulls count as absent, as they do in a cluster.
pub fn validate(kind: Kind, object: &Value) -> Vec<Violation> {
    let mut schema = kind.schema();
    for ignored in ["apiVersion", "kind", "status"] {
        schema["properties"][ignored] = json!({});
    }
    schema["properties"]["metadata"] = metadata_schema();
    schema["required"] = json!(["metadata", "spec"]);

    let mut checker = SchemaChecker::default();
    checker.check_value(&schema, object, "");
    if checker.violations.is_empty()
        && let Err(errors) = Validator::new().validate(&schema, &without_nulls(object), None)
    {
        for error in errors.into_vec() {
            checker.refuse(&error.field_path, error.message);
        }
    }
    checker.violations
}

/// Validates a part of an object that the API server leaves unchecked. CEL rules are not evaluated.
pub(super) fn violations_of(schema: &Value, value: &Value, field: &str) -> Vec<Violation> {
    let mut checker = SchemaChecker::default();
    checker.check_value(schema, value, field);
    checker.violations
}

impl From<Violation> for super::Problem {
    fn from(Violation { field, message }: Violation) -> Self {
        Self::stalled("InvalidSpec", format!("{field}: {message}"))
    }
}

/// Returns ` Did you mean …?` with the most similar known word, or an empty string if none is close.
pub fn did_you_mean<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let similarity = |word: &str| strsim::jaro_winkler(&typed.to_lowercase(), &word.to_lowercase());
    let best = known.into_iter().max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
    best.filter(|word| similarity(word) > 0.8).map(|word| format!(" Did you mean {word}?")).unwrap_or_default()
}

fn metadata_schema() -> Value {
    let texts = json!({"type": "object", "additionalProperties": {"type": "string"}});
    let rule = "Use lower-case letters, digits and '-'.";
    json!({"type": "object", "required": ["name"], "properties": {
        "name": {"type": "string", "maxLength": 253, "pattern": OBJECT_NAME, "description": rule},
        "namespace": {"type": "string", "maxLength": 63, "pattern": "^([a-z0-9]([-a-z0-9]*[a-z0-9])?)?$", "description": rule},
        "labels": texts, "annotations": texts,
        "creationTimestamp": {}, "deletionGracePeriodSeconds": {}, "deletionTimestamp": {}, "finalizers": {},
        "generateName": {}, "generation": {}, "managedFields": {}, "ownerReferences": {}, "resourceVersion": {},
        "selfLink": {}, "uid": {},
    }})
}

pub fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let present = fields.iter().filter(|(_, field)| !field.is_null());
            Value::Object(present.map(|(name, field)| (name.clone(), without_nulls(field))).collect())
        }
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        other => other.clone(),
    }
}

#[derive(Default)]
struct SchemaChecker {
    violations: Vec<Violation>,
    /// Each pattern is compiled once, because a River may list thousands of tables.
    patterns: HashMap<String, Option<Regex>>,
}

impl SchemaChecker {
    fn refuse(&mut self, field: &str, message: impl Into<String>) {
        self.violations.push(Violation { field: field.trim_start_matches('.').to_owned(), message: message.into() });
    }

    fn matches(&mut self, pattern: &str, text: &str) -> bool {
        let regex = self.patterns.entry(pattern.to_owned()).or_insert_with(|| Regex::new(pattern).ok());
        regex.as_ref().is_some_and(|regex| regex.is_match(text))
    }

    fn check_value(&mut self, schema: &Value, value: &Value, field: &str) {
        let is_text_or_number = schema["x-kubernetes-int-or-string"] == true && !value.is_i64();
        let Some(wanted) = schema["type"].as_str().or(is_text_or_number.then_some("string")) else { return };
        match (wanted, value) {
            ("object", Value::Object(fields)) => self.check_object(schema, fields, field),
            ("array", Value::Array(items)) => {
                if schema["minItems"].as_u64().is_some_and(|min| (items.len() as u64) < min) {
                    self.refuse(field, "must not be empty");
                }
                for (index, item) in items.iter().enumerate() {
                    self.check_value(&schema["items"], item, &format!("{field}[{index}]"));
                }
            }
            ("string", Value::String(text)) => self.check_string(schema, text, field),
            ("integer", Value::Number(number)) if number.is_i64() => {
                if let Some(number) = number.as_f64()
                    && let Some(min) = schema["minimum"].as_f64()
                    && let Some(max) = schema["maximum"].as_f64()
                    && !(min..=max).contains(&number)
                {
                    self.refuse(field, format!("must be from {min} to {max}"));
                }
            }
            ("boolean", Value::Bool(_)) => {}
            ("object", _) => self.refuse(field, format!("must be a mapping.{}", field_list(schema))),
            ("array", _) => self.refuse(field, "must be a list"),
            ("string", _) => {
                self.refuse(field, format!("must be a string, so it may need quotes. {}", description(schema)))
            }
            ("integer", _) => self.refuse(field, "must be a whole number, without quotes"),
            _ => self.refuse(field, "must be true or false, without quotes"),
        }
    }

    fn check_object(&mut self, schema: &Value, fields: &Map<String, Value>, field: &str) {
        let mut suggested = Vec::new();
        for (name, value) in fields {
            let inner = format!("{field}.{name}");
            match schema["properties"].get(name).or(schema.get("additionalProperties")) {
                Some(_) if value.is_null() => {}
                Some(schema) => self.check_value(schema, value, &inner),
                None => {
                    let guess = did_you_mean(name, field_names(schema));
                    let hint = if guess.is_empty() { field_list(schema) } else { guess.clone() };
                    self.refuse(&inner, format!("unknown field.{hint}"));
                    suggested.push(guess);
                }
            }
        }
        for name in texts(&schema["required"]) {
            // A required field that was suggested for a misspelt one is not also reported as missing.
            let misspelt = suggested.contains(&did_you_mean(name, [name]));
            if fields.get(name).is_none_or(Value::is_null) && !misspelt {
                let about = description(&schema["properties"][name]);
                self.refuse(&format!("{field}.{name}"), format!("is required. {about}"));
            }
        }
    }

    fn check_string(&mut self, schema: &Value, text: &str, field: &str) {
        let choices = enum_values(schema);
        let length = text.chars().count() as u64;
        if !choices.is_empty() && !choices.contains(&text) {
            let hint = did_you_mean(text, choices.iter().copied());
            self.refuse(field, format!("{text:?} is not one of {}.{hint}", choices.join(", ")));
        } else if schema["minLength"].as_u64().is_some_and(|min| length < min) {
            self.refuse(field, "must not be empty");
        } else if let Some(max) = schema["maxLength"].as_u64().filter(|max| length > *max) {
            self.refuse(field, format!("must be at most {max} characters long"));
        } else if schema["pattern"].as_str().is_some_and(|pattern| !self.matches(pattern, text)) {
            // A URL in the wrong field may hold a password.
            let shown = if text.contains(['@', '=']) { "the value".to_owned() } else { format!("{text:?}") };
            self.refuse(field, format!("{shown} is not valid. {}", description(schema)));
        }
    }
}

fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn field_names(schema: &Value) -> impl Iterator<Item = &str> {
    schema["properties"].as_object().into_iter().flat_map(Map::keys).map(String::as_str)
}

fn field_list(schema: &Value) -> String {
    let names: Vec<_> = field_names(schema).collect();
    if names.is_empty() { String::new() } else { format!(" The valid fields are {}.", names.join(", ")) }
}

fn description(schema: &Value) -> String {
    schema["description"].as_str().unwrap_or_default().replace('\n', " ")
}
