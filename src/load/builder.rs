//! Builds each snapshot aside, a few files to a transaction.

use std::{collections::HashMap, sync::Arc};

use futures::{StreamExt, stream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{
    LONGEST_RETRY, Loader, beyond_reach,
    ledger::{Checkpoints, Shape},
};
use crate::{
    model::{
        BatchId, ChangeMetadata, ChangeSet, Error, Generation, Position, Removal, Result, Retries, Rows, Table,
        large_rows, testing::crash_point,
    },
    target::{TableCheckpoint, TableRole, Target},
    worker_state::{Stage, StagedSnapshot},
    zone::{Part, PartContent, ZoneState},
};

pub const FILES_A_TRANSACTION: usize = 32;

pub struct Job {
    pub table: Arc<Table>,
    pub aside: Option<TableCheckpoint>,
    pub files: Vec<(BatchId, Arc<Part>)>,
    /// Where the table stands, if these are its last files.
    pub ends_at: Option<Position>,
    /// When the source was as the snapshot shows it.
    pub taken_ms: i64,
    /// Files that it needs have been deleted.
    pub beyond_reach: bool,
}

pub async fn run(loader: Loader, mut target: Box<dyn Target>, ledger: watch::Sender<Checkpoints>) -> Result<()> {
    let (mut states, mut retries) = (loader.zone.watch(), Retries::new(LONGEST_RETRY));
    let zone = ledger.borrow().zone.clone();
    ledger.borrow().asides.values().filter(|aside| aside.zone == zone).for_each(|aside| report(&loader, aside));
    loop {
        let (outdated, mut jobs) = plan(&states.borrow_and_update(), &ledger.borrow());
        for aside in outdated {
            discard(&mut *target, &aside).await?;
            ledger.send_modify(|ledger| drop(ledger.asides.remove(&aside.table.checkpoint_name())));
        }
        jobs.retain(|job| retries.is_due(&job.table.name));
        for job in &jobs {
            let shape = loader.shape_of_snapshot(&job.table, &loader.zone.state(), &ledger.borrow());
            target.begin().await?;
            match async { build(&loader, &mut *target, job, shape?, zone.clone()).await }.await {
                Ok(aside) => {
                    crash_point("load.aside_filled");
                    target.commit().await?;
                    report(&loader, &aside);
                    retries.succeed(&job.table.name);
                    loader.status.set_table_error(&job.table.name, Stage::Load, None);
                    ledger.send_modify(|ledger| drop(ledger.asides.insert(job.table.checkpoint_name(), aside)));
                }
                Err(error) => {
                    loader.blame(&job.table, error, &mut retries)?;
                    target.rollback().await?;
                }
            }
        }
        if jobs.is_empty() {
            tokio::select! {
                _ = states.changed() => {}
                () = retries.next() => {}
            }
        }
    }
}

pub async fn discard(target: &mut dyn Target, aside: &TableCheckpoint) -> Result<()> {
    target.begin().await?;
    target.replace_checkpoint(Some(aside), None).await?;
    target.drop_staging(&aside.table).await?;
    target.commit().await
}

fn report(loader: &Loader, TableCheckpoint { table, batch, .. }: &TableCheckpoint) {
    loader.update_progress(|progress| {
        progress.staged.extend([(table.name.clone(), StagedSnapshot { generation: table.generation, batch: *batch })])
    });
}

/// The asides that no table wants any more, and the work there is.
fn plan(state: &ZoneState, ledger: &Checkpoints) -> (Vec<TableCheckpoint>, Vec<Job>) {
    let is_wanted = |aside: &TableCheckpoint| {
        aside.zone == state.zone
            && state.generation(&aside.table.name, aside.table.generation).is_some_and(|log| log.tracked.is_active())
    };
    let mut files = HashMap::<Generation, Vec<_>>::new();
    for file in state.files.iter().filter(|(_, part)| part.is_snapshot()) {
        files.entry(file.1.generation).or_default().push(file);
    }
    let jobs =
        state.tables.values().filter(|log| log.tracked.is_active() && !log.tracked.loading_stopped).filter_map(|log| {
            let (table, snapshot) = (log.table(), log.snapshot.as_ref()?);
            let aside = ledger.find(TableRole::Staging, table);
            if ledger.find(TableRole::Live, table).is_some() || aside.is_some_and(|aside| aside.position > Position(0))
            {
                return None;
            }
            let built = aside.map_or(0, |aside| aside.batch);
            let mut unbuilt = files.remove(&table.generation).into_iter().flatten().filter(|(batch, _)| *batch > built);
            let files: Vec<_> = unbuilt.by_ref().take(FILES_A_TRANSACTION).cloned().collect();
            let ends_at = snapshot.done.filter(|_| unbuilt.next().is_none()).map(|_| snapshot.position);
            let beyond_reach = built < log.released || log.began < state.floor_of(log);
            (!files.is_empty() || ends_at.is_some() || beyond_reach).then(|| Job {
                table: table.clone(),
                aside: aside.cloned(),
                files,
                ends_at,
                taken_ms: snapshot.taken_ms,
                beyond_reach,
            })
        });
    (ledger.asides.values().filter(|aside| !is_wanted(aside)).cloned().collect(), jobs.collect())
}

pub async fn build(
    loader: &Loader,
    target: &mut dyn Target,
    job: &Job,
    shape: Shape,
    zone: String,
) -> Result<TableCheckpoint> {
    let table = &shape.table.clone();
    match &job.aside {
        aside if job.beyond_reach || aside.as_ref().is_some_and(|aside| shape.needs_ignored(aside)) => {
            return Err(beyond_reach(table));
        }
        Some(aside) if shape.is_recorded(aside) => {}
        Some(aside) => target.alter_columns(TableRole::Staging, &aside.table, table).await?,
        None => {
            target.check_name_available(table, loader.plan.target.on_existing_table).await?;
            target.create_staging(table).await?;
        }
    }
    // The next file is decoded while the target takes this one.
    let read = |(_, part): (BatchId, Arc<Part>)| {
        let (zone, table) = (loader.zone.clone(), table.clone());
        AbortOnDropHandle::new(tokio::spawn(
            async move { Ok(delta(&part, zone.rows(None, &part, &table.columns).await?)) },
        ))
    };
    let has_large_rows = job.files.iter().any(|(_, part)| part.has_large_row());
    let _turn = if has_large_rows { Some(large_rows::permit_to_load().await) } else { None };
    let mut deltas = stream::iter(job.files.clone()).map(read).buffered(if has_large_rows { 1 } else { 2 });
    while let Some(delta) = deltas.next().await {
        let delta: Result<ChangeSet> = delta.map_err(Error::internal)?;
        target.fill_staging(table, &delta?).await?;
    }
    if let Some(lsn) = job.ends_at {
        target.finish_staging(table, ChangeMetadata::of_snapshot(table.generation, lsn, job.taken_ms)).await?;
    }
    let batch = job.files.last().map(|(batch, _)| *batch).or(job.aside.as_ref().map(|aside| aside.batch)).unwrap_or(0);
    let record = TableCheckpoint {
        role: TableRole::Staging,
        zone,
        table: shape.table,
        ignored: shape.ignored,
        batch,
        position: job.ends_at.unwrap_or_default(),
    };
    target.replace_checkpoint(job.aside.as_ref(), Some(&record)).await?;
    Ok(record)
}

fn delta(part: &Part, rows: Rows) -> ChangeSet {
    let mut delta = ChangeSet::of_snapshot(rows);
    if matches!(part.content, PartContent::Retracted | PartContent::Snapshot { replaces: true, .. }) {
        delta.removals = delta.writes.iter().map(|write| Removal { row: write.metadata_row, copies: 1 }).collect();
    }
    if part.content == PartContent::Retracted {
        delta.writes.clear();
    }
    delta
}
