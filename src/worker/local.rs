//! Rivers that come from files and keep their state in a folder.
//!
//! ```text
//! <state>/zone/<id>/         the managed File Zone
//! <state>/<id>/status.json   what `tailrace status` prints
//! <state>/<id>/zone.json     the zone that the River began with
//! <state>/<id>/amended.json  what commands have changed in its spec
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
    Answer, Engine, Line, Question, Secrets, Until,
    amended::Amended,
    control,
    desk::Desk,
    exclusion::{Access, LOCK},
    manifests::{File, Files, InvalidManifest, Manifests},
    resolve::Resolver,
};
use crate::{
    api::{Amendment, Binding, BoundZone, Problem, River, RiverAction, RiverSpec, RiverStatus, TargetSpec},
    model::{ActionProgress, Plan},
};

const AMENDED: &str = "amended.json";

/// What `-f` and `--state-dir` say.
pub struct Workspace {
    pub files: Files,
    pub state_dir: PathBuf,
    /// The name of the one River to act on.
    pub only: Option<String>,
}

#[derive(Clone)]
pub struct LocalRiver {
    /// As amended.
    pub river: River,
    /// As the files have it.
    pub written: RiverSpec,
    pub(super) amended: Amended,
    pub(super) actions: Vec<RiverAction>,
    target: Option<TargetSpec>,
    secrets: Secrets,
    state_dir: PathBuf,
}

impl Workspace {
    /// Never empty.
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
                "RiverAction {name}: River {river} is not in the files, in its namespace. Add it."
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
                    amended: Amended::default(),
                    actions: manifests.actions.iter().filter(is_own).cloned().collect(),
                    river,
                    target: target.map(|target| target.spec.clone()),
                    secrets: manifests.secrets.get(&namespace).cloned().unwrap_or_default(),
                    state_dir: self.state_dir.clone(),
                };
                local.amended = local.stored_amendments()?.still_over(&local.written);
                local.river.spec = local.amended.apply(&local.written).map_err(|error| {
                    local.invalid(&format!(
                        "{} does not fit it: {error}. Delete that file.",
                        local.file(AMENDED).display()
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
        self.amended.sign(&mut plan.spec_revision);
        Ok(plan)
    }

    pub async fn is_running(&self) -> bool {
        Line::open(&self.control_socket()).await.is_some()
    }

    /// Asks the running worker, since a second one would fence it. If none runs and one is needed, one does meanwhile.
    pub async fn ask(&self, question: &Question) -> Answer {
        let socket = self.control_socket();
        let _alone = if question.needs_a_worker() {
            match self.access(|| self.plan().ok()).await.map_err(|error| Problem::from(&error))? {
                Access::Worker(line) => return line.ask(question).await,
                Access::Alone(exclusion) => Some(exclusion),
            }
        } else if let Some(line) = Line::open(&socket).await {
            return line.ask(question).await;
        } else {
            None
        };
        let plan = self.plan().map_err(|invalid| Problem::stalled("InvalidSpec", invalid.0))?;
        let (_plans, plans) = watch::channel(Arc::new(plan));
        let desk = Desk {
            engine: Engine::new(),
            plans,
            statuses: watch::channel(self.status().unwrap_or_default()).1,
            outdated: None,
        };
        if !question.needs_a_worker() {
            return desk.answer(question).await;
        }
        let answered = CancellationToken::new();
        let work = async {
            let ended = desk.engine.run(desk.plans.clone(), Until::Stopped, answered.clone()).await;
            ended.map_err(|error| Problem::from(&error))
        };
        let answer = async {
            let _ends_the_work = answered.clone().drop_guard();
            tokio::select! {
                answer = desk.answer(question) => Ok(answer),
                never = control::serve(&desk, &socket) => match never {},
            }
        };
        let ((), answer) = tokio::try_join!(work, answer)?;
        self.leave_status(&desk.engine.report());
        answer
    }

    /// What a worker that ran for one question found.
    fn leave_status(&self, report: &crate::model::Report) {
        if report.started {
            let setting = super::status::StatusContext::of(&self.river, 1, None);
            let mut status = super::status::status_of(report, &setting, &self.status().unwrap_or_default());
            status.touch();
            self.write_status(&status)
                .and_then(|()| self.remember_zone())
                .unwrap_or_else(|error| tracing::debug!("{error}"));
        }
    }

    /// Returns when it has succeeded or failed.
    pub async fn perform(&self, action: RiverAction) -> Result<ActionProgress, Problem> {
        serde_json::from_value(self.ask(&Question::Act(action.into())).await?).map_err(Problem::versions_differ)
    }

    /// Whether that changed anything.
    pub fn amend(&self, amendments: &[Amendment], author: &str) -> io::Result<bool> {
        let mut amended = self.amended.clone();
        amendments.iter().for_each(|amendment| amended.add(amendment.clone(), author, &self.written));
        if amended.apply(&self.written)? == self.river.spec {
            return Ok(false);
        }
        self.write(AMENDED, &amended).map(|()| true)
    }

    pub(super) fn stored_amendments(&self) -> Result<Amended, InvalidManifest> {
        self.read_setting(AMENDED, "undo what commands have changed").map(Option::unwrap_or_default)
    }

    /// None if there is no such file. To pass over a damaged one would change what the River does.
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

    /// Or they would count again once the files went back to what they said.
    pub(super) fn forget_overruled(&self) -> io::Result<()> {
        let Ok(stored) = self.stored_amendments() else { return Ok(()) };
        let kept = stored.clone().still_over(&self.written);
        if kept == stored { Ok(()) } else { self.write(AMENDED, &kept) }
    }

    fn binding(&self) -> Result<Binding, InvalidManifest> {
        let name = &self.river.spec.target.name;
        let missing = || self.invalid(&format!("Target {name} is not in the files, in the River's namespace. Add it."));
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

    /// After a teardown. Removes only files of its own, since `--state-dir` may be any folder.
    pub fn forget(&self) {
        for name in ["status.json", "zone.json", "control.sock", AMENDED, LOCK] {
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

/// A reader never sees half a file.
pub(super) fn write(folder: &Path, name: &str, value: &impl Serialize) -> io::Result<()> {
    let draft = folder.join(format!(".{name}.{}", std::process::id()));
    fs::create_dir_all(folder)?;
    fs::write(&draft, serde_json::to_vec(value)?)?;
    // A power cut must not leave an empty file under the real name. A status is soon written again.
    if name != "status.json" {
        fs::File::open(&draft)?.sync_data()?;
    }
    fs::rename(draft, folder.join(name))
}

pub(super) fn read<T: DeserializeOwned>(file: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(file).ok()?).ok()
}
