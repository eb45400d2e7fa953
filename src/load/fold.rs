//! Reduces a run of one table's changes to what the target must do. No I/O.
//!
//! An update does not send a large value that it left alone. The value is either in an earlier row of the run, or in
//! the target under the key that the row had when the run began, however often the key has changed since.

use std::{hash::BuildHasher, ops::Range};

use hashbrown::{DefaultHashBuilder, HashTable};

use crate::model::{ChangeSet, Op, Position, Removal, RowImage, RowRef, Rows, Table, Truncates, UnchangedToast, Write};

/// Only the rows that commit within `commits` count.
pub fn fold(table: &Table, parts: Vec<Rows>, commits: Range<Position>) -> ChangeSet {
    let rows = parts.iter().zip(0..).flat_map(|(rows, part)| (0..rows.len()).map(move |row| (rows, part, row)));
    let wanted = rows.filter(|(rows, _, row)| commits.contains(&rows.metadata(*row).position));
    let changes = wanted.map(|(rows, part, row)| (rows.op(row), RowRef { part, row: row as u32 }));
    let changes: Vec<_> =
        changes.filter(|(op, _)| *op != Op::Truncate || table.loading.truncates == Truncates::Apply).collect();
    let delta = if table.is_append_only() {
        log(table, &parts, &changes)
    } else if table.key.is_empty() {
        count(table, &parts, &changes)
    } else {
        latest(table, &parts, &changes)
    };
    ChangeSet { parts, ..delta }
}

/// Every change as a row of its own. An old key that is given up is a delete.
fn log(table: &Table, parts: &[Rows], changes: &[(Op, RowRef)]) -> ChangeSet {
    let carries = changes.iter().any(|(_, at)| unchanged(parts, *at).next().is_some());
    let mut keys = carries.then(|| History::new(table, parts));
    let write = |&(op, at): &(Op, RowRef)| {
        let followed = keys.as_mut().and_then(|keys| keys.follow(op, at));
        let image = followed.unwrap_or(RowImage { row: at, unchanged_toast: None });
        Write { op: if op == Op::Before { Op::Delete } else { op }, metadata_row: at, image, is_new_key: true }
    };
    ChangeSet { writes: changes.iter().map(write).collect(), ..ChangeSet::default() }
}

/// Without a key, equal rows are counted up and down.
fn count(table: &Table, parts: &[Rows], changes: &[(Op, RowRef)]) -> ChangeSet {
    let cut = changes.iter().rposition(|(op, _)| *op == Op::Truncate);
    let (truncate, changes) = (cut.map(|cut| changes[cut].1), &changes[cut.map_or(0, |cut| cut + 1)..]);
    let mut delta = ChangeSet { truncate, ..ChangeSet::default() };
    let write = |at| Write {
        op: Op::Insert,
        metadata_row: at,
        image: RowImage { row: at, unchanged_toast: None },
        is_new_key: true,
    };
    if changes.iter().all(|(op, _)| *op == Op::Insert) {
        delta.writes.extend(changes.iter().map(|(_, at)| write(*at)));
        return delta;
    }
    let mut rows = Keyed::<(Vec<RowRef>, Option<Removal>)>::new(parts, (0..table.columns.len()).collect());
    for &(op, at) in changes {
        let (added, removed) = rows.entry(at, Default::default);
        if matches!(op, Op::Insert | Op::Update) {
            added.push(at);
        } else if added.pop().is_none() {
            *removed = Some(Removal { row: at, copies: removed.map_or(1, |removed| removed.copies + 1) });
        }
    }
    for (_, (added, removed)) in rows.slots {
        delta.writes.extend(added.into_iter().map(write));
        delta.removals.extend(removed);
    }
    delta
}

