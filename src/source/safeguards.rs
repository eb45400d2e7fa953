//! Whether following a table as the spec now has it would destroy what its target has. No I/O.

use std::sync::Arc;

use super::{choice::Settings, history::Circumstances};
use crate::model::{Error, OnSlotLost, Plan, Reason, Result, Table, TrackedTable, history_at_risk};

pub struct Reviewed {
    /// In the form in which it is to be captured.
    pub table: Table,
    /// Why it must not be loaded for now.
    pub stop: Option<Error>,
}

/// An error says why it must not even be captured.
pub fn review(
    earlier: Option<&Arc<TrackedTable>>,
    table: Table,
    settings: &Settings,
    plan: &Plan,
    now: &Circumstances,
) -> Result<Reviewed> {
    let name = &table.name;
    let Some(earlier) = earlier.filter(|_| !now.absent_from_target.contains(name)) else {
        return Ok(Reviewed { table, stop: None });
    };
    let was = &earlier.table;
    // For a streamed table, the slot tells.
    let has_another_source = !table.is_streamed() && table.has_different_source_than(was);
    if has_another_source && plan.source.on_slot_lost == OnSlotLost::Stop && !now.restarts.contains_key(name) {
        return Err(Error::new(
            Reason::SlotLost,
            format!("The source is another database than the one that {name} was read from"),
            "Correct the connection, or set source.postgres.onSlotLost to Resnapshot to copy every table again.",
        ));
    }
    if let Some(what) = table.would_discard(was).filter(|_| !now.may_discard(earlier)) {
        return Err(history_at_risk(name, what));
    }
    Ok(Reviewed { stop: settings.would_discard.map(|what| history_at_risk(name, what)), table })
}
