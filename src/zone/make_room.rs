//! Deletes history when the volume is short of space, so that capture can continue.
//!
//! A generation that loses one file can no longer be restored. So the files go one generation at a time, beginning with
//! those that are of no use to a restore, and then with the largest. The small tables then keep their bases.

use std::{cmp::Reverse, collections::BTreeMap, sync::atomic::Ordering};

use super::{
    Entry, SpacePriority, Zone,
    coverage::{Coverage, Restorable},
    keys::{self, BASES, HISTORY},
};
use crate::{
    model::{BatchId, Generation, Reason, Result},
    storage::Object,
};

/// The loaded files of one generation, or those that belong to no streamed generation.
struct FileGroup {
    generation: Option<Generation>,
    files: Vec<Object>,
}

impl Zone {
    /// `history` are the data files that every loader is done with.
    pub(super) async fn make_room(&self, mut history: Vec<Object>) -> Result<()> {
        let is_urgent =
            self.is_writer_blocked.swap(false, Ordering::Relaxed) || !self.has_room(0, SpacePriority::Capture);
        if self.has_room(0, SpacePriority::Retention) && !is_urgent {
            return Ok(());
        }
        history.extend(self.store.list(BASES, None).await?.into_iter().filter(|file| keys::is_parquet(&file.key)));
        let packs = self.list_packs(HISTORY).await?;
        let mut kept_bytes: u64 = history.iter().chain(packs.iter().map(|(_, pack)| pack)).map(|file| file.bytes).sum();
        // Data that is not loaded yet may be what fills the volume. A little history is not worth losing to that.
        let spared_bytes = if is_urgent { 0 } else { self.reserve_bytes() };
        // Free a little more than is needed, so that the next few writes do not each start a round.
        let margin = self.store.disk_space().map_or(0, |space| (space.total / 10).min(1 << 30));
        let is_done = |kept_bytes| kept_bytes <= spared_bytes || self.has_room(margin, SpacePriority::Retention);

        let groups = in_deletion_order(&self.state().coverage, history);
        for FileGroup { generation, files } in groups {
            if is_done(kept_bytes) {
                return Ok(());
            }
            self.mark_unrestorable(generation).await?;
            for files in files.chunks(8) {
                self.store.delete(files.iter().map(|file| file.key.clone()).collect()).await?;
                kept_bytes -= files.iter().map(|file| file.bytes).sum::<u64>();
                if is_done(kept_bytes) {
                    break;
                }
            }
            self.mark_unrestorable(generation).await?;
        }
        if kept_bytes > spared_bytes && !self.has_room(0, SpacePriority::Retention) {
            self.delete_packs_through(BatchId::MAX).await?;
            self.mark_all_unrestorable().await?;
        }
        Ok(())
    }

    /// Records that the history has a gap, which no restore can cross.
    pub(super) async fn mark_all_unrestorable(&self) -> Result<()> {
        let generations: Vec<_> = self.state().coverage.generations().map(|(generation, _)| generation).collect();
        self.mark_unrestorable(generations).await
    }

    /// A completely full volume takes no commit, so call this both before and after deleting.
    async fn mark_unrestorable(&self, generations: impl IntoIterator<Item = Generation>) -> Result<()> {
        let newly: Vec<_> = {
            let state = self.state();
            generations.into_iter().filter(|generation| !state.coverage.has_no_room_for(*generation)).collect()
        };
        if newly.is_empty() {
            return Ok(());
        }
        match self.commit_entry(Entry::HistoryDeleted(newly)).await {
            Err(error) if error.reason == Reason::ZoneFull => Ok(()),
            committed => committed,
        }
    }
}

/// Groups the files by generation, in the order in which they are deleted.
fn in_deletion_order(coverage: &Coverage, files: Vec<Object>) -> Vec<FileGroup> {
    let known: BTreeMap<_, _> = coverage.generations().map(|(id, it)| ((keys::folder(&it.table), id), it)).collect();
    let mut by_generation = BTreeMap::<_, Vec<_>>::new();
    for file in files {
        let owner = keys::parse_owner(&file.key).and_then(|owner| {
            let ((folder, id), _) = known.range(..=(owner.folder.to_owned(), owner.id)).next_back()?;
            (folder == owner.folder && (owner.is_partial_reload || *id == owner.id)).then_some(*id)
        });
        by_generation.entry(owner).or_default().push(file);
    }
    let mut groups: Vec<_> =
        by_generation.into_iter().map(|(generation, files)| FileGroup { generation, files }).collect();
    for group in &mut groups {
        // The newest changes go last, since a change of position can use them without a base.
        group.files.sort_by_key(|file| (file.key.contains("/changes/"), file.modified));
    }
    groups.sort_by_cached_key(|group| {
        let covered = group.generation.and_then(|generation| coverage.of(generation));
        let is_restorable = covered.is_some_and(|covered| matches!(covered.restorable, Restorable::From(_)));
        (is_restorable, Reverse(group.files.iter().map(|file| file.bytes).sum::<u64>()))
    });
    groups
}
