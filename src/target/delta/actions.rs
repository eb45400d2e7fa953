//! Translates a [`TableChange`] into the actions of one Delta commit. This module does no I/O.

use std::collections::{BTreeSet, HashMap};

use chrono::{DateTime, Datelike};
use serde_json::{Value, json};

use super::{
    partitions,
    state::{LogState, PROPERTY, TOKEN, app_id, stats, type_name},
};
use crate::{
    model::{ColumnKind, Position, Result, calendar::MICROS_PER_DAY},
    target::lake::{self, Bound, DataFile, LakeColumn, LoadState, Schema, TableChange, TableContents},
};

/// Returns the commit's actions, `commitInfo` first. `vectors` has a deletion vector for each of the change's
/// `row_deletes`, in order.
pub fn for_commit(
    state: &LogState,
    before: &TableContents,
    change: &TableChange,
    vectors: Vec<Value>,
    now: i64,
) -> Result<Vec<Value>> {
    let operation = match change {
        TableChange { is_compaction: true, .. } => "OPTIMIZE",
        _ if change.only_adds() => "WRITE",
        _ => "MERGE",
    };
    let engine = concat!("Tailrace/", env!("CARGO_PKG_VERSION"));
    let info = json!({"timestamp": now, "operation": operation, "operationParameters": {}, "engineInfo": engine,
                      "txnId": uuid::Uuid::new_v4().to_string()});
    let mut actions = vec![json!({"commitInfo": info})];
    actions.extend(protocol(state, change).map(|protocol| json!({"protocol": protocol})));
    actions.extend(metadata(state, before, change, now)?.map(|metadata| json!({"metaData": metadata})));
    if change.load_state != before.load_state {
        let txn = |id: &str, version: i64| json!({"txn": {"appId": id, "version": version, "lastUpdated": now}});
        actions.push(txn(TOKEN, change.load_state.token));
        for (key, checkpoint) in &change.load_state.checkpoints {
            actions.push(txn(&app_id(key, "batch"), checkpoint.batch as i64));
            actions.push(txn(&app_id(key, "lsn"), checkpoint.position.0 as i64));
        }
    }

    let files_with_deletes = || change.row_deletes.iter().map(|(file, _)| file);
    let known = |file: &DataFile| state.files.get(&file.key).map(|(_, add)| add);
    let removed = change.removed.iter().chain(files_with_deletes()).filter_map(|file| known(file));
    for add in removed.chain(state.duplicates.values()) {
        let mut remove = json!({"path": add["path"], "deletionTimestamp": now, "dataChange": !change.is_compaction,
                                "extendedFileMetadata": true, "size": add["size"]});
        remove["partitionValues"] = add["partitionValues"].as_object().cloned().unwrap_or_default().into();
        if add["deletionVector"].is_object() {
            remove["deletionVector"] = add["deletionVector"].clone();
        }
        actions.push(json!({"remove": remove}));
    }
    let mut vectors: HashMap<_, _> = files_with_deletes().map(|file| &file.key).zip(vectors).collect();
    for file in change.added.iter().chain(files_with_deletes().filter(|file| known(file).is_some())) {
        let mut add = known(file).cloned().map_or_else(|| new_file(state, &change.schema, file, now), Ok)?;
        add["dataChange"] = (!change.is_compaction).into();
        if let Some(vector) = vectors.remove(&file.key) {
            let mut stats = stats(&add);
            stats["tightBounds"] = false.into();
            add["deletionVector"] = vector;
            add["stats"] = stats.to_string().into();
        }
        actions.push(json!({"add": add}));
    }
    Ok(actions)
}

