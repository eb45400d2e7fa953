//! The [`Target`] trait, which every connector implements, and the connectors.
//!
//! The loader applies each change exactly once because a table's checkpoint is committed together with its rows. A
//! checkpoint kept anywhere else could be ahead of the rows or behind them after a crash.

mod delta;
mod files;
mod iceberg;
mod lake;
mod layout;
mod postgres;
mod read_back;
mod reload_plan;
mod requests;
pub mod warehouse;

use std::sync::Arc;

use async_trait::async_trait;
pub use postgres::{Postgres, TableDefinition, cast_expression, columns_of};

pub use layout::{Layout, lists_as_text};
pub use read_back::ReadBack;
pub use requests::*;

use crate::model::{
    BatchId, ChangeMetadata, ChangeSet, ColumnId, ColumnKind, ColumnLimit, Connector, Error, OnExistingTable, Position,
    Reason, Result, Table, TableName,
};

/// Identifies one connection of a loader, so that a later worker can fence it off.
#[derive(Clone)]
pub struct LoaderIdentity {
    /// The River's id. Checkpoints are kept per River.
    pub river: String,
    /// The id of the File Zone that is being loaded.
    pub zone: String,
    /// Increases each time a worker takes over the zone.
    pub epoch: BatchId,
    /// A worker has one connection for each role, and uses both at the same time.
    pub role: TableRole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableRole {
    /// The table that users query.
    Live,
    /// The table in which a snapshot is built before it is loaded into the live table.
    Staging,
}

/// How far one table is loaded. A River has at most one for each role and [`Table::checkpoint_name`].
#[derive(Clone, Debug, PartialEq)]
pub struct TableCheckpoint {
    pub role: TableRole,
    /// The id of the File Zone that `batch` refers to.
    pub zone: String,
    /// The table's generation and settings, with the columns that the target has.
    pub table: Arc<Table>,
    /// The source's columns that `IgnoreNewColumns` has left out.
    pub ignored: Vec<ColumnId>,
    /// Every batch up to and including this one is loaded.
    pub batch: BatchId,
    /// Every commit before this position is loaded. In a staging checkpoint, it is [`Position::START`] until the
    /// snapshot is complete, and then the snapshot's position.
    pub position: Position,
}

impl TableCheckpoint {
    /// Whether the staging table of this checkpoint holds its whole snapshot.
    pub fn is_snapshot_complete(&self) -> bool {
        self.position > Position::START
    }
}

/// A connection to a target.
///
/// # Order of calls
///
/// The methods that only inspect the target can be called on a new connection. To load, the loader calls `open` once,
/// and then makes every other call between `begin` and `commit`. It uses two connections at the same time:
///
/// - The staging connection builds each snapshot over several transactions: `check_name_available` and
///   `create_staging` in the first, `fill_staging` for each file, and `finish_staging` in the last. Small snapshots
///   share one transaction instead, through `stage_small_snapshots`.
/// - The live connection loads many tables in each transaction: first `alter_columns` and `reload`, then `merge`.
///
/// Both write the checkpoints of the tables that they changed before they commit.
///
/// The target may be far away. A method that takes several tables should therefore not wait for one table's answer
/// before it sends the next table's request.
///
/// # Guarantees that a connector must give
///
/// - A table's rows and its checkpoint take effect together or not at all, wherever the worker crashes. If the target
///   has transactions that span tables, so must everything else between `begin` and `commit`.
/// - A checkpoint changes only if it still has the value that the loader passes as the old one. Otherwise the call, or
///   at the latest `commit`, fails with `PositionMoved`. This matters because a statement can outlive its worker.
///
/// # Errors
///
/// After an error, the loader calls `rollback` or drops the connection. It may also drop the connection in the middle
/// of any call. When a call for one table fails, the error's [`Reason`] decides what happens next:
///
/// - `Unreachable`, `ProtocolViolation`, `PositionMoved`, `NewerFormat` and `Fenced` stop all tables. A retry begins
///   with a new connection, and reads the checkpoints again.
/// - `TargetDiverged` resyncs the table. Its cause should begin with "TABLE in the target", and say what is wrong.
/// - `TargetConflict` on the live connection gets one immediate retry, with [`MergeAttempt::AfterConflict`].
/// - Any other error is reported on the table. The other tables are loaded without it, and it is retried later.
#[async_trait]
pub trait Target: Send {
    /// Prepares the connection for loading, and returns all of the River's checkpoints: of both roles, and of any zone.
    ///
    /// It fences off every earlier connection with the same zone and role, and creates what the connector needs to
    /// store checkpoints. Fails with `NewerFormat` if it finds checkpoints in a format that it does not know.
    async fn open(&mut self, identity: LoaderIdentity) -> Result<Vec<TableCheckpoint>>;

