//! Making, altering and taking over the tables that people read.

use std::sync::Arc;

use super::{
    Warehouse,
    alter::{Alter, Contents},
    diverged,
    form::Form,
    journal::{Change, Journal, Pending, Step, Stored, moved},
    load::Load,
};
use crate::{
    model::{ChangeMetadata, Error, KeptRows, OnExistingTable, Reason, Result, Table, TableName},
    target::TableRole,
};

impl Warehouse {
    /// Whether the table has rows of someone else that are to stay.
    pub(super) async fn adopts(&mut self, table: &Table, policy: OnExistingTable) -> Result<bool> {
        let target = &table.target;

        // Asked again, since the rows may be those of a member that was put in place meanwhile.
        if self.is_ours(target).await? || !self.holds_rows(target).await? || self.is_ours(target).await? {
            return Ok(false);
        }
        match policy {
            OnExistingTable::Fail => Err(Error::new(
                Reason::TableExists,
                format!("{target} in the target, where {} goes, has rows that this River did not load", table.name),
                "Set target.onExistingTable to Adopt or Replace, choose another target.schema or targetName, or drop that table.",
            )),
            policy => Ok(policy == OnExistingTable::Adopt),
        }
    }

    pub(super) async fn holds_rows(&self, target: &TableName) -> Result<bool> {
        let count = format!("SELECT count(*) FROM {}", self.session.dialect.table(target));
        Ok(self.session.columns(target).await?.is_some() && self.session.number(&count).await? > 0)
    }

    async fn is_ours(&mut self, target: &TableName) -> Result<bool> {
        Ok(match self.place {
            TableRole::Live => self.journal()?.state.knows(target),
            TableRole::Staging => {
                Journal::peek(&self.session, &self.journal_name(TableRole::Live)).await?.knows(target)
            }
        })
    }

    pub(super) async fn put_in_place(
        &mut self,
        table: &Table,
        policy: OnExistingTable,
        stamp: ChangeMetadata,
    ) -> Result<()> {
        let name = table.checkpoint_name();
        let is_this = |stored: &&Stored| stored.table.generation == table.generation && stored.lsn == stamp.position;
        if self.asides.stored.get(&name).filter(is_this).is_none() {
            self.asides = Journal::peek(&self.session, &self.journal_name(TableRole::Staging)).await?;
        }
        let segments = self.asides.stored.get(&name).filter(is_this).ok_or_else(moved)?.segments.clone();
        let adopts = self.adopts(table, policy).await?;
        if table.is_member() {
            self.clear_for_members(table, adopts).await?;
        }

        // A reload overrules what an earlier generation could not finish.
        let state = &self.journal()?.state;
        let stuck = state.pending.get(&name).filter(|pending| pending.table.generation != table.generation).cloned();
        if let Some(Pending { next, scratch, .. }) = stuck {
            let stored = state.stored.get(&name).cloned();
            // Its rows may be there in part, so the table must stay known as ours.
            let stored = stored.or(next.map(|next| Stored { zone: String::new(), ..next }));
            self.journal()?.write(vec![Change::Set(name.clone(), stored)], Vec::new()).await?;
            self.litter.extend(scratch);
        }
        self.catch_up(table).await?;

        let earlier = self.journal()?.state.stored.get(&name).map(|stored| stored.table.clone());
        let keep = KeptRows::of(earlier.as_deref(), table, policy, adopts);
        let contents = if keep == KeptRows::Nothing { Contents::Doomed } else { Contents::Kept };
        let existed = self.align(table, contents).await?;
        let mut load = self.new_load(table);
        load.scratch.extend(segments.iter().map(|segment| segment.name.clone()));
        let load = self.loads.entry(name).or_insert(load);
        load.install(&segments, if existed { keep } else { KeptRows::Nothing }, stamp).await
    }

    /// Gives the table its columns at once, since DDL cannot wait for the commit. Returns whether it was there.
    pub(super) async fn align(&mut self, table: &Table, contents: Contents) -> Result<bool> {
        let (session, name) = (self.session.clone(), table.checkpoint_name());
        let (dialect, new) = (&session.dialect, Form::new(&session.dialect, Arc::new(table.clone())));
        let stored = self.journal()?.state.stored.get(&name).cloned();
        let old = stored.as_ref().map(|stored| Form::new(dialect, stored.built().clone()));
        let next = stored.map(|stored| Stored { built: Some(new.table.clone()), ..stored });
        let (actual, mut scratch) = (session.columns(&table.target).await?, Vec::new());

        let steps = match &actual {
            None if contents == Contents::Current => {
                return Err(diverged(format!("{} is missing from the target", table.target)));
            }
            None => session.create(&table.target, &dialect.create(&new.dml())).await.map(|()| Vec::new())?,
            Some(actual) if table.is_member() => self.member_steps(actual, old.as_ref(), &new, contents).await?,
            Some(actual) => match Alter::new(&session, actual, old.as_ref(), &new, contents)? {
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
        Ok(actual.is_some())
    }

    /// Finishes what is pending for the table. If that has moved it, the loader must read the positions again.
    pub(super) async fn catch_up(&mut self, table: &Table) -> Result<()> {
        let name = table.checkpoint_name();
        if self.journal.as_ref().is_none_or(|journal| !journal.state.pending.contains_key(&name)) {
            return Ok(());
        }
        self.finish(&name, true).await?;
        Err(moved())
    }

    pub(super) async fn load_of(&mut self, table: &Table) -> Result<&mut Load> {
        let name = table.checkpoint_name();
        if !self.loads.contains_key(&name) {
            self.catch_up(table).await?;
            let stored = self.journal.as_ref().and_then(|journal| journal.state.stored.get(&name));
            if stored.is_some_and(|stored| stored.built().generation != table.generation) {
                return Err(diverged(format!("{} in the target has the columns of a reload", table.target)));
            }
        }
        let load = self.new_load(table);
        Ok(self.loads.entry(name).or_insert(load))
    }

    fn new_load(&self, table: &Table) -> Load {
        Load::new(&self.session, &self.prefix, Form::new(&self.session.dialect, Arc::new(table.clone())), self.now)
    }
}
