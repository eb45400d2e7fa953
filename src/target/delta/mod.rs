//! Delta Lake: a numbered log of JSON actions, with checkpoints and deletion vectors.
//!
//! A table asks of its readers only the features that it has come to use. Columns go by name, since few readers
//! follow column mapping.

mod actions;
mod checkpoint;
mod nested;
mod state;
mod vectors;

use std::collections::HashSet;

use async_trait::async_trait;
use parquet::basic::{Compression, ZstdLevel};
use roaring::RoaringBitmap;
use serde_json::Value;
use state::State;

use super::{
    lake::{
        Change, Contents, DataFile, Format, Log, Numbered, Site, Traits, count_rows, table_folder, together, unreadable,
    },
    plain::Limits,
};
use crate::model::{Column, ColumnKind, Result, TableName, calendar::now_ms};

const COMMITS_A_CHECKPOINT: u64 = 10;

pub struct DeltaLake {
    pub site: Site,
    pub deletion_vectors: bool,
}

struct DeltaLog {
    name: TableName,
    commits: Numbered,
    version: Option<u64>,
    state: State,
    contents: Contents,
}

#[async_trait]
impl Format for DeltaLake {
    fn traits(&self) -> Traits {
        let native = |column: &Column| match column.kind {
            kind if kind.is_text() => ColumnKind::Text,
            ColumnKind::Uuid | ColumnKind::Time => ColumnKind::Text,
            kind => kind,
        };
        Traits {
            limits: Limits { name: "Delta Lake", native, ..Limits::PARQUET },
            types: state::TYPES,
            by_id: false,
            hides_rows: self.deletion_vectors,
            mirrors: true,
            compression: Compression::ZSTD(ZstdLevel::default()),
            extension: "parquet",
        }
    }

    fn data_folder(&self, table: &TableName) -> String {
        table_folder(table)
    }

    async fn load(&self, name: &TableName) -> Result<Box<dyn Log>> {
        let (site, mut state) = (&self.site, State::new(table_folder(name)));
        let folder = format!("{}/_delta_log", state.folder);
        let commits = Numbered { site: site.clone(), folder, prefix: "", digits: 20, suffix: ".json" };
        let keys = site.keys(&commits.folder).await?;
        let (checkpointed, parts) = checkpoint::newest(&keys).unzip();
        for key in parts.unwrap_or_default() {
            checkpoint::read(site.get(key).await?, |action| state.apply(action)).map_err(|why| unreadable(key, why))?;
        }
        let version = keys.iter().filter_map(|key| commits.number(key)).max().max(checkpointed);
        let later = checkpointed.map_or(0, |version| version + 1)..version.map_or(0, |version| version + 1);
        let later: Vec<_> = later.map(|version| commits.key(version)).collect();
        let read = together(later.iter().map(|key| site.store.get(key)).collect()).await?;
        for (key, content) in later.iter().zip(read) {
            let content = content.ok_or_else(|| unreadable(key, "it is missing"))?;
            for action in serde_json::Deserializer::from_slice(&content).into_iter::<Value>() {
                state.apply(action.map_err(|why| unreadable(key, why))?);
            }
        }
        for file in state.uncounted() {
            state.count(&file.key, count_rows(site, &file).await?);
        }
        let contents = state.contents(name)?;
        Ok(Box::new(DeltaLog { name: name.clone(), commits, version, state, contents }))
    }
}

#[async_trait]
impl Log for DeltaLog {
    fn contents(&self) -> &Contents {
        &self.contents
    }

    async fn is_newest(&self) -> Result<bool> {
        self.commits.is_newest(self.version).await
    }

    async fn deleted_rows(&self, file: &DataFile) -> Result<RoaringBitmap> {
        vectors::read(&self.commits.site, &self.state.folder, &file.deletes).await
    }

    async fn commit(&mut self, change: &Change) -> Result<bool> {
        let (site, version) = (&self.commits.site, self.version.map_or(0, |version| version + 1));
        let written = change.hidden.iter().map(|(_, rows)| vectors::write(site, &self.state.folder, rows));
        let vectors = together(written.collect()).await?;
        let actions = actions::of(&self.state, &self.contents, change, vectors, now_ms())?;
        let lines: String = actions.iter().map(|action| format!("{action}\n")).collect();
        if !self.commits.claim(version, lines.into()).await? {
            return Ok(false);
        }
        actions.into_iter().for_each(|action| self.state.apply(action));
        (self.version, self.contents) = (Some(version), self.state.contents(&self.name)?);
        if version > 0
            && version % COMMITS_A_CHECKPOINT == 0
            && let Err(error) = checkpoint::write(&self.commits, version, self.state.actions()).await
        {
            tracing::warn!("Could not write a checkpoint of {}: {error}", self.name);
        }
        Ok(true)
    }

    /// The log keeps the last checkpoint from before that time, and all that follows it.
    async fn expire(&mut self, before_ms: i64) -> Result<bool> {
        self.state.forget_removals(before_ms);
        let store = &self.commits.site.store;
        let mut objects = store.list(&self.commits.folder, None).await?;
        objects.retain(|object| object.modified.timestamp_millis() < before_ms);
        let mut old: Vec<_> = objects.into_iter().map(|object| object.key).collect();
        let first_kept = checkpoint::newest(&old).map(|(version, _)| version);
        old.retain(|key| checkpoint::version_of(key).is_some_and(|version| Some(version) < first_kept));
        store.delete(old).await.map(|()| true)
    }

    async fn needed(&self) -> Result<(Vec<String>, HashSet<String>)> {
        let (site, folder, files) = (&self.commits.site, &self.state.folder, self.contents.files.values());
        let vectors = files.clone().filter_map(|file| vectors::key(site, folder, &file.deletes));
        Ok((vec![folder.clone()], files.map(|file| file.key.clone()).chain(vectors).collect()))
    }
}
