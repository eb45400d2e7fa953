//! The queries with which a partial reload removes the rows that match its condition.
//!
//! They are changes like any others, so the commit merges them by key and does not rewrite the table. Only a table with
//! no key is rewritten, as it is for every delete.

use super::{
    Session,
    cells::print,
    dml::all_equal,
    read_back::latest_rows,
    table_schema::{TableSchema, column_ref},
};
use crate::{
    model::{
        ChangeMetadata, Op, Result, RowCondition, Value,
        row_condition::{Comparison, cannot_evaluate},
    },
    target::{
        layout::FieldSource,
        reload_plan::{Merge, Strategy},
    },
};

pub struct PartialReloadQueries<'a> {
    pub schema: &'a TableSchema,
    /// Orders the removals before the snapshot's rows.
    pub sequence: i64,
    pub metadata: ChangeMetadata,
    pub loaded_at: i64,
}

pub enum RowRemoval {
    Nothing,
    /// A change query that deletes the rows, or marks them as deleted. It reads the target table.
    Changes(String),
    /// A condition on `q` for the rows that stay.
    KeepOnly(String),
}

impl PartialReloadQueries<'_> {
    pub async fn plan(&self, session: &Session, rows: &RowCondition, strategy: Strategy) -> Result<RowRemoval> {
        if matches!(strategy, Strategy::Merge(Merge::Skip | Merge::Append | Merge::KeepMissing)) {
            return Ok(RowRemoval::Nothing);
        }
        let schema = self.schema;
        let matches = self.condition(rows)?;
        let matching = schema.filter(&schema.current_rows(), &matches);
        // The condition is NULL for some of the rows that do not match.
        let does_not_match = format!("CASE WHEN {matches} THEN 1 ELSE 0 END = 0");
        Ok(match strategy {
            Strategy::Merge(Merge::SoftDeleteMissing | Merge::AppendDeletes) => {
                RowRemoval::Changes(self.marked_as_deleted(&latest_rows(session, schema, matching).await?)?)
            }
            Strategy::Merge(Merge::ReplaceLiveRows) => {
                RowRemoval::KeepOnly(format!("({does_not_match} OR {})", schema.is_deleted(true)))
            }
            Strategy::Merge(Merge::KeepAdopted) => {
                let order = column_ref(schema.field_index(FieldSource::Order).unwrap_or_default());
                RowRemoval::Changes(self.deletes(&schema.filter(&matching, &format!("{order} IS NOT NULL"))))
            }
            _ if schema.key.is_empty() => RowRemoval::KeepOnly(does_not_match),
            _ => RowRemoval::Changes(self.deletes(&matching)),
        })
    }

    fn deletes(&self, rows: &str) -> String {
        let schema = self.schema;
        schema.select(
            column_ref,
            &schema.int_literal(self.sequence),
            &schema.int_literal(1),
            &format!("FROM ({rows}) q"),
        )
    }

    fn marked_as_deleted(&self, rows: &str) -> Result<String> {
        let schema = self.schema;
        let marks = schema.metadata_literals(Op::Delete, self.metadata, self.loaded_at)?;
        let value = |index: usize| match schema.layout.fields[index].source {
            FieldSource::Data(_) => column_ref(index),
            _ => marks[index].clone(),
        };
        // The filter is a query of its own, because some warehouses would apply it to the new values.
        let live = schema.filter(rows, &schema.is_deleted(false));
        Ok(schema.select(
            value,
            &schema.int_literal(self.sequence),
            &schema.int_literal(0),
            &format!("FROM ({live}) q"),
        ))
    }

    /// The condition on `q`. Fails if the warehouse cannot hold one of its values.
    pub fn condition(&self, rows: &RowCondition) -> Result<String> {
        let schema = self.schema;
        rows.to_sql(&schema.table, |index, comparison| {
            let (column, field) = (column_ref(index), &schema.layout.fields[index]);
            let (operator, text) = match comparison {
                Comparison::Is(test) => return Ok(format!("{column} {test}")),
                Comparison::With(operator, text) => (operator, text),
            };
            let mut scratch = Vec::new();
            let value = Value::parse(field.source_kind, text.as_bytes(), &mut scratch).ok();
            let sql = value.and_then(|value| {
                let literal = schema.literal(field, value).ok()?;
                if operator == "=" {
                    let pair = (column, literal, field.target_kind);
                    Some(format!("({})", all_equal(&*schema.dialect, [pair].into_iter())))
                } else if field.target_kind.is_text() {
                    self.compare_dates_as_text(&column, operator, &print(field.source_kind, value)?)
                } else {
                    Some(format!("{column} {operator} {literal}"))
                }
            });
            sql.ok_or_else(|| cannot_evaluate(&schema.table))
        })
    }

    /// Compares a column of dates or timestamps that is stored as text with a partition's bound, by `>=` or `<`.
    ///
    /// In the years 1 to 9999, that text sorts in the order of time. Earlier and later values are replaced with text
    /// that sorts before or after all of those years. `None` if the bound itself is outside them.
    fn compare_dates_as_text(&self, column: &str, operator: &str, bound: &str) -> Option<String> {
        if bound.find('-') != Some(4) || bound.ends_with(" BC") {
            return None;
        }
        // Collations differ on whether `00:00+00` sorts before `00:00.5+00`. Without its UTC offset, the bound is a
        // prefix of both, so it sorts first in every collation.
        let bound = bound.strip_suffix("+00").unwrap_or(bound);
        let [bound, before_christ, minus_infinity, four_digit_year, earliest, latest] =
            [bound, "% BC", "-infinity", "____-%", "0000", "9999-99"].map(|text| self.schema.dialect.string(text));
        Some(format!(
            "CASE WHEN {column} LIKE {before_christ} OR {column} = {minus_infinity} THEN {earliest} \
             WHEN {column} NOT LIKE {four_digit_year} THEN {latest} ELSE {column} END {operator} {bound}"
        ))
    }
}
