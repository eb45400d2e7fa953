//! Stops a large row at the socket, before the client library has buffered it.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, ready},
};

use tokio::sync::OwnedSemaphorePermit;
use tokio_util::sync::PollSemaphore;

use crate::model::large_rows::{LARGE_ROW, read_permits, row_limit};

pub struct RowGate {
    turns: PollSemaphore,
    /// Held until the connection closes, since the library keeps its grown buffer that long.
    turn: Option<OwnedSemaphorePermit>,
    /// Set when the connection is closed because of a row beyond the limit.
    pub refused: Arc<AtomicBool>,
}

impl RowGate {
    pub fn new() -> Self {
        Self { turns: PollSemaphore::new(read_permits()), turn: None, refused: Arc::default() }
    }

    pub fn has_turn(&self) -> bool {
        self.turn.is_some()
    }

    /// Ready once the rest of a message of this size may be read.
    pub fn poll_admit(&mut self, size: usize, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if size > row_limit() {
            self.refused.store(true, Ordering::Relaxed);
            return Poll::Ready(Err(io::Error::other("a row is too large")));
        }
        if size > LARGE_ROW && self.turn.is_none() {
            self.turn = ready!(self.turns.poll_acquire(cx));
        }
        Poll::Ready(Ok(()))
    }
}
