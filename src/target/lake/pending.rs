//! A table as it will be after the next commit: a set of Parquet files, each with its deleted rows.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use arrow_array::ArrayRef;
use bytes::Bytes;
use roaring::RoaringBitmap;

use super::{
    Capabilities, Chunk, DataFile, DataFileReader, DataFileWriter, Files, LakeColumn, LakeRoot, Schema, TableLog,
    as_rows, index::KeyIndex, root::CONCURRENT_REQUESTS, run_concurrently, sort_keys::KeyedRows,
};
use crate::{
    model::{Generation, Result, Rows, TableName},
    target::layout::Layout,
};

/// A data file and some of its row numbers.
pub type FileRows = (Arc<DataFile>, RoaringBitmap);

pub struct PendingVersion {
    pub root: LakeRoot,
    pub capabilities: Arc<Capabilities>,
    pub name: TableName,
    /// The prefix of the object keys of new files.
    pub key_prefix: String,
    /// The committed version that this one is based on. A staging table has none.
    pub log: Option<Box<dyn TableLog>>,
    pub schema: Schema,
    pub files: Files,
    /// The deleted rows of each file, read when they are first needed.
    pub deleted: HashMap<String, RoaringBitmap>,
    /// The keys of the files from which rows were deleted since the last commit.
    pub files_with_new_deletes: BTreeSet<String>,
    /// See [`super::TableChange::cleared`].
    pub cleared: Vec<Option<Generation>>,
    /// The keys of the files written since the last commit, which a rollback deletes.
    pub written: Vec<String>,
    /// The keys of saved runs that have since been merged, which a commit deletes.
    pub merged_runs: Vec<String>,
    /// The file that is being built, if the table has no layout.
    pub writer: Option<DataFileWriter>,
    /// The rows that are waiting to be sorted, if the table has a layout.
    pub unsorted: Vec<KeyedRows>,
    pub unsorted_bytes: usize,
    pub index: Option<KeyIndex>,
    /// Whether this is an `Scd2` table, whose key index ranks the rows of a key by their times.
    pub has_versions: bool,
}

impl PendingVersion {
    pub fn new(root: &LakeRoot, capabilities: &Arc<Capabilities>, name: &TableName, key_prefix: String) -> Self {
        Self {
            root: root.clone(),
            capabilities: capabilities.clone(),
            name: name.clone(),
            key_prefix,
            log: None,
            schema: Schema::default(),
            files: Files::new(),
            deleted: HashMap::new(),
            files_with_new_deletes: BTreeSet::new(),
            cleared: Vec::new(),
            written: Vec::new(),
            merged_runs: Vec::new(),
            writer: None,
            unsorted: Vec::new(),
            unsorted_bytes: 0,
            index: None,
            has_versions: false,
        }
    }

    /// Returns a layout that only converts values. Its errors name this table.
    pub fn converter(&self) -> Layout {
        Layout { table: self.name.clone(), fields: Vec::new(), limits: self.capabilities.limits.clone() }
    }

    /// Appends rows, given as one array for each column of the schema.
    pub async fn write(&mut self, arrays: Vec<ArrayRef>) -> Result<()> {
        if !self.schema.layout.is_none() {
            return self.buffer(arrays).await;
        }
        let writer = match self.writer.take() {
            Some(writer) => writer,
            None => DataFileWriter::new(&self.schema, self.capabilities.compression, &arrays)?,
        };
        let writer = self.writer.insert(writer.write(arrays).await?);
        if writer.is_full() { self.flush().await } else { Ok(()) }
    }

    /// Puts all rows in files. A table with a layout also needs [`Self::arrange`] before it is committed.
    pub async fn flush(&mut self) -> Result<()> {
        let Some(writer) = self.writer.take() else { return self.write_run().await };
        let finished = writer.finish(self.new_key()).await?;
        self.upload(vec![finished]).await
    }

    pub fn new_key(&self) -> String {
        format!("{}{}.{}", self.key_prefix, uuid::Uuid::new_v4().simple(), self.capabilities.extension)
    }

    pub async fn upload(&mut self, files: Vec<(DataFile, Bytes)>) -> Result<()> {
        self.written.extend(files.iter().map(|(file, _)| file.key.clone()));
        let store = &self.root.store;
        run_concurrently(files.iter().map(|(file, content)| store.put(&file.key, content.clone())).collect()).await?;
        self.files.extend(files.into_iter().map(|(file, _)| (file.key.clone(), file.into())));
        Ok(())
    }

    pub async fn all_files(&mut self) -> Result<Vec<Arc<DataFile>>> {
        self.flush().await?;
        Ok(self.files.values().cloned().collect())
    }

