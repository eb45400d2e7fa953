//! Extract modes: whether a table is streamed from the log or polled with queries, whether it is backfilled, and the
//! cursor of an incremental poll.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{BatchId, ExtractMode, Generation, HistoricalLoad, LoadingMode, Plan, Position, Table};

/// The settings that decide which rows a table has. They are stored with the table, and changing one resyncs it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Extract {
    pub mode: ExtractMode,
    pub timestamp_column: Option<String>,
    pub incrementing_columns: Vec<String>,
    /// A user's query, whose result is read instead of a table.
    pub query: Option<String>,
    /// A digest of the definition of a view, a foreign table or a query. The rows of these have no pages and no `xmin`.
    #[serde(rename = "computed")]
    pub definition_digest: Option<u32>,
}

/// The extract settings that can change without a resync.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExtractOptions {
    pub historical_load: HistoricalLoad,
    #[serde(rename = "every")]
    pub poll_interval: Option<Duration>,
    pub delay: Option<Duration>,
    /// Whether the spec skips the table, but a restart of its historical load has requested one load.
    #[serde(rename = "once")]
    pub load_once: bool,
}

/// What a new generation does about the rows that existed before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum BackfillMode {
    /// A snapshot replaces the target's rows, except for history and soft-deleted rows.
    #[default]
    Snapshot,
    /// No snapshot is taken, and all the target's rows stay. A change may therefore refer to a row that the target
    /// lacks.
    #[serde(rename = "Blank")]
    Skipped,
    /// A snapshot replaces all the target's rows, including history and soft-deleted rows.
    #[serde(rename = "Afresh")]
    DiscardHistory,
}

/// The extract settings of one entry of `tables`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExtractRule {
    pub historical_load: Option<HistoricalLoad>,
    pub query: Option<String>,
    /// An entry that sets the mode also sets the cursor columns below.
    pub mode: Option<ExtractMode>,
    pub timestamp_column: Option<String>,
    pub incrementing_columns: Vec<String>,
    pub every: Option<Duration>,
    pub delay: Option<Duration>,
}

/// Where a table's next poll begins. `capture::poll::cursor` explains how it advances.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    /// Every row before this bound has been read, and no open transaction can still add one.
    pub settled: CursorBound,
    pub pending: Option<PendingBound>,
    /// Every transaction with a lower id than this had ended before the last poll. The id includes its epoch.
    #[serde(rename = "horizon")]
    pub transaction_horizon: Option<i64>,
    /// The sorted tokens of the rows that the last poll read and that the next poll will read again.
    #[serde(rename = "seen")]
    pub seen_tokens: Vec<u64>,
    /// The sum of all those tokens. It is set only if there were too many to keep in `seen_tokens`.
    pub seen_sum: Option<u64>,
}

/// Values of the cursor's columns, as text. `None` is a bound before every row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CursorBound {
    pub timestamp: Option<String>,
    pub incrementing: Option<Vec<String>>,
}

/// A bound that becomes the settled one once the transactions in `open_transactions` have ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PendingBound {
    pub bound: CursorBound,
    #[serde(rename = "open")]
    pub open_transactions: Vec<String>,
}

/// One read of a polled table.
#[derive(Clone, Copy, Debug)]
pub struct CompletedPoll {
    /// The poll saw every commit before this position.
    pub position: Position,
    pub generation: Generation,
    /// The last batch that had changes of this generation when the poll ended.
    pub batch: BatchId,
}

#[derive(Clone, Copy, Debug)]
pub struct RecentPolls {
    pub latest: CompletedPoll,
    /// The first poll since the last request for one. The requester waits only for this one to be loaded.
    pub first_since_request: CompletedPoll,
}

impl Extract {
    /// Whether the table is polled with a cursor.
    pub fn is_incremental(&self) -> bool {
        !matches!(self.mode, ExtractMode::Log | ExtractMode::FullLoad)
    }

    pub fn cursor_columns(&self) -> impl Iterator<Item = &String> {
        self.timestamp_column.iter().chain(&self.incrementing_columns)
    }
}

impl Table {
    /// Whether every poll reads the whole table. Each such poll starts a new generation.
    pub fn is_read_in_full(&self) -> bool {
        !self.is_streamed() && !self.extract.is_incremental()
    }
}

impl Plan {
    /// Whether the spec may have any table polled. Only the source's catalog can show whether all tables are.
    pub fn may_poll(&self) -> bool {
        self.target.loading.mode == LoadingMode::Overwrite
            || self.tables.iter().any(|rule| {
                rule.loading_mode == Some(LoadingMode::Overwrite)
                    || rule.extract.query.is_some()
                    || rule.extract.mode.is_some_and(|mode| mode != ExtractMode::Log)
            })
    }
}
