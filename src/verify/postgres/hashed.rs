//! Comparing a table with hashed columns. A hash key never leaves the worker, so the worker finishes each row's hash.

use std::{collections::BTreeMap, pin::pin};

use futures::TryStreamExt;
use ring::digest::{SHA256, digest};

use super::{End, Ranges};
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

/// The positions of the columns that the queries leave to the worker.
pub fn positions(table: &Table) -> impl Iterator<Item = usize> {
    (0..table.columns.len()).filter(|&position| table.shaping.hashing(table.columns[position].id).is_some())
}

pub async fn ranges(end: &End<'_>) -> Result<Ranges> {
    let mut sums = BTreeMap::<String, (i64, i128)>::new();
    each_row(end, |row| {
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

/// `ranges` are in order.
pub async fn groups(end: &End<'_>, ranges: &[String]) -> Result<BTreeMap<String, Group>> {
    let mut groups = BTreeMap::<String, Group>::new();
    each_row(end, |row| {
        if ranges.binary_search(&row.range()).is_ok() {
            let Row { key_hash, row_hash, key, weight, is_adopted } = row;
            let sum = i128::from(weight) * i128::from(row_hash);
            groups.entry(format!("{key_hash:016x}")).or_default().add(Group { key, rows: weight, sum, is_adopted });
        }
    })
    .await?;
    Ok(groups)
}

async fn each_row(end: &End<'_>, mut take: impl FnMut(Row)) -> Result<()> {
    let (table, positions) = (end.table, positions(end.table).collect::<Vec<_>>());
    let parts: Vec<_> =
        positions.iter().map(|&at| table.key.iter().position(|&id| id == table.columns[at].id)).collect();
    let mut rows = pin!(end.explain(end.session.query_raw(&end.hashed.unfinished(), [""; 0]).await)?);
    while let Some(row) = end.explain(rows.try_next().await)? {
        let columns = (|| Ok((row.try_get(0)?, row.try_get(1)?, row.try_get(2)?, row.try_get(3)?, row.try_get(4)?)))();
        let (mut of_key, mut of_row, mut key, weight, values): (String, String, Key, i64, Key) =
            end.explain(columns)?;
        for ((&position, part), value) in positions.iter().zip(&parts).zip(values) {
            let hash = match end.shaper {
                Some(shaper) => value.and_then(|text| shaper.hashers.hash(position, text.as_bytes())),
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
        take(Row { key_hash, row_hash, key, weight, is_adopted: end.explain(row.try_get(5))? });
    }
    Ok(())
}

fn number(text: &str) -> u64 {
    digest(&SHA256, text.as_bytes()).as_ref().first_chunk().copied().map_or(0, u64::from_be_bytes)
}
