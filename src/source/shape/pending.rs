//! Streamed changes that wait to be shaped, and what each amounts to once it is. No I/O.
//!
//! Under the default replica identity the stream does not say whether a row met the filter before. An update is then
//! taken to concern a row that the target may or may not have: a delete if it fails the filter now, and otherwise a
//! whole row, for which large values that the stream left out are read from the source. The same is done for a table
//! whose historical load was skipped.

use std::{collections::VecDeque, sync::Arc};

use super::Shaper;
use crate::{
    model::{BackfillMode, ChangeMetadata, ColumnId, Formula, Op, Table},
    source::stream::{
        Buffer, Places,
        pgoutput::{Datum, Old, Tuple},
    },
};

pub struct Pending {
    pub table: Arc<Table>,

    pub(super) changes: VecDeque<Change>,
    /// The column of each cell of a row.
    ids: Vec<ColumnId>,
    /// Among the cells.
    pub(super) key: Vec<usize>,
    pub bytes: usize,
}

/// With neither row, it is a truncate.
pub(super) struct Change {
    pub old: Option<Row>,
    pub new: Option<Row>,
    pub stamp: ChangeMetadata,
}

pub(super) struct Row {
    pub cells: Vec<Cell>,
    /// If not, only the key's cells are filled.
    pub whole: bool,
    /// None where the filter reads more than the row holds.
    pub passes: Option<bool>,
    /// By position in the table, for the columns that have a formula.
    pub results: Vec<(usize, Cell)>,
    /// The source no longer has a row with this key to complete it from.
    pub gone: bool,
}

#[derive(Clone, PartialEq)]
pub(super) enum Cell {
    Null,
    Unchanged,
    Text(Box<[u8]>),
}

impl From<Option<&[u8]>> for Cell {
    fn from(field: Option<&[u8]>) -> Self {
        field.map_or(Self::Null, |text| Self::Text(text.into()))
    }
}

impl Cell {
    pub fn text(&self) -> Option<&[u8]> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

impl Row {
    fn new(cells: Vec<Cell>, whole: bool) -> Self {
        Self { cells, whole, passes: Some(true), results: Vec::new(), gone: false }
    }

    pub fn bytes(&self) -> usize {
        self.cells.iter().map(|cell| 32 + cell.text().map_or(0, <[u8]>::len)).sum::<usize>() + 96
    }

