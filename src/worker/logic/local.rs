//! Runs LogicRivers without a cluster. They are read from files, and keep their state in a folder.
//!
//! ```text
//! <state>/zone/logic.<id>/          the managed File Zone
//! <state>/logic.<id>/lock           held during a run
//! <state>/logic.<id>/record.json    the runs, written by the process that holds the lock
//! <state>/logic.<id>/agenda.json    the next scheduled run and the pending request, written by `tailrace run`
//! <state>/logic.<id>/suspend.json   the value set by `tailrace suspend` or `resume`, and the files' value at that time
//! ```

use std::{
    env,
    fs::{self, TryLockError},
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    path::{Path, PathBuf},
    time::Duration,
};

use async_trait::async_trait;
use kube::ResourceExt;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{process::Command, sync::watch};

use super::{Resolver, load_outcome, run_now_action, schedule::SchedulerState};
use crate::{
    api::{
        AUTHOR, Binding, BoundZone, Problem, RiverAction, TargetSpec,
        logic::{LogicRiver, LogicRiverStatus, PythonSpec, Run, RunRecords, RunRequest},
    },
    logic::{self, Channel, Host, RunPlan, step_failed},
    model::{ActionPhase, Error, Location, Reason, Result},
    storage,
    worker::{
        Files, InvalidManifest, LocalRiver, Secrets, Workspace,
        manifests::{File, Manifests},
    },
};

const RECORD: &str = "record.json";
const SUSPEND: &str = "suspend.json";
pub(super) const SCHEDULER_STATE: &str = "agenda.json";

pub struct LocalLogicRiver {
    pub logic: LogicRiver,
    pub(super) actions: Vec<RiverAction>,
    /// The Rivers in the same namespace.
    pub(super) rivers: Vec<LocalRiver>,
    target: Option<TargetSpec>,
    secrets: Secrets,
    state_dir: PathBuf,
    scratch: PathBuf,
    suspended_in_files: bool,
}

/// Proves that this process is the only one that runs the LogicRiver. Dropping it releases the lock.
pub struct Lock {
    _file: fs::File,
}

impl Workspace {
    pub fn logic_rivers(&self) -> Result<Vec<LocalLogicRiver>, InvalidManifest> {
        self.logic_rivers_in(&self.files.read()?)
    }

    /// Whether the selection contains a LogicRiver and no River, in which case the lack of Rivers is not an error.
    pub fn has_only_logic_rivers(&self) -> Result<bool, InvalidManifest> {
        let Manifests { rivers, logic_rivers, .. } = Manifests::parse(&self.files.read()?)?;
        let is_chosen = |(_, name): &(String, String)| self.only.as_ref().is_none_or(|only| only == name);
        Ok(logic_rivers.keys().any(is_chosen) && !rivers.keys().any(is_chosen))
    }

    pub(super) fn logic_rivers_in(&self, files: &[File]) -> Result<Vec<LocalLogicRiver>, InvalidManifest> {
        let manifests = Manifests::parse(files)?;
        for action in &manifests.actions {
            let Some(name) = action.logic_river() else { continue };
            if !manifests.logic_rivers.contains_key(&(action.namespace().unwrap_or_default(), name.into())) {
                let action = action.name_any();
                return Err(InvalidManifest(format!(
                    "RiverAction {action}: LogicRiver {name} is not in the files. Add it."
                )));
            }
        }
        let state_dir = std::path::absolute(&self.state_dir).unwrap_or(self.state_dir.clone());
        let all = Self { files: Files::new(&[]), state_dir: self.state_dir.clone(), only: None };
        let rivers = if manifests.rivers.is_empty() { Vec::new() } else { all.rivers_in(files)? };
        let local = |((namespace, name), logic): (&(String, String), &LogicRiver)| {
            let is_own = |it: &&RiverAction| it.namespace() == logic.namespace() && it.logic_river() == Some(name);
            let target = manifests.targets.get(&(namespace.clone(), logic.spec.target.name.clone()));
            let mut local = LocalLogicRiver {
                logic: logic.clone(),
                actions: manifests.actions.iter().filter(is_own).cloned().collect(),
                rivers: rivers.iter().filter(|it| it.river.namespace() == logic.namespace()).cloned().collect(),
                target: target.map(|target| target.spec.clone()),
                secrets: manifests.secrets.get(namespace).cloned().unwrap_or_default(),
                scratch: state_dir.join(logic.folder()).join("scratch"),
                state_dir: state_dir.clone(),
                suspended_in_files: logic.is_suspended(),
            };
            local.read_suspension();
            local
        };
        let is_chosen = |local: &LocalLogicRiver| self.only.as_ref().is_none_or(|only| *only == local.name());
        Ok(manifests.logic_rivers.iter().map(local).filter(is_chosen).collect())
    }
}

impl LocalLogicRiver {
    pub fn name(&self) -> String {
        self.logic.name_any()
    }

    pub fn plan(&self) -> Result<RunPlan, InvalidManifest> {
        let invalid = |message: &str| InvalidManifest(format!("LogicRiver {}: {message}", self.name()));
        let missing =
            |kind, name| invalid(&format!("{kind} {name} is not in the files. Add it in the same namespace."));
        let spec = &self.logic.spec;
        let name = spec.target.name.as_str();
        let target = self.target.as_ref().ok_or_else(|| missing("Target", name))?;
        let binding = Binding::new(name, target, BoundZone::Local, None);
        let resolver = Resolver { secrets: &self.secrets, local_zone: &self.state_dir.join("zone"), in_pod: false };
        let plan = resolver.logic_plan(&self.logic, &binding).map_err(|problem| invalid(&problem.message))?;
        for name in plan.program.rivers().chain(spec.after_river.iter().map(|river| river.name.as_str())) {
            if self.river(name).is_none() {
                return Err(missing("River", name));
            }
        }
        Ok(plan)
    }

