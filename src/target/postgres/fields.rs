//! The columns of a target table: their types, and where each one's values come from.

use crate::{
    model::{
        BEFORE_HISTORY, ChangeMetadata, ChangeSet, Column, ColumnKind, Op, Result, RowCondition, RowImage, RowRef,
        Table, TypeMapping, Value, calendar::print_timestamp, metadata, row_condition::Comparison,
    },
    postgres::{ident, literal},
};

/// One column of a target table: a source column, a metadata column or a calculated column.
pub struct Field {
    pub name: String,
    pub sql_type: String,
    /// The type in which its values are sent.
    pub kind: ColumnKind,
    /// The values must be cast to `sql_type`, which COPY cannot do.
    pub needs_cast: bool,
    pub content: FieldContent,
}

#[derive(Clone, Copy, PartialEq)]
pub enum FieldContent {
    /// The source column with this index.
    Data(usize),
    /// The target calculates it from the other fields, so nothing is sent.
    Calculated,
    Transaction,
    Order,
    Lsn,
    Time,
    LoadedAt,
    Deleted,
    Op,
    ValidFrom,
    ValidTo,
    IsCurrent,
}

/// Returns the type that a source column has in the target.
fn target_type(table: &Table, column: &Column) -> String {
    let mapped_type = match column.kind {
        _ if table.mapping_of(column) == TypeMapping::Native => return column.canonical_type.clone(),
        ColumnKind::Bool | ColumnKind::Json | ColumnKind::Jsonb => &column.canonical_type,
        ColumnKind::Int16 | ColumnKind::Int32 | ColumnKind::Int64 => "bigint",
        _ if column.is_numeric() => "double precision",
        _ => "text",
    };
    mapped_type.into()
}

/// Returns the source's columns in their order, then the metadata columns, and then the calculated ones.
pub fn fields(table: &Table) -> Vec<Field> {
    let data = table.columns.iter().enumerate().map(|(index, column)| {
        let sql_type = target_type(table, column);
        let needs_cast = match column.kind {
            ColumnKind::Text | ColumnKind::Json => false,
            ColumnKind::Other => sql_type != "text",
            _ => sql_type != column.canonical_type,
        };
        Field {
            name: column.target.clone(),
            sql_type,
            kind: column.kind,
            needs_cast,
            content: FieldContent::Data(index),
        }
    });
    let mut fields: Vec<_> = data.collect();
    let mut add_metadata = |name: &str, sql_type: &str, kind, content| {
        fields.push(Field { name: name.into(), sql_type: sql_type.into(), kind, needs_cast: false, content });
    };
    add_metadata(metadata::TRANSACTION_ID, "bigint", ColumnKind::Int64, FieldContent::Transaction);
    add_metadata(metadata::TRANSACTION_ORDER, "bigint", ColumnKind::Int64, FieldContent::Order);
    add_metadata(metadata::LSN, "bigint", ColumnKind::Int64, FieldContent::Lsn);
    add_metadata(metadata::TS_MS, "bigint", ColumnKind::Int64, FieldContent::Time);
    add_metadata(metadata::LOADED_AT, "timestamp with time zone", ColumnKind::TimestampTz, FieldContent::LoadedAt);
    if table.is_append_only() || table.has_soft_deletes() {
        add_metadata(metadata::DELETED, "boolean", ColumnKind::Bool, FieldContent::Deleted);
    }
    if table.is_append_only() {
        add_metadata(metadata::OP, "text", ColumnKind::Text, FieldContent::Op);
    }
    if table.keeps_versions() {
        let timestamp = "timestamp with time zone";
        add_metadata(metadata::VALID_FROM, timestamp, ColumnKind::TimestampTz, FieldContent::ValidFrom);
        add_metadata(metadata::VALID_TO, timestamp, ColumnKind::TimestampTz, FieldContent::ValidTo);
        add_metadata(metadata::IS_CURRENT, "boolean", ColumnKind::Bool, FieldContent::IsCurrent);
    }
    fields.extend(table.shaping.calculated.iter().map(|column| Field {
        name: column.target.clone(),
        sql_type: column.canonical_type.clone(),
        kind: column.kind,
        needs_cast: true,
        content: FieldContent::Calculated,
    }));
    fields
}

/// Returns the fields of a staging table that is still being filled. The metadata columns are the same in every row of
/// a snapshot, so they are added at the end, as defaults that no row has to store.
pub fn staging_fields(table: &Table) -> Vec<Field> {
    let mut fields = fields(table);
    fields.retain(|field| !field.is_metadata());
    fields
}

/// Returns a condition for the rows of `t` that belong to this table. In a `mergeInto`, the rest are other members'.
pub fn member_filter_sql(table: &Table) -> String {
    table.member_name().map_or("true".into(), |member| format!("t.{} = {}", metadata::SOURCE, literal(&member)))
}

