//! From the columns that a table has, and its rules, to the columns that it arrives with.

use std::collections::{BTreeSet, HashSet};

use super::planner::{Planner, Purpose};
use crate::{
    model::{
        CalculatedColumn, Column, ColumnId, ColumnKind, ColumnRule, Derivation, Expression, Formula, Input, Naming,
        Plan, Result, SOURCE_COLUMN, ShapingRules, typo,
    },
    postgres::{Session, Side, SqlContext, ident},
    source::{
        discovery::{DiscoveredTable, DiscoveredTables},
        shaping::{Hasher, invalid_rule, merge_into},
    },
};

const FIRST_CALCULATED: ColumnId = 2000;

enum Fault {
    /// A sentence on the cause, and one on the remedy.
    Rule(String),
    Source(tokio_postgres::Error),
}

impl From<String> for Fault {
    fn from(fault: String) -> Self {
        Self::Rule(fault)
    }
}

/// Reshapes each table that has rules, or fails it. `matched` is as in [`crate::source::SelectionHistory::matched`], and what this returns
/// belongs there.
pub async fn apply_rules(
    session: &Session,
    plan: &Plan,
    tables: &mut DiscoveredTables,
    matched: &BTreeSet<String>,
) -> Result<BTreeSet<String>> {
    const WHAT: &str = "check the tables' rules";
    let shaped = tables.values().filter(|(settings, _)| !settings.shaping.is_none());
    let shaped: Vec<_> = shaped.filter_map(|(_, described)| described.as_ref().ok()).collect();
    if shaped.is_empty() {
        return Ok(BTreeSet::new());
    }
    let mut planner = Planner::new(session, &shaped).await.context(Side::Source, WHAT)?;
    let mut matched = matched.clone();
    matched.extend(matched_hiding_rules(tables));
    for (name, (settings, outcome)) in tables.iter_mut().filter(|(_, (settings, _))| !settings.shaping.is_none()) {
        let Ok(table) = outcome else { continue };
        match (Design { planner: &mut planner, plan, rules: &settings.shaping, matched: &matched, table }).run().await {
            Ok(()) => {}
            Err(Fault::Rule(fault)) => *outcome = Err(invalid_rule(name, &fault)),
            Err(Fault::Source(error)) => return Err(error).context(Side::Source, WHAT),
        }
    }
    merge_into::check_agreement(tables, plan);
    Ok(matched)
}

/// The rules that hide a column which some table has.
fn matched_hiding_rules(tables: &DiscoveredTables) -> impl Iterator<Item = String> {
    let described =
        tables.values().filter_map(|(settings, described)| Some((&settings.shaping, described.as_ref().ok()?)));
    let rules =
        described.flat_map(|(rules, table)| table.columns.iter().filter_map(|column| rules.column(&column.name)));
    rules.filter(|rule| rule.hides()).map(matched_name)
}

fn matched_name(rule: &ColumnRule) -> String {
    format!("column {}", rule.name)
}

struct Design<'a, 'b> {
    planner: &'a mut Planner<'b>,
    plan: &'a Plan,
    rules: &'a ShapingRules,
    matched: &'a BTreeSet<String>,
    table: &'a mut DiscoveredTable,
}

impl Design<'_, '_> {
    async fn run(mut self) -> Result<(), Fault> {
        let rules = self.rules;
        // Entries that are each right can add up to a rule that is not.
        rules.check(&self.plan.target.connector)?;
        if let Some(text) = &rules.filter {
            self.table.shaping.filter = Some(self.formula("where", text, None, Purpose::Filter).await?.0);
        }
        for rule in rules.columns.iter().filter(|rule| rule.expression.is_none()) {
            self.column(rule).await?;
        }
        self.table.left_out.retain(|name| rules.column(name).is_none_or(|rule| !rule.hides()));
        self.check_key()?;
        self.check_cursor()?;
        if self.table.shaping.has_formulas() {
            self.read(&self.table.key.clone());
        }
        for rule in rules.columns.iter().filter(|rule| !rule.excludes()) {
            self.calculate(rule).await?;
        }
        if rules.merge_into.is_some() {
            merge_into::add_source(self.table);
        }
        self.check_names()
    }

