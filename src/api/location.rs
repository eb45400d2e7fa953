use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::connection::SecretName;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.url.startsWith('file://') || \
             has(self.credentialsFrom) != (has(self.ambientCredentials) && self.ambientCredentials)",
    "message": "a cloud URL needs exactly one of credentialsFrom and ambientCredentials: true",
}]))]
pub struct Location {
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
}

impl Location {
    pub fn secret_name(&self) -> Option<&str> {
        self.credentials_from.as_ref().map(|secret| secret.name.as_str())
    }
}
