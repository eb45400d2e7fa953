//! What the lake needs from a table format: the files of a table's newest version, and one atomic step to the next.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use async_trait::async_trait;
use parquet::basic::Compression;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::Mark;
use crate::{
    model::{ColumnKind, Error, Generation, Reason, Result, TableName},
    target::plain::Limits,
};

pub struct Traits {
    pub limits: Limits,
    /// What it calls each kind but the decimals.
    pub types: &'static [(ColumnKind, &'static str)],
    /// Files know their columns by id, so a rename or a drop rewrites none.
    pub by_id: bool,
    /// A row can be deleted without rewriting its file.
    pub hides_rows: bool,
    /// Files stay ours after their commit, to be read, replaced and compacted.
    pub mirrors: bool,
    pub compression: Compression,
    pub extension: &'static str,
}

#[async_trait]
pub trait Format: Send + Sync {
    fn traits(&self) -> Traits;
    /// Where the table's new files go.
    fn data_folder(&self, table: &TableName) -> String;
    /// A table that does not exist is empty, and its first commit makes it.
    async fn load(&self, table: &TableName) -> Result<Box<dyn Log>>;
    /// Returns a few words on the target.
    async fn check(&self) -> Result<String> {
        Ok(self.traits().limits.name.into())
    }
}

/// One table at one version.
#[async_trait]
pub trait Log: Send + Sync {
    fn contents(&self) -> &Contents;
    async fn is_newest(&self) -> Result<bool>;
    /// Does what a crash just after a commit left undone.
    async fn recover(&self) -> Result<()> {
        Ok(())
    }
    async fn deleted_rows(&self, file: &DataFile) -> Result<RoaringBitmap>;
    /// False if another writer was first.
    async fn commit(&mut self, change: &Change) -> Result<bool>;
    /// Forgets the versions that were replaced before this time. False if another writer was first.
    async fn expire(&mut self, before_ms: i64) -> Result<bool>;
    /// The folders that it writes to, and the files in them that this version needs.
    async fn needed(&self) -> Result<(Vec<String>, HashSet<String>)>;
}

/// By key.
pub type Files = BTreeMap<String, Arc<DataFile>>;

#[derive(Clone, Default)]
pub struct Contents {
    pub schema: Schema,
    pub files: Files,
    pub has_rows: bool,
    pub mark: Mark,
    /// Why we cannot write to it.
    pub refusal: Option<Error>,
    /// About the memory that its log takes.
    pub weight: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Schema {
    pub columns: Vec<Stored>,
    /// The highest id that the table has ever had.
    pub last_id: i32,
}

/// A column of a table in the lake.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    /// Zero where columns go by name.
    pub id: i32,
    pub name: String,
    pub kind: ColumnKind,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DataFile {
    pub key: String,
    pub bytes: u64,
    /// With the deleted ones.
    pub rows: u32,
    /// An estimate, which is zero only if there are none.
    pub deleted: u32,
    /// Changes whenever the deleted rows do.
    pub deletes: String,
    /// Only until the file is committed.
    pub measures: Vec<Measure>,
}

/// What lets a reader pass over a file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Measure {
    pub column: Stored,
    pub nulls: u64,
    pub bounds: Option<[Bound; 2]>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Bound {
    Number(i64),
    Text(String),
}

pub struct Change {
    pub schema: Schema,
    pub mark: Mark,
    pub added: Vec<Arc<DataFile>>,
    pub removed: Vec<Arc<DataFile>>,
    /// Files that stay or are added, each with all of its deleted rows.
    pub hidden: Vec<(Arc<DataFile>, RoaringBitmap)>,
    /// For a format that does not mirror: the snapshots whose files must go. None stands for every file.
    pub cleared: Vec<Option<Generation>>,
    /// The table's rows stay the same.
    pub compacts: bool,
}

impl Schema {
    pub fn position(&self, name: &str) -> Option<usize> {
        let alike = || self.columns.iter().position(|column| column.name.to_lowercase() == name.to_lowercase());
        self.columns.iter().position(|column| column.name == name).or_else(alike)
    }
}

impl DataFile {
    pub fn all_rows(&self) -> RoaringBitmap {
        let mut rows = RoaringBitmap::new();
        rows.insert_range(0..self.rows);
        rows
    }
}

impl Change {
    pub fn only_adds(&self) -> bool {
        self.removed.is_empty() && self.hidden.is_empty()
    }
}

/// `table` has something that Tailrace cannot keep right, such as "is partitioned".
pub fn unsupported(table: &TableName, what: &str) -> Error {
    Error::new(
        Reason::TargetConflict,
        format!("{table} in the target {what}, which Tailrace cannot write to"),
        "Undo that, drop the table, or choose another target.schema or targetName.",
    )
}

pub fn unreadable(key: &str, why: impl std::fmt::Display) -> Error {
    Error::new(
        Reason::TargetConflict,
        format!("{key} in the target cannot be read: {why}"),
        "Restore that file, or remove its table so that it is loaded again.",
    )
}

pub fn diverged(cause: String) -> Error {
    Error::new(Reason::TargetDiverged, cause, "Tailrace loads the table again. Let nothing else write to it.")
}

pub fn moved(table: &TableName) -> Error {
    Error::new(
        Reason::PositionMoved,
        format!("{table} in the target is not as this worker left it"),
        "Tailrace reads it again. If this repeats, another River or program changes the same table.",
    )
}

pub fn lost_file(key: &str) -> Error {
    diverged(format!("{key} is missing from the target"))
}

/// A format's name for a kind. `types` has all but the decimals.
pub fn type_name(types: &[(ColumnKind, &str)], kind: ColumnKind) -> String {
    match kind {
        ColumnKind::Decimal { precision, scale } => format!("decimal({precision},{scale})"),
        _ => types.iter().find(|(own, _)| *own == kind).map_or("string", |(_, name)| name).into(),
    }
}

pub fn kind_named(types: &[(ColumnKind, &str)], name: &serde_json::Value) -> Option<ColumnKind> {
    let name = name.as_str()?;
    let Some(digits) = name.strip_prefix("decimal(").and_then(|rest| rest.strip_suffix(')')) else {
        return types.iter().find(|(_, own)| *own == name).map(|(kind, _)| *kind);
    };
    let (precision, scale) = digits.split_once(',')?;
    Some(ColumnKind::Decimal { precision: precision.trim().parse().ok()?, scale: scale.trim().parse().ok()? })
}
