//! What a log's actions add up to. No I/O.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    model::{ColumnKind, Position, Result, TableName},
    target::lake::{self, Contents, DataFile, Mark, Schema, Stored, unsupported},
};

/// The property with the River's id and the tables that it loads. Positions are `txn` actions, since a change of
/// properties would stop other writers and streaming readers.
pub const PROPERTY: &str = "tailrace.loaded";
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

pub struct State {
    pub folder: String,
    pub protocol: Value,
    pub metadata: Value,
    /// By key, each with its `add`.
    pub files: BTreeMap<String, (std::sync::Arc<DataFile>, Value)>,
    /// By path and deletion vector.
    removals: BTreeMap<(String, String), Value>,
    transactions: BTreeMap<String, Value>,
}

pub fn type_name(kind: ColumnKind) -> String {
    lake::type_name(TYPES, kind)
}

pub fn application(record: &str, part: &str) -> String {
    format!("tailrace/{record}/{part}")
}

impl State {
    pub fn new(folder: String) -> Self {
        let (files, removals, transactions) = Default::default();
        Self { folder, protocol: Value::Null, metadata: Value::Null, files, removals, transactions }
    }

    pub fn apply(&mut self, action: Value) {
        let Value::Object(action) = action else { return };
        for (name, body) in action {
            match name.as_str() {
                "protocol" => self.protocol = body,
                "metaData" => self.metadata = body,
                "txn" => drop(self.transactions.insert(body["appId"].as_str().unwrap_or_default().into(), body)),
                "add" => {
                    let file = self.file(&body);
                    self.removals.remove(&(file.key.clone(), file.deletes.clone()));
                    self.files.insert(file.key.clone(), (file.into(), body));
                }
                "remove" => {
                    // The same commit may add the file again with another vector, before or after this.
                    let DataFile { key, deletes, .. } = self.file(&body);
                    if self.files.get(&key).is_some_and(|(file, _)| file.deletes == deletes) {
                        self.files.remove(&key);
                    }
                    self.removals.insert((key, deletes), body);
                }
                _ => {}
            }
        }
    }

    fn file(&self, action: &Value) -> DataFile {
        let path = percent_encoding::percent_decode_str(action["path"].as_str().unwrap_or_default());
        let (vector, stats) = (&action["deletionVector"], stats(action));
        let place =
            || json!([vector["storageType"], vector["pathOrInlineDv"], vector["offset"], vector["sizeInBytes"]]);
        DataFile {
            key: format!("{}/{}", self.folder, path.decode_utf8_lossy()),
            bytes: action["size"].as_u64().unwrap_or(0),
            rows: stats["numRecords"].as_u64().unwrap_or(0) as u32,
            deleted: vector["cardinality"].as_u64().unwrap_or(0) as u32,
            deletes: if vector.is_object() { place().to_string() } else { String::new() },
            measures: Vec::new(),
        }
    }

    /// The files of writers that keep no statistics.
    pub fn uncounted(&self) -> Vec<DataFile> {
        let files = self.files.values().filter(|(file, _)| file.rows == 0 && !file.key.contains(":/"));
        files.map(|(file, _)| (**file).clone()).collect()
    }

    pub fn count(&mut self, key: &str, rows: i64) {
        if let Some((_, mut add)) = self.files.remove(key) {
            add["stats"] = json!({"numRecords": rows}).to_string().into();
            self.apply(json!({"add": add}));
        }
    }

    pub fn forget_removals(&mut self, before_ms: i64) {
        self.removals.retain(|_, removal| removal["deletionTimestamp"].as_i64() >= Some(before_ms));
    }

    /// All that a checkpoint holds.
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

    pub fn contents(&self, name: &TableName) -> Result<Contents> {
        let fields = self.fields();
        let column = |field: &Value| {
            Some(Stored { id: 0, name: field["name"].as_str()?.into(), kind: lake::kind_named(TYPES, &field["type"])? })
        };
        let odd = fields.iter().find(|field| column(field).is_none());
        let odd = odd.map(|field| format!("has the column {} of type {}", field["name"], field["type"]));
        Ok(Contents {
            schema: Schema { columns: fields.iter().filter_map(column).collect(), last_id: 0 },
            files: self.files.iter().map(|(key, (file, _))| (key.clone(), file.clone())).collect(),
            has_rows: self.files.values().any(|(file, _)| file.rows > file.deleted),
            mark: self.mark(name)?,
            refusal: odd.or_else(|| self.obstacle()).map(|what| unsupported(name, &what)),
            weight: 4096 * self.files.len() + 1536 * self.removals.len(),
        })
    }

    fn mark(&self, name: &TableName) -> Result<Mark> {
        let Some(text) = self.metadata["configuration"][PROPERTY].as_str() else { return Ok(Mark::default()) };
        let mut mark: Mark = lake::decode(&format!("The property {PROPERTY} of {name}"), text.as_bytes())?;
        let version = |application: &str| self.transactions.get(application).and_then(|txn| txn["version"].as_i64());
        mark.token = version(TOKEN).unwrap_or(0);
        mark.records.retain(|key, loaded| {
            let position = version(&application(key, "batch")).zip(version(&application(key, "lsn")));
            position.map(|(batch, lsn)| (loaded.batch, loaded.lsn) = (batch as u64, Position(lsn as u64))).is_some()
        });
        Ok(mark)
    }

    fn obstacle(&self) -> Option<String> {
        let writer = self.protocol["minWriterVersion"].as_u64().unwrap_or(0);
        let unknown = self.features("writerFeatures").into_iter().find(|feature| !KNOWN_FEATURES.contains(feature));
        let has_invariant = self.fields().iter().any(|field| !field["metadata"]["delta.invariants"].is_null());
        Some(match unknown {
            Some(feature) => format!("uses the feature {feature}"),
            _ if writer > 2 && writer != 7 => format!("needs a writer of version {writer}"),
            _ if self.metadata["partitionColumns"][0].is_string() => "is partitioned".into(),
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
