//! The shaping of a table: how its columns and rows differ from the source's. These types are stored with the table.
//!
//! Nearly all shaping happens before rows reach the File Zone. A connector never sees an excluded column. It sees a
//! renamed, hashed, cast or source-calculated column as an ordinary one, whose `kind` and `canonical_type` describe the
//! result. That leaves a connector three duties:
//!
//! - It maps each column's type as [`Table::mapping_of`] says, and identifies its checkpoints and staging tables by
//!   [`Table::checkpoint_name`].
//! - If it supports calculated columns, it maintains those in [`Shaping::calculated`].
//! - If it supports `mergeInto`, it follows the rules in [`Table::member_name`].
//!
//! A table that needs something its connector does not support is rejected before anything is captured.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Column, ColumnId, ColumnKind, Connector, Error, Reason, Result, Table, TableName, TypeMapping};

/// The id of `__source`. The source's own columns have ids up to 1600, and source-calculated ones lie in between.
pub const SOURCE_COLUMN: ColumnId = i16::MAX;
/// The id of `__partition`, which holds the OID of each row's partition.
pub const PARTITION_COLUMN: ColumnId = SOURCE_COLUMN - 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shaping {
    /// The row filter, as a condition in the source's SQL.
    pub filter: Option<Formula>,
    /// The columns whose values are not simply copied.
    pub derived: BTreeMap<ColumnId, Derivation>,
    /// The source's columns that are excluded, hashed or replaced. Their values are neither stored nor shown.
    pub hidden: BTreeMap<ColumnId, String>,
    /// The names of columns that an optional rule hides and that the source does not have. A dropped column with such a
    /// name is not kept.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hidden_and_absent: Vec<String>,
    /// The source's columns that are hashed or that a formula reads. If there is any formula, the key columns too.
    pub inputs: BTreeMap<ColumnId, FormulaInput>,
    /// Columns that the target calculates. They come after all others, and never appear in [`super::Rows`].
    ///
    /// After every commit, each must equal its expression over the row's other columns, including unchanged TOAST
    /// values. A target's `alter_columns` and `reload` add, drop and recalculate them, also in kept rows.
    pub calculated: Vec<CalculatedColumn>,
}

/// One expression in the source's SQL. It has been validated, so it is safe to embed in a statement.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Formula {
    pub sql: String,
    pub reads: Vec<ColumnId>,
}

/// How the values of one column are derived from the source's row.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Derivation {
    /// `None` means the value of the source's column.
    pub formula: Option<Formula>,
    /// The worker applies the hash last, to the value's text form.
    pub hash: Option<Hashing>,
    /// Whether the spec sets the column's type.
    #[serde(rename = "typed")]
    pub has_explicit_type: bool,
    /// The cast comes from `target.types`, and not from a rule that names the column.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_by_type: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Hashing {
    Plain,
    /// Holds a short digest of the key, so that a change of key is noticed. The key itself is only in the plan.
    Keyed(String),
}

/// A source column that a formula or a hash reads.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FormulaInput {
    pub name: String,
    /// The SQL that follows `::` in a cast from text to this column: a type, and possibly a collation.
    #[serde(rename = "declared")]
    pub cast_type: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CalculatedColumn {
    pub target: String,
    /// One expression in the target's SQL, with no comments. It refers to [`Table::columns`] by their target names.
    pub expression: String,
    /// This and `canonical_type` give the type that the result is cast to. Its type mapping is always `Native`.
    pub kind: ColumnKind,
    #[serde(rename = "postgres_type")]
    pub canonical_type: String,
}

impl Connector {
    /// Whether the target can calculate columns from an `expression`.
    pub fn supports_calculated_columns(&self) -> bool {
        matches!(self, Self::Postgres(_) | Self::Warehouse(_))
    }

    /// Whether the target supports `mergeInto`.
    pub fn supports_merge_into(&self) -> bool {
        // Treasure Data can only replace a table as a whole.
        !self.warehouse().is_some_and(|warehouse| matches!(warehouse.vendor, super::warehouse::Vendor::TreasureData(_)))
    }
}

impl Shaping {
    pub fn is_none(&self) -> bool {
        *self == Self::default()
    }

    pub fn formula(&self, column: ColumnId) -> Option<&Formula> {
        self.derived.get(&column)?.formula.as_ref()
    }

    /// Returns every formula, including the filter.
    pub fn formulas(&self) -> impl Iterator<Item = &Formula> {
        self.filter.iter().chain(self.derived.values().filter_map(|derivation| derivation.formula.as_ref()))
    }

    pub fn has_formulas(&self) -> bool {
        self.formulas().next().is_some()
    }

    /// Whether streamed rows are filtered or have derived values. If so, the source must send values as text.
    pub fn changes_rows(&self) -> bool {
        self.filter.is_some() || !self.derived.is_empty()
    }

    pub fn hashing(&self, column: ColumnId) -> Option<&Hashing> {
        self.derived.get(&column)?.hash.as_ref()
    }
}

impl Column {
    /// Creates a text column that has no target name yet.
    pub fn text(id: ColumnId, name: &str) -> Self {
        Self {
            id,
            name: name.into(),
            target: String::new(),
            kind: ColumnKind::Text,
            canonical_type: "text".into(),
            value_in_older_rows: None,
            dropped: None,
            money_scale: None,
            stored: None,
        }
    }
}

