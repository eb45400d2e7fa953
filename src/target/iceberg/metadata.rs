//! Reads and updates Iceberg table metadata. It is handled as JSON, so that unknown fields are preserved. This module
//! does no I/O.
//!
//! A commit is a list of updates in the form that a REST catalog accepts. For other catalogs, [`apply`] applies them.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{
    catalog::MetadataVersion,
    layout::{self, BEFORE_FIRST_FIELD_ID, REMOVE_SPECS, Spec},
};
use crate::{
    model::{ColumnKind, Result, TableName, calendar::now_ms},
    target::lake::{self, LakeColumn, LoadState, Schema},
};

const PROPERTY: &str = "tailrace.loaded";
/// Limits the snapshots that are kept, because each commit writes the whole list again.
const MAX_SNAPSHOTS: usize = 250;
const MAX_PREVIOUS_VERSIONS: usize = 20;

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

pub fn find<'a>(items: &'a Value, field: &str, wanted: &Value) -> Option<&'a Value> {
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
        "write.metadata.previous-versions-max": MAX_PREVIOUS_VERSIONS.to_string(),
    })
}

/// Returns the parts of a REST catalog's request to create a table that depend on its schema.
pub fn definition(schema: &Schema) -> Result<Value> {
    let (spec, order) = (Spec::for_schema(&Value::Null, schema)?, layout::sort_order(&Value::Null, schema)?);
    Ok(json!({"schema": schema_json(schema, &Value::Null), "partition-spec": spec.json(), "write-order": order}))
}

/// Returns the metadata of an empty table with this [`definition`].
pub fn new_table(location: String, definition: &Value) -> Value {
    let (schema, spec, order) = (&definition["schema"], &definition["partition-spec"], &definition["write-order"]);
    let ids = list(&schema["fields"]).iter().flat_map(|field| [&field["id"], &field["type"]["element-id"]]);
    let last_column_id = ids.filter_map(Value::as_i64).max();
    json!({
        "format-version": 2, "table-uuid": uuid::Uuid::new_v4().to_string(), "location": location,
        "last-sequence-number": 0, "last-updated-ms": now_ms(),
        "last-column-id": last_column_id,
        "schemas": [schema], "current-schema-id": 0,
        "partition-specs": [spec], "default-spec-id": 0, "last-partition-id": last_field_id(spec),
        "sort-orders": [order], "default-sort-order-id": order["order-id"], "properties": properties(),
    })
}

fn last_field_id(spec: &Value) -> i64 {
    list(&spec["fields"]).iter().filter_map(|field| field["field-id"].as_i64()).fold(BEFORE_FIRST_FIELD_ID, i64::max)
}

/// Returns the current schema, and a description of its first unsupported column or partition field, if there is one.
pub fn schema(metadata: &Value) -> (Schema, Option<String>) {
    let column = |field: &Value| {
        let (id, name) = (field["id"].as_i64()? as i32, field["name"].as_str()?.into());
        let element_id = field["type"]["element-id"].as_i64().unwrap_or(0) as i32;
        Some(LakeColumn { id, name, kind: lake::kind_named(TYPES, &field["type"])?, element_id })
    };
    let fields = list(&current_schema(metadata)["fields"]);
    let unsupported_column = fields.iter().find(|field| column(field).is_none());
    let last_id = metadata["last-column-id"].as_i64().unwrap_or(0) as i32;
    let unsupported_column =
        unsupported_column.map(|field| format!("has the column {} of type {}", field["name"], field["type"]));
    let mut schema = Schema { columns: fields.iter().filter_map(column).collect(), last_id, ..Schema::default() };
    let unsupported_layout = layout::read(metadata, &schema).map(|layout| schema.layout = layout).err();
    (schema, unsupported_column.or(unsupported_layout))
}

pub fn load_state(metadata: &Value, name: &TableName) -> Result<LoadState> {
    let Some(text) = metadata["properties"][PROPERTY].as_str() else { return Ok(LoadState::default()) };
    lake::decode(&format!("The property {PROPERTY} of {name}"), text.as_bytes())
}

pub fn unsupported_feature(metadata: &Value) -> Option<String> {
    let version = &metadata["format-version"];
    (version != 2).then(|| format!("has format version {version}"))
}

/// Returns the schema in Iceberg's JSON form. It keeps the column comments of `old`.
pub fn schema_json(schema: &Schema, old: &Value) -> Value {
    let field = |LakeColumn { id, name, kind, element_id }: &LakeColumn| {
        let field_type = match kind.element().map(|element| lake::type_name(TYPES, element)) {
            Some(element) => {
                json!({"type": "list", "element-id": element_id, "element": element, "element-required": false})
            }
            None => lake::type_name(TYPES, *kind).into(),
        };
        let mut field = json!({"id": id, "name": name, "required": false, "type": field_type});
        if let Some(comment) = find(&old["fields"], "id", &json!(id)).and_then(|old| old.get("doc")) {
            field["doc"] = comment.clone();
        }
        field
    };
    json!({"type": "struct", "schema-id": 0, "fields": schema.columns.iter().map(field).collect::<Vec<_>>()})
}

