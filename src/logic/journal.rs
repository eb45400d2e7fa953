//! A LogicRiver's folder in the File Zone, which is its only lasting state.
//!
//! ```text
//! state.json                  the history, and the run that has not ended
//! runs/<number>/steps/<key>   what a finished task left
//! runs/<number>/<key>.log     what a Python step printed
//! actions/<name>              the run that answered a RiverAction
//! files/                      what steps put there
//! ```

use bytes::Bytes;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::variable::Scope;
use crate::{
    api::logic::{Record, Request, Run},
    model::{Error, Reason, Result},
    storage::Store,
};

const FORMAT: u32 = 1;
const STATE: &str = "state.json";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    /// Tells this LogicRiver from one of the same name that writes to the same target.
    pub identity: String,
    pub record: Record,
    /// When the last successful run began.
    pub last_success: Option<DateTime<Utc>>,
    pub unfinished: Option<Unfinished>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Unfinished {
    pub number: i64,
    pub request: Request,
    pub start: DateTime<Utc>,
    /// The process that carries it on.
    pub owner: String,
    pub cut_off: u32,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Finished {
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
pub struct Journal {
    store: Store,
    owner: String,
}

impl Journal {
    pub fn new(store: Store) -> Self {
        Self { store, owner: uuid::Uuid::new_v4().to_string() }
    }

    pub(super) fn owner(&self) -> &str {
        &self.owner
    }

    pub async fn state(&self) -> Result<State> {
        let first = || State { identity: uuid::Uuid::new_v4().to_string(), ..State::default() };
        Ok(self.read(STATE).await?.unwrap_or_else(first))
    }

    pub(super) async fn set_state(&self, state: &State) -> Result<()> {
        self.write(STATE, state).await
    }

    /// A lock or the one Job keeps runs apart. This stops a process that was taken for dead, or is on another machine.
    pub(super) async fn expect_ownership(&self) -> Result<()> {
        if self.state().await?.unfinished.is_some_and(|run| run.owner == self.owner) {
            return Ok(());
        }
        Err(Error::new(Reason::Fenced, "Another process has taken this run over", "Leave it to that one."))
    }

    pub(super) async fn finished(&self, run: i64, key: &str) -> Result<Option<Finished>> {
        self.read(&format!("runs/{run}/steps/{key}")).await
    }

    pub(super) async fn set_finished(&self, run: i64, key: &str, finished: &Finished) -> Result<()> {
        self.write(&format!("runs/{run}/steps/{key}"), finished).await
    }

    pub(super) async fn set_output(&self, run: i64, key: &str, output: &str) -> Result<()> {
        self.store.put(&format!("runs/{run}/{key}.log"), Bytes::copy_from_slice(output.as_bytes())).await
    }

    pub async fn answer(&self, action: &str) -> Result<Option<Run>> {
        self.read(&format!("actions/{action}")).await
    }

    pub(super) async fn set_answer(&self, run: &Run) -> Result<()> {
        self.write(&format!("actions/{}", run.request.id), run).await
    }

    /// Removes what only a resumption needs, and all of the runs before `oldest`.
    pub(super) async fn tidy(&self, oldest: i64) -> Result<()> {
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
            let remedy = "Put it back from a backup, or delete it: the LogicRiver then forgets what it held.";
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
