//! The AWS Glue Data Catalog, which holds the URL of each table's metadata. A target schema is a database.

use async_trait::async_trait;
use serde_json::{Value, json};
use url::Url;

use super::{
    catalog::{Catalog, MetadataVersion, delete_dropped_metadata},
    metadata,
};
use crate::{
    model::{GluePlan, Result, TableName},
    target::{
        lake::{LakeRoot, table_folder, unsupported},
        warehouse::{
            auth::Authenticator,
            http::{Call, Http, RetryClass, endpoint_url},
        },
    },
};

const LOCATION: &str = "metadata_location";

pub struct Glue {
    root: LakeRoot,
    http: Http,
    url: Url,
    catalog_id: Option<String>,
}

impl Glue {
    pub fn new(root: &LakeRoot, plan: &GluePlan) -> Result<Self> {
        let http = Http::new("Glue", Authenticator::aws(Some(&plan.credentials), "glue", &plan.region)?, None)?;
        let http = http.with_classifier(|reply| match reply {
            _ if reply.error_mentions(&["ThrottlingException"]) => Some(RetryClass::Throttled),
            _ if reply.error_mentions(&["UnrecognizedClient", "InvalidSignature", "ExpiredToken"]) => {
                Some(RetryClass::Unauthorized)
            }
            _ => None,
        });
        let domain = if plan.region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let url = endpoint_url(plan.endpoint.as_ref(), &format!("https://glue.{}.{domain}", plan.region))?;
        Ok(Self { root: root.clone(), http, url, catalog_id: plan.catalog_id.clone() })
    }

    /// Calls Glue. Returns `None` if the call fails with one of the `tolerated` exceptions. Every call is safe to
    /// retry, because it states the version that it expects.
    async fn call(&self, action: &str, mut request: Value, tolerated: &[&str]) -> Result<Option<Value>> {
        if let Some(id) = &self.catalog_id {
            request["CatalogId"] = id.as_str().into();
        }
        let call = Call::post(&self.url, &[]).header("x-amz-target", format!("AWSGlue.{action}"));
        let reply = self.http.send(call.body("application/x-amz-json-1.1", request.to_string()).safe()).await?;
        match reply {
            _ if reply.is_success() => Ok(Some(serde_json::from_slice(&reply.body).unwrap_or_default())),
            _ if reply.error_mentions(tolerated) => Ok(None),
            _ => Err(self.http.error_from(&reply)),
        }
    }

    /// Returns Glue's entry for the table, or null if there is none.
    async fn table(&self, name: &TableName) -> Result<Value> {
        let request = json!({"DatabaseName": name.schema, "Name": name.name});
        Ok(self.call("GetTable", request, &["EntityNotFound"]).await?.unwrap_or_default()["Table"].clone())
    }

    /// Points the table to new metadata, and returns false if another writer was first. `table` is Glue's current
    /// entry, or null to create one.
    async fn set_metadata_location(&self, name: &TableName, table: &Value, to: &MetadataVersion) -> Result<bool> {
        let columns: Vec<_> =
            metadata::list(&metadata::current_schema(&to.metadata)["fields"]).iter().map(column).collect();
        let mut input = json!({
            "Name": name.name, "TableType": "EXTERNAL_TABLE", "Parameters": table["Parameters"].as_object(),
            "StorageDescriptor": {"Location": to.metadata["location"], "Columns": columns},
        });
        input["Parameters"]["table_type"] = "ICEBERG".into();
        input["Parameters"][LOCATION] = to.location.as_str().into();
        for part in ["Description", "Owner"].into_iter().filter(|part| table[part].is_string()) {
            input[part] = table[part].clone();
        }
        let done = if table.is_null() {
            if self.call("GetDatabase", json!({"Name": name.schema}), &["EntityNotFound"]).await?.is_none() {
                self.call("CreateDatabase", json!({"DatabaseInput": {"Name": name.schema}}), &["AlreadyExists"])
                    .await?;
            }
            self.call("CreateTable", json!({"DatabaseName": name.schema, "TableInput": input}), &["AlreadyExists"])
                .await?
        } else {
            input["Parameters"]["previous_metadata_location"] = table["Parameters"][LOCATION].clone();
            let request = json!({"DatabaseName": name.schema, "TableInput": input, "VersionId": table["VersionId"], "SkipArchive": true});
            self.call("UpdateTable", request, &["ConcurrentModification", "EntityNotFound"]).await?
        };
        Ok(done.is_some())
    }

