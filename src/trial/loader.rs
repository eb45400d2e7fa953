//! Loads rows into a target with the calls that a worker makes, in the same order and on the same two connections.

use std::{future::poll_fn, sync::Arc, task::Poll};

use super::{
    check_failed,
    script::{Interruption, Row, encode},
};
use crate::{
    load::fold,
    model::{
        BatchId, ChangeMetadata, ChangeSet, Connector, Error, Generation, OnExistingTable, Op, Position, Reason,
        Result, Table, calendar::now_ms, testing::crash_point,
    },
    target::{self, LoaderIdentity, MergeAttempt, TableCheckpoint, TableMerge, TableReload, TableRole, Target},
};

/// How often an interrupted load is repeated while its first attempt keeps moving the checkpoint.
const MAX_REPEATS: u32 = 3;

pub struct Loader {
    connector: Connector,
    /// The id of the River that the target takes this loader for, and of that River's zone.
    river: String,
    epoch: BatchId,
    /// Numbers generations, changes, batches and positions alike.
    counter: i64,
    last_time_ms: i64,
    live: Option<Box<dyn Target>>,
    staging: Option<Box<dyn Target>>,
}

/// One load of changes, which moves a table from one checkpoint to the next.
struct Load<'a> {
    old: &'a TableCheckpoint,
    new: TableCheckpoint,
    changes: ChangeSet,
}

impl Loader {
    pub fn new(connector: Connector, river: String) -> Self {
        Self { connector, river, epoch: 0, counter: 1, last_time_ms: 0, live: None, staging: None }
    }

    /// Drops the connections, whatever they are doing. The next call opens new ones.
    pub fn disconnect(&mut self) {
        self.live = None;
        self.staging = None;
    }

    /// No two loads get the same time, since an `Scd2` table would take them for one transaction.
    fn next_time_ms(&mut self) -> i64 {
        self.last_time_ms = now_ms().max(self.last_time_ms + 1);
        self.last_time_ms
    }

    /// Opens the connections of a new worker, and returns the checkpoints that it finds.
    async fn reconnect(&mut self) -> Result<Vec<TableCheckpoint>> {
        self.disconnect();
        self.epoch += 1;
        let identity =
            |role| LoaderIdentity { river: self.river.clone(), zone: self.river.clone(), epoch: self.epoch, role };
        let mut live = target::connect(&self.connector).await?;
        let checkpoints = live.open(identity(TableRole::Live)).await?;
        let mut staging = target::connect(&self.connector).await?;
        staging.open(identity(TableRole::Staging)).await?;
        (self.live, self.staging) = (Some(live), Some(staging));
        Ok(checkpoints)
    }

    pub async fn connection(&mut self, role: TableRole) -> Result<&mut Box<dyn Target>> {
        if self.live.is_none() {
            self.reconnect().await?;
        }
        let connection = if role == TableRole::Live { &mut self.live } else { &mut self.staging };
        connection.as_mut().ok_or_else(|| Error::internal("a trial has no connection"))
    }

    /// Returns a checkpoint that lies after everything that was numbered so far.
    fn checkpoint(&mut self, role: TableRole, table: &Table) -> TableCheckpoint {
        self.counter += 1;
        TableCheckpoint {
            role,
            zone: self.river.clone(),
            table: Arc::new(table.clone()),
            ignored: Vec::new(),
            batch: self.counter as u64,
            position: Position(self.counter as u64),
        }
    }

    /// Starts a new generation of the table, stages its snapshot and reloads the live table from that.
    pub async fn snapshot(
        &mut self,
        old: Option<&TableCheckpoint>,
        table: &mut Table,
        rows: &[(Op, Row)],
    ) -> Result<TableCheckpoint> {
        table.generation = Generation(self.counter);
        self.counter += Generation::WIDTH;
        let table = &*table;
        let staged = self.checkpoint(TableRole::Staging, table);
        let metadata = ChangeMetadata::of_snapshot(table.generation, staged.position, self.next_time_ms());

        let staging = self.connection(TableRole::Staging).await?;
        staging.begin().await?;
        staging.check_name_available(table, OnExistingTable::Fail).await?;
        staging.create_staging(table).await?;
        if !rows.is_empty() {
            staging.fill_staging(table, &ChangeSet::of_snapshot(encode(&table.columns, rows, metadata)?)).await?;
        }
        staging.finish_staging(table, metadata).await?;
        staging.replace_checkpoint(None, Some(&staged)).await?;
        staging.commit().await?;
        crash_point("trial.staged");

        let new = TableCheckpoint { role: TableRole::Live, ..staged.clone() };
        let metadata = ChangeMetadata { order: table.generation.truncate_order(), ..metadata };
        let reload = TableReload { earlier: old.map(|old| &*old.table), table, metadata };
        let live = self.connection(TableRole::Live).await?;
        live.begin().await?;
        live.reload(&[reload], OnExistingTable::Fail).await.map_err(|failure| failure.error)?;
        live.replace_checkpoint(Some(&staged), None).await?;
        live.replace_checkpoint(old, Some(&new)).await?;
        check_before_commit(&mut **live).await?;
        live.commit().await?;
        Ok(new)
    }

