//! Finding where the stream goes on, and never resuming across a gap.
//!
//! PostgreSQL starts a stream at the slot's position without a word if that is later than the one asked for. So the
//! slot, the server and its timeline are compared with what the zone remembers, before every start.

use std::time::Duration;

use super::{
    RunningPostgres, application_prefix, parse_lsn, protocol_error,
    publication::Publication,
    publishing,
    snapshot::{ExportedSnapshot, create_slot},
    teardown::drop_statement,
};
use crate::{
    model::{Error, OnSlotLost, Plan, Position, Reason, Result},
    postgres::{ReplicationConnection, Session, Side, SqlContext, ident, literal},
    source::first_order,
    zone::{BatchDraft, Entry, StreamOrigin, Zone},
};

pub struct Slot {
    /// A logical slot of pgoutput in this database.
    pub suitable: bool,
    invalidated: bool,
    /// None while it is being made.
    confirmed: Option<Position>,
    /// The process that uses it, and its application.
    pub holder: Option<(i32, String)>,
}

/// The server as it is now.
struct Present {
    system: String,
    timeline: u32,
    position: Position,
    database: String,
    /// Where the timeline that the zone remembers ended, if the present one descends from it.
    fork: Option<Position>,
    /// As in [`Origin::started`].
    started: String,
    /// Where the WAL ended when the server started, if it had to recover.
    recovered_to: Option<Position>,
}

pub fn name(plan: &Plan) -> String {
    plan.source.slot.clone().unwrap_or_else(|| super::default_name(plan))
}

/// Returns the position to stream from.
pub(super) async fn open(
    source: &RunningPostgres,
    session: &Session,
    replication: &mut ReplicationConnection,
    publication: &Publication,
) -> Result<Position> {
    let (plan, zone) = (source.plan(), &source.zone);
    let name = name(&plan);
    let (known, captured, is_new_zone) = {
        let state = zone.state();
        (state.origin.clone(), state.captured, state.tables.is_empty())
    };
    end_predecessors(session, zone).await?;
    let mut slot = Slot::read_when_free(session, &name, Some(zone)).await?;
    let present = Present::read(session, replication, known.as_ref()).await?;
    let owned_before = known.as_ref().is_some_and(|known| known.slot == name && known.owns_slot);
    let was_in_use = publication.ours && publication.tables().next().is_some();
    let origin = StreamOrigin {
        system: present.system.clone(),
        timeline: present.timeline,
        database: present.database.clone(),
        owns_slot: owned_before || slot.is_none() || plan.source.slot.is_none(),
        slot: name.clone(),
        publication_version: publication.version,
        publication: Some(publication.name.clone()),
        started: Some(present.started.clone()),
        follows_lost_zone: known.as_ref().map_or(is_new_zone && was_in_use, |known| known.follows_lost_zone),
    };

    if let Some((known, captured)) = known.as_ref().zip(captured) {
        let given_up = zone.state().slot_dropped_for_budget || source.slot.borrow().was_dropped_for_budget;
        let why = match gap(known, captured, &present, &name, slot.as_ref()) {
            Some(gap) if plan.source.on_slot_lost == OnSlotLost::Stop && !given_up => return Err(lost(&gap)),
            Some(gap) => gap,
            None if known.publication_version != publication.version => {
                format!("The publication {} was altered or made anew", publication.name)
            }
            None => {
                if *known != origin {
                    zone.commit(BatchDraft::of([Entry::Origin(origin)])).await?;
                }
                return Ok(captured);
            }
        };
        source.status.activity.warn("Resnapshot", format!("{why}, so every table is loaded again."));
    }

    // Polled tables go on, unless the source may be another than they were read from.
    let cut = if known.is_some() && captured.is_some() { Entry::StreamReset } else { Entry::LogReadingStopped };
    if let Some(known) = &known {
        clear_away(source, session, known, &origin).await?;
    }
    if let Some(unusable) = slot.take_if(|slot| slot.invalidated || !slot.suitable) {
        if !(origin.owns_slot && unusable.suitable) {
            let cause = format!(
                "The slot {name} is invalidated, or is not a pgoutput slot of this database, and Tailrace did not make it"
            );
            return Err(Error::new(
                Reason::SlotLost,
                cause,
                "Drop it with pg_drop_replication_slot(), or name another in source.postgres.slot.",
            ));
        }
        remove(session, &name, Some(zone)).await?;
    }
    // Recorded first, so that a slot is never made without the zone knowing whose it is.
    zone.commit(BatchDraft::of([cut, Entry::Origin(origin)])).await?;
    source.slot.send_modify(|slot| slot.was_dropped_for_budget = false);
    let start = if slot.is_some() {
        // What it holds may be older than the publication, which pgoutput cannot decode.
        ExportedSnapshot::aligned_with_log(source).await?.position
    } else {
        let options = if session.version() >= 17 { "(SNAPSHOT 'nothing', FAILOVER)" } else { "NOEXPORT_SNAPSHOT" };
        let command = format!("CREATE_REPLICATION_SLOT {} LOGICAL pgoutput {options}", ident(&name));
        create_slot(&source.status, session, replication, &command).await?.0
    };
    let next_order = first_order(&zone.state());
    zone.commit(BatchDraft::of([Entry::Captured { position: start, next_order }])).await?;
    Ok(start)
}

