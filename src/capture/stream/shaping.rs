//! Has the source evaluate the pending changes of each buffer before the batch is written.

use super::{
    StreamLoop,
    buffer::{ChangeBuffer, PendingQueue},
};
use crate::{
    model::{Error, ErrorClass, Reason, Result, Table, TrackedTable},
    source::{shaping::ColumnHashers, stream::ChangeSink},
};

const CHANGES_PER_QUERY: usize = 10_000;
/// About how much memory the TOAST values that one query reads from the source may take.
const LOOKUP_BYTES: usize = 4 << 20;

impl StreamLoop {
    /// Takes the batch's buffers, with no pending changes left in them.
    ///
    /// A table whose changes cannot be shaped is marked for a resync. Its snapshot then fails with the real error,
    /// unless the row that caused it is gone by then.
    pub(super) async fn take_shaped_buffers(&mut self) -> Result<Vec<ChangeBuffer>> {
        let mut shaped = Vec::new();
        for buffer in self.batch.take_buffers() {
            self.shape(buffer, &mut shaped).await?;
        }
        Ok(shaped)
    }

    async fn shape(&mut self, mut buffer: ChangeBuffer, shaped: &mut Vec<ChangeBuffer>) -> Result<()> {
        let table = buffer.table.clone();
        let (Some(mut pending), Some(tracked)) = (buffer.pending.take(), self.batch.tracker.get(&table.name).cloned())
        else {
            shaped.push(buffer);
            return Ok(());
        };
        let hashers = match ColumnHashers::new(&table, &self.capture.plan()) {
            Ok(hashers) => hashers,
            Err(error) => return self.resync_after(&table, error),
        };
        // The size of the TOAST values is unknown, so the first query reads those of one row only.
        let mut max_lookups = 1;
        while !pending.changes.is_empty() {
            if let Err(error) = self.shape_next(&tracked, &mut pending, &hashers, &mut max_lookups, &mut buffer).await {
                return self.resync_after(&table, error);
            }
            // Values that are read from the source can take far more memory than what was streamed.
            let total_bytes: usize = shaped.iter().chain([&buffer]).map(ChangeBuffer::bytes).sum();
            if buffer.bytes() >= self.batch_bytes || buffer.bytes() > 0 && total_bytes >= 2 * self.batch_bytes {
                let next = buffer.successor();
                shaped.push(std::mem::replace(&mut buffer, next));
                self.has_spilled = true;
                self.writer.write(std::mem::take(shaped), None).await?;
            }
        }
        if buffer.bytes() > 0 {
            shaped.push(buffer);
        }
        Ok(())
    }

    /// Moves one query's worth of changes into the buffer, and adjusts `max_lookups` to the size of their rows.
    async fn shape_next(
        &mut self,
        tracked: &TrackedTable,
        PendingQueue { layout, changes, .. }: &mut PendingQueue,
        hashers: &ColumnHashers,
        max_lookups: &mut usize,
        buffer: &mut ChangeBuffer,
    ) -> Result<()> {
        let (mut next, mut lookups) = (Vec::new(), Vec::new());
        while next.len() < CHANGES_PER_QUERY
            && let Some(change) =
                changes.pop_front_if(|change| lookups.len() < *max_lookups || !layout.needs_lookup(change))
        {
            if layout.needs_lookup(&change) {
                lookups.push(next.len());
            }
            next.push(change);
        }
        self.stream.evaluate(tracked, layout, &mut next).await?;
        // A row that the filter has ruled out was not looked up, and says nothing about the size of the others.
        let looked_up = lookups.iter().filter_map(|&index| next[index].new.as_ref());
        if let Some(largest) = looked_up.filter(|row| row.passes_filter != Some(false)).map(|row| row.bytes()).max() {
            *max_lookups = (LOOKUP_BYTES / largest).clamp(1, *max_lookups * 4);
        }
        let added = next.iter().try_for_each(|change| buffer.add_evaluated(change, layout, hashers));
        added.map_err(|reason| Error::new(Reason::InvalidValue, reason, ""))
    }

    /// Marks the table for a resync, or returns the error if it concerns more than this table.
    fn resync_after(&mut self, table: &Table, error: Error) -> Result<()> {
        let is_about_table = matches!(error.reason, Reason::TableChanged | Reason::ServerBusy);
        if error.class() == ErrorClass::Transient && !is_about_table {
            return Err(error);
        }
        self.batch.mark_for_resync(table, error.cause.replacen("Could not", "Tailrace could not", 1));
        Ok(())
    }
}