/// The last state of each key, in the order of the keys, which is kind to the target's index.
fn latest(table: &Table, parts: &[Rows], changes: &[(Op, RowRef)]) -> ChangeSet {
    let (mut keys, soft) = (History::new(table, parts), table.has_soft_deletes());
    let mut delta = ChangeSet::default();
    for &(op, at) in changes {
        if op == Op::Truncate {
            // Rows that an earlier one marked stay as that one left them.
            delta.truncate.get_or_insert(at);
        }
        keys.follow(op, at);
    }
    let is_exact = !soft && table.loading.truncates == Truncates::Apply;
    let Keyed { mut slots, bytes, .. } = keys.keys;
    slots.sort_unstable_by(|(left, _), (right, _)| bytes[left.clone()].cmp(&bytes[right.clone()]));
    for (_, Slot { last, image, deleted, new }) in slots {
        match image {
            Some(image) if soft || !deleted => {
                let op = if deleted { Op::Delete } else { Op::Update };
                delta.writes.push(Write { op, metadata_row: last, image, is_new_key: new && is_exact });
            }
            // The row of a truncate holds no key, and the truncate itself removes the old row.
            _ if parts[last.part as usize].op(last.row as usize) == Op::Truncate => {}
            _ => delta.removals.push(Removal { row: last, copies: 1 }),
        }
    }
    delta
}

fn unchanged(parts: &[Rows], at: RowRef) -> impl Iterator<Item = usize> {
    parts[at.part as usize].unchanged(at.row as usize)
}

struct Slot {
    last: RowRef,
    /// The last values that the key had in this run.
    image: Option<RowImage>,
    deleted: bool,
    /// Its first change was an insert.
    new: bool,
}

/// What each key holds as the run goes on.
struct History<'a> {
    keys: Keyed<'a, Slot>,
    /// The row that the next update moves to another key, and its old key.
    moving: Option<(Option<RowImage>, RowRef)>,
}

impl<'a> History<'a> {
    fn new(table: &Table, parts: &'a [Rows]) -> Self {
        Self { keys: Keyed::new(parts, table.key_indexes()), moving: None }
    }

    /// Returns the new row, if the change leaves one.
    fn follow(&mut self, op: Op, at: RowRef) -> Option<RowImage> {
        if op == Op::Truncate {
            let live = self.keys.slots.iter_mut().map(|(_, slot)| slot).filter(|slot| !slot.deleted);
            live.for_each(|slot| (slot.deleted, slot.last) = (true, at));
            return None;
        }
        let (parts, moved) = (self.keys.parts, self.moving.take());
        let new = op == Op::Insert || moved.is_some();
        let slot = self.keys.entry(at, || Slot { last: at, image: None, deleted: false, new });
        (slot.last, slot.deleted) = (at, matches!(op, Op::Delete | Op::Before));
        if slot.deleted {
            self.moving = (op == Op::Before).then(|| (slot.image.clone(), at));
            return None;
        }
        let (before, old_key) = moved.unwrap_or_else(|| (slot.image.take(), at));
        let cells: Vec<_> = unchanged(parts, at)
            .map(|position| (position, before.as_ref().and_then(|before| before.row_holding(position))))
            .collect();
        let origin = before.and_then(|before| before.origin()).unwrap_or(old_key);
        slot.image = Some(RowImage {
            row: at,
            unchanged_toast: (!cells.is_empty()).then(|| Box::new(UnchangedToast { cells, origin })),
        });
        slot.image.clone()
    }
}

/// A map from some columns of a row, with all keys in one allocation.
struct Keyed<'a, T> {
    parts: &'a [Rows],
    columns: Vec<usize>,
    bytes: Vec<u8>,
    slots: Vec<(Range<usize>, T)>,
    index: HashTable<usize>,
    hasher: DefaultHashBuilder,
}

impl<'a, T> Keyed<'a, T> {
    fn new(parts: &'a [Rows], columns: Vec<usize>) -> Self {
        let index = HashTable::with_capacity(parts.iter().map(Rows::len).sum());
        Self { parts, columns, bytes: Vec::new(), slots: Vec::new(), index, hasher: DefaultHashBuilder::default() }
    }

    fn entry(&mut self, at: RowRef, first: impl FnOnce() -> T) -> &mut T {
        let Self { parts, columns, bytes, slots, index, hasher } = self;
        let start = bytes.len();
        columns.iter().for_each(|&position| parts[at.part as usize].value(position, at.row as usize).write_key(bytes));
        let (key, key_of) = (&bytes[start..], |&slot: &usize| &bytes[slots[slot].0.clone()]);
        let found = index.entry(hasher.hash_one(key), |slot| key_of(slot) == key, |slot| hasher.hash_one(key_of(slot)));
        let slot = *found.or_insert(slots.len()).get();
        if slot == slots.len() {
            slots.push((start..bytes.len(), first()));
        } else {
            bytes.truncate(start);
        }
        &mut slots[slot].1
    }
}

#[cfg(test)]
mod tests;
