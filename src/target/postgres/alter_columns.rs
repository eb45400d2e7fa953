//! Applies schema changes to an existing table. Columns that users added are left alone.

use std::collections::HashMap;

use super::{
    LoadContext, Postgres,
    fields::{Field, FieldContent, fields, member_filter_sql, staging_fields},
    under_views::RETIRED_PREFIX,
    views::Use,
};
use crate::{
    model::{Error, Reason, Result, SchemaDiff, Table, TableName, metadata},
    postgres::{ident, qualified},
    target::reload_plan::ExistingRows,
};

/// One step of a schema change. A view can be in the way of the first two kinds.
#[derive(Debug, PartialEq)]
pub enum Alteration {
    Drop(String),
    /// The column, and what follows `TYPE`.
    Retype(String, String),
    /// Any other clause of ALTER TABLE.
    Clause(String),
    /// The assignments of an UPDATE of the table's own rows.
    Update(String),
}

impl Alteration {
    fn statement(&self, name: &TableName, table: &Table) -> String {
        let name = qualified(name);
        match self {
            Self::Drop(column) => format!("ALTER TABLE {name} DROP {}", ident(column)),
            Self::Retype(column, new_type) => format!("ALTER TABLE {name} ALTER {} TYPE {new_type}", ident(column)),
            Self::Clause(clause) => format!("ALTER TABLE {name} {clause}"),
            Self::Update(assignments) => {
                format!("UPDATE {name} t SET {assignments} WHERE {}", member_filter_sql(table))
            }
        }
    }
}

impl Postgres {
    pub(super) async fn alter_live_table(&self, old: &Table, new: &Table) -> Result<()> {
        self.prepare_views_for_hiding(old, new).await?;
        self.apply_column_changes(&new.target, Some(old), new, ExistingRows::Current).await?;
        self.refresh_stale_views(new).await
    }

    pub(super) async fn apply_column_changes(
        &self,
        name: &TableName,
        old: Option<&Table>,
        new: &Table,
        existing_rows: ExistingRows,
    ) -> Result<()> {
        let columns = "
            SELECT attname::text, format_type(atttypid, atttypmod), attinhcount > 0 FROM pg_attribute
            WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped";
        let rows = self.session.query(columns, &[&qualified(name)]).await.load_context(new)?;
        let actual: HashMap<_, _> = rows
            .iter()
            .map(|row| Ok((row.try_get(0)?, row.try_get(1)?)))
            .collect::<Result<_, _>>()
            .load_context(new)?;
        let is_inherited = |row: &&tokio_postgres::Row| row.try_get(2).unwrap_or(false);
        let inherited: Vec<String> = rows.iter().filter(is_inherited).filter_map(|row| row.try_get(0).ok()).collect();
        self.clear_definitions();
        self.check_expressions(new).await?;
        let is_live = *name == new.target;
        let is_retired = |name: &&String| name.starts_with(RETIRED_PREFIX) && !is_column_of(name, old, new);
        let retired: Vec<_> = actual.keys().filter(is_retired).cloned().collect();
        let steps = if new.is_member() && is_live {
            self.member_alterations(actual, old, new, existing_rows).await?
        } else {
            let is_unfinished_staging = !is_live && !actual.contains_key(metadata::LSN);
            let wanted = if is_unfinished_staging { staging_fields(new) } else { fields(new) };
            alterations(actual, &inherited, &wanted, old, new, existing_rows)
        };
        if existing_rows != ExistingRows::Current && !steps.is_empty() {
            // A reload can give a column a type that has no hash function, and then every insert would fail.
            self.drop_row_index(name, new).await?;
        }
        for column in retired.iter().filter(|_| !steps.is_empty()) {
            self.drop_retired(new, column).await?;
        }
        for step in steps {
            self.run_alteration(name, old, new, step).await?;
        }
        self.recalculate(name, old, new).await?;
        if is_live && existing_rows != ExistingRows::Discarded && old.is_some_and(|old| new.changes_values_of(old)) {
            let (rows, own) = (&self.definition(new).await?.relation, member_filter_sql(new));
            self.run(new, &format!("UPDATE {rows} t SET {} = now() WHERE {own}", metadata::LOADED_AT)).await?;
        }
        Ok(())
    }

    async fn run_alteration(&self, name: &TableName, old: Option<&Table>, new: &Table, step: Alteration) -> Result<()> {
        let statement = step.statement(name, new);
        if let Alteration::Drop(column) | Alteration::Retype(column, _) = &step
            && *name == new.target
        {
            let views = self.views_on(new, Use::Column(column)).await?;
            match step {
                _ if views.is_empty() => {}
                Alteration::Drop(_) => return self.drop_under_views(new, column, &views).await,
                _ => return self.retype_under_views(old, new, column, &statement, &views).await,
            }
        }
        let altered = self.session.batch_execute(&statement).await;
        // PostgreSQL gives these codes when another object, such as a policy, depends on the column.
        let has_dependents = altered
            .as_ref()
            .is_err_and(|error| error.code().is_some_and(|code| ["2BP01", "0A000"].contains(&code.code())));
        match altered.load_context(new) {
            Err(error) if has_dependents => {
                let remedy = "Drop what depends on the column, and create it again once the table has caught up.";
                Err(Error::new(Reason::TargetConflict, error.cause, remedy))
            }
            result => result,
        }
    }
}

