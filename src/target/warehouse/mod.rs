//! One loader for ten warehouses. A [`Dialect`] writes each vendor's SQL, and a [`Client`] calls its API.
//!
//! A table's rows and its checkpoint must change together. One long transaction cannot ensure that, because a warehouse
//! cannot keep a transaction open across many requests, and some have no transactions. So until `commit`, changes are
//! only bulk-loaded into staging tables and combined there. That leaves one step for each table, which reads only
//! staging tables and is safe to repeat.
//!
//! If the warehouse has transactions, these steps commit together with the checkpoints. Otherwise they are written to
//! the [`commit_log`], run, and marked as done, and a worker that finds unfinished steps there runs them again. DDL
//! always takes this second route. A statement that outlives its worker fails, either at the commit log's fencing token
//! or because its staging table has been dropped.
//!
//! A *staging table* is in the warehouse. The *staging location* is the bucket from which some vendors read files.

mod alter_columns;
mod alter_plan;
pub(super) mod auth;
mod catalog;
mod cells;
mod client;
mod commit;
mod commit_log;
mod dialect;
mod dml;
pub(super) mod http;
mod key_bounds;
mod layout_columns;
mod load;
mod members;
mod nested;
mod partial_reload;
mod partition_batches;
mod read_back;
mod reload;
mod restamp;
mod session;
mod shared_layout;
mod sliced_read;
mod sql_step;
mod staged_snapshot;
mod staging_location;
mod staging_writer;
mod table_schema;
mod tables;
mod trial;
mod vendors;
mod version_queries;

use std::{collections::BTreeMap, sync::Arc};

use async_trait::async_trait;
pub use cells::{cell, print};
use client::{Client, StagingTable};
pub use client::{ColumnDef, QueryResult, TextRow};
pub use dialect::Dialect;
pub use session::Session;
pub use sql_step::{BadKey, SqlStep};

use self::{
    commit::{FirstStep, is_rejected},
    commit_log::{CommitLog, LogRecord, LogState, RiverNames, StoredCheckpoint, checkpoint_moved},
    load::TableLoad,
    staged_snapshot::StagedSnapshot,
    table_schema::TableSchema,
};
use super::{
    LoaderIdentity, ReadBack, TableCheckpoint, TableFailure, TableMerge, TableReload, TableRole, Target, Trial,
    reload_plan::ExistingRows,
};
use crate::model::{
    self, BatchId, ChangeMetadata, ChangeSet, ColumnKind, Error, OnExistingTable, Position, Reason, Result, Table,
    TableName, calendar::now_ms, testing,
};

/// Rows are buffered in memory up to about this size, so that they are uploaded in few files.
const UNSENT_BYTES: u64 = 16 << 20;

/// A warehouse as a [`Target`]. All maps are keyed by [`Table::checkpoint_name`].
pub struct WarehouseTarget {
    session: Session,
    river: RiverNames,
    /// Whether this connection loads live tables or stages snapshots.
    role: TableRole,
    /// The names of this connection's staging tables start with this.
    staging_prefix: String,
    /// `None` before `open`, and during a repair, which never calls `open`.
    commit_log: Option<CommitLog>,
    /// The commit log of the connection that stages snapshots, as it was last read.
    snapshot_log: LogState,
    /// The snapshots that are being staged.
    snapshots: BTreeMap<TableName, StagedSnapshot>,
    /// The open transaction's changes to rows.
    loads: BTreeMap<TableName, TableLoad>,
    /// The checkpoints that the open transaction replaces. `None` deletes one.
    new_checkpoints: BTreeMap<TableName, Option<StoredCheckpoint>>,
    /// The checkpoints that the open transaction only advances.
    new_positions: BTreeMap<TableName, (BatchId, Position)>,
    /// Staging tables to drop, unless the commit log still refers to them.
    temp_tables: Vec<TableName>,
    /// The `__loaded_at` of the open transaction. It is unique, so it identifies that transaction's rows.
    loaded_at: i64,
}

impl WarehouseTarget {
    pub async fn connect(warehouse: &model::Warehouse) -> Result<Self> {
        Ok(Self {
            session: Session::connect(warehouse).await?,
            river: RiverNames::default(),
            role: TableRole::Live,
            staging_prefix: "repair_".into(),
            commit_log: None,
            snapshot_log: LogState::default(),
            snapshots: BTreeMap::new(),
            loads: BTreeMap::new(),
            new_checkpoints: BTreeMap::new(),
            new_positions: BTreeMap::new(),
            temp_tables: Vec::new(),
            loaded_at: 0,
        })
    }

    fn commit_log(&mut self) -> Result<&mut CommitLog> {
        self.commit_log.as_mut().ok_or_else(|| Error::internal("a target was used before it was opened"))
    }

