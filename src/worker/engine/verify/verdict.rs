//! The result of verifying one table, and the line that is printed for it.

use serde::{Deserialize, Serialize};

use super::decision::Repair;
use crate::{
    model::{Table, TableName, count_with_noun},
    verify::{Comparison, Key, Repaired},
};

const MAX_KEYS_SHOWN: usize = 20;

/// A worker sends this to the command as JSON, so the serialized names must not change.
#[derive(Serialize, Deserialize)]
pub struct Verdict {
    pub table: TableName,
    pub outcome: Outcome,
}

#[derive(Serialize, Deserialize)]
pub enum Outcome {
    Equal {
        rows: u64,
        /// Rows that only the target has, and that the spec says to keep.
        kept: u64,
    },
    Repaired {
        rows: u64,
        how: String,
    },
    Differs {
        how: String,
        /// The keys of some rows that differ. They are source data, so a status must not show them.
        keys: String,
    },
    /// The table could not be compared or repaired.
    Failed(String),
    /// The table is not expected to equal its source.
    #[serde(rename = "Passed")]
    NotCompared(String),
}

impl Verdict {
    pub fn is_failure(&self) -> bool {
        matches!(self.outcome, Outcome::Differs { .. } | Outcome::Failed(_))
    }

    /// The line for a terminal, which names the rows that differ.
    pub fn line_with_keys(&self) -> String {
        match &self.outcome {
            Outcome::Differs { keys, .. } => self.line() + keys,
            _ => self.line(),
        }
    }

    /// The line for a status, which holds no source data.
    pub fn line(&self) -> String {
        let (word, detail) = match &self.outcome {
            Outcome::Equal { rows, kept: 0 } => ("equal", count_with_noun(*rows, "row")),
            Outcome::Equal { rows, kept } => {
                ("equal", format!("{}, and {kept} that only the target keeps", count_with_noun(*rows, "row")))
            }
            Outcome::Repaired { rows, how } => ("repaired", format!("{}, {how}", count_with_noun(*rows, "row"))),
            Outcome::Differs { how, .. } => ("DIFFERS", how.clone()),
            Outcome::Failed(detail) => ("FAILED", detail.clone()),
            Outcome::NotCompared(detail) => ("not compared", detail.clone()),
        };
        format!("{word:<12}  {}: {detail}", self.table)
    }
}

impl Outcome {
    /// The outcome of a table that compared equal, after `repair` if there was one.
    pub(super) fn equal(rows: u64, kept: u64, repair: Option<&Repair>) -> Self {
        let how = match repair {
            None => return Self::Equal { rows, kept },
            Some(Repair::ByKey(Repaired { read_again, deleted })) => match (read_again, deleted) {
                (_, 0) => format!("{read_again} read again"),
                (0, _) => format!("{deleted} deleted"),
                _ => format!("{read_again} read again and {deleted} deleted"),
            },
            Some(Repair::Resync) => "resynced".into(),
        };
        Self::Repaired { rows, how }
    }

    pub(super) fn differs(table: &Table, comparison: &Comparison) -> Self {
        if table.key.is_empty() {
            let how = "some rows differ, but they cannot be listed because the table has no key".into();
            return Self::Differs { how, keys: String::new() };
        }
        let columns: Vec<_> = table.key_columns().into_iter().map(|column| column.name).collect();
        let shown: Vec<_> = comparison.keys.iter().take(MAX_KEYS_SHOWN).map(format_key).collect();
        let count = comparison.keys.len();
        let ellipsis = if shown.len() < count { ", ..." } else { "" };
        let at_least = if comparison.complete { "" } else { "at least " };
        Self::Differs {
            how: format!("{at_least}{count} of {}", count_with_noun(comparison.rows, "row")),
            keys: format!(", at ({}) = {}{ellipsis}", columns.join(", "), shown.join(", ")),
        }
    }
}

fn format_key(key: &Key) -> String {
    let values: Vec<_> =
        key.iter().map(|value| value.as_deref().unwrap_or("NULL").escape_debug().to_string()).collect();
    format!("({})", values.join(", "))
}
