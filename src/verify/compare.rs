//! Comparing one table: first by ranges, then row by row in the ranges that differ.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
};

use futures::{Stream, StreamExt, TryStreamExt, stream};

use super::{
    hashed,
    sql::{Hashed, RANGES},
};
use crate::{
    model::{Result, Table, TypeMapping},
    postgres::{Explain, Session, Side},
    source::{Locked, Shaper},
};

/// Bounds memory. Beyond it, a repair reloads the table.
pub const MOST_KEYS: usize = 10_000;

/// The same, where the worker itself sorts the rows of the ranges that differ.
const MOST_SORTED: i64 = 100_000;

/// Each range with its count of rows and the sum of their hashes.
pub(super) type Ranges = BTreeMap<String, (i64, String)>;

/// The text of each of the key's columns.
pub type Key = Vec<Option<String>>;

#[derive(Clone, Debug, Default)]
pub struct Comparison {
    /// In the source.
    pub rows: u64,
    pub differs: bool,
    pub keys: BTreeSet<Key>,
    /// `keys` are all that differ.
    pub complete: bool,
}

pub async fn compare(source: &Locked, target: &Session, shaper: &Shaper) -> Result<Comparison> {
    let table = &*shaper.table;
    let what = format!("compare {}", table.name);
    let by_bits = source.session.version().min(target.version()) < 12;
    if by_bits && table.type_mapping == TypeMapping::Native {
        // Floats inside arrays and geometry print alike only when they are rounded.
        let round = "SET LOCAL extra_float_digits = 0";
        source.session.batch_execute(round).await.doing(Side::Source, &what)?;
        target.batch_execute(round).await.doing(Side::Target, &what)?;
    }
    if !table.shaping.calculated.is_empty() {
        target.batch_execute("SET LOCAL search_path TO DEFAULT").await.doing(Side::Target, &what)?;
    }
    let ours = End {
        session: &source.session,
        table,
        shaper: Some(shaper),
        hashed: Hashed::source(shaper, &source.from, by_bits),
        what: &what,
    };
    let theirs = End { session: target, table, shaper: None, hashed: Hashed::target(table, by_bits), what: &what };

    let (left, right) = tokio::try_join!(ours.ranges(), theirs.ranges())?;
    let differing: BTreeSet<_> =
        left.keys().chain(right.keys()).filter(|&range| left.get(range) != right.get(range)).cloned().collect();
    let rows = left.values().map(|(rows, _)| *rows as u64).sum();
    let mut comparison = Comparison { rows, differs: !differing.is_empty(), ..Comparison::default() };
    if comparison.differs && !table.key.is_empty() {
        // When every range differs, a few keys will do as examples.
        let size = |range| left.get(range).max(right.get(range)).map_or(0, |(rows, _)| *rows);
        let fits = !ours.is_finished_here() || differing.iter().map(size).sum::<i64>() <= MOST_SORTED;
        let complete = differing.len() < RANGES && fits;
        let ranges: Vec<_> = differing.into_iter().take(if complete { RANGES } else { 8 }).collect();
        let (left, right) = tokio::try_join!(ours.rows(&ranges), theirs.rows(&ranges))?;
        comparison.keys = unmatched(left, right).await?;
        comparison.complete = complete && comparison.keys.len() < MOST_KEYS;
    }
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
            None => result.doing(Side::Target, self.what),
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

    async fn rows(&self, ranges: &[String]) -> Result<impl Stream<Item = Result<(String, Key)>>> {
        if self.is_finished_here() {
            return Ok(stream::iter(hashed::rows(self, ranges).await?).map(Ok).left_stream());
        }
        let rows = self.explain(self.session.query_raw(&self.hashed.rows(), [ranges]).await)?;
        Ok(rows.map(|row| self.explain(row.and_then(|row| Ok((row.try_get(0)?, row.try_get(1)?))))).right_stream())
    }
}

/// The keys of the rows that are in only one of two sorted streams.
async fn unmatched(
    left: impl Stream<Item = Result<(String, Key)>>,
    right: impl Stream<Item = Result<(String, Key)>>,
) -> Result<BTreeSet<Key>> {
    let (mut left, mut right, mut keys) = (pin!(left.fuse()), pin!(right.fuse()), BTreeSet::new());
    let (mut one, mut other) = (left.try_next().await?, right.try_next().await?);
    while keys.len() < MOST_KEYS {
        let order = match (&one, &other) {
            (None, None) => break,
            (Some(one), Some(other)) => one.0.cmp(&other.0),
            (one, other) => other.is_some().cmp(&one.is_some()),
        };
        if order.is_le() {
            keys.extend(std::mem::replace(&mut one, left.try_next().await?).filter(|_| order.is_ne()).map(|row| row.1));
        }
        if order.is_ge() {
            keys.extend(
                std::mem::replace(&mut other, right.try_next().await?).filter(|_| order.is_ne()).map(|row| row.1),
            );
        }
    }
    Ok(keys)
}
