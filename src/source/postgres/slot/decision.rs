//! Decides whether the stream may resume where the File Zone ends. No I/O.
//!
//! The stream must never resume across a gap. Asking the server for the zone's position is not enough: if the slot is
//! further on, PostgreSQL starts there without an error. So before every start, the slot, the server and its timeline
//! are compared with what the zone has recorded.

use super::{ServerState, Slot};
use crate::{
    model::{Error, OnSlotLost, Position, Reason},
    zone::StreamOrigin,
};

pub struct Situation<'a> {
    /// Where the zone's changes came from, and how far they go. None if nothing has been streamed into it.
    pub recorded: Option<(&'a StreamOrigin, Position)>,
    pub server: &'a ServerState,
    pub slot_name: &'a str,
    /// None if the source has no slot of that name.
    pub slot: Option<&'a Slot>,
    pub publication_name: &'a str,
    pub publication_version: u32,
    pub on_slot_lost: OnSlotLost,
    /// Tailrace itself dropped the slot, so its loss needs no decision by the user.
    pub was_dropped_for_budget: bool,
}

pub enum Decision {
    /// There is no earlier stream to resume.
    Start,
    Resume(Position),
    /// Start a new stream and resync every table. The text says what happened.
    Resync(String),
    /// Changes may be missing, and the spec does not allow a resync.
    Stop(Error),
}

pub fn decide(situation: &Situation) -> Decision {
    let Some((origin, captured)) = situation.recorded else { return Decision::Start };
    let may_resync = situation.on_slot_lost != OnSlotLost::Stop || situation.was_dropped_for_budget;
    match server_gap(origin, captured, situation.server).or_else(|| slot_gap(origin, captured, situation)) {
        Some(gap) if may_resync => Decision::Resync(gap),
        Some(gap) => {
            let remedy = "Set source.postgres.onSlotLost to Resnapshot to resync every table.";
            Decision::Stop(Error::new(Reason::SlotLost, format!("{gap}, so changes may be missing"), remedy))
        }
        None if origin.publication_version != situation.publication_version => {
            Decision::Resync(format!("The publication {} was altered or recreated", situation.publication_name))
        }
        None => Decision::Resume(captured),
    }
}

/// Says why the server's WAL does not continue from `captured`, if it does not.
fn server_gap(origin: &StreamOrigin, captured: Position, server: &ServerState) -> Option<String> {
    if server.system != origin.system || server.database != origin.database {
        return Some("The source is a different database than before".into());
    }
    let has_same_history = server.timeline == origin.timeline || server.fork.is_some_and(|fork| fork >= captured);
    // A server that was restored from a disk snapshot keeps its timeline, and may have written past `captured` since.
    let has_restarted = origin.server_start_time.as_ref().is_some_and(|started| *started != server.started);
    let has_lost_wal = has_restarted && server.recovered_to.is_some_and(|end| end < captured);
    (!has_same_history || has_lost_wal || server.position < captured)
        .then(|| format!("The source has gone back to before {captured}, after a failover or a restore"))
}

/// Says why the slot cannot send every change after `captured`, if it cannot.
fn slot_gap(origin: &StreamOrigin, captured: Position, situation: &Situation) -> Option<String> {
    let name = situation.slot_name;
    if origin.slot != name {
        return Some(format!("The River's slot was changed from {} to {name}", origin.slot));
    }
    match situation.slot {
        None => Some(format!("The slot {name} is gone")),
        Some(slot) if slot.invalidated || !slot.suitable => Some(format!("The slot {name} is invalidated")),
        Some(slot) if slot.confirmed.is_some_and(|confirmed| confirmed <= captured) => None,
        Some(_) => Some(format!("The slot {name} was recreated, or was moved past {captured} by someone else")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPTURED: Position = Position(100);

    fn origin() -> StreamOrigin {
        StreamOrigin {
            system: "1".into(),
            timeline: 1,
            database: "d".into(),
            slot: "s".into(),
            owns_slot: true,
            publication_version: 1,
            publication: None,
            follows_lost_zone: false,
            server_start_time: Some("monday".into()),
        }
    }

    fn server() -> ServerState {
        ServerState {
            system: "1".into(),
            timeline: 1,
            position: Position(200),
            database: "d".into(),
            fork: None,
            started: "monday".into(),
            recovered_to: None,
        }
    }

    fn slot(confirmed: u64) -> Slot {
        Slot { suitable: true, invalidated: false, confirmed: Some(Position(confirmed)), holder: None }
    }

    fn situation<'a>(origin: &'a StreamOrigin, server: &'a ServerState, slot: &'a Slot) -> Situation<'a> {
        Situation {
            recorded: Some((origin, CAPTURED)),
            server,
            slot_name: "s",
            slot: Some(slot),
            publication_name: "p",
            publication_version: 1,
            on_slot_lost: OnSlotLost::Stop,
            was_dropped_for_budget: false,
        }
    }

    fn resumes(server: ServerState, slot: Slot) -> bool {
        matches!(decide(&situation(&origin(), &server, &slot)), Decision::Resume(CAPTURED))
    }

    #[test]
    fn the_stream_resumes_only_where_nothing_can_be_missing() {
        let promoted = |fork: Option<u64>| ServerState { timeline: 2, fork: fork.map(Position), ..server() };
        let recovered = |end| ServerState { started: "tuesday".into(), recovered_to: Some(Position(end)), ..server() };
        assert!(resumes(server(), slot(90)), "a slot behind the zone");
        assert!(resumes(promoted(Some(100)), slot(100)), "a standby that had everything");
        assert!(resumes(recovered(100), slot(90)), "a crash that lost nothing");
        assert!(!resumes(server(), slot(101)), "a slot beyond the zone");
        assert!(!resumes(server(), Slot { invalidated: true, ..slot(90) }), "an invalidated slot");
        assert!(!resumes(promoted(Some(99)), slot(90)), "a standby that was behind");
        assert!(!resumes(promoted(None), slot(90)), "another line of history");
        assert!(!resumes(ServerState { position: Position(99), ..server() }, slot(90)), "a restored copy");
        assert!(!resumes(recovered(99), slot(90)), "a disk snapshot that has written past the zone since");
        assert!(!resumes(ServerState { system: "2".into(), ..server() }, slot(90)), "another server");
    }

    #[test]
    fn a_lost_slot_stops_the_river_unless_the_spec_or_the_wal_budget_allows_a_resync() {
        let (origin, server, slot) = (origin(), server(), slot(90));
        let lost = || Situation { slot: None, ..situation(&origin, &server, &slot) };
        assert!(matches!(decide(&lost()), Decision::Stop(error) if error.reason == Reason::SlotLost));
        assert!(matches!(decide(&Situation { on_slot_lost: OnSlotLost::Resnapshot, ..lost() }), Decision::Resync(_)));
        assert!(matches!(decide(&Situation { was_dropped_for_budget: true, ..lost() }), Decision::Resync(_)));
        assert!(matches!(decide(&Situation { recorded: None, ..lost() }), Decision::Start));
    }

    #[test]
    fn an_altered_publication_resyncs_even_where_a_lost_slot_would_stop() {
        let (origin, server, slot) = (origin(), server(), slot(90));
        let altered = Situation { publication_version: 2, ..situation(&origin, &server, &slot) };
        assert!(matches!(decide(&altered), Decision::Resync(why) if why.contains("publication p")));
    }
}
