//! What the loader still needs, and what may go. No I/O.

use std::collections::HashSet;

use super::{GenerationState, Part, ZoneState, keys};
use crate::{
    model::{BatchId, Facts, Generation, TableName},
    storage::Object,
};

/// The first manifest that some table has yet to load.
pub fn first_needed(state: &ZoneState, facts: &Facts) -> BatchId {
    needs(state, facts).map(|(_, first)| first).fold(state.head + 1, BatchId::min)
}

/// The same, but for the tables that stand still. Their changes can be kept apart.
pub fn first_needed_by_moving(state: &ZoneState, facts: &Facts) -> BatchId {
    let stands_still = |log: &GenerationState| {
        log.is_paused() || log.behind_from.is_some() || facts.trouble(&log.table().name).is_some()
    };
    let moving = needs(state, facts).filter(|(log, _)| !stands_still(log));
    moving.map(|(_, first)| first).fold(state.head + 1, BatchId::min)
}

/// The generations that need batches before `floor`, each with the first that is still there.
pub fn behind(state: &ZoneState, facts: &Facts, floor: BatchId) -> Vec<(Generation, BatchId)> {
    let firsts = needs(state, facts).map(|(log, first)| (log.table().generation, first.max(state.floor_of(log))));
    firsts.filter(|(_, first)| *first < floor).collect()
}

/// The tables that ended before this time, and whose changes are all loaded.
pub fn finished_before(state: &ZoneState, facts: &Facts, time_ms: i64) -> Vec<TableName> {
    let is_finished = |log: &&GenerationState| {
        log.ended_ms.is_some_and(|ended| ended < time_ms)
            && first_needed_by(log, facts).is_none()
            && state.superseded.iter().all(|older| older.table().name != log.table().name)
    };
    state.tables.values().filter(is_finished).map(|log| log.table().name.clone()).collect()
}

fn needs<'a>(state: &'a ZoneState, facts: &'a Facts) -> impl Iterator<Item = (&'a GenerationState, BatchId)> {
    state.tables.values().chain(&state.superseded).filter_map(|log| Some((log, first_needed_by(log, facts)?)))
}

fn first_needed_by(log: &GenerationState, facts: &Facts) -> Option<BatchId> {
    let table = log.table();
    let recorded = facts.loaded.get(&table.name).filter(|loaded| loaded.generation == table.generation);
    let next = recorded.map_or(log.began, |loaded| loaded.checkpoint_batch + 1);
    // A table that has left is finished only if it is in the target, which the loader must have looked at.
    let unfinished = next <= log.last_change && (recorded.is_some() || facts.loaded_batch.is_none());
    (log.tracked.is_active() || unfinished).then_some(next)
}

/// The files that are loaded, or never will be, and that were staged before `swept`.
pub fn releasable(state: &ZoneState, facts: &Facts, swept: BatchId) -> Vec<String> {
    let is_swept = |key: &&str| keys::staging(key).is_some_and(|staging| staging.after < swept);
    let unneeded = state.files.iter().filter(|(batch, part)| !is_needed(state, facts, *batch, part));
    unneeded.filter_map(|(_, part)| part.file()).filter(is_swept).map(str::to_owned).collect()
}

fn is_needed(state: &ZoneState, facts: &Facts, batch: BatchId, part: &Part) -> bool {
    let Some(log) = state.generation(&part.table, part.generation) else { return false };
    if part.is_snapshot() {
        let installed = facts.loaded.get(&part.table).is_some_and(|loaded| loaded.generation == part.generation);
        let built = facts.built.get(&part.table).is_some_and(|built| built.0 == part.generation && built.1 >= batch);
        log.tracked.is_active() && !installed && !built
    } else {
        part.is_changes() && first_needed_by(log, facts).is_some_and(|first| first <= batch)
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
