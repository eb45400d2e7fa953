//! Object stores from their URLs: a folder, S3, Azure Blob or GCS, behind one small interface.
//!
//! The File Zone rests on one guarantee: of all who `create` a key, exactly one is told that it did, and what it
//! wrote is then whole and durable.

mod bucket;
mod clouds;
mod folder;
mod parquet;
mod transfer;

use std::{fmt, io, ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use chrono::{DateTime, Utc};

pub use self::parquet::parquet_writer;
use crate::model::{Error, Location, Reason, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    pub key: String,
    pub bytes: u64,
    pub modified: DateTime<Utc>,
}

impl Object {
    pub fn age(&self) -> Duration {
        (Utc::now() - self.modified).to_std().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    pub free: u64,
    pub total: u64,
}

/// Keys are paths with `/`, relative to the store's root.
#[async_trait]
trait Backend: fmt::Display + Send + Sync {
    /// False if the key is taken, even if by an earlier try of this very call.
    async fn create(&self, key: &str, content: Bytes) -> io::Result<bool>;
    async fn put(&self, key: &str, content: Bytes) -> io::Result<()>;
    async fn get(&self, key: &str) -> io::Result<Option<Bytes>>;
    async fn get_ranges(&self, key: &str, ranges: &[Range<u64>]) -> io::Result<Option<Vec<Bytes>>>;
    async fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    async fn exists(&self, key: &str) -> io::Result<bool>;
    async fn upload(&self, key: &str, file: &std::path::Path) -> io::Result<()>;
    async fn download(&self, key: &str, file: &std::path::Path) -> io::Result<()>;
    /// In any order.
    async fn list(&self, folder: &str, after: Option<&str>) -> io::Result<Vec<Object>>;
    async fn delete(&self, keys: Vec<String>) -> io::Result<()>;
    async fn remove_all(&self) -> io::Result<()>;

    async fn sweep_temporaries(&self, _older_than: Duration) -> io::Result<()> {
        Ok(())
    }

    fn space(&self) -> Option<Space> {
        None
    }
}

/// A folder of a File Zone. Touches nothing yet.
pub fn open(location: &Location, folder: &str) -> Result<Store> {
    Ok(Store(backend(location, folder)?, Role::Zone))
}

/// The same for a lake or a warehouse's stage, whose errors are the target's.
pub fn open_target(location: &Location, folder: &str) -> Result<Store> {
    Ok(Store(backend(location, folder)?, Role::Target))
}

fn backend(location: &Location, folder: &str) -> Result<Arc<dyn Backend>> {
    Ok(match location {
        Location::Folder(path) => Arc::new(folder::Folder::new(path.join(folder))),
        Location::Bucket { url, endpoint, credentials } => {
            Arc::new(bucket::Bucket::open(url, endpoint.as_deref(), credentials, folder)?)
        }
    })
}

#[derive(Clone, Copy)]
enum Role {
    Zone,
    Target,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Zone => "File Zone",
            Self::Target => "target",
        }
    }

    fn unavailable(self) -> Reason {
        match self {
            Self::Zone => Reason::ZoneUnavailable,
            Self::Target => Reason::Unreachable,
        }
    }

    fn refused(self) -> Reason {
        match self {
            Self::Zone => Reason::ZoneRefused,
            Self::Target => Reason::PermissionDenied,
        }
    }
}

#[derive(Clone)]
pub struct Store(Arc<dyn Backend>, Role);

impl Store {
    /// Writes only if the key is free. False if other content is there; the same content counts as our own write,
    /// whose answer was lost.
    pub async fn create(&self, key: &str, content: Bytes) -> Result<bool> {
        let created = self.0.create(key, content.clone()).await.map_err(self.explain("write", key))?;
        Ok(created || self.get(key).await? == Some(content))
    }

    /// A reader sees the old content or the new, never a part.
    pub async fn put(&self, key: &str, content: Bytes) -> Result<()> {
        self.0.put(key, content).await.map_err(self.explain("write", key))
    }