    fn commit_log_name(&self, role: TableRole) -> TableName {
        TableName::new(&self.session.internal_schema, self.river.commit_log(role))
    }

    /// Fails unless the commit log holds this checkpoint.
    fn expect_checkpoint(&mut self, checkpoint: &TableCheckpoint) -> Result<()> {
        let stored = self.commit_log()?.state.checkpoints.get(&checkpoint.table.checkpoint_name());
        if stored.is_some_and(|stored| stored.matches(checkpoint)) { Ok(()) } else { Err(checkpoint_moved()) }
    }

    fn snapshot_of(&mut self, table: &Table) -> Result<&mut StagedSnapshot> {
        let name = table.checkpoint_name();
        let stored = self
            .commit_log()?
            .state
            .checkpoints
            .get(&name)
            .filter(|stored| stored.table.snapshot_id() == table.snapshot_id());
        let segments = stored.map(|stored| stored.segments.clone()).unwrap_or_default();
        Ok(self.snapshots.entry(name).or_insert(StagedSnapshot { segments, writer: None }))
    }

    /// Uploads all buffered rows if they exceed the memory limit.
    async fn limit_buffered_rows(&mut self) -> Result<()> {
        let loading = self.loads.values_mut().filter_map(|load| load.writer.as_mut());
        let writers: Vec<_> =
            loading.chain(self.snapshots.values_mut().filter_map(|snapshot| snapshot.writer.as_mut())).collect();
        let limit = testing::setting("UNSENT_BYTES").unwrap_or(UNSENT_BYTES);
        if writers.iter().map(|writer| writer.buffered_bytes() as u64).sum::<u64>() > limit {
            // The loader blames an error on the table that it is writing. If several tables have buffered rows, that
            // may be the wrong one, so the error is reported as the connection's.
            let is_alone = writers.iter().filter(|writer| writer.buffered_bytes() > 0).count() == 1;
            for writer in writers {
                let sent = writer.upload(&self.session).await;
                sent.map_err(|error| if is_alone { error } else { Error { reason: Reason::Unreachable, ..error } })?;
            }
        }
        Ok(())
    }

    /// Drops the staging tables of earlier connections, so that any statement that they still have in flight fails.
    async fn drop_leftover_tables(&mut self) -> Result<()> {
        self.temp_tables.extend(self.session.internal_tables(&[&self.staging_prefix]).await?);
        self.drop_unused_tables().await;
        Ok(())
    }
}

fn diverged(cause: String) -> Error {
    Error::new(Reason::TargetDiverged, cause, "Tailrace resyncs the table. Make sure that nothing else writes to it.")
}

/// Adds the table's name to the error of a statement that the warehouse rejected.
fn with_table_name(table: &Table) -> impl Fn(Error) -> Error {
    |error| match is_rejected(&error) {
        true => Error { cause: format!("Could not load {}. {}", table.target, error.cause), ..error },
        false => error,
    }
}

#[async_trait]
impl Target for WarehouseTarget {
    async fn open(&mut self, loader: LoaderIdentity) -> Result<Vec<TableCheckpoint>> {
        self.river = RiverNames::new(&loader.river);
        self.role = loader.role;
        self.staging_prefix = self.river.staging_prefix(loader.role);
        self.commit_log = Some(CommitLog::claim(&self.session, self.commit_log_name(loader.role)).await?);

        for name in self.commit_log()?.state.pending.keys().cloned().collect::<Vec<_>>() {
            match self.run_pending_steps(&name, FirstStep::MayHaveStarted).await {
                // The step fails again when the loader reaches this table, and then stops only this table.
                Err(error) if is_rejected(&error) => {}
                outcome => outcome?,
            }
        }
        let mut checkpoints = Vec::new();
        if loader.role == TableRole::Staging {
            let live = CommitLog::read_state(&self.session, &self.commit_log_name(TableRole::Live)).await?.checkpoints;
            // The connection that reloads a table writes only its own commit log, so used snapshots are removed here.
            let is_reloaded = |(name, staged): &(&TableName, &StoredCheckpoint)| {
                live.get(name).is_some_and(|live| {
                    live.zone == staged.zone && live.table.snapshot_id() >= staged.table.snapshot_id()
                })
            };
            let reloaded = self.commit_log()?.state.checkpoints.iter().filter(is_reloaded);
            let removals: Vec<_> = reloaded.map(|(name, _)| LogRecord::Set(name.clone(), None)).collect();
            if !removals.is_empty() {
                self.commit_log()?.write(removals, Vec::new()).await?;
            }
            checkpoints.extend(live.values().map(|stored| stored.to_checkpoint(TableRole::Live)));
        }
        self.drop_leftover_tables().await?;
        checkpoints
            .extend(self.commit_log()?.state.checkpoints.values().map(|stored| stored.to_checkpoint(loader.role)));
        Ok(checkpoints)
    }

