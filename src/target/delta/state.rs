//! The state of a Delta table, built by replaying the actions of its log. This module does no I/O.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::partitions;
use crate::{
    model::{ColumnKind, Position, Result, TableName},
    target::lake::{self, DataFile, LakeColumn, LoadState, PartitionValue, Schema, TableContents, unsupported},
};

/// The table property that holds the River's id and the tables that it loads. Positions are stored in `txn` actions
/// instead, because changing a property interrupts other writers and streaming readers.
pub const PROPERTY: &str = "tailrace.loaded";
/// The `appId` of the `txn` action that holds the load state's token.
pub const TOKEN: &str = "tailrace/token";

const KNOWN_FEATURES: &[&str] = &["appendOnly", "invariants", "deletionVectors", "timestampNtz", "vacuumProtocolCheck"];

pub const TYPES: &[(ColumnKind, &str)] = &[
    (ColumnKind::Bool, "boolean"),
    (ColumnKind::Int16, "short"),
    (ColumnKind::Int32, "integer"),
    (ColumnKind::Int64, "long"),
    (ColumnKind::Float32, "float"),
    (ColumnKind::Float64, "double"),
    (ColumnKind::Date, "date"),
    (ColumnKind::Timestamp, "timestamp_ntz"),
    (ColumnKind::TimestampTz, "timestamp"),
    (ColumnKind::Bytes, "binary"),
    (ColumnKind::Text, "string"),
];

pub struct LogState {
    pub folder: String,
    pub protocol: Value,
    pub metadata: Value,
    /// The data files by key, each with its `add` action.
    pub files: BTreeMap<String, (std::sync::Arc<DataFile>, Value)>,
    /// The `add` actions of files that were added again with another deletion vector, and not removed. Readers see
    /// such rows twice. It happens only after a commit was overwritten.
    pub duplicates: BTreeMap<(String, String), Value>,
    /// The `remove` actions, by key and deletion vector.
    removals: BTreeMap<(String, String), Value>,
    transactions: BTreeMap<String, Value>,
}

/// The type of a field in the table's schema.
pub fn type_name(kind: ColumnKind) -> Value {
    match kind.element() {
        Some(element) => json!({"type": "array", "elementType": type_name(element), "containsNull": true}),
        None => lake::type_name(TYPES, kind).into(),
    }
}

pub fn app_id(checkpoint_key: &str, part: &str) -> String {
    format!("tailrace/{checkpoint_key}/{part}")
}

impl LogState {
    pub fn new(folder: String) -> Self {
        let (files, duplicates, removals, transactions) = Default::default();
        Self { folder, protocol: Value::Null, metadata: Value::Null, files, duplicates, removals, transactions }
    }

    pub fn apply(&mut self, action: Value) {
        let Value::Object(action) = action else { return };
        for (name, body) in action {
            match name.as_str() {
                "protocol" => self.protocol = body,
                "metaData" => self.metadata = body,
                "txn" => {
                    self.transactions.insert(body["appId"].as_str().unwrap_or_default().into(), body);
                }
                "add" => {
                    let file = self.file(&body);
                    self.removals.remove(&(file.key.clone(), file.deletes.clone()));
                    let (key, deletes) = (file.key.clone(), file.deletes.clone());
                    self.duplicates.remove(&(key.clone(), deletes.clone()));
                    let replaced = self.files.insert(key.clone(), (file.into(), body));
                    if let Some((old, add)) = replaced.filter(|(old, _)| old.deletes != deletes) {
                        self.duplicates.insert((key, old.deletes.clone()), add);
                    }
                }
                "remove" => {
                    // The same commit may add the file again with another deletion vector, before or after this action.
                    let DataFile { key, deletes, .. } = self.file(&body);
                    if self.files.get(&key).is_some_and(|(file, _)| file.deletes == deletes) {
                        self.files.remove(&key);
                    }
                    self.duplicates.remove(&(key.clone(), deletes.clone()));
                    self.removals.insert((key, deletes), body);
                }
                _ => {}
            }
        }
    }

    fn file(&self, action: &Value) -> DataFile {
        let path = percent_encoding::percent_decode_str(action["path"].as_str().unwrap_or_default());
        let (vector, stats) = (&action["deletionVector"], stats(action));
        let descriptor =
            || json!([vector["storageType"], vector["pathOrInlineDv"], vector["offset"], vector["sizeInBytes"]]);
        let values = action["partitionValues"].as_object().into_iter().flatten();
        // An empty string means NULL.
        let values = values.filter_map(|(name, value)| Some((name, value.as_str().filter(|text| !text.is_empty())?)));
        let values: BTreeMap<_, _> = values.map(|(name, text)| (name.clone(), text.to_owned())).collect();
        DataFile {
            key: format!("{}/{}", self.folder, path.decode_utf8_lossy()),
            bytes: action["size"].as_u64().unwrap_or(0),
            rows: stats["numRecords"].as_u64().unwrap_or(0) as u32,
            deleted: vector["cardinality"].as_u64().unwrap_or(0) as u32,
            deletes: if vector.is_object() { descriptor().to_string() } else { String::new() },
            // The partition of a committed file only has to tell it from those of other files.
            partition: values.iter().map(|(name, text)| Some(PartitionValue::Text(format!("{name}={text}")))).collect(),
            partition_columns: values.into_iter().collect(),
            ..DataFile::default()
        }
    }

