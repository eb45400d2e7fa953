//! Keeps very large rows within the worker's memory limit.
//!
//! Batches are limited in bytes, but a row cannot be split, and each stage holds several copies of it at once. So a row
//! may be no larger than a fixed fraction of the memory limit, and only one large row is read and one is loaded at a
//! time.

use std::sync::{Arc, LazyLock};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Error, Reason, TableName, VALUE_LIMIT};

/// The operator sets this variable to the container's memory limit.
pub const MEMORY_VARIABLE: &str = "TAILRACE_MEMORY_LIMIT_MIB";
/// The chart's default.
const DEFAULT_MEMORY_MIB: usize = 1024;
/// The memory limit as a multiple of the largest row. A row takes about 11 times its size while one is being read and
/// another loaded. The remainder is for all other work.
const MEMORY_PER_ROW_BYTE: usize = 16;

/// A row of more bytes than this needs a permit to be read or loaded.
pub const LARGE_ROW: usize = 8 << 20;

static READING: LazyLock<Arc<Semaphore>> = LazyLock::new(|| Semaphore::new(1).into());
static LOADING: LazyLock<Arc<Semaphore>> = LazyLock::new(|| Semaphore::new(1).into());

/// Returns the most bytes that the source may send for one row.
pub fn row_limit() -> usize {
    static LIMIT: LazyLock<usize> = LazyLock::new(|| {
        let memory = std::env::var(MEMORY_VARIABLE).ok().and_then(|mebibytes| mebibytes.parse().ok());
        (memory.unwrap_or(DEFAULT_MEMORY_MIB) / MEMORY_PER_ROW_BYTE).saturating_mul(1 << 20).max(LARGE_ROW)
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

/// Creates the error for a row above [`row_limit`]. `column` is the one with the largest value, if that is known.
pub fn row_too_large(table: &TableName, column: Option<&str>) -> Error {
    let because = column.map(|column| format!(", because of its column {column}")).unwrap_or_default();
    Error::new(
        Reason::LimitExceeded,
        format!("A row of {table} is larger than this worker's limit of {} MiB{because}", row_limit() >> 20),
        format!(
            "Exclude the column, or give the worker {MEMORY_PER_ROW_BYTE} times the row's size in memory. Set that in \
             spec.worker.resources, or in {MEMORY_VARIABLE} if you run without a cluster. No single value may be \
             larger than {} MiB.",
            VALUE_LIMIT >> 20
        ),
    )
}