    /// Checks that the credentials allow loading, into the database schema `schema` if one is given. Returns a short
    /// description of the server for the user. It needs no `open`, and must leave nothing behind.
    async fn check(&mut self, schema: Option<&str>) -> Result<String>;

    /// Returns the name and type of each column that the table would get. Fails with `InvalidRule` if the target
    /// refuses one of the table's expressions, or its layout. It must change nothing. The default returns PostgreSQL's types.
    async fn preview(&mut self, table: &Table) -> Result<Vec<(String, String)>> {
        Ok(postgres::columns_of(table))
    }

    /// Returns for each of the table's columns the kind that the target has under its name, if it has one. The list may
    /// end early. It needs no `open`, and must change nothing. A target that has no stored types need not implement it.
    async fn existing_kinds(&mut self, _table: &Table) -> Result<Vec<Option<ColumnKind>>> {
        Ok(Vec::new())
    }

    /// Returns what in the target, such as a trigger, would keep these tables from loading correctly. Each problem is
    /// paired with its table's target name. It needs no `open`, and must change nothing.
    async fn check_tables(&mut self, _tables: &[Arc<Table>]) -> Result<Vec<(TableName, Error)>> {
        Ok(Vec::new())
    }

    /// Whether a table with this target name exists and has rows. It needs no `open`.
    async fn has_rows(&mut self, table: &Table) -> Result<bool>;

    /// Returns a live table's rows, for `verify` and for trials. It needs no `open`. The loader is held until the rows have been read.
    async fn read_back(&mut self, _table: &Arc<Table>) -> Result<ReadBack> {
        let cause = "Tailrace cannot read this kind of target back, so it cannot compare it with the source";
        Err(Error::new(Reason::InvalidSpec, cause, "Compare the tables with your own query."))
    }

    /// Like `read_back`, but it may leave out rows that are outside these limits.
    async fn read_back_within(&mut self, table: &Arc<Table>, _limits: &[ColumnLimit]) -> Result<ReadBack> {
        self.read_back(table).await
    }

    /// Returns the layout that `read_back` gives. A connector whose `read_back` starts a query must override this.
    async fn read_back_layout(&mut self, table: &Arc<Table>) -> Result<Layout> {
        Ok(self.read_back(table).await?.layout)
    }

    /// Begins a transaction. Each call in it must see the effects of the earlier ones.
    async fn begin(&mut self) -> Result<()>;

    /// Runs the last checks before changes are committed. If a table must not be committed, for example because a
    /// deferred constraint fails, returns its target name and the error. The loader rolls back, and retries without it.
    async fn check_before_commit(&mut self) -> Result<Option<(TableName, Error)>>;

    /// Makes the transaction durable. After success, the zone may delete the data that the checkpoints cover. After an
    /// error, the loader assumes nothing about the outcome, and reads the checkpoints again on a new connection.
    async fn commit(&mut self) -> Result<()>;

    /// Returns what the committed transaction did to objects that users own, such as views. Each message comes with
    /// the name of its source table.
    fn take_notices(&mut self) -> Vec<(TableName, String)> {
        Vec::new()
    }

    /// Discards the transaction, and leaves the connection ready for `begin`. It must also succeed if none is open.
    async fn rollback(&mut self) -> Result<()>;

    /// Creates (`old` is `None`), replaces or deletes (`new` is `None`) one checkpoint. With neither, it does nothing.
    /// `open` must later return the checkpoint with all of its fields.
    async fn replace_checkpoint(&mut self, old: Option<&TableCheckpoint>, new: Option<&TableCheckpoint>) -> Result<()>;

