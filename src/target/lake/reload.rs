//! Executes a [`ReloadPlan`] in a lake. One commit adds the snapshot's files and removes the rows that they replace.

use roaring::RoaringBitmap;

use super::{
    LiveTable, LoadState, PendingVersion, Schema, checkpoint_key, equal_rows::RowsByFile, history::History,
    merge::TableLoader, missing_file, pending::FileRows, run_concurrently, schema_evolution::SchemaEvolution,
};
use crate::{
    model::{ChangeMetadata, Error, OnExistingTable, Reason, Result, RowMatcher, Table, Value, metadata},
    target::{
        TableRole,
        reload_plan::{ExistingTable, Merge, Owner, ReloadPlan, Strategy},
    },
};

impl LiveTable {
    /// Returns who the table belongs to, as seen by the River with this id.
    pub fn owner(&self, river: &str) -> Result<Owner> {
        Ok(match self.load_state.river.as_str() {
            own if own == river => Owner::ThisRiver,
            "" if self.log()?.contents().has_rows => Owner::Unknown,
            "" => Owner::Nobody,
            other => Owner::OtherRiver(other.into()),
        })
    }

    pub fn evolution(&self, earlier: Option<&Table>, table: &Table) -> Result<SchemaEvolution> {
        let other_members = self.other_members(table);
        let other_members: Vec<_> = other_members.iter().map(|other| &**other).collect();
        SchemaEvolution::new(&self.pending.schema, earlier, table, &other_members, &self.pending.capabilities)
    }

    /// The columns of a staging table. They get the field ids that the live table will have after the reload.
    pub fn staging_schema(&self, river: &str, table: &Table) -> Result<Schema> {
        let earlier =
            self.load_state.checkpoints.get(&checkpoint_key(table)).filter(|_| self.load_state.river == river);
        Ok(self.evolution(earlier.map(|checkpoint| &*checkpoint.table), table)?.schema)
    }

    pub async fn reload(&mut self, staging: &mut PendingVersion, reload: Reload<'_>) -> Result<()> {
        let Reload { river, earlier, table, policy, metadata, now } = reload;
        let existing = ExistingTable {
            owner: self.owner(river)?,
            changes_merging: self
                .load_state
                .checkpoints
                .values()
                .any(|checkpoint| checkpoint.table.is_member() != table.is_member()),
            lacks_source_column: self.pending.capabilities.owns_files
                && self.pending.schema.index_of(metadata::SOURCE).is_none(),
            // Finding out would mean reading every file.
            has_rows_to_adopt: true,
            is_referenced: false,
        };
        let plan = ReloadPlan::new(earlier, table, policy, &existing)?;
        if existing.changes_merging || existing.owner != Owner::ThisRiver {
            self.load_state = LoadState { river: river.into(), ..LoadState::default() };
        }

        staging.restamp_if_behind(&mut self.pending, now).await?;
        let only_rows = plan.only_rows.map(|rows| rows.matcher(table)).transpose()?;
        let equal_rows = self.find_equal_rows(staging, &plan, table, only_rows.clone(), now).await?;
        match plan.strategy {
            Strategy::Convert => {
                self.pending.schema = Schema { last_id: self.pending.schema.last_id, ..Schema::default() };
                self.remove_all_rows();
            }
            Strategy::Empty | Strategy::UpdateInPlace if only_rows.is_some() || !equal_rows.is_empty() => {
                self.loader(table, only_rows.clone(), now)?.keeping(equal_rows.clone()).delete_all().await?
            }
            Strategy::Create | Strategy::Empty | Strategy::UpdateInPlace => {
                self.remove_own_rows(&plan, table, now).await?
            }
            Strategy::Merge(_) => self.clear_columns(&plan, now).await?,
        }
        let mut evolution = self.evolution(plan.earlier, table)?;
        // Clearing columns has stamped the rows already.
        let changes_values = plan.earlier.is_some_and(|earlier| table.changes_values_of(earlier));
        if changes_values && plan.only_rows.is_none() && plan.cleared.all().is_empty() && !table.is_member() {
            evolution.restamp(now);
        }
        self.pending.evolve(&evolution).await?;
        prepare_snapshot(staging, &evolution.schema).await?;

        if let Strategy::Merge(merge) = plan.strategy {
            self.loader(table, only_rows, now)?.keeping(equal_rows).prepare_kept_rows(merge, staging, metadata).await?;
        }
        self.pending.files.append(&mut staging.files);
        self.pending.deleted.extend(staging.deleted.drain());
        self.pending.files_with_new_deletes.append(&mut staging.files_with_new_deletes);
        self.pending.written.append(&mut staging.written);
        self.set_definition(table);
        Ok(())
    }

