//! One small interface to a local folder, S3, Azure Blob Storage and GCS.
//!
//! The File Zone depends on one guarantee: when several writers `create` the same key, exactly one succeeds, and its
//! content is then complete and durable. Some S3-compatible stores ignore the condition, so [`Store::check_conditional_writes`] tests it.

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskSpace {
    pub free: u64,
    pub total: u64,
}

/// Keys are paths separated by `/`, relative to the store's root. See [`Store`] for the contract of each method.
#[async_trait]
trait Backend: fmt::Display + Send + Sync {
    /// Returns false if the key exists, even if an earlier attempt of this same call created it.
    async fn create(&self, key: &str, content: Bytes) -> io::Result<bool>;
    async fn put(&self, key: &str, content: Bytes) -> io::Result<()>;
    async fn get(&self, key: &str) -> io::Result<Option<Bytes>>;
    async fn get_ranges(&self, key: &str, ranges: &[Range<u64>]) -> io::Result<Option<Vec<Bytes>>>;
    async fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    async fn exists(&self, key: &str) -> io::Result<bool>;
    async fn upload(&self, key: &str, file: &std::path::Path) -> io::Result<()>;
    async fn download(&self, key: &str, file: &std::path::Path) -> io::Result<()>;
    /// Returns the objects in any order.
    async fn list(&self, folder: &str, after: Option<&str>) -> io::Result<Vec<Object>>;
    async fn delete(&self, keys: Vec<String>) -> io::Result<()>;
    async fn remove_all(&self) -> io::Result<()>;

    async fn sweep_temporaries(&self, _older_than: Duration) -> io::Result<()> {
        Ok(())
    }

    fn disk_space(&self) -> Option<DiskSpace> {
        None
    }
}

/// Opens a folder of a File Zone. This does no I/O.
pub fn open(location: &Location, folder: &str) -> Result<Store> {
    Ok(Store { backend: backend(location, folder)?, purpose: Purpose::Zone })
}

/// Opens a folder of a lake or of a warehouse's stage. Its errors are reported as the target's.
pub fn open_target(location: &Location, folder: &str) -> Result<Store> {
    Ok(Store { backend: backend(location, folder)?, purpose: Purpose::Target })
}

fn backend(location: &Location, folder: &str) -> Result<Arc<dyn Backend>> {
    Ok(match location {
        Location::Folder(path) => Arc::new(folder::Folder::new(path.join(folder))),
        Location::Bucket { url, endpoint, credentials } => {
            Arc::new(bucket::Bucket::open(url, endpoint.as_deref(), credentials, folder)?)
        }
    })
}

/// What a store is used for, which decides the reasons and the wording of its errors.
#[derive(Clone, Copy)]
enum Purpose {
    Zone,
    Target,
}

impl Purpose {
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
pub struct Store {
    backend: Arc<dyn Backend>,
    purpose: Purpose,
}

impl Store {
    /// Writes only if the key does not exist. Returns false if it exists with different content. Identical content
    /// counts as success, because it is an earlier attempt whose response was lost.
    pub async fn create(&self, key: &str, content: Bytes) -> Result<bool> {
        let created = self.backend.create(key, content.clone()).await.map_err(self.to_error("write", key))?;
        Ok(created || self.get(key).await? == Some(content))
    }

    /// Writes atomically: a reader sees either the old content or the new.
    pub async fn put(&self, key: &str, content: Bytes) -> Result<()> {
        self.backend.put(key, content).await.map_err(self.to_error("write", key))
    }

    pub async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        self.backend.get(key).await.map_err(self.to_error("read", key))
    }

    pub async fn get_ranges(&self, key: &str, ranges: &[Range<u64>]) -> Result<Option<Vec<Bytes>>> {
        self.backend.get_ranges(key, ranges).await.map_err(self.to_error("read", key))
    }

