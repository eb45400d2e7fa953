//! The LogicRiver kind.
//!
//! A CRD's schema cannot be recursive, so the API server stores nested steps without validating them.
//! [`LogicRiverSpec::compile`] validates them against the schema of the top-level steps.

mod compile;
mod program;
mod status;
mod symbols;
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
    ObjectName, Worker,
    connection::SecretName,
    names::{DURATION, default_id},
    short_hash,
};
use crate::model::LoadingMode;

const VARIABLE: &str = r"^[A-Za-z_][-A-Za-z0-9_]{0,62}$";
const DEFAULT_IMAGE: &str = "python:3.13-slim";

/// The steps to run, the Target to run them against, and when to run them.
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
#[serde(remote = "LogicRiverSpec")]
pub struct LogicRiverSpec {
    /// The Target that the steps run against. It must be in the same namespace.
    pub target: ObjectName,
    /// When to run, as a cron expression such as "0 2 * * *" or an interval such as "@every 5m".
    #[schemars(length(max = 256))]
    pub schedule: Option<String>,
    /// The schedule's time zone, such as Europe/Berlin. The default is UTC.
    #[schemars(length(max = 64))]
    pub time_zone: Option<String>,
    /// Starts a run whenever this River has loaded rows.
    pub after_river: Option<ObjectName>,
    /// Set to true to stop new runs from starting. A run that is already in progress continues.
    pub suspend: Option<bool>,
    /// The initial variables of each run. A value can be a string, a number, a boolean, a list or a mapping.
    #[schemars(with = "Option<BTreeMap<String, AnyJson>>")]
    pub variables: Option<BTreeMap<String, Value>>,
    /// The steps to run, in order. There can be at most 200 steps in total, nested at most 8 levels deep.
    #[schemars(length(min = 1, max = 200))]
    pub steps: Vec<StepSpec>,
    /// Settings for the pod that executes each run. Ignored outside a cluster.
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
    /// The step's name, which must be unique in the LogicRiver. Use at most 63 letters, digits, '-' and '_'.
    #[schemars(regex(pattern = r"^[A-Za-z0-9][-A-Za-z0-9_]{0,62}$"))]
    pub name: String,
    /// SQL to run in the Target: a single query if the step has `into`, and otherwise any number of statements.
    /// Write {{x}} to use the variable x as a value, and {{x | name}} to use it as an identifier.
    #[schemars(length(min = 1))]
    pub sql: Option<String>,
    /// A Python script to run.
    pub python: Option<PythonSpec>,
    /// Where to store the rows that the query or the Python script returns: in a table, a variable or a file.
    pub into: Option<IntoSpec>,
    /// Makes this River load everything that its source has committed so far, and waits until it has finished.
    pub river: Option<ObjectName>,
    /// Steps that run one after another.
    pub sequence: Option<Sequence>,
    /// Steps that run at the same time.
    pub parallel: Option<Parallel>,
    /// Steps that run once for each item of a list.
    #[serde(rename = "loop")]
    pub for_each: Option<Loop>,
    /// Steps that run only if a comparison is true.
    pub condition: Option<ConditionSpec>,
    /// The time limit for each attempt, as a duration such as 30m. The default is no limit.
    #[schemars(regex(pattern = DURATION))]
    pub timeout: Option<String>,
    /// How many times to retry the step after a failure. The default is 0.
    #[schemars(range(min = 0, max = 100))]
    pub retries: Option<i32>,
    /// How long to wait before each retry, as a duration. The default is 5s.
    #[schemars(regex(pattern = DURATION))]
    pub retry_delay: Option<String>,
}

