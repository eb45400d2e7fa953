//! The commands that change a River's spec.

use serde_json::{Value, json};

use super::{
    Failure, Outcome, act,
    manner::Manner,
    print,
    remote::{POLL, keeper},
    subject::{Subject, Which, WhichTables, tables_in},
    user,
};
use crate::{
    api::{Amendment, Kind, Phase, River, RiverStatus, without_nulls},
    model::{Error, TablePattern, TableState, check_known},
    worker::Question,
};

#[derive(clap::Args)]
pub struct OfRiver {
    #[command(flatten)]
    pub which: Which,
    #[command(flatten)]
    pub manner: Manner,
}

#[derive(clap::Args)]
pub struct OfTables {
    #[command(flatten)]
    tables: WhichTables,
    #[command(flatten)]
    manner: Manner,
}

/// How a command knows that its change has taken effect.
enum Effect<'a> {
    Suspended(bool),
    /// None of the tables is in another state.
    States(&'a [TablePattern], &'a [TableState]),
    Loaded(&'a [TablePattern]),
}

pub async fn suspend(OfRiver { which, manner }: OfRiver, suspend: bool) -> Outcome {
    if let Some(logic) = which.logic_river().await? {
        return logic.suspend(suspend, &manner).await;
    }
    let subject = which.one().await?;
    let amendment = Amendment { tables: None, field: "suspend".into(), value: suspend.into() };
    let done = format!("River {} is {}", subject.name(), if suspend { "suspended" } else { "resumed" });
    amend(&subject, &manner, &[amendment], Effect::Suspended(suspend), &done).await
}

pub async fn skip(OfTables { tables, manner }: OfTables, skip: bool) -> Outcome {
    let (subject, patterns) = tables.some().await?;
    // The source may have tables that the River has never heard of.
    if skip {
        subject.check_tables(&patterns).await?;
    } else if let Ok(known) = subject.ask::<Vec<_>>(&Question::SourceTables).await {
        let queries = tables_in(&subject.status().await?).unwrap_or_default();
        check_known(&patterns, &known.into_iter().chain(queries).collect::<std::collections::BTreeSet<_>>())?;
    }
    let effect = if skip { Effect::States(&patterns, &[TableState::Skipped]) } else { Effect::Loaded(&patterns) };
    let done = format!("{}: {}", list(&patterns), if skip { "skipped" } else { "included" });
    amend(&subject, &manner, &of_each(&patterns, "skip", skip.into()), effect, &done).await
}

/// `value` is that of `historicalLoad`.
pub async fn history(OfTables { tables, manner }: OfTables, value: &str) -> Outcome {
    use TableState::*;
    let (subject, patterns) = tables.some().await?;
    subject.check_tables(&patterns).await?;
    // A new entry with a wide pattern would take more tables into the River.
    let (entries, known) = (subject.river().await?.spec.tables, tables_in(&subject.status().await?));
    let narrowed = |pattern: &TablePattern| match &known {
        Some(known) if !entries.iter().any(|entry| entry.name == pattern.to_string()) => {
            known.iter().filter(|table| pattern.matches(table)).flat_map(|table| table.to_string().parse()).collect()
        }
        _ => vec![pattern.clone()],
    };
    let patterns: Vec<_> = patterns.iter().flat_map(narrowed).collect();
    let effect = match value {
        "Paused" => Effect::States(&patterns, &[SnapshotPaused, Streaming, Polling, Skipped, Failed]),
        _ => Effect::Loaded(&patterns),
    };
    let done = format!("{}: historicalLoad is {value}", list(&patterns));
    amend(&subject, &manner, &of_each(&patterns, "historicalLoad", value.into()), effect, &done).await
}

fn of_each(patterns: &[TablePattern], field: &str, value: Value) -> Vec<Amendment> {
    patterns
        .iter()
        .map(|tables| Amendment { tables: Some(tables.clone()), field: field.into(), value: value.clone() })
        .collect()
}

