//! Rivers that come from files and keep their state in a folder.
//!
//! ```text
//! <state>/zone/<id>/         the managed File Zone
//! <state>/<id>/status.json   what `tailrace status` prints
//! <state>/<id>/zone.json     the zone that the River began with
//! <state>/<id>/amended.json  the overrides that commands have made to its spec
//! <state>/<id>/control.sock  where commands reach a running worker
//! <state>/<id>/lock          keeps commands and workers from fencing each other
//! ```

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use kube::ResourceExt;
use serde::{Serialize, de::DeserializeOwned};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    ControlClient, Engine, Request, Response, Secrets, Until, control,
    control_handler::ControlHandler,
    manifests::{File, Files, InvalidManifest, Manifests},
    overrides::Overrides,
    resolve::Resolver,
    worker_lock::{Access, LOCK_FILE},
};
use crate::{
    api::{Amendment, Binding, BoundZone, Problem, River, RiverAction, RiverSpec, RiverStatus, TargetSpec},
    model::{ActionProgress, Plan},
};

const OVERRIDES_FILE: &str = "amended.json";

/// The manifests and the state folder that a command was given with `-f` and `--state-dir`.
pub struct Workspace {
    pub files: Files,
    pub state_dir: PathBuf,
    /// The name of the one River to act on.
    pub only: Option<String>,
}

#[derive(Clone)]
pub struct LocalRiver {
    /// The River with its overrides applied.
    pub river: River,
    /// The spec as it is written in the manifests.
    pub written: RiverSpec,
    pub(super) overrides: Overrides,
    pub(super) actions: Vec<RiverAction>,
    target: Option<TargetSpec>,
    secrets: Secrets,
    state_dir: PathBuf,
}

impl Workspace {
    /// Returns at least one River, or an error.
    pub fn rivers(&self) -> Result<Vec<LocalRiver>, InvalidManifest> {
        self.rivers_in(&self.files.read()?)
    }

    pub(super) fn rivers_in(&self, files: &[File]) -> Result<Vec<LocalRiver>, InvalidManifest> {
        let manifests = Manifests::parse(files)?;
        let lacks_river = |action: &&RiverAction| {
            let key = |river: &str| (action.namespace().unwrap_or_default(), river.to_owned());
            action.river().is_some_and(|river| !manifests.rivers.contains_key(&key(river)))
        };
        if let Some(action) = manifests.actions.iter().find(lacks_river) {
            let (name, river) = (action.name_any(), action.river().unwrap_or_default());
            return Err(InvalidManifest(format!(
                "RiverAction {name}: River {river} is not in the files, or is in another namespace. Add it."
            )));
        }
        let mut claims = BTreeMap::new();
        let mut rivers = Vec::new();
        for ((namespace, name), river) in manifests.rivers {
            if let Some(other) = claims.insert(river.claim(), name.clone()) {
                return Err(InvalidManifest(format!(
                    "Rivers {other} and {name} have the same id. Give each its own spec.id."
                )));
            }
            if self.only.as_ref().is_none_or(|only| *only == name) {
                let target = manifests.targets.get(&(namespace.clone(), river.spec.target.name.clone()));
                let is_own =
                    |action: &&RiverAction| action.namespace() == river.namespace() && action.river() == Some(&name);
                let mut local = LocalRiver {
                    written: river.spec.clone(),
                    overrides: Overrides::default(),
                    actions: manifests.actions.iter().filter(is_own).cloned().collect(),
                    river,
                    target: target.map(|target| target.spec.clone()),
                    secrets: manifests.secrets.get(&namespace).cloned().unwrap_or_default(),
                    state_dir: self.state_dir.clone(),
                };
                local.overrides = local.stored_overrides()?.without_superseded(&local.written);
                local.river.spec = local.overrides.apply(&local.written).map_err(|error| {
                    local.invalid(&format!(
                        "the overrides in {} cannot be applied to its spec: {error}. Delete that file.",
                        local.file(OVERRIDES_FILE).display()
                    ))
                })?;
                rivers.push(local);
            }
        }
        if rivers.is_empty() {
            let named = self.only.as_ref().map(|name| format!(" named {name}")).unwrap_or_default();
            return Err(InvalidManifest(format!("The files hold no River{named}. Give its manifest with -f.")));
        }
        Ok(rivers)
    }
}

impl LocalRiver {
    pub fn name(&self) -> String {
        self.river.name_any()
    }

    pub fn plan(&self) -> Result<Plan, InvalidManifest> {
        let zone = self.state_dir.join("zone");
        let local_zone = &std::path::absolute(&zone).unwrap_or(zone);
        let resolver = Resolver { secrets: &self.secrets, local_zone, in_pod: false };
        let mut plan =
            resolver.plan(&self.river, &self.binding()?).map_err(|problem| self.invalid(&problem.message))?;
        self.overrides.set_authors(&mut plan.spec_revision);
        Ok(plan)
    }

    pub async fn is_running(&self) -> bool {
        ControlClient::connect(&self.control_socket()).await.is_some()
    }