    pub async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        self.0.get(key).await.map_err(self.explain("read", key))
    }

    pub async fn get_ranges(&self, key: &str, ranges: &[Range<u64>]) -> Result<Option<Vec<Bytes>>> {
        self.0.get_ranges(key, ranges).await.map_err(self.explain("read", key))
    }

    /// The file appears whole. It is no error if `from` is gone, so this can be repeated after a crash.
    pub async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.0.rename(from, to).await.map_err(self.explain("write", to))
    }

    pub async fn exists(&self, key: &str) -> Result<bool> {
        self.0.exists(key).await.map_err(self.explain("look for", key))
    }

    /// Everything below the folder `prefix` whose key sorts after `after`, in order. "" is the whole store.
    pub async fn list(&self, prefix: &str, after: Option<&str>) -> Result<Vec<Object>> {
        let listed = self.0.list(prefix.trim_end_matches('/'), after).await;
        let mut objects = listed.map_err(self.explain("list", if prefix.is_empty() { "files" } else { prefix }))?;
        // Not every store honours the offset.
        objects.retain(|object| Some(object.key.as_str()) > after);
        objects.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        Ok(objects)
    }

    /// A key that is not there is no error.
    pub async fn delete(&self, keys: Vec<String>) -> Result<()> {
        self.0.delete(keys).await.map_err(self.explain("delete", "files"))
    }

    pub async fn remove_all(&self) -> Result<()> {
        self.0.remove_all().await.map_err(self.explain("delete", "everything"))
    }

    /// Removes what a crash left half-written. No listing shows these files.
    pub async fn sweep_temporaries(&self, older_than: Duration) -> Result<()> {
        self.0.sweep_temporaries(older_than).await.map_err(self.explain("delete", "temporary files"))
    }

    /// Refuses a store that lets a second writer create the same key, for there nothing would fence a worker.
    pub async fn probe(&self) -> Result<()> {
        let key = format!("probe-{:016x}", fastrand::u64(..));
        let sound = async {
            let (first, second) = (Bytes::from_static(b"first"), Bytes::from_static(b"second"));
            Ok(self.create(&key, first.clone()).await?
                && !self.create(&key, second).await?
                && self.get(&key).await? == Some(first))
        };
        let sound: Result<bool> = sound.await;
        if sound.as_ref().is_err_and(|error| error.reason == self.1.unavailable()) {
            return sound.map(drop);
        }
        let removed = self.delete(vec![key]).await;
        if !sound? {
            return Err(Error::new(
                self.1.refused(),
                format!("The store at {self} let a create-only write replace a file"),
                "Use a store that honours conditional writes, such as S3, MinIO, Azure Blob, GCS or a volume.",
            ));
        }
        removed
    }

    /// Known only for a folder.
    pub fn space(&self) -> Option<Space> {
        self.0.space()
    }

    fn explain(&self, verb: &str, object: &str) -> impl FnOnce(io::Error) -> Error {
        use io::ErrorKind::*;
        move |error| {
            let (role, name) = (self.1, self.1.name());
            let (reason, remedy) = match (error.kind(), role) {
                (StorageFull | QuotaExceeded, Role::Zone) => {
                    (Reason::ZoneFull, "The File Zone is full: give it more room, or shorten its retention.".into())
                }
                (StorageFull | QuotaExceeded, Role::Target) => {
                    (Reason::ServerBusy, "The store is full: give it more room.".into())
                }
                (PermissionDenied | ReadOnlyFilesystem | NotADirectory | InvalidInput | Unsupported, _) => (
                    role.refused(),
                    format!(
                        "Check that the {name}'s bucket or folder exists, and that its credentials may read, write, \
                         list and delete there."
                    ),
                ),
                _ => {
                    (role.unavailable(), "Check that the store is running and reachable. Tailrace tries again.".into())
                }
            };
            Error::new(reason, format!("Could not {verb} {object} in the {name} at {self}: {error}"), remedy)
        }
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests;
