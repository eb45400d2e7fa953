//! The columns of a target table: their types, and where each one's values come from.

use crate::{
    model::{ChangeMetadata, ChangeSet, Column, ColumnKind, Op, RowImage, RowRef, Table, TypeMapping, Value, metadata},
    postgres::{ident, literal},
};

pub struct Field {
    pub name: String,
    pub sql_type: String,
    /// How its values are sent.
    pub kind: ColumnKind,
    /// Whether what is sent must be cast, which COPY cannot do.
    pub is_cast: bool,
    pub fill: Fill,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fill {
    /// The position of a source column.
    Data(usize),
    /// By the target, from the other fields. Nothing is sent.
    Calculated,
    Transaction,
    Order,
    Lsn,
    Time,
    LoadedAt,
    Deleted,
    Op,
}

/// The type that a column has in the target.
fn stored_form(table: &Table, column: &Column) -> String {
    let rivery = match column.kind {
        _ if table.mapping_of(column) == TypeMapping::Native => return column.canonical_type.clone(),
        ColumnKind::Bool | ColumnKind::Json | ColumnKind::Jsonb => &column.canonical_type,
        ColumnKind::Int16 | ColumnKind::Int32 | ColumnKind::Int64 => "bigint",
        _ if column.is_numeric() => "double precision",
        _ => "text",
    };
    rivery.into()
}

/// The source's columns in their order, then ours, and last the calculated ones.
pub fn fields(table: &Table) -> Vec<Field> {
    let data = table.columns.iter().enumerate().map(|(position, column)| {
        let sql_type = stored_form(table, column);
        let is_cast = match column.kind {
            ColumnKind::Text | ColumnKind::Json => false,
            ColumnKind::Other => sql_type != "text",
            _ => sql_type != column.canonical_type,
        };
        Field { name: column.target.clone(), sql_type, kind: column.kind, is_cast, fill: Fill::Data(position) }
    });
    let ours = [
        (metadata::TRANSACTION_ID, "bigint", ColumnKind::Int64, Fill::Transaction, true),
        (metadata::TRANSACTION_ORDER, "bigint", ColumnKind::Int64, Fill::Order, true),
        (metadata::LSN, "bigint", ColumnKind::Int64, Fill::Lsn, true),
        (metadata::TS_MS, "bigint", ColumnKind::Int64, Fill::Time, true),
        (metadata::LOADED_AT, "timestamp with time zone", ColumnKind::TimestampTz, Fill::LoadedAt, true),
        (
            metadata::DELETED,
            "boolean",
            ColumnKind::Bool,
            Fill::Deleted,
            table.is_append_only() || table.has_soft_deletes(),
        ),
        (metadata::OP, "text", ColumnKind::Text, Fill::Op, table.is_append_only()),
    ];
    let ours = ours.into_iter().filter(|field| field.4);
    data.chain(ours.map(|(name, sql_type, kind, fill, _)| Field {
        name: name.into(),
        sql_type: sql_type.into(),
        kind,
        is_cast: false,
        fill,
    }))
    .chain(table.shaping.calculated.iter().map(|column| Field {
        name: column.target.clone(),
        sql_type: column.canonical_type.clone(),
        kind: column.kind,
        is_cast: true,
        fill: Fill::Calculated,
    }))
    .collect()
}

/// Ours are the same in every row of a snapshot, so a table aside gets them last, as defaults that no row has to store.
pub fn while_filling(table: &Table) -> Vec<Field> {
    let mut fields = fields(table);
    fields.retain(|field| !field.is_ours());
    fields
}

/// A condition for the rows of `t` that are this table's, which in a `mergeInto` are not all.
pub fn own_rows(table: &Table) -> String {
    table.member_name().map_or("true".into(), |member| format!("t.{} = {}", metadata::SOURCE, literal(&member)))
}

/// One row to send.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub op: Op,
    pub stamp: RowRef,
    /// None takes the values of the stamp's own row.
    pub image: Option<&'a RowImage>,
}

impl Field {
    pub fn ident(&self) -> String {
        ident(&self.name)
    }

    pub fn is_data(&self) -> bool {
        matches!(self.fill, Fill::Data(_))
    }

    pub fn is_ours(&self) -> bool {
        !self.is_data() && self.fill != Fill::Calculated
    }

    #[inline(always)]
    pub fn value<'a>(&self, delta: &'a ChangeSet, row: Row, now: i64) -> Value<'a> {
        match self.fill {
            Fill::Data(position) => {
                row.image.map_or_else(|| delta.value(row.stamp, position), |image| delta.cell(image, position))
            }
            Fill::Calculated => Value::Null,
            Fill::Transaction => delta.metadata(row.stamp).transaction.map_or(Value::Null, Value::Int64),
            Fill::Order => Value::Int64(delta.metadata(row.stamp).order),
            Fill::Lsn => Value::Int64(delta.metadata(row.stamp).position.0 as i64),
            Fill::Time => Value::Int64(delta.metadata(row.stamp).time_ms),
            Fill::LoadedAt => Value::Int64(now),
            Fill::Deleted => Value::Bool(matches!(row.op, Op::Delete | Op::Truncate)),
            Fill::Op => Value::Text(row.op.as_str()),
        }
    }

    /// What every row of a snapshot holds in it, if it is one of ours.
    pub fn snapshot_value(&self, stamp: ChangeMetadata) -> String {
        match self.fill {
            Fill::Order => stamp.order.to_string(),
            Fill::Lsn => stamp.position.0.to_string(),
            Fill::Time => stamp.time_ms.to_string(),
            Fill::LoadedAt => "now()".into(),
            Fill::Deleted => "false".into(),
            Fill::Op => literal(Op::Snapshot.as_str()),
            Fill::Transaction | Fill::Data(_) | Fill::Calculated => "NULL".into(),
        }
    }

    /// What rows that are older than this column hold in it.
    pub fn older_value(&self, table: &Table) -> Option<String> {
        let Fill::Data(position) = self.fill else { return (self.fill == Fill::Deleted).then(|| "false".into()) };
        let column = &table.columns[position];
        let sent_as = if column.kind == ColumnKind::Other || column.kind == ColumnKind::Text {
            "text"
        } else {
            &column.canonical_type
        };
        Some(format!("{}::{sent_as}::{}", literal(column.value_in_older_rows.as_ref()?), self.sql_type))
    }
}

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

pub fn key_list(table: &Table) -> String {
    list(table.key_columns().iter().map(|column| ident(&column.target)))
}
