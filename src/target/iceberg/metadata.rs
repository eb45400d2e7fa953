//! A table's metadata as JSON, so that what we do not know of it is kept. No I/O.
//!
//! A commit is a list of the updates that a REST catalog takes. For any other catalog they are applied here.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::catalog::Version;
use crate::{
    model::{ColumnKind, Result, TableName, calendar::now_ms},
    target::lake::{self, Mark, Schema, Stored},
};

const PROPERTY: &str = "tailrace.loaded";
/// Each commit writes them all again.
const MOST_SNAPSHOTS: usize = 250;
const EARLIER_METADATA: usize = 20;

pub const TYPES: &[(ColumnKind, &str)] = &[
    (ColumnKind::Bool, "boolean"),
    (ColumnKind::Int32, "int"),
    (ColumnKind::Int64, "long"),
    (ColumnKind::Float32, "float"),
    (ColumnKind::Float64, "double"),
    (ColumnKind::Date, "date"),
    (ColumnKind::Time, "time"),
    (ColumnKind::Timestamp, "timestamp"),
    (ColumnKind::TimestampTz, "timestamptz"),
    (ColumnKind::Uuid, "uuid"),
    (ColumnKind::Bytes, "binary"),
    (ColumnKind::Text, "string"),
];

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn find<'a>(items: &'a Value, field: &str, wanted: &Value) -> Option<&'a Value> {
    list(items).iter().find(|item| item[field] == *wanted)
}

pub fn current(metadata: &Value) -> Option<&Value> {
    find(&metadata["snapshots"], "snapshot-id", &metadata["current-snapshot-id"])
}

pub fn current_schema(metadata: &Value) -> &Value {
    find(&metadata["schemas"], "schema-id", &metadata["current-schema-id"]).unwrap_or(&Value::Null)
}

pub fn properties() -> Value {
    json!({
        "write.metadata.delete-after-commit.enabled": "true",
        "write.metadata.previous-versions-max": EARLIER_METADATA.to_string(),
    })
}

pub fn blank(location: String, schema: Value) -> Value {
    json!({
        "format-version": 2, "table-uuid": uuid::Uuid::new_v4().to_string(), "location": location,
        "last-sequence-number": 0, "last-updated-ms": now_ms(),
        "last-column-id": list(&schema["fields"]).iter().filter_map(|field| field["id"].as_i64()).max(),
        "schemas": [schema], "current-schema-id": 0,
        "partition-specs": [{"spec-id": 0, "fields": []}], "default-spec-id": 0, "last-partition-id": 999,
        "sort-orders": [{"order-id": 0, "fields": []}], "default-sort-order-id": 0, "properties": properties(),
    })
}

/// With words on a column that we cannot carry, if it has one.
pub fn schema(metadata: &Value) -> (Schema, Option<String>) {
    let column = |field: &Value| {
        let (id, name) = (field["id"].as_i64()? as i32, field["name"].as_str()?.into());
        Some(Stored { id, name, kind: lake::kind_named(TYPES, &field["type"])? })
    };
    let fields = list(&current_schema(metadata)["fields"]);
    let odd = fields.iter().find(|field| column(field).is_none());
    let last_id = metadata["last-column-id"].as_i64().unwrap_or(0) as i32;
    let odd = odd.map(|field| format!("has the column {} of type {}", field["name"], field["type"]));
    (Schema { columns: fields.iter().filter_map(column).collect(), last_id }, odd)
}

pub fn mark(metadata: &Value, name: &TableName) -> Result<Mark> {
    let Some(text) = metadata["properties"][PROPERTY].as_str() else { return Ok(Mark::default()) };
    lake::decode(&format!("The property {PROPERTY} of {name}"), text.as_bytes())
}

pub fn obstacle(metadata: &Value) -> Option<String> {
    let spec = find(&metadata["partition-specs"], "spec-id", &metadata["default-spec-id"]);
    match &metadata["format-version"] {
        version if version != 2 => Some(format!("has format {version}")),
        _ => spec.filter(|spec| !list(&spec["fields"]).is_empty()).map(|_| "is partitioned".into()),
    }
}

/// Comments on the columns of `old` are kept.
pub fn schema_json(schema: &Schema, old: &Value) -> Value {
    let field = |Stored { id, name, kind }: &Stored| {
        let mut field = json!({"id": id, "name": name, "required": false, "type": lake::type_name(TYPES, *kind)});
        if let Some(comment) = find(&old["fields"], "id", &json!(id)).and_then(|old| old.get("doc")) {
            field["doc"] = comment.clone();
        }
        field
    };
    json!({"type": "struct", "schema-id": 0, "fields": schema.columns.iter().map(field).collect::<Vec<_>>()})
}

/// Also returns the schema as the table will have it.
pub fn schema_updates(metadata: &Value, wanted: &Schema) -> (Vec<Value>, Value) {
    let (current, schemas) = (current_schema(metadata), list(&metadata["schemas"]));
    let mut new = schema_json(wanted, current);
    let essence = |schema: &Value| {
        let essence = |field: &Value| {
            ["id", "name", "required", "type", "doc"].map(|part| field[part].to_string().replace(", ", ","))
        };
        list(&schema["fields"]).iter().map(essence).collect::<Vec<_>>()
    };
    let set = |id: &Value| json!({"action": "set-current-schema", "schema-id": id});
    match [current].into_iter().chain(schemas).find(|known| essence(known) == essence(&new)) {
        Some(known) if known == current => (Vec::new(), known.clone()),
        Some(known) => (vec![set(&known["schema-id"])], known.clone()),
        None => {
            new["schema-id"] =
                json!(schemas.iter().filter_map(|schema| schema["schema-id"].as_i64()).max().unwrap_or(0) + 1);
            let add = json!({"action": "add-schema", "schema": new, "last-column-id": wanted.last_id});
            (vec![add, set(&json!(-1))], new)
        }
    }
}

