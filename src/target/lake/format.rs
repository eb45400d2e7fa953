//! What a table format must provide: the files of a table's newest version, and an atomic commit of the next one.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use async_trait::async_trait;
use parquet::basic::Compression;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::{LoadState, Partition};
use crate::{
    model::{ColumnKind, DataLayout, Error, Generation, Reason, Result, TableName},
    target::layout::Limits,
};

/// What a table format can do, and how its data files are written.
pub struct Capabilities {
    pub limits: Limits,
    /// The format's name for each column kind except decimals.
    pub types: &'static [(ColumnKind, &'static str)],
    /// Data files identify columns by field id, so renaming or dropping a column rewrites no file.
    pub has_field_ids: bool,
    /// A row can be deleted without rewriting its file.
    pub supports_row_deletes: bool,
    /// Committed files still belong to Tailrace, which may read, replace and compact them.
    pub owns_files: bool,
    /// Partitions are columns whose values readers take from the table's log, as in Delta Lake.
    pub has_partition_columns: bool,
    pub compression: Compression,
    pub extension: &'static str,
}

#[async_trait]
pub trait TableFormat: Send + Sync {
    fn capabilities(&self) -> Capabilities;
    /// Returns the folder for the table's new data files.
    fn data_folder(&self, table: &TableName) -> String;
    /// Reads the table's newest version. A table that does not exist reads as empty, and its first commit creates it.
    async fn load(&self, table: &TableName) -> Result<Box<dyn TableLog>>;
    /// Makes sure that the table's data files have a place to go. Returns true if that took creating an empty table.
    async fn reserve(&self, _table: &TableName) -> Result<bool> {
        Ok(false)
    }
    /// Checks access to the catalog, if there is one, and returns a short description of the target.
    async fn check(&self) -> Result<String> {
        Ok(self.capabilities().limits.name.into())
    }
    /// Removes the table from the catalog, if there is a catalog and it has the table.
    async fn drop_table(&self, _table: &TableName) -> Result<()> {
        Ok(())
    }
    /// Removes the schema from the catalog, if there is a catalog and the schema has no tables.
    async fn drop_schema_if_empty(&self, _schema: &str) -> Result<()> {
        Ok(())
    }
}

/// The metadata of one table at one version.
#[async_trait]
pub trait TableLog: Send + Sync {
    fn contents(&self) -> &TableContents;
    async fn is_newest(&self) -> Result<bool>;
    /// Finishes the steps that follow a commit, in case a crash interrupted them.
    async fn recover(&self) -> Result<()> {
        Ok(())
    }
    async fn deleted_rows(&self, file: &DataFile) -> Result<RoaringBitmap>;
    /// Commits the next version. Returns false if another writer committed first.
    async fn commit(&mut self, change: &TableChange) -> Result<bool>;
    /// Expires the versions that were replaced before this time. Returns false if another writer committed first.
    async fn expire(&mut self, before_ms: i64) -> Result<bool>;
    /// Returns the folders that the format writes to, and the keys of the files in them that this version refers to.
    async fn referenced_files(&self) -> Result<(Vec<String>, HashSet<String>)>;
}

/// Data files by object key.
pub type Files = BTreeMap<String, Arc<DataFile>>;

#[derive(Clone, Default)]
pub struct TableContents {
    pub schema: Schema,
    pub files: Files,
    pub has_rows: bool,
    pub load_state: LoadState,
    /// Why Tailrace cannot write to the table, if it cannot.
    pub write_error: Option<Error>,
    /// An estimate of the memory that the table's metadata takes.
    pub memory_bytes: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Schema {
    pub columns: Vec<LakeColumn>,
    /// The highest field id that the table has ever had.
    pub last_id: i32,
    /// It names the columns as `columns` does. Every file of a committed version has this layout.
    #[serde(default, skip_serializing_if = "DataLayout::is_none")]
    pub layout: DataLayout,
}

/// A column of a table in the lake.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LakeColumn {
    /// The field id, or zero if the format identifies columns by name.
    pub id: i32,
    pub name: String,
    pub kind: ColumnKind,
    /// The field id of a list's elements, or else zero.
    #[serde(default, skip_serializing_if = "crate::model::is_default")]
    pub element_id: i32,
}

