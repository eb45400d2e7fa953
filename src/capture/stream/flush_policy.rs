//! When the open batch is committed. No I/O.

use std::time::Duration;

use crate::model::Position;

/// Progress through a part of the log that has nothing for this River is recorded no more often than this.
const IDLE_INTERVAL: Duration = Duration::from_secs(5);

/// The open batch, between two transactions.
#[derive(Clone, Copy, Default)]
pub struct BatchSummary {
    pub start: Position,
    pub reached: Position,
    /// The position that another stage waits for.
    pub requested: Position,
    pub bytes: usize,
    pub has_spilled: bool,
    /// A table was added, altered, resynced or removed.
    pub has_table_changes: bool,
}

#[derive(Debug, PartialEq)]
pub enum Flush {
    Now,
    /// This long after the previous commit.
    After(Duration),
    NothingNew,
}

pub fn decide(batch: &BatchSummary, max_bytes: usize, flush_interval: Duration) -> Flush {
    let is_awaited = batch.start < batch.requested && batch.requested <= batch.reached;
    if is_awaited || batch.has_table_changes || batch.has_spilled || batch.bytes >= max_bytes {
        Flush::Now
    } else if batch.bytes > 0 {
        Flush::After(flush_interval)
    } else if batch.reached != batch.start {
        Flush::After(flush_interval.max(IDLE_INTERVAL))
    } else {
        Flush::NothingNew
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_waits_for_the_interval_unless_it_is_full_or_awaited() {
        let second = Duration::from_secs(1);
        let idle = BatchSummary { start: Position(10), reached: Position(20), ..Default::default() };
        for (batch, expected) in [
            (BatchSummary { reached: Position(10), ..idle }, Flush::NothingNew),
            (idle, Flush::After(IDLE_INTERVAL)),
            (BatchSummary { bytes: 99, ..idle }, Flush::After(second)),
            (BatchSummary { bytes: 100, ..idle }, Flush::Now),
            (BatchSummary { has_spilled: true, ..idle }, Flush::Now),
            (BatchSummary { has_table_changes: true, ..idle }, Flush::Now),
            (BatchSummary { requested: Position(20), ..idle }, Flush::Now),
            (BatchSummary { requested: Position(21), ..idle }, Flush::After(IDLE_INTERVAL)),
            (BatchSummary { requested: Position(10), ..idle }, Flush::After(IDLE_INTERVAL)),
        ] {
            assert_eq!(decide(&batch, 100, second), expected);
        }
    }
}
