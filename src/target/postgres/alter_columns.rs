//! Giving a table that exists the columns that it should have. Columns that users added are left alone.

use std::collections::HashMap;

use super::{
    Loading, Postgres,
    fields::{Field, Fill, fields, while_filling},
};
use crate::{
    model::{Error, Reason, Result, SchemaDiff, Table, TableName, metadata},
    postgres::{ident, qualified},
    target::reload_plan::ExistingRows,
};

impl Postgres {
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
        let rows = self.session.query(columns, &[&qualified(name)]).await.loading(new)?;
        let actual: HashMap<_, _> =
            rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect::<Result<_, _>>().loading(new)?;
        let is_inherited = |row: &&tokio_postgres::Row| row.try_get(2).unwrap_or(false);
        let inherited: Vec<String> = rows.iter().filter(is_inherited).filter_map(|row| row.try_get(0).ok()).collect();
        self.forget_definitions();
        self.vet(new).await?;
        let statements = if new.is_member() && *name == new.target {
            self.member_steps(actual, old, new, existing_rows).await?
        } else {
            let is_filling = *name != new.target && !actual.contains_key(metadata::LSN);
            let wanted = if is_filling { while_filling(new) } else { fields(new) };
            let alterations = alterations(actual, &inherited, &wanted, old, new, existing_rows).into_iter();
            alterations.map(|alteration| format!("ALTER TABLE {} {alteration}", qualified(name))).collect()
        };
        for statement in statements {
            let altered = self.session.batch_execute(&statement).await;
            let blocked = altered
                .as_ref()
                .is_err_and(|error| error.code().is_some_and(|code| ["2BP01", "0A000"].contains(&code.code())));
            altered.loading(new).map_err(|error| match blocked {
                true => Error::new(
                    Reason::TargetConflict,
                    error.cause,
                    "Drop what depends on the column, and make it again once the table has caught up.",
                ),
                false => error,
            })?;
        }
        self.recalculate(name, old, new).await
    }
}

/// `actual` is each column's type by name. The `inherited` ones got their values when they were added to the parent.
fn alterations(
    mut actual: HashMap<String, String>,
    inherited: &[String],
    wanted: &[Field],
    old: Option<&Table>,
    new: &Table,
    existing_rows: ExistingRows,
) -> Vec<String> {
    let (mut steps, mut renames) = (Vec::new(), Vec::new());
    let successor = |old: &Table, field: &Field| match field.fill {
        Fill::Data(position) => {
            SchemaDiff::between(old, new).successor(&old.columns[position]).map(|column| column.target.clone())
        }
        _ => wanted.iter().any(|same| same.name == field.name).then(|| field.name.clone()),
    };
    let earlier: Vec<_> =
        old.iter().flat_map(|old| fields(old).into_iter().map(|field| (successor(old, &field), field.name))).collect();
    for (successor, name) in &earlier {
        // On a reload a new column may take over a dropped one of its name, which spares the views on it.
        let taken_over = || {
            existing_rows != ExistingRows::Current
                && wanted.iter().any(|field| field.name == *name)
                && !earlier.iter().any(|other| other.0.as_ref() == Some(name))
        };
        match successor {
            Some(successor) if successor != name => {
                renames.extend(actual.remove(name).map(|sql_type| (name, successor, sql_type)))
            }
            None if !taken_over() && actual.remove(name).is_some() => steps.push(format!("DROP {}", ident(name))),
            _ => {}
        }
    }
    // By way of spare names, since columns may trade theirs.
    steps.extend(
        renames.iter().enumerate().map(|(number, (from, ..))| format!("RENAME {} TO _tailrace_{number}", ident(from))),
    );
    for (number, (_, to, sql_type)) in renames.into_iter().enumerate() {
        steps.push(format!("RENAME _tailrace_{number} TO {}", ident(to)));
        actual.insert(to.clone(), sql_type);
    }
    for field in wanted {
        let (column, sql_type) = (field.ident(), &field.sql_type);
        let is_new = existing_rows == ExistingRows::Current
            && !inherited.contains(&field.name)
            && !earlier.iter().any(|(successor, _)| successor.as_ref() == Some(&field.name));
        match (actual.get(&field.name), field.older_value(new)) {
            // Someone added it here first, without the source's values.
            (Some(_), older) if is_new => {
                steps.push(format!("ALTER {column} TYPE {sql_type} USING {}", older.as_deref().unwrap_or("NULL")))
            }
            (Some(same), _) if same == sql_type => {}
            (Some(_), _) if field.fill == Fill::Calculated => {
                steps.push(format!("ALTER {column} TYPE {sql_type} USING NULL"))
            }
            (Some(_), _) if existing_rows == ExistingRows::Current => {
                steps.push(format!("ALTER {column} TYPE {sql_type} USING {column}::{sql_type}"))
            }
            (Some(_), _) => steps.push(format!("ALTER {column} TYPE {sql_type} USING {column}::text::{sql_type}")),
            (None, None) => steps.push(format!("ADD {column} {sql_type}")),
            (None, Some(older)) => steps
                .extend([format!("ADD {column} {sql_type} DEFAULT {older}"), format!("ALTER {column} DROP DEFAULT")]),
        }
    }
    for column in new.columns.iter().filter(|column| column.is_dropped()) {
        if old.and_then(|old| SchemaDiff::between(old, new).predecessor(column)).is_some_and(|was| !was.is_dropped()) {
            steps.push(format!("ALTER {} DROP NOT NULL", ident(&column.target)));
        }
    }
    steps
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
        let steps = alterations(actual.collect(), &[], &fields(&new), Some(&old), &new, ExistingRows::Current);
        assert_eq!(steps, [r#"DROP "c2""#, r#"RENAME "c3" TO _tailrace_0"#, r#"RENAME _tailrace_0 TO "c2""#]);
    }
}