    async fn column(&mut self, rule: &ColumnRule) -> Result<(), Fault> {
        let name = &rule.name;
        let id = match self.table.columns.iter().find(|column| column.name == *name).map(|column| column.id) {
            Some(id) => {
                self.table.shaping.hidden.extend(rule.hides().then(|| (id, name.clone())));
                id
            }
            None if rule.source_expression.is_some() => self.add(name),
            None if self.table.left_out.contains(name) => return Ok(()),
            None if rule.optional == Some(true) => return self.absent_column(rule),
            None => {
                return Err(Fault::Rule(format!(
                    "there is a rule for the column {name}, which the table does not have. If it was renamed or \
                     dropped, do the same to its rule; if only some tables have it, set optional: true."
                )));
            }
        };
        if rule.excludes() {
            self.table.columns.retain(|column| column.id != id);
            return Ok(());
        }
        let (mut derivation, mut result) = (Derivation { typed: rule.sql_type.is_some(), ..Default::default() }, None);
        if rule.source_expression.is_some() || derivation.typed {
            let field = if rule.source_expression.is_some() { "sourceExpression" } else { "type" };
            let text = rule.source_expression.clone().unwrap_or_else(|| ident(name));
            let subject = format!("the {field} of the column {name}");
            let (formula, typed) = self.formula(&subject, &text, rule.sql_type.as_deref(), Purpose::Value).await?;
            (derivation.formula, result) = (Some(formula), Some(typed));
        }
        if let Some(hash) = &rule.hash {
            derivation.hash = Some(Hasher::new(hash.key.as_ref()).hashing());
            result = Some((ColumnKind::Text, "text".into()));
            self.read(&[id]);
        }
        for column in self.table.columns.iter_mut().filter(|column| column.id == id) {
            column.target = rule.target_name.clone().unwrap_or_default();
            if let Some(result) = result.take() {
                ((column.kind, column.canonical_type), column.value_in_older_rows) = (result, None);
                self.table.shaping.derived.insert(id, std::mem::take(&mut derivation));
            }
        }
        Ok(())
    }

    /// An optional rule for a column that the table lacks. If it hides, a typo in it would let the real column through.
    fn absent_column(&mut self, rule: &ColumnRule) -> Result<(), Fault> {
        if !rule.hides() {
            return Ok(());
        }
        let name = &rule.name;
        let is_meant = |column: &&Column| {
            let is_typo = column.name.to_lowercase() == name.to_lowercase()
                || !self.matched.contains(&matched_name(rule)) && typo::is_near(&[name], &column.name);
            is_typo && self.rules.column(&column.name).is_none_or(|own| !own.hides() && own.exclude.is_none())
        };
        if let Some(Column { name: meant, .. }) = self.table.columns.iter().find(is_meant) {
            return Err(format!("the rule that hides {name} matches no column, and may be meant for {meant}. Correct its name, or give {meant} a rule with exclude: false to let it through.").into());
        }
        self.table.shaping.hidden_and_absent.push(name.clone());
        Ok(())
    }

    /// The id comes from the name, so that a column keeps its history when rules before it come and go.
    fn add(&mut self, name: &str) -> ColumnId {
        let first = FIRST_CALCULATED + (crc32fast::hash(name.as_bytes()) % 25_000) as ColumnId;
        let is_free = |id: &ColumnId| self.table.columns.iter().all(|column| column.id != *id);
        let id = (first..SOURCE_COLUMN).find(is_free).unwrap_or(first);
        self.table.columns.push(Column::text(id, name));
        id
    }

    fn read(&mut self, ids: &[ColumnId]) -> Vec<Input> {
        let attributes = ids.iter().filter_map(|&id| self.table.fingerprint.attribute(id));
        let inputs: Vec<_> =
            attributes.map(|attribute| (attribute.id, self.planner.input(self.table.source_id, attribute))).collect();
        self.table.shaping.inputs.extend(inputs.clone());
        inputs.into_iter().map(|(_, input)| input).collect()
    }

    async fn formula(
        &mut self,
        subject: &str,
        text: &str,
        cast: Option<&str>,
        purpose: Purpose,
    ) -> Result<(Formula, (ColumnKind, String)), Fault> {
        let about = |fault| format!("{subject} {fault}");
        let written = Expression::parse(text, true).map_err(about)?;
        let sql = match cast {
            Some(cast) => format!("CAST(({}) AS {})", written.sql, Expression::parse(cast, true).map_err(about)?.sql),
            None => format!("({})", written.sql),
        };
        let named = self.table.fingerprint.attributes.iter().filter(|column| written.names.contains(&column.name));
        let reads: Vec<_> = named.map(|column| column.id).collect();
        let inputs = self.read(&reads);
        let typed = self.planner.plan(&sql, &written, &inputs, purpose).await.map_err(Fault::Source)?.map_err(about)?;
        Ok((Formula { sql, reads }, typed))
    }

