//! How a target table's rows are arranged in storage: its `partitionBy` and `clusterBy`. These types are stored with
//! the table.
//!
//! A layout changes no value, so a new one needs no resync. The target rebuilds the table from its own rows.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{ColumnKind, Connector, Error, LakeFormat, Reason, Result, Table, metadata, warehouse::Vendor};

/// The most buckets that `bucket(N, column)` may have.
const MAX_BUCKETS: u32 = 1 << 16;

/// In a [`Table`], columns have the names that the spec gives. [`Table::target_layout`] turns those into target names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DataLayout {
    pub partition_by: Vec<PartitionField>,
    pub cluster_by: Vec<String>,
}

/// One entry of `partitionBy`, such as `day(created_at)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PartitionField {
    pub transform: Transform,
    pub column: String,
}

/// What turns a column's value into its partition. Times with a zone are taken in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Transform {
    Identity,
    Year,
    Month,
    Day,
    Hour,
    Bucket(u32),
}

/// The layout settings of one entry of `tables`. `None` keeps the value from earlier entries.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LayoutRule {
    pub partition_by: Option<Vec<PartitionField>>,
    pub cluster_by: Option<Vec<String>>,
}

impl DataLayout {
    pub fn is_none(&self) -> bool {
        self.partition_by.is_empty() && self.cluster_by.is_empty()
    }

    /// The columns of `partitionBy` and then those of `clusterBy`. A column may come more than once.
    pub fn columns(&self) -> impl Iterator<Item = &String> {
        self.partition_by.iter().map(|field| &field.column).chain(&self.cluster_by)
    }

    pub fn override_with(&mut self, later: &LayoutRule) {
        if let Some(fields) = &later.partition_by {
            self.partition_by.clone_from(fields);
        }
        if let Some(columns) = &later.cluster_by {
            self.cluster_by.clone_from(columns);
        }
    }
}

impl Transform {
    /// Whether the transform applies to a column that the target stores as this kind.
    pub fn accepts(self, kind: ColumnKind) -> bool {
        use ColumnKind::*;
        match self {
            _ if kind.is_nested() => false,
            Self::Identity => !matches!(kind, Float32 | Float64 | Bytes),
            Self::Year | Self::Month | Self::Day => matches!(kind, Date | Timestamp | TimestampTz),
            Self::Hour => matches!(kind, Timestamp | TimestampTz),
            Self::Bucket(_) => !matches!(kind, Bool | Float32 | Float64),
        }
    }

    /// The name of a unit of time, such as `day`. `None` for the other transforms.
    pub fn time_unit(self) -> Option<&'static str> {
        match self {
            Self::Year => Some("year"),
            Self::Month => Some("month"),
            Self::Day => Some("day"),
            Self::Hour => Some("hour"),
            Self::Identity | Self::Bucket(_) => None,
        }
    }
}

impl PartitionField {
    /// Fails unless the field applies to its column, which the target stores as `kind`.
    pub fn check_kind(&self, table: &Table, kind: ColumnKind) -> Result<()> {
        let needs = match self.transform {
            transform if transform.accepts(kind) => return Ok(()),
            _ if kind.is_nested() => "a column that is not stored as a list. Give the column `type: text`",
            Transform::Identity => "a column that is neither a float nor binary",
            Transform::Year | Transform::Month | Transform::Day => "a column that is stored as a date or a timestamp",
            Transform::Hour => "a column that is stored as a timestamp",
            Transform::Bucket(_) => "a column that is neither a float nor a boolean",
        };
        Err(table.invalid_layout(&format!("partitionBy {self} needs {needs}")))
    }
}

impl Table {
    /// Returns the layout with the columns' target names. Fails if it names a column that the target table lacks.
    pub fn target_layout(&self) -> Result<DataLayout> {
        let mut layout = self.layout.clone();
        for field in &mut layout.partition_by {
            field.column = self.layout_column("partitionBy", &field.column)?;
        }
        for column in &mut layout.cluster_by {
            *column = self.layout_column("clusterBy", column)?;
        }
        Ok(layout)
    }

    /// A column's name in the source wins over another column's name in the target.
    fn layout_column(&self, setting: &str, name: &str) -> Result<String> {
        let in_source = self.columns.iter().find(|column| column.name == name && !column.is_dropped());
        let calculated = self.shaping.calculated.iter().map(|column| column.target.as_str());
        let mut in_target = self
            .columns
            .iter()
            .map(|column| column.target.as_str())
            .chain(calculated)
            .chain([metadata::LOADED_AT, metadata::TS_MS])
            .chain([metadata::VALID_FROM, metadata::IS_CURRENT].into_iter().filter(|_| self.keeps_versions()));
        let found = in_source.map(|column| column.target.as_str()).or_else(|| in_target.find(|own| *own == name));
        let missing =
            || self.invalid_layout(&format!("{setting} names the column {name}, which the table does not have"));
        found.map(String::from).ok_or_else(missing)
    }

    /// The error for a layout that cannot be applied to this table. It stops loading, while capture goes on.
    pub fn invalid_layout(&self, problem: &str) -> Error {
        Error::new(
            Reason::InvalidRule,
            format!("Cannot load {}: {problem}", self.name),
            "Correct partitionBy or clusterBy in the table's entry. The File Zone keeps its changes meanwhile.",
        )
    }
}