/// Removes the slot and the publication that the River no longer uses, or names what is out of reach.
async fn clear_away(source: &RunningPostgres, session: &Session, old: &StreamOrigin, new: &StreamOrigin) -> Result<()> {
    if old.owns_slot && old.system != new.system {
        let message = format!(
            "The source is another server now. If the earlier one still runs, its slot {} holds WAL until you run there: {}",
            old.slot,
            drop_statement(&old.slot)
        );
        source.status.activity.warn("SlotLeftBehind", message);
    } else if old.owns_slot && old.slot != new.slot {
        remove(session, &old.slot, Some(&source.zone)).await?;
    }
    match old.publication.as_ref().filter(|_| old.publication != new.publication) {
        Some(name) => publishing::drop_own(session, name, &source.plan().id).await,
        None => Ok(()),
    }
}

/// Moves a slot that nothing streams from, so that the source can forget what lies before the position.
pub async fn advance(session: &Session, name: &str, publication: &str, position: Position) -> Result<()> {
    let (name, position) = (literal(name), literal(&position.to_string()));
    let call = match session.version() {
        11.. => format!("pg_replication_slot_advance({name}, {position})"),
        _ => format!(
            "pg_logical_slot_get_binary_changes({name}, {position}, NULL, 'proto_version', '1', 'publication_names', {})",
            literal(&ident(publication))
        ),
    };
    // Twice, since the restart position moves only over WAL that was confirmed before. Whoever reads next decodes
    // everything after that position, which costs far more than passing over it here.
    let advance = format!("SELECT count(*) FROM {call}");
    session.batch_execute(&advance).await.context(Side::Source, "advance the slot")?;
    session.batch_execute(&advance).await.context(Side::Source, "advance the slot")
}

/// Why the stream cannot go on from `captured`, if it cannot.
fn gap(known: &StreamOrigin, captured: Position, present: &Present, name: &str, slot: Option<&Slot>) -> Option<String> {
    let same_history = present.timeline == known.timeline || present.fork.is_some_and(|fork| fork >= captured);
    // A disk snapshot has the same timeline, and may have written past `captured` since it was put back.
    let has_restarted = known.started.as_ref().is_some_and(|started| *started != present.started);
    let has_lost_wal = has_restarted && present.recovered_to.is_some_and(|end| end < captured);
    Some(match slot {
        _ if (&present.system, &present.database) != (&known.system, &known.database) => {
            "The source is another database than before".into()
        }
        _ if !same_history || has_lost_wal || present.position < captured => {
            format!("The source has gone back to before {captured}, by a failover or a restore")
        }
        _ if known.slot != name => format!("The slot was {}, and is now {name}", known.slot),
        None => format!("The slot {name} is gone"),
        Some(slot) if slot.invalidated || !slot.suitable => format!("The slot {name} is invalidated"),
        Some(Slot { confirmed: Some(confirmed), .. }) if *confirmed <= captured => return None,
        Some(_) => format!("The slot {name} was made anew, or was moved past {captured} by someone else"),
    })
}

fn lost(gap: &str) -> Error {
    let remedy = "Set source.postgres.onSlotLost to Resnapshot to copy every table again.";
    Error::new(Reason::SlotLost, format!("{gap}, so changes may be missing"), remedy)
}

/// Drops the slot if it is there. It ends a process that uses it only if that works for this zone.
pub async fn remove(session: &Session, name: &str, zone: Option<&Zone>) -> Result<()> {
    if Slot::read_when_free(session, name, zone).await?.is_some() {
        let dropped = session.execute("SELECT pg_drop_replication_slot($1::text::name)", &[&name]).await;
        dropped.context(Side::Source, &format!("drop the slot {name}"))?;
    }
    Ok(())
}

/// A frozen worker's sessions would hold locks, temporary slots and old row versions for good.
pub async fn end_predecessors(session: &Session, zone: &Zone) -> Result<()> {
    let end = "
        SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE usename = session_user AND substring(application_name FROM '^' || $1 || '(\\d+)$')::int8 < $2";
    let ended = session.execute(end, &[&application_prefix(zone), &(zone.epoch() as i64)]).await;
    ended.map(drop).context(Side::Source, "end an earlier worker's sessions")
}

