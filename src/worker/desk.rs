//! What a command may ask of a worker, and the answers.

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

/// Each names what its answer holds.
#[derive(Serialize, Deserialize)]
pub enum Question {
    /// A `Progress` that has ended.
    Act(Box<RiverAction>),
    /// `Verdict`s.
    Verify { tables: Vec<TablePattern>, repair: bool },
    /// A `Sample`.
    Sample { table: TablePattern, limit: usize },
    /// An `ActivityPage`.
    Activity { filter: ActivityFilter, after: Option<String> },
    /// A `RiverStatus` with every table.
    Status,
    /// `Checked`.
    Check { plan: bool },
    /// The `TableName`s of the source.
    SourceTables,
}

pub type Answer = Result<Value, Problem>;

pub struct Desk {
    pub engine: Engine,
    pub plans: Plans,
    pub statuses: watch::Receiver<RiverStatus>,
    /// Why the plan is not that of the newest spec, where the command cannot see that for itself.
    pub outdated: Option<watch::Receiver<Option<Problem>>>,
}

impl Question {
    /// The others only read.
    pub fn needs_a_worker(&self) -> bool {
        matches!(self, Self::Act(_) | Self::Verify { .. })
    }
}

impl Desk {
    pub async fn answer(&self, question: &Question) -> Answer {
        let outdated = self.outdated.as_ref().and_then(|problem| problem.borrow().clone());
        // They would vouch for rules that are not in force.
        if let (Question::Check { .. } | Question::Verify { .. }, Some(problem)) = (question, outdated) {
            return Err(problem);
        }
        Box::pin(self.look_up(question)).await.map_err(|error| Problem::from(&error))
    }

    async fn look_up(&self, question: &Question) -> Result<Value> {
        let (engine, plan) = (&self.engine, self.plans.borrow().clone());
        let store = || storage::open(&plan.zone.location, &plan.id);
        Ok(match question {
            Question::Act(action) => json!(engine.perform(action.resolve()).await?),
            Question::Verify { tables, repair } => json!(engine.verify_tables(tables, *repair).await?),
            Question::Sample { table, limit } => {
                let zone = match engine.zone() {
                    Some(zone) => zone,
                    None => Arc::new(Zone::view(store()?).await?),
                };
                json!(sample(&zone, table, *limit).await?)
            }
            Question::Activity { filter, after } => {
                engine.write_activity().await;
                json!(ActivityLog::new(store()?).read(filter, after.as_deref()).await?)
            }
            Question::Status => json!(*self.statuses.borrow()),
            Question::Check { plan: with_tables } => json!(super::check_river(&plan, *with_tables).await),
            Question::SourceTables => json!(source::for_plan(&plan).table_names(&plan).await?),
        })
    }
}
