//! Exponential backoff with jitter, and the retry times of failed tables.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use super::TableName;

/// Returns how long to wait after this many consecutive failures. The wait doubles up to `longest`, with jitter so that
/// workers do not all retry at once.
pub fn backoff(failures: u32, longest: Duration) -> Duration {
    let doubled = Duration::from_millis(100) * 2_u32.pow(failures.min(16));
    doubled.min(longest).mul_f64(0.75 + fastrand::f64() / 4.0)
}

/// Tracks when each failed table may be retried.
pub struct Retries {
    longest: Duration,
    failed: HashMap<TableName, Retry>,
}

struct Retry {
    consecutive_failures: u32,
    due: Instant,
}

impl Retries {
    pub fn new(longest: Duration) -> Self {
        Self { longest, failed: HashMap::new() }
    }

    pub fn record_failure(&mut self, table: &TableName) {
        let consecutive_failures = self.failed.get(table).map_or(1, |retry| retry.consecutive_failures + 1);
        let due = Instant::now() + backoff(consecutive_failures, self.longest);
        self.failed.insert(table.clone(), Retry { consecutive_failures, due });
    }

    pub fn record_success(&mut self, table: &TableName) {
        self.failed.remove(table);
    }

    pub fn is_due(&self, table: &TableName) -> bool {
        self.failed.get(table).is_none_or(|retry| retry.due <= Instant::now())
    }

    /// Waits until it is time to call [`Self::is_due`] again. If no table has failed, it never returns.
    pub async fn wait_for_next_check(&self) {
        if self.failed.is_empty() {
            std::future::pending().await
        } else {
            tokio::time::sleep(Duration::from_millis(250)).await
        }
    }
}
