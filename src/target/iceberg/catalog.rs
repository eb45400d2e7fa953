//! Who says which metadata is a table's newest.

use async_trait::async_trait;
use serde_json::Value;

use super::metadata;
use crate::{
    model::{Result, TableName, testing::crash_point},
    target::lake::{Numbered, Site, table_folder, unreadable},
};

pub struct Version {
    /// The URL of the metadata. Empty for a table that its first commit is yet to make.
    pub location: String,
    pub metadata: Value,
}

/// `create` and `commit` give None if another writer was first.
#[async_trait]
pub trait Catalog: Send + Sync {
    /// Returns its name.
    async fn check(&self) -> Result<String>;
    async fn load(&self, name: &TableName) -> Result<Option<Version>>;
    async fn is_newest(&self, name: &TableName, version: Option<&Version>) -> Result<bool>;
    async fn create(&self, name: &TableName, schema: Value) -> Result<Option<Version>>;
    async fn commit(&self, name: &TableName, base: &Version, updates: Vec<Value>) -> Result<Option<Version>>;

    async fn recover(&self, _name: &TableName, _version: &Version) -> Result<()> {
        Ok(())
    }
}

impl Version {
    pub fn unsaved(site: &Site, name: &TableName, schema: Value) -> Self {
        Self { location: String::new(), metadata: metadata::blank(site.url(&table_folder(name)), schema) }
    }

    pub async fn read(site: &Site, key: &str) -> Result<Self> {
        let metadata = serde_json::from_slice::<serde_json::Map<_, _>>(&site.get(key).await?);
        Ok(Self { location: site.url(key), metadata: metadata.map_err(|error| unreadable(key, error))?.into() })
    }
}

/// Deletes the old metadata files that the next commit drops from the metadata log.
///
/// Call this before that commit. Once it is made, the table no longer lists these files, so if the worker stopped
/// before deleting them, no later commit would.
pub async fn delete_dropped_metadata(site: &Site, urls: Vec<String>) -> Result<()> {
    site.store.delete(urls.iter().filter_map(|url| site.key(url).ok()).collect()).await
}

/// No catalog: `metadata/vN.metadata.json` is created only once, and `version-hint.text` tells readers the last N.
pub struct Folders(pub Site);

impl Folders {
    fn versions(&self, name: &TableName) -> Numbered {
        let folder = format!("{}/metadata", table_folder(name));
        Numbered { site: self.0.clone(), folder, prefix: "v", digits: 1, suffix: ".metadata.json" }
    }

    fn number(&self, name: &TableName, version: &Version) -> Option<u64> {
        self.versions(name).number(&self.0.key(&version.location).ok()?)
    }

    fn hint(&self, name: &TableName) -> String {
        format!("{}/version-hint.text", self.versions(name).folder)
    }
}

#[async_trait]
impl Catalog for Folders {
    async fn check(&self) -> Result<String> {
        Ok("no catalog".into())
    }

    async fn load(&self, name: &TableName) -> Result<Option<Version>> {
        let versions = self.versions(name);
        let keys = self.0.keys(&versions.folder).await?;
        match keys.iter().filter_map(|key| versions.number(key)).max() {
            Some(number) => Version::read(&self.0, &versions.key(number)).await.map(Some),
            None => match keys.iter().find(|key| key.ends_with(".metadata.json")) {
                Some(key) => Err(unreadable(key, "it belongs to a catalog, and the Target names none")),
                None => Ok(None),
            },
        }
    }

    async fn is_newest(&self, name: &TableName, version: Option<&Version>) -> Result<bool> {
        self.versions(name).is_newest(version.and_then(|version| self.number(name, version))).await
    }

    async fn create(&self, name: &TableName, schema: Value) -> Result<Option<Version>> {
        Ok(Some(Version::unsaved(&self.0, name, schema)))
    }

    async fn commit(&self, name: &TableName, base: &Version, updates: Vec<Value>) -> Result<Option<Version>> {
        let (versions, number) = (self.versions(name), self.number(name, base).unwrap_or(0) + 1);
        let (metadata, dropped) = metadata::apply(base, updates);
        delete_dropped_metadata(&self.0, dropped).await?;
        if !versions.claim(number, metadata.to_string().into()).await? {
            return Ok(None);
        }
        crash_point("iceberg.committed");
        self.0.store.put(&self.hint(name), number.to_string().into()).await?;
        Ok(Some(Version { location: self.0.url(&versions.key(number)), metadata }))
    }

    async fn recover(&self, name: &TableName, version: &Version) -> Result<()> {
        let (hint, number) = (self.hint(name), self.number(name, version).unwrap_or(0));
        let hinted =
            self.0.store.get(&hint).await?.and_then(|text| str::from_utf8(&text).ok()?.trim().parse::<u64>().ok());
        if hinted >= Some(number) { Ok(()) } else { self.0.store.put(&hint, number.to_string().into()).await }
    }
}