    /// Does what `replace_checkpoint` does, for several checkpoints.
    async fn replace_checkpoints(&mut self, changes: &[CheckpointChange<'_>]) -> Result<()> {
        for change in changes {
            self.replace_checkpoint(change.old, change.new).await?;
        }
        Ok(())
    }

    /// Sets the batch and position of these live checkpoints, and keeps their other fields. This is the usual way in
    /// which checkpoints change, so it should be cheap for thousands of tables. The list may be empty.
    async fn advance_checkpoints(
        &mut self,
        checkpoints: &[&TableCheckpoint],
        batch: BatchId,
        position: Position,
    ) -> Result<()>;

    /// Fails with `TableExists` if the table's target name is taken and `policy` does not allow taking it over. It is
    /// called before a snapshot is staged, to fail early.
    async fn check_name_available(&mut self, table: &Table, policy: OnExistingTable) -> Result<()>;

    /// Creates an empty staging table, and replaces any that an earlier attempt left. The live table does not change.
    async fn create_staging(&mut self, table: &Table) -> Result<()>;

    /// Drops the staging table of a snapshot that will not be loaded. It must succeed if there is none.
    async fn drop_staging(&mut self, table: &Table) -> Result<()>;

    /// Adds one snapshot file to the staging table. It deletes the rows with the keys of `changes.removals`, and then
    /// appends `changes.writes` unchecked: a resumed snapshot may hold a key twice until it is complete.
    async fn fill_staging(&mut self, table: &Table, changes: &ChangeSet) -> Result<()>;

    /// Completes the staging table after its last file, for example by building its index. `metadata` describes the
    /// snapshot as a whole, and the connector may give it to every row.
    async fn finish_staging(&mut self, table: &Table, metadata: ChangeMetadata) -> Result<()>;

    /// Whether the connector implements `stage_small_snapshots`.
    fn stages_small_snapshots_together(&self) -> bool {
        false
    }

    /// Does the work of `check_name_available`, `create_staging`, `fill_staging` and `finish_staging` for each snapshot.
    async fn stage_small_snapshots(
        &mut self,
        _snapshots: &[SmallSnapshot<'_>],
        _policy: OnExistingTable,
    ) -> Result<(), TableFailure> {
        Err(TableFailure { index: 0, error: Error::internal("this target stages one snapshot at a time") })
    }

    /// Loads each complete staging table into its live table, which is created if necessary, and removes the staging
    /// table. [`reload_plan::ReloadPlan`] decides which of the existing rows are kept.
    ///
    /// Fails with `TableExists` if `policy` does not allow taking over a table.
    async fn reload(&mut self, reloads: &[TableReload<'_>], policy: OnExistingTable) -> Result<(), TableFailure>;

    /// Adds, drops, renames and widens the columns of the live or the staging table, and keeps its rows. `old` and
    /// `new` are of the same generation. If their layouts differ, it rebuilds the table from its own rows. Fails with
    /// `TargetDiverged` if only a resync can make the change.
    async fn alter_columns(&mut self, role: TableRole, old: &Table, new: &Table) -> Result<()>;

    /// Applies changes to the live tables, in the order that [`ChangeSet`] describes. A table comes at most once in a
    /// call. A transaction can have several calls, in the order of the source's commits.
    ///
    /// Fails with `TargetDiverged` if a row that the changes need is missing, such as one that holds an unchanged TOAST
    /// value, and with `TargetConflict` if a unique index refuses a row.
    async fn merge(&mut self, merges: &[TableMerge<'_>]) -> Result<(), TableFailure>;

    /// Deletes the rows of an `AppendOnly` table from this position on, so that replaying their changes does not
    /// duplicate them. The default refuses.
    async fn rewind(&mut self, table: &Table, _position: Position) -> Result<()> {
        let cause = format!("This kind of target cannot remove changes that were already loaded into {}", table.target);
        Err(Error::new(Reason::OutOfReach, cause, "Restart the table's historical load instead."))
    }

    /// Returns the names under which the target stores checkpoints. Each contains the id of its River, so that the
    /// remains of a trial can be found. It needs no `open`, and must change nothing.
    async fn river_state_names(&mut self) -> Result<Vec<String>>;

    /// Removes everything that a trial of the target has made. It needs no `open`, and must succeed for anything that
    /// does not exist. The checkpoints go last, so that a removal that fails can be found and repeated.
    async fn remove_trial(&mut self, trial: &Trial) -> Result<()>;
}

pub async fn connect(connector: &Connector) -> Result<Box<dyn Target>> {
    match connector {
        Connector::Lake(plan) => Ok(Box::new(lake::connect(plan).await?)),
        Connector::Postgres(connection) => Ok(Box::new(Postgres::connect(connection).await?)),
        Connector::Warehouse(settings) => Ok(Box::new(warehouse::WarehouseTarget::connect(settings).await?)),
    }
}
