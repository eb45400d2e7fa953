//! The object keys of everything in a File Zone. `docs/file-zone.md` describes the layout.

use std::ops::RangeInclusive;

use super::PartContent;
use crate::model::{BatchId, Generation, TableName};

pub const MANIFESTS: &str = "manifests";
pub const CHECKPOINTS: &str = "checkpoints";
pub const WRITERS: &str = "writers";
pub const DATA: &str = "data";
pub const BASES: &str = "bases";
pub const HISTORY: &str = "history";
pub const UNLOADED: &str = "unloaded";
pub const SCRATCH: &str = "scratch";
pub const ACTIONS: &str = "actions";
pub const ACTIVITY: &str = "activity";
pub const SPEC_REVISION: &str = "spec";

pub fn numbered(folder: &str, batch: BatchId) -> String {
    format!("{folder}/{batch:020}")
}

pub fn parse_number(key: &str) -> Option<BatchId> {
    key.rsplit('/').next()?.parse().ok()
}

pub fn pack(folder: &str, batches: RangeInclusive<BatchId>) -> String {
    format!("{folder}/{:020}-{:020}", batches.start(), batches.end())
}

pub fn scratch(epoch: BatchId, number: u64) -> String {
    format!("{SCRATCH}/{epoch:020}-{number}")
}

pub fn parse_pack_range(key: &str) -> Option<RangeInclusive<BatchId>> {
    let (first, last) = key.rsplit('/').next()?.split_once('-')?;
    Some(first.parse().ok()?..=last.parse().ok()?)
}

/// When a data file was written, and by which worker. It is part of the file's key, so housekeeping can find orphans.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileOrigin {
    /// The journal's head at that time. The manifest that lists the file has a higher number.
    pub after: BatchId,
    pub epoch: BatchId,
}

pub fn data(
    table: &TableName,
    generation: Generation,
    content: &PartContent,
    origin: FileOrigin,
    serial: u64,
) -> String {
    let kind = match content {
        PartContent::Changes { .. } | PartContent::RolledUp => "changes",
        PartContent::Snapshot { .. } => "snapshot",
        PartContent::Retracted => "retracted",
    };
    format!("{DATA}/{}/{kind}/{:020}-{}-{serial}-g{}.parquet", folder(table), origin.after, origin.epoch, generation.0)
}

/// These files have their own folder and suffix, so that a user's query does not take them for a new generation.
pub fn partial_reload_data(table: &TableName, id: Generation, origin: FileOrigin, serial: u64) -> String {
    format!("{DATA}/{}/reloads/{:020}-{}-{serial}-r{}.parquet", folder(table), origin.after, origin.epoch, id.0)
}

/// Bases are outside `data`, so that a user's query does not take them for more rows of the snapshot.
pub fn base_data(table: &TableName, generation: Generation, origin: FileOrigin, serial: u64) -> String {
    format!("{BASES}/{}/{:020}-{}-{serial}-g{}.parquet", folder(table), origin.after, origin.epoch, generation.0)
}

pub fn horizon(origin: FileOrigin, serial: u64) -> String {
    format!("{BASES}/{:020}-{}-{serial}.horizon", origin.after, origin.epoch)
}

pub fn is_parquet(key: &str) -> bool {
    key.ends_with(".parquet")
}

/// What the key of a data file or of a base's file says about whose rows it has.
pub struct FileOwner<'a> {
    pub folder: &'a str,
    /// The generation, or the partial reload. It is zero if the key does not say.
    pub id: Generation,
    pub is_partial_reload: bool,
}

pub fn parse_owner(key: &str) -> Option<FileOwner<'_>> {
    let suffix = key.strip_suffix(".parquet")?.rsplit('-').next()?;
    let id = Generation(suffix.strip_prefix(['g', 'r']).and_then(|number| number.parse().ok()).unwrap_or(0));
    Some(FileOwner { folder: key.split('/').nth(1)?, id, is_partial_reload: suffix.starts_with('r') })
}

pub fn parse_origin(key: &str) -> Option<FileOrigin> {
    let name = key.rsplit('/').next()?;
    let mut numbers = name.strip_suffix(".parquet").or(name.strip_suffix(".horizon"))?.split('-');
    Some(FileOrigin { after: numbers.next()?.parse().ok()?, epoch: numbers.next()?.parse().ok()? })
}

/// Returns a folder name that is valid in every store and unique to this table.
pub fn folder(table: &TableName) -> String {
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
        let written = FileOrigin { after: 7, epoch: 3 };
        let key = data(&TableName::new("..", "../a/B"), Generation(5), &PartContent::RolledUp, written, 1);
        assert!(key.starts_with("data/__.___a_b-"), "{key}");
        assert_eq!(parse_origin(&key), Some(written));
        assert_ne!(folder(&TableName::new("s", "A")), folder(&TableName::new("s", "a")));
    }
}
