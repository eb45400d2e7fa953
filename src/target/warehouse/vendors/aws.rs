//! The JSON protocol that Redshift's Data API and Athena share.

use serde_json::Value as Json;
use url::Url;

use crate::{
    model::{Result, Warehouse},
    target::warehouse::{
        auth::Authenticator,
        http::{Call, Http, Reply, RetryClass, endpoint_url},
    },
};

pub struct Service {
    pub vendor: &'static str,
    /// The service's name in its host name and in request signatures.
    pub name: &'static str,
    /// The prefix of its operations in the `x-amz-target` header.
    pub target: &'static str,
}

pub struct Aws {
    http: Http,
    url: Url,
    target: &'static str,
}

impl Aws {
    pub fn new(service: Service, region: &str, endpoint: Option<&String>, warehouse: &Warehouse) -> Result<Self> {
        let classify = |reply: &Reply| {
            if reply.error_mentions(&["ThrottlingException", "TooManyRequestsException", "ExceededException"]) {
                Some(RetryClass::Throttled)
            } else if reply.error_mentions(&["ExpiredToken", "UnrecognizedClient", "InvalidSignature"]) {
                Some(RetryClass::Unauthorized)
            } else {
                None
            }
        };
        let login = Authenticator::aws(warehouse.staging_credentials(), service.name, region)?;
        let suffix = if region.starts_with("cn-") { ".cn" } else { "" };
        Ok(Self {
            http: Http::new(service.vendor, login, None)?.with_classifier(classify),
            url: endpoint_url(endpoint, &format!("https://{}.{region}.amazonaws.com{suffix}", service.name))?,
            target: service.target,
        })
    }

    /// Calls an operation, omitting null fields. It is retried, so it must be a read or carry an idempotency token.
    pub async fn call(&self, operation: &str, mut body: Json) -> Result<Json> {
        if let Some(fields) = body.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        let call = Call::post(&self.url, &[]).header("x-amz-target", format!("{}.{operation}", self.target));
        self.http.json(call.body("application/x-amz-json-1.1", body.to_string()).safe()).await
    }
}
