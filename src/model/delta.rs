//! What a run of changes amounts to, in the form in which a target applies it.

use super::{ChangeMetadata, Op, Rows, Value};

/// A row of [`Delta::parts`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowRef {
    pub part: u32,
    pub row: u32,
}

/// A target reads every [`Carried`] value first, then truncates, then removes, then writes.
/// Except in `AppendOnly`, a key is in at most one removal or write.
#[derive(Default)]
pub struct ChangeSet {
    pub parts: Vec<Rows>,
    pub truncate: Option<RowRef>,
    pub removals: Vec<Removal>,
    pub writes: Vec<Write>,
}

#[derive(Clone, Copy, Debug)]
pub struct Removal {
    /// Holds the key and the stamp.
    pub row: RowRef,
    /// More than one only in a keyless table.
    pub copies: u32,
}

#[derive(Clone, Debug)]
pub struct Write {
    /// `Delete` writes a row that is marked as deleted.
    pub op: Op,
    pub metadata_row: RowRef,
    pub image: RowImage,
    /// The source had no row with this key before, so the target should have none.
    pub is_new_key: bool,
}

/// A row's values.
#[derive(Clone, Debug)]
pub struct RowImage {
    pub row: RowRef,
    pub unchanged_toast: Option<Box<UnchangedToast>>,
}

/// Where the large values are that an update did not send.
#[derive(Clone, Debug)]
pub struct UnchangedToast {
    /// By column: an earlier row of this delta, or None for the target's row at `origin`.
    pub cells: Vec<(usize, Option<RowRef>)>,
    /// Holds the key that the row had before this delta.
    pub origin: RowRef,
}

impl RowImage {
    /// The old key of a row that needs values from the target.
    pub fn origin(&self) -> Option<RowRef> {
        let carried = self.unchanged_toast.as_ref()?;
        carried.cells.iter().any(|(_, from)| from.is_none()).then_some(carried.origin)
    }

    /// The row that holds this column's value. None if only the target has it.
    pub fn row_holding(&self, position: usize) -> Option<RowRef> {
        let carried =
            self.unchanged_toast.as_ref().and_then(|carried| carried.cells.iter().find(|cell| cell.0 == position));
        carried.map_or(Some(self.row), |cell| cell.1)
    }
}

impl ChangeSet {
    /// Every row of a snapshot's part, as it is.
    pub fn of_snapshot(rows: Rows) -> Self {
        let write = |row| Write {
            op: Op::Snapshot,
            metadata_row: row,
            image: RowImage { row, unchanged_toast: None },
            is_new_key: true,
        };
        let writes = (0..rows.len() as u32).map(|row| write(RowRef { part: 0, row })).collect();
        Self { parts: vec![rows], writes, ..Self::default() }
    }

    #[inline(always)]
    pub fn value(&self, at: RowRef, position: usize) -> Value<'_> {
        self.parts[at.part as usize].value(position, at.row as usize)
    }

    /// `Unchanged` only where the target holds the value.
    #[inline(always)]
    pub fn cell(&self, image: &RowImage, position: usize) -> Value<'_> {
        image.row_holding(position).map_or(Value::Unchanged, |row| self.value(row, position))
    }

    #[inline]
    pub fn metadata(&self, at: RowRef) -> ChangeMetadata {
        self.parts[at.part as usize].metadata(at.row as usize)
    }
}
