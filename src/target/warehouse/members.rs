//! Plans schema changes for a `mergeInto` table. It has every column of every member, in a type that fits them all.

use std::sync::Arc;

use super::{
    ColumnDef, WarehouseTarget,
    alter_plan::{add_column, cleared_columns},
    commit_log::CommitStep,
    dialect::{Alteration, list},
    diverged, nested,
    table_schema::TableSchema,
};
use crate::{
    model::{Column, ColumnKind, Error, Reason, Result, SchemaDiff, Table},
    target::reload_plan::ExistingRows,
};

impl WarehouseTarget {
    /// Returns the steps that give the shared table the columns of `new`, without changing other members' values.
    pub(super) async fn member_steps(
        &mut self,
        actual: &[ColumnDef],
        old: Option<&TableSchema>,
        new: &TableSchema,
        existing_rows: ExistingRows,
    ) -> Result<Vec<CommitStep>> {
        let others = self.other_members(&new.table)?;
        let session = &self.session;
        let table = new.dml();
        let dialect = &*session.dialect;
        let find = |name: &str| actual.iter().find(|column| session.same_name(&column.name, name));
        let has = |schema: &TableSchema, name: &str| {
            schema.columns.iter().any(|column| session.same_name(&column.name, name))
        };
        let can_add = |touches_key| {
            dialect.can_alter_in_place(Alteration { only_adds: true, touches_key, ..Alteration::default() })
        };
        let can_drop = dialect.can_alter_in_place(Alteration::default());
        let add = |column: &ColumnDef, is_key| add_column(dialect, table.name, column, is_key);
        let drop = |name: &str| CommitStep::single(dialect.drop_column(table.name, name), Some((name, false)));
        let member_filter = new.member_filter(|index| table.column(index));
        let is_laid_out_by = |schema: &TableSchema, name: &str| {
            schema.dml().layout.indexes().iter().any(|&index| session.same_name(&schema.columns[index].name, name))
        };
        let is_fixed = |name: &str| {
            !dialect.can_update_layout_columns()
                && old.into_iter().chain([new]).any(|schema| is_laid_out_by(schema, name))
        };
        let set = |name: &str, value: &str| match is_fixed(name) {
            true => {
                Err(conflict(new, format!("is partitioned or clustered by {name}, whose values cannot be changed")))
            }
            false => Ok(format!("{0} = CASE WHEN {member_filter} THEN {value} ELSE {0} END", dialect.ident(name))),
        };
        let update = |assignments: Vec<String>| {
            (!assignments.is_empty())
                .then(|| CommitStep::single(dialect.update_all(table.name, &list(assignments)), None))
        };
        if old.is_some_and(|old| old.dml().key_names() != table.key_names())
            && session.query_number(&format!("SELECT count(*) FROM {} WHERE {member_filter}", table.name())).await? > 0
        {
            return Err(conflict(new, "cannot change its key or its loadingMode while its members have rows".into()));
        }

        let cleared = old.map(|old| cleared_columns(old, new, existing_rows)).unwrap_or_default();
        let (mut steps, mut values) = (Vec::new(), Vec::new());
        for (index, column) in new.columns.iter().enumerate() {
            let is_key = table.key.contains(&index);
            let is_in_layout = table.layout.indexes().contains(&index);
            let previous = old.and_then(|old| Some((old, new.index_in(old, index)?)));
            let previous_column = previous.and_then(|(old, from)| old.table.columns.get(from));
            let was_hashed =
                old.zip(previous_column).is_some_and(|(old, column)| old.table.shaping.hashing(column.id).is_some());
            match find(&column.name) {
                None if can_add(is_key) => steps.extend(add(column, is_key)),
                None => return Err(conflict(new, format!("cannot be altered to add the column {}", column.name))),
                Some(found) if dialect.type_name(dialect.stored_kind(found.kind)) == dialect.type_name(column.kind) => {
                }
                Some(found) if found.kind.holds(column.kind) => {}
                // One entry in the spec changes the type for all members, so the first to get here converts the column.
                Some(found)
                    if !is_key
                        && !is_in_layout
                        && can_drop
                        && (column.kind.holds(found.kind)
                            || new.is_refitted_from(index, found.kind)
                            || is_retyped(old, new, index)) =>
                {
                    let temp_column = ColumnDef::new(format!("tailrace_{index}"), column.kind);
                    // Hashes would not convert. Each member's reload brings its plain values.
                    let cast = match was_hashed {
                        true => dialect.literal(column.kind, None),
                        false => nested::convert(dialect, &dialect.ident(&found.name), found.kind, column.kind),
                    };
                    session.query_number(&format!("SELECT count({cast}) FROM {}", table.name())).await?;
                    steps.extend(add(&temp_column, false));
                    steps.extend(update(vec![format!("{} = {cast}", dialect.ident(&temp_column.name))]));
                    steps.push(drop(&found.name));
                    steps.push(CommitStep::single(
                        dialect.rename_column(table.name, &temp_column, &column.name),
                        Some((&column.name, true)),
                    ));
                }
                Some(found) => return Err(type_conflict(new, column, found.kind)),
            }
            let Some((old, field)) =
                old.zip(new.layout.fields.get(index)).filter(|_| existing_rows != ExistingRows::Discarded)
            else {
                continue;
            };
            let null = || dialect.literal(column.kind, None);
            let value = match previous.map(|(_, from)| (from, &old.columns[from].name)) {
                Some((from, _)) if old.table.columns.get(from).is_some_and(|previous| cleared.contains(&previous)) => {
                    if is_key {
                        return Err(conflict(
                            new,
                            format!("keeps rows whose key column {} cannot be cleared", column.name),
                        ));
                    }
                    Some(null())
                }
                Some((_, name)) if *name == column.name => None,
                // A step must be safe to repeat, so it cannot read a column that it also writes.
                Some((_, name)) if has(new, name) && existing_rows == ExistingRows::Current => {
                    return Err(diverged(format!("Columns of {} swapped their names", new.table.name)));
                }
                Some((_, name)) if !has(new, name) && find(name).is_some() => {
                    Some(dialect.cast(&dialect.ident(name), column.kind))
                }
                Some(_) => Some(null()),
                None => new.older_value(field)?.or_else(|| has(old, &column.name).then(null)),
            };
            values.extend(value.map(|value| set(&column.name, &value)).transpose()?);
        }
        let is_changed = old.is_none_or(|old| old.table.shaping != new.table.shaping) || !values.is_empty();
        steps.extend(update(values));
        let calculated = (new.layout.fields.len()..new.columns.len())
            .filter(|_| is_changed && existing_rows != ExistingRows::Discarded);
        steps.extend(update(
            calculated.map(|index| set(&new.columns[index].name, &new.expression(index))).collect::<Result<_>>()?,
        ));

        let removed = old.iter().flat_map(|old| &old.columns).filter(|column| !has(new, &column.name));
        let is_shared = |column: &&ColumnDef| {
            let is_in_layout = old.is_some_and(|old| is_laid_out_by(old, &column.name));
            !can_drop || is_in_layout || others.iter().any(|other| has(other, &column.name))
        };
        let (kept, dropped): (Vec<_>, Vec<_>) = removed.filter_map(|column| find(&column.name)).partition(is_shared);
        steps.extend(update(
            kept.iter().map(|column| set(&column.name, &dialect.literal(column.kind, None))).collect::<Result<_>>()?,
        ));
        steps.extend(dropped.iter().map(|column| drop(&column.name)));
        Ok(steps)
    }

