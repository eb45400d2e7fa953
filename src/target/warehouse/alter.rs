//! Giving a table that exists the columns that it should have. Columns that users added are left alone. No I/O.

use super::{
    Heading, Session,
    dialect::{Alteration, list},
    diverged,
    form::Form,
    journal::Step,
};
use crate::{
    model::{Column, Error, Reason, Result, SchemaDiff},
    target::reload_plan::{ClearedColumns, ExistingRows},
};

/// Returns the columns of `old` whose values must not reach `new`.
///
/// DDL is not rolled back, so a reload that failed may have left the table with other columns than its checkpoint has.
/// That is why this starts from the columns that the table was last given, and not from the plan's earlier table.
pub fn cleared_columns<'a>(old: &'a Form, new: &'a Form, existing_rows: ExistingRows) -> Vec<&'a Column> {
    let mut cleared = ClearedColumns::between(&old.table, &new.table);
    let diff = SchemaDiff::between(&old.table, &new.table);
    let stays_text = |column: &Column| {
        let index = diff.successor(column).and_then(|later| new.table.column_index(later.id));
        index.is_some_and(|index| new.columns[index].kind.is_text())
    };
    // Clearing a column can mean rebuilding the table, so old hashes stay wherever they need no conversion.
    cleared.unhashed.retain(|column| existing_rows == ExistingRows::Kept && !stays_text(column));
    cleared.all()
}

/// Where a column's values come from.
enum Source {
    Column { from: Heading, cast: bool },
    Value(Option<String>),
}

pub struct Alter<'a> {
    session: &'a Session,
    new: &'a Form,
    /// By position in `new`.
    sources: Vec<Source>,
    dropped: Vec<String>,
    users: Vec<String>,
    existing_rows: ExistingRows,
    touches_key: bool,
    recalculates: bool,
}

impl<'a> Alter<'a> {
    /// `old` is None for a table that this River did not make.
    pub fn new(
        session: &'a Session,
        actual: &[Heading],
        old: Option<&Form>,
        new: &'a Form,
        existing_rows: ExistingRows,
    ) -> Result<Self> {
        let (dialect, key) = (&*session.dialect, new.dml().key);
        let find = |name: &str| actual.iter().find(|column| session.same_name(&column.name, name));
        let cleared = old.map(|old| cleared_columns(old, new, existing_rows)).unwrap_or_default();
        let mut sources = Vec::new();
        for (position, column) in new.columns.iter().enumerate() {
            let (field, sql_type) =
                (new.layout.fields.get(position), dialect.column_type(column.kind, key.contains(&position)));
            let found = match old {
                Some(old) => {
                    let calculated =
                        || (old.layout.fields.len()..old.columns.len()).find(|&at| old.columns[at] == *column);
                    let is_shown = |at: &usize| old.table.columns.get(*at).is_none_or(|was| !cleared.contains(&was));
                    let at = if field.is_some() { new.origin(old, position).filter(is_shown) } else { calculated() };
                    match at.map(|at| (at, find(&old.columns[at].name))) {
                        Some((at, None)) if existing_rows == ExistingRows::Current => {
                            let (table, name) = (&new.table.target, &old.columns[at].name);
                            return Err(diverged(format!("{table} in the target lacks the column {name}")));
                        }
                        Some((at, Some(_))) => {
                            let was = dialect.column_type(old.columns[at].kind, old.dml().key.contains(&at));
                            Some((old.columns[at].clone(), was != sql_type))
                        }
                        _ => None,
                    }
                }
                None => find(&column.name).map(|found| {
                    let same = dialect.type_name(found.kind) == dialect.type_name(column.kind);
                    let cast = !same && !found.kind.holds(column.kind);
                    (Heading::new(&column.name, found.kind), cast)
                }),
            };
            sources.push(match found {
                Some((from, cast)) if !cast || column.kind.holds(from.kind) || existing_rows == ExistingRows::Kept => {
                    Source::Column { from, cast }
                }
                Some(_) if existing_rows == ExistingRows::Current => {
                    return Err(diverged(format!("The column {} of {} changed its type", column.name, new.table.name)));
                }
                _ => Source::Value(field.map(|field| new.older_value(field)).transpose()?.flatten()),
            });
        }
        let named = |name: &str, column: &Heading| session.same_name(&column.name, name);
        let is_read = |name: &str| {
            sources.iter().any(|source| matches!(source, Source::Column { from, .. } if named(name, from)))
        };
        let is_ours =
            |name: &String| old.iter().chain([&new]).flat_map(|form| &form.columns).any(|column| named(name, column));
        let unread =
            actual.iter().map(|column| column.name.clone()).filter(|name| !is_read(name) && !dialect.is_implied(name));
        let (dropped, users) = unread.partition(is_ours);
        let same_key = old.is_some_and(|old| old.dml().key_names() == new.dml().key_names());
        let recalculates = old.is_none_or(|old| old.table.shaping.calculated != new.table.shaping.calculated);
        let mut alter =
            Self { session, new, sources, dropped, users, existing_rows, touches_key: !same_key, recalculates };
        alter.touches_key |= key.iter().any(|&at| !alter.stays(at));
        alter.recalculates |= !(0..new.columns.len()).all(|at| alter.stays(at));
        alter.recalculates &= existing_rows != ExistingRows::Discarded && !new.table.shaping.calculated.is_empty();
        Ok(alter)
    }