    pub(super) fn river(&self, name: &str) -> Option<&LocalRiver> {
        self.rivers.iter().find(|river| river.name() == name)
    }

    pub fn status(&self) -> LogicRiverStatus {
        let SchedulerState { mut status, mut problem } = self.read(SCHEDULER_STATE).unwrap_or_default();
        // The probe takes a shared lock, so that two status commands do not mistake each other for a run.
        let is_locked = fs::File::open(self.file("lock")).is_ok_and(|lock| lock.try_lock_shared().is_err());
        status.record = self.read(RECORD).unwrap_or_default();
        let unfinished = status.record.run.as_ref().filter(|run| run.phase == ActionPhase::Running);
        if let Some(Run { number, .. }) = unfinished.filter(|_| !is_locked) {
            let message = format!("Run {number} was interrupted. `tailrace run` resumes it after its finished steps.");
            problem = problem.or(Some(Problem::transient("CutOff", message)));
        }
        status.set_phase_and_conditions(&self.logic, unfinished.is_some(), problem.as_ref());
        status
    }

    /// Overrides `spec.suspend` until that field changes in the files.
    pub fn set_suspended(&self, suspended: bool) -> io::Result<()> {
        self.write(SUSPEND, &(suspended, self.suspended_in_files))
    }

    pub(super) fn read_suspension(&mut self) {
        self.logic.spec.suspend = Some(self.suspended_in_files);
        let Some((suspended, in_files_then)) = self.read::<(bool, bool)>(SUSPEND) else { return };
        if in_files_then == self.suspended_in_files {
            self.logic.spec.suspend = Some(suspended);
        } else {
            let _ = fs::remove_file(self.file(SUSPEND));
        }
    }

    /// Takes the run lock, and waits for it if another process is running the LogicRiver.
    pub async fn lock(&self) -> Result<Lock> {
        let refused = |error: io::Error| {
            let cause = format!("Could not lock {}: {error}", self.file("lock").display());
            Error::new(Reason::ZoneRefused, cause, "Give --state-dir a folder that you can write to.")
        };
        fs::create_dir_all(self.file("")).map_err(refused)?;
        let file = fs::File::create(self.file("lock")).map_err(refused)?;
        for tries in 0_u64.. {
            match file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => return Err(refused(error)),
                Err(TryLockError::WouldBlock) if tries == 2 => tracing::info!("Waiting for another run to end."),
                Err(TryLockError::WouldBlock) => {}
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(Lock { _file: file })
    }

    pub async fn run_request(&self, plan: &RunPlan, request: &RunRequest, _: &Lock) -> Result<Run> {
        let records = watch::Sender::<RunRecords>::default();
        let report = || {
            if let Err(error) = self.write(RECORD, &RunRecords { answer: None, ..records.borrow().clone() }) {
                tracing::warn!("Could not write the status: {error}");
            }
        };
        let mut changes = records.subscribe();
        let keep_reporting = async {
            while changes.changed().await.is_ok() {
                report();
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        };
        let outcome = tokio::select! {
            outcome = logic::run_request(plan, self, request, &records) => outcome,
            () = keep_reporting => Err(Error::internal("status reporting stopped before the run ended")),
        };
        outcome.inspect(|_| report())
    }

    /// Waits until no run is in progress, and then deletes the LogicRiver's managed File Zone and its state.
    pub async fn delete_state(&self) -> Result<()> {
        let _lock = self.lock().await?;
        for folder in [self.state_dir.join("zone"), self.state_dir.clone()] {
            storage::open(&Location::Folder(folder), &self.logic.folder())?.remove_all().await?;
        }
        Ok(())
    }

    fn file(&self, name: &str) -> PathBuf {
        self.state_dir.join(self.logic.folder()).join(name)
    }

    pub(super) fn read<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        crate::worker::local_river::read(&self.file(name))
    }

    pub(super) fn write(&self, name: &str, value: &impl Serialize) -> io::Result<()> {
        crate::worker::local_river::write(&self.file(""), name, value)
    }
}

#[async_trait(?Send)]
impl Host for LocalLogicRiver {
    fn scratch(&self) -> &Path {
        &self.scratch
    }

    async fn load_river(&self, name: &str) -> Result<()> {
        // If no worker is running, each load starts one, and two workers would fence each other.
        static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        let _guard = ONE_AT_A_TIME.lock().await;
        let river = self.river(name).ok_or_else(|| Error::internal(format!("River {name} is not in the files")))?;
        let mut action = run_now_action(&self.logic, name);
        action.annotations_mut().insert(AUTHOR.into(), format!("LogicRiver {}", self.name()));
        match river.perform(action).await {
            Ok(progress) => load_outcome(name, progress.phase, &progress.message),
            Err(problem) => load_outcome(name, ActionPhase::Failed, &problem.message),
        }
    }

    async fn start_python(&self, _: &PythonSpec, program: &Path) -> Result<Channel> {
        let python = env::var("TAILRACE_PYTHON").unwrap_or_else(|_| "python3".into());
        let start = || {
            let (ours, theirs) = UnixStream::pair()?;
            let end = || theirs.try_clone().map(OwnedFd::from);
            // The supervisor needs its own process group, or Ctrl-C would kill it and leave the script running.
            Command::new(&python).arg(program).stdin(end()?).stdout(end()?).stderr(end()?).process_group(0).spawn()?;
            ours.set_nonblocking(true)?;
            Channel::from_std(ours)
        };
        start().map_err(|error| {
            let remedy = "Install it, or set TAILRACE_PYTHON to another interpreter.";
            step_failed(format!("Could not start {python}: {error}"), remedy)
        })
    }
}