impl Table {
    /// Returns the type mapping for a column. A column's own `type` takes precedence over the River's `typeMapping`.
    pub fn mapping_of(&self, column: &Column) -> TypeMapping {
        let typed = self.shaping.derived.get(&column.id).is_some_and(|derivation| derivation.has_explicit_type);
        if typed { TypeMapping::Native } else { self.type_mapping }
    }

    /// Returns the value of `__source` if this is a member: one of several tables that `mergeInto` loads into one
    /// target table.
    ///
    /// `__source` is an ordinary text column with the id [`SOURCE_COLUMN`]. It is set in every row, including the row
    /// of a truncate. If the table has a key, `__source` is its first column, so changes by key need no special
    /// handling.
    ///
    /// All members have the same key, loading mode and `deletes` setting. Each has its own generation, checkpoint and
    /// staging table. A member may lack columns that others have, or have a narrower integer, numeric or text type for
    /// one. Column ids cannot be compared between members.
    ///
    /// A connector that supports `mergeInto` must therefore limit a truncate, `reload` and `alter_columns` to the rows
    /// with this value, match columns by name, and never drop a column that another member has. The first `reload`
    /// creates the table.
    pub fn member_name(&self) -> Option<String> {
        self.is_member().then(|| self.name.to_string())
    }

    pub fn is_member(&self) -> bool {
        self.columns.last().is_some_and(|column| column.id == SOURCE_COLUMN)
    }

    /// Returns the ids of the table's columns, followed by those of the other columns that formulas read.
    pub fn streamed_columns(&self) -> Vec<ColumnId> {
        let others = self.shaping.inputs.keys().copied().filter(|&id| self.column_index(id).is_none());
        self.columns.iter().map(|column| column.id).chain(others).collect()
    }

    /// Whether the key is unchanged by shaping, so that a key from the File Zone or the target can be looked up in the
    /// source.
    pub fn has_plain_key(&self) -> bool {
        self.key.iter().all(|id| !self.shaping.derived.contains_key(id))
    }

    /// Whether both tables hash or cast their keys in the same way.
    pub fn derives_key_like(&self, other: &Table) -> bool {
        self.key
            .iter()
            .map(|id| self.shaping.derived.get(id))
            .eq(other.key.iter().map(|id| other.shaping.derived.get(id)))
    }

    /// Whether the spec, rather than the source, decides whether this column is loaded and what it holds.
    pub fn has_column_rule(&self, column: ColumnId) -> bool {
        [SOURCE_COLUMN, PARTITION_COLUMN].contains(&column)
            || self.shaping.derived.get(&column).is_some_and(|derivation| !derivation.is_by_type)
            || self.shaping.hidden.contains_key(&column)
    }

    /// Returns the name that identifies this table's checkpoint and staging table within its River. It is `target`,
    /// with the member's name appended for a member.
    pub fn checkpoint_name(&self) -> TableName {
        match self.member_name() {
            Some(member) => TableName::new(&self.target.schema, format!("{}/{member}", self.target.name)),
            None => self.target.clone(),
        }
    }

    /// Removes from this earlier version of a table the columns that `current` hides, and any calculated columns that
    /// depend on them.
    pub fn apply_hiding_rules_of(&mut self, current: &Table) -> Result<()> {
        let hidden: Vec<_> = current.newly_hidden(self).into_iter().cloned().collect();
        if let Some(key) = hidden.iter().find(|column| self.key.contains(&column.id)) {
            let cause = format!(
                "The key column {} of {} is hidden by a column rule that did not apply at that position",
                key.name, self.name
            );
            return Err(Error::new(Reason::OutOfReach, cause, "Choose a later position, or leave the table out."));
        }
        self.remove_columns(&hidden.iter().map(|column| column.id).collect::<Vec<_>>());
        Ok(())
    }

    /// Removes these columns, and any calculated columns that depend on them.
    pub fn remove_columns(&mut self, ids: &[ColumnId]) {
        let hidden: Vec<_> = self.columns.extract_if(.., |column| ids.contains(&column.id)).collect();
        let mentions =
            |expression: &str, column: &Column| expression.to_lowercase().contains(&column.target.to_lowercase());
        self.shaping
            .calculated
            .retain(|calculated| !hidden.iter().any(|column| mentions(&calculated.expression, column)));
    }

    /// Returns the columns that `earlier` stored in clear text and that this table hides. A reload must not keep their
    /// values.
    pub fn newly_hidden<'a>(&self, earlier: &'a Table) -> Vec<&'a Column> {
        let is_newly_hidden = |column: &&Column| {
            let was_hashed = earlier.shaping.hashing(column.id).is_some();
            let was_hidden = earlier.shaping.hidden.contains_key(&column.id);
            let successor = self.matching_column(earlier, column);
            let is_hashed = successor.is_some_and(|successor| self.shaping.hashing(successor.id).is_some());
            !was_hashed && (is_hashed || !was_hidden && self.hides(earlier, column))
        };
        earlier.columns.iter().filter(|column| !column.is_dropped()).filter(is_newly_hidden).collect()
    }

    /// Whether a rule of this table hides a column of `earlier`.
    pub fn hides(&self, earlier: &Table, column: &Column) -> bool {
        let source_id = column.dropped.map_or(column.id, |dropped| dropped.id);
        let mut hidden = self.shaping.hidden.iter();
        hidden.any(|(&id, name)| *name == column.name || self.source_id == earlier.source_id && id == source_id)
            || self.shaping.hidden_and_absent.contains(&column.name)
    }
}
