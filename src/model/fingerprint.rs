//! What the File Zone remembers of the source's catalog, to notice changes that the stream does not show.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{ColumnId, ExtractOptions, Generation, Position, Table, TableName, reading::is_default};

/// A table that capture follows, or once followed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrackedTable {
    pub table: Arc<Table>,
    /// The target name that the spec gives it. Where that clashed, `table.target` is another.
    #[serde(rename = "asked")]
    pub requested_target: TableName,
    pub fingerprint: Fingerprint,
    /// Earlier commits are in the generation's snapshot, whenever that is taken.
    pub since: Position,
    /// Set once it is dropped, skipped or unfit: commits from here on are not captured.
    pub ends: Option<Position>,
    /// The source table is gone.
    pub dropped: bool,
    #[serde(rename = "unsettled")]
    pub schema_transition: Option<SchemaTransition>,
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "pace")]
    pub options: ExtractOptions,
    /// The generation that the last restart of its historical load began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restarted: Option<Generation>,
    /// The spec asks for a mode that would discard its history. It is captured in the old mode, and not loaded.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "stopped")]
    pub loading_stopped: bool,
    /// It was rewritten before this position. Unless the stream shows a TRUNCATE by then, it may have been unlogged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rewritten_before: Option<Position>,
}

/// The catalog is read in the present and the stream in the past: before `until`, rows may have an older form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SchemaTransition {
    pub before: Fingerprint,
    pub until: Position,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub attributes: Vec<Attribute>,
    /// The highest column number ever given, which betrays a column that came and went.
    pub last_attribute: ColumnId,
    /// Where the rows lie: the table itself, or its leaf partitions.
    #[serde(rename = "members")]
    pub leaves: Vec<Leaf>,
    /// Of a view, the `xmin` of its rule, which betrays a definition that was changed and changed back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule_version: Option<u32>,
    /// It is polled, and no index shows that its key is unique.
    #[serde(default, skip_serializing_if = "is_default")]
    pub key_is_unproven: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attribute {
    pub id: ColumnId,
    pub name: String,
    pub type_oid: u32,
    pub type_modifier: i32,
    /// The `xmin` of its catalog row.
    pub version: u32,
    /// The enum labels and composite layouts that its text form depends on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "forms")]
    pub type_layouts: Vec<String>,
    /// Of every enum in its type.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<EnumLabel>,
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "label_place")]
    pub label_location: LabelLocation,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EnumLabel {
    pub name: String,
    /// The `xmin` of its catalog row.
    pub version: u32,
}

/// Where a value has its enum labels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum LabelLocation {
    #[default]
    WholeValue,
    ArrayElements,
    /// Inside a composite or a range, where Tailrace does not look for them.
    Nested,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leaf {
    pub oid: u32,
    pub name: TableName,
    pub filenode: u32,
    /// The `xmin` of each `pg_inherits` row up to the root.
    pub attachments: Vec<u32>,
    /// The OID of the catalog row that publishes it.
    pub publication: Option<u32>,
    /// Under full identity, the OID of its primary key.
    #[serde(default)]
    pub primary_key: Option<u32>,
    /// The OID of the constraint or index that makes `key` unique, unless that is the replica identity.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_index: Option<u32>,
    /// If it is published with its schema: the OID of that schema's row in the publication, and the `xmin` of the row
    /// that ties the table to the schema.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema_membership: Option<[u32; 2]>,
    /// If the publication does not list it by name, and so lets it be made unlogged: the OID of its TOAST table, or zero.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub toast: Option<u32>,
    /// The root's columns, in the order in which this member streams them.
    pub layout: Vec<ColumnId>,
}

impl TrackedTable {
    pub fn schema_transition_at(&self, position: Position) -> Option<&SchemaTransition> {
        self.schema_transition.as_ref().filter(|unsettled| position < unsettled.until)
    }

    pub fn is_active(&self) -> bool {
        self.ends.is_none()
    }
}

impl Fingerprint {
    pub fn attribute(&self, id: ColumnId) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.id == id)
    }

    pub fn leaf(&self, oid: u32) -> Option<&Leaf> {
        self.leaves.iter().find(|member| member.oid == oid)
    }
}