fn is_column_of(name: &str, old: Option<&Table>, new: &Table) -> bool {
    old.into_iter().chain([new]).flat_map(fields).any(|field| field.name == name)
}

/// Returns the steps that give the table the `wanted` fields, in the order in which they must run.
///
/// `actual` maps each existing column to its type. The `inherited` columns were filled when the parent got them.
fn alterations(
    mut actual: HashMap<String, String>,
    inherited: &[String],
    wanted: &[Field],
    old: Option<&Table>,
    new: &Table,
    existing_rows: ExistingRows,
) -> Vec<Alteration> {
    use Alteration::Clause;
    let mut clauses = Vec::new();
    let mut renames = Vec::new();
    let successor = |old: &Table, field: &Field| match field.content {
        FieldContent::Data(index) => {
            SchemaDiff::between(old, new).successor(&old.columns[index]).map(|column| column.target.clone())
        }
        _ => wanted.iter().any(|same| same.name == field.name).then(|| field.name.clone()),
    };
    let earlier: Vec<_> =
        old.iter().flat_map(|old| fields(old).into_iter().map(|field| (successor(old, &field), field.name))).collect();
    for (successor, name) in &earlier {
        // On a reload, a new column can reuse a dropped column of the same name, so that views on it keep working.
        let is_reused = || {
            existing_rows != ExistingRows::Current
                && wanted.iter().any(|field| field.name == *name)
                && !earlier.iter().any(|other| other.0.as_ref() == Some(name))
        };
        match successor {
            Some(successor) if successor != name => {
                if let Some(sql_type) = actual.remove(name) {
                    renames.push((name, successor, sql_type));
                }
            }
            None if !is_reused() && actual.remove(name).is_some() => clauses.push(Alteration::Drop(name.clone())),
            _ => {}
        }
    }
    // The renames go through temporary names, because two columns may swap names.
    clauses.extend(
        renames
            .iter()
            .enumerate()
            .map(|(number, (from, ..))| Clause(format!("RENAME {} TO _tailrace_{number}", ident(from)))),
    );
    for (number, (_, to, sql_type)) in renames.into_iter().enumerate() {
        clauses.push(Clause(format!("RENAME _tailrace_{number} TO {}", ident(to))));
        actual.insert(to.clone(), sql_type);
    }
    for field in wanted {
        let (column, sql_type) = (field.ident(), &field.sql_type);
        let is_new = existing_rows == ExistingRows::Current
            && !inherited.contains(&field.name)
            && !earlier.iter().any(|(successor, _)| successor.as_ref() == Some(&field.name));
        let retype = |using: &str| Alteration::Retype(field.name.clone(), format!("{sql_type} USING {using}"));
        match (actual.get(&field.name), field.value_in_older_rows(new)) {
            // A user added the column to the target first, so it does not have the source's values.
            (Some(_), older) if is_new => clauses.push(retype(older.as_deref().unwrap_or("NULL"))),
            (Some(same), _) if same == sql_type => {}
            (Some(_), _) if field.content == FieldContent::Calculated => clauses.push(retype("NULL")),
            (Some(_), _) if existing_rows == ExistingRows::Current => {
                clauses.push(retype(&format!("{column}::{sql_type}")))
            }
            (Some(_), _) => clauses.push(retype(&format!("{column}::text::{sql_type}"))),
            (None, None) => clauses.push(Clause(format!("ADD {column} {sql_type}"))),
            (None, Some(older)) => clauses.extend(
                [format!("ADD {column} {sql_type} DEFAULT {older}"), format!("ALTER {column} DROP DEFAULT")]
                    .map(Clause),
            ),
        }
    }
    for column in new.columns.iter().filter(|column| column.is_dropped()) {
        if old.and_then(|old| SchemaDiff::between(old, new).predecessor(column)).is_some_and(|was| !was.is_dropped()) {
            clauses.push(Clause(format!("ALTER {} DROP NOT NULL", ident(&column.target))));
        }
    }
    clauses
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ColumnKind;

    #[test]
    fn a_dropped_name_is_free_before_a_rename_takes_it_and_a_users_column_stays() {
        let old = Table::sample(&[ColumnKind::Text; 3], 1);
        let mut new = old.clone();
        new.columns.remove(1);
        new.columns[1].target = "c2".into();
        let actual =
            fields(&old).into_iter().map(|field| (field.name, field.sql_type)).chain([("mine".into(), "text".into())]);
        let clauses = alterations(actual.collect(), &[], &fields(&new), Some(&old), &new, ExistingRows::Current);
        let renames = [r#"RENAME "c3" TO _tailrace_0"#, r#"RENAME _tailrace_0 TO "c2""#];
        assert_eq!(clauses[0], Alteration::Drop("c2".into()));
        assert_eq!(clauses[1..], renames.map(|clause| Alteration::Clause(clause.into())));
    }
}
