//! Writes rows that do not come from the File Zone, while the target is held at a position.
//!
//! They go through the applier's own connection. So they commit as a load does: with a later worker's fence, with a
//! warehouse's commit log, and with a `__loaded_at` after that of every earlier load.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use crate::{
    model::{ChangeSet, Result, Table, testing::crash_point},
    target::{MergeAttempt, TableMerge, Target},
};

pub(super) enum HeldWrite {
    Merge(Arc<Table>, ChangeSet, MergeAttempt),
    Commit,
}

pub(super) type WriteRequest = (HeldWrite, oneshot::Sender<Result<()>>);

/// Serves requests until the hold is released or one of them fails, and rolls back what was not committed. An error
/// means that the loader needs a new connection.
pub(super) async fn serve(target: &mut dyn Target, requests: &mut mpsc::Receiver<WriteRequest>) -> Result<()> {
    let mut has_begun = false;
    while let Some((write, reply)) = requests.recv().await {
        let outcome = match write {
            HeldWrite::Merge(table, changes, attempt) => {
                if !has_begun {
                    target.begin().await?;
                    has_begun = true;
                }
                let merge = TableMerge { table: &table, changes: &changes, attempt };
                target.merge(&[merge]).await.map_err(|failure| failure.error)
            }
            HeldWrite::Commit if !has_begun => Ok(()),
            HeldWrite::Commit => match target.check_before_commit().await? {
                Some((_, error)) => Err(error),
                None => {
                    crash_point("hold.before_commit");
                    target.commit().await?;
                    has_begun = false;
                    Ok(())
                }
            },
        };
        let has_failed = outcome.is_err();
        reply.send(outcome).ok();
        if has_failed {
            break;
        }
    }
    if has_begun { target.rollback().await } else { Ok(()) }
}
