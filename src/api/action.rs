use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Conditions, Problem, Truth, author_of,
    names::{OBJECT_NAME, TABLE_PATTERN},
    short_hash, time_of,
};
use crate::model::{Action, ActionPhase, ActionProgress, Operation, PointInTime, TablePattern};

const LSN: &str = r"^([0-9A-Fa-f]{1,8}/[0-9A-Fa-f]{1,8}|[0-9]{1,19})$";
const TIME: &str = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9:.]{8,18}(Z|[-+][0-9]{2}(:?[0-9]{2})?)$";
const MOST_DETAILS: usize = 50;

/// What to do, and to which River. It cannot change.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "tailrace.dev",
    version = "v1alpha1",
    kind = "RiverAction",
    namespaced,
    category = "tailrace",
    status = "RiverActionStatus",
    doc = "Does one thing to a River, once for each name, even if it is deleted and applied again.",
    printcolumn(name = "River", type_ = "string", json_path = ".spec.*.name"),
    printcolumn(name = "Action", type_ = "string", json_path = ".status.action"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.message")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self == oldSelf", "message": "an action cannot change: make another, with a new name"},
    {"rule": "has(self.river) != has(self.logicRiver)", "message": "give exactly one of river and logicRiver"},
    {
        "rule": "[has(self.runNow), has(self.restartHistoricalLoad), has(self.changePosition), has(self.restore), \
                 has(self.verify)].exists_one(given, given)",
        "message": "give exactly one action: runNow, restartHistoricalLoad, changePosition, restore or verify",
    },
    {
        "rule": "has(self.tables) || !has(self.restartHistoricalLoad) && !has(self.changePosition)",
        "message": "this action changes tables, so it needs tables: \"*.*\" is all",
    },
    {
        "rule": "!has(self.logicRiver) || has(self.runNow) && !has(self.tables)",
        "message": "a logicRiver takes only runNow, with no tables",
    },
]))]
pub struct RiverActionSpec {
    /// The River to act on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub river: Option<Named>,
    /// The LogicRiver to run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logic_river: Option<Named>,
    /// Source tables or patterns, such as public.orders or *.* for all. The default, where allowed, is all.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1000), inner(length(max = 512), regex(pattern = TABLE_PATTERN)))]
    pub tables: Option<Vec<String>>,
    /// Loads all that was committed before, whatever the schedule says, and does not shift it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_now: Option<RunNow>,
    /// Copies the tables' rows again. A skipped table is loaded once, and stays skipped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart_historical_load: Option<Restart>,
    /// Loads again from an earlier position that the File Zone still holds, or passes over changes up to a later one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change_position: Option<ChangePosition>,
    /// Makes the tables as they once were, in another schema of the target, while the River goes on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restore: Option<Restore>,
    /// Compares the target with the source, value by value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verify: Option<Verify>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Named {
    /// Its name, in this namespace.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RunNow {}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Restart {
    /// True also removes AppendOnly history and soft-deleted rows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub discard_history: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "[has(self.lsn), has(self.time), has(self.cursor)].exists_one(given, given)",
    "message": "give exactly one of lsn, time and cursor",
}]))]
pub struct ChangePosition {
    #[serde(flatten)]
    pub at: At,
    /// For a polled table: a value for each of its cursor's columns, from which to read on.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("additionalProperties" = {"x-kubernetes-int-or-string": true}, "maxProperties" = 32))]
    pub cursor: Option<BTreeMap<String, Value>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.lsn) != has(self.time)", "message": "give exactly one of lsn and time"},
]))]
pub struct Restore {
    #[serde(flatten)]
    pub at: At,
    /// The schema in the target that gets the tables.
    #[schemars(length(min = 1, max = 63))]
    pub schema: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct At {
    /// A WAL position, such as 0/16B3700, or the number in a row's __lsn. It stands after every commit before it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("x-kubernetes-int-or-string" = true, "maxLength" = 19, "pattern" = LSN))]
    pub lsn: Option<Value>,
    /// A time with its zone, such as 2030-01-31T12:00:00Z. It stands after every commit up to then.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 40), regex(pattern = TIME))]
    pub time: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Verify {
    /// True reads the rows that differ again, and compares once more.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repair: Option<bool>,
}

/// How far the action has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RiverActionStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: i64,
    /// Which action this is.
    pub action: Option<String>,
    /// Succeeded and Failed are final.
    pub phase: Option<ActionPhase>,
    /// What it waits for, what it did, or the cause and the remedy.
    pub message: Option<String>,
    /// A line for each table that there is something to say about, up to 50.
    #[serde(default)]
    pub details: Vec<String>,
    /// When it first began.
    pub started_at: Option<Time>,
    /// When it ended.
    pub finished_at: Option<Time>,
    /// Ready is true once it has succeeded. Until then it is Reconciling, and if it fails, Stalled.
    #[serde(default)]
    pub conditions: Conditions,
}

impl RiverAction {
    pub fn river(&self) -> Option<&str> {
        self.spec.river.as_ref().map(|river| river.name.as_str())
    }

