use std::collections::BTreeMap;

use super::{
    merge::Selection,
    split::apply,
    workspace::{Blocking, Files, Workspace},
    *,
};
use crate::{
    model::{ChangeMetadata, ColumnKind, Op, Position, Rows, RowsBuilder, Table, Value},
    zone::fixtures,
};

/// A key, a number, and a large value that an update may leave out.
type Row = (i32, i32, Option<i32>);

/// Makes seeded changes to rows, and records them as the source would send them.
struct Source {
    random: fastrand::Rng,
    has_key: bool,
    keys: i32,
    rows: Vec<Row>,
    log: Vec<(Op, Row)>,
}

impl Source {
    fn change(&mut self) {
        let (key, values) = (self.random.i32(0..self.keys), if self.has_key { 1000 } else { 2 });
        let new = (key, self.random.i32(0..values), Some(self.random.i32(0..values)));
        let is_free = !self.has_key || self.rows.iter().all(|row| row.0 != key);
        let choice = self.random.u32(0..1000);
        if choice == 0 {
            self.rows.clear();
            self.log.push((Op::Truncate, new));
        } else if is_free && (choice < 350 || self.rows.is_empty()) {
            self.rows.push(new);
            self.log.push((Op::Insert, new));
        } else {
            let old = self.rows.swap_remove(self.random.usize(..self.rows.len()));
            if choice >= 850 {
                return self.log.push((Op::Delete, old));
            }
            let key = if is_free && self.random.bool() { key } else { old.0 };
            let is_unchanged = self.has_key && self.random.bool();
            if key != old.0 || !self.has_key {
                self.log.push((Op::Before, old));
            }
            self.log.push((Op::Update, (key, new.1, new.2.filter(|_| !is_unchanged))));
            self.rows.push((key, new.1, if is_unchanged { old.2 } else { new.2 }));
        }
    }

    fn take_changes(&mut self, workspace: &Workspace) -> Files {
        let columns = &workspace.table.columns;
        let mut builder = RowsBuilder::with_metadata(columns);
        for (op, (key, number, large)) in self.log.drain(..) {
            let values = [Value::Int32(key), Value::Int32(number), large.map_or(Value::Unchanged, Value::Int32)];
            values.into_iter().enumerate().for_each(|(index, value)| builder.push(index, value).unwrap());
            builder.end_change(op, ChangeMetadata::default());
        }
        let rows = Rows::new(&builder.finish().unwrap(), columns, ChangeMetadata::default()).unwrap();
        let mut writer = workspace.change_writer(workspace.file_bytes());
        (0..rows.len()).for_each(|row| writer.add_change(&rows, row, rows.op(row)).unwrap());
        writer.finish().unwrap()
    }
}

fn with_workspace(key: usize, slice_bytes: u64, test: impl FnOnce(&Workspace, &dyn Fn() -> usize)) {
    let (runtime, folder) = (tokio::runtime::Runtime::new().unwrap(), tempfile::tempdir().unwrap());
    let store = fixtures::store(folder.path());
    let zone = runtime.block_on(Zone::claim(store.clone())).unwrap();
    let blocking = runtime.block_on(async { Blocking::new(CancellationToken::new()) });
    let mut workspace = Workspace::new(&zone, &blocking, Table::sample(&[ColumnKind::Int32; 3], key), Position(1), 0);
    workspace.slice_bytes = slice_bytes;
    test(&workspace, &|| runtime.block_on(store.list("bases", None)).unwrap().len());
}

fn counted(rows: impl IntoIterator<Item = Row>) -> BTreeMap<Row, usize> {
    let mut counts = BTreeMap::new();
    rows.into_iter().for_each(|row| *counts.entry(row).or_default() += 1);
    counts
}

fn rows_in(workspace: &Workspace, base: &Files) -> BTreeMap<Row, usize> {
    let number = |value: Value| if let Value::Int32(number) = value { number } else { panic!("{value:?}") };
    counted(base.iter().flat_map(|file| {
        let rows = workspace.read(file).unwrap();
        let row = |row| (number(rows.value(0, row)), number(rows.value(1, row)), Some(number(rows.value(2, row))));
        (0..rows.len()).map(row).collect::<Vec<_>>()
    }))
}

#[test]
fn a_base_has_the_rows_of_its_source_however_the_changes_are_split() {
    for (seed, (key, keys, slice_bytes)) in
        (0..).zip([(1, 400, 1 << 20), (1, 2000, 24_000), (1, 2, 24_000), (1, 3000, 4_000), (0, 30, 24_000)])
    {
        with_workspace(key, slice_bytes, |workspace, files_stored| {
            let random = fastrand::Rng::with_seed(seed);
            let mut source = Source { random, has_key: key > 0, keys, rows: Vec::new(), log: Vec::new() };
            let mut base = Files::new();
            for changes in [900, 10, 900] {
                (0..changes).for_each(|_| source.change());
                base = apply(workspace, base, source.take_changes(workspace), &Selection::ALL).unwrap();
                assert_eq!(rows_in(workspace, &base), counted(source.rows.clone()), "seed {seed}");
                assert_eq!(files_stored(), base.len(), "temporary files are left");
            }
        });
    }
}

#[test]
fn a_change_rewrites_only_the_file_that_has_its_row_and_fails_if_there_is_none() {
    with_workspace(1, 7_200, |workspace, _| {
        let mut writer = workspace.base_writer(workspace.file_bytes());
        (0..1000).for_each(|key| writer.add(|_| Value::Int32(key)).unwrap());
        let before = writer.finish().unwrap();
        let update = |base: &Files, key| {
            let log = vec![(Op::Update, (key, -1, None))];
            let mut source = Source { random: fastrand::Rng::with_seed(0), has_key: true, keys: 0, rows: vec![], log };
            apply(workspace, base.clone(), source.take_changes(workspace), &Selection::ALL)
        };
        let after = update(&before, 500).unwrap();
        let kept = after.iter().filter(|file| before.iter().any(|old| old.file() == file.file())).count();
        assert_eq!((before.len(), kept), (10, 9));
        assert!(rows_in(workspace, &after).contains_key(&(500, -1, Some(500))));
        assert_eq!(update(&after, 1000).unwrap_err().reason, Reason::ZoneDamaged);
    });
}
