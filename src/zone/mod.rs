//! The File Zone: a worker's only lasting state, and the place where capture and load meet.
//!
//! It is a journal of numbered manifests, each written create-only. Writing one is the commit point: data files that
//! no manifest names do not count, and [`State`] is nothing but the manifests applied in order. A checkpoint is a
//! stored `State`, so that a start need not read them all.

mod actions;
mod activity;
mod envelope;
mod history;
mod housekeeping;
mod journal;
mod keys;
mod lookback;
mod manifest;
mod parquet;
mod parts;
mod past;
mod retention;
mod rollup;
mod state;
mod unloaded;

pub use actions::ActionRecord;
pub use activity::{ActivityLog, ActivityPage};
pub use housekeeping::Housekeeper;
pub use journal::{BatchDraft, Zone};
pub use manifest::{Batch, CursorUpdate, Entry, Extent, Part, PartContent, Reposition, SnapshotStep, StreamOrigin};
pub use parts::{EncodedPart, SpacePriority};
pub use past::{GenerationHistory, HistoryView};
pub use retention::finished_before;
pub use state::{GenerationState, SnapshotState, ZoneState};
