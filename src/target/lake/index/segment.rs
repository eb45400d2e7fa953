//! One file of the key index. It holds sorted entries in small compressed pages, followed by a fence for each page: its
//! first key and its end offset.

use std::ops::Range;

use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};
use zstd::bulk::{Compressor, Decompressor};

use crate::{
    model::{Error, Result},
    target::lake::LakeRoot,
};

const PAGE_ENTRIES: usize = 256;
const ENTRY_BYTES: usize = 36;
const FENCE_BYTES: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IndexEntry {
    pub key: u128,
    pub file: u64,
    pub row: u32,
    /// Twice the row's `__transaction_order`, plus one unless its `__deleted` is true. In an `Scd2` table, it is twice the
    /// row's `__valid_to`, or for a current version twice its `__valid_from` plus one.
    pub rank: i64,
}

#[derive(Serialize, Deserialize)]
pub struct Segment {
    pub key: String,
    pub first: u128,
    pub last: u128,
    fences_at: Range<u64>,
    #[serde(skip)]
    pub fences: Vec<(u128, u64)>,
}

/// The methods that read return `None` if the file is missing or damaged.
impl Segment {
    pub async fn write(root: &LakeRoot, folder: &str, entries: &[IndexEntry]) -> Result<Self> {
        let (mut content, mut fences, mut uncompressed) = (Vec::new(), Vec::new(), Vec::new());
        let mut compressor = Compressor::new(1).map_err(Error::internal)?;
        compressor.include_checksum(true).map_err(Error::internal)?;
        for page in entries.chunks(PAGE_ENTRIES) {
            let mut previous = 0;
            uncompressed.clear();
            for entry in page {
                uncompressed.put_u128(entry.key - std::mem::replace(&mut previous, entry.key));
                uncompressed.put_u64(entry.file);
                uncompressed.put_i64(entry.rank);
                uncompressed.put_u32(entry.row);
            }
            content.extend(compressor.compress(&uncompressed).map_err(Error::internal)?);
            fences.put_u128(page[0].key);
            fences.put_u64(content.len() as u64);
        }
        let fences_at = content.len() as u64..(content.len() + fences.len()) as u64;
        content.extend(fences);
        let key = format!("{folder}/{}.keys", uuid::Uuid::new_v4());
        root.store.put(&key, content.into()).await?;
        let [first, last] = [entries.first(), entries.last()].map(|entry| entry.map_or(0, |entry| entry.key));
        Ok(Self { key, first, last, fences_at, fences: Vec::new() })
    }

    pub async fn read_all(&mut self, root: &LakeRoot) -> Result<Option<Vec<IndexEntry>>> {
        if !self.read_fences(root).await? {
            return Ok(None);
        }
        self.read_pages(root, (0..self.fences.len()).collect(), |_| true).await
    }

    /// Returns the entries for `keys`, which must be sorted.
    pub async fn find(&mut self, root: &LakeRoot, keys: &[u128]) -> Result<Option<Vec<IndexEntry>>> {
        let keys = &keys[keys.partition_point(|key| *key < self.first)..keys.partition_point(|key| *key <= self.last)];
        if keys.is_empty() {
            return Ok(Some(Vec::new()));
        }
        if !self.read_fences(root).await? {
            return Ok(None);
        }
        // A key's entries may begin in the page before the first page that starts with that key.
        let may_hold = |&page: &usize| {
            let next = keys.get(keys.partition_point(|key| *key < self.fences[page].0));
            next.is_some_and(|key| self.fences.get(page + 1).is_none_or(|(after, _)| key <= after))
        };
        let pages = (0..self.fences.len()).filter(may_hold).collect();
        let mut rest = keys;
        let is_wanted = move |key| {
            while rest.first().is_some_and(|first| *first < key) {
                rest = &rest[1..];
            }
            rest.first() == Some(&key)
        };
        self.read_pages(root, pages, is_wanted).await
    }

    async fn read_fences(&mut self, root: &LakeRoot) -> Result<bool> {
        if self.fences.is_empty() {
            let read = root.store.get_ranges(&self.key, std::slice::from_ref(&self.fences_at)).await?;
            let bytes = read.and_then(|mut pieces| pieces.pop()).unwrap_or_default();
            self.fences =
                bytes.chunks_exact(FENCE_BYTES).map(|mut fence| (fence.get_u128(), fence.get_u64())).collect();
        }
        Ok(!self.fences.is_empty())
    }

    async fn read_pages(
        &self,
        root: &LakeRoot,
        pages: Vec<usize>,
        mut is_wanted: impl FnMut(u128) -> bool,
    ) -> Result<Option<Vec<IndexEntry>>> {
        let range =
            |page: usize| page.checked_sub(1).map_or(0, |previous| self.fences[previous].1)..self.fences[page].1;
        let ranges: Vec<_> = pages.into_iter().map(range).collect();
        if ranges.iter().any(|range| range.is_empty() || range.end > self.fences_at.start) {
            return Ok(None);
        }
        let Some(pages) = root.store.get_ranges(&self.key, &ranges).await? else { return Ok(None) };
        let (mut entries, mut decompressor) = (Vec::new(), Decompressor::new().map_err(Error::internal)?);
        for page in pages {
            let Ok(uncompressed) = decompressor.decompress(&page, PAGE_ENTRIES * ENTRY_BYTES) else { return Ok(None) };
            let mut key = 0_u128;
            for mut bytes in uncompressed.chunks_exact(ENTRY_BYTES) {
                key = key.wrapping_add(bytes.get_u128());
                if is_wanted(key) {
                    entries.push(IndexEntry {
                        key,
                        file: bytes.get_u64(),
                        rank: bytes.get_i64(),
                        row: bytes.get_u32(),
                    });
                }
            }
        }
        Ok(Some(entries))
    }
}
