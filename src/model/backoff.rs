use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use super::TableName;

/// The wait after this many failures in a row: doubling up to `longest`, and spread so that workers do not knock in step.
pub fn backoff(failures: u32, longest: Duration) -> Duration {
    let doubled = Duration::from_millis(100) * 2_u32.pow(failures.min(16));
    doubled.min(longest).mul_f64(0.75 + fastrand::f64() / 4.0)
}

/// When each failed table may be tried again.
pub struct Retries {
    longest: Duration,
    failed: HashMap<TableName, (u32, Instant)>,
}

impl Retries {
    pub fn new(longest: Duration) -> Self {
        Self { longest, failed: HashMap::new() }
    }

    pub fn fail(&mut self, table: &TableName) {
        let failures = self.failed.get(table).map_or(1, |failed| failed.0 + 1);
        self.failed.insert(table.clone(), (failures, Instant::now() + backoff(failures, self.longest)));
    }

    pub fn succeed(&mut self, table: &TableName) {
        self.failed.remove(table);
    }

    pub fn is_due(&self, table: &TableName) -> bool {
        self.failed.get(table).is_none_or(|failed| failed.1 <= Instant::now())
    }

    /// Ends when it is worth asking again.
    pub async fn next(&self) {
        if self.failed.is_empty() {
            std::future::pending().await
        } else {
            tokio::time::sleep(Duration::from_millis(250)).await
        }
    }
}
