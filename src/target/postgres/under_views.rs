//! Drops, retypes and hides columns that views use. PostgreSQL refuses the first two, and a materialized view keeps its
//! own copy of the values.
//!
//! The views may belong to a role whose objects the loader cannot alter. So each change is tried in a savepoint, and has
//! a fallback that needs only the ownership of the table. The connection must not interleave other work with these.

use std::{
    collections::BTreeSet,
    sync::{MutexGuard, PoisonError},
};

use super::{
    LoadContext, Postgres,
    fields::fields,
    views::{Use, View, names},
};
use crate::{
    model::{Column, Error, Reason, Result, Table, TableName},
    postgres::{ident, qualified},
};

/// A dropped column that a view still uses stays in the table under a name that starts with this.
pub const RETIRED_PREFIX: &str = "__dropped_";

/// What the open transaction has done to views.
#[derive(Default)]
pub struct ViewChanges {
    /// The materialized views to refresh once their table has its new rows.
    stale: BTreeSet<String>,
    pub notices: Vec<(TableName, String)>,
}

/// Returns the target names of the columns of `old` that hold values which `new` hides, or that may be calculated from
/// such values.
fn hidden_columns(old: &Table, new: &Table) -> Vec<String> {
    let kept = old.columns.iter().filter(|column| column.is_dropped() && new.hides(old, column));
    let mut names: Vec<_> = new.newly_hidden(old).into_iter().chain(kept).map(|column| column.target.clone()).collect();
    if !names.is_empty() {
        names.extend(old.shaping.calculated.iter().map(|column| column.target.clone()));
    }
    names
}

impl Postgres {
    pub(super) fn view_changes(&self) -> MutexGuard<'_, ViewChanges> {
        self.view_changes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn notify(&self, table: &Table, message: String) {
        self.view_changes().notices.push((table.name.clone(), message));
    }

    /// Runs statements, and undoes them if the server refuses one. Returns the server's message in that case.
    async fn attempt(&self, table: &Table, statements: &str) -> Result<Option<String>> {
        let outcome = self.session.batch_execute(&format!("SAVEPOINT attempt; {statements}; RELEASE attempt")).await;
        // A lock timeout, a deadlock or a lack of resources says nothing about the next try.
        let is_permanent = |code: &str| !["40", "53", "55P03", "57"].iter().any(|class| code.starts_with(class));
        match outcome.as_ref().err().and_then(|error| error.as_db_error()) {
            Some(error) if is_permanent(error.code().code()) => {
                self.run(table, "ROLLBACK TO attempt; RELEASE attempt").await?;
                Ok(Some(error.message().to_owned()))
            }
            _ => outcome.load_context(table).map(|()| None),
        }
    }

    async fn type_of(&self, table: &Table, column: &str) -> Result<String> {
        let select = "SELECT format_type(atttypid, atttypmod) FROM pg_attribute
                      WHERE attrelid = to_regclass($1) AND attname::text = $2";
        self.session.query_one_scalar(select, &[&qualified(&table.target), &column]).await.load_context(table)
    }

    /// Drops a column that `views` use. They keep their own column, which is NULL from then on.
    pub(super) async fn drop_under_views(&self, table: &Table, column: &str, views: &[View]) -> Result<()> {
        let alter = format!("ALTER TABLE {}", qualified(&table.target));
        let null = format!("NULL::{}", self.type_of(table, column).await?);
        // The new name frees the old one, and shows where each view's query refers to the column.
        let retired = format!("{RETIRED_PREFIX}{:08x}", fastrand::u32(..));
        self.run(table, &format!("{alter} RENAME {} TO {retired}", ident(column))).await?;
        for view in self.views_on(table, Use::Column(&retired)).await?.iter().filter(|view| view.is_direct) {
            if let Some(replace) = view.replace_column(&retired, &null) {
                self.attempt(table, &replace).await?;
            }
        }
        let mut message =
            format!("The column {column} of {} was removed. It now reads as NULL in {}.", table.target, names(views));
        if self.attempt(table, &format!("{alter} DROP {retired}")).await?.is_some() {
            self.drop_row_index(&table.target, table).await?;
            let rows = &self.definition(table).await?.relation;
            let clear = format!(
                "{alter} ALTER {retired} DROP NOT NULL, ALTER {retired} DROP DEFAULT;
                 UPDATE {rows} SET {retired} = NULL WHERE num_nulls({retired}) = 0"
            );
            self.run(table, &clear).await?;
            message += &format!(" The table keeps an empty column {retired} for the views that Tailrace cannot alter.");
        }
        self.notify(table, message);
        Ok(())
    }

    /// Drops a column that [`Postgres::drop_under_views`] had to leave, unless a view still uses it.
    pub(super) async fn drop_retired(&self, table: &Table, column: &str) -> Result<()> {
        self.attempt(table, &format!("ALTER TABLE {} DROP {}", qualified(&table.target), ident(column))).await.map(drop)
    }

