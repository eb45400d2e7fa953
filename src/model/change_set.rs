//! The change set: the net effect of a run of changes to one table, in the form in which a target applies it.

use std::collections::HashMap;

use super::{ChangeMetadata, Op, Rows, Validity, Value};

/// Refers to one row in [`ChangeSet::parts`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowRef {
    pub part: u32,
    pub row: u32,
}

/// The changes to apply to one table.
///
/// A target must apply them in this order: read every [`UnchangedToast`] value, truncate, remove, and then write.
/// Unless the mode is `AppendOnly`, each key appears in at most one removal or write. `Scd2` has rules of its own, which
/// [`super::VersionChange`] describes.
#[derive(Default)]
pub struct ChangeSet {
    pub parts: Vec<Rows>,
    pub truncate: Option<RowRef>,
    pub removals: Vec<Removal>,
    pub writes: Vec<Write>,
    /// Filled only for an `Scd2` table. Read it through [`ChangeSet::validity`].
    pub validities: HashMap<RowRef, Validity>,
}

#[derive(Clone, Copy, Debug)]
pub struct Removal {
    /// The row that holds the key and the change's metadata.
    pub row: RowRef,
    /// How many identical rows to remove. It can exceed one only in a table with no key.
    pub copies: u32,
}

#[derive(Clone, Debug)]
pub struct Write {
    /// `Delete` means a soft delete: the row is written, and marked as deleted.
    pub op: Op,
    pub metadata_row: RowRef,
    pub image: RowImage,
    /// Whether the source had no row with this key before, in which case the target should have none either.
    pub is_new_key: bool,
}

/// Says where to find the values of a row.
#[derive(Clone, Debug)]
pub struct RowImage {
    pub row: RowRef,
    pub unchanged_toast: Option<Box<UnchangedToast>>,
}

/// Says where to find the large values that an update did not send.
#[derive(Clone, Debug)]
pub struct UnchangedToast {
    /// For each column index, the earlier row of this change set that has the value. `None` means that the value must
    /// be read from the target's row with the key in `old_key_row`.
    pub cells: Vec<(usize, Option<RowRef>)>,
    /// The row that holds the key as it was before this change set.
    pub old_key_row: RowRef,
}

impl RowImage {
    /// Returns the row that holds the old key, if some value must be read from the target.
    pub fn old_key_row(&self) -> Option<RowRef> {
        let toast = self.unchanged_toast.as_ref()?;
        toast.cells.iter().any(|(_, holder)| holder.is_none()).then_some(toast.old_key_row)
    }

    /// Returns the row that holds this column's value, or `None` if only the target has it.
    #[inline(always)]
    pub fn row_holding(&self, index: usize) -> Option<RowRef> {
        let Some(toast) = &self.unchanged_toast else { return Some(self.row) };
        let unchanged = toast.cells.iter().find(|(column, _)| *column == index);
        unchanged.map_or(Some(self.row), |(_, holder)| *holder)
    }
}

impl ChangeSet {
    /// Creates a change set that writes every row of one part of a snapshot.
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
    pub fn value(&self, at: RowRef, index: usize) -> Value<'_> {
        self.parts[at.part as usize].value(index, at.row as usize)
    }

    /// Returns a column's value from whichever row holds it, or `Unchanged` if only the target has it.
    #[inline(always)]
    pub fn image_value(&self, image: &RowImage, index: usize) -> Value<'_> {
        // This runs for every cell, and the compiler does not inline it as a closure.
        match image.row_holding(index) {
            Some(row) => self.value(row, index),
            None => Value::Unchanged,
        }
    }

    #[inline]
    pub fn metadata(&self, at: RowRef) -> ChangeMetadata {
        self.parts[at.part as usize].metadata(at.row as usize)
    }
}
