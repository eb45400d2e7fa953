//! Streamed changes that wait for the source to evaluate the table's rules, and the rows that each then becomes. No
//! I/O.
//!
//! A log may carry only the key of an updated row, and so not say whether the row passed the filter before. The target
//! may then have the row or not, and the change must be right in both cases. It becomes a delete if the row fails the
//! filter now. Otherwise it becomes a whole row, for which unchanged TOAST values are read from the source. The same
//! applies to a table whose backfill was skipped.

use std::sync::Arc;

use crate::{
    model::{BackfillMode, BadValue, ChangeMetadata, ColumnId, ColumnKind, Formula, Op, Table, Value},
    source::stream::{Change, OldRow, SourceRow},
};

/// Which column each cell of a table's [`PendingRow`]s holds.
pub struct PendingLayout {
    pub table: Arc<Table>,
    /// As in [`Table::streamed_columns`].
    ids: Vec<ColumnId>,
    /// The indexes of the key's cells.
    pub key: Vec<usize>,
}

/// A change with neither row is a truncate.
pub struct PendingChange {
    pub old: Option<PendingRow>,
    pub new: Option<PendingRow>,
    pub metadata: ChangeMetadata,
}

pub struct PendingRow {
    pub cells: Vec<Cell>,
    /// If false, only the key's cells are filled.
    pub is_whole: bool,
    /// None if the filter reads a value that the row lacks.
    pub passes_filter: Option<bool>,
    /// The result of each formula, with the index of its column.
    pub results: Vec<(usize, Cell)>,
    /// The source no longer has a row with this key, so its unchanged TOAST values could not be read.
    pub is_gone: bool,
}

/// A value in its canonical text form.
#[derive(Clone, Debug, PartialEq)]
pub enum Cell {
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

impl PendingRow {
    /// An estimate of the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.cells.iter().map(|cell| 32 + cell.text().map_or(0, <[u8]>::len)).sum::<usize>() + 96
    }

    /// The value of the column at this index after its formula, and before any hashing.
    pub fn shaped(&self, index: usize) -> &Cell {
        self.results.iter().find(|(own, _)| *own == index).map_or(&self.cells[index], |(_, result)| result)
    }
}

impl PendingChange {
    /// An estimate of the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.old.iter().chain(&self.new).map(PendingRow::bytes).sum::<usize>() + 64
    }

    pub fn is_truncate(&self) -> bool {
        self.old.is_none() && self.new.is_none()
    }
}

impl PendingLayout {
    pub fn new(table: Arc<Table>) -> Self {
        Self { ids: table.streamed_columns(), key: table.key_indexes(), table }
    }

    /// Copies a change out of the stream's read buffer.
    pub fn copy(&self, change: Change, metadata: ChangeMetadata) -> Result<PendingChange, BadValue> {
        let (old, new) = match change {
            Change::Insert(new) => (None, Some(new)),
            Change::Update { old, new, .. } => (Some(old), Some(new)),
            Change::Delete(old) => (Some(old), None),
            Change::Truncate => (None, None),
        };
        Ok(PendingChange {
            old: old.map(|OldRow { row, is_whole }| self.copy_row(row, is_whole)).transpose()?,
            new: new.map(|row| self.copy_row(row, true)).transpose()?,
            metadata,
        })
    }

    fn copy_row(&self, row: &dyn SourceRow, is_whole: bool) -> Result<PendingRow, BadValue> {
        let mut scratch = Vec::new();
        let cell = |index: usize| {
            if !is_whole && !self.key.contains(&index) {
                return Ok(Cell::Null);
            }
            match row.value(index, ColumnKind::Text, &mut scratch).transpose()? {
                Some(Value::Text(text)) => Ok(Cell::Text(text.as_bytes().into())),
                Some(Value::Null) => Ok(Cell::Null),
                Some(Value::Unchanged) => Ok(Cell::Unchanged),
                Some(_) => Err(BadValue::Malformed),
                None => {
                    let value = self.table.columns.get(index).and_then(|column| column.value_if_absent());
                    Ok(value.map(str::as_bytes).into())
                }
            }
        };
        let cells = (0..self.ids.len()).map(cell).collect::<Result<_, _>>()?;
        Ok(PendingRow { cells, is_whole, passes_filter: Some(true), results: Vec::new(), is_gone: false })
    }

    pub fn column_id(&self, index: usize) -> ColumnId {
        self.ids[index]
    }

    pub fn index_of(&self, id: ColumnId) -> Option<usize> {
        self.ids.iter().position(|&own| own == id)
    }

