//! What others may ask of the loader: to stand at one exact position, to load before the schedule says, or to rest.

use std::sync::Arc;

use tokio::sync::{Mutex, MutexGuard, mpsc, oneshot, watch};

use crate::model::{Error, Position, Reason, Result, Table, TableName, TablePattern};

/// The way to the merger, which outlives its restarts.
#[derive(Clone)]
pub struct LoaderControl {
    sender: mpsc::Sender<Request>,
    pub(super) requests: Arc<Mutex<mpsc::Receiver<Request>>>,
    pub(super) wishes: watch::Sender<Wishes>,
    /// Whoever writes the River's records has this.
    write_lock: Arc<Mutex<()>>,
}

#[derive(Default)]
pub(super) struct Wishes(Vec<Arc<Want>>);

enum Want {
    /// These tables, or all if there are none.
    Loaded(Vec<TablePattern>),
    Rest,
}

/// Counts until it is dropped.
pub struct ControlGuard {
    gate: LoaderControl,
    want: Arc<Want>,
}

pub(super) struct Request {
    pub stopped: oneshot::Sender<()>,
    pub position: oneshot::Receiver<Position>,
    pub reached: oneshot::Sender<Vec<Arc<Table>>>,
    pub released: oneshot::Receiver<()>,
}

/// Nothing is merged until this is dropped.
pub struct Hold {
    position: oneshot::Sender<Position>,
    reached: oneshot::Receiver<Vec<Arc<Table>>>,
    release: oneshot::Sender<()>,
}

/// The target stands at the position until this is dropped.
pub struct HeldAtPosition {
    /// The tables that stand there, with the columns that the target has.
    pub tables: Vec<Arc<Table>>,
    _release: oneshot::Sender<()>,
}

impl Default for LoaderControl {
    fn default() -> Self {
        let (sender, requests) = mpsc::channel(1);
        Self {
            sender,
            requests: Arc::new(Mutex::new(requests)),
            wishes: watch::Sender::default(),
            write_lock: Arc::default(),
        }
    }
}

impl Wishes {
    pub fn urge(&self, table: &TableName) -> bool {
        self.0.iter().any(|want| matches!(&**want, Want::Loaded(tables) if table.is_among(tables)))
    }

    pub fn rest(&self) -> bool {
        self.0.iter().any(|want| matches!(**want, Want::Rest))
    }
}

impl Drop for ControlGuard {
    fn drop(&mut self) {
        self.gate.wishes.send_modify(|wishes| wishes.0.retain(|want| !Arc::ptr_eq(want, &self.want)));
    }
}

impl LoaderControl {
    /// Has these tables loaded whatever the schedule says. None means all.
    pub fn force_load(&self, tables: &[TablePattern]) -> ControlGuard {
        self.wish(Want::Loaded(tables.to_vec()))
    }

    /// Has the loader put down the pen, or not take it up. It reads the target's records anew afterwards.
    pub fn pause(&self) -> ControlGuard {
        self.wish(Want::Rest)
    }

    pub async fn write_lock(&self) -> MutexGuard<'_, ()> {
        self.write_lock.lock().await
    }

    fn wish(&self, want: Want) -> ControlGuard {
        let want = Arc::new(want);
        self.wishes.send_modify(|wishes| wishes.0.push(want.clone()));
        ControlGuard { gate: self.clone(), want }
    }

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
    pub async fn load_to(self, position: Position) -> Result<HeldAtPosition> {
        self.position.send(position).map_err(interrupted)?;
        Ok(HeldAtPosition { tables: self.reached.await.map_err(interrupted)?, _release: self.release })
    }
}

fn interrupted<E>(_: E) -> Error {
    Error::new(
        Reason::Unreachable,
        "Loading stopped before the target reached the position to compare at",
        "See the River's status, and try again.",
    )
}
