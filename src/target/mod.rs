//! What a connector must do for the loader.

mod delta;
mod files;
mod iceberg;
mod lake;
mod plain;
mod postgres;
mod read_back;
mod reload_plan;
pub mod warehouse;

use std::sync::Arc;

use async_trait::async_trait;
pub use postgres::{Definition, Postgres, cast, columns_of};

pub use plain::Layout;
pub use read_back::ReadBack;

use crate::model::{
    BatchId, ChangeMetadata, ChangeSet, ColumnId, Connector, Error, OnExistingTable, Position, Result, Table, TableName,
};

/// Who is loading.
#[derive(Clone)]
pub struct LoaderIdentity {
    pub river: String,
    pub zone: String,
    pub epoch: BatchId,
    /// A worker has one connection for each place.
    pub role: TableRole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableRole {
    /// The table that people read.
    Live,
    /// Where its snapshot is built.
    Staging,
}

/// What a target knows of one table.
#[derive(Clone, Debug, PartialEq)]
pub struct TableCheckpoint {
    pub role: TableRole,
    pub zone: String,
    /// With the columns that the target has.
    pub table: Arc<Table>,
    /// Columns of the source that `IgnoreNewColumns` has kept out.
    pub ignored: Vec<ColumnId>,
    /// Everything up to this batch is loaded.
    pub batch: BatchId,
    /// So is every commit before this position. Aside, it is zero until the snapshot is whole.
    pub position: Position,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MergeAttempt {
    First,
    /// A unique index refused the first attempt, so the target should use a slower way that assumes less about its rows.
    AfterConflict,
}

/// A connection to a target.
///
/// What is done between `begin` and `commit` takes effect together or not at all, records included. After an error
/// the loader calls `rollback`, or drops the connection. Changing a record fails with `PositionMoved` unless it is
/// still as the loader believes, because a statement can outlive the worker that sent it.
#[async_trait]
pub trait Target: Send {
    /// Ends any earlier connection with this claim, makes what the connector needs, and returns the River's records.
    async fn open(&mut self, claim: LoaderIdentity) -> Result<Vec<TableCheckpoint>>;

    /// Proves that loading is allowed, and changes nothing. Returns a few words on the server.
    async fn check(&mut self, schema: Option<&str>) -> Result<String>;

    /// The name and type of each column that the table would get. Changes nothing, and fails if the target refuses one
    /// of its expressions. By default the types are PostgreSQL's.
    async fn preview(&mut self, table: &Table) -> Result<Vec<(String, String)>> {
        Ok(postgres::columns_of(table))
    }

    /// What would keep these tables from loading rightly. It needs no `open`, and changes nothing.
    async fn check_tables(&mut self, _tables: &[Arc<Table>]) -> Result<Vec<(TableName, Error)>> {
        Ok(Vec::new())
    }

    /// Whether the target has a table of this name with rows in it. It needs no `open`.
    async fn has_rows(&mut self, table: &Table) -> Result<bool>;

    /// A table's rows, for `verify`. It needs no `open`, and loading is held until they are read.
    async fn read_back(&mut self, _table: &Arc<Table>) -> Result<ReadBack> {
        let cause = "Tailrace cannot read this kind of target back, and so cannot compare it with the source";
        Err(Error::new(crate::model::Reason::InvalidSpec, cause, "Compare them with a query of your own."))
    }

    async fn begin(&mut self) -> Result<()>;
    /// A table that must not be committed, for example because a deferred constraint fails.
    async fn violation(&mut self) -> Result<Option<(TableName, Error)>>;
    async fn commit(&mut self) -> Result<()>;
    async fn rollback(&mut self) -> Result<()>;

    async fn replace_checkpoint(&mut self, old: Option<&TableCheckpoint>, new: Option<&TableCheckpoint>) -> Result<()>;
    /// Moves installed tables to one position.
    async fn advance(&mut self, records: &[&TableCheckpoint], batch: BatchId, lsn: Position) -> Result<()>;

    /// Fails if the table's name is taken and `policy` does not allow taking it over.
    async fn check_name_available(&mut self, table: &Table, policy: OnExistingTable) -> Result<()>;
    async fn create_staging(&mut self, table: &Table) -> Result<()>;
    async fn drop_staging(&mut self, table: &Table) -> Result<()>;
    /// Removes the rows with the keys of the delta's removals, and adds its writes as they are.
    async fn fill_staging(&mut self, table: &Table, delta: &ChangeSet) -> Result<()>;
    /// `stamp` is that of the snapshot as a whole, which a target may give to every row.
    async fn finish_staging(&mut self, table: &Table, stamp: ChangeMetadata) -> Result<()>;

    /// Puts the rows built aside in place. `earlier` is what this River loaded there before, and `stamp` marks what
    /// the reload itself does to kept rows.
    async fn reload(
        &mut self,
        earlier: Option<&Table>,
        table: &Table,
        policy: OnExistingTable,
        stamp: ChangeMetadata,
    ) -> Result<()>;

    /// Adds, drops, renames and widens columns within one generation.
    async fn alter_columns(&mut self, place: TableRole, old: &Table, new: &Table) -> Result<()>;

    /// Fails with `TargetDiverged` if a row that the delta needs is not there, and with `TargetConflict` if a unique
    /// index objects. The loader then tries again with [`MergeAttempt::AfterConflict`].
    async fn merge(&mut self, table: &Table, delta: &ChangeSet, attempt: MergeAttempt) -> Result<()>;

    /// Removes an `AppendOnly` table's rows from this position on.
    async fn rewind(&mut self, table: &Table, _lsn: Position) -> Result<()> {
        let cause = format!("This connector cannot take changes back out of {}", table.target);
        Err(Error::new(crate::model::Reason::OutOfReach, cause, "Restart the table's historical load instead."))
    }
}

pub async fn connect(connector: &Connector) -> Result<Box<dyn Target>> {
    match connector {
        Connector::Lake(plan) => Ok(Box::new(lake::connect(plan).await?)),
        Connector::Postgres(connection) => Ok(Box::new(Postgres::connect(connection).await?)),
        Connector::Warehouse(settings) => Ok(Box::new(warehouse::Warehouse::connect(settings).await?)),
    }
}
