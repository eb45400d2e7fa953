//! How a cursor moves so that no row is missed and none is taken twice. No I/O.
//!
//! The obvious way is to continue from the highest value that was read. That misses a later row with the same
//! timestamp, and a row whose transaction took a lower value and committed late. So a poll first notes the highest
//! values, and then which transactions are open. The cursor moves up to those values only once these transactions have
//! ended, since every other transaction began later and takes later values. Until then polls overlap, as they always
//! do at the last timestamp.
//!
//! A poll recognises a row that it has read before by a token. In a table, the token is the id of the transaction that
//! wrote the row. One token then stands for all rows of that transaction, and a transaction that ended before the last
//! poll began need not be remembered at all. In a view, the token is a digest of the row.

use std::collections::BTreeSet;

use crate::{
    model::{Cursor, PendingBound, testing},
    source::poll::{HighWaterMark, PolledRow},
};

/// Bounds the size of a manifest. Rows beyond this many tokens are taken again until the cursor has passed them.
const MAX_TOKENS: u64 = 50_000;
/// A cursor that has not moved is still stored after this many transactions, long before their ids wrap around.
const MAX_IDLE_TRANSACTIONS: i64 = 1 << 20;

/// The cursor after a poll that found this mark. [`Deduplicator::finish`] adds its tokens.
pub fn advance(cursor: &Cursor, mark: HighWaterMark) -> Cursor {
    let HighWaterMark { highest, open, has_unnamed_transaction, horizon } = mark;
    let is_still_open = |pending: &PendingBound| {
        has_unnamed_transaction || open.iter().any(|name| pending.open_transactions.contains(name))
    };
    let (settled, pending) = match &cursor.pending {
        _ if open.is_empty() => (highest, None),
        Some(pending) if is_still_open(pending) => (cursor.settled.clone(), Some(pending.clone())),
        ended => {
            let settled = ended.as_ref().map_or(&cursor.settled, |pending| &pending.bound).clone();
            let pending = (highest != settled).then_some(PendingBound { bound: highest, open_transactions: open });
            (settled, pending)
        }
    };
    Cursor { settled, pending, transaction_horizon: horizon, seen_tokens: Vec::new(), seen_sum: None }
}

/// Whether to store the cursor of a poll that found no rows. Not storing it is safe: the next poll only scans more.
pub fn is_worth_storing(before: &Cursor, after: &Cursor) -> bool {
    let idle_transactions = after.transaction_horizon.unwrap_or(0) - before.transaction_horizon.unwrap_or(0);
    before.settled != after.settled || before.pending != after.pending || idle_transactions > MAX_IDLE_TRANSACTIONS
}

/// Tells the new rows of a poll from those that the previous poll read, and collects the tokens for the next.
pub struct Deduplicator<'a> {
    previous: &'a Cursor,
    tokens_for_next: BTreeSet<u64>,
    max_tokens: usize,
    has_overflowed: bool,
    sum_of_all: u64,
    sum_for_next: u64,
}

impl<'a> Deduplicator<'a> {
    pub fn new(previous: &'a Cursor) -> Self {
        Self {
            previous,
            tokens_for_next: BTreeSet::new(),
            max_tokens: testing::setting("TOKENS").unwrap_or(MAX_TOKENS) as usize,
            has_overflowed: false,
            sum_of_all: 0,
            sum_for_next: 0,
        }
    }

    /// Call it for every row of the poll.
    pub fn is_new(&mut self, row: &PolledRow) -> bool {
        // Transaction ids lie close together, so without mixing, different sets of them would often have the same sum.
        let mixed = row.token.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let mixed = (mixed ^ mixed >> 32).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        self.sum_of_all = self.sum_of_all.wrapping_add(mixed);
        if row.is_in_next_poll {
            self.sum_for_next = self.sum_for_next.wrapping_add(mixed);
            self.tokens_for_next.insert(row.token);
            if self.tokens_for_next.len() > self.max_tokens {
                self.tokens_for_next.pop_last();
                self.has_overflowed = true;
            }
        }
        self.previous.seen_tokens.binary_search(&row.token).is_err()
    }

    /// Whether this poll read exactly the rows of the previous one, which had too many to remember each.
    pub fn repeats_previous_poll(&self) -> bool {
        self.previous.seen_sum == Some(self.sum_of_all)
    }

    pub fn finish(self, next: Cursor) -> Cursor {
        let seen_sum = self.has_overflowed.then_some(self.sum_for_next);
        Cursor { seen_tokens: self.tokens_for_next.into_iter().collect(), seen_sum, ..next }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{CursorBound, Result, RowsBuilder},
        source::poll::PolledValues,
    };

    fn at(time: &str) -> CursorBound {
        CursorBound { timestamp: Some(time.into()), incrementing: None }
    }

    fn mark(highest: &str, open: &[&str]) -> HighWaterMark {
        HighWaterMark {
            highest: at(highest),
            open: open.iter().map(|&name| name.into()).collect(),
            ..Default::default()
        }
    }

    #[test]
    fn the_cursor_waits_for_the_transactions_that_were_open_and_for_no_later_one() {
        let mut cursor = advance(&Cursor::default(), mark("1", &[]));
        for (next, settled) in [
            (mark("2", &["a"]), "1"),
            (mark("3", &["a", "b"]), "1"),
            (mark("4", &["b"]), "2"),
            (HighWaterMark { has_unnamed_transaction: true, ..mark("5", &["?"]) }, "2"),
            (mark("6", &["c"]), "4"),
            (mark("7", &[]), "7"),
        ] {
            cursor = advance(&cursor, next);
            assert_eq!(cursor.settled, at(settled));
        }
    }

    struct NoValues;

    impl PolledValues for NoValues {
        fn push_to(&self, _: &mut RowsBuilder, _: &mut Vec<u8>) -> Result<()> {
            Ok(())
        }
    }

    /// Reads rows that the next poll will read too, with room for two tokens.
    fn read<'a>(previous: &'a Cursor, tokens: &[u64]) -> (Vec<u64>, Deduplicator<'a>) {
        let mut deduplicator = Deduplicator { max_tokens: 2, ..Deduplicator::new(previous) };
        let row = |token| PolledRow { passes_filter: true, is_in_next_poll: true, token, values: Box::new(NoValues) };
        (tokens.iter().copied().filter(|&token| deduplicator.is_new(&row(token))).collect(), deduplicator)
    }

    #[test]
    fn a_row_is_new_only_once() {
        let cursor = read(&Cursor::default(), &[8, 5]).1.finish(Cursor::default());
        assert_eq!(read(&cursor, &[5, 6, 8]).0, [6]);
    }

    #[test]
    fn too_many_tokens_are_recognised_by_their_sum() {
        let cursor = read(&Cursor::default(), &[1, 2, 3, 6]).1.finish(Cursor::default());
        assert!(read(&cursor, &[6, 3, 2, 1]).1.repeats_previous_poll());
        assert!(!read(&cursor, &[1, 2, 4, 5]).1.repeats_previous_poll());
    }
}
