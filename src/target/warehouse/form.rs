//! A table's columns in one dialect, and the queries that fold its staged rows. No I/O.
//!
//! Each query gives a log: a column `c0`, `c1`, ... for each field, then [`SLICE`] and [`GONE`].

use std::sync::Arc;

use super::{
    Dialect, Heading,
    cells::{cell, print},
    dialect::list,
    dml::{Dml, GONE, all_equal, groups},
    journal::Segment,
};
use crate::{
    model::{ChangeMetadata, ColumnKind, Error, MergeMethod, Op, Reason, Result, SchemaDiff, Table, Value},
    target::plain::{Field, Fill, Layout},
};

/// Of two rows with one key, the one of the higher slice is the later. The table's own rows are slice 0.
pub const SLICE: &str = "tr_slice";

pub struct Form {
    pub dialect: Arc<dyn Dialect>,
    pub table: Arc<Table>,
    pub layout: Layout,
    /// The fields, and then the calculated columns.
    pub columns: Vec<Heading>,
    pub key: Vec<usize>,
}

impl Form {
    pub fn new(dialect: &Arc<dyn Dialect>, table: Arc<Table>) -> Self {
        let mut layout = Layout::new(&table, dialect.traits().limits.clone());
        layout.fields.iter_mut().for_each(|field| field.stored = dialect.stored(field.stored));
        let fields = layout.fields.iter().map(|field| (&field.name, field.stored));
        let calculated = table.shaping.calculated.iter().map(|column| (&column.target, dialect.stored(column.kind)));
        let columns = fields.chain(calculated).map(|(name, kind)| Heading::new(dialect.column_name(name), kind));
        let columns = columns.collect();
        // Messages name a column as the River's rules do.
        layout.table = table.name.clone();
        layout.fields.iter_mut().zip(&table.columns).for_each(|(field, column)| field.name.clone_from(&column.name));
        Self { dialect: dialect.clone(), columns, key: table.key_indexes(), layout, table }
    }

