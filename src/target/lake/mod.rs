//! The code that the `files`, `iceberg` and `delta` targets share. A table is a set of Parquet files, and a
//! [`TableFormat`] records which files belong to it.
//!
//! A table's rows and its checkpoint must change together. Data files are therefore written first, under names that
//! nothing refers to. One atomic commit then adds them to the table along with the checkpoint. A crash before that
//! commit leaves only orphan files, which [`maintenance`] deletes later. Each table commits separately, so a crash
//! between two commits leaves the tables at different positions, and each resumes from its own.

mod alter_columns;
mod arrange;
mod arrays;
mod checkpoints;
mod current_rows;
mod equal_rows;
mod format;
mod history;
mod index;
mod live_table;
mod locate;
mod maintenance;
mod many_tables;
mod merge;
mod opener;
mod partition;
mod pending;
mod projection;
mod reader;
mod reload;
mod restamp;
mod root;
mod schema_evolution;
mod session;
mod sort_keys;
mod state_store;
mod store;
mod trial;
mod upgrade;
mod versions;
mod writer;

use std::sync::Arc;

pub use arrays::as_rows;
use async_trait::async_trait;
use checkpoints::{IdlePosition, checkpoint_key};
pub use checkpoints::{LoadState, StoredCheckpoint};
pub use format::*;
use live_table::LiveTable;
use merge::TableLoader;
pub use partition::{FOUR_DIGIT_YEARS, Partition, PartitionValue, partition_name, shortest_bytes};
use pending::PendingVersion;
pub use reader::{Chunk, DataFileReader, count_rows};

pub use root::{LakeRoot, VersionFiles, decode, encode, path_segment, run_concurrently, table_folder};
use schema_evolution::SchemaEvolution;
pub use session::Lake;
pub use state_store::table_state_folder;
pub use store::{TableLocator, TableStorage};
pub use writer::{DataFileWriter, FILE_BYTES};

use super::{
    LoaderIdentity, ReadBack, SmallSnapshot, TableCheckpoint, TableFailure, TableMerge, TableReload, TableRole, Target,
    Trial, delta::DeltaLake, files::PlainFiles, iceberg::Iceberg,
};
use crate::model::{
    BatchId, ChangeMetadata, ChangeSet, Column, ColumnKind, Error, LakeFormat, LakePlan, OnExistingTable, Position,
    Reason, Result, Table, TableName, Value, metadata,
};

pub async fn connect(plan: &LakePlan) -> Result<Lake> {
    let root = LakeRoot::open(&plan.location)?;
    let format: Box<dyn TableFormat> = match &plan.format {
        &LakeFormat::Files(plan) => Box::new(PlainFiles { root: root.clone(), plan }),
        LakeFormat::Iceberg(iceberg) => Box::new(Iceberg::connect(&root, plan, iceberg).await?),
        &LakeFormat::Delta { deletion_vectors } => Box::new(DeltaLake { root: root.clone(), deletion_vectors }),
    };
    Ok(Lake::new(plan, &root, format))
}

#[async_trait]
impl Target for Lake {
    async fn open(&mut self, identity: LoaderIdentity) -> Result<Vec<TableCheckpoint>> {
        self.read_checkpoints(&identity).await
    }

    async fn check(&mut self, _schema: Option<&str>) -> Result<String> {
        self.probe().await?;
        Ok(format!("{} at {}, writable", self.format.check().await?, self.state_store.root.store.own))
    }

    async fn preview(&mut self, table: &Table) -> Result<Vec<(String, String)>> {
        let capabilities = self.format.capabilities();
        let columns = SchemaEvolution::new(&Schema::default(), None, table, &[], &capabilities)?.schema.columns;
        Ok(columns.into_iter().map(|column| (column.name, type_name(capabilities.types, column.kind))).collect())
    }

    async fn existing_kinds(&mut self, table: &Table) -> Result<Vec<Option<ColumnKind>>> {
        let log = self.format.load(&table.target).await?;
        let schema = &log.contents().schema;
        let kind = |column: &Column| Some(schema.columns[schema.index_of(&column.target)?].kind);
        Ok(table.columns.iter().map(kind).collect())
    }

    async fn has_rows(&mut self, table: &Table) -> Result<bool> {
        Ok(self.opener().open(&table.target).await?.log()?.contents().has_rows)
    }

    async fn read_back(&mut self, table: &Arc<Table>) -> Result<ReadBack> {
        if !self.format.capabilities().owns_files {
            let cause = "Tailrace cannot compare a files target with the source, because other programs may have \
                         moved or deleted the published files";
            return Err(Error::new(Reason::InvalidSpec, cause, "Compare them with a query of your own."));
        }
        current_rows::read_back(self.opener().open(&table.target).await?.pending, table).await
    }

    async fn begin(&mut self) -> Result<()> {
        self.now = chrono::Utc::now().timestamp_micros();
        Ok(())
    }

