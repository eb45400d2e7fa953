//! Columns that an `expression` fills. The statement that writes a row calculates them too.

use super::{
    Postgres,
    fields::{fields, list, own_rows},
};
use crate::{
    model::{CalculatedColumn, Error, Reason, Result, SchemaDiff, Table, TableName, USE_A_LOGIC_RIVER},
    postgres::{Side, SqlContext, ident, qualified},
};

/// Over columns that have their names in the target.
pub fn cast(column: &CalculatedColumn) -> String {
    format!("CAST(({}) AS {})", column.expression, column.canonical_type)
}

/// The value of each calculated column, where `values` begins with those of the table's own columns.
pub fn over(table: &Table, values: &[String]) -> Vec<String> {
    let named = |(column, value): (&crate::model::Column, _)| format!("{value} AS {}", ident(&column.target));
    let row = || list(table.columns.iter().zip(values).map(named));
    table
        .shaping
        .calculated
        .iter()
        .map(|column| format!("(SELECT {} FROM (SELECT {}) r)", cast(column), row()))
        .collect()
}

impl Postgres {
    /// Around statements that may hold the table's expressions.
    pub(super) async fn calculating<T>(&self, table: &Table, work: impl Future<Output = T>) -> T {
        let work = Box::pin(work);
        if table.shaping.calculated.is_empty() { work.await } else { self.session.with_default_search_path(work).await }
    }
    /// Plans each expression where no aggregate, window or set-returning function may stand.
    pub(super) async fn vet(&self, table: &Table) -> Result<()> {
        for column in &table.shaping.calculated {
            let row = fields(table).into_iter().filter(|field| field.is_data());
            let row = list(row.map(|field| format!("NULL::{} AS {}", field.sql_type, field.ident())));
            let statement = format!("SELECT FROM (SELECT {row}) _tailrace WHERE {} IS NULL", cast(column));
            let planned = self.calculating(table, self.session.prepare(&statement)).await;
            let refusal = planned.as_ref().err().and_then(|error| error.as_db_error());
            let (fault, remedy) = match refusal.map(|error| (error.code().code(), error.message())) {
                Some(("42803", _)) => ("holds an aggregate".into(), USE_A_LOGIC_RIVER),
                Some(("42P20", _)) => ("holds a window function".into(), USE_A_LOGIC_RIVER),
                Some(("0A000", message)) if message.contains("set-returning") => {
                    ("holds a set-returning function".into(), USE_A_LOGIC_RIVER)
                }
                Some((code, message)) if ["42", "22", "0A", "3F"].iter().any(|class| code.starts_with(class)) => (
                    format!("is refused by the target: {message}"),
                    "Name columns as the target does, without their table, and give a schema for what is outside the role's search_path.",
                ),
                _ => {
                    planned.context(Side::Target, "check an expression")?;
                    continue;
                }
            };
            let cause = format!("In {}, the expression of the column {} {fault}", table.name, column.target);
            return Err(Error::new(Reason::InvalidRule, cause, remedy));
        }
        Ok(())
    }

    /// Once the table has its columns. `old` is what its rows were calculated by.
    pub(super) async fn recalculate(&self, name: &TableName, old: Option<&Table>, new: &Table) -> Result<()> {
        let same_inputs = old.filter(|old| {
            (&old.shaping.derived, &old.shaping.hidden) == (&new.shaping.derived, &new.shaping.hidden)
                && SchemaDiff::between(old, new).common().all(|pair| pair.earlier == pair.later)
        });
        let outdated =
            |column: &&CalculatedColumn| same_inputs.is_none_or(|old| !old.shaping.calculated.contains(column));
        let columns = new.shaping.calculated.iter().filter(outdated);
        let assignments = list(columns.map(|column| format!("{} = {}", ident(&column.target), cast(column))));
        if assignments.is_empty() {
            return Ok(());
        }
        let has_history = new.is_append_only() && *name == new.target;
        let rows = if has_history { format!("{} <> 'truncate'", crate::model::metadata::OP) } else { "true".into() };
        let table = if *name == new.target { self.definition(new).await?.rows.clone() } else { qualified(name) };
        let update = format!("UPDATE {table} t SET {assignments} WHERE {} AND {rows}", own_rows(new));
        self.calculating(new, self.run(new, &update)).await
    }
}
