//! The values of variables, and the scope that holds them.

use std::{collections::BTreeMap, rc::Rc};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{compare::Number, spool::Field, step_failed};
use crate::{
    api::logic::template::{self, Placeholder},
    model::{ColumnKind, Error, Result, TableName},
};

/// The limit on the size of one variable, measured as JSON.
pub const MAX_VARIABLE_BYTES: u64 = 1 << 20;

/// A variable's value. Its serialized form is stored in the File Zone, and is exchanged with Python steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Variable {
    Null,
    Bool(bool),
    /// Kept as text, so that no digit is lost.
    Number(String),
    Text(String),
    /// A date, a timestamp without a zone, or a timestamp in UTC, as PostgreSQL prints it.
    #[serde(rename = "moment")]
    Temporal(ColumnKind, String),
    List(Vec<Variable>),
    Row(Vec<(String, Variable)>),
}

impl From<&Value> for Variable {
    fn from(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(boolean) => Self::Bool(*boolean),
            Value::Number(number) => Self::Number(number.to_string()),
            Value::String(text) => Self::Text(text.clone()),
            Value::Array(items) => Self::List(items.iter().map(Self::from).collect()),
            Value::Object(fields) => Self::Row(fields.iter().map(|(name, it)| (name.clone(), it.into())).collect()),
        }
    }
}

impl Variable {
    pub fn from_cell(field: &Field, cell: Option<String>) -> Self {
        match (cell, field.kind) {
            (None, _) => Self::Null,
            (Some(text), ColumnKind::Bool) => Self::Bool(text == "t"),
            (Some(text), ColumnKind::Date | ColumnKind::Timestamp | ColumnKind::TimestampTz) => {
                Self::Temporal(field.kind, text)
            }
            (Some(text), _) if field.is_number() => Self::Number(text),
            (Some(text), _) => Self::Text(text),
        }
    }

    /// Returns the items of a list. Any other value counts as a list of one item.
    pub fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { std::slice::from_ref(self) }
    }

    pub fn text(&self) -> String {
        match self {
            Self::Number(text) | Self::Text(text) | Self::Temporal(_, text) => text.clone(),
            _ => self.json(),
        }
    }

    pub fn json(&self) -> String {
        let quoted = |text: &str| Value::from(text).to_string();
        match self {
            Self::Null => "null".into(),
            Self::Bool(boolean) => boolean.to_string(),
            Self::Number(text) if Number::parse(text).is_some() => text.clone(),
            Self::Number(text) | Self::Text(text) | Self::Temporal(_, text) => quoted(text),
            Self::List(items) => format!("[{}]", items.iter().map(Self::json).collect::<Vec<_>>().join(",")),
            Self::Row(fields) => {
                let fields: Vec<_> =
                    fields.iter().map(|(name, it)| format!("{}:{}", quoted(name), it.json())).collect();
                format!("{{{}}}", fields.join(","))
            }
        }
    }

    /// Returns a column of a row, or the list of that column's values in a list of rows. An exact match of the name
    /// wins. Otherwise case is ignored, because some warehouses return names in upper case.
    fn field(&self, wanted: &str) -> Option<Self> {
        match self {
            Self::List(rows) => rows.iter().map(|row| row.field(wanted)).collect::<Option<_>>().map(Self::List),
            Self::Row(fields) => {
                let exact = fields.iter().find(|(name, _)| name == wanted);
                let ignoring_case = || fields.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
                exact.or_else(ignoring_case).map(|(_, value)| value.clone())
            }
            _ => None,
        }
    }
}

pub fn too_large(name: &str) -> Error {
    let cause = format!("The value for the variable {name} is larger than {} MiB", MAX_VARIABLE_BYTES >> 20);
    step_failed(cause, "Store the result in a table or a file, or select fewer rows.")
}

/// Where a step stored its rows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ResultLocation {
    Table(TableName),
    File(String),
}

/// The variables and earlier results that a step can see.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scope {
    pub variables: BTreeMap<String, Rc<Variable>>,
    /// Where each earlier step stored its rows, by step name.
    pub results: BTreeMap<String, ResultLocation>,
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
        self.results.retain(|name, location| before.results.get(name) != Some(location));
        self
    }

    pub fn get(&self, Placeholder { variable, field, .. }: &Placeholder) -> Result<Variable> {
        let value = self.variables.get(variable).ok_or_else(|| {
            step_failed(
                format!("No step has set the variable {variable}"),
                "Give it an initial value in spec.variables.",
            )
        })?;
        let Some(field) = field else { return Ok(Variable::clone(value)) };
        value.field(field).ok_or_else(|| {
            let remedy = "Use the name of one of its columns. The result of a query with one column has no fields.";
            step_failed(format!("The variable {variable} has no field {field}"), remedy)
        })
    }

    /// Returns the value as text, for use within a name or a longer string. It must be a single value that is not NULL.
    pub fn text(&self, placeholder: &Placeholder) -> Result<String> {
        match self.get(placeholder)?.items() {
            [only] if *only != Variable::Null => Ok(only.text()),
            _ => Err(step_failed(
                format!(
                    "The variable {} is NULL or a list, so it cannot be part of a name or a string",
                    placeholder.variable
                ),
                "Set it to a single value, or loop over it.",
            )),
        }
    }

    /// Evaluates one side of a comparison. A string that is exactly one placeholder keeps the type of its variable.
    pub fn evaluate(&self, written: &Value) -> Result<Variable> {
        let Value::String(text) = written else { return Ok(written.into()) };
        match template::sole_placeholder(text) {
            Some(placeholder) => self.get(&placeholder),
            None => template::fill(text, |placeholder| self.text(placeholder)).map(Variable::Text),
        }
    }
}