    fn inputs_of<'a>(&'a self, formula: &'a Formula) -> impl Iterator<Item = usize> {
        formula.reads.iter().filter_map(|&id| self.index_of(id))
    }

    /// Whether the row holds every value that the formula reads.
    pub fn can_evaluate(&self, row: &PendingRow, formula: &Formula) -> bool {
        self.inputs_of(formula)
            .all(|index| row.cells[index] != Cell::Unchanged && (row.is_whole || self.key.contains(&index)))
    }

    fn changes_key(&self, old: &PendingRow, new: &PendingRow) -> bool {
        self.key.iter().any(|&index| old.cells[index] != new.cells[index])
    }

    /// Whether the unchanged TOAST values of an update must be read from the source.
    ///
    /// The source answers with the row as it is now, which is right for the row's last change. For an earlier change it
    /// may have answered with another row that has since taken the key. So after a change of the key, the values are
    /// read again and not taken over from the target.
    pub fn needs_lookup(&self, change: &PendingChange) -> bool {
        let (Some(old), Some(new)) = (&change.old, &change.new) else { return false };
        if !new.cells.contains(&Cell::Unchanged) || new.passes_filter == Some(false) {
            return false;
        }
        let shaping = &self.table.shaping;
        let has_only_some_inputs = |formula: &Formula| {
            !self.can_evaluate(new, formula) && self.inputs_of(formula).any(|index| new.cells[index] != Cell::Unchanged)
        };
        self.table.backfill_mode == BackfillMode::Skipped
            || shaping.has_formulas() && self.changes_key(old, new)
            || shaping.filter.as_ref().is_some_and(|filter| !self.can_evaluate(old, filter))
            || shaping.formulas().any(has_only_some_inputs)
    }

    /// The rows that an evaluated insert, update or delete becomes in the File Zone.
    pub fn rows_of<'a>(&self, change: &'a PendingChange) -> Vec<(Op, &'a PendingRow)> {
        let old = change.old.as_ref().filter(|old| old.passes_filter != Some(false));
        let target_may_lack_row =
            self.table.shaping.filter.is_some() || self.table.backfill_mode == BackfillMode::Skipped;
        match (old, &change.new) {
            // A later change deletes the row or changes its key, and that change says all that is needed.
            (old, Some(new)) if new.is_gone && target_may_lack_row => {
                Vec::from_iter(old.filter(|old| self.changes_key(old, new)).map(|old| (Op::Delete, old)))
            }
            (Some(old), Some(new)) if new.passes_filter == Some(true) => {
                if self.key.is_empty() || self.key.iter().any(|&index| old.shaped(index) != new.shaped(index)) {
                    vec![(Op::Before, old), (Op::Update, new)]
                } else {
                    vec![(Op::Update, new)]
                }
            }
            (None, Some(new)) if new.passes_filter == Some(true) => vec![(Op::Insert, new)],
            (Some(old), _) => vec![(Op::Delete, old)],
            (None, _) => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The key is the first of three columns, and the filter reads the second.
    fn filtered() -> PendingLayout {
        let mut table = Table::sample(&[ColumnKind::Text; 3], 1);
        table.shaping.filter = Some(Formula { sql: "c2 = 'in'".into(), reads: vec![2] });
        PendingLayout::new(table.into())
    }

    fn row(key: &str, passes_filter: Option<bool>, last: Cell) -> PendingRow {
        let cells = vec![Some(key.as_bytes()).into(), Some(b"x".as_slice()).into(), last];
        PendingRow { cells, is_whole: passes_filter.is_some(), passes_filter, results: Vec::new(), is_gone: false }
    }

    fn update(old: PendingRow, new: PendingRow) -> PendingChange {
        PendingChange { old: Some(old), new: Some(new), metadata: ChangeMetadata::default() }
    }

    fn ops(change: &PendingChange) -> Vec<Op> {
        filtered().rows_of(change).into_iter().map(|(op, _)| op).collect()
    }

    #[test]
    fn an_update_across_the_filter_becomes_an_insert_or_a_delete() {
        for (passed, passes, expected) in [
            (Some(true), true, vec![Op::Update]),
            (Some(true), false, vec![Op::Delete]),
            (Some(false), true, vec![Op::Insert]),
            (Some(false), false, vec![]),
            (None, true, vec![Op::Update]),
            (None, false, vec![Op::Delete]),
        ] {
            let change = update(row("1", passed, Cell::Null), row("1", Some(passes), Cell::Null));
            assert_eq!(ops(&change), expected, "from {passed:?} to {passes}");
        }
    }

    #[test]
    fn a_changed_key_removes_the_old_one_even_if_the_row_is_gone() {
        let mut change = update(row("1", None, Cell::Null), row("2", Some(true), Cell::Unchanged));
        assert_eq!(ops(&change), [Op::Before, Op::Update]);
        change.new.as_mut().unwrap().is_gone = true;
        assert_eq!(ops(&change), [Op::Delete]);
    }

    #[test]
    fn a_toast_value_is_looked_up_only_if_the_target_may_lack_the_row() {
        let needs_lookup = |passed, passes| {
            filtered().needs_lookup(&update(row("1", passed, Cell::Null), row("1", Some(passes), Cell::Unchanged)))
        };
        assert!(needs_lookup(None, true));
        assert!(!needs_lookup(Some(true), true));
        assert!(!needs_lookup(None, false));
    }
}
