//! The definition of a replicated table and its columns. These types are stored in the File Zone and in targets.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    BackfillMode, DataLayout, Element, Extract, ExtractMode, KeptPartition, Loading, LoadingMode, PartialReload,
    Shaping, StoredType, TableName, TypeMapping, is_default,
};

/// The id that the source gives to a table or a partition. A rename keeps it, and a new table of the same name has
/// another.
pub type TableId = u32;

/// The id that the source gives to a column. A rename keeps it.
pub type ColumnId = i16;

/// Numbers the batches of one File Zone, from 1.
pub type BatchId = u64;

/// Identifies a snapshot of a table together with the changes after it. A resync starts a new generation.
///
/// The number comes from the same counter as `__transaction_order`, so it also orders the snapshot among the changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Generation(pub i64);

impl Generation {
    /// How many values of the counter a generation uses: one for its truncate, and one for its snapshot rows.
    pub const WIDTH: i64 = 2;

    pub fn truncate_order(self) -> i64 {
        self.0
    }

    pub fn snapshot_order(self) -> i64 {
        self.0 + 1
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub name: TableName,
    pub target: TableName,
    pub generation: Generation,
    /// Column ids can be compared only between tables that have the same id here.
    #[serde(rename = "oid")]
    pub source_id: TableId,
    pub columns: Vec<Column>,
    /// The key columns. It is empty if only all its values together identify a row.
    pub key: Vec<ColumnId>,
    pub loading: Loading,
    pub type_mapping: TypeMapping,
    #[serde(default, skip_serializing_if = "Shaping::is_none")]
    pub shaping: Shaping,
    #[serde(default, skip_serializing_if = "DataLayout::is_none")]
    pub layout: DataLayout,
    #[serde(default, skip_serializing_if = "is_default")]
    pub extract: Extract,
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "start")]
    pub backfill_mode: BackfillMode,
    /// The database that the table is read from, as its server's system identifier and its name. Format 1 did not
    /// record it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "source")]
    pub source_database: Option<String>,
    /// Where a snapshot is read, staged or reloaded, this limits it to some rows. In a live checkpoint, it is the last
    /// partial reload that the table has had. Capture's own definition of a table never has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partial_reload: Option<Arc<PartialReload>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kept_partitions: Vec<KeptPartition>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub id: ColumnId,
    pub name: String,
    pub target: String,
    pub kind: ColumnKind,
    /// The type of its values, named as a built-in PostgreSQL type such as `numeric(12,2)` whatever the source is.
    #[serde(rename = "postgres_type")]
    pub canonical_type: String,
    /// The text form of its value in rows that were written before the column was added.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "missing")]
    pub value_in_older_rows: Option<String>,
    /// Set if the source has dropped the column and the target keeps it. It is then NULL in every row that is written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dropped: Option<DroppedColumn>,
    /// The fraction digits of a `money` column in the source's locale, unless they are the usual two.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub money_scale: Option<u8>,
    /// The type in which a lake or a warehouse stores the column, if `kind` does not decide it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stored: Option<StoredType>,
}

/// Identifies the source column that a kept column came from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct DroppedColumn {
    /// The last generation in which the source had it.
    pub generation: Generation,
    /// Its id in that generation.
    pub id: ColumnId,
    /// Whether the source still has a column of this name, but with a type that cannot hold the old values.
    pub retyped: bool,
}

/// How a column's values are represented in memory and in the File Zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ColumnKind {
    Bool,
    Int16,
    Int32,
    Int64,
    Float32,
    Float64,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Date,
    Time,
    Timestamp,
    TimestampTz,
    Uuid,
    Bytes,
    Text,
    Json,
    Jsonb,
    /// Any other type, in its text form.
    Other,
    /// Only a target has this kind and the next. A single value of either is in its text form.
    List(Element),
    NativeJson,
}

impl Table {
    pub fn column_index(&self, id: ColumnId) -> Option<usize> {
        self.columns.iter().position(|column| column.id == id)
    }

    pub fn key_indexes(&self) -> Vec<usize> {
        self.key.iter().filter_map(|&id| self.column_index(id)).collect()
    }

    pub fn key_columns(&self) -> Vec<Column> {
        self.key_indexes().into_iter().map(|index| self.columns[index].clone()).collect()
    }

    /// Whether NULL is invalid in this column. A unique index allows many NULLs, so a key with one identifies no row.
    pub fn requires_value_in(&self, column: ColumnId) -> bool {
        self.key.contains(&column) && !self.is_append_only()
    }

    pub fn is_append_only(&self) -> bool {
        self.loading.mode == LoadingMode::AppendOnly
    }

    /// Whether the target has a row for each version of each source row.
    pub fn keeps_versions(&self) -> bool {
        self.loading.mode == LoadingMode::Scd2
    }