    /// The stream sends only the key of a deleted row.
    fn check_key(&self) -> Result<(), Fault> {
        let DiscoveredTable { key, columns, shaping, .. } = &*self.table;
        for (id, name) in shaping.hidden.iter().filter(|(id, _)| key.contains(id)) {
            let fault = if columns.iter().all(|column| column.id != *id) {
                "cannot be excluded. Hash it instead, or give the table another key."
            } else if shaping.formula(*id).is_some_and(|formula| formula.reads.iter().any(|id| !key.contains(id))) {
                "can be calculated only from the key. Give the sourceExpression a name of its own."
            } else {
                continue;
            };
            return Err(format!("the column {name} is part of the key, and so {fault}").into());
        }
        Ok(())
    }

    fn check_cursor(&self) -> Result<(), Fault> {
        let is_hidden = |name: &&String| self.table.shaping.hidden.values().any(|hidden| hidden == *name);
        self.table.extract.cursor_columns().find(is_hidden).map_or(Ok(()), |name| {
   Err(format!("the column {name} cannot be hidden, since the File Zone keeps the cursor's values. Use another column for the cursor, or the mode Xmin.").into())
 })
    }

    async fn calculate(&mut self, rule: &ColumnRule) -> Result<(), Fault> {
        let (Some(text), name, naming) = (&rule.expression, &rule.name, self.plan.target.naming) else { return Ok(()) };
        let about = |fault: String| format!("the expression of the column {name} {fault}");
        if self.table.fingerprint.attributes.iter().any(|attribute| attribute.name == *name) {
            let fault = "would replace a column of the source. Give it another name, or use sourceExpression.";
            return Err(about(fault.into()).into());
        }
        let written = Expression::parse(text, self.plan.target.connector.postgres().is_some()).map_err(about)?;
        let mut others = self.rules.columns.iter().filter(|other| other.expression.is_some() && other.name != *name);
        if let Some(other) =
            others.find(|other| written.names.contains(other.target_name.as_ref().unwrap_or(&other.name)))
        {
            let fault = format!("names {}, which is calculated too. Repeat that column's expression.", other.name);
            return Err(about(fault).into());
        }
        let (kind, postgres_type) = match &rule.sql_type {
            Some(cast) => {
                self.formula(&format!("the type of the column {name}"), "NULL", Some(cast), Purpose::Value).await?.1
            }
            None => {
                let input = |column: &Column| Input {
                    name: naming.requested_name(column),
                    declared: column.canonical_type.clone(),
                };
                let inputs: Vec<_> = self.table.columns.iter().map(input).collect();
                let sql = format!("({})", written.sql);
                let answer = self.planner.plan(&sql, &written, &inputs, Purpose::Guess).await.map_err(Fault::Source)?;
                answer.map_err(|fault| match fault.rsplit_once(". ") {
                    Some((cause, _)) if fault.starts_with("is refused") => about(format!(
                        "has no type, and asked for one it {cause}. Use the target's column names, and set type."
                    )),
                    _ => about(fault),
                })?
            }
        };
        let target = rule.target_name.clone().unwrap_or_else(|| naming.clean(name));
        self.table.shaping.calculated.push(CalculatedColumn {
            target,
            expression: written.sql,
            kind,
            canonical_type: postgres_type,
        });
        Ok(())
    }

    fn check_names(&self) -> Result<(), Fault> {
        let DiscoveredTable { columns, shaping, .. } = &*self.table;
        if columns.is_empty() {
            return Err(Fault::Rule("every column is excluded. Skip the table instead.".into()));
        }
        let given = columns.iter().filter(|column| column.id != SOURCE_COLUMN).map(|column| &column.target);
        let given = given.chain(shaping.calculated.iter().map(|column| &column.target));
        let mut taken: HashSet<_> = Naming::reserved_columns().collect();
        let mut given = given.filter(|name| !name.is_empty());
        match given.find(|name| !taken.insert(self.plan.target.naming.comparable(name))) {
            Some(name) => Err(format!("two columns would be named {name}. Give one another targetName.").into()),
            None => Ok(()),
        }
    }
}
