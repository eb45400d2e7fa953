//! Applies any amount of changes to a base, in bounded memory.
//!
//! Merging one slice of changes after another would read the whole base for each slice. So the base and the changes are
//! both split into buckets by a hash of the key, again and again, until a bucket's changes are few.
//!
//! An update that changes a key may lack a TOAST value, which only the row under the old key has. Such a row stays in
//! its old bucket, and so do its later changes.

use std::{hash::BuildHasher, iter::Peekable, sync::Arc};

use hashbrown::{DefaultHashBuilder, HashMap};

use super::{
    merge::{Selection, merge},
    workspace::{FileWriter, Files, Workspace, key_of, memory_of},
};
use crate::{
    model::{Op, Result, Rows},
    zone::Part,
};

const BUCKETS: usize = 16;
/// The changes of a single key cannot be split, however many they are.
const MAX_DEPTH: u32 = 6;
/// About what it takes to remember the bucket of one moved row.
const MOVED_ROW_BYTES: u64 = 32;

/// Returns the new base. It deletes those of the given files that the fold has written itself.
pub fn apply(workspace: &Workspace, base: Files, changes: Files, selection: &Selection) -> Result<Files> {
    apply_at_depth(workspace, base, changes, selection, 0, u64::MAX)
}

fn apply_at_depth(
    workspace: &Workspace,
    mut base: Files,
    changes: Files,
    selection: &Selection,
    depth: u32,
    parent_bytes: u64,
) -> Result<Files> {
    let (bytes, few) = (memory_of(&changes), 2 * workspace.slice_bytes);
    let has_few_keys = bytes > parent_bytes / 2 && memory_of(&base) <= few;
    let mut changes = changes.into_iter().peekable();
    while changes.peek().is_some() {
        if bytes <= few || has_few_keys || depth == MAX_DEPTH {
            base = merge(workspace, base, read_slice(workspace, &mut changes)?, selection)?;
            continue;
        }
        let mut router = Router::new(workspace);
        let change_buckets = router.split_changes(&mut changes, selection)?;
        let base_buckets = router.split_base(std::mem::take(&mut base))?;
        drop(router);
        for (rows, changes) in base_buckets.into_iter().zip(change_buckets) {
            base.extend(apply_at_depth(workspace, rows, changes, selection, depth + 1, bytes)?);
        }
    }
    Ok(base)
}

fn read_slice(workspace: &Workspace, changes: &mut Peekable<impl Iterator<Item = Arc<Part>>>) -> Result<Vec<Rows>> {
    let (mut slice, mut bytes) = (Vec::new(), 0);
    while let Some(file) = changes.next_if(|file| bytes == 0 || bytes + file.memory <= workspace.slice_bytes) {
        bytes += file.memory;
        slice.push(workspace.read(&file)?);
        workspace.discard(&[file])?;
    }
    Ok(slice)
}

/// Two hashes, so that no two keys have the same.
type KeyHash = (u64, u64);

/// Decides the bucket of each row, for one split.
struct Router<'a> {
    workspace: &'a Workspace<'a>,
    identity: Vec<usize>,
    hashers: [DefaultHashBuilder; 2],
    key: Vec<u8>,
    /// The rows that are not in the bucket of their key.
    moved: HashMap<KeyHash, u8>,
}

impl<'a> Router<'a> {
    fn new(workspace: &'a Workspace) -> Self {
        let (identity, hashers) = (workspace.identity(), Default::default());
        Self { workspace, identity, hashers, key: Vec::new(), moved: HashMap::new() }
    }

    /// Stops early if it has too many moved rows to remember. The remaining changes then need another split.
    fn split_changes(
        &mut self,
        files: &mut impl Iterator<Item = Arc<Part>>,
        selection: &Selection,
    ) -> Result<Vec<Files>> {
        let workspace = self.workspace;
        let mut buckets: Vec<_> = (0..BUCKETS).map(|_| workspace.change_writer(self.file_bytes())).collect();
        for file in files {
            let rows = workspace.read(&file)?;
            let mut selected = (0..rows.len()).filter(|&row| selection.commits.contains(&rows.metadata(row).position));
            while let Some(row) = selected.next() {
                if self.add_change(&mut buckets, &rows, row)? {
                    selected.next();
                }
            }
            workspace.discard(&[file])?;
            if self.moved.len() as u64 * MOVED_ROW_BYTES > workspace.slice_bytes {
                break;
            }
        }
        buckets.into_iter().map(FileWriter::finish).collect()
    }

    /// Returns true if it has added the next row too.
    fn add_change(&mut self, buckets: &mut [FileWriter], rows: &Rows, row: usize) -> Result<bool> {
        let op = rows.op(row);
        if op == Op::Truncate {
            self.moved.clear();
            return buckets.iter_mut().try_for_each(|bucket| bucket.add_change(rows, row, op)).map(|()| false);
        }
        let hash = self.hash(rows, row);
        let bucket = self.bucket_of(hash);
        if !matches!(op, Op::Before | Op::Delete) {
            return buckets[bucket].add_change(rows, row, op).map(|()| false);
        }
        self.moved.remove(&hash);
        let update = row + 1;
        if op == Op::Delete || update == rows.len() || rows.unchanged(update).next().is_none() {
            return buckets[bucket].add_change(rows, row, Op::Delete).map(|()| false);
        }
        let new_hash = self.hash(rows, update);
        let left = self.bucket_of(new_hash);
        if left != bucket {
            buckets[left].add_change(rows, update, Op::Delete)?;
            self.moved.insert(new_hash, bucket as u8);
        }
        buckets[bucket].add_change(rows, row, Op::Before)?;
        buckets[bucket].add_change(rows, update, Op::Update).map(|()| true)
    }

    fn split_base(&mut self, base: Files) -> Result<Vec<Files>> {
        let workspace = self.workspace;
        self.moved = HashMap::new();
        let mut buckets: Vec<_> = (0..BUCKETS).map(|_| workspace.base_writer(self.file_bytes())).collect();
        for file in base {
            let rows = workspace.read(&file)?;
            for row in 0..rows.len() {
                let hash = self.hash(&rows, row);
                buckets[self.bucket_of(hash)].add(|index| rows.value(index, row))?;
            }
            workspace.discard(&[file])?;
        }
        buckets.into_iter().map(FileWriter::finish).collect()
    }

    fn file_bytes(&self) -> u64 {
        self.workspace.slice_bytes / 12
    }

    fn hash(&mut self, rows: &Rows, row: usize) -> KeyHash {
        let key = key_of(rows, row, &self.identity, &mut self.key);
        (self.hashers[0].hash_one(key), self.hashers[1].hash_one(key))
    }

    fn bucket_of(&self, hash: KeyHash) -> usize {
        self.moved.get(&hash).map_or((hash.0 >> 32) as usize % BUCKETS, |&bucket| bucket.into())
    }
}
