//! Selects the River and the tables that a command acts on, in a cluster or in manifest files.

use std::path::PathBuf;

use kube::ResourceExt;
use serde::de::DeserializeOwned;

use super::{Failure, remote::Remote};
use crate::{
    api::{Problem, River, RiverStatus},
    model::{TableName, TablePattern, check_patterns_match},
    worker::{Files, LocalRiver, Request, Workspace},
};

#[derive(Clone, clap::Args)]
pub struct RiverSelector {
    /// The River's name, in the cluster or, with -f, in the files
    #[arg(required_unless_present = "files")]
    pub river: Option<String>,
    /// The manifests of a River that runs without a cluster: a file, a folder, or - for standard input. Can be repeated
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// With -f, the state folder that `tailrace run` uses
    #[arg(long, value_name = "DIR", default_value = ".tailrace")]
    pub state_dir: PathBuf,
    /// The River's namespace in the cluster
    #[arg(short, long, conflicts_with = "files")]
    pub namespace: Option<String>,
    /// The kubeconfig context to use
    #[arg(long, conflicts_with = "files")]
    pub context: Option<String>,
}

#[derive(clap::Args)]
pub struct TableSelector {
    #[command(flatten)]
    pub which: RiverSelector,
    /// Source tables or patterns, such as public.orders or 'public.*'
    #[arg(value_name = "TABLE")]
    words: Vec<String>,
    /// A source table or pattern, as an alternative to the TABLE arguments. Can be repeated
    #[arg(short, long = "table", value_name = "TABLE")]
    tables: Vec<String>,
}

pub enum RiverHandle {
    Local(Box<LocalRiver>),
    Cluster(Box<Remote>),
}

impl RiverSelector {
    pub fn workspace(&self) -> Workspace {
        Workspace { files: Files::new(&self.files), state_dir: self.state_dir.clone(), only: self.river.clone() }
    }

    /// The selected Rivers. The list is never empty.
    pub async fn all(&self) -> Result<Vec<RiverHandle>, Failure> {
        Ok(match self.river.clone().filter(|_| self.files.is_empty()) {
            Some(name) => vec![RiverHandle::Cluster(Remote::connect(self, name).await?.into())],
            None => self.workspace().rivers()?.into_iter().map(|local| RiverHandle::Local(local.into())).collect(),
        })
    }

    pub async fn one(&self) -> Result<RiverHandle, Failure> {
        only(self.all().await?)
    }
}

impl TableSelector {
    pub fn is_empty(&self) -> bool {
        self.words.is_empty() && self.tables.is_empty()
    }

    pub async fn all(&self) -> Result<(Vec<RiverHandle>, Vec<TablePattern>), Failure> {
        let mut first = None;
        let subjects = if self.which.files.is_empty() {
            self.which.all().await?
        } else {
            // With -f the River's name is optional, so the first argument may be a table.
            let mut subjects = RiverSelector { river: None, ..self.which.clone() }.all().await?;
            match &self.which.river {
                Some(word) if subjects.iter().any(|it| it.name() == *word) => subjects.retain(|it| it.name() == *word),
                word => first = word.as_ref(),
            }
            subjects
        };
        let tables =
            first.into_iter().chain(&self.words).chain(&self.tables).map(|text| TablePattern::parse_argument(text));
        Ok((subjects, tables.collect::<Result<_, _>>().map_err(Failure::Usage)?))
    }

    pub async fn one(&self) -> Result<(RiverHandle, Vec<TablePattern>), Failure> {
        let (subjects, tables) = self.all().await?;
        Ok((only(subjects)?, tables))
    }

    /// Requires at least one table. Commands that change tables use this, so that naming none does not mean all.
    pub async fn one_with_tables(&self) -> Result<(RiverHandle, Vec<TablePattern>), Failure> {
        match self.one().await? {
            (_, tables) if tables.is_empty() => {
                Err(Failure::Usage("Name the tables to act on, or use '*.*' for all tables.".into()))
            }
            found => Ok(found),
        }
    }
}

