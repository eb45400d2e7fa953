//! The folder or bucket that holds a lake, and the names in it.

use std::fmt::Write;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{lost_file, unreadable};
use crate::{
    model::{Credentials, Error, Location, Reason, Result, TableName},
    storage::{self, Store},
};

/// Beside the schemas, for what is only Tailrace's business.
pub const OWN_FOLDER: &str = "_tailrace";
const FORMAT: u32 = 1;
const REQUESTS_AT_ONCE: usize = 8;

#[derive(Clone)]
pub struct Site {
    pub store: Store,
    /// As other programs write it, with no `/` at its end.
    url: String,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    content: T,
}

impl Site {
    pub fn open(location: &Location) -> Result<Self> {
        let url = match location {
            Location::Folder(path) => format!("file://{}", path.components().collect::<std::path::PathBuf>().display()),
            Location::Bucket { url, credentials, .. } => {
                let url = percent_encoding::percent_decode_str(url).decode_utf8_lossy();
                with_azure_account(&url, credentials).unwrap_or(url.into_owned())
            }
        };
        Ok(Self { store: storage::open_target(location, "")?, url: url.trim_end_matches('/').into() })
    }

    pub fn url(&self, key: &str) -> String {
        format!("{}/{key}", self.url)
    }

    /// Whatever its scheme, since one store goes by several.
    pub fn key(&self, url: &str) -> Result<String> {
        let path = |url: &str| url.split_once(":/").map_or(url, |(_, path)| path).trim_start_matches('/').to_owned();
        path(url).strip_prefix(&path(&self.url(""))).map(String::from).ok_or_else(|| {
            Error::new(
                Reason::TargetConflict,
                format!("A table in the target has the file {url}, which is not under {}", self.url),
                "Give the Target a url that holds the table's files, or choose another target.schema or targetName.",
            )
        })
    }

    /// A file that must be there.
    pub async fn get(&self, key: &str) -> Result<Bytes> {
        self.store.get(key).await?.ok_or_else(|| lost_file(key))
    }

    /// One of our own documents.
    pub async fn read<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.store.get(key).await?.map(|bytes| decode(key, &bytes)).transpose()
    }

    pub async fn write(&self, key: &str, content: &impl Serialize) -> Result<()> {
        self.store.put(key, encode(content)?.into()).await
    }

    pub async fn keys(&self, folder: &str) -> Result<Vec<String>> {
        Ok(self.store.list(folder, None).await?.into_iter().map(|object| object.key).collect())
    }
}

pub fn encode(content: &impl Serialize) -> Result<String> {
    serde_json::to_string(&Versioned { format: FORMAT, content }).map_err(Error::internal)
}

pub fn decode<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T> {
    let Versioned::<serde::de::IgnoredAny> { format, .. } =
        serde_json::from_slice(bytes).map_err(|error| unreadable(what, error))?;
    if format > FORMAT {
        let cause = format!("{what} in the target has format {format}, and this Tailrace reads up to {FORMAT}");
        return Err(Error::new(Reason::NewerFormat, cause, "Run the newer version of Tailrace that wrote it."));
    }
    serde_json::from_slice::<Versioned<T>>(bytes).map(|read| read.content).map_err(|error| unreadable(what, error))
}

/// Engines on Azure want the account in the URL.
fn with_azure_account(url: &str, credentials: &Credentials) -> Option<String> {
    let account =
        ["AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"].into_iter().find_map(|name| match credentials {
            Credentials::Keys(keys) => Some(keys.get(name)?.expose().trim().to_owned()),
            Credentials::Ambient => std::env::var(name).ok(),
        })?;
    let rest = url.strip_prefix("az://")?;
    let (container, path) = rest.split_once('/').unwrap_or((rest, ""));
    Some(format!("abfss://{container}@{account}.dfs.core.windows.net/{path}"))
}

/// A name as one part of a path. Not with `%`, which some readers decode and some do not.
pub fn segment(name: &str) -> String {
    let mut segment = String::new();
    for (at, letter) in name.char_indices() {
        if (letter.is_alphanumeric() || matches!(letter, '_' | '-')) && (at > 0 || name != OWN_FOLDER) {
            segment.push(letter);
        } else {
            letter.encode_utf8(&mut [0; 4]).bytes().for_each(|byte| write!(segment, "~{byte:02X}").unwrap_or(()));
        }
    }
    segment
}

pub fn table_folder(table: &TableName) -> String {
    format!("{}/{}", segment(&table.schema), segment(&table.name))
}

/// Runs a few at a time, and keeps their order.
pub async fn together<T>(work: Vec<impl Future<Output = Result<T>>>) -> Result<Vec<T>> {
    stream::iter(work).buffered(REQUESTS_AT_ONCE).try_collect().await
}

/// A table's versions as numbered files, each of which only one writer can create.
#[derive(Clone)]
pub struct Numbered {
    pub site: Site,
    pub folder: String,
    pub prefix: &'static str,
    pub digits: usize,
    pub suffix: &'static str,
}

impl Numbered {
    pub fn key(&self, number: u64) -> String {
        format!("{}/{}{number:02$}{3}", self.folder, self.prefix, self.digits, self.suffix)
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        let name = key.strip_prefix(&self.folder)?.strip_prefix('/')?;
        name.strip_prefix(self.prefix)?.strip_suffix(self.suffix)?.parse().ok()
    }

    pub async fn newest(&self) -> Result<Option<u64>> {
        Ok(self.site.keys(&self.folder).await?.iter().filter_map(|key| self.number(key)).max())
    }

    pub async fn is_newest(&self, number: Option<u64>) -> Result<bool> {
        let (Some(number), store) = (number, &self.site.store) else { return Ok(self.newest().await?.is_none()) };
        Ok(!store.exists(&self.key(number + 1)).await? && store.exists(&self.key(number)).await?)
    }

    /// A writer that slept can create a number that was taken and has expired since. Versions are deleted oldest
    /// first, so the one before would be gone too.
    pub async fn claim(&self, number: u64, content: Bytes) -> Result<bool> {
        let store = &self.site.store;
        Ok(store.create(&self.key(number), content).await?
            && (number > 0 && store.exists(&self.key(number - 1)).await? || self.newest().await? == Some(number)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_folder_or_become_another() {
        let names = ["../x", "a b", "a~20b", "名前", OWN_FOLDER].map(segment);
        assert_eq!(names, ["~2E~2E~2Fx", "a~20b", "a~7E20b", "名前", "~5Ftailrace"]);
    }

    #[test]
    fn a_file_is_known_under_any_scheme_but_only_inside_the_lake() {
        let site = Site::open(&Location::Folder("/data/lake/".into())).unwrap();
        for url in ["file:///data/lake/t/a", "file:/data/lake/t/a", "/data/lake/t/a"] {
            assert_eq!(site.key(url).unwrap(), "t/a");
        }
        assert!(site.key("file:///data/lakes/t/a").is_err());
    }
}
