//! PostgreSQL into the File Zone: the stream, the snapshots, and the watch on the catalog.

mod capture;
mod catalog;
mod check;
mod choice;
mod drift;
mod history;
mod monitor;
mod naming;
mod point;
mod poll;
mod publication;
mod publication_guard;
mod publishing;
mod reads;
mod removal;
mod restoring;
mod safeguards;
mod shape;
mod slot;
mod snapshot;
mod stream;
mod survey;
mod tracker;
mod unmatched;

use std::sync::Arc;

pub use check::check;
pub use point::Point;
pub use publication_guard::protect_application;
pub use removal::remove;
pub use shape::{Effect, Preview, Shaper, preview};
pub use snapshot::{Locked, Reader};
use tokio::sync::watch;

use crate::{
    model::{Board, Error, Plan, Position, Reason, Result, Stage, Table},
    postgres::{Server, Session, Side, SqlContext, silence_timeout},
    zone::{GenerationState, Zone},
};

/// What the stages on the source's side share.
#[derive(Clone)]
pub struct Source {
    pub plans: watch::Receiver<Arc<Plan>>,
    pub zone: Arc<Zone>,
    pub board: Board,
    pub reads: reads::Reads,
}

impl Source {
    pub fn plan(&self) -> Arc<Plan> {
        self.plans.borrow().clone()
    }

    fn server(&self) -> Result<Server> {
        Server::new(&self.plan().source.connection, Side::Source)
    }

    /// Tells this worker's sessions from its predecessors', and both from a stranger's.
    fn application_name(&self) -> String {
        format!("{}{}", application_prefix(&self.zone), self.zone.epoch())
    }

    /// Capture first makes sure that this is the source that the zone knows.
    fn is_capturing(&self) -> bool {
        let facts = self.board.facts();
        facts.surveyed.is_some() && !facts.errors.contains_key(&Stage::Capture)
    }

    /// Reads the table's log, as long as this generation is to be read.
    fn wanted<T>(&self, table: &Table, read: impl FnOnce(&GenerationState) -> T) -> Result<T> {
        let state = self.zone.state();
        let log =
            state.generation(&table.name, table.generation).filter(|log| log.tracked.is_active() && !log.is_paused());
        log.map(read).ok_or_else(|| snapshot::changed(&table.name))
    }

    async fn connect(&self) -> Result<Session> {
        let session = self.server()?.connect(&self.application_name()).await?;
        // Waiting for one table's lock would hold up the work on the others.
        let impatient = session.batch_execute("SET lock_timeout = '1s'");
        // With it, a statement lets go of its locks when the worker dies. Not every operating system allows it.
        let checks_client = async {
            if session.version() >= 14 {
                session.batch_execute("SET client_connection_check_interval = '1s'").await.ok();
            }
        };
        tokio::join!(impatient, checks_client).0.context(Side::Source, "set up the session")?;
        Ok(session)
    }
}

/// Commits a marker, and returns a position that every earlier commit lies before.
///
/// `pg_current_wal_lsn()` would not do: it can trail commits that did not wait for the disk.
pub async fn mark(plan: &Plan) -> Result<Position> {
    let session = Server::new(&plan.source.connection, Side::Source)?.connect("tailrace").await?;
    session.batch_execute("SET synchronous_commit = local").await.context(Side::Source, "write a marker")?;
    let marker = session.query_one_scalar("SELECT pg_logical_emit_message(true, 'tailrace', '')::text", &[]).await;
    parse_lsn(&marker.map(|text: String| text).context(Side::Source, "write a marker")?)
}

/// What is read after this shows every commit before it.
async fn wal_position(session: &Session) -> Result<Position> {
    let position = session.query_one_scalar::<String, _>("SELECT pg_current_wal_lsn()::text", &[]).await;
    parse_lsn(&position.context(Side::Source, "read the WAL position")?)
}

pub async fn table_names(plan: &Plan) -> Result<Vec<crate::model::TableName>> {
    let session = Server::new(&plan.source.connection, Side::Source)?.connect("tailrace").await?;
    let catalog = catalog::Catalog::list(&session).await.context(Side::Source, "list the tables")?;
    Ok(catalog.classes.into_values().map(|class| class.name).collect())
}

/// Whether a worker of this zone is at work on the source. One that has just ended is given a moment to disappear.
pub async fn has_running_worker(plan: &Plan, zone: &Zone) -> Result<bool> {
    let session = Server::new(&plan.source.connection, Side::Source)?.connect("tailrace").await?;
    // A worker asks for the slot's position every second. Another role's sessions do not show their times.
    let working = "
        SELECT FROM pg_stat_activity
        WHERE strpos(application_name, $1) = 1 AND coalesce(state_change > now() - interval '10 seconds', true)
          AND backend_type IS DISTINCT FROM 'walsender'";
    for _ in 0..20 {
        if session.execute(working, &[&application_prefix(zone)]).await.context(Side::Source, "look for a worker")? == 0
        {
            return Ok(false);
        }
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    Ok(true)
}

/// As in [`Table::source`]. None if the role may not ask.
pub async fn identify(session: &Session, side: Side) -> Result<Option<String>> {
    let identity = "SELECT concat(system_identifier, '/', current_database()) FROM pg_control_system()";
    match session.query_one_scalar(identity, &[]).await.context(side, "identify the database") {
        Err(error) if error.reason == Reason::PermissionDenied => Ok(None),
        identity => identity.map(Some),
    }
}

fn application_prefix(zone: &Zone) -> String {
    format!("tailrace {} ", zone.state().zone)
}

/// The name of the slot and of the publication, unless the spec gives another.
fn default_name(plan: &Plan) -> String {
    format!("tailrace_{}", plan.id.replace('-', "_"))
}

fn parse_lsn(text: &str) -> Result<Position> {
    text.parse().map_err(garbled)
}

fn garbled(what: impl std::fmt::Display) -> Error {
    let remedy = "Check that the host and port are PostgreSQL's own, with nothing in between.";
    Error::new(Reason::ProtocolViolation, format!("The source's answer cannot be read: {what}"), remedy)
}

fn silent() -> Error {
    let cause = format!("The source has not answered for {}", humantime::format_duration(silence_timeout()));
    Error::new(Reason::Unreachable, cause, "Tailrace connects again. If this lasts, check the network to the source.")
}

/// For work that never rightly takes long, and so need not wait for the connection's watchdog.
async fn unless_silent<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(silence_timeout(), work).await.map_err(|_| silent())?
}
