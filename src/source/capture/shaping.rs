//! Shaping the changes that waited for it, before their batch is written.

use super::Capture;
use crate::{
    model::{Class, Reason, Result},
    source::{
        Shaper,
        shape::{Evaluator, Pending},
        stream::Buffer,
        unless_silent,
    },
};

impl Capture {
    /// A table whose changes cannot be shaped turns stale. Its reload then fails too, unless the row to blame is gone.
    pub(super) async fn shape_pending(&mut self) -> Result<()> {
        let mut shaped = Vec::new();
        for pending in self.decoder.take_pending() {
            let table = pending.table.clone();
            match self.shape(pending, &mut shaped).await {
                Err(error) if error.class() == Class::NeedsPerson || error.reason == Reason::TableChanged => {
                    self.decoder.spoil(&table, error.cause.replacen("Could not", "Tailrace could not", 1));
                }
                other => other?,
            }
        }
        self.decoder.seal(shaped);
        Ok(())
    }

    async fn shape(&mut self, mut pending: Pending, shaped: &mut Vec<Buffer>) -> Result<()> {
        let (table, first_commit_ms) = (pending.table.clone(), pending.first_commit_ms);
        let Some(followed) = self.decoder.tracker.get(&table.name).cloned() else { return Ok(()) };
        let mut evaluator = Evaluator::new(&self.session, Shaper::new(table.clone(), &self.source.plan())?, &followed);
        let mut buffer = Buffer::for_shaped(table.clone(), first_commit_ms);
        while !pending.is_empty() {
            unless_silent(evaluator.step(&mut pending, &mut buffer)).await?;
            // Values that are read from the source can far outweigh what was streamed.
            if shaped.iter().chain([&buffer]).map(Buffer::bytes).sum::<usize>() >= self.batch_bytes {
                shaped.push(std::mem::replace(&mut buffer, Buffer::for_shaped(table.clone(), first_commit_ms)));
                shaped.retain(|buffer| buffer.bytes() > 0);
                self.spilled = true;
                self.writer.write(std::mem::take(shaped), None).await?;
            }
        }
        shaped.extend((buffer.bytes() > 0).then_some(buffer));
        Ok(())
    }
}
