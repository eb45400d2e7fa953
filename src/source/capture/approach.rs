//! When capture must connect anew, and how it then reads the slot.
//!
//! The server ends the stream at a row that it cannot send, and would do so each time. So capture first commits all that
//! comes before that transaction, and then reads it alone, with its text unconverted. Only the tables that it has
//! touched with more than ASCII are reloaded. If that fails too, nothing shows which tables it changed, and all are.

use std::time::Duration;

use tokio::time::Instant;

use super::Capture;
use crate::{
    model::{Error, Position, Result, testing},
    postgres::Replication,
    source::slot,
    zone::{BatchDraft, Entry},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Approach {
    /// A backlog in rounds, and then the stream.
    Usual,
    /// The backlog has a large row.
    StreamOnly,
    /// Up to the transaction that commits here, which the server could not send.
    UpTo(Position),
    /// That transaction alone.
    Through(Position),
}

/// While the stream may not confirm the slot, capture disconnects now and then to advance it by SQL.
pub struct WalRelease {
    connected: Instant,
    advanced_to: Position,
    due: Option<Instant>,
}

impl WalRelease {
    pub fn new(advanced_to: Position) -> Self {
        Self { connected: Instant::now(), advanced_to, due: None }
    }

    fn is_due(&mut self, committed: Position, is_asked: bool) -> bool {
        if committed == self.advanced_to {
            return false;
        }
        // A new connection decodes all WAL since the oldest open transaction again, which must stay a small share.
        let rest = (self.connected.elapsed() * 10).clamp(Duration::from_secs(30), Duration::from_secs(3600));
        let due = *self.due.get_or_insert(self.connected + testing::interval("WAL_RELEASE_MS", rest));
        is_asked || Instant::now() >= due
    }
}

impl Capture {
    /// What is not committed by now is read again.
    pub(super) fn begin_anew<T>(&mut self, approach: Approach) -> Result<T> {
        self.next_approach = Some(approach);
        Err(Error::internal("capture must begin anew"))
    }

    pub(super) async fn prepare_stream(
        &mut self,
        replication: &mut Replication,
        slot: &str,
        publication: &str,
    ) -> Result<()> {
        self.source.measure(&self.session).await?;
        let is_behind = self.source.board.facts().confirmed.is_some_and(|confirmed| confirmed < self.committed);
        if is_behind && !self.source.board.facts().may_confirm() {
            slot::advance(&self.session, slot, publication, self.committed).await?;
        }
        // The server would take another name for the publication's, and send nothing.
        if matches!(self.approach, Approach::Through(_)) && publication.is_ascii() {
            replication.query("SET client_encoding = 'SQL_ASCII'").await?;
            self.decoder.is_unconverted = true;
        }
        Ok(())
    }

    pub(super) async fn release_wal_if_due(&mut self, release: &mut WalRelease) -> Result<()> {
        let board = &self.source.board;
        let is_asked = board.requests().borrow().release_wal;
        if self.decoder.in_transaction() || board.facts().may_confirm() || !release.is_due(self.committed, is_asked) {
            return Ok(());
        }
        board.requests().send_modify(|requests| requests.release_wal = false);
        self.commit_and_begin_anew(Approach::Usual).await
    }

    /// To be called after each message.
    pub(super) async fn mind_obstacle(&mut self) -> Result<()> {
        match (self.approach, self.decoder.commit_position()) {
            (Approach::UpTo(obstacle), Some(commit)) if commit >= obstacle => {
                self.commit_and_begin_anew(Approach::Through(obstacle)).await
            }
            (Approach::Through(obstacle), None) if self.decoder.reached > obstacle => {
                self.commit_and_begin_anew(Approach::Usual).await
            }
            _ => Ok(()),
        }
    }

    /// `error` says that the server cannot send a row.
    pub(super) async fn get_around(&mut self, error: Error) -> Result<()> {
        let Some(commit) = self.decoder.commit_position() else { return Err(error) };
        self.writer.finish().await?;
        if self.approach != Approach::Through(commit) {
            tracing::info!("{}", error.cause);
            return self.begin_anew(Approach::UpTo(commit));
        }
        self.source.zone.commit(BatchDraft::of([Entry::StreamReset])).await?;
        let message = format!(
            "{}. The source cannot send the transaction at {commit}, so it is passed over and every table is loaded again.",
            error.cause
        );
        self.source.board.alert("Resnapshot", message);
        self.begin_anew(Approach::Usual)
    }

    async fn commit_and_begin_anew(&mut self, approach: Approach) -> Result<()> {
        Box::pin(self.commit()).await?;
        self.writer.finish().await?;
        self.begin_anew(approach)
    }
}
