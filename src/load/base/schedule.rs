//! Decides when expired changes are folded. No I/O.
//!
//! A few scattered changes can make a fold rewrite a whole base. So changes are not folded as soon as they expire, but
//! wait until there are enough of them.

use std::time::Duration;

/// The average rate at which bases may be rewritten for the sake of few changes.
const REWRITE_BYTES_PER_MS: u64 = 1 << 10;
/// Rewriting this many bytes of a base is justified by one byte of changes.
const REWRITE_PER_CHANGE_BYTE: u64 = 4;
const HOUR_MS: i64 = 3_600_000;

pub struct History {
    /// When the history begins.
    pub oldest_ms: i64,
    pub last_fold_ms: i64,
    /// The size of the bases that have changes.
    pub base_bytes: u64,
    pub change_bytes: u64,
}

impl History {
    /// If a fold is due, returns the time up to which batches expire.
    pub fn due_cutoff(&self, retention: Duration, now_ms: i64) -> Option<i64> {
        let retention_ms = i64::try_from(retention.as_millis()).unwrap_or(i64::MAX);
        let unjustified = self.base_bytes.saturating_sub(self.change_bytes * REWRITE_PER_CHANGE_BYTE);
        let for_size = ((unjustified / REWRITE_BYTES_PER_MS) as i64).min(retention_ms.max(HOUR_MS));
        let wait_ms = for_size.max(retention_ms / 4);
        let cutoff_ms = now_ms - retention_ms;
        (cutoff_ms.saturating_sub(self.oldest_ms) >= wait_ms && now_ms - self.last_fold_ms >= wait_ms)
            .then_some(cutoff_ms)
    }

    /// The time up to which batches expire when the volume is filling up: the older half of the history.
    pub fn early_cutoff(&self, now_ms: i64) -> i64 {
        self.oldest_ms.midpoint(now_ms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Counts the folds in ten days, with a round of housekeeping every five minutes.
    fn folds(retention_hours: u64, base_bytes: u64, change_bytes: u64) -> usize {
        let mut history = History { oldest_ms: 0, last_fold_ms: 0, base_bytes, change_bytes };
        let folds_at = |now_ms: &i64| {
            let cutoff = history.due_cutoff(Duration::from_secs(retention_hours * 3600), *now_ms);
            if let Some(cutoff_ms) = cutoff {
                assert!(now_ms - cutoff_ms >= retention_hours as i64 * HOUR_MS);
                (history.oldest_ms, history.last_fold_ms) = (cutoff_ms, *now_ms);
            }
            cutoff.is_some()
        };
        (0..=240 * HOUR_MS).step_by(300_000).filter(folds_at).count()
    }

    #[test]
    fn a_large_base_with_few_changes_is_folded_less_often() {
        assert_eq!(folds(48, 1 << 20, 1), 16);
        assert_eq!(folds(48, 1 << 40, 1), 4);
        assert_eq!(folds(48, 1 << 40, 1 << 38), 16);
        assert_eq!(folds(0, 1 << 40, 1), 240);
    }
}
