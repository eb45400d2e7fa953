//! A shaped table's rows out of any query.

use std::sync::Arc;

use super::hash::Hasher;
use crate::{
    model::{
        BadValue, Column, ColumnKind, Error, PARTITION_COLUMN, Plan, Reason, Result, RowsBuilder, SOURCE_COLUMN, Table,
        Value,
    },
    postgres::{
        Side, SqlContext,
        binary::{self, text_form},
        ident, literal,
    },
    source::garbled,
};

/// Read a table with `SELECT {select_list} FROM ... WHERE {filter}`, in binary and in a read-only transaction, and
/// hand each row to [`Shaper::push`] and each error to [`Shaper::explain`].
/// The SQL names the source's columns without a table.
#[derive(Clone)]
pub struct Shaper {
    pub table: Arc<Table>,
    /// By position.
    hashers: Vec<Option<Hasher>>,
}

impl Shaper {
    /// Fails with `TableChanged` while a new hash key has yet to reload the table.
    pub fn new(table: Arc<Table>, plan: &Plan) -> Result<Self> {
        let rekeyed = || {
            Error::new(
                Reason::TableChanged,
                format!("A hash key of {} changed", table.name),
                "Tailrace reads it again.",
            )
        };
        let hasher = |column: &Column| {
            table.shaping.hashing(column.id).map(|hashing| Hasher::find(hashing, plan).ok_or_else(rekeyed)).transpose()
        };
        Ok(Self { hashers: table.columns.iter().map(hasher).collect::<Result<_>>()?, table })
    }

    pub fn select_list(&self) -> String {
        self.table.columns.iter().map(|column| self.field(column)).collect::<Vec<_>>().join(", ")
    }

    /// Never NULL, and `true` for a table with no `where`.
    pub fn filter(&self) -> String {
        self.table.shaping.filter.as_ref().map_or("true".into(), |filter| format!("({} IS TRUE)", filter.sql))
    }

    /// A column's value, before any hashing.
    pub fn expression(&self, column: &Column) -> String {
        match self.table.shaping.formula(column.id) {
            _ if column.is_dropped() => format!("NULL::{}", column.canonical_type),
            Some(formula) => formula.sql.clone(),
            None if column.id == PARTITION_COLUMN => "tableoid::int8".into(),
            None if column.id == SOURCE_COLUMN => format!("{}::text", literal(&self.table.name.to_string())),
            None => ident(&column.name),
        }
    }

    /// The same in the form that [`Shaper::push`] reads.
    pub fn field(&self, column: &Column) -> String {
        let as_text = column.kind == ColumnKind::Other || self.table.shaping.hashing(column.id).is_some();
        if as_text { text_form(&self.expression(column)) } else { self.expression(column) }
    }

    /// In place of [`Explain::doing`] for a query with the table's formulas, whose error may quote what they read.
    #[inline]
    pub fn explain<T>(&self, result: Result<T, tokio_postgres::Error>, what: &str) -> Result<T> {
        result.or_else(|error| {
            let shaping = &self.table.shaping;
            let code = error.code().map(|code| code.code().to_owned()).filter(|_| shaping.has_formulas());
            let failed = Err(error).context(Side::Source, what);
            let reads_hidden =
                shaping.formulas().flat_map(|formula| &formula.reads).any(|id| shaping.hidden.contains_key(id));
            failed.map_err(|error| match code.filter(|_| error.reason == Reason::StatementFailed) {
                None => error,
                Some(code) => {
                    let withheld = format!(
                        "Could not {what} on the source: SQLSTATE {code}, with a message that may quote a hidden value \
                         and is only in the source's log"
                    );
                    let remedy = "See that the table's where, sourceExpression and type hold for every row.";
                    Error::new(Reason::InvalidRule, if reads_hidden { withheld } else { error.cause }, remedy)
                }
            })
        })
    }

    /// The hash of a text form, if the column at this position is hashed.
    #[inline]
    pub fn hash(&self, position: usize, text: &[u8]) -> Option<String> {
        self.hashers[position].as_ref().map(|hasher| hasher.hex(text))
    }

    /// Adds the cells of one row, which the caller then ends. Fields after the table's own are left unread.
    pub fn push<'a>(
        &self,
        rows: &mut RowsBuilder,
        scratch: &mut Vec<u8>,
        mut fields: impl Iterator<Item = Option<&'a [u8]>>,
    ) -> Result<()> {
        for (position, column) in self.table.columns.iter().enumerate() {
            let field = fields.next().ok_or_else(|| garbled("a row is cut short"))?;
            if field.is_none() && self.table.requires_value_in(column.id) {
                let cause = format!("The key column {} of {} is NULL in some row", column.name, self.table.name);
                return Err(Error::new(
                    Reason::KeyNotCovered,
                    cause,
                    "Set key to columns that are never NULL, or give every row a value there.",
                ));
            }
            let hash = field.and_then(|text| self.hash(position, text));
            let value = match (&hash, field) {
                (Some(hash), _) => Ok(Value::Text(hash)),
                (None, Some(bytes)) => binary::decode(column.kind, bytes, scratch),
                (None, None) => Ok(Value::Null),
            };
            value.and_then(|value| rows.push(position, value)).map_err(|bad| {
                let reason = if bad == BadValue::TooLarge { Reason::LimitExceeded } else { Reason::InvalidValue };
                let cause = format!("The column {} of {} holds {bad}", column.name, self.table.name);
                Error::new(reason, cause, "Correct or remove that value in the source, or skip the table.")
            })?;
        }
        Ok(())
    }
}