    pub fn dml(&self) -> Dml<'_> {
        let key: &[usize] = if self.table.is_append_only() { &[] } else { &self.key };
        Dml { dialect: &*self.dialect, name: &self.table.target, columns: &self.columns, key }
    }

    pub fn method(&self) -> Result<MergeMethod> {
        let traits = self.dialect.traits();
        // A member must not rebuild the table that it shares.
        let asked = self
            .table
            .loading
            .merge_method
            .filter(|&method| method != MergeMethod::SwitchMerge || !self.table.is_member());
        let method = asked.unwrap_or(traits.methods[0]);
        if traits.methods.contains(&method) {
            return Ok(method);
        }
        let offered = list(traits.methods.iter().map(|method| format!("{method:?}")));
        let cause = format!("{} has no mergeMethod {method:?}", traits.limits.name);
        Err(Error::new(Reason::InvalidSpec, cause, format!("Leave it out, or choose one of: {offered}.")))
    }

    pub fn position(&self, fill: Fill) -> Option<usize> {
        self.layout.fields.iter().position(|field| field.fill == fill)
    }

    /// A value of the field's `sent` kind.
    pub fn literal(&self, field: &Field, value: Value) -> Result<String> {
        let array = self.layout.array(field, [value])?;
        Ok(self.dialect.literal(field.stored, print(field.stored, cell(&array, 0)).as_deref()))
    }

    /// What rows that are older than a field hold in it.
    pub fn older_value(&self, field: &Field) -> Result<Option<String>> {
        let mut scratch = Vec::new();
        let value = match field.fill {
            Fill::Deleted => Some(Value::Bool(false)),
            Fill::Data(position) => {
                let text = self.table.columns[position].value_in_older_rows.as_ref();
                let parsed = text.map(|text| Value::parse(field.sent, text.as_bytes(), &mut scratch));
                parsed.transpose().map_err(Error::internal)?
            }
            _ => None,
        };
        value.map(|value| self.literal(field, value)).transpose()
    }

    /// The position in `earlier` of the field at this one.
    pub fn origin(&self, earlier: &Self, position: usize) -> Option<usize> {
        match self.layout.fields.get(position)?.fill {
            Fill::Data(position) => {
                let diff = SchemaDiff::between(&earlier.table, &self.table);
                earlier.table.column_index(diff.predecessor(&self.table.columns[position])?.id)
            }
            fill => earlier.position(fill),
        }
    }

    /// `value` is given each field's position. The columns of `from` are named as those of `q`.
    pub fn select(&self, value: impl Fn(usize) -> String, slice: &str, gone: &str, from: &str) -> String {
        let fields = list((0..self.layout.fields.len()).map(|at| format!("{} AS c{at}", value(at))));
        format!("SELECT {fields}, {slice} AS {SLICE}, {gone} AS {GONE} {from}")
    }

    /// A log as it is.
    pub fn pass(&self, from: &str) -> String {
        self.select(same, &format!("q.{SLICE}"), &format!("q.{GONE}"), from)
    }

    pub fn number(&self, number: i64) -> String {
        self.dialect.cast(&number.to_string(), ColumnKind::Int64)
    }

    /// The rows that the table has now.
    pub fn installed(&self) -> String {
        let (dml, zero) = (self.dml(), self.number(0));
        let column = |at| format!("q.{}", dml.column(at));
        let own = if self.table.is_member() { format!(" WHERE {}", self.is_own(column)) } else { String::new() };
        self.select(column, &zero, &zero, &format!("FROM {} q{own}", dml.name()))
    }

    /// Whether a row is this table's, which in a `mergeInto` not all are. `column` names the one at a position.
    pub fn is_own(&self, column: impl Fn(usize) -> String) -> String {
        let same = |member: String| {
            let source = column(self.table.columns.len() - 1);
            all_equal(
                &*self.dialect,
                [(source, self.dialect.literal(ColumnKind::Text, Some(&member)), ColumnKind::Text)].into_iter(),
            )
        };
        self.table.member_name().map_or("1 = 1".into(), same)
    }

    /// A field of the stage `q`.
    pub fn unstaged(&self, column: &str, position: usize) -> String {
        let kind = self.columns[position].kind;
        if self.dialect.staged(kind) == kind { column.into() } else { self.dialect.parse(column, kind) }
    }

    pub fn staged(&self, stage: &str) -> String {
        let value = |at| self.unstaged(&same(at), at);
        self.select(value, &format!("q.{SLICE}"), &format!("q.{GONE}"), &format!("FROM {stage} q"))
    }

    /// A part of a snapshot, in the present columns. None if its values would not read the same in them.
    pub fn segment(&self, segment: &Segment) -> Result<Option<String>> {
        let earlier = Self::new(&self.dialect, segment.table.clone());
        let mut values = Vec::new();
        for (position, field) in self.layout.fields.iter().enumerate() {
            values.push(match self.origin(&earlier, position).map(|at| (earlier.unstaged(&same(at), at), at)) {
                Some((value, at)) if earlier.columns[at].kind == field.stored => value,
                Some((value, at)) if field.stored.holds(earlier.columns[at].kind) => {
                    self.dialect.cast(&value, field.stored)
                }
                Some(_) => return Ok(None),
                None => self.older_value(field)?.unwrap_or_else(|| self.dialect.literal(field.stored, None)),
            });
        }
        let from = format!("FROM {} q WHERE q.{SLICE} <= {}", self.dialect.table(&segment.name), segment.last);
        Ok(Some(self.select(|at| values[at].clone(), &format!("q.{SLICE}"), &format!("q.{GONE}"), &from)))
    }

    /// Our own columns of a row that this operation has made, and NULL for the source's but `__source`.
    pub fn marks(&self, op: Op, stamp: ChangeMetadata, now: i64) -> Result<Vec<String>> {
        let (member, last) = (self.table.member_name(), Fill::Data(self.table.columns.len().saturating_sub(1)));
        let value = |field: &Field| {
            member.as_deref().filter(|_| field.fill == last).map_or(field.fill.mark(op, stamp, now), Value::Text)
        };
        self.layout.fields.iter().map(|field| self.literal(field, value(field))).collect()
    }

    /// A condition on a row of `q`.
    pub fn is_deleted(&self, deleted: bool) -> String {
        let value = self.dialect.literal(ColumnKind::Bool, Some(if deleted { "t" } else { "f" }));
        self.position(Fill::Deleted).map_or(format!("1 = {}", u8::from(!deleted)), |at| format!("q.c{at} = {value}"))
    }

    pub fn filter(&self, log: &str, condition: &str) -> String {
        self.pass(&format!("FROM ({log}) q WHERE {condition}"))
    }

    /// The last row of each key.
    pub fn latest(&self, log: &str) -> String {
        let window = format!("PARTITION BY {} ORDER BY {}", self.groups(self.key.iter().copied()), self.newest_first());
        self.filter(&format!("SELECT q.*, ROW_NUMBER() OVER ({window}) AS tr_rank FROM ({log}) q"), "q.tr_rank = 1")
    }

    /// Without a key, each row that is gone cancels the oldest equal one.
    pub fn uncancelled(&self, log: &str) -> String {
        let (row, order) = (self.whole_row(), self.position(Fill::Order).unwrap_or_default());
        let counted = format!(
            "SELECT q.*, SUM(q.{GONE}) OVER (PARTITION BY {row}) AS tr_cancelled, \
             ROW_NUMBER() OVER (PARTITION BY {row}, q.{GONE} ORDER BY q.c{order}) AS tr_rank FROM ({log}) q"
        );
        self.filter(&counted, &format!("q.{GONE} = 0 AND q.tr_rank > q.tr_cancelled"))
    }

    /// Counts the rows that are gone more often than they were there.
    pub fn overdrawn(&self, log: &str) -> String {
        let short =
            format!("SELECT 1 AS n FROM ({log}) q GROUP BY {} HAVING SUM(1 - 2 * q.{GONE}) < 0", self.whole_row());
        format!("SELECT count(*) FROM ({short}) q")
    }

    /// Completes the rows of a stage that has [`super::stage::Extra`] with values from the last row of their old key.
    /// A row whose old one is missing is left out.
    pub fn completed(&self, stage: &str, history: &str, carried: &[usize]) -> String {
        let pair = |&at: &usize| (same(at), self.unstaged(&format!("n.o{at}"), at), self.columns[at].kind);
        let value = |at: usize| {
            let sent = self.unstaged(&format!("n.c{at}"), at);
            match carried.iter().position(|&carried| carried == at) {
                Some(flag) => {
                    format!("CASE WHEN substring(n.tr_lacks, {}, 1) = 'y' THEN q.c{at} ELSE {sent} END", flag + 1)
                }
                None => sent,
            }
        };
        let is_gone = match self.table.is_append_only() {
            true => format!("CASE WHEN {} THEN 1 ELSE 0 END", self.is_deleted(true)),
            false => format!("q.{GONE}"),
        };
        let rest = format!(
            ", n.tr_needed AS tr_needed, {is_gone} AS tr_lost, \
             ROW_NUMBER() OVER (PARTITION BY n.tr_row ORDER BY {}) AS tr_rank FROM ({history}) q JOIN {stage} n ON {}",
            self.newest_first(),
            all_equal(&*self.dialect, self.key.iter().map(pair))
        );
        let joined = self.select(value, &format!("n.{SLICE}"), &format!("n.{GONE}"), &rest);
        self.pass(&format!(", q.tr_needed AS tr_needed FROM ({joined}) q WHERE q.tr_rank = 1 AND q.tr_lost = 0"))
    }

    /// Adds the calculated columns to a log, and leaves out its slices.
    pub fn calculated(&self, log: &str) -> String {
        let (dml, fields) = (self.dml(), self.layout.fields.len());
        let value = |at: usize| match at.checked_sub(fields) {
            None => format!("q.{} AS c{at}", dml.column(at)),
            Some(_) => format!("CASE WHEN q.{GONE} = 0 THEN {} END AS c{at}", self.expression(at)),
        };
        let named = list((0..fields).map(|at| format!("q.c{at} AS {}", dml.column(at))));
        format!(
            "SELECT {}, q.{GONE} AS {GONE} FROM (SELECT {named}, q.{GONE} AS {GONE} FROM ({log}) q) q",
            dml.each(value)
        )
    }

    /// Of the calculated column at this position.
    pub fn expression(&self, position: usize) -> String {
        let column = &self.table.shaping.calculated[position - self.layout.fields.len()];
        self.dialect.cast(&format!("({}\n)", column.expression), self.columns[position].kind)
    }

    fn newest_first(&self) -> String {
        format!("q.{SLICE} DESC, coalesce(q.c{}, 0) DESC", self.position(Fill::Order).unwrap_or_default())
    }

    fn whole_row(&self) -> String {
        self.groups((0..self.table.columns.len()).chain(self.position(Fill::Deleted)))
    }

    fn groups(&self, positions: impl Iterator<Item = usize>) -> String {
        groups(&*self.dialect, positions.map(|at| (same(at), self.columns[at].kind)))
    }
}

pub fn same(position: usize) -> String {
    format!("q.c{position}")
}
