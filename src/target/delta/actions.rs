//! A change as the actions of one commit. No I/O.

use std::collections::{BTreeSet, HashMap};

use chrono::{DateTime, Datelike};
use serde_json::{Value, json};

use super::state::{PROPERTY, State, TOKEN, application, stats, type_name};
use crate::{
    model::{ColumnKind, Position, Result, calendar::MICROS_PER_DAY},
    target::lake::{self, Bound, Change, Contents, DataFile, Mark, Stored},
};

/// `vectors` are those of the change's `hidden`, in order.
pub fn of(state: &State, before: &Contents, change: &Change, vectors: Vec<Value>, now: i64) -> Result<Vec<Value>> {
    let operation = match change {
        Change { compacts: true, .. } => "OPTIMIZE",
        _ if change.only_adds() => "WRITE",
        _ => "MERGE",
    };
    let engine = concat!("Tailrace/", env!("CARGO_PKG_VERSION"));
    let info = json!({"timestamp": now, "operation": operation, "operationParameters": {}, "engineInfo": engine,
                      "txnId": uuid::Uuid::new_v4().to_string()});
    let mut actions = vec![json!({"commitInfo": info})];
    actions.extend(protocol(state, change).map(|protocol| json!({"protocol": protocol})));
    actions.extend(metadata(state, before, change, now)?.map(|metadata| json!({"metaData": metadata})));
    if change.mark != before.mark {
        let txn = |id: &str, version: i64| json!({"txn": {"appId": id, "version": version, "lastUpdated": now}});
        actions.push(txn(TOKEN, change.mark.token));
        for (key, loaded) in &change.mark.records {
            actions.push(txn(&application(key, "batch"), loaded.batch as i64));
            actions.push(txn(&application(key, "lsn"), loaded.lsn.0 as i64));
        }
    }

    let thinned = || change.hidden.iter().map(|(file, _)| file);
    let known = |file: &DataFile| state.files.get(&file.key).map(|(_, add)| add);
    for add in change.removed.iter().chain(thinned()).filter_map(|file| known(file)) {
        let mut remove = json!({"path": add["path"], "deletionTimestamp": now, "dataChange": !change.compacts,
                                "extendedFileMetadata": true, "partitionValues": {}, "size": add["size"]});
        if add["deletionVector"].is_object() {
            remove["deletionVector"] = add["deletionVector"].clone();
        }
        actions.push(json!({"remove": remove}));
    }
    let mut vectors: HashMap<_, _> = thinned().map(|file| &file.key).zip(vectors).collect();
    for file in change.added.iter().chain(thinned().filter(|file| known(file).is_some())) {
        let mut add = known(file).cloned().unwrap_or_else(|| new_file(state, file, now));
        add["dataChange"] = (!change.compacts).into();
        if let Some(vector) = vectors.remove(&file.key) {
            let mut stats = stats(&add);
            stats["tightBounds"] = false.into();
            (add["deletionVector"], add["stats"]) = (vector, stats.to_string().into());
        }
        actions.push(json!({"add": add}));
    }
    Ok(actions)
}

/// None if the table's will do.
fn protocol(state: &State, change: &Change) -> Option<Value> {
    let has_local_time = change.schema.columns.iter().any(|column| column.kind == ColumnKind::Timestamp);
    let needed = [has_local_time.then_some("timestampNtz"), (!change.hidden.is_empty()).then_some("deletionVectors")];
    let (readers, writers) = (state.features("readerFeatures"), state.features("writerFeatures"));
    let missing: Vec<_> = needed.into_iter().flatten().filter(|feature| !readers.contains(feature)).collect();
    if missing.is_empty() {
        return state.protocol.is_null().then(|| json!({"minReaderVersion": 1, "minWriterVersion": 2}));
    }
    let implied = ["appendOnly", "invariants"].into_iter().filter(|_| state.protocol["minWriterVersion"] == 2);
    let readers: BTreeSet<_> = readers.into_iter().chain(missing.clone()).collect();
    let writers: BTreeSet<_> = writers.into_iter().chain(missing).chain(implied).collect();
    Some(json!({"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": readers, "writerFeatures": writers}))
}

/// None if it stays as it is.
fn metadata(state: &State, before: &Contents, change: &Change, now: i64) -> Result<Option<Value>> {
    let mut metadata = Some(state.metadata.clone()).filter(Value::is_object).unwrap_or_else(|| {
        json!({"id": uuid::Uuid::new_v4().to_string(), "format": {"provider": "parquet", "options": {}},
               "partitionColumns": [], "createdTime": now})
    });
    let old = state.fields();
    if change.schema != before.schema || old.iter().any(|field| field["nullable"] == false) {
        let field = |Stored { name, kind, .. }: &Stored| {
            let about = old.iter().find(|old| old["name"] == *name).map_or(json!({}), |old| old["metadata"].clone());
            json!({"name": name, "type": type_name(*kind), "nullable": true, "metadata": about})
        };
        let fields: Vec<_> = change.schema.columns.iter().map(field).collect();
        metadata["schemaString"] = json!({"type": "struct", "fields": fields}).to_string().into();
    }
    let mut lasting = Mark { token: 0, ..change.mark.clone() };
    lasting.records.values_mut().for_each(|loaded| (loaded.batch, loaded.lsn) = (0, Position(0)));
    if !metadata["configuration"].is_object() {
        metadata["configuration"] = json!({});
    }
    metadata["configuration"][PROPERTY] = lake::encode(&lasting)?.into();
    if !change.hidden.is_empty() {
        metadata["configuration"]["delta.enableDeletionVectors"] = "true".into();
    }
    Ok((metadata != state.metadata).then_some(metadata))
}

fn new_file(state: &State, file: &DataFile, now: i64) -> Value {
    let mut stats = json!({"numRecords": file.rows, "minValues": {}, "maxValues": {}, "nullCount": {}});
    for measure in &file.measures {
        let Stored { name, kind, .. } = &measure.column;
        stats["nullCount"][name] = measure.nulls.into();
        if let Some([least, most]) = &measure.bounds
            && let Some(bounds) = bound(*kind, least, 0).zip(bound(*kind, most, 999))
        {
            (stats["minValues"][name], stats["maxValues"][name]) = bounds;
        }
    }
    let path = file.key.strip_prefix(&state.folder).unwrap_or(&file.key).trim_start_matches('/');
    json!({"path": path, "partitionValues": {}, "size": file.bytes, "modificationTime": now, "stats": stats.to_string()})
}

/// Timestamps are stated in milliseconds, so `slack` microseconds are added before the rest is cut.
fn bound(kind: ColumnKind, bound: &Bound, slack: i64) -> Option<Value> {
    let print = |micros: Option<i64>, form| {
        let time = DateTime::from_timestamp_micros(micros?).filter(|time| (1..=9999).contains(&time.year()))?;
        Some(time.format(form).to_string().into())
    };
    match (bound, kind) {
        (Bound::Text(text), _) => Some(text.as_str().into()),
        (Bound::Number(days), ColumnKind::Date) => print(days.checked_mul(MICROS_PER_DAY), "%Y-%m-%d"),
        (Bound::Number(micros), ColumnKind::Timestamp) => print(micros.checked_add(slack), "%Y-%m-%dT%H:%M:%S%.3f"),
        (Bound::Number(micros), ColumnKind::TimestampTz) => print(micros.checked_add(slack), "%Y-%m-%dT%H:%M:%S%.3fZ"),
        (Bound::Number(number), _) => Some((*number).into()),
    }
}
