//! Where a warehouse is. These settings hold no secret, so the Target's spec has them as they are.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Credentials, Location, NameCase, Naming, Secret};

const ADDRESS: &str = r"^https?://";
const HOST_PART: &str = r"^[A-Za-z0-9][-A-Za-z0-9_.]*$";

#[derive(Clone, Debug, PartialEq)]
pub struct Warehouse {
    pub vendor: Vendor,
    pub login: Login,
    /// PEM text.
    pub ca: Option<Secret>,
    pub staging: Option<Location>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Vendor {
    Snowflake(Snowflake),
    BigQuery(BigQuery),
    Redshift(Redshift),
    Databricks(Databricks),
    Athena(Athena),
    AzureSql(SqlServer),
    Synapse(SqlServer),
    TreasureData(TreasureData),
    Firebolt(Firebolt),
    ClickHouse(ClickHouse),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Login {
    /// No secret, or that of the staging location.
    None,
    /// A password, a token or an API key, which is sent as it is.
    Password(Secret),
    /// A private key or a client secret, from which tokens are made.
    Key(Secret),
    /// The pod's cloud identity.
    Ambient,
}

impl super::Connector {
    pub fn warehouse(&self) -> Option<&Warehouse> {
        if let Self::Warehouse(warehouse) = self { Some(warehouse) } else { None }
    }

    /// Between loads, where the River has no schedule. None loads continuously.
    pub fn load_interval(&self) -> Option<Duration> {
        self.warehouse().map(Warehouse::interval)
    }
}

impl super::Plan {
    /// A name in the spec means what it would in the warehouse's SQL: on Snowflake, `shop` is `SHOP`.
    pub fn with_folded_names(mut self) -> Self {
        let fold = match (
            self.target.connector.warehouse().map(|own| own.naming(NameCase::Native).case),
            self.target.naming.case,
        ) {
            (Some(NameCase::Upper), NameCase::Upper) => str::to_uppercase,
            (Some(NameCase::Lower), _) => str::to_lowercase,
            _ => return self,
        };
        let of_rules = self.tables.iter_mut().flat_map(|rule| {
            let columns = rule.shaping.columns.iter_mut().map(|column| &mut column.target_name);
            columns.chain([&mut rule.target_schema, &mut rule.target_name, &mut rule.shaping.merge_into])
        });
        of_rules.chain([&mut self.target.schema]).flatten().for_each(|name| *name = fold(name));
        self
    }
}

impl Warehouse {
    pub fn naming(&self, case: NameCase) -> Naming {
        let (case, case_blind, ascii) = match (&self.vendor, case) {
            (Vendor::Snowflake(_), NameCase::Native | NameCase::Upper) => (NameCase::Upper, true, false),
            (Vendor::Snowflake(_) | Vendor::Firebolt(_) | Vendor::ClickHouse(_), case) => (case, false, false),
            (Vendor::Athena(_) | Vendor::TreasureData(_), _) => (NameCase::Lower, true, true),
            (Vendor::Redshift(_), _) => (NameCase::Lower, true, false),
            (_, case) => (case, true, false),
        };
        Naming { case, case_insensitive: case_blind, ascii }
    }

    /// Most warehouses bill by use.
    fn interval(&self) -> Duration {
        Duration::from_secs(match self.vendor {
            Vendor::ClickHouse(_) => 2,
            Vendor::AzureSql(_) => 5,
            _ => 15 * 60,
        })
    }

    pub fn staging_credentials(&self) -> Option<&Credentials> {
        match &self.staging {
            Some(Location::Bucket { credentials, .. }) => Some(credentials),
            _ => None,
        }
    }
}

macro_rules! settings {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
        #[serde(rename_all = "camelCase")]
        $item
    )*};
}

