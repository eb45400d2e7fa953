//! The key index, which maps a key to its file and row. With it, a load reads in proportion to its changes and not to
//! the size of the table.
//!
//! The index only describes data files, which never change, so it does not have to be part of a commit. Entries for
//! files that have left the table are ignored. Files that the index does not cover are read when they are first needed,
//! whoever wrote them. A damaged index is rebuilt.
//!
//! It is stored as a few sorted runs, each at least twice the size of the next.

mod segment;

use std::collections::{BTreeSet, HashSet, VecDeque};

use arrow_array::ArrayRef;
use ring::digest::{SHA256, digest};
pub use segment::IndexEntry;
use segment::Segment;
use serde::{Deserialize, Serialize};

use super::{LakeColumn, LakeRoot, as_rows, run_concurrently};
use crate::model::{ColumnKind, Reason, Result, Value, testing};

const SEGMENT_ENTRIES: usize = 1 << 18;
/// With fewer new entries than this, they stay in memory and are read from their data files again after a restart.
const RECENT_ENTRIES: u64 = 1 << 15;

pub struct KeyIndex {
    root: LakeRoot,
    folder: String,
    saved: SavedIndex,
    is_saved: bool,
    recent: Vec<IndexEntry>,
    recent_files: HashSet<u64>,
    /// The table has `Scd2`, so only the latest versions of a key are ever looked for.
    pub has_versions: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct SavedIndex {
    /// The key columns, followed by the columns from which the rank is computed.
    columns: Vec<LakeColumn>,
    files: BTreeSet<u64>,
    runs: Vec<Run>,
}

#[derive(Default, Serialize, Deserialize)]
struct Run {
    entries: usize,
    segments: Vec<Segment>,
}

impl KeyIndex {
    pub async fn open(root: &LakeRoot, folder: String, columns: &[LakeColumn]) -> Result<Self> {
        let saved = match root.read::<SavedIndex>(&format!("{folder}/runs.json")).await {
            Err(error) if error.reason == Reason::TargetConflict => None,
            read => read?.filter(|saved| saved.columns == columns),
        };
        let saved = saved.unwrap_or(SavedIndex { columns: columns.to_vec(), ..SavedIndex::default() });
        Ok(Self {
            root: root.clone(),
            folder,
            saved,
            is_saved: true,
            recent: Vec::new(),
            recent_files: HashSet::new(),
            has_versions: false,
        })
    }

    pub fn matches(&self, folder: &str, columns: &[LakeColumn]) -> bool {
        self.folder == folder && self.saved.columns == columns
    }

    pub fn covers(&self, file: u64) -> bool {
        self.saved.files.contains(&file) || self.recent_files.contains(&file)
    }

    pub fn memory(&self) -> usize {
        let segments = self.saved.runs.iter().flat_map(|run| &run.segments);
        self.recent.capacity() * size_of::<IndexEntry>()
            + segments.map(|segment| segment.fences.len() * 32).sum::<usize>()
    }

    pub fn retain_files(&mut self, live: &HashSet<u64>) {
        if !self.recent_files.is_subset(live) {
            self.recent_files.retain(|file| live.contains(file));
            self.recent.retain(|entry| live.contains(&entry.file));
        }
    }

    /// Adds some of a file's entries. Call `end_file` after the last of them.
    pub async fn add(&mut self, entries: Vec<IndexEntry>) -> Result<()> {
        self.recent.extend(entries);
        if self.recent.len() >= 2 * SEGMENT_ENTRIES { self.spill().await } else { Ok(()) }
    }

    /// Marks a file as covered. Returns false if the index was damaged and has been reset.
    pub async fn end_file(&mut self, file: u64, live: &HashSet<u64>) -> Result<bool> {
        self.recent_files.insert(file);
        if self.is_saved && (self.recent.len() as u64) < testing::setting("INDEX_ROWS").unwrap_or(RECENT_ENTRIES) {
            return Ok(true);
        }
        self.spill().await?;
        self.saved.files.extend(self.recent_files.drain());
        self.saved.files.retain(|file| live.contains(file));
        while let Some(i) = self.saved.runs.windows(2).rposition(|pair| pair[0].entries < 2 * pair[1].entries) {
            let (older, newer) = (self.saved.runs.remove(i), self.saved.runs.remove(i));
            let Some(merged) = self.merge(older, newer, live).await? else {
                self.reset();
                return Ok(false);
            };
            self.saved.runs.insert(i, merged);
        }
        self.save().await.map(|()| true)
    }

    /// Returns the entries for `keys`, which must be sorted, or `None` if the index was damaged and has been reset.
    pub async fn find(&mut self, keys: &[u128]) -> Result<Option<Vec<IndexEntry>>> {
        let segments = self.saved.runs.iter_mut().flat_map(|run| &mut run.segments);
        let searches = segments.map(|segment| segment.find(&self.root, keys)).collect();
        let Some(found) = run_concurrently(searches).await?.into_iter().collect::<Option<Vec<_>>>() else {
            self.reset();
            return Ok(None);
        };
        let mut found = found.concat();
        found.extend(self.recent.iter().filter(|entry| keys.binary_search(&entry.key).is_ok()));
        // A file that left the table and came back has been indexed twice.
        found.sort_unstable();
        found.dedup();
        Ok(Some(found))
    }

    fn reset(&mut self) {
        self.saved = SavedIndex { columns: std::mem::take(&mut self.saved.columns), ..SavedIndex::default() };
        self.recent = Vec::new();
        self.recent_files = HashSet::new();
        self.is_saved = false;
    }

