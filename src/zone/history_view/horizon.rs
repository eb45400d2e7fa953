//! Turns a view of the history into a horizon, and applies to a view what its batches do not show.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use super::{GenerationHistory, HistoryView, ReloadHistory, SnapshotHistory};
use crate::{
    model::{BatchId, Generation, Position, Table},
    zone::{Part, PurgeRequest},
};

/// The most files that a base can have.
const BASE_FILE_BITS: u32 = 24;

impl HistoryView {
    /// Forgets what no restore to `position` or later needs. `batch` is the last one that the view has.
    pub(in crate::zone) fn begin_at(&mut self, batch: BatchId, position: Position) {
        self.generations.retain(|_, history| history.until.is_none_or(|until| until > position));
        for history in self.generations.values_mut() {
            history.folded_through = batch;
        }
        self.gaps.retain(|generation, _| self.generations.contains_key(generation));
        self.tables_added_later.clear();
        self.replayed.files.clear();
        self.replayed.coverage = Default::default();
        self.replayed.purges.clear();
        (self.batch, self.position, self.end) = (batch, position, position);
    }

    /// The last batch that the view has.
    pub(in crate::zone) fn last_batch(&self) -> BatchId {
        self.replayed.head
    }

    /// The keys of the files of all bases, snapshots and partial reloads.
    pub(in crate::zone) fn files(&self) -> impl Iterator<Item = &str> {
        let snapshots = self.generations.values().flat_map(|history| {
            [&history.snapshot].into_iter().chain(history.partial_reloads.iter().map(|reload| &reload.snapshot))
        });
        snapshots.flat_map(|snapshot| &snapshot.files).filter_map(|(_, part)| part.file())
    }

    /// Notes which of the horizon's files are gone.
    pub(in crate::zone) fn check_files(&mut self, existing: &HashSet<String>) {
        for history in self.generations.values_mut() {
            let reloads = history.partial_reloads.iter_mut().map(|reload| &mut reload.snapshot);
            for snapshot in reloads.chain([&mut history.snapshot]) {
                let mut keys = snapshot.files.iter().filter_map(|(_, part)| part.file());
                snapshot.is_incomplete |= keys.any(|key| !existing.contains(key));
            }
        }
    }

    /// Leaves out the columns whose values are purged, even if their rule has since been removed.
    pub(in crate::zone) fn hide(&mut self, requests: &[PurgeRequest]) {
        let mut by_table = HashMap::<_, Vec<_>>::new();
        requests.iter().for_each(|request| by_table.entry(&request.table.name).or_default().push(request));
        for history in self.generations.values_mut() {
            for request in by_table.get(&history.table.name).into_iter().flatten() {
                history.hide(request);
            }
        }
    }

    pub(in crate::zone) fn scrub(&mut self, requests: &[PurgeRequest]) {
        for request in requests {
            self.replayed.scrub(request);
            for history in self.generations.values_mut() {
                request.scrub(&mut history.table);
            }
        }
    }

    /// Each generation's table, with every column that its files may have.
    pub(in crate::zone) fn definitions(&self) -> impl Iterator<Item = Arc<Table>> {
        let with_former = |history: &GenerationHistory| {
            let columns = [&history.table.columns[..], &history.former_columns[..]].concat();
            Arc::new(Table { columns, ..(*history.table).clone() })
        };
        let current = self.replayed.tables.values().chain(&self.replayed.superseded);
        self.generations.values().map(with_former).chain(current.map(|state| state.table().clone()))
    }
}

impl GenerationHistory {
    /// Replaces the snapshot with a base at the horizon. It has the work of the partial reloads up to `last_reload`.
    ///
    /// A staging checkpoint names the last file that it has by its batch. New files get numbers that no earlier base
    /// has used, so that a restore can tell when the base has changed under it.
    pub fn set_base(&mut self, position: Position, files: Vec<Arc<Part>>, last_reload: Option<Generation>) {
        let files = (self.folded_through << BASE_FILE_BITS..).zip(files).collect();
        self.keep_as_base(position, files);
        self.folded_reload = self.folded_reload.max(last_reload);
        self.partial_reloads.retain(|reload| Some(reload.request.reload.id) > self.folded_reload);
        self.continue_reloads_from_base();
    }

    /// Makes these files the base at the horizon, since no change up to there affects them.
    pub fn keep_as_base(&mut self, position: Position, files: Vec<(BatchId, Arc<Part>)>) {
        self.snapshot = SnapshotHistory { files, position: Some(position), time_ms: 0, is_incomplete: false };
        self.has_base = true;
    }

    /// Gives up the files, because the generation can no longer be restored.
    pub fn lose_base(&mut self, has_no_room: bool) {
        self.snapshot = SnapshotHistory { is_incomplete: true, ..SnapshotHistory::default() };
        self.partial_reloads.clear();
        self.has_base = true;
        self.has_no_room |= has_no_room;
    }

    /// A partial reload that began before the base continues from there. The base may have some of its rows already.
    pub(super) fn continue_reloads_from_base(&mut self) {
        let Some(position) = self.snapshot.position.filter(|_| self.has_base) else { return };
        for ReloadHistory { request, first_batch, .. } in &mut self.partial_reloads {
            if request.held_from < position {
                *first_batch = self.folded_through + 1;
                Arc::make_mut(&mut request.reload).replaces_rows = true;
            }
        }
    }

    pub(super) fn set_table(&mut self, table: Table) {
        let gone = self.table.columns.iter().filter(|column| table.column_index(column.id).is_none()).cloned();
        for mut column in gone {
            column.value_in_older_rows = None;
            self.former_columns.push(column);
        }
        self.table = table.into();
    }

    fn hide(&mut self, request: &PurgeRequest) {
        let hidden = request.columns_of(&self.table);
        if hidden.iter().any(|id| self.table.key.contains(id)) {
            self.has_hidden_key = true;
        } else if !hidden.is_empty() {
            let mut table = (*self.table).clone();
            table.remove_columns(&hidden);
            self.set_table(table);
        }
    }
}
