//! One table that `mergeInto` fills from several. It has every column that some member has, in a type that holds all.

use std::collections::{HashMap, HashSet};

use super::{
    Loading, Postgres,
    fields::{Field, Fill, fields, list, own_rows},
};
use crate::{
    model::{Error, Reason, Result, SchemaDiff, Table, common_canonical_type},
    postgres::{ident, qualified},
    target::reload_plan::ExistingRows,
};

impl Postgres {
    /// `actual` is each column's type by name.
    pub(super) async fn member_steps(
        &self,
        mut actual: HashMap<String, String>,
        old: Option<&Table>,
        new: &Table,
        existing_rows: ExistingRows,
    ) -> Result<Vec<String>> {
        let (name, wanted, earlier) = (qualified(&new.target), fields(new), old.map(fields).unwrap_or_default());
        let (mut steps, mut assignments) = (Vec::new(), Vec::new());
        let mut alter = |change: String| steps.push(format!("ALTER TABLE {name} {change}"));
        let mut left: Vec<_> = earlier.iter().filter(|was| wanted.iter().all(|is| is.name != was.name)).collect();
        for field in &wanted {
            let (column, sql_type) = (field.ident(), &field.sql_type);
            let mut was = old.and_then(|old| earlier_name(field, old, new)).filter(|was| actual.contains_key(*was));
            if let Some(from) =
                was.filter(|was| **was != field.name && is_key(field, new) && !actual.contains_key(&field.name))
            {
                // Members agree on their key, so the others are about to ask for the same.
                alter(format!("RENAME {} TO {column}", ident(from)));
                let renamed = actual.remove(from).map(|sql_type| (field.name.clone(), sql_type));
                actual.extend(renamed);
                was = None;
            }
            match actual.get(&field.name) {
                None => alter(format!("ADD {column} {sql_type}")),
                Some(has) => match common_canonical_type(has, sql_type) {
                    Some(both) if both == has => {}
                    Some(both) => alter(format!("ALTER {column} TYPE {both}")),
                    None if !leads(field, old, new) && self.others_fill(new, field).await? => {
                        return Err(disagreement(new, field, has));
                    }
                    None => alter(format!("ALTER {column} TYPE {sql_type} USING {column}::text::{sql_type}")),
                },
            }
            let value = match was {
                Some(was) => (*was != field.name).then(|| format!("{}::text::{sql_type}", ident(was))),
                None if is_key(field, new) || existing_rows != ExistingRows::Current => None,
                None if field.is_data() => field
                    .older_value(new)
                    .or_else(|| earlier.iter().any(|was| was.name == field.name).then(|| "NULL".into())),
                None => None,
            };
            assignments.extend(value.map(|value| format!("{column} = {value}")));
        }

        left.retain(|field| actual.contains_key(&field.name));
        let others = if left.is_empty() { Vec::new() } else { self.other_members(new).await? };
        let shared: HashSet<_> = others.iter().flat_map(|other| fields(other)).map(|field| field.name).collect();
        let (kept, dropped): (Vec<_>, Vec<_>) = left.into_iter().partition(|field| shared.contains(&field.name));
        assignments.extend(kept.iter().map(|field| format!("{} = NULL", field.ident())));
        if !assignments.is_empty() {
            steps.push(format!("UPDATE {name} t SET {} WHERE {}", list(assignments), own_rows(new)));
        }
        steps.extend(dropped.iter().map(|field| format!("ALTER TABLE {name} DROP {}", field.ident())));
        self.note_columns(new).await?;
        Ok(steps)
    }

    async fn others_fill(&self, table: &Table, field: &Field) -> Result<bool> {
        let (name, column) = (qualified(&table.target), field.ident());
        let filled = format!("SELECT FROM {name} t WHERE NOT ({}) AND {column} IS NOT NULL LIMIT 1", own_rows(table));
        Ok(self.session.execute(&filled, &[]).await.loading(table)? > 0)
    }
}

fn is_key(field: &Field, table: &Table) -> bool {
    matches!(field.fill, Fill::Data(position) if table.key.contains(&table.columns[position].id))
}

/// Whether the spec has just changed the column's type. One entry does that for all members, and one must be first.
fn leads(field: &Field, old: Option<&Table>, new: &Table) -> bool {
    let (Some(old), Fill::Data(position)) = (old, field.fill) else { return old.is_some() };
    SchemaDiff::between(old, new).changes_derivation_of(&new.columns[position])
}

fn earlier_name<'a>(field: &Field, old: &'a Table, new: &'a Table) -> Option<&'a String> {
    let Fill::Data(position) = field.fill else { return None };
    SchemaDiff::between(old, new).predecessor(&new.columns[position]).map(|column| &column.target)
}

fn disagreement(table: &Table, field: &Field, has: &str) -> Error {
    let (column, target, sql_type) = (field.ident(), &table.target, &field.sql_type);
    Error::new(
        Reason::TargetConflict,
        format!("The column {column} is {sql_type} in {}, but {has} in the other members of {target}", table.name),
        format!(
            "Give the column the type {has} in the River's tables. Or, if all members are changing, run in the target: \
             ALTER TABLE {target} ALTER {column} TYPE {sql_type} USING {column}::text::{sql_type};"
        ),
    )
}
