//! Merges, stages and reloads several tables at once, so that their requests to the bucket overlap.

use std::collections::{BTreeMap, HashMap};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream};

use super::{Lake, LiveTable, PendingVersion, TableLoader, position_moved, reload::Reload, root::CONCURRENT_REQUESTS};
use crate::{
    model::{OnExistingTable, Result, Table, TableName},
    target::{SmallSnapshot, TableFailure, TableMerge, TableReload, TableRole},
};

/// The indexes of the tables that load into each live table. A `mergeInto` has several.
type ByTarget = BTreeMap<TableName, Vec<usize>>;

/// A merge that copies more of its table's rows than this runs alone.
const MAX_COPIED_ROWS: usize = 100;
/// So does a reload that compares more rows than this with the table's.
const MAX_COMPARED_ROWS: u64 = 10_000;

impl Lake {
    pub(super) async fn merge_tables(&mut self, merges: &[TableMerge<'_>]) -> Result<(), TableFailure> {
        let by_target = self.add_live_tables(merges.iter().map(|merge| merge.table).collect()).await?;
        for round in rounds(by_target, |index| copies_many_rows(&merges[index])) {
            self.merge_round(merges, round).await?;
        }
        Ok(())
    }

    async fn merge_round(&mut self, merges: &[TableMerge<'_>], mut by_target: ByTarget) -> Result<(), TableFailure> {
        let first = by_target.values().flatten().next().copied().unwrap_or_default();
        let now = self.now;
        let mut work = Vec::new();
        for (name, live_table) in &mut self.live_tables {
            let Some(indexes) = by_target.remove(name) else { continue };
            let merge_each = async move {
                for index in indexes {
                    let TableMerge { table, changes, .. } = merges[index];
                    let merge = async {
                        TableLoader::new(&mut live_table.pending, table, TableRole::Live, now)?.merge(changes).await
                    };
                    merge.await.map_err(TableFailure::at(index))?;
                }
                Ok(())
            };
            work.push(merge_each.boxed());
        }
        finish_all(work).await?;
        self.limit_writer_memory().await.map_err(TableFailure::at(first))
    }

    pub(super) async fn stage_together(
        &mut self,
        snapshots: &[SmallSnapshot<'_>],
        policy: OnExistingTable,
    ) -> Result<(), TableFailure> {
        let (river, now) = (&self.state_store.river, self.now);
        let mut opening = Vec::new();
        for (index, &SmallSnapshot { table, .. }) in snapshots.iter().enumerate() {
            let opener = self.opener();
            let schema = async move {
                let live_table = opener.open(&table.target).await?;
                live_table.owner(river)?.check_policy(table, policy)?;
                opener.staging_schema(live_table, table).await
            };
            opening.push(schema.map(move |schema| schema.map_err(TableFailure::at(index))).boxed());
        }
        for (snapshot, schema) in snapshots.iter().zip(finish_all(opening).await?) {
            self.new_staging(snapshot.table).pending.schema = schema;
        }

        let keys = snapshots.iter().map(|snapshot| self.state_store.staging_key(snapshot.table));
        let indexes: HashMap<_, _> = keys.zip(0..).collect();
        let mut filling = Vec::new();
        for (key, staging) in &mut self.staging_tables {
            let Some(&index) = indexes.get(key) else { continue };
            let filled = fill(&mut staging.pending, &snapshots[index], now);
            filling.push(filled.map(move |filled| filled.map_err(TableFailure::at(index))).boxed());
        }
        finish_all(filling).await.map(drop)
    }

    pub(super) async fn reload_tables(
        &mut self,
        reloads: &[TableReload<'_>],
        policy: OnExistingTable,
    ) -> Result<(), TableFailure> {
        let by_target = self.add_live_tables(reloads.iter().map(|reload| reload.table).collect()).await?;
        self.read_staging_tables(reloads).await?;
        let needs_memory =
            |index| may_rewrite_rows(&reloads[index], policy) || self.compares_many_rows(&reloads[index]);
        for round in rounds(by_target, needs_memory) {
            self.reload_round(reloads, policy, round).await?;
        }
        Ok(())
    }

    fn compares_many_rows(&self, reload: &TableReload<'_>) -> bool {
        let staging = self.staging_tables.get(&self.state_store.staging_key(reload.table));
        let files = staging.iter().flat_map(|staging| staging.pending.files.values());
        reload.earlier.is_some() && files.map(|file| u64::from(file.rows)).sum::<u64>() > MAX_COMPARED_ROWS
    }

    async fn reload_round(
        &mut self,
        reloads: &[TableReload<'_>],
        policy: OnExistingTable,
        mut by_target: ByTarget,
    ) -> Result<(), TableFailure> {
        let (state_store, now) = (&self.state_store, self.now);
        let mut staging_tables: HashMap<_, _> = self.staging_tables.iter_mut().collect();
        let mut work = Vec::new();
        for (name, live_table) in &mut self.live_tables {
            let Some(indexes) = by_target.remove(name) else { continue };
            let with_staging =
                |index: usize| (index, staging_tables.remove(&state_store.staging_key(reloads[index].table)));
            let members: Vec<_> = indexes.into_iter().map(with_staging).collect();
            let reload_each = async move {
                for (index, staging) in members {
                    let TableReload { earlier, table, metadata } = reloads[index];
                    let reload = async {
                        let staging = staging.ok_or_else(|| position_moved(&table.target))?;
                        if earlier.is_none() {
                            state_store.register(&table.target).await?;
                        }
                        let reload = Reload { river: &state_store.river, earlier, table, policy, metadata, now };
                        live_table.reload(&mut staging.pending, reload).await?;
                        // Otherwise each of the tables could keep a whole file in memory.
                        live_table.pending.flush().await
                    };
                    reload.await.map_err(TableFailure::at(index))?;
                }
                Ok(())
            };
            work.push(reload_each.boxed());
        }
        finish_all(work).await.map(drop)
    }

    /// Adds the tables to the transaction, each at its newest version.
    async fn add_live_tables(&mut self, tables: Vec<&Table>) -> Result<ByTarget, TableFailure> {
        let mut by_target = BTreeMap::<_, Vec<_>>::new();
        for (index, table) in tables.into_iter().enumerate() {
            by_target.entry(table.target.clone()).or_default().push(index);
        }
        let missing: Vec<_> = by_target.iter().filter(|(name, _)| !self.touched.contains(*name)).collect();
        let cached: Vec<_> = missing.iter().map(|(name, _)| self.live_tables.remove(*name)).collect();
        let opening = missing.iter().zip(cached).map(|(&(name, indexes), cached)| {
            self.opener()
                .newest_version(name, cached)
                .map(|opened| opened.map_err(TableFailure::at(indexes[0])))
                .boxed()
        });
        let opened: Vec<LiveTable> = finish_all(opening.collect()).await?;
        for ((name, _), live_table) in missing.into_iter().zip(opened) {
            self.add_to_transaction(name, live_table);
        }
        Ok(by_target)
    }

    async fn read_staging_tables(&mut self, reloads: &[TableReload<'_>]) -> Result<(), TableFailure> {
        let reading = reloads.iter().enumerate().map(|(index, reload)| {
            self.state_store
                .saved_staging(reload.table)
                .map(move |saved| saved.map_err(TableFailure::at(index)))
                .boxed()
        });
        for (index, saved) in finish_all(reading.collect()).await?.into_iter().enumerate() {
            self.restore_staging(reloads[index].table, saved).map_err(TableFailure::at(index))?;
        }
        Ok(())
    }
}

/// Splits the live tables into the groups that are worked on at the same time. Work that copies existing rows can hold a
/// whole data file in memory, so such a table is a group of its own.
fn rounds(by_target: ByTarget, copies_rows: impl Fn(usize) -> bool) -> Vec<ByTarget> {
    let (alone, together): (Vec<_>, Vec<_>) =
        by_target.into_iter().partition(|(_, indexes)| indexes.iter().copied().any(&copies_rows));
    together.chunks(CONCURRENT_REQUESTS).chain(alone.chunks(1)).map(|round| round.iter().cloned().collect()).collect()
}

/// Soft deletes, ended versions and unchanged TOAST values are written by copying the table's rows.
fn copies_many_rows(&TableMerge { table, changes, .. }: &TableMerge) -> bool {
    let with_toast = changes.writes.iter().filter(|write| write.image.unchanged_toast.is_some()).count();
    let keeps_removed_rows = table.has_soft_deletes() || table.keeps_versions();
    let removed = if keeps_removed_rows { changes.removals.len() } else { 0 };
    let replaced = if table.keeps_versions() { changes.writes.len() } else { 0 };
    with_toast + removed + replaced > MAX_COPIED_ROWS || keeps_removed_rows && changes.truncate.is_some()
}

fn may_rewrite_rows(&TableReload { earlier, table, .. }: &TableReload, policy: OnExistingTable) -> bool {
    let keeps_rows = table.keeps_removed_rows() || table.is_member() || table.partial_reload.is_some();
    policy == OnExistingTable::Adopt || earlier.is_some() && keeps_rows
}

async fn fill(staging: &mut PendingVersion, snapshot: &SmallSnapshot<'_>, now: i64) -> Result<()> {
    let mut loader = TableLoader::new(staging, snapshot.table, TableRole::Staging, now)?;
    for changes in snapshot.files {
        loader.fill(changes).await?;
    }
    loader.finish_snapshot().await?;
    staging.flush().await
}

/// A failure cancels none of the other work, so that a rollback knows of every file that was written.
async fn finish_all<T>(work: Vec<BoxFuture<'_, Result<T, TableFailure>>>) -> Result<Vec<T>, TableFailure> {
    let outcomes: Vec<_> = stream::iter(work).buffered(CONCURRENT_REQUESTS).collect().await;
    outcomes.into_iter().collect()
}
