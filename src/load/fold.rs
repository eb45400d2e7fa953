//! Folds a sequence of one table's changes into their net effect on the target. No I/O.
//!
//! An update does not send an unchanged TOAST value, so keeping only each key's last change would lose it. The value is
//! either in an earlier change of the sequence, or in the target under the key that the row had when the sequence
//! began, however often the key has changed since.

mod versions;

use std::{hash::BuildHasher, ops::Range};

use hashbrown::{DefaultHashBuilder, HashTable};

use crate::model::{
    ChangeSet, Op, Position, Removal, RowImage, RowMatcher, RowRef, Rows, Table, Truncates, UnchangedToast, Write,
};

/// The changes of some rows that a partial reload's snapshot already reflects.
#[derive(Clone)]
pub struct SkippedChanges {
    pub rows: RowMatcher,
    pub commits: Range<Position>,
}

impl SkippedChanges {
    fn contains(&self, rows: &Rows, row: usize) -> bool {
        self.commits.contains(&rows.metadata(row).position)
            && rows.op(row) != Op::Truncate
            && self.rows.matches(|index| rows.value(index, row))
    }

    /// Whether the whole table was truncated meanwhile. Loading that would remove the snapshot's rows too.
    pub fn has_truncate(&self, table: &Table, parts: &[Rows]) -> bool {
        let is_truncate =
            |rows: &Rows, row| rows.op(row) == Op::Truncate && self.commits.contains(&rows.metadata(row).position);
        table.loading.truncates == Truncates::Apply
            && parts.iter().any(|rows| (0..rows.len()).any(|row| is_truncate(rows, row)))
    }
}

/// Folds the changes whose commit position is within `commits`, and ignores the rest.
pub fn fold(table: &Table, parts: Vec<Rows>, commits: Range<Position>) -> ChangeSet {
    fold_except(table, parts, commits, None)
}

pub fn fold_except(
    table: &Table,
    parts: Vec<Rows>,
    commits: Range<Position>,
    skipped: Option<&SkippedChanges>,
) -> ChangeSet {
    let rows = parts.iter().zip(0..).flat_map(|(rows, part)| (0..rows.len()).map(move |row| (rows, part, row)));
    let wanted = rows.filter(|(rows, _, row)| {
        commits.contains(&rows.metadata(*row).position) && !skipped.is_some_and(|skipped| skipped.contains(rows, *row))
    });
    let changes = wanted.map(|(rows, part, row)| (rows.op(row), RowRef { part, row: row as u32 }));
    let changes: Vec<_> =
        changes.filter(|(op, _)| *op != Op::Truncate || table.loading.truncates == Truncates::Apply).collect();
    let folded = if table.is_append_only() {
        fold_append_only(table, &parts, &changes)
    } else if table.keeps_versions() {
        versions::fold_versions(table, &parts, &changes)
    } else if table.key.is_empty() {
        fold_keyless(table, &parts, &changes)
    } else {
        fold_by_key(table, &parts, &changes)
    };
    ChangeSet { parts, ..folded }
}

/// Keeps every change as a row of its own. When an update changes the key, the old key gets a delete.
fn fold_append_only(table: &Table, parts: &[Rows], changes: &[(Op, RowRef)]) -> ChangeSet {
    let has_unchanged_toast = changes.iter().any(|(_, at)| unchanged_columns(parts, *at).next().is_some());
    let mut keys = has_unchanged_toast.then(|| KeyTracker::new(table, parts));
    let write = |&(op, at): &(Op, RowRef)| {
        let resolved = keys.as_mut().and_then(|keys| keys.apply(op, at));
        let image = resolved.unwrap_or(RowImage { row: at, unchanged_toast: None });
        Write { op: if op == Op::Before { Op::Delete } else { op }, metadata_row: at, image, is_new_key: true }
    };
    ChangeSet { writes: changes.iter().map(write).collect(), ..ChangeSet::default() }
}

/// Counts the copies of each distinct row, so that a delete cancels an earlier insert of an equal row.
fn fold_keyless(table: &Table, parts: &[Rows], changes: &[(Op, RowRef)]) -> ChangeSet {
    let (truncate, changes) = match changes.iter().rposition(|(op, _)| *op == Op::Truncate) {
        Some(last) => (Some(changes[last].1), &changes[last + 1..]),
        None => (None, changes),
    };
    let mut folded = ChangeSet { truncate, ..ChangeSet::default() };
    let write = |at| Write {
        op: Op::Insert,
        metadata_row: at,
        image: RowImage { row: at, unchanged_toast: None },
        is_new_key: true,
    };
    if changes.iter().all(|(op, _)| *op == Op::Insert) {
        folded.writes.extend(changes.iter().map(|(_, at)| write(*at)));
        return folded;
    }
    let mut rows = RowMap::<(Vec<RowRef>, Option<Removal>)>::new(parts, (0..table.columns.len()).collect());
    for &(op, at) in changes {
        let (added, removed) = rows.entry(at, Default::default);
        if matches!(op, Op::Insert | Op::Update) {
            added.push(at);
        } else if added.pop().is_none() {
            *removed = Some(Removal { row: at, copies: removed.map_or(1, |removed| removed.copies + 1) });
        }
    }
    for (_, (added, removed)) in rows.slots {
        folded.writes.extend(added.into_iter().map(write));
        folded.removals.extend(removed);
    }
    folded
}

