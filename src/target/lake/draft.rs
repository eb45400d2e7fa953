//! A table as it will be after the next commit: a set of Parquet files, each with the rows that are deleted from it.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use arrow_array::ArrayRef;
use roaring::RoaringBitmap;

use super::{Chunk, DataFile, Files, Log, Reader, Schema, Site, Stored, Traits, Writer, index::Index, together, view};
use crate::{
    model::{Error, Generation, Result, Rows, TableName},
    target::plain::Layout,
};

/// Rows of one file.
pub type Picked = (Arc<DataFile>, RoaringBitmap);

pub struct Draft {
    pub site: Site,
    pub traits: Arc<Traits>,
    pub name: TableName,
    /// How the keys of new files begin.
    pub stem: String,
    /// The version that it began from. A snapshot that is built aside has none.
    pub log: Option<Box<dyn Log>>,
    pub schema: Schema,
    pub files: Files,
    /// By file, once they have been needed.
    pub deleted: HashMap<String, RoaringBitmap>,
    /// The files that have lost rows since the last commit.
    pub thinned: BTreeSet<String>,
    pub cleared: Vec<Option<Generation>>,
    /// Since the last commit.
    pub written: Vec<String>,
    pub writer: Option<Writer>,
    pub index: Option<Index>,
}

impl Draft {
    pub fn new(site: &Site, traits: &Arc<Traits>, name: &TableName, stem: String) -> Self {
        Self {
            site: site.clone(),
            traits: traits.clone(),
            name: name.clone(),
            stem,
            log: None,
            schema: Schema::default(),
            files: Files::new(),
            deleted: HashMap::new(),
            thinned: BTreeSet::new(),
            cleared: Vec::new(),
            written: Vec::new(),
            writer: None,
            index: None,
        }
    }

    /// Converts values, and names this table if one does not fit.
    pub fn converter(&self) -> Layout {
        Layout { table: self.name.clone(), fields: Vec::new(), limits: self.traits.limits.clone() }
    }

    /// One array for each column of the schema.
    pub async fn write(&mut self, arrays: Vec<ArrayRef>) -> Result<()> {
        let mut writer = match self.writer.take() {
            Some(writer) => writer,
            None => Writer::new(&self.schema.columns, self.traits.compression, &arrays).map_err(Error::internal)?,
        };
        let written = tokio::task::spawn_blocking(move || writer.write(arrays).map(|()| writer));
        let writer = self.writer.insert(written.await.map_err(Error::internal)?.map_err(Error::internal)?);
        if writer.is_full() { self.flush().await } else { Ok(()) }
    }

    pub async fn flush(&mut self) -> Result<()> {
        let Some(writer) = self.writer.take() else { return Ok(()) };
        let key = format!("{}{}.{}", self.stem, uuid::Uuid::new_v4().simple(), self.traits.extension);
        let finished = tokio::task::spawn_blocking(move || writer.finish(key));
        let (file, content) = finished.await.map_err(Error::internal)?.map_err(Error::internal)?;
        self.written.push(file.key.clone());
        self.site.store.put(&file.key, content).await?;
        self.files.insert(file.key.clone(), file.into());
        Ok(())
    }

    pub async fn all_files(&mut self) -> Result<Vec<Arc<DataFile>>> {
        self.flush().await?;
        Ok(self.files.values().cloned().collect())
    }

    pub async fn read_deleted(&mut self, files: &[Arc<DataFile>]) -> Result<()> {
        let (Some(log), known) = (&self.log, &self.deleted) else { return Ok(()) };
        let unread: Vec<_> = files.iter().filter(|file| file.deleted > 0 && !known.contains_key(&file.key)).collect();
        let read = together(unread.iter().map(|file| log.deleted_rows(file)).collect()).await?;
        self.deleted.extend(unread.into_iter().map(|file| file.key.clone()).zip(read));
        Ok(())
    }

    pub async fn live(&mut self, file: Arc<DataFile>) -> Result<Picked> {
        self.read_deleted(std::slice::from_ref(&file)).await?;
        let mut rows = file.all_rows();
        self.deleted.get(&file.key).into_iter().for_each(|deleted| rows -= deleted);
        Ok((file, rows))
    }

    pub async fn delete(&mut self, (file, rows): Picked) -> Result<()> {
        self.read_deleted(std::slice::from_ref(&file)).await?;
        let deleted = self.deleted.entry(file.key.clone()).or_default();
        *deleted |= rows;
        if deleted.contains_range(0..file.rows) {
            self.files.remove(&file.key);
            self.deleted.remove(&file.key);
            self.thinned.remove(&file.key);
        } else {
            self.thinned.insert(file.key.clone());
        }
        Ok(())
    }

    pub fn clear(&mut self) {
        (self.writer, self.files, self.deleted, self.thinned) = Default::default();
    }

    pub fn read(&self, (file, rows): &Picked, columns: &[Stored]) -> impl Future<Output = Result<Reader>> + use<> {
        let (site, file, rows, columns) = (self.site.clone(), file.clone(), rows.clone(), columns.to_vec());
        let converter = self.converter();
        async move { Reader::open(&site, &file, &columns, rows, converter).await }
    }

    /// Writes what `change` makes of rows, which it gets in `columns`.
    pub async fn copy(
        &mut self,
        picked: &Picked,
        columns: &[Stored],
        change: impl Fn(Chunk) -> Result<Vec<ArrayRef>>,
    ) -> Result<()> {
        let mut reader = self.read(picked, columns).await?;
        while let Some(chunk) = reader.next().await? {
            self.write(change(chunk)?).await?;
        }
        Ok(())
    }

    /// Copies the rows that are left of these files into new ones.
    pub async fn rewrite(&mut self, files: Vec<Arc<DataFile>>) -> Result<()> {
        let columns = self.schema.columns.clone();
        for file in files {
            let live = self.live(file).await?;
            self.copy(&live, &columns, |chunk| Ok(chunk.arrays)).await?;
            self.delete(live).await?;
        }
        self.flush().await
    }

    /// Scans the table for the rows that pass a test, which gets these columns.
    pub async fn select(&mut self, columns: &[Stored], passes: impl Fn(&Rows, usize) -> bool) -> Result<Vec<Picked>> {
        let mut picked = Vec::new();
        for file in self.all_files().await? {
            let (live, mut rows) = (self.live(file.clone()).await?, RoaringBitmap::new());
            let mut reader = self.read(&live, columns).await?;
            while let Some(chunk) = reader.next().await? {
                let values = view(&chunk.arrays)?;
                rows.extend(chunk.rows.iter().enumerate().filter(|(at, _)| passes(&values, *at)).map(|(_, row)| *row));
            }
            picked.extend((!rows.is_empty()).then_some((file, rows)));
        }
        Ok(picked)
    }

    pub fn memory(&self) -> usize {
        self.deleted.values().map(RoaringBitmap::serialized_size).sum::<usize>()
            + self.index.as_ref().map_or(0, Index::memory)
            + self.log.as_ref().map_or(0, |log| log.contents().weight)
    }
}