    /// Runs a statement that changes the type of a column that `views` use, and creates them again around it.
    pub(super) async fn retype_under_views(
        &self,
        old: Option<&Table>,
        table: &Table,
        column: &str,
        statement: &str,
        views: &[View],
    ) -> Result<()> {
        let Some(refusal) = self.recreate_around(table, statement, views).await? else {
            self.view_changes().stale.extend(views.iter().filter(|view| view.has_rows).map(|view| view.name.clone()));
            let message = format!(
                "The column {column} of {} has a new type, so Tailrace created {} again.",
                table.target,
                names(views)
            );
            self.notify(table, message);
            return Ok(());
        };
        // A view must not keep a column from being hidden. This is a reload, which writes the new column's values.
        let hides = |own: &Column| {
            old.is_some_and(|old| {
                table.newly_hidden(old).into_iter().any(|hidden| table.matching_column(old, hidden) == Some(own))
            })
        };
        let mut columns = table.columns.iter().zip(fields(table)).filter(|_| !table.is_member());
        if let Some((_, field)) = columns.find(|(own, _)| own.target == column && hides(own)) {
            self.drop_under_views(table, column, views).await?;
            let add = format!("ALTER TABLE {} ADD {} {}", qualified(&table.target), field.ident(), field.sql_type);
            return self.run(table, &add).await;
        }
        let cause = format!(
            "The column {column} of {} needs a new type, and Tailrace could not create {} again for it: {refusal}",
            table.target,
            names(views)
        );
        let remedy = format!(
            "Drop those views, and create them again once the table has caught up. If another role owns them, you can \
             instead make {} a member of that role.",
            self.quoted_user
        );
        Err(Error::new(Reason::TargetConflict, cause, remedy))
    }

    /// Returns why it is not possible, if so.
    async fn recreate_around(&self, table: &Table, statement: &str, views: &[View]) -> Result<Option<String>> {
        let mut statements: Vec<_> = views.iter().rev().map(View::drop_statement).chain([statement.into()]).collect();
        for view in views {
            let Some(create) = self.create_statements(table, view).await? else {
                return Ok(Some(format!("{} would lose its triggers, rules, defaults or security labels", view.name)));
            };
            statements.push(create);
        }
        self.attempt(table, &statements.join("; ")).await
    }

    /// Finds the materialized views that hold values which `new` hides. Call it before the table changes, and
    /// [`Postgres::refresh_stale_views`] afterwards.
    pub(super) async fn prepare_views_for_hiding(&self, old: &Table, new: &Table) -> Result<()> {
        let hidden = hidden_columns(old, new);
        if hidden.is_empty() {
            return Ok(());
        }
        let is_stuck = |view: &View| view.has_rows && !view.may_refresh;
        // The column of a `mergeInto` also has the other members' values.
        for column in hidden.iter().filter(|_| !new.is_member()) {
            let views = self.views_on(new, Use::Column(column)).await?;
            if views.iter().any(is_stuck) && !self.has_other_dependents(new, column, &views).await? {
                self.drop_with_views(new, column, &views).await?;
            }
        }
        let views = self.views_on(new, Use::Values(&hidden)).await?;
        if let Some(View { name, .. }) = views.iter().find(|view| is_stuck(view)) {
            let cause =
                format!("{name} holds values of {} that are now hidden, and Tailrace may not refresh it", new.target);
            let remedy = format!(
                "As its owner, run REFRESH MATERIALIZED VIEW {name} WITH NO DATA, and refresh it again once the table \
                 has caught up."
            );
            return Err(Error::new(Reason::TargetConflict, cause, remedy));
        }
        self.view_changes().stale.extend(views.into_iter().filter(|view| view.has_rows).map(|view| view.name));
        Ok(())
    }

    /// Whether anything but a view, such as a policy or an index, would be dropped with the column and these views.
    async fn has_other_dependents(&self, table: &Table, column: &str, views: &[View]) -> Result<bool> {
        let dependents = "
            SELECT FROM pg_depend LEFT JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
            WHERE refclassid = 'pg_class'::regclass AND classid <> 'pg_rewrite'::regclass
              AND (refobjid = to_regclass($1) AND attname::text = $2 OR refobjid = ANY ($3) AND deptype = 'n')
              AND NOT EXISTS (SELECT FROM pg_class WHERE oid = objid AND relname LIKE '\\_tailrace\\_rows\\_%')";
        let oids: Vec<_> = views.iter().map(|view| view.oid).collect();
        Ok(self.session.execute(dependents, &[&qualified(&table.target), &column, &oids]).await.load_context(table)?
            > 0)
    }

    /// Replaces a column with an empty one. That is the only way in which the table's owner can take the values out of
    /// another role's materialized view.
    async fn drop_with_views(&self, table: &Table, column: &str, views: &[View]) -> Result<()> {
        let (name, sql_type) = (qualified(&table.target), self.type_of(table, column).await?);
        self.run(table, &format!("ALTER TABLE {name} DROP {0} CASCADE, ADD {0} {sql_type}", ident(column))).await?;
        for view in views {
            let message = format!(
                "Dropped the view {}, because the column {column} of {} is now hidden, and a materialized view that \
                 Tailrace may not refresh held its values. Create it again. Its query was: {}",
                view.name,
                table.target,
                view.query.split_whitespace().collect::<Vec<_>>().join(" ")
            );
            self.notify(table, message);
        }
        Ok(())
    }

    pub(super) async fn refresh_stale_views(&self, table: &Table) -> Result<()> {
        if self.view_changes().stale.is_empty() {
            return Ok(());
        }
        for View { name, .. } in self.views_on(table, Use::Any).await? {
            if !self.view_changes().stale.remove(&name) {
                continue;
            }
            // The user's functions may depend on the `search_path`.
            let refresh = format!("REFRESH MATERIALIZED VIEW {name}");
            if self.session.with_default_search_path(self.attempt(table, &refresh)).await?.is_some() {
                self.run(table, &format!("{refresh} WITH NO DATA")).await?;
                let message = format!(
                    "Emptied {name}, because its query fails on the new columns of {}. Correct it, and refresh it.",
                    table.target
                );
                self.notify(table, message);
            }
        }
        Ok(())
    }
}
