use std::{path::PathBuf, time::Duration};

use indicatif::{HumanBytes, HumanCount};
use kube::{Api, Client, Config, ResourceExt, config::KubeConfigOptions};

use super::{Failure, Outcome, print};
use crate::{
    api::{Problem, River, RiverStatus, TableStatus},
    worker::{Files, LocalRiver, Workspace},
};

#[derive(clap::Args)]
pub struct Options {
    /// The River's name: in the cluster, or with -f among the files
    #[arg(required_unless_present = "files")]
    river: Option<String>,
    /// The manifests of Rivers that run with no cluster. May be repeated
    #[arg(short = 'f', long = "filename", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// With -f, the folder that `run` was given
    #[arg(long, value_name = "DIR", default_value = ".tailrace")]
    state_dir: PathBuf,
    /// The River's namespace in the cluster
    #[arg(short, long, conflicts_with = "files")]
    namespace: Option<String>,
    /// The kubeconfig context
    #[arg(long, conflicts_with = "files")]
    context: Option<String>,
    /// json prints the status object
    #[arg(short, long, default_value = "text")]
    output: Output,
    /// Print again on each change
    #[arg(short, long)]
    watch: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Output {
    Text,
    Json,
}

enum Source {
    Files(Vec<LocalRiver>),
    Cluster(Box<Api<River>>, String),
}

pub async fn status(options: Options) -> Outcome {
    let source = match options.river {
        Some(name) if options.files.is_empty() => {
            Source::Cluster(rivers(options.context, options.namespace).await?.into(), name)
        }
        only => {
            Source::Files(Workspace { files: Files::new(&options.files), state_dir: options.state_dir, only }.rivers()?)
        }
    };
    let render = |(name, status): &(String, RiverStatus)| match options.output {
        Output::Text => describe(name, status),
        Output::Json if options.watch => serde_json::json!(status).to_string(),
        Output::Json => serde_json::to_string_pretty(status).unwrap_or_default(),
    };
    let mut shown = String::new();
    loop {
        let text = source.statuses().await?.iter().map(render).collect::<Vec<_>>().join("\n");
        if (text != shown && !print(&text)) || !options.watch {
            return Ok(());
        }
        shown = text;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn rivers(context: Option<String>, namespace: Option<String>) -> Result<Api<River>, Failure> {
    let no_cluster = |error: String| Failure::WrongCall(format!("no cluster: {error}. Set KUBECONFIG, or use -f."));
    let config = match context {
        None => Config::infer().await.map_err(|error| error.to_string()),
        context => Config::from_kubeconfig(&KubeConfigOptions { context, ..Default::default() })
            .await
            .map_err(|error| error.to_string()),
    };
    let client = Client::try_from(config.map_err(no_cluster)?).map_err(|error| no_cluster(error.to_string()))?;
    let namespace = namespace.unwrap_or_else(|| client.default_namespace().to_owned());
    Ok(Api::namespaced(client, &namespace))
}

impl Source {
    async fn statuses(&self) -> Result<Vec<(String, RiverStatus)>, Failure> {
        match self {
            Self::Files(rivers) => Ok(rivers.iter().map(|local| (local.name(), local_status(local))).collect()),
            Self::Cluster(api, name) => match api.get_opt(name).await {
                Ok(Some(river)) => Ok(vec![(river.name_any(), river.status.unwrap_or_default())]),
                Ok(None) => Err(Failure::Failed(format!("there is no River {name} in this namespace. Try -n."))),
                Err(error) => Err(Failure::Failed(format!("cannot read River {name}: {error}"))),
            },
        }
    }
}

fn local_status(local: &LocalRiver) -> RiverStatus {
    let mut status = local.status().unwrap_or_else(|| {
        let message = "This River has not run with this state folder. Start `tailrace run`, or give --state-dir.";
        let mut status = RiverStatus { id: Some(local.river.id()), ..RiverStatus::default() };
        status.without_worker(1, &Problem::passing("NotStarted", message));
        status
    });
    status.expire_if_stale(status.observed_generation);
    status
}

pub fn headline(river: &str, status: &RiverStatus) -> String {
    let position = status.position.as_ref();
    let copying = status.snapshot.as_ref().filter(|snapshot| snapshot.rows.percent < 100);
    let parts = [
        status.phase.map(|phase| format!("{phase:?}")),
        status.tables_synced.as_ref().map(|tables| format!("{tables} tables")),
        copying.map(|snapshot| format!("snapshot {}%", snapshot.rows.percent)),
        position.and_then(|position| Some(format!("loaded to {}", position.loaded.as_ref()?))),
        position.map(|position| format!("lag {}s", position.lag_seconds)),
    ];
    format!("River {river}: {}", parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
}

fn describe(river: &str, status: &RiverStatus) -> String {
    let position = status.position.clone().unwrap_or_default();
    let facts = [
        ("Not ready", status.conditions.problem().map(|problem| format!("{}: {problem}", problem.reason))),
        ("Lagging", status.conditions.get("Lagging").map(|lagging| lagging.message.clone())),
        ("Source", position.source),
        ("Captured", position.captured),
        ("Retained WAL", position.retained_wal_bytes.map(|bytes| HumanBytes(bytes.unsigned_abs()).to_string())),
        ("Reported", status.reported_at.as_ref().map(|time| time.0.to_string())),
    ];
    let warnings = status.warnings.iter().map(|warning| ("Warning", Some(warning.clone())));
    let mut lines = vec![headline(river, status)];
    lines.extend(facts.into_iter().chain(warnings).filter_map(|(name, fact)| Some(format!("  {name:13} {}", fact?))));

    if !status.tables.is_empty() {
        let header = ["TABLE", "TARGET", "STATE", "SNAPSHOT", "LOADED", "INSERTS", "UPDATES", "DELETES"];
        let rows: Vec<_> = [header.map(String::from)].into_iter().chain(status.tables.iter().map(row)).collect();
        lines.push(String::new());
        lines.extend(aligned(&rows));
    }
    let unlisted = status.table_counts.values().sum::<i64>() - status.tables.len() as i64;
    lines.extend((unlisted > 0).then(|| format!("and {unlisted} more")));
    let noted = status.tables.iter().filter(|table| !table.message.is_empty());
    lines.extend(noted.map(|table| format!("\n{}: {}", table.name, table.message)));
    lines.join("\n")
}

fn row(table: &TableStatus) -> [String; 8] {
    let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".to_owned());
    let count = |number: i64| HumanCount(number.unsigned_abs()).to_string();
    [
        table.name.clone(),
        or_dash(table.target.clone()),
        format!("{:?}", table.state),
        or_dash(table.snapshot.map(|rows| format!("{}% ({} rows)", rows.percent, count(rows.rows_copied)))),
        or_dash(table.loaded.clone()),
        count(table.inserts),
        count(table.updates),
        count(table.deletes),
    ]
}

fn aligned<const N: usize>(rows: &[[String; N]]) -> impl Iterator<Item = String> {
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    rows.iter().map(move |row| {
        let line: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        line.trim_end().to_owned()
    })
}