    pub fn is_streamed(&self) -> bool {
        self.extract.mode == ExtractMode::Log && self.loading.mode != LoadingMode::Overwrite
    }

    /// Returns false if either table does not record its source database.
    pub fn has_different_source_than(&self, other: &Table) -> bool {
        self.source_database.as_ref().zip(other.source_database.as_ref()).is_some_and(|(own, other)| own != other)
    }

    pub fn has_soft_deletes(&self) -> bool {
        self.loading.mode == LoadingMode::UpsertMerge && self.loading.deletes == super::Deletes::Soft
    }

    /// Returns this table's version of a column of `other`, which is an earlier or later version of the table.
    pub fn matching_column(&self, other: &Table, column: &Column) -> Option<&Column> {
        let origin = other.origin_of(column);
        if let Some(same_origin) = self.columns.iter().find(|own| self.origin_of(own) == origin) {
            return Some(same_origin);
        }
        let candidate = self.columns.iter().find(|own| {
            if self.source_id == other.source_id {
                own.id == column.id
            } else {
                own.name == column.name && !own.is_dropped() && !column.is_dropped()
            }
        })?;
        // After a change of type, the old column matches the kept column with its old values, not the new column.
        let matches_kept_column = other.columns.iter().any(|kept| other.origin_of(kept) == self.origin_of(candidate));
        (!matches_kept_column).then_some(candidate)
    }

    /// Returns the last generation in which the source had this column, and the column's id in that generation.
    fn origin_of(&self, column: &Column) -> (Generation, ColumnId) {
        column.dropped.map_or((self.generation, column.id), |dropped| (dropped.generation, dropped.id))
    }
}

impl ColumnKind {
    pub fn is_text(self) -> bool {
        matches!(self, Self::Text | Self::Json | Self::Jsonb | Self::Other)
    }
}

impl Column {
    pub fn is_dropped(&self) -> bool {
        self.dropped.is_some()
    }

    /// Returns the value to use for a streamed row that does not have this column.
    pub fn value_if_absent(&self) -> Option<&str> {
        self.value_in_older_rows.as_deref().filter(|_| !self.is_dropped())
    }

    pub fn is_numeric(&self) -> bool {
        self.canonical_type.starts_with("numeric") && !self.canonical_type.ends_with(']')
    }
}

/// The columns that Tailrace adds, in the File Zone or in a target.
pub mod metadata {
    pub const TRANSACTION_ID: &str = "__transaction_id";
    pub const TRANSACTION_ORDER: &str = "__transaction_order";
    pub const LSN: &str = "__lsn";
    pub const TS_MS: &str = "__ts_ms";
    pub const LOADED_AT: &str = "__loaded_at";
    pub const DELETED: &str = "__deleted";
    pub const OP: &str = "__op";
    pub const SOURCE: &str = "__source";
    /// Added only to a table whose key is unique just within each partition. Other tables may use the name.
    pub const PARTITION: &str = "__partition";
    pub const UNCHANGED: &str = "__unchanged";
    pub const OUT_OF_RANGE: &str = "__beside";
    pub const VALID_FROM: &str = "__valid_from";
    pub const VALID_TO: &str = "__valid_to";
    pub const IS_CURRENT: &str = "__is_current";
    /// The commit time in microseconds. Only the File Zone has it.
    pub const TS_US: &str = "__ts_us";

    /// Added only to an `Scd2` table. Other tables may use the names.
    pub const OF_VERSIONS: &[&str] = &[VALID_FROM, VALID_TO, IS_CURRENT, TS_US];

    /// No source column gets one of these names.
    pub const RESERVED: &[&str] =
        &[TRANSACTION_ID, TRANSACTION_ORDER, LSN, TS_MS, LOADED_AT, DELETED, OP, UNCHANGED, OUT_OF_RANGE, SOURCE];
}

#[cfg(test)]
impl Table {
    /// Creates a table with columns `c1`, `c2` and so on of these kinds. The first `key` columns are its key.
    pub fn sample(kinds: &[ColumnKind], key: usize) -> Self {
        let column = |(id, &kind)| Column {
            id,
            name: format!("c{id}"),
            target: format!("c{id}"),
            kind,
            canonical_type: "text".into(),
            value_in_older_rows: None,
            dropped: None,
            money_scale: None,
            stored: None,
        };
        Self {
            name: TableName::new("public", "t"),
            target: TableName::new("public", "t"),
            generation: Generation(1),
            source_id: 1,
            columns: (1..).zip(kinds).map(column).collect(),
            key: (1..).take(key).collect(),
            loading: Loading::default(),
            type_mapping: TypeMapping::Native,
            shaping: Shaping::default(),
            layout: DataLayout::default(),
            extract: Extract::default(),
            backfill_mode: BackfillMode::Snapshot,
            source_database: None,
            partial_reload: None,
            kept_partitions: Vec::new(),
        }
    }
}