/// Every change of the mark comes with a snapshot, since a catalog compares those and not properties.
pub fn snapshot_updates(snapshot: Value, mark: &Mark) -> Result<[Value; 3]> {
    let main = json!({"action": "set-snapshot-ref", "ref-name": "main", "type": "branch", "snapshot-id": snapshot["snapshot-id"]});
    let properties = json!({"action": "set-properties", "updates": {PROPERTY: lake::encode(mark)?}});
    Ok([json!({"action": "add-snapshot", "snapshot": snapshot}), main, properties])
}

/// The snapshots that a tag or a branch names, and the current one.
fn pinned(metadata: &Value) -> HashSet<i64> {
    let named =
        metadata["refs"].as_object().into_iter().flat_map(|refs| refs.values()).map(|named| &named["snapshot-id"]);
    named.chain([&metadata["current-snapshot-id"]]).filter_map(Value::as_i64).collect()
}

pub fn pinned_lists(metadata: &Value) -> Vec<&str> {
    let list_of = |id: i64| find(&metadata["snapshots"], "snapshot-id", &json!(id))?["manifest-list"].as_str();
    pinned(metadata).into_iter().filter_map(list_of).collect()
}

/// Removes the snapshots that were replaced before this time, or that are too many.
pub fn expiry(metadata: &Value, before_ms: i64) -> Option<Value> {
    let stamp = |snapshot: &Value| snapshot["timestamp-ms"].as_i64().zip(snapshot["snapshot-id"].as_i64());
    let (mut snapshots, pinned): (Vec<_>, _) =
        (list(&metadata["snapshots"]).iter().filter_map(stamp).collect(), pinned(metadata));
    snapshots.sort_by_key(|(time, _)| *time);
    let is_old = |(at, pair): &(usize, &[(i64, i64)])| pair[1].0 < before_ms || snapshots.len() - at >= MOST_SNAPSHOTS;
    let old = snapshots.windows(2).enumerate().filter(is_old).map(|(_, pair)| pair[0].1);
    let old: Vec<_> = old.filter(|id| !pinned.contains(id)).collect();
    (!old.is_empty()).then(|| json!({"action": "remove-snapshots", "snapshot-ids": old}))
}

/// Also returns the URLs of the earlier metadata files that it no longer lists.
pub fn apply(base: &Version, updates: Vec<Value>) -> (Value, Vec<String>) {
    let mut metadata = base.metadata.clone();
    if !base.location.is_empty() {
        let earlier = json!({"timestamp-ms": metadata["last-updated-ms"], "metadata-file": base.location});
        items(&mut metadata["metadata-log"]).push(earlier);
    }
    metadata["last-updated-ms"] = now_ms().max(metadata["last-updated-ms"].as_i64().unwrap_or(0)).into();
    for update in updates {
        apply_one(&mut metadata, update);
    }
    let log = items(&mut metadata["metadata-log"]);
    let dropped = log.drain(..log.len().saturating_sub(EARLIER_METADATA));
    let dropped = dropped.filter_map(|earlier| Some(earlier["metadata-file"].as_str()?.into())).collect();
    (metadata, dropped)
}

fn apply_one(metadata: &mut Value, mut update: Value) {
    match update["action"].take().as_str().unwrap_or_default() {
        "add-schema" => {
            metadata["last-column-id"] = update["last-column-id"].take();
            items(&mut metadata["schemas"]).push(update["schema"].take());
        }
        "set-current-schema" => {
            let added = list(&metadata["schemas"]).last().filter(|_| update["schema-id"] == -1);
            metadata["current-schema-id"] = added.unwrap_or(&update)["schema-id"].clone();
        }
        "add-snapshot" => {
            metadata["last-sequence-number"] = update["snapshot"]["sequence-number"].clone();
            items(&mut metadata["snapshots"]).push(update["snapshot"].take());
        }
        "set-snapshot-ref" => {
            let id = &update["snapshot-id"];
            metadata["current-snapshot-id"] = id.clone();
            metadata["refs"]["main"] = json!({"type": "branch", "snapshot-id": id});
            let time = current(metadata).map(|snapshot| snapshot["timestamp-ms"].clone());
            items(&mut metadata["snapshot-log"]).push(json!({"timestamp-ms": time, "snapshot-id": id}));
        }
        "set-properties" => metadata["properties"][PROPERTY] = update["updates"][PROPERTY].take(),
        _ => {
            let stays = |snapshot: &Value| !list(&update["snapshot-ids"]).contains(&snapshot["snapshot-id"]);
            items(&mut metadata["snapshots"]).retain(stays);
            // A gap would send a reader of the past to the wrong snapshot.
            let log = items(&mut metadata["snapshot-log"]);
            log.drain(..log.iter().rposition(|entry| !stays(entry)).map_or(0, |last| last + 1));
        }
    }
}

/// Makes it a list if it is none.
fn items(value: &mut Value) -> &mut Vec<Value> {
    match value {
        Value::Array(items) => items,
        other => {
            *other = json!([]);
            items(other)
        }
    }
}