    /// The other members of the table's `mergeInto`, including those that the open transaction is reloading.
    pub(super) fn other_members(&mut self, table: &Table) -> Result<Vec<TableSchema>> {
        let mut tables: Vec<Arc<Table>> = self.loads.values().map(|load| load.schema.table.clone()).collect();
        tables.extend(self.commit_log()?.state.checkpoints.values().map(|stored| stored.built().clone()));
        tables.retain(|other| other.is_member() && other.target == table.target && other.name != table.name);
        Ok(tables.into_iter().map(|other| TableSchema::new(&self.session.dialect, other)).collect())
    }
}

/// Whether the spec has just changed the type of the column at `index`, or the column is a calculated one.
fn is_retyped(old: Option<&TableSchema>, new: &TableSchema, index: usize) -> bool {
    let Some(old) = old else { return false };
    let diff = SchemaDiff::between(&old.table, &new.table);
    index >= new.layout.fields.len()
        || new.table.columns.get(index).is_some_and(|column| {
            let is_json = |column: &Column| column.stored_kind() == ColumnKind::NativeJson;
            diff.changes_derivation_of(column)
                || diff.predecessor(column).is_some_and(|old| is_json(old) != is_json(column))
        })
}

fn conflict(schema: &TableSchema, problem: String) -> Error {
    let remedy = "Drop that table, so that Tailrace resyncs all of its members, or choose another mergeInto.";
    Error::new(Reason::TargetConflict, format!("The target table {} {problem}", schema.table.target), remedy)
}

fn type_conflict(schema: &TableSchema, column: &ColumnDef, found: ColumnKind) -> Error {
    let member_type = schema.dialect.type_name(column.kind);
    let found_type = schema.dialect.type_name(found);
    Error::new(
        Reason::TargetConflict,
        format!(
            "The column {} is {member_type} in {}, but {found_type} in {}",
            column.name, schema.table.name, schema.table.target
        ),
        "Give the column one type in the River's `tables`. If the target table has another type, also drop that table.",
    )
}