impl LakeColumn {
    pub fn new(id: i32, name: &str, kind: ColumnKind) -> Self {
        Self { id, name: name.into(), kind, element_id: 0 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DataFile {
    pub key: String,
    pub bytes: u64,
    /// The number of rows, including deleted ones.
    pub rows: u32,
    /// An estimate of the number of deleted rows. It is zero only if there are none.
    pub deleted: u32,
    /// Identifies the file's deletion vector or delete files, so it changes whenever the deleted rows do.
    pub deletes: String,
    /// Kept only until the file is committed.
    #[serde(rename = "measures")]
    pub column_stats: Vec<ColumnStats>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub partition: Partition,
    /// The names and values of Delta partition columns, which other writers leave out of the file.
    #[serde(skip)]
    pub partition_columns: Vec<(String, String)>,
    /// If the file is part of a sorted run, the run's id and the file's place in it. See [`super::arrange`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<(u32, u32)>,
}

/// The statistics of one column in one file, which let query engines skip the file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnStats {
    pub column: LakeColumn,
    pub nulls: u64,
    pub bounds: Option<[Bound; 2]>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Bound {
    Number(i64),
    Text(String),
}

/// What one commit does to a table.
pub struct TableChange {
    pub schema: Schema,
    pub load_state: LoadState,
    pub added: Vec<Arc<DataFile>>,
    pub removed: Vec<Arc<DataFile>>,
    /// The kept or added files that have newly deleted rows, each with all of its deleted rows.
    pub row_deletes: Vec<(Arc<DataFile>, RoaringBitmap)>,
    /// The generations whose published files must be deleted, where `None` means all files. Only a format without
    /// [`Capabilities::owns_files`] needs this.
    pub cleared: Vec<Option<Generation>>,
    /// The commit rewrites files without changing the table's rows.
    pub is_compaction: bool,
}

impl Schema {
    /// Finds a column by name. An exact match wins over one that differs in case.
    pub fn index_of(&self, name: &str) -> Option<usize> {
        let ignoring_case = || self.columns.iter().position(|column| column.name.to_lowercase() == name.to_lowercase());
        self.columns.iter().position(|column| column.name == name).or_else(ignoring_case)
    }
}

impl DataFile {
    pub fn all_rows(&self) -> RoaringBitmap {
        let mut rows = RoaringBitmap::new();
        rows.insert_range(0..self.rows);
        rows
    }
}

impl TableChange {
    pub fn only_adds(&self) -> bool {
        self.removed.is_empty() && self.row_deletes.is_empty()
    }
}

/// The error for a table that Tailrace cannot write to correctly. `what` is a predicate, such as "has an invariant".
pub fn unsupported(table: &TableName, what: &str) -> Error {
    Error::new(
        Reason::TargetConflict,
        format!("Tailrace cannot write to {table} in the target, because it {what}"),
        "Remove that from the table, drop the table, or choose another target.schema or targetName.",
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
    Error::new(Reason::TargetDiverged, cause, "Tailrace resyncs the table. Make sure that nothing else writes to it.")
}

pub fn position_moved(table: &TableName) -> Error {
    Error::new(
        Reason::PositionMoved,
        format!("{table} in the target has changed since this worker last read it"),
        "Tailrace reads it again. If this repeats, check whether another River or program writes to the same table.",
    )
}

pub fn missing_file(key: &str) -> Error {
    diverged(format!("{key} is missing from the target"))
}

/// Returns a format's name for a column kind. `types` lists every kind except decimals.
pub fn type_name(types: &[(ColumnKind, &str)], kind: ColumnKind) -> String {
    match kind {
        ColumnKind::Decimal { precision, scale } => format!("decimal({precision},{scale})"),
        ColumnKind::List(element) => format!("list<{}>", type_name(types, element.kind())),
        _ => types.iter().find(|(own, _)| *own == kind).map_or("string", |(_, name)| name).into(),
    }
}

pub fn kind_named(types: &[(ColumnKind, &str)], name: &serde_json::Value) -> Option<ColumnKind> {
    // These are Iceberg's and Delta's names for the type of a list's elements.
    if let Some(element) = name.get("element").or(name.get("elementType")) {
        return super::arrays::list_kind(kind_named(types, element)?);
    }
    let name = name.as_str()?;
    let Some(digits) = name.strip_prefix("decimal(").and_then(|rest| rest.strip_suffix(')')) else {
        return types.iter().find(|(_, own)| *own == name).map(|(kind, _)| *kind);
    };
    let (precision, scale) = digits.split_once(',')?;
    Some(ColumnKind::Decimal { precision: precision.trim().parse().ok()?, scale: scale.trim().parse().ok()? })
}
