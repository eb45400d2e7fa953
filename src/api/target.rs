use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Conditions, Postgres,
    connection::SecretName,
    names::{DURATION, OBJECT_NAME},
};

/// Where to load, and through which File Zone.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "tailrace.dev",
    version = "v1alpha1",
    kind = "Target",
    namespaced,
    category = "tailrace",
    status = "TargetStatus",
    doc = "A database that Rivers load into.",
    printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"),
    printcolumn(name = "Connector", type_ = "string", json_path = ".status.connector"),
    printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.postgres)", "message": "give exactly one connector: postgres"},
]))]
pub struct TargetSpec {
    /// A PostgreSQL database.
    pub postgres: Option<Postgres>,
    /// A File Zone of your own. Leave it out for the managed one. A River keeps the zone that it began with.
    pub file_zone: Option<FileZone>,
    /// The ServiceAccount that gives this Target's checks, and by default its Rivers' workers, a cloud identity.
    #[schemars(length(max = 253), regex(pattern = OBJECT_NAME))]
    pub service_account_name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.url.startsWith('file://') || \
             has(self.credentialsFrom) != (has(self.ambientCredentials) && self.ambientCredentials)",
    "message": "a cloud URL needs exactly one of credentialsFrom and ambientCredentials: true",
}]))]
pub struct FileZone {
    /// A bucket and an optional folder: s3://, gs:// or az://. Outside a cluster also file:///absolute/path.
    #[schemars(length(max = 2048), regex(pattern = r"^((s3|gs|az)://[^/]|file:///)"))]
    pub url: String,
    /// The store's address, where it is not the cloud's own: http:// or https://.
    #[schemars(regex(pattern = r"^https?://"))]
    pub endpoint: Option<String>,
    /// A Secret whose keys are that cloud's usual variables, such as AWS_ACCESS_KEY_ID.
    pub credentials_from: Option<SecretName>,
    /// True uses the pod's cloud identity.
    pub ambient_credentials: Option<bool>,
    /// How long loaded changes are kept: a duration such as 48h (the default) or 7d, or Forever.
    /// What is not yet loaded never expires.
    #[schemars(regex(pattern = format!("^Forever$|{DURATION}")))]
    pub retention: Option<String>,
}

/// What the last check of the Target found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TargetStatus {
    /// The generation of the spec that this status describes.
    pub observed_generation: i64,
    /// Ready is true once a real login and write check have passed. Reconciling and Stalled appear while true.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// The kind of database.
    pub connector: Option<String>,
    /// How mature the connector is: Alpha, Beta, Stable or Sunset.
    pub stage: Option<String>,
}

impl TargetSpec {
    pub fn secret_names(&self) -> impl Iterator<Item = &str> {
        let zone = self.file_zone.as_ref().and_then(FileZone::secret_name);
        self.postgres.iter().flat_map(Postgres::secret_names).chain(zone)
    }
}

impl FileZone {
    pub fn secret_name(&self) -> Option<&str> {
        self.credentials_from.as_ref().map(|secret| secret.name.as_str())
    }
}
