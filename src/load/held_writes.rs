//! Writes rows that do not come from the File Zone, while the target is held at a position.
//!
//! They go through the applier's own connection. So they commit as a load does: with a later worker's fence, with a
//! warehouse's commit log, and with a `__loaded_at` after that of every earlier load.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot, watch};

use super::{
    checkpoints::{Checkpoints, EffectiveSchema},
    fitting::RowsPhase,
};
use crate::{
    model::{ChangeSet, Error, Reason, Result, Table, TypeSupport, testing::crash_point},
    target::{MergeAttempt, TableCheckpoint, TableMerge, TableRole, Target},
};

pub(super) enum HeldWrite {
    Merge(Arc<Table>, ChangeSet, MergeAttempt),
    Commit,
}

pub(super) type WriteRequest = (HeldWrite, oneshot::Sender<Result<()>>);

pub(super) struct HeldWriter<'a> {
    pub target: &'a mut dyn Target,
    pub checkpoints: &'a watch::Sender<Checkpoints>,
    pub support: TypeSupport,
    pub has_begun: bool,
}

/// The error of a write for which a decimal column had to be widened. The writes so far are rolled back, and the
/// requester should start again.
pub fn column_widened_error() -> Error {
    Error::new(
        Reason::TableChanged,
        "A decimal column in the target was widened for the rows to be written",
        "Try again.",
    )
}

impl HeldWriter<'_> {
    /// Serves requests until the hold is released or one of them fails, and rolls back what was not committed. An error
    /// means that the loader needs a new connection.
    pub async fn serve(mut self, requests: &mut mpsc::Receiver<WriteRequest>) -> Result<()> {
        while let Some((write, reply)) = requests.recv().await {
            let outcome = match write {
                HeldWrite::Merge(table, changes, attempt) => self.merge(&table, &changes, attempt).await?,
                HeldWrite::Commit => self.commit().await?,
            };
            let has_failed = outcome.is_err();
            reply.send(outcome).ok();
            if has_failed {
                break;
            }
        }
        if self.has_begun { self.target.rollback().await } else { Ok(()) }
    }

    /// The inner result is the requester's, here and below.
    async fn merge(&mut self, table: &Arc<Table>, changes: &ChangeSet, attempt: MergeAttempt) -> Result<Result<()>> {
        let mut fitted = EffectiveSchema::all_columns(table);
        let is_retyped = match fitted.fit(changes, RowsPhase::Later, self.support) {
            Ok(is_retyped) => is_retyped,
            Err(error) => return Ok(Err(error)),
        };
        if fitted.table != *table {
            return self.store_types(&fitted.table, is_retyped).await;
        }
        self.ensure_begun().await?;
        Ok(self.target.merge(&[TableMerge { table, changes, attempt }]).await.map_err(|failure| failure.error))
    }

    /// Gives the table the stored types of `fitted`. Columns change only before a transaction's rows do, so this takes a
    /// transaction of its own.
    async fn store_types(&mut self, fitted: &Table, is_retyped: bool) -> Result<Result<()>> {
        let old = self.checkpoints.borrow().find(TableRole::Live, fitted).cloned();
        let old = old.ok_or_else(|| Error::internal("a held table has no checkpoint"))?;
        let table = Arc::new(Table { columns: fitted.columns.clone(), ..(*old.table).clone() });
        let new = TableCheckpoint { table, ..old.clone() };
        if std::mem::take(&mut self.has_begun) {
            self.target.rollback().await?;
        }
        self.ensure_begun().await?;
        if is_retyped && let Err(error) = self.target.alter_columns(TableRole::Live, &old.table, &new.table).await {
            return Ok(Err(error));
        }
        self.target.replace_checkpoint(Some(&old), Some(&new)).await?;
        if let Err(error) = self.commit().await? {
            return Ok(Err(error));
        }
        self.checkpoints.send_modify(|checkpoints| drop(checkpoints.live.insert(new.table.checkpoint_name(), new)));
        Ok(Err(column_widened_error()))
    }

    async fn ensure_begun(&mut self) -> Result<()> {
        if !self.has_begun {
            self.target.begin().await?;
            self.has_begun = true;
        }
        Ok(())
    }

    async fn commit(&mut self) -> Result<Result<()>> {
        if !self.has_begun {
            return Ok(Ok(()));
        }
        if let Some((_, error)) = self.target.check_before_commit().await? {
            return Ok(Err(error));
        }
        crash_point("hold.before_commit");
        self.target.commit().await?;
        self.has_begun = false;
        Ok(Ok(()))
    }
}