/// Returns the updates that make `wanted` the current schema, and that schema as the table will store it.
pub fn schema_updates(metadata: &Value, wanted: &Schema) -> (Vec<Value>, Value) {
    let (current, schemas) = (current_schema(metadata), list(&metadata["schemas"]));
    let mut new = schema_json(wanted, current);
    let comparable = |schema: &Value| {
        let comparable = |field: &Value| {
            let mut field = field.clone();
            field.sort_all_objects();
            ["id", "name", "required", "type", "doc"].map(|part| field[part].to_string().replace(", ", ","))
        };
        list(&schema["fields"]).iter().map(comparable).collect::<Vec<_>>()
    };
    let set = |id: &Value| json!({"action": "set-current-schema", "schema-id": id});
    match [current].into_iter().chain(schemas).find(|known| comparable(known) == comparable(&new)) {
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

/// Returns the updates that add a snapshot and store the load state. The load state only ever changes along with a
/// snapshot, because catalogs detect conflicts on snapshots and not on properties.
pub fn snapshot_updates(snapshot: Value, load_state: &LoadState) -> Result<[Value; 3]> {
    let main = json!({"action": "set-snapshot-ref", "ref-name": "main", "type": "branch", "snapshot-id": snapshot["snapshot-id"]});
    let properties = json!({"action": "set-properties", "updates": {PROPERTY: lake::encode(load_state)?}});
    Ok([json!({"action": "add-snapshot", "snapshot": snapshot}), main, properties])
}

/// Returns the ids of the current snapshot and of those that a tag or a branch refers to.
fn pinned(metadata: &Value) -> HashSet<i64> {
    let named =
        metadata["refs"].as_object().into_iter().flat_map(|refs| refs.values()).map(|named| &named["snapshot-id"]);
    named.chain([&metadata["current-snapshot-id"]]).filter_map(Value::as_i64).collect()
}

pub fn pinned_lists(metadata: &Value) -> Vec<&str> {
    let list_of = |id: i64| find(&metadata["snapshots"], "snapshot-id", &json!(id))?["manifest-list"].as_str();
    pinned(metadata).into_iter().filter_map(list_of).collect()
}

/// Returns the updates that expire the snapshots that were replaced before this time or exceed [`MAX_SNAPSHOTS`].
/// Each has one id, because catalogs built on Iceberg 1.8 or earlier refuse more.
pub fn expiry(metadata: &Value, before_ms: i64) -> Vec<Value> {
    let time_and_id = |snapshot: &Value| snapshot["timestamp-ms"].as_i64().zip(snapshot["snapshot-id"].as_i64());
    let mut snapshots: Vec<_> = list(&metadata["snapshots"]).iter().filter_map(time_and_id).collect();
    let pinned = pinned(metadata);
    snapshots.sort_by_key(|(time, _)| *time);
    let is_old = |(i, pair): &(usize, &[(i64, i64)])| pair[1].0 < before_ms || snapshots.len() - i >= MAX_SNAPSHOTS;
    let old = snapshots.windows(2).enumerate().filter(is_old).map(|(_, pair)| pair[0].1);
    old.filter(|id| !pinned.contains(id))
        .map(|id| json!({"action": "remove-snapshots", "snapshot-ids": [id]}))
        .collect()
}

/// Applies updates. Returns the new metadata, and the URLs of the old metadata files that it has dropped from its log.
pub fn apply(base: &MetadataVersion, updates: Vec<Value>) -> (Value, Vec<String>) {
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
    let dropped = log.drain(..log.len().saturating_sub(MAX_PREVIOUS_VERSIONS));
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
            metadata["current-schema-id"] = chosen(&update["schema-id"], &metadata["schemas"], "schema-id")
        }
        "add-spec" => {
            let last_id = metadata["last-partition-id"].as_i64().unwrap_or(0);
            metadata["last-partition-id"] = last_id.max(last_field_id(&update["spec"])).into();
            items(&mut metadata["partition-specs"]).push(update["spec"].take());
        }
        "set-default-spec" => {
            metadata["default-spec-id"] = chosen(&update["spec-id"], &metadata["partition-specs"], "spec-id")
        }
        REMOVE_SPECS => {
            items(&mut metadata["partition-specs"])
                .retain(|spec| !list(&update["spec-ids"]).contains(&spec["spec-id"]));
        }
        "add-sort-order" => items(&mut metadata["sort-orders"]).push(update["sort-order"].take()),
        "set-default-sort-order" => {
            metadata["default-sort-order-id"] = chosen(&update["sort-order-id"], &metadata["sort-orders"], "order-id");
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
            // Earlier log entries go too, because a gap would send a time travel query to the wrong snapshot.
            let log = items(&mut metadata["snapshot-log"]);
            log.drain(..log.iter().rposition(|entry| !stays(entry)).map_or(0, |last| last + 1));
        }
    }
}

/// Resolves the id in an update, where -1 stands for the item that was added last.
fn chosen(id: &Value, items: &Value, field: &str) -> Value {
    list(items).last().filter(|_| *id == -1).map_or(id, |added| &added[field]).clone()
}

/// Returns the items of a JSON array. Any other value is first replaced with an empty array.
fn items(value: &mut Value) -> &mut Vec<Value> {
    match value {
        Value::Array(items) => items,
        other => {
            *other = json!([]);
            items(other)
        }
    }
}
