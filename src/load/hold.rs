//! Holding the target at one exact position, so that it can be compared with the source there.

use std::sync::Arc;

use tokio::sync::{Mutex, mpsc, oneshot};

use crate::model::{Error, Lsn, Reason, Result, Table};

/// The way to the merger, which outlives its restarts.
#[derive(Clone)]
pub struct Gate {
    sender: mpsc::Sender<Request>,
    pub(super) requests: Arc<Mutex<mpsc::Receiver<Request>>>,
}

pub(super) struct Request {
    pub stopped: oneshot::Sender<()>,
    pub position: oneshot::Receiver<Lsn>,
    pub reached: oneshot::Sender<Vec<Arc<Table>>>,
    pub released: oneshot::Receiver<()>,
}

/// Nothing is merged until this is dropped.
pub struct Hold {
    position: oneshot::Sender<Lsn>,
    reached: oneshot::Receiver<Vec<Arc<Table>>>,
    release: oneshot::Sender<()>,
}

/// The target stands at the position until this is dropped.
pub struct Held {
    /// The tables that stand there, with the columns that the target has.
    pub tables: Vec<Arc<Table>>,
    _release: oneshot::Sender<()>,
}

impl Default for Gate {
    fn default() -> Self {
        let (sender, requests) = mpsc::channel(1);
        Self { sender, requests: Arc::new(Mutex::new(requests)) }
    }
}

impl Gate {
    pub async fn hold(&self) -> Result<Hold> {
        let (stopped, position, reached, released) =
            (oneshot::channel(), oneshot::channel(), oneshot::channel(), oneshot::channel());
        let request = Request { stopped: stopped.0, position: position.1, reached: reached.0, released: released.1 };
        self.sender.send(request).await.map_err(interrupted)?;
        stopped.1.await.map_err(interrupted)?;
        Ok(Hold { position: position.0, reached: reached.1, release: released.0 })
    }
}

impl Hold {
    /// Loads exactly the commits before `position`, which must have been taken after the hold began.
    pub async fn load_to(self, position: Lsn) -> Result<Held> {
        self.position.send(position).map_err(interrupted)?;
        Ok(Held { tables: self.reached.await.map_err(interrupted)?, _release: self.release })
    }
}

fn interrupted<E>(_: E) -> Error {
    Error::new(
        Reason::Unreachable,
        "Loading stopped before the target reached the position to compare at",
        "See the River's status, and try again.",
    )
}
