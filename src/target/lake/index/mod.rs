//! Which file and row holds a key, so that a load reads in proportion to its changes and not to the table.
//!
//! The index states facts about files, which never change. So it needs no part in a commit: entries of files that the
//! table has lost are passed over, files that it lacks are read when they are first needed, whoever wrote them, and
//! if it is damaged it is built again. It is a few sorted runs, each at least twice the size of the next.

mod segment;

use std::collections::{BTreeSet, HashSet, VecDeque};

use arrow_array::ArrayRef;
use ring::digest::{SHA256, digest};
pub use segment::Entry;
use segment::Segment;
use serde::{Deserialize, Serialize};

use super::{Site, Stored, together, view};
use crate::model::{ColumnKind, Reason, Result, Value, testing};

const SEGMENT_ENTRIES: usize = 1 << 18;
/// Fewer are kept only in memory, and read from their files again after a restart.
const RECENT_ENTRIES: u64 = 1 << 15;

pub struct Index {
    site: Site,
    folder: String,
    saved: Saved,
    is_saved: bool,
    recent: Vec<Entry>,
    recent_files: HashSet<u64>,
}

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    /// Those of the key, and those of the rank.
    columns: Vec<Stored>,
    files: BTreeSet<u64>,
    runs: Vec<Run>,
}

#[derive(Default, Serialize, Deserialize)]
struct Run {
    entries: usize,
    segments: Vec<Segment>,
}

impl Index {
    pub async fn open(site: &Site, folder: String, columns: &[Stored]) -> Result<Self> {
        let saved = match site.read::<Saved>(&format!("{folder}/runs.json")).await {
            Err(error) if error.reason == Reason::TargetConflict => None,
            read => read?.filter(|saved| saved.columns == columns),
        };
        let saved = saved.unwrap_or(Saved { columns: columns.to_vec(), ..Saved::default() });
        Ok(Self { site: site.clone(), folder, saved, is_saved: true, recent: Vec::new(), recent_files: HashSet::new() })
    }

    pub fn is(&self, folder: &str, columns: &[Stored]) -> bool {
        self.folder == folder && self.saved.columns == columns
    }

    pub fn covers(&self, file: u64) -> bool {
        self.saved.files.contains(&file) || self.recent_files.contains(&file)
    }

    pub fn memory(&self) -> usize {
        let segments = self.saved.runs.iter().flat_map(|run| &run.segments);
        self.recent.capacity() * size_of::<Entry>() + segments.map(|segment| segment.fences.len() * 32).sum::<usize>()
    }

    pub fn forget_all_but(&mut self, live: &HashSet<u64>) {
        if !self.recent_files.is_subset(live) {
            self.recent_files.retain(|file| live.contains(file));
            self.recent.retain(|entry| live.contains(&entry.file));
        }
    }

    /// Takes some of a file's entries. `end_file` must follow the last.
    pub async fn add(&mut self, entries: Vec<Entry>) -> Result<()> {
        self.recent.extend(entries);
        if self.recent.len() >= 2 * SEGMENT_ENTRIES { self.spill().await } else { Ok(()) }
    }

    /// False if the index was found damaged, and is now empty.
    pub async fn end_file(&mut self, file: u64, live: &HashSet<u64>) -> Result<bool> {
        self.recent_files.insert(file);
        if self.is_saved && (self.recent.len() as u64) < testing::setting("INDEX_ROWS").unwrap_or(RECENT_ENTRIES) {
            return Ok(true);
        }
        self.spill().await?;
        self.saved.files.extend(self.recent_files.drain());
        self.saved.files.retain(|file| live.contains(file));
        while let Some(at) = self.saved.runs.windows(2).rposition(|pair| pair[0].entries < 2 * pair[1].entries) {
            let (older, newer) = (self.saved.runs.remove(at), self.saved.runs.remove(at));
            let Some(merged) = self.merge(older, newer, live).await? else { return Ok(self.start_over()) };
            self.saved.runs.insert(at, merged);
        }
        self.save().await.map(|()| true)
    }

    /// `keys` are sorted. None if the index was found damaged, and is now empty.
    pub async fn find(&mut self, keys: &[u128]) -> Result<Option<Vec<Entry>>> {
        let segments = self.saved.runs.iter_mut().flat_map(|run| &mut run.segments);
        let searches = segments.map(|segment| segment.find(&self.site, keys)).collect();
        let Some(found) = together(searches).await?.into_iter().collect::<Option<Vec<_>>>() else {
            self.start_over();
            return Ok(None);
        };
        let mut found = found.concat();
        found.extend(self.recent.iter().filter(|entry| keys.binary_search(&entry.key).is_ok()));
        // A file that left the table and came back was read twice.
        found.sort_unstable();
        found.dedup();
        Ok(Some(found))
    }

    fn start_over(&mut self) -> bool {
        self.saved = Saved { columns: std::mem::take(&mut self.saved.columns), ..Saved::default() };
        (self.recent, self.recent_files, self.is_saved) = (Vec::new(), HashSet::new(), false);
        false
    }

    async fn spill(&mut self) -> Result<()> {
        let (mut entries, mut run) = (std::mem::take(&mut self.recent), Run::default());
        entries.sort_unstable();
        for entries in entries.chunks(SEGMENT_ENTRIES) {
            self.extend(&mut run, entries).await?;
        }
        self.saved.runs.extend((run.entries > 0).then_some(run));
        self.is_saved = false;
        Ok(())
    }

    async fn extend(&self, run: &mut Run, entries: &[Entry]) -> Result<()> {
        if !entries.is_empty() {
            run.entries += entries.len();
            run.segments.push(Segment::write(&self.site, &self.folder, entries).await?);
        }
        Ok(())
    }

    async fn merge(&self, mut older: Run, newer: Run, live: &HashSet<u64>) -> Result<Option<Run>> {
        // Rising keys need no sorting.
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
                    let Some(read) = segment.read_all(&self.site).await? else { return Ok(None) };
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
        self.site.write(&format!("{}/runs.json", self.folder), &self.saved).await?;
        self.is_saved = true;
        let segments = self.saved.runs.iter().flat_map(|run| &run.segments);
        let needed: HashSet<_> = segments.map(|segment| segment.key.clone()).collect();
        let mut unneeded = self.site.keys(&self.folder).await?;
        unneeded.retain(|key| key.ends_with(".keys") && !needed.contains(key));
        self.site.store.delete(unneeded).await
    }
}

fn hash(bytes: &[u8]) -> u128 {
    u128::from_be_bytes(digest(&SHA256, bytes).as_ref().first_chunk().copied().unwrap_or_default())
}

pub fn file_id(key: &str) -> u64 {
    hash(key.as_bytes()) as u64
}

/// A number or a UUID stands for itself, which keeps neighbours together. Any other key is hashed.
pub fn keys_of(columns: &[Stored], arrays: &[ArrayRef]) -> Result<Vec<u128>> {
    let (rows, mut bytes) = (view(arrays)?, Vec::new());
    let number = |number: i64| (i128::from(number) ^ i128::MIN) as u128;
    let key = |row| match (columns, rows.value(0, row)) {
        ([_], Value::Int16(value)) => number(value.into()),
        ([_], Value::Int32(value)) => number(value.into()),
        ([_], Value::Int64(value)) => number(value),
        ([Stored { kind: ColumnKind::Uuid, .. }], Value::Bytes(uuid)) => {
            u128::from_be_bytes(uuid.try_into().unwrap_or_default())
        }
        _ => {
            bytes.clear();
            for position in 0..columns.len() {
                match rows.value(position, row) {
                    // It has many bit patterns.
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