fn only(subjects: Vec<RiverHandle>) -> Result<RiverHandle, Failure> {
    <[_; 1]>::try_from(subjects).map(|[one]| one).map_err(|subjects| {
        let names: Vec<_> = subjects.iter().map(RiverHandle::name).collect();
        Failure::Usage(format!("The files contain several Rivers. Name one of {}.", names.join(", ")))
    })
}

impl RiverHandle {
    pub fn name(&self) -> String {
        match self {
            Self::Local(local) => local.river.name_any(),
            Self::Cluster(remote) => remote.name.clone(),
        }
    }

    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Cluster(_))
    }

    /// The namespace that a local River's manifest names, unless that is `default`.
    pub fn namespace_in_files(&self) -> Option<String> {
        let Self::Local(local) = self else { return None };
        local.river.namespace().filter(|namespace| namespace != "default")
    }

    /// Refuses a table that is in neither the status nor the source. If the status does not list every table, the check
    /// is left to the worker.
    pub async fn check_tables(&self, patterns: &[TablePattern]) -> Result<(), Failure> {
        let known = if patterns.is_empty() { None } else { tables_in(&self.status().await?) };
        let Some(Err(unknown)) = known.map(|known| check_patterns_match(patterns, &known)) else { return Ok(()) };
        let entries = self.river().await?.spec.tables;
        let is_covered = |table: &TableName| {
            entries
                .iter()
                .any(|entry| TablePattern::parse_argument(&entry.name).is_ok_and(|entry| entry.matches(table)))
        };
        let mut tables: Vec<TableName> = self.send(&Request::SourceTables).await.unwrap_or_default();
        tables.retain(is_covered);
        check_patterns_match(patterns, &tables).map_err(|_| unknown.into())
    }

    pub async fn river(&self) -> Result<River, Failure> {
        match self {
            Self::Local(local) => Ok(local.river.clone()),
            Self::Cluster(remote) => remote.river().await,
        }
    }

    /// The River's status. Tables that a stored status omits are fetched from the worker, if the user may reach it.
    pub async fn status(&self) -> Result<RiverStatus, Failure> {
        let Self::Local(local) = self else {
            let mut status = self.river().await?.status.unwrap_or_default();
            if status.unlisted() > 0
                && let Ok(RiverStatus { tables, table_counts, .. }) = self.send(&Request::Status).await
            {
                status.tables = tables;
                status.table_counts = table_counts;
            }
            return Ok(status);
        };
        let mut status = local.status().unwrap_or_else(|| {
            let message = "This River has not run with this state folder. Start `tailrace run`, or pass --state-dir.";
            let mut status = RiverStatus { id: Some(local.river.id()), ..RiverStatus::default() };
            status.without_worker(1, &Problem::transient("NotStarted", message));
            status
        });
        status.expire_if_stale(status.observed_generation);
        Ok(status)
    }

    pub async fn send<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Failure> {
        let answer = match self {
            Self::Local(local) => local.send(request).await,
            Self::Cluster(remote) => remote.send(request).await?,
        };
        Ok(serde_json::from_value(answer?).map_err(Problem::versions_differ)?)
    }

    /// Refuses a local River without state. With the wrong state folder, a command would start a second copy of it.
    pub fn check_has_run(&self) -> Result<(), Failure> {
        match self {
            Self::Local(local) if local.status().is_none() => Err(Failure::Failed(format!(
                "River {} has not run with this state folder. Run it first, or pass its folder with --state-dir.",
                self.name()
            ))),
            _ => Ok(()),
        }
    }
}

/// The River's tables, or `None` if the status does not list them all.
pub fn tables_in(status: &RiverStatus) -> Option<Vec<TableName>> {
    let names = status.tables.iter().filter_map(|table| table.name.parse::<TablePattern>().ok()?.exact());
    (!status.tables.is_empty() && status.unlisted() == 0).then(|| names.collect())
}
