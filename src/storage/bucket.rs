//! A store in a cloud's bucket.

use std::{error::Error as _, fmt, io, ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::{ObjectStore, ObjectStoreExt, PutMode, path::Path, prefix::PrefixStore};
use url::Url;

use super::{Backend, Object, clouds};
use crate::model::{Credentials, Error, Reason, Result, Secret};

pub struct Bucket {
    pub(super) objects: Arc<dyn ObjectStore>,
    name: String,
    /// A store's answer may quote the request, so these are taken out of every error.
    secrets: Vec<Secret>,
}

impl Bucket {
    pub fn open(url: &str, endpoint: Option<&str>, credentials: &Credentials, folder: &str) -> Result<Self> {
        let invalid = || {
            let remedy =
                "Write it as s3://bucket/path, gs://bucket/path or az://container/path, with keys in a Secret.";
            Error::new(Reason::InvalidSpec, "A store's URL is not a bucket and a path", remedy)
        };
        let url = Url::parse(url).ok().filter(|url| url.password().is_none() && url.query().is_none());
        let url = url.filter(Url::has_host).ok_or_else(invalid)?;
        let root = Path::from_url_path(url.path()).map_err(|_| invalid())?;
        let root = Path::parse(format!("{root}/{folder}")).map_err(|_| invalid())?;
        let client = clouds::client(&url, endpoint, credentials)?;
        Ok(Self {
            name: format!("{}://{}/{root}", url.scheme(), url.authority()),
            objects: Arc::new(PrefixStore::new(client, root)),
            secrets: clouds::secrets(credentials),
        })
    }

    pub(super) fn failure(&self, error: object_store::Error) -> io::Error {
        use object_store::Error::*;
        let mut text = error.to_string();
        if let Some(root) = std::iter::successors(error.source(), |&cause| cause.source()).last()
            && !text.contains(&root.to_string())
        {
            text = format!("{text}: {root}");
        }
        let says = |words: &[&str]| words.iter().any(|word| text.contains(word));
        let kind = match error {
            _ if says(&["507 Insufficient Storage", "QuotaExceeded"]) => io::ErrorKind::StorageFull,
            PermissionDenied { .. } | Unauthenticated { .. } | NotFound { .. } => io::ErrorKind::PermissionDenied,
            NotSupported { .. } | NotImplemented { .. } | InvalidPath { .. } => io::ErrorKind::Unsupported,
            // Listings and bulk deletes report every status as a generic error.
            _ if says(&["401 Unauthorized", "403 Forbidden", "404 Not Found", "501 Not Implemented"]) => {
                io::ErrorKind::PermissionDenied
            }
            _ => io::ErrorKind::Other,
        };
        io::Error::new(kind, redact(&text, &self.secrets))
    }

    fn if_there<T>(&self, outcome: object_store::Result<T>) -> io::Result<Option<T>> {
        match outcome {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            outcome => outcome.map(Some).map_err(|error| self.failure(error)),
        }
    }
}

/// One short line, without the secrets and without query strings, which can hold a signature.
pub fn redact(text: &str, secrets: &[Secret]) -> String {
    let text = secrets.iter().fold(text.to_owned(), |text, secret| text.replace(secret.expose(), "<secret>"));
    let words = text.split_whitespace().map(|word| match word.split_once('?') {
        Some((address, _query)) if address.contains("://") => address,
        _ => word,
    });
    words.collect::<Vec<_>>().join(" ").chars().take(600).collect()
}

pub(super) fn path(key: &str) -> io::Result<Path> {
    Path::parse(key).map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))
}

#[async_trait]
impl Backend for Bucket {
    async fn create(&self, key: &str, content: Bytes) -> io::Result<bool> {
        match self.objects.put_opts(&path(key)?, content.into(), PutMode::Create.into()).await {
            Ok(_) => Ok(true),
            Err(object_store::Error::AlreadyExists { .. } | object_store::Error::Precondition { .. }) => Ok(false),
            Err(error) => Err(self.failure(error)),
        }
    }

    async fn put(&self, key: &str, content: Bytes) -> io::Result<()> {
        self.objects.put(&path(key)?, content.into()).await.map(drop).map_err(|error| self.failure(error))
    }

    async fn get(&self, key: &str) -> io::Result<Option<Bytes>> {
        let path = path(key)?;
        self.if_there(async { self.objects.get(&path).await?.bytes().await }.await)
    }

    async fn upload(&self, key: &str, file: &std::path::Path) -> io::Result<()> {
        self.send(key, file).await
    }

    async fn download(&self, key: &str, file: &std::path::Path) -> io::Result<()> {
        self.fetch(key, file).await
    }

    async fn get_ranges(&self, key: &str, ranges: &[Range<u64>]) -> io::Result<Option<Vec<Bytes>>> {
        self.if_there(self.objects.get_ranges(&path(key)?, ranges).await)
    }

    async fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.if_there(self.objects.rename(&path(from)?, &path(to)?).await).map(drop)
    }

    async fn exists(&self, key: &str) -> io::Result<bool> {
        Ok(self.if_there(self.objects.head(&path(key)?).await)?.is_some())
    }

    async fn list(&self, folder: &str, after: Option<&str>) -> io::Result<Vec<Object>> {
        let folder = path(folder)?;
        let listing = match after {
            Some(after) => self.objects.list_with_offset(Some(&folder), &path(after)?),
            None => self.objects.list(Some(&folder)),
        };
        let objects =
            listing.map_ok(|meta| Object { key: meta.location.into(), bytes: meta.size, modified: meta.last_modified });
        objects.try_collect().await.map_err(|error| self.failure(error))
    }

    async fn delete(&self, keys: Vec<String>) -> io::Result<()> {
        let paths = keys.iter().map(|key| path(key)).collect::<io::Result<Vec<_>>>()?;
        let mut outcomes = self.objects.delete_stream(stream::iter(paths).map(Ok).boxed());
        while let Some(outcome) = outcomes.next().await {
            self.if_there(outcome)?;
        }
        Ok(())
    }

    async fn remove_all(&self) -> io::Result<()> {
        self.delete(self.list("", None).await?.into_iter().map(|object| object.key).collect()).await
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