    async fn spill(&mut self) -> Result<()> {
        let mut entries = std::mem::take(&mut self.recent);
        let mut run = Run::default();
        entries.sort_unstable();
        for entries in entries.chunks(SEGMENT_ENTRIES) {
            self.extend(&mut run, entries).await?;
        }
        if run.entries > 0 {
            self.saved.runs.push(run);
        }
        self.is_saved = false;
        Ok(())
    }

    async fn extend(&self, run: &mut Run, entries: &[IndexEntry]) -> Result<()> {
        let entries = if self.has_versions { &without_older_versions(entries) } else { entries };
        if !entries.is_empty() {
            run.entries += entries.len();
            run.segments.push(Segment::write(&self.root, &self.folder, entries).await?);
        }
        Ok(())
    }

    async fn merge(&self, mut older: Run, newer: Run, live: &HashSet<u64>) -> Result<Option<Run>> {
        // Runs that do not overlap, as with ascending keys, can simply be concatenated.
        if older.segments.last().map(|segment| segment.last) < newer.segments.first().map(|segment| segment.first) {
            older.segments.extend(newer.segments);
            return Ok(Some(Run { entries: older.entries + newer.entries, ..older }));
        }
        let mut sides = [older, newer].map(|run| (run.segments.into_iter(), VecDeque::new()));
        let (mut run, mut entries) = (Run::default(), Vec::new());
        loop {
            for (segments, ahead) in &mut sides {
                while ahead.is_empty()
                    && let Some(mut segment) = segments.next()
                {
                    // The drained buffer is freed before the next one is filled.
                    *ahead = VecDeque::new();
                    let Some(read) = segment.read_all(&self.root).await? else { return Ok(None) };
                    *ahead = read.into_iter().filter(|entry| live.contains(&entry.file)).collect();
                }
            }
            let [(_, left), (_, right)] = &mut sides;
            let from_left = right.front().is_none_or(|right| left.front().is_some_and(|left| left <= right));
            let Some(entry) = (if from_left { left.pop_front() } else { right.pop_front() }) else { break };
            entries.push(entry);
            if entries.len() == SEGMENT_ENTRIES {
                self.extend(&mut run, &std::mem::take(&mut entries)).await?;
            }
        }
        self.extend(&mut run, &entries).await.map(|()| Some(run))
    }

    async fn save(&mut self) -> Result<()> {
        self.root.write(&format!("{}/runs.json", self.folder), &self.saved).await?;
        self.is_saved = true;
        let segments = self.saved.runs.iter().flat_map(|run| &run.segments);
        let needed: HashSet<_> = segments.map(|segment| segment.key.clone()).collect();
        let mut unneeded = self.root.keys(&self.folder).await?;
        unneeded.retain(|key| key.ends_with(".keys") && !needed.contains(key));
        self.root.store.delete(unneeded).await
    }
}

/// Keeps each key's current versions and its last ended one, so that a lookup does not grow with the key's history. The
/// entries must be sorted.
fn without_older_versions(entries: &[IndexEntry]) -> Vec<IndexEntry> {
    let is_current = |entry: &IndexEntry| entry.rank & 1 == 1;
    let mut kept = Vec::new();
    for versions in entries.chunk_by(|one, other| one.key == other.key) {
        let last_ended = versions.iter().filter(|entry| !is_current(entry)).map(|entry| entry.rank).max();
        kept.extend(versions.iter().filter(|entry| is_current(entry) || Some(entry.rank) == last_ended));
    }
    kept
}

fn hash(bytes: &[u8]) -> u128 {
    u128::from_be_bytes(digest(&SHA256, bytes).as_ref().first_chunk().copied().unwrap_or_default())
}

pub fn file_id(key: &str) -> u64 {
    hash(key.as_bytes()) as u64
}

/// Returns each row's index key. A single integer or UUID is used as it is, which keeps adjacent keys together in the
/// index. Any other key is hashed.
pub fn keys_of(columns: &[LakeColumn], arrays: &[ArrayRef]) -> Result<Vec<u128>> {
    let (rows, mut bytes) = (as_rows(arrays)?, Vec::new());
    let number = |number: i64| (i128::from(number) ^ i128::MIN) as u128;
    let key = |row| match (columns, rows.value(0, row)) {
        ([_], Value::Int16(value)) => number(value.into()),
        ([_], Value::Int32(value)) => number(value.into()),
        ([_], Value::Int64(value)) => number(value),
        ([LakeColumn { kind: ColumnKind::Uuid, .. }], Value::Bytes(uuid)) => {
            u128::from_be_bytes(uuid.try_into().unwrap_or_default())
        }
        _ => {
            bytes.clear();
            for index in 0..columns.len() {
                match rows.value(index, row) {
                    // NaN has many bit patterns, which must all hash alike.
                    Value::Float32(float) if float.is_nan() => Value::Text("NaN"),
                    Value::Float64(float) if float.is_nan() => Value::Text("NaN"),
                    value => value,
                }
                .write_key(&mut bytes);
            }
            hash(&bytes)
        }
    };
    Ok((0..rows.len()).map(key).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_keeps_its_current_versions_and_its_last_ended_one() {
        let entries = [(1, 10), (1, 30), (1, 20), (1, 31), (1, 11), (2, 4), (3, 5)];
        let entries = entries.map(|(key, rank)| IndexEntry { key, file: 0, row: 0, rank });
        let kept: Vec<_> = without_older_versions(&entries).iter().map(|entry| (entry.key, entry.rank)).collect();
        assert_eq!(kept, [(1, 30), (1, 31), (1, 11), (2, 4), (3, 5)]);
    }
}
