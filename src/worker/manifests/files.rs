//! Reads what `-f` names: files, folders and standard input.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use super::InvalidManifest;

#[derive(Clone, PartialEq, Eq)]
pub struct File {
    pub name: String,
    pub bytes: Vec<u8>,
}

/// The paths given with `-f`. They can be read repeatedly to pick up edits.
pub struct Files(Vec<PathBuf>);

/// A pipe can be read only once, so its bytes are cached.
static PIPED: Mutex<BTreeMap<PathBuf, File>> = Mutex::new(BTreeMap::new());

impl Files {
    pub fn new(paths: &[PathBuf]) -> Self {
        Self(paths.to_vec())
    }

    pub fn read(&self) -> Result<Vec<File>, InvalidManifest> {
        let mut files = Vec::new();
        let mut piped = PIPED.lock().unwrap_or_else(PoisonError::into_inner);
        for path in &self.0 {
            if let Some(file) = piped.get(path) {
                files.push(file.clone());
            } else if path.is_dir() {
                for path in manifests_in(path).map_err(|error| unreadable(path, &error))? {
                    files.push(read(&path)?);
                }
            } else {
                let file = read(path)?;
                let once_only = path == Path::new("-") || !path.is_file();
                files.push(if once_only { piped.entry(path.clone()).or_insert(file).clone() } else { file });
            }
        }
        Ok(files)
    }
}

fn read(path: &Path) -> Result<File, InvalidManifest> {
    let file = if path == Path::new("-") {
        let mut bytes = Vec::new();
        io::stdin().read_to_end(&mut bytes).map(|_| File { name: "standard input".to_owned(), bytes })
    } else {
        fs::read(path).map(|bytes| File { name: path.display().to_string(), bytes })
    };
    file.map_err(|error| unreadable(path, &error))
}

/// Lists the manifests in a folder as kubectl does, but skips hidden files, which editors leave behind.
fn manifests_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        if !name.starts_with('.') && [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending)) {
            paths.push(entry.path());
        }
    }
    paths.retain(|path| path.is_file());
    paths.sort();
    Ok(paths)
}

fn unreadable(path: &Path, error: &io::Error) -> InvalidManifest {
    InvalidManifest(format!(
        "cannot read {}: {error}. Pass -f a file, a folder, or - for standard input.",
        path.display()
    ))
}
