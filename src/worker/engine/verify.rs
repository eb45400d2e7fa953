//! `verify` from beginning to end: compare, make sure of what differs, repair, and compare again.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Engine, catch_up::check_loading};
use crate::{
    capture::Capture,
    model::{BackfillMode, KeptRows, Reason, Result, Table, TableName, TablePattern, TableState, counted},
    verify::{Comparison, Key, Repaired, Suspects, Verifier},
    worker_state::Command,
    zone::{BatchDraft, Entry, Reposition},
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
        /// Further rows that the spec keeps in the target.
        kept: u64,
    },
    Repaired {
        rows: u64,
        how: String,
    },
    Differs {
        how: String,
        /// Some of the rows' keys, which no status may show.
        keys: String,
    },
    /// Could not be compared.
    Failed(String),
    /// Is not meant to be equal.
    Passed(String),
}

impl Verdict {
    pub fn is_bad(&self) -> bool {
        matches!(self.outcome, Outcome::Differs { .. } | Outcome::Failed(_))
    }

    pub fn line(&self, with_keys: bool) -> String {
        let (word, detail) = match &self.outcome {
            Outcome::Equal { rows, kept: 0 } => ("equal", counted(*rows, "row")),
            Outcome::Equal { rows, kept } => {
                ("equal", format!("{}, and {kept} that only the target keeps", counted(*rows, "row")))
            }
            Outcome::Repaired { rows, how } => ("repaired", format!("{}, {how}", counted(*rows, "row"))),
            Outcome::Differs { how, keys } => ("DIFFERS", format!("{how}{}", if with_keys { keys } else { "" })),
            Outcome::Failed(detail) => ("FAILED", detail.clone()),
            Outcome::Passed(detail) => ("not compared", detail.clone()),
        };
        format!("{word:<12}  {}: {detail}", self.table)
    }
}

/// What has been tried on a table.
#[derive(Clone, Copy, PartialEq)]
enum Repair {
    Keys(Repaired),
    Reload,
}

