//! How a table differs from its source. These types are stored with the table.
//!
//! Nearly all shaping is done before the File Zone. A connector sees an excluded column not at all, and a renamed,
//! hashed, cast or source-calculated one as an ordinary column, whose `kind` and `postgres_type` are the result's.
//! Three things are left to it:
//!
//! - It maps a column's type by [`Table::mapping_of`], and keys its records and asides by [`Table::record_name`].
//! - If [`Connector::calculates`], it keeps [`Shaping::calculated`].
//! - If [`Connector::merges_tables`], it keeps the rules of [`Table::member`].
//!
//! A table that asks for more than its connector declares is refused before anything is captured.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Column, ColumnId, ColumnKind, Connector, Error, Reason, Result, Table, TableName, TypeMapping};

/// The id of `__source`. The source's columns have ids up to 1600, and those that it calculates lie between.
pub const SOURCE_COLUMN: ColumnId = i16::MAX;
/// The id of `__partition`, which holds the OID of each row's partition.
pub const PARTITION_COLUMN: ColumnId = SOURCE_COLUMN - 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Shaping {
    /// A condition in the source's SQL.
    pub filter: Option<Formula>,
    /// The columns whose values are not simply copied.
    pub derived: BTreeMap<ColumnId, Derivation>,
    /// The source's columns that are excluded, hashed or replaced. Their values are neither stored nor shown.
    pub hidden: BTreeMap<ColumnId, String>,
    /// Names that an optional rule hides and that the source lacks. A dropped column of such a name is not kept.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hidden_and_absent: Vec<String>,
    /// The source's columns that are hashed or that formulas read, and with any formula those of the key.
    pub inputs: BTreeMap<ColumnId, Input>,
    /// Columns that only the target has, after all others. They are in no [`super::Rows`].
    ///
    /// After every commit, each holds its expression over the row's other columns, large values that an update did
    /// not send included. `reshape` and `install` add, drop and recalculate them, for kept rows too.
    pub calculated: Vec<CalculatedColumn>,
}

