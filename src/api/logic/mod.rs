//! The LogicRiver kind.
//!
//! A CRD's schema cannot refer to itself, so steps within steps are kept as they were written, and [`Program`] holds
//! them to the schema of the outer ones.

mod compile;
mod known;
mod program;
mod status;
pub mod template;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ResourceRequirements;
use kube::{CustomResource, ResourceExt};
pub use program::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use status::*;

use super::{
    Named, Worker,
    connection::SecretName,
    names::{DURATION, default_id},
    short_hash,
};
use crate::model::LoadingMode;

const VARIABLE: &str = r"^[A-Za-z_][-A-Za-z0-9_]{0,62}$";
const DEFAULT_IMAGE: &str = "python:3.13-slim";

/// What to run, against which Target, and when.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "tailrace.dev",
    version = "v1alpha1",
    kind = "LogicRiver",
    namespaced,
    category = "tailrace",
    status = "LogicRiverStatus",
    doc = "Runs SQL and Python steps against a Target.",
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Run", type_ = "integer", json_path = ".status.run.number"),
    printcolumn(name = "Steps", type_ = "string", json_path = ".status.run.stepsDone"),
    printcolumn(name = "Last Success", type_ = "date", json_path = ".status.lastSuccessAt"),
    printcolumn(name = "Next Run", type_ = "string", json_path = ".status.nextRunAt"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn = r#"{"name": "Message", "type": "string", "priority": 1,
        "jsonPath": ".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct LogicRiverSpec {
    /// The Target in which the SQL runs.
    pub target: Named,
    /// When to run: cron, such as "0 2 * * *", or "@every 5m".
    #[schemars(length(max = 256))]
    pub schedule: Option<String>,
    /// The schedule's time zone, such as Europe/Berlin. The default is UTC.
    #[schemars(length(max = 64))]
    pub time_zone: Option<String>,
    /// Run whenever this River has loaded rows.
    pub after_river: Option<Named>,
    /// True starts no more runs. One that is under way goes on to its end.
    pub suspend: Option<bool>,
    /// The values with which each run begins: text, numbers, booleans, lists and mappings.
    #[schemars(with = "Option<BTreeMap<String, Anything>>")]
    pub variables: Option<BTreeMap<String, Value>>,
    /// What to run, one after another. At most 200 in all, nested at most 8 deep.
    #[schemars(length(min = 1, max = 200))]
    pub steps: Vec<StepSpec>,
    /// The pod of a run. Ignored outside a cluster.
    pub worker: Option<Worker>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "[has(self.sql), has(self.python), has(self.river), has(self.sequence), has(self.parallel), \
             has(self.__loop__), has(self.condition)].exists_one(given, given)",
    "message": ONE_KIND,
}]))]
pub struct StepSpec {
    /// Unique in the LogicRiver: at most 63 letters, digits, '-' and '_'.
    #[schemars(regex(pattern = r"^[A-Za-z0-9][-A-Za-z0-9_]{0,62}$"))]
    pub name: String,
    /// One query if there is `into`, else a script. {{x}} is the variable x as a value, and {{x | name}} as a name.
    #[schemars(length(min = 1))]
    pub sql: Option<String>,
    /// A Python script.
    pub python: Option<Python>,
    /// Where the rows of the query, or those that the script returns, go.
    pub into: Option<IntoSpec>,
    /// Loads this River now, and waits until that is done.
    pub river: Option<Named>,
    /// Steps that run one after another.
    pub sequence: Option<Sequence>,
    /// Steps that run at the same time.
    pub parallel: Option<Parallel>,
    /// Steps that run once for each item of a list.
    #[serde(rename = "loop")]
    pub each: Option<Loop>,
    /// Steps that run only if a comparison holds.
    pub condition: Option<ConditionSpec>,
    /// How long one try may take, as a duration such as 30m. The default is no limit.
    #[schemars(regex(pattern = DURATION))]
    pub timeout: Option<String>,
    /// How many times to try again after a failure. The default is 0.
    #[schemars(range(min = 0, max = 100))]
    pub retries: Option<i32>,
    /// The wait before each new try, as a duration. The default is 5s.
    #[schemars(regex(pattern = DURATION))]
    pub retry_delay: Option<String>,
}

