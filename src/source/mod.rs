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
mod removal;
mod shape;
mod slot;
mod snapshot;
mod stream;
mod survey;
mod tracker;

use std::sync::Arc;

pub use check::check;
pub use point::Point;
pub use removal::remove;
pub use shape::{Shaper, preview};
pub use snapshot::{Locked, Reader};
use tokio::sync::watch;

use crate::{
    model::{Board, Error, Lsn, Plan, Reason, Result, Stage, Table},
    postgres::{Explain, Server, Session, Side, silence},
    zone::{TableLog, Zone},
};

/// What the stages on the source's side share.
#[derive(Clone)]
pub struct Source {
    pub plans: watch::Receiver<Arc<Plan>>,
    pub zone: Arc<Zone>,
    pub board: Board,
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
    fn wanted<T>(&self, table: &Table, read: impl FnOnce(&TableLog) -> T) -> Result<T> {
        let state = self.zone.state();
        let log = state.log(&table.name, table.generation).filter(|log| log.followed.is_active() && !log.is_paused());
        log.map(read).ok_or_else(|| snapshot::changed(&table.name))
    }

    async fn connect(&self) -> Result<Session> {
        self.server()?.connect(&self.application_name()).await
    }
}

/// Commits a marker, and returns a position that every earlier commit lies before.
///
/// `pg_current_wal_lsn()` would not do: it can trail commits that did not wait for the disk.
pub async fn mark(plan: &Plan) -> Result<Lsn> {
    let session = Server::new(&plan.source.connection, Side::Source)?.connect("tailrace").await?;
    session.batch_execute("SET synchronous_commit = local").await.doing(Side::Source, "write a marker")?;
    let marker = session.query_one_scalar("SELECT pg_logical_emit_message(true, 'tailrace', '')::text", &[]).await;
    parse_lsn(&marker.map(|text: String| text).doing(Side::Source, "write a marker")?)
}

/// What is read after this shows every commit before it.
async fn wal_position(session: &Session) -> Result<Lsn> {
    let position = session.query_one_scalar::<String, _>("SELECT pg_current_wal_lsn()::text", &[]).await;
    parse_lsn(&position.doing(Side::Source, "read the WAL position")?)
}

pub async fn table_names(plan: &Plan) -> Result<Vec<crate::model::TableName>> {
    let session = Server::new(&plan.source.connection, Side::Source)?.connect("tailrace").await?;
    let catalog = catalog::Catalog::list(&session).await.doing(Side::Source, "list the tables")?;
    Ok(catalog.classes.into_values().map(|class| class.name).collect())
}

fn application_prefix(zone: &Zone) -> String {
    format!("tailrace {} ", zone.state().zone)
}

/// The name of the slot and of the publication, unless the spec gives another.
fn default_name(plan: &Plan) -> String {
    format!("tailrace_{}", plan.id.replace('-', "_"))
}

fn parse_lsn(text: &str) -> Result<Lsn> {
    text.parse().map_err(garbled)
}

fn garbled(what: impl std::fmt::Display) -> Error {
    let remedy = "Check that the host and port are PostgreSQL's own, with nothing in between.";
    Error::new(Reason::ProtocolViolation, format!("The source's answer cannot be read: {what}"), remedy)
}

fn silent() -> Error {
    let cause = format!("The source has not answered for {}", humantime::format_duration(silence()));
    Error::new(Reason::Unreachable, cause, "Tailrace connects again. If this lasts, check the network to the source.")
}

/// For work that never rightly takes long, and so need not wait for the connection's watchdog.
async fn unless_silent<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(silence(), work).await.map_err(|_| silent())?
}
