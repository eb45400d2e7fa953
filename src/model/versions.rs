//! What a change set means for an `Scd2` table, which has a row for each version of each source row. No I/O.
//!
//! The versions of one key must never overlap. Commit times alone cannot ensure that: a snapshot is dated a moment
//! after it was taken, and a clock can be set back. So no version begins before the latest time that its key's history
//! already has, and a version that would last no time is not stored. A key and `__valid_from` then identify a version.
//!
//! The same rule hides the states within a transaction, even if its changes are loaded in several slices. They all have
//! one commit time, so each replaces the version of the one before.

use super::{ChangeSet, Column, RowRef, Table, Value, Write};

/// The `__valid_from` of a row that the target had before it kept versions, in PostgreSQL's text form.
pub const BEFORE_HISTORY: &str = "1970-01-01 00:00:00+00";

/// When a version begins and ends, in microseconds since 1970. For a removal, `from_us` is the time of the delete.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Validity {
    pub from_us: i64,
    /// `None` in the current version.
    pub to_us: Option<i64>,
    /// No change of this key comes earlier in the change set.
    pub is_first: bool,
}

/// A new version of a key, or the delete of a key. A target applies these as follows:
///
/// 1. It reads every unchanged TOAST value, from the current version of the old key.
/// 2. A key's first change ends the key's current version, or removes that version if it would then last no time. If the
///    change has the same values, it adds nothing, and the current version ends only when the change's would have.
/// 3. It adds each other version, which begins no earlier than the latest time that the key's history had. One that
///    would then last no time is left out.
#[derive(Clone, Copy)]
pub struct VersionChange<'a> {
    /// The row with the change's metadata. For a delete, it also has the key.
    pub row: RowRef,
    /// `None` for a delete.
    pub write: Option<&'a Write>,
    pub validity: Validity,
}

impl ChangeSet {
    /// Returns the validity of the write or the removal that takes its metadata from this row.
    pub fn validity(&self, row: RowRef) -> Validity {
        self.validities.get(&row).copied().unwrap_or_else(|| Validity::starting_at(self.metadata(row).time_us))
    }

    /// The time at which a truncate ends every current version.
    pub fn truncated_us(&self) -> Option<i64> {
        self.truncate.map(|row| self.metadata(row).time_us)
    }

    /// Returns the changes to apply before the truncate, and those to apply after it. Without a truncate, the first
    /// list has them all. Each key's changes are in the order of their times.
    pub fn version_changes(&self) -> (Vec<VersionChange<'_>>, Vec<VersionChange<'_>>) {
        let deletes = self.removals.iter().map(|removal| (removal.row, None));
        let versions = self.writes.iter().map(|write| (write.metadata_row, Some(write)));
        let truncated_us = self.truncated_us().unwrap_or(i64::MAX);
        deletes
            .chain(versions)
            .map(|(row, write)| VersionChange { row, write, validity: self.validity(row) })
            .partition(|change| change.validity.from_us < truncated_us)
    }
}

impl Validity {
    pub fn starting_at(from_us: i64) -> Self {
        Self { from_us, to_us: None, is_first: true }
    }
}

impl VersionChange<'_> {
    pub fn needs_values_from_target(&self) -> bool {
        self.write.is_some_and(|write| write.image.old_key_row().is_some())
    }
}

impl Table {
    /// The columns that decide whether a row has changed, with their indexes. A column that the source has dropped is
    /// left out, because it has values only in older rows.
    pub fn compared_columns(&self) -> impl Iterator<Item = (usize, &Column)> {
        self.columns.iter().enumerate().filter(|(_, column)| !column.is_dropped())
    }
}

impl Value<'_> {
    /// Like `==`, except that NaN is identical to NaN, and zero is not identical to minus zero.
    pub fn is_identical_to(self, other: Value) -> bool {
        let same_float = |one: f64, other: f64| one.to_bits() == other.to_bits() || one.is_nan() && other.is_nan();
        match (self, other) {
            (Value::Float32(one), Value::Float32(other)) => same_float(one.into(), other.into()),
            (Value::Float64(one), Value::Float64(other)) => same_float(one, other),
            _ => self == other,
        }
    }
}
