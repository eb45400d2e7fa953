//! The files that the fold of one table reads and writes. A fold runs on its own thread, so these calls block.

use std::{
    cell::{Cell, RefCell},
    collections::HashSet,
    sync::Arc,
};

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::{
    model::{ChangeCounts, Error, Op, Position, Reason, Result, Rows, RowsBuilder, Table, Value, testing},
    zone::{Part, PartContent, Zone},
};

pub type Files = Vec<Arc<Part>>;

/// The content of a temporary file of changes.
pub const CHANGES: PartContent = PartContent::Changes {
    counts: ChangeCounts { inserts: 0, updates: 0, deletes: 0, truncates: 0 },
    first_commit_ms: 0,
};

/// Lets a blocking thread wait for the runtime's futures, until the fold is cancelled.
pub struct Blocking {
    runtime: Handle,
    cancelled: CancellationToken,
}

impl Blocking {
    pub fn new(cancelled: CancellationToken) -> Self {
        Self { runtime: Handle::current(), cancelled }
    }

    pub fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let halted = || Err(Error::new(Reason::Halted, "The fold was interrupted", "It begins again."));
        self.runtime.block_on(self.cancelled.run_until_cancelled(work)).unwrap_or_else(halted)
    }
}

/// How many bytes of Arrow data a fold holds at a time. The other sizes follow from this one.
pub fn slice_bytes() -> u64 {
    testing::setting("FOLD_BYTES").unwrap_or(12 << 20)
}

pub struct Workspace<'a> {
    zone: &'a Zone,
    blocking: &'a Blocking,
    /// The table as a plain mirror, with the columns that it has at the horizon.
    pub table: Table,
    pub slice_bytes: u64,
    base_content: PartContent,
    /// The files that this fold has written. No others may be deleted before the horizon has moved.
    own: RefCell<HashSet<String>>,
    pub bytes_written: Cell<u64>,
}

impl<'a> Workspace<'a> {
    pub fn new(zone: &'a Zone, blocking: &'a Blocking, table: Table, position: Position, taken_ms: i64) -> Self {
        Self {
            zone,
            blocking,
            table: Table { loading: Default::default(), ..table },
            slice_bytes: slice_bytes(),
            base_content: PartContent::Snapshot { position, taken_ms, chunk: None, replaces: false },
            own: RefCell::default(),
            bytes_written: Cell::new(0),
        }
    }

    /// The size in memory of a file of a base.
    pub fn file_bytes(&self) -> u64 {
        self.slice_bytes / 3
    }

    /// The columns that identify a row.
    pub fn identity(&self) -> Vec<usize> {
        if self.table.key.is_empty() { (0..self.table.columns.len()).collect() } else { self.table.key_indexes() }
    }

    pub fn read(&self, part: &Part) -> Result<Rows> {
        self.blocking.wait(self.zone.read_part(None, part, &self.table.columns))
    }

    /// Deletes those of the files that this fold has written.
    pub fn discard(&self, files: &[Arc<Part>]) -> Result<()> {
        let keys = files.iter().filter_map(|part| self.own.borrow_mut().take(part.file()?));
        self.delete(keys.collect())
    }

    pub fn discard_all(&self) -> Result<()> {
        self.delete(self.own.take().into_iter().collect())
    }

    pub fn base_writer(&self, file_bytes: u64) -> FileWriter<'_> {
        FileWriter::new(self, self.base_content, file_bytes)
    }

    pub fn change_writer(&self, file_bytes: u64) -> FileWriter<'_> {
        FileWriter::new(self, CHANGES, file_bytes)
    }

    fn delete(&self, keys: Vec<String>) -> Result<()> {
        if keys.is_empty() { Ok(()) } else { self.blocking.wait(self.zone.delete_base_parts(keys)) }
    }
}

/// Writes rows into files of about one size.
pub struct FileWriter<'a> {
    workspace: &'a Workspace<'a>,
    content: PartContent,
    file_bytes: u64,
    rows: Option<RowsBuilder>,
    files: Files,
}

impl<'a> FileWriter<'a> {
    fn new(workspace: &'a Workspace, content: PartContent, file_bytes: u64) -> Self {
        Self { workspace, content, file_bytes, rows: None, files: Vec::new() }
    }

    /// Adds a row to a base. `value` is given each column's index.
    pub fn add<'v>(&mut self, value: impl Fn(usize) -> Value<'v>) -> Result<()> {
        let columns = &self.workspace.table.columns;
        let rows = self.rows.get_or_insert_with(|| RowsBuilder::without_metadata(columns));
        for index in 0..columns.len() {
            match value(index) {
                Value::Unchanged => return Err(inconsistent("an update lacks a value that no earlier row has")),
                value => rows.push(index, value).map_err(Error::internal)?,
            }
        }
        rows.end_row();
        self.flush_if_full()
    }

    /// Adds a row as a change with this operation.
    pub fn add_change(&mut self, from: &Rows, row: usize, op: Op) -> Result<()> {
        let columns = &self.workspace.table.columns;
        copy_change(
            self.rows.get_or_insert_with(|| RowsBuilder::with_metadata(columns)),
            columns.len(),
            from,
            row,
            op,
        )?;
        // An old key and its update must stay together.
        if op == Op::Before { Ok(()) } else { self.flush_if_full() }
    }

    pub fn finish(mut self) -> Result<Files> {
        self.flush()?;
        Ok(self.files)
    }

    fn flush_if_full(&mut self) -> Result<()> {
        let is_full = self.rows.as_ref().is_some_and(|rows| rows.bytes() as u64 >= self.file_bytes);
        if is_full { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let Some(rows) = self.rows.take() else { return Ok(()) };
        let Workspace { zone, blocking, table, own, bytes_written, .. } = self.workspace;
        let part = blocking.wait(zone.write_base_part(table, self.content, rows))?;
        own.borrow_mut().extend(part.file().map(String::from));
        bytes_written.set(bytes_written.get() + part.bytes);
        self.files.push(part);
        Ok(())
    }
}

pub fn copy_change(to: &mut RowsBuilder, columns: usize, from: &Rows, row: usize, op: Op) -> Result<()> {
    (0..columns).try_for_each(|index| to.push(index, from.value(index, row))).map_err(Error::internal)?;
    to.end_change(op, from.metadata(row));
    Ok(())
}

/// Encodes these columns of a row into `key`, and returns it.
pub fn key_of<'k>(rows: &Rows, row: usize, columns: &[usize], key: &'k mut Vec<u8>) -> &'k [u8] {
    key.clear();
    columns.iter().for_each(|&index| rows.value(index, row).write_key(key));
    key
}

pub fn memory_of(files: &[Arc<Part>]) -> u64 {
    files.iter().map(|part| part.memory).sum()
}

/// The error for changes that do not fit the rows before them. A base that ignored them would be wrong.
pub fn inconsistent(problem: &str) -> Error {
    Error::new(Reason::ZoneDamaged, problem, "Resync the table.")
}
