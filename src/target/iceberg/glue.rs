//! The AWS Glue Data Catalog, which holds the URL of each table's metadata. A target schema is a database.

use async_trait::async_trait;
use serde_json::{Value, json};
use url::Url;

use super::{
    catalog::{Catalog, Version, delete_dropped_metadata},
    metadata,
};
use crate::{
    model::{GluePlan, Result, TableName},
    target::{
        lake::{Site, table_folder, unsupported},
        warehouse::{
            auth::Login,
            http::{Call, Http, Verdict, address},
        },
    },
};

const LOCATION: &str = "metadata_location";

pub struct Glue {
    site: Site,
    http: Http,
    url: Url,
    catalog_id: Option<String>,
}

impl Glue {
    pub fn new(site: &Site, plan: &GluePlan) -> Result<Self> {
        let http = Http::new("Glue", Login::aws(Some(&plan.credentials), "glue", &plan.region)?, None)?;
        let http = http.judged_by(|reply| match reply {
            _ if reply.says(&["ThrottlingException"]) => Some(Verdict::Throttled),
            _ if reply.says(&["UnrecognizedClient", "InvalidSignature", "ExpiredToken"]) => Some(Verdict::Unauthorized),
            _ => None,
        });
        let domain = if plan.region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let url = address(plan.endpoint.as_ref(), &format!("https://glue.{}.{domain}", plan.region))?;
        Ok(Self { site: site.clone(), http, url, catalog_id: plan.catalog_id.clone() })
    }

    /// None if it fails with one of these exceptions. Each call is safe to repeat, since it states what it expects.
    async fn call(&self, action: &str, mut request: Value, unless: &[&str]) -> Result<Option<Value>> {
        if let Some(id) = &self.catalog_id {
            request["CatalogId"] = id.as_str().into();
        }
        let call = Call::post(&self.url, &[]).header("x-amz-target", format!("AWSGlue.{action}"));
        let reply = self.http.send(call.body("application/x-amz-json-1.1", request.to_string()).safe()).await?;
        match reply {
            _ if reply.is_success() => Ok(Some(serde_json::from_slice(&reply.body).unwrap_or_default())),
            _ if reply.says(unless) => Ok(None),
            _ => Err(self.http.refusal(&reply)),
        }
    }

    /// Null if there is none.
    async fn table(&self, name: &TableName) -> Result<Value> {
        let request = json!({"DatabaseName": name.schema, "Name": name.name});
        Ok(self.call("GetTable", request, &["EntityNotFound"]).await?.unwrap_or_default()["Table"].clone())
    }

    /// Points the table, which is null or as Glue has it, to other metadata.
    async fn point(&self, name: &TableName, table: &Value, to: &Version) -> Result<bool> {
        let columns: Vec<_> =
            metadata::list(&metadata::current_schema(&to.metadata)["fields"]).iter().map(column).collect();
        let mut input = json!({
            "Name": name.name, "TableType": "EXTERNAL_TABLE", "Parameters": table["Parameters"].as_object(),
            "StorageDescriptor": {"Location": to.metadata["location"], "Columns": columns},
        });
        (input["Parameters"]["table_type"], input["Parameters"][LOCATION]) =
            ("ICEBERG".into(), to.location.as_str().into());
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

    fn points_to(&self, table: &Value, version: Option<&Version>) -> bool {
        let key = |url: &str| self.site.key(url).ok();
        table["Parameters"][LOCATION].as_str().and_then(key) == version.and_then(|version| key(&version.location))
    }
}

/// For Glue's console and Lake Formation. Engines read the metadata.
fn column(field: &Value) -> Value {
    let hive_type = match field["type"].as_str().unwrap_or_default() {
        "long" => "bigint",
        "timestamptz" => "timestamp",
        "time" | "uuid" => "string",
        same => same,
    };
    json!({"Name": field["name"], "Type": hive_type})
}

#[async_trait]
impl Catalog for Glue {
    async fn check(&self) -> Result<String> {
        self.call("GetDatabases", json!({"MaxResults": 1}), &[]).await.map(|_| "Glue".into())
    }

    async fn load(&self, name: &TableName) -> Result<Option<Version>> {
        let table = self.table(name).await?;
        match table["Parameters"][LOCATION].as_str() {
            Some(url) => Version::read(&self.site, &self.site.key(url)?).await.map(Some),
            None if table.is_null() => Ok(None),
            None => Err(unsupported(name, "is not an Iceberg table")),
        }
    }

    async fn is_newest(&self, name: &TableName, version: Option<&Version>) -> Result<bool> {
        Ok(self.points_to(&self.table(name).await?, version))
    }

    async fn create(&self, name: &TableName, schema: Value) -> Result<Option<Version>> {
        Ok(Some(Version::unsaved(&self.site, name, schema)))
    }

    async fn commit(&self, name: &TableName, base: &Version, updates: Vec<Value>) -> Result<Option<Version>> {
        let table = self.table(name).await?;
        if !self.points_to(&table, Some(base)) {
            return Ok(None);
        }
        let earlier = base.location.rsplit('/').next().and_then(|file| file.split_once('-')?.0.parse::<u64>().ok());
        let file = format!("{:05}-{}.metadata.json", earlier.map_or(0, |number| number + 1), uuid::Uuid::new_v4());
        let (key, (metadata, dropped)) =
            (format!("{}/metadata/{file}", table_folder(name)), metadata::apply(base, updates));
        delete_dropped_metadata(&self.site, dropped).await?;
        self.site.store.put(&key, metadata.to_string().into()).await?;
        let version = Version { location: self.site.url(&key), metadata };
        // After a refusal the file stays: an earlier try of the same call may have passed.
        Ok(self.point(name, &table, &version).await?.then_some(version))
    }
}
