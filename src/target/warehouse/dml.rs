//! The statements that change a table's rows. No I/O.
//!
//! `rows` is a query with a column `c0`, `c1`, ... for each of the table's, and with [`GONE`] where keys are matched.

use super::{Dialect, Heading, dialect::list};
use crate::model::{ColumnKind, MergeMethod, TableName};

/// 1 in a row that removes its key, and otherwise 0.
pub const GONE: &str = "tr_gone";
/// The same in a table whose engine replaces rows.
pub const TOMBSTONE: &str = "__gone";

pub struct Dml<'a> {
    pub dialect: &'a dyn Dialect,
    pub name: &'a TableName,
    pub columns: &'a [Heading],
    /// Empty unless a key has one row at most.
    pub key: &'a [usize],
}

impl Dml<'_> {
    pub fn name(&self) -> String {
        self.dialect.table(self.name)
    }

    pub fn column(&self, position: usize) -> String {
        self.dialect.ident(&self.columns[position].name)
    }

    pub fn names(&self) -> String {
        self.each(|at| self.column(at))
    }

    pub fn key_names(&self) -> String {
        list(self.key.iter().map(|&at| self.column(at)))
    }

    pub fn values(&self) -> String {
        self.each(|at| format!("tr_new.c{at}"))
    }

    pub fn each(&self, text: impl Fn(usize) -> String) -> String {
        list((0..self.columns.len()).map(text))
    }

    pub fn definitions(&self) -> String {
        let sql_type = |at: usize| self.dialect.column_type(self.columns[at].kind, self.key.contains(&at));
        self.each(|at| format!("{} {}", self.column(at), sql_type(at)))
    }

    /// The rows under the table's own column names.
    pub fn named(&self, rows: &str) -> String {
        format!("SELECT {} FROM ({rows}) tr_new", self.each(|at| format!("tr_new.c{at} AS {}", self.column(at))))
    }

    /// A `WHERE` may follow.
    pub fn insert(&self, rows: &str) -> String {
        format!("INSERT INTO {} ({}) SELECT {} FROM ({rows}) tr_new", self.name(), self.names(), self.values())
    }

    /// With `SwitchMerge`, see [`Dml::merged`].
    pub fn upsert(&self, method: MergeMethod, rows: &str) -> Vec<String> {
        let (name, names, values) = (self.name(), self.names(), self.values());
        match method {
            MergeMethod::InsertOnConflict => {
                vec![format!(
                    "INSERT INTO {name} ({names}, {TOMBSTONE}) SELECT {values}, tr_new.{GONE} FROM ({rows}) tr_new"
                )]
            }
            MergeMethod::DeleteInsert => {
                let same_key = self.same_key(&self.dialect.ident(&self.name.name));
                vec![
                    format!("DELETE FROM {name} WHERE EXISTS (SELECT 1 FROM ({rows}) tr_new WHERE {same_key})"),
                    format!("{} WHERE tr_new.{GONE} = 0", self.insert(rows)),
                ]
            }
            MergeMethod::Merge | MergeMethod::SwitchMerge => {
                let others = (0..self.columns.len()).filter(|at| !self.key.contains(at));
                let update = match list(others.map(|at| format!("{} = tr_new.c{at}", self.column(at)))) {
                    nothing if nothing.is_empty() => nothing,
                    assignments => format!("WHEN MATCHED THEN UPDATE SET {assignments} "),
                };
                vec![format!(
                    "MERGE INTO {name} AS tr_old USING ({rows}) AS tr_new ON {} \
                     WHEN MATCHED AND tr_new.{GONE} = 1 THEN DELETE {update}\
                     WHEN NOT MATCHED AND tr_new.{GONE} = 0 THEN INSERT ({names}) VALUES ({values}){}",
                    self.same_key("tr_old"),
                    self.dialect.terminator()
                )]
            }
        }
    }

    /// A query for the new rows, and the old ones that they do not replace.
    pub fn merged(&self, rows: &str) -> String {
        let marked = |position: usize| format!("tr_new.c{position} AS c{position}");
        let old = self.each(|at| format!("tr_old.{} AS c{at}", self.column(at)));
        let (key, all) = (self.key.iter().map(|&at| (format!("q.c{at}"), self.columns[at].kind)), self.each(marked));
        format!(
            "SELECT {all} FROM (SELECT q.*, ROW_NUMBER() OVER (PARTITION BY {} ORDER BY q.tr_age) AS tr_rank FROM (\
             SELECT {all}, tr_new.{GONE} AS {GONE}, 0 AS tr_age FROM ({rows}) tr_new UNION ALL \
             SELECT {old}, 0 AS {GONE}, 1 AS tr_age FROM {} tr_old) q) tr_new \
             WHERE tr_new.tr_rank = 1 AND tr_new.{GONE} = 0",
            groups(self.dialect, key),
            self.name()
        )
    }

    fn same_key(&self, old: &str) -> String {
        let pair = |&at: &usize| (format!("{old}.{}", self.column(at)), format!("tr_new.c{at}"), self.columns[at].kind);
        all_equal(self.dialect, self.key.iter().map(pair))
    }
}

pub fn all_equal(dialect: &dyn Dialect, pairs: impl Iterator<Item = (String, String, ColumnKind)>) -> String {
    let equal = |(left, right, kind): (String, String, ColumnKind)| {
        match dialect.comparable(&left, kind).zip(dialect.comparable(&right, kind)) {
            // The plain comparison is for the index.
            Some((exact, other)) if kind == ColumnKind::Text => format!("{left} = {right} AND {exact} = {other}"),
            Some((exact, other)) => format!("{exact} = {other}"),
            None => format!("{left} = {right}"),
        }
    };
    pairs.map(equal).collect::<Vec<_>>().join(" AND ")
}

pub fn groups(dialect: &dyn Dialect, values: impl Iterator<Item = (String, ColumnKind)>) -> String {
    list(values.map(|(value, kind)| dialect.comparable(&value, kind).unwrap_or(value)))
}
