//! How other stages control the loader. They can pause it, make it load ahead of the schedule, or hold the target at
//! one exact position. Each request lasts until its guard drops.

use std::sync::Arc;

use tokio::sync::{Mutex, MutexGuard, mpsc, oneshot, watch};

use super::held_writes::{HeldWrite, WriteRequest};
use crate::{
    model::{ChangeSet, Error, Position, Reason, Result, Table, TableName, TablePattern},
    target::MergeAttempt,
};

/// A handle to the loader that stays valid when the loader restarts.
#[derive(Clone)]
pub struct LoaderControl {
    hold_sender: mpsc::Sender<HoldRequest>,
    pub(super) hold_requests: Arc<Mutex<mpsc::Receiver<HoldRequest>>>,
    pub(super) overrides: watch::Sender<Overrides>,
    write_lock: Arc<Mutex<()>>,
}

/// The pauses and forced loads that are in effect.
#[derive(Default)]
pub(super) struct Overrides(Vec<Arc<Override>>);

enum Override {
    /// An empty list means all tables.
    ForceLoad(Vec<TablePattern>),
    Pause,
}

/// Keeps a pause or a forced load in effect until it is dropped.
pub struct ControlGuard {
    control: LoaderControl,
    entry: Arc<Override>,
}

/// The applier's side of a [`Hold`]. It uses the channels in this order.
pub(super) struct HoldRequest {
    pub stopped: oneshot::Sender<()>,
    pub position: oneshot::Receiver<Position>,
    pub reached: oneshot::Sender<Vec<Arc<Table>>>,
    /// The hold is released when this closes.
    pub writes: mpsc::Receiver<WriteRequest>,
}

/// The loader applies no changes until this is dropped or given a position.
pub struct Hold {
    position: oneshot::Sender<Position>,
    reached: oneshot::Receiver<Vec<Arc<Table>>>,
    writes: mpsc::Sender<WriteRequest>,
}

/// The target stays at the requested position until this is dropped.
pub struct HeldAtPosition {
    /// The tables that reached the position, with the columns that the target has.
    pub tables: Vec<Arc<Table>>,
    writes: mpsc::Sender<WriteRequest>,
}

impl Default for LoaderControl {
    fn default() -> Self {
        let (hold_sender, hold_requests) = mpsc::channel(1);
        Self {
            hold_sender,
            hold_requests: Arc::new(Mutex::new(hold_requests)),
            overrides: watch::Sender::default(),
            write_lock: Arc::default(),
        }
    }
}

impl Overrides {
    pub fn forces_load_of(&self, table: &TableName) -> bool {
        self.0.iter().any(|entry| matches!(&**entry, Override::ForceLoad(tables) if table.is_among(tables)))
    }

    pub fn is_paused(&self) -> bool {
        self.0.iter().any(|entry| matches!(**entry, Override::Pause))
    }
}

impl Drop for ControlGuard {
    fn drop(&mut self) {
        self.control.overrides.send_modify(|overrides| overrides.0.retain(|entry| !Arc::ptr_eq(entry, &self.entry)));
    }
}

impl LoaderControl {
    /// Loads these tables regardless of the schedule until the guard drops. An empty list means all tables.
    pub fn force_load(&self, tables: &[TablePattern]) -> ControlGuard {
        self.add_override(Override::ForceLoad(tables.to_vec()))
    }

    /// Pauses the loader and makes it release its write lock until the guard drops. When it resumes, it reads the
    /// target's checkpoints again.
    pub fn pause(&self) -> ControlGuard {
        self.add_override(Override::Pause)
    }

    /// Whoever writes the River's checkpoints must hold this lock. The loader holds it unless it is paused.
    pub async fn write_lock(&self) -> MutexGuard<'_, ()> {
        self.write_lock.lock().await
    }

    fn add_override(&self, entry: Override) -> ControlGuard {
        let entry = Arc::new(entry);
        self.overrides.send_modify(|overrides| overrides.0.push(entry.clone()));
        ControlGuard { control: self.clone(), entry }
    }

    /// Waits until the loader has finished its transaction and stopped applying changes.
    pub async fn hold(&self) -> Result<Hold> {
        let (stopped_sender, stopped) = oneshot::channel();
        let (position, position_receiver) = oneshot::channel();
        let (reached_sender, reached) = oneshot::channel();
        let (writes, write_receiver) = mpsc::channel(1);
        let request = HoldRequest {
            stopped: stopped_sender,
            position: position_receiver,
            reached: reached_sender,
            writes: write_receiver,
        };
        self.hold_sender.send(request).await.map_err(interrupted)?;
        stopped.await.map_err(interrupted)?;
        Ok(Hold { position, reached, writes })
    }
}

impl Hold {
    /// Loads exactly the commits before `position`. Read it from the source after the hold began, or the target may
    /// already be past it.
    pub async fn load_to(self, position: Position) -> Result<HeldAtPosition> {
        self.position.send(position).map_err(interrupted)?;
        Ok(HeldAtPosition { tables: self.reached.await.map_err(interrupted)?, writes: self.writes })
    }
}

impl HeldAtPosition {
    /// Merges changes into one of the held tables. They are rolled back unless [`HeldAtPosition::commit`] follows.
    pub async fn merge(&self, table: Arc<Table>, changes: ChangeSet, attempt: MergeAttempt) -> Result<()> {
        self.request(HeldWrite::Merge(table, changes, attempt)).await
    }

    pub async fn commit(self) -> Result<()> {
        self.request(HeldWrite::Commit).await
    }

    async fn request(&self, write: HeldWrite) -> Result<()> {
        let (reply, outcome) = oneshot::channel();
        self.writes.send((write, reply)).await.map_err(interrupted)?;
        outcome.await.map_err(interrupted)?
    }
}

fn interrupted<E>(_: E) -> Error {
    Error::new(
        Reason::Unreachable,
        "Loading was interrupted while the target was being compared with the source",
        "Check the River's status, and try again.",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loader_stays_paused_until_the_last_guard_drops() {
        let control = LoaderControl::default();
        let first = control.pause();
        let second = control.pause();
        drop(first);
        assert!(control.overrides.borrow().is_paused());
        drop(second);
        assert!(!control.overrides.borrow().is_paused());
    }

    #[test]
    fn a_forced_load_without_tables_covers_all_and_does_not_pause() {
        let control = LoaderControl::default();
        let table = TableName::new("public", "t");
        let guard = control.force_load(&[]);
        assert!(control.overrides.borrow().forces_load_of(&table));
        assert!(!control.overrides.borrow().is_paused());
        drop(guard);
        assert!(!control.overrides.borrow().forces_load_of(&table));
    }
}
