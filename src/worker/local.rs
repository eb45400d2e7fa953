//! Rivers that come from files and keep their state in a folder.
//!
//! ```text
//! <state>/zone/<id>/         the managed File Zone
//! <state>/<id>/status.json   what `tailrace status` prints
//! <state>/<id>/zone.json     the zone that the River began with
//! <state>/<id>/control.sock  where commands reach a running worker
//! ```

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use kube::ResourceExt;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Secrets,
    manifests::{File, Files, Invalid, Manifests},
    resolve::Resolver,
};
use crate::{
    api::{Binding, River, RiverStatus, TargetSpec, Zone},
    model::Plan,
};

/// What `-f` and `--state-dir` say.
pub struct Workspace {
    pub files: Files,
    pub state_dir: PathBuf,
    /// The name of the one River to act on.
    pub only: Option<String>,
}

#[derive(Clone)]
pub struct LocalRiver {
    pub river: River,
    target: Option<TargetSpec>,
    secrets: Secrets,
    state_dir: PathBuf,
}

impl Workspace {
    /// Never empty.
    pub fn rivers(&self) -> Result<Vec<LocalRiver>, Invalid> {
        self.rivers_in(&self.files.read()?)
    }

    pub(super) fn rivers_in(&self, files: &[File]) -> Result<Vec<LocalRiver>, Invalid> {
        let manifests = Manifests::parse(files)?;
        let mut claims = BTreeMap::new();
        let mut rivers = Vec::new();
        for ((namespace, name), river) in manifests.rivers {
            if let Some(other) = claims.insert(river.claim(), name.clone()) {
                return Err(Invalid(format!("Rivers {other} and {name} have the same id. Give each its own spec.id.")));
            }
            if self.only.as_ref().is_none_or(|only| *only == name) {
                let target = manifests.targets.get(&(namespace.clone(), river.spec.target.name.clone()));
                rivers.push(LocalRiver {
                    river,
                    target: target.map(|target| target.spec.clone()),
                    secrets: manifests.secrets.get(&namespace).cloned().unwrap_or_default(),
                    state_dir: self.state_dir.clone(),
                });
            }
        }
        if rivers.is_empty() {
            let named = self.only.as_ref().map(|name| format!(" named {name}")).unwrap_or_default();
            return Err(Invalid(format!("The files hold no River{named}. Give its manifest with -f.")));
        }
        Ok(rivers)
    }
}

impl LocalRiver {
    pub fn name(&self) -> String {
        self.river.name_any()
    }

    pub fn plan(&self) -> Result<Plan, Invalid> {
        let zone = self.state_dir.join("zone");
        let local_zone = &std::path::absolute(&zone).unwrap_or(zone);
        let resolver = Resolver { secrets: &self.secrets, local_zone, in_pod: false };
        resolver.plan(&self.river, &self.binding()?).map_err(|problem| self.invalid(&problem.message))
    }

    fn binding(&self) -> Result<Binding, Invalid> {
        let name = &self.river.spec.target.name;
        let missing = || self.invalid(&format!("Target {name} is not in the files, in the River's namespace. Add it."));
        Ok(Binding::new(name, self.target.as_ref().ok_or_else(missing)?, Zone::Local, read(&self.file("zone.json"))))
    }

    fn invalid(&self, message: &str) -> Invalid {
        Invalid(format!("River {}: {message}", self.name()))
    }

    pub fn control_socket(&self) -> PathBuf {
        self.file("control.sock")
    }

    pub fn status(&self) -> Option<RiverStatus> {
        read(&self.file("status.json"))
    }

    pub(super) fn write_status(&self, status: &RiverStatus) -> io::Result<()> {
        self.write("status.json", status)
    }

    pub(super) fn remember_zone(&self) -> io::Result<()> {
        self.binding().map_or(Ok(()), |binding| self.write("zone.json", &binding.zone))
    }

    /// After a teardown. Removes only files of its own, since `--state-dir` may be any folder.
    pub fn forget(&self) {
        for name in ["status.json", "zone.json", "control.sock"] {
            let _ = fs::remove_file(self.file(name));
        }
        let _ = fs::remove_dir(self.folder());
    }

    pub(super) fn folder(&self) -> PathBuf {
        self.state_dir.join(self.river.id())
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    /// A reader never sees half a file.
    fn write(&self, name: &str, value: &impl Serialize) -> io::Result<()> {
        let draft = self.file(&format!(".{name}.{}", std::process::id()));
        fs::create_dir_all(self.folder())?;
        fs::write(&draft, serde_json::to_vec(value)?)?;
        fs::rename(draft, self.file(name))
    }
}

fn read<T: DeserializeOwned>(file: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(file).ok()?).ok()
}
