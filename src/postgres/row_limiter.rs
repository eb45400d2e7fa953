//! Limits the memory that large rows use, by pausing or failing the socket before tokio-postgres buffers the row.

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

pub struct RowLimiter {
    permits: PollSemaphore,
    /// Held until the connection closes, because tokio-postgres keeps its enlarged buffer until then.
    permit: Option<OwnedSemaphorePermit>,
    /// Set when the connection is closed because a row exceeds the limit.
    pub limit_exceeded: Arc<AtomicBool>,
}

impl RowLimiter {
    pub fn new() -> Self {
        Self { permits: PollSemaphore::new(read_permits()), permit: None, limit_exceeded: Arc::default() }
    }

    pub fn holds_permit(&self) -> bool {
        self.permit.is_some()
    }

    /// Ready once the rest of a message of this size may be read.
    pub fn poll_admit(&mut self, size: usize, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if size > row_limit() {
            self.limit_exceeded.store(true, Ordering::Relaxed);
            return Poll::Ready(Err(io::Error::other("a row is too large")));
        }
        if size > LARGE_ROW && self.permit.is_none() {
            self.permit = ready!(self.permits.poll_acquire(cx));
        }
        Poll::Ready(Ok(()))
    }
}