    pub fn is_needed(&self) -> bool {
        self.touches_key
            || self.recalculates
            || !self.dropped.is_empty()
            || !(0..self.sources.len()).all(|at| self.stays(at))
    }

    /// Otherwise the table must be made anew from [`Alter::rows`].
    pub fn is_in_place(&self) -> Result<bool> {
        let adds = |at: usize| self.stays(at) || matches!(self.sources[at], Source::Value(_));
        let only_adds = self.dropped.is_empty() && (0..self.sources.len()).all(adds);
        let in_place = self.session.dialect.alters(Alteration { only_adds, touches_key: self.touches_key });
        if in_place || self.users.is_empty() {
            return Ok(in_place);
        }
        let (table, users) = (&self.new.table.target, self.users.join(", "));
        let cause = format!("{table} in the target must be made anew, and would lose the columns {users}");
        Err(Error::new(Reason::TargetConflict, cause, "Drop those columns, or the table."))
    }

    /// The table's rows in the new columns.
    pub fn rows(&self) -> String {
        let (new, dialect) = (self.new, &self.session.dialect);
        let value = |at: usize| match (&self.sources[at], new.columns[at].kind) {
            (Source::Column { from, cast: false }, _) => format!("q.{}", dialect.ident(&from.name)),
            (Source::Column { from, .. }, kind) => dialect.cast(&format!("q.{}", dialect.ident(&from.name)), kind),
            (Source::Value(value), kind) => value.clone().unwrap_or_else(|| dialect.literal(kind, None)),
        };
        let log = new.select(value, &new.number(0), &new.number(0), &format!("FROM {} q", new.dml().name()));
        new.calculated(&log)
    }

    /// A query that fails if a value cannot be converted or calculated. Steps that are pending must not.
    pub fn rehearsal(&self) -> Option<String> {
        let is_computed = |&at: &usize| {
            matches!(self.sources[at], Source::Column { cast: true, .. })
                || self.recalculates && at >= self.new.layout.fields.len()
        };
        let counts = list((0..self.sources.len()).filter(is_computed).map(|at| format!("count(q.c{at}) AS n{at}")));
        (!counts.is_empty()).then(|| format!("SELECT {counts} FROM ({}) q", self.rows()))
    }

    pub fn steps(&self) -> Vec<Step> {
        let (dialect, table) = (&*self.session.dialect, self.new.dml());
        let add = |column: &Heading, at: usize| {
            Step::alone(dialect.add_column(table.name, column, table.key.contains(&at)), Some((&column.name, true)))
        };
        let drop = |name: &str| Step::alone(dialect.drop_column(table.name, name), Some((name, false)));
        let rename =
            |from: &Heading, to: &str| Step::alone(dialect.rename_column(table.name, from, to), Some((to, true)));
        let update = |assignments: Vec<String>| {
            (!assignments.is_empty()).then(|| Step::alone(dialect.update_all(table.name, &list(assignments)), None))
        };
        let (before, after) = if self.touches_key { dialect.reindex(&table) } else { (None, None) };

        let mut steps: Vec<_> = before.map(|sql| Step::alone(sql, None)).into_iter().collect();
        steps.extend(self.dropped.iter().map(|name| drop(name)));
        let (mut later, mut values) = (Vec::new(), Vec::new());
        for (at, column) in table.columns.iter().enumerate().filter(|(at, _)| !self.stays(*at)) {
            let spare = Heading::new(format!("tailrace_{at}"), column.kind);
            let is_taken = |source: &Source| matches!(source, Source::Column { from, .. } if self.session.same_name(&from.name, &column.name));
            match &self.sources[at] {
                Source::Column { from, cast: true } => {
                    let cast = dialect.cast(&dialect.ident(&from.name), column.kind);
                    steps.push(add(&spare, at));
                    steps.extend(update(vec![format!("{} = {cast}", dialect.ident(&spare.name))]));
                    steps.push(drop(&from.name));
                    later.push(rename(&spare, &column.name));
                }
                // Columns may trade their names.
                Source::Column { from, .. } if self.sources.iter().any(is_taken) => {
                    steps.push(rename(from, &spare.name));
                    later.push(rename(&spare, &column.name));
                }
                Source::Column { from, .. } => steps.push(rename(from, &column.name)),
                Source::Value(value) => {
                    later.push(add(column, at));
                    let value = value.as_ref().filter(|_| self.existing_rows != ExistingRows::Discarded);
                    values.extend(value.map(|value| format!("{} = {value}", table.column(at))));
                }
            }
        }
        steps.extend(later);
        steps.extend(update(values));
        let calculated = (self.new.layout.fields.len()..table.columns.len()).filter(|_| self.recalculates);
        steps.extend(update(
            calculated.map(|at| format!("{} = {}", table.column(at), self.new.expression(at))).collect(),
        ));
        steps.extend(after.map(|sql| Step::alone(sql, None)));
        steps
    }

    fn stays(&self, position: usize) -> bool {
        matches!(&self.sources[position], Source::Column { from, cast: false } if from.name == self.new.columns[position].name)
    }
}
