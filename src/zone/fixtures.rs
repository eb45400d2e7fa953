//! Builds manifests about one sample table, for unit tests. Generations are given by number.

use std::sync::Arc;

use super::{
    Entry, Extent, Part, PartContent, SnapshotStep, ZoneState,
    manifest::{Manifest, PartLocation},
};
use crate::model::{BatchId, ChangeCounts, ColumnKind, Generation, Position, Table, TableName, TrackedTable};

pub fn name() -> TableName {
    table(1).name
}

pub fn table(generation: i64) -> Table {
    Table { generation: Generation(generation), ..Table::sample(&[ColumnKind::Int32, ColumnKind::Text], 1) }
}

pub fn tracked(table: Table) -> TrackedTable {
    TrackedTable {
        requested_target: table.target.clone(),
        table: Arc::new(table),
        fingerprint: Default::default(),
        captured_from: Position::START,
        capture_end: None,
        dropped: false,
        schema_transition: None,
        options: Default::default(),
        restarted_generation: None,
        loading_stopped: false,
        rewritten_before: None,
        reload_request: None,
        partition_windows: Vec::new(),
    }
}

pub fn define(table: Table) -> Entry {
    Entry::Table(Arc::new(tracked(table)))
}

pub fn captured(position: u64) -> Entry {
    Entry::Captured { position: Position(position), next_order: 1 }
}

pub fn snapshot_step(generation: i64, step: SnapshotStep) -> Entry {
    Entry::Snapshot { table: name(), generation: Generation(generation), step }
}

/// Plans a snapshot. One with no chunks is complete at once.
pub fn plan_snapshot(generation: i64, position: u64, chunks: usize) -> Entry {
    let extents = vec![Extent::SINGLE_CHUNK; chunks];
    snapshot_step(
        generation,
        SnapshotStep::Planned { position: Position(position), extents, rows_estimated: 0, taken_ms: 0 },
    )
}

/// A file with one insert for this batch, which was committed `batch` seconds after 1970.
pub fn changes(generation: i64, batch: BatchId) -> Part {
    let counts = ChangeCounts { inserts: 1, ..Default::default() };
    part(generation, batch, PartContent::Changes { counts, first_commit_ms: batch as i64 * 1000 }, 1)
}

pub fn snapshot_rows(generation: i64, batch: BatchId, chunk: u32, rows: u64) -> Part {
    let content = PartContent::Snapshot { position: Position::START, taken_ms: 0, chunk: Some(chunk), replaces: false };
    part(generation, batch, content, rows)
}

fn part(generation: i64, batch: BatchId, content: PartContent, rows: u64) -> Part {
    let location = PartLocation::File(format!("data/public.t/{}-1-0.parquet", batch - 1));
    Part {
        table: name(),
        generation: Generation(generation),
        content,
        rows,
        memory: 0,
        bytes: 0,
        checksum: 0,
        location,
    }
}

pub fn manifest(batch: BatchId, entries: impl Into<Vec<Entry>>, parts: impl Into<Vec<Part>>) -> Manifest {
    Manifest { batch, entries: entries.into(), parts: parts.into(), ..Default::default() }
}

/// Applies the entries and parts as the next batch.
pub fn apply(state: &mut ZoneState, entries: impl Into<Vec<Entry>>, parts: impl Into<Vec<Part>>) {
    state.apply(&manifest(state.head + 1, entries, parts));
}

pub fn store(folder: &std::path::Path) -> crate::storage::Store {
    crate::storage::open(&crate::model::Location::Folder(folder.into()), "zone").unwrap()
}