/// One expression in the source's SQL, safe to put in a statement as it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Formula {
    pub sql: String,
    pub reads: Vec<ColumnId>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Derivation {
    /// None takes the source's column as it is.
    pub formula: Option<Formula>,
    /// Applied last, by the worker, to the text form.
    pub hash: Option<Hashing>,
    /// The spec gave the column its type.
    pub typed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Hashing {
    Plain,
    /// With a short digest that tells one key from another. The key itself is only in the plan.
    Keyed(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Input {
    pub name: String,
    /// What follows `::` to make a value of the column from its text: a type, and perhaps a collation.
    pub declared: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CalculatedColumn {
    pub target: String,
    /// In the target's SQL, over the target names of [`Table::columns`]. It is one expression, with no comment.
    pub expression: String,
    /// With `postgres_type`, the type to cast the result to. It is mapped as `Native`.
    pub kind: ColumnKind,
    #[serde(rename = "postgres_type")]
    pub canonical_type: String,
}

impl Connector {
    pub fn calculates(&self) -> bool {
        matches!(self, Self::Postgres(_) | Self::Warehouse(_))
    }

    pub fn merges_tables(&self) -> bool {
        // It can only replace a table as a whole.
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

    /// The filter too.
    pub fn formulas(&self) -> impl Iterator<Item = &Formula> {
        self.filter.iter().chain(self.derived.values().filter_map(|derivation| derivation.formula.as_ref()))
    }

    pub fn has_formulas(&self) -> bool {
        self.formulas().next().is_some()
    }

    /// Whether streamed values need more than copying. They must then come in their text form.
    pub fn changes_rows(&self) -> bool {
        self.filter.is_some() || !self.derived.is_empty()
    }

    pub fn hashing(&self, column: ColumnId) -> Option<&Hashing> {
        self.derived.get(&column)?.hash.as_ref()
    }
}

impl Column {
    /// With no name in the target yet.
    pub fn text(id: ColumnId, name: &str) -> Self {
        Self {
            id,
            name: name.into(),
            target: String::new(),
            kind: ColumnKind::Text,
            canonical_type: "text".into(),
            value_in_older_rows: None,
            dropped: None,
        }
    }
}

impl Table {
    /// A column's own `type` goes before the River's `typeMapping`.
    pub fn mapping_of(&self, column: &Column) -> TypeMapping {
        let typed = self.shaping.derived.get(&column.id).is_some_and(|derivation| derivation.typed);
        if typed { TypeMapping::Native } else { self.type_mapping }
    }

    /// The value of `__source`, if this is one of several tables that `mergeInto` gives one `target`.
    ///
    /// `__source` is an ordinary text column with the id [`SOURCE_COLUMN`], filled in every row, that of a truncate
    /// too. It leads the key, if there is one, so keyed changes need no care. Members agree on their key, their
    /// loading mode and their deletes. Each has its own generation, record and aside, and may lack columns of the
    /// others or have a narrower integer, numeric or text type for one. Column ids mean nothing between members.
    ///
    /// So a connector that merges tables must keep a truncate, `install` and `reshape` to the rows with this value,
    /// match columns by name, and drop none that another member has. The first `install` makes the table.
    pub fn member_name(&self) -> Option<String> {
        self.is_member().then(|| self.name.to_string())
    }

    pub fn is_member(&self) -> bool {
        self.columns.last().is_some_and(|column| column.id == SOURCE_COLUMN)
    }

    /// Its columns, and then the other ones that formulas read.
    pub fn streamed_columns(&self) -> Vec<ColumnId> {
        let others = self.shaping.inputs.keys().copied().filter(|&id| self.column_index(id).is_none());
        self.columns.iter().map(|column| column.id).chain(others).collect()
    }

    /// Whether a key in the File Zone or the target can be looked for in the source.
    pub fn has_plain_key(&self) -> bool {
        self.key.iter().all(|id| !self.shaping.derived.contains_key(id))
    }

    /// Whether both hash or cast their keys alike.
    pub fn derives_key_like(&self, other: &Table) -> bool {
        self.key
            .iter()
            .map(|id| self.shaping.derived.get(id))
            .eq(other.key.iter().map(|id| other.shaping.derived.get(id)))
    }

    /// Whether it is the spec, and not the source, that says if and how this column arrives.
    pub fn has_column_rule(&self, column: ColumnId) -> bool {
        [SOURCE_COLUMN, PARTITION_COLUMN].contains(&column)
            || self.shaping.derived.contains_key(&column)
            || self.shaping.hidden.contains_key(&column)
    }

    /// What tells this table's records and aside from all others of its River: `target`, unless it is a member.
    pub fn checkpoint_name(&self) -> TableName {
        match self.member_name() {
            Some(member) => TableName::new(&self.target.schema, format!("{}/{member}", self.target.name)),
            None => self.target.clone(),
        }
    }

    /// Takes out of an earlier form of a table what its present rules hide, and what the target calculates from that.
    pub fn apply_hiding_rules_of(&mut self, now: &Table) -> Result<()> {
        let hidden: Vec<_> = now.newly_hidden(self).into_iter().cloned().collect();
        if let Some(key) = hidden.iter().find(|column| self.key.contains(&column.id)) {
            let cause = format!("The key column {} of {} is hidden now, and was not then", key.name, self.name);
            return Err(Error::new(Reason::OutOfReach, cause, "Choose a later position, or leave the table out."));
        }
        self.columns.retain(|column| !hidden.contains(column));
        let names =
            |column: &Column, expression: &str| expression.to_lowercase().contains(&column.target.to_lowercase());
        self.shaping.calculated.retain(|own| !hidden.iter().any(|column| names(column, &own.expression)));
        Ok(())
    }

    /// The columns of `earlier` that hold in the clear what this table hides. A reload must not keep their values.
    pub fn newly_hidden<'a>(&self, earlier: &'a Table) -> Vec<&'a Column> {
        let is_hidden = |column: &&Column| self.hides(earlier, column);
        let is_plain = |column: &&Column| {
            let hashed_now =
                self.matching_column(earlier, column).is_some_and(|now| self.shaping.hashing(now.id).is_some());
            let was_hidden = earlier.shaping.hidden.contains_key(&column.id);
            earlier.shaping.hashing(column.id).is_none() && (hashed_now || !was_hidden && is_hidden(column))
        };
        earlier.columns.iter().filter(|column| !column.is_dropped()).filter(is_plain).collect()
    }

    /// Whether a rule of this table hides a column of `earlier`.
    pub fn hides(&self, earlier: &Table, column: &Column) -> bool {
        let source_id = column.dropped.map_or(column.id, |dropped| dropped.id);
        let mut hidden = self.shaping.hidden.iter();
        hidden.any(|(&id, name)| *name == column.name || self.source_id == earlier.source_id && id == source_id)
            || self.shaping.hidden_and_absent.contains(&column.name)
    }
}
