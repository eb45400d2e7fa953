//! `verify` from beginning to end: compare, make sure of what differs, repair, and compare again.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::Engine;
use crate::{
    model::{Error, Reason, Result, Table, TableName, TableState},
    source::{self, Source},
    verify::{Comparison, Key, Verifier},
};

/// Enough for a repair by keys, a reload, and a table that changes in between.
const ROUNDS: usize = 5;
const KEYS_SHOWN: usize = 20;

#[derive(Serialize, Deserialize)]
pub struct Verdict {
    pub table: TableName,
    pub outcome: Outcome,
}

#[derive(Serialize, Deserialize)]
pub enum Outcome {
    Equal {
        rows: u64,
    },
    Repaired {
        rows: u64,
        how: String,
    },
    Differs(String),
    /// Could not be compared.
    Failed(String),
    /// Is not meant to be equal.
    Passed(String),
}

/// What has been tried on a table.
#[derive(Clone, Copy, PartialEq)]
enum Repair {
    Keys(usize),
    Reload,
}

impl Engine {
    pub(super) async fn audit(&self, repair: bool) -> Result<Vec<Verdict>> {
        let source = self.wait_for(|_, _, _| true).await?;
        if source.plans.borrow().target.paused {
            return Err(Error::new(
                Reason::TargetConflict,
                "The target is paused, so it is behind the source",
                "Set target.paused to false first.",
            ));
        }
        let _steady = self.board.requests().borrow().steady.clone();
        let verifier = Verifier { source: &source, gate: &self.gate };
        let (mut settled, mut repairs) = (BTreeMap::new(), BTreeMap::new());
        self.bring_up_to_date(&source).await?;
        if repair && self.reload_damaged(&source, &mut repairs) {
            self.bring_up_to_date(&source).await?;
        }
        for round in 1..=ROUNDS {
            let compared = tokio::select! {
                compared = verifier.compare(|table| !settled.contains_key(&table.name)) => compared?,
                Err(error) = self.wait_for(|_, _, _| false) => return Err(error),
            };
            let mut doubtful = Vec::new();
            for (table, comparison) in compared {
                match comparison {
                    Ok(Comparison { differs: false, rows, .. }) => {
                        drop(settled.insert(table.name.clone(), equal(rows, repairs.get(&table.name))))
                    }
                    other => doubtful.push((table, other)),
                }
            }
            if doubtful.is_empty()
                && self
                    .report()
                    .tables
                    .iter()
                    .all(|table| !matches!(table.state, TableState::Waiting | TableState::Snapshotting))
            {
                break;
            }
            // A difference may come from a change of the table that capture had not seen yet.
            self.bring_up_to_date(&source).await?;
            for (table, comparison) in
                doubtful.into_iter().filter(|(table, _)| round == ROUNDS || is_current(&source, table))
            {
                let tried = repairs.get(&table.name).copied();
                let outcome = match comparison {
                    Err(error) if error.reason == Reason::TableChanged && round < ROUNDS => continue,
                    comparison if repair && tried != Some(Repair::Reload) && round < ROUNDS => {
                        let keys = comparison.ok().filter(|comparison| {
                            comparison.complete && tried.is_none() && !table.appends() && table.has_plain_key()
                        });
                        repairs.insert(table.name.clone(), self.repair(&verifier, &table, keys).await);
                        continue;
                    }
                    Ok(comparison) => Outcome::Differs(describe(&table, &comparison)),
                    Err(error) => Outcome::Failed(error.to_string()),
                };
                settled.insert(table.name.clone(), outcome);
            }
            self.bring_up_to_date(&source).await?;
        }

        let verdict = |table: crate::model::TableReport| {
            let outcome = settled.remove(&table.name).unwrap_or_else(|| match (table.state, table.error) {
                (_, Some(error)) => Outcome::Failed(error.to_string()),
                (TableState::Skipped, _) => Outcome::Passed("skipped".into()),
                (TableState::SnapshotPaused, _) => Outcome::Passed("its historical load is paused".into()),
                _ => Outcome::Failed("It is being loaded again. Try again when it is streaming.".into()),
            });
            Verdict { table: table.name, outcome }
        };
        Ok(self.report().tables.into_iter().map(verdict).collect())
    }

    async fn bring_up_to_date(&self, source: &Source) -> Result<()> {
        let plan = source.plans.borrow().clone();
        self.reach(source::mark(&plan).await?).await.map(drop)
    }

    async fn repair(&self, verifier: &Verifier<'_>, table: &Table, keys: Option<Comparison>) -> Repair {
        if let Some(Comparison { keys, .. }) = keys {
            match verifier.repair(table.generation, &keys).await {
                Ok(()) => return Repair::Keys(keys.len()),
                Err(error) => tracing::info!("{}", error.cause),
            }
        }
        self.board.reload(&table.name, table.generation, "it differs from the source");
        Repair::Reload
    }

    /// Whether there were any.
    fn reload_damaged(&self, source: &Source, repairs: &mut BTreeMap<TableName, Repair>) -> bool {
        let damaged = self
            .report()
            .tables
            .into_iter()
            .filter(|table| table.error.as_ref().is_some_and(|error| error.reason == Reason::ZoneDamaged));
        for name in damaged.map(|table| table.name) {
            let Some(generation) = source.zone.state().tables.get(&name).map(|log| log.table().generation) else {
                continue;
            };
            self.board.reload(&name, generation, "a file of it is damaged");
            repairs.insert(name, Repair::Reload);
        }
        !repairs.is_empty()
    }
}

/// Whether the columns that were compared are still the table's.
fn is_current(source: &Source, compared: &Arc<Table>) -> bool {
    let state = source.zone.state();
    let log = state.log(&compared.name, compared.generation).filter(|log| log.followed.is_active());
    log.is_some_and(|log| compared.columns.iter().all(|column| log.table().columns.contains(column)))
}

fn equal(rows: u64, repair: Option<&Repair>) -> Outcome {
    match repair {
        None => Outcome::Equal { rows },
        Some(Repair::Keys(keys)) => Outcome::Repaired { rows, how: format!("{keys} read again") },
        Some(Repair::Reload) => Outcome::Repaired { rows, how: "loaded again".into() },
    }
}

fn describe(table: &Table, comparison: &Comparison) -> String {
    if table.key.is_empty() {
        return "its rows differ, and it has no key to name them by".into();
    }
    let names: Vec<_> = table.key_columns().into_iter().map(|column| column.name).collect();
    let show = |key: &Key| {
        format!(
            "({})",
            key.iter()
                .map(|part| part.as_deref().unwrap_or("NULL").escape_debug().to_string())
                .collect::<Vec<_>>()
                .join(", ")
        )
    };
    let shown: Vec<_> = comparison.keys.iter().take(KEYS_SHOWN).map(show).collect();
    let (count, more) = (comparison.keys.len(), if shown.len() < comparison.keys.len() { ", ..." } else { "" });
    let at_least = if comparison.complete { "" } else { "at least " };
    format!("{at_least}{count} of {} rows, at ({}) = {}{more}", comparison.rows, names.join(", "), shown.join(", "))
}