    /// Returns the rows that stay because they equal the snapshot's, and takes their copies out of the snapshot.
    async fn find_equal_rows(
        &mut self,
        staging: &mut PendingVersion,
        plan: &ReloadPlan<'_>,
        table: &Table,
        only_rows: Option<RowMatcher>,
        now: i64,
    ) -> Result<RowsByFile> {
        let can_compare = plan.keeps_equal_rows && self.pending.capabilities.owns_files;
        if !can_compare || self.evolution(plan.earlier, table)?.schema != self.pending.schema {
            return Ok(RowsByFile::new());
        }
        prepare_snapshot(staging, &self.pending.schema).await?;
        let mut loader = self.loader(table, only_rows, now)?;
        let compared = async {
            let candidates = loader.select_loaded_and_live().await?;
            loader.keep_equal_rows(staging, candidates).await
        };
        match compared.await {
            Ok(()) => Ok(loader.equal_rows),
            // A file that cannot be read may be the very reason for the reload.
            Err(error) => {
                let name = &table.target;
                tracing::warn!(
                    "Could not compare {name} with its snapshot, so every row gets a new __loaded_at: {error}"
                );
                Ok(RowsByFile::new())
            }
        }
    }

    fn loader<'a>(&'a mut self, table: &'a Table, only_rows: Option<RowMatcher>, now: i64) -> Result<TableLoader<'a>> {
        let mut loader = TableLoader::new(&mut self.pending, table, TableRole::Live, now)?;
        loader.only_rows = only_rows;
        Ok(loader)
    }

    fn remove_all_rows(&mut self) {
        self.pending.clear();
        self.pending.cleared.push(None);
    }

    async fn remove_own_rows(&mut self, plan: &ReloadPlan<'_>, table: &Table, now: i64) -> Result<()> {
        if self.other_members(table).is_empty() && !plan.may_hold_other_rows {
            self.remove_all_rows();
        } else if let Some(earlier) = plan.earlier {
            TableLoader::new(&mut self.pending, earlier, TableRole::Live, now)?.delete_all().await?;
            self.pending.cleared.push(Some(earlier.generation));
        }
        Ok(())
    }

    async fn clear_columns(&mut self, plan: &ReloadPlan<'_>, now: i64) -> Result<()> {
        let cleared = plan.cleared.all();
        let Some(earlier) = plan.earlier.filter(|_| !cleared.is_empty()) else { return Ok(()) };
        TableLoader::new(&mut self.pending, earlier, TableRole::Live, now)?.set_null(&cleared).await
    }
}

pub struct Reload<'a> {
    pub river: &'a str,
    pub earlier: Option<&'a Table>,
    pub table: &'a Table,
    pub policy: OnExistingTable,
    pub metadata: ChangeMetadata,
    pub now: i64,
}