impl LayoutRule {
    /// Refuses what the connector cannot do with any table. An error is one or two sentences, and starts in lower case.
    pub fn check(&self, connector: &Connector) -> Result<(), String> {
        let fields = self.partition_by.as_deref().unwrap_or_default();
        let columns = self.cluster_by.as_deref().unwrap_or_default();
        if let Some(repeated) = first_repeated(fields) {
            return Err(format!("partitionBy lists {repeated} twice. Remove one of them."));
        }
        if let Some(repeated) = first_repeated(columns) {
            return Err(format!("clusterBy lists {repeated} twice. Remove one of them."));
        }
        let unsupported = match connector {
            Connector::Postgres(_) => "the postgres connector",
            Connector::Lake(lake) if matches!(lake.format, LakeFormat::Files(_)) => "the files connector",
            Connector::Lake(lake) => {
                let bucket = fields.iter().find(|field| matches!(field.transform, Transform::Bucket(_)));
                let Some(bucket) = bucket.filter(|_| matches!(lake.format, LakeFormat::Delta { .. })) else {
                    return Ok(());
                };
                return Err(format!(
                    "the delta connector does not support partitionBy {bucket}. Use clusterBy instead."
                ));
            }
            Connector::Warehouse(warehouse) => match warehouse.vendor {
                Vendor::AzureSql(_) => "the azureSql connector",
                Vendor::Synapse(_) => "the synapse connector",
                Vendor::TreasureData(_) => "the treasureData connector",
                Vendor::Firebolt(_) => "the firebolt connector",
                _ => return Ok(()),
            },
        };
        match (fields, columns) {
            ([], []) => Ok(()),
            ([], _) => Err(format!("{unsupported} does not support clusterBy. Remove it.")),
            _ => Err(format!("{unsupported} does not support partitionBy. Remove it.")),
        }
    }
}

fn first_repeated<T: PartialEq>(items: &[T]) -> Option<&T> {
    items.iter().enumerate().find(|(index, item)| items[..*index].contains(item)).map(|(_, item)| item)
}

impl FromStr for PartitionField {
    type Err = String;

    /// Anything that does not look like a call is a column's exact name.
    fn from_str(text: &str) -> Result<Self, String> {
        let Some((function, arguments)) = text.trim().strip_suffix(')').and_then(|call| call.split_once('(')) else {
            return Ok(Self { transform: Transform::Identity, column: text.into() });
        };
        let invalid = || {
            format!(
                "partitionBy {text:?} is not valid. Write a column's name, or one of year(column), month(column), \
                 day(column), hour(column) and bucket(N, column), where N is from 1 to {MAX_BUCKETS}."
            )
        };
        let (transform, column) = match function.trim().to_lowercase().as_str() {
            "identity" => (Transform::Identity, arguments),
            "year" => (Transform::Year, arguments),
            "month" => (Transform::Month, arguments),
            "day" => (Transform::Day, arguments),
            "hour" => (Transform::Hour, arguments),
            "bucket" => {
                let (count, column) = arguments.split_once(',').ok_or_else(invalid)?;
                let count = count.trim().parse().ok().filter(|count| (1..=MAX_BUCKETS).contains(count));
                (Transform::Bucket(count.ok_or_else(invalid)?), column)
            }
            _ => return Err(invalid()),
        };
        match column.trim() {
            "" => Err(invalid()),
            column => Ok(Self { transform, column: column.into() }),
        }
    }
}

impl fmt::Display for PartitionField {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match (self.transform, self.transform.time_unit()) {
            (Transform::Bucket(count), _) => write!(formatter, "bucket({count}, {})", self.column),
            (_, Some(unit)) => write!(formatter, "{unit}({})", self.column),
            (_, None) => formatter.write_str(&self.column),
        }
    }
}

impl fmt::Display for DataLayout {
    /// Such as `partitioned by (day(created_at)), clustered by (customer_id)`.
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let fields: Vec<_> = self.partition_by.iter().map(PartitionField::to_string).collect();
        let parts = [("partitioned", &fields), ("clustered", &self.cluster_by)].into_iter();
        let parts = parts.filter(|(_, items)| !items.is_empty());
        let parts: Vec<_> = parts.map(|(verb, items)| format!("{verb} by ({})", items.join(", "))).collect();
        formatter.write_str(&parts.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_field_is_a_call_or_a_name() {
        for (text, printed) in [
            ("region", "region"),
            ("Order Date", "Order Date"),
            (" DAY( created_at ) ", "day(created_at)"),
            ("bucket(16,id)", "bucket(16, id)"),
            ("identity(price (net))", "price (net)"),
        ] {
            assert_eq!(text.parse::<PartitionField>().unwrap().to_string(), printed);
        }
        for text in ["week(at)", "day()", "bucket(id)", "bucket(0, id)", "bucket(id, 16)"] {
            assert!(text.parse::<PartitionField>().unwrap_err().contains("bucket(N, column)"), "{text}");
        }
    }

    #[test]
    fn a_column_is_found_by_its_source_name_and_then_by_its_target_name() {
        let mut table = Table::sample(&[ColumnKind::Int32, ColumnKind::Date, ColumnKind::Text], 1);
        table.columns[1].target = "c3".into();
        table.columns[2].target = "note".into();
        table.layout.cluster_by = ["c3", "note", "c2", "__loaded_at"].map(String::from).into();
        assert_eq!(table.target_layout().unwrap().cluster_by, ["note", "note", "c3", "__loaded_at"]);

        table.layout.partition_by = vec!["day(gone)".parse().unwrap()];
        assert!(table.target_layout().unwrap_err().cause.contains("partitionBy names the column gone"));
    }
}
