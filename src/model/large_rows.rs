//! Keeping very large rows within the worker's memory.
//!
//! Batches are bounded by bytes, but a row cannot be split, and each stage holds several copies of it at once. So the
//! largest row is a share of the memory limit, and large rows take turns: one is read and one is loaded at a time.

use std::sync::{Arc, LazyLock};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Error, Reason, TableName, VALUE_LIMIT};

/// The operator sets it from the container's limit.
pub const MEMORY_VARIABLE: &str = "TAILRACE_MEMORY_LIMIT_MIB";
/// The chart's default.
const USUAL_MEMORY_MIB: usize = 1024;
/// A row takes about 11 times its size while one is being read and another loaded. The rest is for all other work.
const COPIES: usize = 16;

/// A row of more bytes than this waits for its turn.
pub const LARGE_ROW: usize = 8 << 20;

static READING: LazyLock<Arc<Semaphore>> = LazyLock::new(|| Semaphore::new(1).into());
static LOADING: LazyLock<Arc<Semaphore>> = LazyLock::new(|| Semaphore::new(1).into());

/// The most bytes that the source may send for one row.
pub fn row_limit() -> usize {
    static LIMIT: LazyLock<usize> = LazyLock::new(|| {
        let memory = std::env::var(MEMORY_VARIABLE).ok().and_then(|mebibytes| mebibytes.parse().ok());
        (memory.unwrap_or(USUAL_MEMORY_MIB) / COPIES).saturating_mul(1 << 20).max(LARGE_ROW)
    });
    *LIMIT
}

pub fn read_permits() -> Arc<Semaphore> {
    READING.clone()
}

pub async fn permit_to_read() -> Option<OwnedSemaphorePermit> {
    read_permits().acquire_owned().await.ok()
}

pub async fn permit_to_load() -> Option<OwnedSemaphorePermit> {
    LOADING.clone().acquire_owned().await.ok()
}

/// `column` holds the largest value.
pub fn row_too_large(table: &TableName, column: Option<&str>) -> Error {
    let because = column.map(|column| format!(", because of its column {column}")).unwrap_or_default();
    Error::new(
        Reason::LimitExceeded,
        format!("A row of {table} is larger than this worker's limit of {} MiB{because}", row_limit() >> 20),
        format!(
            "Exclude the column, or give the worker {COPIES} times the row's size in memory: in spec.worker.resources, \
             or with no cluster in {MEMORY_VARIABLE}. No value may be larger than {} MiB.",
            VALUE_LIMIT >> 20
        ),
    )
}