fn list(patterns: &[TablePattern]) -> String {
    patterns.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

fn amended(river: &River, amendments: &[Amendment]) -> Value {
    let mut spec = without_nulls(&json!(river.spec));
    amendments.iter().for_each(|amendment| amendment.apply(&mut spec));
    spec
}

async fn amend(
    subject: &Subject,
    manner: &Manner,
    amendments: &[Amendment],
    effect: Effect<'_>,
    done: &str,
) -> Outcome {
    let river = subject.river().await?;
    if manner.is_dry() {
        let namespace =
            subject.namespace_in_files().or(river.metadata.namespace.clone().filter(|_| subject.is_remote()));
        return manner.show(Kind::River, &subject.name(), namespace.as_deref(), amended(&river, amendments));
    }
    if let Some(keeper) = keeper(&river) {
        tracing::warn!("{keeper} manages this River, and will undo the change. --dry-run -o yaml prints it for Git.");
    }
    subject.check_has_run()?;
    let Some(generation) = store(subject, amendments).await? else {
        print(format_args!("{done}, from the next `tailrace run` on."));
        return Ok(());
    };
    if manner.no_wait {
        print(format_args!("The spec of River {} is changed.", subject.name()));
        return Ok(());
    }
    wait(subject, |status| status.observed_generation >= generation).await?;
    let is_halted = river.spec.suspend == Some(true);
    match effect {
        Effect::Suspended(wanted) => wait(subject, |status| (status.phase == Some(Phase::Suspended)) == wanted).await?,
        Effect::States(patterns, states) if !is_halted => {
            let is_theirs = |name: &str| name.parse().is_ok_and(|name| patterns.iter().any(|it| it.overlaps(&name)));
            let is_there = |status: &RiverStatus| {
                status.tables.iter().all(|table| states.contains(&table.state) || !is_theirs(&table.name))
            };
            wait(subject, is_there).await?;
        }
        Effect::Loaded(patterns) if !is_halted && river.spec.target.paused != Some(true) => {
            act::perform(subject, act::make(subject, None, "run-now", patterns, json!({"runNow": {}}))?).await?;
        }
        _ => {}
    }
    print(format_args!("{done}."));
    Ok(())
}

/// Returns the generation that has the change, or None if no worker runs to see it.
async fn store(subject: &Subject, amendments: &[Amendment]) -> Result<Option<i64>, Failure> {
    match subject {
        Subject::Local(local) => {
            let (is_running, generation) = (local.is_running().await, subject.status().await?.observed_generation);
            let changed = local.amend(amendments, &user()).map_err(Error::internal)?;
            Ok(is_running.then_some(generation + i64::from(changed)))
        }
        Subject::Cluster(remote) => {
            let changed_fields = |river: &River| {
                let (before, mut after) = (amended(river, &[]), amended(river, amendments));
                after
                    .as_object_mut()
                    .into_iter()
                    .for_each(|fields| fields.retain(|name, value| before[name] != *value));
                after
            };
            remote.amend(changed_fields).await.map(Some)
        }
    }
}

/// Gives up when the River as a whole needs a person, or its worker ends.
async fn wait(subject: &Subject, is_done: impl Fn(&RiverStatus) -> bool) -> Outcome {
    loop {
        let status = subject.status().await?;
        if is_done(&status) {
            return Ok(());
        }
        let stored = "The change is stored, but has not taken effect";
        if let Subject::Local(local) = subject
            && !local.is_running().await
        {
            return Err(Failure::Failed(format!("{stored}: the worker has stopped.")));
        }
        tokio::time::sleep(POLL).await;
        let is_stuck = |status: &RiverStatus| status.phase == Some(Phase::Failed);
        if is_stuck(&status) {
            // The change may be what ends that.
            tokio::time::sleep(POLL * 20).await;
            let later = subject.status().await?;
            if let Some(problem) = later.conditions.problem().filter(|_| is_stuck(&later) && !is_done(&later)) {
                return Err(Failure::Failed(format!("{stored}: {problem}")));
            }
        }
    }
}