    async fn check_before_commit(&mut self) -> Result<Option<(TableName, Error)>> {
        Ok(None)
    }

    async fn commit(&mut self) -> Result<()> {
        self.commit_all().await
    }

    async fn rollback(&mut self) -> Result<()> {
        self.roll_back_all().await
    }

    async fn replace_checkpoint(&mut self, old: Option<&TableCheckpoint>, new: Option<&TableCheckpoint>) -> Result<()> {
        if let Some(old) = old {
            self.compare_and_set(old.role, &old.table, Some(old), None).await?;
        }
        match new {
            Some(new) => self.compare_and_set(new.role, &new.table, None, Some(StoredCheckpoint::new(new))).await,
            None => Ok(()),
        }
    }

    async fn advance_checkpoints(
        &mut self,
        checkpoints: &[&TableCheckpoint],
        batch: BatchId,
        position: Position,
    ) -> Result<()> {
        for &checkpoint in checkpoints {
            let name = &checkpoint.table.target;
            let moves_forward = batch >= checkpoint.batch && position >= checkpoint.position;
            // A table with nothing to load gets an idle position instead of a new version.
            let is_idle = moves_forward && !self.touched.contains(name);
            match self.tokens.get(name).filter(|_| is_idle) {
                Some(&token) => self.pending_idle.push((
                    name.clone(),
                    checkpoint_key(&checkpoint.table),
                    IdlePosition { batch, position, token },
                )),
                None => {
                    let advanced = StoredCheckpoint { batch, position, ..StoredCheckpoint::new(checkpoint) };
                    self.compare_and_set(TableRole::Live, &checkpoint.table, Some(checkpoint), Some(advanced)).await?;
                }
            }
        }
        Ok(())
    }

    async fn check_name_available(&mut self, table: &Table, policy: OnExistingTable) -> Result<()> {
        self.opener().open(&table.target).await?.owner(&self.state_store.river)?.check_policy(table, policy)
    }

    async fn create_staging(&mut self, table: &Table) -> Result<()> {
        let opener = self.opener();
        let schema = opener.staging_schema(opener.open(&table.target).await?, table).await?;
        self.new_staging(table).pending.schema = schema;
        Ok(())
    }

    /// Does nothing, because removing a staging table's checkpoint also drops the table.
    async fn drop_staging(&mut self, _table: &Table) -> Result<()> {
        Ok(())
    }

    async fn fill_staging(&mut self, table: &Table, changes: &ChangeSet) -> Result<()> {
        self.loader(TableRole::Staging, table).await?.fill(changes).await
    }

    async fn finish_staging(&mut self, table: &Table, _: ChangeMetadata) -> Result<()> {
        self.loader(TableRole::Staging, table).await?.finish_snapshot().await
    }

    fn stages_small_snapshots_together(&self) -> bool {
        true
    }

    async fn stage_small_snapshots(
        &mut self,
        snapshots: &[SmallSnapshot<'_>],
        policy: OnExistingTable,
    ) -> Result<(), TableFailure> {
        self.stage_together(snapshots, policy).await
    }

    async fn reload(&mut self, reloads: &[TableReload<'_>], policy: OnExistingTable) -> Result<(), TableFailure> {
        self.reload_tables(reloads, policy).await
    }

    async fn alter_columns(&mut self, role: TableRole, old: &Table, new: &Table) -> Result<()> {
        let other_members = match role {
            TableRole::Live => {
                let live_table = self.live_table(&new.target).await?;
                live_table.set_definition(new);
                live_table.other_members(new)
            }
            TableRole::Staging => Vec::new(),
        };
        let other_members: Vec<_> = other_members.iter().map(|other| &**other).collect();
        self.loader(role, old).await?.alter_columns(new, &other_members).await?;
        self.limit_writer_memory().await
    }

    async fn merge(&mut self, merges: &[TableMerge<'_>]) -> Result<(), TableFailure> {
        self.merge_tables(merges).await
    }

    async fn rewind(&mut self, table: &Table, position: Position) -> Result<()> {
        if !self.format.capabilities().owns_files {
            let cause = format!("Cannot rewind {}, because its files have already been published", table.target);
            return Err(Error::new(Reason::OutOfReach, cause, "Restart the table's historical load instead."));
        }
        let mut loader = self.loader(TableRole::Live, table).await?;
        let is_later = |value: Value| matches!(value, Value::Int64(row_position) if row_position as u64 >= position.0);
        let later = loader.select(metadata::LSN, is_later).await?;
        loader.delete(later).await
    }

    async fn river_state_names(&mut self) -> Result<Vec<String>> {
        self.state_store.root.keys(&state_store::river_state_folder("")).await
    }

    async fn remove_trial(&mut self, trial: &Trial) -> Result<()> {
        self.remove_tables_and_state(trial).await
    }
}
