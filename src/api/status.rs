use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Conditions, Problem, Truth, conditions::now};
use crate::model::TableState;

/// A worker reports at least this often.
pub const HEARTBEAT: Duration = Duration::from_secs(60);
/// A status of this age no longer counts.
pub const STALE_AFTER: Duration = Duration::from_secs(180);

/// What the River's worker last reported. While no worker runs, the operator says why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RiverStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: i64,
    /// The id in use. Give it as spec.id to a River that is to carry on from this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// The conditions in one word.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<Phase>,
    /// Ready: capture and load work, and no table has failed. Synced: every included table has been copied and is
    /// kept up to date. Reconciling, Stalled and Lagging appear while true.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// What a person should know, though the River works.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// When the worker last reported. After three minutes, Ready becomes Unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reported_at: Option<Time>,
    /// When a load last changed rows in the target.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_load_at: Option<Time>,
    /// When the changes that wait for the schedule will be loaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_load_at: Option<Time>,
    /// How far capture and load have come.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position: Option<Position>,
    /// How far the copy of existing rows has come, over all tables.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<SnapshotStatus>,
    /// Tables that are kept up to date, out of those included, such as 3/4.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tables_synced: Option<String>,
    /// The number of tables in each state.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub table_counts: BTreeMap<String, i64>,
    /// At most 200 tables, those that need attention first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tables: Vec<TableStatus>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    Pending,
    Snapshotting,
    Streaming,
    Suspended,
    Degraded,
    Failed,
    Deleting,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Position {
    /// The source's WAL position.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// Every commit before this is durable in the File Zone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub captured: Option<String>,
    /// The same as a number: pg_lsn - '0/0'.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub captured_offset: Option<i64>,
    /// Every commit before this is in the target's streaming tables.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loaded: Option<String>,
    /// The WAL between source and loaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lag_bytes: Option<i64>,
    /// The age of the oldest commit that is not yet loaded; 0 when there is none.
    pub lag_seconds: i64,
    /// The same for the File Zone.
    pub capture_lag_seconds: i64,
    /// The WAL that the slot holds on the source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retained_wal_bytes: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotStatus {
    /// Tables whose existing rows are in the target.
    pub tables_done: i64,
    /// Tables that are included.
    pub tables_total: i64,
    #[serde(flatten)]
    pub rows: Rows,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rows {
    /// Rows read so far.
    pub rows_copied: i64,
    /// The source's estimate, until the copy is done.
    pub rows_estimated: i64,
    /// 100 only once the rows are in the target.
    pub percent: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TableStatus {
    /// The table in the source.
    pub name: String,
    /// The table in the target.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// What the table is doing. A Polling table is read in full for each load.
    #[schemars(with = "String")]
    pub state: TableState,
    /// How far the copy of existing rows has come.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<Rows>,
    /// Every commit before this is in the target table.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loaded: Option<String>,
    /// The age of its oldest commit that is not yet loaded; 0 when there is none.
    #[serde(default)]
    pub lag_seconds: i64,
    /// Inserts captured since the table joined.
    pub inserts: i64,
    /// Updates captured since the table joined.
    pub updates: i64,
    /// Deletes captured since the table joined.
    pub deletes: i64,
    /// When Failed, the cause and the remedy.
    pub message: String,
}

impl RiverStatus {
    /// Says why no worker speaks for the River, and leaves its last figures standing.
    pub fn without_worker(&mut self, generation: i64, problem: &Problem) {
        self.set_unready(generation, Truth::False, problem);
        self.phase = Some(Phase::of_problem(problem, self.position.is_some()));
    }

    /// How many tables are counted but not listed.
    pub fn unlisted(&self) -> i64 {
        self.table_counts.values().sum::<i64>() - self.tables.len() as i64
    }

    pub fn touch(&mut self) {
        self.reported_at = Some(now());
    }

    pub fn age(&self) -> Option<Duration> {
        self.reported_at.as_ref().map(elapsed)
    }

    pub fn expire_if_stale(&mut self, generation: i64) {
        if let Some(time) = self.reported_at.clone().filter(|time| elapsed(time) >= STALE_AFTER) {
            let message = format!("No worker has reported since {}. See whether it runs, and read its log.", time.0);
            self.set_unready(generation, Truth::Unknown, &Problem::passing("WorkerSilent", message));
            self.phase = Some(Phase::Degraded);
        }
    }

    fn set_unready(&mut self, generation: i64, ready: Truth, problem: &Problem) {
        self.observed_generation = generation;
        self.conditions.set_not_ready(generation, ready, problem);
        let synced = if self.position.is_some() { Truth::Unknown } else { Truth::False };
        self.conditions.set(generation, "Synced", synced, &problem.reason, "No worker reports on the tables.");
    }

    /// Equal but for figures and messages.
    pub fn same_state(&self, other: &Self) -> bool {
        let state = |status: &Self| (status.observed_generation, status.phase, status.position.is_some());
        state(self) == state(other) && self.conditions.same_state(&other.conditions)
    }
}

impl Phase {
    pub fn of_problem(problem: &Problem, has_run: bool) -> Self {
        match (problem.stalled, has_run) {
            (true, _) => Self::Failed,
            (false, true) => Self::Degraded,
            (false, false) => Self::Pending,
        }
    }
}

/// In whole seconds, as Kubernetes stores it.
pub fn time_of(milliseconds: i64) -> Option<Time> {
    Timestamp::from_second(milliseconds.div_euclid(1000)).ok().map(Time)
}

pub fn elapsed(since: &Time) -> Duration {
    Timestamp::now().duration_since(since.0).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_old_report_expires() {
        let mut status = RiverStatus::default();
        status.conditions.set_ready(1, "Streaming", "");
        status.touch();
        status.expire_if_stale(1);
        assert!(status.conditions.holds("Ready"));

        status.reported_at = Some(Time(Timestamp::now() - STALE_AFTER));
        status.expire_if_stale(1);
        assert_eq!(status.conditions.get("Ready").unwrap().status, Truth::Unknown);
    }
}
