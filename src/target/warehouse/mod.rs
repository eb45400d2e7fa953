//! Ten warehouses behind one loader: a [`Dialect`] writes each one's SQL, and a [`Client`] speaks its API.
//!
//! A warehouse cannot hold a transaction open across many requests, and some have none. So until `commit`, rows are
//! only bulk-loaded into staging tables and folded there. What is left for each table is one step that reads staging
//! tables alone, and that can be repeated.
//!
//! With transactions, these steps commit together with the positions. Without, they are first written to the
//! [`journal`], then run, then marked as done, and a worker that finds them there runs them again. DDL always goes
//! that second way. A statement that outlives its worker fails, at the journal's token or for want of its staging
//! table.

mod alter;
mod alter_columns;
mod aside;

pub(super) mod auth;
mod cells;
mod client;
mod commit;
mod dialect;
mod dml;
mod errand;
mod files;
mod form;
pub(super) mod http;
mod journal;
mod load;
mod members;
mod read_back;
mod reload;
mod session;
mod stage;
mod tables;
mod vendors;

use std::{collections::BTreeMap, sync::Arc};

use arrow_array::Int64Array;
use async_trait::async_trait;
pub use cells::{cell, print};
pub use client::{Answer, Cells, Heading};
use client::{Client, Stage};
pub use dialect::Dialect;
pub use errand::{BadKey, Errand};
pub use session::Session;

use self::{
    aside::Aside,
    commit::is_refusal,
    form::Form,
    journal::{Change, Journal, State, Stored, moved},
    load::Load,
    stage::Filling,
};
use super::{LoaderIdentity, ReadBack, TableCheckpoint, TableRole, Target, reload_plan::ExistingRows};
use crate::model::{
    self, BatchId, ChangeMetadata, ChangeSet, ColumnKind, Error, OnExistingTable, Position, Reason, Result, Table,
    TableName, calendar::now_ms, testing,
};

/// Rows wait in memory up to about this much, so that files are few.
const UNSENT_BYTES: u64 = 16 << 20;

pub struct Warehouse {
    session: Session,
    /// The River's id, fit for a table's name.
    river: String,
    place: TableRole,
    /// Of this connection's staging tables.
    prefix: String,
    /// None until `open`.
    journal: Option<Journal>,
    /// The journal of snapshots, as it was last read.
    asides: State,
    /// All by [`Table::record_name`].
    building: BTreeMap<TableName, Aside>,
    loads: BTreeMap<TableName, Load>,
    drafts: BTreeMap<TableName, Option<Stored>>,
    moves: BTreeMap<TableName, (BatchId, Position)>,
    /// Staging tables to drop, unless the journal needs them.
    litter: Vec<TableName>,
    /// The `__loaded_at` of the open transaction. It tells that transaction's rows from all others.
    now: i64,
}

impl Warehouse {
    pub async fn connect(warehouse: &model::Warehouse) -> Result<Self> {
        Ok(Self {
            session: Session::connect(warehouse).await?,
            river: String::new(),
            place: TableRole::Live,
            prefix: "repair_".into(),
            journal: None,
            asides: State::default(),
            building: BTreeMap::new(),
            loads: BTreeMap::new(),
            drafts: BTreeMap::new(),
            moves: BTreeMap::new(),
            litter: Vec::new(),
            now: 0,
        })
    }

    fn journal(&mut self) -> Result<&mut Journal> {
        self.journal.as_mut().ok_or_else(|| Error::internal("a target was used before it was opened"))
    }

    fn journal_name(&self, place: TableRole) -> TableName {
        let kind = if place == TableRole::Staging { "snapshots" } else { "positions" };
        TableName::new(&self.session.home, format!("{kind}_{}", self.river))
    }

    fn expect(&mut self, record: &TableCheckpoint) -> Result<()> {
        let stored = self.journal()?.state.stored.get(&record.table.checkpoint_name());
        if stored.is_some_and(|stored| stored.stands_at(record)) { Ok(()) } else { Err(moved()) }
    }

