//! A store in a folder. A file is written aside and synced, then linked or renamed into place.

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

use super::{Backend, Object, Space};

const TEMPORARY: &str = ".partial-";

pub struct Folder {
    root: PathBuf,
}

impl Folder {
    pub fn new(root: PathBuf) -> Self {
        Self { root: std::path::absolute(&root).unwrap_or(root) }
    }

    /// Keys come from manifests, and a damaged one must not lead out of the zone.
    fn path(&self, key: &str) -> io::Result<PathBuf> {
        if Path::new(key).components().all(|part| matches!(part, Component::Normal(_))) {
            Ok(self.root.join(key))
        } else {
            Err(io::Error::new(ErrorKind::InvalidInput, "that is not a path inside the zone"))
        }
    }
}

#[async_trait]
impl Backend for Folder {
    async fn create(&self, key: &str, content: Bytes) -> io::Result<bool> {
        let path = self.path(key)?;
        blocking(move || {
            write(&path, &content[..], |aside| match fs::hard_link(aside, &path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
                linked => linked.map(|()| true),
            })
        })
        .await
    }

    async fn put(&self, key: &str, content: Bytes) -> io::Result<()> {
        let path = self.path(key)?;
        blocking(move || write(&path, &content[..], |aside| fs::rename(aside, &path))).await
    }

    async fn get(&self, key: &str) -> io::Result<Option<Bytes>> {
        let path = self.path(key)?;
        blocking(move || if_there(fs::read(path).map(Bytes::from))).await
    }

    async fn upload(&self, key: &str, file: &Path) -> io::Result<()> {
        let (path, file) = (self.path(key)?, File::open(file)?);
        blocking(move || write(&path, file, |aside| fs::rename(aside, &path))).await
    }

    async fn download(&self, key: &str, file: &Path) -> io::Result<()> {
        tokio::fs::copy(self.path(key)?, file).await.map(drop)
    }

    async fn get_ranges(&self, key: &str, ranges: &[Range<u64>]) -> io::Result<Option<Vec<Bytes>>> {
        let (path, ranges) = (self.path(key)?, ranges.to_vec());
        blocking(move || {
            let Some(file) = if_there(File::open(path))? else { return Ok(None) };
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
            make_folder(folder)?;
            if_there(fs::rename(from, &to))?;
            File::open(folder)?.sync_all()
        })
        .await
    }

    async fn exists(&self, key: &str) -> io::Result<bool> {
        tokio::fs::try_exists(self.path(key)?).await
    }

    async fn list(&self, folder: &str, after: Option<&str>) -> io::Result<Vec<Object>> {
        let (start, folder, after) = (self.path(folder)?, folder.to_owned(), after.map(String::from));
        blocking(move || {
            let mut objects = Vec::new();
            walk(&start, &folder, &mut |key, file| {
                if !is_temporary(file)
                    && Some(&key) > after.as_ref()
                    && let Some(metadata) = if_there(file.metadata())?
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
        blocking(move || paths.iter().try_for_each(|path| if_there(fs::remove_file(path)).map(drop))).await
    }

    async fn remove_all(&self) -> io::Result<()> {
        if_there(tokio::fs::remove_dir_all(&self.root).await).map(drop)
    }

    async fn sweep_temporaries(&self, older_than: Duration) -> io::Result<()> {
        let root = self.root.clone();
        blocking(move || {
            walk(&root, "", &mut |_, file| {
                if is_temporary(file)
                    && let Some(metadata) = if_there(file.metadata())?
                    && metadata.modified()?.elapsed().unwrap_or_default() >= older_than
                {
                    if_there(fs::remove_file(file.path()))?;
                }
                Ok(())
            })
        })
        .await
    }

    fn space(&self) -> Option<Space> {
        let volume = self.root.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok())?;
        Some(Space { free: volume.f_bavail * volume.f_frsize, total: volume.f_blocks * volume.f_frsize })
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

fn if_there<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn write<T>(path: &Path, mut content: impl Read, install: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let folder = path.parent().ok_or(ErrorKind::InvalidInput)?;
    make_folder(folder)?;
    let aside = folder.join(format!("{TEMPORARY}{:016x}", fastrand::u64(..)));
    let mut file = File::create_new(&aside)?;
    let installed = io::copy(&mut content, &mut file).and_then(|_| file.sync_all()).and_then(|()| install(&aside));
    // What this fails to remove, the sweep will.
    let _ = fs::remove_file(&aside);
    let installed = installed?;
    File::open(folder)?.sync_all()?;
    Ok(installed)
}

/// A new folder is durable only once its parent is synced.
fn make_folder(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.exists()) else { return Ok(()) };
    make_folder(parent)?;
    match fs::create_dir(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => File::open(parent)?.sync_all(),
    }
}

fn is_temporary(file: &DirEntry) -> bool {
    file.file_name().as_encoded_bytes().starts_with(TEMPORARY.as_bytes())
}

/// Calls `visit` with the key of each file below `folder`, whose own key is `prefix`.
fn walk(folder: &Path, prefix: &str, visit: &mut impl FnMut(String, &DirEntry) -> io::Result<()>) -> io::Result<()> {
    for entry in if_there(fs::read_dir(folder))?.into_iter().flatten() {
        let entry = entry?;
        let Ok(name) = entry.file_name().into_string() else { continue };
        let key = if prefix.is_empty() { name } else { format!("{prefix}/{name}") };
        match if_there(entry.file_type())? {
            Some(kind) if kind.is_dir() => walk(&entry.path(), &key, visit)?,
            Some(kind) if kind.is_file() => visit(key, &entry)?,
            _ => {}
        }
    }
    Ok(())
}
