//! The River that a command is about: in a cluster, or among files.

use std::path::PathBuf;

use kube::ResourceExt;
use serde::de::DeserializeOwned;

use super::{Failure, remote::Remote};
use crate::{
    api::{Problem, River, RiverStatus},
    model::{TableName, TablePattern, check_known},
    worker::{Files, LocalRiver, Question, Workspace},
};

#[derive(Clone, clap::Args)]
pub struct Which {
    /// The River's name: in the cluster, or with -f among the files
    #[arg(required_unless_present = "files")]
    pub river: Option<String>,
    /// The manifests of a River that runs with no cluster: a file, a folder, or -. May be repeated
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    pub files: Vec<PathBuf>,
    /// With -f, the folder that `run` was given
    #[arg(long, value_name = "DIR", default_value = ".tailrace")]
    pub state_dir: PathBuf,
    /// The River's namespace in the cluster
    #[arg(short, long, conflicts_with = "files")]
    pub namespace: Option<String>,
    /// The kubeconfig context
    #[arg(long, conflicts_with = "files")]
    pub context: Option<String>,
}

#[derive(clap::Args)]
pub struct WhichTables {
    #[command(flatten)]
    pub which: Which,
    /// Source tables or patterns, such as public.orders or 'public.*'
    #[arg(value_name = "TABLE")]
    words: Vec<String>,
    /// The same, as an option. May be repeated
    #[arg(short, long = "table", value_name = "TABLE")]
    tables: Vec<String>,
}

pub enum Subject {
    Local(Box<LocalRiver>),
    Cluster(Box<Remote>),
}

impl Which {
    pub fn workspace(&self) -> Workspace {
        Workspace { files: Files::new(&self.files), state_dir: self.state_dir.clone(), only: self.river.clone() }
    }

    /// Never empty.
    pub async fn all(&self) -> Result<Vec<Subject>, Failure> {
        Ok(match self.river.clone().filter(|_| self.files.is_empty()) {
            Some(name) => vec![Subject::Cluster(Remote::connect(self, name).await?.into())],
            None => self.workspace().rivers()?.into_iter().map(|local| Subject::Local(local.into())).collect(),
        })
    }

    pub async fn one(&self) -> Result<Subject, Failure> {
        only(self.all().await?)
    }
}

impl WhichTables {
    pub fn are_none(&self) -> bool {
        self.words.is_empty() && self.tables.is_empty()
    }
    pub async fn all(&self) -> Result<(Vec<Subject>, Vec<TablePattern>), Failure> {
        let mut first = None;
        let subjects = if self.which.files.is_empty() {
            self.which.all().await?
        } else {
            // The name may be left out, so the first word may be a table.
            let mut subjects = Which { river: None, ..self.which.clone() }.all().await?;
            match &self.which.river {
                Some(word) if subjects.iter().any(|it| it.name() == *word) => subjects.retain(|it| it.name() == *word),
                word => first = word.as_ref(),
            }
            subjects
        };
        let tables =
            first.into_iter().chain(&self.words).chain(&self.tables).map(|text| TablePattern::parse_argument(text));
        Ok((subjects, tables.collect::<Result<_, _>>().map_err(Failure::WrongCall)?))
    }

    pub async fn one(&self) -> Result<(Subject, Vec<TablePattern>), Failure> {
        let (subjects, tables) = self.all().await?;
        Ok((only(subjects)?, tables))
    }

    /// For a command that changes tables, where none must not mean all.
    pub async fn some(&self) -> Result<(Subject, Vec<TablePattern>), Failure> {
        match self.one().await? {
            (_, tables) if tables.is_empty() => Err(Failure::WrongCall("Name the tables. '*.*' is all.".into())),
            found => Ok(found),
        }
    }
}

fn only(subjects: Vec<Subject>) -> Result<Subject, Failure> {
    <[_; 1]>::try_from(subjects).map(|[one]| one).map_err(|subjects| {
        let names: Vec<_> = subjects.iter().map(Subject::name).collect();
        Failure::WrongCall(format!("The files hold several Rivers. Name one of {}.", names.join(", ")))
    })
}

impl Subject {
    pub fn name(&self) -> String {
        match self {
            Self::Local(local) => local.river.name_any(),
            Self::Cluster(remote) => remote.name.clone(),
        }
    }

    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Cluster(_))
    }

    /// Unless it is the default.
    pub fn namespace_in_files(&self) -> Option<String> {
        let Self::Local(local) = self else { return None };
        local.river.namespace().filter(|namespace| namespace != "default")
    }

    /// Refuses a table that neither the status nor the source has. Where they cannot tell, the worker will.
    pub async fn check_tables(&self, patterns: &[TablePattern]) -> Result<(), Failure> {
        let known = if patterns.is_empty() { None } else { tables_in(&self.status().await?) };
        let Some(Err(unknown)) = known.map(|known| check_known(patterns, &known)) else { return Ok(()) };
        let entries = self.river().await?.spec.tables;
        let is_covered = |table: &TableName| {
            entries
                .iter()
                .any(|entry| TablePattern::parse_argument(&entry.name).is_ok_and(|entry| entry.matches(table)))
        };
        let mut tables: Vec<TableName> = self.ask(&Question::SourceTables).await.unwrap_or_default();
        tables.retain(is_covered);
        check_known(patterns, &tables).map_err(|_| unknown.into())
    }

    pub async fn river(&self) -> Result<River, Failure> {
        match self {
            Self::Local(local) => Ok(local.river.clone()),
            Self::Cluster(remote) => remote.river().await,
        }
    }

    /// Where the River's own status leaves tables out, they come from its worker, if the caller may ask that.
    pub async fn status(&self) -> Result<RiverStatus, Failure> {
        let Self::Local(local) = self else {
            let mut status = self.river().await?.status.unwrap_or_default();
            if status.unlisted() > 0
                && let Ok(RiverStatus { tables, table_counts, .. }) = self.ask(&Question::Status).await
            {
                (status.tables, status.table_counts) = (tables, table_counts);
            }
            return Ok(status);
        };
        let mut status = local.status().unwrap_or_else(|| {
            let message = "This River has not run with this state folder. Start `tailrace run`, or give --state-dir.";
            let mut status = RiverStatus { id: Some(local.river.id()), ..RiverStatus::default() };
            status.without_worker(1, &Problem::passing("NotStarted", message));
            status
        });
        status.expire_if_stale(status.observed_generation);
        Ok(status)
    }

    pub async fn ask<T: DeserializeOwned>(&self, question: &Question) -> Result<T, Failure> {
        let answer = match self {
            Self::Local(local) => local.ask(question).await,
            Self::Cluster(remote) => remote.ask(question).await?,
        };
        Ok(serde_json::from_value(answer?).map_err(Problem::not_understood)?)
    }

    /// With the wrong state folder, a command would begin a second copy of the River.
    pub fn check_has_run(&self) -> Result<(), Failure> {
        match self {
            Self::Local(local) if local.status().is_none() => Err(Failure::Failed(format!(
                "River {} has not run with this state folder. Run it first, or give its folder with --state-dir.",
                self.name()
            ))),
            _ => Ok(()),
        }
    }
}

/// None unless the status lists them all.
pub fn tables_in(status: &RiverStatus) -> Option<Vec<TableName>> {
    let names = status.tables.iter().filter_map(|table| table.name.parse::<TablePattern>().ok()?.exact());
    (!status.tables.is_empty() && status.unlisted() == 0).then(|| names.collect())
}