/// Keeps the last state of each key. The result is sorted by key, which makes the target's index lookups faster.
fn fold_by_key(table: &Table, parts: &[Rows], changes: &[(Op, RowRef)]) -> ChangeSet {
    let mut keys = KeyTracker::new(table, parts);
    let has_soft_deletes = table.has_soft_deletes();
    let mut folded = ChangeSet::default();
    for &(op, at) in changes {
        if op == Op::Truncate {
            // The first truncate counts, because a later one does not change rows that are already marked as deleted.
            folded.truncate.get_or_insert(at);
        }
        keys.apply(op, at);
    }
    // Otherwise the target may still have a row for a key that is new in the source.
    let mirrors_source = !has_soft_deletes && table.loading.truncates == Truncates::Apply;
    let RowMap { mut slots, bytes, .. } = keys.keys;
    slots.sort_unstable_by(|(left, _), (right, _)| bytes[left.clone()].cmp(&bytes[right.clone()]));
    for (_, KeyState { last_change: last, image, deleted, is_new }) in slots {
        match image {
            Some(image) if has_soft_deletes || !deleted => {
                let op = if deleted { Op::Delete } else { Op::Update };
                folded.writes.push(Write { op, metadata_row: last, image, is_new_key: is_new && mirrors_source });
            }
            // A truncate has no key to remove, and it removes the old row anyway.
            _ if parts[last.part as usize].op(last.row as usize) == Op::Truncate => {}
            _ => folded.removals.push(Removal { row: last, copies: 1 }),
        }
    }
    folded
}

/// The indexes of the columns in which the row has an unchanged TOAST value.
fn unchanged_columns(parts: &[Rows], at: RowRef) -> impl Iterator<Item = usize> {
    parts[at.part as usize].unchanged(at.row as usize)
}

struct KeyState {
    last_change: RowRef,
    /// The last values that the key had in this sequence.
    image: Option<RowImage>,
    deleted: bool,
    /// The key's first change was an insert, or an update that moved a row to it.
    is_new: bool,
}

/// Tracks the state of each key from one change to the next.
struct KeyTracker<'a> {
    keys: RowMap<'a, KeyState>,
    /// After an [`Op::Before`]: the row that the next update moves to another key, and its old key.
    moving: Option<(Option<RowImage>, RowRef)>,
}

impl<'a> KeyTracker<'a> {
    fn new(table: &Table, parts: &'a [Rows]) -> Self {
        Self { keys: RowMap::new(parts, table.key_indexes()), moving: None }
    }

    /// Applies one change. Returns the resulting row, unless the change deletes it.
    fn apply(&mut self, op: Op, at: RowRef) -> Option<RowImage> {
        if op == Op::Truncate {
            for (_, slot) in self.keys.slots.iter_mut().filter(|(_, slot)| !slot.deleted) {
                slot.deleted = true;
                slot.last_change = at;
            }
            return None;
        }
        let parts = self.keys.parts;
        let moved = self.moving.take();
        let is_new = op == Op::Insert || moved.is_some();
        let slot = self.keys.entry(at, || KeyState { last_change: at, image: None, deleted: false, is_new });
        slot.last_change = at;
        slot.deleted = matches!(op, Op::Delete | Op::Before);
        if slot.deleted {
            self.moving = (op == Op::Before).then(|| (slot.image.clone(), at));
            return None;
        }
        let (before, old_key) = moved.unwrap_or_else(|| (slot.image.take(), at));
        let cells: Vec<_> = unchanged_columns(parts, at)
            .map(|column| (column, before.as_ref().and_then(|before| before.row_holding(column))))
            .collect();
        let origin = before.and_then(|before| before.old_key_row()).unwrap_or(old_key);
        slot.image = Some(RowImage {
            row: at,
            unchanged_toast: (!cells.is_empty()).then(|| Box::new(UnchangedToast { cells, old_key_row: origin })),
        });
        slot.image.clone()
    }
}

/// A map whose key is some columns of a row. All keys are encoded into one allocation.
struct RowMap<'a, T> {
    parts: &'a [Rows],
    columns: Vec<usize>,
    bytes: Vec<u8>,
    slots: Vec<(Range<usize>, T)>,
    index: HashTable<usize>,
    hasher: DefaultHashBuilder,
}

impl<'a, T> RowMap<'a, T> {
    fn new(parts: &'a [Rows], columns: Vec<usize>) -> Self {
        let index = HashTable::with_capacity(parts.iter().map(Rows::len).sum());
        Self { parts, columns, bytes: Vec::new(), slots: Vec::new(), index, hasher: DefaultHashBuilder::default() }
    }

    /// Returns the value for the row's key, and calls `initial` to create it if the key is new.
    fn entry(&mut self, at: RowRef, initial: impl FnOnce() -> T) -> &mut T {
        let Self { parts, columns, bytes, slots, index, hasher } = self;
        let start = bytes.len();
        for &column in columns.iter() {
            parts[at.part as usize].value(column, at.row as usize).write_key(bytes);
        }
        let key = &bytes[start..];
        let key_of = |&slot: &usize| &bytes[slots[slot].0.clone()];
        let found = index.entry(hasher.hash_one(key), |slot| key_of(slot) == key, |slot| hasher.hash_one(key_of(slot)));
        let slot = *found.or_insert(slots.len()).get();
        if slot == slots.len() {
            slots.push((start..bytes.len(), initial()));
        } else {
            bytes.truncate(start);
        }
        &mut slots[slot].1
    }
}

#[cfg(test)]
mod tests;
