//! A table together with the state of its capture. These types are stored in the File Zone.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{ExtractOptions, Fingerprint, Generation, Position, Table, TableName, reading::is_default};

/// A table that capture follows, or once followed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrackedTable {
    pub table: Arc<Table>,
    /// The target name that the spec gives it. Where that clashed, `table.target` is another.
    #[serde(rename = "asked")]
    pub requested_target: TableName,
    pub fingerprint: Fingerprint,
    /// Earlier commits are in the generation's snapshot, whenever that is taken.
    pub since: Position,
    /// Set once the table was dropped, was skipped or has failed.
    pub ends: Option<CaptureEnd>,
    /// The source table is gone.
    pub dropped: bool,
    #[serde(rename = "unsettled")]
    pub schema_transition: Option<SchemaTransition>,
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "pace")]
    pub options: ExtractOptions,
    /// The generation that the last restart of its historical load began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restarted: Option<Generation>,
    /// The spec asks for a mode that would discard its history. It is captured in the old mode, and not loaded.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "stopped")]
    pub loading_stopped: bool,
    /// It was rewritten before this position. Unless the stream shows a TRUNCATE by then, it may have been unlogged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rewritten_before: Option<Position>,
}

/// The catalog is read in the present and the stream in the past: before `until`, rows may have an older form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SchemaTransition {
    pub before: Fingerprint,
    pub until: Position,
}

/// Where the capture of a table stops. It is stored as a position.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Position", into = "Position")]
pub enum CaptureEnd {
    /// No more changes are captured, whenever they were committed.
    Immediately,
    /// The commits before this position are still captured.
    At(Position),
}

impl From<Position> for CaptureEnd {
    fn from(position: Position) -> Self {
        if position == Position::START { Self::Immediately } else { Self::At(position) }
    }
}

impl From<CaptureEnd> for Position {
    fn from(end: CaptureEnd) -> Self {
        match end {
            CaptureEnd::Immediately => Self::START,
            CaptureEnd::At(position) => position,
        }
    }
}

impl TrackedTable {
    /// Commits from this position on are not captured. None while the table is active.
    pub fn captured_until(&self) -> Option<Position> {
        self.ends.map(Position::from)
    }

    pub fn schema_transition_at(&self, position: Position) -> Option<&SchemaTransition> {
        self.schema_transition.as_ref().filter(|unsettled| position < unsettled.until)
    }

    pub fn is_active(&self) -> bool {
        self.ends.is_none()
    }
}
