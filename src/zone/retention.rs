//! What the loader still needs, and what may go. No I/O.

use std::collections::HashSet;

use super::{GenerationState, Part, ZoneState, keys};
use crate::{
    model::{BatchId, Generation, TableName},
    storage::Object,
    worker_state::{LoadProgress, PositionsByConsumer, ReportedStatus},
};

/// The first batch that some consumer has yet to load for some table.
pub fn first_needed(state: &ZoneState, positions: &PositionsByConsumer) -> BatchId {
    needs(state, positions).map(|(_, first)| first).fold(state.head + 1, BatchId::min)
}

/// The same without the tables that are paused, failed or far behind, whose changes can be moved out of the journal.
pub fn first_needed_by_moving(state: &ZoneState, positions: &PositionsByConsumer, status: &ReportedStatus) -> BatchId {
    let is_stalled = |generation: &GenerationState| {
        generation.is_paused()
            || generation.behind_from.is_some()
            || status.table_error(&generation.table().name).is_some()
    };
    let moving = needs(state, positions).filter(|(generation, _)| !is_stalled(generation));
    moving.map(|(_, first)| first).fold(state.head + 1, BatchId::min)
}

/// The generations that need batches before `floor`, each with the first of them that still exists.
pub fn behind(state: &ZoneState, positions: &PositionsByConsumer, floor: BatchId) -> Vec<(Generation, BatchId)> {
    let firsts = needs(state, positions).map(|(own, first)| (own.table().generation, first.max(state.floor_of(own))));
    firsts.filter(|(_, first)| *first < floor).collect()
}

/// The tables whose capture ended before this time, and whose changes are all loaded.
pub fn finished_before(state: &ZoneState, positions: &PositionsByConsumer, time_ms: i64) -> Vec<TableName> {
    let is_finished = |generation: &&GenerationState| {
        generation.ended_ms.is_some_and(|ended| ended < time_ms)
            && first_needed_by_any(generation, positions).is_none()
            && state.superseded.iter().all(|older| older.table().name != generation.table().name)
    };
    state.tables.values().filter(is_finished).map(|generation| generation.table().name.clone()).collect()
}

/// Each generation that is not finished, with the first batch that it needs.
fn needs<'a>(
    state: &'a ZoneState,
    positions: &'a PositionsByConsumer,
) -> impl Iterator<Item = (&'a GenerationState, BatchId)> {
    let generations = state.tables.values().chain(&state.superseded);
    generations.filter_map(|generation| Some((generation, first_needed_by_any(generation, positions)?)))
}

fn first_needed_by_any(generation: &GenerationState, positions: &PositionsByConsumer) -> Option<BatchId> {
    positions.all().filter_map(|consumer| first_needed_by(generation, consumer)).min()
}

fn first_needed_by(generation: &GenerationState, consumer: &LoadProgress) -> Option<BatchId> {
    let loaded = consumer.of_generation(generation.table());
    let next = loaded.map_or(generation.began, |loaded| loaded.checkpoint_batch + 1);
    // The last changes of an ended table matter only if it is in the target, which is unknown until the loader has run.
    let is_unfinished = next <= generation.last_change && (loaded.is_some() || consumer.batch.is_none());
    (generation.tracked.is_active() || is_unfinished).then_some(next)
}

/// The files that are loaded, or never will be, and that were staged before the batch `swept`.
pub fn releasable(state: &ZoneState, positions: &PositionsByConsumer, swept: BatchId) -> Vec<String> {
    let is_swept = |key: &&str| keys::staging(key).is_some_and(|staging| staging.after < swept);
    let unneeded = state
        .files
        .iter()
        .filter(|(batch, part)| !positions.all().any(|consumer| is_needed(state, consumer, *batch, part)));
    unneeded.filter_map(|(_, part)| part.file()).filter(is_swept).map(str::to_owned).collect()
}

fn is_needed(state: &ZoneState, consumer: &LoadProgress, batch: BatchId, part: &Part) -> bool {
    let Some(generation) = state.generation(&part.table, part.generation) else { return false };
    if part.is_snapshot() {
        let is_loaded = consumer.of_generation(generation.table()).is_some();
        let staged = consumer.staged.get(&part.table);
        let is_staged = staged.is_some_and(|staged| staged.generation == part.generation && staged.batch >= batch);
        generation.tracked.is_active() && !is_loaded && !is_staged
    } else {
        part.is_changes() && first_needed_by(generation, consumer).is_some_and(|first| first <= batch)
    }
}

/// Of the data files that no longer have to stay: the orphans, and those that are kept as history, oldest first.
///
/// Files staged from `unsettled` on may yet be committed, and those of a later epoch are a successor's.
pub fn sort_out(
    state: &ZoneState,
    files: Vec<Object>,
    unsettled: BatchId,
    epoch: BatchId,
) -> (Vec<Object>, Vec<Object>) {
    let named: HashSet<&str> = state.files.iter().filter_map(|(_, part)| part.file()).collect();
    let (mut orphans, mut history) = (Vec::new(), Vec::new());
    for file in files.into_iter().filter(|file| !named.contains(file.key.as_str())) {
        match keys::staging(&file.key).filter(|staging| staging.epoch <= epoch) {
            Some(staging) if staging.after < state.swept => history.push(file),
            Some(staging) if staging.after < unsettled => orphans.push(file),
            _ => {}
        }
    }
    history.sort_by_key(|file| file.modified);
    (orphans, history)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_settled_file_of_no_successor_is_an_orphan() {
        let file =
            |name: &str| Object { key: format!("data/t/changes/{name}"), bytes: 1, modified: Default::default() };
        let names = ["4-1-0.parquet", "5-1-0.parquet", "9-2-0.parquet", "6-3-0.parquet", "notes.txt"];
        let mut state = ZoneState::default();
        state.swept = 5;
        let (orphans, history) = sort_out(&state, names.map(file).into(), 9, 2);
        let keys = |files: Vec<Object>| files.into_iter().map(|file| file.key).collect::<Vec<_>>();
        assert_eq!(keys(orphans), ["data/t/changes/5-1-0.parquet"]);
        assert_eq!(keys(history), ["data/t/changes/4-1-0.parquet"]);
    }
}
