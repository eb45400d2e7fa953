//! A River from the source under test into PostgreSQL, the tables that the cases share, and the comparison of rows.

use std::ops::{Deref, DerefMut};

use super::{Server, TestSource};
use crate::{
    conformance::targets::{TableContents, TestTarget},
    rig::{NEWEST, Outcome, Postgres, River, Worker, eventually, holds, same_lines},
};

pub const ITEMS: &str = "CREATE TABLE items (id int PRIMARY KEY, name text);
    INSERT INTO items VALUES (1, 'item 1'), (2, 'item 2'), (3, 'item 3'), (4, 'item 4'), (5, 'item 5');";

/// An insert, an update and a delete on [`ITEMS`]. Rounds count from 1, and must be run in order.
pub fn item_changes(round: u32) -> String {
    format!(
        "INSERT INTO items VALUES ({round} + 5, 'new');
         UPDATE items SET name = concat(name, '+') WHERE id = {round} + 4;
         DELETE FROM items WHERE id = {round};"
    )
}

/// The list after `VALUES`, with one row for each input.
pub fn values<T>(inputs: impl IntoIterator<Item = T>, row: impl Fn(T) -> String) -> String {
    inputs.into_iter().map(|input| format!("({})", row(input))).collect::<Vec<_>>().join(", ")
}

/// Inserts a row for each id, with a name of 32 characters that compresses badly.
pub fn insert_rows(table: &str, ids: impl IntoIterator<Item = u64>) -> String {
    let rows = values(ids, |id| format!("{id}, '{:032x}'", fastrand::Rng::with_seed(id).u128(..)));
    format!("INSERT INTO {table} VALUES {rows};")
}

/// Creates the table `many`, with the columns of [`ITEMS`] and this many rows.
pub fn many(rows: u64) -> String {
    format!("CREATE TABLE many (id int PRIMARY KEY, name text); {}", insert_rows("many", 1..=rows))
}

pub struct SourcePipeline<S>(River<S>);

impl<S: TestSource> SourcePipeline<S> {
    /// Replicates every table of a new source database, which `setup` fills.
    pub fn new(server: Server, setup: &str) -> Self {
        let source = S::create(server);
        source.execute(setup);
        let spec = source.spec();
        Self(River::with_source(source, spec, S::remove, Postgres::shared("targets", NEWEST).database()))
    }

    /// The table's name in the River's spec and status.
    pub fn qualified(&self, table: &str) -> String {
        format!("{}.{table}", self.source.schema())
    }

    /// Returns a worker that has caught up and is connected to the log.
    #[track_caller]
    pub fn stream(&self) -> Worker {
        self.once();
        let worker = self.start();
        eventually(|| holds(self.source.has_log_reader(), "the worker has not connected to the log"));
        worker
    }

    /// Makes changes at the source, runs once, and compares.
    #[track_caller]
    pub fn replicate(&self, changes: &str, tables: &[&str]) {
        self.source.execute(changes);
        self.once();
        self.assert_equal(tables);
    }

    /// Checks that each table has the same columns and rows at both ends, counting duplicates. So an `AppendOnly` table
    /// that has seen only inserts is equal if each of them arrived exactly once.
    pub fn compare(&self, tables: &[&str]) -> Outcome {
        tables.iter().try_for_each(|table| {
            let source = sorted_lines(&self.source.read_table(table)?);
            let target = sorted_lines(&self.target.read("public", table)?);
            same_lines(&source, &target).map_err(|difference| format!("{table}: {difference}"))
        })
    }

    #[track_caller]
    pub fn assert_equal(&self, tables: &[&str]) {
        if let Err(difference) = self.compare(tables) {
            panic!("{difference}");
        }
    }

    #[track_caller]
    pub fn await_equal(&self, tables: &[&str]) {
        eventually(|| self.compare(tables));
    }
}

/// A line of column names and then a line for each row, all sorted, without Tailrace's own columns.
fn sorted_lines(table: &TableContents) -> String {
    let mut columns: Vec<_> = table.columns.iter().zip(0..).filter(|(name, _)| !name.starts_with("__")).collect();
    columns.sort();
    let (names, indexes): (Vec<&String>, Vec<usize>) = columns.into_iter().unzip();
    let line =
        |row: &Vec<Option<String>>| format!("{:?}", indexes.iter().map(|&index| &row[index]).collect::<Vec<_>>());
    let mut rows: Vec<_> = table.rows.iter().map(line).collect();
    rows.sort();
    format!("{names:?}\n{}", rows.join("\n"))
}

impl<S> Deref for SourcePipeline<S> {
    type Target = River<S>;

    fn deref(&self) -> &River<S> {
        &self.0
    }
}

impl<S> DerefMut for SourcePipeline<S> {
    fn deref_mut(&mut self) -> &mut River<S> {
        &mut self.0
    }
}
