//! Where things lie in a File Zone.

use std::ops::RangeInclusive;

use super::PartContent;
use crate::model::{BatchId, Generation, TableName};

pub const MANIFESTS: &str = "manifests";
pub const CHECKPOINTS: &str = "checkpoints";
pub const WRITERS: &str = "writers";
pub const DATA: &str = "data";
pub const HISTORY: &str = "history";
pub const UNLOADED: &str = "unloaded";
pub const ACTIONS: &str = "actions";
pub const ACTIVITY: &str = "activity";
pub const EDITION: &str = "spec";

pub fn numbered(folder: &str, batch: BatchId) -> String {
    format!("{folder}/{batch:020}")
}

pub fn number(key: &str) -> Option<BatchId> {
    key.rsplit('/').next()?.parse().ok()
}

pub fn pack(folder: &str, batches: RangeInclusive<BatchId>) -> String {
    format!("{folder}/{:020}-{:020}", batches.start(), batches.end())
}

pub fn packed(key: &str) -> Option<RangeInclusive<BatchId>> {
    let (first, last) = key.rsplit('/').next()?.split_once('-')?;
    Some(first.parse().ok()?..=last.parse().ok()?)
}

/// Who wrote a data file, and when. Housekeeping tells orphans by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Staging {
    /// The last batch at that time. The manifest that names the file comes later.
    pub after: BatchId,
    pub epoch: BatchId,
}

pub fn data(table: &TableName, generation: Generation, content: &PartContent, staging: Staging, serial: u64) -> String {
    let kind = match content {
        PartContent::Changes { .. } | PartContent::RolledUp => "changes",
        PartContent::Snapshot { .. } => "snapshot",
        PartContent::Retracted => "retracted",
    };
    format!(
        "{DATA}/{}/{kind}/{:020}-{}-{serial}-g{}.parquet",
        folder(table),
        staging.after,
        staging.epoch,
        generation.0
    )
}

pub fn staging(key: &str) -> Option<Staging> {
    let mut numbers = key.rsplit('/').next()?.strip_suffix(".parquet")?.split('-');
    Some(Staging { after: numbers.next()?.parse().ok()?, epoch: numbers.next()?.parse().ok()? })
}

/// A name that every store takes as it is, and that no other table has.
fn folder(table: &TableName) -> String {
    let safe = |text: &str| text.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    let (schema, name) = (safe(&table.schema), safe(&table.name));
    if schema == table.schema && name == table.name {
        format!("{schema}.{name}")
    } else {
        format!("{schema}.{name}-{:08x}", crc32fast::hash(table.to_string().as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostile_name_stays_in_its_folder() {
        let written = Staging { after: 7, epoch: 3 };
        let key = data(&TableName::new("..", "../a/B"), Generation(5), &PartContent::RolledUp, written, 1);
        assert!(key.starts_with("data/__.___a_b-"), "{key}");
        assert_eq!(staging(&key), Some(written));
        assert_ne!(folder(&TableName::new("s", "A")), folder(&TableName::new("s", "a")));
    }
}
