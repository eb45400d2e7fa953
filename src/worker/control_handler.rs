//! The requests that a command can send to a worker, and their handler.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{Engine, engine::Plans, sample::sample};
use crate::{
    api::{Problem, RiverAction, RiverStatus},
    model::{ActivityFilter, Result, TablePattern},
    source, storage,
    zone::{ActivityLog, Zone},
};

/// A command may be of another version than the worker's pod, so the JSON of a request must not change.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Performs the action, and returns its final `ActionProgress`.
    Act(Box<RiverAction>),
    /// Returns a `Verdict` for each table.
    Verify { tables: Vec<TablePattern>, repair: bool },
    /// Returns a `Sample`.
    Sample { table: TablePattern, limit: usize },
    /// Returns an `ActivityPage`.
    Activity { filter: ActivityFilter, after: Option<String> },
    /// Returns a `RiverStatus` that lists every table.
    Status,
    /// Returns a `CheckReport`.
    Check { plan: bool },
    /// Returns the `TableName` of each table in the source.
    SourceTables,
}

pub type Response = Result<Value, Problem>;

pub struct ControlHandler {
    pub engine: Engine,
    pub plans: Plans,
    pub statuses: watch::Receiver<RiverStatus>,
    /// Why the newest spec could not be applied. This is `None` for a local worker, whose commands read the spec themselves.
    pub spec_problem: Option<watch::Receiver<Option<Problem>>>,
}

impl Request {
    /// Whether the request needs a running engine. The other requests only read.
    pub fn needs_a_worker(&self) -> bool {
        matches!(self, Self::Act(_) | Self::Verify { .. })
    }
}

impl ControlHandler {
    pub async fn handle(&self, request: &Request) -> Response {
        let spec_problem = self.spec_problem.as_ref().and_then(|problem| problem.borrow().clone());
        // These would run on the previous plan, and so seem to confirm a spec that is not in effect.
        if let (Request::Check { .. } | Request::Verify { .. }, Some(problem)) = (request, spec_problem) {
            return Err(problem);
        }
        Box::pin(self.dispatch(request)).await.map_err(|error| Problem::from(&error))
    }

    async fn dispatch(&self, request: &Request) -> Result<Value> {
        let engine = &self.engine;
        let plan = self.plans.borrow().clone();
        let store = || storage::open(&plan.zone.location, &plan.id);
        Ok(match request {
            Request::Act(action) => json!(engine.perform(action.resolve()).await?),
            Request::Verify { tables, repair } => json!(engine.verify_tables(tables, *repair).await?),
            Request::Sample { table, limit } => {
                let zone = match engine.zone() {
                    Some(zone) => zone,
                    None => Arc::new(Zone::open_read_only(store()?).await?),
                };
                json!(sample(&zone, table, *limit).await?)
            }
            Request::Activity { filter, after } => {
                engine.flush_activity().await;
                json!(ActivityLog::new(store()?).read(filter, after.as_deref()).await?)
            }
            Request::Status => json!(*self.statuses.borrow()),
            Request::Check { plan: with_tables } => json!(super::check_river(&plan, *with_tables).await),
            Request::SourceTables => json!(source::for_plan(&plan).table_names(&plan).await?),
        })
    }
}
