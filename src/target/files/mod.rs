//! Plain files in folders by table and date, for other programs to pick up.
//!
//! Files are staged, a numbered entry of the table's journal commits to publishing them, and only then are they moved
//! into place. Whoever finds an entry whose files are still staged finishes the move, so each appears exactly once.

mod text;

use std::collections::HashSet;

use async_trait::async_trait;
use parquet::basic::{Compression as Codec, ZstdLevel};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::{
    lake::{
        self, Change, Contents, DataFile, Format, Log, Mark, Numbered, Schema, Site, Traits, own_folder, table_folder,
        together,
    },
    plain::Limits,
};
use crate::model::{Column, ColumnKind, Compression, FileFormat, FilesPlan, Result, TableName, testing::crash_point};

/// Any other is a string.
const TYPES: &[(ColumnKind, &str)] = &[
    (ColumnKind::Bool, "boolean"),
    (ColumnKind::Int16, "int16"),
    (ColumnKind::Int32, "int32"),
    (ColumnKind::Int64, "int64"),
    (ColumnKind::Float32, "float"),
    (ColumnKind::Float64, "double"),
    (ColumnKind::Date, "date"),
    (ColumnKind::Time, "time"),
    (ColumnKind::Timestamp, "timestamp"),
    (ColumnKind::TimestampTz, "timestamp (UTC)"),
    (ColumnKind::Uuid, "uuid"),
    (ColumnKind::Bytes, "binary"),
];

#[derive(Clone)]
pub struct PlainFiles {
    pub site: Site,
    pub plan: FilesPlan,
}

struct Journal {
    files: PlainFiles,
    name: TableName,
    entries: Numbered,
    number: Option<u64>,
    entry: Entry,
    contents: Contents,
}

#[derive(Default, Serialize, Deserialize)]
struct Entry {
    schema: Schema,
    mark: Mark,
    /// From where each is staged to where it is published.
    moves: Vec<(String, String)>,
    /// The files of the copy that this one replaces.
    removals: Vec<String>,
}

#[async_trait]
impl Format for PlainFiles {
    fn traits(&self) -> Traits {
        let in_parquet = |column: &Column| if column.kind.is_text() { ColumnKind::Text } else { column.kind };
        // Their text holds what Parquet's types cannot, such as an infinite date.
        let in_text = |column: &Column| match column.kind {
            kind if kind == ColumnKind::Bool || text::is_number(kind) => kind,
            _ => ColumnKind::Text,
        };
        let limits = match self.plan.format {
            FileFormat::Parquet => Limits { native: in_parquet, ..Limits::PARQUET },
            FileFormat::Csv => Limits { name: "CSV", native: in_text, ..Limits::PARQUET },
            FileFormat::JsonLines => Limits { name: "JSON Lines", native: in_text, ..Limits::PARQUET },
        };
        let compression = match (self.plan.format, self.plan.compression) {
            (FileFormat::Parquet, Compression::Zstd) => Codec::ZSTD(ZstdLevel::default()),
            (FileFormat::Parquet, Compression::None) => Codec::UNCOMPRESSED,
            _ => Codec::SNAPPY,
        };
        Traits {
            limits,
            types: TYPES,
            by_id: false,
            hides_rows: false,
            mirrors: false,
            compression,
            extension: "staged",
        }
    }

    fn data_folder(&self, table: &TableName) -> String {
        format!("{}/staged", own_folder(table))
    }

    async fn load(&self, name: &TableName) -> Result<Box<dyn Log>> {
        let folder = format!("{}/journal", own_folder(name));
        let entries = Numbered { site: self.site.clone(), folder, prefix: "", digits: 12, suffix: ".json" };
        let number = entries.newest().await?;
        let (entry, has_rows) = match number {
            Some(number) => (self.site.read(&entries.key(number)).await?.ok_or_else(|| lake::moved(name))?, true),
            None => (Entry::default(), !self.site.keys(&table_folder(name)).await?.is_empty()),
        };
        let contents = Contents { has_rows, ..entry.contents() };
        Ok(Box::new(Journal { files: self.clone(), name: name.clone(), entries, number, entry, contents }))
    }
}

impl Entry {
    fn contents(&self) -> Contents {
        Contents { schema: self.schema.clone(), mark: self.mark.clone(), has_rows: true, ..Contents::default() }
    }
}

#[async_trait]
impl Log for Journal {
    fn contents(&self) -> &Contents {
        &self.contents
    }

    async fn is_newest(&self) -> Result<bool> {
        self.entries.is_newest(self.number).await
    }

    async fn recover(&self) -> Result<()> {
        let store = &self.files.site.store;
        together(self.entry.moves.iter().map(|(from, to)| store.rename(from, to)).collect()).await?;
        store.delete(self.entry.removals.clone()).await
    }

    async fn deleted_rows(&self, _: &DataFile) -> Result<RoaringBitmap> {
        Ok(RoaringBitmap::new())
    }

    async fn commit(&mut self, change: &Change) -> Result<bool> {
        let (site, number) = (&self.files.site, self.number.map_or(0, |number| number + 1));
        let (folder, date) = (table_folder(&self.name), chrono::Utc::now().date_naive());
        let staged = text::in_final_form(&self.files, &self.name, change).await?;
        let publish = |key: String| {
            let stem = key.rsplit('/').next().unwrap_or_default().trim_end_matches(".staged");
            let published = format!("{folder}/{date}/{number:012}-{stem}.{}", text::extension(&self.files.plan));
            (key, published)
        };
        let mut removals = if change.cleared.is_empty() { Vec::new() } else { site.keys(&folder).await? };
        removals.retain(|key| change.cleared.iter().any(|of| of.is_none_or(|of| key.contains(&format!("-{}-", of.0)))));
        let moves = staged.into_iter().map(publish).collect();
        let entry = Entry { schema: change.schema.clone(), mark: change.mark.clone(), moves, removals };
        if !self.entries.claim(number, lake::encode(&entry)?.into()).await? {
            return Ok(false);
        }
        crash_point("files.committed");
        (self.number, self.contents, self.entry) = (Some(number), entry.contents(), entry);
        self.recover().await?;
        let mut spent: Vec<_> = change.added.iter().map(|file| file.key.clone()).collect();
        spent.retain(|key| self.entry.moves.iter().all(|(staged, _)| staged != key));
        spent.extend(number.checked_sub(2).map(|old| self.entries.key(old)));
        self.files.site.store.delete(spent).await.map(|()| true)
    }

    /// Only a crash leaves an old entry.
    async fn expire(&mut self, _before_ms: i64) -> Result<bool> {
        let mut old = self.files.site.keys(&self.entries.folder).await?;
        old.retain(|key| self.entries.number(key).is_some_and(|number| Some(number + 1) < self.number));
        self.files.site.store.delete(old).await.map(|()| true)
    }

    async fn needed(&self) -> Result<(Vec<String>, HashSet<String>)> {
        Ok((
            vec![self.files.data_folder(&self.name)],
            self.entry.moves.iter().map(|(staged, _)| staged.clone()).collect(),
        ))
    }
}
