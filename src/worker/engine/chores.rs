//! What is done to a River once: checking it, and tearing it down.

use std::{path::Path, sync::Arc, time::Duration};

use super::catch_up::{check_going, is_loaded};
use crate::{
    api::Problem,
    load::{Gate, Loader},
    model::{
        Activity, Board, Connection, Connector, DeletionPolicy, Error, Finding, Location, Plan, Reason, Result,
        Severity, ZonePlan,
    },
    postgres::{Explain, Server, Side},
    source, storage, target,
    worker::{PlannedTable, preview},
    zone::{ActivityLog, Draft, Entry, Zone},
};

/// What `tailrace check` prints.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct Checked {
    pub findings: Vec<(String, Result<String, Problem>)>,
    pub tables: Vec<PlannedTable>,
}

pub async fn checked(plan: &Plan, with_tables: bool) -> Checked {
    let findings = check(plan).await;
    let calculates = plan.tables.iter().flat_map(|table| &table.shape.columns).any(|rule| rule.expression.is_some());
    let (mut tables, refused) = if with_tables || calculates { preview(plan).await } else { Default::default() };
    tables.retain(|_| with_tables);
    let finding = |Finding { subject, outcome }| (subject, outcome.map_err(|error| (&error).into()));
    Checked { findings: findings.into_iter().chain(refused).map(finding).collect(), tables }
}

/// Tries source, zone and target, and changes nothing.
async fn check(plan: &Plan) -> Vec<Finding> {
    let mut findings = source::check(plan).await;
    findings.push(Finding { subject: "file zone".into(), outcome: check_zone(&plan.zone).await });
    let target = async {
        check_apart(plan).await?;
        target::connect(&plan.target.connector).await?.check(plan.target.schema.as_deref()).await
    };
    findings.push(Finding { subject: "target".into(), outcome: target.await });
    findings
}

/// A real login and write check, and the same for a custom zone.
pub async fn check_target(connector: &Connector, zone: Option<&ZonePlan>) -> Result<()> {
    target::connect(connector).await?.check(None).await?;
    match zone {
        Some(zone) => check_zone(zone).await.map(drop),
        None => Ok(()),
    }
}

async fn check_zone(zone: &ZonePlan) -> Result<String> {
    let Location::Folder(folder) = &zone.location else {
        let store = storage::open(&zone.location, ".check")?;
        return store.probe().await.map(|()| "writable, and refuses a second create".into());
    };
    // Probing would make the folder, so ask the nearest one that exists.
    let nearest = folder.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."));
    rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK)
        .map(|()| format!("{} is writable", folder.display()))
        .map_err(|error| {
            Error::new(
                Reason::ZoneRefused,
                format!("{} is not writable: {error}", nearest.display()),
                "Choose another folder, or let this user write there.",
            )
        })
}

/// Refuses a River that would write to the tables it reads. A server that cannot be reached is left to its own stage.
pub(super) async fn check_apart(plan: &Plan) -> Result<()> {
    let Some(target) = plan.target.connector.postgres() else { return Ok(()) };
    let schemas = plan.tables.iter().filter_map(|rule| rule.target_schema.as_ref()).chain(&plan.target.schema);
    let is_read =
        |schema: &String| plan.tables.iter().any(|rule| rule.skip != Some(true) && rule.pattern.matches_schema(schema));
    let every_rule_has_one = plan.tables.iter().all(|rule| rule.target_schema.is_some() || rule.skip == Some(true));
    if !schemas.into_iter().any(is_read) && (plan.target.schema.is_some() || every_rule_has_one) {
        return Ok(());
    }
    let database = async |connection: &Connection, side| {
        let session = Server::new(connection, side)?.connect("tailrace").await?;
        let identity = "SELECT concat(pg_postmaster_start_time(), ' ', current_database())";
        session.query_one_scalar::<String, _>(identity, &[]).await.doing(side, "identify the database")
    };
    let both =
        async { tokio::try_join!(database(&plan.source.connection, Side::Source), database(target, Side::Target)) };
    match tokio::time::timeout(Duration::from_secs(5), both).await {
        Ok(Ok((source, target))) if source == target => Err(Error::new(
            Reason::InvalidSpec,
            "The source and the target are one database, and the River would load into a schema that it reads",
            "Set target.schema to a schema that no entry of tables matches.",
        )),
        _ => Ok(()),
    }
}

/// Loads what is captured, then removes what the policy says. Fences a worker that still runs.
pub async fn teardown(plan: &Plan, policy: DeletionPolicy) -> Result<()> {
    let store = storage::open(&plan.zone.location, &plan.id)?;
    let zone = match Zone::exists(&store).await {
        Ok(true) => Zone::claim(store.clone()).await.map(|zone| Some(Arc::new(zone))),
        other => other.map(|_| None),
    };
    let loaded = match &zone {
        Ok(Some(zone)) => last_load(plan, zone, policy).await,
        // Deleting the River is the way out of a zone that cannot be read.
        Err(error) if error.reason == Reason::ZoneDamaged => Ok(()),
        other => other.as_ref().map(drop).map_err(Error::clone),
    };
    if matches!(zone, Ok(Some(_))) && loaded.is_ok() {
        let deleted =
            Activity::new(Severity::High, "Deleted", format!("Deleted the River, with the policy {policy:?}."));
        // A full zone must not keep the slot alive.
        ActivityLog::new(store.clone()).append(&[deleted]).await.unwrap_or_else(|error| tracing::warn!("{error}"));
    }
    if policy == DeletionPolicy::Retain {
        return loaded;
    }
    // Whatever became of the load, what is captured is safe in the zone, and the slot must not fill the source's disk.
    let zone = zone.ok().flatten();
    source::remove(plan, zone.as_deref()).await?;
    if let Some(zone) = &zone {
        zone.commit(Draft::of([Entry::Severed])).await?;
    }
    loaded?;
    if plan.zone.managed { store.remove_all().await } else { Ok(()) }
}

async fn last_load(plan: &Plan, zone: &Arc<Zone>, policy: DeletionPolicy) -> Result<()> {
    if zone.state().tables.is_empty() {
        return Ok(());
    }
    let loader = Loader::new(Arc::new(plan.clone()), zone.clone(), Board::default(), Gate::default());
    let _whatever_the_schedule = loader.gate.urge(&[]);
    let drained = async {
        loop {
            {
                let (state, facts) = (zone.state(), loader.board.facts());
                let captured = state.captured.unwrap_or_default();
                let can_load = |log: &&crate::zone::TableLog| {
                    let reloading = loader.board.requests().borrow().reloads.contains_key(&log.table().name);
                    !reloading
                        && log
                            .snapshot
                            .as_ref()
                            .is_some_and(|snapshot| snapshot.done.is_some() && snapshot.point <= captured)
                };
                check_going(&facts, false)?;
                if facts.loaded_batch >= Some(state.head)
                    && state.tables.values().filter(can_load).all(|log| is_loaded(log, &facts, captured))
                {
                    return Ok(());
                }
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        failed = loader.run() => failed?,
        drained = drained => drained?,
    }
    if policy == DeletionPolicy::Delete { loader.abandon_snapshots().await } else { Ok(()) }
}