    /// The file appears atomically at `to`. A missing `from` is not an error, so this can be repeated after a crash.
    pub async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.backend.rename(from, to).await.map_err(self.to_error("write", to))
    }

    pub async fn exists(&self, key: &str) -> Result<bool> {
        self.backend.exists(key).await.map_err(self.to_error("look for", key))
    }

    /// Lists the objects below the folder `prefix` whose keys sort after `after`, in order. An empty prefix lists all.
    pub async fn list(&self, prefix: &str, after: Option<&str>) -> Result<Vec<Object>> {
        let listed = self.backend.list(prefix.trim_end_matches('/'), after).await;
        let mut objects = listed.map_err(self.to_error("list", if prefix.is_empty() { "files" } else { prefix }))?;
        // Some stores ignore the offset.
        objects.retain(|object| Some(object.key.as_str()) > after);
        objects.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        Ok(objects)
    }

    /// A key that does not exist is not an error.
    pub async fn delete(&self, keys: Vec<String>) -> Result<()> {
        self.backend.delete(keys).await.map_err(self.to_error("delete", "files"))
    }

    pub async fn remove_all(&self) -> Result<()> {
        self.backend.remove_all().await.map_err(self.to_error("delete", "everything"))
    }

    /// Removes the partial files that a crash left behind. Listings do not show these files.
    pub async fn sweep_temporaries(&self, older_than: Duration) -> Result<()> {
        self.backend.sweep_temporaries(older_than).await.map_err(self.to_error("delete", "temporary files"))
    }

    /// Fails if the store lets a second writer create the same key, because such a store cannot fence a worker.
    pub async fn check_conditional_writes(&self) -> Result<()> {
        let key = format!("probe-{:016x}", fastrand::u64(..));
        let is_exclusive = async {
            let (first, second) = (Bytes::from_static(b"first"), Bytes::from_static(b"second"));
            Ok(self.create(&key, first.clone()).await?
                && !self.create(&key, second).await?
                && self.get(&key).await? == Some(first))
        };
        let is_exclusive: Result<bool> = is_exclusive.await;
        if is_exclusive.as_ref().is_err_and(|error| error.reason == self.purpose.unavailable()) {
            return is_exclusive.map(drop);
        }
        let removed = self.delete(vec![key]).await;
        if !is_exclusive? {
            return Err(Error::new(
                self.purpose.refused(),
                format!("The object store at {self} let a create-only write replace an existing file"),
                "Use a store that supports conditional writes, such as S3, MinIO, Azure Blob, GCS or a volume.",
            ));
        }
        removed
    }

    /// Returns the size and free space of the volume. A bucket has none.
    pub fn disk_space(&self) -> Option<DiskSpace> {
        self.backend.disk_space()
    }

    fn to_error(&self, verb: &str, object: &str) -> impl FnOnce(io::Error) -> Error {
        use io::ErrorKind::*;
        move |error| {
            let purpose = self.purpose;
            let name = purpose.name();
            let (reason, remedy) = match (error.kind(), purpose) {
                (StorageFull | QuotaExceeded, Purpose::Zone) => {
                    (Reason::ZoneFull, "The File Zone is full. Give it more space, or shorten its retention.".into())
                }
                (StorageFull | QuotaExceeded, Purpose::Target) => {
                    (Reason::ServerBusy, "The store is full. Give it more space.".into())
                }
                (bucket::WRONG_REGION, _) => (
                    purpose.refused(),
                    "The bucket is in another region. Set region beside its url, such as eu-west-1.".into(),
                ),
                (PermissionDenied | ReadOnlyFilesystem | NotADirectory | InvalidInput | Unsupported, _) => (
                    purpose.refused(),
                    format!(
                        "Check that the {name}'s bucket or folder exists, and that its credentials can read, write, \
                         list and delete there."
                    ),
                ),
                _ => (
                    purpose.unavailable(),
                    "Check that the store is running and reachable. Tailrace will retry.".into(),
                ),
            };
            Error::new(reason, format!("Could not {verb} {object} in the {name} at {self}: {error}"), remedy)
        }
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.backend.fmt(f)
    }
}

#[cfg(test)]
mod tests;
