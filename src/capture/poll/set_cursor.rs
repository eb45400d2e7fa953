//! Setting a polled table's cursor on a user's request.

use std::collections::BTreeMap;

use crate::{
    capture::{Capture, restart::not_captured},
    model::{Cursor, Error, ExtractMode, Reason, Result, TableName},
    zone::{BatchDraft, CursorUpdate, Entry, GenerationState},
};

/// The name under which a user gives the cursor of the mode `Xmin`.
const XMIN: &str = "xmin";

impl Capture {
    /// The next poll reads the rows at or after a timestamp or transaction id, and those above incrementing values.
    /// A second call for the same action does nothing.
    pub async fn set_cursor(&self, table: &TableName, values: &BTreeMap<String, String>, action: &str) -> Result<()> {
        let generation = self.zone.state().tables.get(table).filter(|state| state.tracked.is_active()).cloned();
        let generation = generation.ok_or_else(|| not_captured(table))?;
        if generation.cursor_set_by.as_deref() == Some(action) {
            return Ok(());
        }
        let cursor = parse_cursor(&generation, values)?;
        self.source.check_cursor(&generation.tracked, &cursor).await?;
        let update = CursorUpdate { set_by: Some(action.into()), is_manual: true, ..generation.cursor_update(cursor) };
        self.zone.commit(BatchDraft::of([Entry::Cursor(update)])).await.map(drop)
    }
}

/// A part of the cursor that `values` leaves out stays as it is.
fn parse_cursor(generation: &GenerationState, values: &BTreeMap<String, String>) -> Result<Cursor> {
    let (name, extract) = (&generation.table().name, &generation.table().extract);
    if !extract.is_incremental() {
        let cause = format!("{name} has the extract mode {:?}, which has no cursor", extract.mode);
        return Err(invalid(cause, "To read the table again, restart its historical load."));
    }
    let Some(current) = generation.cursor.as_ref().filter(|_| generation.snapshot_done().is_some()) else {
        let cause = format!("The historical load of {name} has not finished");
        return Err(invalid(cause, "Wait until it has, or skip it with historicalLoad: Skip."));
    };
    let mut columns: Vec<&str> = extract.cursor_columns().map(String::as_str).collect();
    if extract.mode == ExtractMode::Xmin {
        columns.push(XMIN);
    }
    let incrementing: Vec<_> =
        extract.incrementing_columns.iter().filter_map(|name| values.get(name)).cloned().collect();
    let is_partial = !incrementing.is_empty() && incrementing.len() != extract.incrementing_columns.len();
    if values.is_empty() || is_partial || values.keys().any(|given| !columns.contains(&given.as_str())) {
        let given = values.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        let cause = format!("The cursor of {name} has the columns ({}), not ({given})", columns.join(", "));
        return Err(invalid(cause, "Give a value for each of its columns."));
    }

    let mut cursor = Cursor { settled: current.settled.clone(), ..Cursor::default() };
    if let Some(time) = extract.timestamp_column.as_ref().and_then(|name| values.get(name)) {
        cursor.settled.timestamp = Some(time.clone());
    }
    if !incrementing.is_empty() {
        cursor.settled.incrementing = Some(incrementing);
    }
    if let Some(id) = values.get(XMIN) {
        let not_an_id = || invalid(format!("{id:?} is not a transaction id"), "Give one as txid_current() shows it.");
        cursor.transaction_horizon = Some(id.parse().ok().filter(|id| *id >= 0).ok_or_else(not_an_id)?);
    }
    Ok(cursor)
}

fn invalid(cause: String, remedy: &str) -> Error {
    Error::new(Reason::InvalidSpec, cause, remedy)
}
