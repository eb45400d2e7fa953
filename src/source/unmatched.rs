//! Entries of `tables` that have never matched a table, and so may be typos. No I/O.

use std::collections::BTreeSet;

use super::SelectionHistory;
use crate::model::{ColumnRule, Error, Plan, Reason, TableName, TableRule};

const MOST_NAMED: usize = 5;

pub struct Entries<'a> {
    /// Those that match now or once did. The File Zone remembers them, since a table may be dropped.
    pub matched: Vec<String>,
    unmatched: Vec<&'a TableRule>,
}

impl<'a> Entries<'a> {
    pub fn sort_out(plan: &'a Plan, existing: &BTreeSet<&TableName>, earlier: &SelectionHistory) -> Self {
        let has_matched = |rule: &&TableRule| {
            earlier.matched.contains(&rule.pattern.to_string())
                || match rule.pattern.exact() {
                    // A name is admitted also while the source lacks it, unless it is skipped.
                    Some(name) => existing.contains(&name) || is_skip(rule) && earlier.tables.contains(&name),
                    None => existing.iter().copied().chain(&earlier.tables).any(|name| rule.pattern.matches(name)),
                }
        };
        // Any other name that the source lacks is a failed table.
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
            names if names.len() <= MOST_NAMED => format!("The entries {} of tables match no table", names.join(", ")),
            names => format!(
                "The entries {} and {} more of tables match no table",
                names[..MOST_NAMED].join(", "),
                names.len() - MOST_NAMED
            ),
        };
        let remedy = "Correct or remove the entry, unless its table is yet to be made. A name with capitals needs double \
                      quotes.";
        Some(Error::new(Reason::UnmatchedEntry, cause, remedy))
    }

    /// Why a table must not be copied: an entry that would keep something back seems to be meant for it.
    pub fn holds_back(&self, table: &TableName) -> Option<Error> {
        let rule = self.unmatched.iter().find(|rule| protects(rule) && rule.pattern.nearly_matches(table))?;
        Some(Error::new(
            Reason::InvalidRule,
            format!(
                "{table} is held back, because the entry {} matches no table and may be meant for it",
                rule.pattern
            ),
            format!("Correct that entry. If it is right, add an entry that names {table} in full."),
        ))
    }
}

fn is_skip(rule: &TableRule) -> bool {
    rule.skip == Some(true)
}

/// Whether a typo in its name would let through what is meant to stay in the source.
fn protects(rule: &TableRule) -> bool {
    is_skip(rule) || rule.shaping.filter.is_some() || rule.shaping.columns.iter().any(ColumnRule::hides)
}