impl TableLoader<'_> {
    fn keeping(mut self, equal_rows: RowsByFile) -> Self {
        self.equal_rows = equal_rows;
        self
    }

    /// Changes the existing rows so that adding the snapshot's files completes the merge.
    async fn prepare_kept_rows(
        &mut self,
        merge: Merge,
        staging: &mut PendingVersion,
        metadata: ChangeMetadata,
    ) -> Result<()> {
        match merge {
            Merge::Skip | Merge::Append => Ok(()),
            Merge::AppendToHistory => self.pending.write(self.projection.truncate_row(metadata)?).await,
            Merge::AppendDeletes => self.append_deletes(metadata).await,
            Merge::ReplaceLiveRows => {
                let live = self.select_live().await?;
                self.delete(live).await
            }
            Merge::KeepMissing => self.delete_replaced(staging).await,
            Merge::SoftDeleteMissing => {
                self.delete_replaced(staging).await?;
                self.mark_all_deleted(metadata).await
            }
            Merge::KeepAdopted => {
                let loaded_rows = self.select(metadata::TRANSACTION_ORDER, |order| order != Value::Null).await?;
                self.delete(loaded_rows).await?;
                self.delete_replaced(staging).await
            }
            Merge::AddVersions(missing) => {
                let reloaded = self.reload_versions(staging, missing, metadata.time_us).await;
                reloaded.map_err(|error| history_is_damaged(self.table, error))
            }
        }
    }

    /// Appends a delete for each selected row that the history shows as present.
    async fn append_deletes(&mut self, metadata: ChangeMetadata) -> Result<()> {
        let history = History::read(self.pending, self.table, &self.projection).await?;
        let mut present = Vec::new();
        for candidates in self.select_live().await? {
            let mut reader = self.pending.read(&candidates, &history.key).await?;
            let mut rows = RoaringBitmap::new();
            while let Some(chunk) = reader.next().await? {
                let is_latest = history.are_latest(self.pending, &candidates.0, &chunk.rows, &chunk.arrays).await?;
                rows.extend(chunk.rows.iter().zip(is_latest).filter(|(_, is_latest)| *is_latest).map(|(row, _)| *row));
            }
            present.push((candidates.0, rows));
        }
        // Nothing is written until all rows are chosen, because a new delete changes which rows count as present.
        for file_rows in present.iter().filter(|(_, rows)| !rows.is_empty()) {
            self.copy_as_deleted(file_rows, |_| metadata).await?;
        }
        Ok(())
    }

    /// Deletes the rows whose keys the snapshot has.
    async fn delete_replaced(&mut self, staging: &mut PendingVersion) -> Result<()> {
        let all = self.select_all().await?;
        let replaced = self.find_replaced(staging, all).await?;
        self.delete(replaced).await
    }

    /// Selects the rows that may stay if they equal the snapshot's: those that are neither adopted nor marked as deleted.
    async fn select_loaded_and_live(&mut self) -> Result<Vec<FileRows>> {
        let mut loaded = self.select(metadata::TRANSACTION_ORDER, |order| order != Value::Null).await?;
        if self.table.has_soft_deletes() {
            let live: RowsByFile =
                self.select_live().await?.into_iter().map(|(file, rows)| (file.key.clone(), rows)).collect();
            for (file, rows) in &mut loaded {
                *rows &= live.get(&file.key).cloned().unwrap_or_default();
            }
            loaded.retain(|(_, rows)| !rows.is_empty());
        }
        Ok(loaded)
    }
}

/// Another resync would fail on the same file, so the error must not ask for one.
fn history_is_damaged(table: &Table, error: Error) -> Error {
    if error.reason != Reason::TargetDiverged {
        return error;
    }
    let remedy = format!(
        "That file holds a part of the table's history. Put it back, or run `tailrace history restart RIVER {} \
         --discard-history`.",
        table.name
    );
    Error::new(Reason::TargetConflict, error.cause, remedy)
}

/// Gives the snapshot these columns, and puts all of its rows in files.
async fn prepare_snapshot(staging: &mut PendingVersion, schema: &Schema) -> Result<()> {
    staging.evolve(&SchemaEvolution::by_name(&staging.schema, schema)).await?;
    staging.prepare_commit().await?;
    check_files_exist(staging).await
}

/// Fails if a file of the snapshot is missing. No table version refers to these files yet, so another program may have
/// deleted them as orphans.
async fn check_files_exist(staging: &mut PendingVersion) -> Result<()> {
    let (store, keys) = (&staging.root.store, staging.files.keys());
    let exists = run_concurrently(keys.clone().map(|key| store.exists(key)).collect()).await?;
    match keys.zip(exists).find(|(_, exists)| !exists) {
        Some((key, _)) => Err(missing_file(key)),
        None => Ok(()),
    }
}
