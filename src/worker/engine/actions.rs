//! What each action does. Each may be begun again after a crash at any point.

use std::collections::BTreeSet;

use tokio::sync::OwnedMutexGuard;

use super::{Engine, catch_up::check_loading};
use crate::{
    capture::{Capture, RestartOutcome},
    load::ControlGuard,
    model::{
        Action, Error, Generation, Operation, Reason, Result, Table, TableName, TablePattern, TableState, check_known,
        counted,
    },
};

/// The tables that an action is about, each with the generation that it had when the action began.
pub type Subjects = [(TableName, Option<Generation>)];

/// Later actions wait until this is dropped.
pub struct Turn {
    pub _order: OwnedMutexGuard<()>,
    pub rest: Option<ControlGuard>,
}

pub struct Done {
    pub succeeded: bool,
    pub message: String,
    pub details: Vec<String>,
}

impl Done {
    pub fn with(message: String, details: Vec<String>) -> Self {
        Self { succeeded: true, message, details }
    }

    pub fn failed(message: String) -> Self {
        Self { succeeded: false, message, details: Vec::new() }
    }
}

impl Engine {
    pub(super) async fn carry_out(
        &self,
        capture: &Capture,
        action: &Action,
        deed: &Operation,
        subjects: &Subjects,
        turn: Turn,
    ) -> Result<Done> {
        let tables = &action.tables;
        check_known(tables, &self.known_tables(capture))?;
        // Only what changes a table keeps its turn.
        let turn = (!subjects.is_empty()).then_some(turn);
        match deed {
            Operation::RestartHistoricalLoad { .. } | Operation::ChangePosition(_) | Operation::SetCursor(_)
                if subjects.is_empty() =>
            {
                let remedy = "An LSN or a time is for streaming tables, and a cursor for polled ones. Name a skipped table in full.";
                Err(Error::new(Reason::InvalidSpec, "The action suits none of these tables", remedy))
            }
            Operation::RunNow => {
                check_loading(&capture.plan())?;
                self.load_now(capture, tables, "All that was committed before is loaded.".into(), Vec::new()).await
            }
            Operation::RestartHistoricalLoad { discard_history } => {
                self.restart(capture, subjects, *discard_history, turn).await
            }
            Operation::ChangePosition(moment) => self.change_position(capture, action, subjects, *moment, turn).await,
            Operation::SetCursor(cursor) => {
                for (table, _) in subjects {
                    self.unless_failing(capture.set_cursor(table, cursor, &action.name)).await?;
                }
                drop(turn);
                self.load_now(
                    capture,
                    tables,
                    format!("{} read on from the cursor.", count(subjects.len())),
                    Vec::new(),
                )
                .await
            }
            Operation::Restore { moment, schema } => self.restore(capture, action, *moment, schema).await,
            Operation::Verify { repair } => self.verify(tables, *repair).await,
        }
    }

    /// The tables that an action changes. A pattern takes only those that it suits, and a name is refused later.
    pub(super) fn subjects(
        &self,
        capture: &Capture,
        action: &Action,
        deed: &Operation,
    ) -> Vec<(TableName, Option<Generation>)> {
        let suits: fn(&Table) -> bool = match deed {
            Operation::RestartHistoricalLoad { .. } => |_| true,
            Operation::ChangePosition(_) => Table::is_streamed,
            Operation::SetCursor(_) => |table| table.extract.is_incremental(),
            Operation::RunNow | Operation::Restore { .. } | Operation::Verify { .. } => return Vec::new(),
        };
        let names = self.known_tables(capture).into_iter().filter(|name| name.is_among(&action.tables));
        let state = capture.zone.state();
        let subject = |name: TableName| {
            let log = state.tables.get(&name);
            let is_suited =
                log.is_some_and(|log| log.tracked.is_active() && !log.tracked.options.load_once && suits(log.table()));
            (is_suited || is_named(&name, &action.tables)).then(|| (name, log.map(|log| log.table().generation)))
        };
        names.filter_map(subject).collect()
    }

    /// With those that are skipped, failed or gone.
    fn known_tables(&self, capture: &Capture) -> BTreeSet<TableName> {
        let reported = self.report().tables.into_iter().map(|table| table.name);
        reported.chain(capture.zone.state().tables.keys().cloned()).collect()
    }

    /// Ends an action by loading what it caused, which fails it if one of its tables does.
    pub(super) async fn load_now(
        &self,
        capture: &Capture,
        tables: &[TablePattern],
        message: String,
        details: Vec<String>,
    ) -> Result<Done> {
        if capture.plan().target.paused {
            return Ok(Done::with(format!("{message} The target is paused, so loading waits."), details));
        }
        self.bring_up_to_date(capture, tables).await?;
        let reported = self.report().tables.into_iter();
        let failed = reported.filter(|table| table.state == TableState::Failed && table.name.is_among(tables));
        let failures: Vec<_> = failed.filter_map(|table| Some(format!("{}: {}", table.name, table.error?))).collect();
        Ok(match failures.first() {
            None => Done::with(message, details),
            Some(first) => Done {
                message: format!("{} failed. {first}", count(failures.len())),
                succeeded: false,
                details: failures,
            },
        })
    }

    async fn restart(&self, capture: &Capture, subjects: &Subjects, discard: bool, turn: Option<Turn>) -> Result<Done> {
        self.unless_failing(capture.restart(subjects, discard)).await?;
        drop(turn);
        let tables = count(subjects.len());
        if capture.plan().target.paused {
            return Ok(Done::with(
                format!("{tables} started over. The target is paused, so loading waits."),
                Vec::new(),
            ));
        }
        let mut paused = Vec::new();
        for subject in subjects {
            if self.unless_failing(capture.wait_for_restart(subject)).await? == RestartOutcome::Paused {
                paused.push(format!("{}: its historical load is paused", subject.0));
            }
        }
        let what = if paused.is_empty() { "loaded again" } else { "started over" };
        Ok(Done::with(format!("{tables} {what}."), paused))
    }

    async fn verify(&self, tables: &[TablePattern], repair: bool) -> Result<Done> {
        let mut verdicts = self.verify_tables(tables, repair).await?;
        verdicts.sort_by_key(|verdict| !verdict.is_bad());
        let bad = verdicts.iter().filter(|verdict| verdict.is_bad()).count();
        let message = match bad {
            0 => "The target equals the source.".into(),
            _ => format!("{} could not be proved equal. `tailrace verify` names the rows.", count(bad)),
        };
        Ok(Done { succeeded: bad == 0, message, details: verdicts.iter().map(|verdict| verdict.line(false)).collect() })
    }
}

pub fn is_named(table: &TableName, patterns: &[TablePattern]) -> bool {
    patterns.iter().any(|pattern| pattern.exact().as_ref() == Some(table))
}

pub fn count(tables: usize) -> String {
    counted(tables as u64, "table")
}
