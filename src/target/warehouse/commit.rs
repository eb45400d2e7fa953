//! Making prepared loads take effect, and finishing what a crash or a refusal left pending.

use futures::{StreamExt, stream};
use uuid::Uuid;

use super::{
    Warehouse, explain,
    journal::{Change, Pending, Step, moved},
    session::{AT_ONCE, Session, patiently},
};
use crate::model::{Error, Reason, Result, TableName, testing::crash_point};

/// Of a transaction's statements, those that are left for the journal.
const JOURNAL_STATEMENTS: usize = 8;

impl Warehouse {
    /// Works out every load. Returns the first table for which that fails.
    pub(super) async fn prepare(&mut self) -> Option<(TableName, Error)> {
        let mut preparing = Vec::new();
        for load in self.loads.values_mut() {
            preparing.push(async move {
                let error = load.prepare().await.err()?;
                Some((load.form.table.target.clone(), explain(&load.form.table)(error)))
            });
        }
        let failures: Vec<_> = stream::iter(preparing).buffer_unordered(AT_ONCE).collect().await;
        failures.into_iter().flatten().next()
    }

    pub(super) async fn take_effect(&mut self) -> Result<()> {
        if let Some((_, error)) = self.prepare().await {
            return Err(error);
        }
        let (mut works, mut drafts) = (Vec::new(), std::mem::take(&mut self.drafts));
        let mut positions = std::mem::take(&mut self.moves);
        for (name, load) in std::mem::take(&mut self.loads) {
            self.litter.extend(load.scratch.iter().cloned());
            let Some(step) = load.step.flatten() else { continue };
            // A repair has no journal, and moves no position.
            let Some(journal) = &self.journal else {
                self.session.script(&step.statements).await?;
                continue;
            };
            let mut next = drafts.remove(&name).unwrap_or_else(|| journal.state.stored.get(&name).cloned());
            if let (Some(next), Some(position)) = (&mut next, positions.remove(&name)) {
                (next.batch, next.lsn) = position;
            }
            let (attempt, table) = (fastrand::u64(..), load.form.table);
            works.push(Pending { name, attempt, steps: vec![step], scratch: load.scratch, table, next });
        }
        if self.journal.is_some() {
            let mut changes: Vec<_> = drafts.into_iter().map(|(name, stored)| Change::Set(name, stored)).collect();
            while let Some(&(batch, lsn)) = positions.values().next() {
                let names = positions.extract_if(.., |_, position| *position == (batch, lsn)).map(|(name, _)| name);
                changes.push(Change::Moved(names.collect(), batch, lsn));
            }
            changes.push(Change::Clock(self.now));
            // From here on they may be needed by whoever finishes.
            let litter = std::mem::take(&mut self.litter);
            match self.session.dialect.traits().transaction {
                Some(most) => self.in_transactions(works, changes, most - JOURNAL_STATEMENTS).await?,
                None => self.by_journal(works, changes).await?,
            }
            self.litter = litter;
        }
        self.tidy().await;
        Ok(())
    }

    /// As many tables at a time as a transaction takes.
    async fn in_transactions(&mut self, mut works: Vec<Pending>, mut changes: Vec<Change>, most: usize) -> Result<()> {
        loop {
            let mut total = 0;
            let fits = |work: &&Pending| {
                total += work.steps[0].statements.len();
                total <= most
            };
            let group = &works[..works.iter().take_while(fits).count()];
            let statements = group.iter().flat_map(|work| work.steps[0].statements.clone()).collect();
            let sets = group.iter().map(|work| Change::Set(work.name.clone(), work.next.clone()));
            match self.journal()?.write(changes.iter().cloned().chain(sets).collect(), statements).await {
                Ok(()) => drop((works.drain(..group.len()), changes.drain(..))),
                // The warehouse does not say for which table, so each must try alone.
                Err(error) if !group.is_empty() && is_refusal(&error) => return self.by_journal(works, changes).await,
                Err(error) => return Err(error),
            }
            if works.is_empty() {
                return Ok(());
            }
        }
    }

