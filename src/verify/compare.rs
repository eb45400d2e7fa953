//! Comparing one table: first by ranges, then row by row in the ranges that differ.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
};

use futures::{Stream, StreamExt, TryStreamExt};

use super::sql::{Hashed, RANGES};
use crate::{
    model::{Result, Table, TypeMapping},
    postgres::{Explain, Session, Side},
    source::Locked,
};

/// Bounds memory. Beyond it, a repair reloads the table.
const MOST_KEYS: usize = 10_000;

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

pub async fn compare(source: &Locked, target: &Session, table: &Table) -> Result<Comparison> {
    let what = format!("compare {}", table.name);
    let by_bits = source.session.version().min(target.version()) < 12;
    if by_bits && table.type_mapping == TypeMapping::Native {
        // Floats inside arrays and geometry print alike only when they are rounded.
        let round = "SET LOCAL extra_float_digits = 0";
        source.session.batch_execute(round).await.doing(Side::Source, &what)?;
        target.batch_execute(round).await.doing(Side::Target, &what)?;
    }
    let ours = End {
        session: &source.session,
        side: Side::Source,
        hashed: Hashed::source(table, &source.from, by_bits),
        what: &what,
    };
    let theirs = End { session: target, side: Side::Target, hashed: Hashed::target(table, by_bits), what: &what };

    let (left, right) = tokio::try_join!(ours.ranges(), theirs.ranges())?;
    let differing: BTreeSet<_> =
        left.keys().chain(right.keys()).filter(|&range| left.get(range) != right.get(range)).cloned().collect();
    let rows = left.values().map(|(rows, _)| *rows as u64).sum();
    let mut comparison = Comparison { rows, differs: !differing.is_empty(), ..Comparison::default() };
    if comparison.differs && !table.key.is_empty() {
        // When every range differs, a few keys will do as examples.
        let complete = differing.len() < RANGES;
        let ranges: Vec<_> = differing.into_iter().take(if complete { RANGES } else { 8 }).collect();
        let (left, right) = tokio::try_join!(ours.rows(&ranges), theirs.rows(&ranges))?;
        comparison.keys = unmatched(left, right).await?;
        comparison.complete = complete && comparison.keys.len() < MOST_KEYS;
    }
    Ok(comparison)
}

struct End<'a> {
    session: &'a Session,
    side: Side,
    hashed: Hashed,
    what: &'a str,
}

impl End<'_> {
    async fn ranges(&self) -> Result<BTreeMap<String, (i64, String)>> {
        let rows = self.session.query(&self.hashed.ranges(), &[]).await.doing(self.side, self.what)?;
        let ranges = rows.iter().map(|row| Ok((row.try_get(0)?, (row.try_get(1)?, row.try_get(2)?))));
        ranges.collect::<Result<_, tokio_postgres::Error>>().doing(self.side, self.what)
    }

    async fn rows(&self, ranges: &[String]) -> Result<impl Stream<Item = Result<(String, Key)>>> {
        let rows = self.session.query_raw(&self.hashed.rows(), [ranges]).await.doing(self.side, self.what)?;
        Ok(rows.map(|row| row.and_then(|row| Ok((row.try_get(0)?, row.try_get(1)?))).doing(self.side, self.what)))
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
