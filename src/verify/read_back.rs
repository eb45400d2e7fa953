//! Comparing with a target that cannot hash rows as the source does. Both sides' rows come here, and are hashed alike.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use futures::TryStreamExt;
use roaring::RoaringBitmap;

use super::{
    RANGES,
    comparison::{Comparison, Extras, Group, Key},
};
use crate::{
    model::{ChangeMetadata, ColumnKind, Result, Rows, Table},
    source::snapshot::{RowSet, TableReader},
    target::{Layout, ReadBack, Target},
};

const PAGE_BYTES: usize = 2 << 20;
/// Bounds the memory in which rows are matched one by one.
const MOST_ROWS: u64 = 200_000;

struct Row {
    /// Of its key, or of all of it in a table with none.
    key_hash: u64,
    is_of_source: bool,
    group: Group,
}

#[derive(Clone, Copy, Default)]
struct Range {
    rows: u64,
    /// The sum of the source's hashes, less the target's.
    balance: i128,
}

struct Ends<'a> {
    source: &'a dyn TableReader,
    target: &'a mut dyn Target,
    table: &'a Arc<Table>,
    hasher: RandomState,
}

pub async fn compare(
    source: &dyn TableReader,
    target: &mut dyn Target,
    table: &Arc<Table>,
    extras: Extras,
) -> Result<Comparison> {
    let mut ends = Ends { source, target, table, hasher: RandomState::new() };
    // Kept rows may be in every range, so most are told apart at once. One whose short hash is taken is matched below.
    let source_keys = if extras == Extras::None { RoaringBitmap::new() } else { ends.source_keys().await? };
    let is_kept =
        |row: &Row| !row.is_of_source && extras.allow(row.group.is_adopted) && !source_keys.contains(row.short_hash());
    let (mut comparison, mut ranges) = (Comparison::default(), vec![Range::default(); RANGES]);
    ends.each_row(|row| {
        if is_kept(&row) {
            return comparison.kept += 1;
        }
        comparison.rows += u64::from(row.is_of_source);
        ranges[row.range()].rows += 1;
        ranges[row.range()].balance += if row.is_of_source { row.group.sum } else { -row.group.sum };
    })
    .await?;

    let mut unread = (0..RANGES).filter(|&range| ranges[range].balance != 0).peekable();
    comparison.differs = extras == Extras::None && unread.peek().is_some();
    if comparison.differs && table.key.is_empty() {
        return Ok(comparison);
    }
    while let Some(first) = unread.next() {
        let (mut chosen, mut held) = (BTreeSet::from([first]), ranges[first].rows);
        let mut fits = |range: &usize| {
            held += ranges[*range].rows;
            held <= MOST_ROWS
        };
        chosen.extend(std::iter::from_fn(|| unread.next_if(&mut fits)));
        let mut groups = HashMap::<u64, (Group, Group)>::new();
        ends.each_row(|row| {
            if chosen.contains(&row.range()) && !is_kept(&row) {
                let (source, target) = groups.entry(row.key_hash).or_default();
                if row.is_of_source { source } else { target }.add(row.group);
            }
        })
        .await?;
        groups.into_values().for_each(|(source, target)| comparison.weigh(extras, source, target));
        if comparison.differs {
            break;
        }
    }
    comparison.complete = unread.peek().is_none() && !comparison.is_full() && !table.key.is_empty();
    Ok(comparison)
}

impl Row {
    fn range(&self) -> usize {
        self.key_hash as usize % RANGES
    }

    fn short_hash(&self) -> u32 {
        (self.key_hash >> 32) as u32
    }
}

impl Ends<'_> {
    async fn source_keys(&mut self) -> Result<RoaringBitmap> {
        let (layout, mut keys) = (self.target.read_back(self.table).await?.layout, RoaringBitmap::new());
        self.each_source_row(&layout, |row| keys.extend([row.short_hash()])).await?;
        Ok(keys)
    }

    async fn each_row(&mut self, mut take: impl FnMut(Row)) -> Result<()> {
        let ReadBack { layout, mut pages } = self.target.read_back(self.table).await?;
        let key = self.table.key_indexes();
        while let Some(page) = pages.try_next().await? {
            for mut cells in page {
                let is_adopted = cells.pop().flatten().is_none();
                let mut row = hash_row(&self.hasher, &layout, &key, cells, false);
                row.group.is_adopted = is_adopted;
                take(row);
            }
        }
        self.each_source_row(&layout, take).await
    }

    async fn each_source_row(&mut self, layout: &Layout, mut take: impl FnMut(Row)) -> Result<()> {
        let key = self.table.key_indexes();
        let mut pages = self.source.read(self.table, RowSet::All).await?;
        loop {
            let page = pages.next(PAGE_BYTES).await?;
            let rows = Rows::new(&page.rows.finish()?, &self.table.columns, ChangeMetadata::default())?;
            for cells in layout.texts(rows)? {
                take(hash_row(&self.hasher, layout, &key, cells, true));
            }
            if page.is_last {
                return Ok(());
            }
        }
    }
}

/// `key` holds the positions of the key's columns.
fn hash_row(hasher: &RandomState, layout: &Layout, key: &[usize], mut cells: Key, is_of_source: bool) -> Row {
    // Not every target keeps the sign of a zero.
    for (cell, field) in cells.iter_mut().zip(&layout.fields) {
        if matches!(field.stored, ColumnKind::Float32 | ColumnKind::Float64) && cell.as_deref() == Some("-0") {
            *cell = Some("0".into());
        }
    }
    let (hash, key): (_, Key) = (hasher.hash_one(&cells), key.iter().map(|&at| cells.get(at)?.clone()).collect());
    let key_hash = if key.is_empty() { hash } else { hasher.hash_one(&key) };
    Row { key_hash, is_of_source, group: Group { key, rows: 1, sum: hash.into(), is_adopted: false } }
}
