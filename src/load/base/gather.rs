//! Sorts the expiring changes by generation, in one pass over their batches. The changes that are stored inside
//! manifests are copied into temporary files.

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc};

use super::workspace::{Blocking, CHANGES, Files, copy_change, slice_bytes};
use crate::{
    model::{BatchId, Generation, Position, Result, RowsBuilder, Table},
    zone::{Batch, Part, PartContent, Zone},
};

/// The expiring changes of one generation.
pub struct Gathered {
    table: Arc<Table>,
    /// Its base has the commits before this position.
    from: Position,
    /// In commit order.
    pub files: Files,
    /// Those of `files` that are copies.
    pub temporary: Files,
    /// Set if some changes could not be read or copied.
    pub outcome: Result<()>,
    buffer: Option<RowsBuilder>,
}

impl Gathered {
    pub fn new(table: Arc<Table>, from: Position) -> Self {
        Self { table, from, files: Vec::new(), temporary: Vec::new(), outcome: Ok(()), buffer: None }
    }

    fn buffered_bytes(&self) -> u64 {
        self.buffer.as_ref().map_or(0, |rows| rows.bytes() as u64)
    }

    /// Does nothing once a step has failed.
    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) {
        if self.outcome.is_ok() {
            self.outcome = step(self);
        }
        if self.outcome.is_err() {
            self.buffer = None;
        }
    }

    fn add(&mut self, zone: &Zone, blocking: &Blocking, batch: &Batch, part: &Part) -> Result<()> {
        if part.file().is_some() {
            self.flush(zone, blocking)?;
            self.files.push(Arc::new(part.clone()));
            return Ok(());
        }
        let columns = &self.table.columns;
        let rows = blocking.wait(zone.read_part(Some(batch), part, columns))?;
        let buffer = self.buffer.get_or_insert_with(|| RowsBuilder::with_metadata(columns));
        (0..rows.len()).try_for_each(|row| copy_change(buffer, columns.len(), &rows, row, rows.op(row)))?;
        if self.buffered_bytes() >= slice_bytes() / 3 { self.flush(zone, blocking) } else { Ok(()) }
    }

    fn flush(&mut self, zone: &Zone, blocking: &Blocking) -> Result<()> {
        let Some(rows) = self.buffer.take() else { return Ok(()) };
        let file = blocking.wait(zone.write_base_part(&self.table, CHANGES, rows))?;
        self.temporary.push(file.clone());
        self.files.push(file);
        Ok(())
    }
}

/// Adds the changes of the batches to those of the generations that are in `wanted`. Returns the latest commit time
/// that the batches list.
pub fn gather(
    zone: &Zone,
    blocking: &Blocking,
    batches: RangeInclusive<BatchId>,
    wanted: &mut BTreeMap<Generation, Gathered>,
) -> Result<i64> {
    let (mut buffered, mut latest_ms) = (0, 0);
    for number in batches {
        // If a batch is damaged, no generation from before it is wanted.
        let Some(batch) = blocking.wait(zone.batch_unless_damaged(number))? else { continue };
        let captured = batch.manifest.captured().unwrap_or(Position::MAX);
        for part in &batch.manifest.parts {
            let PartContent::Changes { first_commit_ms, .. } = part.content else { continue };
            let Some(gathered) = wanted.get_mut(&part.generation).filter(|it| it.from < captured) else { continue };
            latest_ms = first_commit_ms.max(latest_ms);
            buffered -= gathered.buffered_bytes();
            gathered.attempt(|gathered| gathered.add(zone, blocking, &batch, part));
            buffered += gathered.buffered_bytes();
            if buffered > 2 * slice_bytes() {
                buffered = flush_down_to(slice_bytes(), zone, blocking, wanted);
            }
        }
    }
    flush_down_to(0, zone, blocking, wanted);
    Ok(latest_ms)
}

/// Writes the largest buffers, until the rest take at most `limit` bytes. Returns what they take.
fn flush_down_to(limit: u64, zone: &Zone, blocking: &Blocking, wanted: &mut BTreeMap<Generation, Gathered>) -> u64 {
    let mut buffers: Vec<_> = wanted.values_mut().filter(|gathered| gathered.buffer.is_some()).collect();
    buffers.sort_by_key(|gathered| gathered.buffered_bytes());
    let mut kept = 0;
    for gathered in buffers {
        if limit > 0 && kept + gathered.buffered_bytes() <= limit {
            kept += gathered.buffered_bytes();
        } else {
            gathered.attempt(|gathered| gathered.flush(zone, blocking));
        }
    }
    kept
}