    pub async fn read_deleted(&mut self, files: &[Arc<DataFile>]) -> Result<()> {
        let (Some(log), known) = (&self.log, &self.deleted) else { return Ok(()) };
        let unread: Vec<_> = files.iter().filter(|file| file.deleted > 0 && !known.contains_key(&file.key)).collect();
        let read = run_concurrently(unread.iter().map(|file| log.deleted_rows(file)).collect()).await?;
        self.deleted.extend(unread.into_iter().map(|file| file.key.clone()).zip(read));
        Ok(())
    }

    pub async fn live_rows(&mut self, file: Arc<DataFile>) -> Result<FileRows> {
        self.read_deleted(std::slice::from_ref(&file)).await?;
        let mut rows = file.all_rows();
        if let Some(deleted) = self.deleted.get(&file.key) {
            rows -= deleted;
        }
        Ok((file, rows))
    }

    pub async fn delete(&mut self, (file, rows): FileRows) -> Result<()> {
        self.read_deleted(std::slice::from_ref(&file)).await?;
        let deleted = self.deleted.entry(file.key.clone()).or_default();
        *deleted |= rows;
        if deleted.contains_range(0..file.rows) {
            self.files.remove(&file.key);
            self.deleted.remove(&file.key);
            self.files_with_new_deletes.remove(&file.key);
        } else {
            self.files_with_new_deletes.insert(file.key.clone());
        }
        Ok(())
    }

    pub fn discard_unwritten_rows(&mut self) {
        self.writer = None;
        self.unsorted = Vec::new();
        self.unsorted_bytes = 0;
    }

    /// The memory that the rows which are not in a file yet take.
    pub fn unwritten_bytes(&self) -> usize {
        self.writer.as_ref().map_or(0, DataFileWriter::memory) + self.unsorted_bytes
    }

    pub fn clear(&mut self) {
        self.discard_unwritten_rows();
        self.files = Files::new();
        self.deleted = HashMap::new();
        self.files_with_new_deletes = BTreeSet::new();
    }

    pub fn read(
        &self,
        (file, rows): &FileRows,
        columns: &[LakeColumn],
    ) -> impl Future<Output = Result<DataFileReader>> + use<> {
        let (root, file, rows, columns) = (self.root.clone(), file.clone(), rows.clone(), columns.to_vec());
        let converter = self.converter();
        async move { DataFileReader::open(&root, &file, &columns, rows, converter).await }
    }

    /// Reads `columns` of these rows, passes them through `transform`, and appends the result.
    pub async fn copy(
        &mut self,
        file_rows: &FileRows,
        columns: &[LakeColumn],
        transform: impl Fn(Chunk) -> Result<Vec<ArrayRef>>,
    ) -> Result<()> {
        let mut reader = self.read(file_rows, columns).await?;
        while let Some(chunk) = reader.next().await? {
            self.write(transform(chunk)?).await?;
        }
        Ok(())
    }

    /// Appends the live rows of these files, and removes the files from the table.
    pub async fn rewrite(&mut self, files: Vec<Arc<DataFile>>) -> Result<()> {
        // Opening a small file reads all of it, so several are opened at once.
        for files in files.chunks(CONCURRENT_REQUESTS) {
            self.read_deleted(files).await?;
            let mut live = Vec::new();
            for file in files {
                live.push(self.live_rows(file.clone()).await?);
            }
            let opening = live.iter().map(|file_rows| self.read(file_rows, &self.schema.columns)).collect();
            for (file_rows, mut reader) in live.into_iter().zip(run_concurrently(opening).await?) {
                while let Some(chunk) = reader.next().await? {
                    self.write(chunk.arrays).await?;
                }
                self.delete(file_rows).await?;
            }
        }
        Ok(())
    }

    /// Scans these columns of the whole table, and returns the live rows that match a predicate.
    pub async fn select(
        &mut self,
        columns: &[LakeColumn],
        predicate: impl Fn(&Rows, usize) -> bool,
    ) -> Result<Vec<FileRows>> {
        let mut file_rows = Vec::new();
        for file in self.all_files().await? {
            let live = self.live_rows(file.clone()).await?;
            let mut rows = RoaringBitmap::new();
            let mut reader = self.read(&live, columns).await?;
            while let Some(chunk) = reader.next().await? {
                let values = as_rows(&chunk.arrays)?;
                rows.extend(chunk.rows.iter().enumerate().filter(|(i, _)| predicate(&values, *i)).map(|(_, row)| *row));
            }
            if !rows.is_empty() {
                file_rows.push((file, rows));
            }
        }
        Ok(file_rows)
    }

    pub fn memory(&self) -> usize {
        self.deleted.values().map(RoaringBitmap::serialized_size).sum::<usize>()
            + self.index.as_ref().map_or(0, KeyIndex::memory)
            + self.log.as_ref().map_or(0, |log| log.contents().memory_bytes)
    }
}