    async fn check(&mut self, schema: Option<&str>) -> Result<String> {
        trial::check(&self.session, schema).await
    }

    async fn river_state_names(&mut self) -> Result<Vec<String>> {
        trial::internal_table_names(&self.session).await
    }

    async fn remove_trial(&mut self, trial: &Trial) -> Result<()> {
        trial::remove(&self.session, trial).await
    }

    /// Validates the calculated columns by evaluating them on one row of NULLs.
    async fn preview(&mut self, table: &Table) -> Result<Vec<(String, String)>> {
        let schema = TableSchema::new(&self.session.dialect, Arc::new(table.clone()));
        let dialect = &self.session.dialect;
        schema.check_supported()?;
        if !table.shaping.calculated.is_empty() {
            let nulls = schema.select(|index| dialect.literal(schema.columns[index].kind, None), "0", "1", "");
            self.session.query(&schema.with_calculated(&nulls)).await.map_err(|error| match error.reason {
                Reason::StatementFailed => {
                    let cause = format!("The target rejected an expression of {}. {}", table.name, error.cause);
                    let remedy = "Write the expression in the target's SQL dialect, with the target's column names.";
                    Error::new(Reason::InvalidRule, cause, remedy)
                }
                _ => error,
            })?;
        }
        let key = schema.dml().key;
        let typed = |(index, column): (usize, &ColumnDef)| {
            (column.name.clone(), dialect.column_type(column.kind, key.contains(&index)))
        };
        Ok(schema.columns.iter().enumerate().map(typed).collect())
    }

    async fn existing_kinds(&mut self, table: &Table) -> Result<Vec<Option<ColumnKind>>> {
        let session = &self.session;
        let actual = session.stored_columns(&table.target).await?.unwrap_or_default();
        let kind = |name: String| Some(actual.iter().find(|found| session.same_name(&found.name, &name))?.kind);
        Ok(table.columns.iter().map(|column| kind(session.dialect.column_name(&column.target))).collect())
    }

    async fn has_rows(&mut self, table: &Table) -> Result<bool> {
        self.table_has_rows(&table.target).await
    }

    async fn read_back(&mut self, table: &Arc<Table>) -> Result<ReadBack> {
        self.read_back_within(table, &[]).await
    }

    async fn read_back_within(&mut self, table: &Arc<Table>, limits: &[model::ColumnLimit]) -> Result<ReadBack> {
        read_back::read_back(&self.session, TableSchema::new(&self.session.dialect, table.clone()), limits).await
    }

    async fn read_back_layout(&mut self, table: &Arc<Table>) -> Result<super::Layout> {
        Ok(TableSchema::new(&self.session.dialect, table.clone()).layout)
    }

    async fn begin(&mut self) -> Result<()> {
        let last = self.commit_log.as_ref().map_or(0, |commit_log| commit_log.state.clock).max(self.loaded_at);
        // The millisecond before it is for the rows that a change of columns stamps.
        self.loaded_at = (now_ms() * 1000).max(last + 2000);
        Ok(())
    }

    async fn check_before_commit(&mut self) -> Result<Option<(TableName, Error)>> {
        Ok(self.prepare_loads().await)
    }

    async fn commit(&mut self) -> Result<()> {
        self.commit_loads().await
    }

    async fn rollback(&mut self) -> Result<()> {
        let temp_tables = std::mem::take(&mut self.loads).into_values().flat_map(|load| load.temp_tables);
        self.temp_tables.extend(temp_tables.filter(|table| table.name.starts_with(&self.staging_prefix)));
        // A snapshot that has changed since its last commit must continue in a new staging table. The others are kept.
        let state = self.commit_log.as_ref().map(|commit_log| &commit_log.state);
        let has_uncommitted_rows = |name: &TableName, snapshot: &mut StagedSnapshot| {
            let stored = state.and_then(|state| state.checkpoints.get(name)?.segments.last());
            let end = |segment: &commit_log::SnapshotSegment| (segment.name.clone(), segment.last_sequence);
            stored.map(end) != snapshot.segments.last().map(end) || self.new_checkpoints.contains_key(name)
        };
        let undone: Vec<_> =
            self.snapshots.extract_if(.., has_uncommitted_rows).flat_map(|(_, snapshot)| snapshot.segments).collect();
        self.temp_tables.extend(undone.into_iter().map(|segment| segment.name));
        self.new_checkpoints.clear();
        self.new_positions.clear();
        self.drop_unused_tables().await;
        Ok(())
    }

