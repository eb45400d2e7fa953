//! How far capture has come, beyond what the File Zone records.

use std::collections::HashMap;

use crate::model::{Position, RecentPolls, TableName};

#[derive(Default)]
pub struct CaptureProgress {
    /// The File Zone holds every table and schema change that the source's catalog showed at this position.
    pub discovered: Option<Position>,
    pub polls: HashMap<TableName, RecentPolls>,
}

impl CaptureProgress {
    /// Whether the File Zone holds a read of this polled table that began at or after `position`.
    pub fn has_polled(&self, table: &TableName, position: Position) -> bool {
        self.polls.get(table).is_some_and(|polls| polls.latest.position >= position)
    }
}
