//! The values of variables, and the scope that holds them.

use std::{collections::BTreeMap, rc::Rc};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{compare::Number, failed, spool::Field};
use crate::{
    api::logic::template::{self, Slot},
    model::{ColumnKind, Error, Result, TableName},
};

/// For one variable, as JSON.
pub const LARGEST: u64 = 1 << 20;

/// Stored in the File Zone, and passed to and from Python, in this form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Variable {
    Null,
    Bool(bool),
    /// As text, so that no digit is lost.
    Number(String),
    Text(String),
    /// A date, a timestamp, or one in UTC, as PostgreSQL prints it.
    Moment(ColumnKind, String),
    List(Vec<Variable>),
    Row(Vec<(String, Variable)>),
}

impl From<&Value> for Variable {
    fn from(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(truth) => Self::Bool(*truth),
            Value::Number(number) => Self::Number(number.to_string()),
            Value::String(text) => Self::Text(text.clone()),
            Value::Array(items) => Self::List(items.iter().map(Self::from).collect()),
            Value::Object(fields) => Self::Row(fields.iter().map(|(name, it)| (name.clone(), it.into())).collect()),
        }
    }
}

impl Variable {
    pub fn of_cell(field: &Field, cell: Option<String>) -> Self {
        match (cell, field.kind) {
            (None, _) => Self::Null,
            (Some(text), ColumnKind::Bool) => Self::Bool(text == "t"),
            (Some(text), ColumnKind::Date | ColumnKind::Timestamp | ColumnKind::TimestampTz) => {
                Self::Moment(field.kind, text)
            }
            (Some(text), _) if field.is_number() => Self::Number(text),
            (Some(text), _) => Self::Text(text),
        }
    }

    /// Anything but a list is a list of itself.
    pub fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { std::slice::from_ref(self) }
    }

    pub fn text(&self) -> String {
        match self {
            Self::Number(text) | Self::Text(text) | Self::Moment(_, text) => text.clone(),
            _ => self.json(),
        }
    }

    pub fn json(&self) -> String {
        let quoted = |text: &str| Value::from(text).to_string();
        match self {
            Self::Null => "null".into(),
            Self::Bool(truth) => truth.to_string(),
            Self::Number(text) if Number::parse(text).is_some() => text.clone(),
            Self::Number(text) | Self::Text(text) | Self::Moment(_, text) => quoted(text),
            Self::List(items) => format!("[{}]", items.iter().map(Self::json).collect::<Vec<_>>().join(",")),
            Self::Row(fields) => {
                let fields: Vec<_> =
                    fields.iter().map(|(name, it)| format!("{}:{}", quoted(name), it.json())).collect();
                format!("{{{}}}", fields.join(","))
            }
        }
    }

    /// Of a list of rows, the list of that column. Case counts only between equals, since some warehouses shout.
    fn field(&self, wanted: &str) -> Option<Self> {
        match self {
            Self::List(rows) => rows.iter().map(|row| row.field(wanted)).collect::<Option<_>>().map(Self::List),
            Self::Row(fields) => {
                let like = || fields.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
                fields.iter().find(|(name, _)| name == wanted).or_else(like).map(|(_, value)| value.clone())
            }
            _ => None,
        }
    }
}

pub fn too_large(name: &str) -> Error {
    let cause = format!("The value for the variable {name} is larger than {} MiB", LARGEST >> 20);
    failed(cause, "Put it into a table or a file, or select fewer rows.")
}

/// Where a step left its rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Kept {
    Table(TableName),
    File(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scope {
    pub variables: BTreeMap<String, Rc<Variable>>,
    /// By the name of the step.
    pub results: BTreeMap<String, Kept>,
}

impl Scope {
    pub fn set(&mut self, name: &str, value: Variable) {
        self.variables.insert(name.to_owned(), value.into());
    }

    pub fn extend(&mut self, changes: Self) {
        self.variables.extend(changes.variables);
        self.results.extend(changes.results);
    }

    pub fn changes_since(mut self, before: &Self) -> Self {
        self.variables.retain(|name, value| before.variables.get(name) != Some(value));
        self.results.retain(|name, kept| before.results.get(name) != Some(kept));
        self
    }

    pub fn get(&self, Slot { variable, field, .. }: &Slot) -> Result<Variable> {
        let value = self.variables.get(variable).ok_or_else(|| {
            failed(format!("No step has set the variable {variable}"), "Give it a first value in spec.variables.")
        })?;
        let Some(field) = field else { return Ok(Variable::clone(value)) };
        value.field(field).ok_or_else(|| {
            let remedy = "Name one of its columns. A query with one column gives plain values, which have none.";
            failed(format!("The variable {variable} has no field {field}"), remedy)
        })
    }

    /// For a part of a name or of a longer text.
    pub fn text(&self, slot: &Slot) -> Result<String> {
        match self.get(slot)?.items() {
            [only] if *only != Variable::Null => Ok(only.text()),
            _ => Err(failed(
                format!("The variable {} is NULL or a list, so it cannot be part of a name or a text", slot.variable),
                "Give it one value, or loop over it.",
            )),
        }
    }

    /// A side of a comparison.
    pub fn evaluate(&self, written: &Value) -> Result<Variable> {
        let Value::String(text) = written else { return Ok(written.into()) };
        match template::sole_slot(text) {
            Some(slot) => self.get(&slot),
            None => template::fill(text, |slot| self.text(slot)).map(Variable::Text),
        }
    }
}
