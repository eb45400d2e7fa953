//! Decides whether a write may use the free space of a File Zone on a volume.
//!
//! As the volume fills, the least important writers stop first. That leaves space for the writes that let the loader
//! continue, and loading is what frees space again.

use super::Zone;
use crate::model::{Error, Reason, Result};

/// The size of one reserve is a twentieth of the volume, but at most this.
const MAX_RESERVE_BYTES: u64 = 128 << 20;

/// The kind of a write. Its value is the number of reserves that it must leave free.
#[derive(Clone, Copy)]
pub enum SpacePriority {
    /// The next file of a snapshot whose earlier files are all loaded.
    Unblocking = 1,
    Capture = 2,
    Snapshot = 4,
    /// Data that is already loaded, and is kept only as history.
    Retention = 6,
}

impl Zone {
    /// Fails if the volume has no space for this write. If space is short, it also wakes housekeeping, which deletes
    /// what is already loaded.
    pub fn check_free_space(&self, bytes: u64, priority: SpacePriority) -> Result<()> {
        if !self.has_room(bytes, SpacePriority::Retention) {
            self.short_of_space.notify_one();
        }
        if self.has_room(bytes, priority) {
            return Ok(());
        }
        let consequence = match priority {
            SpacePriority::Capture => "capture has stopped and the source is retaining WAL",
            _ => "snapshots are paused",
        };
        Err(Error::new(
            Reason::ZoneFull,
            format!("The File Zone {} is full, so {consequence}", self.store),
            "Let the target load the changes that are already captured, or enlarge the volume.",
        ))
    }

    pub(super) fn has_room(&self, bytes: u64, priority: SpacePriority) -> bool {
        let Some(space) = self.store.disk_space() else { return true };
        let reserve = (space.total / 20).min(MAX_RESERVE_BYTES);
        space.free >= bytes + reserve * priority as u64
    }
}
