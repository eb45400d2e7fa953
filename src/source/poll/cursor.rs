//! How a cursor moves, so that no row is missed and none is taken twice. No I/O.
//!
//! Going on from the highest value that was read misses a later row with the same timestamp, and a row whose
//! transaction took a lower value and committed late. So a poll first notes the highest values, and then which
//! transactions are open. Only when those have ended is the bound settled: all others began later, and take later
//! values. Until then polls overlap, as they always do at the last timestamp.
//!
//! What a poll meets again it knows by a token. In a table that is the row's `xmin`: a transaction shows all of its
//! rows at once, and one that ended before the last poll began need not be remembered at all. In a view it is a digest
//! of the row.

use std::collections::BTreeSet;

use crate::model::{Cursor, CursorBound, PendingBound, testing};

/// Bounds a manifest. Rows beyond it are taken again, until the cursor has passed them.
const MOST_TOKENS: u64 = 50_000;
/// A cursor that nothing else moves is stored after this many transactions, long before ids come round again.
const IDLE_TRANSACTIONS: i64 = 1 << 20;

/// What is found out before the rows are read, in this order.
pub struct Mark {
    pub highest: CursorBound,
    pub open: Vec<String>,
    pub horizon: Option<i64>,
}

/// The cursor after a read that follows the mark. Its tokens are for [`Sieve::finish`] to fill in.
pub fn advance(cursor: &Cursor, Mark { highest, open, horizon }: Mark) -> Cursor {
    let is_open = |pending: &PendingBound| {
        // A prepared transaction loses its name when the server restarts.
        open.iter().any(|name| pending.open.contains(name) || name.starts_with("-1/"))
    };
    let (settled, pending) = match &cursor.pending {
        _ if open.is_empty() => (highest, None),
        Some(pending) if is_open(pending) => (cursor.settled.clone(), Some(pending.clone())),
        ended => {
            let settled = ended.as_ref().map_or(&cursor.settled, |pending| &pending.bound).clone();
            let pending = (highest != settled).then_some(PendingBound { bound: highest, open });
            (settled, pending)
        }
    };
    Cursor { settled, pending, horizon, seen: Vec::new(), seen_sum: None }
}

/// For a poll that found no rows. The cursor before it stays right, and only makes the next poll look at more.
pub fn is_worth_storing(before: &Cursor, after: &Cursor) -> bool {
    let idle = after.horizon.unwrap_or(0) - before.horizon.unwrap_or(0);
    before.settled != after.settled || before.pending != after.pending || idle > IDLE_TRANSACTIONS
}

/// Tells the rows of one read that are new from those that were read before.
pub struct Sieve<'a> {
    before: &'a Cursor,
    kept: BTreeSet<u64>,
    room: usize,
    overflows: bool,
    sum_met: u64,
    sum_kept: u64,
}

impl<'a> Sieve<'a> {
    pub fn new(before: &'a Cursor) -> Self {
        let room = testing::setting("TOKENS").unwrap_or(MOST_TOKENS) as usize;
        Self { before, kept: BTreeSet::new(), room, overflows: false, sum_met: 0, sum_kept: 0 }
    }

    /// `again` says that the next poll will meet this row too.
    pub fn is_new(&mut self, token: u64, again: bool) -> bool {
        // Transaction ids lie close together, so different sets of them often have one sum.
        let spread = token.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let spread = (spread ^ spread >> 32).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        self.sum_met = self.sum_met.wrapping_add(spread);
        if again {
            self.sum_kept = self.sum_kept.wrapping_add(spread);
            self.kept.insert(token);
            self.overflows |= self.kept.len() > self.room && self.kept.pop_last().is_some();
        }
        self.before.seen.binary_search(&token).is_err()
    }

    /// Whether these were the very rows of the last poll, though it could not remember each.
    pub fn met_the_same(&self) -> bool {
        self.before.seen_sum == Some(self.sum_met)
    }

    pub fn finish(self, after: Cursor) -> Cursor {
        Cursor { seen: self.kept.into_iter().collect(), seen_sum: self.overflows.then_some(self.sum_kept), ..after }
    }
}
