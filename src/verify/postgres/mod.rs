//! Comparing one table: first by ranges, then row by row in the ranges that differ.

mod hashed;
mod sql;

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
};

use futures::{Stream, StreamExt, TryStreamExt, stream};

use self::sql::Hashed;
use super::{
    RANGES,
    comparison::{Comparison, Extras, Group},
};
use crate::{
    model::{Result, Table, TypeMapping},
    postgres::{Session, Side, SqlContext},
    source::postgres::{LockedTable, Shaper},
    target::Definition,
};

/// Bounds memory where the worker itself sorts the rows of the ranges that differ.
const MOST_SORTED: i64 = 100_000;

/// Each range with its count of rows and the sum of their hashes.
pub(super) type Ranges = BTreeMap<String, (i64, String)>;

/// Begins the transaction in which all of the target's tables are compared.
pub async fn take_snapshot(target: &Session) -> Result<()> {
    let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT; SAVEPOINT compared";
    target.batch_execute(begin).await.context(Side::Target, "take a snapshot")
}

/// Call it after each table. Going back to the savepoint releases the table's lock, and clears any error.
pub async fn release_table(target: &Session) -> Result<()> {
    target.batch_execute("ROLLBACK TO compared").await.context(Side::Target, "compare")
}

pub async fn compare(source: &LockedTable, target: &Session, shaper: &Shaper, extras: Extras) -> Result<Comparison> {
    let table = &*shaper.table;
    let what = format!("compare {}", table.name);
    let by_bits = source.session.version().min(target.version()) < 12;
    if by_bits && table.type_mapping == TypeMapping::Native {
        // Floats inside arrays and geometry print alike only when they are rounded.
        let round = "SET LOCAL extra_float_digits = 0";
        source.session.batch_execute(round).await.context(Side::Source, &what)?;
        target.batch_execute(round).await.context(Side::Target, &what)?;
    }
    if !table.shaping.calculated.is_empty() {
        target.batch_execute("SET LOCAL search_path TO DEFAULT").await.context(Side::Target, &what)?;
    }
    let ours = End {
        session: &source.session,
        table,
        shaper: Some(shaper),
        hashed: Hashed::source(shaper, &source.from, by_bits),
        what: &what,
    };
    let definition = Definition::read(target, &table.target).await.context(Side::Target, &what)?;
    let theirs = End {
        session: target,
        table,
        shaper: None,
        hashed: Hashed::target(table, &definition.rows, by_bits),
        what: &what,
    };

    let (left, right) = tokio::try_join!(ours.ranges(), theirs.ranges())?;
    let differing: BTreeSet<_> =
        left.keys().chain(right.keys()).filter(|&range| left.get(range) != right.get(range)).cloned().collect();
    let rows = left.values().map(|(rows, _)| *rows as u64).sum();
    let mut comparison =
        Comparison { rows, differs: !differing.is_empty() && extras == Extras::None, ..Comparison::default() };
    if comparison.differs && table.key.is_empty() {
        return Ok(comparison);
    }
    let size = |range: &String| left.get(range).max(right.get(range)).map_or(0, |(rows, _)| *rows);
    let room = if ours.is_finished_here() { MOST_SORTED } else { i64::MAX };
    // When every range differs, a few keys will do as examples, unless it may be that none is a difference.
    let is_hopeless =
        comparison.differs && (differing.len() == RANGES || differing.iter().map(size).sum::<i64>() > room);
    let mut unread = differing.into_iter().take(if is_hopeless { 8 } else { RANGES }).peekable();
    while !comparison.is_full()
        && let Some(first) = unread.next()
    {
        let mut held = size(&first);
        let mut fits = |range: &String| {
            held += size(range);
            held <= room
        };
        let mut ranges = vec![first];
        ranges.extend(std::iter::from_fn(|| unread.next_if(&mut fits)));
        let (left, right) = tokio::try_join!(ours.groups(&ranges), theirs.groups(&ranges))?;
        weigh_all(&mut comparison, extras, left, right).await?;
    }
    comparison.complete = !is_hopeless && !comparison.is_full() && !table.key.is_empty();
    Ok(comparison)
}

pub(super) struct End<'a> {
    pub session: &'a Session,
    pub table: &'a Table,
    /// At the source.
    pub shaper: Option<&'a Shaper>,
    pub hashed: Hashed,
    what: &'a str,
}

impl End<'_> {
    pub fn explain<T>(&self, result: Result<T, tokio_postgres::Error>) -> Result<T> {
        match self.shaper {
            Some(shaper) => shaper.explain(result, self.what),
            None => result.context(Side::Target, self.what),
        }
    }

    fn is_finished_here(&self) -> bool {
        hashed::positions(self.table).next().is_some()
    }

    async fn ranges(&self) -> Result<Ranges> {
        if self.is_finished_here() {
            return hashed::ranges(self).await;
        }
        let rows = self.explain(self.session.query(&self.hashed.ranges(), &[]).await)?;
        self.explain(rows.iter().map(|row| Ok((row.try_get(0)?, (row.try_get(1)?, row.try_get(2)?)))).collect())
    }

    async fn groups(&self, ranges: &[String]) -> Result<impl Stream<Item = Result<(String, Group)>>> {
        if self.is_finished_here() {
            return Ok(stream::iter(hashed::groups(self, ranges).await?).map(Ok).left_stream());
        }
        let group = |row: tokio_postgres::Row| {
            let sum = i128::from(row.try_get::<_, i64>(2)?);
            Ok((
                row.try_get(0)?,
                Group { rows: row.try_get(1)?, sum, key: row.try_get(3)?, is_adopted: row.try_get(4)? },
            ))
        };
        let rows = self.explain(self.session.query_raw(&self.hashed.groups(), [ranges]).await)?;
        Ok(rows.map(move |row| self.explain(row.and_then(group))).right_stream())
    }
}

/// Both streams are sorted by the hashes of their keys.
async fn weigh_all(
    comparison: &mut Comparison,
    extras: Extras,
    source: impl Stream<Item = Result<(String, Group)>>,
    target: impl Stream<Item = Result<(String, Group)>>,
) -> Result<()> {
    let (mut source, mut target) = (pin!(source.fuse()), pin!(target.fuse()));
    let (mut one, mut other) = (source.try_next().await?, target.try_next().await?);
    while !comparison.is_full() {
        let order = match (&one, &other) {
            (None, None) => break,
            (Some(one), Some(other)) => one.0.cmp(&other.0),
            (one, other) => other.is_some().cmp(&one.is_some()),
        };
        let of_source = if order.is_le() { std::mem::replace(&mut one, source.try_next().await?) } else { None };
        let of_target = if order.is_ge() { std::mem::replace(&mut other, target.try_next().await?) } else { None };
        comparison.weigh(extras, of_source.unwrap_or_default().1, of_target.unwrap_or_default().1);
    }
    Ok(())
}