    fn points_to(&self, table: &Value, version: Option<&MetadataVersion>) -> bool {
        let key = |url: &str| self.root.key(url).ok();
        table["Parameters"][LOCATION].as_str().and_then(key) == version.and_then(|version| key(&version.location))
    }
}

/// Describes a column for the Glue console and Lake Formation. Query engines read the Iceberg metadata instead.
fn column(field: &Value) -> Value {
    json!({"Name": field["name"], "Type": hive_type(&field["type"])})
}

fn hive_type(iceberg_type: &Value) -> String {
    if let Some(element) = iceberg_type.get("element") {
        return format!("array<{}>", hive_type(element));
    }
    match iceberg_type.as_str().unwrap_or_default() {
        "long" => "bigint",
        "timestamptz" => "timestamp",
        "time" | "uuid" => "string",
        same => same,
    }
    .into()
}

#[async_trait]
impl Catalog for Glue {
    async fn check(&self) -> Result<String> {
        self.call("GetDatabases", json!({"MaxResults": 1}), &[]).await.map(|_| "Glue".into())
    }

    async fn load(&self, name: &TableName) -> Result<Option<MetadataVersion>> {
        let table = self.table(name).await?;
        match table["Parameters"][LOCATION].as_str() {
            Some(url) => MetadataVersion::read(&self.root, &self.root.key(url)?).await.map(Some),
            None if table.is_null() => Ok(None),
            None => Err(unsupported(name, "is not an Iceberg table")),
        }
    }

    async fn is_newest(&self, name: &TableName, version: Option<&MetadataVersion>) -> Result<bool> {
        Ok(self.points_to(&self.table(name).await?, version))
    }

    async fn create(&self, name: &TableName, definition: Value) -> Result<Option<MetadataVersion>> {
        Ok(Some(MetadataVersion::unsaved(&self.root, name, &definition)))
    }

    async fn commit(
        &self,
        name: &TableName,
        base: &MetadataVersion,
        updates: Vec<Value>,
    ) -> Result<Option<MetadataVersion>> {
        let table = self.table(name).await?;
        if !self.points_to(&table, Some(base)) {
            return Ok(None);
        }
        let earlier = base.location.rsplit('/').next().and_then(|file| file.split_once('-')?.0.parse::<u64>().ok());
        let file = format!("{:05}-{}.metadata.json", earlier.map_or(0, |number| number + 1), uuid::Uuid::new_v4());
        let key = format!("{}/metadata/{file}", table_folder(name));
        let (metadata, dropped) = metadata::apply(base, updates);
        delete_dropped_metadata(&self.root, dropped).await?;
        self.root.store.put(&key, metadata.to_string().into()).await?;
        let version = MetadataVersion { location: self.root.url(&key), metadata };
        // The metadata file is kept even if Glue refuses, because an earlier attempt of the same call may have
        // succeeded.
        Ok(self.set_metadata_location(name, &table, &version).await?.then_some(version))
    }

    async fn drop_table(&self, name: &TableName) -> Result<()> {
        if self.table(name).await?.is_null() {
            return Ok(());
        }
        let request = json!({"DatabaseName": name.schema, "Name": name.name});
        self.call("DeleteTable", request, &["EntityNotFound"]).await.map(drop)
    }

    /// Glue would drop a database together with its tables, so this looks for tables first.
    async fn drop_namespace_if_empty(&self, namespace: &str) -> Result<()> {
        let tables = self.call("GetTables", json!({"DatabaseName": namespace}), &["EntityNotFound"]).await?;
        if tables.is_some_and(|tables| tables["TableList"][0].is_null() && tables["NextToken"].is_null()) {
            self.call("DeleteDatabase", json!({"Name": namespace}), &["EntityNotFound"]).await?;
        }
        Ok(())
    }
}
