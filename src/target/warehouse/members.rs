//! The columns of a table that `mergeInto` fills from several: all that some member has, in types that hold all.

use std::sync::Arc;

use super::{
    Heading, Warehouse,
    alter::cleared_columns,
    dialect::{Alteration, list},
    diverged,
    form::Form,
    journal::Step,
};
use crate::{
    model::{ColumnKind, Error, Reason, Result, SchemaDiff, Table},
    target::reload_plan::ExistingRows,
};

impl Warehouse {
    pub(super) async fn member_steps(
        &mut self,
        actual: &[Heading],
        old: Option<&Form>,
        new: &Form,
        existing_rows: ExistingRows,
    ) -> Result<Vec<Step>> {
        let others = self.other_members(&new.table)?;
        let (session, table) = (&self.session, new.dml());
        let dialect = &*session.dialect;
        let find = |name: &str| actual.iter().find(|column| session.same_name(&column.name, name));
        let has = |form: &Form, name: &str| form.columns.iter().any(|column| session.same_name(&column.name, name));
        let may = |only_adds, touches_key| dialect.alters(Alteration { only_adds, touches_key });
        let add = |column: &Heading, is_key| {
            Step::alone(dialect.add_column(table.name, column, is_key), Some((&column.name, true)))
        };
        let drop = |name: &str| Step::alone(dialect.drop_column(table.name, name), Some((name, false)));
        let own = new.is_own(|at| table.column(at));
        let set =
            |name: &str, value: &str| format!("{0} = CASE WHEN {own} THEN {value} ELSE {0} END", dialect.ident(name));
        let update = |assignments: Vec<String>| {
            (!assignments.is_empty()).then(|| Step::alone(dialect.update_all(table.name, &list(assignments)), None))
        };
        if old.is_some_and(|old| old.dml().key_names() != table.key_names())
            && session.number(&format!("SELECT count(*) FROM {} WHERE {own}", table.name())).await? > 0
        {
            return Err(conflict(new, "cannot change its key or its loadingMode while its members have rows".into()));
        }

        let cleared = old.map(|old| cleared_columns(old, new, existing_rows)).unwrap_or_default();
        let (mut steps, mut values) = (Vec::new(), Vec::new());
        for (at, column) in new.columns.iter().enumerate() {
            let (is_key, was) = (table.key.contains(&at), old.and_then(|old| Some((old, new.origin(old, at)?))));
            match find(&column.name) {
                None if may(true, is_key) => steps.push(add(column, is_key)),
                None => return Err(conflict(new, format!("cannot be given the column {}", column.name))),
                Some(found) if dialect.type_name(found.kind) == dialect.type_name(column.kind) => {}
                Some(found) if found.kind.holds(column.kind) => {}
                // One entry of the spec changes the type for all members, and one of them must be first.
                Some(found)
                    if !is_key && may(false, false) && (column.kind.holds(found.kind) || is_retyped(old, new, at)) =>
                {
                    let spare = Heading::new(format!("tailrace_{at}"), column.kind);
                    let cast = dialect.cast(&dialect.ident(&found.name), column.kind);
                    session.number(&format!("SELECT count({cast}) FROM {}", table.name())).await?;
                    steps.push(add(&spare, false));
                    steps.extend(update(vec![format!("{} = {cast}", dialect.ident(&spare.name))]));
                    steps.push(drop(&found.name));
                    steps.push(Step::alone(
                        dialect.rename_column(table.name, &spare, &column.name),
                        Some((&column.name, true)),
                    ));
                }
                Some(found) => return Err(disagreement(new, column, found.kind)),
            }
            let Some((old, field)) =
                old.zip(new.layout.fields.get(at)).filter(|_| existing_rows != ExistingRows::Discarded)
            else {
                continue;
            };
            let null = || dialect.literal(column.kind, None);
            let value = match was.map(|(_, from)| (from, &old.columns[from].name)) {
                Some((from, _)) if old.table.columns.get(from).is_some_and(|was| cleared.contains(&was)) => {
                    (!is_key).then(null)
                }
                Some((_, name)) if *name == column.name => None,
                // A step must be safe to repeat, which one that reads a column that it writes is not.
                Some((_, name)) if has(new, name) && existing_rows == ExistingRows::Current => {
                    return Err(diverged(format!("Columns of {} traded their names", new.table.name)));
                }
                Some((_, name)) if !has(new, name) && find(name).is_some() => {
                    Some(dialect.cast(&dialect.ident(name), column.kind))
                }
                Some(_) => Some(null()),
                None => new.older_value(field)?.or_else(|| has(old, &column.name).then(null)),
            };
            values.extend(value.map(|value| set(&column.name, &value)));
        }
        let is_changed = old.is_none_or(|old| old.table.shaping != new.table.shaping) || !values.is_empty();
        steps.extend(update(values));
        let calculated = (new.layout.fields.len()..new.columns.len())
            .filter(|_| is_changed && existing_rows != ExistingRows::Discarded);
        steps.extend(update(calculated.map(|at| set(&new.columns[at].name, &new.expression(at))).collect()));

        let left = old.iter().flat_map(|old| &old.columns).filter(|column| !has(new, &column.name));
        let is_shared = |column: &&Heading| !may(false, false) || others.iter().any(|other| has(other, &column.name));
        let (kept, dropped): (Vec<_>, Vec<_>) = left.filter_map(|column| find(&column.name)).partition(is_shared);
        steps
            .extend(update(kept.iter().map(|column| set(&column.name, &dialect.literal(column.kind, None))).collect()));
        steps.extend(dropped.iter().map(|column| drop(&column.name)));
        Ok(steps)
    }

    /// Those that this transaction is putting in place too.
    fn other_members(&mut self, table: &Table) -> Result<Vec<Form>> {
        let mut tables: Vec<Arc<Table>> = self.loads.values().map(|load| load.form.table.clone()).collect();
        tables.extend(self.journal()?.state.stored.values().map(|stored| stored.built().clone()));
        tables.retain(|other| other.is_member() && other.target == table.target && other.name != table.name);
        Ok(tables.into_iter().map(|other| Form::new(&self.session.dialect, other)).collect())
    }
}

/// Whether the spec has just changed the type of the column at `index`, or the column is a calculated one.
fn is_retyped(old: Option<&Form>, new: &Form, index: usize) -> bool {
    let Some(old) = old else { return false };
    let diff = SchemaDiff::between(&old.table, &new.table);
    index >= new.layout.fields.len()
        || new.table.columns.get(index).is_some_and(|column| diff.changes_derivation_of(column))
}

fn conflict(form: &Form, fault: String) -> Error {
    let remedy = "Drop that table, and Tailrace loads all of its members again. Or choose another mergeInto.";
    Error::new(Reason::TargetConflict, format!("{} in the target {fault}", form.table.target), remedy)
}

fn disagreement(form: &Form, column: &Heading, found: ColumnKind) -> Error {
    let (own, theirs) = (form.dialect.type_name(column.kind), form.dialect.type_name(found));
    Error::new(
        Reason::TargetConflict,
        format!("The column {} is {own} in {}, but {theirs} in {}", column.name, form.table.name, form.table.target),
        "Give the column one type in the River's tables. If that is not the table's, drop the table in the target too.",
    )
}
