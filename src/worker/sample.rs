//! A table's latest events, read back from the File Zone.

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::{
    model::{Column, Error, Op, Reason, Result, Rows, Table, TablePattern, Value, check_known, metadata},
    zone::{PartContent, Zone},
};

/// These bound the time and the memory that a question costs the worker.
const MOST_BATCHES: usize = 5000;
const MOST_BYTES: usize = 16 << 20;

/// Oldest first.
#[derive(Serialize, Deserialize)]
pub struct Sample {
    /// By their names in the target.
    pub columns: Vec<String>,
    pub events: Vec<Vec<Json>>,
}

/// Where there are too few changes, rows of the snapshot come before them.
pub async fn sample(zone: &Zone, wanted: &TablePattern, limit: usize) -> Result<Sample> {
    let log = {
        let state = zone.state();
        check_known(std::slice::from_ref(wanted), state.tables.keys())?;
        let mut matching = state.tables.values().filter(|log| wanted.matches(&log.table().name));
        matching.next().filter(|_| matching.next().is_none()).cloned()
    };
    let log = log.ok_or_else(|| Error::new(Reason::InvalidSpec, format!("{wanted} is several tables"), "Name one."))?;
    let (table, first) = (log.table(), zone.first_batch().await?.max(log.began));
    let copied = log.snapshot.as_ref().map(|snapshot| snapshot.done.unwrap_or(zone.state().head));
    let mut reading = Reading { events: Vec::new(), limit, bytes: 0 };
    let changes = (first..=log.last_change).rev().take(MOST_BATCHES).map(|number| (number, true));
    let snapshot = (first..=copied.unwrap_or(0)).rev().take(MOST_BATCHES).map(|number| (number, false));
    'batches: for (number, of_changes) in changes.chain(snapshot) {
        let has_expired = |error: &Error| error.reason == Reason::ZoneDamaged && number < zone.state().floor;
        let batch = match zone.batch(number).await {
            Err(error) if has_expired(&error) => break,
            batch => batch?,
        };
        let is_wanted = |content| match content {
            PartContent::Changes { .. } => of_changes,
            content => !of_changes && matches!(content, PartContent::Snapshot { .. }),
        };
        let parts = batch.manifest.parts.iter().rev();
        for part in parts.filter(|part| part.generation == table.generation && is_wanted(part.content)) {
            match zone.rows(Some(&batch), part, &table.columns).await {
                Err(error) if has_expired(&error) => break 'batches,
                rows => reading.take(table, &rows?),
            }
            if reading.is_full() {
                break 'batches;
            }
        }
    }
    use metadata::*;
    let columns = table.columns.iter().map(|column| column.target.as_str());
    let columns = [OP].into_iter().chain(columns).chain([UNCHANGED, TRANSACTION_ID, TRANSACTION_ORDER, LSN, TS_MS]);
    Ok(Sample { columns: columns.map(String::from).collect(), events: reading.events.into_iter().rev().collect() })
}

struct Reading {
    /// Newest first.
    events: Vec<Vec<Json>>,
    limit: usize,
    bytes: usize,
}

impl Reading {
    fn is_full(&self) -> bool {
        self.events.len() >= self.limit || self.bytes >= MOST_BYTES
    }

    fn take(&mut self, table: &Table, rows: &Rows) {
        for row in (0..rows.len()).rev() {
            if self.is_full() {
                return;
            }
            // A key that an update gave up is loaded as a delete.
            let (op, stamp) =
                (Some(rows.op(row)).filter(|op| *op != Op::Before).unwrap_or(Op::Delete), rows.metadata(row));
            let unchanged: Vec<_> = rows.unchanged(row).map(|position| &table.columns[position].target).collect();
            let mut event = vec![json!(op.as_str())];
            event.extend(
                table.columns.iter().enumerate().map(|(position, column)| cell(column, rows.value(position, row))),
            );
            event.push(json!(Some(unchanged).filter(|names| !names.is_empty())));
            event.extend([json!(stamp.transaction), json!(stamp.order), json!(stamp.position.0), json!(stamp.time_ms)]);
            self.bytes += event.iter().map(|cell| size_of::<Json>() + cell.as_str().map_or(0, str::len)).sum::<usize>();
            self.events.push(event);
        }
    }
}

/// What JSON could round is given as text.
fn cell(column: &Column, value: Value) -> Json {
    use crate::model::ColumnKind::{Int16, Int32, Int64};
    let mut text = String::new();
    value.print(column.kind, &mut text);
    match value {
        Value::Null | Value::Unchanged => Json::Null,
        Value::Bool(value) => value.into(),
        _ if matches!(column.kind, Int16 | Int32 | Int64) => text.parse::<i64>().map_or(text.into(), Json::from),
        _ => text.into(),
    }
}
