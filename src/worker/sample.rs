//! A table's latest events, read back from the File Zone.

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::{
    model::{Column, Error, Op, Reason, Result, Rows, Table, TablePattern, Value, check_patterns_match, metadata},
    zone::{PartContent, Zone},
};

/// These limit the time and the memory that one request costs the worker.
const MAX_BATCHES: usize = 5000;
const MAX_BYTES: usize = 16 << 20;

/// A table's latest events, oldest first.
#[derive(Serialize, Deserialize)]
pub struct Sample {
    /// The names of the columns in the target.
    pub columns: Vec<String>,
    pub events: Vec<Vec<Json>>,
}

/// Returns up to `limit` events. If there are too few changes, rows of the snapshot fill the rest.
pub async fn sample(zone: &Zone, wanted: &TablePattern, limit: usize) -> Result<Sample> {
    let generation = {
        let state = zone.state();
        check_patterns_match(std::slice::from_ref(wanted), state.tables.keys())?;
        let mut matching = state.tables.values().filter(|generation| wanted.matches(&generation.table().name));
        matching.next().filter(|_| matching.next().is_none()).cloned()
    };
    let ambiguous = || Error::new(Reason::InvalidSpec, format!("{wanted} matches several tables"), "Name one table.");
    let generation = generation.ok_or_else(ambiguous)?;
    let table = generation.table();
    let first = zone.first_batch().await?.max(generation.first_batch);
    let snapshot_end = generation.snapshot.as_ref().map(|snapshot| snapshot.done_in_batch.unwrap_or(zone.state().head));
    let mut collector = Collector { events: Vec::new(), limit, bytes: 0 };
    let changes = (first..=generation.last_change_batch).rev().take(MAX_BATCHES).map(|number| (number, true));
    let snapshot = (first..=snapshot_end.unwrap_or(0)).rev().take(MAX_BATCHES).map(|number| (number, false));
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
            match zone.read_part(Some(&batch), part, &table.columns).await {
                Err(error) if has_expired(&error) => break 'batches,
                rows => collector.take(table, &rows?),
            }
            if collector.is_full() {
                break 'batches;
            }
        }
    }
    use metadata::*;
    let columns = table.columns.iter().map(|column| column.target.as_str());
    let columns = [OP].into_iter().chain(columns).chain([UNCHANGED, TRANSACTION_ID, TRANSACTION_ORDER, LSN, TS_MS]);
    Ok(Sample { columns: columns.map(String::from).collect(), events: collector.events.into_iter().rev().collect() })
}

struct Collector {
    /// Newest first.
    events: Vec<Vec<Json>>,
    limit: usize,
    bytes: usize,
}

impl Collector {
    fn is_full(&self) -> bool {
        self.events.len() >= self.limit || self.bytes >= MAX_BYTES
    }

    fn take(&mut self, table: &Table, rows: &Rows) {
        for row in (0..rows.len()).rev() {
            if self.is_full() {
                return;
            }
            // When an update changes a key, the old key is loaded as a delete.
            let op = match rows.op(row) {
                Op::Before => Op::Delete,
                op => op,
            };
            let change = rows.metadata(row);
            let unchanged: Vec<_> = rows.unchanged(row).map(|index| &table.columns[index].target).collect();
            let mut event = vec![json!(op.as_str())];
            event.extend(table.columns.iter().enumerate().map(|(index, column)| cell(column, rows.value(index, row))));
            event.push(json!(Some(unchanged).filter(|names| !names.is_empty())));
            event.extend([
                json!(change.transaction),
                json!(change.order),
                json!(change.position.0),
                json!(change.time_ms()),
            ]);
            self.bytes += event.iter().map(|cell| size_of::<Json>() + cell.as_str().map_or(0, str::len)).sum::<usize>();
            self.events.push(event);
        }
    }
}

/// Converts a value to JSON. Numbers other than integers become strings, so that they are not rounded.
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
