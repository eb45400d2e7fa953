//! How a table is read: from the log or by queries, and whether with the rows that it had before.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{BatchId, ExtractMode, Generation, HistoricalLoad, LoadingMode, Plan, Position, Table};

/// What decides a table's rows. It is stored with the table, and a change of it starts the table over.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Extract {
    pub mode: ExtractMode,
    pub timestamp_column: Option<String>,
    pub incrementing_columns: Vec<String>,
    /// A user's SQL, which stands in for a table.
    pub query: Option<String>,
    /// For a view, a foreign table or a query, whose rows have no pages and no `xmin`: a digest of its definition.
    #[serde(rename = "computed")]
    pub definition_digest: Option<u32>,
}

/// What may change while a table goes on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ExtractOptions {
    pub historical_load: HistoricalLoad,
    pub every: Option<Duration>,
    pub delay: Option<Duration>,
    /// The spec skips the table, and a restart has it loaded this once.
    #[serde(rename = "once")]
    pub load_once: bool,
}

/// What a generation does with the rows that are older than it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum BackfillMode {
    /// The source's replace the target's, but history and soft-deleted rows stay.
    #[default]
    Snapshot,
    /// The source's are not read, and the target's all stay. So the target may lack a row that a change is about.
    #[serde(rename = "Blank")]
    Skipped,
    /// The source's replace all of the target's.
    #[serde(rename = "Afresh")]
    DiscardHistory,
}

/// What one entry of `tables` says about reading.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ExtractRule {
    pub historical_load: Option<HistoricalLoad>,
    pub query: Option<String>,
    /// A mode comes with its columns.
    pub mode: Option<ExtractMode>,
    pub timestamp_column: Option<String>,
    pub incrementing_columns: Vec<String>,
    pub every: Option<Duration>,
    pub delay: Option<Duration>,
}

/// Where a table's next poll begins. `source::poll::cursor` says how it moves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cursor {
    /// No row that is yet to be read lies before this.
    pub settled: CursorBound,
    pub pending: Option<PendingBound>,
    /// Every transaction below this id, with its epoch, had ended before the last poll.
    pub horizon: Option<i64>,
    /// In order, the tokens of the rows that were read and that the next poll will meet again.
    pub seen: Vec<u64>,
    /// Where there were too many to keep, the sum of them all.
    pub seen_sum: Option<u64>,
}

/// Values of the cursor's columns, as text. What is missing lies before every row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CursorBound {
    pub timestamp: Option<String>,
    pub incrementing: Option<Vec<String>>,
}

/// A bound that is settled once these transactions have ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PendingBound {
    pub bound: CursorBound,
    pub open: Vec<String>,
}

/// One read of a polled table.
#[derive(Clone, Copy, Debug)]
pub struct CompletedPoll {
    /// It saw what was committed before this position.
    pub position: Position,
    pub generation: Generation,
    /// The generation's last batch with changes by then.
    pub batch: BatchId,
}

#[derive(Clone, Copy, Debug)]
pub struct RecentPolls {
    pub latest: CompletedPoll,
    /// The first since someone last asked for one, who need not wait for later ones to be loaded.
    pub first_since_request: CompletedPoll,
}

impl Extract {
    /// Whether it has a cursor.
    pub fn is_incremental(&self) -> bool {
        !matches!(self.mode, ExtractMode::Log | ExtractMode::FullLoad)
    }

    pub fn cursor_columns(&self) -> impl Iterator<Item = &String> {
        self.timestamp_column.iter().chain(&self.incrementing_columns)
    }
}

impl Table {
    /// Each read of such a table is a generation of its own.
    pub fn is_read_in_full(&self) -> bool {
        !self.is_streamed() && !self.extract.is_incremental()
    }
}

impl Plan {
    /// Whether any table may be read by queries. Only the catalog can tell whether all are.
    pub fn may_poll(&self) -> bool {
        self.target.loading.mode == LoadingMode::Overwrite
            || self.tables.iter().any(|rule| {
                rule.loading_mode == Some(LoadingMode::Overwrite)
                    || rule.extract.query.is_some()
                    || rule.extract.mode.is_some_and(|mode| mode != ExtractMode::Log)
            })
    }
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
