//! Shaping the changes that waited for it, before their batch is written.

use super::Capture;
use crate::{
    model::{Error, ErrorClass, Reason, Result, Table},
    source::{Shaper, shape::Evaluator, stream::Buffer, unless_silent},
};

impl Capture {
    /// Takes the decoder's buffers, each table's in order.
    ///
    /// A table whose changes cannot be shaped turns stale. Its reload then fails too, unless the row to blame is gone.
    pub(super) async fn take_shaped(&mut self) -> Result<Vec<Buffer>> {
        let mut shaped = Vec::new();
        for buffer in self.decoder.take_buffers() {
            self.shape(buffer, &mut shaped).await?;
        }
        Ok(shaped)
    }

    async fn shape(&mut self, mut buffer: Buffer, shaped: &mut Vec<Buffer>) -> Result<()> {
        let table = buffer.table.clone();
        let Some((mut pending, followed)) = buffer.pending.take().zip(self.decoder.tracker.get(&table.name).cloned())
        else {
            shaped.push(buffer);
            return Ok(());
        };
        let mut evaluator = match Shaper::new(table.clone(), &self.source.plan()) {
            Ok(shaper) => Evaluator::new(&self.session, shaper, &followed),
            Err(error) => return self.blame(&table, error),
        };
        while !pending.is_empty() {
            if let Err(error) = unless_silent(evaluator.step(&mut pending, &mut buffer)).await {
                return self.blame(&table, error);
            }
            // Values that are read from the source can far outweigh what was streamed.
            let held: usize = shaped.iter().chain([&buffer]).map(Buffer::bytes).sum();
            if buffer.bytes() >= self.batch_bytes || buffer.bytes() > 0 && held >= 2 * self.batch_bytes {
                let next = buffer.successor();
                shaped.push(std::mem::replace(&mut buffer, next));
                self.spilled = true;
                self.writer.write(std::mem::take(shaped), None).await?;
            }
        }
        shaped.extend((buffer.bytes() > 0).then_some(buffer));
        Ok(())
    }

    /// An error that is not the table's own is handed back.
    fn blame(&mut self, table: &Table, error: Error) -> Result<()> {
        if error.class() == ErrorClass::Transient && !matches!(error.reason, Reason::TableChanged | Reason::ServerBusy)
        {
            return Err(error);
        }
        self.decoder.spoil(table, error.cause.replacen("Could not", "Tailrace could not", 1));
        Ok(())
    }
}
