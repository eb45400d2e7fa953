//! Which commits other sessions can see.
//!
//! PostgreSQL streams a commit as soon as it is in the WAL, which is before other sessions can see its effects. With a
//! synchronous standby, that can be long before. So a position alone never shows that a query has seen a transaction.

use std::time::Duration;

use super::with_timeout;
use crate::{
    model::{ChangeMetadata, Position, Result},
    postgres::{Session, Side, SqlContext},
};

/// The transactions that one reading of the catalog has seen.
#[derive(Clone, Debug, Default)]
pub struct CatalogSnapshot {
    /// The end of the WAL just before the snapshot was taken.
    pub position: Position,
    /// No transaction from this id on had ended. Ids include their epoch.
    pub xmax: i64,
    /// The transactions before `xmax` that had not ended.
    pub in_progress: Vec<i64>,
}

impl CatalogSnapshot {
    pub fn has_seen(&self, commit: ChangeMetadata) -> bool {
        commit.position < self.position
            && commit.transaction.is_none_or(|id| id < self.xmax && !self.in_progress.contains(&id))
    }
}

/// Waits until new queries can see these streamed transactions.
pub async fn await_visible(session: &Session, transactions: &[i64]) -> Result<()> {
    let unseen = "SELECT FROM unnest($1::int8[]) id WHERE NOT txid_visible_in_snapshot(id, txid_current_snapshot())";
    let count_unseen =
        || async { session.execute(unseen, &[&transactions]).await.context(Side::Source, "wait for a commit") };
    while with_timeout(count_unseen()).await? > 0 {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_before_the_snapshot_is_unseen_until_its_transaction_has_ended() {
        let snapshot = CatalogSnapshot { position: Position(100), xmax: 10, in_progress: vec![8] };
        let has_seen = |(position, id)| {
            snapshot.has_seen(ChangeMetadata {
                transaction: Some(id),
                order: 0,
                position: Position(position),
                time_us: 0,
            })
        };
        assert_eq!([(99, 9), (99, 8), (99, 10), (100, 9)].map(has_seen), [true, false, false, false]);
    }
}