/// Returns a condition for the rows of `t` that a reload replaces: the table's own, or of those only `only_rows`.
pub fn reloaded_rows_sql(table: &Table, only_rows: Option<&RowCondition>) -> Result<String> {
    let Some(rows) = only_rows else { return Ok(member_filter_sql(table)) };
    let rows = rows.to_sql(table, |index, comparison| {
        let column = &table.columns[index];
        // The cast does nothing unless the target stores the column in another type than the source does.
        let source_type = if column.kind.is_text() { "text" } else { &column.canonical_type };
        let value = format!("t.{}::{source_type}", ident(&column.target));
        Ok(match comparison {
            Comparison::With(operator, other) => format!("{value} {operator} {}", literal(other)),
            Comparison::Is(test) => format!("{value} {test}"),
        })
    })?;
    Ok(format!("{} AND {rows}", member_filter_sql(table)))
}

/// One row to send.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub op: Op,
    pub metadata_row: RowRef,
    /// With `None`, the values come from `metadata_row`.
    pub image: Option<&'a RowImage>,
}

impl Field {
    pub fn ident(&self) -> String {
        ident(&self.name)
    }

    pub fn is_data(&self) -> bool {
        matches!(self.content, FieldContent::Data(_))
    }

    pub fn is_metadata(&self) -> bool {
        !self.is_data() && self.content != FieldContent::Calculated
    }

    #[inline(always)]
    pub fn value<'a>(&self, changes: &'a ChangeSet, row: Row, now: i64) -> Value<'a> {
        match self.content {
            FieldContent::Data(index) => match row.image {
                Some(image) => changes.image_value(image, index),
                None => changes.value(row.metadata_row, index),
            },
            FieldContent::Calculated => Value::Null,
            FieldContent::Transaction => {
                changes.metadata(row.metadata_row).transaction.map_or(Value::Null, Value::Int64)
            }
            FieldContent::Order => Value::Int64(changes.metadata(row.metadata_row).order),
            FieldContent::Lsn => Value::Int64(changes.metadata(row.metadata_row).position.0 as i64),
            FieldContent::Time => Value::Int64(changes.metadata(row.metadata_row).time_ms()),
            FieldContent::LoadedAt => Value::Int64(now),
            FieldContent::Deleted => Value::Bool(matches!(row.op, Op::Delete | Op::Truncate)),
            FieldContent::Op => Value::Text(row.op.as_str()),
            FieldContent::ValidFrom => Value::Int64(changes.validity(row.metadata_row).from_us),
            FieldContent::ValidTo => changes.validity(row.metadata_row).to_us.map_or(Value::Null, Value::Int64),
            FieldContent::IsCurrent => Value::Bool(changes.validity(row.metadata_row).to_us.is_none()),
        }
    }

    /// Returns SQL for the value that this metadata column has in every row of a snapshot.
    pub fn snapshot_value(&self, metadata: ChangeMetadata) -> String {
        match self.content {
            FieldContent::Order => metadata.order.to_string(),
            FieldContent::Lsn => metadata.position.0.to_string(),
            FieldContent::Time => metadata.time_ms().to_string(),
            FieldContent::LoadedAt => "now()".into(),
            FieldContent::Deleted => "false".into(),
            FieldContent::Op => literal(Op::Snapshot.as_str()),
            FieldContent::ValidFrom => timestamp_literal(metadata.time_us),
            FieldContent::IsCurrent => "true".into(),
            FieldContent::Transaction | FieldContent::ValidTo | FieldContent::Data(_) | FieldContent::Calculated => {
                "NULL".into()
            }
        }
    }

    /// Returns SQL for this column's value in the rows that existed before it was added, unless that is NULL.
    pub fn value_in_older_rows(&self, table: &Table) -> Option<String> {
        let index = match self.content {
            FieldContent::Data(index) => index,
            FieldContent::Deleted => return Some("false".into()),
            FieldContent::ValidFrom => return Some(format!("{}::timestamptz", literal(BEFORE_HISTORY))),
            FieldContent::IsCurrent => return Some("true".into()),
            _ => return None,
        };
        let column = &table.columns[index];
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

pub fn timestamp_literal(micros: i64) -> String {
    let mut text = String::new();
    print_timestamp(micros, true, &mut text);
    format!("{}::timestamptz", literal(&text))
}

/// Returns a condition that the row `t` of the table has the key of the row `s`, whose columns have the same names.
pub fn same_key_sql(table: &Table) -> String {
    let equal = |column: &Column| format!("s.{0} = t.{0}", ident(&column.target));
    table.key_columns().iter().map(equal).collect::<Vec<_>>().join(" AND ")
}

/// Returns a condition that the row `t` of the table has, in each of these fields, the value that comes with it.
///
/// Values are compared as text, because not every type has `=`.
pub fn same_values_sql<'a>(table: &Table, values: impl Iterator<Item = (&'a Field, String)>) -> String {
    let stored = |field: &Field| match table.is_member() {
        // The column may have a wider type, for the sake of another member.
        true => format!("t.{}::{}", field.ident(), field.sql_type),
        false => format!("t.{}", field.ident()),
    };
    let (stored, values): (Vec<_>, Vec<_>) = values.map(|(field, value)| (stored(field), value)).unzip();
    format!("ROW({})::text = ROW({})::text", list(stored), list(values))
}

pub fn key_list(table: &Table) -> String {
    list(table.key_columns().iter().map(|column| ident(&column.target)))
}
