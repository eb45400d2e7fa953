//! A Target's warehouse connectors: the settings in [`crate::model::warehouse`], plus Secrets and a staging location.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Location, SecretKey};
use crate::model::warehouse::{self as settings, Vendor};

/// Any warehouse's spec in one common form. The Secrets are references that have not been read yet.
pub struct WarehouseSpec<'a> {
    pub vendor: Vendor,
    pub password: Option<&'a SecretKey>,
    pub key: Option<&'a SecretKey>,
    pub ambient: bool,
    pub ca: Option<&'a SecretKey>,
    pub staging: Option<&'a Location>,
}

impl<'a> WarehouseSpec<'a> {
    fn of(vendor: Vendor) -> Self {
        Self { vendor, password: None, key: None, ambient: false, ca: None, staging: None }
    }

    fn secret_names(self) -> impl Iterator<Item = &'a str> {
        let keys = [self.password, self.key, self.ca].into_iter().flatten().map(|key| key.name.as_str());
        keys.chain(self.staging.and_then(Location::secret_name))
    }
}

/// Takes each warehouse's field in the Target's spec, its type, and the mapping from that type to [`WarehouseSpec`].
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
                fn parts(&self) -> WarehouseSpec<'_> {
                    let $spec = self;
                    WarehouseSpec { $($parts)* ..WarehouseSpec::of(Vendor::$name(self.settings.clone())) }
                }

                pub fn secret_names(&self) -> impl Iterator<Item = &str> {
                    self.parts().secret_names()
                }
            }
        )*

        impl super::TargetSpec {
            pub fn warehouse(&self) -> Option<WarehouseSpec<'_>> {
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
    rule(&format!("has(self.{one}) != has(self.{other})"), &format!("set exactly one of {one} and {other}"))
}

fn together(fields: [&str; 2]) -> serde_json::Value {
    let [one, other] = fields;
    rule(&format!("has(self.{one}) == has(self.{other})"), &format!("set {one} and {other} together"))
}

fn staged_in(scheme: &str) -> serde_json::Value {
    rule(&format!("self.staging.url.startsWith('{scheme}')"), &format!("staging.url must start with {scheme}"))
}

const AMBIENT: &str = "(has(self.ambientCredentials) && self.ambientCredentials)";

fn one_azure_login() -> serde_json::Value {
    let count =
        format!("(has(self.passwordFrom) ? 1 : 0) + (has(self.clientSecretFrom) ? 1 : 0) + ({AMBIENT} ? 1 : 0)");
    rule(&format!("{count} == 1"), "set exactly one of passwordFrom, clientSecretFrom and ambientCredentials: true")
}

warehouses! {
    #[schemars(extend("x-kubernetes-validations" = [one_of(["privateKeyFrom", "tokenFrom"])]))]
    snowflake: Snowflake(Snowflake) {
        /// The Secret key that holds the user's RSA private key, as unencrypted PEM.
        pub private_key_from: Option<SecretKey>,
        /// The Secret key that holds a programmatic access token.
        pub token_from: Option<SecretKey>,
        /// Where files are staged for loading. It is required because Snowflake's SQL API does not accept uploads.
        pub staging: Location,
    } => |spec| { key: spec.private_key_from.as_ref(), password: spec.token_from.as_ref(), staging: Some(&spec.staging), }

    #[schemars(extend("x-kubernetes-validations" = [rule(
        &format!("has(self.keyFrom) != {AMBIENT}"),
        "set exactly one of keyFrom and ambientCredentials: true",
    )]))]
    bigquery: BigQuery(BigQuery) {
        /// The Secret key that holds a service account's JSON key.
        pub key_from: Option<SecretKey>,
        /// If true, uses the pod's Google identity.
        pub ambient_credentials: Option<bool>,
    } => |spec| { key: spec.key_from.as_ref(), ambient: spec.ambient_credentials == Some(true), }

    #[schemars(extend("x-kubernetes-validations" = [one_of(["workgroupName", "clusterIdentifier"]), staged_in("s3://")]))]
    redshift: Redshift(Redshift) {
        /// The S3 location where files are staged for loading. Its credentials are also used for the Data API.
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
        /// The S3 location where files are staged for loading. Its credentials are also used for the Athena API.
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
        /// If true, uses the pod's Microsoft Entra workload identity.
        pub ambient_credentials: Option<bool>,
        /// The Secret key that holds the certificates to trust, as PEM. By default, the public CAs are trusted.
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
        /// If true, uses the pod's Microsoft Entra workload identity.
        pub ambient_credentials: Option<bool>,
        /// The Secret key that holds the certificates to trust, as PEM. By default, the public CAs are trusted.
        pub ca_from: Option<SecretKey>,
        /// The Azure Storage location where files are staged for loading. The Synapse workspace reads it with its
        /// managed identity.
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
        /// The S3 location where files are staged for loading.
        pub staging: Location,
    } => |spec| { key: Some(&spec.client_secret_from), staging: Some(&spec.staging), }

    clickhouse: ClickHouse(ClickHouse) {
        /// The Secret key that holds the user's password.
        pub password_from: Option<SecretKey>,
        /// The Secret key that holds the certificates to trust, as PEM. By default, the public CAs are trusted.
        pub ca_from: Option<SecretKey>,
    } => |spec| { password: spec.password_from.as_ref(), ca: spec.ca_from.as_ref(), }
}