    /// Returns the files that have no row count, because their writer kept no statistics.
    pub fn files_without_row_count(&self) -> Vec<DataFile> {
        let files = self.files.values().filter(|(file, _)| file.rows == 0 && !file.key.contains(":/"));
        files.map(|(file, _)| (**file).clone()).collect()
    }

    pub fn set_row_count(&mut self, key: &str, rows: i64) {
        if let Some((_, mut add)) = self.files.remove(key) {
            add["stats"] = json!({"numRecords": rows}).to_string().into();
            self.apply(json!({"add": add}));
        }
    }

    pub fn forget_removals(&mut self, before_ms: i64) {
        self.removals.retain(|_, removal| removal["deletionTimestamp"].as_i64() >= Some(before_ms));
    }

    /// Returns the actions that a Delta checkpoint of this state holds.
    pub fn actions(&self) -> Vec<(&'static str, &Value)> {
        let head = [("protocol", &self.protocol), ("metaData", &self.metadata)].into_iter();
        let transactions = self.transactions.values().map(|txn| ("txn", txn));
        let adds = self.files.values().map(|(_, add)| ("add", add));
        head.chain(transactions).chain(adds).chain(self.removals.values().map(|remove| ("remove", remove))).collect()
    }

    pub fn fields(&self) -> Vec<Value> {
        let schema: Value =
            serde_json::from_str(self.metadata["schemaString"].as_str().unwrap_or("")).unwrap_or_default();
        schema["fields"].as_array().cloned().unwrap_or_default()
    }

    pub fn features(&self, side: &str) -> Vec<&str> {
        self.protocol[side].as_array().into_iter().flatten().filter_map(Value::as_str).collect()
    }

    pub fn contents(&self, name: &TableName) -> Result<TableContents> {
        let fields = self.fields();
        let column =
            |field: &Value| Some(LakeColumn::new(0, field["name"].as_str()?, lake::kind_named(TYPES, &field["type"])?));
        let unsupported_column = fields.iter().find(|field| column(field).is_none());
        let unsupported_column =
            unsupported_column.map(|field| format!("has the column {} of type {}", field["name"], field["type"]));
        let stored = fields.iter().filter(|field| partitions::derived_from(field).is_none());
        let mut schema = Schema { columns: stored.filter_map(column).collect(), ..Schema::default() };
        let unsupported_layout =
            partitions::layout(&self.metadata, &fields, &schema).map(|layout| schema.layout = layout).err();
        let problem = unsupported_column.or(unsupported_layout).or_else(|| self.unsupported_feature());
        Ok(TableContents {
            schema,
            files: self.files.iter().map(|(key, (file, _))| (key.clone(), file.clone())).collect(),
            has_rows: self.files.values().any(|(file, _)| file.rows > file.deleted),
            load_state: self.load_state(name)?,
            write_error: problem.map(|what| unsupported(name, &what)),
            memory_bytes: 4096 * self.files.len() + 1536 * self.removals.len(),
        })
    }

    fn load_state(&self, name: &TableName) -> Result<LoadState> {
        let Some(text) = self.metadata["configuration"][PROPERTY].as_str() else { return Ok(LoadState::default()) };
        let mut load_state: LoadState = lake::decode(&format!("The property {PROPERTY} of {name}"), text.as_bytes())?;
        let version = |app_id: &str| self.transactions.get(app_id).and_then(|txn| txn["version"].as_i64());
        load_state.token = version(TOKEN).unwrap_or(0);
        load_state.checkpoints.retain(|key, checkpoint| {
            let batch = version(&app_id(key, "batch"));
            let position = version(&app_id(key, "lsn"));
            let Some((batch, position)) = batch.zip(position) else { return false };
            checkpoint.batch = batch as u64;
            checkpoint.position = Position(position as u64);
            true
        });
        Ok(load_state)
    }

    fn unsupported_feature(&self) -> Option<String> {
        let writer = self.protocol["minWriterVersion"].as_u64().unwrap_or(0);
        let unknown = self.features("writerFeatures").into_iter().find(|feature| !KNOWN_FEATURES.contains(feature));
        let has_invariant = self.fields().iter().any(|field| !field["metadata"]["delta.invariants"].is_null());
        Some(match unknown {
            Some(feature) => format!("uses the feature {feature}"),
            _ if writer > 2 && writer != 7 => format!("needs Delta writer version {writer}"),
            _ if self.metadata["configuration"]["delta.appendOnly"] == "true" => "has delta.appendOnly".into(),
            _ if has_invariant => "has an invariant".into(),
            _ if self.files.keys().any(|key| key.contains(":/")) => "has files outside its folder".into(),
            _ => return None,
        })
    }
}

pub fn stats(add: &Value) -> Value {
    serde_json::from_str(add["stats"].as_str().unwrap_or("")).ok().filter(Value::is_object).unwrap_or_default()
}
