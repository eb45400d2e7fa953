//! Compares a table that has hashed columns. The worker finishes each hash, because a hash key never leaves it.

use std::{collections::BTreeMap, pin::pin};

use futures::TryStreamExt;
use ring::digest::{SHA256, digest};

use super::{ComparedSide, Ranges};
use crate::{
    model::{Result, Table},
    verify::comparison::{Group, Key},
};

struct Row {
    key_hash: u64,
    row_hash: u64,
    key: Key,
    weight: i64,
    is_adopted: bool,
}

impl Row {
    fn range(&self) -> String {
        format!("{:03x}", self.key_hash >> 52)
    }
}

/// The indexes of the columns that have a `hash` rule.
pub fn hashed_indexes(table: &Table) -> impl Iterator<Item = usize> {
    (0..table.columns.len()).filter(|&index| table.shaping.hashing(table.columns[index].id).is_some())
}

pub async fn ranges(side: &ComparedSide<'_>) -> Result<Ranges> {
    let mut sums = BTreeMap::<String, (i64, i128)>::new();
    each_row(side, |row| {
        let (rows, sum) = sums.entry(row.range()).or_default();
        *rows += row.weight;
        *sum += i128::from(row.weight) * i128::from(row.row_hash);
    })
    .await?;
    Ok(sums
        .into_iter()
        .filter(|(_, sums)| *sums != (0, 0))
        .map(|(range, (rows, sum))| (range, (rows, sum.to_string())))
        .collect())
}

/// `ranges` must be sorted.
pub async fn groups(side: &ComparedSide<'_>, ranges: &[String]) -> Result<BTreeMap<String, Group>> {
    let mut groups = BTreeMap::<String, Group>::new();
    each_row(side, |row| {
        if ranges.binary_search(&row.range()).is_ok() {
            let Row { key_hash, row_hash, key, weight, is_adopted } = row;
            let sum = i128::from(weight) * i128::from(row_hash);
            groups.entry(format!("{key_hash:016x}")).or_default().add(Group { key, rows: weight, sum, is_adopted });
        }
    })
    .await?;
    Ok(groups)
}

async fn each_row(side: &ComparedSide<'_>, mut take: impl FnMut(Row)) -> Result<()> {
    let (table, hashed_indexes) = (side.table, hashed_indexes(side.table).collect::<Vec<_>>());
    let parts: Vec<_> =
        hashed_indexes.iter().map(|&at| table.key.iter().position(|&id| id == table.columns[at].id)).collect();
    let mut rows = pin!(side.explain(side.session.query_raw(&side.hashed.unfinished(), [""; 0]).await)?);
    while let Some(row) = side.explain(rows.try_next().await)? {
        let columns = (|| Ok((row.try_get(0)?, row.try_get(1)?, row.try_get(2)?, row.try_get(3)?, row.try_get(4)?)))();
        let (mut of_key, mut of_row, mut key, weight, values): (String, String, Key, i64, Key) =
            side.explain(columns)?;
        for ((&index, part), value) in hashed_indexes.iter().zip(&parts).zip(values) {
            let hash = match side.shaper {
                Some(shaper) => value.and_then(|text| shaper.hashers.hash(index, text.as_bytes())),
                None => value,
            };
            let text = format!("{hash:?}");
            of_row += &text;
            if let Some(part) = part.and_then(|part| key.get_mut(part)) {
                of_key += &text;
                *part = hash;
            }
        }
        let row_hash = number(&of_row);
        let key_hash = if key.is_empty() { row_hash } else { number(&of_key) };
        take(Row { key_hash, row_hash, key, weight, is_adopted: side.explain(row.try_get(5))? });
    }
    Ok(())
}

fn number(text: &str) -> u64 {
    digest(&SHA256, text.as_bytes()).as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes)
}