    fn shaped(&self, position: usize) -> &Cell {
        self.results.iter().find(|result| result.0 == position).map_or(&self.cells[position], |result| &result.1)
    }
}

impl Pending {
    pub fn new(table: Arc<Table>) -> Self {
        let (ids, key) = (table.streamed_columns(), table.key_indexes());
        Self { table, changes: VecDeque::new(), ids, key, bytes: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    /// `places` are those of [`Table::streamed_columns`]. With neither row, it is a truncate.
    pub fn add(&mut self, places: &Places, old: Option<Old>, new: Option<Tuple>, stamp: &mut ChangeMetadata) {
        let row = |tuple: &[Datum], whole: bool| {
            let cell = |(at, place): (usize, &Option<usize>)| match place.map(|place| tuple[place]) {
                _ if !whole && !self.key.contains(&at) => Cell::Null,
                Some(Datum::Text(text) | Datum::Binary(text)) => Cell::Text(text.into()),
                Some(Datum::Unchanged) => Cell::Unchanged,
                Some(Datum::Null) => Cell::Null,
                None => {
                    self.table.columns.get(at).and_then(|column| column.value_if_absent()).map(str::as_bytes).into()
                }
            };
            Row::new(places.iter().enumerate().map(cell).collect(), whole)
        };
        let old = old.map(|old| row(new.as_ref().filter(|_| old.tuple.is_empty()).unwrap_or(&old.tuple), old.whole));
        let change = Change { old, new: new.map(|new| row(&new, true)), stamp: *stamp };
        self.bytes += change.old.iter().chain(&change.new).map(Row::bytes).sum::<usize>() + 64;
        // An update may turn out to be two rows.
        stamp.order += 1 + i64::from(change.old.is_some() && change.new.is_some());
        self.changes.push_back(change);
    }

    pub(super) fn id(&self, cell: usize) -> ColumnId {
        self.ids[cell]
    }

    pub(super) fn cell_of(&self, id: ColumnId) -> Option<usize> {
        self.ids.iter().position(|&own| own == id)
    }

    pub(super) fn reads<'a>(&'a self, formula: &'a Formula) -> impl Iterator<Item = usize> {
        formula.reads.iter().filter_map(|&id| self.cell_of(id))
    }

    /// Whether the row holds all that the formula reads.
    pub(super) fn suffices(&self, row: &Row, formula: &Formula) -> bool {
        self.reads(formula).all(|at| row.cells[at] != Cell::Unchanged && (row.whole || self.key.contains(&at)))
    }

    fn moves(&self, old: &Row, new: &Row) -> bool {
        self.key.iter().any(|&at| old.cells[at] != new.cells[at])
    }

    /// Whether the large values that an update left out must be read from the source.
    ///
    /// The source answers with its present row, which is right for a row's last change. After a change of the key, it
    /// may have answered an earlier change with another row, so then nothing is carried over.
    pub(super) fn is_incomplete(&self, change: &Change) -> bool {
        let (Some(old), Some(new), shaping) = (&change.old, &change.new, &self.table.shaping) else { return false };
        let is_partly_known = |formula: &Formula| {
            !self.suffices(new, formula) && self.reads(formula).any(|at| new.cells[at] != Cell::Unchanged)
        };
        new.cells.contains(&Cell::Unchanged)
            && new.passes != Some(false)
            && (self.table.start == BackfillMode::Skipped
                || shaping.has_formulas() && self.moves(old, new)
                || shaping.filter.as_ref().is_some_and(|filter| !self.suffices(old, filter))
                || shaping.formulas().any(is_partly_known))
    }

    /// An error says why this table's changes cannot be captured.
    pub(super) fn write(&self, change: &Change, shaper: &Shaper, buffer: &mut Buffer) -> Result<(), String> {
        let mut stamp = change.stamp;
        let mut write = |op, row: &Row| {
            let cells = (0..self.table.columns.len()).map(|position| match row.shaped(position) {
                Cell::Text(text) => (shaper.hash(position, text), Datum::Text(text)),
                Cell::Null => (None, Datum::Null),
                Cell::Unchanged => (None, Datum::Unchanged),
            });
            let cells: Vec<_> = cells.collect();
            let data =
                cells.iter().map(|(hash, datum)| hash.as_ref().map_or(*datum, |hash| Datum::Text(hash.as_bytes())));
            buffer.shaped(op, &data.collect::<Vec<_>>(), &mut stamp)
        };
        let was = change.old.as_ref().filter(|old| old.passes != Some(false));
        match (was, &change.new) {
            (None, None) if change.old.is_none() => buffer.truncate(&mut stamp),
            // A later change deletes the row or moves it, and says all that is needed.
            (_, Some(new))
                if new.gone && (self.table.shaping.filter.is_some() || self.table.start == BackfillMode::Skipped) =>
            {
                was.filter(|old| self.moves(old, new)).map_or(Ok(()), |old| write(Op::Delete, old))
            }
            (Some(old), Some(new)) if new.passes == Some(true) => {
                if self.key.is_empty() || self.key.iter().any(|&at| old.shaped(at) != new.shaped(at)) {
                    write(Op::Before, old)?;
                }
                write(Op::Update, new)
            }
            (None, Some(new)) if new.passes == Some(true) => write(Op::Insert, new),
            (Some(old), _) => write(Op::Delete, old),
            (None, _) => Ok(()),
        }
    }
}