    fn aside_of(&mut self, table: &Table) -> Result<&mut Aside> {
        let name = table.checkpoint_name();
        let stored =
            self.journal()?.state.stored.get(&name).filter(|stored| stored.table.generation == table.generation);
        let segments = stored.map(|stored| stored.segments.clone()).unwrap_or_default();
        Ok(self.building.entry(name).or_insert(Aside { segments, filling: None }))
    }

    /// Keeps what waits in memory within bounds.
    async fn relieve(&mut self) -> Result<()> {
        let loading = self.loads.values_mut().filter_map(|load| load.filling.as_mut());
        let fillings: Vec<_> =
            loading.chain(self.building.values_mut().filter_map(|aside| aside.filling.as_mut())).collect();
        let most = testing::setting("UNSENT_BYTES").unwrap_or(UNSENT_BYTES);
        if fillings.iter().map(|filling| filling.bytes() as u64).sum::<u64>() > most {
            // With several, the rows may be another table's than the one that would get the blame.
            let is_alone = fillings.iter().filter(|filling| filling.bytes() > 0).count() == 1;
            for filling in fillings {
                let sent = filling.send(&self.session).await;
                sent.map_err(|error| if is_alone { error } else { Error { reason: Reason::Unreachable, ..error } })?;
            }
        }
        Ok(())
    }

    /// Drops the staging tables of earlier connections, and with them the ground under their statements.
    async fn sweep(&mut self) -> Result<()> {
        let home = &self.session.home;
        let names = self.session.query(&self.session.dialect.list_tables(home)).await?.rows().await?;
        let ours = names.into_iter().filter_map(|mut row| row.pop()?).filter(|name| name.starts_with(&self.prefix));
        self.litter.extend(ours.map(|name| TableName::new(home, name)));
        self.tidy().await;
        Ok(())
    }
}

fn diverged(cause: String) -> Error {
    Error::new(Reason::TargetDiverged, cause, "Tailrace loads the table again. Let nothing else write to it.")
}

fn explain(table: &Table) -> impl Fn(Error) -> Error {
    |error| match format!("Could not load {}. {}", table.target, error.cause) {
        cause if error.reason == Reason::TableNotFound => diverged(cause),
        cause if is_refusal(&error) => Error { cause, ..error },
        _ => error,
    }
}

#[async_trait]
impl Target for Warehouse {
    async fn open(&mut self, claim: LoaderIdentity) -> Result<Vec<TableCheckpoint>> {
        let digest = ring::digest::digest(&ring::digest::SHA256, claim.river.as_bytes());
        let short: String = digest.as_ref()[..6].iter().map(|byte| format!("{byte:02x}")).collect();
        let plain = claim.river.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        (self.river, self.place) = (format!("{plain:.48}_{short}"), claim.role);
        self.prefix = format!("{}_{short}_", if claim.role == TableRole::Staging { "aside" } else { "stage" });
        self.journal = Some(Journal::claim(&self.session, self.journal_name(claim.role)).await?);

        for name in self.journal()?.state.pending.keys().cloned().collect::<Vec<_>>() {
            match self.finish(&name, true).await {
                // It fails again, and for that table alone, when the loader comes to it.
                Err(error) if is_refusal(&error) => {}
                outcome => outcome?,
            }
        }
        let mut records = Vec::new();
        if claim.role == TableRole::Staging {
            let installed = Journal::peek(&self.session, &self.journal_name(TableRole::Live)).await?.stored;
            // The connection that installs a snapshot writes only its own journal.
            let is_installed = |(name, aside): &(&TableName, &Stored)| {
                installed
                    .get(name)
                    .is_some_and(|own| own.zone == aside.zone && own.table.generation >= aside.table.generation)
            };
            let asides = self.journal()?.state.stored.iter().filter(is_installed);
            let gone: Vec<_> = asides.map(|(name, _)| Change::Set(name.clone(), None)).collect();
            if !gone.is_empty() {
                self.journal()?.write(gone, Vec::new()).await?;
            }
            records.extend(installed.values().map(|stored| stored.record(TableRole::Live)));
        }
        self.sweep().await?;
        records.extend(self.journal()?.state.stored.values().map(|stored| stored.record(claim.role)));
        Ok(records)
    }