    /// Gives the live table the columns of `table`, and applies the changes.
    pub async fn load(
        &mut self,
        old: &TableCheckpoint,
        table: &Table,
        changes: &[(Op, Row)],
        interruption: Option<Interruption>,
    ) -> Result<TableCheckpoint> {
        let metadata = ChangeMetadata {
            transaction: Some(self.counter),
            order: self.counter,
            position: Position(self.counter as u64),
            time_us: self.next_time_ms() * 1000,
        };
        self.counter += changes.len() as i64;
        let changes = fold(table, vec![encode(&table.columns, changes, metadata)?], Position::START..Position::MAX);
        let load = Load { old, new: self.checkpoint(TableRole::Live, table), changes };
        let live = self.connection(TableRole::Live).await?;
        load.prepare(&mut **live).await?;
        crash_point("trial.before_commit");
        match interruption {
            None => live.commit().await?,
            Some(Interruption::BeforeCommit) => self.recover(&load, Some(false)).await?,
            Some(Interruption::InCommit(waits)) => {
                let outcome = abandon_after(waits, live.commit()).await.transpose()?;
                self.recover(&load, outcome.map(|()| true)).await?;
            }
            Some(Interruption::AfterCommit) => {
                live.commit().await?;
                self.recover(&load, Some(true)).await?;
            }
            Some(Interruption::Stalled) => {
                let stalled = self.live.take();
                self.recover(&load, Some(false)).await?;
                if let Some(mut stalled) = stalled {
                    // It may fail in any way. What matters is that the table does not get the rows twice.
                    stalled.commit().await.ok();
                }
            }
        }
        Ok(load.new)
    }

    /// Does what a new worker does: reads the table's checkpoint, and repeats the load unless that covers it.
    async fn recover(&mut self, load: &Load<'_>, was_committed: Option<bool>) -> Result<()> {
        let mut repeats = 0;
        loop {
            let checkpoints = self.reconnect().await?;
            let is_committed = checkpoints.contains(&load.new);
            if is_committed == checkpoints.contains(load.old) || was_committed == Some(!is_committed) {
                return Err(check_failed("A new connection did not find the checkpoint that was last committed"));
            }
            if is_committed {
                return Ok(());
            }
            let live = self.connection(TableRole::Live).await?;
            match async {
                load.prepare(&mut **live).await?;
                live.commit().await
            }
            .await
            {
                // A request of the interrupted commit has arrived after the checkpoint was read.
                Err(error) if error.reason == Reason::PositionMoved && repeats < MAX_REPEATS => repeats += 1,
                outcome => return outcome,
            }
        }
    }
}

impl Load<'_> {
    /// Does everything but commit.
    async fn prepare(&self, live: &mut dyn Target) -> Result<()> {
        let Self { old, new, changes } = self;
        let is_altered = old.table != new.table;
        live.begin().await?;
        if is_altered {
            live.alter_columns(TableRole::Live, &old.table, &new.table).await?;
        }
        let merge = TableMerge { table: &new.table, changes, attempt: MergeAttempt::First };
        live.merge(&[merge]).await.map_err(|failure| failure.error)?;
        if is_altered {
            live.replace_checkpoint(Some(old), Some(new)).await?;
        } else {
            live.advance_checkpoints(&[old], new.batch, new.position).await?;
        }
        check_before_commit(live).await
    }
}

async fn check_before_commit(live: &mut dyn Target) -> Result<()> {
    live.check_before_commit().await?.map_or(Ok(()), |(_, error)| Err(error))
}

/// Drops the future when it waits for the nth time. Counting waits reaches the same stage however fast the target is.
async fn abandon_after<F: Future + Unpin>(mut waits: usize, mut future: F) -> Option<F::Output> {
    poll_fn(move |context| match std::pin::Pin::new(&mut future).poll(context) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending if waits <= 1 => Poll::Ready(None),
        Poll::Pending => {
            waits -= 1;
            Poll::Pending
        }
    })
    .await
}
