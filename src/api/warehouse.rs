//! The warehouses of a Target: the settings of [`crate::model::warehouse`], with their Secrets and their staging.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Location, SecretKey};
use crate::model::warehouse::{self as settings, Vendor};

/// What all warehouses have in common, with their Secrets still to be read.
pub struct Parts<'a> {
    pub vendor: Vendor,
    pub password: Option<&'a SecretKey>,
    pub key: Option<&'a SecretKey>,
    pub ambient: bool,
    pub ca: Option<&'a SecretKey>,
    pub staging: Option<&'a Location>,
}

impl<'a> Parts<'a> {
    fn of(vendor: Vendor) -> Self {
        Self { vendor, password: None, key: None, ambient: false, ca: None, staging: None }
    }

    fn secret_names(self) -> impl Iterator<Item = &'a str> {
        let keys = [self.password, self.key, self.ca].into_iter().flatten().map(|key| key.name.as_str());
        keys.chain(self.staging.and_then(Location::secret_name))
    }
}

/// Each warehouse's field, its type, and how that gives its [`Parts`].
macro_rules! warehouses {
    ($($(#[$rules:meta])* $field:ident: $name:ident($settings:ident) { $($fields:tt)* } => |$spec:ident| { $($parts:tt)* })*) => {
        $(
            #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
            #[serde(rename_all = "camelCase")]
            $(#[$rules])*
            pub struct $name {
                #[serde(flatten)]
                pub settings: settings::$settings,
                $($fields)*
            }

            impl $name {
                fn parts(&self) -> Parts<'_> {
                    let $spec = self;
                    Parts { $($parts)* ..Parts::of(Vendor::$name(self.settings.clone())) }
                }

                pub fn secret_names(&self) -> impl Iterator<Item = &str> {
                    self.parts().secret_names()
                }
            }
        )*

        impl super::TargetSpec {
            pub fn warehouse(&self) -> Option<Parts<'_>> {
                None$(.or_else(|| self.$field.as_ref().map($name::parts)))*
            }
        }
    };
}

fn rule(rule: &str, message: &str) -> serde_json::Value {
    serde_json::json!({"rule": rule, "message": message})
}

fn one_of(fields: [&str; 2]) -> serde_json::Value {
    let [one, other] = fields;
    rule(&format!("has(self.{one}) != has(self.{other})"), &format!("give exactly one of {one} and {other}"))
}

fn together(fields: [&str; 2]) -> serde_json::Value {
    let [one, other] = fields;
    rule(&format!("has(self.{one}) == has(self.{other})"), &format!("give {one} and {other} together"))
}

fn staged_in(scheme: &str) -> serde_json::Value {
    rule(&format!("self.staging.url.startsWith('{scheme}')"), &format!("staging must be a location in {scheme}"))
}

const AMBIENT: &str = "(has(self.ambientCredentials) && self.ambientCredentials)";

fn one_azure_login() -> serde_json::Value {
    let count =
        format!("(has(self.passwordFrom) ? 1 : 0) + (has(self.clientSecretFrom) ? 1 : 0) + ({AMBIENT} ? 1 : 0)");
    rule(&format!("{count} == 1"), "give exactly one of passwordFrom, clientSecretFrom and ambientCredentials: true")
}

warehouses! {
    #[schemars(extend("x-kubernetes-validations" = [one_of(["privateKeyFrom", "tokenFrom"])]))]
    snowflake: Snowflake(Snowflake) {
        /// The Secret key that holds the user's RSA private key, as unencrypted PEM.
        pub private_key_from: Option<SecretKey>,
        /// The Secret key that holds a programmatic access token.
        pub token_from: Option<SecretKey>,
        /// Where files wait to be loaded. Snowflake's SQL API takes no upload.
        pub staging: Location,
    } => |spec| { key: spec.private_key_from.as_ref(), password: spec.token_from.as_ref(), staging: Some(&spec.staging), }

    #[schemars(extend("x-kubernetes-validations" = [rule(
        &format!("has(self.keyFrom) != {AMBIENT}"),
        "give exactly one of keyFrom and ambientCredentials: true",
    )]))]
    bigquery: BigQuery(BigQuery) {
        /// The Secret key that holds a service account's JSON key.
        pub key_from: Option<SecretKey>,
        /// True uses the pod's Google identity.
        pub ambient_credentials: Option<bool>,
    } => |spec| { key: spec.key_from.as_ref(), ambient: spec.ambient_credentials == Some(true), }

    #[schemars(extend("x-kubernetes-validations" = [one_of(["workgroupName", "clusterIdentifier"]), staged_in("s3://")]))]
    redshift: Redshift(Redshift) {
        /// Where files wait to be loaded, in S3. Its credentials also call the Data API.
        pub staging: Location,
    } => |spec| { staging: Some(&spec.staging), }

    #[schemars(extend("x-kubernetes-validations" = [
        one_of(["clientSecretFrom", "tokenFrom"]),
        together(["clientId", "clientSecretFrom"]),
    ]))]
    databricks: Databricks(Databricks) {
        /// The Secret key that holds the service principal's OAuth secret.
        pub client_secret_from: Option<SecretKey>,
        /// The Secret key that holds a personal access token.
        pub token_from: Option<SecretKey>,
    } => |spec| { key: spec.client_secret_from.as_ref(), password: spec.token_from.as_ref(), }

    #[schemars(extend("x-kubernetes-validations" = [staged_in("s3://")]))]
    athena: Athena(Athena) {
        /// Where files wait to be loaded, in S3. Its credentials also call Athena.
        pub staging: Location,
    } => |spec| { staging: Some(&spec.staging), }

    #[schemars(extend("x-kubernetes-validations" = [
        one_azure_login(),
        together(["user", "passwordFrom"]),
        together(["clientId", "clientSecretFrom"]),
        together(["tenantId", "clientId"]),
    ]))]
    azure_sql: AzureSql(SqlServer) {
        /// The Secret key that holds the user's password.
        pub password_from: Option<SecretKey>,
        /// The Secret key that holds the service principal's secret.
        pub client_secret_from: Option<SecretKey>,
        /// True uses the pod's Microsoft Entra workload identity.
        pub ambient_credentials: Option<bool>,
        /// The Secret key that holds the certificates to trust, as PEM. Leave it out for the public ones.
        pub ca_from: Option<SecretKey>,
    } => |spec| {
        password: spec.password_from.as_ref(),
        key: spec.client_secret_from.as_ref(),
        ambient: spec.ambient_credentials == Some(true),
        ca: spec.ca_from.as_ref(),
    }

    #[schemars(extend("x-kubernetes-validations" = [
        one_azure_login(),
        together(["user", "passwordFrom"]),
        together(["clientId", "clientSecretFrom"]),
        together(["tenantId", "clientId"]),
        staged_in("az://"),
    ]))]
    synapse: Synapse(SqlServer) {
        /// The Secret key that holds the user's password.
        pub password_from: Option<SecretKey>,
        /// The Secret key that holds the service principal's secret.
        pub client_secret_from: Option<SecretKey>,
        /// True uses the pod's Microsoft Entra workload identity.
        pub ambient_credentials: Option<bool>,
        /// The Secret key that holds the certificates to trust, as PEM. Leave it out for the public ones.
        pub ca_from: Option<SecretKey>,
        /// Where files wait to be loaded, in Azure Storage. The workspace reads it with its managed identity.
        pub staging: Location,
    } => |spec| {
        password: spec.password_from.as_ref(),
        key: spec.client_secret_from.as_ref(),
        ambient: spec.ambient_credentials == Some(true),
        ca: spec.ca_from.as_ref(),
        staging: Some(&spec.staging),
    }

    treasure_data: TreasureData(TreasureData) {
        /// The Secret key that holds a master API key.
        pub api_key_from: SecretKey,
    } => |spec| { password: Some(&spec.api_key_from), }

    #[schemars(extend("x-kubernetes-validations" = [staged_in("s3://")]))]
    firebolt: Firebolt(Firebolt) {
        /// The Secret key that holds the service account's secret.
        pub client_secret_from: SecretKey,
        /// Where files wait to be loaded, in S3.
        pub staging: Location,
    } => |spec| { key: Some(&spec.client_secret_from), staging: Some(&spec.staging), }

    clickhouse: ClickHouse(ClickHouse) {
        /// The Secret key that holds the user's password.
        pub password_from: Option<SecretKey>,
        /// The Secret key that holds the certificates to trust, as PEM. Leave it out for the public ones.
        pub ca_from: Option<SecretKey>,
    } => |spec| { password: spec.password_from.as_ref(), ca: spec.ca_from.as_ref(), }
}
