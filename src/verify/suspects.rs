//! A polled table is compared a moment after its poll, so a row that differs once may only have changed in between.
//! It counts when it differs after each of several polls. No I/O.

use std::collections::{BTreeSet, HashMap};

use super::{Comparison, Key};
use crate::model::{Table, TableName};

const LOOKS: usize = 3;

/// By table: how often it was compared, and the keys that differed each time.
#[derive(Default)]
pub struct Suspects(HashMap<TableName, (usize, Option<BTreeSet<Key>>)>);

impl Suspects {
    /// Takes out the keys that were found equal before.
    pub fn narrow(&mut self, table: &Table, mut comparison: Comparison) -> Comparison {
        if table.is_streamed() {
            return comparison;
        }
        let (looks, suspects) = self.0.entry(table.name.clone()).or_default();
        *looks += 1;
        if comparison.complete && !comparison.keys.is_empty() {
            comparison.keys.retain(|key| suspects.as_ref().is_none_or(|suspects| suspects.contains(key)));
            (comparison.differs, *suspects) = (!comparison.keys.is_empty(), Some(comparison.keys.clone()));
        }
        comparison
    }

    pub fn needs_another_look(&self, table: &Table) -> bool {
        self.0.get(&table.name).is_some_and(|(looks, _)| *looks < LOOKS)
    }
}
