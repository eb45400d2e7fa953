//! Reads and writes a LogicRiver's folder in the File Zone, which holds all of its durable state.
//!
//! ```text
//! state.json                  the history, and the unfinished run if there is one
//! runs/<number>/steps/<key>   the result of a finished task
//! runs/<number>/<key>.log     the output of a Python step
//! actions/<name>              the run that a RiverAction triggered
//! files/                      the files that steps wrote
//! ```

use bytes::Bytes;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::variable::Scope;
use crate::{
    api::logic::{Run, RunRecords, RunRequest},
    model::{Error, Reason, Result},
    storage::Store,
};

const FORMAT: u32 = 1;
const STATE: &str = "state.json";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoredState {
    /// A random id that distinguishes this LogicRiver from another of the same name that writes to the same target.
    pub identity: String,
    pub record: RunRecords,
    /// When the last successful run began.
    pub last_success: Option<DateTime<Utc>>,
    pub unfinished: Option<UnfinishedRun>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UnfinishedRun {
    pub number: i64,
    pub request: RunRequest,
    pub start: DateTime<Utc>,
    /// The id of the process that is executing the run.
    pub owner: String,
    #[serde(rename = "cutOff")]
    pub interruptions: u32,
}

#[derive(Default, Serialize, Deserialize)]
pub struct TaskResult {
    /// The variables and the result location that the task set.
    pub changes: Scope,
    pub rows: Option<u64>,
    pub seconds: f64,
    pub output: String,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

#[derive(Clone)]
pub struct RunStore {
    store: Store,
    owner: String,
}

impl RunStore {
    pub fn new(store: Store) -> Self {
        Self { store, owner: uuid::Uuid::new_v4().to_string() }
    }

    pub(super) fn owner(&self) -> &str {
        &self.owner
    }

    pub async fn state(&self) -> Result<StoredState> {
        let initial = || StoredState { identity: uuid::Uuid::new_v4().to_string(), ..StoredState::default() };
        Ok(self.read(STATE).await?.unwrap_or_else(initial))
    }

    pub(super) async fn set_state(&self, state: &StoredState) -> Result<()> {
        self.write(STATE, state).await
    }

    /// Fails if another process has taken the run over. The local lock or the single Job normally keeps runs apart, so
    /// this only stops a process that was presumed dead, or one that runs on another machine.
    pub(super) async fn check_ownership(&self) -> Result<()> {
        if self.state().await?.unfinished.is_some_and(|run| run.owner == self.owner) {
            return Ok(());
        }
        Err(Error::new(Reason::Fenced, "Another process has taken over this run", "Let that process finish it."))
    }

    pub(super) async fn task_result(&self, run: i64, key: &str) -> Result<Option<TaskResult>> {
        self.read(&format!("runs/{run}/steps/{key}")).await
    }

    pub(super) async fn set_task_result(&self, run: i64, key: &str, result: &TaskResult) -> Result<()> {
        self.write(&format!("runs/{run}/steps/{key}"), result).await
    }

    pub(super) async fn set_output(&self, run: i64, key: &str, output: &str) -> Result<()> {
        self.store.put(&format!("runs/{run}/{key}.log"), Bytes::copy_from_slice(output.as_bytes())).await
    }

    /// Returns the finished run that this RiverAction triggered, if there is one.
    pub async fn action_run(&self, action: &str) -> Result<Option<Run>> {
        self.read(&format!("actions/{action}")).await
    }

    pub(super) async fn set_action_run(&self, run: &Run) -> Result<()> {
        self.write(&format!("actions/{}", run.request.id), run).await
    }

    /// Deletes all task results, which are only needed to resume a run, and the logs of the runs before `oldest`.
    pub(super) async fn prune(&self, oldest: i64) -> Result<()> {
        let is_kept = |key: &String| {
            let number = key.split('/').nth(1).and_then(|number| number.parse::<i64>().ok());
            key.ends_with(".log") && number >= Some(oldest)
        };
        let keys = self.store.list("runs", None).await?.into_iter().map(|object| object.key);
        self.store.delete(keys.filter(|key| !is_kept(key)).collect()).await
    }

    async fn write(&self, key: &str, content: &impl Serialize) -> Result<()> {
        let json = serde_json::to_vec(&Versioned { format: FORMAT, content }).map_err(Error::internal)?;
        self.store.put(key, json.into()).await
    }

    async fn read<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(json) = self.store.get(key).await? else { return Ok(None) };
        let damaged = |error| {
            let remedy = "Restore the file from a backup, or delete it to make the LogicRiver forget its contents.";
            Error::new(Reason::ZoneDamaged, format!("{key} in {} cannot be read: {error}", self.store), remedy)
        };
        let Versioned::<serde_json::Value> { format, content } = serde_json::from_slice(&json).map_err(damaged)?;
        if format > FORMAT {
            let cause = format!("{key} in {} has format {format}, and this Tailrace reads up to {FORMAT}", self.store);
            return Err(Error::new(Reason::NewerFormat, cause, "Run the newer version of Tailrace that wrote it."));
        }
        serde_json::from_value(content).map(Some).map_err(damaged)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn stored_runs_and_results_keep_their_format() {
        let time = "2030-01-01T00:00:00Z";
        let request = json!({"id": "a", "trigger": "Command", "author": "", "time": time});
        let run = json!({"number": 1, "request": request, "start": time, "owner": "b", "cutOff": 2});
        assert_eq!(json!(serde_json::from_value::<UnfinishedRun>(run.clone()).unwrap()), run);

        let changes =
            json!({"variables": {"day": {"moment": ["Date", "2030-01-01"]}}, "results": {"export": {"file": "a.csv"}}});
        let result = json!({"changes": changes, "rows": 3, "seconds": 0.5, "output": ""});
        assert_eq!(json!(serde_json::from_value::<TaskResult>(result.clone()).unwrap()), result);
    }
}