    pub fn logic_river(&self) -> Option<&str> {
        self.spec.logic_river.as_ref().map(|logic| logic.name.as_str())
    }

    pub fn phase(&self) -> Option<ActionPhase> {
        self.status.as_ref()?.phase
    }

    pub fn has_ended(&self) -> bool {
        self.phase().is_some_and(ActionPhase::has_ended)
    }

    pub fn resolve(&self) -> Action {
        let tables: Result<Vec<_>, _> =
            self.spec.tables.iter().flatten().map(|table| TablePattern::parse_argument(table)).collect();
        // A River that is renamed keeps its zone, and so what was done to it.
        let digest = short_hash(&json!(RiverActionSpec { river: None, ..self.spec.clone() }).to_string());
        let deed = tables.clone().and_then(|_| self.spec.deed());
        Action {
            name: self.name_any(),
            author: author_of(self),
            digest,
            tables: tables.unwrap_or_default(),
            operation: deed,
        }
    }

    /// The status that follows on from the present one.
    pub fn status_at(&self, progress: &ActionProgress) -> RiverActionStatus {
        let generation = self.metadata.generation.unwrap_or_default();
        let mut conditions = self.status.clone().unwrap_or_default().conditions;
        let problem = Problem::passing(&format!("{:?}", progress.phase), &progress.message);
        match progress.phase {
            ActionPhase::Succeeded => conditions.set_ready(generation, &problem.reason, &problem.message),
            phase => {
                let stalled = phase == ActionPhase::Failed;
                conditions.set_not_ready(generation, Truth::False, &Problem { stalled, ..problem.clone() })
            }
        }
        let time = |time: DateTime<Utc>| time_of(time.timestamp_millis());
        let details = progress.details.iter().take(MOST_DETAILS).map(|line| Problem::passing("", line).message);
        RiverActionStatus {
            observed_generation: generation,
            action: self.spec.deed().ok().map(|deed| deed.name().into()),
            phase: Some(progress.phase),
            message: Some(problem.message),
            details: details.collect(),
            started_at: progress.started.and_then(time),
            finished_at: progress.finished.and_then(time),
            conditions,
        }
    }
}

impl RiverActionSpec {
    pub fn deed(&self) -> Result<Operation, String> {
        Ok(match self {
            Self { restart_historical_load: Some(restart), .. } => {
                Operation::RestartHistoricalLoad { discard_history: restart.discard_history.unwrap_or_default() }
            }
            Self { change_position: Some(ChangePosition { cursor: Some(cursor), .. }), .. } => {
                Operation::SetCursor(cursor.iter().map(|(column, value)| (column.clone(), text(value))).collect())
            }
            Self { change_position: Some(change), .. } => Operation::ChangePosition(change.at.moment()?),
            Self { restore: Some(Restore { at, schema }), .. } => {
                Operation::Restore { moment: at.moment()?, schema: schema.clone() }
            }
            Self { verify: Some(verify), .. } => Operation::Verify { repair: verify.repair.unwrap_or_default() },
            Self { run_now: Some(_), .. } => Operation::RunNow,
            _ => return Err("It names no action that this release knows".into()),
        })
    }
}

impl At {
    fn moment(&self) -> Result<PointInTime, String> {
        if let Some(lsn) = &self.lsn {
            return text(lsn).parse().map(PointInTime::Position);
        }
        let given = self.time.as_deref().unwrap_or_default();
        // The second form is how PostgreSQL prints a time.
        let time = given.parse().or_else(|_| DateTime::parse_from_str(given, "%F %T%.f%#z").map(|time| time.to_utc()));
        time.map(PointInTime::Time)
            .map_err(|_| format!("{given:?} is not a time with its zone, such as 2030-01-31T12:00:00Z"))
    }
}

/// Of a field that may be written as a number or as text.
fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}
