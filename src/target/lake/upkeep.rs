//! Keeping a table quick to read and its folder small, however long it is streamed into.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    DataFile, Files, Format, Mirror,
    records::{Shelf, index_folder, own_folder},
    writer::{FILE_BYTES, FILE_ROWS},
};
use crate::{
    model::{Result, calendar::now_ms},
    target::TableRole,
};

/// This many small files of about one size become one, so a row is rewritten a few times in all.
const FAN_IN: usize = 8;
const SMALLEST_BYTES: u64 = 16 << 10;
/// The next load waits for a compaction.
const BYTES_A_COMPACTION: u64 = 2 * FILE_BYTES;

/// The files that the table's newest version did not need at one time. No later version can come to need them.
#[derive(Default, Serialize, Deserialize)]
struct Unneeded {
    since_ms: i64,
    keys: Vec<String>,
}

impl Mirror {
    pub async fn compact(&mut self, format: &dyn Format) -> Result<()> {
        let files = worth_rewriting(&self.draft.files);
        if files.is_empty() {
            return Ok(());
        }
        self.draft.rewrite(files).await?;
        self.commit(format, true).await
    }

    /// Deletes the files that have been unneeded for `retention`, and notes those that are unneeded now. That takes in
    /// what crashed loads left, and spares what a writer is about to commit.
    ///
    /// Returns when the next is due, in milliseconds since 1970.
    pub async fn sweep(&mut self, shelf: &Shelf, retention: Duration) -> Result<i64> {
        let (site, now, retention) = (&shelf.site, now_ms(), retention.as_millis() as i64);
        let own = own_folder(&self.draft.name);
        let list = format!("{own}/unneeded.json");
        let earlier: Unneeded = site.read(&list).await?.unwrap_or_default();
        let due = earlier.since_ms.saturating_add(retention);
        if now < due || !self.log_mut()?.expire(now - retention).await? {
            return Ok(due);
        }
        let ((folders, needed), mut keys) = (self.log()?.needed().await?, Vec::new());
        for folder in folders {
            let is_spare = |key: &String| key.get(folder.len() + 1..).is_some_and(is_ours) && !needed.contains(key);
            keys.extend(site.keys(&folder).await?.into_iter().filter(is_spare));
        }
        let indexes = site.keys(&format!("{own}/index")).await?;
        let asides = shelf.generations_aside().await?;
        if !self.log()?.is_newest().await? {
            return Ok(due);
        }
        let is_aside = |key: &str| asides.iter().any(|generation| key.contains(&format!("/{}", generation.0)));

        let in_use: Vec<_> = self.mark.records.values().map(|own| index_folder(&own.table, TableRole::Live)).collect();
        keys.extend(indexes.into_iter().filter(|key| !in_use.iter().any(|folder| key.starts_with(folder))));
        keys.retain(|key| !is_aside(key));
        keys.sort_unstable();
        let (expired, keys) = keys.into_iter().partition(|key| earlier.keys.binary_search(key).is_ok());
        site.store.delete(expired).await?;
        site.write(&list, &Unneeded { since_ms: now_ms(), keys }).await.map(|()| now.saturating_add(retention))
    }
}

/// Other data may lie in a table's folder and never have been the table's, so a file must have a name such as we give.
fn is_ours(name: &str) -> bool {
    let is_id = |part: &str| part.len() == 32 && part.bytes().all(|byte| byte.is_ascii_hexdigit());
    match name.rsplit('.').next() {
        _ if name.contains('/') => false,
        Some("parquet" | "staged") => {
            name.split(['-', '.']).find(|part| part.parse::<u64>().is_err()).is_some_and(is_id)
        }
        Some("bin") => name.starts_with("deletion_vector_"),
        Some("avro") => name.starts_with("snap-") || name.ends_with("-m0.avro"),
        _ => false,
    }
}

/// Files that have lost a third of their rows, and small ones of which there are many.
fn worth_rewriting(files: &Files) -> Vec<Arc<DataFile>> {
    let (mut chosen, mut by_size) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for file in files.values() {
        if u64::from(file.deleted) * 3 > u64::from(file.rows) {
            chosen.push(file);
        } else if file.bytes < FILE_BYTES / 2 && file.rows < FILE_ROWS / 2 {
            by_size.entry((file.bytes / SMALLEST_BYTES).max(1).ilog(FAN_IN as u64)).or_default().push(file);
        }
    }
    let small = by_size.into_values().filter(|files| files.len() >= FAN_IN).flatten();
    let mut bytes = 0;
    let fits = |file: &&Arc<DataFile>| {
        let had_room = bytes < BYTES_A_COMPACTION;
        bytes += file.bytes;
        had_room
    };
    small.chain(chosen).take_while(fits).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn days_of_small_loads_leave_few_files_and_rewrite_each_byte_a_few_times() {
        let (mut files, mut rewritten, mut most_small) = (Files::new(), 0, 0);
        let file =
            |key: String, bytes| (key.clone(), Arc::new(DataFile { key, bytes, rows: 1, ..DataFile::default() }));
        for load in 0..50_000 {
            files.extend([file(format!("load {load}"), 20_000)]);
            let merged: u64 = worth_rewriting(&files).iter().map(|old| files.remove(&old.key).unwrap().bytes).sum();
            files.extend((merged > 0).then(|| file(format!("merged {load}"), merged)));
            rewritten += merged;
            most_small = most_small.max(files.values().filter(|file| file.bytes < FILE_BYTES / 2).count());
        }
        assert!(most_small <= 4 * FAN_IN && rewritten <= 4 * 50_000 * 20_000, "{most_small} files, {rewritten} bytes");
    }
}
