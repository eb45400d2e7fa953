//! The shaping that a spec asks for, and what can be said of it with no server.

use super::{Connector, Expression, Secret, metadata};

const LONGEST_NAME: usize = 63;

/// What one entry of `tables` asks for, or all that match a table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ShapingRules {
    pub filter: Option<String>,
    pub merge_into: Option<String>,
    pub columns: Vec<ColumnRule>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ColumnRule {
    pub name: String,
    pub target_name: Option<String>,
    pub sql_type: Option<String>,
    pub exclude: Option<bool>,
    pub hash: Option<HashRule>,
    pub expression: Option<String>,
    pub source_expression: Option<String>,
    pub optional: Option<bool>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HashRule {
    pub key: Option<Secret>,
}

impl ShapingRules {
    pub fn is_none(&self) -> bool {
        *self == Self::default()
    }

    pub fn column(&self, name: &str) -> Option<&ColumnRule> {
        self.columns.iter().find(|rule| rule.name == name)
    }

    /// What a later entry leaves out stays as it is.
    pub fn refine(&mut self, later: &Self) {
        self.filter = later.filter.clone().or(self.filter.take());
        self.merge_into = later.merge_into.clone().or(self.merge_into.take());
        for rule in &later.columns {
            match self.columns.iter_mut().find(|earlier| earlier.name == rule.name) {
                Some(earlier) => *earlier = rule.clone().over(std::mem::take(earlier)),
                None => self.columns.push(rule.clone()),
            }
        }
    }

    /// An error is one or two whole sentences, but for the first capital.
    pub fn check(&self, connector: &Connector) -> Result<(), String> {
        if let Some(filter) = &self.filter {
            check_at_source(filter).map_err(|fault| format!("where {fault}"))?;
        }
        if let Some(name) = &self.merge_into {
            check_length("mergeInto", name)?;
            if !connector.merges_tables() {
                return Err("this kind of Target has no mergeInto. Load the tables apart, and join them there.".into());
            }
        }
        self.columns.iter().try_for_each(|rule| rule.check(connector))
    }
}

impl ColumnRule {
    pub fn excludes(&self) -> bool {
        self.exclude == Some(true)
    }

    /// Whether it keeps a source column's own values out of the File Zone.
    pub fn hides(&self) -> bool {
        self.excludes() || self.hash.is_some() || self.source_expression.is_some()
    }

    fn over(self, earlier: Self) -> Self {
        let calculates = self.expression.is_some() || self.source_expression.is_some();
        Self {
            name: self.name,
            target_name: self.target_name.or(earlier.target_name),
            sql_type: self.sql_type.or(earlier.sql_type),
            exclude: self.exclude.or(earlier.exclude),
            hash: self.hash.or(earlier.hash),
            expression: if calculates { self.expression } else { earlier.expression },
            source_expression: if calculates { self.source_expression } else { earlier.source_expression },
            optional: self.optional.or(earlier.optional),
        }
    }

    pub fn check(&self, connector: &Connector) -> Result<(), String> {
        let name = &self.name;
        let about = |field: &'static str| move |fault| format!("the {field} of the column {name} {fault}");
        if let Some(sql) = &self.source_expression {
            check_at_source(sql).map_err(about("sourceExpression"))?;
        }
        if let Some(sql_type) = &self.sql_type {
            Expression::parse(sql_type, true).map_err(about("type"))?;
        }
        if let Some(sql) = &self.expression {
            Expression::parse(sql, connector.postgres().is_some()).map_err(about("expression"))?;
            let fault = match (&self.source_expression, &self.hash) {
                (Some(_), _) => Some("stands beside a sourceExpression. Give one of them."),
                (_, Some(_)) => Some("cannot be hashed, since the target calculates it. Use sourceExpression."),
                _ => (!connector.calculates()).then_some("needs a Target that runs SQL. Use sourceExpression."),
            };
            fault.map_or(Ok(()), |fault| Err(about("expression")(fault.into())))?;
        }
        if self.hash.as_ref().and_then(|hash| hash.key.as_ref()).is_some_and(|key| key.expose().is_empty()) {
            return Err(format!("the hash key of the column {name} is empty. Put a long random one in its Secret."));
        }
        let Some(target) = &self.target_name else { return Ok(()) };
        if metadata::RESERVED.contains(&target.to_lowercase().as_str()) {
            return Err(format!("the targetName {target} is one of Tailrace's own columns. Choose another."));
        }
        check_length("targetName", target)
    }
}

fn check_at_source(sql: &str) -> Result<(), String> {
    Expression::parse(sql, true)?.volatile_word.map_or(Ok(()), |word| Err(not_deterministic(&word)))
}

/// Completes a sentence about SQL that the source evaluates.
pub fn not_deterministic(word: &str) -> String {
    format!(
        "uses {word}, so a row would not come out the same each time that it is read. Use a constant, or do this in \
         the target, with an expression or a Logic River."
    )
}

fn check_length(field: &str, name: &str) -> Result<(), String> {
    if name.len() > LONGEST_NAME {
        return Err(format!("the {field} {name} is longer than {LONGEST_NAME} bytes. Shorten it."));
    }
    Ok(())
}
