//! The JSON protocol that Redshift's Data API and Athena share.

use serde_json::Value as Json;
use url::Url;

use crate::{
    model::{Result, Warehouse},
    target::warehouse::{
        auth::Login,
        http::{Call, Http, Reply, Verdict, address},
    },
};

pub struct Service {
    pub vendor: &'static str,
    /// As in its host name and its signatures.
    pub name: &'static str,
    /// What the names of its operations start with.
    pub target: &'static str,
}

pub struct Aws {
    http: Http,
    url: Url,
    target: &'static str,
}

impl Aws {
    pub fn new(service: Service, region: &str, endpoint: Option<&String>, warehouse: &Warehouse) -> Result<Self> {
        let judge = |reply: &Reply| match () {
            () if reply.says(&["ThrottlingException", "TooManyRequestsException", "ExceededException"]) => {
                Some(Verdict::Throttled)
            }
            () if reply.says(&["ExpiredToken", "UnrecognizedClient", "InvalidSignature"]) => {
                Some(Verdict::Unauthorized)
            }
            () => None,
        };
        let login = Login::aws(warehouse.staging_credentials(), service.name, region)?;
        let suffix = if region.starts_with("cn-") { ".cn" } else { "" };
        Ok(Self {
            http: Http::new(service.vendor, login, None)?.judged_by(judge),
            url: address(endpoint, &format!("https://{}.{region}.amazonaws.com{suffix}", service.name))?,
            target: service.target,
        })
    }

    /// Every operation only reads, or carries a token that makes a repeat harmless. Fields that are null are left out.
    pub async fn call(&self, operation: &str, mut body: Json) -> Result<Json> {
        if let Some(fields) = body.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        let call = Call::post(&self.url, &[]).header("x-amz-target", format!("{}.{operation}", self.target));
        self.http.json(call.body("application/x-amz-json-1.1", body.to_string()).safe()).await
    }
}