const ONE_KIND: &str = "give exactly one of sql, python, river, sequence, parallel, loop and condition";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IntoSpec {
    /// A table of the Target, as schema.table. It is made if need be.
    pub table: Option<String>,
    /// How the rows enter the table. The default is UpsertMerge with a key, and Overwrite without.
    pub loading_mode: Option<LoadingMode>,
    /// The columns by which UpsertMerge finds a row.
    #[schemars(length(min = 1))]
    pub key: Option<Vec<String>>,
    /// A variable, named with letters, digits, '-' and '_'. It gets the one row, or else the list of all rows.
    #[schemars(regex(pattern = VARIABLE))]
    pub variable: Option<String>,
    /// True makes the variable a list even if there is exactly one row.
    pub list: Option<bool>,
    /// A path in the LogicRiver's folder of the File Zone, ending in .parquet, .csv or .jsonl.
    pub file: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Python {
    /// The source. The module `tailrace` holds the variables, the target's connection and the inputs.
    #[schemars(length(min = 1))]
    pub script: String,
    /// An image that has python3. The default is python:3.13-slim. Ignored outside a cluster.
    #[schemars(length(min = 1))]
    pub image: Option<String>,
    /// Secrets whose keys become environment variables.
    pub env_from: Option<Vec<EnvFrom>>,
    /// The names of earlier steps whose table or file the script reads.
    pub inputs: Option<Vec<String>>,
    /// CPU and memory. The default is that of the run's pod.
    pub resources: Option<ResourceRequirements>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EnvFrom {
    /// The Secret.
    pub secret_ref: SecretName,
    /// Put before each key.
    pub prefix: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sequence {
    /// Steps, written as in spec.steps.
    #[schemars(with = "Vec<Anything>", length(min = 1))]
    pub steps: Vec<Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Parallel {
    /// Steps, written as in spec.steps.
    #[schemars(with = "Vec<Anything>", length(min = 1))]
    pub steps: Vec<Value>,
    /// How many run at a time. The default is 4.
    #[schemars(range(min = 1, max = 16))]
    pub max_parallel: Option<i32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Loop {
    /// The variable that holds the list.
    pub over: String,
    /// The variable that holds each item in turn, named with letters, digits, '-' and '_'.
    #[serde(rename = "as")]
    #[schemars(regex(pattern = VARIABLE))]
    pub item: String,
    /// Steps, written as in spec.steps.
    #[schemars(with = "Vec<Anything>", length(min = 1))]
    pub steps: Vec<Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ConditionSpec {
    /// The first whose comparison holds is taken.
    #[schemars(length(min = 1))]
    pub branches: Vec<BranchSpec>,
    /// What to do if none holds. The default is to go on.
    #[serde(rename = "else")]
    pub otherwise: Option<Consequence>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BranchSpec {
    /// The comparison.
    pub when: Comparison,
    #[serde(flatten)]
    pub then: Consequence,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Consequence {
    /// Steps, written as in spec.steps.
    #[schemars(with = "Option<Vec<Anything>>")]
    pub steps: Option<Vec<Value>>,
    /// After any steps: Stop ends the run as a success, and Fail as a failure.
    pub action: Option<Ending>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Ending {
    Stop,
    Fail,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Comparison {
    /// A value, or text with variables in it, such as "{{count}}".
    #[schemars(with = "Anything")]
    pub left: Value,
    /// Numbers compare as numbers, times as times, and all else as text.
    pub operator: Operator,
    /// The other side. IsEmpty and IsNotEmpty have none.
    #[schemars(with = "Option<Anything>")]
    pub right: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Operator {
    Equals,
    NotEquals,
    GreaterThan,
    GreaterThanOrEqual,
    LessThan,
    LessThanOrEqual,
    IsEmpty,
    IsNotEmpty,
}

/// The schema of a value that the API server keeps as it was written.
struct Anything;

impl JsonSchema for Anything {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Anything".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"x-kubernetes-preserve-unknown-fields": true})
    }
}

impl LogicRiver {
    /// Its folder in a File Zone or a state folder. No River's id has a dot.
    pub fn folder(&self) -> String {
        format!("logic.{}", default_id(self.metadata.namespace.as_deref().unwrap_or("default"), &self.name_any()))
    }

    pub fn is_suspended(&self) -> bool {
        self.spec.suspend.unwrap_or_default()
    }

    /// Changes with what a run would do.
    pub fn edition(&self) -> String {
        short_hash(&serde_json::json!([self.spec.target, self.spec.variables, self.spec.steps]).to_string())
    }
}

impl Python {
    pub fn image(&self) -> &str {
        self.image.as_deref().unwrap_or(DEFAULT_IMAGE)
    }

    /// The name of the container that runs it, which steps with the same needs share.
    pub fn container(&self) -> String {
        format!("python-{}", short_hash(&serde_json::json!([self.image(), self.resources]).to_string()))
    }

    /// Where that container listens.
    pub fn socket(&self) -> String {
        format!("/tmp/{}.sock", self.container())
    }
}
