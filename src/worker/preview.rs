//! What `check --plan` lists.

use serde::{Deserialize, Serialize};

use crate::{
    model::{Column, Finding, Hashing, Plan, Reason, SOURCE_COLUMN, Table},
    source, target,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedTable {
    pub source: String,
    pub target: String,
    /// Such as its loading mode, its key and its filter.
    pub notes: Vec<String>,
    pub columns: Vec<PlannedColumn>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedColumn {
    pub name: String,
    pub sql_type: String,
    /// Empty for a plain copy, and for Tailrace's own columns.
    pub origin: String,
}

/// The tables that a River would make if it began now, and the expressions that its target refuses. Changes nothing.
///
/// What else is wrong is left to [`super::check`].
pub async fn preview(plan: &Plan) -> (Vec<PlannedTable>, Vec<Finding>) {
    let (mut planned, mut refused) = (Vec::new(), Vec::new());
    let mut target = target::connect(&plan.target.connector).await.ok();
    for table in source::preview(plan).await.unwrap_or_default() {
        let columns = match &mut target {
            Some(target) => target.preview(&table).await,
            None => Ok(target::columns_of(&table)),
        };
        match columns {
            Err(error) if error.reason == Reason::InvalidRule => {
                refused.push(Finding { subject: format!("table {}", table.name), outcome: Err(error) });
            }
            columns => planned.push(describe(&table, columns.unwrap_or_else(|_| target::columns_of(&table)))),
        }
    }
    (planned, refused)
}

fn describe(table: &Table, columns: Vec<(String, String)>) -> PlannedTable {
    let key: Vec<_> = table.key_columns().into_iter().map(|column| column.target).collect();
    let key = if key.is_empty() { "no key".into() } else { format!("key ({})", key.join(", ")) };
    let mut notes = vec![format!("{:?}", table.loading.mode), key];
    notes.extend(table.shaping.filter.as_ref().map(|filter| format!("where {}", filter.sql)));
    let excluded = table.shaping.hidden.iter().filter(|(id, _)| table.position(**id).is_none());
    let excluded: Vec<_> = excluded.map(|(_, name)| name.as_str()).collect();
    notes.extend((!excluded.is_empty()).then(|| format!("without {}", excluded.join(", "))));

    let column = |(name, sql_type): (String, String)| {
        let carried = table.columns.iter().find(|column| column.target == name).map(|column| origin(table, column));
        let mut calculated = table.shaping.calculated.iter().filter(|column| column.target == name);
        let origin = carried.or_else(|| Some(format!("{}, in the target", calculated.next()?.expression)));
        PlannedColumn { origin: origin.unwrap_or_default(), name, sql_type }
    };
    let columns = columns.into_iter().map(column).collect();
    PlannedTable { source: table.name.to_string(), target: table.target.to_string(), notes, columns }
}

fn origin(table: &Table, column: &Column) -> String {
    let value = table.shaping.formula(column.id).map_or(&column.name, |formula| &formula.sql);
    match table.shaping.hashing(column.id) {
        Some(Hashing::Plain) => format!("SHA-256 of {value}"),
        Some(Hashing::Keyed(_)) => format!("HMAC-SHA-256 of {value}"),
        None if column.id == SOURCE_COLUMN => format!("'{}'", table.name),
        None if *value == column.target => String::new(),
        None => format!("from {value}"),
    }
}