    async fn replace_checkpoint(&mut self, old: Option<&TableCheckpoint>, new: Option<&TableCheckpoint>) -> Result<()> {
        if let Some(old) = old.filter(|old| old.role == self.role) {
            self.expect_checkpoint(old)?;
            self.new_checkpoints.insert(old.table.checkpoint_name(), None);
        }
        let Some(new) = new else { return Ok(()) };
        let mut stored = StoredCheckpoint::new(new.clone());
        let session = self.session.clone();
        if new.role == TableRole::Staging {
            let snapshot = self.snapshot_of(&new.table)?;
            snapshot.load(&session).await.map_err(with_table_name(&new.table))?;
            stored.segments.clone_from(&snapshot.segments);
        }
        if new.is_snapshot_complete() {
            self.snapshots.remove(&new.table.checkpoint_name());
        }
        self.new_checkpoints.insert(new.table.checkpoint_name(), Some(stored));
        Ok(())
    }

    async fn advance_checkpoints(
        &mut self,
        checkpoints: &[&TableCheckpoint],
        batch: BatchId,
        position: Position,
    ) -> Result<()> {
        for checkpoint in checkpoints {
            self.expect_checkpoint(checkpoint)?;
            self.new_positions.insert(checkpoint.table.checkpoint_name(), (batch, position));
        }
        Ok(())
    }

    async fn check_name_available(&mut self, table: &Table, policy: OnExistingTable) -> Result<()> {
        TableSchema::new(&self.session.dialect, Arc::new(table.clone())).check_supported()?;
        self.owner_of(table).await.and_then(|owner| owner.check_policy(table, policy)).map_err(with_table_name(table))
    }

    async fn create_staging(&mut self, table: &Table) -> Result<()> {
        self.snapshots.insert(table.checkpoint_name(), StagedSnapshot::default());
        Ok(())
    }

    async fn drop_staging(&mut self, table: &Table) -> Result<()> {
        let segments = std::mem::take(&mut self.snapshot_of(table)?.segments);
        self.temp_tables.extend(segments.into_iter().map(|segment| segment.name));
        self.snapshots.remove(&table.checkpoint_name());
        Ok(())
    }

    async fn fill_staging(&mut self, table: &Table, changes: &ChangeSet) -> Result<()> {
        let session = self.session.clone();
        let prefix = self.staging_prefix.clone();
        let loaded_at = self.loaded_at;
        self.snapshot_of(table)?
            .append(&session, &prefix, table, changes, loaded_at)
            .await
            .map_err(with_table_name(table))?;
        self.limit_buffered_rows().await
    }

    async fn finish_staging(&mut self, _: &Table, _: ChangeMetadata) -> Result<()> {
        Ok(())
    }

    async fn reload(&mut self, reloads: &[TableReload<'_>], policy: OnExistingTable) -> Result<(), TableFailure> {
        for (index, &TableReload { table, metadata, .. }) in reloads.iter().enumerate() {
            if let Err(error) = self.reload_table(table, policy, metadata).await {
                // A whole reload creates a missing table, so it has no need to find out whether the table is missing.
                let is_whole = table.partial_reload.is_none() && !self.has_pending_steps(table);
                let error = if is_whole { with_table_name(table)(error) } else { self.explain(table, error).await };
                return Err(TableFailure { index, error });
            }
        }
        Ok(())
    }

    /// A staged snapshot needs no DDL, because each of its segments keeps the columns that it was written with.
    async fn alter_columns(&mut self, role: TableRole, old: &Table, new: &Table) -> Result<()> {
        if role == TableRole::Staging {
            return Ok(());
        }
        let altered = async {
            self.finish_pending(new).await?;
            self.apply_column_changes(new, ExistingRows::Current).await?;
            self.restamp_changed_rows(old, new).await
        };
        match altered.await {
            Ok(()) => Ok(()),
            Err(error) => Err(self.explain(new, error).await),
        }
    }

    async fn merge(&mut self, merges: &[TableMerge<'_>]) -> Result<(), TableFailure> {
        for (index, &TableMerge { table, changes, .. }) in merges.iter().enumerate() {
            if let Err(error) = async { self.load_of(table).await?.merge(changes).await }.await {
                return Err(TableFailure { index, error: self.explain(table, error).await });
            }
            self.limit_buffered_rows().await.map_err(TableFailure::at(index))?;
        }
        Ok(())
    }

    async fn rewind(&mut self, table: &Table, position: Position) -> Result<()> {
        match async { self.load_of(table).await?.rewind(position).await }.await {
            Ok(()) => Ok(()),
            Err(error) => Err(self.explain(table, error).await),
        }
    }
}