/// Returns a new `protocol` action, or `None` if the table's protocol already has the features needed.
fn protocol(state: &LogState, change: &TableChange) -> Option<Value> {
    let has_local_time = change.schema.columns.iter().any(|column| column.kind.scalar_kind() == ColumnKind::Timestamp);
    let needed =
        [has_local_time.then_some("timestampNtz"), (!change.row_deletes.is_empty()).then_some("deletionVectors")];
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

/// Returns a new `metaData` action, or `None` if the metadata does not change.
fn metadata(state: &LogState, before: &TableContents, change: &TableChange, now: i64) -> Result<Option<Value>> {
    let mut metadata = Some(state.metadata.clone()).filter(Value::is_object).unwrap_or_else(|| {
        json!({"id": uuid::Uuid::new_v4().to_string(), "format": {"provider": "parquet", "options": {}},
               "partitionColumns": [], "createdTime": now})
    });
    let old = state.fields();
    if change.schema != before.schema || old.iter().any(|field| field["nullable"] == false) {
        let field = |LakeColumn { name, kind, .. }: &LakeColumn| {
            let field_metadata =
                old.iter().find(|old| old["name"] == *name).map_or(json!({}), |old| old["metadata"].clone());
            json!({"name": name, "type": type_name(*kind), "nullable": true, "metadata": field_metadata})
        };
        let mut fields: Vec<_> = change.schema.columns.iter().map(field).collect();
        partitions::declare(&change.schema.layout, &mut metadata, &mut fields)?;
        metadata["schemaString"] = json!({"type": "struct", "fields": fields}).to_string().into();
    }
    // The property must not change with every load, so it holds placeholders for the token and the positions. The real
    // values are in `txn` actions.
    let mut property = LoadState { token: 0, ..change.load_state.clone() };
    for checkpoint in property.checkpoints.values_mut() {
        checkpoint.batch = 0;
        checkpoint.position = Position::START;
    }
    if !metadata["configuration"].is_object() {
        metadata["configuration"] = json!({});
    }
    metadata["configuration"][PROPERTY] = lake::encode(&property)?.into();
    if !change.row_deletes.is_empty() {
        metadata["configuration"]["delta.enableDeletionVectors"] = "true".into();
    }
    Ok((metadata != state.metadata).then_some(metadata))
}

fn new_file(state: &LogState, schema: &Schema, file: &DataFile, now: i64) -> Result<Value> {
    let partition = partitions::values(schema, &file.partition)?;
    let mut stats = json!({"numRecords": file.rows, "minValues": {}, "maxValues": {}, "nullCount": {}});
    for column_stats in file.column_stats.iter().filter(|stats| !partition.contains_key(&stats.column.name)) {
        let LakeColumn { name, kind, .. } = &column_stats.column;
        stats["nullCount"][name] = column_stats.nulls.into();
        if let Some([min, max]) = &column_stats.bounds
            && let Some(bounds) = bound(*kind, min, 0).zip(bound(*kind, max, 999))
        {
            (stats["minValues"][name], stats["maxValues"][name]) = bounds;
        }
    }
    let path = file.key.strip_prefix(&state.folder).unwrap_or(&file.key).trim_start_matches('/');
    Ok(json!({"path": path, "partitionValues": partition, "size": file.bytes, "modificationTime": now,
              "stats": stats.to_string()}))
}

/// Formats a bound for a file's statistics. Timestamps are truncated to milliseconds, so `round_up_micros` is added
/// first to keep an upper bound valid.
fn bound(kind: ColumnKind, bound: &Bound, round_up_micros: i64) -> Option<Value> {
    let print = |micros: Option<i64>, pattern| {
        let time = DateTime::from_timestamp_micros(micros?).filter(|time| (1..=9999).contains(&time.year()))?;
        Some(time.format(pattern).to_string().into())
    };
    match (bound, kind) {
        (Bound::Text(text), _) => Some(text.as_str().into()),
        (Bound::Number(days), ColumnKind::Date) => print(days.checked_mul(MICROS_PER_DAY), "%Y-%m-%d"),
        (Bound::Number(micros), ColumnKind::Timestamp) => {
            print(micros.checked_add(round_up_micros), "%Y-%m-%dT%H:%M:%S%.3f")
        }
        (Bound::Number(micros), ColumnKind::TimestampTz) => {
            print(micros.checked_add(round_up_micros), "%Y-%m-%dT%H:%M:%S%.3fZ")
        }
        (Bound::Number(number), _) => Some((*number).into()),
    }
}