    /// Sends a row the way that all rows go, and reads it back.
    async fn check(&mut self, schema: Option<&str>) -> Result<String> {
        let (session, vendor) = (&self.session, self.session.dialect.traits().limits.name);
        session.client.clone().check().await?;
        let mut filling = Filling::new(session.scratch("check_"));
        let mut made = vec![filling.stage.name.clone()];
        filling.push(vec![(Heading::new("c0", ColumnKind::Int64), Arc::new(Int64Array::from(vec![1])))])?;
        let tried = async {
            filling.load(session).await?;
            let rows = format!("SELECT c0 FROM {}", session.dialect.table(&filling.stage.name));
            if session.number(&format!("SELECT count(*) FROM ({rows}) q")).await? != 1 {
                let remedy = "Check that the warehouse reads the same location that the Target's staging names.";
                return Err(Error::new(
                    Reason::InvalidSpec,
                    format!("A row that was sent to {vendor} did not arrive"),
                    remedy,
                ));
            }
            let Some(schema) = schema else { return Ok(()) };
            // A schema that is missing is made by the first load, not by a check.
            let probe = TableName::new(schema, session.scratch("tailrace_check_").name);
            match session.execute(&session.dialect.create_as(&probe, &rows)).await {
                Err(error) if error.reason == Reason::TableNotFound => Ok(()),
                outcome => outcome.map(|()| made.push(probe)),
            }
        };
        let tried = tried.await;
        if !tried.as_ref().is_err_and(|error| {
            matches!(error.reason, Reason::Unreachable | Reason::AuthenticationFailed | Reason::TlsFailed)
        }) {
            session.discard(made).await;
        }
        tried.map(|()| format!("{vendor}, writable"))
    }

    /// The expressions are tried on one row of NULLs.
    async fn preview(&mut self, table: &Table) -> Result<Vec<(String, String)>> {
        let (form, dialect) = (Form::new(&self.session.dialect, Arc::new(table.clone())), &self.session.dialect);
        form.method()?;
        if !table.shaping.calculated.is_empty() {
            let nulls = form.select(|at| dialect.literal(form.columns[at].kind, None), "0", "1", "");
            self.session.query(&form.calculated(&nulls)).await.map_err(|error| match error.reason {
                Reason::StatementFailed | Reason::TableNotFound => {
                    let cause = format!("An expression of {} is refused. {}", table.name, error.cause);
                    Error::new(Reason::InvalidRule, cause, "Write it in the target's SQL, over the target's names.")
                }
                _ => error,
            })?;
        }
        let key = form.dml().key;
        let typed = |(at, column): (usize, &Heading)| {
            (column.name.clone(), dialect.column_type(column.kind, key.contains(&at)))
        };
        Ok(form.columns.iter().enumerate().map(typed).collect())
    }

    async fn has_rows(&mut self, table: &Table) -> Result<bool> {
        self.holds_rows(&table.target).await
    }

    async fn read_back(&mut self, table: &Arc<Table>) -> Result<ReadBack> {
        read_back::read_back(&self.session, Form::new(&self.session.dialect, table.clone())).await
    }

    async fn begin(&mut self) -> Result<()> {
        let last = self.journal.as_ref().map_or(0, |journal| journal.state.clock).max(self.now);
        self.now = (now_ms() * 1000).max(last + 1000);
        Ok(())
    }

    async fn violation(&mut self) -> Result<Option<(TableName, Error)>> {
        Ok(self.prepare().await)
    }

    async fn commit(&mut self) -> Result<()> {
        self.take_effect().await
    }

