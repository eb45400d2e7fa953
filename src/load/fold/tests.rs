//! Random histories of a small table are folded in random slices and applied to a model of a target.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::model::{ChangeMetadata, ColumnKind, Deletes, LoadingMode, RowsBuilder, Value, testing::seeded};

/// For each key: its TOAST value, and whether the row is marked as deleted.
type Contents = BTreeMap<i32, (i32, bool)>;
/// An operation, a key and a TOAST value, which is `None` if it is unchanged.
type Change = (Op, i32, Option<i32>);

/// Plays `(action, key, other key)` on a source that keeps its deleted rows. Returns the changes of each action.
fn play(actions: &[(u8, i32, i32)], source: &mut Contents) -> Vec<Vec<Change>> {
    let play_one = |(&(action, key, other), value): (&(u8, i32, i32), i32)| {
        let live = |key| source.get(&key).filter(|row| !row.1).map(|row| row.0);
        let (changes, rows) = match (action, live(key), live(other)) {
            (0, ..) => (vec![(Op::Truncate, 0, None)], source.iter().map(|(key, row)| (*key, (row.0, true))).collect()),
            (_, None, _) => (vec![(Op::Insert, key, Some(value))], vec![(key, (value, false))]),
            (1..4, Some(old), _) => (vec![(Op::Delete, key, None)], vec![(key, (old, true))]),
            (4..7, ..) => (vec![(Op::Update, key, Some(value))], vec![(key, (value, false))]),
            (7..14, Some(old), None) => (
                vec![(Op::Before, key, None), (Op::Update, other, None)],
                vec![(key, (old, true)), (other, (old, false))],
            ),
            _ => (vec![(Op::Update, key, None)], vec![]),
        };
        source.extend(rows);
        changes
    };
    actions.iter().zip(100..).map(play_one).collect()
}

fn rows(table: &Table, changes: &[Change]) -> Rows {
    let mut rows = RowsBuilder::with_metadata(&table.columns);
    for &(op, key, toast) in changes {
        rows.push(0, Value::Int32(key)).unwrap();
        rows.push(1, toast.map_or(if op == Op::Update { Value::Unchanged } else { Value::Null }, Value::Int32))
            .unwrap();
        rows.end_change(op, ChangeMetadata::default());
    }
    Rows::new(&rows.finish().unwrap(), &table.columns, ChangeMetadata::default()).unwrap()
}

fn number(value: Value) -> i32 {
    match value {
        Value::Int32(number) => number,
        other => panic!("{other:?} reached the target"),
    }
}

fn apply(table: &Table, folded: &ChangeSet, target: &mut Contents) {
    let before = target.clone();
    let key = |row| number(folded.value(row, 0));
    let toast = |image: &RowImage| {
        image.old_key_row().map_or_else(|| number(folded.image_value(image, 1)), |origin| before[&key(origin)].0)
    };
    if folded.truncate.is_some() {
        target.values_mut().for_each(|row| row.1 = true);
    }
    for removal in &folded.removals {
        target.entry(key(removal.row)).and_modify(|row| row.1 = true);
    }
    for write in &folded.writes {
        match write.op {
            Op::Truncate => target.values_mut().for_each(|row| row.1 = true),
            Op::Delete if table.is_append_only() => target.get_mut(&key(write.image.row)).unwrap().1 = true,
            op => {
                let replaced = target.insert(key(write.image.row), (toast(&write.image), op == Op::Delete));
                assert!(
                    table.is_append_only() || !write.is_new_key || replaced.is_none_or(|row| row.1),
                    "a new row was there already"
                );
            }
        }
    }
}

fn actions() -> impl Strategy<Value = Vec<(u8, i32, i32)>> {
    prop::collection::vec((0..20_u8, 0..5, 0..5), 1..60)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_target_ends_as_the_source_does(
        actions in actions(),
        slice in 1..20_usize,
        (mode, deletes) in prop::sample::select(&[
            (LoadingMode::UpsertMerge, Deletes::Hard),
            (LoadingMode::UpsertMerge, Deletes::Soft),
            (LoadingMode::AppendOnly, Deletes::Hard),
        ][..]),
    ) {
        let mut table = Table::sample(&[ColumnKind::Int32; 2], 1);
        table.loading.mode = mode;
        table.loading.deletes = deletes;
        let (mut source, mut target) = (Contents::new(), Contents::new());
        for slice in play(&actions, &mut source).chunks(slice) {
            let parts = slice.chunks(3).map(|part| rows(&table, &part.concat())).collect();
            apply(&table, &fold(&table, parts, Position::START..Position::MAX), &mut target);
        }
        if deletes == Deletes::Hard {
            source.retain(|_, row| !row.1);
            target.retain(|_, row| !row.1);
        }
        prop_assert_eq!(target, source);
    }

    #[test]
    fn a_keyless_table_ends_with_as_many_copies(actions in actions(), slice in 1..20_usize) {
        let table = Table::sample(&[ColumnKind::Int32; 2], 0);
        let (mut source, mut target) = ([0_u32; 5], [0_u32; 5]);
        let mut change = |&(action, row, _): &(u8, i32, i32)| {
            let op = if action == 0 { Op::Truncate } else if action < 10 && source[row as usize] > 0 { Op::Delete } else { Op::Insert };
            match op {
                Op::Truncate => source = [0; 5],
                Op::Delete => source[row as usize] -= 1,
                _ => source[row as usize] += 1,
            }
            (op, row, Some(0))
        };
        for slice in actions.iter().map(&mut change).collect::<Vec<_>>().chunks(slice) {
            let folded = fold(&table, vec![rows(&table, slice)], Position::START..Position::MAX);
            target = if folded.truncate.is_some() { [0; 5] } else { target };
            folded.removals.iter().for_each(|removal| target[number(folded.value(removal.row, 0)) as usize] -= removal.copies);
            folded.writes.iter().for_each(|write| target[number(folded.image_value(&write.image, 0)) as usize] += 1);
        }
        prop_assert_eq!(target, source);
    }
}
