//! The Secrets of one namespace, from manifests or from a pod's mounts.

use std::{collections::BTreeMap, fmt, fs, path::Path};

use crate::{
    api::{Problem, SecretKey},
    model::Secret,
};

type Data = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secrets(BTreeMap<String, Data>);

impl Secrets {
    /// Reads a folder for each Secret, with a file for each key. A Secret that does not exist is an empty folder.
    pub fn mounted(folder: &Path) -> Self {
        let entries = |folder: &Path| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
        };
        let data = |folder: &Path| {
            // The kubelet swaps this link atomically, so resolving it once reads all keys from the same version.
            let version = fs::canonicalize(folder.join("..data")).unwrap_or_else(|_| folder.to_owned());
            entries(&version).filter_map(|(key, file)| Some((key, fs::read(file).ok()?))).collect()
        };
        Self(entries(folder).map(|(name, folder)| (name, data(&folder))).collect())
    }

    pub fn insert(&mut self, name: String, data: Data) {
        self.0.insert(name, data);
    }

    pub fn key(&self, SecretKey { name, key }: &SecretKey) -> Result<Secret, Problem> {
        let data = self.data(name)?;
        let bytes = data.get(key).ok_or_else(|| {
            let keys = data.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            Problem::stalled(
                "SecretKeyNotFound",
                format!("Secret {name} has no key {key}. Add it, or use one of: {keys}."),
            )
        })?;
        text(name, key, bytes)
    }

    pub fn all_keys(&self, name: &str) -> Result<BTreeMap<String, Secret>, Problem> {
        self.data(name)?.iter().map(|(key, bytes)| Ok((key.clone(), text(name, key, bytes)?))).collect()
    }

    fn data(&self, name: &str) -> Result<&Data, Problem> {
        self.0.get(name).filter(|data| !data.is_empty()).ok_or_else(|| {
            Problem::transient("SecretNotFound", format!("Secret {name} does not exist, or is empty. Create it."))
        })
    }
}

/// Decodes a value and trims the trailing newline that `echo` and YAML's `|` add.
fn text(name: &str, key: &str, bytes: &[u8]) -> Result<Secret, Problem> {
    let text = str::from_utf8(bytes).map_err(|_| {
        Problem::stalled("InvalidSpec", format!("Key {key} of Secret {name} is not text. Store it as UTF-8 or PEM."))
    })?;
    Ok(Secret::new(text.trim_end_matches(['\r', '\n'])))
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
