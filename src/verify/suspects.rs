//! Tells real differences in a polled table from rows that changed between its poll and its comparison. No I/O.
//!
//! A row counts as different only if it differs after each of several polls.

use std::collections::{BTreeSet, HashMap};

use super::{Comparison, Key};
use crate::model::{Table, TableName};

const MAX_COMPARISONS: usize = 3;

#[derive(Default)]
pub struct Suspects(HashMap<TableName, TableSuspects>);

#[derive(Default)]
struct TableSuspects {
    comparisons: usize,
    /// The keys that have differed every time. None until a comparison has listed all that differ.
    keys: Option<BTreeSet<Key>>,
}

impl Suspects {
    /// Removes the keys that an earlier comparison found equal.
    pub fn narrow(&mut self, table: &Table, mut comparison: Comparison) -> Comparison {
        if table.is_streamed() {
            return comparison;
        }
        let TableSuspects { comparisons, keys: suspects } = self.0.entry(table.name.clone()).or_default();
        *comparisons += 1;
        if comparison.complete && !comparison.keys.is_empty() {
            comparison.keys.retain(|key| suspects.as_ref().is_none_or(|suspects| suspects.contains(key)));
            comparison.differs = !comparison.keys.is_empty();
            *suspects = Some(comparison.keys.clone());
        }
        comparison
    }

    pub fn needs_another_look(&self, table: &Table) -> bool {
        self.0.get(&table.name).is_some_and(|suspects| suspects.comparisons < MAX_COMPARISONS)
    }
}
