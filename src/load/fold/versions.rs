//! Folds the changes of an `Scd2` table into the versions of each key. No I/O.

use super::{KeyTracker, RowMap};
use crate::model::{ChangeSet, Op, Removal, RowImage, RowRef, Rows, Table, Validity, Write};

/// What a key has from some time on.
struct State {
    from_us: i64,
    change: RowRef,
    /// `None` if the key is deleted.
    image: Option<RowImage>,
}

pub fn fold_versions(table: &Table, parts: &[Rows], changes: &[(Op, RowRef)]) -> ChangeSet {
    let mut folded = ChangeSet::default();
    let mut images = KeyTracker::new(table, parts);
    let mut histories = RowMap::<Vec<State>>::new(parts, table.key_indexes());
    let mut first_truncate_us = i64::MAX;
    let mut last_truncate_us = i64::MIN;
    for &(op, change) in changes {
        let image = images.apply(op, change);
        let from_us = parts[change.part as usize].metadata(change.row as usize).time_us.max(last_truncate_us);
        if op != Op::Truncate {
            append(histories.entry(change, Vec::new), State { from_us, change, image });
            continue;
        }
        folded.truncate.get_or_insert(change);
        first_truncate_us = first_truncate_us.min(from_us);
        last_truncate_us = from_us;
        for (_, history) in &mut histories.slots {
            if history.last().is_some_and(|state| state.image.is_some()) {
                append(history, State { from_us, change, image: None });
            }
        }
    }

    let RowMap { mut slots, bytes, .. } = histories;
    slots.sort_unstable_by(|(left, _), (right, _)| bytes[left.clone()].cmp(&bytes[right.clone()]));
    for (_, mut history) in slots {
        history.dedup_by(|later, earlier| {
            // The target applies the changes on each side of the truncate separately, so no version may span it.
            let spans_truncate = earlier.from_us < first_truncate_us && first_truncate_us <= later.from_us;
            let images = earlier.image.as_ref().zip(later.image.as_ref());
            !spans_truncate && images.is_some_and(|(earlier, later)| have_same_values(table, parts, earlier, later))
        });
        add_history(&mut folded, history, first_truncate_us);
    }
    folded
}

/// Adds a key's next state. It replaces the last one if that has lasted no time, as within one transaction.
fn append(history: &mut Vec<State>, mut state: State) {
    if let Some(replaced) = history.pop_if(|last| last.from_us >= state.from_us) {
        state.from_us = replaced.from_us;
    }
    history.push(state);
}

fn add_history(folded: &mut ChangeSet, history: Vec<State>, first_truncate_us: i64) {
    let mut states = history.into_iter().peekable();
    let mut is_first = true;
    while let Some(State { from_us, change, image }) = states.next() {
        let validity = Validity { from_us, to_us: states.peek().map(|next| next.from_us), is_first };
        match image {
            Some(image) => {
                folded.writes.push(Write { op: Op::Update, metadata_row: change, image, is_new_key: false });
                folded.validities.insert(change, validity);
            }
            // Any other delete ends a version of this change set, or one that the truncate ends anyway.
            None if is_first && from_us < first_truncate_us => {
                folded.removals.push(Removal { row: change, copies: 1 });
                folded.validities.insert(change, validity);
            }
            None => {}
        }
        is_first = false;
    }
}

/// A value that only the target has is known to equal nothing but itself.
fn have_same_values(table: &Table, parts: &[Rows], one: &RowImage, other: &RowImage) -> bool {
    let value = |at: RowRef, index| parts[at.part as usize].value(index, at.row as usize);
    table.compared_columns().all(|(index, _)| match (one.row_holding(index), other.row_holding(index)) {
        (Some(one), Some(other)) => one == other || value(one, index).is_identical_to(value(other, index)),
        (None, None) => one.old_key_row() == other.old_key_row(),
        _ => false,
    })
}
