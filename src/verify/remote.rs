//! Comparing with a target that cannot hash rows as the source does. Both sides' rows come here, and are hashed alike.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, RandomState},
    pin::pin,
};

use futures::TryStreamExt;

use super::{Comparison, Key, compare::MOST_KEYS, sql::RANGES};
use crate::{
    model::{Kind, Result, Rows, RowsBuilder, Stamp},
    source::{Locked, Reader, Shaper},
    target::{ReadBack, Target},
};

const PAGE_BYTES: usize = 2 << 20;
/// Bounds the memory in which rows are matched one by one.
const MOST_ROWS: u64 = 200_000;

struct Row {
    range: usize,
    hash: u64,
    key: Key,
    /// 1 in the source, and -1 in the target.
    weight: i64,
}

#[derive(Clone, Copy, Default)]
struct Range {
    rows: u64,
    /// Of the rows' weighted hashes.
    sum: i128,
}

pub async fn compare(source: &Locked, target: &mut dyn Target, shaper: &Shaper) -> Result<Comparison> {
    let (hasher, mut ranges, mut rows) = (RandomState::new(), vec![Range::default(); RANGES], 0);
    each_row(source, target, shaper, &hasher, |row| {
        rows += u64::from(row.weight > 0);
        ranges[row.range].rows += 1;
        ranges[row.range].sum += i128::from(row.weight) * i128::from(row.hash);
    })
    .await?;
    let differing: Vec<_> = (0..RANGES).filter(|&range| ranges[range].sum != 0).collect();
    let mut comparison = Comparison { rows, differs: !differing.is_empty(), ..Comparison::default() };
    if !comparison.differs || shaper.table.key.is_empty() {
        return Ok(comparison);
    }

    let mut held = 0;
    let fits = |range: &&usize| {
        held += ranges[**range].rows;
        held <= MOST_ROWS
    };
    let chosen: BTreeSet<_> = differing.iter().take_while(fits).chain(differing.first()).collect();
    let mut balances = HashMap::<u64, (i64, Key)>::new();
    each_row(source, target, shaper, &hasher, |row| {
        if chosen.contains(&row.range) {
            balances.entry(row.hash).or_insert((0, row.key)).0 += row.weight;
        }
    })
    .await?;
    let unmatched = balances.into_values().filter(|(balance, _)| *balance != 0);
    comparison.keys = unmatched.map(|(_, key)| key).take(MOST_KEYS).collect();
    comparison.complete = chosen.len() == differing.len() && comparison.keys.len() < MOST_KEYS / 2;
    Ok(comparison)
}

async fn each_row(
    source: &Locked,
    target: &mut dyn Target,
    shaper: &Shaper,
    hasher: &RandomState,
    mut take: impl FnMut(Row),
) -> Result<()> {
    let (table, ReadBack { layout, mut pages }) = (&shaper.table, target.read_back(&shaper.table).await?);
    let key = table.key_positions();
    let mut take_page = |page: Vec<Key>, weight| {
        for mut cells in page {
            // Not every target keeps the sign of a zero.
            for (cell, field) in cells.iter_mut().zip(&layout.fields) {
                if matches!(field.stored, Kind::Float32 | Kind::Float64) && cell.as_deref() == Some("-0") {
                    *cell = Some("0".into());
                }
            }
            let (hash, key): (_, Key) =
                (hasher.hash_one(&cells), key.iter().map(|&at| cells.get(at)?.clone()).collect());
            let place = if key.is_empty() { hash } else { hasher.hash_one(&key) };
            take(Row { range: place as usize % RANGES, hash, key, weight });
        }
    };
    while let Some(page) = pages.try_next().await? {
        take_page(page, -1);
    }

    let what = format!("compare {}", table.name);
    let select = format!("SELECT {} FROM {} WHERE {}", shaper.select_list(), source.from, shaper.filter());
    let mut rows = pin!(shaper.explain(source.session.query_raw(&select, [""; 0]).await, &what)?);
    let (mut page, mut scratch) = (RowsBuilder::plain(&table.columns), Vec::new());
    loop {
        let row = shaper.explain(rows.try_next().await, &what)?;
        if let Some(row) = &row {
            shaper.push(&mut page, &mut scratch, Reader::fields(row))?;
            page.end_row();
        }
        if row.is_none() || page.bytes() >= PAGE_BYTES {
            let full = std::mem::replace(&mut page, RowsBuilder::plain(&table.columns)).finish()?;
            take_page(layout.texts(Rows::new(&full, &table.columns, Stamp::default())?)?, 1);
        }
        if row.is_none() {
            return Ok(());
        }
    }
}