impl Engine {
    /// No patterns means all tables.
    pub async fn verify_tables(&self, tables: &[TablePattern], repair: bool) -> Result<Vec<Verdict>> {
        let capture = self.running_capture().await?;
        check_loading(&capture.plan())?;
        let _no_full_loads = self.state.commands.pause_full_loads();
        let verifier = Verifier { capture: &capture, loader: &self.loader_control };
        let (mut settled, mut repairs) = (BTreeMap::new(), BTreeMap::new());
        self.bring_up_to_date(&capture, tables).await?;
        if repair && self.reload_damaged(&capture, &mut repairs) {
            self.bring_up_to_date(&capture, tables).await?;
        }
        let mut suspects = Suspects::default();
        for round in 1..=ROUNDS {
            let compared = self
                .unless_failing(
                    verifier.compare(|table| table.name.is_among(tables) && !settled.contains_key(&table.name)),
                )
                .await?;
            let mut doubtful = Vec::new();
            for (table, comparison) in compared {
                match comparison.map(|comparison| suspects.narrow(&table, comparison)) {
                    Ok(Comparison { differs: false, rows, kept, .. }) => {
                        drop(settled.insert(table.name.clone(), equal(rows, kept, repairs.get(&table.name))))
                    }
                    other => doubtful.push((table, other)),
                }
            }
            if doubtful.is_empty()
                && self
                    .report()
                    .tables
                    .iter()
                    .filter(|table| table.name.is_among(tables))
                    .all(|table| !matches!(table.state, TableState::Waiting | TableState::Snapshotting))
            {
                break;
            }
            // A difference may come from a change of the table that capture had not seen yet.
            self.bring_up_to_date(&capture, tables).await?;
            for (table, comparison) in
                doubtful.into_iter().filter(|(table, _)| round == ROUNDS || is_current(&capture, table))
            {
                let tried = repairs.get(&table.name).copied();
                let outcome = match comparison {
                    Err(error)
                        if matches!(error.reason, Reason::TableChanged | Reason::ServerBusy) && round < ROUNDS =>
                    {
                        continue;
                    }
                    Ok(_) if suspects.needs_another_look(&table) && round < ROUNDS => continue,
                    Ok(comparison)
                        if repair
                            && !is_repaired_by_key(&table, &comparison, tried)
                            && !reload_keeps(&capture, &table, &comparison) =>
                    {
                        Outcome::Failed(format!(
                            "It differs, and only a reload can repair it. That would delete {} that only the target keeps. To accept that, run `tailrace history restart RIVER {}`.",
                            counted(comparison.kept, "row"),
                            table.name
                        ))
                    }
                    comparison if repair && tried != Some(Repair::Reload) && round < ROUNDS => {
                        let keys = comparison.ok().filter(|comparison| is_repaired_by_key(&table, comparison, tried));
                        let may_reload =
                            keys.as_ref().is_none_or(|comparison| reload_keeps(&capture, &table, comparison));
                        let by_key = match keys {
                            Some(comparison) => Some(verifier.repair(table.generation, &comparison.keys).await),
                            None => None,
                        };
                        match by_key {
                            Some(Ok(repaired)) => drop(repairs.insert(table.name.clone(), Repair::Keys(repaired))),
                            Some(Err(error)) if !may_reload => {
                                drop(settled.insert(table.name.clone(), Outcome::Failed(error.to_string())))
                            }
                            _ => {
                                self.state.commands.resync(&table, "it differs from the source");
                                repairs.insert(table.name.clone(), Repair::Reload);
                            }
                        }
                        continue;
                    }
                    Ok(comparison) => differs(&table, &comparison),
                    Err(error) => Outcome::Failed(error.to_string()),
                };
                settled.insert(table.name.clone(), outcome);
            }
            self.bring_up_to_date(&capture, tables).await?;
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
        let verdicts: Vec<_> =
            self.report().tables.into_iter().filter(|table| table.name.is_among(tables)).map(verdict).collect();
        forget_passed_over(&capture, &verdicts).await?;
        Ok(verdicts)
    }

    /// Whether there were any.
    fn reload_damaged(&self, capture: &Capture, repairs: &mut BTreeMap<TableName, Repair>) -> bool {
        let damaged = self
            .report()
            .tables
            .into_iter()
            .filter(|table| table.error.as_ref().is_some_and(|error| error.reason == Reason::ZoneDamaged));
        for name in damaged.map(|table| table.name) {
            let Some(generation) = capture.zone.state().tables.get(&name).map(|log| log.table().generation) else {
                continue;
            };
            let reason = "one of its files in the File Zone is damaged".into();
            self.state.commands.send(Command::Resync { table: name.clone(), generation, reason });
            repairs.insert(name, Repair::Reload);
        }
        !repairs.is_empty()
    }
}

/// A table that has proved equal no longer lacks what a change of position passed over.
async fn forget_passed_over(capture: &Capture, verdicts: &[Verdict]) -> Result<()> {
    let equal =
        verdicts.iter().filter(|verdict| matches!(verdict.outcome, Outcome::Equal { .. } | Outcome::Repaired { .. }));
    let mended = |Verdict { table, .. }: &Verdict| {
        let state = capture.zone.state();
        let log = state.tables.get(table).filter(|log| log.reposition.skipped_range.is_some())?;
        let moved = Reposition { skipped_range: None, ..log.reposition };
        Some(Entry::Repositioned { table: table.clone(), generation: log.table().generation, reposition: moved })
    };
    let entries: Vec<_> = equal.filter_map(mended).collect();
    if entries.is_empty() { Ok(()) } else { capture.zone.commit(BatchDraft::of(entries)).await.map(drop) }
}

/// Whether the columns that were compared are still the table's.
fn is_current(capture: &Capture, compared: &Arc<Table>) -> bool {
    let state = capture.zone.state();
    let log = state.generation(&compared.name, compared.generation).filter(|log| log.tracked.is_active());
    log.is_some_and(|log| {
        compared.columns.iter().filter(|column| !column.is_dropped()).all(|column| log.table().columns.contains(column))
    })
}

fn equal(rows: u64, kept: u64, repair: Option<&Repair>) -> Outcome {
    match repair {
        None => Outcome::Equal { rows, kept },
        Some(Repair::Keys(Repaired { read_again, deleted })) => {
            let how = match (read_again, deleted) {
                (_, 0) => format!("{read_again} read again"),
                (0, _) => format!("{deleted} deleted"),
                _ => format!("{read_again} read again and {deleted} deleted"),
            };
            Outcome::Repaired { rows, how }
        }
        Some(Repair::Reload) => Outcome::Repaired { rows, how: "loaded again".into() },
    }
}

fn differs(table: &Table, comparison: &Comparison) -> Outcome {
    if table.key.is_empty() {
        return Outcome::Differs {
            how: "its rows differ, and it has no key to name them by".into(),
            keys: String::new(),
        };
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
    let keys = format!(", at ({}) = {}{more}", names.join(", "), shown.join(", "));
    Outcome::Differs { how: format!("{at_least}{count} of {}", counted(comparison.rows, "row")), keys }
}

fn is_repaired_by_key(table: &Table, comparison: &Comparison, tried: Option<Repair>) -> bool {
    comparison.complete && tried.is_none() && !table.is_append_only() && table.has_plain_key()
}

/// Whether a reload would leave alone the rows that only the target keeps.
fn reload_keeps(capture: &Capture, table: &Table, comparison: &Comparison) -> bool {
    let reloaded = Table { start: BackfillMode::Snapshot, ..table.clone() };
    let kept = KeptRows::of(Some(table), &reloaded, capture.plan().target.on_existing_table, false);
    comparison.kept == 0 || matches!(kept, KeptRows::Unreplaced | KeptRows::Adopted | KeptRows::History)
}
