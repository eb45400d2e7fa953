//! Filling a table aside through several connections, since one COPY keeps only one of the server's cores busy.
//!
//! The record of how far the table is filled commits on the main connection, a moment after the lanes. So each lane
//! also leaves a receipt, which that commit removes. One that is still there marks rows that no record counts, and they
//! are found by their `xmin` and removed before the same files are loaded again.

use futures::future::try_join_all;

use super::{Loading, Postgres, ddl, diverged, merge::Load};
use crate::{
    model::{ChangeSet, Result, Table, Write, testing},
    postgres::qualified,
    target::TableRole,
};

/// Beside the main connection.
const LANES: usize = 2;
/// Fewer rows are not worth sharing out, unless they have this many cells.
const FEWEST_ROWS: u64 = 5000;
const FEWEST_CELLS: usize = 50_000;

#[derive(Default)]
pub struct Lanes {
    open: Vec<Postgres>,
    /// How the main connection's transaction may use them, once that is known.
    way: Option<Way>,
}

enum Way {
    /// They could not see the table as this transaction has made it, or would wait for its locks.
    Closed,
    /// The table has nowhere to keep receipts yet.
    Unprepared,
    Free,
    /// With the rows that each has taken.
    InUse(Box<Table>, Vec<usize>),
}

impl Lanes {
    pub fn begin(&mut self) {
        self.way = None;
    }

    pub fn close(&mut self) {
        *self = Self { open: Vec::new(), way: Some(Way::Closed) };
    }
}

impl Postgres {
    pub(super) async fn fill(&mut self, table: &Table, delta: &ChangeSet) -> Result<()> {
        self.sweep_once(table).await?;
        if !delta.removals.is_empty() {
            self.go_alone(table).await?;
            self.run(table, &ddl::index_for_now(&self.name(TableRole::Staging, table), table)).await?;
            Load::aside(self, table, delta).delete_keys().await?;
        }
        let writes: Vec<&Write> = delta.writes.iter().collect();
        let is_large = writes.len() as u64 >= testing::setting("LANE_ROWS").unwrap_or(FEWEST_ROWS)
            || writes.len() * table.columns.len() >= FEWEST_CELLS;
        let lanes = if is_large { self.begin_lanes(table).await? } else { 0 };
        let shares: Vec<_> = writes.chunks(writes.len().div_ceil(lanes + 1).max(1)).collect();
        if let Some(Way::InUse(_, taken)) = &mut self.lanes.way {
            taken.iter_mut().zip(shares.iter().skip(1)).for_each(|(taken, share)| *taken += share.len());
        }
        let loads: Vec<_> =
            [&*self].into_iter().chain(&self.lanes.open).map(|lane| Load::aside(lane, table, delta)).collect();
        let inserts = loads.iter().zip(shares).map(|(load, share)| load.target.calculating(table, load.insert(share)));
        try_join_all(inserts).await.map(drop)
    }

    /// Before the main connection locks the table, or needs to see all its rows.
    pub(super) async fn go_alone(&mut self, table: &Table) -> Result<()> {
        self.sweep_once(table).await?;
        self.join_lanes().await
    }

    pub(super) async fn join_lanes(&mut self) -> Result<()> {
        let Some(Way::InUse(table, taken)) = self.lanes.way.replace(Way::Closed) else { return Ok(()) };
        let receipts = self.receipts(&table);
        let commits = self.lanes.open.iter().zip(taken).map(|(lane, rows)| {
            let (table, commit) = (&table, format!("INSERT INTO {receipts} VALUES ({rows}); COMMIT"));
            async move { lane.run(table, &commit).await }
        });
        try_join_all(commits).await?;
        testing::crash_point("load.lanes_committed");
        self.run(&table, &format!("DELETE FROM {receipts}")).await
    }

    /// Returns how many there are.
    async fn begin_lanes(&mut self, table: &Table) -> Result<usize> {
        match self.lanes.way {
            Some(Way::InUse(..)) => return Ok(self.lanes.open.len()),
            Some(Way::Free) => {}
            _ => {
                let receipts = self.receipts(table);
                let create = format!(
                    "CREATE TABLE IF NOT EXISTS {receipts} (rows bigint); ALTER TABLE {receipts} REPLICA IDENTITY FULL"
                );
                self.run(table, &create).await?;
                return Ok(0);
            }
        }
        while self.lanes.open.len() < LANES {
            // A server with no connection to spare is filled more slowly.
            let Ok(lane) = Box::pin(self.another()).await else { break };
            self.lanes.open.push(lane);
        }
        // A successor ends every session that holds the claim. While this one lives, it will find the lanes too.
        self.run(table, "SELECT").await?;
        for lane in &mut self.lanes.open {
            lane.now = self.now;
            lane.run(table, "BEGIN; SET LOCAL synchronous_commit = off").await?;
        }
        self.lanes.way = Some(Way::InUse(table.clone().into(), vec![0; self.lanes.open.len()]));
        Ok(self.lanes.open.len())
    }

    async fn sweep_once(&mut self, table: &Table) -> Result<()> {
        if self.lanes.way.is_some() {
            return Ok(());
        }
        let (aside, receipts) = (qualified(&self.name(TableRole::Staging, table)), self.receipts(table));
        let exists = self.session.query_one_scalar("SELECT to_regclass($1) IS NOT NULL", &[&receipts]).await;
        if !exists.loading(table)? {
            self.lanes.way = Some(Way::Unprepared);
            return Ok(());
        }
        let sum = format!("SELECT sum(rows)::int8 FROM {receipts}");
        if let Some(stray) = self.session.query_one_scalar::<Option<i64>, _>(&sum, &[]).await.loading(table)? {
            let remove = format!("DELETE FROM {aside} WHERE xmin = ANY (ARRAY(SELECT xmin FROM {receipts}))");
            // A target that was dumped and restored has other transaction ids.
            if self.session.execute(&remove, &[]).await.loading(table)? != stray as u64 {
                return Err(diverged(format!("The unfinished copy of {} is not as it was left", table.target)));
            }
            self.run(table, &format!("DELETE FROM {receipts}")).await?;
        }
        self.lanes.way = Some(Way::Free);
        Ok(())
    }

    fn receipts(&self, table: &Table) -> String {
        qualified(&ddl::receipts(&self.name(TableRole::Staging, table)))
    }
}