    async fn rollback(&mut self) -> Result<()> {
        let scratch = std::mem::take(&mut self.loads).into_values().flat_map(|load| load.scratch);
        self.litter.extend(scratch.filter(|table| table.name.starts_with(&self.prefix)));
        // Only a snapshot that has changed since its last commit must go on in a new stage.
        let state = self.journal.as_ref().map(|journal| &journal.state);
        let is_ahead = |name: &TableName, aside: &mut Aside| {
            let stored = state.and_then(|state| state.stored.get(name)?.segments.last());
            let end = |segment: &journal::Segment| (segment.name.clone(), segment.last);
            stored.map(end) != aside.segments.last().map(end) || self.drafts.contains_key(name)
        };
        let undone: Vec<_> = self.building.extract_if(.., is_ahead).flat_map(|(_, aside)| aside.segments).collect();
        self.litter.extend(undone.into_iter().map(|segment| segment.name));
        self.drafts.clear();
        self.moves.clear();
        self.tidy().await;
        Ok(())
    }

    async fn replace_checkpoint(&mut self, old: Option<&TableCheckpoint>, new: Option<&TableCheckpoint>) -> Result<()> {
        if let Some(old) = old.filter(|old| old.role == self.place) {
            self.expect(old)?;
            self.drafts.insert(old.table.checkpoint_name(), None);
        }
        let Some(new) = new else { return Ok(()) };
        let (mut stored, session) = (Stored::new(new.clone()), self.session.clone());
        if new.role == TableRole::Staging {
            let aside = self.aside_of(&new.table)?;
            aside.load(&session).await.map_err(explain(&new.table))?;
            stored.segments.clone_from(&aside.segments);
        }
        if new.position > Position(0) {
            self.building.remove(&new.table.checkpoint_name());
        }
        self.drafts.insert(new.table.checkpoint_name(), Some(stored));
        Ok(())
    }

    async fn advance(&mut self, records: &[&TableCheckpoint], batch: BatchId, lsn: Position) -> Result<()> {
        for record in records {
            self.expect(record)?;
            self.moves.insert(record.table.checkpoint_name(), (batch, lsn));
        }
        Ok(())
    }

    async fn check_name_available(&mut self, table: &Table, policy: OnExistingTable) -> Result<()> {
        Form::new(&self.session.dialect, Arc::new(table.clone())).method()?;
        self.owner_of(table).await.and_then(|owner| owner.check_policy(table, policy)).map_err(explain(table))
    }

    async fn create_staging(&mut self, table: &Table) -> Result<()> {
        self.building.insert(table.checkpoint_name(), Aside::default());
        Ok(())
    }

    async fn drop_staging(&mut self, table: &Table) -> Result<()> {
        let segments = std::mem::take(&mut self.aside_of(table)?.segments);
        self.litter.extend(segments.into_iter().map(|segment| segment.name));
        self.building.remove(&table.checkpoint_name());
        Ok(())
    }

    async fn fill_staging(&mut self, table: &Table, delta: &ChangeSet) -> Result<()> {
        let (session, prefix, now) = (self.session.clone(), self.prefix.clone(), self.now);
        self.aside_of(table)?.fill(&session, &prefix, table, delta, now).await.map_err(explain(table))?;
        self.relieve().await
    }

    async fn finish_staging(&mut self, _: &Table, _: ChangeMetadata) -> Result<()> {
        Ok(())
    }

    async fn reload(
        &mut self,
        _: Option<&Table>,
        table: &Table,
        policy: OnExistingTable,
        stamp: ChangeMetadata,
    ) -> Result<()> {
        self.reload_table(table, policy, stamp).await.map_err(explain(table))
    }

    /// Aside, each segment keeps the columns that it has.
    async fn alter_columns(&mut self, place: TableRole, _: &Table, new: &Table) -> Result<()> {
        if place == TableRole::Live {
            self.catch_up(new).await.map_err(explain(new))?;
            self.apply_column_changes(new, ExistingRows::Current).await.map_err(explain(new))?;
        }
        Ok(())
    }

    async fn merge(&mut self, table: &Table, delta: &ChangeSet, _: super::MergeAttempt) -> Result<()> {
        async { self.load_of(table).await?.merge(delta).await }.await.map_err(explain(table))?;
        self.relieve().await
    }

    async fn rewind(&mut self, table: &Table, lsn: Position) -> Result<()> {
        async { self.load_of(table).await?.rewind(lsn).await }.await.map_err(explain(table))
    }
}
