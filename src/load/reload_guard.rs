//! What must hold before a snapshot replaces rows that the target has. No I/O.
//!
//! The target's records decide, because they outlast a File Zone that was lost or torn down.

use super::ledger::{Checkpoints, Shape};
use crate::{
    model::{BackfillMode, Error, KeptRows, OnExistingTable, Reason, Result, Table, history_at_risk},
    target::TableCheckpoint,
    zone::{GenerationState, ZoneState},
};

pub fn check(
    shape: &Shape,
    log: &GenerationState,
    zone: &ZoneState,
    ledger: &Checkpoints,
    policy: OnExistingTable,
) -> Result<()> {
    let table = &*shape.table;
    for record in ledger.replaced_by(table) {
        let earlier = &*record.table;
        if let Some(cause) = foreign_rows(table, record, zone) {
            if policy == OnExistingTable::Replace {
                continue;
            }
            let remedy = "Choose another target.schema or targetName. To replace those rows, set \
                          target.onExistingTable to Replace.";
            return Err(Error::new(Reason::TableExists, cause, remedy));
        }
        if let Some(what) = table.would_discard(earlier).or_else(|| truncated_rows(table, earlier, log)) {
            return Err(history_at_risk(&table.name, what));
        }
        if table.start == BackfillMode::Skipped && (record.zone != zone.zone || earlier.source_id != table.source_id) {
            let cause = format!("{} in the target has missed changes since it was last loaded", table.target);
            return Err(Error::new(Reason::TargetDiverged, cause, "Tailrace loads the table again."));
        }
    }
    Ok(())
}

/// Says whose the rows are, if this zone has no reason to take them for its own.
fn foreign_rows(table: &Table, record: &TableCheckpoint, zone: &ZoneState) -> Option<String> {
    let (earlier, target) = (&record.table, &table.target);
    if record.zone == zone.zone && zone.tables.contains_key(&earlier.name) {
        return None;
    }
    let is_same_source = match (&earlier.source_database, &table.source_database) {
        (Some(then), Some(now)) => then == now,
        // A record of format 1 does not name its source.
        _ => earlier.source_id == table.source_id,
    };
    if record.zone != zone.zone && !is_same_source {
        Some(format!("{target} in the target was loaded from another source, by a River with the same id"))
    } else if earlier.name != table.name && earlier.source_id != table.source_id {
        Some(format!("{target} in the target has the rows of another table, {}", earlier.name))
    } else {
        None
    }
}

/// Without one key for old and new rows, a reload cannot tell which rows `truncates: Ignore` has kept.
fn truncated_rows(table: &Table, earlier: &Table, log: &GenerationState) -> Option<&'static str> {
    let kept = KeptRows::of(Some(earlier), table, OnExistingTable::Fail, false);
    let is_lost = table.start == BackfillMode::Snapshot && kept != KeptRows::Unreplaced;
    (is_lost
        && log.outlived_truncate
        && earlier.ignores_truncates()
        && table.loading.truncates == earlier.loading.truncates)
        .then_some("the rows that truncates: Ignore has kept")
}