const ONE_KIND: &str = "set exactly one of sql, python, river, sequence, parallel, loop and condition";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct IntoSpec {
    /// A table in the Target, written as schema.table. It is created if it does not exist.
    pub table: Option<String>,
    /// How the rows are written to the table. The default is UpsertMerge if `key` is set, and Overwrite otherwise.
    pub loading_mode: Option<LoadingMode>,
    /// The columns that UpsertMerge uses to match existing rows.
    #[schemars(length(min = 1))]
    pub key: Option<Vec<String>>,
    /// The variable to store the result in, named with letters, digits, '-' and '_'. A result with one row is stored as
    /// that row, and any other result as a list of rows.
    #[schemars(regex(pattern = VARIABLE))]
    pub variable: Option<String>,
    /// Set to true to store a list in the variable even if the result has exactly one row.
    pub list: Option<bool>,
    /// A file to write in the LogicRiver's folder of the File Zone. The path must end in .parquet, .csv or .jsonl.
    pub file: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PythonSpec {
    /// The script's source code. The module `tailrace` gives it the variables, the Target's settings and the inputs.
    #[schemars(length(min = 1))]
    pub script: String,
    /// The container image, which must provide python3. The default is python:3.13-slim. Ignored outside a cluster.
    #[schemars(length(min = 1))]
    pub image: Option<String>,
    /// Secrets whose keys become environment variables.
    pub env_from: Option<Vec<EnvFrom>>,
    /// The names of earlier steps whose table or file the script reads.
    pub inputs: Option<Vec<String>>,
    /// The CPU and memory of the script's container. The default is the same as for the run's pod.
    pub resources: Option<ResourceRequirements>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EnvFrom {
    /// The Secret whose keys become environment variables.
    pub secret_ref: SecretName,
    /// A prefix to add to the name of each environment variable.
    pub prefix: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sequence {
    /// The steps to run in order. They have the same fields as those in spec.steps.
    #[schemars(with = "Vec<AnyJson>", length(min = 1))]
    pub steps: Vec<Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Parallel {
    /// The steps to run concurrently. They have the same fields as those in spec.steps.
    #[schemars(with = "Vec<AnyJson>", length(min = 1))]
    pub steps: Vec<Value>,
    /// The maximum number of these steps that run at the same time. The default is 4.
    #[schemars(range(min = 1, max = 16))]
    pub max_parallel: Option<i32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Loop {
    /// The name of the variable that holds the list to loop over.
    pub over: String,
    /// The variable that holds the current item, named with letters, digits, '-' and '_'.
    #[serde(rename = "as")]
    #[schemars(regex(pattern = VARIABLE))]
    pub item: String,
    /// The steps to run for each item. They have the same fields as those in spec.steps.
    #[schemars(with = "Vec<AnyJson>", length(min = 1))]
    pub steps: Vec<Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ConditionSpec {
    /// The branches to test, in order. Only the first one whose comparison is true is taken.
    #[schemars(length(min = 1))]
    pub branches: Vec<BranchSpec>,
    /// What to do if no branch matches. The default is to continue with the next step.
    #[serde(rename = "else")]
    pub otherwise: Option<BranchBody>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BranchSpec {
    /// The comparison that must be true for this branch to be taken.
    pub when: Comparison,
    #[serde(flatten)]
    pub then: BranchBody,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BranchBody {
    /// The steps to run if this branch is taken. They have the same fields as those in spec.steps.
    #[schemars(with = "Option<Vec<AnyJson>>")]
    pub steps: Option<Vec<Value>>,
    /// Ends the run after this branch's steps. Stop ends it as a success, and Fail ends it as a failure.
    pub action: Option<BranchAction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum BranchAction {
    Stop,
    Fail,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Comparison {
    /// The left side of the comparison: a value, or a string with variables in it, such as "{{count}}".
    #[schemars(with = "AnyJson")]
    pub left: Value,
    /// How to compare the two sides. Numbers are compared as numbers, times as times, and all other values as text.
    pub operator: Operator,
    /// The right side of the comparison, in the same form as `left`. Omit it for IsEmpty and IsNotEmpty.
    #[schemars(with = "Option<AnyJson>")]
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

/// The schema of a value that the API server stores without validating or pruning it.
struct AnyJson;

impl JsonSchema for AnyJson {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "AnyJson".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"x-kubernetes-preserve-unknown-fields": true})
    }
}

impl LogicRiver {
    /// The name of its folder in a File Zone or a state folder. It cannot collide with a River's id, which has no dot.
    pub fn folder(&self) -> String {
        format!("logic.{}", default_id(self.metadata.namespace.as_deref().unwrap_or("default"), &self.name_any()))
    }

    pub fn is_suspended(&self) -> bool {
        self.spec.suspend.unwrap_or_default()
    }

    /// A hash of the parts of the spec that determine what a run does.
    pub fn spec_hash(&self) -> String {
        short_hash(&serde_json::json!([self.spec.target, self.spec.variables, self.spec.steps]).to_string())
    }
}

impl PythonSpec {
    pub fn image(&self) -> &str {
        self.image.as_deref().unwrap_or(DEFAULT_IMAGE)
    }

    /// The name of the container that runs the script. Steps with the same image and resources share a container.
    pub fn container(&self) -> String {
        format!("python-{}", short_hash(&serde_json::json!([self.image(), self.resources]).to_string()))
    }

    /// The path of the socket on which that container listens.
    pub fn socket(&self) -> String {
        format!("/tmp/{}.sock", self.container())
    }
}
