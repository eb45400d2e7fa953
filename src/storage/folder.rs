//! The backend for a local folder.
//!
//! A file must appear complete or not at all, and must survive a crash once a write has returned. So each write goes
//! to a temporary file, which is synced and then linked or renamed to its final name, and then the folder is synced.
//! A crash leaves at most a temporary file, which listings hide and `sweep_temporaries` removes.

use std::{
    fmt,
    fs::{self, DirEntry, File},
    io::{self, ErrorKind, Read},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Component, Path, PathBuf},
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;

use super::{Backend, DiskSpace, Object};

const TEMPORARY_PREFIX: &str = ".partial-";

pub struct Folder {
    root: PathBuf,
}

impl Folder {
    pub fn new(root: PathBuf) -> Self {
        Self { root: std::path::absolute(&root).unwrap_or(root) }
    }

    /// Rejects a key that leads out of the root. Keys come from manifests, which may be corrupt.
    fn path(&self, key: &str) -> io::Result<PathBuf> {
        if Path::new(key).components().all(|part| matches!(part, Component::Normal(_))) {
            Ok(self.root.join(key))
        } else {
            Err(io::Error::new(ErrorKind::InvalidInput, "the path leads outside the store's folder"))
        }
    }
}

#[async_trait]
impl Backend for Folder {
    async fn create(&self, key: &str, content: Bytes) -> io::Result<bool> {
        let path = self.path(key)?;
        blocking(move || {
            write(&path, &content[..], |temporary| match fs::hard_link(temporary, &path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
                linked => linked.map(|()| true),
            })
        })
        .await
    }

    async fn put(&self, key: &str, content: Bytes) -> io::Result<()> {
        let path = self.path(key)?;
        blocking(move || write(&path, &content[..], |temporary| fs::rename(temporary, &path))).await
    }

    async fn get(&self, key: &str) -> io::Result<Option<Bytes>> {
        let path = self.path(key)?;
        blocking(move || none_if_missing(fs::read(path).map(Bytes::from))).await
    }

    async fn upload(&self, key: &str, file: &Path) -> io::Result<()> {
        let path = self.path(key)?;
        let file = File::open(file)?;
        blocking(move || write(&path, file, |temporary| fs::rename(temporary, &path))).await
    }

    async fn download(&self, key: &str, file: &Path) -> io::Result<()> {
        tokio::fs::copy(self.path(key)?, file).await.map(drop)
    }

    async fn get_ranges(&self, key: &str, ranges: &[Range<u64>]) -> io::Result<Option<Vec<Bytes>>> {
        let path = self.path(key)?;
        let ranges = ranges.to_vec();
        blocking(move || {
            let Some(file) = none_if_missing(File::open(path))? else { return Ok(None) };
            let length = file.metadata()?.len();
            let read = |range: &Range<u64>| {
                let mut bytes = vec![0; range.end.min(length).saturating_sub(range.start) as usize];
                file.read_exact_at(&mut bytes, range.start).map(|()| bytes.into())
            };
            ranges.iter().map(read).collect::<io::Result<_>>().map(Some)
        })
        .await
    }

    async fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let (from, to) = (self.path(from)?, self.path(to)?);
        blocking(move || {
            let Some(folder) = to.parent().filter(|_| from.exists()) else { return Ok(()) };
            create_folder(folder)?;
            none_if_missing(fs::rename(from, &to))?;
            File::open(folder)?.sync_all()
        })
        .await
    }

    async fn exists(&self, key: &str) -> io::Result<bool> {
        tokio::fs::try_exists(self.path(key)?).await
    }

    async fn list(&self, folder: &str, after: Option<&str>) -> io::Result<Vec<Object>> {
        let start = self.path(folder)?;
        let folder = folder.to_owned();
        let after = after.map(String::from);
        blocking(move || {
            let mut objects = Vec::new();
            walk(&start, &folder, &mut |key, file| {
                if !is_temporary(file)
                    && Some(&key) > after.as_ref()
                    && let Some(metadata) = none_if_missing(file.metadata())?
                {
                    objects.push(Object { key, bytes: metadata.len(), modified: metadata.modified()?.into() });
                }
                Ok(())
            })?;
            Ok(objects)
        })
        .await
    }

    async fn delete(&self, keys: Vec<String>) -> io::Result<()> {
        let paths = keys.iter().map(|key| self.path(key)).collect::<io::Result<Vec<_>>>()?;
        blocking(move || paths.iter().try_for_each(|path| none_if_missing(fs::remove_file(path)).map(drop))).await
    }

    async fn remove_all(&self) -> io::Result<()> {
        none_if_missing(tokio::fs::remove_dir_all(&self.root).await).map(drop)
    }

    async fn sweep_temporaries(&self, older_than: Duration) -> io::Result<()> {
        let root = self.root.clone();
        blocking(move || {
            walk(&root, "", &mut |_, file| {
                if is_temporary(file)
                    && let Some(metadata) = none_if_missing(file.metadata())?
                    && metadata.modified()?.elapsed().unwrap_or_default() >= older_than
                {
                    none_if_missing(fs::remove_file(file.path()))?;
                }
                Ok(())
            })
        })
        .await
    }

    fn disk_space(&self) -> Option<DiskSpace> {
        let volume = self.root.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok())?;
        Some(DiskSpace { free: volume.f_bavail * volume.f_frsize, total: volume.f_blocks * volume.f_frsize })
    }
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.root.display().fmt(f)
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

fn none_if_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Writes and syncs a temporary file, then calls `publish` to give it its final name.
fn write<T>(path: &Path, mut content: impl Read, publish: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let folder = path.parent().ok_or(ErrorKind::InvalidInput)?;
    create_folder(folder)?;
    let temporary = folder.join(format!("{TEMPORARY_PREFIX}{:016x}", fastrand::u64(..)));
    let mut file = File::create_new(&temporary)?;
    let published = io::copy(&mut content, &mut file).and_then(|_| file.sync_all()).and_then(|()| publish(&temporary));
    // If this fails, `sweep_temporaries` removes the file later.
    let _ = fs::remove_file(&temporary);
    let published = published?;
    File::open(folder)?.sync_all()?;
    Ok(published)
}

/// A new folder is durable only once its parent is synced.
fn create_folder(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.exists()) else { return Ok(()) };
    create_folder(parent)?;
    match fs::create_dir(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => File::open(parent)?.sync_all(),
    }
}

fn is_temporary(file: &DirEntry) -> bool {
    file.file_name().as_encoded_bytes().starts_with(TEMPORARY_PREFIX.as_bytes())
}

/// Calls `visit` with the key of each file below `folder`, whose own key is `prefix`.
fn walk(folder: &Path, prefix: &str, visit: &mut impl FnMut(String, &DirEntry) -> io::Result<()>) -> io::Result<()> {
    for entry in none_if_missing(fs::read_dir(folder))?.into_iter().flatten() {
        let entry = entry?;
        let Ok(name) = entry.file_name().into_string() else { continue };
        let key = if prefix.is_empty() { name } else { format!("{prefix}/{name}") };
        match none_if_missing(entry.file_type())? {
            Some(kind) if kind.is_dir() => walk(&entry.path(), &key, visit)?,
            Some(kind) if kind.is_file() => visit(key, &entry)?,
            _ => {}
        }
    }
    Ok(())
}
