//! The commands that edit a River's spec and wait for the edit to take effect.

use serde_json::{Value, json};

use super::{
    Failure, Outcome, actions,
    apply_mode::ApplyMode,
    print,
    remote::{POLL_INTERVAL, gitops_tool},
    subject::{RiverHandle, RiverSelector, TableSelector, tables_in},
    user,
};
use crate::{
    api::{Amendment, Kind, Phase, River, RiverStatus, without_nulls},
    model::{Error, HistoricalLoad, TablePattern, TableState, check_patterns_match},
    worker::Request,
};

#[derive(clap::Args)]
pub struct RiverOptions {
    #[command(flatten)]
    pub which: RiverSelector,
    #[command(flatten)]
    pub apply_mode: ApplyMode,
}

#[derive(clap::Args)]
pub struct TableOptions {
    #[command(flatten)]
    tables: TableSelector,
    #[command(flatten)]
    apply_mode: ApplyMode,
}

/// How a command knows that its change has taken effect.
enum Effect<'a> {
    /// The River is suspended (true) or has resumed (false).
    Suspended(bool),
    /// Each of the tables is in one of these states.
    States(&'a [TablePattern], &'a [TableState]),
    /// A `runNow` action on the tables has succeeded.
    Loaded(&'a [TablePattern]),
}

pub async fn suspend(RiverOptions { which, apply_mode }: RiverOptions, suspend: bool) -> Outcome {
    if let Some(logic) = which.logic_river().await? {
        return logic.suspend(suspend, &apply_mode).await;
    }
    let subject = which.one().await?;
    let amendment = Amendment { tables: None, field: "suspend".into(), value: suspend.into() };
    let done = format!("River {} is {}", subject.name(), if suspend { "suspended" } else { "resumed" });
    amend(&subject, &apply_mode, &[amendment], Effect::Suspended(suspend), &done).await
}

pub async fn skip(TableOptions { tables, apply_mode }: TableOptions, skip: bool) -> Outcome {
    let (subject, patterns) = tables.one_with_tables().await?;
    // `include` may name source tables that the River does not track yet, so it asks the source.
    if skip {
        subject.check_tables(&patterns).await?;
    } else if let Ok(known) = subject.send::<Vec<_>>(&Request::SourceTables).await {
        let queries = tables_in(&subject.status().await?).unwrap_or_default();
        check_patterns_match(&patterns, &known.into_iter().chain(queries).collect::<std::collections::BTreeSet<_>>())?;
    }
    let effect = if skip { Effect::States(&patterns, &[TableState::Skipped]) } else { Effect::Loaded(&patterns) };
    let done = format!("{}: {}", comma_separated(&patterns), if skip { "skipped" } else { "included" });
    amend(&subject, &apply_mode, &amendments_for(&patterns, "skip", skip.into()), effect, &done).await
}

pub async fn set_historical_load(TableOptions { tables, apply_mode }: TableOptions, value: HistoricalLoad) -> Outcome {
    use TableState::*;
    let (subject, patterns) = tables.one_with_tables().await?;
    subject.check_tables(&patterns).await?;
    // A new entry with a wide pattern would add tables to the River, so such a pattern is expanded to known tables.
    let entries = subject.river().await?.spec.tables;
    let known = tables_in(&subject.status().await?);
    let narrowed = |pattern: &TablePattern| match &known {
        Some(known) if !entries.iter().any(|entry| entry.name == pattern.to_string()) => {
            known.iter().filter(|table| pattern.matches(table)).flat_map(|table| table.to_string().parse()).collect()
        }
        _ => vec![pattern.clone()],
    };
    let patterns: Vec<_> = patterns.iter().flat_map(narrowed).collect();
    let effect = match value {
        HistoricalLoad::Paused => Effect::States(&patterns, &[SnapshotPaused, Streaming, Polling, Skipped, Failed]),
        _ => Effect::Loaded(&patterns),
    };
    let done = format!("{}: historicalLoad is {value:?}", comma_separated(&patterns));
    amend(&subject, &apply_mode, &amendments_for(&patterns, "historicalLoad", json!(value)), effect, &done).await
}

fn amendments_for(patterns: &[TablePattern], field: &str, value: Value) -> Vec<Amendment> {
    patterns
        .iter()
        .map(|tables| Amendment { tables: Some(tables.clone()), field: field.into(), value: value.clone() })
        .collect()
}

