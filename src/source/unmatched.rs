//! Finds the entries of `tables` that have never matched a table, and so may be typos. No I/O.

use std::collections::BTreeSet;

use super::SelectionHistory;
use crate::model::{ColumnRule, Error, Plan, Reason, TableName, TableRule};

const MAX_NAMED: usize = 5;

pub struct Entries<'a> {
    /// The entries that match a table or once did. The File Zone remembers them, because a table may be dropped.
    pub matched: Vec<String>,
    unmatched: Vec<&'a TableRule>,
}

impl<'a> Entries<'a> {
    pub fn classify(plan: &'a Plan, existing: &BTreeSet<&TableName>, earlier: &SelectionHistory) -> Self {
        let has_matched = |rule: &&TableRule| {
            earlier.matched.contains(&rule.pattern.to_string())
                || match rule.pattern.exact() {
                    // The history also lists a name that the source lacks, so it proves a match only for a skipped
                    // table.
                    Some(name) => existing.contains(&name) || is_skip(rule) && earlier.tables.contains(&name),
                    None => existing.iter().copied().chain(&earlier.tables).any(|name| rule.pattern.matches(name)),
                }
        };
        // Any other entry with an exact name is reported as a failed table if the source lacks it.
        let entries = plan.tables.iter().filter(|rule| rule.pattern.exact().is_none() || protects(rule));
        let (matched, unmatched): (Vec<_>, Vec<_>) = entries.partition(has_matched);
        Self { matched: matched.iter().map(|rule| rule.pattern.to_string()).collect(), unmatched }
    }

    pub fn warning(&self) -> Option<Error> {
        let unreported = self.unmatched.iter().filter(|rule| rule.pattern.exact().is_none() || is_skip(rule));
        let names: Vec<_> = unreported.map(|rule| rule.pattern.to_string()).collect();
        let cause = match names.as_slice() {
            [] => return None,
            [name] => format!("The entry {name} of tables matches no table"),
            names if names.len() <= MAX_NAMED => format!("The entries {} of tables match no table", names.join(", ")),
            names => format!(
                "The entries {} and {} more of tables match no table",
                names[..MAX_NAMED].join(", "),
                names.len() - MAX_NAMED
            ),
        };
        let remedy = "Correct or remove the entry, unless its table will be created later. A name with capital letters \
                      needs double quotes.";
        Some(Error::new(Reason::UnmatchedEntry, cause, remedy))
    }

    /// Why a table must not be copied: an unmatched entry that would skip, filter or hide data seems meant for it.
    pub fn likely_typo_for(&self, table: &TableName) -> Option<Error> {
        let rule = self.unmatched.iter().find(|rule| protects(rule) && rule.pattern.nearly_matches(table))?;
        Some(Error::new(
            Reason::InvalidRule,
            format!(
                "{table} is not copied, because the entry {} matches no table and may be meant for it",
                rule.pattern
            ),
            format!("Correct that entry. If it is right, add an entry that names {table} in full."),
        ))
    }
}

fn is_skip(rule: &TableRule) -> bool {
    rule.skip == Some(true)
}

/// Whether a typo in the entry's name would copy data that is meant to stay in the source.
fn protects(rule: &TableRule) -> bool {
    is_skip(rule) || rule.shaping.filter.is_some() || rule.shaping.columns.iter().any(ColumnRule::hides)
}
