//! Changes a warehouse table's columns. The steps go through the journal, so that a crash between two is recovered.

use std::sync::Arc;

use super::{
    Warehouse,
    alter::Alter,
    diverged,
    form::Form,
    journal::{Change, Pending, Step, Stored},
};
use crate::{
    model::{Result, Table},
    target::reload_plan::ExistingRows,
};

impl Warehouse {
    /// Creates the table or changes its columns. This takes effect at once, because DDL cannot wait for the commit.
    pub(super) async fn apply_column_changes(&mut self, table: &Table, existing_rows: ExistingRows) -> Result<()> {
        let (session, name) = (self.session.clone(), table.checkpoint_name());
        let (dialect, new) = (&session.dialect, Form::new(&session.dialect, Arc::new(table.clone())));
        let stored = self.journal()?.state.stored.get(&name).cloned();
        let old = stored.as_ref().map(|stored| Form::new(dialect, stored.built().clone()));
        let next = stored.map(|stored| Stored { built: Some(new.table.clone()), ..stored });
        let (actual, mut scratch) = (session.columns(&table.target).await?, Vec::new());

        let steps = match &actual {
            None if existing_rows == ExistingRows::Current => {
                return Err(diverged(format!("{} is missing from the target", table.target)));
            }
            None => session.create(&table.target, &dialect.create(&new.dml())).await.map(|()| Vec::new())?,
            Some(actual) if table.is_member() => self.member_steps(actual, old.as_ref(), &new, existing_rows).await?,
            Some(actual) => match Alter::new(&session, actual, old.as_ref(), &new, existing_rows)? {
                alter if !alter.is_needed() => Vec::new(),
                alter if alter.is_in_place()? => {
                    if let Some(rehearsal) = alter.rehearsal() {
                        session.number(&rehearsal).await?;
                    }
                    alter.steps()
                }
                alter => {
                    let [copy, spare] = [(); 2].map(|()| session.scratch(&self.prefix));
                    scratch = vec![copy.clone(), spare.clone()];
                    self.litter.extend(scratch.clone());
                    session.execute(&dialect.create_as(&copy, &alter.rows())).await?;
                    let rows = format!("SELECT * FROM {}", dialect.table(&copy));
                    vec![Step::rows(dialect.rebuild(&new.dml(), &rows, &spare))]
                }
            },
        };
        if !steps.is_empty() {
            let pending =
                Pending { name: name.clone(), attempt: fastrand::u64(..), steps, scratch, table: new.table, next };
            self.journal()?.write(vec![Change::Pend(pending.into())], Vec::new()).await?;
            self.finish(&name, false).await?;
        } else if old
            .is_some_and(|old| actual.is_none() || old.columns != new.columns || old.table.columns != table.columns)
        {
            self.journal()?.write(vec![Change::Set(name, next)], Vec::new()).await?;
        }
        Ok(())
    }
}