fn comma_separated(patterns: &[TablePattern]) -> String {
    patterns.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

fn amended(river: &River, amendments: &[Amendment]) -> Value {
    let mut spec = without_nulls(&json!(river.spec));
    for amendment in amendments {
        amendment.apply(&mut spec);
    }
    spec
}

async fn amend(
    subject: &RiverHandle,
    apply_mode: &ApplyMode,
    amendments: &[Amendment],
    effect: Effect<'_>,
    done: &str,
) -> Outcome {
    let river = subject.river().await?;
    if apply_mode.is_dry_run() {
        let namespace =
            subject.namespace_in_files().or(river.metadata.namespace.clone().filter(|_| subject.is_remote()));
        return apply_mode.print_manifest(
            Kind::River,
            &subject.name(),
            namespace.as_deref(),
            amended(&river, amendments),
        );
    }
    if let Some(tool) = gitops_tool(&river) {
        tracing::warn!(
            "{tool} manages this River and will undo the change. Use --dry-run -o yaml to print a manifest for Git."
        );
    }
    subject.check_has_run()?;
    let Some(generation) = store(subject, amendments).await? else {
        print(format_args!("{done}. This takes effect at the next `tailrace run`."));
        return Ok(());
    };
    if apply_mode.no_wait {
        print(format_args!("Updated the spec of River {}.", subject.name()));
        return Ok(());
    }
    wait(subject, |status| status.observed_generation >= generation).await?;
    let is_suspended = river.spec.suspend == Some(true);
    match effect {
        Effect::Suspended(wanted) => wait(subject, |status| (status.phase == Some(Phase::Suspended)) == wanted).await?,
        Effect::States(patterns, states) if !is_suspended => {
            let is_named = |name: &str| name.parse().is_ok_and(|name| patterns.iter().any(|it| it.overlaps(&name)));
            let has_taken_effect = |status: &RiverStatus| {
                status.tables.iter().all(|table| states.contains(&table.state) || !is_named(&table.name))
            };
            wait(subject, has_taken_effect).await?;
        }
        Effect::Loaded(patterns) if !is_suspended && river.spec.target.paused != Some(true) => {
            let run_now = actions::new_action(subject, None, "run-now", patterns, json!({"runNow": {}}))?;
            actions::perform(subject, run_now).await?;
        }
        _ => {}
    }
    print(format_args!("{done}."));
    Ok(())
}

/// Saves the edit. Returns the generation that contains it, or `None` if no local worker is running.
async fn store(subject: &RiverHandle, amendments: &[Amendment]) -> Result<Option<i64>, Failure> {
    match subject {
        RiverHandle::Local(local) => {
            let is_running = local.is_running().await;
            let generation = subject.status().await?.observed_generation;
            let changed = local.amend(amendments, &user()).map_err(Error::internal)?;
            Ok(is_running.then_some(generation + i64::from(changed)))
        }
        RiverHandle::Cluster(remote) => {
            let changed_fields = |river: &River| {
                let before = amended(river, &[]);
                let mut after = amended(river, amendments);
                if let Some(fields) = after.as_object_mut() {
                    fields.retain(|name, value| before[name] != *value);
                }
                after
            };
            remote.amend(changed_fields).await.map(Some)
        }
    }
}

/// Polls the status until `is_done`. Fails if the whole River needs a fix, or if its local worker stops.
async fn wait(subject: &RiverHandle, is_done: impl Fn(&RiverStatus) -> bool) -> Outcome {
    loop {
        let status = subject.status().await?;
        if is_done(&status) {
            return Ok(());
        }
        let stored = "The change is saved, but has not taken effect";
        if let RiverHandle::Local(local) = subject
            && !local.is_running().await
        {
            return Err(Failure::Failed(format!("{stored}: the worker has stopped.")));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        let is_stuck = |status: &RiverStatus| status.phase == Some(Phase::Failed);
        if is_stuck(&status) {
            // The change itself may fix the failure, so give it some time.
            tokio::time::sleep(POLL_INTERVAL * 20).await;
            let later = subject.status().await?;
            if let Some(problem) = later.conditions.problem().filter(|_| is_stuck(&later) && !is_done(&later)) {
                return Err(Failure::Failed(format!("{stored}: {problem}")));
            }
        }
    }
}
