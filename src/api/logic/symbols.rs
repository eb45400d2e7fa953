//! Tracks which variables and results each step can use, and validates the references to them.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
};

use serde_json::Value;
use sqlparser::{dialect::PostgreSqlDialect, tokenizer::Token};

use super::{
    compile::{Checked, refuse},
    template::{Placeholder, is_name, placeholders, table_name, tokens},
    *,
};
use crate::api::did_you_mean;

/// The variables and results that earlier steps may have set.
#[derive(Clone, Default)]
pub struct Symbols {
    /// Each variable's name, with its length if it still holds a list from `spec.variables`.
    pub variables: BTreeMap<String, Option<usize>>,
    /// Every word in an earlier Python script, because a script may set any variable that it mentions.
    mentioned: BTreeSet<String>,
    /// The steps that write a table or a file.
    results: BTreeSet<String>,
}

impl Symbols {
    pub fn set(&mut self, name: &str, at: &str) -> Checked<()> {
        if name == RUN_VARIABLE || !is_name(name) {
            return refuse(
                at,
                format!("a variable's name must consist of letters, digits, '-' and '_', and cannot be {RUN_VARIABLE}"),
            );
        }
        self.variables.insert(name.to_owned(), None);
        Ok(())
    }

    /// Adds what a branch, a loop or a parallel step may have set. A list's length stays known only if both agree on
    /// it.
    pub fn merge(&mut self, other: Self) {
        for (name, length) in other.variables {
            let own = self.variables.entry(name).or_insert(length);
            *own = own.filter(|&own| Some(own) == length);
        }
        self.mentioned.extend(other.mentioned);
        self.results.extend(other.results);
    }

    pub fn check_references(&self, placeholders: &[Placeholder], at: &str) -> Checked<()> {
        placeholders.iter().try_for_each(|placeholder| self.check_reference(placeholder, at))
    }

    pub fn check_reference(&self, Placeholder { variable, field, filter, .. }: &Placeholder, at: &str) -> Checked<()> {
        if let Some(filter) = filter.as_ref().filter(|filter| *filter != "name") {
            return refuse(at, format!("unknown filter | {filter}. The only filter is | name."));
        }
        if variable == RUN_VARIABLE {
            let is_known = field.as_ref().is_some_and(|field| RUN_FIELDS.contains(&field.as_str()));
            return if is_known {
                Ok(())
            } else {
                refuse(
                    at,
                    format!(
                        "the variable {RUN_VARIABLE} must be used with one of its fields: {}",
                        RUN_FIELDS.join(", ")
                    ),
                )
            };
        }
        if self.variables.contains_key(variable) || self.mentioned.contains(variable) {
            return Ok(());
        }
        let guess = did_you_mean(variable, self.variables.keys().map(String::as_str));
        refuse(at, format!("unknown variable {variable}: neither spec.variables nor an earlier step sets it.{guess}"))
    }

    pub fn comparison(&self, when: &Comparison, at: &str) -> Checked<()> {
        if when.right.is_some() == matches!(when.operator, Operator::IsEmpty | Operator::IsNotEmpty) {
            return refuse(at, "omit `right` for IsEmpty and IsNotEmpty, and set it for every other operator");
        }
        let mut sides = [&when.left].into_iter().chain(&when.right).filter_map(Value::as_str);
        sides.try_for_each(|side| self.check_references(&placeholders(side), at))
    }

    pub fn script(&mut self, python: &PythonSpec, at: &str) -> Checked<()> {
        if let Some(input) = python.inputs.iter().flatten().find(|input| !self.results.contains(*input)) {
            let guess = did_you_mean(input, self.results.iter().map(String::as_str));
            return refuse(
                format!("{at}.inputs"),
                format!("no earlier step named {input} writes a table or a file.{guess}"),
            );
        }
        for word in python.script.split(|c: char| !c.is_alphanumeric() && !matches!(c, '_' | '-')) {
            self.variables.entry(word.to_owned()).and_modify(|length| *length = None);
            self.mentioned.insert(word.to_owned());
        }
        Ok(())
    }

    pub fn destination(&mut self, step: &str, into: &IntoSpec, at: &str) -> Checked<Destination> {
        let IntoSpec { table, loading_mode, key, variable, list, file } = into;
        let sample = |_: &Placeholder| Ok::<_, Infallible>("x".to_owned());
        if table.is_none() && (loading_mode.is_some() || key.is_some()) || variable.is_none() && list.is_some() {
            return refuse(at, "loadingMode and key can be used only with table, and list only with variable");
        }
        let (template, destination) = match (table, variable, file) {
            (None, Some(name), None) => {
                self.set(name, &format!("{at}.variable"))?;
                return Ok(Destination::Variable { name: name.clone(), always_list: list.unwrap_or_default() });
            }
            (Some(name), None, None) => {
                let default_mode = if key.is_some() { LoadingMode::UpsertMerge } else { LoadingMode::Overwrite };
                let mode = loading_mode.unwrap_or(default_mode);
                let key = key.clone().unwrap_or_default();
                if table_name(name, sample) == Ok(None) {
                    return refuse(format!("{at}.table"), "must be schema.table, such as mart.totals");
                }
                if mode == LoadingMode::Scd2 {
                    return refuse(
                        format!("{at}.loadingMode"),
                        "must be Overwrite, AppendOnly or UpsertMerge. Only a River has Scd2.",
                    );
                }
                if mode == LoadingMode::UpsertMerge && key.is_empty() {
                    return refuse(at, "UpsertMerge needs key. Set it to the columns that identify a row.");
                }
                (name, Destination::Table { name: name.clone(), mode, key })
            }
            (None, None, Some(path)) => {
                let is_plain = template::fill(path, sample).is_ok_and(|path| is_safe_path(&path));
                let format = match path.rsplit('.').next().filter(|_| is_plain) {
                    Some("parquet") => FileFormat::Parquet,
                    Some("csv") => FileFormat::Csv,
                    Some("jsonl") => FileFormat::JsonLines,
                    _ => {
                        let rule = "must be a relative path that ends in .parquet, .csv or .jsonl and has no '..'";
                        return refuse(format!("{at}.file"), rule);
                    }
                };
                (path, Destination::File(path.clone(), format))
            }
            _ => return refuse(at, "set exactly one of table, variable and file"),
        };
        self.check_references(&placeholders(template), at)?;
        self.results.insert(step.to_owned());
        Ok(destination)
    }
}

/// Returns the placeholders that are not in SQL comments. The Target's dialect is not known here, but all dialects
/// write comments alike.
pub fn placeholders_outside_comments(sql: &str) -> Vec<Placeholder> {
    let tokens = tokens(sql, &PostgreSqlDialect {}).unwrap_or_default();
    let blanks: Vec<_> = tokens.into_iter().filter(|(token, _)| matches!(token, Token::Whitespace(_))).collect();
    placeholders(sql)
        .into_iter()
        .filter(|placeholder| !blanks.iter().any(|(_, blank)| blank.contains(&placeholder.at.start)))
        .collect()
}