    async fn by_journal(&mut self, works: Vec<Pending>, mut changes: Vec<Change>) -> Result<()> {
        changes.extend(works.iter().map(|work| Change::Pend(work.clone().into())));
        self.journal()?.write(changes, Vec::new()).await?;
        if works.is_empty() {
            return Ok(());
        }
        crash_point("warehouse.decided");
        let mut outcomes = Vec::new();
        if self.journal()?.has_transactions() {
            for work in &works {
                outcomes.push(self.finish(&work.name, false).await);
            }
        } else {
            let performing: Vec<_> = works.iter().map(|work| perform(&self.session, work)).collect();
            // Members write to one table, where statements at the same time would conflict.
            let at_once = if works.iter().any(|work| work.table.is_member()) { 1 } else { AT_ONCE };
            outcomes = stream::iter(performing).buffered(at_once).collect().await;
            crash_point("warehouse.applied");
            let done = works.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_ok());
            self.journal()?.write(done.map(|(work, _)| Change::Stepped(work.name.clone())).collect(), vec![]).await?;
        }
        // Some tables have moved, so the loader must start afresh. The others then fail one by one.
        let failure = outcomes.into_iter().find_map(Result::err);
        failure.map_or(Ok(()), |error| {
            Err(if is_refusal(&error) { Error { cause: error.cause, ..moved() } } else { error })
        })
    }

    /// Runs a table's pending steps. With `doubt`, the first may have been tried before.
    pub(super) async fn finish(&mut self, name: &TableName, mut doubt: bool) -> Result<()> {
        let session = self.session.clone();
        while let Some(mut pending) = self.journal()?.state.pending.get(name).cloned() {
            let step = pending.steps[0].clone();
            let in_transaction = step.atomic && self.journal()?.has_transactions();
            let mut is_done = in_transaction;
            if std::mem::take(&mut doubt) && !in_transaction {
                for (number, statement) in step.statements.iter().enumerate() {
                    session.client.settle(statement, id(&pending, number)).await?;
                }
                pending.attempt = fastrand::u64(..);
                self.journal()?.write(vec![Change::Pend(pending.clone().into())], Vec::new()).await?;
                is_done = take_up(&session, &pending, &step).await?;
            }
            if !is_done {
                perform(&session, &pending).await?;
                crash_point("warehouse.stepped");
            }
            let statements = if in_transaction { step.statements } else { Vec::new() };
            self.journal()?.write(vec![Change::Stepped(name.clone())], statements).await?;
            self.litter.extend(pending.scratch);
        }
        Ok(())
    }

    /// Drops the staging tables that nothing needs any more.
    pub(super) async fn tidy(&mut self) {
        let mut litter = std::mem::take(&mut self.litter);
        litter.sort();
        litter.dedup();
        litter.retain(|table| self.journal.as_ref().is_none_or(|journal| !journal.state.needs(table)));
        self.session.discard(litter).await;
    }
}

/// Runs the first step.
async fn perform(session: &Session, pending: &Pending) -> Result<()> {
    for (number, statement) in pending.steps[0].statements.iter().enumerate() {
        match session.client.execute(statement, id(pending, number)).await {
            Err(error) if error.reason == Reason::ServerBusy => {
                patiently(|| session.client.execute(statement, Uuid::new_v4())).await?
            }
            outcome => outcome?,
        }
    }
    Ok(())
}

/// Makes ready to repeat a step. True if there is no need.
async fn take_up(session: &Session, pending: &Pending, step: &Step) -> Result<bool> {
    if let Some(undo) = &step.undo {
        session.execute(undo).await?;
    }
    let Some((name, present)) = &step.done_if else { return Ok(false) };
    let columns = session.columns(&pending.table.target).await?;
    Ok(columns.is_some_and(|columns| columns.iter().any(|column| session.same_name(&column.name, name)) == *present))
}

fn id(pending: &Pending, statement: usize) -> Uuid {
    Uuid::new_v5(&Uuid::from_u64_pair(pending.attempt, pending.steps.len() as u64), &statement.to_be_bytes())
}

/// Whether the warehouse works, and has said no.
pub fn is_refusal(error: &Error) -> bool {
    matches!(error.reason, Reason::StatementFailed | Reason::PermissionDenied | Reason::TableNotFound)
}