    /// Sends the request to the running worker, because a second worker would fence it. If none is running, this
    /// process handles the request, and runs a temporary worker if the request needs one.
    pub async fn send(&self, request: &Request) -> Response {
        let socket = self.control_socket();
        let _lock = if request.needs_a_worker() {
            match self.access(|| self.plan().ok()).await.map_err(|error| Problem::from(&error))? {
                Access::Worker(client) => return client.send(request).await,
                Access::Exclusive(lock) => Some(lock),
            }
        } else if let Some(client) = ControlClient::connect(&socket).await {
            return client.send(request).await;
        } else {
            None
        };
        let plan = self.plan().map_err(|invalid| Problem::stalled("InvalidSpec", invalid.0))?;
        let (_plans, plans) = watch::channel(Arc::new(plan));
        let handler = ControlHandler {
            engine: Engine::new(),
            plans,
            statuses: watch::channel(self.status().unwrap_or_default()).1,
            spec_problem: None,
        };
        if !request.needs_a_worker() {
            return handler.handle(request).await;
        }
        let stop = CancellationToken::new();
        let work = async {
            let ended = handler.engine.run(handler.plans.clone(), Until::Stopped, stop.clone()).await;
            ended.map_err(|error| Problem::from(&error))
        };
        let response = async {
            let _stop_engine = stop.clone().drop_guard();
            tokio::select! {
                response = handler.handle(request) => Ok(response),
                never = control::serve(&handler, &socket) => match never {},
            }
        };
        let ((), response) = tokio::try_join!(work, response)?;
        self.save_final_status(&handler.engine.report());
        response
    }

    /// Saves the status of a temporary worker, so that `tailrace status` shows it.
    fn save_final_status(&self, report: &crate::model::Report) {
        if report.started {
            let context = super::status::StatusContext::of(&self.river, 1, None);
            let mut status = super::status::status_of(report, &context, &self.status().unwrap_or_default());
            status.touch();
            self.write_status(&status)
                .and_then(|()| self.remember_zone())
                .unwrap_or_else(|error| tracing::debug!("{error}"));
        }
    }

    /// Performs the action, and returns once it has succeeded or failed.
    pub async fn perform(&self, action: RiverAction) -> Result<ActionProgress, Problem> {
        serde_json::from_value(self.send(&Request::Act(action.into())).await?).map_err(Problem::versions_differ)
    }

    /// Stores the amendments as overrides. Returns whether they change the spec.
    pub fn amend(&self, amendments: &[Amendment], author: &str) -> io::Result<bool> {
        let mut overrides = self.overrides.clone();
        for amendment in amendments {
            overrides.add(amendment.clone(), author, &self.written);
        }
        if overrides.apply(&self.written)? == self.river.spec {
            return Ok(false);
        }
        self.write(OVERRIDES_FILE, &overrides).map(|()| true)
    }

    pub(super) fn stored_overrides(&self) -> Result<Overrides, InvalidManifest> {
        self.read_setting(OVERRIDES_FILE, "undo what commands have changed").map(Option::unwrap_or_default)
    }

    /// Returns `None` if the file does not exist. A damaged file is an error, since ignoring it would change the River.
    fn read_setting<T: DeserializeOwned>(&self, name: &str, deleting_will: &str) -> Result<Option<T>, InvalidManifest> {
        let file = self.file(name);
        match fs::read(&file).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(None),
            setting => setting.map(Some).map_err(|error| {
                self.invalid(&format!(
                    "{} cannot be read: {error}. Restore it, or delete it to {deleting_will}.",
                    file.display()
                ))
            }),
        }
    }

    /// Deletes the overrides of fields that were edited since. Otherwise reverting the edit would bring them back.
    pub(super) fn prune_overrides(&self) -> io::Result<()> {
        let Ok(stored) = self.stored_overrides() else { return Ok(()) };
        let kept = stored.clone().without_superseded(&self.written);
        if kept == stored { Ok(()) } else { self.write(OVERRIDES_FILE, &kept) }
    }

    fn binding(&self) -> Result<Binding, InvalidManifest> {
        let name = &self.river.spec.target.name;
        let missing =
            || self.invalid(&format!("Target {name} is not in the files, or is in another namespace. Add it."));
        let began_with = self.read_setting("zone.json", "use the File Zone that the Target names now")?;
        Ok(Binding::new(name, self.target.as_ref().ok_or_else(missing)?, BoundZone::Local, began_with))
    }

    fn invalid(&self, message: &str) -> InvalidManifest {
        InvalidManifest(format!("River {}: {message}", self.name()))
    }

    pub(super) fn control_socket(&self) -> PathBuf {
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

    /// Removes the River's state after a teardown. Only known files are deleted, since `--state-dir` may be any folder.
    pub fn forget(&self) {
        for name in ["status.json", "zone.json", "control.sock", OVERRIDES_FILE, LOCK_FILE] {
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

    fn write(&self, name: &str, value: &impl Serialize) -> io::Result<()> {
        write(&self.folder(), name, value)
    }
}

/// Writes a JSON file atomically, so that a reader never sees half of it.
pub(super) fn write(folder: &Path, name: &str, value: &impl Serialize) -> io::Result<()> {
    let temporary = folder.join(format!(".{name}.{}", std::process::id()));
    fs::create_dir_all(folder)?;
    fs::write(&temporary, serde_json::to_vec(value)?)?;
    // A power cut must not leave an empty file under the real name. The status is exempt, since it is rewritten often.
    if name != "status.json" {
        fs::File::open(&temporary)?.sync_data()?;
    }
    fs::rename(temporary, folder.join(name))
}

pub(super) fn read<T: DeserializeOwned>(file: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(file).ok()?).ok()
}
