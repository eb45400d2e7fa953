//! What a worker tells the outside about itself. A report is never read back as truth.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Error, Position, TableName};

/// A position, with the text that its source prints for it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PrintedPosition {
    pub position: Position,
    pub text: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    /// False until the worker has reached its source and target and knows its tables.
    pub started: bool,
    /// Capture, snapshots and load have all stopped, as the spec asks.
    pub suspended: bool,
    /// What stops capture or load as a whole.
    pub errors: Vec<Error>,
    /// What a person should know, though the River works.
    pub warnings: Vec<Error>,
    /// The source's WAL position.
    pub source: Option<PrintedPosition>,
    /// Every commit before this is durable in the File Zone.
    pub captured: Option<PrintedPosition>,
    /// Every commit before this is in the streaming tables.
    pub loaded: Option<PrintedPosition>,
    /// When a load last changed rows, in milliseconds since 1970.
    pub last_load_ms: Option<i64>,
    /// When the changes that wait for the schedule are due.
    pub next_load_ms: Option<i64>,
    /// The age of the oldest commit that is not loaded; zero when there is none.
    pub lag: Duration,
    /// The same for the File Zone.
    pub capture_lag: Duration,
    pub retained_wal_bytes: Option<u64>,
    pub zone_bytes: u64,
    pub tables: Vec<TableReport>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TableReport {
    pub name: TableName,
    pub target: Option<TableName>,
    pub state: TableState,
    pub snapshot: Option<SnapshotProgress>,
    pub loaded: Option<PrintedPosition>,
    /// The age of its oldest commit that is not loaded; zero when there is none.
    pub lag: Duration,
    pub counts: ChangeCounts,
    /// Why it is `Failed`, or what it waits for.
    pub error: Option<Error>,
    /// Something to know that is no failure, such as that the source table was dropped.
    pub note: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum TableState {
    Waiting,
    Snapshotting,
    SnapshotPaused,
    Streaming,
    /// Read by queries.
    Polling,
    Skipped,
    Failed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SnapshotProgress {
    pub rows_copied: u64,
    /// Exact once `done`.
    pub rows_estimated: u64,
    /// The snapshot is in the target.
    pub done: bool,
}

/// Changes captured since the table joined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChangeCounts {
    pub inserts: u64,
    pub updates: u64,
    pub deletes: u64,
    #[serde(default)]
    pub truncates: u64,
}

/// Something that happened once and that a person should know. In a cluster it becomes an Event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    pub warning: bool,
    pub reason: String,
    pub message: String,
}

/// One line of `tailrace check`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// What was tried, such as `source` or `table public.orders`.
    pub subject: String,
    pub outcome: Result<String, Error>,
}

pub fn counted(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
