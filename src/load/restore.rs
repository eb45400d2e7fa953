//! Loading tables as they once were, beside the River's own.
//!
//! It is an ordinary load that stops at a position, by a loader with a name of its own. So the target's records let it
//! go on after a crash, and it disturbs no other.

use std::{collections::HashSet, sync::Arc};

use super::{
    Loader,
    builder::{self, FILES_A_TRANSACTION},
    ledger::{Checkpoints, Shape},
    merger::INSTALLS_A_STEP,
    step::{Job, LoadPosition, Step},
};
use crate::{
    model::{Position, Result, Table},
    target::{TableCheckpoint, TableRole, Target},
    zone::{GenerationHistory, HistoryView},
};

impl Loader {
    /// Each table is given as it is to be in the target. The plan's id must not be the River's.
    pub async fn restore(&self, past: &HistoryView, tables: &[(Arc<Table>, &GenerationHistory)]) -> Result<()> {
        let (mut building, records) = self.open(TableRole::Staging).await?;
        let ledger = Checkpoints::new(self.zone_id(), records);
        let mut jobs = Vec::new();
        for (table, life) in tables.iter().filter(|(table, _)| ledger.find(TableRole::Live, table).is_none()) {
            let aside =
                self.build_base(&mut *building, table, life, ledger.find(TableRole::Staging, table).cloned()).await?;
            jobs.push(Job {
                shape: Shape { table: table.clone(), ignored: Vec::new() },
                from: LoadPosition {
                    batch: life.began - 1,
                    lsn: aside.as_ref().map_or(Position(0), |aside| aside.position),
                },
                aside,
                installed: None,
                last_change: life.last_change,
                active: true,
                unsure: false,
                touched: false,
                recorded: false,
            });
        }
        let (mut target, _) = self.open(TableRole::Live).await?;
        while !jobs.is_empty() {
            let step = Step {
                loader: self,
                target: &mut *target,
                jobs: jobs.drain(..jobs.len().min(INSTALLS_A_STEP)).collect(),
                careful: &HashSet::new(),
                head: LoadPosition { batch: past.batch, lsn: past.position },
                until: Some(past.position),
                record_all: false,
                begun: false,
            };
            step.run().await.map_err(|failure| failure.error)?;
        }
        Ok(())
    }

    async fn build_base(
        &self,
        target: &mut dyn Target,
        table: &Arc<Table>,
        life: &GenerationHistory,
        mut aside: Option<TableCheckpoint>,
    ) -> Result<Option<TableCheckpoint>> {
        let taken_ms = life.snapshot.iter().filter_map(|(_, part)| part.taken_ms()).max().unwrap_or_default();
        while aside.as_ref().is_none_or(|aside| aside.position == Position(0)) {
            let built = aside.as_ref().map_or(0, |aside| aside.batch);
            let mut unbuilt = life.snapshot.iter().filter(|(batch, _)| *batch > built).peekable();
            let mut files: Vec<_> = unbuilt.by_ref().take(FILES_A_TRANSACTION).cloned().collect();
            // A record names a batch, so a batch's files go together.
            while let Some(file) = unbuilt.next_if(|next| files.last().is_some_and(|last| last.0 == next.0)) {
                files.push(file.clone());
            }
            let ends_at = life.snapshot_position.filter(|_| unbuilt.peek().is_none());
            let job = builder::Job { table: table.clone(), aside, files, ends_at, taken_ms, beyond_reach: false };
            let shape = Shape { table: table.clone(), ignored: Vec::new() };
            target.begin().await?;
            aside = Some(builder::build(self, target, &job, shape, self.zone_id()).await?);
            target.commit().await?;
        }
        Ok(aside)
    }
}