settings! {
    pub struct Snowflake {
        /// The account identifier, such as myorg-myaccount.
        #[schemars(regex(pattern = HOST_PART))]
        pub account: String,
        /// The user's login name.
        pub user: String,
        /// The database, in the case that SHOW DATABASES prints, as are the next two.
        pub database: String,
        /// The virtual warehouse. Leave it out for the user's default.
        pub warehouse: Option<String>,
        /// The role. Leave it out for the user's default.
        pub role: Option<String>,
        /// An external stage whose URL is that of staging, as DATABASE.SCHEMA.STAGE.
        #[schemars(regex(pattern = r"^[A-Za-z_][A-Za-z0-9_$]*(\.[A-Za-z_][A-Za-z0-9_$]*){1,2}$"))]
        pub stage: String,
        /// The API's address, where it is not https://ACCOUNT.snowflakecomputing.com.
        #[schemars(regex(pattern = ADDRESS))]
        pub endpoint: Option<String>,
    }

    pub struct BigQuery {
        /// The project that holds the datasets and runs the jobs.
        pub project: String,
        /// Where the datasets are, such as US or europe-west1.
        pub location: String,
        /// The API's address, where it is not https://bigquery.googleapis.com.
        #[schemars(regex(pattern = ADDRESS))]
        pub endpoint: Option<String>,
    }

    pub struct Redshift {
        /// The region of the warehouse and of the staging bucket, such as eu-west-1.
        #[schemars(regex(pattern = HOST_PART))]
        pub region: String,
        /// The database.
        pub database: String,
        /// A Redshift Serverless workgroup.
        pub workgroup_name: Option<String>,
        /// A provisioned cluster.
        pub cluster_identifier: Option<String>,
        /// On a cluster, the database user to get temporary credentials for. Leave it out to log in as the IAM identity.
        pub db_user: Option<String>,
        /// A secret of AWS Secrets Manager that holds a database user and its password.
        pub secret_arn: Option<String>,
        /// The ARN of the role with which Redshift reads the staging bucket. Leave it out for its default role.
        pub iam_role: Option<String>,
        /// The Data API's address, where it is not the region's own.
        #[schemars(regex(pattern = ADDRESS))]
        pub endpoint: Option<String>,
    }

    pub struct Databricks {
        /// The workspace's address, such as https://dbc-a1b2c3.cloud.databricks.com.
        #[schemars(regex(pattern = ADDRESS))]
        pub host: String,
        /// The id of a SQL warehouse: the last part of its HTTP path.
        pub warehouse_id: String,
        /// A catalog of Unity Catalog.
        pub catalog: String,
        /// The application id of a service principal.
        pub client_id: Option<String>,
    }

    pub struct Athena {
        /// The region, such as eu-west-1.
        #[schemars(regex(pattern = HOST_PART))]
        pub region: String,
        /// A workgroup with engine version 3. The default is primary.
        pub work_group: Option<String>,
        /// Where the tables keep their files, such as s3://lake/tables.
        #[schemars(regex(pattern = r"^s3://[^/]"))]
        pub location: String,
        /// Where Athena writes the results of queries. Leave it out if the workgroup says so.
        #[schemars(regex(pattern = r"^s3://[^/]"))]
        pub output_location: Option<String>,
        /// The API's address, where it is not the region's own.
        #[schemars(regex(pattern = ADDRESS))]
        pub endpoint: Option<String>,
    }

    pub struct SqlServer {
        /// The host name, such as shop.database.windows.net.
        #[schemars(regex(pattern = HOST_PART))]
        pub server: String,
        /// The default is 1433.
        #[schemars(with = "Option<i32>", range(min = 1, max = 65535))]
        pub port: Option<u16>,
        /// The database, or the dedicated SQL pool.
        pub database: String,
        /// A SQL login, with passwordFrom.
        pub user: Option<String>,
        /// The Microsoft Entra tenant of a service principal, with clientId and clientSecretFrom.
        pub tenant_id: Option<String>,
        /// The application id of that service principal.
        pub client_id: Option<String>,
        /// Where it logs in, if that is not https://login.microsoftonline.com.
        #[schemars(regex(pattern = ADDRESS))]
        pub authority_host: Option<String>,
    }

    pub struct TreasureData {
        /// The API's address in your region. The default is https://api.treasuredata.com.
        #[schemars(regex(pattern = ADDRESS))]
        pub endpoint: Option<String>,
    }

    pub struct Firebolt {
        /// The account.
        pub account_name: String,
        /// The engine that runs the statements.
        pub engine_name: String,
        /// The database.
        pub database: String,
        /// The id of a service account.
        pub client_id: String,
        /// The name of a LOCATION object whose URL is that of staging.
        pub location: String,
        /// The API's address, where it is not https://api.app.firebolt.io.
        #[schemars(regex(pattern = ADDRESS))]
        pub endpoint: Option<String>,
        /// Where the service account logs in, if that is not https://id.app.firebolt.io.
        #[schemars(regex(pattern = ADDRESS))]
        pub auth_endpoint: Option<String>,
    }

    pub struct ClickHouse {
        /// The address of the HTTP interface, such as https://clickhouse:8443.
        #[schemars(regex(pattern = ADDRESS))]
        pub url: String,
        /// The default is the user named default.
        pub user: Option<String>,
    }
}
