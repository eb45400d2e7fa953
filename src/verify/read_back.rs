//! Compares a table with a target that cannot hash rows as the source does. The worker reads and hashes both sides.

use std::{
    collections::{BTreeSet, HashMap},
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use futures::TryStreamExt;
use roaring::RoaringBitmap;

use super::{
    RANGES,
    comparison::{AllowedExtraRows, Comparison, Group, Key, is_negative_zero},
};
use crate::{
    model::{ChangeMetadata, Result, Rows, Table},
    source::snapshot::{RowSet, TableReader},
    target::{Layout, ReadBack, Target},
};

const PAGE_BYTES: usize = 2 << 20;
/// Bounds the memory in which rows are matched one by one.
const MAX_ROWS: u64 = 200_000;

struct Row {
    /// The hash of its key, or of the whole row if the table has no key.
    key_hash: u64,
    is_of_source: bool,
    group: Group,
}

#[derive(Clone, Copy, Default)]
struct Range {
    rows: u64,
    /// The sum of the source's row hashes minus the sum of the target's.
    balance: i128,
}

struct BothSides<'a> {
    source: &'a dyn TableReader,
    target: &'a mut dyn Target,
    table: &'a Arc<Table>,
    hasher: RandomState,
}

pub async fn compare(
    source: &dyn TableReader,
    target: &mut dyn Target,
    table: &Arc<Table>,
    extras: AllowedExtraRows,
) -> Result<Comparison> {
    let mut sides = BothSides { source, target, table, hasher: RandomState::new() };
    // Rows that the target rightly keeps may be in every range, so a set of short key hashes rules most of them out at
    // once. One whose short hash collides with a source key is matched exactly below.
    let source_keys = if extras == AllowedExtraRows::None { RoaringBitmap::new() } else { sides.source_keys().await? };
    let is_kept =
        |row: &Row| !row.is_of_source && extras.allow(row.group.is_adopted) && !source_keys.contains(row.short_hash());
    let (mut comparison, mut ranges) = (Comparison::default(), vec![Range::default(); RANGES]);
    sides
        .each_row(|row| {
            if is_kept(&row) {
                comparison.kept += 1;
                return;
            }
            comparison.rows += u64::from(row.is_of_source);
            ranges[row.range()].rows += 1;
            ranges[row.range()].balance += if row.is_of_source { row.group.sum } else { -row.group.sum };
        })
        .await?;

    let mut unread = (0..RANGES).filter(|&range| ranges[range].balance != 0).peekable();
    comparison.differs = extras == AllowedExtraRows::None && unread.peek().is_some();
    if comparison.differs && table.key.is_empty() {
        return Ok(comparison);
    }
    while let Some(first) = unread.next() {
        let mut chosen = BTreeSet::from([first]);
        let mut rows_held = ranges[first].rows;
        while let Some(range) = unread.next_if(|&range| rows_held + ranges[range].rows <= MAX_ROWS) {
            rows_held += ranges[range].rows;
            chosen.insert(range);
        }
        let mut groups = HashMap::<u64, (Group, Group)>::new();
        sides
            .each_row(|row| {
                if chosen.contains(&row.range()) && !is_kept(&row) {
                    let (source, target) = groups.entry(row.key_hash).or_default();
                    let group = if row.is_of_source { source } else { target };
                    group.add(row.group);
                }
            })
            .await?;
        groups.into_values().for_each(|(source, target)| comparison.compare_groups(extras, source, target));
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

impl BothSides<'_> {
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
            for cells in layout.print_rows(rows)? {
                take(hash_row(&self.hasher, layout, &key, cells, true));
            }
            if page.is_last {
                return Ok(());
            }
        }
    }
}

/// `key` holds the indexes of the key's columns.
fn hash_row(hasher: &RandomState, layout: &Layout, key: &[usize], mut cells: Key, is_of_source: bool) -> Row {
    for (cell, field) in cells.iter_mut().zip(&layout.fields) {
        if is_negative_zero(field.target_kind, cell.as_deref()) {
            *cell = Some("0".into());
        }
    }
    let (hash, key): (_, Key) = (hasher.hash_one(&cells), key.iter().map(|&at| cells.get(at)?.clone()).collect());
    let key_hash = if key.is_empty() { hash } else { hasher.hash_one(&key) };
    Row { key_hash, is_of_source, group: Group { key, rows: 1, sum: hash.into(), is_adopted: false } }
}
