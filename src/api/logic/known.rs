//! Which variables and results a step can count on.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
};

use serde_json::Value;
use sqlparser::{dialect::PostgreSqlDialect, tokenizer::Token};

use super::{
    compile::{Checked, refuse},
    template::{Slot, is_name, slots, table_name, tokens},
    *,
};
use crate::api::did_you_mean;

/// What earlier steps may have left for one step.
#[derive(Clone, Default)]
pub struct Known {
    /// With its length, while it is still the list that the spec gave.
    pub variables: BTreeMap<String, Option<usize>>,
    /// A script may set any variable that it mentions.
    mentioned: BTreeSet<String>,
    /// The steps that write a table or a file.
    results: BTreeSet<String>,
}

impl Known {
    pub fn set(&mut self, name: &str, at: &str) -> Checked<()> {
        if name == RUN || !is_name(name) {
            return refuse(at, format!("a variable's name is letters, digits, '-' and '_', and is not {RUN}"));
        }
        self.variables.insert(name.to_owned(), None);
        Ok(())
    }

    pub fn join(&mut self, other: Self) {
        for (name, length) in other.variables {
            let own = self.variables.entry(name).or_insert(length);
            *own = own.filter(|&own| Some(own) == length);
        }
        self.mentioned.extend(other.mentioned);
        self.results.extend(other.results);
    }

    pub fn expect_all(&self, slots: &[Slot], at: &str) -> Checked<()> {
        slots.iter().try_for_each(|slot| self.expect(slot, at))
    }

    pub fn expect(&self, Slot { variable, field, filter, .. }: &Slot, at: &str) -> Checked<()> {
        if let Some(filter) = filter.as_ref().filter(|filter| *filter != "name") {
            return refuse(at, format!("| {filter} is not known. The only word after | is name."));
        }
        if variable == RUN {
            let is_known = field.as_ref().is_some_and(|field| RUN_FIELDS.contains(&field.as_str()));
            return if is_known {
                Ok(())
            } else {
                refuse(at, format!("the fields of {RUN} are {}", RUN_FIELDS.join(", ")))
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
            return refuse(at, "IsEmpty and IsNotEmpty take no right, and every other operator needs one");
        }
        let mut sides = [&when.left].into_iter().chain(&when.right).filter_map(Value::as_str);
        sides.try_for_each(|side| self.expect_all(&slots(side), at))
    }

    pub fn script(&mut self, python: &Python, at: &str) -> Checked<()> {
        if let Some(input) = python.inputs.iter().flatten().find(|input| !self.results.contains(*input)) {
            let guess = did_you_mean(input, self.results.iter().map(String::as_str));
            return refuse(format!("{at}.inputs"), format!("no earlier step {input} writes a table or a file.{guess}"));
        }
        for word in python.script.split(|c: char| !c.is_alphanumeric() && !matches!(c, '_' | '-')) {
            self.variables.entry(word.to_owned()).and_modify(|length| *length = None);
            self.mentioned.insert(word.to_owned());
        }
        Ok(())
    }

    pub fn destination(&mut self, step: &str, into: &IntoSpec, at: &str) -> Checked<Destination> {
        let IntoSpec { table, loading_mode, key, variable, list, file } = into;
        let sample = |_: &Slot| Ok::<_, Infallible>("x".to_owned());
        if table.is_none() && (loading_mode.is_some() || key.is_some()) || variable.is_none() && list.is_some() {
            return refuse(at, "loadingMode and key go with table, and list goes with variable");
        }
        let (template, destination) = match (table, variable, file) {
            (None, Some(name), None) => {
                self.set(name, &format!("{at}.variable"))?;
                return Ok(Destination::Variable { name: name.clone(), always_list: list.unwrap_or_default() });
            }
            (Some(name), None, None) => {
                let usual = if key.is_some() { LoadingMode::UpsertMerge } else { LoadingMode::Overwrite };
                let (mode, key) = (loading_mode.unwrap_or(usual), key.clone().unwrap_or_default());
                if table_name(name, sample) == Ok(None) {
                    return refuse(format!("{at}.table"), "must be schema.table, such as mart.totals");
                }
                if mode == LoadingMode::UpsertMerge && key.is_empty() {
                    return refuse(at, "UpsertMerge needs key: the columns by which it finds a row");
                }
                (name, Destination::Table { name: name.clone(), mode, key })
            }
            (None, None, Some(path)) => {
                let is_plain = template::fill(path, sample).is_ok_and(|path| is_plain_path(&path));
                let format = match path.rsplit('.').next().filter(|_| is_plain) {
                    Some("parquet") => FileFormat::Parquet,
                    Some("csv") => FileFormat::Csv,
                    Some("jsonl") => FileFormat::JsonLines,
                    _ => {
                        let rule = "must be a relative path with no .., that ends in .parquet, .csv or .jsonl";
                        return refuse(format!("{at}.file"), rule);
                    }
                };
                (path, Destination::File(path.clone(), format))
            }
            _ => return refuse(at, "give exactly one of table, variable and file"),
        };
        self.expect_all(&slots(template), at)?;
        self.results.insert(step.to_owned());
        Ok(destination)
    }
}

/// The Target is not known here, but comments look the same in all of them.
pub fn outside_comments(sql: &str) -> Vec<Slot> {
    let tokens = tokens(sql, &PostgreSqlDialect {}).unwrap_or_default();
    let blanks: Vec<_> = tokens.into_iter().filter(|(token, _)| matches!(token, Token::Whitespace(_))).collect();
    slots(sql).into_iter().filter(|slot| !blanks.iter().any(|(_, blank)| blank.contains(&slot.at.start))).collect()
}
