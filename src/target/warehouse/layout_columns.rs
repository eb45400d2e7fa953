//! A table's `partitionBy` and `clusterBy`, resolved to its columns in one dialect. No I/O.

use super::{ColumnDef, Dialect};
use crate::model::{ColumnKind, PartitionField, Result, Table, Transform};

/// Each number is the index of a column.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LayoutColumns {
    pub partition_by: Vec<(Transform, usize)>,
    pub cluster_by: Vec<usize>,
}

/// What a dialect can do with a layout.
pub struct LayoutSupport {
    /// Whether a table with no `clusterBy` is clustered by its key.
    pub clusters_by_key: bool,
    /// Zero if `clusterBy` is not supported.
    pub max_cluster_columns: usize,
    pub can_cluster: fn(ColumnKind) -> bool,
    /// Returns why the warehouse cannot partition by these fields, as a clause that follows its name.
    pub refuse_partitions: fn(&[(&PartitionField, ColumnKind)]) -> Option<String>,
    /// Whether the warehouse has no partitions, and clusters by the columns of `partitionBy` instead.
    pub partitions_by_clustering: bool,
}

impl LayoutSupport {
    pub const NONE: Self = Self {
        clusters_by_key: false,
        max_cluster_columns: 0,
        can_cluster: |_| true,
        refuse_partitions: |_| Some("does not support partitionBy".into()),
        partitions_by_clustering: false,
    };
}

/// For [`LayoutSupport::refuse_partitions`].
pub fn refuse_buckets(fields: &[(&PartitionField, ColumnKind)]) -> Option<String> {
    let (field, _) = fields.iter().find(|(field, _)| matches!(field.transform, Transform::Bucket(_)))?;
    Some(format!("does not support partitionBy {field}. List {} under clusterBy instead", field.column))
}

impl LayoutColumns {
    pub const NONE: &'static Self = &Self { partition_by: Vec::new(), cluster_by: Vec::new() };

    /// Fails with `InvalidRule` if the warehouse cannot give the table its layout.
    pub fn resolve(dialect: &dyn Dialect, table: &Table, columns: &[ColumnDef], key: &[usize]) -> Result<Self> {
        let support = &dialect.capabilities().layout;
        let refuse = |problem: &str| table.invalid_layout(&format!("{} {problem}", dialect.capabilities().limits.name));
        let index_of = |name: &String| {
            let stored = dialect.column_name(name);
            let index = columns.iter().position(|column| column.name == stored);
            index.ok_or_else(|| table.invalid_layout(&format!("the table has no column {name}")))
        };
        let layout = table.target_layout()?;
        let mut resolved = Self::default();
        let mut fields = Vec::new();
        for field in &layout.partition_by {
            let index = index_of(&field.column)?;
            field.check_kind(table, columns[index].kind)?;
            fields.push((field, columns[index].kind));
            resolved.partition_by.push((field.transform, index));
        }
        if let Some(problem) = (support.refuse_partitions)(&fields).filter(|_| !fields.is_empty()) {
            return Err(refuse(&problem));
        }
        resolved.cluster_by = layout.cluster_by.iter().map(index_of).collect::<Result<_>>()?;

        let clustered = if support.partitions_by_clustering { resolved.indexes() } else { resolved.cluster_by.clone() };
        let most = support.max_cluster_columns;
        if clustered.len() > most {
            return Err(refuse(&match most {
                0 => "does not support clusterBy".into(),
                _ if support.partitions_by_clustering => {
                    format!("takes at most {most} columns in partitionBy and clusterBy together")
                }
                _ => format!("takes at most {most} columns in clusterBy"),
            }));
        }
        let can_cluster =
            |index: &usize| !columns[*index].kind.is_nested() && (support.can_cluster)(columns[*index].kind);
        if let Some(&index) = clustered.iter().find(|index| !can_cluster(index)) {
            let ColumnDef { name, kind } = &columns[index];
            return Err(refuse(&format!("cannot cluster by {name}, whose type is {}", dialect.type_name(*kind))));
        }
        if support.clusters_by_key && resolved.cluster_by.is_empty() {
            let unused = key.iter().copied().filter(|index| !clustered.contains(index));
            resolved.cluster_by = unused.filter(can_cluster).take(most - clustered.len()).collect();
        }
        Ok(resolved)
    }

    pub fn is_none(&self) -> bool {
        self == Self::NONE
    }

    /// The columns of `partition_by` and then those of `cluster_by`, each once.
    pub fn indexes(&self) -> Vec<usize> {
        distinct(self.partition_by.iter().map(|&(_, index)| index).chain(self.cluster_by.iter().copied()))
    }
}

/// Keeps the first of each index.
pub fn distinct(indexes: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut kept = Vec::new();
    for index in indexes {
        if !kept.contains(&index) {
            kept.push(index);
        }
    }
    kept
}