impl Slot {
    pub async fn read(session: &Session, name: &str) -> Result<Option<Self>> {
        let slot = "
            SELECT coalesce(s.plugin = 'pgoutput' AND s.database = current_database(), false),
                   j @> '{\"wal_status\": \"lost\"}' OR j ->> 'invalidation_reason' IS NOT NULL,
                   s.confirmed_flush_lsn::text, s.active_pid, coalesce(a.application_name, '')
            FROM pg_replication_slots s LEFT JOIN pg_stat_activity a ON a.pid = s.active_pid, to_jsonb(s) j
            WHERE s.slot_name = $1::text";
        let read = async {
            let Some(row) = session.query_opt(slot, &[&name]).await? else { return Ok(None) };
            Ok::<_, tokio_postgres::Error>(Some(Self {
                suitable: row.try_get(0)?,
                invalidated: row.try_get(1)?,
                confirmed: row.try_get::<_, Option<&str>>(2)?.and_then(|text| text.parse().ok()),
                holder: row.try_get::<_, Option<i32>>(3)?.zip(row.try_get(4)?),
            }))
        };
        read.await.context(Side::Source, "read the slot")
    }

    async fn read_when_free(session: &Session, name: &str, zone: Option<&Zone>) -> Result<Option<Self>> {
        let mut patience = 100;
        loop {
            let slot = Self::read(session, name).await?;
            let Some((pid, application)) = slot.as_ref().and_then(|slot| slot.holder.as_ref()) else { return Ok(slot) };
            let epoch = |zone: &Zone| application.strip_prefix(&application_prefix(zone))?.parse::<u64>().ok();
            let ours = zone.is_some_and(|zone| epoch(zone).is_some_and(|epoch| epoch <= zone.epoch()));
            // One that is just ending has no application any more, so a stranger too gets a moment.
            patience -= if ours { 1 } else { 10 };
            if patience < 0 {
                return Err(Error::new(
                    Reason::SlotActive,
                    format!("The slot {name} is in use by process {pid} of the application {application:?}"),
                    "Tailrace waits for it. Stop that process, or give this River another id or slot.",
                ));
            }
            if ours {
                session
                    .execute("SELECT pg_terminate_backend($1)", &[pid])
                    .await
                    .context(Side::Source, "free the slot")?;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

impl Present {
    async fn read(
        session: &Session,
        replication: &mut ReplicationConnection,
        known: Option<&StreamOrigin>,
    ) -> Result<Self> {
        let answer = replication.query("IDENTIFY_SYSTEM").await?;
        let Some([Some(system), Some(timeline), Some(position), Some(database)]) = answer.first().map(Vec::as_slice)
        else {
            return Err(protocol_error("IDENTIFY_SYSTEM gave no identity"));
        };
        let timeline = timeline.parse().map_err(protocol_error)?;
        let mut fork = None;
        if let Some(known) = known.filter(|known| known.system == *system && known.timeline < timeline) {
            let history = replication.query(&format!("TIMELINE_HISTORY {timeline}")).await?;
            let lines = history.first().and_then(|row| row.get(1)?.as_deref()).unwrap_or_default().lines();
            fork = lines
                .filter_map(|line| {
                    line.strip_prefix(&format!("{}\t", known.timeline))?.split('\t').next()?.parse().ok()
                })
                .next();
        }
        const WHAT: &str = "ask how the server started";
        let started = session
            .query_one_scalar("SELECT pg_postmaster_start_time()::text", &[])
            .await
            .context(Side::Source, WHAT)?;
        let recovered_to =
            session.query_one_scalar::<Option<String>, _>("SELECT pg_last_wal_replay_lsn()::text", &[]).await;
        let recovered_to = match recovered_to.context(Side::Source, WHAT) {
            // Not every provider offers the function.
            Err(error) if matches!(error.reason, Reason::StatementFailed | Reason::PermissionDenied) => None,
            answer => answer?.as_deref().map(parse_lsn).transpose()?,
        };
        Ok(Self {
            system: system.clone(),
            timeline,
            position: parse_lsn(position)?,
            database: database.clone(),
            fork,
            started,
            recovered_to,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn has_gap(timeline: u32, fork: Option<u64>, position: u64, confirmed: u64) -> bool {
        let known = StreamOrigin {
            system: "1".into(),
            timeline: 1,
            database: "d".into(),
            slot: "s".into(),
            owns_slot: true,
            publication_version: 1,
            publication: None,
            follows_lost_zone: false,
            started: None,
        };
        let present = Present {
            system: "1".into(),
            timeline,
            position: Position(position),
            database: "d".into(),
            fork: fork.map(Position),
            started: "now".into(),
            recovered_to: None,
        };
        let slot = Slot { suitable: true, invalidated: false, confirmed: Some(Position(confirmed)), holder: None };
        gap(&known, Position(100), &present, "s", Some(&slot)).is_some()
    }

    #[test]
    fn goes_on_only_where_nothing_can_be_missing() {
        assert!(!has_gap(1, None, 200, 90), "a slot behind the zone");
        assert!(!has_gap(2, Some(100), 200, 100), "a standby that had everything");
        assert!(has_gap(1, None, 200, 101), "a slot beyond the zone");
        assert!(has_gap(2, Some(99), 200, 90), "a standby that was behind");
        assert!(has_gap(2, None, 200, 90), "another line of history");
        assert!(has_gap(1, None, 99, 90), "a restored copy");
    }
}
