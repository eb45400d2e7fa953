//! Schema changes of a table that `mergeInto` fills from several members. It has every column that any member has, in a
//! type that holds the values of all.

use std::collections::{HashMap, HashSet};

use super::{
    LoadContext, Postgres,
    alter_columns::Alteration,
    fields::{Field, FieldContent, fields, list, member_filter_sql},
};
use crate::{
    model::{Error, Reason, Result, SchemaDiff, Table, common_canonical_type},
    postgres::{ident, qualified},
    target::reload_plan::ExistingRows,
};

impl Postgres {
    /// Returns the steps that apply one member's schema change. `actual` maps each existing column to its type.
    pub(super) async fn member_alterations(
        &self,
        mut actual: HashMap<String, String>,
        old: Option<&Table>,
        new: &Table,
        existing_rows: ExistingRows,
    ) -> Result<Vec<Alteration>> {
        let wanted = fields(new);
        let earlier = old.map(fields).unwrap_or_default();
        let mut statements = Vec::new();
        let mut assignments = Vec::new();
        let mut removed: Vec<_> = earlier.iter().filter(|old| wanted.iter().all(|new| new.name != old.name)).collect();
        for field in &wanted {
            let (column, sql_type) = (field.ident(), &field.sql_type);
            let retype = |new_type: String| Alteration::Retype(field.name.clone(), new_type);
            let mut old_name =
                old.and_then(|old| earlier_name(field, old, new)).filter(|old_name| actual.contains_key(*old_name));
            if let Some(from) = old_name
                .filter(|old_name| **old_name != field.name && is_key(field, new) && !actual.contains_key(&field.name))
            {
                // All members have the same key, so the others are about to need the same rename.
                statements.push(Alteration::Clause(format!("RENAME {} TO {column}", ident(from))));
                if let Some(sql_type) = actual.remove(from) {
                    actual.insert(field.name.clone(), sql_type);
                }
                old_name = None;
            }
            match actual.get(&field.name) {
                // The other members' rows need a value here too, until they are reloaded.
                None if field.content == FieldContent::ValidFrom || field.content == FieldContent::IsCurrent => {
                    let older = field.value_in_older_rows(new).unwrap_or_default();
                    statements.push(Alteration::Clause(format!("ADD {column} {sql_type} DEFAULT {older}")))
                }
                None => statements.push(Alteration::Clause(format!("ADD {column} {sql_type}"))),
                Some(actual_type) => match common_canonical_type(actual_type, sql_type) {
                    Some(common_type) if common_type == actual_type => {}
                    Some(common_type) => statements.push(retype(common_type.into())),
                    None if !is_retyped_by_spec(field, old, new) && self.others_have_values(new, field).await? => {
                        return Err(type_conflict(new, field, actual_type));
                    }
                    None => statements.push(retype(format!("{sql_type} USING {column}::text::{sql_type}"))),
                },
            }
            let value = match old_name {
                Some(old_name) => (*old_name != field.name).then(|| format!("{}::text::{sql_type}", ident(old_name))),
                None if is_key(field, new) || existing_rows != ExistingRows::Current => None,
                None if field.is_data() => field
                    .value_in_older_rows(new)
                    .or_else(|| earlier.iter().any(|old| old.name == field.name).then(|| "NULL".into())),
                None => None,
            };
            if let Some(value) = value {
                assignments.push(format!("{column} = {value}"));
            }
        }

        // A column that this member has lost is dropped only if no other member has it.
        removed.retain(|field| actual.contains_key(&field.name));
        let others = if removed.is_empty() { Vec::new() } else { self.other_members(new).await? };
        let shared: HashSet<_> = others.iter().flat_map(|other| fields(other)).map(|field| field.name).collect();
        let (kept, dropped): (Vec<_>, Vec<_>) = removed.into_iter().partition(|field| shared.contains(&field.name));
        assignments.extend(kept.iter().map(|field| format!("{} = NULL", field.ident())));
        if !assignments.is_empty() {
            statements.push(Alteration::Update(list(assignments)));
        }
        statements.extend(dropped.iter().map(|field| Alteration::Drop(field.name.clone())));
        self.store_member_columns(new).await?;
        Ok(statements)
    }

    async fn others_have_values(&self, table: &Table, field: &Field) -> Result<bool> {
        let (name, column) = (qualified(&table.target), field.ident());
        let filled =
            format!("SELECT FROM {name} t WHERE NOT ({}) AND {column} IS NOT NULL LIMIT 1", member_filter_sql(table));
        Ok(self.session.execute(&filled, &[]).await.load_context(table)? > 0)
    }
}

fn is_key(field: &Field, table: &Table) -> bool {
    matches!(field.content, FieldContent::Data(index) if table.key.contains(&table.columns[index].id))
}

/// Whether the spec has just changed the column's type. One entry does that for all members, so the first one to be
/// loaded may convert the column although the others still have values in it.
fn is_retyped_by_spec(field: &Field, old: Option<&Table>, new: &Table) -> bool {
    let (Some(old), FieldContent::Data(index)) = (old, field.content) else { return old.is_some() };
    SchemaDiff::between(old, new).changes_derivation_of(&new.columns[index])
}

fn earlier_name<'a>(field: &Field, old: &'a Table, new: &'a Table) -> Option<&'a String> {
    let FieldContent::Data(index) = field.content else { return None };
    SchemaDiff::between(old, new).predecessor(&new.columns[index]).map(|column| &column.target)
}

fn type_conflict(table: &Table, field: &Field, actual_type: &str) -> Error {
    let (column, target, sql_type) = (field.ident(), &table.target, &field.sql_type);
    Error::new(
        Reason::TargetConflict,
        format!(
            "The column {column} is {sql_type} in {}, but {actual_type} in the other members of {target}",
            table.name
        ),
        format!(
            "Give the column the type {actual_type} in the River's tables. Or, if all members are changing to the new type, run in the target: \
             ALTER TABLE {target} ALTER {column} TYPE {sql_type} USING {column}::text::{sql_type};"
        ),
    )
}
