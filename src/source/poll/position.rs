//! Setting a cursor by hand.

use std::collections::BTreeMap;

use super::sql;
use crate::{
    model::{Cursor, Error, ExtractMode, Reason, Result, TableName},
    postgres::{Side, SqlContext},
    source::Source,
    zone::{BatchDraft, CursorUpdate, Entry, GenerationState},
};

const XMIN: &str = "xmin";

impl Source {
    /// The next poll reads the rows at or after a timestamp or `xmin`, and those beyond incrementing values.
    /// A second call with the same token does nothing.
    pub async fn set_cursor(&self, table: &TableName, values: &BTreeMap<String, String>, token: &str) -> Result<()> {
        let log = self.zone.state().tables.get(table).filter(|log| log.tracked.is_active()).cloned();
        let log = log.ok_or_else(|| {
            Error::new(Reason::TableNotFound, format!("The River does not follow {table}"), "Name one of its tables.")
        })?;
        if log.cursor_set_by.as_deref() == Some(token) {
            return Ok(());
        }
        let cursor = cursor_at(&log, values)?;
        let session = self.connect().await?;
        let what = format!("set the cursor of {table}");
        let begin = format!("BEGIN READ ONLY; {}", sql::USUAL_PATH);
        session.batch_execute(&begin).await.context(Side::Source, &what)?;
        let next = "SELECT txid_snapshot_xmin(txid_current_snapshot())";
        let oldest: i64 = session.query_one_scalar(next, &[]).await.context(Side::Source, &what)?;
        if cursor.horizon > Some(oldest) {
            return Err(invalid(format!("The xmin for {table} lies ahead"), format!("Give one from 0 to {oldest}.")));
        }
        // The source reads the values as the columns' types when it parses the statement.
        let trial = format!("SELECT FROM {} WHERE {}", sql::relation(&log.tracked), sql::unread(log.table(), &cursor));
        session.prepare(&trial).await.context(Side::Source, &what).map_err(|error| match error.reason {
            Reason::StatementFailed => invalid(error.cause, "Give each column a value of its type."),
            _ => error,
        })?;
        let set = CursorUpdate { set_by: Some(token.into()), is_manual: true, ..log.cursor_update(cursor) };
        self.zone.commit(BatchDraft::of([Entry::Cursor(set)])).await.map(drop)
    }
}

fn cursor_at(log: &GenerationState, values: &BTreeMap<String, String>) -> Result<Cursor> {
    let (name, extract) = (&log.table().name, &log.table().extract);
    if !extract.is_incremental() {
        let cause = format!("{name} is read in the mode {:?}, which has no cursor", extract.mode);
        return Err(invalid(cause, "Restart its historical load to read it again."));
    }
    let Some(now) = log.cursor.as_ref().filter(|_| log.snapshot_done().is_some()) else {
        return Err(invalid(format!("The historical load of {name} has not ended"), "Let it end, or skip it."));
    };
    let mut columns: Vec<&str> = extract.cursor_columns().map(String::as_str).collect();
    columns.extend((extract.mode == ExtractMode::Xmin).then_some(XMIN));
    let incrementing: Vec<_> =
        extract.incrementing_columns.iter().filter_map(|name| values.get(name)).cloned().collect();
    let in_part = ![0, extract.incrementing_columns.len()].contains(&incrementing.len());
    if values.is_empty() || in_part || values.keys().any(|given| !columns.contains(&given.as_str())) {
        let given = values.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        let cause = format!("The cursor of {name} is made of ({}), not ({given})", columns.join(", "));
        return Err(invalid(cause, "Give a value for each of its columns."));
    }

    let mut cursor = Cursor { settled: now.settled.clone(), ..Cursor::default() };
    if let Some(time) = extract.timestamp_column.as_ref().and_then(|name| values.get(name)) {
        cursor.settled.timestamp = Some(time.clone());
    }
    if !incrementing.is_empty() {
        cursor.settled.incrementing = Some(incrementing);
    }
    if let Some(id) = values.get(XMIN) {
        let no_id = || invalid(format!("{id:?} is not a transaction id"), "Give one as txid_current() shows it.");
        cursor.horizon = Some(id.parse().ok().filter(|id| *id >= 0).ok_or_else(no_id)?);
    }
    Ok(cursor)
}

fn invalid(cause: impl Into<String>, remedy: impl Into<String>) -> Error {
    Error::new(Reason::InvalidSpec, cause, remedy)
}
